"""Time series of points: a CSV with one row for each point and date, and the dataset of its labelled points."""

import hashlib
import logging
from collections import ChainMap, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from affine import Affine
from rasterio.crs import CRS

from bimim import bands as band_tables
from bimim.bands import SENTINEL_2, canonicalize_band, choose_bands, describe_band, get_band_indices
from bimim.dates import MAX_DATES, SERIES, count_epoch_days, list_channels
from bimim.errors import UserError, require
from bimim.models.config import InputSpec
from finetune.data.chip_cache import ChipCache
from finetune.data.chip_dataset import LinkedDataset
from finetune.data.class_schema import ClassSchema, is_missing
from finetune.data.footprints import ChipLinks, locate_block
from finetune.data.label_readers import MAX_FILL_VALUE
from finetune.data.label_tables import LABEL_COLUMNS, SPLIT_COLUMNS
from finetune.data.point_tables import find_coordinate_columns, parse_coordinates
from finetune.data.records import TRAIN, DataOptions, Example, LabelledSet, parse_split_cell
from finetune.data.split_files import PredefinedSplit
from finetune.data.splits import Split
from finetune.data.table_cells import parse_date_cells, parse_number_cells
from finetune.data.targets import ImageClassTargets
from shards.format import compute_data_mask
from shards.reading.grid import Grid
from shards.reading.options import SENSORS, ReadOptions
from shards.reading.source import Source
from shards.tables import PATH_COLUMNS, Table, normalize_column_name

log = logging.getLogger("bimim.finetune")
_DATE_COLUMNS = ("date", "time", "datetime", "timestamp", "acquisition_date")
_ID_COLUMNS = ("id", "point_id", "sample_id", "field_id", "point", "name")
_POINT_DEGREES, _MAX_UNIT_REFLECTANCE = 1e-5, 2


def _open_table(path: Path) -> Table:
    def is_header(columns: list[str]) -> bool:
        has_band = any(describe_band(canonicalize_band(column)).is_known for column in columns)
        return has_band and bool({*columns} & {*_DATE_COLUMNS}) and not {*columns} & {*PATH_COLUMNS}

    return Table(path, is_header, "a date and bands such as B04")


def is_point_table(path: str) -> bool:
    """Whether `path` is a CSV with a date column and band columns, and no column of image paths."""
    with suppress(UserError, OSError):
        return path.lower().endswith((".csv", ".tsv")) and bool(_open_table(Path(path).expanduser()))
    return False


@dataclass(frozen=True)
class PointTable:
    """The points of a CSV, sorted by name so that the order of its rows has no effect."""

    path: Path
    names: list[str]
    attributes: list[dict[str, str]]  # each point's `label`, `split` and `group`, where the table has them
    coordinates: list[tuple[float, float] | None]  # longitude and latitude
    bands: list[str]
    units: list[str]
    values: np.ndarray  # (points, dates, bands + 1), as `bimim.dates` lays out a series

    @classmethod
    def read_csv(cls, path: Path, options: ReadOptions, bands: list[str] | None = None) -> Self:
        """Read `bands`, or else `options.bands`, or else the columns that name a sensor's bands."""
        require(not getattr(options, "aoi", None), f"{path} is a table of points, and --aoi is for imagery.")
        table, sensor = _open_table(path), SENSORS.get(options.sensor or "", SENTINEL_2)
        column_by_band = {canonicalize_band(column, sensor): column for column in table.columns}
        known_bands = [band for band in column_by_band if describe_band(band).is_known]
        available = [*dict.fromkeys([*known_bands, *column_by_band])] if options.bands else known_bands
        bands = bands or choose_bands(options.bands, available, path)
        if options.bands in ("all", ["all"]):
            bands = [band for band in bands if band in known_bands]
        get_band_indices(bands, [*column_by_band], path)
        label_column = getattr(options, "label_column", None)
        label_columns = [normalize_column_name(label_column)] if label_column else LABEL_COLUMNS
        candidates: dict[str, Any] = {"label": label_columns, "split": SPLIT_COLUMNS, "group": ["group"]}
        columns = {key: column for key, names in candidates.items() if (column := table.find_column(*names))}
        # The coordinates are optional here, and columns x and y may hold projected ones.
        columns |= zip(("longitude", "latitude"), find_coordinate_columns(table, accepts_xy=False), strict=False)
        attributes, series = _read_rows(table, columns, {column_by_band[band]: band for band in bands})
        names = sorted(series, key=lambda name: (len(name), name))
        values = np.full((len(names), max(map(len, series.values())), len(bands) + 1), np.nan, np.float32)
        for point_values, name in zip(values, names, strict=True):
            point_values[: len(series[name])] = [[*row, day] for day, row in sorted(series[name].items())]
        units = _calibrate_values(values, bands, options)
        coordinates = _locate_points(path, {name: attributes[name] for name in names})
        return cls(path, names, [attributes[name] for name in names], coordinates, bands, units, values)

    @property
    def has_data(self) -> np.ndarray:
        return np.isfinite(self.values[..., -1]).any(1)

    def check_units(self, spec: InputSpec) -> None:
        """Reject values whose units are not those of a model's `spec`."""
        for band, units in zip(self.bands, self.units, strict=True):
            expected = dict(zip(spec.bands, spec.units, strict=True)).get(band, units)
            message = f"{self.path} holds {units} values in {band}, but the model was trained on {expected}."
            require(units == expected, f"{message} Convert them with --scale.")


def _read_rows(
    table: Table, columns: dict[str, str], band_by_column: dict[str, str]
) -> tuple[dict[str, dict[str, str]], dict[str, dict[int, list[float]]]]:
    """Return the cells of `columns`, and the bands' values by day, for each point's name."""
    id_column, date_column = table.find_column(*_ID_COLUMNS), str(table.find_column(*_DATE_COLUMNS))
    require(
        id_column or columns.keys() >= {"longitude", "latitude"},
        f"{table.path} needs a column `id`, or `longitude` and `latitude`, to tell which rows are one point.",
    )
    attributes, series = dict[str, dict[str, str]](), defaultdict[str, dict[int, list[float]]](dict)
    days, numbers = _parse_cells(table, date_column, band_by_column)
    for location, row in table:
        cells = {key: row[column] for key, column in columns.items()}
        name = row[id_column] if id_column else f"{cells['longitude']} {cells['latitude']}"
        require(name.strip(), f"{location} has no point id.")
        for key, value in attributes.setdefault(name, cells).items():
            if cells[key] != value:
                raise UserError(f"{location} gives the point {name} the {key} {cells[key]!r}, after {value!r}.")
        if (day := days[row[date_column]]) in series[name]:
            date = row[date_column]
            raise UserError(f"{location} repeats the date {date} of the point {name}. Keep one row for each date.")
        require(len(series[name]) < MAX_DATES, f"{location}: the point {name} has over {MAX_DATES} dates. Give fewer.")
        series[name][day] = [numbers[row[column]] for column in band_by_column]
    require(series, f"{table.path} has no rows.")
    return attributes, series


def _parse_cells(
    table: Table, date_column: str, band_by_column: dict[str, str]
) -> tuple[dict[str, int], dict[str, float]]:
    """Return the day of each text in `date_column`, and the number of each text in the bands' columns."""
    locations = {column: dict[str, str]() for column in (date_column, *band_by_column)}
    for location, row in table:
        for column, column_locations in locations.items():
            column_locations.setdefault(row[column], location)
    days = {text: count_epoch_days(date) for text, date in parse_date_cells(locations.pop(date_column)).items()}
    optical_columns = [column for column, band in band_by_column.items() if describe_band(band).is_optical]
    optical_texts = {text for column in optical_columns for text in locations[column]}
    return days, parse_number_cells(dict(ChainMap(*locations.values())), optical_texts)


def _locate_points(path: Path, attributes: dict[str, dict[str, str]]) -> list[tuple[float, float] | None]:
    texts = {name: [cells.get(key, "") for key in ("longitude", "latitude")] for name, cells in attributes.items()}
    names = [name for name in texts if not any(map(is_missing, texts[name]))]
    coordinates = parse_coordinates(path, [(f"{path}, point {name}", texts[name]) for name in names])
    by_name = {name: (x, y) for name, (x, y) in zip(names, coordinates.tolist(), strict=True)}
    return [*map(by_name.get, attributes)]


def _calibrate_values(values: np.ndarray, bands: list[str], options: ReadOptions) -> list[str]:
    """Mask fill values and dates without data, and apply --scale and --offset, in place. Returns the units."""
    measurements, descriptions = values[..., :-1], [*map(describe_band, bands)]
    is_optical = np.array([band.is_optical for band in descriptions])
    measurements[(measurements <= MAX_FILL_VALUE) | np.isinf(measurements) | ~measurements.any(2, keepdims=True)] = (
        np.nan
    )
    measurements[..., is_optical] = measurements[..., is_optical] * (options.scale or 1) + (options.offset or 0)
    values[~compute_data_mask(np.isfinite(measurements).transpose(2, 0, 1), bands)] = np.nan
    optical_values = measurements[..., is_optical]
    is_unit = 2 * (optical_values > _MAX_UNIT_REFLECTANCE).sum() < np.isfinite(optical_values).sum()
    reflectance = band_tables.UNIT_REFLECTANCE if is_unit else band_tables.REFLECTANCE
    return [
        reflectance if band.is_reflective else band_tables.DECIBELS if band.is_radar else band_tables.RAW
        for band in descriptions
    ]


def read_labelled_points(options: DataOptions) -> LabelledSet:
    """Return an example for each point of `options.data` that has a label and a valid date."""
    path = Path(options.data_paths[0]).expanduser()
    for flag in ("labels", "val_data", "extra", "after"):
        require(not getattr(options, flag), f"{path} is a table of points, which takes no --{flag.replace('_', '-')}.")
    points, examples = PointTable.read_csv(path, options), []
    require("label" in points.attributes[0], f"{path} has no column of labels. Name it with --label-column.")
    for name, cells, has_data in zip(points.names, points.attributes, points.has_data, strict=True):
        if has_data and not is_missing(cells["label"]):
            split = parse_split_cell(cells["split"], f"{path}, point {name}") if cells.get("split") else None
            examples.append(Example(Source(name, (str(path),)), (cells["label"],), None, split, cells.get("group")))
    require(examples, f"{path} has no point with both a label and valid values.")
    if skipped_count := np.count_nonzero(~points.has_data):
        log.warning(f"{path}: points without a valid date are not used: {skipped_count:,}.")
    return LabelledSet(examples, points=points)


class PointDataset(LinkedDataset):
    """A sample for each labelled point. `table`, `centres`, `widths` and `labels` are those of a `PixelDataset`."""

    sample_noun = "point"

    def __init__(
        self,
        labelled: LabelledSet,
        options: DataOptions,
        cache: ChipCache,
        bands: list[str] | None = None,
        classes: ClassSchema | None = None,
        **_: Any,
    ) -> None:
        """`bands` and `classes` are those of a model to evaluate."""
        points, target_format = labelled.points, ImageClassTargets()
        if bands and bands != points.bands:
            points = PointTable.read_csv(points.path, replace(options, bands=None), bands)
        channels = list_channels(points.bands, SERIES, points.values.shape[1])
        self.classes, index_by_label = target_format.map_labels(labelled, options, [], [], classes)
        # --class-table may drop classes.
        labelled = replace(labelled, examples=[item for item in labelled.examples if item.classes[0] in index_by_label])
        super().__init__(labelled, options, target_format, channels, cache, 0)
        self._points, self._is_evaluation, examples = points, classes is not None, labelled.examples
        row_by_name = {name: row for row, name in enumerate(points.names)}
        self.centres = np.array([row_by_name[example.source.name] for example in examples])
        self.table, self.widths = torch.from_numpy(points.values).flatten(1), np.ones_like(self.centres)
        self.labels = np.array([index_by_label[example.classes[0]] for example in examples])
        self.counts = self.labels[:, None] == np.arange(len(self.classes))

    @cached_property
    def links(self) -> ChipLinks:
        """Points are linked by their `group`, and by having the same coordinates."""
        footprints, crs = [], CRS.from_epsg(4326)
        for row in self.centres:
            grid = Grid(None, Affine.identity(), 1, 1)
            if location := self._points.coordinates[row]:
                grid = Grid(crs, Affine.translation(*location) @ Affine.scale(_POINT_DEGREES, -_POINT_DEGREES), 1, 1)
            footprints.append(locate_block(grid, grid, f"{self._points.path}:{row}"))
        return ChipLinks.from_footprints(footprints, (filter(None, [item.group]) for item in self.labelled.examples))

    def get_predefined_names(self, predefined: PredefinedSplit | None) -> np.ndarray:
        return np.array(predefined.example_splits if predefined else [TRAIN] * len(self.labels), object)

    def get_sample_name(self, index: int) -> str:
        return self.labelled.examples[index].source.name

    def get_spectra(self, indices: np.ndarray) -> torch.Tensor:
        return self.table[self.centres[indices]]

    def compute_fingerprint(self, split: Split) -> str:
        arrays = (np.nan_to_num(self._points.values, nan=MAX_FILL_VALUE), self.centres, self.labels)
        return hashlib.sha256(b"".join(map(np.ndarray.tobytes, arrays)) + "".join(split.names).encode()).hexdigest()[
            :16
        ]

    def compute_input_spec(self, indices: np.ndarray) -> InputSpec:
        values = self._points.values[self.centres[indices], :, :-1].astype(np.float64)
        mean, std = (np.nan_to_num(measure(values, (0, 1))).tolist() for measure in (np.nanmean, np.nanstd))
        return InputSpec(bands=self._points.bands, units=self._points.units, mean=mean, std=std)
