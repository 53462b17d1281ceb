"""The pixels that changed between two dates."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bimim.dates import PAIR
from bimim.errors import require
from bimim.reporting.report import CHANGE_VECTOR_BASELINE, PAIR_FOREST_BASELINE
from bimim.runtime.inference import InferenceRuntime
from finetune.data.records import TRAIN, LabelledSet
from finetune.data.splits import Split
from finetune.data.targets import ChangeTargets
from finetune.evaluation.baselines import MAX_FOREST_TRAIN_PIXELS, predict_with_forest
from finetune.evaluation.evaluator import DenseEvaluator
from finetune.evaluation.metrics import ChangeMetrics, Metrics
from finetune.inference.sliding_window import DEFAULT_OVERLAP, Tiling
from finetune.models.task_models import HeadConfig, TaskModel
from finetune.tasks.segmentation import Segmentation

if TYPE_CHECKING:
    from finetune.options import FinetuneOptions

_DEFAULT_WIDTH, _MAX_QUERY_PIXELS = 16, 500_000


class ChangeDetection(Segmentation):
    recipe, target_format, date_layout = "change", ChangeTargets(), PAIR
    metrics_class = ChangeMetrics  # type: ignore[assignment]

    def is_default_for(self, labelled: LabelledSet) -> bool:
        return labelled.has_masks

    def check_options(self, options: FinetuneOptions) -> None:
        self.reject_single_date_options(options)
        require(not options.lora_rank, "--lora-rank is not for change detection, which trains few of the blocks.")

    def configure_head(self, head: HeadConfig, encoder_width: int, options: FinetuneOptions) -> HeadConfig:
        width = options.head.width or _DEFAULT_WIDTH
        return replace(head, width=width, level_count=options.head.levels, is_gated=options.head.gated)

    def get_training_class(self) -> Any:
        from finetune.tasks.change_training import ChangeTraining

        return ChangeTraining

    def fit_statistics(self, model: Any, targets: np.ndarray, spectra: np.ndarray) -> None:
        model.spectra.fit_whitening(torch.from_numpy(spectra).reshape(-1, len(model.bands)))
        model.freeze_unused_parameters()

    def evaluate_baselines(self, evaluator: DenseEvaluator, split: Split, seed: int) -> dict[str, Metrics]:
        targets, queries, unit_ids = evaluator.sample_pixels(split.evaluation_indices, _MAX_QUERY_PIXELS, seed)
        if not len(split[TRAIN]):
            return self.evaluate_constant(evaluator, targets, unit_ids)
        train_targets, pairs, _ = evaluator.sample_pixels(split[TRAIN], MAX_FOREST_TRAIN_PIXELS, seed)
        differences, query_differences = (np.subtract(*np.hsplit(values, 2)) for values in (pairs, queries))
        features, query_features = np.hstack([pairs, differences]), np.hstack([queries, query_differences])
        predictions = {
            CHANGE_VECTOR_BASELINE: predict_with_change_vector(differences, train_targets, query_differences),
            PAIR_FOREST_BASELINE: predict_with_forest(features, train_targets, query_features, seed),
        }
        return {name: evaluator.compute_metrics(targets, values, unit_ids) for name, values in predictions.items()}

    def build_tiling(self, model: TaskModel, runtime: InferenceRuntime, overlap: float = DEFAULT_OVERLAP) -> Tiling:
        return Tiling.create(model, runtime, 2 * len(model.bands), model.config.image_size, overlap)


def predict_with_change_vector(differences: np.ndarray, targets: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Threshold the length of the standardised band differences, at the value with the best F1 on `targets`."""
    scales = np.maximum(np.nanstd(differences, 0), 1e-9)
    lengths, query_lengths = (np.nansum((values / scales) ** 2, 1) for values in (differences, queries))
    order = np.argsort(-lengths)
    detected_counts = np.cumsum(targets[order] > 0)
    best_index = np.argmax(detected_counts / (detected_counts[-1] + np.arange(1, len(order) + 1)))
    changed_class = 1 + np.bincount(targets, minlength=2)[1:].argmax()
    return np.where(query_lengths >= lengths[order[best_index]], changed_class, 0)
