"""Regression targets are physical values, whatever their storage."""

import numpy as np
import pytest
import rasterio

from bimim.errors import UserError
from helpers.imagery import write_raster
from helpers.label_data import count_labels, read_targets, write_csv, write_image, write_images, write_squares


@pytest.fixture
def scene(tmp_path):
    return write_image(tmp_path / "scene.tif")


@pytest.mark.parametrize(
    "values", [["310.5", "-4.25", "NA", "-9999"], ["310,5", "-4,25", "", "-9999"], [310.5, -4.25, None, -9999.0]]
)
def test_polygon_values_are_numbers(scene, tmp_path, values):
    rows = [{"id": index, "name": f"plot {index}", "biomass": value} for index, value in enumerate(values)]
    targets = read_targets(scene, (32, 32), task="regress", labels=write_squares(tmp_path / "plots.geojson", rows))
    np.testing.assert_array_equal(targets[0, ::8], [310.5, -4.25, np.nan, np.nan])


@pytest.mark.parametrize(
    ("values", "message"), [(["1.5", "tall"], "'tall', but regression"), (["1,250", "7"], "thousands")]
)
def test_polygon_text_that_is_no_clear_number_is_rejected(scene, tmp_path, values, message):
    labels = write_squares(tmp_path / "plots.geojson", [{"biomass": value} for value in values])
    with pytest.raises(UserError, match=message):
        count_labels(scene, task="regress", labels=labels)


@pytest.mark.parametrize(
    ("dtype", "fill_value", "options"),
    [("int16", -9999, {}), ("uint16", 65535, {}), ("float32", 9.97e36, {}), ("int16", 0, {"ignore_label": "0"})],
)
def test_fill_is_removed_before_scale_and_offset(scene, tmp_path, dtype, fill_value, options):
    values = np.tile(np.repeat([1569, 255, fill_value, 3], 8), (32, 1)).astype(dtype)
    with rasterio.open(labels := write_raster(tmp_path / "height.tif", values), "r+") as dataset:
        dataset.scales, dataset.offsets = [0.01], [-2]
    targets = read_targets(scene, (32, 32), task="regress", labels=labels, **options)
    np.testing.assert_allclose(targets[0, ::8], [13.69, 0.55, np.nan, -1.97], rtol=1e-6)
    with pytest.raises(UserError, match="--config regress"):
        count_labels(scene, labels=labels)


def test_finer_measurements_are_averaged_without_their_fill(scene, tmp_path):
    values = np.tile(np.array([[10, 20], [30, 40]], np.float32), (32, 32))
    values[0, 0] = values[0, 2:4] = values[1, 2] = -9999
    targets = read_targets(
        scene, (32, 32), task="regress", labels=write_raster(tmp_path / "height.tif", values, metres=5)
    )
    expected = np.full((32, 32), 25.0)
    expected[0, :2] = 30, np.nan
    np.testing.assert_allclose(targets, expected, rtol=1e-6)


def test_coarser_measurements_are_repeated_within_their_extent(scene, tmp_path):
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    targets = read_targets(
        scene, (32, 32), task="regress", labels=write_raster(tmp_path / "height.tif", values, metres=30)
    )
    np.testing.assert_array_equal(targets, np.pad(np.kron(values, np.ones((3, 3))), (0, 8), constant_values=np.nan))


def test_measurements_do_not_train_as_classes(scene, tmp_path):
    noise = np.random.default_rng(0).integers(20, 235, (32, 32))
    gradient = np.add.outer(np.arange(32), 2 * np.arange(32)) // 2
    decimals = ["310.5", "42.5"]
    for data, options in (
        (scene, {"labels": write_raster(tmp_path / "noise.tif", noise.astype(np.int16))}),
        (scene, {"labels": write_raster(tmp_path / "gradient.tif", gradient.astype(np.int16))}),
        (scene, {"labels": write_squares(tmp_path / "plots.geojson", [{"biomass": text} for text in decimals])}),
        (
            write_csv(tmp_path / "table.csv", ["path", "label"], zip(write_images(tmp_path, 2), decimals, strict=True)),
            {},
        ),
    ):
        with pytest.raises(UserError, match="--config regress"):
            count_labels(data, **options)
    regions = np.kron(np.arange(1, 65).reshape(8, 8), np.ones((4, 4))).astype(np.uint8)
    assert len(count_labels(scene, labels=write_raster(tmp_path / "regions.tif", regions))) == 64
