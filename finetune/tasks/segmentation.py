"""A class for every pixel of a chip."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bimim.errors import require
from bimim.reporting.report import FOREST_BASELINE, Section
from bimim.runtime.inference import InferenceRuntime
from finetune.data.records import TRAIN, LabelledSet
from finetune.data.splits import Split
from finetune.data.targets import PixelClassTargets
from finetune.evaluation.baselines import MAX_FOREST_QUERY_PIXELS, MAX_FOREST_TRAIN_PIXELS, predict_with_forest
from finetune.evaluation.evaluator import DenseEvaluator, EvaluationResult
from finetune.evaluation.metrics import Metrics, SegmentationMetrics
from finetune.inference.sliding_window import DEFAULT_OVERLAP, Tiling
from finetune.losses import SegmentationLoss
from finetune.models.task_models import HeadConfig, TaskModel
from finetune.tasks.base import FinetuneTask

if TYPE_CHECKING:
    from finetune.options import FinetuneOptions

_MAX_SAMPLED_PIXELS, _MAX_SAMPLED_CHIPS = 50_000, 2_000


class DenseTask(FinetuneTask):
    """A task whose labels are masks, and whose model has an output for every pixel."""

    evaluator_class = DenseEvaluator

    def resolve_for_labels(self, labelled: LabelledSet, data_name: str) -> FinetuneTask:
        require(
            not labelled.is_split_by_pixel,
            f"Label maps split {data_name} pixel by pixel, so use a recipe that labels a window's centre, "
            "such as --config pixel.",
        )
        return super().resolve_for_labels(labelled, data_name)

    def build_model(self, options: FinetuneOptions, evaluator: DenseEvaluator, train_indices: np.ndarray) -> TaskModel:
        model = super().build_model(options, evaluator, train_indices)
        indices = train_indices[:: len(train_indices) // _MAX_SAMPLED_CHIPS + 1]
        self.fit_statistics(model, *evaluator.sample_pixels(indices, _MAX_SAMPLED_PIXELS, options.seed)[:2])
        return model

    def configure_head(self, head: HeadConfig, encoder_width: int, options: FinetuneOptions) -> HeadConfig:
        width = options.head.width or int(np.clip(encoder_width // 32 * 8, 32, 256))
        return replace(
            head, width=width, pixel_width=options.head.pixel_width, has_neighbourhood=options.head.neighbourhood
        )

    def fit_statistics(self, model: Any, targets: np.ndarray, spectra: np.ndarray) -> None:
        """Fit the parts of `model` that are not learned to training `targets` (N,) and `spectra` (N, C)."""
        if model.config.pixel_width:
            model.head.spectra.fit_whitening(torch.from_numpy(spectra))

    def get_training_class(self) -> Any:
        from finetune.tasks.training import DenseTraining

        return DenseTraining

    def evaluate_baselines(self, evaluator: DenseEvaluator, split: Split, seed: int) -> dict[str, Metrics]:
        targets, queries, unit_ids = evaluator.sample_pixels(split.evaluation_indices, MAX_FOREST_QUERY_PIXELS, seed)
        if not len(split[TRAIN]):
            return self.evaluate_constant(evaluator, targets, unit_ids)
        train_targets, spectra, _ = evaluator.sample_pixels(split[TRAIN], MAX_FOREST_TRAIN_PIXELS, seed)
        predictions = predict_with_forest(spectra, train_targets, queries, seed)
        return {FOREST_BASELINE: evaluator.compute_metrics(targets, predictions, unit_ids)}

    def build_tiling(self, model: TaskModel, runtime: InferenceRuntime, overlap: float = DEFAULT_OVERLAP) -> Tiling:
        return Tiling.create(model, runtime, len(model.bands), model.config.image_size, overlap)


class Segmentation(DenseTask):
    recipe, target_format = "segment", PixelClassTargets()
    loss_class, metrics_class = SegmentationLoss, SegmentationMetrics

    def is_default_for(self, labelled: LabelledSet) -> bool:
        return labelled.has_masks and not (labelled.is_split_by_pixel or labelled.is_hyperspectral)

    def measure_errors(self, targets: Tensor, outputs: Tensor, predictions: Tensor) -> Tensor:
        return ((predictions != targets) & (targets >= 0)).flatten(1).sum(1)

    def build_figures(self, model: TaskModel, evaluator: Any, split: Split, result: EvaluationResult) -> list[Section]:
        from finetune.evaluation.figures import build_example_sections, plot_class_masks

        return build_example_sections(model, evaluator, split.evaluation_indices, result, plot_class_masks)
