"""Locations as longitude and latitude: read from a file, computed from pixels, and kept apart from each other."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.warp import transform
from scipy.spatial import KDTree

from bimim.errors import UserError, import_extra
from finetune.data.point_tables import GEOGRAPHIC_CRS, TABLE_SUFFIXES, read_point_table
from shards.reading.grid import Grid
from shards.reading.shapes import read_features

_EARTH_RADIUS = 6_371_000


class FeatureSet(NamedTuple):
    locations: list[str]  # for messages
    coordinates: np.ndarray  # (N, 2): the longitude and latitude of a point on each feature
    columns: dict[str, Any]
    shapes: np.ndarray | None = None  # in `GEOGRAPHIC_CRS`; None for a table


def read_feature_set(path: Path, layer: str | None, layer_flag: str) -> FeatureSet:
    """Read a table of points or a vector file. Features without a shape are omitted."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        return FeatureSet(*read_point_table(path))
    shapely, features = import_extra("shapely", "vector"), read_features(path, layer, f"Pass {layer_flag}.")
    indices = np.flatnonzero(shapely.get_num_coordinates(features.geometries))
    try:
        shapes = shapely.transform(
            features.geometries[indices], lambda points: _convert_to_degrees(points, features.crs)
        )
    except CPLE_BaseError as error:
        raise UserError(f"The coordinates in {path} do not fit its CRS, {features.crs} ({error}).") from None
    coordinates = shapely.get_coordinates(shapely.point_on_surface(shapes))
    columns = {name: np.asarray(column)[indices].tolist() for name, column in features.columns.items()}
    return FeatureSet([f"{path}, feature {index + 1}" for index in indices], coordinates, columns, shapes)


def locate_pixels(grid: Grid, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the longitudes and latitudes (N, 2) of pixel centres."""
    coordinates = _convert_to_degrees(np.transpose(grid.transform @ (columns + 0.5, rows + 0.5)), grid.crs)
    coordinates[:, 0] = (coordinates[:, 0] + 180) % 360 - 180
    return coordinates.round(7)


def thin_locations(coordinates: np.ndarray, spacing: float, limit: int, excluded: np.ndarray) -> np.ndarray:
    """Return the indices of the first `limit` of `coordinates` that are `spacing` metres from every earlier result.

    They are also that far from `excluded`. Both arrays hold longitudes and latitudes (N, 2).
    """
    positions, indices = _convert_to_metres(coordinates), list[int]()
    tree, is_near = KDTree(positions), KDTree(_convert_to_metres(excluded)).query(positions)[0] <= spacing
    for index in np.flatnonzero(~is_near).tolist():
        if len(indices) == limit:
            break
        if not is_near[index]:
            indices.append(index)
            is_near[tree.query_ball_point(positions[index], spacing)] = True
    return np.array(indices, int)


def _convert_to_degrees(points: np.ndarray, crs: Any) -> np.ndarray:
    return np.transpose(transform(crs, GEOGRAPHIC_CRS, *points.T))


def _convert_to_metres(coordinates: np.ndarray) -> np.ndarray:
    """Return geocentric positions (N, 3) on a sphere, which are continuous at the antimeridian."""
    longitudes, latitudes = np.radians(coordinates).T
    radii = np.cos(latitudes)
    return _EARTH_RADIUS * np.column_stack([radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)])
