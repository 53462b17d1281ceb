"""Cuts labelled examples into chips and stores their raw pixels, which training then reads as fast as shards.

Unlike `shards.chipping`, whose chips have a fixed size, the blocks here partition a scene, so that every labelled pixel
is in exactly one chip. Worker processes import this module, so it must not import torch.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from rasterio.windows import Window
from xxhash import xxh3_64_intdigest

from bimim.errors import require
from finetune.data.footprints import Footprint, locate_block
from finetune.data.label_readers import UnreadableFileError, WindowReader, mark_unreadable
from finetune.data.records import Example
from finetune.data.vector_labels import VectorLabels
from shards.chipping import DEFAULT_CHIP_SIZE, MAX_CHIP_SIZE
from shards.format import Encoding, Moments, build_index_entry, compute_data_mask, get_index_dtype
from shards.reading.grid import Grid, reflect_indices
from shards.reading.raster import limit_gdal_cache
from shards.reading.scene import Scene
from shards.reading.schema import CollectionSchema
from shards.reading.source import MAX_UNCUT_SIZE

MAX_UNREADABLE_FRACTION = 0.01  # of the images, which are listed and skipped
MIN_BLOCK_SIZE, _MIN_BLOCK_COUNT = 16, 16
_MAX_CLASS_COUNT, _MAX_ANCHOR_COUNT = 1000, 8
_LABEL_ENCODING = Encoding(np.dtype(np.float32), None, np.ones(1), np.zeros(1))
# The chip file and the index entry of a scene's cached blocks, by their top, left, height and width.
StoredBlocks = dict[tuple[int, ...], tuple[Path, bytes]]


@dataclass(slots=True)
class Chip:
    """The metadata of an example, or of one block of a large scene. Its pixels are in the chip file at `path`."""

    name: str
    example_index: int
    shape: tuple[int, int]
    image_index_row: bytes  # one entry of `get_index_dtype`
    moments: np.ndarray  # (3, band_count): `Moments.sums`
    pixel_sizes: tuple[float, float] | None  # metres along x and y
    level: str | None  # the processing level
    footprint: Footprint
    corner: tuple[int, int]  # the row and column of the first pixel in the scene
    label_index_row: bytes = b""
    counts: dict[float, int] = field(default_factory=dict)  # pixels by label value
    anchors: dict[float, np.ndarray] = field(default_factory=dict)  # flat positions for training windows, likewise
    shape_ids: Sequence[int] = ()  # the polygons that label the chip
    path: Path = Path()  # set when the record is read from the cache

    def to_record(self) -> list[Any]:
        """Return the fields as JSON values. Arrays are hexadecimal, which is exact and fast to parse."""
        classes = [(code, count, self.anchors[code].tobytes().hex()) for code, count in self.counts.items()]
        buffers = (self.image_index_row.hex(), self.moments.astype("<f8").tobytes().hex(), self.label_index_row.hex())
        geometry = (self.shape, self.pixel_sizes, self.level, *self.footprint[:2], self.corner)
        return [self.name, self.example_index, *geometry, *buffers, classes, [*self.shape_ids]]

    @classmethod
    def from_record(cls, record: list[Any], path: Path) -> "Chip":
        name, index, shape, sizes, level, frame, transform, corner, image, moments, labels, classes, shape_ids = record
        return cls(
            name,
            index,
            tuple(shape),
            bytes.fromhex(image),
            np.frombuffer(bytes.fromhex(moments), "<f8").reshape(3, -1),
            tuple(sizes) if sizes else None,
            level,
            Footprint(sys.intern(frame), tuple(transform), tuple(shape)),
            tuple(corner),
            bytes.fromhex(labels),
            {code: count for code, count, _ in classes},
            {code: np.frombuffer(bytes.fromhex(anchors), "<u4") for code, _, anchors in classes},
            shape_ids or (),
            path,
        )


@dataclass(frozen=True)
class CuttingOptions:
    """How pixel labels are read and scenes are cut. Every field is part of the chip cache's key."""

    has_class_codes: bool = True  # False counts every finite label as the value 0
    keep_nodata: bool = False  # whether the nodata value of a label raster is a label
    scenes_to_split: int = 0  # if not 0, this many scenes are cut finely enough for a spatial split
    margin: int = 0  # pixels of imagery stored around each chip, reflected at the scene's edge
    label_step: int = 1
    max_block_size: int | None = None  # set to separate polygons
    mask_clouds: bool | None = None  # None masks the images that have a cloud layer, and True requires one


def store_chips(
    file: BinaryIO,
    examples: dict[int, Example],
    schema: CollectionSchema,
    options: CuttingOptions,
    stored_blocks: dict[int, StoredBlocks],
) -> tuple[list[Chip], dict[int, str], list[int]]:
    """Write the pixels of `examples`, which are keyed by their index in the labelled set, to `file`.

    The imagery of `stored_blocks`, which has the same keys, is copied and not decoded again.

    Returns the chips, the error message of each unreadable example by index, and the number of labelled pixels under
    masked cloud for each block that has any.
    """
    chips, errors, cloud_counts = list[Chip](), {}, list[int]()
    with limit_gdal_cache():
        for index, example in examples.items():
            try:
                with ExitStack() as stack:
                    with mark_unreadable():
                        scene = stack.enter_context(schema.open_scene(example.source))
                    blocks = stored_blocks.get(index, {})
                    chips += [*_store_example(scene, example.mask, index, file, options, cloud_counts, blocks)]
            except UnreadableFileError as error:
                errors[index] = str(error)
    return chips, errors, cloud_counts


def _store_example(
    scene: Scene,
    mask: Any,
    example_index: int,
    file: BinaryIO,
    options: CuttingOptions,
    cloud_counts: list[int],
    stored_blocks: StoredBlocks,
) -> Iterator[Chip]:
    grid, margin = scene.grid, options.margin
    require(
        mask or max(grid.height, grid.width) <= MAX_CHIP_SIZE,
        f"{scene.name} is over {MAX_CHIP_SIZE} px wide, too large for one label. Give its labels with --labels.",
    )
    # Images without georeferencing cover the same area if they have the same label raster.
    label_path = getattr(mask, "source", scene.source).files[0]
    if options.mask_clouds:
        scene.require_cloud_layer()
    masks_clouds = options.mask_clouds is not False and scene.has_cloud_layer
    if masks_clouds and scene.source.cloud_file:  # labels that are the cloud layer itself have a cloud class
        masks_clouds = os.path.realpath(label_path) != os.path.realpath(scene.source.cloud_file)
    with mask.open_reader(grid, scene.name, options.keep_nodata) if mask else nullcontext() as read_labels:
        for window in _find_labelled_blocks(grid, read_labels, options) if read_labels else [grid.full_window]:
            labels, encoding = read_labels(window) if read_labels else None, scene.encoding
            if (padded := _read_stored_block(stored_blocks, window, len(scene.bands))) is None:
                padded = _read_with_margin(scene.read_raw_values, grid, window, margin)
            interior = np.s_[..., margin : margin + window.height, margin : margin + window.width]
            if masks_clouds:
                is_cloudy = _read_with_margin(scene.read_band_cloud_masks, grid, window, margin)
                padded, encoding = _mask_pixels(padded, encoding, is_cloudy)
                is_labelled = labels is None or np.isfinite(labels)
                if cloud_count := np.count_nonzero(is_cloudy[interior].any(0) & is_labelled):
                    cloud_counts.append(int(cloud_count))
            raw = padded[interior]
            is_valid = encoding.compute_valid_mask(raw)
            if not (has_data := compute_data_mask(is_valid, scene.bands)).any():
                continue
            block_grid = grid.crop_to_window(window)
            chip = Chip(
                scene.name + (f"#{window.row_off}_{window.col_off}" if window != grid.full_window else ""),
                example_index,
                raw.shape[1:],
                _store_array(file, padded, encoding),
                Moments.measure_chip(raw, is_valid, encoding).sums,
                grid.pixel_sizes,
                scene.level,
                locate_block(grid, block_grid, label_path),
                (int(window.row_off), int(window.col_off)),
            )
            if labels is not None:
                labels[~has_data] = np.nan
                if (step := options.label_step) > 1:
                    labels[(window.row_off + np.arange(window.height)) % step > 0] = np.nan
                    labels[:, (window.col_off + np.arange(window.width)) % step > 0] = np.nan
                chip.label_index_row = _store_array(file, labels[None], _LABEL_ENCODING)
                _count_labels(chip, labels, mask.name, options.has_class_codes)
            if isinstance(mask, VectorLabels):
                chip.shape_ids = mask.list_shape_ids(block_grid)
            yield chip


def _read_stored_block(blocks: StoredBlocks, window: Window, band_count: int) -> np.ndarray | None:
    """Return the cached pixels of `window` with their margin, or None if they are missing or corrupt."""
    with suppress(KeyError, OSError):
        path, index_row = blocks[window.row_off, window.col_off, window.height, window.width]
        (entry,) = np.frombuffer(index_row, get_index_dtype(band_count))
        shape = band_count, int(entry["height"]), int(entry["width"])
        values = np.fromfile(path, entry["dtype"].decode(), np.prod(shape), offset=int(entry["start"]))
        if xxh3_64_intdigest(values.data) == entry["checksum"]:
            return values.reshape(shape)
    return None


def _mask_pixels(raw: np.ndarray, encoding: Encoding, is_masked: np.ndarray) -> tuple[np.ndarray, Encoding]:
    """Return a copy of `raw` with nodata at `is_masked`, and its encoding. Without a nodata value it is float32."""
    if encoding.nodata is None:
        return np.where(is_masked, np.nan, raw.astype(np.float32)), replace(encoding, dtype=np.dtype(np.float32))
    return np.where(is_masked, raw.dtype.type(encoding.nodata), raw), encoding


def _read_with_margin(read_window: WindowReader, grid: Grid, window: Window, margin: int) -> np.ndarray:
    """Return a contiguous (C, height + 2 margin, width + 2 margin), reflected beyond the edges of `grid`."""
    with mark_unreadable():
        if not margin:
            return np.ascontiguousarray(read_window(window))
        rows = reflect_indices(window.row_off - margin, window.row_off + window.height + margin, grid.height)
        columns = reflect_indices(window.col_off - margin, window.col_off + window.width + margin, grid.width)
        top, left = int(rows.min()), int(columns.min())
        raw = read_window(Window(left, top, int(columns.max()) + 1 - left, int(rows.max()) + 1 - top))
    return raw.take(rows - top, 1).take(columns - left, 2)


def _find_labelled_blocks(grid: Grid, read_labels: WindowReader, options: CuttingOptions) -> list[Window]:
    """Return the blocks that hold a label. For a spatial split, their size is halved until there are enough."""
    scene_count, blocks = options.scenes_to_split, [grid.full_window]
    is_uncut = max(grid.height, grid.width) <= MAX_UNCUT_SIZE and not scene_count
    size = options.max_block_size or (MAX_UNCUT_SIZE if is_uncut else DEFAULT_CHIP_SIZE)
    while True:
        windows = (window for block in blocks for window in _cut_window(block, size))
        blocks = [window for window in windows if not np.isnan(read_labels(window)).all()]
        if not scene_count or len(blocks) * scene_count >= _MIN_BLOCK_COUNT or size <= MIN_BLOCK_SIZE:
            return blocks
        size //= 2


def _cut_window(window: Window, max_size: int) -> Iterator[Window]:
    """Partition `window` into nearly equal windows of at most `max_size` pixels along each axis."""

    def compute_edges(start: int, length: int) -> list[int]:
        if length <= max_size:
            return [start, start + length]
        return np.linspace(start, start + length, -(-length // max_size) + 1).round().astype(int).tolist()

    for top, bottom in pairwise(compute_edges(window.row_off, window.height)):
        for left, right in pairwise(compute_edges(window.col_off, window.width)):
            yield Window(left, top, right - left, bottom - top)


def _store_array(file: BinaryIO, raw: np.ndarray, encoding: Encoding) -> bytes:
    """Append `raw` (C, H, W) to `file`, and return its index entry."""
    entry = np.array(build_index_entry(file.tell(), raw, encoding), get_index_dtype(len(raw)))
    file.write(raw.data)
    return entry.tobytes()


def _count_labels(chip: Chip, labels: np.ndarray, mask_name: str, has_class_codes: bool) -> None:
    """Fill `chip.counts` and `chip.anchors` from `labels` (H, W)."""
    positions = np.flatnonzero(np.isfinite(labels))
    values: Any = labels.ravel()[positions] if has_class_codes else np.zeros(len(positions))
    codes, counts = np.unique(values, return_counts=True)
    require(
        len(codes) <= _MAX_CLASS_COUNT and (codes == codes.round()).all(),
        f"{mask_name} holds fractions or over {_MAX_CLASS_COUNT} values, so they are not class codes. For measurements "
        "such as height, use --config regress; a class mask must be resampled by nearest neighbour.",
    )
    for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
        chip.counts[code] = count
        chip.anchors[code] = positions[values == code][_select_anchor_indices(count)].astype("<u4")


@lru_cache(maxsize=2**14)
def _select_anchor_indices(pixel_count: int) -> np.ndarray:
    return np.linspace(0, pixel_count - 1, min(pixel_count, _MAX_ANCHOR_COUNT)).astype(int)
