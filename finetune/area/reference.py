"""Reads labelled reference points, and pairs each with the map's class."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bimim.errors import UserError, format_count, format_truncated_list, import_extra, require
from finetune.area.class_map import ClassMap
from finetune.area.sampling import REFERENCE_COLUMN
from finetune.data.class_schema import CODE_COLUMNS, invert_names, is_missing, parse_integer
from finetune.data.class_table import ClassTable
from finetune.data.label_tables import LABEL_COLUMNS
from finetune.data.point_tables import TABLE_SUFFIXES, Points, project_points, read_point_table
from finetune.data.vector_labels import VectorFile
from shards.tables import normalize_column_name

log = logging.getLogger("bimim.finetune")
_REFERENCE_COLUMNS = (REFERENCE_COLUMN, "reference_class", "ref", "ref_class", "truth", *LABEL_COLUMNS, *CODE_COLUMNS)


class ReferenceSample(NamedTuple):
    coordinates: np.ndarray  # (N, 2), in the map's CRS
    mapped_codes: np.ndarray
    reference_codes: np.ndarray


def read_reference(
    path: Path, column: str | None, layer: str | None, class_map: ClassMap, table: ClassTable | None = None
) -> ReferenceSample:
    """Return the labelled points of `path`. A label is a code or one of `class_map.names`."""
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    points = read_point_table(path) if is_table else _read_vector_points(path, layer, class_map)
    labels = _select_labels(points, column, path)
    labels = table.rename_labels(labels) if table else labels
    indices = [index for index, label in enumerate(labels) if not is_missing(label)]
    require(indices, f"No point of {path} has a label. Enter each point's class, as its name or its code.")
    if unlabelled_count := len(labels) - len(indices):
        log.warning(
            f"{path} has {format_count(unlabelled_count, 'point')} without a label. The estimate is biased if they "
            "were left out for being hard to label."
        )
    coordinates = (
        project_points(points.coordinates[indices], class_map.grid) if is_table else points.coordinates[indices]
    )
    mapped_codes = class_map.read_points(coordinates)
    if outside := [
        points.locations[index] for index, code in zip(indices, mapped_codes, strict=True) if np.isnan(code)
    ]:
        remedy = "Correct or remove them."
        if is_table:
            swapped = project_points(points.coordinates[indices][np.isnan(mapped_codes), ::-1], class_map.grid)
            remedy = (
                "Longitude and latitude are swapped." if np.isfinite(class_map.read_points(swapped)).all() else remedy
            )
        locations = format_truncated_list((location.removeprefix(f"{path}, ") for location in outside), 10)
        raise UserError(f"{path} has points outside {class_map.name} or on its nodata: {locations}. {remedy}")
    code_by_name = invert_names(class_map.names)
    codes = [_parse_label(labels[index], code_by_name, class_map, points.locations[index]) for index in indices]
    return ReferenceSample(coordinates, mapped_codes.astype(int), np.array(codes))


def _read_vector_points(path: Path, layer: str | None, class_map: ClassMap) -> Points:
    """Return coordinates in the map's CRS, with NaN for a feature that is not on the map."""
    shapely, file = import_extra("shapely", "vector"), VectorFile(path, layer)
    selection, coordinates = (
        file.select_shapes(class_map.grid, class_map.name),
        np.full((file.feature_count, 2), np.nan),
    )
    is_single = len(np.unique(file.feature_indices)) == len(file.feature_indices)
    require(is_single and not shapely.get_dimensions(selection.shapes).any(), f"{path} must have one point a feature.")
    coordinates[file.feature_indices[selection.shape_indices]] = shapely.get_coordinates(selection.shapes)
    attributes = {normalize_column_name(name): texts for name, texts in file.attributes.items()}
    if REFERENCE_COLUMN in file.column_names:  # an unlabelled sample, whose other attributes are no labels
        attributes.setdefault(REFERENCE_COLUMN, [""] * file.feature_count)
    return Points([f"{path}, feature {index + 1}" for index in range(file.feature_count)], coordinates, attributes)


def _select_labels(points: Points, column: str | None, path: Path) -> list[str]:
    for name in [normalize_column_name(column)] if column else _REFERENCE_COLUMNS:
        if name in points.attributes:
            return points.attributes[name]
    names = format_truncated_list(points.attributes, 12) or "none"
    raise UserError(f"{path} has the attributes {names}. Select the reference class with --label-column.")


def _parse_label(label: str, code_by_name: dict[str, int], class_map: ClassMap, location: str) -> int:
    code = code_by_name.get(label.casefold(), parse_integer(label))
    if code is None or (class_map.names and code not in class_map.names):
        known = format_truncated_list((f"{code} {name}" for code, name in sorted(class_map.names.items())), 20)
        raise UserError(
            f"{location} has the class {label!r}, but {class_map.name} has {known or 'no class names'}. Correct the "
            "label, or list all classes with --classes."
        )
    return code
