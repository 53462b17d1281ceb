"""Fill, saturation, mask bands and clouds do not count as data."""

import numpy as np
import pytest
import rasterio

from bimim import UserError
from helpers.imagery import WEST, make_constant_image, read_json, write_raster
from shards import read_image
from shards.reading.discovery import find_scenes
from shards.reading.options import ReadOptions
from shards.reading.scene import Scene

THEIA_NAME = "SENTINEL2B_20230605-104852-083_L2A_T31TCJ_C_V3-1"


@pytest.mark.parametrize(
    ("band", "dtype", "value", "tag"),
    [
        ("B04", "uint16", 65_535, 0),
        ("B04", "int16", -9999, None),
        ("B04", "int16", -10_000, 0),
        ("L8_B4", "float32", -9999, None),
        ("red", "float32", -3.4e38, None),
        ("VV", "float32", -9999, None),
        ("865nm", "int16", -9999, None),
        ("dem", "int16", -32_768, None),
        ("dem", "int32", -9999, None),
    ],
)
def test_reserved_value_is_nodata(tmp_path, band, dtype, value, tag):
    values = np.full((8, 8), 1 if band == "VV" else 700, dtype)
    values[:3] = value
    image = read_image(write_raster(tmp_path / "a.tif", values, [band], nodata=tag))
    assert not image.valid[0, :3].any() and (image.values[0, 3:] == (0 if band == "VV" else 700)).all()


def write_masked_raster(path, values, names, is_internal=True, **profile):
    """Mask the first 4 columns."""
    write_raster(path, values, names, **profile)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(np.broadcast_to(np.arange(dataset.width) >= 4, dataset.shape))
    return path


@pytest.mark.parametrize("is_internal", [False, True])
@pytest.mark.parametrize(("dtype", "names"), [("uint8", ["red", "green"]), ("uint16", ["B03", "B04"])])
def test_mask_band_marks_nodata_after_an_unmasked_file_of_equal_layout(tmp_path, is_internal, dtype, names):
    values = np.full((2, 8, 8), 90, dtype)
    assert read_image(write_raster(tmp_path / "first.tif", values, names)).valid.all()
    image = read_image(write_masked_raster(tmp_path / "second.tif", values, names, is_internal))
    assert not image.valid[..., :4].any() and (image.values[..., 4:] == 90).all()


@pytest.mark.parametrize(("profile", "masked_columns"), [({"metres": 20}, 8), ({"west": WEST + 20, "nodata": 0}, 6)])
def test_mask_band_follows_resampling(tmp_path, profile, masked_columns):
    write_raster(tmp_path / "B02.tif", make_constant_image(["B02"], 16))
    write_masked_raster(tmp_path / "B05.tif", make_constant_image(["B05"], 16), None, **profile)
    valid = read_image(tmp_path).valid
    assert valid[0].all() and not valid[1, :, :masked_columns].any() and valid[1, :, masked_columns:].all()


def test_alpha_channel_is_not_near_infrared(tmp_path):
    values = np.random.default_rng(0).integers(1, 200, (4, 8, 8), np.uint8)
    infrared_path = write_raster(tmp_path / "a.tif", values, photometric="rgb", alpha="yes")
    assert read_image(infrared_path, file_bands="rgbn").valid.all()
    with pytest.raises(UserError, match="--file-bands rgbn"):
        read_image(infrared_path)
    with pytest.raises(UserError, match="--file-bands rgbn"):
        read_image(infrared_path, bands="nir")
    values[3], values[3, :2] = 255, 0
    alpha_path = write_raster(tmp_path / "b.tif", values, photometric="rgb", alpha="yes")
    image = read_image(alpha_path)
    assert image.bands == ["red", "green", "blue"] and image.valid[:, 2:].all() and not image.valid[:, :2].any()
    with pytest.raises(UserError, match="is an alpha channel"):
        read_image(alpha_path, file_bands="rgbn")


def read_cloud_mask(path):
    with Scene(find_scenes([path], ReadOptions())[0], ReadOptions()) as scene:
        return scene.read_cloud_mask(scene.grid.full_window)


@pytest.mark.parametrize(
    ("name", "clear", "shadow"), [("SCL", 4, 3), ("QA_PIXEL", 21_824, 23_888), ("Fmask", 64, 72), ("BQA", 2720, 2976)]
)
def test_cloud_shadow_is_masked(tmp_path, name, clear, shadow):
    values = np.concatenate([make_constant_image(["B03", "B04"], 2), [[[clear, shadow]] * 2]]).astype(np.uint16)
    assert (
        read_cloud_mask(write_raster(tmp_path / "a.tif", values, ["B03", "B04", name])).tolist() == [[False, True]] * 2
    )


def test_theia_product_is_one_scene_with_fill_and_cloud_mask(tmp_path):
    product = tmp_path / THEIA_NAME
    for band in ("B2", "B4"):
        write_raster(product / f"{THEIA_NAME}_FRE_{band}.tif", np.int16([[-10_000, 0 if band == "B2" else 9, 500]]))
        write_raster(product / f"{THEIA_NAME}_SRE_{band}.tif", np.int16([[-10_000, 7, 600]]))
    write_raster(product / f"{THEIA_NAME}_ATB_R1.tif", np.ones((2, 1, 3), np.uint8))
    write_raster(product / f"MASKS/{THEIA_NAME}_CLM_R1.tif", np.uint8([[0, 33, 255]]))
    write_raster(product / f"MASKS/{THEIA_NAME}_EDG_R1.tif", np.uint8([[1, 0, 0]]))
    np.testing.assert_array_equal(read_image(product).values[0], [[np.nan, 0, 500]])
    assert read_cloud_mask(product).tolist() == [[False, True, True]]


def test_bands_that_are_nodata_throughout_are_dropped_or_named(run_cli, tmp_path):
    cube = np.full((30, 16, 16), 900, np.int16)
    cube[11:13] = -32_768
    path = write_raster(tmp_path / "cube.tif", cube, nodata=-32_768)
    assert "nodata throughout: 12of30, 13of30" in run_cli("shard", path, "--out", tmp_path / "out")
    assert len(read_json(tmp_path / "out/manifest.json")["bands"]) == 28
    assert "nodata throughout: 12of30." in run_cli.run_expecting_error(
        "shard", path, "--bands", "1-12", "--out", tmp_path / "other"
    )
