"""`suspect_labels.geojson` ranks wrong labels first, at their locations."""

import shutil

import numpy as np
import pyogrio
import pytest
from rasterio.warp import transform

import bimim
from bimim.bands import DEFAULT_BANDS
from finetune.evaluation.label_audit import blend_probabilities, compute_suspicion
from helpers.imagery import NORTH, WEST, make_class_image, read_json, read_raster, write_raster


def read_suspects(directory):
    """Return each feature's properties, with its row and column on the grid of the test imagery."""
    features = read_json(directory / "suspect_labels.geojson")["features"]
    assert pyogrio.read_info(directory / "suspect_labels.geojson")["features"] == len(features)
    for feature in features:
        (x,), (y,) = transform("EPSG:4326", "EPSG:32633", *zip(feature["geometry"]["coordinates"]))
        feature["properties"]["position"] = round((NORTH - y) / 10, 1), round((x - WEST) / 10, 1)
    return [feature["properties"] for feature in features]


@pytest.mark.parametrize(("train_error_count", "expected_score"), [(0, 0.9), (2, 0)])
def test_agreement_of_model_counts_unless_it_has_memorised_labels(train_error_count, expected_score):
    targets, is_trained = np.zeros(8, int), np.arange(8) < 4
    probabilities = np.eye(2)[[0, 0, *[train_error_count // 2] * 2, 0, 0, 1, 1]]
    blended = blend_probabilities(probabilities, np.tile([0.1, 0.9], (8, 1)), targets, is_trained)
    assert compute_suspicion(blended, targets)[0][0] == pytest.approx(expected_score)


def test_chip_in_wrong_directory_is_ranked_first(classifier_directory, tmp_path):
    data = shutil.copytree(classifier_directory / "data", tmp_path / "data")
    (data / "=1+1/chip_1_3.tif").rename(data / "<script>/chip_1_3.tif")
    result = bimim.evaluate_model(classifier_directory / "run", data, tmp_path / "out")
    (suspect,) = read_suspects(tmp_path / "out")
    assert (suspect["label"], suspect["predicted"], suspect["position"]) == ("<script>", "=1+1", (-84, 316))
    assert (result.metrics["checked_labels"], result.metrics["suspect_labels"]) == (24, 1)
    assert "<script>" not in (tmp_path / "out/report.html").read_text()


def test_wrong_patch_of_mask_is_ranked_first(segmenter_directory, tmp_path):
    data = shutil.copytree(segmenter_directory / "data", tmp_path / "data")
    labels = read_raster(data / "labels/0.tif")
    labels[0, 20:25, 4:9] = 40
    write_raster(data / "labels/0.tif", labels)
    bimim.evaluate_model(segmenter_directory / "run", data, tmp_path / "out")
    suspect = read_suspects(tmp_path / "out")[0]
    assert (suspect["predicted"], suspect["pixel_count"], suspect["position"]) == ("water", 25, (22.5, 6.5))


@pytest.mark.parametrize("options", [{"image_size": 16}, {"config": "pixel", "window": 3, "label_step": 2}])
def test_wrong_training_label_is_ranked_first(pretrained_run, tmp_path, options):
    classes, labels = 1 + np.arange(96)[None].repeat(96, 0) // 32, np.full((96, 96), 255, np.uint8)
    labels[8::16, 8::16] = classes[8::16, 8::16]
    labels[40, 8] = 3
    write_raster(tmp_path / "scene.tif", make_class_image(classes), DEFAULT_BANDS)
    options = options | {"labels": write_raster(tmp_path / "labels.tif", labels), "steps": 20, "batch_size": 8}
    init = None if "window" in options else pretrained_run
    bimim.finetune_model(tmp_path / "scene.tif", tmp_path / "run", init=init, **options)
    suspect = read_suspects(tmp_path / "run")[0]
    assert (suspect["split"], suspect["label"], suspect["position"]) == ("train", "3", (40.5, 8.5))
