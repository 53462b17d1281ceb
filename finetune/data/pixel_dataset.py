"""A dataset of labelled pixels, and its splits: predefined, scattered within each class, or spatial with a buffer."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from bimim.errors import UserError, require
from bimim.models.config import InputSpec
from bimim.runtime.inference import InferenceRuntime, TensorFunction
from finetune.data.chip_dataset import ChipDataset, LabelledDataset
from finetune.data.records import TEST, TRAIN, UNUSED, VALIDATION
from finetune.data.split_files import PIXEL_COLUMNS, PredefinedSplit, read_pixel_splits
from finetune.data.splits import HOLDOUT_FRACTION, Split, draw_quotas
from shards.format import Moments
from shards.tables import Table, write_table

log = logging.getLogger("bimim.finetune")
_MAX_VALUE_COUNT, _MAX_LABEL_COUNT = 2**31, 20_000_000
_GROUP_BLOCK_SIZE = 16
_MIN_PIXELS_PER_CLASS = 2  # with --fraction
_SCENE_DISTANCE = 1e7  # pixels; separates the scenes in one search tree


def build_window_offsets(size: int, device: torch.device) -> Tensor:
    """Return row and column offsets (1, size, size, 2) from the centre, which is at `size // 2`."""
    steps = torch.arange(size, device=device) - size // 2
    return torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)[None]


def cut_windows(table: Tensor, centres: Tensor, widths: Tensor, offsets: Tensor) -> Tensor:
    """Gather channels-last windows (B, F, size, size) from `table` (N, F), which holds images in row-major order.

    `centres` (B,) are rows of `table`, and `widths` (B,) are the widths of their images.
    """
    rows = centres[:, None, None] + offsets[..., 0] * widths[:, None, None] + offsets[..., 1]
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape).permute(0, 3, 1, 2)


def choose_window_batch_size(runtime: InferenceRuntime, classify: TensorFunction, feature_count: int, size: int) -> int:
    """On a CPU, a batch should fit the cache. The upper bound is low because a network may have a token per band."""
    cpu_batch_size = int(np.clip(2**21 // (size**2 * feature_count), 8, 128))
    return runtime.choose_batch_size(classify, (feature_count, size, size), cpu_batch_size)


class PixelDataset(LabelledDataset):
    """A sample per labelled pixel. The chips are in memory once, with their margins, and no window is stored.

    Attributes:
        table: (pixel_count, C), the raw values of every pixel of every chip.
        centres: Each sample's row in `table`; `widths` has the width of its chip, with the margin.
        positions: (sample_count, 2), each sample's row and column in its scene.
        labels: Each sample's class index; `chip_indices` and `scene_indices` are also per sample.
    """

    sample_noun = "pixel"

    def __init__(self, dataset: ChipDataset, radius: int, split_table: Table | None) -> None:
        """`radius` is half the window size, and `split_table` predefines the split of each pixel."""
        labelled, options, chips, margin = dataset.labelled, dataset.options, dataset.chips, dataset.margin
        super().__init__(labelled, options, dataset.target_format, dataset.bands, dataset.cache, dataset.skipped_count)
        self.chip_dataset, self.classes, self.radius, self._split_table = dataset, dataset.classes, radius, split_table
        shapes = np.array([chip.shape for chip in chips]) + 2 * margin
        self._starts = np.concatenate([[0], shapes.prod(1).cumsum()])
        require(
            self._starts[-1] * len(self.bands) <= _MAX_VALUE_COUNT and dataset.counts.sum() <= _MAX_LABEL_COUNT,
            f"The labelled chips of {options.data_name} take over 8 GiB, or have over {_MAX_LABEL_COUNT:,} labels. "
            "For so many labels use --config segment, which reads from disk.",
        )
        self.table, columns = torch.empty(int(self._starts[-1]), len(self.bands)), []
        for index in range(len(chips)):
            images, targets = dataset.read_dense_batch([index])
            self.table[self._starts[index] : self._starts[index + 1]] = images[0].flatten(1).T
            offsets = (targets[0] >= 0).nonzero().numpy()
            columns.append((np.full(len(offsets), index), offsets, targets[0].numpy()[*offsets.T]))
        self.chip_indices, offsets, self.labels = (np.concatenate(column) for column in zip(*columns, strict=True))
        self.widths = shapes[self.chip_indices, 1]
        self.centres = self._starts[self.chip_indices] + (offsets[:, 0] + margin) * self.widths + offsets[:, 1] + margin
        self.positions = offsets + np.array([chip.corner for chip in chips])[self.chip_indices]
        sources = [labelled.examples[chip.example_index].source for chip in chips]
        name_by_files = {source.files: source.name for source in sources}
        index_by_files = {files: index for index, files in enumerate(name_by_files)}
        self.chip_scene_indices = np.array([index_by_files[source.files] for source in sources])
        self.scene_names, self.scene_indices = [*name_by_files.values()], self.chip_scene_indices[self.chip_indices]
        self.counts = self.labels[:, None] == np.arange(len(self.classes))

    def get_sample_name(self, index: int) -> str:
        row, column = self.positions[index]
        return f"{self.scene_names[self.scene_indices[index]]}, row {row}, column {column}"

    @cached_property
    def allows_scattered_split(self) -> bool:
        """Whether single pixels may be drawn, as in benchmarks. Polygons, groups and overlaps are never divided."""
        if self.labelled.is_split_by_pixel or self.labelled.is_legacy_run:
            return True
        chips = self.chip_dataset.chips
        return self.chip_dataset.links.group_count == len(chips) and not any(chip.shape_ids for chip in chips)

    def get_group_ids(self) -> np.ndarray:
        """Pixels are grouped like their chips, or if those are unlinked, in square blocks of their scene."""
        if not self.allows_scattered_split:
            return self.chip_dataset.get_group_ids()[self.chip_indices]
        blocks = np.column_stack([self.scene_indices, self.positions // _GROUP_BLOCK_SIZE])
        return np.unique(np.ravel_multi_index(tuple(blocks.T), blocks.max(0) + 1), return_inverse=True)[1]

    def build_split(self, predefined: PredefinedSplit | None, seed: int, needs_validation: bool = False) -> Split:
        has_subset, is_scattered = self.options.shots or self.options.fraction, self.allows_scattered_split
        is_predefined, draws_validation = bool(predefined and predefined.has_evaluation), needs_validation
        if self._split_table:
            keys = zip(self.scene_indices.tolist(), *self.positions.T.tolist(), strict=True)
            split = Split(np.array(read_pixel_splits(self._split_table, self.scene_names, keys), object))
        elif self.labelled.is_split_by_pixel or (has_subset and is_scattered and not is_predefined):
            split = Split(self.chip_dataset.get_predefined_names(predefined)[self.chip_indices])
            self._check_disjoint(split)
        else:
            draws_validation = needs_validation and is_predefined and is_scattered
            needs_validation_chips = needs_validation and not draws_validation
            split = self.chip_dataset.build_split(predefined, seed, needs_validation_chips, draws_subset=False)
            split = replace(split, names=split.names[self.chip_indices])
            if split.failure:
                return split
            if not is_predefined:
                self._apply_buffer(split)
        if has_subset:
            self._draw_training_subset(split, seed)
        if draws_validation and not len(split.validation_indices):
            quotas = (self._count_classes(split[TRAIN]) * HOLDOUT_FRACTION).round()
            split.names[split.evaluation_indices] = TEST
            split.names[draw_quotas(split[TRAIN], self.counts, quotas, seed + 1)] = VALIDATION
        return split

    def _draw_training_subset(self, split: Split, seed: int) -> None:
        """Apply --shots or --fraction. The other training pixels become the test split if there is none."""
        pool, shots, fraction = split[TRAIN], self.options.shots, self.options.fraction
        available = self._count_classes(pool)
        quotas = np.full_like(available, shots) if shots else (available * fraction).round().clip(_MIN_PIXELS_PER_CLASS)
        if tests_remainder := self.allows_scattered_split and not len(split.evaluation_indices):
            if shots and (class_count := np.count_nonzero((available <= quotas) & (available > 0))):
                log.warning(f"{class_count} classes have {shots} pixels or fewer, and train on half of them.")
            quotas = np.where(available > quotas, quotas, (available + 1) // 2)
        split.names[pool] = TEST if tests_remainder else UNUSED
        split.names[draw_quotas(pool, self.counts, quotas, seed)] = TRAIN

    def _apply_buffer(self, split: Split) -> None:
        """Drop training pixels within --buffer of held-out ones, or if that is most of a class, the held-out ones."""
        train, held_out = split[TRAIN], split.held_out_indices
        buffer = self.radius if self.options.buffer is None else self.options.buffer
        near = train[self.find_nearest(train, held_out, np.inf)[0] <= buffer]
        is_droppable = 2 * self._count_classes(near) <= self._count_classes(train)
        split.names[near[is_droppable[self.labels[near]]]] = UNUSED
        split.names[held_out[self.find_nearest(held_out, split[TRAIN], np.inf)[0] <= buffer]] = UNUSED
        require(
            len(split.evaluation_indices) or not len(held_out),
            f"No labelled pixel of {self.options.data_name} is over {buffer} px from the training pixels. "
            "Lower --buffer or --window, or draw pixels with --fraction.",
        )

    def _check_disjoint(self, split: Split) -> None:
        held_out = split.held_out_indices
        if len(shared := held_out[self.find_nearest(held_out, split[TRAIN], np.inf)[0] == 0]):
            raise UserError(
                f"{len(shared):,} pixels are in two splits, such as {self.get_sample_name(shared[0])}. "
                "Each pixel may be labelled in only one map of the split."
            )

    def _count_classes(self, indices: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels[indices], minlength=len(self.classes))

    def find_nearest(
        self, query_indices: np.ndarray, reference_indices: np.ndarray, norm: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's distance to the nearest reference sample in its scene, or inf, and that one's index."""
        if not len(reference_indices):
            return np.full(len(query_indices), np.inf), query_indices
        points = np.column_stack([self.scene_indices * _SCENE_DISTANCE, self.positions])
        tree = KDTree(points[reference_indices])
        distances, neighbours = tree.query(points[query_indices], p=norm, distance_upper_bound=_SCENE_DISTANCE / 2)
        return distances, reference_indices.take(neighbours, mode="clip")

    def save_split(self, split: Split, path: Path) -> None:
        names = (self.scene_names[index] for index in self.scene_indices)
        write_table(path, PIXEL_COLUMNS, zip(names, *self.positions.T.tolist(), split.names, strict=True))

    def compute_fingerprint(self, split: Split) -> str:
        chip_digest = self.chip_dataset.compute_fingerprint(Split(np.zeros(len(self.chip_dataset.chips))))
        return hashlib.sha256(f"{chip_digest} {''.join(split.names)}".encode()).hexdigest()[:16]

    def get_spectra(self, indices: np.ndarray) -> Tensor:
        return self.table[self.centres[indices]]

    def compute_input_spec(self, indices: np.ndarray) -> InputSpec:
        values = self.get_spectra(indices).double()
        sums = torch.stack([values.isfinite().sum(0), values.nansum(0), values.square().nansum(0)])
        return self.chip_dataset.compute_input_spec(self.chip_indices[indices], Moments(sums.numpy()))

    def sample_all_pixels(self, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres and widths of all pixels, labelled or not, or of about `limit` evenly spaced ones."""
        chips, margin, centres, widths = self.chip_dataset.chips, self.chip_dataset.margin, [], []
        step = sum(chip.shape[0] * chip.shape[1] for chip in chips) // limit + 1
        for start, chip in zip(self._starts, chips, strict=False):
            rows, columns = divmod(np.arange(0, np.prod(chip.shape), step), chip.shape[1])
            widths.append(np.full(len(rows), chip.shape[1] + 2 * margin))
            centres.append(start + (rows + margin) * widths[-1] + columns + margin)
        return np.concatenate(centres), np.concatenate(widths)

    def find_window_rows(self, indices: np.ndarray, limit: int) -> np.ndarray:
        """Return the distinct rows of `table` in the windows of `indices`, or about `limit` evenly spaced ones."""
        is_inside, offsets = np.zeros(len(self.table), bool), np.arange(-self.radius, self.radius + 1)
        # The last column is omitted, so that the right-hand neighbour of each pixel is inside too.
        column_offsets = offsets[: max(len(offsets) - 1, 1)]
        for row_offset in offsets:
            is_inside[(self.centres[indices] + row_offset * self.widths[indices])[:, None] + column_offsets] = True
        rows = np.flatnonzero(is_inside)
        return rows[:: len(rows) // limit + 1]

    def iterate_scene_chips(self, scene_index: int) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        """Yield the corner and the values (H, W, C) of each chip of a scene."""
        margin = self.chip_dataset.margin
        for index in np.flatnonzero(self.chip_scene_indices == scene_index):
            chip, values = self.chip_dataset.chips[index], self.table[self._starts[index] : self._starts[index + 1]]
            padded = values.unflatten(0, (chip.shape[0] + 2 * margin, -1))
            yield chip.corner, padded[margin:-margin, margin:-margin].numpy()
