"""Reads the features of a vector file, and projects those near a raster onto its CRS."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rasterio.crs import CRS
from rasterio.warp import transform

from bimim.errors import UserError, format_truncated_list, import_extra, require
from shards.reading.grid import Grid
from shards.reading.raster import to_display_name

KML_SUFFIXES, FOLDER_COLUMN = (".kml", ".kmz"), "folder"
VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".gpx", *KML_SUFFIXES)
_KML_DISPLAY_FIELDS = ("timestamp", "begin", "end", "altitudeMode", "tessellate", "extrude", "visibility", "drawOrder")
_SEARCH_MARGIN = 0.1  # of an image's size; edges that are straight in one CRS are curved in another
_CLIP_DEGREES, _CLIP_METRES = 5, 500_000  # farther from an image, its projection may be undefined
_MAX_SEGMENT_FRACTION = 0.01


class Features(NamedTuple):
    crs: CRS
    geometries: np.ndarray  # a shapely geometry or None for each feature
    columns: dict[str, Any]  # a value for each feature


def read_features(path: Path, layer: str | None, layer_advice: str) -> Features:
    """Read `layer`, or the only layer. `layer_advice` is the remedy for a file that has several.

    The layers of KML are its folders. They are read together, with their names in `FOLDER_COLUMN`.
    """
    pyogrio, suffix = import_extra("pyogrio", "vector"), path.suffix.lower()
    try:
        layer = layer or ("waypoints" if suffix == ".gpx" else None)
        names = [layer] if layer else [name for name, geometry in pyogrio.list_layers(path) if geometry]
        if len(names) > 1 and suffix not in KML_SUFFIXES:
            raise UserError(f"{path} has the layers {format_truncated_list(names)}. {layer_advice}")
        # GDAL warns that it renumbers repeated ids, although the attribute keeps them.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Several features with id", RuntimeWarning)
            layers = {name: pyogrio.raw.read(path, layer=name, force_2d=True) for name in names}
    except UnicodeError:
        raise UserError(
            f"{to_display_name(str(path))} has a path or attributes that are not UTF-8. Rename it, or save it with "
            "the encoding UTF-8."
        ) from None
    except RuntimeError as error:
        raise UserError(f"{path} cannot be read as polygons or points: {error}") from None
    parts = {}
    for name, (metadata, _, geometries, values) in layers.items():
        if geometries is not None and len(geometries):
            require(metadata["crs"], f"{path} has no CRS. Set it in QGIS, or keep the shapefile's .prj beside it.")
            columns = dict(zip(metadata["fields"], values, strict=True))
            parts[name] = Features(CRS.from_user_input(metadata["crs"]), _parse_geometries(geometries, path), columns)
    require(parts, f"{path} has no polygons or points.")
    return _join_folders(parts) if suffix in KML_SUFFIXES else next(iter(parts.values()))


def _parse_geometries(encoded: np.ndarray, path: Path) -> np.ndarray:
    shapely = import_extra("shapely", "vector")
    geometries = shapely.from_wkb(encoded, on_invalid="ignore")
    is_invalid = shapely.is_missing(geometries) & encoded.astype(bool)
    coordinates, indices = shapely.get_coordinates(geometries, return_index=True)
    is_invalid[indices[~np.isfinite(coordinates).all(1)]] = True
    require(
        not is_invalid.any(),
        f"{path} has an unclosed ring or a coordinate that is no number in the features "
        f"{format_truncated_list(np.flatnonzero(is_invalid) + 1, 10)}. Correct or remove them.",
    )
    return geometries


def _join_folders(folders: dict[str, Features]) -> Features:
    names = dict.fromkeys(name for part in folders.values() for name in part.columns if name not in _KML_DISPLAY_FIELDS)
    columns = {
        name: [value for part in folders.values() for value in part.columns.get(name, [None] * len(part.geometries))]
        for name in names
        if name != "icon"
    }
    if len(folders) > 1:
        columns.setdefault(FOLDER_COLUMN, [name for name, part in folders.items() for _ in part.geometries])
    return Features(CRS.from_epsg(4326), np.concatenate([part.geometries for part in folders.values()]), columns)


class ShapeIndex:
    """A spatial index of `geometries`. Each part of a multi-part geometry is a separate shape."""

    def __init__(self, name: str, crs: CRS, geometries: np.ndarray) -> None:
        import shapely

        self.name, self.crs = name, crs
        shapes, feature_indices = shapely.get_parts(geometries, return_index=True)
        is_present = ~shapely.is_empty(shapes)
        self.shapes, self.feature_indices = shapes[is_present], feature_indices[is_present]
        if crs.is_geographic:
            bounds = shapely.bounds(self.shapes)
            numbers = np.unique(self.feature_indices[(np.abs(bounds[:, 1::2]) >= 90.001).any(1)]) + 1
            require(
                not len(numbers),
                f"The coordinates in {name} do not fit its CRS, {crs}: latitudes exceed 90 in the features "
                f"{format_truncated_list(numbers, 10)}. Correct the CRS, or swap longitude and latitude.",
            )
            for index in np.flatnonzero(bounds[:, 2] - bounds[:, 0] > 180):
                self.shapes[index] = _unwrap_antimeridian(self.shapes[index])
        self._tree = shapely.STRtree(self.shapes)

    def project_shapes(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the shapes that intersect `grid`, and those shapes in its CRS."""
        import shapely

        all_indices, all_shapes = [np.zeros(0, int)], [np.zeros(0, object)]
        clip_distance = _CLIP_DEGREES if self.crs.is_geographic else _CLIP_METRES
        for search_box in self._list_search_boxes(grid):
            if not len(indices := np.sort(self._tree.query(shapely.box(*search_box)))):
                continue
            shapes, clip_box = self.shapes[indices], search_box + clip_distance * np.array([-1, -1, 1, 1])
            needs_clipping = ((shapely.bounds(shapes) - clip_box) * [-1, -1, 1, 1] > 0).any(1)
            clipped = shapely.clip_by_rect(shapes[needs_clipping], *clip_box)
            shapes[needs_clipping] = shapely.segmentize(clipped, _MAX_SEGMENT_FRACTION * clip_distance)
            try:
                shapes = shapely.transform(shapes, lambda points: self._project_points(points, grid))
            except Exception as error:  # GDAL's error classes are private
                raise UserError(f"The coordinates in {self.name} do not fit its CRS, {self.crs} ({error}).") from None
            is_inside = shapely.intersects(shapes, shapely.box(*grid.compute_bounds()))
            all_indices.append(indices[is_inside])
            all_shapes.append(shapes[is_inside])
        return np.concatenate(all_indices), np.concatenate(all_shapes)

    def _list_search_boxes(self, grid: Grid) -> list[np.ndarray]:
        """Return the extent of `grid` in the shapes' CRS, once for each range that longitudes may be written in."""
        try:
            west, south, east, north = grid.compute_bounds(self.crs)
        except Exception:  # the image lies outside the domain of the shapes' projection
            return []
        east += 360 * (self.crs.is_geographic and east < west)
        margin = _SEARCH_MARGIN * max(east - west, north - south)
        search_box = np.array([west - margin, south - margin, east + margin, north + margin])
        shifts = (0, -360, 360) if self.crs.is_geographic else (0,)
        return [search_box + np.array([shift, 0, shift, 0]) for shift in shifts if np.isfinite(search_box).all()]

    def _project_points(self, points: np.ndarray, grid: Grid) -> np.ndarray:
        x, y = map(np.array, transform(self.crs, grid.crs, *points.T))
        if grid.crs.is_geographic:
            x -= 360 * ((x - np.mean(grid.compute_bounds()[::2])) / 360).round()
        return np.column_stack([x, y])


def _unwrap_antimeridian(shape: Any) -> Any:
    """Rewrite a shape with longitudes such as 179 and -179 as 179 and 181. One that spans the globe is unchanged."""
    import shapely

    unwrapped = shapely.transform(shape, lambda points: np.column_stack([points[:, 0] % 360, points[:, 1]]))
    west, _, east, _ = unwrapped.bounds
    return unwrapped if 0 < east - west < 90 else shape
