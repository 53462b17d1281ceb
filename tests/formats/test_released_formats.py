"""Shards, models and interrupted runs that each release wrote. README.md in this directory describes them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio

import bimim
from formats.generate import (
    COMMANDS,
    INTERRUPTED_JOBS,
    INTERRUPTED_STEP,
    STEP_COUNT,
    build_arguments,
    compute_outputs,
    extract_archive,
    patch_timm_weights,
    read_losses,
)

RUN_FORMAT_VERSIONS = {"dd72234": 1, "4e85281": 2, "2004216": 3}
RELEASES = list(RUN_FORMAT_VERSIONS)
INTERRUPTED_RUNS = [(release, job) for release in RELEASES for job in INTERRUPTED_JOBS]
INTERRUPTED_RUNS.remove(("dd72234", "public"))  # that release has no such recipe


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Extract the files of `release` into the working directory, and return its recorded outputs and losses."""
    monkeypatch.chdir(tmp_path)
    extract_archive("inputs", tmp_path)
    extract_archive(release, tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("release", RELEASES)
def test_shards_pass_verification(run_cli, expected):
    assert "intact" in run_cli("verify", "shards")


@pytest.mark.parametrize("release", RELEASES)
def test_models_reproduce_recorded_outputs(expected):
    assert expected["outputs"].keys() == COMMANDS.keys() - {"public"}
    for job, expected_outputs in expected["outputs"].items():
        outputs = compute_outputs(bimim.from_pretrained(f"models/{job}"), job)
        np.testing.assert_allclose(outputs, expected_outputs, rtol=1e-4, atol=1e-5, err_msg=job)


@pytest.mark.parametrize("release", RELEASES)
def test_segmenter_writes_map(run_cli, expected):
    run_cli("predict", "models/segment", "inputs/masks/images/0.tif", "--out", "map.tif")
    with rasterio.open("map.tif") as file:
        assert file.shape == (16, 16) and set(np.unique(file.read())) <= {1, 2}


@pytest.mark.parametrize(("release", "job"), INTERRUPTED_RUNS)
def test_resumed_run_reproduces_uninterrupted_losses(run_cli, expected, release, job):
    with patch_timm_weights():
        assert f"step-{INTERRUPTED_STEP}" in run_cli(*build_arguments(job, f"runs/{job}"))
    np.testing.assert_allclose(read_losses(f"runs/{job}"), expected["losses"][job], rtol=1e-4)
    assert json.loads(Path(f"runs/{job}/run.json").read_text())["format_version"] == RUN_FORMAT_VERSIONS[release]


@pytest.mark.parametrize("release", ["dd72234"])
def test_resumed_run_keeps_original_settings(run_cli, expected):
    arguments = build_arguments("pretrain", "runs/pretrain")
    assert "--views.weight is 0.2" in run_cli.run_expecting_error(*arguments, "--views.weight", 0.2)
    assert f"step-{INTERRUPTED_STEP}" in run_cli(*arguments)
    assert f"step-{STEP_COUNT}" in run_cli(
        "pretrain", "--config", "runs/pretrain/config.yaml", "--out", "runs/pretrain"
    )
    np.testing.assert_allclose(read_losses("runs/pretrain"), expected["losses"]["pretrain"], rtol=1e-4)
    assert f"step-{STEP_COUNT}" in run_cli(*arguments, "--steps", STEP_COUNT + 1)


@pytest.mark.parametrize("release", ["2004216"])
def test_run_without_stored_class_names_rejects_renamed_classes(run_cli, expected):
    shutil.copytree("models/classify", "runs/classify/model")
    Path("inputs/classes/water").rename("inputs/classes/lake")
    assert "forest, water" in run_cli.run_expecting_error(*build_arguments("classify", "runs/classify"))
