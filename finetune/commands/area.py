"""Measure each class's hectares in a map, and estimate them from reference points."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bimim.cli import run_as_program
from bimim.errors import UserError, format_truncated_list, require, require_positive
from bimim.options import parse
from bimim.utils.files import check_output_path
from finetune.area.class_map import ClassAreas, ClassMap, open_class_map
from finetune.area.estimation import MIN_STRATUM_SIZE, compute_area_limits, compute_stratified_estimates
from finetune.area.reference import ReferenceSample, read_reference
from finetune.area.sampling import REFERENCE_COLUMN, allocate_sample, draw_sample, write_sample
from finetune.area.zones import Zones, measure_areas
from finetune.data.class_schema import read_legend
from finetune.data.class_table import ClassTable
from finetune.data.feature_files import POINT_SUFFIXES
from shards.tables import write_table

log = logging.getLogger("bimim.finetune")
Row = dict[str, Any]
MAX_SAMPLE_SIZE = 100_000
_ESTIMATE_COLUMNS = (
    *("estimated_ha", "ci95_ha", "lower_ha", "upper_ha", "users_accuracy", "users_accuracy_ci95"),
    *("producers_accuracy", "producers_accuracy_ci95", "overall_accuracy", "overall_accuracy_ci95"),
)


@dataclass(kw_only=True)
class AreaOptions:
    """MAP is a raster of class codes. Counting its pixels inherits its errors, which --reference corrects."""

    map: str = ""
    out: str | None = None
    """The table, as .csv. With --sample, the points, as .gpkg, .geojson or .csv."""
    sample: int | None = None
    """Draw this many random points, stratified by the map's classes, to be labelled."""
    seed: int = 0
    """The seed of --sample."""
    reference: str | None = None
    """The labelled points of a random sample, as a vector file or a CSV with longitude and latitude."""
    label_column: str | None = None
    """The attribute of --reference that holds the class: `reference` by default."""
    class_table: str | None = None
    """The table that merged, renamed or dropped classes in training, if --reference has the original classes."""
    label_layer: str | None = None
    """The layer of --reference, if it has several."""
    classes: str | None = None
    """A file of class names, for a map that has none or that lacks a class of --reference."""
    zones: str | None = None
    """Polygons, each of which gets its own rows."""
    zone_column: str | None = None
    """The attribute that names a zone. Polygons with one name form one zone."""
    zone_layer: str | None = None
    """The layer of --zones, if it has several."""
    overwrite: bool = False
    """Replace --out if it exists."""

    def __post_init__(self) -> None:
        require_positive(self, "sample")
        require(self.seed >= 0, "--seed must not be negative.")
        require((self.sample or 0) <= MAX_SAMPLE_SIZE, f"--sample must be at most {MAX_SAMPLE_SIZE:,}.")
        require(not (self.sample and (self.reference or self.zones)), "--sample takes neither --reference nor --zones.")
        require(self.out or not self.sample, "--sample needs a file for its points, such as --out sample.gpkg.")


def estimate_area(options: AreaOptions) -> list[Row]:
    """Return a row for each class, or for each zone and class. `options.out` gets them, or else the sample."""
    out, inputs = None, [options.map, options.reference, options.zones, options.classes]
    if options.out:
        suffixes = POINT_SUFFIXES if options.sample else [".csv"]
        out = check_output_path(options.out, inputs, suffixes=suffixes, allow_directory=False)
        require(options.overwrite or not out.exists(), f"{out} exists. Pass --overwrite, or choose another --out.")
    with open_class_map(options.map) as class_map:
        zones = (
            Zones(Path(options.zones), options.zone_column, options.zone_layer, class_map) if options.zones else None
        )
        areas, areas_by_zone = measure_areas(class_map, zones)
        if options.classes:
            class_map.names = read_legend(Path(options.classes)).assign_codes(areas.pixel_counts)
        if out and options.sample:
            sizes = allocate_sample(areas, options.sample)
            write_sample(out, draw_sample(class_map, sizes, options.seed), class_map)
            log.info(f"{out}: enter each point's class in `{REFERENCE_COLUMN}`, then pass the file as --reference.")
            return [row | {"sample_count": sizes.get(row["code"], 0)} for row in _build_rows(class_map, areas, areas)]
        sample = None
        if options.reference:
            table = ClassTable.read_csv(options.class_table) if options.class_table else None
            path = Path(options.reference)
            sample = read_reference(path, options.label_column, options.label_layer, class_map, table)
            _check_strata(sample, areas, class_map, options.reference)
        rows = _build_zone_rows(class_map, areas, areas_by_zone, zones, sample) if zones else None
        rows = rows or _build_rows(class_map, areas, areas, sample)
    if out:
        write_table(out, [*rows[0]], [[*map(_round_value, row.values())] for row in rows])
    return rows


def _check_strata(sample: ReferenceSample, areas: ClassAreas, class_map: ClassMap, source_name: str) -> None:
    if codes := _list_undersampled_codes(sample.mapped_codes, areas):
        raise UserError(
            f"{source_name} has fewer than {MIN_STRATUM_SIZE} labelled points where {class_map.name} has "
            f"{format_truncated_list(class_map.names.get(code, code) for code in codes)}. Every mapped class needs "
            "them: draw the points with --sample."
        )


def _list_undersampled_codes(mapped_codes: np.ndarray, areas: ClassAreas) -> list[int]:
    counts = areas.pixel_counts
    return [code for code in sorted(counts) if (mapped_codes == code).sum() < min(MIN_STRATUM_SIZE, counts[code])]


def _build_zone_rows(
    class_map: ClassMap, areas: ClassAreas, by_zone: dict[str, ClassAreas], zones: Zones, sample: ReferenceSample | None
) -> list[Row]:
    """Each zone is estimated from its own points. Those of one class are still a random sample of that class."""
    members, rows = zones.find_members(sample.coordinates) if sample else {}, list[Row]()
    for name, zone_areas in by_zone.items():
        zone_rows = _build_rows(class_map, areas, zone_areas, sample, members.get(name))
        rows += [{"zone": name} | row for row in zone_rows]
    if sample and (names := dict.fromkeys(row["zone"] for row in rows if row["estimated_ha"] is None)):
        log.warning(f"These zones have too few points for an estimate: {format_truncated_list(names)}.")
    return rows


def _build_rows(
    class_map: ClassMap,
    map_areas: ClassAreas,
    areas: ClassAreas,
    sample: ReferenceSample | None = None,
    point_indices: list[int] | None = None,
) -> list[Row]:
    """Return the rows of the map, or of a zone with `areas` and the points `point_indices`. None is undefined."""
    codes = sorted({*map_areas.hectares, *class_map.names, *(sample.reference_codes.tolist() if sample else ())})
    hectares = np.array([areas.hectares.get(code, 0.0) for code in codes])
    columns = {"class": [class_map.names.get(code, str(code)) for code in codes], "code": codes, "mapped_ha": hectares}
    if sample:
        pairs = np.array([sample.mapped_codes, sample.reference_codes])
        pairs, counts = pairs if point_indices is None else pairs[:, point_indices], np.zeros((len(codes),) * 2, int)
        np.add.at(counts, tuple(np.searchsorted(codes, pairs)), 1)
        values: Any = np.full((len(_ESTIMATE_COLUMNS), len(codes)), np.nan)
        if hectares.any() and not _list_undersampled_codes(pairs[0], areas):
            area, *accuracies = compute_stratified_estimates(counts, hectares)
            percentages = (100 * value for accuracy in accuracies for value in accuracy)
            values = np.broadcast_arrays(*area, *compute_area_limits(counts, hectares), *percentages)
        columns |= dict(zip(_ESTIMATE_COLUMNS, values, strict=True)) | {"sample_count": counts.sum(1)}
    table = zip(*(np.array(column, object).tolist() for column in columns.values()), strict=True)
    return [
        {name: value if value == value else None for name, value in zip(columns, row, strict=True)} for row in table
    ]


def _round_value(value: Any) -> Any:
    return round(value, 4) if isinstance(value, float) else value


def _format_row(row: Row) -> str:
    text = f"{row['zone']}, " if "zone" in row else ""
    text += f"{row['class']}: {row['mapped_ha']:,.2f} ha mapped"
    if row.get("estimated_ha") is not None:
        text += f", {row['estimated_ha']:,.2f} ha estimated ({row['lower_ha']:,.2f} to {row['upper_ha']:,.2f})"
    return text + (f", {row['sample_count']} points" if "sample_count" in row else "")


def main(arguments: Sequence[str]) -> None:
    print("\n".join(map(_format_row, estimate_area(parse(AreaOptions, arguments, "area", positional=["map"])))))


if __name__ == "__main__":
    run_as_program(main)
