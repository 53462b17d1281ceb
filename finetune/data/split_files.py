"""Predefined splits: from a table, a list or a label map per split, or the layout of the data."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bimim.errors import UserError, format_truncated_list, require
from bimim.utils.files import read_text
from finetune.data.chipping import Chip
from finetune.data.class_schema import parse_integer
from finetune.data.label_readers import RasterLabels
from finetune.data.label_tables import IMAGE_COLUMNS, SPLIT_COLUMNS
from finetune.data.records import (
    HELD_OUT,
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    DataOptions,
    Example,
    LabelledSet,
    NameIndex,
    parse_directory_split,
    parse_file_split,
    parse_split_cell,
    parse_split_name,
)
from shards.reading.arrays import ARRAY_SUFFIXES, load_arrays
from shards.reading.source import RASTER_SUFFIXES, Source
from shards.tables import Table, unescape_cell

log = logging.getLogger("bimim.finetune")
PIXEL_COLUMNS = ("name", "row", "column", "split")
SPLIT_MAP_SUFFIXES = (*ARRAY_SUFFIXES, *RASTER_SUFFIXES, ".gis", ".png")
_PUBLISHED_LIST = re.compile(r"eurosat-(spatial-)?(train|val|test)\.txt")
_LIST_SPLIT_PATTERN = re.compile(r"(?i)train(ing)?|valid(ation)?|val|test(ing|_gt)?")
_MAP_SPLIT_PATTERN = re.compile(  # the groups are named after the splits
    r"(?i)(?<![a-z])(?:(?P<train>training|train|tr)|(?P<val>validation|valid|val)|(?P<test>testing|test|te|ts))"
    r"(?=label|image|img|map|gt|[^a-z]|$)"
)
# A list may have a label or a second file after each name.
_FIRST_NAME = re.compile(r'"([^"]+)"|(.+?\.(?:tiff?|jpe?g|png|jp2))(?=[\s,;]|$)|([^,;\t]+)', re.IGNORECASE)


@dataclass(frozen=True)
class PredefinedSplit:
    example_splits: list[str]
    block_splits: dict[str, str]  # by chip name, for scenes with a spatial split
    is_published: bool = False

    @property
    def has_evaluation(self) -> bool:
        return not {*HELD_OUT}.isdisjoint([*self.example_splits, *self.block_splits.values()])

    def get_chip_split(self, chip: Chip) -> str:
        return self.block_splits.get(chip.name, self.example_splits[chip.example_index])


def find_predefined_split(labelled: LabelledSet, options: DataOptions) -> PredefinedSplit | None:
    """Return the split of --split, or else of the examples, of a file beside them, or of their directories."""
    if options.split:
        return _match_split_file(Path(options.split).expanduser(), labelled)
    splits = [example.split_name for example in labelled.examples]
    if any(splits) and not (labelled.is_legacy_run and labelled.has_inferred_splits):
        default = UNUSED if TRAIN in splits and {*HELD_OUT} & {*splits} else TRAIN
        return None if {*splits} <= {TRAIN, None} else PredefinedSplit([name or default for name in splits], {})
    if labelled.split_file:
        return _match_split_file(labelled.split_file, labelled)
    if labelled.is_legacy_run:
        return None
    path = labelled.implied_split_file
    return (_match_split_file(path, labelled, is_optional=True) if path else None) or _find_directory_split(labelled)


def _find_directory_split(labelled: LabelledSet) -> PredefinedSplit | None:
    """Return the split that directories such as train/ and test/ define, if every image lies in one of them."""
    splits = []
    for example in labelled.examples:
        # An image that a table lists has no root directory in its name, and a class may be called `test`.
        split = parse_directory_split(example.source.name) or parse_directory_split(f"root/{example.source.name}")
        if split is None or split in map(parse_split_name, example.classes):
            return None
        splits.append(split)
    return PredefinedSplit(splits, {}) if TRAIN in splits and len({*splits}) > 1 else None


def _match_split_file(path: Path, labelled: LabelledSet, is_optional: bool = False) -> PredefinedSplit | None:
    """Match the entries of `path` to the examples. If none matches, return None if `is_optional`, and else raise."""
    image_names = [example.source.name for example in labelled.examples]
    name_index, example_splits, block_splits = NameIndex(image_names), dict[int, str](), dict[str, str]()
    absent_names = []
    for location, entry, split in _read_split_entries(path):
        name, _, corner = entry.rpartition("#") if re.search(r"#\d+_\d+$", entry) else (entry, "", "")
        index = name_index.find_index(name, location)
        if index is None and labelled.name_prefix:
            index = name_index.find_index(labelled.name_prefix + name, location)
        if index is None:
            absent_names += [] if name.startswith("#") else [name]  # a comment, unless an image has that name
            continue
        if corner:
            first_split = block_splits.setdefault(f"{image_names[index]}#{corner}", split)
        else:
            first_split = example_splits.setdefault(index, split)
        require(first_split == split, f"{location}: {entry} is in both {first_split} and {split}.")
    if not (listed_splits := {*example_splits.values(), *block_splits.values()}):
        if is_optional:
            return None
        require(absent_names, f"{path} gives no image a split. List the images, or choose another --split.")
        examples = format_truncated_list(absent_names, 2)
        raise UserError(f"{path} names none of the images. It has {examples}; the data has {image_names[0]}.")
    note = f", which also names {len(absent_names):,} absent images" if absent_names else ""
    log.info(f"The split comes from {path}{note}.")
    default = TEST if listed_splits == {TRAIN} else UNUSED if TRAIN in listed_splits else TRAIN
    splits = [example_splits.get(index, default) for index in range(len(image_names))]
    return PredefinedSplit(splits, block_splits, bool(_PUBLISHED_LIST.fullmatch(path.name)))


def open_split_table(path: Path) -> Table:
    """Open a CSV with a column of image names and one of split names."""
    columns = ({*IMAGE_COLUMNS}, {*SPLIT_COLUMNS})
    return Table(path, lambda header: all(names & {*header} for names in columns), "the columns name and split")


def _read_split_entries(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each entry's location for messages, its name and its split, from a table or from lists."""
    require(path.exists(), f"There is no split file {path}.")
    if path.is_file() and path.suffix.lower() != ".txt" and not _is_list(path):
        table = open_split_table(path)
        name_column, split_column = str(table.find_column(*IMAGE_COLUMNS)), str(table.find_column(*SPLIT_COLUMNS))
        for location, row in table:
            if row[split_column]:  # an empty cell is treated like a row that is not listed
                yield location, unescape_cell(row[name_column]), parse_split_cell(row[split_column], location)
        return
    for list_path in _find_sibling_lists(path):
        split = str(parse_file_split(list_path.stem))
        for line_number, line in enumerate(read_text(list_path).splitlines(), 1):
            if name_match := _FIRST_NAME.match(line.strip()):
                yield f"{list_path}, line {line_number}", name_match[name_match.lastindex or 0], split


def _is_list(path: Path) -> bool:
    header = read_text(path)[:2000].lower()
    return bool(parse_file_split(path.stem)) and not any(re.search(rf"\b{name}\b", header) for name in SPLIT_COLUMNS)


def _group_lists(directory: Path) -> dict[str, list[Path]]:
    """Group the lists in `directory` whose names differ only in the split."""
    families: dict[str, list[Path]] = {}
    for path in sorted(directory.iterdir()):
        if path.suffix.lower() in (".txt", ".csv") and parse_file_split(path.stem):
            families.setdefault(_LIST_SPLIT_PATTERN.sub("", path.name), []).append(path)
    return families


def _find_sibling_lists(path: Path) -> list[Path]:
    """Return the lists in the directory `path`, or those whose names differ from the list `path` in the split."""
    if not path.is_dir():
        require(parse_file_split(path.stem), f"{path} is a list, so its name must contain train, val or test.")
        return _group_lists(path.parent)[_LIST_SPLIT_PATTERN.sub("", path.name)]
    families = [*_group_lists(path).values()]
    names = ", ".join(file.name for family in families for file in family if parse_file_split(file.stem) == TRAIN)
    require(len(families) == 1, f"{path} must hold one set of lists; it has {names or 'none'}. Name one file.")
    return families[0]


def find_training_list(root: Path) -> Path | None:
    """Return EuroSAT's training list, train.txt, or the only training list in splits/ that has a sibling."""
    for path in ((root if root.is_dir() else root.parent) / "eurosat-train.txt", root / "train.txt"):
        if path.is_file():
            return path
    families = _group_lists(root / "splits").values() if (root / "splits").is_dir() else []
    paths = [path for family in families for path in family if len(family) > 1 and parse_file_split(path.stem) == TRAIN]
    return paths[0] if len(paths) == 1 else None


def find_split_file(root: Path) -> Path | None:
    """Return the split that is distributed with the data in `root`: a training list, or a split table."""
    if training_list := find_training_list(root):
        return training_list
    for path in sorted(root.glob("*.csv")):
        with suppress(UserError):
            return open_split_table(path).path
    return None


def find_pixel_table(split_path: str | None) -> Table | None:
    """Open the value of --split if it is a table with PIXEL_COLUMNS."""
    if split_path and split_path.lower().endswith((".csv", ".tsv")):
        with suppress(UserError, OSError):
            return Table(Path(split_path).expanduser(), {*PIXEL_COLUMNS}.issubset, "the columns of pixels")
    return None


def read_pixel_splits(table: Table, scene_names: list[str], pixels: Iterable[tuple[int, ...]]) -> list[str]:
    """Return the split in `table` of each of `pixels`, which are a scene index, a row and a column, or UNUSED."""
    name_index, scene_indices, split_by_pixel = NameIndex(scene_names), dict[str, int | None](), dict[tuple, str]()
    for location, row in table:
        if row["name"] not in scene_indices:
            scene_indices[row["name"]] = name_index.find_index(unescape_cell(row["name"]), location)
        pixel = (scene_indices[row["name"]], parse_integer(row["row"]), parse_integer(row["column"]))
        require(None not in pixel[1:], f"{location} needs integers as its row and column, counted from 0.")
        split = parse_split_cell(row["split"], location)
        is_consistent = pixel[0] is None or split_by_pixel.setdefault(pixel, split) == split
        require(is_consistent, f"{location} puts a pixel in a second split.")
    splits = [split_by_pixel.get(pixel, UNUSED) for pixel in pixels]
    require({*splits} - {UNUSED}, f"{table.path} names none of the labelled pixels of {scene_names[0]}.")
    return splits


def find_split_maps(path: Path) -> dict[str, str]:
    """Return each split's label map: arrays in `path`, such as TR and TE, or files such as train.tif and test.tif.

    The result is empty unless there is a training map and another one.
    """
    require(path.is_file(), f"There is no file {path}.")
    maps = {}
    if path.suffix.lower() in ARRAY_SUFFIXES:
        arrays = load_arrays(str(path))
        maps = _group_maps({f"{path}:{name}": name for name in arrays if len(arrays[name].shape) == 2})
    if len(maps) < 2:
        family = _MAP_SPLIT_PATTERN.sub("", path.name)
        siblings = (file for file in path.parent.iterdir() if _MAP_SPLIT_PATTERN.sub("", file.name) == family)
        maps = _group_maps({str(file): file.stem for file in siblings})
    return maps if TRAIN in maps and len(maps) > 1 else {}


def _group_maps(name_by_reference: dict[str, str]) -> dict[str, str]:
    maps: dict[str, str] = {}
    for reference, name in sorted(name_by_reference.items()):
        if match := _MAP_SPLIT_PATTERN.search(name):
            first = maps.setdefault(str(match.lastgroup), reference)
            require(first == reference, f"Both {first} and {reference} could be the {match.lastgroup} map.")
    return maps


def attach_split_maps(images: list[Source], maps: dict[str, str], path: Path) -> LabelledSet:
    """Label one scene with the `maps` of `path`. Published splits do not always agree with their ground truth."""
    require(maps, f"{path} needs a map for training and one for testing, named like TR and TE.")
    image_names = format_truncated_list(image.name for image in images)
    require(len(images) == 1, f"{path} splits one scene, but the data has {image_names}.")
    masks = {split: RasterLabels(Source(Path(reference).name, (reference,))) for split, reference in maps.items()}
    examples = [Example(images[0], (), masks[split], split) for split in (TRAIN, VALIDATION, TEST) if split in masks]
    return LabelledSet(examples, is_split_by_pixel=True, zero_is_unlabelled=True)
