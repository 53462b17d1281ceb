"""One interface to the two kinds of set that a loader reads: BIMIM's own shards, and indexes of other files."""

import os
from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bimim.bands import get_band_indices
from shards.chip_batch import ABSENT_BAND, ChipRequest
from shards.format import CorruptShardError, Shard, read_index
from shards.indexing.reader import IndexReader
from shards.storage import ShardCache, ShardSet

_DOWNLOAD_THREAD_COUNT = 4


class BatchContext(ExitStack):
    """The files that one attempt to read a batch has opened, and the `seed` of its samples' random choices."""

    def __init__(self, seed: str) -> None:
        super().__init__()
        self.seed, self.descriptors = seed, dict[tuple[ShardSet, str], int]()


class DateRequests(NamedTuple):
    first: ChipRequest
    second: ChipRequest  # of another date, where the samples have one
    substituted_count: int = 0


class SetReader(ABC):
    """Turns samples of `shard_set` into requests for `read_chips`. It is thread-safe."""

    has_fixed_chips: bool  # whether a sample always gives the same chip, with a checksum
    has_second_date = False

    def __init__(self, shard_set: ShardSet) -> None:
        self.shard_set = shard_set

    @abstractmethod
    def check_files(self) -> None:
        """Raise `CorruptDataError` for a missing, truncated or changed file."""

    @abstractmethod
    def request_chips(self, shard: Any, indices: np.ndarray, positions: range, context: BatchContext) -> DateRequests:
        """Return the requests for the samples `indices` of `shard`, which fill `positions` of the global batch."""

    def list_cached_sizes(self) -> list[int]:
        """Return the bytes of each shard that passes through the local cache."""
        return []

    def prefetch_shard(self, shard: Any, period: int) -> None:  # noqa: B027
        """Start to cache `shard`, once in each `period`. Errors are raised when the shard is read."""

    def evict_shard(self, shard: Any) -> bool:
        """Remove the cached copy of `shard`. Returns False if it is read in place."""
        return False

    def format_name(self, shard: Any) -> str:
        return f"{self.shard_set.name}/{shard.name}"

    def close(self) -> None:
        self.shard_set.close()


class TarSetReader(SetReader):
    """Reads `bands` of the shards of `bimim shard`, through `cache` if they are remote.

    A time series is padded to `date_count` dates.
    """

    has_fixed_chips = True

    def __init__(self, shard_set: ShardSet, bands: list[str], date_count: int, cache: ShardCache | None) -> None:
        super().__init__(shard_set)
        manifest, self._cache = shard_set.manifest, cache
        indices = get_band_indices(bands, manifest.bands, shard_set.name)
        if date_count:
            stride = len(manifest.bands) + 1
            indices = [
                date_index * stride + index if date_index < manifest.date_count else ABSENT_BAND
                for date_index in range(date_count)
                for index in (*indices, stride - 1)
            ]
        self._band_indices, self._download_pool = tuple(indices), ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT)
        self._get_index = lru_cache(maxsize=256)(self._read_index)
        self._get_download = lru_cache(maxsize=256)(self._start_download)

    def check_files(self) -> None:
        for shard in () if self.shard_set.is_remote else self.shard_set.manifest.shards:
            path = Path(self.shard_set.get_url(shard.name))
            if not path.is_file() or path.stat().st_size != shard.size:
                raise CorruptShardError(path, "it is truncated" if path.is_file() else "it is missing")

    def request_chips(self, shard: Shard, indices: np.ndarray, positions: range, context: BatchContext) -> DateRequests:
        if (key := (self.shard_set, shard.name)) not in context.descriptors:
            context.descriptors[key] = self._open_shard(shard)
            context.callback(os.close, context.descriptors[key])
        request = ChipRequest(context.descriptors[key], self._get_index(shard)[indices], self._band_indices)
        return DateRequests(request, request)

    def list_cached_sizes(self) -> list[int]:
        return [shard.size for shard in self.shard_set.manifest.shards] if self._cache else []

    def prefetch_shard(self, shard: Shard, period: int) -> None:
        if self._cache:
            self._get_download(shard, period)

    def evict_shard(self, shard: Shard) -> bool:
        if self._cache:
            self._cache.evict_shard(shard)
        return bool(self._cache)

    def close(self) -> None:
        super().close()
        self._download_pool.shutdown(cancel_futures=True)

    def _open_shard(self, shard: Shard) -> int:
        try:
            if self._cache:
                return self._cache.open_shard(self.shard_set, shard)
            return os.open(self.shard_set.get_url(shard.name), os.O_RDONLY)
        except FileNotFoundError:
            raise CorruptShardError(self.format_name(shard), "it is missing") from None

    def _read_index(self, shard: Shard) -> np.ndarray:
        with open(self._open_shard(shard), "rb", buffering=0) as file:
            if hasattr(os, "posix_fadvise"):  # turns the random reads of chips into one sequential read of the disk
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
            return read_index(file.fileno(), shard, self.shard_set.manifest.channel_count, self.format_name(shard))

    def _start_download(self, shard: Shard, period: int) -> Future:
        """A new `period` lets an evicted shard be requested again."""
        return self._download_pool.submit(lambda: os.close(self._open_shard(shard)))


class IndexedSetReader(SetReader):
    """Decodes `bands` of indexed samples in place, for one date or with `two_dates` for two."""

    has_fixed_chips = False

    def __init__(
        self, shard_set: ShardSet, bands: list[str], two_dates: bool, skip_corrupt: bool, signed_urls: list[str] | None
    ) -> None:
        super().__init__(shard_set)
        self._reader = IndexReader(shard_set, bands, signed_urls)
        self._date_count, self._skip_corrupt = 1 + two_dates, skip_corrupt
        self.has_second_date = self._reader.manifest.image_shape[0] > 1

    def check_files(self) -> None:
        self._reader.check_files()

    def request_chips(self, shard: Any, indices: np.ndarray, positions: range, context: BatchContext) -> DateRequests:
        seeds = [f"{context.seed} {position}" for position in positions]
        samples = self._reader.draw_samples(shard, indices, seeds, self._date_count, self._skip_corrupt)
        dates = (0, -1)[: self._date_count]
        requests = [ChipRequest.from_chips([sample.chips[date] for sample in samples]) for date in dates]
        return DateRequests(requests[0], requests[-1], sum(sample.is_substitute for sample in samples))

    def close(self) -> None:
        super().close()
        self._reader.close()
