"""Training on pixels' time series, with simulated haze, and self-training on the points that have no label."""

import logging
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bimim.dates import split_channels
from bimim.errors import format_count
from bimim.training.task import StepContext
from finetune.augmentation import BandDraws
from finetune.data.class_schema import is_missing
from finetune.data.point_series import PointDataset
from finetune.data.records import TRAIN, UNUSED, parse_split_name
from finetune.data.splits import Split
from finetune.tasks.training import Inputs, PixelTraining
from shards.sampler import ShardSampler

log = logging.getLogger("bimim.finetune")
_DATE_GAIN_FRACTION = 0.4  # of `--augment.gain`, by which a date's gain differs from that of its series
_HAZE_BRIGHTNESS, _MAX_OPACITY = 1.5, 0.6  # haze is white, at this multiple of the brightest band's mean
_START_FRACTION, _MIN_PROBABILITY = 0.25, 0.6  # of the steps before self-training, and of a pseudo-label


def list_unlabelled_rows(dataset: PointDataset, split: Split) -> np.ndarray:
    """Return the rows of `dataset.table` without a label, and those whose label --shots or --fraction left out.

    None is in a held-out split, or shares a `group` or coordinates with a labelled point of one.
    """
    points, is_subsampled = dataset.labelled.points, dataset.options.shots or dataset.options.fraction
    links = [
        {cells.get("group"), location} - {None, ""}
        for cells, location in zip(points.attributes, points.coordinates, strict=True)
    ]
    held_out_links = set().union(*(links[row] for row in dataset.centres[split.held_out_indices]))
    is_candidate = np.array([is_missing(cells["label"]) for cells in points.attributes])
    is_candidate[dataset.centres[split[UNUSED]]] = bool(is_subsampled)
    rows = [
        row
        for row in np.flatnonzero(is_candidate & points.has_data)
        if parse_split_name(points.attributes[row].get("split") or TRAIN) == TRAIN and not links[row] & held_out_links
    ]
    return np.array(rows, np.int64)


class SeriesTraining(PixelTraining):
    """Varies each date's atmosphere. Otherwise a model takes a hazy date, in another period, for a clearing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.date_count, augmentation = split_channels(self.dataset.bands)[2], self.augmentation
        self.is_optical = F.pad(augmentation.is_optical.float(), (0, 1))  # the last channel of a date is its day
        self.haze_value = _HAZE_BRIGHTNESS * float((augmentation.mean.flatten() * augmentation.is_optical).max())

    def draw_geometry(self, step: StepContext) -> Tensor:
        """A pixel has no geometry, so these are for each date's gain, and for the presence and opacity of its haze."""
        return step.draw_uniform(self.date_count, 3)

    def augment_samples(self, samples: Any, geometry: Tensor, band_draws: BandDraws) -> tuple[Tensor, Tensor]:
        class_indices = torch.arange(len(self.model.config.classes), device=samples.device)
        return self.augment_rows(samples[0], geometry, band_draws), (samples[2, :, None] == class_indices).float()

    def augment_rows(self, rows: Tensor, date_draws: Tensor, band_draws: BandDraws) -> Tensor:
        """Return the series in `rows` of the table as augmented images (B, channels, 1, 1)."""
        images = self.augmentation.augment_bands(self.table.index_select(0, rows)[..., None, None], band_draws)
        gain_draws, haze_draws, opacity_draws = date_draws.chunk(3, 2)
        gains = 1 + _DATE_GAIN_FRACTION * self.options.augment.gain * (2 * gain_draws - 1) * self.is_optical
        opacities = _MAX_OPACITY * opacity_draws.square() * (haze_draws < self.options.series.haze) * self.is_optical
        dates = images.view(gains.shape) * gains
        return (dates + opacities * (self.haze_value - dates)).view(images.shape)


class SelfTraining(SeriesTraining):
    """Adds a batch of unlabelled points to each step, as FixMatch does (Sohn et al. 2020).

    Where the model is confident of a point's class from all its dates, it learns that class from an augmented copy.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        options = self.options
        uses_rows = options.series.self_training and isinstance(self.dataset, PointDataset)
        self.unlabelled_rows = list_unlabelled_rows(self.dataset, self.split) if uses_rows else np.zeros(0, int)
        self.start_step = _START_FRACTION * options.compute_step_count(len(self.split[TRAIN]))
        if len(self.unlabelled_rows):
            self.unlabelled_sampler = ShardSampler([len(self.unlabelled_rows)], options.batch_size, options.seed)
            log.info(f"Self-training on {format_count(len(self.unlabelled_rows), 'point')} without a label.")

    def read_samples(self, step: int, sample_range: range) -> Tensor:
        samples = super().read_samples(step, sample_range)
        if not len(self.unlabelled_rows):
            return samples
        indices = np.concatenate([indices for _, indices in self.unlabelled_sampler.locate_samples(step, sample_range)])
        return torch.cat([samples, torch.from_numpy(self.unlabelled_rows[indices])[None]])

    def draw_loss_noise(self, step: StepContext) -> Tensor | None:
        """Return the weight of the unlabelled points in `step`, as a tensor, so that all steps share one graph."""
        weight = self.options.series.self_training * (step.index >= self.start_step)
        return torch.full((), weight, dtype=torch.float32, device=step.device) if len(self.unlabelled_rows) else None

    def augment_samples(self, samples: Any, geometry: Tensor, band_draws: BandDraws) -> tuple[Tensor, Tensor]:
        """The images are the labelled points, then the unlabelled ones with augmentation, then those without."""
        images, targets = super().augment_samples(samples, geometry, band_draws)
        if not len(self.unlabelled_rows):
            return images, targets
        unlabelled = self.table.index_select(0, samples[3])[..., None, None]
        return torch.cat([images, self.augment_rows(samples[3], geometry, band_draws), unlabelled]), targets

    def compute_loss(self, inputs: Inputs, sample_range: range) -> Tensor:
        if inputs.loss_noise is None:
            return super().compute_loss(inputs, sample_range)
        augmented, unlabelled = inputs.images.split(2 * len(inputs.targets))
        with torch.no_grad():
            probabilities, classes = self.model.eval()(unlabelled).float().softmax(1).max(1)
        logits, unlabelled_logits = self.model.train()(augmented).float().chunk(2)
        smoothing = self.options.loss.smoothing
        losses = F.cross_entropy(unlabelled_logits, classes, reduction="none", label_smoothing=smoothing)
        unlabelled_loss = (losses * (probabilities > _MIN_PROBABILITY)).mean()
        return self.compute_output_loss(logits, inputs.targets) + inputs.loss_noise * unlabelled_loss
