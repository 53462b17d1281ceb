"""The interface of a fine-tuning task.

`evaluate` reads its chips before timm and matplotlib are imported, and `predict` seldom needs matplotlib. Task modules
therefore import the builder, the training classes and the figures only in the methods that use them.
"""

from __future__ import annotations

import logging
import pkgutil
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bimim.dates import PAIR, SERIES, DateLayout
from bimim.errors import UserError, format_flag, require
from bimim.pretrained.loading import initialize_encoder
from bimim.pretrained.options import RANDOM_INIT
from bimim.reporting.report import CONSTANT_BASELINE, Section
from bimim.runtime.inference import InferenceRuntime
from finetune.data.opening import open_chip_dataset
from finetune.data.records import DataOptions, LabelledSet
from finetune.data.splits import Split
from finetune.data.targets import TargetFormat
from finetune.evaluation.evaluator import EvaluationResult, Evaluator
from finetune.evaluation.metrics import Metrics
from finetune.evaluation.summary import Summary, summarize_evaluation
from finetune.inference.sliding_window import DEFAULT_OVERLAP, PixelStrips, PixelWindows, Tiling
from finetune.inference.writers import MapProduct, RasterLayout
from finetune.losses import ClassLoss
from finetune.models.task_models import HeadConfig, TaskModel
from finetune.task_registry import TASKS, get_model_class
from shards.sampler import create_permutation

if TYPE_CHECKING:
    from finetune.options import FinetuneOptions
    from finetune.tasks.training import SupervisedTraining

log = logging.getLogger("bimim.finetune")
MAX_FITTED_VALUES = 2**24  # of the training data to which a task-specific network's statistics are fitted
_DATE_DESCRIPTIONS = {None: "one date", PAIR: "two dates (--after)", SERIES: "a time series (--time-series)"}


@dataclass
class FinetuneTask(ABC):
    """One kind of labels, with its model, targets, loss, metrics, baselines, figures and map output.

    A task has no state but its name in `finetune.task_registry.TASKS`. The defaults are for one class a sample.
    """

    name: str
    recipe: ClassVar[str]  # applies when there is no --config
    target_format: ClassVar[TargetFormat]
    loss_class: ClassVar[type[ClassLoss]] = ClassLoss
    metrics_class: ClassVar[type[Metrics]]
    evaluator_class: ClassVar[type[Evaluator]]
    date_layout: ClassVar[DateLayout | None] = None  # of a task whose samples have several dates

    # Labels and options

    def is_default_for(self, labelled: LabelledSet) -> bool:
        """Return whether `labelled` implies this task when none is requested."""
        return False

    def resolve_for_labels(self, labelled: LabelledSet, data_name: str) -> FinetuneTask:
        """Return the task to run on `labelled` when this one is requested, or raise `UserError`."""
        if self.target_format.is_dense != labelled.has_masks:
            extent, recipe = "pixels" if labelled.has_masks else "whole images", select_task(labelled).recipe
            raise UserError(f"The task is {self.name}, but {data_name} has labels on {extent}. Use --config {recipe}.")
        return self

    def select_recipe(self, options: FinetuneOptions) -> str:
        return self.recipe

    def check_options(self, options: FinetuneOptions) -> None:
        """Reject `options` that do not suit this task, before any data is read."""
        from finetune.models.builder import check_teacher_task

        if options.distil.teacher:
            check_teacher_task(options.distil.teacher, self.name)

    def reject_single_date_options(self, options: FinetuneOptions) -> None:
        """Implement `check_options` for a task with a `date_layout`."""
        flags = {"network": options.network, "distil.teacher": options.distil.teacher}
        names = ("mixup", "cutmix", "drop_tokens", "drop_context")
        for name, value in (flags | {f"augment.{name}": getattr(options.augment, name) for name in names}).items():
            require(not value, f"{format_flag(name)} is for imagery of one date, and not for the task {self.name}.")

    def open_dataset(
        self, labelled: LabelledSet, options: DataOptions, out: Path, accelerator: Any, window: int = 1, **model: Any
    ) -> AbstractContextManager[Any]:
        """Return a context of the dataset and its predefined split. `model` holds the bands and classes of a model."""
        return open_chip_dataset(labelled, options, self.target_format, out, accelerator, **model)

    # Training

    def build_model(self, options: FinetuneOptions, evaluator: Any, train_indices: np.ndarray) -> TaskModel:
        """Return the model that a run starts from, with the statistics of the samples in `train_indices`."""
        from finetune.models.builder import build_specialist, load_specialist_weights

        dataset, init, model_class = evaluator.dataset, str(options.init), get_model_class(self.name)
        size, chip_size = self.get_sizes(options, dataset, train_indices)
        spec, classes = dataset.compute_input_spec(train_indices), dataset.classes
        head = HeadConfig(self.name, classes.names, classes.codes, size, chip_size, dataset.ignored_values)
        torch.manual_seed(options.seed)
        if not options.network:
            encoder = initialize_encoder(init, options.model, spec, size, drop_path_rate=options.drop_path)
            model = model_class(encoder, self.configure_head(head, encoder.config.width, options))
            new_modules = ", ".join(name for name, _ in model.named_children() if name != "encoder")
            log.info(f"Newly initialised: {new_modules}.")
            return model
        indices = train_indices[create_permutation(len(train_indices), options.seed, 4)]
        images = evaluator.read_images(indices[: MAX_FITTED_VALUES // (len(spec.bands) * size**2) + 1], size).cpu()
        pixels = self.select_projection_pixels(options, dataset, indices, images)
        model = build_specialist(options, spec, head, model_class.input_mode, images, pixels)
        if init != RANDOM_INIT:
            load_specialist_weights(model, init)
        return model

    def get_sizes(self, options: FinetuneOptions, dataset: Any, train_indices: np.ndarray) -> tuple[int, int]:
        """Return `HeadConfig.image_size` and `HeadConfig.chip_size`."""
        chip_sizes = [np.sqrt(np.prod(dataset.chips[index].shape)) for index in train_indices]
        return options.image_size, int(np.median(chip_sizes))

    def configure_head(self, head: HeadConfig, encoder_width: int, options: FinetuneOptions) -> HeadConfig:
        return head

    def select_projection_pixels(
        self, options: FinetuneOptions, dataset: Any, indices: np.ndarray, images: Tensor
    ) -> list[Tensor]:
        """Return the `pixels` of `build_specialist`. `images` are the first of the shuffled training `indices`."""
        return [crop.permute(0, 2, 3, 1).flatten(0, 2) for crop in (images[..., :-1], images[..., 1:])]

    @abstractmethod
    def get_training_class(self) -> type[SupervisedTraining]:
        """Return the class that supplies the trainer with this task's batches."""

    def finish_model(self, model: TaskModel, evaluator: Any, train_indices: np.ndarray, seed: int) -> None:  # noqa: B027
        """Fit the parts of the trained `model` that have a closed form. Every rank calls this."""

    # Evaluation

    def encode_chip_labels(self, counts: np.ndarray) -> np.ndarray:
        """Convert the label indicators (B, K) of whole chips to the targets of the metrics."""
        return counts.argmax(1)

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        """Convert model outputs (B, K, ...) to the predictions of the metrics."""
        return outputs.max(1).indices

    def measure_errors(self, targets: Tensor, outputs: Tensor, predictions: Tensor) -> Tensor:
        """Return each chip's error as (B,), which ranks the examples in the report."""
        return (predictions - targets).abs().flatten(1).nanmean(1)

    def evaluate_constant(self, evaluator: Any, targets: np.ndarray, unit_ids: np.ndarray) -> dict[str, Metrics]:
        """Return the baseline for data without a training split: the best constant prediction of `targets`."""
        predictions = np.broadcast_to(self.fit_constant(targets), targets.shape)
        return {CONSTANT_BASELINE: evaluator.compute_metrics(targets, predictions, unit_ids)}

    def fit_constant(self, targets: np.ndarray) -> Any:
        return np.bincount(targets).argmax()

    @abstractmethod
    def evaluate_baselines(self, evaluator: Any, split: Split, seed: int) -> dict[str, Metrics]:
        """Fit the baselines on the training split, which may be empty, and evaluate them as the model is."""

    @abstractmethod
    def build_figures(self, model: TaskModel, evaluator: Any, split: Split, result: EvaluationResult) -> list[Section]:
        """Return the report's sections that show predictions."""

    def summarize_result(self, model: TaskModel, evaluator: Any, split: Split, metrics: Metrics, seed: int) -> Summary:
        """Return the entries of metrics.json for the `metrics` of `model` on `split`."""
        baselines = self.evaluate_baselines(evaluator, split, seed)
        summary = summarize_evaluation(metrics, baselines, model.config.classes, split.evaluation_name, seed)
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        return {"parameters": parameter_count} | summary | evaluator.dataset.get_caveats(split)

    # Prediction

    def compute_probabilities(self, outputs: Tensor, dim: int = 1) -> Tensor:
        return outputs.softmax(dim)

    def select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the indices of the classes that one chip's `probabilities` (K,) predict."""
        return probabilities.argmax(0, keepdims=True)

    @abstractmethod
    def build_tiling(
        self, model: TaskModel, runtime: InferenceRuntime, overlap: float = DEFAULT_OVERLAP
    ) -> Tiling | PixelWindows | PixelStrips:
        """Return the sliding window that runs `model` over a scene."""

    def build_products(self, model: TaskModel, runtime: InferenceRuntime, with_probabilities: bool) -> list[MapProduct]:
        """Return the rasters to write for each scene, the map first."""
        layout = RasterLayout.from_classes(model.config.codes, model.config.classes)
        # torch cannot index uint16 on every device.
        codes = runtime.copy_to_device(np.array(model.config.codes, np.uint8 if layout.dtype == "uint8" else np.int32))
        products = [MapProduct("", layout, lambda outputs: codes[outputs.max(0).indices][None])]
        return products + ([self.build_probability_product(model, "_probabilities")] if with_probabilities else [])

    def build_probability_product(self, model: TaskModel, suffix: str) -> MapProduct:
        def compute_percentages(outputs: Tensor) -> Tensor:
            return (100 * self.compute_probabilities(outputs, dim=0)).round().to(torch.uint8)

        return MapProduct(suffix, RasterLayout("uint8", 255, model.config.classes, scale=0.01), compute_percentages)


def get_task(name: str) -> FinetuneTask:
    require(name in TASKS, f"The task {name} is not one of {', '.join(TASKS)}.")
    return pkgutil.resolve_name(TASKS[name][0])(name)


def select_task(labelled: LabelledSet, name: str | None = None, data_name: str = "--data") -> FinetuneTask:
    """Return the task `name` if it can run on `labelled`, or without `name` the task that the labels imply."""
    if name:
        task, layout = get_task(name), labelled.date_layout
        if task.date_layout != layout:
            raise UserError(
                f"The task {name} takes {_DATE_DESCRIPTIONS[task.date_layout]}, but {data_name} is read as "
                f"{_DATE_DESCRIPTIONS[layout]}. For that, use --config {select_task(labelled).recipe}."
            )
        return task.resolve_for_labels(labelled, data_name)
    tasks = (task for task in map(get_task, TASKS) if task.date_layout == labelled.date_layout)
    if default_task := next((task for task in tasks if task.is_default_for(labelled)), None):
        return default_task
    raise UserError(f"No task takes the labels of {data_name}: --after needs masks, and a time series one class.")
