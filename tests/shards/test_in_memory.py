"""NumPy arrays and xarray objects are read like the equivalent files."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from affine import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

from bimim import UserError
from helpers.imagery import NORTH, WEST, make_textured_image, write_raster
from shards import read_image
from shards.reading.discovery import attach_cloud_files, find_scenes
from shards.reading.in_memory import build_array_source
from shards.reading.options import ReadOptions
from shards.reading.scene import Scene
from shards.reading.schema import infer_schema

BANDS = ["B02", "B03", "B04", "B08"]
VALUES = make_textured_image(1, BANDS, 12, 18)
TRANSFORM = Affine(10, 0, WEST, 0, -10, NORTH)


def make_data_array(values=VALUES, bands=BANDS, **attributes):
    """Return a DataArray laid out as by rioxarray, on the grid of `write_raster`."""
    coordinates = {
        "band": bands,
        "y": NORTH - 5 - 10.0 * np.arange(values.shape[1]),
        "x": WEST + 5 + 10.0 * np.arange(values.shape[2]),
        "spatial_ref": ((), 0, {"crs_wkt": CRS.from_epsg(32633).wkt}),
    }
    return xr.DataArray(values, coordinates, ("band", "y", "x"), attrs=attributes)


@pytest.mark.parametrize(
    ("values", "bands", "options"),
    [
        (VALUES, BANDS, {}),
        (VALUES + 1000, BANDS, {"offset": -1000}),
        (VALUES / 10_000, BANDS, {}),
        (VALUES / 10_000, BANDS, {"scale": 10_000}),
        (np.where(VALUES % 7, VALUES, 65_535).astype(np.uint16) * (VALUES % 5 > 0), BANDS, {}),
        (np.where(VALUES % 7, VALUES, np.nan).astype(np.float32), BANDS, {}),
        (VALUES[:3].astype(np.uint8), "rgb", {}),
        (VALUES[:2] / [[[5000]], [[70_000]]], ["VV", "VH"], {}),
        (VALUES, ["B2", "B3", "SCL", "dem"], {"sensor": "landsat-8"}),
    ],
)
def test_array_equals_file_and_is_not_modified(tmp_path, values, bands, options):
    original = values.copy()
    expected = read_image(
        write_raster(tmp_path / "a.tif", values, photometric="minisblack"), file_bands=bands, **options
    )
    for image in (read_image(values, bands=bands, **options), read_image(values, file_bands=bands, **options)):
        assert (image.bands, image.units, image.crs) == (expected.bands, expected.units, None)
        np.testing.assert_array_equal(image.values, expected.values, strict=True)
    np.testing.assert_array_equal(values, original)


@pytest.mark.parametrize("dtype", ["float16", "int64", ">u2"])
def test_strided_array_of_any_dtype_is_read_by_window(dtype):
    values = np.ascontiguousarray(VALUES.transpose(1, 2, 0), dtype).transpose(2, 0, 1)
    image = read_image(values, file_bands=BANDS, bands="B08,B02", window=Window(3, 2, 5, 4))
    np.testing.assert_array_equal(image.values, values[[3, 0], 2:6, 3:8])
    np.testing.assert_array_equal(read_image(values[2], bands="B04").values, values[2:3])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_masked_values_are_nodata(dtype):
    values = np.ma.masked_array((VALUES[:3] % 200 + 3).astype(dtype), VALUES[:3] % 3 == 0)
    np.testing.assert_array_equal(read_image(values, bands="rgb").values, values.astype(float).filled(np.nan))


@pytest.mark.parametrize(
    "array",
    [
        make_data_array(),
        make_data_array().transpose("x", "band", "y"),
        make_data_array().expand_dims(time=[np.datetime64("2024-01-02")]),
        make_data_array(bands=np.array(BANDS, "S")),
        make_data_array(bands=[1, 2, 3, 4], long_name=tuple(BANDS)),
        make_data_array(VALUES[::-1], [1, 2, 3, 4], long_name=(*BANDS[::-1], "B11")).sel(band=[4, 3, 2, 1]),
        make_data_array(bands=[1, 2, 3, 4], long_name=tuple(BANDS)).to_dataset(name="band_data"),
        make_data_array().to_dataset("band").reset_coords("spatial_ref"),
        make_data_array(grid_mapping="utm").rename(spatial_ref="utm"),
        make_data_array(crs="EPSG:32633").drop_vars("spatial_ref"),
        make_data_array(crs=CRS.from_epsg(32633)).drop_vars("spatial_ref"),
        make_data_array().drop_vars("spatial_ref").assign_coords(epsg=32633),
        make_data_array().to_dataset("band").drop_vars("spatial_ref").assign_attrs(epsg=np.int64(32633)),
    ],
)
def test_xarray_layouts_give_the_same_image(array):
    image = read_image(array)
    assert (image.bands, image.crs, image.transform) == (BANDS, "EPSG:32633", TRANSFORM)
    np.testing.assert_array_equal(image.values, VALUES)
    np.testing.assert_array_equal(read_image(array, bands="B04").values, VALUES[2:3])


def test_bands_name_the_layers_of_an_unnamed_data_array():
    assert read_image(make_data_array(bands=[1, 2, 3, 4]), bands=BANDS).bands == BANDS
    assert read_image(make_data_array().sel(band="B04")).bands == ["B04"]
    assert read_image(make_data_array(bands=[1, 2, 3, 4], long_name=BANDS).sel(band=[3])).bands == ["B04"]
    assert read_image(make_data_array().sel(band="B04", drop=True).rename("stack"), bands="B04").bands == ["B04"]
    cube = make_data_array(bands=[1, 2, 3, 4]).assign_coords(wavelength=("band", [0.45, 0.5, 0.55, 0.6]))
    assert read_image(cube).bands == ["450nm", "500nm", "550nm", "600nm"]


def test_attributes_give_nodata_scale_and_offset():
    image = read_image(make_data_array(_FillValue=np.uint16(501), scale_factor=1e-4, add_offset=0.01))
    np.testing.assert_array_equal(image.values, np.where(VALUES == 501, np.nan, VALUES + 100.0))
    assert not image.valid[0, 0, 0]


def test_ascending_latitudes_keep_their_row_order():
    coordinates = {"band": BANDS, "lat": np.float32(45 + 1e-4 * np.arange(12)), "lon": 9 + 1e-4 * np.arange(18)}
    image = read_image(xr.DataArray(VALUES, coordinates, coordinates.keys()))
    assert image.crs == "EPSG:4326" and image.transform @ (0.5, 11.5) == pytest.approx((9, 45.0011), abs=1e-5)
    np.testing.assert_array_equal(image.values, VALUES)


@pytest.mark.parametrize(
    ("array", "bands", "message"),
    [
        (VALUES, None, "4 bands without names.*Pass bands="),
        (VALUES.transpose(1, 2, 0), BANDS, "12 bands, but bands= names 4.*bands, height, width"),
        (VALUES[None], BANDS, r"shape \(1, 4, 12, 18\)"),
        (VALUES[:, :0], BANDS, "empty"),
        (make_data_array().isel(y=[]), None, "empty"),
        (VALUES.tolist(), BANDS, "not list"),
        (VALUES.astype(object), BANDS, "dtype object"),
        (xr.DataArray(VALUES), BANDS, "none is recognised as its y axis"),
        (make_data_array().expand_dims(time=2), None, "one date"),
        (make_data_array().to_dataset("band").expand_dims(run=2), None, "one band axis"),
        (make_data_array().isel(x=[0, 1, 3]), None, "x coordinate is not evenly spaced"),
        (make_data_array(bands=[2, 1, 3, 4], long_name=BANDS), None, "reordered"),
        (make_data_array(crs="UTM").drop_vars("spatial_ref"), None, "CRS cannot be parsed"),
        (make_data_array().assign_coords(spatial_ref=((), 0, {"grid_mapping_name": "mercator"})), None, "no WKT"),
        (make_data_array(nodata="none"), None, "nodata must be one number"),
    ],
)
def test_ambiguous_array_is_rejected(array, bands, message):
    with pytest.raises(UserError, match=message):
        read_image(array, bands=bands)


def test_declared_bands_may_not_contradict_the_coordinate():
    with pytest.raises(UserError, match="bands= contradicts"):
        Scene(build_array_source(make_data_array(), BANDS[::-1]), ReadOptions())


@pytest.mark.parametrize("factor", [0.5, 1, 3])
def test_scene_is_resampled_and_paired_like_a_file(tmp_path, factor):
    values, bands = np.concatenate([VALUES * (VALUES % 9 > 0), 4 + 5 * (VALUES[:1] % 2)]), [*BANDS, "SCL"]
    options = ReadOptions(extra=str(write_raster(tmp_path / "dem.tif", VALUES[0], ["dem"])))
    results = []
    for path in (write_raster(tmp_path / "a.tif", values, bands), build_array_source(make_data_array(values, bands))):
        (source,) = attach_cloud_files(find_scenes([path], options), [path])
        grid = Scene(replace(source, extra=None), ReadOptions()).grid.scale_pixels(factor)
        with infer_schema([source], options).open_scene(source, grid) as scene:
            assert scene.bands == [*BANDS, "dem"] and scene.level == "L2A"
            results.append([*scene.read_values(), scene.read_cloud_mask(grid.full_window)])
    np.testing.assert_array_equal(*results)


def test_numpy_input_does_not_import_xarray():
    program = "import sys, numpy, shards; shards.read_image(numpy.ones((8, 8)), bands='B04')"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'xarray' not in sys.modules"], check=True)
