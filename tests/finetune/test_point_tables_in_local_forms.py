"""Dates and numbers in a table of points' time series, as spreadsheets of different locales save them."""

from datetime import date

import numpy as np
import pytest

from bimim import UserError
from finetune.data.point_series import PointTable
from shards.reading.options import ReadOptions

DATES = (date(2020, 6, 4), date(2020, 6, 20))
ISO_DATES = [*map(str, DATES)]


def read_values(directory, dates, cells, columns="B04;B08"):
    path = directory / "points.csv"
    path.write_text(f"id;date;{columns}\n" + "".join(f"1;{text};{cells}\n" for text in dates), encoding="utf-8")
    return PointTable.read_csv(path, ReadOptions(bands="all")).values[0]


@pytest.mark.parametrize(
    "pattern", ["%d/%m/%Y", "%-m/%-d/%Y %-I:%M %p", "%d.%m.%y", "%-d %b %Y", "%B %-d, %Y", "%Y-%-m-%-d", "%Y%m%d"]
)
def test_date_spellings_give_the_same_days(tmp_path, pattern):
    days = read_values(tmp_path, [value.strftime(pattern) for value in DATES], "1;2")[:, -1]
    assert days.tolist() == [(value - date(1970, 1, 1)).days for value in DATES]


@pytest.mark.parametrize(
    ("cells", "columns", "expected"),
    [
        ("202;2,249", "B04;B08", [202, 2249]),
        ("1.202;2.249", "B04;B08", [1202, 2249]),
        ("202,5;2.249,5", "B04;B08", [202.5, 2249.5]),
        ("202;2\u00a0249", "B04;B08", [202, 2249]),
        ("-1,200;2,249.5", "B04;B08", [-1200, 2249.5]),
        ("0,202;1,024", "B04;B08", [0.202, 1.024]),
        ("0.202;1.024", "B04;B08", [0.202, 1.024]),
        ("2249;-12.345", "B04;VV", [2249, -12.345]),
        ("-9.120;-12.345", "VV;VH", [-9.12, -12.345]),
    ],
)
def test_thousands_separator_is_told_from_decimal_mark(tmp_path, cells, columns, expected):
    np.testing.assert_allclose(read_values(tmp_path, ISO_DATES, cells, columns)[0, :2], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("dates", "cells", "expected"),
    [
        (["04/06/2020", "05/07/2020"], "1;2", "line 2 has '04/06/2020', which may be 2020-04-06 or 2020-06-04"),
        (["20/06/2020", "06/21/2020"], "1;2", "line 3 has '06/21/2020' where a date"),
        (ISO_DATES, "-9,120;-12,345", "comma may mark decimals or thousands"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, dates, cells, expected):
    with pytest.raises(UserError, match=expected):
        read_values(tmp_path, dates, cells, "VV;VH")
