"""Checks of a finished shard set: its checksums, and the values that format 1 could store wrongly."""

import json
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from bimim.bands import DECIBELS, SENTINEL_2, describe_band
from bimim.utils.iteration import create_progress_bar, prefetch_map
from shards.format import CorruptDataError, Shard, get_index_dtype
from shards.index_format import IndexedShard
from shards.indexing.reader import IndexReader
from shards.reading import pixel_evidence
from shards.reading.pixel_evidence import OffsetEvidence
from shards.storage import ShardSet

_SAMPLED_SHARD_COUNT, _SAMPLED_CHIP_COUNT = 8, 128
_OFFSET_BASELINE = re.compile(r"MSIL[12][AC]_\d{8}T\d{6}_N0[4-9]\d\d_")


def find_corrupt_shards(shard_set: ShardSet, thread_count: int) -> dict[str, str]:
    """Return a description by shard name for each shard whose size or SHA-256 differs from the manifest's."""

    def check_shard(shard: Shard) -> str | None:
        try:
            size, sha256 = shard_set.stream_file(shard.name)
        except FileNotFoundError:
            return f"{shard.name} is missing"
        if size != shard.size:
            return f"{shard.name} has {size:,} bytes instead of {shard.size:,}"
        return None if sha256 == shard.sha256 else f"{shard.name} has changed bytes"

    shards = shard_set.manifest.shards
    results = prefetch_map(check_shard, shards, thread_count)
    faults = [*create_progress_bar("Verifying", iterable=results, total=len(shards), unit="shard")]
    return {shard.name: fault for shard, fault in zip(shards, faults, strict=True) if fault}


def find_corrupt_files(shard_set: ShardSet, thread_count: int) -> list[str]:
    """Describe the first fault in each shard of an index: a file that has changed, or a sample that is corrupt."""
    with closing(IndexReader(shard_set, shard_set.manifest.bands)) as reader:

        def check_shard(shard: IndexedShard) -> str | None:
            try:
                reader.verify_shard(shard)
            except CorruptDataError as error:
                return error.summary
            return None

        shards = reader.manifest.shards
        results = prefetch_map(check_shard, shards, thread_count)
        return [*filter(None, create_progress_bar("Verifying", iterable=results, total=len(shards), unit="shard"))]


def find_radiometric_faults(shard_set: ShardSet) -> list[str]:
    """Describe the radiometric faults in a sample of the chips of a set in format 1."""
    if shard_set.manifest.levels is not None:
        return []
    counts, refutations, examples, chip_count = Counter[str](), Counter[str](), dict[str, str](), 0
    for raw, metadata in _sample_chips(shard_set):
        chip_count += 1
        for fault, is_present in {*_diagnose_chip(raw, metadata, shard_set)}:
            (counts if is_present else refutations)[fault] += 1
            if is_present:
                examples.setdefault(fault, metadata["source"])
    # Haze and deep shadow cause false positives, so an offset fault must outnumber the chips that contradict it.
    return [
        f"{fault}, in {count} of {chip_count} sampled chips such as {examples[fault]}"
        for fault, count in sorted(counts.items())
        if count > refutations[fault]
    ]


def _sample_chips(shard_set: ShardSet) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Yield raw values (C, H W) and metadata of some shards' first chips, which are a random sample."""
    manifest = shard_set.manifest
    shards = manifest.shards[:: -(-len(manifest.shards) // _SAMPLED_SHARD_COUNT)]
    dtype = get_index_dtype(len(manifest.bands))
    for shard in shards:
        size = min(shard.samples, _SAMPLED_CHIP_COUNT // len(shards)) * dtype.itemsize
        for entry in np.frombuffer(shard_set.read_range(shard.name, shard.index_start, size), dtype):
            raw = np.empty((len(manifest.bands), int(entry["height"]) * int(entry["width"])), entry["dtype"].decode())
            raw.data.cast("B")[:] = shard_set.read_range(shard.name, int(entry["start"]), raw.nbytes)
            header_start = -(-(int(entry["start"]) + raw.nbytes) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            header = shard_set.read_range(shard.name, header_start, tarfile.BLOCKSIZE)
            json_size = tarfile.TarInfo.frombuf(header, "ascii", "strict").size
            yield raw, json.loads(shard_set.read_range(shard.name, header_start + tarfile.BLOCKSIZE, json_size))


def _diagnose_chip(raw: np.ndarray, metadata: dict[str, Any], shard_set: ShardSet) -> Iterator[tuple[str, bool]]:
    """Yield (fault, True) for each fault that the chip shows, and (fault, False) for each that it refutes."""
    manifest, source = shard_set.manifest, metadata["source"]
    samples = {
        band: values[np.isfinite(values) & (values != metadata["nodata"])]
        for band, values in zip(manifest.bands, raw, strict=True)
    }
    if any(
        np.isin(samples[band], (-10_000, -9999, 65_535)).any() for band in samples if describe_band(band).is_optical
    ):
        yield "fill or saturated values count as data", True
    for band, units, scale in zip(manifest.bands, manifest.units, metadata["scale"], strict=True):
        if units == DECIBELS and samples[band].size and np.median(samples[band]) * scale < -100:
            yield "radar values labelled dB are on another scale", True
    if manifest.settings.get("offset") is not None or manifest.settings.get("scale") is not None:
        return
    bands = [band for band in manifest.bands if describe_band(band).sensor == SENTINEL_2]
    optical_bands = bands or [band for band in manifest.bands if describe_band(band).is_reflective]
    if not optical_bands:
        return
    offset = metadata["offset"][manifest.bands.index(optical_bands[0])]
    evidence = pixel_evidence.classify_offset(pixel_evidence.select_offset_bands(optical_bands), samples.__getitem__)
    has_offset = evidence in (OffsetEvidence.LIKELY_PRESENT, OffsetEvidence.POSSIBLY_PRESENT)
    if has_offset or evidence is OffsetEvidence.ABSENT:
        if bands and offset == -1000:
            yield "Sentinel-2's offset was subtracted twice, so values are 1000 too low", not has_offset
        if offset == 0 and _OFFSET_BASELINE.search(source):
            yield "Sentinel-2's offset was not subtracted, so values are 1000 too high", has_offset
    if bands and raw.dtype == np.uint16 and re.search(r"(?i)sentinel_2_l(1c|2a)_raw$", source):
        yield "Copernicus Browser's values were not rescaled, so they are 6.55 times too high", True
