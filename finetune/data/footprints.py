"""Finds the chips that depend on each other through overlapping footprints, a polygon or a `group` value.

Every footprint becomes a quadrilateral on the unit sphere, which has no zone boundary, antimeridian or pole.
"""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from rasterio.control import GroundControlPoint
from rasterio.transform import GCPTransformer, RPCTransformer
from rasterio.warp import transform as transform_points
from scipy.sparse import block_array, coo_array, csr_array, eye_array, hstack
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from shards.reading.grid import Grid

_EARTH_RADIUS = 6_371_000
_INSET = 0.1  # pixels; adjacent footprints must not overlap through rounding or the curvature of their edges
_PAIRS_PER_BATCH = 2**16
_PIXEL_FRAME = "pixels of "  # the prefix of `Footprint.frame` for rasters without georeferencing
_UNKNOWN_CRS_FRAME = _PIXEL_FRAME + "an unknown CRS"  # shared by all rasters with map coordinates and no CRS
_MIN_NORTHING = 100_000  # at a pixel size of 1, smaller origins are pixel offsets into a larger raster
_MAX_GROUP_FRACTION = 0.4  # a larger connected group cannot be held out or trained on as a whole
_UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


class Footprint(NamedTuple):
    frame: str  # a CRS, or _PIXEL_FRAME and the name of the raster that defines the pixel grid
    transform: tuple[float, ...]  # the six affine coefficients from (column, row) to the frame
    shape: tuple[int, int]


def locate_block(grid: Grid, block: Grid, pixel_grid_path: str) -> Footprint:
    """Locate `block`, a window of `grid`, by the grid's ground control points, its RPCs or its transform.

    Rasters without georeferencing share a frame if their `pixel_grid_path` is the same file.
    """
    shape = block.height, block.width
    if grid.control_points or grid.rpcs:
        pixels = _UNIT_SQUARE * shape[::-1]
        with suppress(Exception):  # too few or collinear points; GDAL's error classes are private
            frame, coordinates = _locate_pixels(grid, *np.array([block.transform @ pixel for pixel in pixels]).T)
            if np.isfinite(coordinates).all():
                coefficients = np.linalg.lstsq(np.column_stack([pixels, np.ones(4)]), coordinates)[0]
                return Footprint(frame, tuple(coefficients.T.ravel().tolist()), shape)
    if _has_map_coordinates(grid):
        return Footprint(grid.crs_name or _UNKNOWN_CRS_FRAME, block.transform[:6], shape)
    return Footprint(_PIXEL_FRAME + os.path.realpath(pixel_grid_path), block.transform[:6], shape)


def locate_pixel(footprint: Footprint, row: float, column: float) -> tuple[float, float] | None:
    """Return the longitude and latitude of a position in `footprint`, or None if that is not located on Earth."""
    coordinates = np.reshape(footprint.transform, (2, 3)) @ [column, row, 1]
    if (vectors := _compute_geographic_vectors(footprint.frame, np.tile(coordinates, (1, 4, 1)), [0])) is None:
        return None
    x, y, z = vectors[0, 0]
    longitude, latitude = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]).round(7).tolist()
    return longitude, latitude


def _locate_pixels(grid: Grid, columns: np.ndarray, rows: np.ndarray) -> tuple[str, np.ndarray]:
    """Return a frame and the coordinates (N, 2) in it of pixel corners, from ground control points or else RPCs."""
    if grid.control_points:
        points, crs = grid.control_points
        with GCPTransformer(_unwrap_longitudes(points) if crs and crs.is_geographic else points) as transformer:
            return crs.to_wkt() if crs else _UNKNOWN_CRS_FRAME, np.transpose(transformer.xy(rows, columns, offset="ul"))
    assert grid.rpcs
    with RPCTransformer(grid.rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.001) as transformer:
        heights = np.full(len(rows), grid.rpcs.height_off)
        return "EPSG:4326", np.transpose(transformer.xy(rows, columns, heights, offset="ul"))


def _has_map_coordinates(grid: Grid) -> bool:
    """Distinguish a real transform from the placeholder that a writer gives every raster without georeferencing."""
    pixel_size, _, west, _, _, north = grid.transform[:6]
    if grid.crs:
        return not (west == 0 and abs(pixel_size) == 1 and abs(north) in (0, grid.height))
    return west != 0 and (abs(pixel_size) != 1 or abs(north) > _MIN_NORTHING)


def _unwrap_longitudes(points: list[GroundControlPoint]) -> list[GroundControlPoint]:
    """Rewrite longitudes such as 179 and -179 as 179 and 181, so that a polynomial fits them."""
    return [
        GroundControlPoint(point.row, point.col, point.x - 360 * round((point.x - points[0].x) / 360), point.y)
        for point in points
    ]


class FootprintIndex:
    """The distinct footprints of a sequence. Repeats, such as the dates of a time series, are compared once."""

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        id_by_footprint: dict[Footprint, int] = {}
        self.ids = np.array([id_by_footprint.setdefault(footprint, len(id_by_footprint)) for footprint in footprints])
        self._corners, self._frame_ids = _project_to_sphere([*id_by_footprint])
        self.centres = self._corners.mean(1)

    def __len__(self) -> int:
        return len(self.centres)

    def find_overlaps(self) -> np.ndarray:
        """Return the pairs of ids, as (pair_count, 2), whose footprints share an area."""
        pairs, overlaps = self._find_candidates(), []
        for batch in np.array_split(pairs, len(pairs) // _PAIRS_PER_BATCH + 1):
            first, second = self._corners[batch[:, 0]], self._corners[batch[:, 1]]
            overlaps.append(batch[~(_has_separating_edge(first, second) | _has_separating_edge(second, first))])
        return np.concatenate(overlaps)

    def _find_candidates(self) -> np.ndarray:
        """Return the pairs with intersecting bounding circles. Each octave of radii has a separate search tree."""
        radii = np.linalg.norm(self._corners - self.centres[:, None], axis=2).max(1)
        points = np.column_stack([self.centres, 10.0 * self._frame_ids])  # frames are farther apart than any radius
        octaves = np.frexp(radii)[1]
        members = [np.flatnonzero(octaves == octave) for octave in np.unique(octaves)]
        trees = [(ids, KDTree(points[ids]), radii[ids].max()) for ids in members]
        pairs = []
        for (ids, tree, radius), (other_ids, other_tree, other_radius) in combinations_with_replacement(trees, 2):
            if tree is other_tree:
                pairs.append(ids[tree.query_pairs(2 * radius, output_type="ndarray")])
            else:
                matches = tree.sparse_distance_matrix(other_tree, radius + other_radius, output_type="ndarray")
                pairs.append(np.column_stack([ids[matches["i"]], other_ids[matches["j"]]]))
        return np.concatenate(pairs)


def _project_to_sphere(footprints: list[Footprint]) -> tuple[np.ndarray, np.ndarray]:
    """Return counter-clockwise corners (N, 4, 3), and frame ids that are 0 for everything located on Earth."""
    coefficients = np.array([footprint.transform for footprint in footprints]).reshape(-1, 2, 3)
    sizes = np.array([footprint.shape[::-1] for footprint in footprints])
    pixels = _INSET + _UNIT_SQUARE * (sizes[:, None] - 2 * _INSET)
    coordinates = pixels @ coefficients[:, :, :2].transpose(0, 2, 1) + coefficients[:, None, :, 2]
    indices_by_frame = defaultdict(list)
    for index, footprint in enumerate(footprints):
        indices_by_frame[footprint.frame].append(index)
    # In a frame without longitudes, a gnomonic projection keeps straight edges as great circles.
    corners = np.concatenate([coordinates, np.full((len(footprints), 4, 1), _EARTH_RADIUS)], 2)
    frame_ids = np.zeros(len(footprints), int)
    for frame_id, (frame, indices) in enumerate(indices_by_frame.items(), 1):
        if (vectors := _compute_geographic_vectors(frame, coordinates, indices)) is None:
            frame_ids[indices] = frame_id
        else:
            corners[indices] = vectors
    corners /= np.linalg.norm(corners, axis=2, keepdims=True)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0])
    is_clockwise = (normals * corners[:, 0]).sum(1) < 0
    corners[is_clockwise] = corners[is_clockwise, ::-1]
    return corners, frame_ids


def _compute_geographic_vectors(frame: str, coordinates: np.ndarray, indices: list[int]) -> np.ndarray | None:
    if frame.startswith(_PIXEL_FRAME):
        return None
    try:
        longitude, latitude = np.radians(transform_points(frame, "EPSG:4326", *coordinates[indices].reshape(-1, 2).T))
    except Exception:  # a local or planetary CRS; GDAL's error classes are private
        return None
    if not np.isfinite([longitude, latitude]).all():
        return None
    vectors = [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    return np.stack(vectors, 1).reshape(-1, 4, 3)


def _has_separating_edge(corners: np.ndarray, other_corners: np.ndarray) -> np.ndarray:
    """Whether all of `other_corners` lie outside one edge of `corners`, for two arrays (N, 4, 3)."""
    inward_normals = np.cross(corners, np.roll(corners, -1, 1) - corners)
    distances = inward_normals @ other_corners.transpose(0, 2, 1) - (inward_normals * corners).sum(2, keepdims=True)
    return (distances <= 0).all(2).any(1)


@dataclass(frozen=True)
class ChipLinks:
    """Chips are linked if they have a key in common: a footprint, an overlap, a polygon or a `group` value."""

    incidence: csr_array  # (chip_count, key_count), boolean
    centres: np.ndarray  # (chip_count, 3), on the unit sphere

    @classmethod
    def from_footprints(cls, footprints: Sequence[Footprint], keys: Iterable[Iterable[Hashable]]) -> "ChipLinks":
        """`keys` has the polygon ids and the `group` value of each chip."""
        index, column_by_key = FootprintIndex(footprints), dict[Hashable, int]()
        overlaps, chip_count = index.find_overlaps(), len(footprints)
        by_footprint = _build_incidence(np.arange(chip_count), index.ids, (chip_count, len(index)))
        overlap_indices = np.arange(len(overlaps)).repeat(2)
        by_overlap = by_footprint @ _build_incidence(overlaps.ravel(), overlap_indices, (len(index), len(overlaps)))
        entries = [
            (chip_index, column_by_key.setdefault(key, len(column_by_key)))
            for chip_index, chip_keys in enumerate(keys)
            for key in chip_keys
        ]
        rows, columns = np.array(entries, int).reshape(-1, 2).T
        by_key = _build_incidence(rows, columns, (chip_count, len(column_by_key)))
        return cls(hstack([by_footprint, by_overlap, by_key], "csr"), index.centres[index.ids])

    def __len__(self) -> int:
        return len(self.centres)

    def select_chips(self, indices: np.ndarray) -> "ChipLinks":
        return ChipLinks(self.incidence[indices], self.centres[indices])

    def drop_links(self) -> "ChipLinks":
        return ChipLinks(eye_array(len(self), dtype=bool, format="csr"), self.centres)

    def find_linked(self, is_selected: np.ndarray) -> np.ndarray:
        """Return a mask of the chips that are in the mask `is_selected` or directly linked to one of its chips."""
        return self.incidence @ (is_selected @ self.incidence)

    @cached_property
    def group_ids(self) -> np.ndarray:
        """Each chip's connected group, numbered from 0 in the order of their first chips."""
        graph = block_array([[None, self.incidence], [self.incidence.T, None]], format="csr")
        return connected_components(graph, directed=False)[1][: len(self)]

    @property
    def group_count(self) -> int:
        return int(self.group_ids.max()) + 1

    @cached_property
    def is_in_large_group(self) -> np.ndarray:
        return np.bincount(self.group_ids)[self.group_ids] > max(_MAX_GROUP_FRACTION * len(self), 1)

    def find_clusters(self, is_selected: np.ndarray) -> np.ndarray:
        """Greedily cover the selected chips with seeds that are not linked. Return each chip's seed, or -1."""
        seeds, chips_by_key = np.full(len(self), -1), self.incidence.T.tocsr()
        for chip_index in np.flatnonzero(is_selected).tolist():
            if seeds[chip_index] < 0:
                for key in _get_row(self.incidence, chip_index):
                    members = _get_row(chips_by_key, key)
                    seeds[members[seeds[members] < 0]] = chip_index
        return seeds

    def compute_bootstrap_ids(self) -> np.ndarray:
        """Return `group_ids`, with large groups, such as a scene cut with overlap, divided into local clusters."""
        seeds = self.find_clusters(self.is_in_large_group)
        return np.where(self.is_in_large_group, len(self) + seeds, self.group_ids)

    def compute_map_coordinates(self) -> np.ndarray:
        """Return (chip_count, 2): eastings and northings in the tangent plane at the first chip, in Earth radii."""
        up = self.centres[0]
        east = np.cross((0, 0, 1) if abs(up[2]) < 0.999 else (0, 1, 0), up)
        east /= np.linalg.norm(east)
        return (self.centres - up) @ np.stack([east, np.cross(up, east)], 1)


def _build_incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return coo_array((np.ones(len(rows), bool), (rows, columns)), shape=shape).tocsr()


def _get_row(matrix: csr_array, row: int) -> np.ndarray:
    return matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]
