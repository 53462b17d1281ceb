"""Labels on whole chips: one class, or any number of classes."""

from typing import Any

import numpy as np
from torch import Tensor

from bimim.reporting.report import LOGISTIC_BASELINE, Section
from bimim.runtime.inference import InferenceRuntime
from finetune.data.records import TRAIN, LabelledSet
from finetune.data.splits import Split
from finetune.data.targets import ImageClassTargets, MultilabelTargets
from finetune.evaluation.baselines import predict_with_logistic_regression
from finetune.evaluation.evaluator import ChipEvaluator, EvaluationResult
from finetune.evaluation.metrics import ConfusionMetrics, Metrics, MultilabelMetrics
from finetune.inference.sliding_window import DEFAULT_OVERLAP, Tiling
from finetune.inference.writers import MapProduct
from finetune.losses import MultilabelLoss
from finetune.models.task_models import TaskModel
from finetune.tasks.base import FinetuneTask, select_task
from shards.transforms import resize_images


class ChipTask(FinetuneTask):
    """A task whose model sees a whole chip, resized. Its map has one cell for each chip."""

    evaluator_class = ChipEvaluator

    def get_training_class(self) -> Any:
        from finetune.tasks.training import ChipTraining

        return ChipTraining

    def evaluate_baselines(self, evaluator: ChipEvaluator, split: Split, seed: int) -> dict[str, Metrics]:
        train_indices, indices = split[TRAIN], split.evaluation_indices
        targets, unit_ids = evaluator.get_targets(indices), evaluator.group_ids[indices]
        if not len(train_indices):
            return self.evaluate_constant(evaluator, targets, unit_ids)
        features, queries = map(evaluator.dataset.compute_band_statistics, (train_indices, indices))
        predictions = predict_with_logistic_regression(features, evaluator.get_targets(train_indices), queries)
        return {LOGISTIC_BASELINE: evaluator.compute_metrics(targets, predictions, unit_ids)}

    def build_figures(self, model: TaskModel, evaluator: Any, split: Split, result: EvaluationResult) -> list[Section]:
        from finetune.evaluation.figures import build_example_sections, plot_chip_classes

        return build_example_sections(model, evaluator, split.evaluation_indices, result, plot_chip_classes)

    def build_tiling(self, model: TaskModel, runtime: InferenceRuntime, overlap: float = DEFAULT_OVERLAP) -> Tiling:
        def classify_tiles(tiles: Tensor) -> Tensor:
            return model(resize_images(tiles, model.config.image_size))[..., None, None]

        chip_size = model.config.chip_size
        return Tiling.create(classify_tiles, runtime, len(model.bands), chip_size, DEFAULT_OVERLAP, chip_size)


class Classification(ChipTask):
    recipe, target_format, metrics_class = "classify", ImageClassTargets(), ConfusionMetrics

    def is_default_for(self, labelled: LabelledSet) -> bool:
        return not labelled.has_masks and not labelled.has_multiple_labels

    def resolve_for_labels(self, labelled: LabelledSet, data_name: str) -> FinetuneTask:
        """The classification recipes also serve chips that have several labels."""
        if not labelled.has_masks and labelled.has_multiple_labels:
            return select_task(labelled)
        return super().resolve_for_labels(labelled, data_name)

    def measure_errors(self, targets: Tensor, outputs: Tensor, predictions: Tensor) -> Tensor:
        return outputs.softmax(1).amax(1) * (predictions != targets)


class MultilabelClassification(ChipTask):
    recipe, target_format = "multilabel", MultilabelTargets()
    loss_class, metrics_class = MultilabelLoss, MultilabelMetrics

    def is_default_for(self, labelled: LabelledSet) -> bool:
        return not labelled.has_masks and labelled.has_multiple_labels

    def encode_chip_labels(self, counts: np.ndarray) -> np.ndarray:
        return counts

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def fit_constant(self, targets: np.ndarray) -> Any:
        return targets.mean(0)

    def compute_probabilities(self, outputs: Tensor, dim: int = 1) -> Tensor:
        return outputs.sigmoid()

    def select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        return np.flatnonzero(probabilities >= 0.5)

    def build_products(self, model: TaskModel, runtime: InferenceRuntime, with_probabilities: bool) -> list[MapProduct]:
        """No single class describes a cell, so the map holds the probabilities."""
        return [self.build_probability_product(model, "")]
