"""Reads a class map in blocks, with each pixel's area on the ellipsoid."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.warp import transform
from rasterio.windows import Window

from bimim.errors import UserError, require
from finetune.data.class_schema import MAX_CODE, parse_integer
from shards.reading.grid import Grid
from shards.reading.raster import open_in_gdal, translate_gdal_errors

MAX_CLASS_COUNT = 1_000
_BLOCK_SIZE, _GDAL_CACHE_BYTES = 1024, 2**26
_CELL_METRES = 2_500  # pixels share one area within such a cell, in which it varies by under 0.1 % on usual projections
_GEOCENTRIC_CRS, SQUARE_METRES_PER_HECTARE = "EPSG:4978", 10_000


class Block(NamedTuple):
    window: Window
    codes: np.ndarray  # (H, W)
    is_valid: np.ndarray  # (H, W)
    hectares: np.ndarray  # (H, W)


@dataclass
class ClassAreas:
    """The number of pixels and their area, by class code."""

    pixel_counts: Counter[int] = field(default_factory=Counter)
    hectares: dict[int, float] = field(default_factory=dict)

    def add_pixels(self, codes: np.ndarray, hectares: np.ndarray) -> None:
        """Add the pixels whose classes are `codes` (N,) and whose areas are `hectares` (N,)."""
        lowest_code = int(codes.min(initial=0))
        indices = codes.astype(np.intp) - lowest_code
        counts, sums = np.bincount(indices), np.bincount(indices, hectares)
        for index in np.flatnonzero(counts).tolist():
            self.pixel_counts[index + lowest_code] += int(counts[index])
            self.hectares[index + lowest_code] = self.hectares.get(index + lowest_code, 0) + float(sums[index])


class ClassMap:
    """A georeferenced raster of class codes. `names` are those that `bimim predict` stored, by code."""

    def __init__(self, dataset: rasterio.DatasetReader, name: str) -> None:
        self.dataset, self.name, self.grid = dataset, name, Grid.from_dataset(dataset)
        require(dataset.count == 1, f"{name} has {dataset.count} bands, but a class map has one. Give the map itself.")
        require(self.grid.pixel_sizes, f"{name} has no CRS, so its areas are unknown. Georeference or warp it first.")
        tags = ((parse_integer(key.removeprefix("CLASS_")), value) for key, value in dataset.tags().items())
        self.names = {code: value for code, value in tags if code is not None}

    def iterate_blocks(self) -> Iterator[Block]:
        """Yield the blocks that have a valid pixel."""
        height, width = self.dataset.shape
        for top, left in product(range(0, height, _BLOCK_SIZE), range(0, width, _BLOCK_SIZE)):
            window = Window(left, top, _BLOCK_SIZE, _BLOCK_SIZE).crop(height, width)
            codes, is_valid = self._read_codes(window)
            if is_valid.any():
                yield Block(window, codes, is_valid, self._compute_hectares(window))

    def read_points(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the code at each of `coordinates` (N, 2) in the map's CRS, or NaN outside the map and on nodata."""
        columns, rows = np.floor(~self.grid.transform @ tuple(coordinates.T))
        values = np.full(len(coordinates), np.nan)
        is_inside = (rows >= 0) & (rows < self.grid.height) & (columns >= 0) & (columns < self.grid.width)
        for index in sorted(np.flatnonzero(is_inside), key=lambda index: (rows[index] // _BLOCK_SIZE, columns[index])):
            codes, is_valid = self._read_codes(Window(int(columns[index]), int(rows[index]), 1, 1))
            values[index] = codes.item() if is_valid.item() else np.nan
        return values

    def _read_codes(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        with translate_gdal_errors(self.dataset.name, self.name):
            codes, is_valid = self.dataset.read(1, window=window), self.dataset.read_masks(1, window=window) > 0
        if codes.dtype.itemsize > 2:
            is_valid &= np.isfinite(codes)
            if len(invalid := codes[is_valid & ((codes != codes.round()) | (np.abs(codes) > MAX_CODE))]):
                raise UserError(f"{self.name} has the value {invalid[0]:g}, which is no class code. Give a class map.")
        return codes, is_valid

    def _compute_hectares(self, window: Window) -> np.ndarray:
        """Measure one pixel in each cell."""
        step = int(np.clip(_CELL_METRES / (self.grid.pixel_size or 1), 1, _BLOCK_SIZE))
        edges = [np.append(np.arange(0, size, step), size) for size in (window.height, window.width)]
        rows, columns = np.meshgrid(*((edge[:-1] + edge[1:] - 1) / 2 for edge in edges), indexing="ij")
        hectares = self.compute_pixel_hectares(rows.ravel() + window.row_off, columns.ravel() + window.col_off)
        return hectares.reshape(rows.shape).repeat(np.diff(edges[0]), 0).repeat(np.diff(edges[1]), 1)

    def compute_pixel_hectares(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Measure N pixels in geocentric coordinates, which are continuous at the poles and the antimeridian."""
        row_offsets, column_offsets = np.array([[0, 1, 0, 1], [0, 1, 1, 0]])[..., None]
        x, y = self.grid.transform @ ((columns + column_offsets).ravel(), (rows + row_offsets).ravel())
        try:
            points = np.transpose(transform(self.grid.crs, _GEOCENTRIC_CRS, x, y, np.zeros(len(x))))
        except CPLE_BaseError:
            points = np.full((len(x), 3), np.nan)
        require(np.isfinite(points).all(), f"{self.name} extends beyond the domain of its CRS. Crop or warp it first.")
        top_left, bottom_right, top_right, bottom_left = points.reshape(4, len(rows), 3)
        areas = np.linalg.norm(np.cross(bottom_right - top_left, bottom_left - top_right), axis=-1) / 2
        return areas / SQUARE_METRES_PER_HECTARE


@contextmanager
def open_class_map(path: str) -> Iterator[ClassMap]:
    with open_in_gdal(path, path) as dataset, rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
        yield ClassMap(dataset, path)
