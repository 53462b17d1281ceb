"""Augmentation of values and labels, batched on the device. Crops, flips and rotations are in `shards.transforms`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bimim.bands import describe_band, group_by_source
from bimim.dates import SERIES, split_channels
from bimim.errors import require, require_fraction
from bimim.models.config import InputSpec
from bimim.training.task import StepContext, derive_seed


@dataclass(kw_only=True)
class AugmentOptions:
    """Augmentation besides crops, flips and rotations."""

    mixup: float = 0.0
    """MixUp's alpha, for labels on whole images or on a window's centre."""
    cutmix: float = 0.0
    """CutMix's alpha, likewise."""
    gain: float = 0.0
    """Each image's optical bands are scaled by up to this fraction, to simulate other illumination."""
    noise: float = 0.0
    """Gaussian noise on every value, as a fraction of its band's standard deviation."""
    drop_bands: float = 0.0
    """The probability that a band of an image is missing."""
    drop_source: float = 0.2
    """With two sources, the probability that one of them is dropped, so that the model works with either alone."""
    drop_tokens: float = 0.0
    """A ViT classifier trains without this fraction of each image's patches, which makes a step that much faster."""
    drop_context: float = 0.0
    """The fraction of a batch that a dense model must label from each pixel's spectrum alone. Otherwise it can
    memorise a few polygons by their surroundings, and its maps lose detail."""
    drop_dates: float = 0.0
    """Each time series loses a random fraction of its dates, up to this one, so that the model tolerates gaps."""

    def __post_init__(self) -> None:
        for name in ("mixup", "cutmix", "noise"):
            require(getattr(self, name) >= 0, f"--augment.{name} must not be negative.")
        require_fraction(self, "gain", "drop_source", prefix="augment.")
        require_fraction(self, "drop_dates", prefix="augment.")
        for name, value in (("tokens", self.drop_tokens), ("bands", self.drop_bands), ("context", self.drop_context)):
            require(0 <= value < 1, f"--augment.drop-{name} must be from 0 to below 1, not {value}.")


class BandDraws(NamedTuple):
    """Random numbers for `Augmentation.augment_bands`, or None for an option that is off."""

    gain: Tensor | None  # (B, 1)
    noise: Tensor | None  # (B, C, H, W), normal
    bands: Tensor | None  # (B, C)
    source: Tensor | None  # (B, 2)
    dates: Tensor | None = None  # (B, 1 + T)


class Augmentation(nn.Module):
    is_optical: Tensor
    is_first_source: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, options: AugmentOptions, spec: InputSpec, seed: int) -> None:
        super().__init__()
        self.options, self.seed, sources = options, seed, group_by_source(spec.bands)
        self.register_buffer("is_optical", torch.tensor([describe_band(band).is_optical for band in spec.bands]))
        self.register_buffer("is_first_source", torch.tensor([index in sources[0] for index in range(len(spec.bands))]))
        self.register_buffer("mean", torch.tensor(spec.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(spec.std)[:, None, None])
        self.drop_source = options.drop_source * (len(sources) > 1)
        self.changes_bands = bool(options.gain or options.noise or options.drop_bands or self.drop_source)

    def draw_band_changes(self, step: StepContext, size: int) -> BandDraws:
        options, band_count = self.options, len(self.std)
        return BandDraws(
            step.draw_uniform(1) if options.gain else None,
            step.draw_normal(band_count, size, size) if options.noise else None,
            step.draw_uniform(band_count) if options.drop_bands else None,
            step.draw_uniform(2) if self.drop_source else None,
        )

    def augment_bands(self, images: Tensor, draws: BandDraws) -> Tensor:
        """Augment raw `images` (B, C, H, W). Dropped bands become nodata, which models replace with the band's mean."""
        options = self.options
        if draws.gain is not None:
            images = images * (1 + options.gain * (2 * draws.gain - 1) * self.is_optical)[..., None, None]
        if draws.noise is not None:
            images = images + options.noise * self.std * draws.noise
        if draws.bands is not None:
            images = images.masked_fill((draws.bands < options.drop_bands)[..., None, None], torch.nan)
        if draws.source is not None:
            is_dropped = (draws.source[:, :1] < self.drop_source) & (
                (draws.source[:, 1:] < 0.5) == self.is_first_source
            )
            images = images.masked_fill(is_dropped[..., None, None], torch.nan)
        return images

    def draw_mix_weights(self, step_index: int, size: int) -> Tensor:
        """Return the partner's weight in each pixel (size, size): a constant for MixUp, or a box for CutMix."""
        options, generator = self.options, np.random.default_rng(derive_seed(self.seed, step_index, 0, 1))
        if not options.cutmix or (options.mixup and generator.random() < 0.5):
            return torch.full((size, size), generator.beta(options.mixup, options.mixup))
        half_size = int(size * generator.beta(options.cutmix, options.cutmix) ** 0.5) // 2
        (row, column), weights = generator.integers(size, size=2), torch.zeros(size, size)
        weights[max(row - half_size, 0) : row + half_size, max(column - half_size, 0) : column + half_size] = 1
        return weights


class DatedAugmentation(Augmentation):
    """Changes every date of an image with the `channels` of `bimim.dates` alike, and drops dates of a series."""

    def __init__(self, options: AugmentOptions, spec: InputSpec, seed: int, channels: list[str]) -> None:
        super().__init__(options, spec, seed)
        _, layout, self.date_count = split_channels(channels)
        self.drops_dates = bool(layout == SERIES and options.drop_dates)
        self.changes_bands |= self.drops_dates

    def draw_band_changes(self, step: StepContext, size: int) -> BandDraws:
        draws = super().draw_band_changes(step, size)
        return draws._replace(dates=step.draw_uniform(1 + self.date_count)) if self.drops_dates else draws

    def augment_bands(self, images: Tensor, draws: BandDraws) -> Tensor:
        dates, band_count = images.unflatten(1, (self.date_count, -1)), len(self.std)
        repeated = (draw if draw is None else draw.repeat_interleave(self.date_count, 0) for draw in draws[:4])
        values = super().augment_bands(dates[:, :, :band_count].flatten(0, 1), BandDraws(*repeated))
        days = dates[:, :, band_count:]
        if draws.dates is not None:
            scores = draws.dates[:, 1:] * days.isfinite().flatten(2).any(2)
            # The valid date with the highest score is always kept.
            thresholds = torch.minimum(self.options.drop_dates * draws.dates[:, :1], scores.amax(1, keepdim=True))
            days = days.masked_fill((scores < thresholds)[..., None, None, None], torch.nan)
        return torch.cat([values.unflatten(0, dates.shape[:2]), days], 2).flatten(1, 2)


def mix_samples(
    samples: tuple[Tensor, Tensor], partners: tuple[Tensor, Tensor], weights: Tensor, fill: Tensor, core: int | None
) -> tuple[Tensor, Tensor]:
    """Blend (images, targets) with their `partners` by the per-pixel `weights`.

    Nodata on one side counts as `fill`, as it does in the model, and stays nodata only where no value contributes.
    With `core`, the targets are weighted by that central square alone.
    """
    (images, targets), (partner_images, partner_targets) = samples, partners
    is_nodata, is_partner_nodata = images.isnan(), partner_images.isnan()
    mixed = torch.lerp(
        torch.where(is_nodata, fill, images), torch.where(is_partner_nodata, fill, partner_images), weights
    )
    mixed = mixed.masked_fill((is_nodata | (weights == 1)) & (is_partner_nodata | (weights == 0)), torch.nan)
    start = (len(weights) - core) // 2 if core else 0
    stop = len(weights) - start
    return mixed, torch.lerp(targets, partner_targets, weights[start:stop, start:stop].mean())


class TokenDropout(nn.Module):
    """Drops the tokens with the highest `noise`, which is drawn for the global batch so that all ranks agree."""

    noise: Tensor  # (B, token_count)

    def __init__(self, fraction: float, encoder: Any, image_size: int) -> None:
        super().__init__()
        rows, columns = encoder.patch_embed.dynamic_feat_size((image_size, image_size))
        self.token_count = rows * columns * len(getattr(encoder.patch_embed, "groups", [None]))
        self.prefix_count, self.kept_count = encoder.num_prefix_tokens, max(int(self.token_count * (1 - fraction)), 1)

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training:
            return tokens
        indices = self.noise.argsort(1)[:, : self.kept_count, None] + self.prefix_count
        return torch.cat([tokens[:, : self.prefix_count], tokens.gather(1, indices.expand(-1, -1, tokens.shape[2]))], 1)
