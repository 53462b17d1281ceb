"""The georeferenced pixel grid of a raster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import rasterio
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.warp import transform as transform_points
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from bimim.errors import UserError, require
from shards.reading import instance_property

_METRES_PER_DEGREE, _EARTH_RADIUS = 111_320, 6_378_137
_PIXEL_TOLERANCE = 1e-3  # pixels


@dataclass(frozen=True)
class Grid:
    crs: Any
    transform: Affine
    height: int
    width: int
    # Without a CRS, a raster may be located by these. They refer to the coordinates that `transform` gives.
    control_points: tuple[list[GroundControlPoint], Any] | None = field(default=None, compare=False)  # and their CRS
    rpcs: RPC | None = field(default=None, compare=False)

    @classmethod
    def from_dataset(cls, dataset: rasterio.DatasetReader) -> "Grid":
        if dataset.crs is not None or not dataset.transform.is_identity:
            return cls(dataset.crs, dataset.transform, dataset.height, dataset.width)
        control_points = dataset.gcps if dataset.gcps[0] else None
        return cls(None, dataset.transform, dataset.height, dataset.width, control_points, dataset.rpcs)

    @property
    def georeferencing(self) -> dict[str, Any]:
        """The arguments of `rasterio.open` that locate a new raster on this grid."""
        if not self.control_points and not self.rpcs:
            return {"crs": self.crs, "transform": self.transform}
        to_pixels, arguments = ~self.transform, dict[str, Any]()
        if self.control_points:
            points, crs = self.control_points
            arguments["crs"] = crs or CRS()
            arguments["gcps"] = [
                GroundControlPoint(*(to_pixels @ (point.col, point.row))[::-1], point.x, point.y, point.z, point.id)
                for point in points
            ]
        if rpcs := self.rpcs:  # their offsets refer to pixel centres
            column, row = to_pixels @ (rpcs.samp_off + 0.5, rpcs.line_off + 0.5)
            scales = {"samp_scale": rpcs.samp_scale * to_pixels.a, "line_scale": rpcs.line_scale * to_pixels.e}
            arguments["rpcs"] = RPC(**rpcs.to_dict() | scales | {"samp_off": column - 0.5, "line_off": row - 0.5})
        return arguments

    @instance_property
    def full_window(self) -> Window:
        return Window(0, 0, self.width, self.height)

    @property
    def crs_name(self) -> str | None:
        return _get_crs_name(self.crs.wkt) if self.crs else None

    @instance_property
    def is_georeferenced(self) -> bool:
        return bool(self.crs) and not self.transform.is_identity

    @property
    def pixel_size(self) -> float | None:
        """Metres along the y axis, which does not vary with latitude in a geographic CRS."""
        return self.pixel_sizes[1] if self.pixel_sizes else None

    @instance_property
    def pixel_sizes(self) -> tuple[float, float] | None:
        """Metres along the x and y axes, at the grid's centre."""
        if not self.is_georeferenced:
            return None
        a, b, _, d, e, f = self.transform[:6]
        centre_y = f + d * self.width / 2 + e * self.height / 2
        if self.crs.is_geographic:
            # Coordinates beyond the poles are pixel indices with a nominal CRS.
            x_metres = _METRES_PER_DEGREE * (math.cos(math.radians(centre_y)) if abs(centre_y) < 90 else 1)
            y_metres: float = _METRES_PER_DEGREE
        elif self.crs.is_projected:
            x_metres = y_metres = self.crs.linear_units_factor[1]
            if "Pseudo-Mercator" in self.crs.wkt:  # web maps stretch distances by the latitude's secant
                x_metres = y_metres = x_metres / math.cosh(centre_y / _EARTH_RADIUS)
        else:
            return None
        return math.hypot(a * x_metres, d * y_metres), math.hypot(b * x_metres, e * y_metres)

    def compute_bounds(self, crs: Any = None) -> tuple[float, float, float, float]:
        """Return west, south, east and north in `crs`, by default the grid's."""
        a, b, c, d, e, f = self.transform[:6]
        corners = [(x, y) for x in (0, self.width) for y in (0, self.height)]
        xs, ys = [a * x + b * y + c for x, y in corners], [d * x + e * y + f for x, y in corners]
        bounds = (min(xs), min(ys), max(xs), max(ys))
        return bounds if crs is None or crs == self.crs else transform_bounds(self.crs, crs, *bounds)

    def matches_grid(self, other: "Grid") -> bool:
        """Whether `other` is equal up to rounding, as an image and its mask are if two programs wrote them."""
        if self.transform is other.transform and self.crs is other.crs:
            return (self.height, self.width) == (other.height, other.width)
        if (self.height, self.width, self.crs) != (other.height, other.width, other.crs):
            return False
        shift = math.dist(self.transform[2:6:3], other.transform[2:6:3])
        drift = sum(abs(self.transform[index] - other.transform[index]) for index in (0, 1, 3, 4))
        return shift + drift * max(self.height, self.width) <= _PIXEL_TOLERANCE * abs(self.transform.determinant) ** 0.5

    def overlaps_grid(self, other: "Grid") -> bool:
        """Compare the bounds in both CRSs, since a global raster's bounds have no meaning in a local projection."""
        for first, second in ((self, other), (other, self)):
            (west, south, east, north), (left, bottom, right, top) = (
                first.compute_bounds(second.crs),
                second.compute_bounds(),
            )
            east += 360 * (east < west)  # across the antimeridian
            if west < right and left < east and south < top and bottom < north:
                return True
        return False

    def align_longitudes(self, other: "Grid") -> "Grid":
        """Shift this grid by a multiple of 360 degrees towards `other`, if either has longitudes beyond 180."""
        if not (self.is_georeferenced and self.crs.is_geographic and other.is_georeferenced):
            return self
        (west, _, east, _), (left, _, right, _) = self.compute_bounds(), other.compute_bounds()
        if max(-west, east, *([-left, right] if other.crs.is_geographic else [])) <= 180:
            return self
        centre = other.transform @ (other.width / 2, other.height / 2)
        longitude = transform_points(other.crs, self.crs, *zip(centre))[0][0]
        if west <= longitude <= east:
            return self
        shift = 360 * round((longitude - (west + east) / 2) / 360)
        return replace(self, transform=Affine.translation(shift, 0) @ self.transform)

    def find_covering_window(self, other: "Grid") -> Window | None:
        """Return the window of this grid that covers `other` with a margin of one pixel, or None if it is empty."""
        columns, rows = self._locate_corners(other)
        left, right = max(math.floor(min(columns)) - 1, 0), min(math.ceil(max(columns)) + 1, self.width)
        top, bottom = max(math.floor(min(rows)) - 1, 0), min(math.ceil(max(rows)) + 1, self.height)
        return Window(left, top, right - left, bottom - top) if left < right and top < bottom else None

    def locate_grid(self, other: "Grid") -> Window:
        """Return the pixels whose centres are within the bounds of `other`. The window may reach beyond this grid."""
        columns, rows = self._locate_corners(other)
        left, top, right, bottom = (round(bound) for bound in (min(columns), min(rows), max(columns), max(rows)))
        return Window(left, top, right - left, bottom - top)

    def _locate_corners(self, other: "Grid") -> Iterator[tuple[float, ...]]:
        """Return the columns, then the rows, of the corners of the bounds of `other`."""
        west, south, east, north = other.compute_bounds(self.crs)
        return zip(*(~self.transform @ (x, y) for x in (west, east) for y in (south, north)), strict=True)

    def crop_to_window(self, window: Window) -> "Grid":
        if window is self.full_window or window.flatten() == (0, 0, self.width, self.height):
            return self
        corner = Affine.translation(window.col_off, window.row_off)
        return replace(self, transform=self.transform @ corner, height=int(window.height), width=int(window.width))

    def scale_pixels(self, x_factor: float, y_factor: float | None = None) -> "Grid":
        """Return the same extent with pixels about that many times as large. `y_factor` defaults to `x_factor`."""
        width, height = max(round(self.width / x_factor), 1), max(round(self.height / (y_factor or x_factor)), 1)
        scaling = Affine.scale(self.width / width, self.height / height)
        return replace(self, transform=self.transform @ scaling, height=height, width=width)


@lru_cache(maxsize=1024)
def _get_crs_name(wkt: str) -> str:
    """Cached, because each call searches PROJ's database."""
    return CRS.from_wkt(wkt).to_string()


def check_alignment(grid: Grid, name: str, image_grid: Grid, image_name: str) -> None:
    """Reject the `grid` of labels or of a second source if it cannot be resampled onto `image_grid`."""
    if grid.is_georeferenced and image_grid.is_georeferenced:
        has_overlap = grid.align_longitudes(image_grid).overlaps_grid(image_grid)
        require(has_overlap, f"{name} does not overlap its image {image_name}. Check its CRS.")
    elif (grid.height, grid.width) != (image_grid.height, image_grid.width):
        raise UserError(
            f"{name} is {grid.width} x {grid.height} px but its image {image_name} is {image_grid.width} x "
            f"{image_grid.height}, and there is no georeferencing to align them by."
        )


def reflect_indices(start: int, stop: int, size: int) -> np.ndarray:
    """Return the indices from `start` to `stop`, reflected into `range(size)` with the edge pixel repeated."""
    indices = np.arange(start, stop) % (2 * size)
    return np.minimum(indices, 2 * size - 1 - indices)
