"""Labels from polygons and points: reads their shapes and attributes, and rasterizes them onto an image."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS
from rasterio.features import rasterize
from rasterio.windows import Window

from bimim.errors import UserError, format_truncated_list, import_extra, require
from finetune.data.class_schema import (
    CODE_COLUMNS,
    MAX_CODE,
    MAX_UNCHECKED_CODES,
    Legend,
    check_names_listed,
    check_not_decimals,
    invert_names,
    is_decimal,
    is_missing,
    list_distinct_names,
    normalize_name,
    pair_codes_and_names,
    parse_integer,
)
from finetune.data.label_readers import WindowReader, mask_fill_values
from finetune.data.label_tables import LABEL_COLUMNS, SPLIT_COLUMNS
from finetune.data.point_tables import GEOGRAPHIC_CRS, MAX_LISTED_ROWS, TABLE_SUFFIXES, read_point_table
from finetune.data.records import HELD_OUT, TRAIN, UNUSED, LabelledSet, find_split_column, parse_split_name
from shards.reading.grid import Grid
from shards.reading.shapes import KML_SUFFIXES, Features, ShapeIndex, read_features
from shards.tables import normalize_column_name

log = logging.getLogger("bimim.finetune")
SUGGESTION_COLUMNS = ("rank", "predicted", "margin")  # that `bimim suggest` adds to a copy of the labels
_ROW_ID_COLUMNS = ("id", "fid", "objectid")
_TARGET_COLUMNS = ("target", "label", "value")
_NAME_COLUMNS = (*LABEL_COLUMNS, "landcover", "land_cover", "crop", "type", "value", "name")
_POINT_NAME_COLUMNS = (*_ROW_ID_COLUMNS, "point_id", "name", "description", "desc", "cmt", "comment", "sym")
_GPS_COLUMNS = ("time", "date", "ele", "elevation", "altitude", "accuracy", "hdop")
_MAX_SINGLE_POINT_CLASSES = 4  # in a file with so few points, every class may have only one
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class FeatureLocations:
    """Where the user finds each feature of a file: its line in a table, or else its number."""

    noun: str
    lines: Sequence[str] = ()

    def format_indices(self, indices: Iterable[int]) -> str:
        locations = (self.lines[index] if self.lines else f"{self.noun} {index + 1}" for index in indices)
        return format_truncated_list(locations, MAX_LISTED_ROWS)


class VectorFile:
    """The shapes and the attributes of one layer's features, or of a table's points."""

    def __init__(self, path: Path, layer: str | None, layer_flag: str = "--label-layer") -> None:
        self.name, shapely = str(path), import_extra("shapely", "vector")
        self.locations = FeatureLocations("placemark" if path.suffix.lower() in KML_SUFFIXES else "feature")
        if path.suffix.lower() in TABLE_SUFFIXES:
            points = read_point_table(path)
            features = Features(CRS.from_string(GEOGRAPHIC_CRS), shapely.points(points.coordinates), points.attributes)
            self.locations = FeatureLocations("line", [text.removeprefix(f"{path}, ") for text in points.locations])
        else:
            features = read_features(path, layer, f"Pass {layer_flag}.")
        self.feature_count = len(features.geometries)
        self.has_only_points = not (shapely.get_dimensions(features.geometries) > 0).any()
        texts = {
            normalize_column_name(name): [*map(_format_value, column)] for name, column in features.columns.items()
        }
        self.column_names = [*texts]  # including the empty ones, which `attributes` omits
        self.attributes = {name: column for name, column in texts.items() if any(column)}
        self._index = ShapeIndex(self.name, features.crs, features.geometries)
        self.feature_indices, self._selections = self._index.feature_indices, dict[tuple, "ShapeSelection"]()

    def select_shapes(self, grid: Grid, image_name: str) -> "ShapeSelection":
        """Return the shapes that intersect `grid`, in its CRS. Only those near it are projected."""
        require(grid.is_georeferenced, f"{image_name} has no georeferencing, so {self.name} cannot be aligned.")
        if (key := (grid.crs_name, grid.compute_bounds())) not in self._selections:
            self._selections[key] = ShapeSelection(self, *self._index.project_shapes(grid))
        return self._selections[key]

    def find_swapped_points(self, feature_indices: np.ndarray, grids: list[Grid]) -> np.ndarray:
        """Return those of `feature_indices` that are points which lie on one of `grids` with their axes swapped."""
        import shapely

        shapes = self._index.shapes
        is_candidate = np.isin(self.feature_indices, feature_indices) & (shapely.get_dimensions(shapes) == 0)
        is_candidate &= (np.abs(shapely.bounds(shapes)[:, 0]) <= 90) & self._index.crs.is_geographic
        if not is_candidate.any():
            return np.zeros(0, int)
        swapped = ShapeIndex(self.name, self._index.crs, shapely.transform(shapes[is_candidate], np.fliplr))
        matches = np.concatenate([swapped.project_shapes(grid)[0] for grid in grids])
        return np.unique(self.feature_indices[is_candidate][matches])

    def create_empty_selection(self) -> "ShapeSelection":
        return ShapeSelection(self, np.zeros(0, int), np.zeros(0, object))


@dataclass(frozen=True, eq=False)
class ShapeSelection:
    """The shapes of a file that lie on one image. Which attribute labels them depends on the task."""

    file: VectorFile
    shape_indices: np.ndarray
    shapes: np.ndarray  # in the image's CRS


@dataclass(frozen=True, eq=False)
class VectorLabels:
    """Shapes in the CRS of one image, with a class code or a measurement each."""

    name: str
    shapes: np.ndarray
    values: np.ndarray  # -inf for a shape that belongs to another split, and so only cancels the labels under it
    shape_ids: np.ndarray  # equal for one shape on every image; negative, and shared, for the shapes of a `group`
    feature_indices: np.ndarray  # with `locations`, for messages
    locations: FeatureLocations

    @cached_property
    def content_digest(self) -> str:
        """A digest of the shapes, values and ids, for the chip cache's key."""
        import shapely

        content = [self.values.tobytes(), self.shape_ids.tobytes(), *shapely.to_wkb(self.shapes)]
        return hashlib.sha256(b"".join(content)).hexdigest()

    @contextmanager
    def open_reader(self, grid: Grid, image_name: str, keep_nodata: bool) -> Iterator[WindowReader]:
        import shapely

        def read_values(window: Window) -> np.ndarray:
            block = grid.crop_to_window(window)
            indices = self._tree.query(shapely.box(*block.compute_bounds()))
            if not len(indices):
                return np.full((block.height, block.width), np.nan, np.float32)
            pairs = sorted(zip(self.shapes[indices], self.values[indices], strict=True), key=lambda pair: pair[1])
            highest, lowest = (
                rasterize(order, (block.height, block.width), np.nan, transform=block.transform, dtype="float32")
                for order in (pairs, pairs[::-1])
            )
            # Pixels under shapes with different values are unlabelled.
            return np.where((highest == lowest) & np.isfinite(lowest), highest, np.float32("nan"))

        yield read_values

    def list_shape_ids(self, grid: Grid) -> list[int]:
        """Return the ids of the shapes that reach a pixel of `grid`. A point links no chips unless it has a group."""
        import shapely

        corners = [(0.5, 0.5), (grid.width - 0.5, 0.5), (grid.width - 0.5, grid.height - 0.5), (0.5, grid.height - 0.5)]
        pixel_centres = shapely.convex_hull(shapely.multipoints([grid.transform @ corner for corner in corners]))
        indices = self._tree.query(shapely.box(*grid.compute_bounds()), "intersects")
        dimensions = shapely.get_dimensions(self.shapes[indices])
        is_reached = (dimensions == 1) | ((dimensions == 2) & shapely.intersects(self.shapes[indices], pixel_centres))
        is_reached |= (dimensions == 0) & (self.shape_ids[indices] < 0)
        return np.unique(self.shape_ids[indices[is_reached & np.isfinite(self.values[indices])]]).tolist()

    @cached_property
    def _tree(self) -> Any:
        import shapely

        return shapely.STRtree(self.shapes)


def _format_value(value: Any) -> str:
    if isinstance(value, np.bool_):
        return str(int(value))
    return "" if value is None or value != value else normalize_name(str(value))


def read_measurements(file: VectorFile, label_column: str | None, ignored: list[float] | None) -> np.ndarray:
    """Return each feature's regression target, or NaN. Numbers may have a decimal point or a decimal comma."""
    numeric_columns = [
        name
        for name, texts in file.attributes.items()
        if 2 * sum(map(is_decimal, texts)) >= sum(not is_missing(text) for text in texts)
    ]
    column = _select_column(file, label_column, _TARGET_COLUMNS, numeric_columns or [*file.attributes])
    texts, prefix = _read_texts(file, column), f"{file.name} ({column}) has the value"
    if invalid := next((text for text in texts if text and not is_decimal(text)), None):
        raise UserError(f"{prefix} {invalid!r}, but regression needs numbers. Correct or remove it.")
    comma_texts = [text for text in texts if "," in text]
    if comma_texts and all(map(_THOUSANDS_OR_DECIMAL.fullmatch, comma_texts)):
        raise UserError(f"{prefix} {comma_texts[0]!r}, whose comma may mark thousands or decimals. Use a numeric type.")
    return mask_fill_values(np.array([float(text.replace(",", ".") or "nan") for text in texts]), ignored)


def read_class_codes(
    file: VectorFile, label_column: str | None, legend: Legend | None, uses_ids: bool
) -> tuple[np.ndarray, dict[int, str], bool]:
    """Return each feature's code or NaN, the names by code, and whether the codes are only alphabetical ranks."""
    column = _select_column(file, label_column, (*CODE_COLUMNS, *_NAME_COLUMNS), _list_class_columns(file))
    texts = _read_texts(file, column)
    codes = [*map(parse_integer, texts)]
    is_numeric = all(code is not None for code, text in zip(codes, texts, strict=True) if text)
    if is_numeric:
        names = _read_names(file, column, codes, is_explicit=bool(label_column))
    else:
        names = _read_ids(file, column, texts) if uses_ids and not (label_column and legend) else {}
    if names and legend and not label_column:
        legend.check_agreement(names, file.name, "Correct one of them, or select an attribute with --label-column.")
    is_ranked = not (is_numeric or names or legend)
    if is_numeric:
        counts = Counter(code for code in codes if code is not None)
        if legend and (legend.has_codes or label_column or not names):
            names = legend.assign_codes(counts)
        require(
            names or len(counts) <= max(MAX_UNCHECKED_CODES, counts.total() // 2),
            f"{file.name} has {len(counts)} different values of {column} on {counts.total()} features, so they are "
            "not class codes. For measurements, use --config regress; for classes, name them with --classes.",
        )
    else:
        if legend:
            check_names_listed(filter(None, texts), legend.names, file.name)
        else:
            check_not_decimals({*filter(None, texts)}, file.name)
        if legend and (legend.has_codes or not names):
            names = legend.names
        names = names or dict(enumerate(list_distinct_names(filter(None, texts)), 1))
        code_by_name = invert_names(names)
        codes = [code_by_name.get(text.casefold()) for text in texts]
    return np.array(codes, float), names, is_ranked


def attach_shape_values(labelled: LabelledSet, file: VectorFile, values: np.ndarray, are_classes: bool) -> LabelledSet:
    """Replace each example's `ShapeSelection` with `VectorLabels` of `values`, a number or NaN per feature."""
    labelled_features = np.intersect1d(np.flatnonzero(np.isfinite(values)), file.feature_indices)
    require(len(labelled_features), f"No feature of {file.name} has both a label and a shape.")
    if unusable_count := file.feature_count - len(labelled_features):
        log.warning(f"{file.name}: {unusable_count} features have no label or no shape, and are not used.")
    splits = _read_split_names(file, infers_column=not labelled.is_legacy_run)
    if splits is not None:
        has_evaluation = np.isin(splits, HELD_OUT).any()
        splits[splits == ""] = UNUSED if has_evaluation and TRAIN in splits else TRAIN
        values[splits == UNUSED] = np.nan
        splits = splits if has_evaluation else None

    # The shapes of one group share an id, so that they stay in one split.
    group_indices = _read_group_indices(file, values if are_classes else None)[file.feature_indices]
    is_grouped = (group_indices >= 0) & (not labelled.is_legacy_run)
    shape_ids = np.where(is_grouped, -1 - group_indices, np.arange(len(group_indices)))

    @cache
    def build_labels(selection: ShapeSelection, split: str | None) -> VectorLabels:
        features = file.feature_indices[selection.shape_indices]
        is_usable, shape_values = np.isfinite(values[features]), values[features].astype(np.float32)
        if splits is not None:
            shape_values[splits[features] != split] = -np.inf
        usable_ids = shape_ids[selection.shape_indices[is_usable]]
        shapes, shape_values = selection.shapes[is_usable], shape_values[is_usable]
        return VectorLabels(file.name, shapes, shape_values, usable_ids, features[is_usable], file.locations)

    examples = []
    for example in labelled.examples:
        if not isinstance(example.mask, ShapeSelection):
            examples.append(example)
        elif splits is None:
            examples.append(replace(example, mask=build_labels(example.mask, None)))
        else:  # the image is read once for each split, with only that split's shapes
            for split in sorted({*splits[file.feature_indices[example.mask.shape_indices]]} - {UNUSED}):
                source = replace(example.source, name=f"{split}/{example.source.name}")
                labels = build_labels(example.mask, split)
                examples.append(replace(example, source=source, mask=labels, split_name=split))
    require(examples, f"Every feature of {file.name} that lies on the imagery is marked unused.")
    return replace(labelled, examples=examples, allows_overlap=labelled.allows_overlap or splits is not None)


def _read_split_names(file: VectorFile, infers_column: bool) -> np.ndarray | None:
    """Return each feature's split, or "" where the cell is empty, if the file has an attribute of split names."""
    inferred_column = find_split_column(file.attributes) if infers_column and len(file.attributes) > 1 else None
    for column in filter(file.attributes.__contains__, (*SPLIT_COLUMNS, inferred_column or "")):
        texts = file.attributes[column]
        split_by_text = {text: parse_split_name(text) if text else "" for text in {*texts}}
        invalid = sorted(text for text, split in split_by_text.items() if split is None)
        if len(invalid) < len({*texts} - {""}):  # otherwise `set` or `subset` means something else
            invalid_list = format_truncated_list(invalid)
            require(not invalid, f"{file.name} has the split {invalid_list}. Use train, val, test or unused.")
            return np.array([split_by_text[text] for text in texts], object)
    return None


def _read_group_indices(file: VectorFile, class_codes: np.ndarray | None) -> np.ndarray:
    """Return an index for each feature's `group` value, or -1 if it has none. `class_codes` is None for regression."""
    no_groups, index_by_group = np.full(file.feature_count, -1), {"": -1}
    if "group" not in file.attributes:
        return no_groups
    groups = _read_texts(file, "group")
    indices = np.array([index_by_group.setdefault(group, len(index_by_group) - 1) for group in groups], int)
    if class_codes is None:
        return indices
    is_counted = (indices >= 0) & np.isfinite(class_codes)
    pairs = {*zip(class_codes[is_counted], indices[is_counted], strict=True)}
    # If each class has one `group` value, such as `vegetation`, the attribute groups classes and not locations.
    return indices if len(pairs) > len({code for code, _ in pairs}) else no_groups


def _read_texts(file: VectorFile, column: str) -> list[str]:
    """Return the values of `column`, with "" for NA and its other spellings."""
    return ["" if is_missing(text) else text for text in file.attributes[column]]


def _select_column(file: VectorFile, label_column: str | None, defaults: Iterable[str], candidates: list[str]) -> str:
    """Return `label_column`, or the first of `defaults` among `candidates`, or else the only plausible candidate."""
    if label_column:
        matches = [name for name in file.attributes if name == normalize_column_name(label_column)]
    else:
        if {*SUGGESTION_COLUMNS} <= {*candidates}:
            candidates = [name for name in candidates if name not in SUGGESTION_COLUMNS]
        others = [name for name in candidates if name not in (*_ROW_ID_COLUMNS, *SPLIT_COLUMNS)] or candidates
        matches = [name for name in defaults if name in candidates][:1] or others
    if len(matches) != 1:
        attribute_names = format_truncated_list(file.attributes, 12) or "none"
        raise UserError(f"{file.name} has the attributes {attribute_names}. Select the label with --label-column.")
    return matches[0]


def _list_class_columns(file: VectorFile) -> list[str]:
    """Return the attributes that may hold classes. A point's id or name does only if several points share its value."""

    def may_hold_classes(column: str) -> bool:
        texts = [text.casefold() for text in file.attributes[column] if text]
        has_repeats = 1 < len({*texts}) <= max(len(texts) / 2, _MAX_SINGLE_POINT_CLASSES)
        return column not in _GPS_COLUMNS and (has_repeats or column not in _POINT_NAME_COLUMNS)

    return [*filter(may_hold_classes, file.attributes)] if file.has_only_points else [*file.attributes]


def _read_names(file: VectorFile, column: str, codes: list[int | None], is_explicit: bool) -> dict[int, str]:
    """Return the names of `codes` from a text attribute that matches them one to one."""
    name_columns = [
        name for name in _NAME_COLUMNS if not all(is_decimal(text) for text in file.attributes.get(name, ()) if text)
    ]
    pairings = {name: pair_codes_and_names(codes, file.attributes[name]) for name in name_columns}
    if names := next((names for names, _ in pairings.values() if names), None):
        return names
    # An attribute such as `name` may describe single features, but `class` contradicts the codes.
    if not is_explicit and (other := next((name for name in name_columns if name in LABEL_COLUMNS), None)):
        raise UserError(
            f"The attributes {column} and {other} of {file.name} do not match one to one: {pairings[other][1]}. "
            "Correct them, or name the one to use with --label-column."
        )
    return {}


def _read_ids(file: VectorFile, column: str, texts: list[str]) -> dict[int, str]:
    """Return the names in `texts` by the values of an integer attribute that matches them one to one."""
    for id_column in (f"{column}_id", f"{column}_code", "id", "value", "gridcode"):
        if id_column in file.attributes:
            names, _ = pair_codes_and_names(map(parse_integer, file.attributes[id_column]), texts)
            if len(names) == len(list_distinct_names(filter(None, texts))) and max(map(abs, names)) < MAX_CODE:
                return names
    return {}
