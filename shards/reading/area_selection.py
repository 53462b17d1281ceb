"""Keeps the sources that overlap the area of interest, and limits each to it."""

import logging
from dataclasses import replace

from bimim.errors import UserError, require
from shards.reading.area import Area, read_area
from shards.reading.options import ReadOptions, SelectionOptions
from shards.reading.raster import CorruptRasterError
from shards.reading.source import MAX_UNCUT_SIZE, Source, attach_extents, read_source_grid

log = logging.getLogger("bimim.shards")


def select_area(sources: list[Source], options: ReadOptions) -> list[Source]:
    """Return those of `sources` that have a pixel in `options.aoi`, with their `area` set. Only headers are read."""
    if not isinstance(options, SelectionOptions) or options.aoi is None:
        return sources
    area = read_area(options.aoi)
    sources = attach_extents(sources) if all(source.stac for source in sources) else sources
    selected = [attach_area(source, area) for source in sources if source.area or _overlaps_area(source, area)]
    if not selected:
        extent = ",".join(f"{bound:.4f}" for bound in read_source_grid(sources[0]).compute_bounds("EPSG:4326"))
        raise UserError(
            f"{area.name} contains no pixel of the imagery. {sources[0].name} covers {extent} (W,S,E,N). Check the "
            "area, and that longitude comes before latitude."
        )
    if len(selected) < len(sources):
        log.info(f"{len(selected):,} of {len(sources):,} scenes overlap {area.name}.")
    return selected


def restore_whole_chip(source: Source) -> Source:
    """Return `source` without its area if it is a chip, since a chip's label or vector describes all of it."""
    if not source.area:
        return source
    grid = read_source_grid(source)
    return attach_area(source, None) if max(grid.height, grid.width) <= MAX_UNCUT_SIZE else source


def _overlaps_area(source: Source, area: Area) -> bool:
    require(not source.raster, "--aoi is for files. Crop the array instead, for example with .sel().")
    try:
        grid = read_source_grid(source)
    except CorruptRasterError:  # it fails again when it is read, and is reported there
        return True
    require(grid.is_georeferenced, f"{source.name} has no georeferencing, so {area.name} cannot be located on it.")
    # The first file may have 60 m pixels, whose centres can miss an area that has pixels of 10 m.
    factor = 1 / 6 if source.band_tokens else 1
    return area.project_onto_grid(grid.scale_pixels(factor)).find_window() is not None


def attach_area(source: Source, area: Area | None) -> Source:
    members, parts = (tuple(attach_area(child, area) for child in group) for group in (source.members, source.parts))
    return replace(source, area=area, members=members, parts=parts)
