"""Indexes of tars, zipped Zarr and Parquet: the known sets, other members, and the chips that they give."""

import tarfile
import zipfile
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rasterio.io import MemoryFile
from webdataset.tariterators import group_by_keys, tar_file_expander

import bimim
from benchmarks.public_layouts import (
    encode_geotiff,
    encode_ssl4eo_store,
    encode_tensor,
    encode_with,
    encode_zarr,
    list_copernicus_members,
    write_major_tom,
    write_tar,
)
from bimim.bands import DEFAULT_BANDS, PRESETS
from helpers.imagery import BAND_RESOLUTIONS, make_textured_image, read_json, read_raster
from helpers.public_sets import L2A, make_dates, make_radar, read_epoch, write_npy_tars, write_ssl4eo
from shards import read_image
from shards.indexing.discovery import expand_pattern
from shards.indexing.files import FileStore, SourceFile
from shards.indexing.members import open_member
from shards.indexing.tars import iterate_members
from shards.loader import ShardLoader
from shards.transforms import build_center_grid

L1C = PRESETS["s2-l1c"]


def identify_chips(chips, bands=L2A):
    """Return (sample, date) of each chip from `make_dates`, after checking all its pixels."""
    identities = [divmod(round(chip[0, 0, 0] - make_dates(0, bands)[0, 0, 0, 0]), 4) for chip in chips]
    for chip, (sample, date) in zip(chips, identities, strict=True):
        np.testing.assert_array_equal(chip[: len(bands)], make_dates(sample, bands)[date])
    return identities


def open_bytes(directory, content, extension):
    (path := directory / "member").write_bytes(content)
    return open_member(SourceFile(store := FileStore(), store.describe_file(str(path))), extension, 0, len(content))


def test_ssl4eo_root_gives_each_training_sample_once_with_random_dates(run_cli, tmp_path):
    write_ssl4eo(tmp_path / "set/train", 12)
    write_ssl4eo(tmp_path / "set/val", 4, first_index=12)
    output = run_cli("index", tmp_path / "set", "--out", tmp_path / "index")
    assert "12 samples in 3 files" in output and "of SSL4EO-S12 v1.1\n" in output and "4 dates of 24 x 24" in output
    epochs = [identify_chips(read_epoch(tmp_path / "index", epoch)) for epoch in range(12)]
    assert all(sorted(sample for sample, _ in epoch) == [*range(12)] for epoch in epochs)
    assert {date for epoch in epochs for sample, date in epoch if sample == 0} == {0, 1, 2, 3}
    spec = ShardLoader([f"{tmp_path}/index"], None, 1).input_spec
    assert (spec.bands, spec.levels, spec.pixel_size) == (DEFAULT_BANDS, ["L2A"], 10)
    assert spec.mean == pytest.approx(make_dates(6, DEFAULT_BANDS).mean((0, 2, 3)), abs=15)


def test_modalities_are_joined_by_key_and_two_dates_differ(tmp_path):
    write_ssl4eo(tmp_path / "set", 12, radar_indices=[11, 3, 7, 0, 1, 5, 9])
    result = bimim.build_index(tmp_path / "set", tmp_path / "index", modalities=["S1GRD", "S2L2A"])
    assert result.bands == [*L2A, "VV", "VH"] and "lack a member or a modality: 5" in repr(result)
    batch = ShardLoader([str(result.directory)], "all", 7, two_dates=True).read_batch(0, range(7))
    dates = [chips.decode_chips().numpy() for chips in (batch, batch.second_date)]
    for chips in dates:
        expected = [make_radar(sample)[date] for sample, date in identify_chips(chips)]
        np.testing.assert_array_equal(chips[:, -2:], expected)
    first, second = (np.array(identify_chips(chips)) for chips in dates)
    assert sorted(first[:, 0]) == [0, 1, 3, 5, 7, 9, 11] and (first == second).tolist() == [[True, False]] * 7
    grid = build_center_grid(batch.sizes, (24, 24), None)
    for view, chips in zip(batch.drop_metadata().sample_each_view([grid, grid]), dates, strict=True):
        np.testing.assert_allclose(view, chips, atol=0.2)


def test_cloud_codes_exclude_cloud_and_shadow_but_not_water_or_snow(tmp_path):
    codes = np.zeros((4, 4, 24, 24))
    codes[0], codes[1], codes[2] = np.reshape([[1, 2, 4, 5], [3, 3, 0, 3], [4, 4, 4, 4]], (3, 4, 1, 1))
    codes[3, :, -2:] = 6
    members = [
        (f"ssl4eos12_{index}.zarr.zip", encode_ssl4eo_store(make_dates(index), L2A, codes[index])) for index in range(4)
    ]
    index = bimim.build_index(write_tar(tmp_path / "a.tar", members), tmp_path / "index")
    chips = np.concatenate([read_epoch(index, epoch) for epoch in range(20)])
    has_nodata = np.isnan(chips).any((1, 2, 3))
    assert {*identify_chips(chips[~has_nodata])} == {(0, 0), (0, 1), (1, 2)}
    assert has_nodata.any() and (np.isnan(chips[has_nodata]) == (codes[3, 0] == 6)).all()
    unfiltered = bimim.build_index(tmp_path / "a.tar", tmp_path / "index", max_cloud=1)
    assert sorted((read_epoch(unfiltered)[:, 0, 0, 0] - 300) // 4) == [0, 1, 2, 3]


def test_ssl4eo_files_of_2025_lose_their_offset(tmp_path):
    for number, samples in enumerate([range(5), range(5, 8)]):
        name = f"ssl4eos12_train_seasonal_data_{number:06d}.zarr.zip"
        optical, radar = (np.stack([*map(make, samples)]) for make in (make_dates, make_radar))
        for modality, values, bands in (("S2L2A", optical + 1000, L2A), ("S1GRD", radar, ["vv", "vh"])):
            (tmp_path / modality).mkdir(exist_ok=True)
            (tmp_path / modality / name).write_bytes(
                encode_ssl4eo_store(values, bands, codec="blosc-zstd", block_size=4096)
            )
    index = bimim.build_index([tmp_path / "S2L2A", tmp_path / "S1GRD"], tmp_path / "index")
    identities = identify_chips(chips := read_epoch(index))
    assert sorted(sample for sample, _ in identities) == [*range(8)] and "of 2025" in repr(index)
    np.testing.assert_array_equal(chips[:, -2:], [make_radar(sample)[date] for sample, date in identities])


def test_terramesh_offset_is_decided_for_each_real_sample(sample_directory, tmp_path):
    paths = sorted((sample_directory / "dense/terramesh/S2L2A").glob("*.tif"))
    images = [read_raster(path) - 1000 * (path.stem == "433D_629L_3_1") for path in paths]
    stored = [image + offset for image in images for offset in (0, 1000)]
    members = [
        (f"majortom_train_{index}.zarr.zip", encode_ssl4eo_store(image[None], L2A))
        for index, image in enumerate(stored)
    ]
    index = bimim.build_index(write_tar(tmp_path / "S2L2A/majortom_shard_000001.tar", members), tmp_path / "index")
    assert "of TerraMesh" in repr(index)
    assert sorted(read_epoch(index)[:, 7, 9, 9]) == sorted(2 * [image[7, 9, 9] for image in images])


def test_copernicus_patches_are_samples_joined_by_their_ids(tmp_path):
    def list_members(cell, optical_ids, radar_ids):
        optical = np.stack([make_dates(index, L1C) + 1000 * (index % 2) for index in optical_ids])
        radar = np.stack([make_radar(index) for index in radar_ids]).astype(np.float32)
        yield from list_copernicus_members(cell, {"s1_grd": (radar_ids, radar), "s2_toa": (optical_ids, optical)})
        yield f"{cell}.dem.pth", encode_tensor(np.ones((96, 96), np.float32))

    write_tar(tmp_path / "example-000000.tar", [*list_members("01", [0, 1, 2], [2, 0]), *list_members("02", [3], [3])])
    optical = bimim.build_index(tmp_path / "example-000000.tar", tmp_path / "optical")
    assert sorted(sample for sample, _ in identify_chips(read_epoch(optical), L1C)) == [0, 1, 2, 3]
    joined = bimim.build_index(tmp_path / "example-000000.tar", tmp_path / "joined", modalities="s2_toa,s1_grd")
    identities = identify_chips(chips := read_epoch(joined), L1C)
    assert sorted(sample for sample, _ in identities) == [0, 2, 3]
    np.testing.assert_array_equal(chips[:, -2:], [make_radar(sample)[date] for sample, date in identities])


def test_major_tom_windows_have_each_products_offset_and_upsampled_bands(tmp_path):
    coarse = {
        band: np.random.default_rng(0).integers(100, 900, 2 * [600 // BAND_RESOLUTIONS[band]], np.uint16)
        for band in L2A
    }
    coarse["B02"] = np.arange(1, 3601, dtype=np.uint16).reshape(60, 60)
    expected = np.stack([np.kron(layer, np.ones(2 * [60 // len(layer)])) for layer in coarse.values()])
    samples = [
        (
            baseline,
            {band: layer + offset for band, layer in coarse.items()}
            | {"cloud_mask": np.full((60, 60), code, np.uint8)},
        )
        for baseline, offset, code in (("N0400", 1000, 0), ("N0214", 0, 0), ("N9999", 0, 0), ("N0500", 5000, 2))
    ]
    write_major_tom(tmp_path / "set/images/part_00001.parquet", samples, blockysize=7)
    (tmp_path / "set/metadata.parquet").write_bytes(b"")
    index, corners = bimim.build_index(tmp_path / "set", tmp_path / "index", chip=20), set()
    for chip in np.concatenate([read_epoch(index, epoch) for epoch in range(3)]):
        corners.add(corner := divmod(int(chip[1, 0, 0]) - 1, 60))
        np.testing.assert_array_equal(chip, expected[:, corner[0] :, corner[1] :][:, :20, :20])
    assert len(corners) > 9 and "of Major TOM" in repr(index) and "10 m a pixel" in repr(index)


def test_real_major_tom_cells_equal_their_files(sample_directory, tmp_path):
    products = sorted((sample_directory / "formats/major_tom").glob("*/*/*/S2*"))
    samples = [
        (path.name.split("_")[3], {band: read_raster(path / f"{band}.tif")[0] for band in L2A}) for path in products
    ]
    index = bimim.build_index(write_major_tom(tmp_path / "part_00001.parquet", samples), tmp_path / "index")
    expected = [read_image(path, bands=L2A).values for path in products]
    np.testing.assert_array_equal(sorted(read_epoch(index), key=np.nanmean), sorted(expected, key=np.nanmean))


MEMBER_ENCODERS = {
    "npy": lambda image: encode_with(np.save, image),
    "last.npy": lambda image: encode_with(np.save, image.transpose(1, 2, 0).astype(">u2")),
    "dates.npy": lambda image: encode_with(np.save, np.asfortranarray(image[None], np.float64)),
    "npz": lambda image: encode_with(np.savez_compressed, metadata={}, cloud_cover=np.ones(3), image=image),
    "pth": lambda image: encode_tensor(torch.from_numpy(np.stack([0 * image, image]))[1]),
    "dict.pth": lambda image: encode_tensor({"image": torch.from_numpy(image).mT.contiguous().mT, "label": 1}),
    "legacy.pt": lambda image: encode_tensor(image, _use_new_zipfile_serialization=False),
    "tif": lambda image: encode_geotiff(image, compress="lzw", predictor=2),
    "packbits.TIFF": lambda image: encode_geotiff(image, compress="packbits", interleave="band"),
    "zarr.zip": lambda image: encode_zarr({"data": ("cyx", image)}, {"c": 5}, "zstd", zip_method=zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize("suffix", MEMBER_ENCODERS)
def test_unknown_members_need_file_bands_and_keep_their_values(suffix, tmp_path):
    members = [
        (
            f"./{'long' * 30}/{index}_1.5.{suffix.split('.')[-1]}" if suffix == "npy" else f"{index}.{suffix}",
            MEMBER_ENCODERS[suffix](make_dates(index)[0]),
        )
        for index in range(3)
    ]
    path = write_tar(tmp_path / "a.tar", members, tarfile.PAX_FORMAT)
    with pytest.raises(bimim.UserError, match="a.tar is not a known set.*--file-bands s2-l2a"):
        bimim.build_index(path, tmp_path / "index")
    assert not (tmp_path / "index").exists()
    index = bimim.build_index(path, tmp_path / "index", file_bands="s2-l2a")
    assert sorted(identify_chips(read_epoch(index))) == [(0, 0), (1, 0), (2, 0)]


def test_geotiff_members_bring_their_bands_tags_and_cloud_layer(tmp_path):
    def encode_sample(index, scl_code):
        image = np.concatenate([make_dates(index, ["B04", "B02"])[0] + 1000, np.full((1, 24, 24), scl_code, np.int16)])
        image[0, 5, 5], image[1, 6, 6] = 7, 32_767
        return encode_geotiff(image, ["B4", "B2", "SCL"], 20, nodata=7, scales=[1e-4, 1e-4, 1], offsets=[-0.1, -0.1, 0])

    path = write_tar(tmp_path / "a.tar", [("a.tif", encode_sample(0, 4)), ("b.tif", encode_sample(1, 9))])
    index, expected = bimim.build_index(path, tmp_path / "index"), make_dates(0, ["B02", "B04"])[0].astype(float)
    expected[1, 5, 5] = expected[0, 6, 6] = np.nan
    np.testing.assert_array_equal(read_epoch(index), [expected, expected])
    assert read_json(tmp_path / "index/manifest.json")["pixel_size"] == 20
    with pytest.raises(bimim.UserError, match="names its own bands"):
        bimim.build_index(path, tmp_path / "index", file_bands="B02,B04,scl")


def test_band_members_and_linear_radar_with_restarting_keys_are_joined(tmp_path):
    for number in range(2):
        samples = {key: 2 * number + key for key in range(2)}
        optical = [
            (f"{key}.{band}.tif", encode_geotiff(make_dates(index, [band])[0]))
            for band in ("B04", "B02")
            for key, index in samples.items()
        ]
        write_tar(tmp_path / f"optical/{number}.tar", [*optical, ("2.B02.tif", optical[0][1]), ("0.label.tif", b"")])
        radar = [
            (f"{key}.npy", encode_with(np.save, 10 ** (make_radar(index)[0].astype(float) / 10)))
            for key, index in samples.items()
        ]
        write_tar(tmp_path / f"radar/{number}.tar", radar[::-1])
    index = bimim.build_index(tmp_path / "optical", tmp_path / "index", extra=tmp_path / "radar", extra_bands="s1")
    identities = identify_chips(chips := read_epoch(index), ["B02", "B04"])
    np.testing.assert_allclose(chips[:, 2:], [make_radar(sample)[0] for sample, _ in identities], atol=1e-4)
    assert len({*identities}) == 4 and "(reflectance x 10000, dB)" in repr(index)


def test_undeclared_offset_is_rejected_and_each_remedy_works(run_cli, tmp_path):
    members = [
        (f"{index}.npy", encode_with(np.save, make_dates(index, L1C)[0] + 1000 * (index % 2))) for index in range(8)
    ]
    command = ["index", write_tar(tmp_path / "a.tar", members), "--file-bands", "s2-l1c", "--out", tmp_path / "index"]
    assert "4 of 8 sampled images" in run_cli.run_expecting_error(*command)
    assert "impossibly negative" in run_cli.run_expecting_error(*command, "--offset", -1000)
    run_cli(*command, "--offset", 0)
    assert sorted(read_epoch(tmp_path / "index")[:, 0, 0, 0] // 1000) == [0] * 4 + [1] * 4
    assert "Offset -1000 for 4 of them" in run_cli(*command, "--mixed-offsets")
    assert len({*identify_chips(read_epoch(tmp_path / "index"), L1C)}) == 8


def test_index_and_shards_with_other_sizes_share_batches(shard_directory, tmp_path):
    members = [
        (f"{size}.npy", encode_with(np.save, make_textured_image(size, height=size, width=30))) for size in (20, 31)
    ]
    index = bimim.build_index(write_tar(tmp_path / "a.tar", members), tmp_path / "index", file_bands="s2-10")
    with closing(ShardLoader([str(shard_directory), str(index.directory)], None, 66)) as loader:
        batch = loader.read_batch(0, range(66))
    chips, sizes = batch.decode_chips(), batch.sizes.int().tolist()
    for size in (20, 31):
        np.testing.assert_array_equal(
            chips[sizes.index([size, 30]), :, :size, :30], make_textured_image(size, height=size, width=30)
        )
    assert sizes.count([32, 32]) == 64


@given(
    st.sampled_from(["blosc-lz4", "blosc-zstd", "zlib", "none"]),
    st.lists(st.integers(1, 40), min_size=5, max_size=5),
    st.sampled_from([256, 1000, 4096]),
    st.integers(0, 11),
)
def test_zarr_image_is_independent_of_chunks_and_blocks(tmp_path_factory, codec, chunks, block_size, position):
    values = np.random.default_rng(position).integers(0, 4 ** (position % 8 + 1), (3, 4, 2, 19, 23)).astype(np.uint16)
    content = encode_zarr(
        {"bands": ("ntcyx", values)},
        dict(zip("ntcyx", np.add(chunks, [0, 0, 0, 6, 6]).tolist(), strict=True)),
        codec,
        block_size,
    )
    array, (item, date) = (
        open_bytes(tmp_path_factory.getbasetemp(), content, "zarr.zip").get_array("bands"),
        divmod(position, 4),
    )
    np.testing.assert_array_equal(array.read_image(item, date, -3, range(19)), values[item, date])


@given(st.booleans(), st.sampled_from(["pixel", "band"]), st.integers(0, 44), st.integers(1, 45))
def test_tiff_rows_equal_gdal(tmp_path_factory, is_tiled, interleave, start, count):
    values, rows = np.arange(3 * 45 * 40, dtype=np.uint16).reshape(3, 45, 40), range(start, min(start + count, 45))
    content = encode_geotiff(
        values, tiled=is_tiled, blockxsize=16, blockysize=16, interleave=interleave, compress="zstd"
    )
    with MemoryFile(content) as file, file.open() as dataset:
        expected = dataset.read()[:, rows]
    array = open_bytes(tmp_path_factory.getbasetemp(), content, "tif").get_array("")
    np.testing.assert_array_equal(array.read_image(0, 0, -3, rows), expected)


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_and_patterns_follow_webdataset(tar_format, tmp_path):
    names = ["a.npy", "a.s2.npy", "v1.0/b.zarr.zip", "README", f"{'long/' * 25}c.tif", "\N{DEGREE SIGN}.pth", "d.json"]
    contents = [(name, name.encode() * 64 * index) for index, name in enumerate(names)]
    path = write_tar(tmp_path / "a.tar", contents, tar_format)
    file = SourceFile(store := FileStore(), store.describe_file(str(path)))
    actual = {(key, suffix): file.read_range(start, size) for key, suffix, start, size in iterate_members(file)}
    with path.open("rb") as stream:
        samples = [*group_by_keys(tar_file_expander([{"url": "", "stream": stream}]))]
    assert actual == {(s["__key__"], name): s[name] for s in samples for name in s if not name.startswith("__")}
    assert expand_pattern("a/{08..10}.tar::b/{x,y}.tar") == expand_pattern("{a/{08..10},b/{x,y}}.tar")


def test_inspect_prints_the_statistics_of_an_index(run_cli, tmp_path):
    index = bimim.build_index(
        write_npy_tars(tmp_path / "tars"), tmp_path / "index", file_bands="s2-l2a", bands="B04,B03,B02"
    )
    output = run_cli("inspect", index.directory, "--picture", tmp_path / "first.png")
    assert repr(index) in output and "B04       red" in output and (tmp_path / "first.png").stat().st_size > 200
    assert bimim.inspect_imagery(index).metadata["mean"]["B02"] == pytest.approx(520, abs=20)
