"""Writes a summary as metrics.json and report.html."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from bimim.errors import format_truncated_list
from bimim.reporting import report
from bimim.reporting.plots import plot_heatmap, plot_reliability
from bimim.reporting.report import CHIP_OVERLAP_KEY, WINDOW_OVERLAP_KEY, Section
from bimim.utils.files import write_json
from finetune.evaluation.bootstrap import Interval
from finetune.evaluation.calibration import MIN_UNIT_COUNT
from finetune.evaluation.summary import Summary, list_metric_names, list_unbeaten_baselines, summarize_repeats

log = logging.getLogger("bimim.finetune")
_MAX_PLOTTED_CLASSES = 100
_PRECISION_NOTE = (
    "Precision, or user's accuracy, is the percentage of a class's predictions that are correct. Recall, or producer's "
    "accuracy, is the percentage of its labels that are found. Both count labels; `bimim area` estimates them by area."
)


def get_display_name(key: str) -> str:
    """Return the name of a metric or baseline in reports. One that a task adds is displayed as its key."""
    return (report.METRIC_NAMES | report.BASELINE_NAMES).get(key, key)


def format_metric(value: float | None) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None or np.isnan(value) else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def format_interval(interval: Interval) -> str:
    return f"{format_metric(interval[0])} to {format_metric(interval[1])}" if interval else "none"


def format_headline(summary: Summary) -> dict[str, str]:
    """Return the model's metrics by display name, each with its interval if it has one."""
    return _format_metrics({name: summary[name] for name in list_metric_names(summary)}, summary.get("intervals", {}))


def format_baseline_comparison(summary: Summary) -> str:
    """Compare the model with the best baseline that it does not beat or, if it beats all, with the best one."""
    main_name, name = summary["main_score"], [*list_unbeaten_baselines(summary), *summary["floors"]][0]
    comparison = (
        f"{format_metric(summary[main_name])} {get_display_name(main_name)} against "
        f"{format_metric(summary['floors'][name][main_name])} for {get_display_name(name)}"
    )
    overlap = ""
    if WINDOW_OVERLAP_KEY in summary:
        overlap += f" {summary[WINDOW_OVERLAP_KEY]:.0f} % of the evaluated windows contain a training pixel."
    if CHIP_OVERLAP_KEY in summary:
        overlap += f" {summary[CHIP_OVERLAP_KEY]:.3g} % of the evaluated chips overlap another split."
    if not (interval := summary.get("difference_intervals", {}).get(name)):
        return f"The model has {comparison}. There is no interval to tell whether it beats its baseline.{overlap}"
    comparison += f" (95 % interval of the difference: {format_interval(interval)})"
    if summary["beats_floor"]:
        return f"The model beats its baseline: {comparison}.{overlap}"
    reason = "The difference may be chance" if interval[0] <= 0 <= interval[1] else "The simpler method is better here"
    return f"The model does NOT beat its baseline: {comparison}. {reason}.{overlap}"


def format_calibration(summary: Summary) -> str:
    calibration, text = summary["calibration"], f"The expected calibration error is {summary['ece']:.3f}"
    if calibration["temperature"] is None:
        return (
            f"{text}. The probabilities are not calibrated, which takes a val split of {MIN_UNIT_COUNT} or more "
            "independent groups of labels. Test labels are never used for that."
        )
    if "uncalibrated_ece" in calibration:
        method = " by cross-validation" * calibration["is_cross_validated"]
        text += f"{method} ({calibration['uncalibrated_ece']:.3f} uncalibrated)"
    return f"{text}, at the temperature {calibration['temperature']:g}, which was fitted on validation labels."


def write_results(directory: Path, title: str, summary: Summary, extra_sections: list[Section]) -> None:
    """Write the `summary` of one evaluation to `directory`. `extra_sections` follow the tables of metrics."""
    headline, class_metrics = format_headline(summary), summary["per_class"]
    table = [["", *headline], ["Model", *headline.values()]] + [
        [f"Baseline: {get_display_name(name)}", *_format_metrics(values, summary["floor_intervals"][name]).values()]
        for name, values in summary["floors"].items()
    ]
    text = (
        f"In percent, on the {summary['scored_part']} split, which was not used for model selection. In brackets are "
        f"95 % intervals, from resampling {summary['bootstrap_units']:,} groups of chips or blocks of pixels."
    )
    sections = [Section("Metrics", text, table)]
    if class_names := [*class_metrics]:
        rows = [_format_metrics(class_metrics[name], summary["class_intervals"][name]) for name in class_names]
        for row in rows:
            row.pop(get_display_name("accuracy"), None)  # it equals the recall
        table = [["Class", *rows[0]], *([name, *row.values()] for name, row in zip(class_names, rows, strict=True))]
        absent_names = format_truncated_list([name for name in class_names if not class_metrics[name]["count"]], 20)
        text = absent_names and f"Means exclude the classes that have no label in this split: {absent_names}."
        sections.append(Section("Classes", f"{_PRECISION_NOTE} {text}", table))
    if "confusion" in summary and len(class_names) <= _MAX_PLOTTED_CLASSES:
        matrix = np.array(summary["confusion"])
        percentages = 100 * matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
        figure = plot_heatmap(percentages, class_names, class_names, "true class", "predicted class")
        sections.append(Section("Confusion", "Each row in percent of that class's labels.", figures=[figure]))
    if calibration := summary.get("calibration"):
        figure = plot_reliability(calibration["confidence"], calibration["accuracy"], calibration["fraction"])
        text = "On the diagonal, predictions with a confidence of 0.8 are correct in 8 of 10 cases."
        sections.append(Section("Calibration", f"{format_calibration(summary)} {text}", figures=[figure]))
    _write_files(directory, title, summary, headline, sections + extra_sections)
    if calibration:
        log.info(format_calibration(summary))


def write_repeat_results(directory: Path, summary_by_seed: dict[int, Summary]) -> Summary:
    """Write the summary over several seeds to `directory`, and return it."""
    summary = summarize_repeats(summary_by_seed)
    names = list_metric_names(summary)

    def format_means(entry: dict[str, Any]) -> dict[str, str]:
        return {get_display_name(name): f"{format_metric(entry[name])} ± {entry['std'][name]:.2g}" for name in names}

    log.info(f"Over {len(summary_by_seed)} seeds:")
    headline, title = format_means(summary), f"{len(summary_by_seed)} seeds: {directory.name}"
    table = [
        ["", *headline],
        *([f"Seed {seed}", *(format_metric(run[name]) for name in names)] for seed, run in summary_by_seed.items()),
        ["Mean ± standard deviation", *headline.values()],
        ["95 % interval", *map(format_interval, summary["intervals"].values())],
    ]
    for name, baseline in summary["floors"].items():
        table.append([f"Baseline: {get_display_name(name)}", *format_means(baseline).values()])
    section = Section("Seeds", "Each seed has its own model and report, in seed-<n>/.", table)
    _write_files(directory, title, summary, headline, [section])
    return summary


def _format_metrics(values: dict[str, Any], intervals: dict[str, Interval]) -> dict[str, str]:
    suffixes = {name: f" ({format_interval(interval)})" for name, interval in intervals.items() if interval}
    return {get_display_name(name): format_metric(value) + suffixes.get(name, "") for name, value in values.items()}


def _write_files(directory: Path, title: str, summary: Summary, headline: dict, sections: list[Section]) -> None:
    report.write_report(directory / "report.html", title, headline, sections, format_baseline_comparison(summary))
    write_json(directory / "metrics.json", summary)
    log.info(", ".join(f"{name} {value}" for name, value in headline.items()))
    log.info(format_baseline_comparison(summary))
