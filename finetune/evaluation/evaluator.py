"""Runs a model over labelled samples. The ranks divide the samples, and none is counted twice.

There is one evaluator for each kind of sample: a chip with labels, a chip with a mask, and a labelled pixel.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from bimim.runtime.inference import InferenceRuntime, TensorFunction
from bimim.utils.iteration import create_progress_bar, prefetch_map
from finetune.data.chip_dataset import ChipDataset, LabelledDataset
from finetune.data.pixel_dataset import PixelDataset, build_window_offsets, choose_window_batch_size, cut_windows
from finetune.evaluation.label_outputs import LabelOutputs, compute_stratum_limit, sample_labels
from finetune.evaluation.metrics import Metrics, merge_metrics
from finetune.inference.sliding_window import Tiling
from finetune.models.task_models import TaskModel
from shards.transforms import build_box_grid, build_center_grid

BatchPredictor = Callable[[np.ndarray], tuple[Tensor, Tensor]]  # from chip indices to host targets and device outputs
_BATCH_CHIPS, _BATCH_PIXELS, _MAX_BATCH_PIXELS = 32, 2**18, 2**22
_CHUNK_WINDOWS = 2**13  # whose logits are in memory at once
_MIN_GROUP_COUNT, _TARGET_BLOCK_COUNT, _MIN_BLOCK_SIZE, _BLOCK_INDEX_BITS = 20, 32, 16, 16


class EvaluatedTask(Protocol):
    """The part of `finetune.tasks.base.FinetuneTask` that evaluation uses."""

    metrics_class: ClassVar[type[Metrics]]

    def encode_chip_labels(self, counts: np.ndarray) -> np.ndarray: ...
    def decode_outputs(self, outputs: Tensor) -> Tensor: ...
    def measure_errors(self, targets: Tensor, outputs: Tensor, predictions: Tensor) -> Tensor: ...
    def compute_probabilities(self, outputs: Tensor, dim: int = 1) -> Tensor: ...
    def select_classes(self, probabilities: np.ndarray) -> np.ndarray: ...


class EvaluationResult(NamedTuple):
    metrics: Metrics
    sample_values: np.ndarray  # for figures, in the order of the indices: each chip's error, or each pixel's prediction
    label_outputs: LabelOutputs | None  # None for measurements


@dataclass
class Evaluator(ABC):
    task: EvaluatedTask
    dataset: LabelledDataset
    accelerator: Accelerator
    runtime: InferenceRuntime

    @cached_property
    def group_ids(self) -> np.ndarray:
        return self.dataset.get_group_ids().astype(np.int64)

    @abstractmethod
    def evaluate_model(self, model: TaskModel, indices: np.ndarray) -> EvaluationResult:
        """Every rank calls this, and receives the result over all samples in `indices`."""

    @abstractmethod
    def read_images(self, indices: np.ndarray, size: int) -> Tensor:
        """Return the raw values (B, C, size, size) of the samples in `indices`, as a model receives them."""

    def compute_metrics(self, targets: np.ndarray, predictions: np.ndarray, unit_ids: np.ndarray) -> Metrics:
        return self.task.metrics_class.from_predictions(targets, predictions, len(self.dataset.classes), unit_ids)

    def _show_progress(self, batches: Iterable[Any]) -> Iterable[Any]:
        is_quiet = not self.accelerator.is_main_process
        return create_progress_bar("Evaluating", iterable=batches, delay=5, leave=False, disable=is_quiet)


class ChipEvaluator(Evaluator):
    """Evaluates labels on whole chips, which are resized to the model's input size."""

    dataset: ChipDataset

    def evaluate_model(self, model: TaskModel, indices: np.ndarray) -> EvaluationResult:
        get_unit_ids, runtime = self.assign_units(indices), self.runtime
        stratum_limit = compute_stratum_limit(self.dataset.counts[indices], len(self.dataset.classes))

        def evaluate_batch(batch: np.ndarray) -> tuple[tuple[Metrics, LabelOutputs | None], np.ndarray]:
            targets, outputs = predict_batch(batch)
            predictions = self.task.decode_outputs(outputs)
            errors = self.task.measure_errors(runtime.copy_to_device(targets), outputs, predictions)
            wait_for_errors, wait_for_predictions = map(runtime.copy_to_host, (errors, predictions))
            unit_ids = get_unit_ids(batch)
            label_outputs = self._sample_outputs(batch, targets.numpy(), outputs, unit_ids, stratum_limit)
            arrays = self._select_labelled(targets, wait_for_predictions(), unit_ids)
            return (self.compute_metrics(*arrays), label_outputs), wait_for_errors()

        with runtime.configure_backend():
            predict_batch, batch_size = self.build_predictor(model, labelled_only=True)
            parts, errors = self._map_batches(evaluate_batch, indices, batch_size)
        metrics, label_outputs = map(list, zip(*parts, strict=True))
        return EvaluationResult(
            merge_metrics(metrics), errors, label_outputs[0] and LabelOutputs.merge_parts(label_outputs)
        )

    def compute_features(self, function: TensorFunction, indices: np.ndarray, size: int) -> np.ndarray:
        """Return `function` of each chip at `size`, in the order of `indices`, on every rank."""
        with self.runtime.configure_backend():
            run_function, batch_size = self._wrap_function(function, size)
            return self._map_batches(lambda batch: (None, run_function(batch).cpu().numpy()), indices, batch_size)[1]

    def build_predictor(self, model: TaskModel, labelled_only: bool = False) -> tuple[BatchPredictor, int]:
        """Return a function that runs `model` on one of `list_batches`, and its batch size.

        With `labelled_only`, the outputs of unlabelled pixels are arbitrary, which is faster for sparse masks.
        """
        run_model, batch_size = self._wrap_function(model, model.config.image_size)
        return lambda batch: (torch.from_numpy(self.get_targets(batch)), run_model(batch)), batch_size

    def assign_units(self, indices: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from a batch of `indices` to the bootstrap unit of each label in it."""
        return lambda batch: self.group_ids[batch]

    def get_targets(self, indices: np.ndarray) -> np.ndarray:
        return self.task.encode_chip_labels(self.dataset.counts[indices])

    def read_images(self, indices: np.ndarray, size: int) -> Tensor:
        chips = self.dataset.read_chips(indices, pin=self.runtime.is_cuda).to(self.runtime.device)
        if all(self.dataset.chips[index].shape == (size, size) for index in indices):
            return chips.decode_chips()
        return chips.sample_views(build_center_grid(chips.sizes, (size, size), None))

    def list_batches(self, indices: np.ndarray, batch_size: int = _BATCH_CHIPS) -> list[np.ndarray]:
        return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]

    def _select_labelled(self, targets: Tensor, *arrays: np.ndarray) -> list[np.ndarray]:
        return [targets.numpy(), *arrays]

    def _sample_outputs(
        self, batch: np.ndarray, targets: np.ndarray, outputs: Tensor, unit_ids: np.ndarray, stratum_limit: int
    ) -> LabelOutputs | None:
        return LabelOutputs.from_samples(batch, targets, self.runtime.copy_to_host(outputs)(), unit_ids)

    def _wrap_function(self, function: TensorFunction, size: int) -> tuple[Callable[[np.ndarray], Tensor], int]:
        """Return a function from chip indices to `function` of those chips at `size`, and its batch size."""
        run_function = self.runtime.wrap_function(function)
        batch_size = self.runtime.choose_batch_size(run_function, (len(self.dataset.bands), size, size), _BATCH_CHIPS)
        # Chips reach the device at their stored size, which may be far above `size`.
        stored_pixels = max(math.prod(chip.shape) for chip in self.dataset.chips)
        batch_size = min(batch_size, max(_MAX_BATCH_PIXELS // stored_pixels, _BATCH_CHIPS))
        return lambda batch: run_function(self.read_images(batch, size)), batch_size

    def _map_batches(
        self, function: Callable[[np.ndarray], tuple[Any, np.ndarray]], indices: np.ndarray, batch_size: int
    ) -> tuple[list[Any], np.ndarray]:
        """Apply `function` to batches of `indices` on all ranks. It returns one object, and an array with a row a chip.

        Returns:
            The objects of all batches, and the rows in the order of `indices`.
        """

        def process_batch(batch: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
            with self.runtime.select_device():
                return batch, *function(batch)

        # The ranks may have different batch sizes, so the chips are divided first.
        local_indices = indices[self.accelerator.process_index :: self.accelerator.num_processes]
        batches = self.list_batches(local_indices, batch_size)
        use_threads = len(batches) >= 2 * (1 if self.runtime.is_cuda else torch.get_num_threads())
        with self.runtime.distribute_threads() if use_threads else nullcontext(0) as thread_count:
            results = prefetch_map(process_batch, batches, thread_count)
            local_results = [result for _, result in zip(self._show_progress(batches), results, strict=True)]
        all_batches, objects, rows = zip(*gather_object(local_results), strict=True)
        positions = np.argsort(np.concatenate(all_batches))[np.argsort(np.argsort(indices))]
        return [*objects], np.concatenate(rows)[positions]


class DenseEvaluator(ChipEvaluator):
    """Evaluates masks. Chips keep their resolution, and are tiled as `bimim predict` tiles a scene."""

    def build_predictor(self, model: TaskModel, labelled_only: bool = False) -> tuple[BatchPredictor, int]:
        tiling = Tiling.create(model, self.runtime, len(self.dataset.bands), model.config.image_size)

        def predict_batch(batch: np.ndarray) -> tuple[Tensor, Tensor]:
            images, targets = self.dataset.read_dense_batch(batch)
            return targets, tiling.predict_images(images, is_labelled(targets) if labelled_only else None)

        return predict_batch, max(tiling.batch_size, _BATCH_CHIPS)

    def assign_units(self, indices: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Units are (B, H, W). Masks that form few groups, as one scene does, are divided into square blocks."""
        chips, evaluated_groups = self.dataset.chips, np.unique(self.group_ids[indices])
        area = sum(math.prod(chips[index].shape) for index in indices)
        block_size = max(2 ** round(math.log2(area / _TARGET_BLOCK_COUNT) / 2), _MIN_BLOCK_SIZE)

        def get_unit_ids(batch: np.ndarray) -> np.ndarray:
            shape = chips[batch[0]].shape
            unit_ids = np.searchsorted(evaluated_groups, self.group_ids[batch])[:, None, None]
            if len(evaluated_groups) < _MIN_GROUP_COUNT:
                corners = np.array([chips[index].corner for index in batch])
                rows, columns = ((corners[:, [axis]] + np.arange(shape[axis])) // block_size for axis in (0, 1))
                unit_ids = (unit_ids << _BLOCK_INDEX_BITS) + rows[:, :, None]
                unit_ids = (unit_ids << _BLOCK_INDEX_BITS) + columns[:, None]
            return np.broadcast_to(unit_ids, (len(batch), *shape))

        return get_unit_ids

    def read_images(self, indices: np.ndarray, size: int) -> Tensor:
        """Return the central window of each chip."""
        chips = self.dataset.read_chips(indices).to(self.runtime.device)
        corners = ((chips.sizes - size) // 2).clamp(min=0)
        return chips.sample_views(build_box_grid(corners, torch.full_like(corners, size), (size, size)), nearest=True)

    def list_batches(self, indices: np.ndarray, batch_size: int = _BATCH_CHIPS) -> list[np.ndarray]:
        """The chips of one batch have the same shape."""
        indices_by_shape = defaultdict(list)
        for index in indices:
            indices_by_shape[self.dataset.chips[index].shape].append(index)
        batches, max_pixels = [], min(_BATCH_PIXELS * max(batch_size // _BATCH_CHIPS, 1), _MAX_BATCH_PIXELS)
        for shape, members in indices_by_shape.items():
            batches += super().list_batches(np.array(members), min(max(max_pixels // math.prod(shape), 1), batch_size))
        return batches

    def sample_pixels(self, indices: np.ndarray, limit: int, seed: int) -> list[np.ndarray]:
        """Return the targets (N,), spectra (N, C) and units (N,) of all labelled pixels, or of about `limit`."""
        fraction, generator = limit / max(self.dataset.counts[indices].sum(), 1), np.random.default_rng(seed)
        get_unit_ids, samples = self.assign_units(indices), []
        for batch in self.list_batches(indices):
            images, targets = self.dataset.read_dense_batch(batch)
            is_sampled = is_labelled(targets).numpy() & (generator.random(targets.shape, np.float32) < fraction)
            arrays = (targets.numpy(), images.permute(0, 2, 3, 1).numpy(), get_unit_ids(batch))
            samples.append([array[is_sampled] for array in arrays])
        return [*map(np.concatenate, zip(*samples, strict=True))]

    def _select_labelled(self, targets: Tensor, *arrays: np.ndarray) -> list[np.ndarray]:
        mask = is_labelled(targets).numpy()
        return [array[mask] for array in (targets.numpy(), *arrays)]

    def _sample_outputs(
        self, batch: np.ndarray, targets: np.ndarray, outputs: Tensor, unit_ids: np.ndarray, stratum_limit: int
    ) -> LabelOutputs | None:
        """Keep up to `stratum_limit` pixels of each class in each chip."""
        if targets.dtype.kind == "f":
            return None
        samples = [sample_labels(mask.ravel(), stratum_limit) for mask in targets]
        positions, weights = map(np.concatenate, zip(*samples, strict=True))
        images = np.repeat(np.arange(len(batch)), [len(sample[0]) for sample in samples])
        pixels = images, *np.divmod(positions, targets.shape[2])
        sampled = self.runtime.copy_to_host(outputs.movedim(1, 3)[*map(self.runtime.copy_to_device, pixels)])()
        return LabelOutputs(batch[images], positions, targets[pixels], sampled, unit_ids[pixels], weights)


class PixelEvaluator(Evaluator):
    """Evaluates labelled pixels, each from the window around it."""

    dataset: PixelDataset

    def evaluate_model(self, model: TaskModel, indices: np.ndarray, table: Tensor | None = None) -> EvaluationResult:
        """`table` is the result of `project_table`, if the caller has it already."""
        table, labels = self.project_table(model) if table is None else table, self.dataset.labels[indices]
        positions, weights = sample_labels(
            labels, compute_stratum_limit(np.bincount(labels), len(self.dataset.classes))
        )
        is_sampled, local_results = np.bincount(positions, minlength=len(indices)) > 0, []
        local_range = np.array_split(np.arange(len(indices)), self.accelerator.num_processes)[
            self.accelerator.process_index
        ]
        with self.runtime.configure_backend():
            for start in self._show_progress(range(0, len(local_range), _CHUNK_WINDOWS)):
                chunk = local_range[start : start + _CHUNK_WINDOWS]
                logits = self.classify_pixels(model, table, indices[chunk]).cpu().numpy()
                local_results.append((logits.argmax(1), logits[is_sampled[chunk]]))
        predictions, logits = map(np.concatenate, zip(*gather_object(local_results), strict=True))
        sampled_indices = indices[positions]
        outputs = LabelOutputs.from_samples(sampled_indices, labels[positions], logits, self.group_ids[sampled_indices])
        metrics = self.evaluate_predictions(indices, predictions)
        return EvaluationResult(metrics, predictions, outputs._replace(weights=weights))

    def evaluate_predictions(self, indices: np.ndarray, predictions: np.ndarray) -> Metrics:
        return self.compute_metrics(self.dataset.labels[indices], predictions, self.group_ids[indices])

    def read_images(self, indices: np.ndarray, size: int) -> Tensor:
        centres, widths = (torch.from_numpy(array[indices]) for array in (self.dataset.centres, self.dataset.widths))
        return cut_windows(self.dataset.table, centres, widths, build_window_offsets(size, centres.device))

    def project_table(self, model: TaskModel) -> Tensor:
        """Return `model.project_pixels` of every pixel of the dataset, on the device."""
        chunks = self.dataset.table.split(2**16)
        return torch.cat([model.project_pixels(chunk.to(self.runtime.device)) for chunk in chunks])

    def classify_pixels(self, model: TaskModel, table: Tensor, indices: np.ndarray) -> Tensor:
        """Return the logits (N, K) of the labelled pixels in `indices`, on the device."""
        runtime, dataset, size = self.runtime, self.dataset, model.config.image_size
        classify, offsets = runtime.wrap_function(model.classify_windows), build_window_offsets(size, runtime.device)
        batch_size = choose_window_batch_size(runtime, classify, table.shape[1], size)
        centres, widths = (runtime.copy_to_device(array[indices]) for array in (dataset.centres, dataset.widths))
        batches = zip(centres.split(batch_size), widths.split(batch_size), strict=True)
        return torch.cat([classify(cut_windows(table, *batch, offsets)) for batch in batches])


def is_labelled(targets: Tensor) -> Tensor:
    """Unlabelled pixels are negative among class indices, and NaN among values."""
    return targets.isfinite() if targets.is_floating_point() else targets >= 0
