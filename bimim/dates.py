"""Acquisition dates, and the channel layout of a sample that has several.

A sample of T dates and C bands is one image whose channels are ordered by date, so that chips, crops and tiles apply
to it unchanged. A `pair` has 2 C channels. A `series` has T (C + 1): each date's bands, then its day since 1970.
That day is NaN where the date has no valid pixel, and in the padding of a series that is shorter than T.
"""

import re
from calendar import monthrange
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Final, Literal

from bimim.errors import UserError, require

DateLayout = Literal["pair", "series"]
PAIR: Final = "pair"
SERIES: Final = "series"
MAX_DATES, DAYS_PER_YEAR = 256, 365.25
_DAY_BAND, _DATE_SEPARATOR, _EPOCH = "day", "#@", date(1970, 1, 1)
# 2020-06-04 or 20200604 with an optional time, or the year and day of HLS and MODIS: 2020156T143729, A2020156.
DATE_PATTERN = re.compile(
    r"(?i)(?<!\d)(?:(?P<year>(?:19[7-9]|20\d)\d)(?P<separator>[-_./]?)(?P<month>[01]\d)(?P=separator)(?P<day>[0-3]\d)"
    r"(?:t?\d{6}|t\d\d[-:]\d\d[-:]\d\d)?"
    r"|(?:(?<=\.a)|(?<=doy)|(?=\d{7}t\d{6}))(?P<ordinal>(?:19[7-9]|20\d)\d[0-3]\d\d)(?:t\d{6})?)(?!\d)"
)


def parse_date(text: str) -> date | None:
    """Return the first valid date in `text`. In a product's name that is the acquisition, and not the processing."""
    for match in DATE_PATTERN.finditer(text):
        with suppress(ValueError):
            if match["ordinal"]:
                return datetime.strptime(match["ordinal"], "%Y%j").date()
            return date(int(match["year"]), int(match["month"]), int(match["day"]))
    return None


def parse_period(text: str) -> tuple[date, date]:
    """Return the first and the last day of a year, a month or a day, or of a range `START/END`. `..` is an open end."""

    def parse_bounds(part: str) -> tuple[date, date]:
        if part in ("", ".."):
            return date.min, date.max
        if match := re.fullmatch(r"((?:19|20)\d\d)(?:-(0[1-9]|1[0-2]))?", part):
            year, last_month = int(match[1]), int(match[2] or 12)
            return date(year, int(match[2] or 1), 1), date(year, last_month, monthrange(year, last_month)[1])
        if len(DATE_PATTERN.findall(part)) == 1 and (day := parse_date(part)):
            return day, day
        raise UserError(
            f"--dates has {text!r} where a date such as 2020-06-04 should be, or a period such as 2020-06/2020-08."
        )

    parts = [part.strip() for part in text.split("/")] if text.count("/") == 1 else [text.strip() or "none"]
    first, last = parse_bounds(parts[0])[0], parse_bounds(parts[-1])[1]
    require(first <= last, f"--dates {text} ends before it starts. Write START/END.")
    return first, last


def count_epoch_days(value: date) -> int:
    return (value - _EPOCH).days


def list_channels(bands: Sequence[str], layout: DateLayout | None, date_count: int) -> list[str]:
    """Return the channel names of `date_count` dates of `bands`. `describe_band` resolves them to their bands."""
    if layout is None:
        return [*bands]
    names = [*bands, _DAY_BAND] if layout == SERIES else bands
    return [f"{name}{_DATE_SEPARATOR}{index}" for index in range(date_count) for name in names]


def split_channels(channels: Sequence[str]) -> tuple[list[str], DateLayout | None, int]:
    """Return the arguments of `list_channels` that give `channels`."""
    last_name, separator, last_index = channels[-1].rpartition(_DATE_SEPARATOR)
    if not separator:
        return [*channels], None, 1
    date_count = int(last_index) + 1
    names = [channel.rpartition(_DATE_SEPARATOR)[0] for channel in channels[: len(channels) // date_count]]
    return (names[:-1], SERIES, date_count) if last_name == _DAY_BAND else (names, PAIR, date_count)
