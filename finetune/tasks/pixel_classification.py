"""A class for the central pixel of a window, as in hyperspectral benchmarks."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bimim.errors import require
from bimim.pretrained.loading import has_encoder
from bimim.reporting import report
from bimim.runtime.inference import InferenceRuntime
from finetune.data.opening import open_pixel_dataset
from finetune.data.pixel_dataset import PixelDataset
from finetune.data.records import TRAIN, DataOptions, LabelledSet
from finetune.data.splits import Split
from finetune.data.targets import PixelClassTargets
from finetune.evaluation import baselines
from finetune.evaluation.evaluator import EvaluationResult, PixelEvaluator
from finetune.evaluation.metrics import Metrics, PixelMetrics
from finetune.evaluation.summary import Summary
from finetune.inference.sliding_window import PixelWindows
from finetune.models.networks.neighbours import Neighbours
from finetune.models.networks.spectral_blend import MAX_SUPPORT_COUNT, SpectralBlend
from finetune.models.task_models import TaskModel
from finetune.tasks.base import MAX_FITTED_VALUES, FinetuneTask
from shards.sampler import create_permutation

if TYPE_CHECKING:
    from finetune.options import FinetuneOptions

log = logging.getLogger("bimim.finetune")
_HOLDOUT_BLOCK_SIZE = 32
_NEW_ENCODER_PATCH_SIZE, _MEAN_WINDOW_SIZE = 3, 7
_MAX_SVM_TRAIN_PIXELS, _MAX_SVM_QUERY_PIXELS = 6_000, 20_000


class PixelClassification(FinetuneTask):
    recipe, target_format = "pixel", PixelClassTargets()
    metrics_class, evaluator_class = PixelMetrics, PixelEvaluator

    def is_default_for(self, labelled: LabelledSet) -> bool:
        return labelled.has_masks and (labelled.is_split_by_pixel or labelled.is_hyperspectral)

    def select_recipe(self, options: FinetuneOptions) -> str:
        return "bimim_pixel" if not options.network and has_encoder(options.init) else self.recipe

    def check_options(self, options: FinetuneOptions) -> None:
        require(not options.distil.teacher, "--distil.teacher is for labels on chips and for dense maps.")

    def open_dataset(
        self, labelled: LabelledSet, options: DataOptions, out: Path, accelerator: Any, window: int = 1, **model: Any
    ) -> Any:
        return open_pixel_dataset(labelled, options, out, accelerator, window, _MEAN_WINDOW_SIZE // 2, **model)

    def build_model(self, options: FinetuneOptions, evaluator: PixelEvaluator, train_indices: np.ndarray) -> TaskModel:
        from finetune.models.builder import has_resizable_patches

        if not options.model.patch_size and has_resizable_patches(str(options.init)):
            options = replace(options, model=replace(options.model, patch_size=_NEW_ENCODER_PATCH_SIZE))
        return super().build_model(options, evaluator, train_indices)

    def get_sizes(self, options: FinetuneOptions, dataset: PixelDataset, train_indices: np.ndarray) -> tuple[int, int]:
        return options.window, options.window

    def select_projection_pixels(
        self, options: FinetuneOptions, dataset: PixelDataset, indices: np.ndarray, images: Tensor
    ) -> list[Tensor]:
        limit = MAX_FITTED_VALUES // len(dataset.bands)
        rows = dataset.centres[indices[:limit]]
        if options.spectra.fit_on == "windows":
            rows = dataset.find_window_rows(indices[:limit], limit)
        elif options.spectra.fit_on == "scene":
            rows = dataset.sample_all_pixels(limit)[0]
        return [dataset.table[rows], dataset.table[rows + 1]]

    def get_training_class(self) -> Any:
        from finetune.tasks.training import PixelTraining

        return PixelTraining

    @torch.no_grad()
    def finish_model(self, model: TaskModel, evaluator: PixelEvaluator, train_indices: np.ndarray, seed: int) -> None:
        network, dataset = model.encoder, evaluator.dataset
        if not (isinstance(network, Neighbours) and network.eval().options.blend):
            return
        indices, contexts = train_indices[create_permutation(len(train_indices), seed, 5)[:MAX_SUPPORT_COUNT]], []
        for batch in np.split(indices, range(64, len(indices), 64)):
            windows = evaluator.read_images(batch, model.config.image_size).to(evaluator.runtime.device)
            contexts.append(network.compute_context(network.project_pixels(windows.movedim(1, 3)).movedim(3, 1)).cpu())
        blocks = np.column_stack([dataset.scene_indices[indices], dataset.positions[indices] // _HOLDOUT_BLOCK_SIZE])
        arrays = dataset.counts[indices], np.unique(blocks, return_inverse=True, axis=0)[1]
        spectra = dataset.get_spectra(indices)
        if blend := SpectralBlend.fit_to_pixels(spectra, torch.cat(contexts), *map(torch.from_numpy, arrays)):
            network.attach_blend(blend)
            log.info(f"Held-out training blocks select the weight {blend.weight:.2f} for each pixel's own spectrum.")

    def evaluate_baselines(self, evaluator: PixelEvaluator, split: Split, seed: int) -> dict[str, Metrics]:
        dataset, labels = evaluator.dataset, evaluator.dataset.labels
        train_indices, indices = split[TRAIN], split.evaluation_indices

        def draw_subset(population: np.ndarray, limit: int) -> np.ndarray:
            return population[create_permutation(len(population), seed, 3)[:limit]]

        def compute_window_means(subset: np.ndarray, size: int) -> np.ndarray:
            batches = np.split(subset, range(512, len(subset), 512))
            return torch.cat([evaluator.read_images(batch, size).nanmean((2, 3)) for batch in batches]).numpy()

        constant = np.full(len(indices), self.fit_constant(labels[train_indices if len(train_indices) else indices]))
        if len({*labels[train_indices]}) < 2:
            return {report.CONSTANT_BASELINE: evaluator.evaluate_predictions(indices, constant)}
        distances, neighbours = dataset.find_nearest(indices, train_indices, 2)
        predictions = np.where(np.isfinite(distances), labels[neighbours], constant)
        metrics = {report.NEAREST_PIXEL_BASELINE: evaluator.evaluate_predictions(indices, predictions)}
        subsets = draw_subset(train_indices, _MAX_SVM_TRAIN_PIXELS), draw_subset(indices, _MAX_SVM_QUERY_PIXELS)
        for name, size in ((report.SVM_BASELINE, 1), (report.WINDOW_SVM_BASELINE, _MEAN_WINDOW_SIZE)):
            features, queries = (compute_window_means(subset, size) for subset in subsets)
            predictions = baselines.predict_with_svm(features, labels[subsets[0]], queries, tune=size > 1)
            metrics[name] = evaluator.evaluate_predictions(subsets[1], predictions)
        train_subset = draw_subset(train_indices, baselines.MAX_FOREST_TRAIN_PIXELS)
        query_subset = draw_subset(indices, baselines.MAX_FOREST_QUERY_PIXELS)
        features, queries = (dataset.get_spectra(subset).numpy() for subset in (train_subset, query_subset))
        predictions = baselines.predict_with_forest(features, labels[train_subset], queries, seed)
        return metrics | {report.FOREST_BASELINE: evaluator.evaluate_predictions(query_subset, predictions)}

    def build_figures(self, model: TaskModel, evaluator: Any, split: Split, result: EvaluationResult) -> list[Any]:
        from finetune.evaluation.figures import build_scene_section

        return [build_scene_section(evaluator.dataset, split, result.sample_values)]

    def summarize_result(self, model: TaskModel, evaluator: Any, split: Split, metrics: Metrics, seed: int) -> Summary:
        """Add the percentage of evaluated windows that contain a training pixel, which inflates the metrics."""
        summary, dataset = super().summarize_result(model, evaluator, split, metrics, seed), evaluator.dataset
        if len(split[TRAIN]):
            distances = dataset.find_nearest(split.evaluation_indices, split[TRAIN], np.inf)[0]
            summary["training_pixels"] = len(split[TRAIN])
            summary[report.WINDOW_OVERLAP_KEY] = 100 * float(np.mean(distances <= dataset.radius))
        return summary

    def build_tiling(self, model: TaskModel, runtime: InferenceRuntime, overlap: float = 0.0) -> PixelWindows:
        return PixelWindows.create(model, runtime)
