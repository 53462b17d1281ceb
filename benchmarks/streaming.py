"""Chips of 10 x 64 x 64 a second from local shards on one core, beside webdataset, and planning time."""

import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Barrier
from time import perf_counter

import numpy as np
import torch
import webdataset

from benchmarks.common import measure_seconds, print_table
from bimim.cli import dispatch_command
from bimim.training.task import split_batch
from bimim.utils.iteration import prefetch_map
from shards.loader import ShardLoader
from shards.sampler import ShardSampler

BATCH_SIZE, EPOCH_COUNT = 256, 5
_THREADS_PER_RANK, _WARMUP_STEPS, _START_TIMEOUT_SECONDS = 2, 8, 120


def measure_node_reading(
    shard_directory: Path, rank_count: int = 8, batch_size: int = 256, seconds: float = 4
) -> dict[str, float]:
    """Read for `seconds` in `rank_count` simultaneous processes, each with `batch_size` samples of the global batch.

    Returns the totals `chips_per_second` and `gigabytes_per_second`, and `slowest_rank_chips_per_second`.
    """
    context = multiprocessing.get_context("spawn")  # the caller may have initialised CUDA
    with context.Manager() as manager, ProcessPoolExecutor(rank_count, context) as pool:
        barrier = manager.Barrier(rank_count)
        futures = [
            pool.submit(_measure_rank_reading, shard_directory, rank, rank_count, batch_size, seconds, barrier)
            for rank in range(rank_count)
        ]
        chip_rates, byte_rates = zip(*(future.result() for future in futures), strict=True)
    return {
        "chips_per_second": sum(chip_rates),
        "gigabytes_per_second": sum(byte_rates) / 1e9,
        "slowest_rank_chips_per_second": min(chip_rates),
    }


def _measure_rank_reading(
    shard_directory: Path, rank: int, rank_count: int, batch_size: int, duration: float, barrier: Barrier
) -> tuple[float, float]:
    """Return the chips and bytes per second of one rank."""
    torch.set_num_threads(1)
    (sample_range,) = split_batch(rank_count * batch_size, rank, rank_count, 1)
    with (
        closing(ShardLoader([str(shard_directory)], None, rank_count * batch_size)) as stream,
        closing(
            prefetch_map(lambda step: stream.read_batch(step, sample_range), count(), _THREADS_PER_RANK)
        ) as batches,
    ):
        barrier.wait(_START_TIMEOUT_SECONDS)
        for _ in range(_WARMUP_STEPS):
            next(batches)
        chip_count, byte_count, start_time = 0, 0, perf_counter()
        while (elapsed := perf_counter() - start_time) < duration:
            batch = next(batches)
            chip_count += len(batch.sizes)
            byte_count += sum(group.raw.nbytes for group in batch.groups)
    return chip_count / elapsed, byte_count / elapsed


def main() -> None:
    with TemporaryDirectory() as directory:
        dispatch_command(["simulate", "--out", f"{directory}/scenes", "--scenes", "16", "--size", "1024"])
        dispatch_command(["shard", f"{directory}/scenes/images", "--chip", "64", "--out", f"{directory}/shards"])
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        stream = ShardLoader([f"{directory}/shards"], None, BATCH_SIZE)
        tar_paths = sorted(map(str, Path(directory, "shards").glob("*.tar")))

        def read_with_bimim() -> None:
            for step in range(EPOCH_COUNT * len(stream) // BATCH_SIZE):
                stream.read_batch(step, range(BATCH_SIZE))

        def read_with_webdataset() -> None:
            chips = webdataset.WebDataset(tar_paths * EPOCH_COUNT, shardshuffle=False)
            for _ in chips.map(lambda sample: (np.load(io.BytesIO(sample["npy"])),)).batched(BATCH_SIZE):
                pass

        rates = [
            EPOCH_COUNT * len(stream) / min(measure_seconds(read_epochs) for _ in range(3))
            for read_epochs in (read_with_webdataset, read_with_bimim)
        ]
    names = ("webdataset, in file order", "BIMIM, shuffled and checksummed")
    print_table(
        ["reader", "chips/s", "ratio"], [[name, rate, rate / rates[0]] for name, rate in zip(names, rates, strict=True)]
    )

    def plan_step() -> None:
        sampler = ShardSampler([500] * 10_000, 512 * 64, seed=0)
        for rank in range(512):
            list(sampler.locate_samples(1000, *split_batch(512 * 64, rank, 512, 1)))

    print(f"\nPlanning 10,000 shards and a step of all 512 ranks, in one process: {measure_seconds(plan_step):.3f} s")


if __name__ == "__main__":
    main()
