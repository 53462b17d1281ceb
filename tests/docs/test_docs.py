"""The `bash` and `python` blocks of the documentation, run in order in one directory, and the installed package."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import timm
import yaml
from scipy.io import savemat

import bimim
from bimim.bands import DEFAULT_BANDS, PRESETS
from finetune.task_registry import TASKS
from finetune.tasks.base import get_task
from helpers import dated_imagery
from helpers.imagery import (
    make_class_cube,
    make_class_image,
    make_radar_image,
    make_stripe_labels,
    read_csv,
    read_json,
    read_raster,
    write_class_directories,
    write_raster,
    write_safe_product,
    write_shapes,
)
from helpers.public_sets import write_npy_tars, write_ssl4eo
from shards.simulation import CLASSES

ROOT = Path(__file__).parents[2]
MANUAL_PAGE_NAMES = ("imagery", "pretraining", "finetuning", "encoders", "hyperspectral", "radar", "maps", "sharing")
MANUAL_PAGES = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in MANUAL_PAGE_NAMES)]
PUBLIC_SHARDS_PAGE = ROOT / "docs/public-shards.md"
AREA_PAGE = ROOT / "docs/area.md"
DATE_PAGES = [ROOT / "docs/time-series.md", ROOT / "docs/change.md"]
TRUST_PAGES = [ROOT / "docs/labelling.md", ROOT / "docs/trust.md"]
TUTORIAL_PAGE = ROOT / "docs/tutorial.md"


def read_code_blocks(page):
    return re.findall(r"```(bash|python)\n(.*?)```", page.read_text(), re.DOTALL)


def shorten_training(function):
    return lambda *arguments, **options: function(*arguments, **options | {"steps": 2, "batch_size": 4})


@pytest.fixture
def run_page(run_cli, tmp_path, monkeypatch):
    """Return a function that runs a page's code blocks in `tmp_path`, with two steps for each training run."""
    monkeypatch.chdir(tmp_path)
    for name in ("pretrain_encoder", "finetune_model"):
        monkeypatch.setattr(bimim, name, shorten_training(getattr(bimim, name)))

    def run_code_blocks(page, command_step_count=2):
        namespace = {}
        for language, code in read_code_blocks(page):
            if language == "python":
                exec(code, namespace)
                continue
            for line in code.replace("\\\n", "").splitlines():
                command_line = re.sub(r"accelerate launch (\w+)/main.py", r"bimim \1", line)
                program, command, *arguments = shlex.split(command_line, comments=True)
                assert program == "bimim"
                if command in ("pretrain", "finetune", "study"):
                    arguments += ["--steps", command_step_count, "--batch-size", 4]
                run_cli(command, *arguments, *(["--seeds", 1] if command == "study" else []))
        return namespace

    return run_code_blocks


@pytest.fixture
def manual_inputs(tmp_path, monkeypatch):
    """Write the input files that the manual names, and replace timm's downloads with random weights."""
    monkeypatch.chdir(tmp_path)
    paths = write_class_directories(tmp_path / "EuroSAT_MS", count=12, bands=PRESETS["eurosat"]).glob("*/*.tif")
    for index, path in enumerate(sorted(paths)):
        write_raster(path, read_raster(path), west=1000 * index)
    write_raster("chip.tif", make_class_image(make_stripe_labels(), bands=PRESETS["eurosat"]))
    write_raster("scene.tif", make_class_image(make_stripe_labels(0, 120, 150)), DEFAULT_BANDS)
    write_raster(
        "more_scenes/a.tif", make_class_image(make_stripe_labels(), bands=PRESETS["s2-l2a"]), PRESETS["s2-l2a"]
    )
    write_safe_product(tmp_path).rename("scene.SAFE")
    write_shapes(Path("fields.gpkg"), "EPSG:4326")
    labels = make_stripe_labels(0, 24, 30)
    savemat("cube.mat", {"cube": make_class_cube(labels)})
    savemat("truth.mat", {"truth": labels})
    savemat("split.mat", {"TR": labels * (np.arange(24) == 9)[:, None], "TE": labels * (np.arange(24) == 20)[:, None]})
    write_raster("radar.tif", make_radar_image(make_stripe_labels(0, 120, 150)), ["VV", "VH"])
    create_model = timm.create_model
    monkeypatch.setattr("timm.create_model", lambda name, pretrained=False, **options: create_model(name, **options))


def test_public_shards_page_runs(run_page, tmp_path):
    write_ssl4eo(tmp_path / "SSL4EO-S12/train", 4)
    write_npy_tars(tmp_path / "my-tars")
    run_page(PUBLIC_SHARDS_PAGE)
    assert bimim.from_pretrained("runs/seasons").bands == [*DEFAULT_BANDS, "VV", "VH"]


def test_area_page_runs(run_page):
    write_raster("map.tif", make_stripe_labels(0, 120, 150).astype(np.uint8))
    write_shapes(Path("districts.shp"), "EPSG:4326")
    bimim.estimate_area("map.tif", "labelled.csv", sample=90)
    Path("labelled.csv").write_text(Path("labelled.csv").read_text().replace(",\n", ",3\n"))
    run_page(AREA_PAGE)
    assert Path("estimated.csv").read_text().startswith("zone,class,code,mapped_ha,estimated_ha,ci95_ha")


def test_time_series_and_change_pages_run(run_page, tmp_path):
    dated_imagery.write_point_table(tmp_path / "points.csv")
    dated_imagery.write_series(tmp_path / "cube", dated_imagery.make_series(np.zeros((16, 16))))
    dated_imagery.write_change_dataset(tmp_path)
    for page in DATE_PAGES:
        run_page(page)
    assert read_raster("crops.tif").shape == (1, 16, 16) and read_raster("score.tif").shape == (1, 32, 32)


def test_labelling_and_trust_pages_run(run_page):
    write_raster("scene.tif", make_class_image(make_stripe_labels(0, 120, 150)), DEFAULT_BANDS)
    write_shapes(Path("fields.gpkg"), "EPSG:4326")
    Path("examples.csv").write_text("longitude,latitude\n15.002,45.151\n")
    namespaces = [*map(run_page, TRUST_PAGES)]
    assert len(namespaces[0]["matches"]) == 5 and namespaces[1]["is_trusted"].shape == (120, 150)


def test_every_page_with_code_is_executed():
    assert {page for page in ROOT.glob("docs/**/*.md") if read_code_blocks(page)} <= {
        *MANUAL_PAGES,
        AREA_PAGE,
        *DATE_PAGES,
        *TRUST_PAGES,
        PUBLIC_SHARDS_PAGE,
        TUTORIAL_PAGE,
    }


def test_manual_code_blocks_run(run_page, manual_inputs):
    for page in MANUAL_PAGES:
        run_page(page)
    assert Path("map_probabilities.tif").exists() and bimim.from_pretrained("my-model").config.embedding == "see"


def test_tutorial_estimates_true_hectares_and_maps_arrays(run_page):
    assert read_code_blocks(TUTORIAL_PAGE)[0][1].count("bimim ") <= 5
    namespace = run_page(TUTORIAL_PAGE, command_step_count=30)
    truth = bimim.estimate_area("survey/truth.tif", zones="survey/area.geojson")
    true_hectares = {CLASSES[row["code"]]: row["mapped_ha"] for row in truth}
    rows = read_csv("hectares.csv")
    assert sum(float(row["mapped_ha"]) for row in rows) == pytest.approx(sum(true_hectares.values()), abs=0.1)
    assert all(float(row["lower_ha"]) <= true_hectares[row["class"]] <= float(row["upper_ha"]) for row in rows)
    assert len(rows) == 5 and float(rows[0]["overall_accuracy"]) > 80
    np.testing.assert_array_equal(read_raster(namespace["map_path"])[0], namespace["classes"])


def test_contributing_example_task_trains_and_maps(run_page, monkeypatch):
    module = ModuleType("finetune.tasks.quantile")
    vars(module).update(run_page(ROOT / "CONTRIBUTING.md"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    # It replaces `regress`, since the choices of --task are fixed when the options are first imported.
    monkeypatch.setitem(TASKS, "regress", (f"{module.__name__}:QuantileRegression", TASKS["regress"][1]))
    values = make_stripe_labels(0, 64, 64)
    write_raster("scene.tif", make_class_image(values), DEFAULT_BANDS)
    write_raster("heights.tif", values[None].astype(np.float32) + 0.5)
    run = bimim.finetune_model(data="scene.tif", labels="heights.tif", task="regress", init="random", out="run")
    assert get_task("regress").loss_class is module.QuantileLoss and np.isfinite(run.metrics["rmse"])
    assert bimim.predict_map(run, "scene.tif").dtype == np.float32


def test_contributing_names_existing_files():
    pages = [ROOT / "CONTRIBUTING.md", ROOT / "docs/architecture.md"]
    paths = {
        path for page in pages for path in re.findall(r"`((?:bimim|shards|finetune|tests)/[\w./]*)`", page.read_text())
    }
    assert {path for path in paths if not (ROOT / path).exists()} == {"finetune/tasks/quantile.py"}  # the example


def test_citation_has_package_version():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == setup["metadata"]["version"]


def test_launcher_without_arguments_pretrains_on_simulated_scenes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import bimim.demo\nbimim.demo.DemoOptions.__init__.__kwdefaults__['steps'] = 2\n"
    )
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes", "1", ROOT / "pretrain/main.py"]
    subprocess.run(launch, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True, timeout=240)
    assert read_json(tmp_path / "runs/demo/pretrain/metrics.json")["steps"] == 2


def test_installed_wheel_runs_demo(tmp_path):
    def list_ignored(directory, names):
        patterns = [".*", "__pycache__", *(["runs", "data", "build"] if Path(directory) == ROOT else [])]
        return shutil.ignore_patterns(*patterns)(directory, names)

    source = shutil.copytree(ROOT, tmp_path / "source", ignore=list_ignored)
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    program = (
        "import bimim.cli, configs; bimim.cli.main(['demo', '--steps', '2', '--out', 'demo']);"
        "bimim.from_pretrained('bimim-tiny-s2'); assert '/site/' in bimim.__file__ and '/site/' in configs.__file__"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0 and "demo/map.tif" in result.stdout, result.stderr
    assert read_raster(tmp_path / "demo/map.tif").shape == (1, 768, 768)
