"""A class for the time series of a pixel or point, or of a chip."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bimim.dates import SERIES, split_channels
from bimim.errors import require
from bimim.pretrained.loading import from_pretrained, has_encoder
from bimim.pretrained.options import RANDOM_INIT
from bimim.reporting.report import SERIES_FOREST_BASELINE, Section
from bimim.runtime.inference import InferenceRuntime
from bimim.utils.files import CHIP_CACHE
from finetune.data.chip_cache import ChipCache
from finetune.data.opening import open_pixel_dataset
from finetune.data.point_series import PointDataset
from finetune.data.records import TRAIN, DataOptions, LabelledSet
from finetune.data.split_files import find_predefined_split
from finetune.data.splits import Split
from finetune.data.targets import PixelClassTargets
from finetune.evaluation import series_analysis
from finetune.evaluation.baselines import predict_with_forest
from finetune.evaluation.evaluator import EvaluationResult, PixelEvaluator
from finetune.evaluation.metrics import ConfusionMetrics, Metrics
from finetune.inference.sliding_window import DEFAULT_OVERLAP, PixelStrips, Tiling
from finetune.models.task_models import HeadConfig, TaskModel
from finetune.tasks.base import FinetuneTask
from finetune.tasks.classification import Classification
from shards.sampler import create_permutation

if TYPE_CHECKING:
    from finetune.options import FinetuneOptions

_MAX_FITTED_SAMPLES, _MAX_QUERY_SAMPLES, _MAX_PROFILE_SAMPLES = 20_000, 100_000, 5_000
_CHIP_BATCH_SIZE = 4  # each chip is one image for each date


def _draw_subset(indices: np.ndarray, limit: int, seed: int = 0) -> np.ndarray:
    return indices[create_permutation(len(indices), seed, 3)[:limit]]


class SeriesTask(FinetuneTask):
    """The baseline and the figures of a time series."""

    date_layout = SERIES
    importance_sample_count: int  # of the samples on which the importance of dates is measured
    importance_batch_size: int

    @abstractmethod
    def read_channels(self, dataset: Any, indices: np.ndarray) -> np.ndarray:
        """Return one value for each channel of the samples at `indices`, with NaN for nodata."""

    def read_series(self, dataset: Any, indices: np.ndarray) -> np.ndarray:
        """Return (N, dates, bands + 1)."""
        return self.read_channels(dataset, indices).reshape(len(indices), split_channels(dataset.bands)[2], -1)

    def check_options(self, options: FinetuneOptions) -> None:
        self.reject_single_date_options(options)

    def evaluate_baselines(self, evaluator: Any, split: Split, seed: int) -> dict[str, Metrics]:
        dataset, indices = evaluator.dataset, _draw_subset(split.evaluation_indices, _MAX_QUERY_SAMPLES, seed)
        targets, unit_ids = dataset.counts[indices].argmax(1), evaluator.group_ids[indices]
        if not len(split[TRAIN]):
            return self.evaluate_constant(evaluator, targets, unit_ids)
        train_indices = _draw_subset(split[TRAIN], _MAX_FITTED_SAMPLES, seed)
        values = series_analysis.fill_gaps(self.read_series(dataset, np.r_[train_indices, indices]))[1]
        features, queries = np.split(values.reshape(len(values), -1), [len(train_indices)])
        predictions = predict_with_forest(features, dataset.counts[train_indices].argmax(1), queries, seed)
        return {SERIES_FOREST_BASELINE: evaluator.compute_metrics(targets, predictions, unit_ids)}

    def build_figures(self, model: TaskModel, evaluator: Any, split: Split, result: EvaluationResult) -> list[Section]:
        dataset, indices = evaluator.dataset, _draw_subset(split.evaluation_indices, _MAX_PROFILE_SAMPLES)
        series, labels = self.read_series(dataset, indices), dataset.counts[indices].argmax(1)
        count, run_model = self.importance_sample_count, evaluator.runtime.wrap_function(model)
        images = evaluator.read_images(indices[:count], model.config.image_size).unflatten(1, series.shape[1:]).cpu()

        def predict_without(is_removed: np.ndarray) -> np.ndarray:
            masked = images.masked_fill(torch.from_numpy(is_removed)[..., None, None, None], torch.nan).flatten(1, 2)
            return torch.cat([*map(run_model, masked.split(self.importance_batch_size))]).softmax(1).cpu().numpy()

        names = model.config.classes
        return [
            series_analysis.build_profile_section(series, labels, names, model.bands),
            series_analysis.build_importance_section(series[:count, :, -1], labels[:count], names, predict_without),
        ]


class PixelSeriesTask(SeriesTask):
    """Classifies each pixel from its own series. The labels are a table of points, or masks or shapes on imagery."""

    recipe, target_format = "pixel_series", PixelClassTargets()
    metrics_class, evaluator_class = ConfusionMetrics, PixelEvaluator
    importance_sample_count = importance_batch_size = 2_000

    def is_default_for(self, labelled: LabelledSet) -> bool:
        return bool(labelled.points) or labelled.has_masks

    def resolve_for_labels(self, labelled: LabelledSet, data_name: str) -> FinetuneTask:
        return self if labelled.points else super().resolve_for_labels(labelled, data_name)

    def check_options(self, options: FinetuneOptions) -> None:
        super().check_options(options)
        require(
            not (options.freeze or options.lora_rank),
            "--freeze and --lora-rank are for encoders of images, and not for the task pixel_series.",
        )
        require(
            not has_encoder(options.init),
            f"{options.init} encodes images, and the task pixel_series takes single pixels. Leave out --init, or give "
            "a model of `bimim pretrain --time-series --config pixel_series`.",
        )

    def open_dataset(
        self, labelled: LabelledSet, options: DataOptions, out: Path, accelerator: Any, window: int = 1, **model: Any
    ) -> Any:
        if not labelled.points:
            return open_pixel_dataset(labelled, options, out, accelerator, 1, 0, **model)
        dataset = PointDataset(labelled, options, ChipCache(out / CHIP_CACHE), **model)
        return nullcontext((dataset, find_predefined_split(dataset.labelled, options)))

    def read_channels(self, dataset: Any, indices: np.ndarray) -> np.ndarray:
        return dataset.get_spectra(indices).numpy()

    def build_model(self, options: FinetuneOptions, evaluator: Any, train_indices: np.ndarray) -> TaskModel:
        from bimim.models.series import PixelSeriesConfig, transfer_pixel_encoder
        from finetune.models.series import PixelSeriesClassifier, build_pixel_network

        dataset, classes, init = evaluator.dataset, evaluator.dataset.classes, str(options.init)
        spec = dataset.compute_input_spec(train_indices)
        source = None if init == RANDOM_INIT else transfer_pixel_encoder(from_pretrained(init), init, spec)
        torch.manual_seed(options.seed)
        network = build_pixel_network(source.config if source else PixelSeriesConfig(input=spec), len(classes))
        if source:
            network.load_state_dict(network.state_dict() | source.state_dict())
        head = HeadConfig(self.name, classes.names, classes.codes, 1, 1, dataset.ignored_values)
        return PixelSeriesClassifier(network, head)

    def get_training_class(self) -> Any:
        from finetune.tasks.series_training import SelfTraining

        return SelfTraining

    def build_tiling(self, model: TaskModel, runtime: InferenceRuntime, overlap: float = 0.0) -> PixelStrips:
        return PixelStrips(runtime.wrap_function(model), runtime)


class ChipSeriesTask(SeriesTask, Classification):
    """Classifies a chip from an encoder's features of each date."""

    recipe = "chip_series"
    importance_sample_count, importance_batch_size = 32, _CHIP_BATCH_SIZE

    def is_default_for(self, labelled: LabelledSet) -> bool:
        return not labelled.points and super().is_default_for(labelled)

    def resolve_for_labels(self, labelled: LabelledSet, data_name: str) -> FinetuneTask:
        require(not labelled.points, f"{data_name} holds points and no chips. Use --config pixel_series.")
        return super().resolve_for_labels(labelled, data_name)

    def read_channels(self, dataset: Any, indices: np.ndarray) -> np.ndarray:
        """Return each channel's mean over the chip."""
        counts, sums, _ = np.stack([dataset.chips[index].moments for index in indices], 1)
        return (sums / np.where(counts > 0, counts, np.nan)).astype(np.float32)

    def build_tiling(self, model: TaskModel, runtime: InferenceRuntime, overlap: float = DEFAULT_OVERLAP) -> Tiling:
        def classify_tiles(tiles: Tensor) -> Tensor:
            return model(tiles)[..., None, None]

        chip_size = model.config.chip_size
        return Tiling(
            runtime.wrap_function(classify_tiles), runtime, chip_size, DEFAULT_OVERLAP, chip_size, _CHIP_BATCH_SIZE
        )
