"""The entries of metrics.json: metrics beside their baselines, with 95 % intervals."""

from typing import Any

import numpy as np

from bimim.reporting.report import CHIP_OVERLAP_KEY, WINDOW_OVERLAP_KEY
from finetune.evaluation.bootstrap import Bootstrap, Interval, compute_interval
from finetune.evaluation.metrics import MetricArrays, Metrics, get_metric_sign

Summary = dict[str, Any]  # the contents of metrics.json
_UNBOUNDED_METRICS = ("rmse", "mae", "r2")


def summarize_evaluation(
    metrics: Metrics, baselines: dict[str, Metrics], class_names: list[str], split_name: str, seed: int
) -> Summary:
    """Return the summary of `metrics` on the split `split_name`, with `baselines` from best to worst."""
    bootstrap, main_name = Bootstrap(metrics.unit_ids, seed), metrics.main_name
    (resampled, class_resampled), columns = metrics.compute_resampled(bootstrap), metrics.compute_class_metrics()
    summary: Summary = metrics.compute_summary() | {"scored_part": split_name, "main_score": main_name}
    summary.update(bootstrap_units=bootstrap.unit_count, intervals=_compute_intervals(resampled, bootstrap.unit_count))
    summary.update(floors={}, floor_intervals={}, difference_intervals={}, per_class={}, class_intervals={})
    for name, baseline in sorted(baselines.items(), key=lambda item: -item[1].selection_metric):
        baseline_resampled = baseline.compute_resampled(bootstrap)[0]
        differences = resampled[main_name] - baseline_resampled[main_name]
        summary["floors"][name] = baseline.compute_summary()
        summary["floor_intervals"][name] = _compute_intervals(baseline_resampled, bootstrap.unit_count)
        summary["difference_intervals"][name] = bootstrap.compute_difference_interval(differences)
    for index, (name, unit_count) in enumerate(zip(class_names, metrics.count_class_units(), strict=False)):
        values = {key: column[index].item() for key, column in columns.items()}
        summary["per_class"][name] = {key: None if np.isnan(value) else value for key, value in values.items()}
        resamples = {key: column[:, index] for key, column in class_resampled.items()}
        summary["class_intervals"][name] = _compute_intervals(resamples, unit_count)
    return summary | {"beats_floor": not list_unbeaten_baselines(summary)} | metrics.export_details()


def summarize_repeats(summary_by_seed: dict[int, Summary]) -> Summary:
    """Return the mean and the sample standard deviation of each metric over the seeds."""
    runs = [*summary_by_seed.values()]
    main_name = runs[0]["main_score"]
    names = [name for name in list_metric_names(runs[0]) if name != "count"]

    def average_metrics(entries: list[dict[str, float]]) -> dict[str, Any]:
        values = np.array([[entry[name] for name in names] for entry in entries])
        mean, std = (dict(zip(names, row.tolist(), strict=True)) for row in (values.mean(0), values.std(0, ddof=1)))
        return mean | {"std": std}

    def average_intervals(*keys: str) -> Interval:
        """The seeds share their data, so more seeds do not narrow an interval. Runs of early releases have none."""
        entries: list[Any] = runs
        for key in keys:
            entries = [entry and entry.get(key) for entry in entries]
        return np.mean(entries, 0).tolist() if all(entries) else None

    baselines = {name: average_metrics([run["floors"][name] for run in runs]) for name in runs[0]["floors"]}
    summary = average_metrics(runs) | {
        "count": runs[0]["count"],
        "seeds": [*summary_by_seed],
        "main_score": main_name,
        "floors": dict(sorted(baselines.items(), key=lambda item: -get_metric_sign(main_name) * item[1][main_name])),
        "intervals": {name: average_intervals("intervals", name) for name in names},
        "floor_intervals": {
            baseline: {name: average_intervals("floor_intervals", baseline, name) for name in names}
            for baseline in baselines
        },
        "difference_intervals": {name: average_intervals("difference_intervals", name) for name in baselines},
    }
    if all("ece" in run for run in runs):
        summary["ece"] = float(np.mean([run["ece"] for run in runs]))
    for key in (WINDOW_OVERLAP_KEY, CHIP_OVERLAP_KEY):
        if any(key in run for run in runs):
            summary[key] = float(np.mean([run.get(key, 0) for run in runs]))
    return summary | {"beats_floor": not list_unbeaten_baselines(summary)}


def list_metric_names(summary: Summary) -> list[str]:
    """Return the keys of `summary` that hold the model's metrics, which are those that a baseline has too."""
    return [name for name in next(iter(summary["floors"].values())) if name != "std"]


def list_unbeaten_baselines(summary: Summary) -> list[str]:
    """Return the baselines for which the interval of the difference is not entirely on the better side of zero."""
    intervals, sign = summary.get("difference_intervals", {}), get_metric_sign(summary["main_score"])
    return [name for name in summary["floors"] if min(sign * bound for bound in intervals.get(name) or [0]) <= 0]


def compute_main_interval(metrics: Metrics, seed: int) -> Interval:
    return summarize_evaluation(metrics, {}, [], "", seed)["intervals"][metrics.main_name]


def _compute_intervals(resampled: MetricArrays, unit_count: int) -> dict[str, Interval]:
    return {
        name: compute_interval(values, unit_count, is_percentage=name not in _UNBOUNDED_METRICS)
        for name, values in resampled.items()
    }
