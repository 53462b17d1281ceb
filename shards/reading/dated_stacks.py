"""Splits one file or array that holds several dates into a `Source` for each date."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from bimim.bands import BandList, parse_bands
from bimim.dates import MAX_DATES, parse_date
from bimim.errors import UserError, format_truncated_list, import_extra, require
from shards.reading.band_names import find_band_tokens
from shards.reading.in_memory import InMemoryRaster, build_array_source
from shards.reading.raster import open_raster
from shards.reading.source import Source

_SECONDS_BY_UNIT = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1, "millisecond": 1e-3, "nanosecond": 1e-9}
_TIME_UNITS = re.compile(rf"({'|'.join(_SECONDS_BY_UNIT)})s? since (\d{{4}})-(\d\d?)-(\d\d?)(?:[ T](\d\d:\d\d:\d\d))?")


def split_dated_stack(source: Source, dates: Sequence[date], file_bands: BandList | None) -> list[Source]:
    """Return a source for each date in the layers of `source`, or [] if they do not have several.

    The dates come from the layers' names or from a NetCDF time axis. Otherwise the k-th layer of each band has the
    date `dates[k]`, and `file_bands` names the bands of one date if the file does not.
    """
    if source.band_tokens or source.raster:
        return []
    with open_raster(source.files[0], source.name) as dataset:
        labels = [label or "" for label in dataset.descriptions]
        layer_dates = [parse_date(label) or _read_time(dataset, number) for number, label in enumerate(labels, 1)]
    if len({*layer_dates} - {None}) < 2:
        if not dates:
            return []
        labels = parse_bands(file_bands) * len(dates) if file_bands and not all(labels) else labels
        require(
            all(labels) and len(labels) == len(layer_dates),
            f"{source.name} has {len(layer_dates)} layers without names. Name the bands of one date with --file-bands, "
            f"so that they and the {len(dates)} --dates give that many layers.",
        )
        layer_dates = [*_assign_dates(labels, dates, source.name)]
    layers = defaultdict(list)
    for number, (label, layer_date) in enumerate(zip(labels, layer_dates, strict=True), 1):
        if layer_date:
            layers[layer_date].append((number, label))
    members = []
    for layer_date, entries in layers.items():
        tokens = Counter(tokens[-1].lower() for _, label in entries if (tokens := find_band_tokens(label)))
        require(tokens, f"The layers of {source.name} for {layer_date} name no band. Name them like B04_{layer_date}.")
        require(
            max(tokens.values()) == 1,
            f"{source.name} has the date {layer_date} more than once, in the layers "
            f"{format_truncated_list(label for _, label in entries)}. Mosaic or remove the duplicates.",
        )
        members.append(replace(source, name=f"{source.name} ({layer_date})", date=layer_date, layers=tuple(entries)))
    return members


def _assign_dates(labels: list[str], dates: Sequence[date], source_name: str) -> list[date]:
    occurrences, indices = Counter[str](), []
    for label in labels:
        key = next(reversed(find_band_tokens(label)), None) or re.sub(r"^\d+_|_\d+$", "", label)
        indices.append(occurrences[key])
        occurrences[key] += 1
    for key, count in occurrences.items():
        require(count == len(dates), f"{source_name} has {count} layers of {key}, but --dates has {len(dates)} dates.")
    return [dates[index] for index in indices]


def _read_time(dataset: Any, number: int) -> date | None:
    """Return the CF time coordinate of the layer `number` of a NetCDF file."""
    tags = dataset.tags(number)
    for key in [key for key in tags if key.startswith("NETCDF_DIM_")]:
        units_key = f"{key.removeprefix('NETCDF_DIM_')}#units"
        if match := _TIME_UNITS.match(tags.get(units_key) or dataset.tags().get(units_key, "")):
            origin = np.datetime64(f"{match[2]}-{match[3]:0>2}-{match[4]:0>2}T{match[5] or '00:00:00'}")
            offset = np.timedelta64(round(float(tags[key]) * _SECONDS_BY_UNIT[match[1]]), "s")
            return parse_date(str(origin + offset))
    return None


def find_time_dimension(array: Any) -> str | None:
    """Return the dimension of an xarray object that has several datetime values."""
    sizes = getattr(array, "sizes", {})
    return next((name for name, size in sizes.items() if size > 1 and array[name].dtype.kind == "M"), None)


def split_dated_array(array: Any, bands: BandList | None = None, name: str = "array") -> Source:
    """Return the series in an xarray object with a time dimension. `bands` names the layers of one date."""
    dimension = find_time_dimension(array)
    require(dimension, f"{name} has no dimension of datetime values. Assign one with .assign_coords(time=...).")
    dates, members = array[dimension].values.astype("datetime64[D]").tolist(), []
    require(None not in dates, f"{name} has a missing value in its {dimension} coordinate. Drop that step.")
    require(len(dates) <= MAX_DATES, f"{name} has {len(dates):,} dates, and the limit is {MAX_DATES}. Select fewer.")
    for index, value in enumerate(dates):
        member = build_array_source(array.isel({dimension: index}, drop=True), bands)
        preset = None if isinstance(member.raster, InMemoryRaster) and member.raster.has_band_names else member.preset
        members.append(replace(member, name=f"{name} ({dimension} {index})", date=value, preset=preset))
    return replace(members[0], name=name, date=None, members=tuple(members))


def open_zarr_series(path: Path, bands: BandList | None) -> Source:
    """Read the Zarr store at `path` into memory."""
    xarray, _ = (import_extra(module, "xarray") for module in ("xarray", "zarr"))
    try:
        source = split_dated_array(xarray.open_zarr(path, chunks=None, consolidated=False), bands, path.name)
    except (OSError, KeyError) as error:
        raise UserError(f"{path} cannot be read as Zarr ({error}). Write it again with xarray's to_zarr.") from None
    statuses = [file.stat() for file in path.rglob("*")]
    size, modification_time = sum(item.st_size for item in statuses), max(item.st_mtime for item in statuses)
    return replace(source, files=(str(path.absolute()),), size=size, modification_time=modification_time)
