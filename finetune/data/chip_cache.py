"""A directory of decoded chips that outlives the process, and the keys of its files.

A chip file holds the pixels of consecutive examples, then their records as JSON, then a footer with the size and the
checksum of that JSON. Files are named by key, appear by an atomic rename and never change, so readers need no lock.
The first characters of a key depend on no label, so that a run with changed labels finds the imagery of earlier ones.
Worker processes import this module, so it must not import torch.
"""

import hashlib
import json
import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from bimim.utils.files import LOCK_FILE, list_directory, lock_directory, remove_stale_temporaries, write_atomically
from finetune.data.chipping import Chip, CuttingOptions, StoredBlocks, store_chips
from finetune.data.records import Example
from finetune.data.vector_labels import VectorLabels
from shards.reading.arrays import parse_array_path
from shards.reading.options import ReadOptions
from shards.reading.schema import CollectionSchema
from shards.reading.source import Source

_FORMAT_VERSION, _KEY_LENGTH, IMAGERY_KEY_LENGTH = 4, 32, 8
_FOOTER = struct.Struct("<QQQ")  # the offset, the size and the checksum of the JSON
_CACHE_FILE_NAME = re.compile(rf"[0-9a-f]{{{_KEY_LENGTH}}}(-\d+\.chips|\.json)")
# Headers, world files, mask bands and product metadata change the values or the grid of the rasters beside them.
_SIDECAR_SUFFIXES = (
    ".aux.xml", ".aux", ".hdr", ".prj", ".msk", ".ovr", ".wld", ".tfw", ".tifw", ".tiffw", ".jgw", ".pgw", ".j2w",
    ".blw",
)  # fmt: skip
_METADATA_SUFFIXES = (*_SIDECAR_SUFFIXES, ".xml", ".json", "mtl.txt")
_ARCHIVE_PATH = re.compile(r"/vsi\w+/\{(.*)\}.*", re.DOTALL)


@dataclass(frozen=True)
class BandSchema:
    """The cached result of schema inference."""

    bands: list[str]
    units: list[str]
    warnings: list[str]  # logged again on a cache hit


@dataclass
class ChipCache:
    directory: Path
    is_retained: bool = False  # set while a run is unfinished, so that its private cache is not deleted

    def list_files(self) -> set[Path]:
        """List the complete cache files. On NFS, this also makes the files of other machines visible."""
        return {self.directory / name for name in os.listdir(self.directory) if _CACHE_FILE_NAME.fullmatch(name)}

    def find_stored_blocks(self, imagery_key: str) -> dict[str, StoredBlocks]:
        """Return the blocks in the chip files whose names start with `imagery_key`, by `compute_scene_keys`."""
        blocks_by_scene: dict[str, StoredBlocks] = defaultdict(dict)
        for path in self.directory.glob(f"{imagery_key}*.chips"):
            chip_records, *_, scene_keys = json.loads(read_chip_records(path) or "[[], {}]")
            for chip in (Chip.from_record(record, path) for record in chip_records):
                if scene_key := scene_keys.get(str(chip.example_index)):
                    blocks_by_scene[scene_key][*chip.corner, *chip.shape] = path, chip.image_index_row
        return blocks_by_scene

    @contextmanager
    def lock_private_directory(self) -> Iterator[None]:
        """Lock a cache inside an output directory, and delete its files afterwards unless `is_retained`.

        A failed command deletes only the files that it added, since earlier ones belong to an unfinished run.
        """
        list_directory(self.directory.parent)  # rejects an output path that is a file
        created_parents = [path for path in self.directory.parents if not path.exists()]
        with lock_directory(self.directory):
            kept_files = self.list_files()
            try:
                yield
                kept_files = set()
            finally:
                if not self.is_retained:
                    for path in self.list_files() - kept_files:
                        path.unlink()
                    remove_stale_temporaries(self.directory)
                    if not list_directory(self.directory):
                        (self.directory / LOCK_FILE).unlink(missing_ok=True)
                    for path in (self.directory, *created_parents):
                        with suppress(OSError):
                            path.rmdir()


def write_chip_file(
    path: Path,
    examples: dict[int, Example],
    schema: CollectionSchema,
    options: CuttingOptions,
    scene_keys: dict[int, str],
    stored_blocks: dict[int, StoredBlocks],
) -> None:
    """Read `examples` into the chip file `path`, unless a concurrent run has written it. Each dict is by example."""
    if read_chip_records(path) is not None:
        return
    with write_atomically(path) as temporary_path, temporary_path.open("wb", buffering=2**20) as file:
        chips, errors, cloud_counts = store_chips(file, examples, schema, options, stored_blocks)
        records = json.dumps(
            [[chip.to_record() for chip in chips], [*errors.items()], cloud_counts, scene_keys]
        ).encode()
        file.write(records + _FOOTER.pack(file.tell(), len(records), xxh3_64_intdigest(records)))


def read_chip_records(path: Path) -> bytes | None:
    """Return the results of `store_chips` and the scene keys as JSON, or None if the file is missing or corrupt."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if (footer_offset := file.seek(0, os.SEEK_END) - _FOOTER.size) < 0:
            return None
        offset, size, checksum = _FOOTER.unpack(os.pread(file.fileno(), _FOOTER.size, footer_offset))
        records = os.pread(file.fileno(), size, offset) if offset + size == footer_offset else None
        if records and xxh3_64_intdigest(records) == checksum:
            return records
    return None


def compute_key(*values: object) -> str:
    """Hash the `repr` of `values`, which must not depend on the process."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_KEY_LENGTH]


def compute_input_key(examples: list[Example], options: ReadOptions) -> str:
    """Hash the image files, the pixel labels and every read option except the band selection. No raster is opened."""
    digest, directories = hashlib.sha256(), set[str]()
    for example in examples:
        is_vector = isinstance(example.mask, VectorLabels)
        sources = [example.source, example.mask.source] if example.mask and not is_vector else [example.source]
        paths, source_directories = _list_local_paths(sources)
        directories |= source_directories
        labels = example.mask.content_digest if is_vector else example.mask
        digest.update(ascii((example.source, labels, [*map(_get_file_state, paths)])).encode())
    for directory in sorted(directories):
        digest.update(ascii([*map(_get_file_state, _list_metadata_files(directory))]).encode())
    return compute_key(digest.hexdigest(), compute_settings_key(options))


def compute_scene_keys(examples: dict[int, Example]) -> dict[int, str]:
    """Hash the image files of each example that has pixel labels. The sidecars of other files have no effect."""

    @cache
    def index_metadata(directory: str) -> tuple[str, dict[str, list]]:
        """Return a key of the metadata that may apply to any raster in `directory`, and the sidecars by stem."""
        states_by_stem = defaultdict(list)
        for path in _list_metadata_files(directory):
            states_by_stem[_get_base_stem(path) * path.lower().endswith(_SIDECAR_SUFFIXES)].append(
                _get_file_state(path)
            )
        return compute_key(states_by_stem[""]), states_by_stem

    def compute_scene_key(source: Source, mask: Any) -> str:
        paths, directories = _list_local_paths([source])
        sidecars = [index_metadata(os.path.dirname(path))[1][_get_base_stem(path)] for path in paths]
        metadata = [index_metadata(directory)[0] for directory in sorted(directories)]
        # Clouds are not masked if the labels are the cloud layer.
        label_files = mask.source.files if source.cloud_file and not isinstance(mask, VectorLabels) else ()
        return compute_key(replace(source, name=""), [*map(_get_file_state, paths)], sidecars, metadata, label_files)

    return {index: compute_scene_key(item.source, item.mask) for index, item in examples.items() if item.mask}


def compute_settings_key(options: ReadOptions) -> str:
    """Hash every read option except the band selection."""
    settings = asdict(options.extract_read_options()) | {"bands": None, "extra": None}  # `Source.extra` covers --extra
    wavelength_files = [value for value in (options.file_bands, options.extra_bands) if isinstance(value, str)]
    wavelength_states = [_get_file_state(os.path.expanduser(path)) for path in wavelength_files]
    return compute_key(_FORMAT_VERSION, version("bimim"), settings, wavelength_states)


def _list_local_paths(sources: list[Source]) -> tuple[list[str], set[str]]:
    """Return the files of `sources`, and the directories that may hold their metadata."""
    paths = [_get_local_path(path) for source in sources for path in source.all_files]
    members = (member for source in sources for member in (source, source.extra, *source.members) if member)
    products = (_get_local_path(member.product_directory) for member in members if member.product_directory)
    return paths, {*map(os.path.dirname, paths), *products}


def _get_base_stem(path: str) -> str:
    return os.path.basename(path).lower().partition(".")[0]


def _get_local_path(reference: str) -> str:
    """Return the file on disk that holds a GDAL path, an archive member or an array."""
    archive_match = _ARCHIVE_PATH.fullmatch(reference)
    return os.path.abspath(archive_match[1] if archive_match else parse_array_path(reference) or reference)


def _list_metadata_files(directory: str) -> list[str]:
    try:
        names = os.listdir(directory)
    except OSError:  # an archive or a URL
        return []
    return [os.path.join(directory, name) for name in sorted(names) if name.lower().endswith(_METADATA_SUFFIXES)]


def _get_file_state(path: str) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return (path,)
    return path, status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns
