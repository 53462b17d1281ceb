"""Encoders of a time series. They take (B, T (C + 1), H, W) as `bimim.dates` lays it out, for any T and any order."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.dates import DAYS_PER_YEAR, SERIES
from bimim.errors import UserError, require
from bimim.models.config import InputSpec
from bimim.models.embeddings import LogNormalization

INPUT_NOTE = "Its channels are, for each date, the bands and then the days since 1970, which are NaN without data."
_ENCODER_ANCHOR_COUNT, _MAX_DAY = 3, 1e6
_MIN_LOGIT, _MAX_DATE_SCORE = -50.0, 8.0  # beyond these, weights would be denormal, which is slow
_END_SHARPNESS = 6.0  # the first and last anchors are narrower, since a series' final state may show on one date only


def split_series(images: Tensor, band_count: int) -> tuple[Tensor, Tensor]:
    """Return the values (B, T, C, H, W) and the days (B, T, H, W)."""
    if images.ndim != 4 or images.shape[1] % (band_count + 1):
        expected = f"(batch, dates x {band_count + 1}, height, width)"
        raise UserError(f"The model takes {expected}, but got {tuple(images.shape)}. {INPUT_NOTE}")
    dates = images.float().unflatten(1, (-1, band_count + 1))
    return dates[:, :, :-1], dates[:, :, -1]


def compute_positions(days: Tensor, period: Tensor | None = None) -> Tensor:
    """Scale each column of `days` (T, N) from 0 at its first valid date to 1 at its last, or at those of `period`."""
    period = days if period is None else period
    first, last = period.nan_to_num(_MAX_DAY).amin(0), period.nan_to_num(-_MAX_DAY).amax(0)
    return (days - first) / (last - first).clamp(min=1)


def pool_dates(
    features: Tensor, positions: Tensor, anchor_count: int, date_weights: Any = 1.0, end_sharpness: float = 1.0
) -> Tensor:
    """Return (anchor_count D, N): Gaussian averages of the valid dates' `features` (D, T, N) at evenly spaced times.

    `date_weights` (T, N) multiply the Gaussians, and `end_sharpness` divides the variance of the first and the last.
    Samples are the last axis, since a batch of such small matrix products is several times slower on a CPU.
    """
    anchors = torch.arange(anchor_count, device=positions.device)[:, None, None]
    factors = -2 - 2 * (end_sharpness - 1) * (anchors % (anchor_count - 1) == 0)
    distances = positions.nan_to_num() * (anchor_count - 1) - anchors
    weights = distances.square_().mul_(factors).clamp_(min=_MIN_LOGIT).exp_() * (date_weights * positions.isfinite())
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-30)
    if torch.is_grad_enabled():
        return (weights[:, None] * features).sum(2).flatten(0, 1)
    pooled = weights[:, None, 0] * features[:, 0]
    for index in range(1, len(positions)):  # the sum stays in the cache
        pooled.addcmul_(weights[:, None, index], features[:, index])
    return pooled.flatten(0, 1)


class SeriesEncoder:
    """Applies a single-date `encoder` to each date, and returns its features at the start, middle and end."""

    def __init__(self, encoder: Any) -> None:
        self.encoder, self.config, self.bands = encoder, encoder.config, encoder.bands
        self.num_features = _ENCODER_ANCHOR_COUNT * encoder.num_features
        self.pooled_feature_count = _ENCODER_ANCHOR_COUNT * encoder.pooled_feature_count
        self.get_settings, self.state_dict = encoder.get_settings, encoder.state_dict

    def compute_pooled_features(self, images: Tensor) -> Tensor:
        values, days = self._mask_values(images)
        features = self.encoder.compute_pooled_features(values).unflatten(0, days.shape[:2])
        positions = compute_positions(_average_days(days, (1, 1)).flatten(1).T)
        return pool_dates(features.permute(2, 1, 0), positions, _ENCODER_ANCHOR_COUNT).T

    def compute_feature_map(self, images: Tensor) -> Tensor:
        values, days = self._mask_values(images)
        tokens = self.encoder.compute_feature_map(values).unflatten(0, days.shape[:2]).permute(4, 1, 0, 2, 3)
        positions = compute_positions(_average_days(days, tokens.shape[3:]).transpose(0, 1).flatten(1))
        return pool_dates(tokens.flatten(2), positions, _ENCODER_ANCHOR_COUNT).T.unflatten(0, tokens.shape[2:])

    def _mask_values(self, images: Tensor) -> tuple[Tensor, Tensor]:
        values, days = split_series(images, len(self.bands))
        return values.masked_fill(days.isnan()[:, :, None], torch.nan).flatten(0, 1), days


def _average_days(days: Tensor, shape: Any) -> Tensor:
    """Pool `days` (B, T, H, W) to `shape`. A cell's date is NaN if it has under half the data of its best date."""
    fractions = F.adaptive_avg_pool2d(days.isfinite().float(), shape)
    is_valid = (2 * fractions >= fractions.amax(1, keepdim=True)) & (fractions > 0)
    return torch.where(is_valid, days.nan_to_num(-_MAX_DAY).amax((2, 3), keepdim=True).round(), torch.nan)


@dataclass(frozen=True, kw_only=True)
class PixelSeriesConfig:
    """The architecture and input of a `PixelSeriesEncoder`, as stored in config.json."""

    name: str = "pixel_series"
    input: InputSpec
    width: int = 32
    anchor_count: int = 7


class PixelSeriesEncoder(nn.Module):
    """A `Backbone` that maps one pixel's series (B, channels, 1, 1) to (B, `num_features`).

    It embeds each date's spectrum with a date code, and averages the dates around evenly spaced times. A learned score
    weights each date, so that haze and unmasked cloud count less.
    """

    kind, date_layout, input_note = "series_encoder", SERIES, f"It encodes one pixel. {INPUT_NOTE}"

    def __init__(self, config: PixelSeriesConfig) -> None:
        super().__init__()
        self.config: Any = config
        self.bands, self.anchor_count, width = config.input.bands, config.anchor_count, config.width
        self.num_features = self.anchor_count * width
        self.spectra: Any = LogNormalization(config.input)
        self.band_projection, self.date_projection = nn.Linear(len(self.bands), width), nn.Linear(3, width, bias=False)
        self.date_layer = nn.Linear(width, width + 1)  # the last output is the date's score

    @classmethod
    def restore_encoder(cls, encoder: dict[str, Any]) -> Self:
        """Build the encoder from the settings in its config.json."""
        return cls(replace(PixelSeriesConfig(**encoder), input=InputSpec(**encoder["input"])))

    @property
    def encoder(self) -> Self:
        return self

    def forward(self, images: Tensor) -> Tensor:
        values, days = split_series(images, len(self.bands))
        values, days = values[..., 0, 0].permute(2, 1, 0), days[..., 0, 0].T.contiguous()  # (C, T, B) and (T, B)
        positions, angles = compute_positions(days), (days.nan_to_num() / DAYS_PER_YEAR).frac() * (2 * math.pi)
        codes = torch.stack([2 * positions.nan_to_num() - 1, angles.sin(), angles.cos(), torch.ones_like(days)])
        inputs = torch.cat([self.normalize_spectra(values), codes]).flatten(1)
        bands, dates = self.band_projection, self.date_projection
        features = (torch.cat([bands.weight, dates.weight, bands.bias[:, None]], 1) @ inputs).relu_()
        features = torch.addmm(self.date_layer.bias[:, None], self.date_layer.weight, features)
        return self.pool_features(features.unflatten(1, days.shape), positions).T

    def normalize_spectra(self, values: Tensor) -> Tensor:
        """Map raw `values` (C, T, B) to about unit variance. Nodata becomes 0."""
        return 2 * self.spectra(values[None])[0]

    def pool_features(self, features: Tensor, positions: Tensor) -> Tensor:
        """Reduce the outputs (D, T, B) of `date_layer` to (`num_features`, B)."""
        weights = features[-1].float().clamp(-_MAX_DATE_SCORE, _MAX_DATE_SCORE).exp()
        return pool_dates(features[:-1].relu(), positions, self.anchor_count, weights, _END_SHARPNESS)

    def get_settings(self) -> dict[str, Any]:
        return {"encoder": asdict(self.config)}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"all": ".*"}

    def no_weight_decay(self) -> set[str]:
        return set()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        require(not enable, "pixel_series has no gradient checkpointing. Raise --accumulate to save memory.")


def transfer_pixel_encoder(model: Any, ref: str, spec: InputSpec) -> PixelSeriesEncoder:
    """Return the `PixelSeriesEncoder` in the loaded `model`, for data with `spec`. It keeps its band statistics."""
    source = model.encoder
    require(
        isinstance(source, PixelSeriesEncoder) and isinstance(source.spectra, LogNormalization),
        f"{ref} has no encoder of a pixel's time series that can be trained further. Use --init random, or a model of "
        "`bimim pretrain --time-series --config pixel_series`.",
    )
    trained = source.config.input
    require(
        spec.bands == trained.bands,
        f"{ref} takes other bands than the data's {','.join(spec.bands)}. Pass --bands {','.join(trained.bands)}, or "
        "pretrain on the data's bands.",
    )
    require(
        spec.units == trained.units, f"{ref} takes {trained.units[0]}, but the data has {spec.units[0]}. Use --scale."
    )
    sizes = {"width": source.band_projection.out_features, "anchor_count": source.anchor_count}
    encoder = PixelSeriesEncoder(PixelSeriesConfig(input=replace(spec, mean=trained.mean, std=trained.std), **sizes))
    encoder.load_state_dict({name: source.state_dict()[name] for name in encoder.state_dict()})
    return encoder
