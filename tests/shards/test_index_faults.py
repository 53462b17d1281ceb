"""Indexes with invalid, changed and corrupt files, and their resumption."""

import gzip
import os
import shutil
import tarfile

import numpy as np
import pytest

import bimim
from benchmarks.public_layouts import encode_ssl4eo_store, encode_tensor, encode_with, write_tar
from helpers.imagery import flip_byte, read_json, snapshot_directory
from helpers.public_sets import L2A, make_dates, read_epoch, write_npy_tars, write_ssl4eo
from shards.indexing import zip_archive
from shards.indexing.files import SourceFile
from shards.loader import ShardLoader, StreamOptions


class DirectoryCreator:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def corrupt_member(path, member_index, fraction=0.2):
    """Flip a byte of a member and keep the modification time, as a failing disk does."""
    with tarfile.open(path) as archive:
        member, status = archive.getmembers()[member_index], path.stat()
    flip_byte(path, member.offset_data + int(fraction * member.size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return member.name


@pytest.fixture
def read_sizes(monkeypatch):
    """The bytes that are read from each file, by its name."""
    sizes, read_range = {}, SourceFile.read_range

    def record_read(file, start, size):
        sizes.setdefault(os.path.basename(file.name), []).append(size)
        return read_range(file, start, size)

    monkeypatch.setattr(SourceFile, "read_range", record_read)
    return sizes


@pytest.mark.parametrize("suffix", ["s2_toa.pth", "legacy.pth", "npy"])
def test_pickle_that_needs_code_is_rejected_and_not_run(suffix, run_cli, tmp_path):
    value = DirectoryCreator(tmp_path / "created")
    content = encode_tensor(value, _use_new_zipfile_serialization=suffix != "legacy.pth")
    path = write_tar(
        tmp_path / "a.tar", [(f"1.{suffix}", encode_with(np.save, [value]) if suffix == "npy" else content)]
    )
    message = run_cli.run_expecting_error("index", path, "--file-bands", "s2-l1c", "--out", tmp_path / "index")
    assert f"1.{suffix} in {path}" in message and "needs code execution" in message
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("kept_bytes", [0, 300, 5000, 14_848, 15_000, 59_000, 59_392])
def test_tar_truncated_anywhere_is_rejected_by_name(kept_bytes, tmp_path):
    write_npy_tars(tmp_path / "tars")
    os.truncate(tmp_path / "tars/1.tar", kept_bytes)  # a member with its header has 14,848 bytes
    with pytest.raises(bimim.UserError, match=f"tars/1.tar is truncated after {kept_bytes:,} bytes"):
        bimim.build_index(tmp_path / "tars", tmp_path / "index", file_bands="s2-l2a")
    assert not (tmp_path / "index/manifest.json").exists()


def test_indexing_resumes_and_scans_only_what_changed(read_sizes, tmp_path):
    tars, options = write_npy_tars(tmp_path / "tars"), {"file_bands": "s2-l2a", "statistics_samples": 1}
    content = (tars / "2.tar").read_bytes()
    flip_byte(tars / "2.tar", 14_848 + 5)
    with pytest.raises(bimim.UserError, match="2.tar has no tar header at byte 14,848"):
        bimim.build_index(tars, tmp_path / "index", workers=1, **options)
    (tars / "2.tar").write_bytes(content)
    read_sizes.clear()
    bimim.build_index(tars, tmp_path / "index", **options)
    assert tarfile.BLOCKSIZE not in read_sizes.get("1.tar", []) and tarfile.BLOCKSIZE in read_sizes["2.tar"]
    bimim.build_index(tars, tmp_path / "fresh", workers=1, **options)
    assert read_json(tmp_path / "index/manifest.json") == read_json(tmp_path / "fresh/manifest.json")
    (tars / "2.tar").unlink()
    assert bimim.build_index(tars, tmp_path / "index", **options).chip_count == 8
    assert len([path for path in (tmp_path / "index").rglob("*") if path.is_file()]) == 4


def test_indexing_reads_under_5_percent_and_changes_no_source(read_sizes, tmp_path):
    content = encode_ssl4eo_store(np.random.default_rng(0).integers(1, 3000, (1, 12, 64, 64), np.int16), L2A)
    path = write_tar(tmp_path / "tars/a.tar", [(f"majortom_{index}.zarr.zip", content) for index in range(256)])
    before = snapshot_directory(path.parent)
    bimim.build_index(path, tmp_path / "index")
    assert sum(read_sizes["a.tar"]) < 0.05 * path.stat().st_size and snapshot_directory(path.parent) == before


@pytest.mark.parametrize("change", ["modification time", "bytes instead of", "missing"])
def test_changed_tar_is_rejected_by_name_or_skipped(change, run_cli, tmp_path):
    path = write_npy_tars(tmp_path / "tars") / "1.tar"
    index = bimim.build_index(path.parent, tmp_path / "index", file_bands="s2-l2a")
    loader = ShardLoader([str(index.directory)], None, 12)
    loader.read_batch(0, range(12))
    {"modification time": lambda: flip_byte(path, 5000), "missing": path.unlink}.get(
        change, lambda: os.truncate(path, 9)
    )()
    for action in (lambda: loader.check_storage(12), lambda: loader.read_batch(1, range(12))):
        with pytest.raises(bimim.UserError, match=f"{path} has changed since it was indexed: .*{change}"):
            action()
    assert f"{path} has changed" in run_cli.run_expecting_error("verify", index.directory)
    assert {*(read_epoch(index, skip_damaged=True)[:, 0, 0, 0] - 300) // 16} == {0, 2}


def test_corrupt_sample_is_named_or_replaced_alone(run_cli, tmp_path):
    index = bimim.build_index(write_ssl4eo(tmp_path / "set", 8), tmp_path / "index")
    assert "2 files are unchanged; 8 samples decode" in run_cli("verify", index.directory)
    path = tmp_path / "set/S2L2A/ssl4eos12_shard_000002.tar"
    name = corrupt_member(path, 1)
    assert f"{name} in {path} cannot be read" in run_cli.run_expecting_error("verify", index.directory)
    with pytest.raises(bimim.UserError, match=f"{name} in {path}.*does not match its checksum"):
        for epoch in range(20):
            read_epoch(index, epoch)
    loader = ShardLoader([str(index.directory)], None, 8, options=StreamOptions(skip_damaged=True))
    step, batch = next(
        (step, batch) for step in range(20) if (batch := loader.read_batch(step, range(8))).substituted_count
    )
    assert batch.substituted_count == 1 and {*((batch.decode_chips()[:, 0, 0, 0] - 500) // 4).tolist()} >= {4, 6, 7}
    halves = [loader.read_batch(step, half).decode_chips() for half in (range(3), range(3, 8))]
    np.testing.assert_array_equal(np.concatenate(halves), batch.decode_chips())


def test_tensor_that_is_read_in_part_is_checked_in_full(monkeypatch, tmp_path):
    monkeypatch.setattr(zip_archive, "_MAX_PREFETCHED_BYTES", 4096)
    patches = np.stack([make_dates(index, bimim.bands.PRESETS["s2-l1c"]) for index in range(2)])
    index = bimim.build_index(
        write_tar(tmp_path / "a.tar", [("1.s2_toa.pth", encode_tensor(patches))]), tmp_path / "index"
    )
    assert len(read_epoch(index)) == 2
    corrupt_member(tmp_path / "a.tar", 0)
    with pytest.raises(bimim.UserError, match="does not match its checksum"):
        read_epoch(index)


def test_stored_checksums_detect_a_changed_bit_in_npy(tmp_path):
    index = bimim.build_index(
        write_npy_tars(tmp_path / "tars"), tmp_path / "index", file_bands="s2-l2a", checksums=True
    )
    assert len(read_epoch(index)) == 12
    name = corrupt_member(tmp_path / "tars/2.tar", 3)
    with pytest.raises(bimim.UserError, match=f"{name} in .*2.tar cannot be read: it does not match its checksum"):
        read_epoch(index)


def test_invalid_sources_and_outputs_get_one_message(run_cli, shard_directory, tmp_path):
    tars, out = write_npy_tars(tmp_path / "tars"), ["--out", tmp_path / "index"]
    bands = ["--file-bands", "s2-l2a"]
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress((tars / "0.tar").read_bytes()))
    write_tar(tmp_path / "photos.tar", [("1.jpg", b"x"), ("1.cls", b"0")])
    write_tar(tmp_path / "two.tar", [("1.before.npy", b"x"), ("1.after.npy", b"x")])
    write_tar(tmp_path / "S2L1C/a.tar", [("majortom_1.zarr.zip", encode_ssl4eo_store(make_dates(0)[:1], L2A))])
    images = (make_dates(0)[0], make_dates(1)[0] / 1e4)
    write_tar(tmp_path / "mixed.tar", [(f"{i}.npy", encode_with(np.save, image)) for i, image in enumerate(images)])
    ssl4eo = write_ssl4eo(tmp_path / "ssl4eo", 1)
    for arguments, expected in [
        ([tmp_path / "absent", *out], "holds no .tar"),
        ([f"{tars}/{{0..3}}.tar", *bands, *out], f"There is no file {tars}/3.tar"),
        ([f"{tars}/{{0..3.tar", *out], "not a valid brace pattern"),
        ([tmp_path / "a.tar.gz", *out], "Decompress it"),
        ([tmp_path / "photos.tar", *out], "but with .cls, jpg"),
        ([tmp_path / "two.tar", *out], "before, after. Name those with imagery with --modalities"),
        ([tars, "--file-bands", "s2-l1c", *out], "without an axis for the 13 bands"),
        ([ssl4eo, "--modalities", "S2L2A", "S1RTC", *out], "--modalities names S1RTC"),
        ([ssl4eo / "S2L2A", tmp_path / "S2L1C", *out], "one index cannot hold both"),
        ([shard_directory, *out], "needs no index"),
        ([tars, *bands, "--out", tars], "is not empty"),
        ([tars, *bands, "--out", shard_directory], "holds shards"),
    ]:
        assert expected in run_cli.run_expecting_error("index", *arguments)
        assert not (tmp_path / "index").exists()
    assert "mixes images in" in run_cli.run_expecting_error("index", tmp_path / "mixed.tar", *bands, *out)


def test_edited_index_is_rejected(run_cli, tmp_path):
    index = bimim.build_index(
        f"{write_npy_tars(tmp_path / 'tars')}/*.tar", tmp_path / "index", file_bands="s2-l2a"
    ).directory
    manifest = shutil.copytree(index, tmp_path / "copy") / "manifest.json"
    manifest.write_text(manifest.read_text().replace(f"{tmp_path}/tars/1", "simplecache::file:///1"))
    assert "is neither a path nor" in run_cli.run_expecting_error("verify", manifest.parent)
    flip_byte(next(index.glob("samples-*.bin")), 30)
    assert "Build the index again" in run_cli.run_expecting_error("verify", index)
