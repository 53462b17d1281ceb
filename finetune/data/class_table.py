"""The table of --class-table, which merges, renames or drops the classes of any labels."""

import logging
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from bimim.errors import UserError, format_truncated_list, require
from finetune.data.class_schema import MAX_CODE, ClassSchema, is_missing, normalize_name, parse_integer
from shards.tables import Table, unescape_cell

log = logging.getLogger("bimim.finetune")
_PREFIXES = ("from", "old", "original", "source"), ("to", "new", "target")
_NOUNS = ("class", "class_name", "label", "name", "code", "value")
_SOURCE_COLUMNS, _TARGET_COLUMNS = (
    [*prefixes, *(f"{prefix}_{noun}" for prefix in prefixes for noun in _NOUNS)] for prefixes in _PREFIXES
)
_DROP_WORDS = ("drop", "ignore")


class _Row(NamedTuple):
    location: str
    source: str
    target: str | None  # None drops the class


@dataclass(frozen=True)
class ClassTable:
    """Each class is looked up once, so `a,b` with `b,c` does not turn a into c."""

    path: Path
    rows: dict[str, _Row]  # by the case-folded name or the code in `from`

    @classmethod
    def read_csv(cls, file_name: str) -> Self:
        def is_header(columns: list[str]) -> bool:
            return all({*names} & {*columns} for names in ([*_SOURCE_COLUMNS, *_NOUNS], _TARGET_COLUMNS))

        path = Path(file_name).expanduser()
        require(path.is_file(), f"--class-table {path} is not a file. Give a CSV with the columns from and to.")
        table, rows = Table(path, is_header, "the columns from and to"), dict[str, _Row]()
        columns = table.find_column(*_SOURCE_COLUMNS, *_NOUNS), table.find_column(*_TARGET_COLUMNS)
        spellings: dict[str, str] = {}  # the first of each new name
        for location, cells in table:
            source, target = (normalize_name(unescape_cell(cells[str(column)])) for column in columns)
            require(source, f"{location} has no class in its column {columns[0]}. Enter its name or its code.")
            require(not is_missing(target), f"{location} gives {source!r} no new class. Enter a name, or `drop`.")
            target = spellings.setdefault(_fold_label(target), target)
            row = _Row(location, source, None if _fold_label(target) in _DROP_WORDS else target)
            first = rows.setdefault(_fold_label(source), row)
            is_same = first.target == row.target
            require(is_same, f"{location} lists {source!r} again, differently. Keep one row for each class.")
        require(rows, f"{path} lists no classes.")
        return cls(path, rows)

    def rename_labels(self, labels: Iterable[str]) -> list[str]:
        """Return the new name or code of each of `labels`, or "" for a dropped one."""
        rows = ((label, self.rows.get(_fold_label(label))) for label in labels)
        return [(row.target or "") if row else label for label, row in rows]

    def regroup_classes(
        self, classes: ClassSchema, index_by_label: dict[Any, int], has_codes: bool, source_name: str
    ) -> tuple[ClassSchema, dict[Any, int]]:
        """Return the new classes, and the new index of each label that is not dropped.

        Without `has_codes`, the codes of `classes` are only ranks of their names, and no row refers to them.
        """
        names = dict(zip(classes.codes, classes.names, strict=True))
        rows = {code: self._find_row(code if has_codes else None, name) for code, name in names.items()}
        self._check_unused_rows({*rows.values()}, [names[code] for code in names if not rows[code]], source_name)
        targets = {code: row.target if (row := rows[code]) else name for code, name in names.items()}
        # A class takes the code that the table gives it, or else that of its member of the same name, or the lowest.
        preferences, new_names = [], {}
        for code, target in targets.items():
            if target is None:
                continue
            if rows[code] and (target_code := parse_integer(target)) is not None:
                name = (targets.get(target_code) or "") * has_codes
                new_names[code] = name if name and parse_integer(name) is None else str(target_code)
                preferences.append((0, target_code, new_names[code]))
            else:
                new_names[code] = target
                preferences.append((1 if target.casefold() == names[code].casefold() else 2, code, target))
        require(new_names, f"{self.path} drops every class of {source_name}.")
        name_by_code, code_by_key = dict[int, str](), dict[str, int]()
        for _, preferred_code, name in sorted(preferences):
            if name.casefold() not in code_by_key:
                require(abs(preferred_code) < MAX_CODE, f"{self.path}: class codes must be below {MAX_CODE:,}.")
                free_codes = (code for code in count(preferred_code) if code not in name_by_code)
                name_by_code[code_by_key.setdefault(name.casefold(), next(free_codes))] = name
        changes = (
            f"{names[code]} into {new_names[code]}" if code in new_names else f"without {names[code]}"
            for code in names
            if rows[code]
        )
        log.info(f"{self.path}: {format_truncated_list(changes, 20)}.")
        schema = ClassSchema(codes := sorted(name_by_code), [name_by_code[code] for code in codes])
        indices = [
            codes.index(code_by_key[new_names[code].casefold()]) if code in new_names else None for code in names
        ]
        return schema, {label: new for label, index in index_by_label.items() if (new := indices[index]) is not None}

    def _find_row(self, code: int | None, name: str) -> _Row | None:
        rows = [self.rows[key] for key in (_fold_label(name), str(code) * (code is not None)) if key in self.rows]
        if len({_fold_label(row.target or "") for row in rows}) > 1:
            raise UserError(f"{rows[0].location} and {rows[1].location} both describe {name!r}. Keep one row.")
        return next(iter(rows), None)

    def _check_unused_rows(self, used_rows: set[_Row | None], unlisted_names: list[str], source_name: str) -> None:
        """A table may serve several label files, so a row that matches nothing is an error only as a misspelling."""
        unused_rows = [row for row in self.rows.values() if row not in used_rows]
        targets = {_fold_label(row.target or "") for row in self.rows.values()}
        candidates = {name.casefold(): name for name in unlisted_names if name.casefold() not in targets}
        for row in unused_rows:
            if parse_integer(row.source) is None and (
                matches := get_close_matches(row.source.casefold(), candidates, 1, 0.8)
            ):
                name = candidates[matches[0]]
                raise UserError(
                    f"{row.location} has {row.source!r}, but {source_name} has {name!r}. Correct the spelling, or add "
                    f"a row for {name!r}."
                )
        require(
            len(unused_rows) < len(self.rows),
            f"{self.path} lists no class of {source_name}, which has {format_truncated_list(unlisted_names, 20)}. "
            "Put those in the column from.",
        )
        if unused_rows:
            names = format_truncated_list((row.source for row in unused_rows), 10)
            log.warning(f"{self.path} lists classes that {source_name} does not have: {names}.")


def _fold_label(label: str) -> str:
    """`3`, `03` and `3.0` are one code. Letter case, full-width forms and a final full stop make no other name."""
    folded = unicodedata.normalize("NFKC", normalize_name(label)).casefold().rstrip(".")
    return folded if (code := parse_integer(folded)) is None else str(code)
