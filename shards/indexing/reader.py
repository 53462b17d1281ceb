"""Reads the samples of a finished index, and handles files that changed and samples that are corrupt."""

import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from random import Random
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from bimim.errors import require
from shards.format import CorruptDataError
from shards.index_format import MEMBER_DTYPE, IndexedFile, IndexedShard, IndexManifest
from shards.indexing.files import FileStore, SourceFile, describe_change
from shards.indexing.radiometry import Chip
from shards.indexing.samples import ChipFilter, ChipSelector, CorruptSampleError, Sample, Window
from shards.storage import ShardSet

log = logging.getLogger(__name__)
_ATTEMPT_COUNT = 8  # samples that are tried for one index of a batch
_REQUEST_THREAD_COUNT, _OPEN_FILE_COUNT = 32, 256


class DrawnSample(NamedTuple):
    chips: list[Chip]  # one or two dates
    is_substitute: bool  # for a corrupt sample


class IndexReader:
    """Reads `bands` of the samples in the index `shard_set`. It is thread-safe."""

    def __init__(self, shard_set: ShardSet, bands: list[str], signed_urls: list[str] | None = None) -> None:
        assert isinstance(shard_set.manifest, IndexManifest)
        self.shard_set, self.manifest = shard_set, shard_set.manifest
        manifest, remote_count = self.manifest, sum("://" in file.url for file in self.manifest.files)
        require(
            not shard_set.is_remote or remote_count == len(manifest.files),
            f"The remote index {shard_set.name} lists local files. Index them on this machine with `bimim index`.",
        )
        chip_filter = ChipFilter(*(manifest.settings[name] for name in ("chip", "min_valid", "max_cloud")))
        self._selector = ChipSelector(manifest.sample_format, manifest.radiometry, chip_filter, bands)
        self._store, self._has_remote_files = FileStore(shard_set.retry_count, signed_urls), remote_count > 0
        self._request_pool = ThreadPoolExecutor(_REQUEST_THREAD_COUNT)
        self._get_table = lru_cache(maxsize=256)(self._read_table)
        self._get_file = lru_cache(maxsize=_OPEN_FILE_COUNT)(self._open_file)
        self._verified_starts: dict[int, set[int]] = defaultdict(set)  # by file index
        self._reported_errors: set[str] = set()

    def close(self) -> None:
        self._store.close()
        self._request_pool.shutdown(cancel_futures=True)
        self._get_file.cache_clear()

    def check_files(self) -> None:
        """Raise `CorruptDataError` for the first file that differs from the index's description."""
        for _ in self._request_pool.map(self._check_file, self.manifest.files):
            pass

    def draw_samples(
        self, shard: IndexedShard, sample_indices: np.ndarray, seeds: list[str], date_count: int, skip_corrupt: bool
    ) -> list[DrawnSample]:
        """Return chips of each sample, as a function of its entry in `seeds`."""
        table = self._get_table(shard)
        for file_index in np.unique(table["file"][sample_indices]).tolist():
            if not self._get_file(file_index).is_remote:
                self._check_file(self.manifest.files[file_index])

        def draw_sample(sample_index: int, seed: str) -> DrawnSample:
            return self._draw_sample(table, sample_index, Random(seed), date_count, skip_corrupt)

        return [*(self._request_pool.map if self._has_remote_files else map)(draw_sample, sample_indices, seeds)]

    def verify_shard(self, shard: IndexedShard) -> None:
        """Decode every date of every sample in `shard`. Raises `CorruptDataError` for the first fault."""
        table = self._get_table(shard)
        for file_index in np.unique(table["file"]).tolist():
            self._get_file(file_index).verified_starts = set()  # also in a remote file
        for row in table:
            with (sample := Sample(row, self.manifest.sample_format, self._get_file)).explain_errors():
                date_count, height, width = sample.get_image_shape()
                for date in range(date_count):
                    self._selector.read_chip(sample, date, Window(range(height), range(width)), is_filtered=False)

    def _draw_sample(
        self, table: np.ndarray, sample_index: int, generator: Random, date_count: int, skip_corrupt: bool
    ) -> DrawnSample:
        """A sample that is filtered, or corrupt and skipped, is replaced by a random one of the same shard."""
        is_substitute = False
        for attempt in range(1, _ATTEMPT_COUNT + 1):
            try:
                with (
                    sample := Sample(table[sample_index], self.manifest.sample_format, self._get_file)
                ).explain_errors():
                    if chips := self._selector.draw_chips(sample, generator, date_count, attempt < _ATTEMPT_COUNT):
                        break
            except CorruptSampleError as error:
                if not skip_corrupt or attempt == _ATTEMPT_COUNT:
                    raise
                if error.summary not in self._reported_errors:
                    self._reported_errors.add(error.summary)
                    log.error(f"Skipping a corrupt sample. {error.summary}")
                is_substitute = True
            sample_index = int(generator.random() * len(table))
        return DrawnSample(chips, is_substitute)

    def _check_file(self, file: IndexedFile) -> None:
        if cause := describe_change(file, self._store):
            raise CorruptDataError(
                f"{file.url} has changed since it was indexed: {cause}.",
                f"Restore it, update {self.shard_set.name} with `bimim index`, or train without it by adding "
                "--stream.skip-damaged.",
            )

    def _open_file(self, file_index: int) -> SourceFile:
        self._check_file(file := self.manifest.files[file_index])
        return SourceFile(self._store, file, None if "://" in file.url else self._verified_starts[file_index])

    def _read_table(self, shard: IndexedShard) -> np.ndarray:
        column_count, name = len(self.manifest.sample_format.extensions), self.manifest.table
        try:
            content = self.shard_set.read_range(
                name, shard.table_start, shard.samples * column_count * MEMBER_DTYPE.itemsize
            )
        except FileNotFoundError:
            content = b""
        require(
            xxh3_64_hexdigest(content) == shard.table_checksum,
            f"{self.shard_set.name}/{name} is missing or corrupt. Build the index again with `bimim index`.",
        )
        return np.frombuffer(content, MEMBER_DTYPE).reshape(-1, column_count)
