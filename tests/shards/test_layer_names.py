"""No layer is dropped, or read as another band."""

import os

import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
from rasterio.control import GroundControlPoint
from rasterio.windows import Window

from bimim import UserError
from bimim.bands import PRESETS
from helpers.imagery import make_constant_image, read_json, read_shards, write_raster
from shards import read_image
from shards.reading.discovery import find_scenes
from shards.reading.grid import Grid
from shards.reading.options import ReadOptions
from shards.reading.scene import Scene


def write_stack(path, names):
    """Layer i has the value 100 + i."""
    values = np.broadcast_to(100 + np.arange(len(names), dtype=np.uint16)[:, None, None], (len(names), 4, 4))
    return write_raster(path, values, names)


@pytest.mark.parametrize(
    ("names", "expected_bands"),
    [
        ("B2 B8 B2_1 B8_1", "B02 B08 B02#1 B08#1"),
        ("B4 B8A post_B4 post_B8A", "B04 B8A B04#post B8A#post"),
        ("SR_B4 SR_B6 SR_B4_1 SR_B6_1", "L8_B4 L8_B6 L8_B4#1 L8_B6#1"),
        ("red nir red_t2 nir_t2", "red nir red#t2 nir#t2"),
        ("red nir red_1 nir_1", "red nir red#1 nir#1"),
        ("B2 B8 B2 B8", "B02 B08 B02#1 B08#1"),
        ("sur_refl_b01 sur_refl_b04 sur_refl_b03", "modis_b1 modis_b4 modis_b3"),
        ("B2 B8 NDVI QA60 B2_mask", "B02 B08"),
        ("coastal_blue blue green_i green yellow red rededge nir", "coastal blue green_i green yellow red rededge nir"),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B7", "L7_B1 L7_B2 L7_B3 L7_B4 L7_B5 L7_B7"),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B6 SR_B7", "L8_B1 L8_B2 L8_B3 L8_B4 L8_B5 L8_B6 L8_B7"),
    ],
)
def test_stack_keeps_every_imagery_layer(tmp_path, names, expected_bands):
    image = read_image(write_stack(tmp_path / "stack.tif", names.split()))
    assert image.bands == expected_bands.split()
    assert image.values[:, 0, 0].tolist() == [*range(100, 100 + len(image.bands))]


def test_two_dates_of_thirteen_bands_are_not_a_cube(tmp_path):
    names = [band.replace("B0", "B") + suffix for suffix in ("", "_1") for band in PRESETS["s2-l1c"]]
    path = write_stack(tmp_path / "stack.tif", names)
    assert read_image(path).bands[12:15] == ["B12", "B01#1", "B02#1"]
    assert read_image(path, bands="B2_1", offset=-100).values[0, 0, 0] == 14


@pytest.mark.parametrize("names", ["SR_B2 SR_B3 SR_B4", "B1 B2 B3 B4 B5 B7"])
def test_ambiguous_band_numbers_need_sensor(tmp_path, names):
    path = write_stack(tmp_path / "stack.tif", names.split())
    with pytest.raises(UserError, match="--sensor"):
        read_image(path)
    assert "L7_B4" in read_image(path, sensor="landsat-5").bands


def test_layers_b1_to_b12_get_literal_band_list(tmp_path):
    names = [f"B{number}" for number in range(1, 13)]
    path = write_stack(tmp_path / "stack.tif", names)
    with pytest.raises(UserError, match=f"--file-bands {','.join(names)}"):
        read_image(path)
    assert read_image(path, file_bands=names, bands="B10").values[0, 0, 0] == 109


@pytest.mark.parametrize(
    ("product", "numbers", "red_band"),
    [
        ("LM05_L1TP_190031_19850102_20200918_02_T2", (1, 2, 3, 4), "M5_B2"),
        ("LM02_L1TP_204031_19770102_20200907_02_T2", (4, 5, 6, 7), "M3_B5"),
        ("LE07_L1TP_190031_20100102_20200911_02_T1", (1, 2, 3, 4), "L7_B3"),
    ],
)
def test_landsat_sensor_comes_from_product_and_gap_masks_are_ignored(tmp_path, product, numbers, red_band):
    for number in numbers:
        write_raster(tmp_path / f"{product}_B{number}.TIF", np.full((4, 4), 50 + number, np.uint8))
        write_raster(tmp_path / f"{product}_GM_B{number}.TIF", np.ones((4, 4), np.uint8))
    image = read_image(tmp_path, bands="red")
    assert image.bands == [red_band] and image.level == "L1" and (image.values == 50 + int(red_band[-1])).all()


@pytest.mark.parametrize("has_axis_attributes", [False, True])
@pytest.mark.parametrize("is_north_up", [False, True])
def test_netcdf_variables_are_bands(tmp_path, has_axis_attributes, is_north_up):
    expected, row_order = (
        np.arange(100, 160, dtype=np.int16).reshape(2, 5, 6),
        slice(None, None, 1 if is_north_up else -1),
    )
    with scipy.io.netcdf_file(tmp_path / "scene.nc", "w") as file:
        for axis, coordinates in {"y": 9000 - 10.0 * np.arange(5)[row_order], "x": 10.0 * np.arange(6)}.items():
            file.createDimension(axis, len(coordinates))
            variable = file.createVariable(axis, "f8", (axis,))
            variable[:] = coordinates
            if has_axis_attributes:
                variable.standard_name, variable.units = f"projection_{axis}_coordinate", "m"
        for band, values in zip(("B03", "B04"), expected, strict=True):
            file.createVariable(band, "i2", ("y", "x"))[:] = values[row_order]
        file.createVariable("SCL", "b", ("y", "x"))[:] = 4
    image = read_image(tmp_path)
    assert image.bands == ["B03", "B04"]
    np.testing.assert_array_equal(image.values, expected)


def write_envi(path, band_count, **header):
    np.arange(1, 1 + band_count * 6, dtype="<i2").tofile(path.with_suffix(".img"))
    fields = {"samples": 3, "lines": 2, "bands": band_count, "data type": 2, "interleave": "bsq", "byte order": 0}
    fields |= {name.replace("_", " "): f"{{{', '.join(map(str, values))}}}" for name, values in header.items()}
    path.write_text("ENVI\n" + "".join(f"{name} = {value}\n" for name, value in fields.items()))
    return path


def test_envi_header_overrides_band_names(tmp_path):
    header = {"band_names": ["Band 1", "Band 2", "Band 3", "Band 4"], "wavelength": [660, 680, 700, 717]}
    path = write_envi(tmp_path / "a.hdr", 4, bbl=[1, 0, 1, 1], **header)
    assert read_image(path).bands == ["660nm", "700nm", "717nm"] and read_image(path, bands="2").bands == ["680nm"]
    path = write_envi(tmp_path / "b.hdr", 2, band_names=["B4", "B8"], wavelength=[665, 842])
    assert read_image(path).bands == ["B04", "B08"]


def test_mat_struct_gives_cube_and_wavelengths(tmp_path):
    cube, wavelengths = np.random.default_rng(0).integers(1, 900, (7, 30, 30)), 400 + 10 * np.arange(30)
    scipy.io.savemat(tmp_path / "a.mat", {"scene": {"data": {"cube": cube}, "wavelength": wavelengths, "id": "x"}})
    with h5py.File(tmp_path / "b.mat", "w") as file:
        file["scene/data/cube"], file["scene/wavelength"] = cube.T, wavelengths[None]
    for reference in ("a.mat", "b.mat", "a.mat:scene.data.cube"):
        image = read_image(tmp_path / reference)
        assert image.bands[:2] == ["400nm", "410nm"]
        np.testing.assert_array_equal(image.values, cube.transpose(2, 0, 1))
    with Scene(find_scenes([tmp_path / "a.mat"], ReadOptions())[0], ReadOptions(), ["2of30"]) as scene:
        np.testing.assert_array_equal(scene.read_values()[0], cube[..., 1])


def test_latin_1_file_names_are_read(run_cli, tmp_path):
    for name in ("good", "truncated"):
        path = write_raster(
            tmp_path / f"in/{name}.tif", make_constant_image(["B03", "B04"]), ["B03", "B04"], compress="packbits"
        )
        path = path.rename(path.with_stem(name + os.fsdecode(b"_for\xeat")))
    path.write_bytes(path.read_bytes()[:60])
    run_cli("shard", tmp_path / "in", "--max-skipped", 0.5, "--out", tmp_path / "out")
    ((values, metadata),) = read_shards(tmp_path / "out")
    assert metadata["source"] == r"in/good_for\xeat.tif" and (values == make_constant_image(["B03", "B04"])).all()
    assert read_json(tmp_path / "out/manifest.json")["skipped"][0]["source"] == r"in/truncated_for\xeat.tif"


def test_ground_control_points_follow_windows_and_scaling(tmp_path):
    points = [GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in ((8, 12), (0, 32), (32, 0))]
    with rasterio.open(write_raster(tmp_path / "a.tif", make_constant_image(), transform=None, gcps=points)) as dataset:
        grid = Grid.from_dataset(dataset).crop_to_window(Window(4, 2, 16, 16)).scale_pixels(2)
    with rasterio.open(tmp_path / "b.tif", "w", "GTiff", 8, 8, 1, dtype="uint8", **grid.georeferencing):
        pass
    with rasterio.open(tmp_path / "b.tif") as dataset:
        (point, *_), crs = dataset.gcps
    assert (point.row, point.col, point.x, point.y, crs) == (3, 4, 22, 42, "EPSG:32633")


@pytest.mark.parametrize("band_count", [12, 40])
def test_band_numbers_are_not_read_as_wavelengths(tmp_path, band_count):
    np.save(tmp_path / "cube.npy", np.ones((64, 64, band_count), np.uint16))
    (tmp_path / "bands.txt").write_text("\n".join(map(str, range(1, band_count + 1))))
    with pytest.raises(UserError, match="not band numbers"):
        read_image(tmp_path / "cube.npy", file_bands=str(tmp_path / "bands.txt"))
