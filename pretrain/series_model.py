"""The masked autoencoder of time series: it encodes some dates of a sample, and reconstructs the others.

Shapes: B samples, T dates, C bands, H x W pixels, which are 1 x 1 for the pixel encoder.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.errors import require, require_positive
from bimim.models.autoencoder import MaskOptions, compute_masked_l1
from bimim.models.series import PixelSeriesEncoder, SeriesEncoder, compute_positions, split_series

_KNOT_COUNT, _HIDDEN_WIDTH = 12, 128


@dataclass(kw_only=True)
class SeriesOptions:
    """Pretraining with --time-series, in which --mask.ratio and --mask.vary give the masked fraction of the dates."""

    encoder: Literal["image", "pixel"] = "image"
    """`image` trains the encoder of single dates that `chip_series` fine-tunes, and `pixel` that of `pixel_series`."""
    pixels: int = 16
    """The random pixels of each chip that the pixel encoder trains on."""
    max_dates: int | None = None
    """At most this many dates are visible. The image encoder's time is proportional to it."""
    band_ratio: float = 0.0
    """The probability that a band of a visible date is masked too."""

    def __post_init__(self) -> None:
        require_positive(self, "pixels", "max_dates", prefix="series.")
        require(0 <= self.band_ratio < 1, f"--series.band-ratio must be from 0 to below 1, not {self.band_ratio}.")


class SeriesDraws(NamedTuple):
    """The uniform random numbers that determine the masks of a batch."""

    ratio: Tensor  # (B, 1)
    dates: Tensor  # (B, T)
    bands: Tensor  # (B, T, C)


class SeriesReconstruction(NamedTuple):
    loss: Tensor
    prediction: Tensor  # (B, T, C, H, W), normalised
    target: Tensor  # likewise
    is_visible: Tensor  # (B, T, C, H, W), valid and not masked
    is_masked: Tensor  # likewise, valid and masked
    days: Tensor  # (B, T), NaN for a date without data


class SeriesAutoencoder(nn.Module):
    """The decoder predicts the values at evenly spaced knots of the visible period, and interpolates between them."""

    def __init__(self, encoder: Any, options: SeriesOptions, mask: MaskOptions) -> None:
        super().__init__()
        self.encoder, self.options, self.mask = encoder, options, mask
        self.is_pixel_encoder = isinstance(encoder, PixelSeriesEncoder)
        self.stride = 1 if self.is_pixel_encoder else encoder.config.stride
        feature_count = (encoder if self.is_pixel_encoder else SeriesEncoder(encoder)).num_features
        output_count = _KNOT_COUNT * len(encoder.bands) * self.stride**2
        self.decoder = nn.Sequential(
            nn.Linear(feature_count, _HIDDEN_WIDTH), nn.ReLU(), nn.Linear(_HIDDEN_WIDTH, output_count)
        )

    def forward(self, images: Tensor, draws: SeriesDraws) -> SeriesReconstruction:
        """Mask and reconstruct raw `images` (B, T (C + 1), H, W). The loss is the L1 error of the masked values."""
        values, pixel_days = split_series(images, len(self.encoder.bands))
        days = pixel_days.nan_to_num(-torch.inf).amax((2, 3))
        days = days.masked_fill(days.isinf(), torch.nan)
        order, is_visible_date = self._select_dates(days.isfinite(), draws)
        is_valid = values.isfinite() & pixel_days.isfinite()[:, :, None]
        is_visible = is_valid & (is_visible_date[..., None] & (draws.bands >= self.options.band_ratio))[..., None, None]
        visible_days = pixel_days.masked_fill(~is_visible_date[..., None, None], torch.nan)
        dates = torch.cat([values.masked_fill(~is_visible, torch.nan), visible_days[:, :, None]], 2)
        if self.options.max_dates:
            dates = dates.take_along_dim(order[:, : self.options.max_dates, None, None, None], 1)
        knots = self._predict_knots(dates.flatten(1, 2))
        period = days.masked_fill(~is_visible_date, torch.nan)
        positions = compute_positions(days.T, period.T).T.nan_to_num().clamp(0, 1)
        distances = positions[..., None] * (_KNOT_COUNT - 1) - torch.arange(_KNOT_COUNT, device=days.device)
        prediction = torch.bmm((1 - distances.abs()).relu(), knots).view(values.shape)
        target, is_masked = self._normalize_values(values), is_valid & ~is_visible
        loss = compute_masked_l1(*(tensor.flatten(1, 2) for tensor in (prediction, target, is_masked)))
        return SeriesReconstruction(loss, prediction, target, is_visible, is_masked, days)

    def _select_dates(self, is_valid: Tensor, draws: SeriesDraws) -> tuple[Tensor, Tensor]:
        """Return the dates' indices (B, T), visible ones first, and their mask. One valid date is always visible."""
        valid_count = is_valid.sum(1, keepdim=True)
        masked_count = (self.mask.ratio * valid_count * (1 - draws.ratio if self.mask.vary else 1)).ceil()
        visible_count = (valid_count - masked_count).clamp(1, self.options.max_dates)
        order = (draws.dates + ~is_valid).argsort(1)
        return order, is_valid & (order.argsort(1) < visible_count)

    def _predict_knots(self, images: Tensor) -> Tensor:
        """Return (B, knots, C H W)."""
        if self.is_pixel_encoder:
            return self.decoder(self.encoder(images)).unflatten(1, (_KNOT_COUNT, -1))
        patches = self.decoder(SeriesEncoder(self.encoder).compute_feature_map(images)).permute(0, 3, 1, 2)
        pixels = F.pixel_shuffle(patches, self.stride)[..., : images.shape[2], : images.shape[3]]
        return pixels.reshape(len(images), _KNOT_COUNT, -1)

    def _normalize_values(self, values: Tensor) -> Tensor:
        if self.is_pixel_encoder:
            return self.encoder.normalize_spectra(values[..., 0, 0].transpose(0, 2)).transpose(0, 2)[..., None, None]
        return self.encoder.patch_embed.normalise(values.flatten(0, 1)).view(values.shape)
