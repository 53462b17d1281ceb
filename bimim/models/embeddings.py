"""The spectral-enhanced embedding (SEE), which maps raw bands to one token for each location, and its ablations.

In the reference form, each band patch becomes a token `z[c] = g[c] * (W x[c] + b) + e[c]`, an MLP over all tokens of
a location predicts fusion weights `alpha`, and the location's token is `sum_c alpha[c] z[c]`. The gain `g` exists in
`see-gain` only, and is not applied to the MLP's input. A masked patch has the mask token `m` in place of `W x + b`.

With hundreds of bands, one MLP first weights the bands within each group of adjacent bands, and the main MLP then
weights the groups' fused tokens. A band's weight is the product. Radar bands add one more code, for their modality.

Everything except the MLP's activations is linear in the pixels, so the weight matrices are folded and no band token
is materialised. Shapes: B images, C bands, h x w locations, Q pixels in a patch, D features.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from bimim.bands import EIGHT_BIT, REFLECTANCE, describe_band, group_by_spectrum
from bimim.errors import UserError, format_truncated_list
from bimim.models.config import EncoderConfig, InputSpec

_GROUP_MLP_WIDTH = 32
_LOG_OFFSET = 0.25  # as a fraction of the mean; it limits the amplification of noise near zero reflectance
_LOG_LIMIT = 4


class MaskedImage(NamedTuple):
    pixels: Tensor  # (B, C, H, W), normalised
    visible: Tensor  # (B, C, h, w), False for a masked patch
    present: Tensor | None = None  # (B, C), False for a band that band dropout removed


def check_input_shape(raw: Tensor, bands: list[str]) -> None:
    if raw.ndim != 4 or raw.shape[1] != len(bands):
        expected = f"(batch, {len(bands)}, height, width) with the bands {format_truncated_list(bands, 20)}"
        raise UserError(f"The model takes {expected}, but got {tuple(raw.shape)}.")


class BandNormalization(nn.Module):
    """Maps each band's range of mean ± 2 std to [-1, 1] and clips to it. Non-finite values become 0."""

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.bands = spec.bands
        std = torch.tensor([value or 1.0 for value in spec.std], dtype=torch.float32)
        self.mean = nn.Buffer(torch.tensor(spec.mean, dtype=torch.float32)[:, None, None], persistent=False)
        self.span = nn.Buffer(2 * std[:, None, None], persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        check_input_shape(raw, self.bands)
        return (raw.to(self.mean.dtype) - self.mean).div_(self.span).nan_to_num_(0, 0, 0).clamp_(-1, 1)

    def denormalize_pixels(self, pixels: Tensor) -> Tensor:
        return pixels * self.span + self.mean

    def adjust_contrast(self, raw: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        """Return the raw values whose normalised form is `1 + gain` times that of `raw`, plus `shift`."""
        return torch.addcmul(shift * self.span - gain * self.mean, raw, 1 + gain)


class LogNormalization(BandNormalization):
    """Maps reflectance to its logarithm, with the value and slope of `BandNormalization` at the mean.

    Dark water is stretched, and cloud and snow are compressed but not clipped. Bands in other units stay linear.
    """

    def __init__(self, spec: InputSpec) -> None:
        super().__init__(spec)
        is_log = [
            unit in (REFLECTANCE, EIGHT_BIT) and mean > 0 for unit, mean in zip(spec.units, spec.mean, strict=True)
        ]
        self.has_linear_band = not all(is_log)
        self.is_log = nn.Buffer(torch.tensor(is_log)[:, None, None], persistent=False)
        self.log_scale = nn.Buffer(torch.where(self.is_log, (1 + _LOG_OFFSET) * self.mean, 1), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        check_input_shape(raw, self.bands)
        differences = (raw.to(self.mean.dtype) - self.mean).nan_to_num_(0, 0, 0)  # the logarithm of NaN is slow
        return self._compress_differences(differences).clamp_(-_LOG_LIMIT, _LOG_LIMIT)

    def denormalize_pixels(self, pixels: Tensor) -> Tensor:
        ratios = pixels * (self.span / self.log_scale)
        return torch.where(self.is_log, ratios.expm1(), ratios) * self.log_scale + self.mean

    def adjust_contrast(self, raw: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return self.denormalize_pixels(torch.addcmul(shift, self._compress_differences(raw - self.mean), 1 + gain))

    def _compress_differences(self, differences: Tensor) -> Tensor:
        ratios = differences / self.log_scale
        values = (ratios + 1).clamp_(min=_LOG_OFFSET / 2 / (1 + _LOG_OFFSET)).log_()
        values = torch.where(self.is_log, values, ratios) if self.has_linear_band else values  # slow on a CPU
        return values * (self.log_scale / self.span)


def build_normalization(config: EncoderConfig) -> BandNormalization:
    return (LogNormalization if config.normalization == "log" else BandNormalization)(config.input)


class PatchEmbedding(nn.Module):
    """The base of all embeddings, with the attributes of timm's `PatchEmbed`.

    Subclasses take raw values (B, C, H, W) or, in pretraining, a `MaskedImage`.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.patch_size = (config.patch_size, config.patch_size)
        self.img_size = (config.image_size, config.image_size)
        self.grid_size = self.dynamic_feat_size(self.img_size)
        self.num_patches = self.grid_size[0] * self.grid_size[1]
        self.normalise = build_normalization(config)
        self.norm = nn.LayerNorm(config.width) if config.window else nn.Identity()

    def dynamic_feat_size(self, size: tuple[int, int]) -> tuple[int, int]:
        patch_size = self.patch_size[0]
        return (size[0] + patch_size - 1) // patch_size, (size[1] + patch_size - 1) // patch_size

    def extract_patches(self, image: Tensor | MaskedImage) -> Tensor:
        """Return (B, h, w, C, Q + 1): a visible patch's pixels followed by a 1, or all zeros for a masked patch."""
        pixels = image.pixels if isinstance(image, MaskedImage) else self.normalise(image)
        size = self.patch_size[0]
        if pixels.shape[2] % size or pixels.shape[3] % size:
            pixels = F.pad(pixels, (0, -pixels.shape[3] % size, 0, -pixels.shape[2] % size))
        patches = F.pad(rearrange(pixels, "b c (h p) (w q) -> b h w c (p q)", p=size, q=size), (0, 1), value=1)
        if isinstance(image, MaskedImage):
            return torch.where(image.visible.permute(0, 2, 3, 1)[..., None], patches, 0)
        return patches


class SpectralEmbedding(PatchEmbedding):
    """The `see` and `see-gain` embeddings. Returns (B, h, w, D)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        band_count, width, self.group_size = len(config.input.bands), config.width, config.band_group or 1
        self.projection = nn.Linear(config.patch_size**2, width)
        self.band_code = nn.Parameter(0.02 * torch.randn(band_count, width))
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        # A variance of C compensates for fusion weights that start near 1 / C.
        has_gain = config.embedding == "see-gain"
        self.band_gain = nn.Parameter(band_count**0.5 * torch.randn(band_count, width)) if has_gain else None
        is_radar = [describe_band(name).is_radar for name in config.input.bands]
        self.is_radar = nn.Buffer(torch.tensor(is_radar)[:, None].float(), persistent=False)
        self.radar_code = nn.Parameter(0.02 * torch.randn(width)) if any(is_radar) else None
        if size := config.band_group:
            hidden = min(width, _GROUP_MLP_WIDTH)
            self.group_in = nn.Linear(size * width, hidden)
            self.group_out = nn.Sequential(nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, size))
        group_count = -(-band_count // self.group_size)
        self.fusion_in = nn.Linear(group_count * width, width)
        self.fusion_hidden = nn.Linear(width, width)
        self.fusion_out = nn.Linear(width, group_count)

    def forward(self, image: Tensor | MaskedImage) -> Tensor:
        patches, present = self.extract_patches(image), image.present if isinstance(image, MaskedImage) else None
        return self.norm(self.fuse_bands(patches, self.compute_fusion_weights(patches, present)))

    def compute_fusion_map(self, raw: Tensor) -> Tensor:
        """Return each band's weight in each location's token, as (B, C, h, w)."""
        return self.compute_fusion_weights(self.extract_patches(raw)).permute(0, 3, 1, 2)

    def compute_fusion_weights(self, patches: Tensor, present: Tensor | None = None) -> Tensor:
        """Return the fusion weights (B, h, w, C).

        With `present` (B, C), each image gets the weights of a copy of this module that has only its present bands.
        """
        codes, values = self.mask_token + self._get_band_codes(), patches.flatten(-2)
        if self.group_size > 1:
            return self._compute_grouped_weights(patches, self._fold_projection(), codes)
        if present is None:
            return self._predict_weights(F.linear(values, self._fold_fusion_input(), self.fusion_in(codes.flatten())))
        bias = self.fusion_in((codes * present[..., None]).flatten(1))[:, None, None]
        return self._predict_weights(F.linear(values, self._fold_fusion_input()) + bias, present[:, None, None])

    def fuse_bands(self, patches: Tensor, weights: Tensor) -> Tensor:
        """Return the sum of the band tokens of `patches`, weighted by `weights` (B, h, w, C)."""
        weighted = weights[..., None] * patches
        if self.band_gain is None:
            projected = F.linear(weighted.sum(-2), self._fold_projection())
            return projected + weights @ (self.mask_token + self._get_band_codes())
        folded = self.band_gain.T[:, :, None] * self._fold_projection()[:, None]  # (D, C, Q + 1)
        codes = self.band_gain * self.mask_token + self._get_band_codes()
        return F.linear(weighted.flatten(-2), folded.flatten(1)) + weights @ codes

    def _compute_grouped_weights(self, patches: Tensor, projection: Tensor, codes: Tensor) -> Tensor:
        """Return the fusion weights for G groups of S bands. The last group is padded with bands of weight 0."""
        band_count, padding, size = len(codes), -len(codes) % self.group_size, self.group_size
        patches, codes = (F.pad(tensor, (0, 0, 0, padding)).unflatten(-2, (-1, size)) for tensor in (patches, codes))
        folded = self.group_in.weight.unflatten(1, codes.shape[1:]) @ projection  # (hidden, S, Q + 1)
        logits = self.group_out(F.linear(patches.flatten(-2), folded.flatten(1)) + self.group_in(codes.flatten(1)))
        padding_mask = F.pad(logits.new_zeros(band_count), (0, padding), value=-torch.inf).view(-1, size)
        inner_weights = (logits + padding_mask).softmax(-1)  # (B, h, w, G, S)
        blocks = self.fusion_in.weight.unflatten(1, (len(codes), -1))  # (D, G, D)
        hidden = F.linear((inner_weights[..., None] * patches).sum(-2).flatten(-2), (blocks @ projection).flatten(1))
        folded_codes = torch.einsum("dge,gse->dgs", blocks, codes).flatten(1)
        hidden = hidden + F.linear(inner_weights.flatten(-2), folded_codes, self.fusion_in.bias)
        return (self._predict_weights(hidden)[..., None] * inner_weights).flatten(-2)[..., :band_count]

    def _predict_weights(self, hidden: Tensor, present: Tensor | None = None) -> Tensor:
        logits = self.fusion_out(F.gelu(self.fusion_hidden(F.gelu(hidden))))
        return (logits if present is None else logits.masked_fill(~present, -torch.inf)).softmax(-1)

    def _get_band_codes(self) -> Tensor:
        return self.band_code if self.radar_code is None else self.band_code + self.is_radar * self.radar_code

    def _fold_fusion_input(self) -> Tensor:
        """Return the product of `fusion_in.weight` and the projection, as (D, C (Q + 1))."""
        projection = self._fold_projection()
        return (self.fusion_in.weight.reshape(-1, len(projection)) @ projection).view(len(projection), -1)

    def _fold_projection(self) -> Tensor:
        """Return [W | b - m] as (D, Q + 1). The last column subtracts the mask token from visible patches."""
        return torch.cat([self.projection.weight, (self.projection.bias - self.mask_token)[:, None]], dim=1)


class UnsharedEmbedding(SpectralEmbedding):
    """SEE with a separate `W[c]` and `b[c]` for each band, folded in the same way."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.projection = nn.Linear(config.patch_size**2, len(config.input.bands) * config.width)

    def fuse_bands(self, patches: Tensor, weights: Tensor) -> Tensor:
        weighted, projections = (weights[..., None] * patches).flatten(-2), self._fold_projection().transpose(0, 1)
        return F.linear(weighted, projections.flatten(1)) + weights @ (self.mask_token + self._get_band_codes())

    def _fold_fusion_input(self) -> Tensor:
        blocks = self.fusion_in.weight.unflatten(1, self.band_code.shape)
        return torch.einsum("dce,ceq->dcq", blocks, self._fold_projection()).flatten(1)

    def _fold_projection(self) -> Tensor:
        """Return [W[c] | b[c] - m] as (C, D, Q + 1)."""
        weight, bias = (parameter.unflatten(0, self.band_code.shape) for parameter in self.projection.parameters())
        return torch.cat([weight, (bias - self.mask_token)[..., None]], dim=2)


class StackedEmbedding(PatchEmbedding):
    """One linear layer over all bands of a patch, as in a standard ViT. Returns (B, h, w, D)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.projection = nn.Linear(len(config.input.bands) * (config.patch_size**2 + 1), config.width)

    def forward(self, image: Tensor | MaskedImage) -> Tensor:
        return self.norm(self.projection(self.extract_patches(image).flatten(-2)))


class GroupedEmbedding(PatchEmbedding):
    """A linear layer and a token for each of G band groups. Returns (B, G, h, w, D)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.groups, value_count = group_by_spectrum(config.input.bands), config.patch_size**2 + 1
        self.projections = nn.ModuleList(nn.Linear(len(group) * value_count, config.width) for group in self.groups)

    def forward(self, image: Tensor | MaskedImage) -> Tensor:
        band_patches = self.extract_patches(image).unbind(-2)
        inputs = (torch.cat([band_patches[index] for index in group], -1) for group in self.groups)
        return torch.stack([layer(values) for layer, values in zip(self.projections, inputs, strict=True)], 1)


def build_embedding(config: EncoderConfig) -> PatchEmbedding:
    ablations = {"unshared": UnsharedEmbedding, "stacked": StackedEmbedding, "grouped": GroupedEmbedding}
    return ablations.get(config.embedding, SpectralEmbedding)(config)
