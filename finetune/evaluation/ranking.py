"""Ranks probed encoders that share a split, with paired intervals and each one's cost."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bimim.reporting.report import LOGISTIC_BASELINE, Section, write_report
from bimim.reporting.tables import format_text_table
from bimim.utils.files import write_json
from finetune.evaluation.metrics import Metrics
from finetune.evaluation.report import format_baseline_comparison, format_metric
from finetune.evaluation.summary import Summary, summarize_evaluation
from shards.tables import write_table

log = logging.getLogger("bimim.finetune")
_COST_COLUMNS = ("parameters", "gflops", "chips_per_second", "image_size")
Cost = dict[str, float]  # by `_COST_COLUMNS`


class ProbedEncoder(NamedTuple):
    ref: str
    summary: Summary  # as for a probe of this encoder alone
    linear_metrics: Metrics  # pooled over the draws
    cost: Cost


@torch.no_grad()
def measure_cost(encoder: Any, image_size: int, chips_per_second: float) -> Cost:
    """Return the size and speed of `encoder`. A multiply-add of a convolution or a matrix product is two FLOPs."""
    image = next(encoder.parameters()).new_zeros(1, len(encoder.bands), image_size, image_size)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it omits some fused kernels
        encoder.compute_pooled_features(image)
    parameter_count = sum(parameter.numel() for parameter in encoder.parameters())
    values = (parameter_count, counter.get_total_flops() / 1e9, chips_per_second, image_size)
    return dict(zip(_COST_COLUMNS, values, strict=True))


def write_ranking(directory: Path, encoders: list[ProbedEncoder], seed: int, settings: Section) -> Summary:
    """Write the results to `directory`. Return the best encoder's summary, with every encoder's row as `ranking`."""
    indices = sorted(range(len(encoders)), key=lambda index: -encoders[index].summary["linear"])
    rows = [_build_row(encoders[index], encoders[indices[0]], seed) | {"index": index} for index in indices]
    encoders = [encoders[index] for index in indices]
    summary = encoders[0].summary | {"ranking": rows}
    table, verdict = _tabulate_rows(summary), _format_verdict(summary)
    text = (
        f"OA in percent on the {summary['scored_part']} split, with 95 % intervals. All encoders share the training "
        "and evaluated chips, so the interval of a difference is paired. GFLOPs are for one chip at the input size. "
        "The first encoder was selected on these chips, so its OA is slightly optimistic."
    )
    class_table = [["Class", *(encoder.ref for encoder in encoders)]] + [
        [name, *(format_metric(encoder.summary["per_class"][name]["accuracy"]) for encoder in encoders)]
        for name in summary["per_class"]
    ]
    sections = [
        Section("Ranking", text, table),
        Section("Classes", "The linear probe's accuracy.", class_table),
        settings,
    ]
    headline = {f"{row[0]}. {row[1]}": row[2] for row in table[1:-1]}
    write_report(directory / "report.html", f"Probes: {directory.name}", headline, sections, verdict)
    _write_csv(directory / "ranking.csv", rows)
    write_json(directory / "metrics.json", summary)
    log.info(f"\n{format_text_table(table)}\n\n{verdict}\nReport: {directory / 'report.html'}")
    return summary


def _build_row(encoder: ProbedEncoder, best: ProbedEncoder, seed: int) -> dict[str, Any]:
    summary = encoder.summary
    comparison = summarize_evaluation(encoder.linear_metrics, {"best": best.linear_metrics}, [], "", seed)
    intervals = {name: summary["intervals"][name] for name in ("linear", "knn")}
    return {
        "encoder": encoder.ref,
        **{name: summary[name] for name in ("linear", "knn", "beats_floor")},
        **({"std": {name: summary["std"][name] for name in intervals}} if "std" in summary else {}),
        "difference": summary["linear"] - best.summary["linear"],
        "intervals": intervals | {"difference": comparison["difference_intervals"]["best"]},
        **encoder.cost,
    }


def _tabulate_rows(summary: Summary) -> list[list[str]]:
    table = [["", "Encoder", "Linear", "kNN", "Linear minus first", "Parameters", "GFLOPs", "Chips/s", "Input"]]
    for rank, row in enumerate(summary["ranking"], 1):
        linear, knn, difference = (_format_estimate(row[name], interval) for name, interval in row["intervals"].items())
        cost = [f"{row['parameters'] / 1e6:.1f} M", *(format_metric(row[name]) for name in _COST_COLUMNS[1:3])]
        table.append(
            [str(rank), row["encoder"], linear, knn, difference * (rank > 1), *cost, f"{row['image_size']} px"]
        )
    baseline = _format_estimate(*(summary[key][LOGISTIC_BASELINE]["oa"] for key in ("floors", "floor_intervals")))
    return [*table, ["", "Baseline: band statistics", baseline, *[""] * (len(table[0]) - 3)]]


def _format_estimate(value: float, interval: list[float] | None) -> str:
    return f"{value:.1f} ({interval[0]:.1f} to {interval[1]:.1f})" if interval else f"{value:.1f}"


def _format_verdict(summary: Summary) -> str:
    best, *others = summary["ranking"]
    tied = [row["encoder"] for row in others if (row["intervals"]["difference"] or [0, 0])[1] >= 0]
    comparison = f", but its lead over {', '.join(tied)} may be chance" if tied else ", and beats all others"
    return f"{best['encoder']} ranks first{comparison}. {format_baseline_comparison(summary)}"


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    names = [*rows[0]["intervals"]]
    header = ["encoder", *(name + suffix for name in names for suffix in ("", "_low", "_high")), *_COST_COLUMNS]
    lines = []
    for row in rows:
        estimates = (value for name in names for value in (row[name], *(row["intervals"][name] or [None, None])))
        lines.append([row["encoder"], *estimates, *(row[name] for name in _COST_COLUMNS)])
    write_table(path, header, lines)
