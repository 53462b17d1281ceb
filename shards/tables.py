"""CSV tables with any common delimiter and letter case, title rows above the header, and empty or comment rows."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, starmap
from pathlib import Path

from bimim.errors import UserError
from bimim.utils.files import read_text, write_atomically

_DELIMITERS, _MAX_HEADER_ROW = ",;\t|", 30
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?!\d+$))|[\t\r]")
# Also 10-20 and 1/2, which become dates, and 007, 1.10, 1e3 and 50%, which become numbers. An integer is a class code.
_NON_TEXT = re.compile(rf"{_FORMULA.pattern}|(?!-?(?:0|[1-9]\d{{0,14}})$)\+?\d[\d.,:/ -]*(?:[eE][+-]?\d+|%)?$")
_CLASS_COLUMN = re.compile(r"(?:^|_)(?:class|label|predicted|zone)$")
PATH_COLUMNS = ("image_path", "path", "file_path", "filepath", "filename", "file_name", "file", "image")


def normalize_column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.lower()).strip("#_")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        patterns = [_NON_TEXT if _CLASS_COLUMN.search(name) else _FORMULA for name in header]
        cells = (zip(row, patterns, strict=True) for row in chain([header], rows))
        csv.writer(file).writerows(starmap(_escape_cell, row) for row in cells)


def _escape_cell(value: object, pattern: re.Pattern[str]) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula or, in a class name, convert."""
    return f"'{value}" if isinstance(value, str) and pattern.match(value) else value


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _NON_TEXT.match(text[1:]) else text


class Table:
    def __init__(self, path: Path, is_header: Callable[[list[str]], bool], expected: str) -> None:
        """`is_header` tests a row's cells after `normalize_column_name`. `expected` describes the header in errors."""
        self.path, self._text = path, read_text(path)
        for delimiter in _DELIMITERS:
            self._delimiter = delimiter
            for line, cells in islice(self._iterate_rows(), _MAX_HEADER_ROW):
                names = [*map(normalize_column_name, cells)]
                if is_header(names):
                    self.columns, self._header_line, self._header = names, line, cells
                    return
        raise UserError(f"{path} has no header row with {expected}.")

    def find_column(self, *names: str) -> str | None:
        """Return the first of `names` that is a column of the table."""
        column = next((name for name in names if name in self.columns), None)
        if column and self.columns.count(column) > 1:
            raise UserError(f"{self.path} has two columns named {column}. Rename or remove one.")
        return column

    def get_header_text(self, name: str) -> str:
        return self._header[self.columns.index(name)]

    def __iter__(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each row's location, for messages, and its cells by column."""
        for line, cells in self._iterate_rows():
            if line > self._header_line and cells != self._header and not self._is_comment(cells):
                location = f"{self.path}, line {line}"
                if any(cells[len(self.columns) :]):
                    raise UserError(f"{location} has more cells than the header. Quote text that has delimiters.")
                yield location, dict.fromkeys(self.columns, "") | dict(zip(self.columns, cells, strict=False))

    def _is_comment(self, cells: list[str]) -> bool:
        """A row such as `#1 crop,a.tif` is data. A comment begins with `#` and does not fill the table's columns."""
        if len(self.columns) == 1:
            return cells[0].startswith("# ")
        is_prose = cells[0].startswith("# ") and len(cells) != len(self.columns)
        return is_prose or (cells[0].startswith("#") and not any(cells[1:]))

    def _iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(self._text, newline=None), delimiter=self._delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise UserError(f"{self.path}, line {reader.line_num}: {error}. Look for an unclosed quote.") from None
