"""The fast path for small TIFFs returns what GDAL returns, or falls back to GDAL."""

import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from rasterio.windows import Window

import shards
from bimim.errors import UserError
from helpers.imagery import read_raster
from shards.reading.fast_tiff import SmallTiff, open_small_tiff
from shards.reading.raster import open_raster

ATTRIBUTES = ("crs", "transform", "height", "width", "count", "nodatavals", "descriptions", "colorinterp", "scales")
NORTH_UP = Affine(10, 0, 400_000, 0, -10, 5_300_000)


def write_tiff(
    path,
    pixels,
    crs="EPSG:32633",
    transform=NORTH_UP,
    names=None,
    scale=1,
    offset_tag=0,
    is_pixel_point=False,
    **layout,
):
    count, height, width = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, pixels.dtype, **layout) as file:
        file.write(pixels)
        file.descriptions, file.scales = names or [None] * count, [scale] * count
        file.update_tags(AREA_OR_POINT="Point" if is_pixel_point else "Area")
        file.update_tags(1, BOA_ADD_OFFSET=offset_tag, STATISTICS_MEAN=pixels.mean() > 60)
    return str(path)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(1, 40)),
    dtype=st.sampled_from(["uint8", "int8", "uint16", "int16", "int32", "float32", "float64"]),
    layout=st.fixed_dictionaries(
        {
            "compress": st.sampled_from(["none", "none", "lzw", "deflate", "zstd"]),
            "predictor": st.sampled_from([1, 2, 3]),
            "interleave": st.sampled_from(["pixel", "band"]),
            "tiled": st.booleans(),
            "endianness": st.sampled_from(["little", "big"]),
            "bigtiff": st.sampled_from(["yes", "no"]),
            "nodata": st.sampled_from([None, 0, 7]),
            "is_pixel_point": st.booleans(),
        }
    ),
    variants=st.lists(
        st.fixed_dictionaries(
            {},
            optional={
                "crs": st.sampled_from(["EPSG:32634", "EPSG:4326", "+proj=laea +lat_0=7", "+proj=laea +lat_0=8"]),
                "transform": st.sampled_from([Affine(9.98, 0, 1.5, 0, -10.1, 7), Affine(9, 1, 2, 1, -9, 3)]),
                "scale": st.sampled_from([1e-4, 2]),
                "offset_tag": st.just(-1000),
                "nodata": st.just(3),
            },
        ),
        min_size=2,
        max_size=3,
    ),
)
def test_similar_files_are_each_read_as_by_gdal(tmp_path_factory, shape, dtype, layout, variants):
    assume(layout["predictor"] < 3 or "float" in dtype)
    directory, rng = tmp_path_factory.mktemp("tiffs"), np.random.default_rng(0)
    for index, overrides in enumerate([*variants, *variants]):
        pixels, names = rng.uniform(0, 120, shape).astype(dtype), [f"B0{index // 5 + n}" for n in range(shape[0])]
        overrides = overrides | {"transform": overrides.get("transform", NORTH_UP) @ Affine.translation(64 * index, 0)}
        path = write_tiff(
            directory / f"{index}.tif", pixels, names=names, blockxsize=16, blockysize=16, **(layout | overrides)
        )
        with open_raster(path, "chip") as actual, rasterio.open(path) as expected:
            assert isinstance(actual, SmallTiff)
            assert [getattr(actual, name) for name in ATTRIBUTES] == [getattr(expected, name) for name in ATTRIBUTES]
            assert actual.tags(1)["BOA_ADD_OFFSET"] == expected.tags(1)["BOA_ADD_OFFSET"]
            np.testing.assert_array_equal(
                actual.read(expected.indexes, Window(0, 0, *shape[:0:-1])), pixels, strict=True
            )


@pytest.mark.parametrize("is_zipped", [False, True])
def test_sidecar_overrides_cached_layout(tmp_path, is_zipped):
    pixels = np.full((2, 8, 8), 500, np.uint16)
    shards.read_image(write_tiff(tmp_path / "first.tif", pixels, names=["B02", "B03"]))
    chip = write_tiff(tmp_path / "second.tif", pixels, names=["B02", "B03"])
    (tmp_path / "second.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:32601</SRS></PAMDataset>")
    if is_zipped:
        with zipfile.ZipFile(chip := tmp_path / "chips.zip", "w") as archive:
            for name in ("second.tif", "second.tif.aux.xml"):
                archive.write(tmp_path / name, name)
    assert shards.read_image(chip).crs == "EPSG:32601"


@pytest.mark.parametrize("compress", ["none", "lzw", "deflate"])
def test_truncated_chip_is_rejected_by_name(tmp_path, compress):
    pixels = np.random.default_rng(0).integers(1, 3000, (2, 64, 64), np.uint16)
    with rasterio.open(write_tiff(tmp_path / "full.tif", pixels, names=["B02", "B03"])) as full:
        rasterio.shutil.copy(full, tmp_path / "truncated.tif", compress=compress)
    shards.read_image(tmp_path / "truncated.tif")
    (tmp_path / "truncated.tif").write_bytes((tmp_path / "truncated.tif").read_bytes()[:-500])
    with pytest.raises(UserError, match="truncated.tif cannot be read"):
        shards.read_image(tmp_path / "truncated.tif")


@pytest.mark.parametrize("compress", ["none", "lzw"])
@pytest.mark.parametrize("tiled", [False, True])
def test_corrupt_header_gives_only_pixels_that_gdal_gives(tmp_path, compress, tiled):
    pixels, full_window = np.random.default_rng(0).integers(1, 60, (2, 20, 20), np.uint16), Window(0, 0, 20, 20)
    blocks = {"compress": compress, "tiled": tiled, "blockxsize": 16, "blockysize": 16}
    intact = Path(write_tiff(tmp_path / "intact.tif", pixels, names=["B02", "B03"], **blocks))
    content, corrupt = intact.read_bytes(), tmp_path / "corrupt.tif"
    directory_offset = int.from_bytes(content[4:8], "little")
    for position, bit in product(range(directory_offset, directory_offset + 170), (1, 2, 4)):
        corrupt.write_bytes(content[:position] + bytes([content[position] ^ bit]) + content[position + 1 :])
        if dataset := open_small_tiff(str(corrupt), lambda: rasterio.open(corrupt)):
            values = dataset.read(range(1, dataset.count + 1), Window(0, 0, dataset.width, dataset.height))
            if not np.array_equal(values, pixels):
                np.testing.assert_array_equal(values, read_raster(corrupt))
        np.testing.assert_array_equal(open_raster(str(intact), "intact").read([1, 2], full_window), pixels)
