"""Gap filling for the baseline of a time series, and the report's temporal profiles and importance of dates.

`series` is (N, T, C + 1): each date's bands and its day, which is NaN for a date without data.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bimim.bands import describe_band, find_nearest_wavelength
from bimim.dates import DAYS_PER_YEAR
from bimim.reporting.report import Section

_PERIOD_COUNT, _MAX_PROFILE_CLASSES = 6, 20
_PROFILE_NANOMETRES = (665, 833, 1614)


def align_years(days: np.ndarray) -> np.ndarray:
    """Shift each row of `days` (N, T) by whole years towards the median row, so that equal seasons coincide."""
    valid_days = np.ma.masked_invalid(days)
    middles = (valid_days.min(1) + valid_days.max(1)) / 2
    reference = np.quantile(middles.compressed(), 0.5, method="lower")
    return days - (DAYS_PER_YEAR * ((middles - reference) / DAYS_PER_YEAR).round()).filled(0)[:, None]


def fill_gaps(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate linearly onto T evenly spaced days that all samples share. Returns them, and the values (N, T, C)."""
    days, date_count = align_years(series[..., -1]), series.shape[1]
    grid = np.linspace(np.nanmin(days), np.nanmax(days), date_count)
    filled, positions = np.empty((*days.shape, series.shape[2] - 1), np.float32), np.arange(date_count)
    # The number of dates at or before each day of the grid. A date without data counts as the one before it.
    known_days = np.maximum.accumulate(np.nan_to_num(days, nan=-np.inf), 1)
    counts = np.stack([(known_days <= day).sum(1) for day in grid], 1)
    for band_index in range(filled.shape[2]):
        values = series[..., band_index]
        is_valid = np.isfinite(values) & np.isfinite(days)
        previous = np.maximum.accumulate(np.where(is_valid, positions, -1), 1)
        following = np.minimum.accumulate(np.where(is_valid, positions, date_count)[:, ::-1], 1)[:, ::-1]
        left = np.take_along_axis(np.pad(previous, ((0, 0), (1, 0)), constant_values=-1), counts, 1)
        right = np.take_along_axis(np.pad(following, ((0, 0), (0, 1)), constant_values=date_count), counts, 1)
        ends = [np.where(left < 0, right, left), np.where(right == date_count, left, right)]
        (left_day, right_day), (left_value, right_value) = (
            [np.take_along_axis(array, end.clip(0, date_count - 1), 1) for end in ends] for array in (days, values)
        )
        fractions = ((grid - left_day) / np.maximum(right_day - left_day, 1)).clip(0, 1)
        filled[..., band_index] = left_value + fractions * (right_value - left_value)
    return grid, filled


def build_profile_section(series: np.ndarray, labels: np.ndarray, class_names: list[str], bands: list[str]) -> Section:
    """Plot the median and the quartiles of each class over time, in red, near infrared and SWIR where they exist."""
    from matplotlib.figure import Figure

    from bimim.reporting.colors import assign_class_colors
    from bimim.reporting.plots import add_legend

    nearest_bands = (find_nearest_wavelength(nanometres, bands) for nanometres in _PROFILE_NANOMETRES)
    names, (grid, values) = [*dict.fromkeys(filter(None, nearest_bands))] or bands[:3], fill_gaps(series)
    dates, colors = grid.round().astype("datetime64[D]"), assign_class_colors(class_names) / 255
    figure, class_indices = Figure((11, 3.4), layout="constrained"), np.unique(labels)[:_MAX_PROFILE_CLASSES]
    for axis, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for index in class_indices:
            low, median, high = np.nanpercentile(values[labels == index, :, bands.index(name)], [25, 50, 75], axis=0)
            axis.plot(dates, median, color=colors[index])
            axis.fill_between(dates, low, high, color=colors[index], alpha=0.15, linewidth=0)
        axis.set_title(f"{name} {describe_band(name).role}", fontsize=10)
        axis.tick_params(axis="x", labelrotation=45, labelsize=8)
    add_legend(figure, class_names, class_indices)
    text = "The median and the quartiles of each class in the evaluated split. Other years are shifted onto these."
    return Section("Temporal profiles", text, figures=[figure])


def build_importance_section(
    days: np.ndarray, labels: np.ndarray, class_names: list[str], predict: Callable[[np.ndarray], Any]
) -> Section:
    """Measure how much the true class's probability falls when the dates of one period are removed.

    `predict` takes a mask of the `days` (N, T) to remove, and returns the probabilities (N, K).
    """
    from bimim.reporting.plots import plot_heatmap

    days, samples, class_indices = align_years(days), np.arange(len(labels)), np.unique(labels)
    distinct_days = np.unique(days[np.isfinite(days)])
    periods = np.array_split(distinct_days, min(_PERIOD_COUNT, len(distinct_days)))
    reference = predict(np.zeros(days.shape, bool))[samples, labels]
    losses = np.stack([100 * (reference - predict(np.isin(days, period))[samples, labels]) for period in periods], 1)
    rows = np.array([losses.mean(0), *(losses[labels == index].mean(0) for index in class_indices)])
    columns = [" to ".join(dict.fromkeys(period[[0, -1]].astype("datetime64[D]").astype(str))) for period in periods]
    names = ["All classes", *(class_names[index] for index in class_indices)][: _MAX_PROFILE_CLASSES + 1]
    figure = plot_heatmap(rows[: len(names)], names, columns, "true class", "removed dates")
    text = f"The points of probability that the true class loses without a period's dates, on {len(labels):,} samples."
    return Section("Which dates mattered", text, figures=[figure])
