"""Datasets of labelled samples: their common interface, the dataset of chips, and the sampler of training batches."""

import hashlib
import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from bimim.dates import split_channels
from bimim.errors import UserError, format_truncated_list, require
from bimim.models.config import InputSpec, describe_pixel_sizes, merge_levels
from finetune.data.chip_cache import BandSchema, ChipCache
from finetune.data.chipping import Chip
from finetune.data.class_schema import ClassSchema, compute_inverse_frequency_weights, parse_ignored_values
from finetune.data.footprints import ChipLinks
from finetune.data.records import TRAIN, DataOptions, LabelledSet
from finetune.data.split_files import PredefinedSplit
from finetune.data.splits import Split, draw_split, find_leaks
from finetune.data.targets import TargetFormat
from shards.chip_batch import ChecksumError, ChipBatch, ChipRequest, read_chips
from shards.format import Moments, get_index_dtype
from shards.sampler import ShardSampler
from shards.tables import write_table

log = logging.getLogger("bimim.finetune")
_SAMPLED_CHIP_COUNT = 32


class LabelledDataset(ABC):
    """The interface of datasets whose samples are chips or pixels."""

    sample_noun: str  # for messages
    classes: ClassSchema
    counts: np.ndarray  # (sample_count, class_count): each sample's number of labels of each class

    def __init__(
        self,
        labelled: LabelledSet,
        options: DataOptions,
        target_format: TargetFormat,
        bands: list[str],
        cache: ChipCache,
        skipped_count: int,
    ) -> None:
        """`skipped_count` is the number of unreadable images."""
        self.labelled, self.options, self.target_format, self.bands = labelled, options, target_format, bands
        self.cache, self.skipped_count = cache, skipped_count
        self.is_dense, self.ignored_values = target_format.is_dense, parse_ignored_values(labelled.ignore)

    @abstractmethod
    def get_sample_name(self, index: int) -> str: ...

    @abstractmethod
    def get_group_ids(self) -> np.ndarray:
        """Return an integer per sample, equal for samples that are not independent. Groups are the bootstrap units."""

    @abstractmethod
    def build_split(self, predefined: PredefinedSplit | None, seed: int, needs_validation: bool = False) -> Split:
        """Complete `predefined`, or draw a split. `needs_validation` adds samples for early stopping."""

    @abstractmethod
    def save_split(self, split: Split, path: Path) -> None:
        """Write `split` as a CSV that --split accepts."""

    @abstractmethod
    def compute_fingerprint(self, split: Split) -> str:
        """Hash the pixels, the labels and `split`. Runs store the result, so it must not change between releases."""

    @abstractmethod
    def compute_input_spec(self, indices: np.ndarray) -> InputSpec:
        """Return the bands of one date, with their statistics over the samples at `indices`."""

    def get_caveats(self, split: Split) -> dict[str, float]:
        """Return the entries of metrics.json on unreadable images and accepted overlap, where there are any."""
        caveats = {"skipped_images": self.skipped_count, "overlapping_chips": split.overlap_percent}
        return {name: value for name, value in caveats.items() if value}

    def check_trainable(self, split: Split) -> None:
        """Reject a `split` that cannot be trained on or evaluated, and warn of classes without training samples."""
        source_name, evaluation_indices = self.options.label_source, split.evaluation_indices
        require(len(split[TRAIN]), f"No {self.sample_noun} of {source_name} is in the training split. Check --split.")
        is_trained, is_evaluated = (self.counts[indices].any(0) for indices in (split[TRAIN], evaluation_indices))
        contents = f"only the class {self.classes.names[is_trained.argmax()]}" if is_trained.any() else "no labels"
        require(
            is_trained.sum() >= self.target_format.min_class_count,
            f"The training split of {source_name} has {contents}. "
            "At least two classes are needed: label some of the background too.",
        )
        require(not split.failure, str(split.failure))
        require(
            len(evaluation_indices),
            f"No {self.sample_noun} of {source_name} is left for evaluation. Add labels, lower --shots, or pass "
            "--val-data.",
        )
        for class_index in np.flatnonzero(is_evaluated & ~is_trained):
            name = next(self.get_sample_name(index) for index in evaluation_indices if self.counts[index, class_index])
            class_name = self.classes.names[class_index]
            log.warning(f"The class {class_name} is never trained, so its evaluation samples count as errors: {name}")


class LinkedDataset(LabelledDataset):
    """A dataset whose splits keep linked samples together: those that share ground, a polygon or a group."""

    _is_evaluation: bool

    @property
    @abstractmethod
    def links(self) -> ChipLinks: ...

    @abstractmethod
    def get_predefined_names(self, predefined: PredefinedSplit | None) -> np.ndarray:
        """Return each sample's split name in `predefined`. Without one, every sample is in the training split."""

    def build_split(
        self, predefined: PredefinedSplit | None, seed: int, needs_validation: bool = False, draws_subset: bool = True
    ) -> Split:
        """`draws_subset` is False if --shots and --fraction count pixels."""
        options = self.options if draws_subset else replace(self.options, shots=None, fraction=None)
        names = self.get_predefined_names(predefined)
        split = draw_split(self.links, self.counts, names, options, seed, needs_validation)
        if split.failure and options.allow_overlap:
            split = draw_split(self.links.drop_links(), self.counts, names, options, seed, needs_validation)
        if len(leaks := find_leaks(self.links, split.names)):
            message = (
                f"Validation or test {self.sample_noun}s share ground, a polygon or a group with another split "
                f"({len(leaks):,} of them, such as {self.get_sample_name(leaks[0])})"
            )
            is_protocol = self.labelled.allows_overlap or (predefined and predefined.is_published)
            require(
                is_protocol or options.allow_overlap or self._is_evaluation or self.labelled.is_legacy_run,
                f"{message}, so the metrics would be inflated. Put such chips in one split, or pass --allow-overlap "
                "if that is intended, as when another date of one area is tested.",
            )
            log.warning(f"{message}. Expect worse metrics in another area.")
            split.overlap_percent = 100 * float(np.isin(split.evaluation_indices, leaks).mean())
        return split

    def get_group_ids(self) -> np.ndarray:
        return self.links.compute_bootstrap_ids()

    def save_split(self, split: Split, path: Path) -> None:
        write_table(
            path, ["name", "split"], zip(map(self.get_sample_name, range(len(self.counts))), split.names, strict=True)
        )


class ChipDataset(LinkedDataset):
    """Chips whose pixels stay in the cache; only their metadata is in memory. `open_chip_dataset` creates it."""

    sample_noun = "chip"

    def __init__(
        self,
        labelled: LabelledSet,
        options: DataOptions,
        target_format: TargetFormat,
        schema: BandSchema,
        margin: int,
        chips: list[Chip],
        cache: ChipCache,
        skipped_indices: Collection[int],
        model_classes: ClassSchema | None,
    ) -> None:
        super().__init__(labelled, options, target_format, schema.bands, cache, len(skipped_indices))
        self.units, self.margin, self.chips = schema.units, margin, chips
        self._is_evaluation = model_classes is not None
        require(chips, f"{options.data_name} has no labelled pixel with valid imagery. Check that the labels cover it.")
        used_indices = {*skipped_indices, *(chip.example_index for chip in chips)}
        if unused_indices := sorted({*range(len(labelled.examples))} - used_indices):
            names = (labelled.examples[index].source.name for index in unused_indices)
            log.warning(f"Images without labelled, valid pixels are not used: {format_truncated_list(names)}.")
        sample_indices = range(0, len(chips), len(chips) // _SAMPLED_CHIP_COUNT + 1)
        label_maps = (self.read_chips([index], labels=True).decode_chips()[0, 0].numpy() for index in sample_indices)
        self.classes, self._index_by_label = target_format.map_labels(
            labelled, options, chips, label_maps, model_classes
        )
        counts = np.zeros((len(chips), len(self.classes)), np.int32)
        for chip_counts, chip in zip(counts, chips, strict=True):
            for code, count in chip.counts.items():
                if code in self._index_by_label:
                    chip_counts[self._index_by_label[code]] += count
            for label in labelled.examples[chip.example_index].classes:
                if label in self._index_by_label:
                    chip_counts[self._index_by_label[label]] = 1
        kept_indices = np.flatnonzero(counts.any(1) | target_format.keeps_unlabelled_chips)
        self.chips, self.counts = [chips[index] for index in kept_indices], counts[kept_indices]

    @cached_property
    def links(self) -> ChipLinks:
        examples = self.labelled.examples
        keys = ([*chip.shape_ids, *filter(None, [examples[chip.example_index].group])] for chip in self.chips)
        return ChipLinks.from_footprints([chip.footprint for chip in self.chips], keys)

    def get_predefined_names(self, predefined: PredefinedSplit | None) -> np.ndarray:
        return np.array([predefined.get_chip_split(chip) if predefined else TRAIN for chip in self.chips], object)

    def find_class_labels(self, values: np.ndarray) -> np.ndarray:
        """Return which pixel label `values` are targets, unlike those of an ignored class or of another split."""
        return np.isin(values, [*self._index_by_label]) if self.target_format.min_class_count else np.isfinite(values)

    def get_anchors(self, index: int, class_index: int) -> np.ndarray:
        """Return the flat positions of a sample of the pixels of `class_index` in the chip at `index`."""
        anchors = self.chips[index].anchors
        return np.concatenate([anchors[code] for code in anchors if self._index_by_label.get(code) == class_index])

    def get_sample_name(self, index: int) -> str:
        return self.chips[index].name

    def compute_fingerprint(self, split: Split) -> str:
        digest = hashlib.sha256(self.counts.tobytes())
        for chip, split_name in zip(self.chips, split.names, strict=True):
            checksums = ", ".join(
                f"array([{self._get_index_entries([chip], labels)['checksum'][0]}], dtype=uint64)"
                for labels in (False, True)[: 1 + self.is_dense]
            )
            digest.update(f"{split_name} [{checksums}] {chip.moments.round(2).tolist()}".encode())
        return digest.hexdigest()[:16]

    def compute_input_spec(self, indices: np.ndarray, moments: Moments | None = None) -> InputSpec:
        """`moments` replaces those of the chips at `indices`."""
        chip_moments = (Moments(self.chips[index].moments) for index in indices)
        moments = moments or Moments.merge_moments(chip_moments, len(self.bands))
        bands, _, date_count = split_channels(self.bands)
        moments = Moments(moments.sums.reshape(3, date_count, -1).sum(1)[:, : len(bands)])
        # Levels and pixel sizes come from all chips, so that a model accepts its own test scenes.
        return InputSpec(
            bands=bands,
            units=self.units,
            mean=moments.mean.tolist(),
            std=moments.std.tolist(),
            levels=merge_levels([chip.level] if chip.level else [] for chip in self.chips),
            **describe_pixel_sizes(Counter(chip.pixel_sizes for chip in self.chips if chip.pixel_sizes)),
        )

    def compute_band_statistics(self, indices: np.ndarray) -> np.ndarray:
        """Return (len(indices), 2 C): each chip's band means, then its standard deviations."""
        chip_moments = (Moments(self.chips[index].moments) for index in indices)
        return np.array([np.concatenate([moments.mean, moments.std]) for moments in chip_moments])

    def read_chips(self, indices: Sequence[int] | np.ndarray, *, labels: bool = False, pin: bool = False) -> ChipBatch:
        """Read the images at `indices`, or with `labels` their label maps. `pin` uses page-locked memory."""
        band_indices = tuple(range(1 if labels else len(self.bands)))
        with ExitStack() as stack:
            descriptors, requests, paths = {}, [], []
            for path, chips in groupby((self.chips[index] for index in indices), key=lambda chip: chip.path):
                if path not in descriptors:
                    descriptors[path] = os.open(path, os.O_RDONLY)
                    stack.callback(os.close, descriptors[path])
                requests.append(ChipRequest(descriptors[path], self._get_index_entries([*chips], labels), band_indices))
                paths.append(path)
            try:
                return read_chips(requests, pin)
            except ChecksumError as error:
                (path := paths[error.request_index]).unlink(missing_ok=True)
                raise UserError(f"The cached chips in {path} were corrupt. Run the same command again.") from None

    def read_dense_batch(self, indices: Sequence[int] | np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the images (B, C, H + 2 margin, W + 2 margin) and targets (B, H, W) of dense chips of one size."""
        labels = self.read_chips(indices, labels=True).decode_chips()[:, 0]
        return self.read_chips(indices).decode_chips(), self.build_target_encoder()(labels)

    def build_target_encoder(self) -> nn.Module:
        """Return the module that maps stored pixel labels to targets."""
        return self.target_format.build_encoder(self.labelled, self._index_by_label)

    def _get_index_entries(self, chips: list[Chip], labels: bool) -> np.ndarray:
        entries = b"".join(chip.label_index_row if labels else chip.image_index_row for chip in chips)
        return np.frombuffer(entries, get_index_dtype(1 if labels else len(self.bands)))


class BatchSampler:
    """Draws training batches from `sample_indices`, as a function of the seed and the step.

    With `balance` above 0, samples are drawn with replacement, weighted by the inverse frequency of their rarest class
    to that power. `batch_range` selects a rank's or a micro-batch's positions in the global batch.
    """

    def __init__(
        self, counts: np.ndarray, sample_indices: np.ndarray, batch_size: int, seed: int, balance: float
    ) -> None:
        self.sample_indices, self.batch_size, self.seed = sample_indices, batch_size, seed
        self._order, is_present = ShardSampler([len(sample_indices)], batch_size, seed), counts[sample_indices] > 0
        self._class_weights, self._cdf = compute_inverse_frequency_weights(is_present.sum(0), balance), None
        if balance:
            min_weight = self._class_weights[self._class_weights > 0].min()
            weights = np.maximum((is_present * self._class_weights).max(1), min_weight)
            self._cdf = np.cumsum(weights) / weights.sum()

    def draw_indices(self, step: int, batch_range: range) -> np.ndarray:
        if self._cdf is not None:
            return self.sample_indices[np.searchsorted(self._cdf[:-1], self._draw_uniforms(step, batch_range)[:, 0])]
        locations = self._order.locate_samples(step, batch_range)
        return self.sample_indices[np.concatenate([positions for _, positions in locations])]

    def draw_anchors(self, dataset: ChipDataset, step: int, batch_range: range, indices: np.ndarray) -> np.ndarray:
        """Return the row and column (B, 2) of a labelled pixel of each chip, so that no window misses sparse labels."""
        anchors = []
        for index, (_, class_draw, pixel_draw) in zip(indices, self._draw_uniforms(step, batch_range), strict=True):
            weights = np.cumsum((dataset.counts[index] > 0) * self._class_weights)
            positions = dataset.get_anchors(index, int(np.searchsorted(weights, class_draw * weights[-1], "right")))
            anchors.append(divmod(int(positions[int(pixel_draw * len(positions))]), dataset.chips[index].shape[1]))
        return np.array(anchors, np.float32)

    def _draw_uniforms(self, step: int, batch_range: range) -> np.ndarray:
        uniforms = np.random.default_rng([self.seed, step]).random((self.batch_size, 3))
        return uniforms[batch_range.start : batch_range.stop]
