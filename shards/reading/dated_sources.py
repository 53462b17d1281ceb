"""Joins the dates of one footprint into one `Source`: a time series, or a pair for change detection.

The result is the `Source` of the date whose grid all are read on, with every date in `members`.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from bimim.dates import DATE_PATTERN, MAX_DATES, parse_date
from bimim.errors import UserError, format_truncated_list, require
from shards.reading.area_selection import attach_area, select_area
from shards.reading.dated_stacks import open_zarr_series, split_dated_stack
from shards.reading.discovery import attach_cloud_files, is_stac, list_sources
from shards.reading.grid import check_alignment
from shards.reading.mosaic_sources import group_adjacent_scenes, join_parts, merge_scenes
from shards.reading.options import DateOptions
from shards.reading.pairing import match_sources
from shards.reading.raster import get_file_name
from shards.reading.source import Source, read_source_grid

log = logging.getLogger("bimim.shards")
# The tokens of a product's name that differ between the dates of one tile: platform, baseline, orbit, tier, suffix.
_VARYING_TOKEN = re.compile(
    r"(?i)(?<![a-z0-9])(?:s[12][a-d]|l[coet]0\d|n\d{4}|r\d{3}|rt|t[12])(?![a-z0-9])|\.(?:tiff?|jp2|nc|safe|zip|tar)$"
)


def find_series(
    paths: Sequence[str | Path | Source], options: DateOptions, excluded_files: Collection[str] = ()
) -> list[Source]:
    """Return a source for each footprint under `paths`, whose `members` are in chronological order."""
    paths = [
        open_zarr_series(Path(path).expanduser(), options.file_bands) if _is_zarr(path) else path  # type: ignore[arg-type]
        for path in paths
    ]
    sources = attach_cloud_files(list_sources(paths, options).sources, paths)
    items = [source for source in sources if source.stac]
    sources = [source for source in sources if not source.stac]
    series, undated_names, scenes_by_directory = [], [], defaultdict(list)
    for source in (source for source in sources if source.files[0] not in excluded_files):
        if members := source.members or split_dated_stack(source, options.parse_dates(), options.file_bands):
            series.append(replace(source, members=_sort_dates(source.name, members)))
        elif scene_date := find_source_date(source):
            scenes_by_directory[_split_name(source.name)[0]].append(replace(source, date=scene_date))
        else:
            undated_names.append(source.name)
    require(
        not undated_names,
        f"There is no acquisition date in the name of {format_truncated_list(undated_names)}. Put one such as "
        "2020-06-04 in the name of each file, directory or layer, or list a stack's dates with --dates.",
    )
    for directory, scenes in scenes_by_directory.items():
        groups = defaultdict(list)
        for scene in scenes:
            groups[_split_name(scene.name)[1]].append(scene)
        if len(groups) > 1 and min(map(len, groups.values())) > 1:
            series += [_join_series(f"{directory}/{key}".strip("/"), group) for key, group in groups.items()]
        else:  # the names differ in more than the date, as with a scene counter
            series.append(_join_series(directory or next(iter(groups)) or "series", scenes))
    if items:
        series += _join_items(select_area(items, options), options)
    return sorted(series, key=lambda source: source.name)


def attach_after(sources: list[Source], options: DateOptions) -> list[Source]:
    """Pair each of `sources` with the scene of `options.after` that matches its name, or else its extent."""
    paths = [options.after or ""]
    is_search = isinstance(options.after, str) and is_stac(options.after)
    options = replace(options, dates=options.after_dates)
    options = options if is_search else replace(options, collection=None, max_cloud=None)
    scenes = attach_cloud_files(list_sources(paths, options).sources, paths)
    if is_search or sources[0].parts:
        scenes = merge_scenes(select_area(scenes, options), options, is_single=len(sources) == 1)
    if is_search and (shared := _list_item_names(sources) & _list_item_names(scenes)):
        raise UserError(
            f"Both dates have the items {format_truncated_list(sorted(shared))}. Select two separate periods with "
            "--dates and --after-dates."
        )
    after_files = {scene.files for scene in scenes}
    sources = [source for source in sources if source.files not in after_files] or sources
    return [*map(join_pair, sources, match_sources(sources, scenes, str(options.after)))]


def _list_item_names(sources: list[Source]) -> set[str]:
    return {part.name for source in sources for part in source.parts or [source] if part.stac}


def join_pair(before: Source, after: Source) -> Source:
    """Return `before` with both dates as `members`. If both names have a date, the earlier one is first."""
    check_alignment(read_source_grid(after), after.name, read_source_grid(before), before.name)
    members: tuple[Source, ...] = (before, after)
    before_date, after_date = find_source_date(before), find_source_date(after)
    if before_date and after_date and after_date < before_date:
        log.info(f"{after.name} is earlier than {before.name}, so it is taken as the first date.")
        members = after, before
    members = tuple(attach_area(member, before.area) for member in members)
    return _join_members(replace(members[0], name=before.name), members)


def find_source_date(source: Source) -> date | None:
    """Return the date of the STAC item, or in the first file's name, or in the innermost directory's that has one."""
    if source.stac:
        return source.stac.date
    names = [get_file_name(source.files[0]), *reversed(source.name.split("/")), source.name]
    return next(filter(None, map(parse_date, names)), None)


def _is_zarr(path: object) -> bool:
    return isinstance(path, str | Path) and Path(path).suffix.lower() == ".zarr" and Path(path).expanduser().is_dir()


def _split_name(name: str) -> tuple[str, str]:
    """Return the directory of `name` above its first date, and the rest without the tokens that vary by date."""
    root, _, relative_name = name.partition("/")
    if not DATE_PATTERN.search(relative_name):
        root, relative_name = "", name
    match = DATE_PATTERN.search(relative_name)
    end = relative_name.rfind("/", 0, match.start() if match else None) + 1
    key = _VARYING_TOKEN.sub("", DATE_PATTERN.sub("", relative_name[end:]))
    directories = [part for part in (root, *relative_name[:end].split("/")) if part and not parse_date(part)]
    return "/".join(directories), re.sub(r"[_./ -]{2,}|/", "_", key).strip("_.- ")


def _sort_dates(name: str, members: Sequence[Source]) -> tuple[Source, ...]:
    for value, count in Counter(member.date for member in members).items():
        names = format_truncated_list(member.name for member in members if member.date == value)
        require(
            count == 1,
            f"{names} have the same date, {value}. Remove or mosaic the duplicates, or put each footprint's dates in "
            "a directory of its own.",
        )
    require(len(members) > 1, f"{members[0].name} is the only date of its footprint. A time series needs two or more.")
    require(len(members) <= MAX_DATES, f"{name} has {len(members):,} dates, and the limit is {MAX_DATES}. Give fewer.")
    return tuple(sorted(members, key=lambda member: str(member.date)))


def _join_series(name: str, scenes: list[Source]) -> Source:
    """The reference is the earliest date of the most frequent extent, or of the largest if several are as frequent."""
    members = _sort_dates(name, scenes)
    grids = [*map(read_source_grid, members)]
    extents = [(grid.crs_name, *(f"{bound:.9g}" for bound in grid.compute_bounds())) for grid in grids]
    counts = Counter(extents)
    index = max(range(len(grids)), key=lambda index: (counts[extents[index]], grids[index].height * grids[index].width))
    for member, grid, extent in zip(members, grids, extents, strict=True):
        if extent != extents[index]:
            check_alignment(grid, member.name, grids[index], members[index].name)
    return _join_members(replace(members[index], name=name), members)


def _join_items(items: list[Source], options: DateOptions) -> list[Source]:
    """Return a series for each group of adjacent STAC `items`. The items of one date are a mosaic."""
    groups, series = group_adjacent_scenes(items, is_single=options.aoi is not None), []
    for index, group in enumerate(groups, 1):
        whole, members = join_parts(f"series-{index}" if len(groups) > 1 else "series", group), []
        for day in {*map(find_source_date, group)}:
            member = join_parts(str(day), [item for item in group if find_source_date(item) == day])
            members.append(replace(member, date=day, name=f"{whole.name}/{day}"))
        reference = next(member for member in members if member.date == find_source_date(whole))
        reference = replace(reference, name=whole.name, parts=(), extent=whole.extent)
        series.append(_join_members(reference, _sort_dates(whole.name, members)))
    return series


def _join_members(reference: Source, members: tuple[Source, ...]) -> Source:
    size, modification_time = sum(item.size for item in members), max(item.modification_time for item in members)
    return replace(reference, members=members, size=size, modification_time=modification_time)
