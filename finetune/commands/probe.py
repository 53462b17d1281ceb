"""Evaluate an encoder's frozen features with kNN and a linear classifier, or rank several."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bimim.bands import choose_bands, get_band_indices
from bimim.cli import run_as_program
from bimim.dates import list_channels, split_channels
from bimim.errors import require, require_positive
from bimim.models.config import InputSpec
from bimim.models.series import SeriesEncoder
from bimim.options import parse
from bimim.pretrained.loading import initialize_encoder, read_model_bands
from bimim.pretrained.options import ModelOptions
from bimim.probes import predict_with_probes
from bimim.reporting.report import METRIC_NAMES, Section
from bimim.runtime.distributed import run_with_heartbeat
from bimim.runtime.inference import start_inference
from bimim.utils.http import redact_url
from finetune.data.discovery import find_labelled_set
from finetune.data.records import TRAIN
from finetune.data.splits import Split
from finetune.evaluation.evaluator import ChipEvaluator
from finetune.evaluation.metrics import Metrics, merge_metrics
from finetune.evaluation.options import EvaluationOptions
from finetune.evaluation.ranking import Cost, ProbedEncoder, measure_cost, write_ranking
from finetune.evaluation.report import format_interval, format_metric, write_results
from finetune.evaluation.summary import Summary, compute_main_interval, summarize_evaluation
from finetune.models.builder import check_model_names
from finetune.tasks.base import select_task

log = logging.getLogger("bimim.finetune")
Draws = dict[str, list[Metrics]]  # by the name of a probe, its metrics for each draw of the labels


@dataclass(kw_only=True)
class ProbeOptions(EvaluationOptions):
    """Takes chips with one label each, and one or more encoders, which are ranked on the same split and not changed."""

    ref: list[str] | str = ""  # type: ignore[assignment]
    """Each encoder: a saved model, a public checkpoint, `timm:<name>` or `random`."""
    image_size: int | None = None
    """The size that chips are resized to: by default the size that the encoder was trained at."""
    repeats: int = 1
    """Draw the labelled chips this many times, and report the mean and standard deviation."""
    model: ModelOptions = field(default_factory=ModelOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "image_size", "repeats")
        require(self.refs, "Give at least one encoder.")
        for ref in self.refs:
            require(self.refs.count(ref) == 1, f"The encoder {redact_url(ref)} is given more than once.")

    @property
    def refs(self) -> list[str]:
        return [self.ref] if isinstance(self.ref, str) else self.ref

    def format_reference(self) -> list[str] | str:
        return redact_url(self.refs[0]) if len(self.refs) == 1 else [*map(redact_url, self.refs)]


def probe_encoder(options: ProbeOptions) -> Summary:
    """Probe each of `options.refs`, write the results to `options.out`, and return the contents of metrics.json."""
    for ref in options.refs:
        check_model_names(ref, options.model)
    task = select_task(labelled := find_labelled_set(options))
    require(
        not (labelled.has_masks or labelled.has_multiple_labels or labelled.points),
        f"A probe needs one label an image, and {options.data_name} is for `{task.name}`.",
    )
    with start_inference(options) as (accelerator, runtime):
        directory = options.check_output_directory(accelerator)
        bands = [*dict.fromkeys(band for ref in options.refs for band in read_model_bands(ref))]
        context = task.open_dataset(labelled, options, directory, accelerator, preferred_bands=bands)
        with context as (dataset, predefined):
            splits = [dataset.build_split(predefined, options.seed + repeat) for repeat in range(options.repeats)]
            dataset.check_trainable(splits[0])
            evaluator, spec = (
                ChipEvaluator(task, dataset, accelerator, runtime),
                dataset.compute_input_spec(splits[0][TRAIN]),
            )
            # All are loaded first, so that an error in the last does not discard the features of the others.
            encoders, results = {ref: _load_encoder(ref, options, spec) for ref in options.refs}, {}
            for ref in options.refs:
                features, cost = _compute_features(encoders.pop(ref), options, evaluator, splits)
                results[ref] = (
                    run_with_heartbeat(accelerator, partial(_evaluate_draws, evaluator, features, splits)),
                    cost,
                )
            return run_with_heartbeat(
                accelerator, lambda: _write_results(options, directory, evaluator, splits, results)
            )


def _load_encoder(ref: str, options: ProbeOptions, spec: InputSpec) -> Any:
    """Bands that were read for another encoder are left out, so that the results equal those of `ref` alone."""
    bands = {*choose_bands(None, spec.bands, options.data_name), *read_model_bands(ref)}
    spec = spec if options.bands else spec.select_bands([band for band in spec.bands if band in bands])
    torch.manual_seed(options.seed)
    return initialize_encoder(ref, options.model, spec, options.image_size).eval()


def _compute_features(
    encoder: Any, options: ProbeOptions, evaluator: ChipEvaluator, splits: list[Split]
) -> tuple[np.ndarray, Cost]:
    """Return the features (chips, F) of the chips in `splits` and, for a ranking, the cost of computing them."""
    dataset, device, size = evaluator.dataset, evaluator.runtime.device, options.image_size or encoder.config.image_size
    channels = list_channels(encoder.bands, *split_channels(dataset.bands)[1:])
    band_indices = torch.tensor(get_band_indices(channels, dataset.bands, options.data_name), device=device)
    model = SeriesEncoder(encoder) if options.time_series else encoder
    encoder.to(device)

    def encode_images(images: torch.Tensor) -> torch.Tensor:
        return model.compute_pooled_features(images.index_select(1, band_indices))

    indices = np.unique(np.concatenate([np.r_[split[TRAIN], split.evaluation_indices] for split in splits]))
    features, start_time = np.zeros((len(dataset.chips), model.pooled_feature_count), np.float32), time.perf_counter()
    features[indices] = evaluator.compute_features(encode_images, indices, size)
    chips_per_second = len(indices) / (time.perf_counter() - start_time)
    return features, measure_cost(encoder, size, chips_per_second) if len(options.refs) > 1 else {}


def _evaluate_draws(evaluator: ChipEvaluator, features: np.ndarray, splits: list[Split]) -> Draws:
    """Return the metrics of each probe on `features` (chips, F), for each of `splits`."""
    draws: Draws = {}
    for split in splits:
        train_indices, indices = split[TRAIN], split.evaluation_indices
        targets, unit_ids = evaluator.get_targets(indices), evaluator.group_ids[indices]
        predictions = predict_with_probes(
            features[train_indices], evaluator.get_targets(train_indices), features[indices]
        )
        for name, values in predictions.items():
            draws.setdefault(name, []).append(evaluator.compute_metrics(targets, values, unit_ids))
    return draws


def _write_results(
    options: ProbeOptions, directory: Path, evaluator: Any, splits: list[Split], results: dict[str, tuple[Draws, Cost]]
) -> Summary:
    """Write the report of the one encoder in `results`, or the ranking of several."""
    dataset, seed, encoders = evaluator.dataset, options.seed, []
    baselines = [evaluator.task.evaluate_baselines(evaluator, split, seed) for split in splits]
    (baseline_name,) = baselines[0]
    for ref, (draws, cost) in results.items():
        summary, metrics, section = _summarize_draws(
            draws | {"floor": [item[baseline_name] for item in baselines]}, baseline_name, dataset, splits[0], seed
        )
        encoders.append(ProbedEncoder(redact_url(ref), summary, metrics, cost))
    settings = Section("Settings", listing=options.format_yaml())
    options.save_settings(directory)
    dataset.save_split(splits[0], directory / "split.csv")
    if len(encoders) > 1:
        return write_ranking(directory, encoders, seed, settings)
    write_results(directory, f"Probe: {directory.name}", summary, [section, settings])
    log.info(f"kNN {summary['knn']:.1f}, linear {summary['linear']:.1f}. Report: {directory / 'report.html'}")
    return summary


def _summarize_draws(
    draws: Draws, baseline_name: str, dataset: Any, split: Split, seed: int
) -> tuple[Summary, Metrics, Section]:
    """Return the summary, the linear probe's pooled metrics and the table of `draws`. `split` is that of the first."""
    draw_count = len(draws["linear"])
    pooled = {name: merge_metrics(metrics, draw_count=draw_count) for name, metrics in draws.items()}
    baselines = {baseline_name: pooled["floor"]}
    summary = summarize_evaluation(pooled["linear"], baselines, dataset.classes.names, split.evaluation_name, seed)
    summary |= dataset.get_caveats(split)
    table = [["OA", "Mean", "Standard deviation", "95 % interval"]]
    for name, pooled_metrics in pooled.items():
        accuracies, std = np.array([metrics.selection_metric for metrics in draws[name]]), None
        mean, interval = float(accuracies.mean()), compute_main_interval(pooled_metrics, seed)
        if name != "floor":
            summary[name], summary["intervals"][name] = mean, interval
        if draw_count > 1:
            std = summary.setdefault("std", {})[name] = float(accuracies.std(ddof=1))
        table.append([METRIC_NAMES.get(name, "Baseline"), *map(format_metric, (mean, std)), format_interval(interval)])
    text = f"Over {draw_count} draws of the labels. The tables above are the linear probe's, with all draws pooled."
    return summary, pooled["linear"], Section("Probes", text, table)


def main(arguments: Sequence[str]) -> Summary:
    return probe_encoder(parse(ProbeOptions, arguments, "probe", positional=["ref..."]))


if __name__ == "__main__":
    run_as_program(main)
