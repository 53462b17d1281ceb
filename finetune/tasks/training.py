"""Supplies the trainer with batches and a loss. There is one class for each kind of sample, as for evaluators."""

import logging
from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bimim.bands import get_band_indices
from bimim.models.encoders import SpectralViT
from bimim.runtime.compilation import Region
from bimim.training.run_directory import RunDirectory
from bimim.training.task import StepContext, Task, TensorBoardWriter
from bimim.training.trainer import Trainer
from finetune.augmentation import Augmentation, BandDraws, DatedAugmentation, TokenDropout, mix_samples
from finetune.data.chip_dataset import BatchSampler
from finetune.data.pixel_dataset import build_window_offsets, cut_windows
from finetune.data.records import TRAIN
from finetune.data.splits import Split
from finetune.evaluation.evaluator import is_labelled
from finetune.evaluation.metrics import Metrics
from finetune.models.heads import gather_sampled_pixels
from finetune.models.networks.spectralformer import MaskedBandModel
from finetune.models.task_models import PixelSampling, Segmenter, Specialist, TaskModel
from finetune.options import FinetuneOptions
from shards.chip_batch import ChipBatch
from shards.sampler import ShardSampler
from shards.transforms import CROP_DRAW_COUNT, apply_random_symmetry, build_box_grid, build_random_grid

log = logging.getLogger("bimim.finetune")
_MAX_UNLABELLED_PIXELS = 5_000_000


class Batch(NamedTuple):
    """A micro-batch. For MixUp, sample i of the global batch is mixed with the i-th sample from its end."""

    samples: list[Any]  # those of the micro-batch, then their partners unless these are the same samples
    mix_weights: Tensor | None
    loss_noise: Tensor | None = None  # random numbers that `compute_loss` needs


class Inputs(NamedTuple):
    images: Tensor
    targets: Tensor
    loss_noise: Tensor | None


class SupervisedTraining(Task):
    """Sampling, augmentation, distillation and validation. The loss is that of `evaluator.task`."""

    def __init__(
        self, model: TaskModel, options: FinetuneOptions, split: Split, evaluator: Any, teacher: TaskModel | None = None
    ) -> None:
        self.model, self.options, self.split, self.evaluator, self.teacher = model, options, split, evaluator, teacher
        self.dataset, self.size, train_indices = evaluator.dataset, model.config.image_size, split[TRAIN]
        self.evaluate_every = options.evaluate_every or max(options.compute_step_count(len(train_indices)) // 10, 1)
        self.patience, counts = options.patience, self.dataset.counts
        self.sampler = BatchSampler(counts, train_indices, options.batch_size, options.seed, options.balance)
        self.loss = evaluator.task.loss_class(options.loss, counts[train_indices].sum(0), model.config.target_std)
        arguments = options.augment, model.encoder.config.input, options.seed
        self.augmentation = (
            DatedAugmentation(*arguments, self.dataset.bands) if model.date_layout else Augmentation(*arguments)
        )
        teacher_bands = get_band_indices(teacher.bands if teacher else [], self.dataset.bands, "The student")
        self.teacher_band_indices = torch.tensor(teacher_bands, dtype=torch.long)
        self.uses_mixing = bool(options.augment.mixup or options.augment.cutmix)
        self.mix_core_size: int | None = None

    @abstractmethod
    def read_samples(self, step: int, sample_range: range) -> Any:
        """Return `sample_range` of the global batch of `step`, as nested host tensors."""

    @abstractmethod
    def draw_geometry(self, step: StepContext) -> Tensor:
        """Return the random numbers (B, n) of each sample's crop, flips and rotation."""

    @abstractmethod
    def augment_samples(self, samples: Any, geometry: Tensor, band_draws: BandDraws) -> tuple[Tensor, Tensor]:
        """Return images and targets."""

    def draw_loss_noise(self, step: StepContext) -> Tensor | None:
        return None

    def get_nodata_fill(self) -> Tensor:
        """Return what the model substitutes for NaN in the images of `augment_samples`."""
        return self.augmentation.mean

    def pretrain_model(self, run: RunDirectory) -> bool:
        """Run or resume a phase that precedes the supervised one. Returns False if it was stopped."""
        return True

    def move_to_device(self, device: torch.device) -> None:
        """Move every attribute that is a module or a tensor."""
        for name, value in vars(self).items():
            if isinstance(value, torch.nn.Module | Tensor):
                setattr(self, name, value.to(device))

    def list_regions(self) -> list[Region]:
        return [*super().list_regions(), (self, "compute_output_loss")]

    def read_batch(self, step: int, sample_range: range) -> Batch:
        weights = self.augmentation.draw_mix_weights(step, self.size) if self.uses_mixing else None
        return Batch([self.read_samples(step, indices) for indices in self._list_ranges(sample_range)], weights)

    def prepare_batch(self, batch: Batch, step: StepContext) -> Batch:
        contexts = [step, *map(step.select_samples, self._list_ranges(step.sample_range)[1:])]
        samples = [
            (values, self.draw_geometry(context), self.augmentation.draw_band_changes(context, self.size))
            for values, context in zip(batch.samples, contexts, strict=True)
        ]
        return Batch(samples, batch.mix_weights, self.draw_loss_noise(step))

    def augment_batch(self, prepared: Batch) -> Inputs:
        augmented = [self.augment_samples(*arguments) for arguments in prepared.samples]
        samples = augmented[0]
        if prepared.mix_weights is not None:
            partners = augmented[-1][0].flip(0), augmented[-1][1].flip(0)
            samples = mix_samples(samples, partners, prepared.mix_weights, self.get_nodata_fill(), self.mix_core_size)
        return Inputs(*samples, prepared.loss_noise)

    def compute_loss(self, inputs: Inputs, sample_range: range) -> Tensor:
        return self.compute_output_loss(self.model(inputs.images), inputs.targets, self.run_teacher(inputs.images))

    def compute_output_loss(self, outputs: Tensor, targets: Tensor, teacher_outputs: Tensor | None = None) -> Tensor:
        loss, distil = self.loss(outputs, targets), self.options.distil
        if teacher_outputs is None:
            return loss
        teacher_loss = self.loss.compute_distillation_loss(outputs, teacher_outputs, distil.temperature)
        return torch.lerp(loss, teacher_loss, distil.weight)

    @torch.no_grad()
    def run_teacher(self, images: Tensor, rows_columns: Tensor | None = None) -> Tensor | None:
        if not self.teacher:
            return None
        return gather_sampled_pixels(self.teacher(images.index_select(1, self.teacher_band_indices)), rows_columns)

    def compute_validation_metrics(self) -> Metrics:
        return self.evaluator.evaluate_model(self.model, self.split.validation_indices).metrics

    def evaluate_model(self, step: int, writer: TensorBoardWriter | None) -> float | None:
        if not len(self.split.validation_indices):
            return None
        metrics = self.compute_validation_metrics()
        if writer:
            for name, value in metrics.compute_summary().items():
                writer.add_scalar(f"validation/{name}", value, step)
        return metrics.selection_metric

    def _list_ranges(self, sample_range: range) -> list[range]:
        """Return `sample_range`, and the range of its MixUp partners if that is another."""
        partners = range(self.options.batch_size - sample_range.stop, self.options.batch_size - sample_range.start)
        return [sample_range, partners] if self.uses_mixing and partners != sample_range else [sample_range]

    def _read_chips(self, indices: np.ndarray, labels: bool = False) -> ChipBatch:
        return self.dataset.read_chips(indices, labels=labels, pin=self.evaluator.runtime.is_cuda).drop_metadata()


class ChipTraining(SupervisedTraining):
    """Trains on random resized crops of whole chips."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        options, encoder, self.token_dropout = self.options, self.model.encoder, None
        self.crop = replace(options.crop, max_shrink=None)  # the label applies to the whole chip, whatever its size
        if options.augment.drop_tokens and isinstance(encoder, SpectralViT):
            self.token_dropout = encoder.patch_drop = TokenDropout(options.augment.drop_tokens, encoder, self.size)

    def read_samples(self, step: int, sample_range: range) -> tuple[ChipBatch, Tensor]:
        indices = self.sampler.draw_indices(step, sample_range)
        return self._read_chips(indices), torch.from_numpy(self.dataset.counts[indices]).float()

    def draw_geometry(self, step: StepContext) -> Tensor:
        return step.draw_uniform(CROP_DRAW_COUNT)

    def draw_loss_noise(self, step: StepContext) -> Tensor | None:
        return step.draw_uniform(self.token_dropout.token_count) if self.token_dropout else None

    def augment_samples(self, samples: Any, geometry: Tensor, band_draws: BandDraws) -> tuple[Tensor, Tensor]:
        chips, targets = samples
        images = chips.sample_views(build_random_grid(chips.sizes, (self.size, self.size), self.crop, geometry))
        return self.augmentation.augment_bands(images, band_draws), targets

    def compute_loss(self, inputs: Inputs, sample_range: range) -> Tensor:
        if self.token_dropout and inputs.loss_noise is not None:
            self.token_dropout.noise = inputs.loss_noise
        return super().compute_loss(inputs, sample_range)


class DenseTraining(SupervisedTraining):
    """Trains on windows at the chips' native resolution. Each contains at least one labelled pixel, its anchor."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.uses_mixing, self.target_encoder = False, self.dataset.build_target_encoder()
        self.sampled_size = max(round(self.size * self.options.loss.pixels**0.5), 1)  # rows and columns of a window

    def list_regions(self) -> list[Region]:
        heads = [self.model.upernet, self.model.head] if isinstance(self.model, Segmenter) else []
        return [*super().list_regions(), *((head, "forward") for head in heads)]

    def read_samples(self, step: int, sample_range: range) -> tuple[ChipBatch, ChipBatch, Tensor]:
        indices = self.sampler.draw_indices(step, sample_range)
        anchors = self.sampler.draw_anchors(self.dataset, step, sample_range, indices)
        return self._read_chips(indices), self._read_chips(indices, labels=True), torch.from_numpy(anchors)

    def draw_geometry(self, step: StepContext) -> Tensor:
        return torch.cat([step.draw_uniform(2), step.draw_uniform(3)], 1)

    def draw_loss_noise(self, step: StepContext) -> Tensor | None:
        is_subsampled = self.model.config.pixel_width and self.sampled_size < self.size
        return step.draw_uniform(2, self.size) if is_subsampled else None

    def augment_samples(self, samples: Any, geometry: Tensor, band_draws: BandDraws) -> tuple[Tensor, Tensor]:
        (chips, masks, anchors), size = samples, self.size
        corners = torch.minimum(anchors - (geometry[:, :2] * size).floor(), chips.sizes - size).clamp(min=0)
        grid = build_box_grid(corners, torch.full_like(corners, size), (size, size))
        grid = apply_random_symmetry(grid, self.options.crop, geometry[:, 2:])
        images = self.augmentation.augment_bands(chips.sample_views(grid, nearest=True), band_draws)
        return images, self.target_encoder(masks.sample_views(grid, nearest=True)[:, 0])

    def compute_loss(self, inputs: Inputs, sample_range: range) -> Tensor:
        if not self.model.config.pixel_width:
            return super().compute_loss(inputs, sample_range)
        (images, targets, noise), rows_columns, fraction = inputs, None, self.options.augment.drop_context
        if noise is not None:  # random rows and columns (B, 2, sampled_size), first those that contain a label
            mask = is_labelled(targets)
            rows_columns = (torch.stack([mask.any(2), mask.any(1)], 1) + noise).topk(self.sampled_size).indices
        # The samples of the global batch alternate, so that shapes are fixed and the number of ranks has no effect.
        uses_context = tuple(int((index + 1) * fraction) == int(index * fraction) for index in sample_range)
        outputs, context_magnitude = self.model(images, PixelSampling(rows_columns, uses_context))
        penalty = self.options.loss.context * context_magnitude
        targets = gather_sampled_pixels(targets[:, None], rows_columns)[:, 0]
        return self.compute_output_loss(outputs, targets, self.run_teacher(images, rows_columns)) + penalty


class PixelTraining(SupervisedTraining):
    """Trains on windows around labelled pixels, which are cut from a table of all pixels on the device."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        device = self.evaluator.runtime.device
        self.projected_table = self.evaluator.project_table(self.model.to(device))
        # Band augmentation precedes the projection. Without it, projecting the table once is enough.
        self.table = self.dataset.table if self.augmentation.changes_bands else self.projected_table
        self.offsets = build_window_offsets(self.size, device)
        self.mix_core_size = getattr(self.model.encoder, "core", None)

    def pretrain_model(self, run: RunDirectory) -> bool:
        if self.options.network != "spectralformer" or not (step_count := self.options.spectralformer.masked_steps):
            return True
        log.info("Pretraining without labels, to reconstruct masked bands.")
        phase, head = RunDirectory(run.path / "masked-bands"), self.model.encoder.head.requires_grad_(False)
        phase.stop_file = run.stop_file
        trainer = Trainer(MaskedBandTraining(self), self.options, step_count, self.evaluator.accelerator, phase)
        is_finished = trainer.train_model()
        head.requires_grad_(True)
        return is_finished

    def read_samples(self, step: int, sample_range: range) -> Tensor:
        dataset, indices = self.dataset, self.sampler.draw_indices(step, sample_range)
        return torch.from_numpy(np.stack([dataset.centres[indices], dataset.widths[indices], dataset.labels[indices]]))

    def draw_geometry(self, step: StepContext) -> Tensor:
        return step.draw_uniform(3)

    def augment_samples(self, samples: Any, geometry: Tensor, band_draws: BandDraws) -> tuple[Tensor, Tensor]:
        centres, widths, labels = samples.unbind()
        offsets = apply_random_symmetry(self.offsets.expand(len(centres), -1, -1, -1), self.options.crop, geometry)
        windows = cut_windows(self.table, centres, widths, offsets)
        if self.augmentation.changes_bands:
            pixels = self.augmentation.augment_bands(windows, band_draws).permute(0, 2, 3, 1)
            windows = self.model.project_pixels(pixels).permute(0, 3, 1, 2)
        return windows, (labels[:, None] == torch.arange(len(self.model.config.classes), device=labels.device)).float()

    def get_nodata_fill(self) -> Tensor:
        """A task-specific network's projection has already replaced nodata."""
        return self.augmentation.mean.new_zeros(()) if isinstance(self.model, Specialist) else self.augmentation.mean

    def compute_loss(self, inputs: Inputs, sample_range: range) -> Tensor:
        logits, penalty = self.model(inputs.images, inputs.targets)
        return self.compute_output_loss(logits, inputs.targets) + penalty

    def compute_validation_metrics(self) -> Metrics:
        return self.evaluator.evaluate_model(self.model, self.split.validation_indices, self.projected_table).metrics


class MaskedBandTraining(Task):
    """SpectralFormer's self-supervised phase, on every pixel of the chips of `supervised`."""

    def __init__(self, supervised: PixelTraining) -> None:
        self.supervised, options = supervised, supervised.options
        self.model, self.evaluate_every = MaskedBandModel(supervised.model.encoder), options.spectralformer.masked_steps
        self.pixels = np.stack(supervised.dataset.sample_all_pixels(_MAX_UNLABELLED_PIXELS))  # centres and widths
        self.sampler = ShardSampler([self.pixels.shape[1]], options.batch_size, options.seed)

    def move_to_device(self, device: torch.device) -> None:
        super().move_to_device(device)
        self.supervised.move_to_device(device)

    def list_regions(self) -> list[Region]:
        return [(self, "augment_batch"), (self.model, "forward")]

    def read_batch(self, step: int, sample_range: range) -> Tensor:
        indices = np.concatenate([indices for _, indices in self.sampler.locate_samples(step, sample_range)])
        return torch.from_numpy(self.pixels[:, indices])

    def prepare_batch(self, batch: Tensor, step: StepContext) -> tuple[Tensor, Tensor]:
        return batch, step.draw_uniform(self.supervised.projected_table.shape[1])

    def augment_batch(self, prepared: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        pixels, noise = prepared
        return cut_windows(self.supervised.projected_table, pixels[0], pixels[1], self.supervised.offsets), noise

    def compute_loss(self, inputs: tuple[Tensor, Tensor], sample_range: range) -> Tensor:
        return self.model(*inputs)

    def evaluate_model(self, step: int, writer: TensorBoardWriter | None) -> None:
        """There is no metric without labels."""
