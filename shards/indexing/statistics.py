"""Measures what an index's manifest says about the pixels, on a random sample."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from bimim.bands import SENTINEL_2, choose_bands, get_sensor
from bimim.errors import UserError
from bimim.models.config import describe_pixel_sizes
from shards.format import Moments
from shards.index_format import MEMBER_DTYPE, OFFSET_FROM_PIXELS, SampleRadiometry, compute_window_size
from shards.indexing.discovery import get_directory
from shards.indexing.files import FileStore, SourceFile
from shards.indexing.options import IndexOptions
from shards.indexing.plan import IndexPlan
from shards.indexing.radiometry import Calibrator, StoredImage, infer_radiometry, infer_units
from shards.indexing.samples import ChipFilter, ChipSelector, CorruptSampleError, Sample

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT, _SAMPLING_INTERVAL = 8, 512, 32


def measure_statistics(
    plan: IndexPlan, options: IndexOptions, store: FileStore, table_path: Path, sample_count: int
) -> dict[str, Any]:
    """Return the fields of `IndexManifest` that describe the samples in the table at `table_path`."""
    layout, sample_format = plan.modalities[0].layout, plan.merge_formats()
    source_name, radiometry = get_directory(plan.files[0].url), _declare_radiometry(plan, options)
    bands = choose_bands(options.bands, sample_format.bands, source_name) if options.bands else sample_format.bands
    results = _sample_images(
        plan, options, store, radiometry, np.memmap(table_path, MEMBER_DTYPE, "r").reshape(sample_count, -1)
    )
    images = [result for result in results if isinstance(result, StoredImage)]
    errors = [result for result in results if isinstance(result, CorruptSampleError)]
    if len(errors) > len(results) / 4:
        raise errors[0]
    if not images:
        raise UserError(
            f"None of {len(results)} sampled images in {source_name} has enough valid pixels in every band "
            f"(--min-valid {options.min_valid:g}) and little enough cloud (--max-cloud {options.max_cloud:g}). "
            "Relax these thresholds."
        )
    radiometry = infer_radiometry(images, radiometry, layout.known_set is not None, source_name)
    calibrator = Calibrator(radiometry, sample_format.bands)
    chips, chip_moments = [calibrator.calibrate_image(image, bands) for image in images], []
    for planes, encoding, _ in chips:
        raw = np.array(planes, encoding.dtype)
        chip_moments.append(Moments.measure_chip(raw, encoding.compute_valid_mask(raw), encoding))
    moments, (_, height, width) = Moments.merge_moments(chip_moments, len(bands)), layout.image_shape
    window_size = compute_window_size(height, width, options.chip)
    # The counts weigh this set against others in one run, so they are extrapolated to all its pixels.
    pixel_ratio = (
        sample_count * min(height, window_size) * min(width, window_size) / sum(chip.planes[0].size for chip in chips)
    )
    offsets = Counter(float(chip.encoding.offset[0]) for chip in chips)
    return {
        "bands": bands,
        "units": infer_units(chips, bands, radiometry, source_name),
        "mean": moments.mean.tolist(),
        "std": moments.std.tolist(),
        "valid_pixels": [round(count * pixel_ratio) for count in moments.count.tolist()],
        **describe_pixel_sizes({layout.pixel_sizes: sample_count} if layout.pixel_sizes else {}),
        "levels": [radiometry.level] if radiometry.level else [],
        "counts": {"sampled": len(results), "sampled_filtered": results.count(None)},
        "offsets": [
            {"offset": offset, "from": radiometry.origin, "sampled": count} for offset, count in sorted(offsets.items())
        ],
        "skipped": [{"source": error.file_name, "reason": error.summary} for error in errors],
        "layout": layout.known_set and layout.known_set.name,
        "image_shape": [*layout.image_shape],
        "sample_format": sample_format,
        "radiometry": radiometry,
    }


def _declare_radiometry(plan: IndexPlan, options: IndexOptions) -> SampleRadiometry:
    """Return what the options and the layout say, before any pixel is read."""
    layout, bands = plan.modalities[0].layout, plan.merge_formats().bands
    offset, origin = layout.known_set[1:] if layout.known_set else (0, "none")
    if options.offset is not None or options.mixed_offsets:
        offset, origin = options.offset, OFFSET_FROM_PIXELS if options.mixed_offsets else "--offset"
    level = options.level
    if not level and get_sensor(bands) == SENTINEL_2:  # atmospheric correction drops B10, but not B01 or B09
        level = "L1C" if "B10" in bands else "L2A" if {"B01", "B09"} <= {*bands} else None
    return SampleRadiometry(offset, origin, options.scale, options.radar_units, level)


def _sample_images(
    plan: IndexPlan, options: IndexOptions, store: FileStore, radiometry: SampleRadiometry, table: np.ndarray
) -> list[StoredImage | CorruptSampleError | None]:
    """Return a subsampled image from each of some equal ranges of `table`, or its error, or None if it is filtered."""
    default_count = min(max(len(table) // _SAMPLING_INTERVAL, _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
    count, files, sample_format = (
        min(options.statistics_samples or default_count, len(table)),
        plan.files,
        plan.merge_formats(),
    )
    chip_filter = ChipFilter(options.chip, options.min_valid, options.max_cloud)
    selector = ChipSelector(sample_format, radiometry, chip_filter, sample_format.bands)
    open_file = lru_cache(maxsize=2 * options.workers)(lambda file_index: SourceFile(store, files[file_index]))

    def read_image(index: int) -> StoredImage | CorruptSampleError | None:
        generator, start, stop = Random(index), index * len(table) // count, (index + 1) * len(table) // count
        sample = Sample(table[start + int(generator.random() * (stop - start))], sample_format, open_file)
        try:
            with sample.explain_errors():
                return next((chip.image.subsample_pixels() for chip in selector.draw_chips(sample, generator, 1)), None)
        except CorruptSampleError as error:
            if error.is_unsafe_pickle:
                raise
            return error

    with ThreadPoolExecutor(options.workers) as pool:
        return [*pool.map(read_image, range(count))]
