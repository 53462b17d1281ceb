"""Points from a CSV table with longitude and latitude columns, as spreadsheets and GPS units save them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.warp import transform

from bimim.errors import UserError, format_truncated_list, require
from finetune.data.class_schema import is_decimal, normalize_name
from shards.reading.grid import Grid
from shards.tables import Table, unescape_cell

GEOGRAPHIC_CRS, TABLE_SUFFIXES = "EPSG:4326", (".csv", ".tsv", ".txt")
MAX_LISTED_ROWS = 20  # in a message
_AFFIX = r"_?[(\[]?(dd|deg|degrees|decimal|decimal_degrees|wgs_?84|gps|point|coord|°)[)\]]?_?"
_DEGREES = re.compile(
    r"""(?P<before>[NSEW]?)\s*(?P<sign>[+-]?)(?P<degrees>[\d.]+)\s*[°º]?"""
    r"""(?:\s*(?<![\d.])(?P<minutes>[\d.]+)\s*['\u2032\u2019]?)?"""
    r"""(?:\s*(?<![\d.])(?P<seconds>[\d.]+)\s*(?:["\u2033\u201d]|'')?)?\s*(?P<after>[NSEW]?)"""
)


class _Axis(NamedTuple):
    names: tuple[str, ...]  # by priority
    hemispheres: str  # the positive one, then the negative one


_AXES = (_Axis(("longitude", "lon", "long", "lng", "x"), "EW"), _Axis(("latitude", "lat", "y"), "NS"))
_XY, _LIMITS = _Axis(("x", "y"), ""), (360, 90)


class Points(NamedTuple):
    locations: list[str]  # for messages
    coordinates: np.ndarray  # (N, 2)
    attributes: dict[str, list[str]]


def open_point_table(path: Path) -> Table:
    return Table(path, lambda names: all(_find_column(names, axis) for axis in _AXES), "longitude and latitude")


def has_coordinate_columns(path: Path) -> bool:
    with suppress(UserError):
        return bool(open_point_table(path))
    return False


def find_coordinate_columns(table: Table, accepts_xy: bool = True) -> list[str]:
    """Return the columns of longitude and latitude, or [] if one is missing."""
    columns = [column for column in table.columns if accepts_xy or not _find_column([column], _XY)]
    matches = [table.find_column(name) for axis in _AXES if (name := _find_column(columns, axis))]
    return [*map(str, matches)] if len(matches) == 2 else []


def parse_coordinates(path: Path, rows: Sequence[tuple[str, Sequence[str]]]) -> np.ndarray:
    """Return degrees (N, 2). Each of `rows` is its location in `path`, and its longitude's and latitude's text."""
    coordinates = np.reshape(
        [[*map(_parse_degrees, texts, _AXES, [location] * 2)] for location, texts in rows], (-1, 2)
    )
    if indices := np.flatnonzero((np.abs(coordinates) > _LIMITS).any(1)).tolist():
        locations = format_truncated_list(
            (rows[index][0].removeprefix(f"{path}, ") for index in indices), MAX_LISTED_ROWS
        )
        if (np.abs(coordinates[indices, ::-1]) <= _LIMITS).all():
            raise UserError(
                f"{path} has a latitude beyond 90 degrees: {locations}. Longitude and latitude are swapped."
            )
        raise UserError(
            f"{path} has coordinates that are not degrees, such as {' '.join(rows[indices[0]][1])}: {locations}. "
            "Correct them or, for projected coordinates, save the points with their CRS as a GeoPackage."
        )
    return coordinates


def read_point_table(path: Path) -> Points:
    """Return the rows of `path`, with their longitude and latitude in degrees."""
    table = open_point_table(path)
    columns, rows = find_coordinate_columns(table), [*table]
    require(rows, f"{path} has no points.")
    coordinates = parse_coordinates(path, [(location, [row[name] for name in columns]) for location, row in rows])
    names = [name for name in table.columns if name and name not in columns]
    attributes = {name: [normalize_name(unescape_cell(row[name])) for _, row in rows] for name in names}
    return Points([location for location, _ in rows], coordinates, attributes)


def project_points(coordinates: np.ndarray, grid: Grid) -> np.ndarray:
    """Return longitudes and latitudes (N, 2) in the CRS of `grid`, with NaN outside that projection's domain."""

    def project_point(longitude: float, latitude: float) -> Any:
        try:
            return np.ravel(transform(GEOGRAPHIC_CRS, grid.crs, [longitude], [latitude]))
        except CPLE_BaseError:
            return np.nan, np.nan

    projected = np.nan_to_num([project_point(*point) for point in coordinates], nan=np.nan, posinf=np.nan)
    if grid.crs.is_geographic:
        projected[:, 0] -= 360 * ((projected[:, 0] - np.mean(grid.compute_bounds()[::2])) / 360).round()
    return projected


def _find_column(columns: list[str], axis: _Axis) -> str:
    patterns = (f"({_AFFIX})?{name}({_AFFIX})?" for name in axis.names)
    return next((column for pattern in patterns for column in columns if re.fullmatch(pattern, column)), "")


def _parse_degrees(text: str, axis: _Axis, location: str) -> float:
    """Parse decimal degrees with a point or a comma, or degrees, minutes and seconds with a hemisphere."""
    normalized = text.lstrip("'").upper().replace(",", ".").replace("\u2212", "-")
    if is_decimal(normalized):
        value = float(normalized)
    elif (match := _DEGREES.fullmatch(normalized)) and all(map(is_decimal, parts := _list_parts(match))):
        hemisphere, (degrees, minutes, seconds) = match["before"] + match["after"], map(float, parts)
        message = f"{location} has the {axis.names[0]} {text!r}"
        require(hemisphere in ("", *axis.hemispheres), f"{message}. Its column may be swapped with the other axis.")
        require(max(minutes, seconds) < 60, f"{message}, whose minutes or seconds exceed 60. Use decimal degrees.")
        is_negative = match["sign"] == "-" or hemisphere == axis.hemispheres[1]
        value = (degrees + minutes / 60 + seconds / 3600) * (-1 if is_negative else 1)
    else:
        raise UserError(f"{location} has the {axis.names[0]} {text!r}. Write degrees, such as -9.8765.")
    return value


def _list_parts(match: re.Match[str]) -> list[str]:
    return [match[name] or "0" for name in ("degrees", "minutes", "seconds")]
