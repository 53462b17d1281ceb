"""The terms that pretraining adds to the L1 reconstruction loss.

- Two views: InfoNCE between two crops of each chip.
- Texture: L1 on pixels rewards blur, and cannot distinguish a textured forest from a smooth lake. Log contrast can.
- Distillation: the encoder predicts the features that a frozen teacher computes from the unmasked chip.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.errors import require, require_fraction, require_positive
from bimim.models.autoencoder import compute_masked_l1
from bimim.models.embeddings import BandNormalization

PROJECTION_DIM, _PROJECTOR_HIDDEN_DIM, _DISTILLATION_HIDDEN_DIM = 128, 256, 512
_CELL_SIZES = (8, 4, 2)  # one cell of 8 px, at full, half and quarter resolution
_MIN_CONTRAST, _TYPICAL_CONTRAST = 0.003, 0.05  # for values in [-1, 1]


@dataclass(kw_only=True)
class ViewOptions:
    """Two views of each chip, which are both masked and reconstructed."""

    weight: float = 0.2
    """The weight of the two-view term. With 0 there is one full view, as in the `*_described` recipes."""
    side: float = 0.5
    """A view's size as a fraction of --image-size. It covers a smaller extent at about the same scale."""
    temperature: float = 0.2
    """The temperature of the InfoNCE loss."""
    jitter: float = 0.2
    """Each view's contrast and brightness change by up to this fraction of half the bands' range."""

    def __post_init__(self) -> None:
        require(self.weight >= 0, "--views.weight must not be negative.")
        require_positive(self, "side", "temperature", prefix="views.")
        require_fraction(self, "side", "jitter", prefix="views.")

    def compute_view_shape(self, image_shape: tuple[int, int], unit_size: int) -> tuple[int, int]:
        """Return a shape of at least two mask units along each axis, limited to `image_shape`."""
        height, width = (min(max(round(self.side * size / unit_size), 2) * unit_size, size) for size in image_shape)
        return height, width


def apply_jitter(raw: Tensor, normalization: BandNormalization, strength: float, draws: Tensor) -> Tensor:
    """Change the contrast and brightness of `raw` (B, C, H, W), equally in all bands, by uniform `draws` (B, 2)."""
    gain, shift = (strength * (2 * draws - 1)).T[..., None, None, None]
    return normalization.adjust_contrast(raw, gain, shift)


class Projector(nn.Sequential):
    """Maps pooled features to unit vectors. It has no batch norm, which would make results depend on the ranks."""

    def __init__(self, feature_count: int) -> None:
        dim = _PROJECTOR_HIDDEN_DIM
        super().__init__(nn.Linear(feature_count, dim), nn.LayerNorm(dim), nn.GELU(), nn.Linear(dim, PROJECTION_DIM))

    def forward(self, input: Tensor) -> Tensor:
        return F.normalize(super().forward(input).float(), dim=1)


def compute_two_view_loss(
    projections: Tensor, global_projections: Tensor, sample_range: range, temperature: float
) -> Tensor:
    """Return the InfoNCE loss of `projections` (2, len(sample_range), P) against `global_projections` (2, B, P).

    `global_projections` is a constant, so the samples' losses are independent and a batch can be split in any way.
    """
    with torch.autocast(projections.device.type, enabled=False):
        logits = projections.flatten(0, 1) @ global_projections.flatten(0, 1).T / temperature
    sample_indices = torch.arange(sample_range.start, sample_range.stop, device=projections.device)
    view_indices = torch.cat([sample_indices, sample_indices + global_projections.shape[1]])
    return F.cross_entropy(logits.scatter(1, view_indices[:, None], -torch.inf), view_indices.roll(len(sample_range)))


def count_texture_targets(band_count: int) -> int:
    return 2 * len(_CELL_SIZES) * (band_count + 1) + len(_CELL_SIZES) - 1


def compute_texture_targets(pixels: Tensor) -> Tensor:
    """Return (B, K, H / 8, W / 8) for `pixels` (B, C, H, W): the contrast of brightness and colours, and anisotropy."""
    brightness = pixels.mean(1, keepdim=True)
    planes, targets = torch.cat([brightness, pixels - brightness], 1), []
    for size in _CELL_SIZES:
        cells = F.pixel_unshuffle(planes, size).unflatten(1, (-1, size, size))  # (B, C + 1, size, size, h, w)
        down, up = cells[:, :, 1:, 1:] - cells[:, :, :-1, :-1], cells[:, :, 1:, :-1] - cells[:, :, :-1, 1:]
        energy = down.square() + up.square() + 1e-6
        contrast = (energy.sqrt() + _MIN_CONTRAST) / _TYPICAL_CONTRAST
        targets += [contrast.mean((2, 3)).log(), contrast.log().mean((2, 3))]  # edges raise the first more
        if size > 2:
            down, up = down[:, :1], up[:, :1]
            anisotropy = torch.hypot((down.square() - up.square()).mean((2, 3)), 2 * (down * up).mean((2, 3)))
            targets.append(4 * anisotropy / energy[:, :1].mean((2, 3)) - 2)
        planes = F.avg_pool2d(planes, 2)
    return torch.cat(targets, 1)


def compute_texture_loss(prediction: Tensor, pixels: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the L1 loss of `prediction` (B, h, w, K), on the tokens' grid, over the cells without nodata."""
    padding = (0, -pixels.shape[3] % _CELL_SIZES[0], 0, -pixels.shape[2] % _CELL_SIZES[0])
    targets = compute_texture_targets(F.pad(pixels, padding, "replicate") if any(padding) else pixels)
    nodata = F.max_pool2d(F.pad(1 - valid_mask.amin(1, keepdim=True).float(), padding), _CELL_SIZES[0])
    grid_shape = prediction.shape[1], prediction.shape[2]
    targets, nodata = F.adaptive_avg_pool2d(targets, grid_shape), F.adaptive_avg_pool2d(nodata, grid_shape)
    return compute_masked_l1(prediction.permute(0, 3, 1, 2), targets, (nodata == 0).expand_as(targets))


def build_identity_head(feature_count: int) -> nn.Linear:
    """Return a head that lets the encoder move its initial features to other dimensions, making room for new bands."""
    layer = nn.Linear(feature_count, feature_count)
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_mlp_head(input_dim: int, output_dim: int) -> nn.Sequential:
    hidden_dim = _DISTILLATION_HIDDEN_DIM
    return nn.Sequential(nn.Linear(input_dim, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, output_dim))


def compute_cosine_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(predictions.float(), targets.float(), dim=-1).mean()


def sample_feature_map(features: Tensor, chip_sizes: Tensor, grid: Tensor, stride: int) -> Tensor:
    """Return `features` (B, F, h, w) of full chips at the centres of a view's tokens, as (B, rows, columns, F).

    `grid` (B, H, W, 2) holds the position in the chip of each pixel of the view, so flips and rotations are preserved.
    """
    centers = F.avg_pool2d(grid.permute(0, 3, 1, 2), stride, ceil_mode=True).permute(0, 2, 3, 1)
    normalized_centers = (2 * centers + 1) / chip_sizes[:, None, None] - 1
    sampled = F.grid_sample(features, normalized_centers.flip(-1), padding_mode="border", align_corners=False)
    return sampled.permute(0, 2, 3, 1)
