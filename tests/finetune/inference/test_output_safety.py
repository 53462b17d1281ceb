"""No command changes a file that it did not create, and none takes an incomplete output for a finished one."""

import errno
import os
import resource
import shlex
import shutil
import time
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from hypothesis import example, given, settings
from hypothesis import strategies as st

import bimim
from bimim.bands import DEFAULT_BANDS
from bimim.cli import dispatch_command
from bimim.errors import UserError
from bimim.training.run_directory import RunDirectory
from finetune.inference.writers import RasterLayout, open_cog_writer, read_checksum
from finetune.tasks.base import FinetuneTask
from helpers.imagery import (
    flip_byte,
    make_class_image,
    make_stripe_labels,
    read_json,
    read_raster,
    snapshot_directory,
    write_class_directories,
    write_raster,
)
from helpers.runs import omit_data, run_distributed_job
from shards.reading.grid import Grid

COMMANDS = {
    "predict": "predict model scenes --quick-look false",
    "predict-one": "predict model scenes/0.tif",
    "predict-chips": "predict model chips",
    "embed": "embed model scenes",
    "shard": "shard scenes",
    "finetune": "finetune --data chips --init random --steps 1 --batch-size 2 --image-size 32",
    "evaluate": "evaluate model --data chips",
    "probe": "probe model --data chips",
}
USER_FILES = [
    "project/.scratch/notes.txt", "hidden/.scratch/notes.txt", "hidden/.notes.partial", "locked/.lock",
    "results/0.tif", "results/table.csv", "results/vectors.npz", "previews/0.png", "sidecars/0.tif.aux.xml",
]  # fmt: skip
INPUT_PATHS = ["scenes", "scenes/0.tif", "link", "link/0.tif", "link/maps", "soft.tif", "hard.tif", "chips", "model"]
OUTPUT_PATHS = [*INPUT_PATHS, *USER_FILES, *sorted({name.split("/")[0] for name in USER_FILES}), ".", "new", "new.csv"]


@pytest.fixture(scope="module")
def create_workspace(classifier_directory, tmp_path_factory):
    def create():
        directory = tmp_path_factory.mktemp("workspace")
        shutil.copytree(classifier_directory / "run/model", directory / "model")
        write_class_directories(directory / "chips", ("<script>", "=1+1", "Forest $x$"), 3)
        for index in range(2):
            write_raster(
                directory / f"scenes/{index}.tif", make_class_image(make_stripe_labels(index, 64, 64)), DEFAULT_BANDS
            )
        (directory / "link").symlink_to("scenes")
        (directory / "soft.tif").symlink_to("scenes/0.tif")
        os.link(directory / "scenes/0.tif", directory / "hard.tif")
        for name in USER_FILES:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text("the user's")
        return directory

    return create


@pytest.fixture
def workspace(create_workspace, monkeypatch):
    monkeypatch.chdir(create_workspace())


@settings(max_examples=30)
@example("predict", "project/../", "scenes", True)
@example("predict-one", "", "soft.tif", True)
@example("predict-one", "", "previews", False)
@example("predict", "", "sidecars", False)
@example("embed", "missing/../", "link", True)
@example("finetune", "", "project", False)
@example("finetune", "", "hidden", False)
@example("shard", "", "locked", False)
@given(
    command=st.sampled_from([*COMMANDS]),
    prefix=st.sampled_from(["", "project/../", "missing/../"]),
    output=st.sampled_from(OUTPUT_PATHS),
    overwrite=st.booleans(),
)
def test_no_command_changes_an_existing_file(create_workspace, command, prefix, output, overwrite):
    directory = create_workspace()
    overwrite = overwrite and command.startswith(("predict", "embed"))
    expected = snapshot_directory(directory)
    with chdir(directory), suppress(UserError):
        dispatch_command([*COMMANDS[command].split(), "--out", prefix + output, *["--overwrite"] * overwrite])
    actual = snapshot_directory(directory)
    changed_paths = {str(path) for path in expected if actual.get(path) != expected[path]}
    replaceable_paths = {name for name in USER_FILES if name.startswith(output)}
    if command == "predict-chips":  # the scenes are not its inputs
        replaceable_paths |= {"scenes/0.tif", "soft.tif", "hard.tif"}
    assert changed_paths <= (replaceable_paths if overwrite else set())


def test_label_table_and_mosaic_sources_count_as_inputs(run_cli, workspace):
    Path("labels.csv").write_text("path,label\nscenes/0.tif,a\nscenes/1.tif,b\n")
    rasterio.shutil.copy("scenes/0.tif", "mosaic.vrt", "VRT")
    for source, output in (("labels.csv", "project/../labels.csv"), ("mosaic.vrt", "scenes/0.tif")):
        assert "one of the inputs" in run_cli.run_expecting_error(
            "predict", "model", source, "--out", output, "--overwrite"
        )


@pytest.mark.parametrize("command", ["predict", "embed", "evaluate", "finetune", "shard"])
def test_unsupported_file_suffix_creates_no_directory(run_cli, workspace, command):
    assert "--out map.shp is not supported" in run_cli.run_expecting_error(
        *COMMANDS[command].split(), "--out", "map.shp"
    )
    assert not Path("map.shp").exists()


@pytest.mark.parametrize("corruption", ["truncated", "flipped"])
def test_corrupt_map_is_made_again(run_cli, workspace, corruption):
    arguments, path = [*COMMANDS["predict-one"].split(), "--out", "map.tif"], Path("map.tif")
    run_cli(*arguments)
    expected = path.read_bytes()
    if corruption == "truncated":
        path.write_bytes(expected[:-60])
    else:
        flip_byte(path, -6)
    assert "done already" not in run_cli(*arguments) and path.read_bytes() == expected


def test_corrupt_run_results_are_made_again(run_cli, workspace):
    arguments = [*COMMANDS["finetune"].split(), "--out", "my run"]
    run_cli(*arguments)
    expected_weights = Path("my run/model/model.safetensors").read_bytes()
    for name in ("model/model.safetensors", "model/config.json", "metrics.json", "report.html"):
        content = Path("my run", name).read_bytes()
        Path("my run", name).write_bytes(content[:-60])
        assert RunDirectory("my run").read_final_metrics(1) is None
        Path("my run", name).write_bytes(content)
    for name in ("model/model.safetensors", "metrics.json"):
        os.truncate(Path("my run", name), 100)
    assert "missing or corrupt" in run_cli(*arguments)
    assert (
        "is finished" in run_cli(*arguments) and Path("my run/model/model.safetensors").read_bytes() == expected_weights
    )
    assert (
        shlex.split(run_cli.run_expecting_error(*arguments, "--seed", 5).partition("--config")[2])[0]
        == "my run/config.yaml"
    )


def test_model_is_saved_before_the_baseline_is_fitted(run_cli, workspace, monkeypatch):
    def exhaust_memory(*_):
        raise MemoryError

    monkeypatch.setattr(FinetuneTask, "summarize_result", exhaust_memory)
    with pytest.raises(MemoryError):
        run_cli(*COMMANDS["finetune"].split(), "--out", "run")
    assert len(bimim.from_pretrained("run").config.classes) == 3


def delay_baseline(seconds, _):
    fit_baseline = FinetuneTask.summarize_result
    FinetuneTask.summarize_result = lambda *arguments: time.sleep(seconds) or fit_baseline(*arguments)


def test_ranks_wait_for_a_baseline_that_outlasts_the_timeout(workspace, tmp_path):
    inputs = ["--data", Path("chips").resolve(), "--timeout", 6, "--out", tmp_path / "run"]
    run_distributed_job(2, [*omit_data(COMMANDS["finetune"].split()), *inputs], tmp_path, partial(delay_baseline, 7))
    assert read_json(tmp_path / "run/metrics.json")["floors"]


def test_saving_keeps_the_model_of_another_library(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    (tmp_path / "model.safetensors").write_text("weights")
    with pytest.raises(UserError, match="of another program"):
        bimim.create_model("vit_nano").save_pretrained(tmp_path)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_results(directory):
    """The files of an output directory, without those that hold timings."""
    names = (".tif", ".xml", ".png", ".csv", ".tar", "model.safetensors", "manifest.json")
    return {path: content for path, content in snapshot_directory(directory).items() if path.name.endswith(names)}


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("shard", ""),
        ("finetune", ""),
        ("predict-one", ""),
        ("predict-chips", "a.csv"),
        ("embed", ""),
        ("embed", "a.npz"),
    ],
)
def test_full_disk_gives_one_error_and_a_rerun_gives_the_clean_result(
    run_cli, workspace, monkeypatch, command, file_name
):
    arguments = [*COMMANDS[command].split(), "--out", Path("out", file_name)]
    run_cli(*arguments)
    expected, expected_names = read_results("out"), snapshot_directory("out").keys()
    largest_size = max(map(len, snapshot_directory("out").values()))
    shutil.rmtree("out")
    for byte_count in (0, largest_size // 10, largest_size // 2):
        with limit_file_size(byte_count):
            message = run_cli.run_expecting_error(*arguments)
        assert "Cannot write" in message or "Could not save" in message

    # A size limit stops only at large files, so now every file fails once, when it is renamed into place.
    failed_names, replace = set(), Path.replace

    def replace_or_fail(path, target):
        if target.name not in failed_names:
            failed_names.add(target.name)
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    for _ in range(40):
        failure_count = len(failed_names)
        try:
            dispatch_command([*map(str, arguments)])
        except (UserError, OSError) as error:
            assert "No space left on device" in str(error) and len(failed_names) > failure_count
        else:
            break
    assert len(failed_names) == failure_count > 0 and read_results("out") == expected
    assert {path for path in snapshot_directory("out") if "tensorboard" not in path.parts} <= expected_names


def test_full_disk_during_compression_leaves_no_map(tmp_path, monkeypatch):
    values, copy = np.random.default_rng(0).integers(0, 3, (1, 600, 600), np.uint8), rasterio.shutil.copy
    grid = Grid("EPSG:32633", rasterio.Affine(10, 0, 0, 0, -10, 0), 600, 600)

    def write_map(path):
        with open_cog_writer(path, grid, RasterLayout.from_classes([0, 1, 2], [*"abc"]), {}) as write_rows:
            write_rows(0, values)

    def copy_with_limit(*arguments, **options):
        with limit_file_size(byte_count):
            copy(*arguments, **options)

    write_map(tmp_path / "full.tif")
    assert (read_raster(tmp_path / "full.tif") == values).all() and read_checksum(tmp_path / "full.tif") == values.sum()
    monkeypatch.setattr(rasterio.shutil, "copy", copy_with_limit)
    for byte_count in np.linspace(0, (tmp_path / "full.tif").stat().st_size - 60, 8).astype(int):  # noqa: B007
        with pytest.raises(OSError, match=r"Cannot write .*map\.tif"):
            write_map(tmp_path / "maps/map.tif")
        assert not (tmp_path / "maps").exists()
