"""Writes points and polygons with attributes, for a GIS or a spreadsheet."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bimim.errors import import_extra
from bimim.utils.files import encode_text, write_atomically, write_bytes
from finetune.data.point_tables import GEOGRAPHIC_CRS
from shards.tables import write_table

POINT_SUFFIXES = (".gpkg", ".geojson", ".csv")
_AXES = ("longitude", "latitude")
Row = dict[str, Any]


def write_points(path: Path, layer: str, rows: list[Row]) -> None:
    """Write `rows`, which have a `longitude` and a `latitude`, in the format of the suffix of `path`.

    None is an empty value. Only a GeoPackage needs the `vector` extra, and only GeoJSON may have no rows.
    """
    names = [name for name in next(iter(rows), ()) if name not in _AXES]
    if path.suffix.lower() == ".csv":
        write_table(path, [*rows[0]], [[*row.values()] for row in rows])
    elif path.suffix.lower() == ".geojson":
        features = ",\n".join(json.dumps(_build_feature(row, names), ensure_ascii=False) for row in rows)
        header = f'"type": "FeatureCollection", "name": {json.dumps(layer)}'
        write_bytes(path, encode_text(f'{{{header}, "features": [\n{features}\n]}}\n'))
    else:
        points = import_extra("shapely", "vector").points([[row[axis] for axis in _AXES] for row in rows])
        with open_layer_writer(path, layer, GEOGRAPHIC_CRS, "Point") as writer:
            writer.write_features(points, {name: [row[name] for row in rows] for name in names})


def _build_feature(row: Row, names: list[str]) -> dict[str, Any]:
    coordinates = [row[axis] for axis in _AXES]
    geometry = None if None in coordinates else {"type": "Point", "coordinates": coordinates}
    return {"type": "Feature", "properties": {name: row[name] for name in names}, "geometry": geometry}


def _convert_column(values: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values, as numbers if all of them are, and the mask of the empty ones."""
    if isinstance(values, np.ndarray):
        return values, None
    is_empty = np.array([value is None or value != value for value in values])
    if not is_empty.all() and all(isinstance(value, int | float | None) for value in values):
        return np.array([0 if value is None else value for value in values]), is_empty
    return np.array([*map(str, values)], object), is_empty


class LayerWriter:
    """Appends features to one layer of a GeoPackage."""

    def __init__(self, path: Path, layer: str, crs: str, geometry_type: str) -> None:
        self.path, self.feature_count = path, 0
        self._options = {"layer": layer, "crs": crs, "geometry_type": geometry_type, "driver": "GPKG"}

    def write_features(self, shapes: np.ndarray, columns: dict[str, Sequence[Any] | np.ndarray]) -> None:
        """A column holds numbers or text, and None where it is empty."""
        pyogrio, shapely = import_extra("pyogrio", "vector"), import_extra("shapely", "vector")
        arrays, masks = zip(*map(_convert_column, columns.values()), strict=True)
        pyogrio.raw.write(
            self.path, shapely.to_wkb(shapes), arrays, [*columns], masks, append=self.path.exists(), **self._options
        )
        self.feature_count += len(shapes)


@contextmanager
def open_layer_writer(path: Path, layer: str, crs: str, geometry_type: str) -> Iterator[LayerWriter]:
    """Yield a writer whose file is renamed to `path` once all of its features have been counted in it."""
    pyogrio = import_extra("pyogrio", "vector")

    def verify_count(temporary_path: Path) -> None:
        if pyogrio.read_info(temporary_path, force_feature_count=True)["features"] != writer.feature_count:
            raise pyogrio.errors.DataLayerError("features are missing")

    try:
        with write_atomically(path, verify=verify_count) as temporary_path:
            yield (writer := LayerWriter(temporary_path, layer, crs, geometry_type))
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise OSError(f"Cannot write {path} ({error}). Free disk space, then run the same command again.") from None
