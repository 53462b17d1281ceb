"""A continuous value for every pixel of a chip."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from bimim.reporting.report import Section
from bimim.runtime.inference import InferenceRuntime
from finetune.data.splits import Split
from finetune.data.targets import RegressionTargets
from finetune.evaluation.evaluator import EvaluationResult
from finetune.evaluation.metrics import RegressionMetrics
from finetune.inference.writers import MapProduct, RasterLayout
from finetune.losses import RegressionLoss
from finetune.models.task_models import TaskModel
from finetune.tasks.segmentation import DenseTask


class Regression(DenseTask):
    recipe, target_format = "regress", RegressionTargets()
    loss_class, metrics_class = RegressionLoss, RegressionMetrics

    def fit_statistics(self, model: Any, targets: np.ndarray, spectra: np.ndarray) -> None:
        super().fit_statistics(model, targets, spectra)
        model.config = replace(model.config, target_mean=float(targets.mean()), target_std=float(targets.std()) or 1.0)

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def fit_constant(self, targets: np.ndarray) -> Any:
        return targets.mean()

    def build_figures(self, model: TaskModel, evaluator: Any, split: Split, result: EvaluationResult) -> list[Section]:
        from finetune.evaluation.figures import build_example_sections, plot_value_masks

        return build_example_sections(model, evaluator, split.evaluation_indices, result, plot_value_masks)

    def build_products(self, model: TaskModel, runtime: InferenceRuntime, with_probabilities: bool) -> list[MapProduct]:
        return [MapProduct("", RasterLayout("float32", np.nan, ["value"]))]
