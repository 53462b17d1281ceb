"""The area of interest: its polygons, and the pixels of a grid that they contain."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.features import rasterize
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from bimim.errors import UserError, import_extra, require
from shards.reading.grid import Grid
from shards.reading.shapes import ShapeIndex, read_features

_SEGMENT_DEGREES, _SEGMENT_METRES = 0.01, 1000  # a longer edge would bend by a visible part of a pixel in another CRS
_MIN_SKIPPED_COLUMNS = 256  # a narrower gap lies within the blocks that are decoded anyway
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Area:
    """Polygons that limit what is read. The `repr` identifies them, for cache keys."""

    digest: str
    index: ShapeIndex = field(repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.index.name

    def compute_geographic_bounds(self) -> tuple[float, float, float, float]:
        """Return west, south, east and north in degrees. West exceeds east across the antimeridian."""
        import shapely

        bounds = shapely.total_bounds(self.index.shapes)
        west, south, east, north = transform_bounds(self.index.crs, "EPSG:4326", *bounds)
        if east - west >= 360:
            return -180, south, 180, north
        return west - 360 * (west > 180), south, east - 360 * (east > 180), north

    def project_onto_grid(self, grid: Grid) -> "AreaMask":
        import shapely

        shapes = shapely.make_valid(self.index.project_shapes(grid)[1])
        shapes = shapely.intersection(shapes, shapely.box(*grid.compute_bounds()))
        shapes = shapely.transform(_select_polygons(shapes), lambda points: np.column_stack(~grid.transform @ points.T))
        return AreaMask(shapes)


@dataclass(frozen=True, eq=False)
class AreaMask:
    """An area on one grid. It contains the pixels whose centres are in `shapes`, which are in pixel coordinates."""

    shapes: np.ndarray

    def find_window(self) -> Window | None:
        """Return the bounding window of the area, or None if it has no pixel."""
        import shapely

        if not len(self.shapes):
            return None
        left, top, right, bottom = (math.floor(bound + 0.5) for bound in shapely.total_bounds(self.shapes))
        return Window(left, top, right - left, bottom - top) if left < right and top < bottom else None

    def compute_mask(self, window: Window) -> np.ndarray:
        """Return (H, W), True inside the area."""
        import shapely

        left, top, width, height = map(int, window.flatten())
        shapes = _select_polygons(shapely.clip_by_rect(self.shapes, left, top, left + width, top + height))
        if not len(shapes):
            return np.zeros((height, width), bool)
        return rasterize(shapes, (height, width), transform=Affine.translation(left, top), dtype="uint8").view(bool)


def read_area(value: Sequence[float] | str) -> Area:
    """Read the value of --aoi: a file of polygons, or west, south, east and north in degrees."""
    shapely = import_extra("shapely", "vector")
    text = value if isinstance(value, str) else ",".join(map(str, value))
    name, tokens = f"--aoi {text}", re.findall(r"[^\s,;\[\]()]+", text.replace("\N{MINUS SIGN}", "-"))
    if (path := Path(text).expanduser()).is_file():
        crs, geometries, _ = read_features(path, None, "Save the area of interest in a file of its own.")
        shapes = ShapeIndex(name, crs, _select_polygons(geometries)).shapes  # unwrapped at the antimeridian
        shapes = _select_polygons(shapely.make_valid(shapes))
        require(len(shapes), f"{name} has no polygons. Draw the area as a polygon, or give W,S,E,N in degrees.")
    elif len(tokens) == 4 and all(map(_NUMBER.fullmatch, tokens)):
        crs, shapes = CRS.from_epsg(4326), np.array([_build_box(name, *map(float, tokens))])
    else:
        raise UserError(f"{name} is neither a file nor four numbers W,S,E,N, such as -63.2,-9.9,-63.0,-9.7.")
    if crs.is_geographic or crs.is_projected:
        length = _SEGMENT_DEGREES if crs.is_geographic else _SEGMENT_METRES / crs.linear_units_factor[1]
        shapes = shapely.segmentize(shapes, length)
    digest = hashlib.sha256(b"".join([crs.wkt.encode(), *shapely.to_wkb(shapes)])).hexdigest()[:16]
    return Area(digest, ShapeIndex(name, crs, shapes))


def _build_box(name: str, west: float, south: float, east: float, north: float) -> Any:
    import shapely

    require(
        max(abs(west), abs(east)) <= 360 and max(abs(south), abs(north)) <= 90,
        f"{name} is not W,S,E,N in degrees of longitude and latitude. For projected coordinates, give a file with "
        "its CRS.",
    )
    east += 360 * (west > 0 > east and west - east > 180)  # across the antimeridian
    require(west < east and south < north, f"{name} is not in the order west, south, east, north. Correct it.")
    return shapely.box(west, south, east, north)


def _select_polygons(geometries: np.ndarray) -> np.ndarray:
    import shapely

    parts = shapely.get_parts(shapely.get_parts(geometries))  # a collection may hold multi-part geometries
    return parts[(shapely.get_dimensions(parts) == 2) & ~shapely.is_empty(parts)]


def iterate_masked_windows(mask: np.ndarray, window: Window) -> Iterator[tuple[Window, tuple[slice, slice]]]:
    """Yield disjoint parts of `window` that cover the True pixels of its `mask`, each with its slices of `mask`."""
    columns = np.flatnonzero(mask.any(0))
    for run in np.split(columns, np.flatnonzero(np.diff(columns) > _MIN_SKIPPED_COLUMNS) + 1) if len(columns) else ():
        left, right = int(run[0]), int(run[-1]) + 1
        rows = np.flatnonzero(mask[:, left:right].any(1))
        top, bottom = int(rows[0]), int(rows[-1]) + 1
        part = Window(window.col_off + left, window.row_off + top, right - left, bottom - top)
        yield part, (slice(top, bottom), slice(left, right))
