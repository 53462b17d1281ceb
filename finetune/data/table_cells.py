"""Dates and numbers as a spreadsheet's locale writes them. One cell is often ambiguous, so all the cells decide.

Each function takes the distinct texts of the cells, with the location of one cell for its messages.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import date, datetime

from bimim.dates import parse_date
from bimim.errors import UserError, require
from finetune.data.class_schema import is_missing

_DATE_ORDERS = ("%d %m", "%m %d", "%d %b", "%d %B", "%b %d", "%B %d")
_DATE_FORMATS = (*(f"{order} {year}" for order in _DATE_ORDERS for year in ("%Y", "%y")), "%Y %m %d", "%y %m %d")
_TIME, _DOTTED_DATE = re.compile(r"(?i)[\st]\d\d?:\d\d.*"), re.compile(r"\d\d?\.\d\d?\.\d\d")
_GROUPED_NUMBERS = {
    ",": re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


def parse_date_cells(locations: dict[str, str]) -> dict[str, date]:
    """Return the date of each text. Those that do not begin with the year must have the same order."""
    dates = {text: value for text in locations if (value := parse_date(text))}
    texts, formats = [text for text in locations if text not in dates], [*_DATE_FORMATS]
    for text in texts:
        formats = [pattern for pattern in formats if _parse_formatted_date(text, pattern)]
        require(formats, f"{locations[text]} has {text!r} where a date such as 2020-06-04 should be.")
    for text in texts:
        dates[text], *others = sorted({value for pattern in formats if (value := _parse_formatted_date(text, pattern))})
        if others:
            readings = f"{dates[text]} or {others[0]}"
            raise UserError(f"{locations[text]} has {text!r}, which may be {readings}. Write the dates in that form.")
    return dates


def _parse_formatted_date(text: str, pattern: str) -> date | None:
    with suppress(ValueError):
        if pattern.startswith("%d") or not _DOTTED_DATE.match(text):  # locales with dots begin with the day
            return datetime.strptime(" ".join(re.findall(r"[^\W_]+", _TIME.sub("", text))), pattern).date()
    return None


def parse_number_cells(locations: dict[str, str], optical_texts: Collection[str]) -> dict[str, float]:
    """Return the number of each text, or NaN for a missing value. `optical_texts` are those of optical bands."""
    marks = [mark for mark in _GROUPED_NUMBERS if _separates_thousands(mark, locations, optical_texts)]
    numbers, replacements = {}, str.maketrans({",": "."} | dict.fromkeys([*marks, *"'\u2019 \u00a0\u202f"], ""))
    for text, location in locations.items():
        try:
            numbers[text] = float("nan" if is_missing(text) else text.translate(replacements))
        except ValueError:
            raise UserError(f"{location} has {text!r} where a number should be. Leave a missing value empty.") from None
    return numbers


def _separates_thousands(mark: str, locations: dict[str, str], optical_texts: Collection[str]) -> bool:
    """Return whether `2,249` or `2.249` is 2249. A reflectance from 0 to 1 would also have cells such as `0.224`."""
    texts = [text for text in locations if mark in text]
    if not (texts and all(map(_GROUPED_NUMBERS[mark].fullmatch, texts))):
        return False
    digit_counts = {len(match[1]) for text in locations if mark not in text and (match := re.match(r"-?(\d+)", text))}
    if max(digit_counts, default=0) > 3:
        return False
    is_separator = 3 in digit_counts or any(text in optical_texts for text in texts)
    require(
        is_separator or mark == ".",
        f"{locations[texts[0]]} has {texts[0]!r}, whose comma may mark decimals or thousands. Save the numbers with a "
        "decimal point and no other separator.",
    )
    return is_separator
