"""Pretraining on time series as a task of the trainer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimim.errors import require
from bimim.models.series import PixelSeriesConfig, PixelSeriesEncoder, transfer_pixel_encoder
from bimim.pretrained.loading import from_pretrained, initialize_encoder, is_imported
from bimim.pretrained.options import RANDOM_INIT
from bimim.training.task import StepContext, Task, TensorBoardWriter
from pretrain.options import PretrainOptions
from pretrain.series_model import SeriesAutoencoder, SeriesDraws
from pretrain.series_report import SeriesPreview
from shards.chip_batch import ChipBatch
from shards.loader import ShardLoader
from shards.transforms import apply_random_symmetry, build_box_grid

_PREVIEW_CHIP_COUNT = 16


class PreparedSeries(NamedTuple):
    chips: ChipBatch
    geometry: Tensor  # (B, samples of a chip, 5): two numbers for the position, and three for flips and rotation
    mask_draws: SeriesDraws


class SeriesPretrainingTask(Task):
    """Trains on random pixels of each chip, or on one random window of it at its native resolution."""

    teacher_name = None

    def __init__(self, options: PretrainOptions, loader: ShardLoader) -> None:
        self.options, self.loader, self.evaluate_every = options, loader, options.evaluate_every
        self.has_pixel_samples = options.series.encoder == "pixel"
        self.samples_per_chip = options.series.pixels if self.has_pixel_samples else 1
        torch.manual_seed(options.seed)
        self.model = SeriesAutoencoder(self._initialize_encoder(), options.series, options.mask)

    def _initialize_encoder(self) -> Any:
        options, spec = self.options, self.loader.input_spec
        if not self.has_pixel_samples:
            size = max(options.shape)
            return initialize_encoder(options.init, options.model, spec, size, drop_path_rate=options.drop_path)
        if options.init == RANDOM_INIT:
            return PixelSeriesEncoder(PixelSeriesConfig(input=spec))
        require(not is_imported(options.init), f"{options.init} encodes images. Use --config chip_series.")
        return transfer_pixel_encoder(from_pretrained(options.init), options.init, spec)

    def read_batch(self, step: int, sample_range: range) -> ChipBatch:
        return self.loader.read_batch(step, sample_range)

    def prepare_batch(self, batch: ChipBatch, step: StepContext) -> PreparedSeries:
        step.counts["skipped_samples"] += batch.substituted_count
        date_count, band_count = self.loader.date_count, len(self.loader.input_spec.bands)
        shapes = (1,), (date_count,), (date_count, band_count)
        draws = SeriesDraws(*(step.draw_uniform(self.samples_per_chip, *shape).flatten(0, 1) for shape in shapes))
        return PreparedSeries(batch.drop_metadata(), step.draw_uniform(self.samples_per_chip, 5), draws)

    def augment_batch(self, prepared: PreparedSeries) -> tuple[Tensor, SeriesDraws]:
        (chips, geometry, draws), shape = prepared, self.options.shape
        if self.has_pixel_samples:
            grid = (geometry[..., :2] * chips.sizes[:, None]).floor()[:, :, None]
            return chips.sample_views(grid, nearest=True).transpose(1, 2).flatten(0, 1)[..., None], draws
        extents = torch.stack([torch.full_like(chips.sizes[:, 0], size) for size in shape], 1)
        corners = (geometry[:, 0, :2] * (chips.sizes - extents + 1).clamp(min=0)).floor()
        grid = apply_random_symmetry(build_box_grid(corners, extents, shape), self.options.crop, geometry[:, 0, 2:])
        return chips.sample_views(grid, nearest=True), draws

    def compute_loss(self, inputs: tuple[Tensor, SeriesDraws], sample_range: range) -> Tensor:
        return self.model(*inputs).loss

    def evaluate_model(self, step: int, writer: TensorBoardWriter | None) -> None:
        if writer:
            preview = self.create_preview()
            writer.add_scalar("preview/l1", preview.loss, step)
            writer.add_scalar("preview/l1_floor", preview.baseline_loss, step)

    @torch.no_grad()
    def create_preview(self) -> SeriesPreview:
        """Reconstruct the run's first chips, always under the masks of its first step."""
        device = next(self.model.parameters()).device
        chip_count = min(_PREVIEW_CHIP_COUNT, self.options.batch_size, len(self.loader))
        step = StepContext(self.options.seed, 0, range(chip_count), chip_count, device)
        inputs = self.augment_batch(self.prepare_batch(self.read_batch(0, range(chip_count)).to(device), step))
        return SeriesPreview(self.model(*inputs), self.loader.input_spec.bands)
