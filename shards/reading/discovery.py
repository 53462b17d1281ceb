"""Turns the user's paths into a `Source` for each scene, with its cloud file and the second source of --extra."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path

from bimim.errors import UserError, require
from shards.reading.area_selection import select_area
from shards.reading.catalogues import find_catalogue, read_catalogue
from shards.reading.cloud_masks import CLOUD_SUFFIX, select_cloud_layer
from shards.reading.file_discovery import Listing, find_file_sources, find_single_raster
from shards.reading.options import DateOptions, ReadOptions, SelectionOptions
from shards.reading.pairing import match_sources
from shards.reading.source import RASTER_SUFFIXES, Source, get_stem


def find_scenes(paths: Sequence[str | Path | Source], options: ReadOptions) -> list[Source]:
    """Return the sources under `paths` that `options` select, each with its second source if `options.extra` is set."""
    return attach_extras(select_area(list_sources(paths, options).sources, options), options)


def list_sources(paths: Sequence[str | Path | Source], options: ReadOptions) -> Listing:
    """As `find_sources`. A path may also be STAC, whose items that match `options` are listed."""
    selection = options if isinstance(options, SelectionOptions) else None
    items, other_paths = list[Source](), []
    for path in paths:
        if not isinstance(path, Source) and is_stac(str(path)):
            items += import_module("shards.reading.stac_search").find_stac_sources(
                str(path), selection or SelectionOptions()
            )
        else:
            other_paths.append(path)
    if selection and not items:
        check_stac_options(selection)
    return find_sources([*items, *other_paths], may_be_stacks=bool(options.file_bands))


def check_stac_options(options: SelectionOptions) -> None:
    """Reject the options that select STAC items, since the input has none."""
    problem = "is for STAC, but no input is an item, a catalogue or an API. Leave it out."
    require(not options.collection, f"--collection {problem}")
    require(options.max_cloud is None or options.FILTERS_CHIPS_BY_CLOUD, f"--max-cloud {problem}")
    is_series = isinstance(options, DateOptions) and options.time_series
    require(is_series or not options.dates, "--dates is for STAC, or for a stack that is read with --time-series.")


def is_stac(path: str) -> bool:
    """The STAC reader is imported only for a path that may need it."""
    if "://" not in path and not path.lower().endswith("json"):
        return False
    return import_module("shards.reading.stac_search").is_stac_location(path)


def find_sources(paths: Sequence[str | Path | Source], *, may_be_stacks: bool = False, labels: bool = False) -> Listing:
    """Find every scene under `paths`, in an order that depends on their names only.

    Args:
        paths: Files, directories, archives, CSV catalogues or URLs. A `Source` is passed through.
        may_be_stacks: Open files that are named like single bands, in case they hold several. With few directories
            this is cheap, and is always done.
        labels: Treat every raster as a separate source, whatever its name.
    """
    if len(paths) == 1 and not isinstance(paths[0], Source) and (source := find_single_raster(str(paths[0]))):
        return Listing([source])
    listing = Listing([path for path in paths if isinstance(path, Source)])
    locations = [str(path) for path in paths if not isinstance(path, Source)]
    file_paths = []
    for path in locations:
        if "://" not in path and (catalogue := find_catalogue(Path(path).expanduser())):
            listing.sources += read_catalogue(catalogue)
        else:
            file_paths.append(path)
    files = find_file_sources(file_paths, may_be_stacks, labels)
    listing = Listing(listing.sources + files.sources, files.ignored_count)
    require(listing.sources, f"{', '.join(locations)} holds only quality, preview or label layers.")
    unique_sources = {source.raster or source.files: source for source in listing.sources}
    listing.sources = sorted(unique_sources.values(), key=lambda source: (source.name, source.files))
    return listing


def get_directory_class(source: Source) -> str:
    """Return the class of a chip in a dataset that has one directory per class."""
    if directories := source.name.split("/")[1:-1]:
        return directories[-1]
    raise UserError(
        f"{source.name} has no label. Put images in a directory for each class, or in images/ beside labels/, "
        "or give the labels with --labels."
    )


def attach_cloud_files(sources: list[Source], paths: Sequence[str | Path | Source]) -> list[Source]:
    """Give each stack that `paths` names or lists its cloud file, such as `scene_SCL.tif` beside `scene.tif`.

    `find_sources` does so for the directories that it walks.
    """
    if all(isinstance(path, Source) or os.path.isdir(path) for path in paths):
        return sources
    list_cloud_files = cache(_list_cloud_files)

    def attach_cloud_file(source: Source) -> Source:
        if source.cloud_file or source.band_tokens or source.preset or source.members or source.stac:
            return source
        directory, name = os.path.split(source.files[0])
        candidates = list_cloud_files(directory).get(name.rpartition(".")[0])
        return replace(source, cloud_file=select_cloud_layer(candidates)) if candidates else source

    return [*map(attach_cloud_file, sources)]


def _list_cloud_files(directory: str) -> dict[str, dict[str, str]]:
    """Return the cloud layers' names by path, for each stem that a cloud file's name begins with."""
    files: dict[str, dict[str, str]] = defaultdict(dict)
    with suppress(OSError):  # an archive or a URL
        for name in os.listdir(directory):
            if name.lower().endswith(RASTER_SUFFIXES) and (match := CLOUD_SUFFIX.search(stem := get_stem(name))):
                files[stem[: match.start()]][f"{directory}/{name}"] = match[0]
    return files


def attach_extras(sources: list[Source], options: ReadOptions) -> list[Source]:
    """Give each source the scene of `options.extra` that matches its name, or else its extent.

    Files of --extra that are among `sources` are removed from them.
    """
    if not options.extra or all(source.extra for source in sources):
        return sources
    extras = list_sources([options.extra], ReadOptions(file_bands=options.extra_bands)).sources
    extra_files = {extra.files for extra in extras}
    sources = [source for source in sources if source.files not in extra_files]
    require(sources, f"--extra {options.extra} is the imagery itself. It must be a second source.")

    def attach_extra(source: Source, extra: Source) -> Source:
        modification_time = max(source.modification_time, extra.modification_time)
        return replace(source, extra=extra, size=source.size + extra.size, modification_time=modification_time)

    return [*map(attach_extra, sources, match_sources(sources, extras, options.extra))]
