"""Scripts without a main guard, whose names and neighbours shadow BIMIM's packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from bimim.bands import DEFAULT_BANDS
from bimim.packages import prefer_own_packages
from helpers.imagery import make_class_image, make_stripe_labels, write_raster

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = """
import sys
import bimim, numpy

print("started")
assert "torch" not in sys.modules
initial_path, array = [*sys.path], bimim.read_image("scene.tif").values

run = bimim.finetune_model(data="scene.tif", labels="labels.tif", steps=30, batch_size=4, out="run")
run.metrics["miou"]
classes = bimim.predict_map(run.model, array, bands=["B02", "B03", "B04", "B08"])

assert (classes == numpy.load("expected.npy")).mean() > 0.8
assert bimim.build_shards("chips", "output", workers=2).chip_count == 80
assert sys.path == initial_path and "/site/" in sys.modules["finetune"].__file__
"""


def run_script(path, source, python_path=ROOT):
    path.write_text(source)
    environment = os.environ | {"PYTHONPATH": str(python_path)}
    result = subprocess.run(
        [sys.executable, path.name], cwd=path.parent, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def write_chips(directory):
    for index in range(80):
        write_raster(directory / f"{index}.tif", make_class_image(make_stripe_labels(index, 16, 16)), DEFAULT_BANDS)


def test_example_runs_from_a_wheel_in_a_script_named_finetune(tmp_path):
    for name in ("bimim", "shards", "pretrain", "finetune", "configs"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target"]
    subprocess.run([sys.executable, "-m", "pip", *install, tmp_path / "site", tmp_path / "source"], check=True)
    project, labels = tmp_path / "project", make_stripe_labels(2, 128, 128)
    write_raster(project / "scene.tif", make_class_image(labels)[[0, 1, 2, 6]], ["B02", "B03", "B04", "B08"])
    write_raster(project / "labels.tif", labels.astype(np.uint8))
    np.save(project / "expected.npy", labels)
    write_chips(project / "chips")
    for name in ("pretrain.py", "shards/__init__.py", "configs/__init__.py"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("raise AssertionError('imported')")
    assert run_script(project / "finetune.py", EXAMPLE, tmp_path / "site") == "started\n"


def test_workers_ignore_a_package_named_shards(tmp_path):
    write_chips(tmp_path / "chips")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/__init__.py").touch()
    source = (
        "import bimim, joblib, os\n"
        "joblib.Parallel(2, max_nbytes=None)(joblib.delayed(os.getpid)() for _ in range(4))\n"  # leaves idle workers
        "print(bimim.build_shards('chips', 'output', workers=2).chip_count)"
    )
    assert run_script(tmp_path / "pretrain.py", source) == "80\n"


def test_already_imported_module_named_shards_raises_user_error(tmp_path):
    (tmp_path / "shards.py").touch()
    source = "import shards, bimim\ntry: bimim.read_image('a.tif')\nexcept bimim.UserError as error: print(error)"
    assert "shards.py'>, which shadows BIMIM's package `shards`" in run_script(tmp_path / "main.py", source)


def test_directory_named_shards_matters_only_without_a_path_entry_for_bimim(tmp_path, monkeypatch):
    (tmp_path / "shards").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(ROOT)])
    with prefer_own_packages("shards"):
        assert sys.path == [str(tmp_path), str(ROOT)]
    sys.path.pop()  # as in an editable install with an import hook
    with prefer_own_packages("shards"):
        assert sys.path == [str(ROOT), str(tmp_path)]
    assert sys.path == [str(tmp_path)]
