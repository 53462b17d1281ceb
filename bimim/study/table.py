"""Writes the results of a study as Markdown, JSON and an HTML report with each row's figures."""

from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.figure import Figure

from bimim.reporting.report import BASELINE_NAMES, METRIC_NAMES, WINDOW_OVERLAP_KEY, Section, save_figures, write_report
from bimim.study.rows import Row
from bimim.utils.files import escape_markdown, write_json, write_text

_METRICS = ("linear", "knn", "oa", "aa", "kappa", "miou", "map", "rmse")


class RowResult(NamedTuple):
    row: Row
    run_directory: Path  # of the first seed
    runs: list[dict[str, Any]]  # the metrics of each seed


def write_tables(directory: Path, title: str, results: list[RowResult]) -> str:
    """Write report.html, metrics.json and table.md to `directory`, and return the Markdown."""
    names = [name for name in _METRICS if all(name in result.runs[0] for result in results)]
    names = names[:2] if "linear" in names else names
    rows = [["", "Reported", *(METRIC_NAMES[name] for name in names), "Seeds", "Parameters", "Training, s"]]
    for row, _, runs in results:
        cells = [_format_mean_std([run[name] for run in runs]) for name in names]
        parameter_count = f"{runs[0]['parameters']:,}" if "parameters" in runs[0] else ""
        seconds = f"{mean(run['seconds'] for run in runs):,.0f}"
        rows.append([row.label, str(row.reported or ""), *cells, str(len(runs)), parameter_count, seconds])
    table = _drop_empty_columns(rows)
    plots = [Section("Score against time", figures=[_plot_against_time(results, names[0])])] if names else []
    save_figures(plots, directory)
    baselines = _tabulate_baselines(results, "oa" if "linear" in names else names[0]) if names else []
    note = "Mean ± sample standard deviation over seeds. Each run has its own report; the figures are the first seed's."
    sections = [Section("Scores", note, table), *plots, Section("Baselines", table=baselines)]
    for row, run_directory, _ in results:
        for path in sorted(run_directory.glob("pictures/*.png")):
            sections.append(Section(f"{row.label}: {path.stem.replace('_', ' ')}", figures=[path.read_bytes()]))
    write_report(directory / "report.html", f"Study: {title}", {}, sections)
    write_json(directory / "metrics.json", {row.label: runs for row, _, runs in results})
    markdown = "\n\n".join(map(_format_markdown, filter(None, (table, baselines))))
    write_text(directory / "table.md", markdown + "\n")
    return markdown


def _plot_against_time(results: list[RowResult], metric: str) -> Figure:
    """Plot `metric` against training time. Rows that differ only in `seconds` are connected by a line."""
    curves: dict[str, list[tuple[float, float, float]]] = {}
    for row, _, runs in results:
        values = [run[metric] for run in runs]
        point = mean(run["seconds"] for run in runs), mean(values), stdev(values) if len(values) > 1 else 0.0
        curves.setdefault(row.name, []).append(point)
    figure = Figure(figsize=(9, max(4, 0.24 * len(curves))), layout="constrained")
    axis = figure.subplots(subplot_kw={"xlabel": "training time, s", "ylabel": f"{METRIC_NAMES[metric]}, mean ± std"})
    for index, (name, points) in enumerate(curves.items()):
        color, marker = colormaps["tab10"](index % 10), "os^D"[index // 10 % 4]
        seconds, means, stds = zip(*sorted(points), strict=True)
        axis.errorbar(seconds, means, stds, label=name[:60], capsize=3, color=color, marker=marker)
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def _tabulate_baselines(results: list[RowResult], metric: str) -> list[list[str]]:
    """Return the mean `metric` of each baseline. Rows with equal values are merged into one line."""
    labels_by_cells: dict[tuple[str, ...], list[str]] = {}
    for row, _, runs in results:
        columns = [[run["floors"][name][metric] for run in runs if name in run["floors"]] for name in BASELINE_NAMES]
        columns.append([run[WINDOW_OVERLAP_KEY] for run in runs if WINDOW_OVERLAP_KEY in run])
        cells = tuple(f"{mean(values):.1f}" if values else "" for values in columns)
        labels_by_cells.setdefault(cells, []).append(row.label)
    header = [f"Baselines, {METRIC_NAMES[metric]}", *BASELINE_NAMES.values(), "windows with a training pixel, %"]
    return _drop_empty_columns([header, *(["; ".join(labels), *cells] for cells, labels in labels_by_cells.items())])


def _drop_empty_columns(table: list[list[str]]) -> list[list[str]]:
    indices = [index for index in range(len(table[0])) if any(row[index] for row in table[1:])]
    return [[row[index] for index in indices] for row in table]


def _format_mean_std(values: list[float]) -> str:
    return f"{mean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def _format_markdown(table: list[list[str]]) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
