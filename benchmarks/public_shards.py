"""Indexes and streams real chips in the layouts of the public sets, beside each publisher's loader.

SCENES are Sentinel-2 Level-1C scenes with all 13 bands, of 264 px or more. `streaming` needs zarr 2, xarray and
TorchGeo, and on the Python path ssl4eos12_dataset.py and zarr_dataset.py from DLR-MF-DAS/SSL4EO-S12-v1.1, and the
package MajorTOM from ESA-PhiLab/Major-TOM.
"""

import os
import random
import re
import shutil
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count, cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time
from types import SimpleNamespace

import numpy as np
import torch

import bimim
from benchmarks import public_layouts as layouts
from benchmarks.common import BIMIM_EXECUTABLE, measure_command, print_table
from benchmarks.kills import run_kill_trial
from bimim.bands import PRESETS
from shards.loader import ShardLoader

L1C, SIZE, BATCH_SIZE = PRESETS["s2-l1c"], 264, 8
_DISTINCT_COUNT = 8  # encoded samples, which the files repeat under other keys
_STRIDES = (
    dict.fromkeys(L1C, 2) | dict.fromkeys(("B02", "B03", "B04", "B08"), 1) | dict.fromkeys(("B01", "B09", "B10"), 6)
)


class ChipSource:
    """Random crops of real scenes."""

    def __init__(self, paths: list[str]) -> None:
        self.scenes = [np.nan_to_num(bimim.read_image(path, bands=L1C).values).astype(np.int16) for path in paths]
        self.generator = random.Random(0)

    def draw_chips(self, shape: tuple[int, ...], size: int = SIZE) -> np.ndarray:
        if shape:
            return np.stack([self.draw_chips(shape[1:], size) for _ in range(shape[0])])
        scene = self.generator.choice(self.scenes)
        scene = np.pad(scene, [(0, 0), *((0, max(size - length, 0)) for length in scene.shape[1:])], "reflect")
        top, left = (self.generator.randint(0, length - size) for length in scene.shape[1:])
        return scene[:, top : top + size, left : left + size]


def write_zarr_tar(source: ChipSource, directory: Path, prefix: str, date_count: int, **options: object) -> None:
    clear = np.zeros((date_count, SIZE, SIZE))
    chips = source.draw_chips((_DISTINCT_COUNT, date_count))
    stores = cycle([layouts.encode_ssl4eo_store(values, L1C, clear, **options) for values in chips])
    members = ((f"{prefix}_train_{index:07d}.zarr.zip", next(stores)) for index in range(256))
    layouts.write_tar(directory / f"{prefix}_shard_000001.tar", members)


def write_zarr_files(source: ChipSource, directory: Path, codec: str) -> None:
    values = source.draw_chips((64, 4)) + 1000
    content = layouts.encode_ssl4eo_store(values, L1C, np.zeros((64, 4, SIZE, SIZE), np.uint8), codec=codec)
    for number in range(1, 3):
        (directory / f"ssl4eos12_train_seasonal_data_{number:06d}.zarr.zip").write_bytes(content)


def write_copernicus(source: ChipSource, directory: Path) -> None:
    """A cell has 4 patches, near the set's mean of 3.4. The other modalities have their published shapes."""
    others = {"s3_olci": (8, 21, 96, 96), **{f"s5p_{gas}": (12, 1, 28, 28) for gas in ("co", "no2", "o3", "so2")}}
    optical = source.draw_chips((4, 4))
    patches = {"s1_grd": (range(4), optical[:, :, :2].astype(np.float32) / -100), "s2_toa": (range(4), optical)}
    patches |= {name: (range(shape[0]), np.ones(shape, np.float32)) for name, shape in others.items()}
    patches["dem"] = (range(1), np.ones((960, 960), np.float32))
    members = (member for cell in range(16) for member in layouts.list_copernicus_members(f"{cell:07d}", patches))
    layouts.write_tar(directory / "example-000000.tar", members)


def write_major_tom(source: ChipSource, directory: Path) -> None:
    samples = []
    for image in source.draw_chips((_DISTINCT_COUNT,), 1068).astype(np.uint16):
        layers = {band: layer[:: _STRIDES[band], :: _STRIDES[band]] for band, layer in zip(L1C, image, strict=True)}
        samples.append(("N0214", layers | {"cloud_mask": np.zeros((1068, 1068), np.uint8)}))
    first_path = layouts.write_major_tom(directory / "part_00001.parquet", samples * 2)
    for number in range(2, 17):
        os.link(first_path, directory / f"part_{number:05d}.parquet")


def stream_zarr_tars(directory: Path) -> Iterator[int]:
    """TerraMesh's loader, which is on the Hub only, decodes members with the same calls as SSL4EO-S12's."""
    from ssl4eos12_dataset import build_ssl4eos12_dataset

    def select_date(sample: dict) -> dict:
        return sample | {"image": random.choice(sample["image"])}

    urls = [*map(str, directory.glob("*.tar"))]
    dataset = build_ssl4eos12_dataset(modalities=["S2L1C"], urls=urls, transform=select_date, batch_size=BATCH_SIZE)
    return (len(batch["image"]) for _ in count() for batch in dataset)


def stream_zarr_files(directory: Path) -> Iterator[int]:
    from zarr_dataset import ZarrDataset

    dataset = ZarrDataset(directory.parent, modalities=[directory.name], concat=True, single_timestamp=True)
    return (len(dataset[index]) for index in cycle(range(len(dataset))))


def stream_copernicus(directory: Path) -> Iterator[int]:
    from torchgeo.datasets import CopernicusPretrain

    dataset = CopernicusPretrain([*map(str, directory.glob("*.tar"))], shardshuffle=False, resampled=True)
    return (1 for _ in dataset)


def stream_major_tom(directory: Path) -> Iterator[int]:
    """The publisher's loader returns entire bands, and they are not cropped or resampled here."""
    from MajorTOM.metadata_helpers import read_row

    for row in cycle(range(2 * _DISTINCT_COUNT)):
        read_row(SimpleNamespace(parquet_url=str(directory / "part_00001.parquet"), parquet_row=row), L1C)
        yield 1


def list_cases() -> dict[str, tuple[Callable[[ChipSource, Path], None], Callable[[Path], Iterator[int]]]]:
    """Return the writer and the publisher's stream of each case. The sets' codecs and chunks are unconfirmed."""
    cases: dict = {}
    for name in ("lz4", "zstd"):
        write_tar = partial(write_zarr_tar, prefix="ssl4eos12", date_count=4, codec=f"blosc-{name}")
        cases[f"SSL4EO-S12, {name}, a chunk for each date"] = write_tar, stream_zarr_tars
        cases[f"SSL4EO-S12, {name}, one chunk"] = partial(write_tar, date_chunk=4), stream_zarr_tars
        cases[f"SSL4EO-S12 of 2025, {name}"] = partial(write_zarr_files, codec=f"blosc-{name}"), stream_zarr_files
        cases[f"TerraMesh, {name}"] = partial(write_tar, prefix="majortom", date_count=1), stream_zarr_tars
    cases["Copernicus-Pretrain"] = write_copernicus, stream_copernicus
    cases["Major TOM"] = write_major_tom, stream_major_tom
    return cases


def count_read_bytes() -> int:
    """Return the bytes that this process has read, as the kernel counts them."""
    return int(Path("/proc/self/io").read_text().split()[1])


def measure_indexing(directory: Path, index_directory: Path) -> list[object]:
    bimim.build_index(directory, index_directory)  # its imports would count as reads
    shutil.rmtree(index_directory)
    start_count = count_read_bytes()
    result = bimim.build_index(directory, index_directory)
    read_count, size = count_read_bytes() - start_count, sum(path.stat().st_size for path in directory.iterdir())
    return [result.chip_count, 100 * read_count / size]


def measure_streaming(index_directory: Path, publisher_stream: Iterator[int]) -> list[float]:
    """Return the samples per CPU second of the publisher and of BIMIM, and their ratio: medians of alternate rounds.

    Each round of BIMIM has a new loader, so that it includes the checksums of a first epoch.
    """

    def measure_rate(stream: Iterator[int], sample_count: int) -> float:
        start_time, total = process_time(), 0
        while total < sample_count:
            total += next(stream)
        return total / (process_time() - start_time)

    rounds = []
    for seed in range(6):
        with closing(ShardLoader([str(index_directory)], "all", BATCH_SIZE, seed)) as loader:
            stream = (len(loader.read_batch(step, range(BATCH_SIZE)).sizes) for step in count())
            rounds.append((measure_rate(publisher_stream, 32), measure_rate(stream, 64)))
    return [*map(median, zip(*rounds[1:], strict=True)), median(ours / theirs for theirs, ours in rounds[1:])]


def measure_kills(directory: Path, rank_count: int, has_dates: bool) -> list[object]:
    """Kill ten times a run that builds its own index. Return the kills, the distinct checkpoints that it resumed
    from, and whether its weights equal an uninterrupted run's."""
    flags = ["--steps", 44, "--batch-size", 4, *["--two-dates"] * has_dates]
    kill_count, _, is_identical = run_kill_trial(
        directory, directory.parent, rank_count, 10, flags=flags, after_checkpoint=True
    )
    logs = "".join(path.read_text() for path in directory.parent.glob("ranks-*/0.log"))
    return [kill_count, len({*re.findall(r"Resuming from \S+", logs)}), is_identical]


def measure_memory(directory: Path, tar_count: int) -> list[object]:
    """Index a million small members in `tar_count` tars. The memory does not depend on the members' size."""
    content, sample_count = layouts.encode_with(np.save, np.arange(1, 49, dtype=np.uint16).reshape(3, 4, 4)), 10**6
    members = ((f"majortom_train_{index:07d}.npy", content) for index in range(sample_count // tar_count))
    first_path = layouts.write_tar(directory / "tars/0.tar", members)
    for number in range(1, tar_count):
        os.link(first_path, first_path.with_stem(str(number)))
    command = [BIMIM_EXECUTABLE, "index", first_path.parent, "--file-bands", "rgb", "--out", directory / "index"]
    seconds, megabytes = measure_command(*command)
    index_size = sum(path.stat().st_size for path in (directory / "index").rglob("*"))
    return [tar_count, seconds, megabytes, index_size / 1e6]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["indexing", "streaming", "kills", "memory"])
    parser.add_argument("scenes", nargs="*", metavar="SCENES")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    parser.add_argument("--ranks", type=int, default=1, help="of the runs that are killed")
    arguments, rows = parser.parse_args(), []
    if arguments.measure == "memory":
        for tar_count in (100, 1):
            with TemporaryDirectory() as name:
                rows.append(measure_memory(Path(name), tar_count))
        return print_table(["tars", "seconds", "peak memory, MB", "index, MB"], rows)
    torch.set_num_threads(1)
    source = ChipSource(arguments.scenes)
    for case, (write_set, stream_set) in list_cases().items():
        if not re.search(arguments.only, case):
            continue
        print(case, flush=True)
        with TemporaryDirectory() as name:
            (directory := Path(name, "S2L1C")).mkdir()
            write_set(source, directory)
            if arguments.measure == "kills":
                has_dates = case.startswith(("SSL4EO", "Copernicus"))
                rows.append([case, *measure_kills(directory, arguments.ranks, has_dates)])
                continue
            rows.append([case, *measure_indexing(directory, Path(name, "index"))])
            if arguments.measure == "streaming":
                rows[-1] += measure_streaming(Path(name, "index"), stream_set(directory))
    header = ["samples", "read while indexing, %", "publisher, samples/s", "BIMIM, samples/s", "ratio"]
    header = ["kills", "checkpoints resumed from", "bit-identical"] if arguments.measure == "kills" else header
    return print_table(["layout", *header][: len(rows[0])], rows)


if __name__ == "__main__":
    main()
