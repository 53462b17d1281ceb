"""The data options, and the records that describe a labelled set before any pixel is read."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from bimim.dates import SERIES, DateLayout
from bimim.errors import require, require_positive
from bimim.utils.http import redact_url
from finetune.data.class_schema import Legend
from shards.reading.options import DateOptions
from shards.reading.source import PHOTO_SUFFIXES, RASTER_SUFFIXES, Source

TRAIN, VALIDATION, TEST, UNUSED = "train", "val", "test", "unused"
HELD_OUT = (VALIDATION, TEST)
VALIDATION_PREFIX = "val-data/"  # the prefix of the image names of --val-data
_SPLIT_BY_SPELLING = {
    **dict.fromkeys(("train", "training", "tr"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "test_gt", "te"), TEST),
    **dict.fromkeys(("unused", "none", "ignore", "bolivia", ""), UNUSED),
}


@dataclass(kw_only=True)
class DataOptions(DateOptions):
    """The labelled data."""

    data: list[str] | str | None = None
    """Class directories or a zip of them, a CSV, images/ beside labels/, a public dataset, or imagery or STAC for
    --labels. It may be repeated."""
    labels: str | None = None
    """Labels for the imagery in --data: a raster, a directory of masks, a CSV of images or points, or a vector file."""
    label_column: str | None = None
    """The column or attribute that holds the labels, if its name is not recognised."""
    label_layer: str | None = None
    """The layer to read from a GeoPackage that has several."""
    ignore_label: float | list[float] | str | None = None
    """Values that mean unlabelled, such as `0` or `0,99`, or `none`. By default: nodata, negative values and 255."""
    label_step: int = 1
    """The stride of the labels along both axes, in pixels. Window classifiers are slow on dense labels."""
    mask_clouds: bool | None = None
    """Mask optical pixels under cloud or cloud shadow, as `predict` does. By default every image with a cloud layer
    is masked, unless there is a cloud class. `true` also rejects an image without that layer."""
    classes: str | None = None
    """A CSV with the columns code and name. By default it is classes.csv beside the labels. Codes with one name
    are merged, as in the preset `marida-11`."""
    class_table: str | None = None
    """A CSV with the columns from and to, which renames classes. Those with one new name are merged, and those whose
    new name is `drop` are unlabelled."""
    val_data: str | None = None
    """A second labelled set for evaluation, so that all of --data is used for training."""
    split: str | None = None
    """A CSV with the columns name and split, a list such as train.txt with its siblings, a directory of lists, or
    a label map for each split, such as TR and TE in one MAT file."""
    allow_overlap: bool = False
    """Accept splits that share a footprint or a group, such as two dates of one area, and report the overlap."""
    shots: int | None = None
    """The number of training chips (or pixels) per class. Without a predefined split, the rest are the test split."""
    fraction: float | None = None
    """The fraction of each class to train on. Without a predefined split, the rest is the test split."""
    buffer: int | None = None
    """The gap in pixels between the splits of the pixel task's spatial split. By default it is half a window."""
    cache: str | None = None
    """A directory in which decoded chips are kept and shared between runs. By default they are kept in --out until
    the command has finished."""

    def __post_init__(self) -> None:
        DateOptions.__post_init__(self)
        if isinstance(self.data, list):  # one path is stored as in runs that predate lists
            self.data = self.data_paths if len(self.data_paths) > 1 else next(iter(self.data), None)
        require_positive(self, "shots", "label_step")
        require((self.buffer or 0) >= 0, f"--buffer must not be negative, but is {self.buffer}.")
        require(self.fraction is None or 0 < self.fraction <= 1, "--fraction must be above 0 and at most 1.")
        require(self.shots is None or self.fraction is None, "Give --shots or --fraction, not both.")

    @property
    def data_paths(self) -> list[str]:
        return [self.data] if isinstance(self.data, str) else [*dict.fromkeys(self.data or ())]

    @property
    def data_name(self) -> str:
        """The paths of --data, for messages."""
        return " and ".join(map(redact_url, self.data_paths))

    @property
    def input_paths(self) -> list[str | None]:
        """The paths that an output must not replace."""
        return [*self.data_paths, self.labels, self.val_data, self.extra, self.after]

    def redact_data(self) -> list[str] | str:
        """Return `data` as it is stored, without credentials."""
        return redact_url(self.data) if isinstance(self.data, str) else [*map(redact_url, self.data_paths)]

    @property
    def label_source(self) -> str:
        """The path that holds the labels, for messages."""
        return self.labels or self.data_name


@dataclass(slots=True)
class Example:
    """One image with its labels."""

    source: Source
    classes: tuple[str, ...] = ()  # image-level labels
    mask: Any = None  # pixel labels: a `RasterLabels`, `RasterTargets`, `ShapeSelection` or `VectorLabels`
    split_name: str | None = None  # the split that the dataset assigns
    group: str | None = None  # examples of one group stay in one split


@dataclass
class LabelledSet:
    """Examples, and the metadata that their layout provides."""

    examples: list[Example]
    names: dict[int, str] = field(default_factory=dict)  # class names by code, where the data defines them
    table_names: dict[int, str] = field(default_factory=dict)  # from a table's columns of codes and of names
    legend: Legend | None = None  # a file of class names, which replaces `names`
    validation_legend: Legend | None = None  # the legend of --val-data
    has_ranked_codes: bool = False  # the codes of `names` are alphabetical ranks, and not the user's
    has_label_columns: bool = False  # a table has a column of 0 and 1 for each class
    ignore: float | list[float] | str | None = None  # the dataset's convention, in the format of --ignore-label
    split_file: Path | None = None  # distributed with the data
    implied_split_file: Path | None = None  # a training list below --data, used unless the labels define a split
    has_inferred_splits: bool = False  # the examples' splits come from a column that was recognised by its values
    is_split_by_pixel: bool = False  # each split has a separate label map
    zero_is_unlabelled: bool = False  # the convention for hyperspectral scenes, unless 0 has a name
    is_hyperspectral: bool = False
    name_prefix: str = ""  # a prefix of the image names that the split lists omit
    allows_overlap: bool = False  # the split is a published protocol or is defined per shape
    is_legacy_run: bool = False  # a run of format 3 or earlier resumes, and must read and cut its labels as it began
    points: Any = None  # the `PointTable` that holds the values of `examples`, which then have no image

    @property
    def date_layout(self) -> DateLayout | None:
        return SERIES if self.points else self.examples[0].source.date_layout

    @property
    def has_masks(self) -> bool:
        return self.examples[0].mask is not None

    @property
    def has_multiple_labels(self) -> bool:
        """Whether an image has several labels, or a table with a column per class gives an image none."""
        label_counts = {len(example.classes) for example in self.examples}
        return max(label_counts) > 1 or (self.has_label_columns and 0 in label_counts)

    def list_class_names(self) -> set[str]:
        """Return the class names that are known before any pixel is read."""
        declared_names = self.legend.names if self.legend else self.names
        return {*declared_names.values(), *(label for example in self.examples for label in example.classes)}


def parse_split_name(text: str) -> str | None:
    """Return the canonical name for a spelling such as `Training` or `dev`, or None if `text` names no split."""
    return _SPLIT_BY_SPELLING.get(text.strip().lower())


def parse_split_cell(text: str, location: str) -> str:
    """Like `parse_split_name`, but reject an unknown name in the table row at `location`."""
    split_name = parse_split_name(text)
    require(split_name, f"{location} has the split {text!r}. Use train, val, test or unused.")
    return str(split_name)


def parse_file_split(file_name: str) -> str | None:
    """Return the last split that a name such as `flood_valid_data.csv` mentions."""
    return _find_first_split(reversed(re.findall(r"[a-z]{3,}", file_name.lower())))


def parse_directory_split(source_name: str) -> str | None:
    """Return the split that a directory below the root of `source_name` is named after."""
    return _find_first_split(PurePosixPath(source_name).parts[1:-1])


def _find_first_split(tokens: Iterable[str]) -> str | None:
    return next((name for name in map(parse_split_name, tokens) if name not in (None, UNUSED)), None)


def find_split_column(values_by_column: Mapping[str, Iterable[str]]) -> str | None:
    """Return the only column, whatever its name, whose values are `train` and other split names."""
    columns = []
    for column, values in values_by_column.items():
        splits = {*map(parse_split_name, {*values})}
        if None not in splits and TRAIN in splits and splits & {*HELD_OUT}:
            columns.append(column)
    return columns[0] if len(columns) == 1 else None


def normalize_path(name: str) -> str:
    """Return `name` with forward slashes, in lower case and Unicode NFC, and without an image suffix."""
    name = unicodedata.normalize("NFC", name).strip().replace("\\", "/").lower()
    suffixes = RASTER_SUFFIXES + PHOTO_SUFFIXES
    return next((name.removesuffix(suffix) for suffix in suffixes if name.endswith(suffix)), name)


class NameIndex:
    """Looks up paths by as many trailing components as are needed to distinguish them."""

    def __init__(self, names: list[str]) -> None:
        self._lengths = []
        self._by_suffix: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._top_level: dict[str, list[int]] = defaultdict(list)  # names with no directory below the root
        for index, name in enumerate(names):
            components = tuple(normalize_path(name).split("/"))
            self._lengths.append(len(components))
            for start in range(len(components)):
                self._by_suffix[components[start:]].append(index)
            if len(components) < 3:
                self._top_level[components[-1]].append(index)

    def find_index(self, name: str, location: str) -> int | None:
        """Return the index of `name`, or None. An ambiguous name is rejected with its `location` in a file."""
        components = tuple(component for component in normalize_path(name).split("/") if component != ".") or ("",)
        # Forest/1 is not River/1, but the root directory may have been renamed.
        matches = self._by_suffix.get(components[-2:]) or self._top_level.get(components[-1], [])
        for length in range(3, len(components) + 1):
            matches = self._by_suffix.get(components[-length:], matches)
        if len(matches) > 1:
            exact_matches = [index for index in matches if self._lengths[index] == len(components)]
            require(len(exact_matches) == 1, f"{location}: {name} matches {len(matches)} images. Add its directory.")
            return exact_matches[0]
        return matches[0] if matches else None
