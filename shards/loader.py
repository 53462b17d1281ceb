"""Batches from shard sets. A batch is requested by its step, so the loader has no state to save."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from bimim.bands import BandList, choose_bands, get_band_indices, sort_bands
from bimim.errors import UserError, require, require_positive
from bimim.models.config import InputSpec, merge_levels
from shards.chip_batch import ChecksumError, ChipBatch, read_chips
from shards.format import CorruptDataError, CorruptShardError, Moments
from shards.index_format import IndexManifest
from shards.sampler import INTERLEAVE_GROUP_SIZE, ShardSampler
from shards.set_readers import BatchContext, IndexedSetReader, SetReader, TarSetReader
from shards.storage import ShardCache, ShardSet

log = logging.getLogger(__name__)
_CACHED_SHARDS_PER_GROUP = 3  # the one being read, the next, and one for rounding at the interleave group's ends


@dataclass(kw_only=True)
class StreamOptions:
    """Reading shards."""

    cache: str = "~/.cache/bimim/shards"
    """The cache directory for remote shards. On a cluster, choose each machine's local disk."""
    cache_gb: float = 32.0
    """The capacity of that cache in gigabytes."""
    retries: int = 8
    """How often a failed download is retried, with exponential backoff."""
    skip_damaged: bool = False
    """Replace corrupt samples, or all those of a corrupt shard, with others, and count them, instead of stopping."""

    def __post_init__(self) -> None:
        require_positive(self, "cache_gb", prefix="stream.")


class ShardLoader:
    """Reads batches of `bands` from the shard sets and indexes at `locations`. `read_batch` is thread-safe.

    With `two_dates`, each batch has a `second_date`. `signed_urls` are as in `FileStore`. Without `bands`, those of
    `preferred_bands` that all sets have are added to the default ones. Time series have `date_count` dates, in the
    channel layout of `bimim.dates`.
    """

    def __init__(
        self,
        locations: list[str],
        bands: BandList | None,
        batch_size: int,
        seed: int = 0,
        options: StreamOptions | None = None,
        pin_memory: bool = False,
        two_dates: bool = False,
        signed_urls: list[str] | None = None,
        preferred_bands: Sequence[str] = (),
    ) -> None:
        self.options, self.pin_memory, self.two_dates = options or StreamOptions(), pin_memory, two_dates
        self.shard_sets = [ShardSet(location, self.options.retries) for location in locations]
        fingerprints = [shard_set.manifest.fingerprint for shard_set in self.shard_sets]
        require(len(set(fingerprints)) == len(fingerprints), "--data names the same shards twice.")
        self.fingerprint = "+".join(fingerprints)
        self.input_spec = _merge_input_specs(self.shard_sets, bands, preferred_bands)
        self.date_count = _get_date_count(self.shard_sets)
        self._readers = [self._create_reader(shard_set, signed_urls) for shard_set in self.shard_sets]
        self.has_fixed_chips = all(reader.has_fixed_chips for reader in self._readers)
        require(
            not two_dates or any(reader.has_second_date for reader in self._readers),
            "--two-dates needs samples with several dates, and those in --data have one. Leave it out.",
        )
        self._shards: list[tuple[SetReader, Any]] = [
            (reader, shard) for reader in self._readers for shard in reader.shard_set.manifest.shards
        ]
        self._cached_sizes = [size for reader in self._readers for size in reader.list_cached_sizes()]
        sample_counts = [shard.samples for _, shard in self._shards]
        self.sampler = ShardSampler(sample_counts, batch_size, seed)
        self._corrupt_indices: set[int] = set()
        self._prefetch_steps = max(int(np.median(sample_counts)) // min(INTERLEAVE_GROUP_SIZE, batch_size), 1)

    def __len__(self) -> int:
        return self.sampler.sample_count

    def check_storage(self, machine_batch_size: int) -> None:
        """Raise `UserError` for a missing, truncated or changed file, or a cache too small for `machine_batch_size`."""
        for reader in () if self.options.skip_damaged else self._readers:
            reader.check_files()
        sizes = self._cached_sizes
        cached_shard_count = ceil(machine_batch_size / INTERLEAVE_GROUP_SIZE) * _CACHED_SHARDS_PER_GROUP
        if (required_gb := min(sum(sizes), cached_shard_count * max(sizes, default=0)) / 1e9) > self.options.cache_gb:
            raise UserError(
                f"--stream.cache-gb {self.options.cache_gb:g} cannot hold the shards that a machine reads at "
                f"once, so each would be fetched many times. Raise it to {required_gb * 1.01:.3g} or more."
            )

    def read_batch(self, step: int, sample_range: range) -> ChipBatch:
        """Return `sample_range` of the global batch of `step`."""
        if self._cached_sizes:
            for shard_index, _ in self.sampler.locate_samples(step + self._prefetch_steps, sample_range):
                reader, shard = self._shards[shard_index]
                reader.prefetch_shard(shard, step // (2 * self._prefetch_steps))
        planned_locations, evicted_indices = list(self.sampler.locate_samples(step, sample_range)), set[int]()
        while True:
            with BatchContext(f"{self.sampler.seed} {step}") as context:
                shard_indices, requests, substituted_count, positions = [], [], 0, range(sample_range.start)
                try:
                    for shard_index, sample_indices in planned_locations:
                        positions = range(positions.stop, positions.stop + len(sample_indices))
                        if shard_index in self._corrupt_indices:
                            shard_index = self._find_substitute(shard_index)
                            sample_indices = sample_indices % self._shards[shard_index][1].samples
                            substituted_count += len(sample_indices)
                        shard_indices.append(shard_index)
                        reader, shard = self._shards[shard_index]
                        requests.append(reader.request_chips(shard, sample_indices, positions, context))
                    first_requests, second_requests, substituted_counts = zip(*requests, strict=True)
                    batch = read_chips(first_requests, self.pin_memory)
                    batch.second_date = read_chips(second_requests, self.pin_memory) if self.two_dates else None
                except CorruptDataError as error:
                    self._recover_shard(shard_index, error, evicted_indices)
                except ChecksumError as mismatch:
                    reader, shard = self._shards[shard_index := shard_indices[mismatch.request_index]]
                    cause = CorruptShardError(reader.format_name(shard), "a chip does not match its checksum")
                    self._recover_shard(shard_index, cause, evicted_indices)
                else:
                    batch.substituted_count = substituted_count + sum(substituted_counts)
                    return batch

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def _create_reader(self, shard_set: ShardSet, signed_urls: list[str] | None) -> SetReader:
        options, bands = self.options, self.input_spec.bands
        if isinstance(shard_set.manifest, IndexManifest):
            return IndexedSetReader(shard_set, bands, self.two_dates, options.skip_damaged, signed_urls)
        cache = ShardCache(Path(options.cache), int(options.cache_gb * 1e9)) if shard_set.is_remote else None
        return TarSetReader(shard_set, bands, self.date_count, cache)

    def _recover_shard(self, shard_index: int, error: CorruptDataError, evicted_indices: set[int]) -> None:
        """Evict a cached shard once, since only the copy may be corrupt. After that, skip it or raise `error`."""
        reader, shard = self._shards[shard_index]
        if shard_index not in evicted_indices and reader.evict_shard(shard):
            evicted_indices.add(shard_index)
        elif not self.options.skip_damaged:
            raise error from None
        elif shard_index not in self._corrupt_indices:
            self._corrupt_indices.add(shard_index)
            log.error(f"Skipping the corrupt shard {reader.format_name(shard)} ({shard.samples} samples).")

    def _find_substitute(self, shard_index: int) -> int:
        for index in (*range(shard_index + 1, len(self._shards)), *range(shard_index)):
            if index not in self._corrupt_indices:
                return index
        raise UserError("Every shard is corrupt. Copy or build them again.")


def _get_date_count(shard_sets: list[ShardSet]) -> int:
    """Return the dates of the longest time series in `shard_sets`, or 0 if they hold images of one date."""
    ordered_sets = sorted(shard_sets, key=lambda shard_set: shard_set.manifest.date_count)
    shortest, longest = ordered_sets[0], ordered_sets[-1]
    require(
        shortest.manifest.date_count or not longest.manifest.date_count,
        f"{longest.name} holds time series, but {shortest.name} does not. Train on one kind at a time.",
    )
    return longest.manifest.date_count


def _merge_input_specs(
    shard_sets: list[ShardSet], requested_bands: BandList | None, preferred_bands: Sequence[str]
) -> InputSpec:
    """Return the specification of all `shard_sets` together."""
    first = shard_sets[0]
    manifests = sorted((shard_set.manifest for shard_set in shard_sets), key=lambda manifest: -manifest.samples)
    common_bands = [band for band in first.manifest.bands if all(band in manifest.bands for manifest in manifests)]
    is_all = requested_bands is not None and "".join(requested_bands).lower() == "all"
    bands = choose_bands(requested_bands, common_bands if is_all and common_bands else first.manifest.bands, first.name)
    if requested_bands is None:
        bands = sort_bands([*bands, *(band for band in common_bands if band in preferred_bands and band not in bands)])
    units, set_moments = [], []
    for shard_set in shard_sets:
        manifest = shard_set.manifest
        indices = get_band_indices(bands, manifest.bands, shard_set.name)
        units.append([manifest.units[index] for index in indices])
        if units[-1] != units[0]:
            raise UserError(
                f"{shard_set.name} holds {units[-1][0]} values but {first.name} holds {units[0][0]}. "
                "Shard them to one scale with --scale, or train on one of them."
            )
        sums = Moments.from_statistics(manifest.valid_pixels, manifest.mean, manifest.std).sums
        set_moments.append(Moments(sums[:, indices]))
    moments = Moments.merge_moments(set_moments, len(bands))
    pixel_sizes = dict.fromkeys(tuple(size) for manifest in manifests for size in manifest.pixel_sizes)
    return InputSpec(
        bands=bands,
        units=units[0],
        mean=moments.mean.tolist(),
        std=moments.std.tolist(),
        pixel_size=manifests[0].pixel_size,
        pixel_sizes=[*map(list, pixel_sizes)] if manifests[0].pixel_sizes else [],
        levels=merge_levels(manifest.levels or [] for manifest in manifests),
    )
