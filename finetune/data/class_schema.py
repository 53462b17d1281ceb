"""The codes and names of classes: their spellings in label files, legend files, and the schema of a model."""

import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bimim.errors import UserError, format_truncated_list, require
from bimim.utils.files import read_text
from shards.tables import Table

log = logging.getLogger("bimim.finetune")
MAX_CODE = 2**24  # float32 holds integers exactly up to here
MAX_UNCHECKED_CODES = 32  # more unnamed codes may be measurements
CODE_COLUMNS = ("code", "class_code", "class_id", "classid", "classvalue", "label_id", "c_id")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "-")
_UNLABELLED_NAMES = ("unlabelled", "unlabeled", "unclassified", "undefined", "nodata", "no data", "no_data", "unknown")
MAX_ZERO_FRACTION = 0.6  # above this, an unnamed 0 may mean unlabelled
_BACKGROUND = "background"
_COMMENT = re.compile(r"#+(\s|$)")  # `#1 crop` is a name
_HEADING = re.compile(r"(?i).*:|legend|(class|label|category)(es|s)?|((class|label|category)[ _]?)?names?")
_CODED_LINES = (
    re.compile(r"(?P<code>-?\d+)[\s.,;:)=-]+(?P<name>.+)"),
    re.compile(r"(?P<name>.+?) *[\t,;:=]\s*(?P<code>-?\d+)"),
)
_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def parse_ignored_values(value: float | list[float] | str | None) -> list[float] | None:
    """Parse --ignore-label. `none` gives an empty list, and None, which selects the default rules, stays None."""
    if value is None:
        return None
    try:
        numbers = [float(token) for token in re.findall(r"[^\s,;\[\]]+", str(value)) if token.lower() != "none"]
    except ValueError:
        raise UserError(f"--ignore-label {value} is not a number, a list of numbers, or `none`.") from None
    return [*filter(math.isfinite, numbers)]  # NaN and infinity are never labels


def parse_integer(text: str) -> int | None:
    """Return 3 for `3`, `3.0` and `3,0`, and None if `text` is no integer."""
    match = re.fullmatch(r"([+-]?\d+)(?:[.,]0{1,2})?", text.strip())
    return int(match[1]) if match else None


def is_decimal(text: str) -> bool:
    return bool(_DECIMAL.fullmatch(text))


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING_VALUES


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, with single spaces and without NUL characters."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", "").split())


def is_unlabelled_name(name: str, background_is_class: bool) -> bool:
    return name.lower() in _UNLABELLED_NAMES or (name.lower() == _BACKGROUND and not background_is_class)


def invert_names(name_by_code: dict[int, str]) -> dict[str, int]:
    """Return the lowest code of each case-folded name."""
    return {name.casefold(): code for code, name in sorted(name_by_code.items(), reverse=True)}


def pair_codes_and_names(codes: Iterable[int | None], names: Iterable[str]) -> tuple[dict[int, str], str]:
    """Return the names by code if two parallel columns match one to one, or else {} and a description of the conflict.

    Rows with an empty cell are skipped.
    """
    name_by_code, first_rows = {}, dict[int | str, tuple[int, str]]()
    for code, name in zip(codes, names, strict=True):
        if code is not None and name:
            name_by_code[code] = name
            for key in (code, name.casefold()):
                first_code, first_name = first_rows.setdefault(key, (code, name))
                if (first_code, first_name.casefold()) != (code, name.casefold()):
                    return {}, f"{first_code} is {first_name!r}, and {code} is {name!r}"
    return name_by_code, "" if name_by_code else "no row has both"


@dataclass(frozen=True)
class Legend:
    """A file of class names."""

    source_name: str
    names: dict[int, str]
    has_codes: bool = True  # False for a plain list, which `names` numbers from 1

    def assign_codes(
        self, counts: Mapping[int, int], zero_is_unlabelled: bool = False, schema: "ClassSchema | None" = None
    ) -> dict[int, str]:
        """Return the names by code. A plain list counts from 0 or from 1, whichever fits the label values.

        Args:
            counts: The number of labels of each value, without fill values.
            zero_is_unlabelled: Whether convention or --ignore-label says that 0 is no class.
            schema: The classes of the model to evaluate, which determine the numbering if they match.
        """
        if self.has_codes:
            return self.names
        from_zero, codes = {code - 1: name for code, name in self.names.items()}, {*counts}
        model_names = dict(zip(schema.codes, schema.names, strict=True)) if schema else None
        if is_unlabelled_name(from_zero[0], background_is_class=not zero_is_unlabelled):
            return {code: name for code, name in from_zero.items() if code}
        if from_zero[0].lower() == _BACKGROUND or (model_names and model_names.items() <= from_zero.items()):
            return from_zero
        matches_model = model_names and model_names.items() <= self.names.items()
        if (0 not in codes or len(self.names) in codes or matches_model) and codes <= {0, *self.names}:
            return self.names
        is_zero_frequent = len(codes) > 2 and counts.get(0, 0) >= MAX_ZERO_FRACTION * sum(counts.values())
        code_list = format_truncated_list(sorted(codes), 12)
        require(
            codes == {*from_zero} and not (zero_is_unlabelled or is_zero_frequent),
            f"{self.source_name} has {len(self.names)} names and the labels have the codes {code_list}, so it is "
            "unclear which name belongs to which code. Begin each line with its code, as in `1 forest`.",
        )
        return from_zero

    def check_agreement(self, name_by_code: dict[int, str], source_name: str, remedy: str) -> None:
        """Reject the pairs of a label file's code and name columns that this legend contradicts."""
        listed_names = invert_names(self.names)
        for code, name in sorted(name_by_code.items()):
            agrees = name.casefold() in ({self.names.get(code, "").casefold()} if self.has_codes else listed_names)
            require(agrees, f"{source_name} names the code {code} {name!r}, but {self.source_name} does not. {remedy}")


def read_legend(path: Path) -> Legend:
    """Read a table with a column of codes and one of names, or a .txt file with one name per line."""
    codes, names = (*CODE_COLUMNS, "id", "value", "class", "label"), ("name", "class_name", "label", "class")

    def find_columns(header: list[str]) -> tuple[str | None, str | None]:
        code = next((name for name in codes if name in header), None)
        return code, next((name for name in names if name in header and name != code), None)

    try:
        table = Table(path, lambda header: all(find_columns(header)), "the columns code and name")
    except UserError:
        if path.suffix.lower() != ".txt":
            raise
        return _read_name_list(path)
    code_column, name_column = map(str, find_columns(table.columns))
    entries = [(location, parse_integer(row[code_column]), normalize_name(row[name_column])) for location, row in table]
    return _build_legend(path, entries)


def _read_name_list(path: Path) -> Legend:
    """Read one name per line, without comments and a heading. Either every line has its code, or none has."""
    stripped_lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    lines = {line_number: line for line_number, line in stripped_lines if not _COMMENT.match(line)}
    entries = [(line_number, line) for line_number, line in lines.items() if line]
    require(entries, f"{path} lists no classes.")
    if len(entries) > 1 and _HEADING.fullmatch(entries[0][1]):
        del entries[0]
    for pattern in _CODED_LINES:
        matches = {f"{path}, line {line_number}": pattern.fullmatch(line) for line_number, line in entries}
        coded = [(key, int(match["code"]), _unquote_name(match["name"])) for key, match in matches.items() if match]
        if len(coded) == len(entries):
            return _build_legend(path, coded)
        if 2 * len(coded) > len(entries):
            location = next(location for location, match in matches.items() if not match)
            raise UserError(f"{location} has no code, unlike most other lines. Add one, or remove the line.")
    names = [_unquote_name(lines[key]) for key in lines if entries[0][0] <= key <= entries[-1][0]]
    require(all(names), f"{path} has an empty line, so the codes of its names are ambiguous. Remove it.")
    return Legend(str(path), dict(enumerate(names, 1)), has_codes=False)


def _unquote_name(name: str) -> str:
    return normalize_name(re.sub(r'^"([^"]+)"$', r"\1", name))


def _build_legend(path: Path, entries: Iterable[tuple[str, int | None, str]]) -> Legend:
    """Each of `entries` is a location for messages, a code and a name."""
    names: dict[int, str] = {}
    for location, code, name in entries:
        if code is None or not name:
            raise UserError(f"{location} needs an integer as its code, and a name.")
        require(names.setdefault(code, name) == name, f"{location} gives the code {code} a second name.")
    require(names, f"{path} lists no classes.")
    return Legend(str(path), names)


@dataclass(frozen=True)
class ClassSchema:
    codes: list[int]  # ascending; a class's index here is its channel in the model
    names: list[str]  # an unnamed class has its code as its name

    @classmethod
    def from_names(cls, name_by_code: dict[int, str], codes: Iterable[int]) -> "ClassSchema":
        """Build the schema of the label values `codes`. Codes with one name are one class, with the lowest code."""
        lowest_codes = invert_names(name_by_code)
        merged_codes = {code: lowest_codes[name.casefold()] for code, name in name_by_code.items()}
        class_codes = {code: merged_codes.get(code, code) for code in codes}
        if merged := [f"{code} into {target}" for code, target in sorted(class_codes.items()) if code != target]:
            log.info(f"Codes with the same name are merged: {format_truncated_list(merged, 10)}.")
        sorted_codes = sorted({*class_codes.values()})
        require(all(abs(code) < MAX_CODE for code in sorted_codes), f"Class codes must be below {MAX_CODE:,}.")
        return cls(sorted_codes, [name_by_code.get(code, str(code)) for code in sorted_codes])

    def __len__(self) -> int:
        return len(self.codes)

    def find_index(self, code: int | None, name: str | None) -> int | None:
        """Match a label by its name, and by its code only if the label or the class has no name."""
        index = self._index_by_code.get(code)
        if name is None:
            return index
        for key in (name.casefold(), normalize_name(name).casefold()):
            if key in self._index_by_name:
                return self._index_by_name[key]
        return index if index is not None and str(code) in (name, self.names[index]) else None

    def map_labels(self, labels: Mapping[Any, tuple[int | None, str | None]], source_name: str) -> dict:
        """Return the class index for each key of `labels`, whose values are a code and a name."""
        indices = {key: self.find_index(code, name) for key, (code, name) in labels.items()}
        if unknown := {str(labels[key][1] or labels[key][0]) for key, index in indices.items() if index is None}:
            raise UserError(
                f"{source_name} has the classes {format_truncated_list(sorted(unknown))}, which the model does not "
                f"know. It has {format_truncated_list(self.names, 20)}. Rename or drop them with --class-table, "
                "or name their codes with --classes."
            )
        return indices

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        """Directory names keep their spelling, which on macOS has decomposed accents, so both forms are keys."""
        forms = (normalize_name, str)
        return {form(name).casefold(): index for form in forms for index, name in enumerate(self.names)}

    @cached_property
    def _index_by_code(self) -> dict[int | None, int]:
        return {code: index for index, code in enumerate(self.codes)}


def list_distinct_names(names: Iterable[str]) -> list[str]:
    """Sort `names` and drop repeats in any letter case, keeping the first spelling."""
    spellings = {name.casefold(): name for name in reversed([*names])}
    return [spellings[key] for key in sorted(spellings)]


def check_names_listed(names: Iterable[str], name_by_code: dict[int, str], source_name: str) -> None:
    listed_names = invert_names(name_by_code)
    if unknown := [name for name in list_distinct_names(names) if name.casefold() not in listed_names]:
        raise UserError(
            f"{source_name} uses {format_truncated_list(unknown)}, but the class names do not list that: "
            f"{format_truncated_list(name_by_code.values(), 20)}. Correct the label, or add it to the class names."
        )


def check_not_decimals(labels: Collection[str], source_name: str) -> None:
    """Reject text labels that are all numbers, some with a fraction. As classes they would become ranks."""
    if all(map(is_decimal, labels)) and None in map(parse_integer, labels):
        raise UserError(
            f"{source_name} holds fractions ({format_truncated_list(sorted(labels), 3)}), so they are not class codes. "
            "For measurements on polygons or rasters, use --config regress; for class names, list them with --classes."
        )


def compute_inverse_frequency_weights(counts: np.ndarray, power: float) -> np.ndarray:
    """Return class weights proportional to `counts ** -power`, with mean 1 over the labels. Absent classes get 0."""
    weights = np.where(counts > 0, np.maximum(counts, 1.0) ** -power, 0)
    return weights * counts.sum() / max((weights * counts).sum(), 1e-12)
