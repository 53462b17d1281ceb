"""Provider layouts are read as named bands on one grid."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.windows import Window

from bimim import UserError
from bimim.bands import DEFAULT_BANDS, PRESETS
from helpers.imagery import (
    BAND_VALUES,
    WEST,
    make_constant_image,
    read_json,
    read_shards,
    write_band_files,
    write_raster,
    write_safe_product,
)
from helpers.servers import RangeFileHandler, serve_directory
from shards import read_image


def run_inspect(run_cli, *arguments):
    run_cli("inspect", *arguments, "--json")
    return json.loads(run_cli.out)


@pytest.mark.parametrize(
    "pattern",
    [
        "{band}.tif",
        "{short}.TIF",
        "T33UUP_20200101T100031_{band}_{metres}m.tif",
        "R{metres}m/{band}.tif",
        "HLS.S30.T10SEG.2020001T190000.v2.0.{band}.tif",
        "SENTINEL2A_20200101-104852-083_L2A_T31TCJ_C_V2-2_FRE_{short}.tif",
        "{band}-red river.tif",
    ],
)
def test_bands_at_three_resolutions_are_resampled_to_one_grid(pattern, tmp_path):
    write_band_files(tmp_path, pattern)
    write_raster(tmp_path / pattern.format(band="TCI", short="TCI", metres=10), np.ones((3, 60, 60), np.uint8))
    image = read_image(tmp_path)
    expected = make_constant_image(PRESETS["s2-l1c"], 60)
    expected[:, :6, 6:12] += 500
    assert image.bands == PRESETS["s2-l1c"] and image.transform.a == 10
    np.testing.assert_array_equal(image.values, expected)


@pytest.fixture(scope="module")
def noisy_scene(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("scene"), np.random.default_rng(0)
    expected = []
    for band, step in (("B01", 6), ("B02", 1), ("B05", 2)):
        values = rng.integers(1, 9000, (-(-701 // step), -(-650 // step)), np.uint16)
        write_raster(directory / f"{band}.tif", values, metres=10 * step)
        expected.append(values.repeat(step, 0).repeat(step, 1)[:701, :650])
    return directory, np.stack(expected)


@given(st.integers(0, 700), st.integers(0, 649), st.integers(1, 200), st.integers(1, 200))
def test_window_equals_slice_of_full_image(noisy_scene, top, left, height, width):
    directory, expected = noisy_scene
    window = Window(left, top, min(width, 650 - left), min(height, 701 - top))
    np.testing.assert_array_equal(
        read_image(directory, window=window).values, expected[:, top : top + height, left : left + width]
    )


def test_shifted_band_is_aligned_by_coordinates(tmp_path):
    write_raster(tmp_path / "B02.tif", make_constant_image(["B02"]))
    write_raster(tmp_path / "B03.tif", make_constant_image(["B03"]), west=WEST + 100)
    green = read_image(tmp_path).values[1]
    assert np.isnan(green[:, :10]).all() and (green[:, 10:] == BAND_VALUES["B03"]).all()


def test_offset_depends_on_metadata_and_not_on_date(run_cli, tmp_path):
    with_offset = write_safe_product(tmp_path, "05.00", -1000, added_offset=1000, acquisition_date="20170101")
    without_offset = write_safe_product(tmp_path, "02.14", 0, added_offset=0, acquisition_date="20230101")
    with rasterio.open(next(with_offset.rglob("*_B02_10m.tif")), "r+") as file:
        file.write(np.zeros((1, 1, 1), np.uint16), window=Window(59, 59, 1, 1))
    actual, expected = read_image(with_offset).values, read_image(without_offset).values
    assert np.isnan(actual[1, 59, 59]) and actual[1, 30, 30] == BAND_VALUES["B02"]
    np.testing.assert_array_equal(actual[..., :59], expected[..., :59])
    archive = shutil.make_archive(tmp_path / "product", "zip", tmp_path, with_offset.name)
    for path in (with_offset, archive, with_offset / "MTD_MSIL2A.xml", next(with_offset.rglob("R10m"))):
        assert run_inspect(run_cli, path)["offset"] == -1000


def test_overridden_offset_is_recorded(run_cli, tmp_path):
    product = write_safe_product(tmp_path, added_offset=0)
    assert read_image(product, offset=0).values[1, 30, 30] == BAND_VALUES["B02"]
    run_cli("shard", product, "--offset", 0, "--out", tmp_path / "shards")
    assert read_json(tmp_path / "shards/manifest.json")["offsets"] == [{"offset": 0, "from": "--offset", "scenes": 1}]


@pytest.mark.parametrize(("added_offset", "offset"), [(1000, -1000), (0, 0)])
def test_product_name_determines_offset_unless_provider_removed_it(run_cli, tmp_path, added_offset, offset):
    directory = write_band_files(
        tmp_path / "S2A_MSIL2A_20220706T085611_N0400_R007_T33NZA_20220706T153419", added_offset=added_offset
    )
    assert run_inspect(run_cli, directory)["offset"] == offset


def test_scale_tags_and_nodata_tag_are_applied(tmp_path):
    values = np.full((2, 8, 8), 3000, np.int16)
    values[:, 0], values[:, 1] = -9999, 0
    with rasterio.open(write_raster(tmp_path / "a.tif", values, ["B2", "B3"], nodata=-9999), "r+") as file:
        file.scales, file.offsets = [0.0001] * 2, [-0.1] * 2
    image = read_image(tmp_path / "a.tif")
    assert not image.valid[:, :2].any() and (image.values[:, 2:] == 2000).all()


def test_landsat_bands_are_not_sentinel_bands(run_cli, tmp_path):
    for number in range(1, 8):
        write_raster(tmp_path / f"scene/x_B{number}.TIF", np.full((8, 8), 10_000 + number, np.uint16))
    assert "--sensor" in run_cli.run_expecting_error("inspect", tmp_path / "scene")
    assert run_inspect(run_cli, tmp_path / "scene", "--sensor", "landsat-8")["units"][0] == "raw"
    scaling = "".join(
        f"REFLECTANCE_MULT_BAND_{number} = {scale}\nREFLECTANCE_ADD_BAND_{number} = {offset}\n"
        for scale, offset in ((2.75e-5, -0.2), (2e-5, -0.1))
        for number in range(1, 8)
    )
    (tmp_path / "scene/x_MTL.txt").write_text(f'SPACECRAFT_ID = "LANDSAT_9"\n{scaling}')
    archive = shutil.make_archive(tmp_path / "bundle", "tar", tmp_path / "scene")
    for path in (tmp_path / "scene", archive):
        assert run_inspect(run_cli, path, "--bands", "B5")["mean"] == {"L8_B5": pytest.approx(10_005 * 0.275 - 2000)}


def test_radar_power_and_decibels_give_equal_values(tmp_path):
    decibels = np.random.default_rng(0).uniform(-25, 2, (2, 8, 8))
    decibels[:, 0] = np.nan
    write_raster(tmp_path / "db.tif", decibels, ["VV", "VH"])
    for number, band in enumerate(("vv", "vh")):
        name = f"s1a-iw-grd-{band}-20200607t010800-20200607t010825-032904-03cfba-00{number + 1}.tiff"
        write_raster(tmp_path / "power" / name, np.nan_to_num(10 ** (decibels[number] / 10)))
    for image in (read_image(tmp_path / "db.tif"), read_image(tmp_path / "power")):
        assert image.bands == ["VV", "VH"] and image.units == ["dB", "dB"]
        np.testing.assert_allclose(image.values, decibels, atol=1e-4)


@pytest.mark.parametrize("names", [None, [f"Band {n}" for n in range(1, 14)], [f"b{n}" for n in range(1, 14)]])
def test_unnamed_bands_are_rejected_with_matching_presets(run_cli, tmp_path, names):
    path = write_raster(tmp_path / "stack.tif", make_constant_image(PRESETS["eurosat"]), names)
    message = run_cli.run_expecting_error("inspect", path)
    assert "stack.tif" in message and "s2-l1c or eurosat" in message
    assert "has 13 bands, but --file-bands names 12" in run_cli.run_expecting_error(
        "inspect", path, "--file-bands", "s2-l2a"
    )
    assert run_inspect(run_cli, path, "--file-bands", "EuroSAT")["mean"] == BAND_VALUES


def test_file_bands_may_not_contradict_the_file(run_cli, tmp_path):
    path = write_raster(tmp_path / "stack.tif", make_constant_image(PRESETS["eurosat"]), PRESETS["eurosat"])
    assert "contradicts" in run_cli.run_expecting_error("inspect", path, "--file-bands", "s2-l1c")
    assert "lacks the band VV" in run_cli.run_expecting_error("inspect", path, "--bands", "B02,VV")


def test_stacks_named_like_bands_are_not_merged(run_cli, tmp_path):
    for cell in ("B1", "B2"):
        write_raster(tmp_path / f"tile_{cell}.tif", make_constant_image())
    assert "10 bands without names" in run_cli.run_expecting_error("inspect", tmp_path)
    assert run_inspect(run_cli, tmp_path, "--file-bands", "s2-10")["scenes"] == 2


def test_png_keeps_black_pixels_and_masks_transparent_pixels(tmp_path):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[..., 0], pixels[2:, :, 3] = 200, 255
    Image.fromarray(pixels).save(tmp_path / "cloud_1.png")
    image = read_image(tmp_path)
    assert image.bands == ["red", "green", "blue"] and image.values[:, 4, 4].tolist() == [200, 0, 0]
    assert not image.valid[:, :2].any()


def test_cog_is_read_by_url_without_storing_signature(run_cli, tmp_path):
    write_raster(
        tmp_path / "scene.tif", make_constant_image(height=64), DEFAULT_BANDS, tiled=True, blockxsize=32, blockysize=32
    )
    with serve_directory(tmp_path, handler=RangeFileHandler) as server:
        # GDAL holds the GIL while it waits, so the reader cannot share a process with the server.
        url = f"{server.url}/scene.tif?sig=secret"
        command = ["shard", url, "--chip", "32", "--workers", "1", "--out", "shards"]
        subprocess.run([sys.executable, "-c", f"from bimim.cli import main; main({command})"], cwd=tmp_path, check=True)
    chips = read_shards(tmp_path / "shards")
    assert len(chips) == 4 and (chips[0][0] == make_constant_image()).all()
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "shards").iterdir())


def test_inspect_writes_quicklook_without_importing_torch(tmp_path):
    write_band_files(tmp_path / "scene")
    program = (
        "import sys, bimim.cli as c; c.main('inspect scene --picture a.png'.split()); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    quicklook = np.array(Image.open(tmp_path / "a.png"))
    assert quicklook.shape == (60, 60, 3) and quicklook[3, 8].min() > quicklook[30, 30].max()


def test_inspect_lists_unreadable_scenes(run_cli, tmp_path):
    write_band_files(tmp_path / "good")
    (tmp_path / "bad.tif").write_text("not an image")
    metadata = run_inspect(run_cli, tmp_path)
    assert metadata["scenes"] == 2 and metadata["height"] == 60 and "bad.tif cannot be read" in metadata["problems"][0]


def test_read_image_rejects_directory_with_several_scenes(tmp_path):
    for acquisition_date in ("20200101", "20200202"):
        write_band_files(tmp_path, acquisition_date + "_{band}.tif", ["B02", "B03"])
    with pytest.raises(UserError, match="2 scenes"):
        read_image(tmp_path)


def read_reference_band(root, metadata, band):
    """Sample the file of `band` at the chip's pixel centres, with rasterio alone."""
    scene = root.parent / metadata["source"]
    if scene.suffix == ".tif":
        with rasterio.open(scene) as file:
            return file.read(file.descriptions.index(band.replace("B0", "B")) + 1)
    if ".zip" in metadata["source"]:
        archive = next(root.glob("*.zip"))
        name = next(name for name in zipfile.ZipFile(archive).namelist() if name.endswith(f"_{band}.jp2"))
        path = f"zip://{archive}!{name}"
    else:
        spellings = "|".join({band, band.replace("B0", "B"), band.removeprefix("L8_")})
        paths = [path for path in scene.rglob("*") if re.search(rf"(^|_)({spellings})(_\d0m)?$", path.stem)]
        path = min(path for path in paths if "MSK" not in path.name)
    with rasterio.open(path) as file:
        stored, to_file = file.read(1), ~file.transform @ rasterio.Affine(*metadata["transform"])
    rows, columns = np.mgrid[: metadata["shape"][0], : metadata["shape"][1]] + 0.5
    columns, rows = to_file @ (columns, rows)
    return stored[np.clip(rows, 0, len(stored) - 1).astype(int), np.clip(columns, 0, stored.shape[1] - 1).astype(int)]


@pytest.mark.parametrize(
    ("directory", "scene_count", "offsets"),
    [
        ("bigearthnet_v1", 8, {0}),
        ("bigearthnet_v1/S1", 3, {0}),
        ("bigearthnet_v2", 1, {0}),
        ("cog_l2a", 1, {0}),
        ("landsat8", 2, {-1000, -2000}),
        ("major_tom", 2, {0, -1000}),
        ("nan_stack", 6, {0}),
        ("safe", 3, {0, -1000}),
        ("ssl4eo_s12", 3, {0}),
        ("ssl4eo_s12/s1", 1, {0}),
    ],
)
def test_shards_of_real_layouts_equal_rasterio_values(
    run_cli, sample_directory, tmp_path, directory, scene_count, offsets
):
    root = sample_directory / "formats" / directory
    run_cli("shard", root, "--max-cloud", 1, "--out", tmp_path / "shards")
    chips = read_shards(tmp_path / "shards")
    assert len(chips) == scene_count and {metadata["offset"][0] for _, metadata in chips} == offsets
    for values, metadata in chips:
        for band, stored in zip(metadata["bands"], values, strict=True):
            expected = read_reference_band(root, metadata | {"shape": stored.shape}, band)
            np.testing.assert_array_equal(stored, np.where(expected == 65_535, 0, expected))  # saturation is nodata


def test_real_chip_with_residual_offset_is_rejected(run_cli, sample_directory, tmp_path):
    message = run_cli.run_expecting_error(
        "shard", sample_directory / "dense/terramesh/S2L2A", "--file-bands", "s2-l2a", "--out", tmp_path / "s"
    )
    assert message.startswith("S2L2A/433D_629L_3_1.tif seems to keep") and "1 of 5" in message
