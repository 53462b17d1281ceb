"""Lists the files that an index covers, and selects among the directories of modalities."""

import fnmatch
import glob
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from braceexpand import braceexpand

from bimim.bands import BandList, describe_band, parse_bands
from bimim.errors import UserError, format_truncated_list, require
from bimim.utils.http import redact_url
from shards.indexing.files import FileStore
from shards.indexing.options import IndexOptions

log = logging.getLogger("bimim.shards")
FILE_SUFFIXES = (".tar", ".zarr.zip", ".parquet")
_COMPRESSED_TAR = re.compile(r"\.(tar\.\w{2,4}|tgz)$")
# The directories of SSL4EO-S12 and TerraMesh, in order of preference.
_OPTICAL_MODALITIES, _RADAR_MODALITIES = ("S2L2A", "S2L1C"), ("S1GRD", "S1RTC")
KNOWN_MODALITIES = (*_OPTICAL_MODALITIES, *_RADAR_MODALITIES, "S2RGB", "DEM", "NDVI", "LULC")


def expand_pattern(source: str) -> list[str]:
    """Expand braces, `::` lists and `${NAME}` variables as webdataset does."""
    if not re.search(r"\{|::", source) or os.path.exists(source):
        return [source]
    try:
        if not re.search(r"\$\{|::", source):
            return [*braceexpand(source)]
        from webdataset.shardlists import expand_urls  # it calls `braceexpand` too, but imports torch

        return expand_urls(source)
    except (ValueError, AssertionError) as error:
        raise UserError(f"{redact_url(source)} is not a valid brace pattern: {error}.") from None


def get_file_name(url: str) -> str:
    return redact_url(url).rpartition("/")[2]


def get_directory(url: str) -> str:
    return redact_url(url).rpartition("/")[0]


def is_file_pattern(location: str) -> bool:
    """Return whether `location` names files by its form alone, and so is not a directory."""
    name = get_file_name(location)
    return name.endswith(FILE_SUFFIXES) or "*" in name or bool(_COMPRESSED_TAR.search(name))


def list_data_files(location: str, store: FileStore) -> list[str]:
    """Return the files at `location`: a file, a directory or a name with `*`. Local paths become absolute."""
    location = location.removeprefix("file://")
    if "://" not in location:
        location = os.path.abspath(os.path.expanduser(location))
    if "*" in (name := get_file_name(location)):
        paths = [path for path in _walk_directory(get_directory(location), store) if fnmatch.fnmatch(path, f"*/{name}")]
        paths = [path for path in paths if get_directory(path) == get_directory(location)]
    else:
        paths = [location] if is_file_pattern(location) else [*_walk_directory(location, store)]
    # Parquet files beside tars, and Major TOM's metadata.parquet, describe samples and hold none.
    for suffixes in (FILE_SUFFIXES[:2], FILE_SUFFIXES[2]):
        if urls := [path for path in paths if get_file_name(path).endswith(suffixes) and not _is_metadata(path)]:
            return sorted(urls)
    if compressed := next((path for path in paths if _COMPRESSED_TAR.search(get_file_name(path))), None):
        raise UserError(
            f"{redact_url(compressed)} is compressed as a whole, so its members cannot be read in place. Decompress "
            "it to a .tar file first."
        )
    return []


def _is_metadata(path: str) -> bool:
    return get_file_name(path).endswith("metadata.parquet")


def _walk_directory(directory: str, store: FileStore) -> Iterator[str]:
    if "://" not in directory:
        yield from filter(os.path.isfile, glob.iglob(f"{glob.escape(directory)}/**/*", recursive=True))
        return
    url = directory.rstrip("/") + "/" * directory.startswith("http")

    def list_entries(filesystem: Any, path: str) -> list[tuple[str, str]]:
        entries = filesystem.ls(path, detail=True)
        return [(filesystem.unstrip_protocol(entry["name"]), entry["type"]) for entry in entries]

    try:
        entries = store.call_filesystem(url, list_entries)
    except FileNotFoundError:
        return
    for name, entry_type in entries:
        if entry_type != "directory":
            yield name
        elif len(name.rstrip("/")) > len(url.rstrip("/")):
            yield from _walk_directory(name, store)


def list_source_files(sources: list[str], store: FileStore) -> dict[str, bool]:
    """Return the files of all `sources`, each with whether a source names its directory or only an ancestor."""
    files: dict[str, bool] = {}
    for location in (location for source in sources for location in expand_pattern(source)):
        urls = list_data_files(location, store)
        advice = "Check the path." + " If the server lists no directories, give a brace pattern." * ("://" in location)
        require(urls, f"{redact_url(location)} holds no .tar, .zarr.zip or .parquet file. {advice}")
        named_directory = get_directory(location) if is_file_pattern(location) else redact_url(location).rstrip("/")
        urls = _exclude_validation_split(urls, named_directory)
        files |= {url: _get_modality(url) == os.path.basename(os.path.abspath(named_directory)) for url in urls}
    return files


def _exclude_validation_split(urls: list[str], directory: str) -> list[str]:
    """The root of a known set holds {train,val}/<modality>/."""
    splits = [get_directory(get_directory(url)).rpartition("/")[2] for url in urls]
    if {"train", "val"} <= {*splits} and all(_get_modality(url) in KNOWN_MODALITIES for url in urls):
        log.info(f"Leaving out {directory}/val. To include it, name both train and val as sources.")
        return [url for url, split in zip(urls, splits, strict=True) if split != "val"]
    return urls


def _get_modality(url: str) -> str:
    return get_directory(url).rpartition("/")[2]


def is_radar_requested(bands: BandList | None) -> bool:
    return any(band == "radar" or describe_band(band).is_radar for band in (parse_bands(bands) if bands else ()))


def select_directories(files: dict[str, bool], options: IndexOptions) -> list[list[str]]:
    """Return the files of each directory to index. `files` is the result of `list_source_files`.

    Of the known modalities that no source names, only the optical one is selected, and radar if --bands asks for it.
    """
    modalities = {_get_modality(url) for url in files}
    selected = [name for name in options.modality_names if name in modalities]
    if not selected and (unnamed := {_get_modality(url) for url in files if not files[url]} & {*KNOWN_MODALITIES}):
        selected = [*dict.fromkeys(_get_modality(url) for url in files if files[url])]
        selected += [name for name in KNOWN_MODALITIES if name in unnamed][:1]
        selected += [name for name in _RADAR_MODALITIES if name in unnamed and is_radar_requested(options.bands)]
        if omitted := sorted(modalities - {*selected}):
            log.info(f"Indexed only if --modalities names them: {format_truncated_list(omitted, 8)}.")
    directories: dict[str, list[str]] = {}
    for url in files:
        if not selected or _get_modality(url) in selected:
            directories.setdefault(get_directory(url), []).append(url)
    return sorted(directories.values(), key=lambda urls: selected.index(_get_modality(urls[0])) if selected else 0)
