"""Band-independent masking and the masked autoencoder: mask, encode, decode, loss.

Shapes: B images, C bands, H x W pixels, h x w mask units, N tokens, D features.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from bimim.bands import describe_band, group_by_spectrum
from bimim.errors import require, require_fraction, require_positive
from bimim.models.embeddings import MaskedImage
from bimim.models.encoders import Encoder, SpectralViT
from bimim.models.native import MaskedValues, NativeEncoder

_MIN_UNIT_SIZE = 8
_VISIBLE_LIMIT_NANOMETRES = 690
_MAX_DROP_RATE = 1.3  # above 1, so that about a quarter of the affected views keep only the visible-light bands


@dataclass(kw_only=True)
class MaskOptions:
    """Masking. The reference configuration is --mask.ratio 0.9 --mask.vary false --mask.unit 16."""

    kind: Literal["independent", "bands", "aligned", "groups", "alternating"] = "independent"
    """`independent` draws a mask for each band. For ablations: `bands` masks entire bands, `aligned` uses one mask for
    all bands, `groups` one for each band group, and `alternating` draws one of the first three for each image."""
    ratio: float = 0.5
    """The masked fraction of each band."""
    vary: bool = True
    """Draw each image's masked fraction uniformly from 0 to --mask.ratio."""
    unit: int | None = None
    """The size of a masked square in pixels, a multiple of the patch size. The default is the smallest from 8 up."""
    skip_empty: float = 0.0
    """The fraction of a ViT's blocks that fully masked locations skip. It saves time at a high, fixed ratio."""
    drop_bands: float = 0.0
    """The fraction of views that lose a random subset of the bands outside visible light, to simulate other sensors."""

    def __post_init__(self) -> None:
        require(0 < self.ratio < 1, f"--mask.ratio must lie between 0 and 1, not {self.ratio}.")
        require_positive(self, "unit", prefix="mask.")
        require_fraction(self, "drop_bands", prefix="mask.")
        require(0 <= self.skip_empty < 1, f"--mask.skip-empty must be from 0 to below 1, not {self.skip_empty}.")


class MaskDraws(NamedTuple):
    """The uniform random numbers in [0, 1) that determine the masks of a batch."""

    noise: Tensor  # (B, C, h, w), one for each band and mask unit
    choices: Tensor  # (B, 2), for each image's ratio and kind
    bands: Tensor | None = None  # (B, C + 2), for band dropout


class MaskGenerator(nn.Module):
    """Maps `MaskDraws` to masks, with fixed shapes and no host synchronisation."""

    def __init__(self, options: MaskOptions, bands: list[str], patch_size: int) -> None:
        super().__init__()
        self.options, self.unit = options, options.unit or -(-_MIN_UNIT_SIZE // patch_size) * patch_size
        message = f"--mask.unit {self.unit} is not a multiple of the patch size, {patch_size}."
        require(self.unit % patch_size == 0, message)
        masks_bands = options.kind in ("bands", "alternating")
        require(len(bands) > 1 or not masks_bands, f"--mask.kind {options.kind} needs two or more bands.")
        groups = group_by_spectrum(bands)
        first_indices = [next(group[0] for group in groups if index in group) for index in range(len(bands))]
        self.group_first_indices = nn.Buffer(torch.tensor(first_indices), persistent=False)
        is_droppable = [not 0 < (describe_band(name).nanometres or 0) < _VISIBLE_LIMIT_NANOMETRES for name in bands]
        is_droppable[0] = is_droppable[0] and not all(is_droppable)
        self.is_droppable = nn.Buffer(torch.tensor(is_droppable), persistent=False)
        mask_count = {"independent": len(bands), "aligned": 1, "groups": len(groups)}.get(options.kind)
        # The expected fraction of the locations that have at least one visible band.
        self.expected_visible_fraction = 1 - options.ratio**mask_count if mask_count and not options.vary else 1.0

    def get_noise_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return len(self.is_droppable), -(-height // self.unit), -(-width // self.unit)

    def draw_noise(self, image_count: int, height: int, width: int, device: torch.device | None = None) -> MaskDraws:
        noise = torch.rand(image_count, *self.get_noise_shape(height, width), device=device)
        return MaskDraws(noise, torch.rand(image_count, 2, device=device))

    def forward(self, draws: MaskDraws) -> Tensor:
        """Return (B, C, h, w), True for the masked units."""
        noise = draws.noise.flatten(2)
        require(noise.shape[2] > 1, f"The image must be larger than one mask unit of {self.unit} px.")
        ratio_scale = draws.choices[:, :1, None] if self.options.vary else None
        independent = self._select_lowest(noise, ratio_scale)
        if self.options.kind == "independent":
            return independent.view_as(draws.noise)
        bands = self._select_lowest(noise[:, None, :, 0], ratio_scale).mT.expand_as(independent)
        aligned, choice = independent[:, :1].expand_as(independent), 3 * draws.choices[:, 1:, None]
        masks = {"bands": bands, "aligned": aligned, "groups": independent.index_select(1, self.group_first_indices)}
        masks["alternating"] = torch.where(choice < 1, independent, torch.where(choice < 2, bands, aligned))
        return masks[self.options.kind].reshape(draws.noise.shape)

    def select_present_bands(self, draws: Tensor) -> Tensor:
        """Return (B, C), False for the bands that band dropout removes, from uniform `draws` (B, C + 2)."""
        rate = _MAX_DROP_RATE * draws[:, 1:2] * (draws[:, :1] < self.options.drop_bands)
        return ~((draws[:, 2:] < rate) & self.is_droppable)

    def _select_lowest(self, noise: Tensor, ratio_scale: Tensor | None) -> Tensor:
        """Mark the lowest fraction `ratio * ratio_scale` of `noise` along the last axis, but never all or none."""
        unit_count, limit = noise.shape[-1], self.options.ratio * noise.shape[-1]
        count = noise.new_full((), round(limit)) if ratio_scale is None else (limit * ratio_scale).ceil()
        is_selected = torch.arange(unit_count, device=noise.device) < count.clamp(1, unit_count - 1)
        return torch.zeros_like(noise, dtype=torch.bool).scatter(-1, noise.argsort(-1), is_selected.expand_as(noise))


class Reconstruction(NamedTuple):
    loss: Tensor
    prediction: Tensor  # (B, C, H, W), normalised
    mask: Tensor  # (B, C, H, W), True for masked pixels
    tokens: Tensor  # (B, N, D), with the class token first if there is one
    target: Tensor  # (B, C, H, W), normalised
    valid: Tensor  # (B, C, H, W), 1 for a value and 0 for nodata


class MaskedAutoencoder(nn.Module):
    """An encoder and a linear decoder that reconstructs the masked pixels."""

    def __init__(self, encoder: Encoder, mask: MaskOptions | None = None) -> None:
        super().__init__()
        config, mask = encoder.config, mask or MaskOptions()
        self.encoder: Any = encoder
        self.masks = MaskGenerator(mask, encoder.bands, config.patch_size)
        require(
            not mask.drop_bands
            or isinstance(encoder, NativeEncoder)
            or (config.embedding in ("see", "see-gain") and not encoder.config.band_group),
            "--mask.drop-bands needs the see or see-gain embedding, and at most 32 bands.",
        )
        self.decoder = nn.Linear(encoder.num_features, len(encoder.bands) * config.stride**2)
        # The initial prediction is then each band's mean, so the initial loss is a meaningful baseline.
        nn.init.normal_(self.decoder.weight, std=1e-3)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, raw: Tensor, draws: MaskDraws | None = None) -> Reconstruction:
        """Mask and reconstruct `raw` (B, C, H, W), which has NaN for nodata."""
        draws = draws or self.masks.draw_noise(len(raw), raw.shape[2], raw.shape[3], raw.device)
        image, unit_mask = self.mask_image(raw, draws)
        return self.reconstruct_image(self.encode_image(image), raw, image.pixels, unit_mask)

    def mask_image(self, raw: Tensor, draws: MaskDraws) -> tuple[MaskedImage | MaskedValues, Tensor]:
        """Return the encoder's input, and the masked units (B, C, h, w)."""
        embedding, unit_mask = self.encoder.patch_embed, self.masks(draws)
        present = None if draws.bands is None else self.masks.select_present_bands(draws.bands)
        if present is not None:
            unit_mask = unit_mask | ~present[..., None, None]
        if isinstance(self.encoder, NativeEncoder):  # it has no mask token, so masked pixels become nodata
            masked = raw.masked_fill(_upsample_mask(unit_mask, self.masks.unit, *raw.shape[2:]), torch.nan)
            return MaskedValues(embedding.normalise(raw), masked), unit_mask
        factor = self.masks.unit // embedding.patch_size[0]
        visible = _upsample_mask(~unit_mask, factor, *embedding.dynamic_feat_size(raw.shape[2:]))
        return MaskedImage(embedding.normalise(raw), visible, present), unit_mask

    def encode_image(self, image: Any) -> Tensor:
        """Return the tokens (B, N, D). With --mask.skip-empty, fully masked locations skip a ViT's first blocks."""
        config, visible_fraction = self.encoder.config, self.masks.expected_visible_fraction
        is_sparse = isinstance(self.encoder, SpectralViT) and config.embedding != "grouped" and visible_fraction < 1
        if not (is_sparse and (block_count := int(self.masks.options.skip_empty * len(self.encoder.blocks)))):
            return self.encoder.compute_tokens(image)
        # The expected number of locations with a visible band replaces the actual number, so that shapes are fixed.
        token_count = max(round(image.visible.shape[2] * image.visible.shape[3] * visible_fraction), 1)
        return self.encoder.compute_sparse_tokens(image, token_count, block_count)

    def decode_features(self, features: Tensor) -> Tensor:
        return F.pixel_shuffle(self.decoder(features).permute(0, 3, 1, 2), self.encoder.config.stride)

    def reconstruct_image(self, tokens: Tensor, raw: Tensor, target: Tensor, unit_mask: Tensor) -> Reconstruction:
        """Decode `tokens`, and compute the loss against `target` on the masked pixels that are finite in `raw`."""
        height, width = raw.shape[2:]
        prediction = self.decode_features(self.encoder.reshape_to_map(tokens, height, width))[..., :height, :width]
        mask = _upsample_mask(unit_mask, self.masks.unit, height, width)
        valid = raw.detach().to(target.dtype).abs().lt_(math.inf)  # as floats, since boolean kernels are slow on a CPU
        loss = compute_masked_l1(prediction, target, valid * mask)
        return Reconstruction(loss, prediction, mask, tokens, target, valid)


def compute_masked_l1(prediction: Tensor, target: Tensor, loss_mask: Tensor) -> Tensor:
    """Average the L1 error over `loss_mask` in each image first, so that the loss is independent of the rank count."""
    weight = loss_mask.to(target.dtype)
    error = ((prediction.to(target.dtype) - target).abs() * weight).sum((1, 2, 3))
    return (error / weight.sum((1, 2, 3)).clamp(min=1)).mean()


def _upsample_mask(mask: Tensor, factor: int, height: int, width: int) -> Tensor:
    return repeat(mask, "b c h w -> b c (h p) (w q)", p=factor, q=factor)[..., :height, :width]
