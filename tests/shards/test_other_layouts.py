"""Layouts that are warped, that have one header per band, or whose radar values resemble other units."""

import shlex

import numpy as np
import pytest
from rasterio.transform import from_origin

from bimim.errors import UserError
from helpers.imagery import BAND_VALUES, write_raster, write_safe_product
from helpers.label_data import count_labels, read_targets, write_csv, write_image
from shards import read_image
from shards.reading.discovery import find_sources
from shards.reading.options import ReadOptions
from shards.reading.schema import infer_schema


@pytest.mark.parametrize(
    ("wavelengths", "expected_bands"),
    [((560, 668, 717), ["560nm", "668nm", "717nm"]), ((490, 560, 665), ["B02", "B03", "B04"])],
)
def test_header_of_each_band_file_overrides_its_name(tmp_path, wavelengths, expected_bands):
    for number, wavelength in enumerate(wavelengths, 2):
        path = write_raster(tmp_path / f"x_b{number}.img", np.full((8, 8), wavelength, np.uint16), driver="ENVI")
        with path.with_suffix(".hdr").open("a") as header:
            header.write(f"wavelength units = Nanometers\nwavelength = {{{wavelength}}}\n")
    image = read_image(tmp_path)
    assert (image.bands, *image.values[:, 0, 0]) == (expected_bands, *wavelengths)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_untagged_fill_is_not_averaged(tmp_path, dtype):
    heights, expected = np.full((16, 16), 100, dtype), np.full((8, 8), 100.0)
    heights[5, 2], expected[2, 1] = -9999, np.nan
    extra = write_raster(tmp_path / "heights.tif", heights, metres=5)
    image = read_image(write_image(tmp_path / "scene.tif", 8, 8), extra=str(extra))
    np.testing.assert_array_equal(image.values[-1], expected)


@pytest.mark.parametrize(
    ("crs", "origin", "west", "expected_longitude"),
    [("EPSG:32618", (505_000, 5_000_000), 0, 285), ("EPSG:3035", (4_321_000 + 5000, 3_210_000), -180, 10)],
)
def test_global_raster_is_read_at_the_scene(tmp_path, crs, origin, west, expected_longitude):
    scene = write_image(tmp_path / "scene.tif", 8, 8, crs=crs, west=origin[0], north=origin[1])
    longitudes = np.tile(np.arange(west, west + 360, dtype=np.int16), (180, 1))
    world = write_raster(tmp_path / "world.tif", longitudes, crs="EPSG:4326", transform=from_origin(west, 90, 1, 1))
    assert (read_image(scene, extra=str(world)).values[-1] == expected_longitude).all()
    assert (read_targets(scene, (8, 8), labels=world, task="regress") == expected_longitude).all()
    assert count_labels(scene, labels=world) == {(expected_longitude, str(expected_longitude)): 64}


def test_power_with_resampling_overshoot_is_converted(tmp_path):
    power = np.full((16, 16), 0.1, np.float32)
    power[0, :3] = -4, 90, -2
    assert read_image(write_raster(tmp_path / "a.tif", power, ["VV"])).values[0, 8, 8] == pytest.approx(-10)


def test_decibels_without_negative_values_follow_their_collection(tmp_path):
    for index, mean in enumerate([-12, -10, 2]):
        write_raster(tmp_path / f"{index}.tif", np.linspace(mean - 1, mean + 1, 64, dtype="f4").reshape(8, 8), ["VV"])
    sources = find_sources([tmp_path]).sources
    with infer_schema(sources, ReadOptions()).open_scene(sources[-1]) as scene:
        assert scene.read_values().mean() == pytest.approx(2)


def test_suggested_array_reference_is_shell_quoted(tmp_path):
    np.savez(tmp_path / "my cubes.npz", a=np.ones((4, 4, 30)), b=np.ones((4, 4, 30)))
    with pytest.raises(UserError) as error:
        read_image(tmp_path / "my cubes.npz")
    assert shlex.split(str(error.value).partition("as in ")[2][:-1]) == [f"{tmp_path}/my cubes.npz:a"]


def test_optical_product_as_second_source_has_its_own_metadata(tmp_path):
    radar = write_raster(tmp_path / "radar.tif", np.full((60, 60), 0.1, np.float32), ["VV"])
    product = write_safe_product(tmp_path).rename(tmp_path / "product.SAFE")
    image = read_image(radar, extra=str(product), bands="B04,VV,B02")
    assert image.values[:, 0, 0] == pytest.approx([BAND_VALUES["B04"], -10, BAND_VALUES["B02"]])
    assert image.level == "L2A"
    for key in ("red", "nir08"):
        write_raster(tmp_path / f"LC08_L2SP_190024_20200101_20200113_02_T1/{key}.tif", np.full((60, 60), 10_000, "u2"))
    image = read_image(product, extra=str(next(tmp_path.glob("LC08*"))), bands="B04,L8_B4")
    assert image.values[:, 0, 0] == pytest.approx([BAND_VALUES["B04"], 750])


def test_band_file_in_a_catalogue_has_its_product_metadata(tmp_path):
    product = write_safe_product(tmp_path).rename(tmp_path / "product.SAFE")
    catalogue = write_csv(tmp_path / "list.csv", ["path"], [[next(product.glob("**/*_B04_10m.tif"))]])
    assert read_image(catalogue).values[0, 0, 0] == BAND_VALUES["B04"]


def test_browser_export_without_parentheses_is_rescaled(tmp_path):
    path = write_raster(tmp_path / "2023-06-01_Sentinel-2_L2A_B04_Raw.tiff", np.full((8, 8), 13_107, np.uint16))
    assert read_image(path).values[0, 0, 0] == pytest.approx(2000)
