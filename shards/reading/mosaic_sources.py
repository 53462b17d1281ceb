"""Joins several scenes into one `Source`, whose `parts` are in the order in which `MosaicScene` prefers them."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import date

import numpy as np
from rasterio.windows import union

from bimim.errors import format_truncated_list, import_extra, require
from shards.reading.options import SelectionOptions
from shards.reading.source import Source, attach_extents, read_source_grid

log = logging.getLogger("bimim.shards")
MAX_PARTS, _MIN_COVERAGE, _ADJACENT_DEGREES = 1000, 0.02, 1e-4


def merge_scenes(sources: list[Source], options: SelectionOptions, is_single: bool = False) -> list[Source]:
    """Return a mosaic for each group of adjacent `sources` if `options.mosaic` or its default says so.

    `is_single` says that the result must be one scene, such as for one map. All groups are then one mosaic.
    """
    is_default = any(source.stac for source in sources) or (is_single and options.aoi is not None)
    if len(sources) == 1 or not (is_default if options.mosaic is None else options.mosaic):
        return sources
    groups, mosaics = group_adjacent_scenes(sources, is_single), []
    for index, group in enumerate(groups, 1):
        mosaics.append(join_parts(f"mosaic-{index}" if len(groups) > 1 else "mosaic", group) if group[1:] else group[0])
        if names := format_truncated_list(part.name for part in mosaics[-1].parts):
            log.info(f"Each pixel of the {mosaics[-1].name} is the first clear one of {names}.")
    if names := format_truncated_list(source.name for source in sources if _has_unmarked_cloud(source)):
        log.warning(f"These items have cloud but no cloud layer, so all their pixels count as clear: {names}.")
    return mosaics


def _has_unmarked_cloud(source: Source) -> bool:
    return bool(source.stac and source.stac.cloud_fraction and not source.cloud_file)


def group_adjacent_scenes(sources: list[Source], is_single: bool) -> list[list[Source]]:
    """Return the groups of `sources` whose bounds overlap or touch, or with `is_single` one group. `extent` is set."""
    require(
        len(sources) <= MAX_PARTS,
        f"A mosaic has up to {MAX_PARTS:,} scenes, not {len(sources):,}. Select fewer, or pass --mosaic false.",
    )
    require(not any(source.raster for source in sources), "Only files can be mosaicked. Merge the arrays first.")
    sources = attach_extents(sources)
    for source in sources:
        require(read_source_grid(source).is_georeferenced, f"{source.name} has no georeferencing for a mosaic.")
    if is_single:
        return [sources]
    from scipy.sparse.csgraph import connected_components

    west, south, east, north = np.array([read_source_grid(item).compute_bounds("EPSG:4326") for item in sources]).T
    reaches = (west - west[:, None]) % 360 <= (east - west)[:, None] % 360 + _ADJACENT_DEGREES
    reaches &= np.maximum(south, south[:, None]) <= np.minimum(north, north[:, None]) + _ADJACENT_DEGREES
    groups = defaultdict(list)
    for source, label in zip(sources, connected_components(reaches, directed=False)[1], strict=True):
        groups[label].append(source)
    return [*groups.values()]


def join_parts(name: str, sources: list[Source]) -> Source:
    """Return the mosaic of `sources`. It has the pixels of the first part in the most frequent CRS."""
    crs_counts = Counter(read_source_grid(source).crs_name for source in sources)
    date_ranks = _rank_dates(sources)

    def get_crs_rank(source: Source) -> tuple[int, str]:
        return -crs_counts[crs_name := read_source_grid(source).crs_name], str(crs_name)

    parts = sorted(sources, key=lambda part: (date_ranks[_get_date(part)], get_crs_rank(part), part.name))
    reference, grids = min(parts, key=get_crs_rank), [*map(read_source_grid, parts)]
    reference_grid = read_source_grid(reference)
    windows = [reference_grid.locate_grid(grid) for grid in grids]
    extent = reference_grid.crop_to_window(union(*windows))
    require(
        sum(window.width * window.height for window in windows) >= _MIN_COVERAGE * extent.width * extent.height,
        f"{format_truncated_list(part.name for part in parts)} lie too far apart for one mosaic. Select a region with "
        "--aoi, or pass --mosaic false and a directory as --out.",
    )
    size, modification_time = sum(part.size for part in parts), max(part.modification_time for part in parts)
    return replace(
        reference, name=name, parts=tuple(parts), extent=extent, size=size, modification_time=modification_time
    )


def _get_date(source: Source) -> date | None:
    return source.stac.date if source.stac else None


def _rank_dates(sources: list[Source]) -> dict[date | None, int]:
    """Rank by the expected cloud-free area, then the latest first. Whole dates are ranked, since seams lie between."""
    items_by_date = defaultdict(list)
    for source in sources:
        if source.stac:
            items_by_date[source.stac.date].append(source.stac)
    areas = dict.fromkeys(items_by_date, 1.0)
    if len(areas) > 1 and all(item.footprint is not None for items in items_by_date.values() for item in items):
        shapely = import_extra("shapely", "stac")
        areas = {day: shapely.union_all([item.footprint for item in items_by_date[day]]).area for day in areas}

    def compute_priority(day: date) -> tuple[float, date]:
        coverage = round(areas[day] / (max(areas.values()) or 1), 2)
        return coverage * (1 - float(np.mean([item.cloud_fraction for item in items_by_date[day]]))), day

    return {day: rank for rank, day in enumerate([None, *sorted(items_by_date, key=compute_priority, reverse=True)])}
