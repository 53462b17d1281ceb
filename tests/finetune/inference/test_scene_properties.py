"""Maps follow their scene's georeferencing, cloud layer, processing level and pixel sizes."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint

import bimim
from bimim.bands import DEFAULT_BANDS
from helpers.imagery import NORTH, WEST, make_class_image, make_stripe_labels, read_raster, write_raster

LABELS = make_stripe_labels(2, 64, 96)
NO_QUICK_LOOK = ["--quick-look", "false"]


def write_scene(path, values, **georeferencing):
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], dtype=values.dtype, **georeferencing) as dataset:
        dataset.write(values)
        dataset.descriptions = DEFAULT_BANDS
    return path


@pytest.mark.parametrize(("kind", "cell_size"), [("segmenter", 1), ("classifier", 32)])
def test_map_keeps_ground_control_points(run_cli, request, tmp_path, kind, cell_size):
    corners = [(0, 0), (0, 96), (64, 0), (64, 96)]
    points = [GroundControlPoint(row, column, WEST + 10 * column, NORTH - 10 * row) for row, column in corners]
    scene = write_scene(tmp_path / "scene.tif", make_class_image(LABELS), gcps=points, crs="EPSG:32633")
    run_cli(
        "predict",
        request.getfixturevalue(f"{kind}_directory") / "run",
        scene,
        *NO_QUICK_LOOK,
        "--out",
        tmp_path / "map.tif",
    )
    with rasterio.open(tmp_path / "map.tif") as dataset:
        actual_points, crs = dataset.gcps
    assert crs == "EPSG:32633"
    actual = [(point.row * cell_size, point.col * cell_size, point.x, point.y) for point in actual_points]
    assert actual == [(point.row, point.col, point.x, point.y) for point in points]


def test_each_axis_is_resampled_by_its_own_factor(run_cli, segmenter_directory, tmp_path):
    transform = rasterio.Affine(5, 0, WEST, 0, -10, NORTH)
    write_scene(tmp_path / "narrow.tif", make_class_image(LABELS).repeat(2, 2), crs="EPSG:32633", transform=transform)
    write_raster(tmp_path / "square.tif", make_class_image(LABELS), DEFAULT_BANDS)
    output = run_cli(
        "predict", segmenter_directory / "run", *tmp_path.glob("*.tif"), *NO_QUICK_LOOK, "--out", tmp_path / "maps"
    )
    assert "pixels of 5 x 10 m and the model of 10 m" in output
    actual, expected = (read_raster(tmp_path / f"maps/{name}.tif") for name in ("narrow", "square"))
    np.testing.assert_array_equal(actual, expected.repeat(2, 2))


@pytest.mark.parametrize(
    ("options", "class_name", "is_masked"),
    [([], "water", True), (["--mask-clouds", "false"], "water", False), ([], "Thick cloud", False)],
)
def test_clouds_are_masked_by_default(run_cli, segmenter_directory, tmp_path, options, class_name, is_masked):
    scene_classes = np.full((1, 64, 96), 4, np.uint16)
    scene_classes[:, :16], scene_classes[:, 16:32] = 9, 3  # cloud, and its shadow
    values = np.concatenate([make_class_image(LABELS), scene_classes])
    scene = write_raster(tmp_path / "scene.tif", values, [*DEFAULT_BANDS, "SCL"])
    model = bimim.from_pretrained(segmenter_directory / "run")
    model.config = replace(model.config, classes=[class_name, "b", "c"])
    model.save_pretrained(tmp_path / "model")
    output = run_cli("predict", tmp_path / "model", scene, *options, *NO_QUICK_LOOK, "--out", tmp_path / "map.tif")
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif") == 255, (scene_classes != 4) & is_masked)
    assert ("50.0% of" in output) == is_masked


def test_other_processing_level_is_rejected(run_cli, segmenter_directory, tmp_path):
    model = bimim.from_pretrained(segmenter_directory / "run")
    model.encoder.config = replace(model.encoder.config, input=replace(model.encoder.config.input, levels=["L2A"]))
    model.save_pretrained(tmp_path / "model")
    assert "processing level L2A" in (tmp_path / "model/README.md").read_text()
    scene = write_raster(
        tmp_path / "S2A_MSIL1C_20190101T100000_N0207_R022_T33UUP.tif", make_class_image(LABELS), DEFAULT_BANDS
    )
    labels = write_raster(tmp_path / "labels.tif", LABELS.astype(np.uint8))
    prediction = ["predict", tmp_path / "model", scene, *NO_QUICK_LOOK, "--out", tmp_path / "map.tif"]
    evaluation = ["evaluate", tmp_path / "model", "--data", scene, "--labels", labels, "--out", tmp_path / "out"]
    assert "--level L2A" in run_cli.run_expecting_error(*prediction) and "--level L2A" in run_cli.run_expecting_error(
        *evaluation
    )
    run_cli(*prediction, "--level", "L2A")
    run_cli("embed", tmp_path / "model", scene, "--out", tmp_path / "tokens.tif")
    assert (read_raster(tmp_path / "map.tif") == LABELS).mean() > 0.9
