"""The first stage of a shard build: scenes are cut into chips, filtered, and written to temporary chip files."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np
from rasterio.windows import Window

from bimim.errors import UserError, require, require_fraction, require_positive
from bimim.utils.files import write_atomically
from shards.format import Encoding, Moments, build_index_entry, get_index_dtype
from shards.reading.layers import OtherSensorError
from shards.reading.options import SelectionOptions
from shards.reading.raster import limit_gdal_cache
from shards.reading.scene import Scene
from shards.reading.schema import CollectionSchema
from shards.reading.source import MAX_UNCUT_SIZE, Source
from shards.series_chips import (
    DEFAULT_SERIES_CHIP_SIZE,
    MAX_UNCUT_SERIES_SIZE,
    encode_series,
    measure_series,
    read_clear_values,
)

DEFAULT_CHIP_SIZE, MIN_CHIP_SIZE, MAX_CHIP_SIZE = 128, 8, 2048
_MAX_BLOCK_VALUES = 24_000_000


@dataclass(kw_only=True)
class ShardOptions(SelectionOptions):
    """Cuts imagery into chips and packs them into shuffled shards."""

    FILTERS_CHIPS_BY_CLOUD: ClassVar[bool] = True

    sources: list[str] = field(default_factory=list)
    out: str | None = None
    """The output directory. Running the same command again resumes an interrupted build."""
    time_series: bool = False
    """Store the dates of one footprint as one chip, for `bimim pretrain --time-series`. Cloud becomes nodata."""
    chip: int | None = None
    """The chip size in pixels. By default images up to 512 px are not cut, and larger ones are cut at 128. For a time
    series those sizes are 64 and 32."""
    min_valid: float = 0.5
    """Keep a chip if at least this fraction of every band is valid or, in a time series, has two valid dates."""
    max_cloud: float = 0.5
    """Keep a chip if at most this fraction is cloud, where the scene has a cloud layer. STAC items with more cloud
    are left out."""
    mosaic: bool | None = False
    """Read adjacent scenes as one, with each pixel from the first that is clear."""
    max_skipped: float = 0.01
    """Stop if more than this fraction of the scenes is unreadable or inconsistent with the others."""
    shard_mb: float = 100.0
    """The size of a shard in megabytes."""
    seed: int = 0
    """The seed of the shuffle."""
    workers: int | None = None
    """The number of processes; one for each core by default. The output does not depend on it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "shard_mb", "workers")
        require_fraction(self, "min_valid", "max_cloud", "max_skipped")
        require(self.seed >= 0, "--seed must not be negative.")
        require(not (self.extra and self.time_series), "--extra is for imagery of one date.")
        if self.chip is not None and not MIN_CHIP_SIZE <= self.chip <= MAX_CHIP_SIZE:
            raise UserError(f"--chip must be from {MIN_CHIP_SIZE} to {MAX_CHIP_SIZE}, not {self.chip}.")


@dataclass(frozen=True)
class ChipJob:
    """Several small scenes, or one partition of a large scene's rows. The chips' records are in `record_path`."""

    chip_path: Path
    sources: dict[int, Source]  # by their index in the whole build
    partition_index: int = 0
    partition_count: int = 1

    @property
    def record_path(self) -> Path:
        return self.chip_path.with_suffix(".npz")


def write_chip_file(job: ChipJob, schema: CollectionSchema, options: ShardOptions) -> list[dict[str, Any]]:
    """Write the chips of `job` and then their records, unless those exist. Return one result for each scene."""
    if not job.record_path.exists():
        records: list[tuple] = []
        with limit_gdal_cache(), write_atomically(job.chip_path, durable=False) as path, path.open("wb", 2**20) as file:
            results = [_write_scene_chips(job, index, schema, options, file, records) for index in job.sources]
        band_count = len(schema.bands)
        integer_fields = [(name, "<u4") for name in ("scene", "row", "column", "facts_size")]  # the metadata's size
        index_dtype = get_index_dtype(len(schema.channels))
        dtype = np.dtype([("index", index_dtype), *integer_fields, ("moments", "<f8", (3, band_count))])
        with write_atomically(job.record_path, durable=False) as path:
            np.savez(path, chips=np.array(records, dtype), outcomes=json.dumps(results))
    with np.load(job.record_path) as record:
        return json.loads(str(record["outcomes"]))


def _write_scene_chips(
    job: ChipJob, scene_index: int, schema: CollectionSchema, options: ShardOptions, file: BinaryIO, records: list
) -> dict[str, Any]:
    """Append each accepted chip's pixels and JSON metadata to `file`, and its record to `records`."""
    counts: Counter[str] = Counter()
    try:
        with (
            schema.open_scene(job.sources[scene_index]) as scene,
            limit_gdal_cache(scene.cache_size) if options.time_series else nullcontext(),
        ):
            grid, empty_bands = scene.grid, {*schema.bands}
            for window, raw, cloud_mask in _read_scene_chips(scene, options, job):
                if options.time_series:
                    moments, valid_count = measure_series(raw, len(schema.bands))
                    raw, encoding = encode_series(raw)
                else:
                    moments = Moments.measure_chip(raw, (encoding := scene.encoding).compute_valid_mask(raw), encoding)
                    valid_count = moments.count.min()
                min_valid_count = max(options.min_valid * raw[0].size, options.min_valid > 0)
                if valid_count < min_valid_count or not moments.count.any():
                    counts["chips_without_enough_data"] += 1
                    empty_bands &= {*compress(schema.bands, moments.count == 0)}
                elif cloud_mask is not None and cloud_mask.mean() > options.max_cloud:
                    counts["chips_under_cloud"] += 1
                else:
                    row, column, text = window.row_off, window.col_off, _encode_metadata(scene, encoding, window)
                    entry = build_index_entry(file.tell(), raw, encoding)
                    records.append((entry, scene_index, row, column, len(text), moments.sums))
                    file.writelines([raw.data, text])
                    counts["chips"] += 1
            return {
                "scene": scene_index,
                "counts": counts,
                "offset": [scene.calibrations[0].offset, scene.calibrations[0].origin],
                "pixel_sizes": grid.pixel_sizes,
                "level": scene.level,
                "empty_bands": sorted(empty_bands) if counts["chips_without_enough_data"] else [],
            }
    except OtherSensorError:
        return {"scene": scene_index, "other_sensor": True}
    except UserError as error:
        return {"scene": scene_index, "error": str(error)}


def _encode_metadata(scene: Scene, encoding: Encoding, window: Window) -> bytes:
    metadata: dict[str, Any] = {"source": scene.name, "bands": scene.bands, "scale": encoding.scale.tolist()}
    metadata |= {"offset": encoding.offset.tolist(), "nodata": encoding.nodata, "crs": scene.grid.crs_name}
    transform = scene.grid.crop_to_window(window).transform[:6]
    return json.dumps(metadata | {"row": window.row_off, "column": window.col_off, "transform": transform}).encode()


def compute_chip_starts(size: int, chip_size: int) -> list[int]:
    """Return the chips' offsets along one axis. A remainder of `chip_size` / 4 or more gets an overlapping chip."""
    starts = list(range(0, max(size - chip_size, 0) + 1, chip_size))
    return [*starts, size - chip_size] if size > chip_size and size % chip_size >= chip_size / 4 else starts


def _read_scene_chips(scene: Any, options: ShardOptions, job: ChipJob) -> Iterator[tuple[Window, np.ndarray, Any]]:
    """Yield (window, raw values, cloud mask or None) for the partition of `job`, reading several chips at once."""
    grid, is_series = scene.grid, options.time_series
    uncut_size = MAX_UNCUT_SERIES_SIZE if is_series else MAX_UNCUT_SIZE
    cut_size = DEFAULT_SERIES_CHIP_SIZE if is_series else DEFAULT_CHIP_SIZE
    chip_size = options.chip or (uncut_size if max(grid.height, grid.width) <= uncut_size else cut_size)
    height, width = min(chip_size, grid.height), min(chip_size, grid.width)
    tops, lefts = compute_chip_starts(grid.height, chip_size), compute_chip_starts(grid.width, chip_size)
    chips_per_block = max(_MAX_BLOCK_VALUES // (len(scene.bands) * height * width), 1)
    start, stop = (len(tops) * (job.partition_index + step) // job.partition_count for step in (0, 1))
    for top in tops[start:stop]:
        for first in range(0, len(lefts), chips_per_block):
            block_lefts = lefts[first : first + chips_per_block]
            block = Window(block_lefts[0], top, block_lefts[-1] + width - block_lefts[0], height)
            if is_series:
                raw, cloud_mask = read_clear_values(scene, block), None
            else:
                raw, cloud_mask = scene.read_raw_values(block), scene.read_cloud_mask(block)
            for left in block_lefts:
                columns = slice(left - block.col_off, left - block.col_off + width)
                chip_cloud_mask = None if cloud_mask is None else cloud_mask[:, columns]
                yield Window(left, top, width, height), np.ascontiguousarray(raw[..., columns]), chip_cloud_mask
