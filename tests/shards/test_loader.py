"""The sample order, the loader, remote storage and the shard cache."""

import os
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bimim
from bimim.bands import DEFAULT_BANDS, PRESETS
from bimim.training.task import split_batch
from helpers.imagery import (
    BAND_VALUES,
    flip_byte,
    get_chip_indices,
    make_constant_image,
    make_textured_image,
    read_json,
    write_chips,
    write_raster,
    write_safe_product,
)
from helpers.runs import assert_same_weights, omit_data
from helpers.servers import FileHandler, serve_directory, serve_http
from shards import read_image
from shards.chip_batch import ChipBatch, ChipGroup
from shards.loader import ShardLoader, StreamOptions
from shards.sampler import ShardSampler
from shards.storage import ShardCache, ShardSet
from shards.transforms import CROP_DRAW_COUNT, CropOptions, build_center_grid, build_random_grid


def list_samples(sampler, step, sample_range):
    return [(shard, int(sample)) for shard, samples in sampler.locate_samples(step, sample_range) for sample in samples]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=9), st.integers(1, 100), st.integers(0, 9))
def test_each_sample_occurs_once_per_epoch(counts, batch_size, seed):
    sampler, sample_count = ShardSampler(counts, batch_size, seed), sum(counts)
    occurrences, steps = Counter(), 0
    for epoch in (1, 2, 3):
        while (steps + 1) * batch_size <= epoch * sample_count:
            occurrences.update(list_samples(sampler, steps, range(batch_size)))
            steps += 1
        assert occurrences.total() == steps * batch_size > epoch * sample_count - batch_size
        assert max(occurrences.values(), default=0) <= epoch


@given(st.integers(6, 200), st.integers(1, 3), st.integers(1, 2), st.integers(0, 50))
def test_global_batch_is_independent_of_rank_count(batch_size, rank_count, micro_batch_count, step):
    sampler = ShardSampler([70, 30, 1, 200], batch_size, 0)
    micro_batches = [
        list_samples(sampler, step, sample_range)
        for rank in range(rank_count)
        for sample_range in split_batch(batch_size, rank, rank_count, micro_batch_count)
    ]
    assert [sample for micro_batch in micro_batches for sample in micro_batch] == list_samples(
        sampler, step, range(batch_size)
    )


def test_uneven_shards_give_two_ranks_disjoint_samples():
    sampler = ShardSampler([7, 3, 1], 2, 0)
    first, second = ([list_samples(sampler, step, range(rank, rank + 1))[0] for step in range(5)] for rank in (0, 1))
    assert len({*first, *second}) == 10


def test_ranks_read_nearly_disjoint_shards():
    sampler = ShardSampler([320] * 100, 256, 0)
    shards = [
        {shard for step in range(125) for shard, _ in sampler.locate_samples(step, sample_range)}
        for sample_range in split_batch(256, 0, 1, 4)
    ]
    assert sum(map(len, shards)) <= 103


def test_epochs_differ_and_are_determined_by_the_seed(shard_directory):
    def read_two_epochs(seed):
        loader = ShardLoader([str(shard_directory)], None, 16, seed)
        indices = [index for step in range(8) for index in get_chip_indices(loader.read_batch(step, range(16)))]
        return indices[:64], indices[64:]

    first, second = read_two_epochs(0)
    assert sorted(first) == sorted(second) == list(range(64)) and first != second
    assert read_two_epochs(0) == (first, second) != read_two_epochs(1)


def read_resized_chips(loader, count, shape):
    batch = loader.read_batch(0, range(count))
    return batch.sample_views(build_center_grid(batch.sizes, shape, None))


def test_sets_with_different_band_orders_and_offsets_are_merged(run_cli, tmp_path):
    for preset in ("eurosat", "s2-l1c"):
        write_raster(tmp_path / f"{preset}.tif", make_constant_image(PRESETS[preset]))
        run_cli("shard", tmp_path / f"{preset}.tif", "--file-bands", preset, "--out", tmp_path / preset)
    run_cli("shard", write_safe_product(tmp_path), "--out", tmp_path / "safe")
    loader = ShardLoader([str(tmp_path / name) for name in ("eurosat", "s2-l1c", "safe")], None, 3)
    assert loader.input_spec.bands == DEFAULT_BANDS
    torch.testing.assert_close(
        read_resized_chips(loader, 3, (8, 8))[:, :, 6, 6],
        torch.tensor([[float(BAND_VALUES[band]) for band in DEFAULT_BANDS]] * 3),
    )


def test_geotiff_and_shard_give_the_same_model_input(run_cli, pretrained_run, tmp_path):
    path = write_raster(tmp_path / "chip.tif", make_textured_image(5, PRESETS["eurosat"]), PRESETS["eurosat"])
    run_cli("shard", path, "--out", tmp_path / "shards")
    model = bimim.from_pretrained(pretrained_run)
    from_file = torch.from_numpy(read_image(path, bands=model.bands).values)[None]
    from_loader = read_resized_chips(ShardLoader([str(tmp_path / "shards")], None, 1), 1, (32, 32))
    normalize_pixels = model.patch_embed.normalise
    torch.testing.assert_close(normalize_pixels(from_loader), normalize_pixels(from_file), atol=1e-3, rtol=0)


def test_crops_exclude_padding_for_any_chip_size(run_cli, tmp_path):
    sizes = [(45, 60), (33, 64), (9, 200), (300, 120), (1, 1), (64, 40)]
    for index, (height, width) in enumerate(sizes):
        chip = make_constant_image(height=height, width=width) + index
        write_raster(tmp_path / f"in/{index}.tif", chip.astype(np.int16 if index == 1 else np.uint16), DEFAULT_BANDS)
    run_cli("shard", tmp_path / "in", "--out", tmp_path / "out")
    batch = ShardLoader([str(tmp_path / "out")], None, 6).read_batch(0, range(6))
    for seed in range(10):
        draws = torch.rand(6, CROP_DRAW_COUNT, generator=torch.Generator().manual_seed(seed)).round(decimals=1)
        views = batch.sample_views(build_random_grid(batch.sizes, (48, 48), CropOptions(min_area=0.2), draws))
        indices = [sizes.index(tuple(size)) for size in batch.sizes.int().tolist()]
        expected = torch.from_numpy(np.stack([make_constant_image(height=48) + index for index in indices])).float()
        torch.testing.assert_close(views, expected)


def test_sets_with_different_units_are_rejected(run_cli, shard_directory, pretrain_arguments, tmp_path):
    write_raster(tmp_path / "unit.tif", (make_textured_image(0) / 1e4).astype(np.float32), DEFAULT_BANDS)
    run_cli("shard", tmp_path / "unit.tif", "--out", tmp_path / "unit")
    assert "0..1" in run_cli.run_expecting_error(
        *omit_data(pretrain_arguments), "--data", shard_directory, tmp_path / "unit", "--out", tmp_path / "run"
    )
    run_cli("shard", tmp_path / "unit.tif", "--scale", 10_000, "--out", tmp_path / "scaled")
    run_cli("shard", write_chips(tmp_path / "more", 7, first_index=64), "--out", tmp_path / "second")
    sets = [shard_directory, tmp_path / "scaled", tmp_path / "second"]
    assert "on 72 chips" in run_cli(*omit_data(pretrain_arguments), "--data", *sets, "--out", tmp_path / "run")


def test_http_with_dropped_connections_trains_like_a_directory(
    run_cli, shard_directory, pretrain_arguments, pretrained_run, tmp_path
):
    cache = ["--stream.cache", tmp_path / "cache", "--stream.cache-gb", 0.0006]
    with serve_directory(shard_directory, drops=1) as server:
        run_cli(
            *omit_data(pretrain_arguments), "--data", f"{server.url}/?sig=secret", *cache, "--out", tmp_path / "run"
        )
        assert max(server.requests.values()) >= 2
        assert "intact" in run_cli("verify", server.url)
        assert "has no manifest.json" in run_cli.run_expecting_error("verify", f"{server.url}/absent")
        too_small = [*cache, "--stream.cache-gb", 0.0001]
        assert "Raise it to" in run_cli.run_expecting_error(
            *omit_data(pretrain_arguments), "--data", server.url, *too_small, "--out", tmp_path / "other"
        )
    assert_same_weights(tmp_path / "run", pretrained_run)
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").glob("*.shard*")) <= 600_000
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))


def test_cache_counts_a_download_that_finishes_during_eviction(shard_directory, tmp_path, monkeypatch):
    source, started, listed = ShardSet(str(shard_directory)), Event(), Event()
    first, second = source.manifest.shards[:2]
    cache = ShardCache(tmp_path, capacity=max(first.size, second.size))

    def delay_transfer(*arguments):
        started.set()
        listed.wait(30)
        return source.stream_file(*arguments)

    def delay_listing(directory, pattern, glob=Path.glob):
        paths = list(glob(directory, pattern))
        listed.set()
        wait([download], timeout=0.5)
        return paths

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        download = pool.submit(cache.open_shard, SimpleNamespace(stream_file=delay_transfer), first)
        assert started.wait(30)
        patch.setattr(Path, "glob", delay_listing)
        os.close(cache.open_shard(source, second))
    with open(download.result(), "rb") as evicted:
        evicted.seek(0)
        assert evicted.read() == (shard_directory / first.name).read_bytes()
    assert [path.stem for path in tmp_path.glob("*.shard*")] == [second.sha256]


def test_run_cancels_unneeded_downloads(run_cli, shard_directory, pretrain_arguments, tmp_path):
    shards = read_json(shard_directory / "manifest.json")["shards"]
    first = shards[list_samples(ShardSampler([shard["samples"] for shard in shards], 8, 0), 0, range(8))[0][0]]

    class ThrottledHandler(FileHandler):
        def copyfile(self, source, outputfile):
            is_unneeded = self.path.endswith(".tar") and first["name"] not in self.path
            with suppress(ConnectionError):
                while chunk := source.read(100 if is_unneeded else -1):
                    outputfile.write(chunk)
                    time.sleep(0.1)

    with serve_directory(shard_directory, handler=ThrottledHandler) as server:
        remote = ["--data", server.url, "--stream.cache", tmp_path / "cache"]
        run_cli(*omit_data(pretrain_arguments), *remote, "--steps", 1, "--out", tmp_path / "run")
        assert [path.name for path in tmp_path.glob("cache/*.shard*")] == [f"{first['sha256']}.shard"]


def test_exhausted_retries_raise_user_error(run_cli, shard_directory, pretrain_arguments, tmp_path):
    options = ["--stream.cache", tmp_path / "cache", "--stream.retries", 1, "--out", tmp_path / "run"]
    with serve_directory(shard_directory, drops=99) as server:
        assert "Could not fetch" in run_cli.run_expecting_error(
            *omit_data(pretrain_arguments), "--data", server.url, *options
        )


def test_corrupt_cache_entry_is_refetched_and_corrupt_source_is_named(shard_directory, tmp_path):
    copied_directory = shutil.copytree(shard_directory, tmp_path / "copy")
    with serve_directory(copied_directory) as server:

        def read_epoch(cache):
            loader = ShardLoader([server.url], None, 64, options=StreamOptions(cache=str(tmp_path / cache)))
            return sorted(get_chip_indices(loader.read_batch(0, range(64))))

        read_epoch("first")
        flip_byte(next((tmp_path / "first").glob("*.shard")), 5000)
        assert read_epoch("first") == list(range(64))
        flip_byte(copied_directory / "shard-0000-00002.tar", 5000)
        with pytest.raises(bimim.UserError, match="shard-0000-00002.tar is corrupt"):
            read_epoch("second")


def test_manifest_cannot_point_outside_its_directory(run_cli, shard_directory, tmp_path):
    text = (shard_directory / "manifest.json").read_text()
    (tmp_path / "manifest.json").write_text(text.replace("shard-0000-00001.tar", "../other.tar"))
    assert "not a valid shard name" in run_cli.run_expecting_error("verify", tmp_path)


def test_s3_with_dropped_connections_trains_like_a_directory(
    run_cli, shard_directory, pretrain_arguments, pretrained_run, tmp_path, monkeypatch
):
    import boto3
    from moto.server import ThreadedMotoServer

    store = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    port = store.get_host_and_port()[1]

    class TruncatingProxy(BaseHTTPRequestHandler):
        def do_GET(self):
            connection = HTTPConnection("127.0.0.1", port)
            connection.request(self.command, self.path, headers=dict(self.headers))
            response = connection.getresponse()
            body = response.read()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.server.requests[self.path] += len(body) > 20_000
            self.wfile.write(body[: len(body) // 2] if self.server.requests[self.path] == 1 else body)

        do_HEAD = do_GET

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    try:
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        client.create_bucket(Bucket="imagery")
        for path in shard_directory.iterdir():
            client.upload_file(path, "imagery", f"set/{path.name}")
        with serve_http(TruncatingProxy) as proxy:
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
            run_cli(
                *omit_data(pretrain_arguments),
                "--data",
                "s3://imagery/set",
                "--stream.cache",
                tmp_path / "cache",
                "--out",
                tmp_path / "run",
            )
    finally:
        store.stop()
    assert max(proxy.requests.values()) >= 2
    assert_same_weights(tmp_path / "run", pretrained_run)
    assert read_json(tmp_path / "run/metrics.json")["skipped_samples"] == 0


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16, torch.float32])
def test_gathered_view_equals_resampled_view(dtype):
    raw = torch.randint(0, 256, (3, 4, 40, 50)).mul(250 if dtype == torch.uint16 else 1).to(dtype)
    group = ChipGroup(torch.arange(3), raw, torch.tensor([3, 1]), torch.zeros(3), torch.ones(3, 2), torch.ones(3, 2))
    batch = ChipBatch([group], torch.tensor([[40.0, 50], [33, 21], [1, 50]]))
    grid = 60 * torch.rand(3, 40, 16, 2) - 5
    small, large = batch.sample_views(grid[:, :16]), batch.sample_views(grid)[:, :, :16]
    assert small[:2].isnan().any() and torch.equal(small[0].isnan(), large[0].isnan())
    torch.testing.assert_close(
        small.where(large.isfinite(), 0), large.nan_to_num(0), rtol=0, atol=1e-4 * raw.float().max()
    )
