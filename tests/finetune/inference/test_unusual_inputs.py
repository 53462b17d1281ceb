"""Corrupt chips, array references, longitudes beyond 180 degrees, and output paths of other files."""

import os
import shutil

import numpy as np
import pytest
from rasterio.io import DatasetWriter
from rasterio.transform import from_origin

from bimim.bands import DEFAULT_BANDS
from bimim.errors import UserError
from bimim.utils.files import check_output_path
from helpers.imagery import (
    make_stripe_labels,
    make_textured_image,
    read_csv,
    read_json,
    read_raster,
    write_class_directories,
    write_raster,
)
from helpers.label_data import write_image


def test_one_corrupt_chip_in_a_hundred_is_skipped(run_cli, classifier_directory, tmp_path):
    data, model = write_class_directories(tmp_path / "data", ["<script>"], 100), classifier_directory / "run"
    os.truncate(data / "<script>/chip_0_0.tif", 100)
    assert "Skipped" in run_cli("predict", model, data, "--out", tmp_path / "chips.csv")
    assert [row["class"] == "" for row in read_csv(tmp_path / "chips.csv")] == [True] + [False] * 99
    run_cli("evaluate", model, "--data", data, "--out", tmp_path / "evaluation")
    assert read_json(tmp_path / "evaluation/metrics.json")["skipped_images"] == 1
    os.truncate(data / "<script>/chip_0_1.tif", 100)
    assert "chip_0_1.tif cannot be read" in run_cli.run_expecting_error(
        "embed", model, data, "--out", tmp_path / "chips.npz"
    )
    assert "chip_0_1.tif cannot be read" in run_cli.run_expecting_error(
        "predict", model, data, "--out", tmp_path / "maps"
    )


def test_file_of_an_array_reference_is_an_input(run_cli, pretrained_run, tmp_path):
    path = tmp_path / "chips.npz"
    np.savez(path, first=make_textured_image(0).T, second=make_textured_image(1).T)
    message = run_cli.run_expecting_error(
        "embed", pretrained_run, f"{path}:first", "--file-bands", "s2-10", "--out", path, "--overwrite"
    )
    assert "is one of the inputs" in message
    assert [*np.load(path)] == ["first", "second"]


def test_chip_longitude_is_wrapped(run_cli, pretrained_run, tmp_path):
    georeferencing = {"crs": "EPSG:4326", "transform": from_origin(285, 1, 9e-5, 9e-5)}
    chip = write_raster(tmp_path / "a.tif", make_textured_image(0), DEFAULT_BANDS, **georeferencing)
    run_cli("embed", pretrained_run, chip, "--out", tmp_path / "chips.npz")
    assert np.load(tmp_path / "chips.npz")["longitude"] == pytest.approx([-75 + 16 * 9e-5])


def test_inspect_replaces_only_its_own_picture(run_cli, tmp_path):
    scene = write_image(tmp_path / "a.tif")
    mask = write_raster(tmp_path / "a_mask.png", np.ones((32, 32), np.uint8), driver="PNG")
    content = mask.read_bytes()
    assert "a_mask.png exists" in run_cli.run_expecting_error("inspect", scene, "--picture", mask)
    assert mask.read_bytes() == content
    for _ in range(2):
        assert "32 x 32 px" in run_cli("inspect", scene, "--picture", tmp_path / "preview.png")


def test_output_name_that_is_not_utf8_is_rejected(tmp_path):
    with pytest.raises(UserError, match="is not a UTF-8 name"):
        check_output_path(tmp_path / os.fsdecode("forêt".encode("latin-1")))


def test_truncated_split_file_is_written_again(run_cli, finetune_arguments, classifier_directory, tmp_path):
    run = shutil.copytree(classifier_directory / "run", tmp_path / "run")
    os.truncate(run / "split.csv", 200)
    assert "is finished" in run_cli(
        *finetune_arguments, "--data", classifier_directory / "data", "--steps", 60, "--batch-size", 8, "--out", run
    )
    assert read_csv(run / "split.csv") == read_csv(classifier_directory / "run/split.csv")


def test_second_prediction_keeps_the_temporary_file_of_the_first(run_cli, segmenter_directory, tmp_path, monkeypatch):
    arguments = ["predict", segmenter_directory / "run", "--quick-look", "false", "--out", tmp_path / "maps"]
    write_rows = DatasetWriter.write

    def run_second_prediction(file, values, window):
        monkeypatch.undo()
        run_cli(*arguments, segmenter_directory / "data/images/1.tif")
        write_rows(file, values, window=window)

    monkeypatch.setattr(DatasetWriter, "write", run_second_prediction)
    run_cli(*arguments, segmenter_directory / "data/images/0.tif")
    for index in range(2):
        assert (read_raster(tmp_path / f"maps/{index}.tif") == make_stripe_labels(index)).mean() > 0.9
