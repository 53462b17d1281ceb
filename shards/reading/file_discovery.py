"""Lists directories and archives, and groups their files into scenes: stacks, or one file for each band."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bimim.bands import canonicalize_band
from bimim.dates import parse_date
from bimim.errors import UserError, require
from shards.reading.archives import ARCHIVE_SUFFIXES, list_members
from shards.reading.arrays import parse_array_path
from shards.reading.band_names import BandFileName, is_auxiliary_layer, is_quality_layer, parse_band_file_name
from shards.reading.cloud_masks import select_cloud_layer
from shards.reading.raster import open_raster
from shards.reading.source import IMAGE_SUFFIXES, PHOTO_SUFFIXES, Source, get_stem

_ENVI_DATA_SUFFIXES = ("", ".img", ".raw", ".dat", ".bin", ".bil", ".bsq", ".bip")
_PRODUCT_SUBDIRECTORY = re.compile(r"(?i)(?<=\.safe)/.*|/granule/.*|/(?:img_data/)?r?\d{1,3}m$|(?-i:/MASKS)$")
_PRODUCT_FILE = re.compile(r"(?i)mtd_msil.*\.xml|manifest\.safe")
_MAX_PROBED_DIRECTORIES = 200


class FileEntry(NamedTuple):
    path: str
    name: str
    size: int = 0
    modification_time: float = 0.0
    is_explicit: bool = False  # named by the user, and therefore imagery whatever its name is

    @property
    def stem(self) -> str:
        return get_stem(self.name)


@dataclass
class Listing:
    sources: list[Source] = field(default_factory=list)
    ignored_count: int = 0  # of quality, preview and label files


def find_file_sources(paths: Sequence[str], may_be_stacks: bool = False, labels: bool = False) -> Listing:
    """Return the scenes in files, directories and archives, in no defined order. See `discovery.find_sources`."""
    listing, files_by_directory = Listing(), defaultdict[str, dict[str, FileEntry]](dict)
    for path in paths:
        files = [*list_files(path)]
        require(
            files,
            f"{path} holds no images. BIMIM reads {', '.join(IMAGE_SUFFIXES)}, also in archives. For tars of arrays, "
            "zipped Zarr or Parquet, use `bimim index`.",
        )
        for file in files:
            files_by_directory[_find_product_directory(file.path)][file.path] = file
    may_be_stacks = may_be_stacks or len(files_by_directory) <= _MAX_PROBED_DIRECTORIES
    while files_by_directory:  # popping frees the entries of a large collection as its sources are built
        files = [*files_by_directory.popitem()[1].values()]
        sources = [*map(build_file_source, files)] if labels else _group_files(files, may_be_stacks)
        listing.sources += sources
        listing.ignored_count += len(files) - sum(len(source.files) for source in sources)
    return listing


def find_single_raster(path: str) -> Source | None:
    """Return the source for a `path` that names one local raster file, which needs no grouping."""
    path = os.path.abspath(path)
    with suppress(OSError):
        if path.lower().endswith(IMAGE_SUFFIXES) and stat.S_ISREG((status := os.stat(path)).st_mode):
            return build_file_source(FileEntry(path, path.rpartition("/")[2], status.st_size, status.st_mtime))
    return None


def list_files(path: str) -> Iterator[FileEntry]:
    if "://" in path:  # the name omits credentials and the query string
        name = "/".join(path.partition("?")[0].rpartition("@")[2].split("/")[-2:])
        return iter([FileEntry(path, name, is_explicit=True)])
    root = Path(os.path.abspath(Path(path).expanduser()))
    require(Path(parse_array_path(root) or root).exists(), f"There is no file or directory {path}.")
    if root.suffix.lower() == ".hdr":
        if not (data_path := _find_envi_data(root)):
            raise UserError(f"{path} is an ENVI header, but its directory has no data file of the same name.")
        root = data_path
    if _PRODUCT_FILE.fullmatch(root.name):
        root = root.parent
    if root.is_dir():
        return _walk_directory(str(root), root.name, set())
    if root.name.upper().endswith("_MTL.TXT"):
        files = _walk_directory(str(root.parent), root.parent.name, set())
        return (file for file in files if root.name[: -len("_MTL.txt")] in file.stem)
    return _expand_file(str(root), root.name, is_explicit=True)


def _walk_directory(directory: str, name: str, ancestors: set[str]) -> Iterator[FileEntry]:
    if (real_path := os.path.realpath(directory)) in ancestors:  # a symbolic link cycle
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk_directory(entry.path, f"{name}/{entry.name}", ancestors | {real_path})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES + ARCHIVE_SUFFIXES):
            yield from _expand_file(entry.path, f"{name}/{entry.name}")
        elif entry.name.lower().endswith(".hdr") and (data_path := _find_envi_data(Path(entry.path))):
            yield from _expand_file(str(data_path), f"{name}/{data_path.name}")


def _find_envi_data(header_path: Path) -> Path | None:
    suffixes = [spelling for suffix in _ENVI_DATA_SUFFIXES for spelling in (suffix, suffix.upper())]
    return next(filter(Path.is_file, map(header_path.with_suffix, suffixes)), None)


def _expand_file(path: str, name: str, is_explicit: bool = False) -> Iterator[FileEntry]:
    """Yield the file at `path` or, if it is an archive, its images."""
    try:
        status = os.stat(parse_array_path(path) or path)
        if not path.lower().endswith(ARCHIVE_SUFFIXES):
            yield FileEntry(path, name, status.st_size, status.st_mtime, is_explicit)
            return
        for member_path, member_name, size in list_members(path):
            if member_name.lower().endswith(IMAGE_SUFFIXES) and not any(map(_is_hidden, member_name.split("/"))):
                yield FileEntry(member_path, f"{name}/{member_name}", size, status.st_mtime)
    except (UserError, OSError):
        if is_explicit:
            raise
        yield FileEntry(path, name)  # a broken link or corrupt archive fails when it is read, and is counted there


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _group_files(files: list[FileEntry], may_be_stacks: bool) -> list[Source]:
    """Sort the `files` of one product directory into stacks, scenes of one file per band, and auxiliary layers."""
    groups: dict[str, list[tuple[BandFileName, FileEntry]]] = defaultdict(list)
    other_files, quality_files, scenes, stacks = [], [], [], []
    for file in files:
        if not file.is_explicit and is_quality_layer(file.stem, file.name.split("/")[1:-1]):
            quality_files.append(file)
        elif not file.name.lower().endswith(PHOTO_SUFFIXES) and (band := parse_band_file_name(file.stem)):
            groups[band.scene_key].append((band, file))
        else:
            other_files.append(file)
    for members in groups.values():
        # Level-2A repeats a band at each resolution. THEIA has each band with (FRE) and without (SRE) slope correction.
        finest: dict[str, tuple[BandFileName, FileEntry]] = {}
        for band, file in sorted(members, key=lambda member: (member[0].resolution, "_SRE_" in member[1].stem)):
            finest.setdefault(canonicalize_band(band.token), (band, file))
        if len(finest) > 1 and not (may_be_stacks and _is_stack(members[0][1])):
            scenes.append([*finest.values()])
        else:
            other_files += [file for _, file in members]

    # A layer belongs to the scene whose name is a prefix of its own, or else to the directory's only scene.
    prefixes, stems = {members[0][0].prefix for members in scenes}, {file.stem for file in other_files}
    is_safe_product = _find_product_directory(files[0].path).upper().endswith(".SAFE")
    layers: dict[str | None, dict[str, str]] = defaultdict(dict)  # stems by path, for each scene's name
    for file in quality_files:
        layers[_find_longest_prefix(file.stem, prefixes | stems)][file.path] = file.stem
    for file in other_files:
        prefix, stack = _find_longest_prefix(file.stem, prefixes), _find_longest_prefix(file.stem[:-1], stems)
        if prefix is not None or (scenes and (is_safe_product or is_auxiliary_layer(file.stem))):
            layers[prefix][file.path] = file.stem
        elif stack and not file.is_explicit and is_auxiliary_layer(file.stem.removeprefix(stack)):
            layers[stack][file.path] = file.stem
        else:
            stacks.append(file)
    is_only_scene = len(scenes) + len(stacks) == 1

    def find_cloud_file(name: str, file: FileEntry) -> str | None:
        candidates = layers.get(name, {}) | (layers[None] if is_only_scene else {})
        if not is_only_scene and candidates and (date := parse_date(file.stem)):  # the date may follow the band
            candidates = {path: stem for path, stem in candidates.items() if parse_date(stem) in (None, date)}
        return select_cloud_layer(candidates)

    return [build_file_source(file, find_cloud_file(file.stem, file)) for file in stacks] + [
        _build_band_files_source(members, find_cloud_file(members[0][0].prefix, members[0][1]), is_only_scene)
        for members in scenes
    ]


def _find_longest_prefix(stem: str, names: set[str]) -> str | None:
    """Return the longest of `names` with which `stem` begins, up to a word boundary."""
    ends = [0, *(match.start() for match in re.finditer(r"[\W_]", stem)), len(stem)]
    return next((stem[:end] for end in reversed(ends) if stem[:end] in names), None)


def _is_stack(file: FileEntry) -> bool:
    with suppress(UserError), open_raster(file.path, file.name) as dataset:
        return dataset.count > 1
    return False


def _find_product_directory(path: str) -> str:
    return _PRODUCT_SUBDIRECTORY.sub("", path.partition("?")[0].rpartition("/")[0])


def build_file_source(file: FileEntry, cloud_file: str | None = None) -> Source:
    band = parse_band_file_name(file.stem)  # a single band of a product has the product's metadata too
    directory, prefix = (_find_product_directory(file.path), band.prefix) if band else ("", "")
    return Source(file.name, (file.path,), file.size, file.modification_time, (), directory, prefix, cloud_file)


def _build_band_files_source(
    members: list[tuple[BandFileName, FileEntry]], cloud_file: str | None, is_only_scene: bool
) -> Source:
    bands, files = zip(*members, strict=True)
    directory = _PRODUCT_SUBDIRECTORY.sub("", files[0].name.rpartition("/")[0])
    return Source(
        name=directory if is_only_scene and directory else f"{directory}/{bands[0].scene_key}".strip("/"),
        files=tuple(file.path for file in files),
        size=sum(file.size for file in files),
        modification_time=max(file.modification_time for file in files),
        band_tokens=tuple(band.token for band in bands),
        product_directory=_find_product_directory(files[0].path),
        metadata_prefix=bands[0].prefix,
        cloud_file=cloud_file,
    )
