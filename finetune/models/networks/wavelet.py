"""The 2-D discrete wavelet transform, and the wavelet network.

In the network, the low frequencies pass through a trunk with parallel attention, and the details are added later.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.errors import require_positive
from finetune.models.networks.base import Network, NetworkConfig, build_conv_block, require_dropout_rates

Wavelet = Literal["haar", "db2", "db4"]
_LOW_PASS_FILTERS = {
    "haar": (0.7071067811865476, 0.7071067811865476),
    "db2": (-0.12940952255126037, 0.2241438680420134, 0.8365163037378079, 0.48296291314453416),
    "db4": (
        -0.010597401785069032, 0.0328830116668852, 0.030841381835560764, -0.18703481171909309,
        -0.027983769416859854, 0.6308807679298589, 0.7148465705529157, 0.2303778133088965,
    ),
}  # fmt: skip
_MIN_POOLED_SIZE = 64  # smaller inputs are not pooled


@dataclass(kw_only=True)
class WaveletOptions:
    """The wavelet network."""

    wavelet: Wavelet | None = "db2"
    """With null, the bands are only stacked and downsampled, and there is no detail branch."""
    levels: Literal[1, 2] = 1
    border: Literal["reflect", "circular"] = "reflect"
    attention: Literal["sum", "product", "mean", "serial", "none"] = "sum"
    """The combination of the channel gate c and the spatial gate s: c + s, c s, (1 + c + s) / 2, or in series."""
    gate_size: Literal[5, 7] = 7
    width: int = 32
    """The channel count of the first layers. The last have four times as many."""
    detail_dropout: float = 0.2

    def __post_init__(self) -> None:
        require_positive(self, "width", prefix="wavelet.")
        require_dropout_rates(self, "detail_dropout", prefix="wavelet.")


class WaveletSplit(nn.Module):
    """One level: (B, C, H, W) to (B, C, 4, H / 2, W / 2), as LL and horizontal, vertical and diagonal detail.

    Along each axis `out[k] = sum_j f[j] x[2k + L/2 - j]`. Odd sizes are first padded to even. `circular` borders
    give PyWavelets' periodization, which is exactly invertible.
    """

    def __init__(self, wavelet: Wavelet, border: str = "reflect") -> None:
        super().__init__()
        low = torch.tensor(_LOW_PASS_FILTERS[wavelet], dtype=torch.float64)
        high = low.flip(0) * (-1) ** (torch.arange(len(low)) + 1)
        filters = [torch.outer(y_filter, x_filter).flip(0, 1) for x_filter in (low, high) for y_filter in (low, high)]
        self.filters = nn.Buffer(torch.stack(filters)[:, None].float(), persistent=False)
        self.border, self.padding = border, len(low) // 2 - 1

    def forward(self, images: Tensor) -> Tensor:
        band_count, height, width = images.shape[1:]
        if height % 2 or width % 2:
            mode = "reflect" if self.border == "reflect" else "replicate"
            images = F.pad(images, (0, width % 2, 0, height % 2), mode)
        images = F.pad(images, [self.padding] * 4, self.border) if self.padding else images
        sub_bands = F.conv2d(images, self.filters.repeat(band_count, 1, 1, 1), stride=2, groups=band_count)
        return sub_bands.unflatten(1, (band_count, 4))

    def invert_haar(self, sub_bands: Tensor) -> Tensor:
        """Invert `forward` for the Haar wavelet. Its filters do not overlap, so the inverse is the transpose."""
        filters = self.filters.repeat(sub_bands.shape[1], 1, 1, 1)
        return F.conv_transpose2d(sub_bands.flatten(1, 2), filters, stride=2, groups=sub_bands.shape[1])


class ParallelAttention(nn.Module):
    def __init__(self, width: int, options: WaveletOptions) -> None:
        super().__init__()
        self.kind, hidden, kernel_size = options.attention, max(width // 16, 1), options.gate_size
        self.channel = nn.Sequential(nn.Linear(width, hidden, False), nn.ReLU(), nn.Linear(hidden, width, False))
        self.spatial = nn.Sequential(nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        pooled = torch.stack([features.mean((2, 3)), F.adaptive_max_pool2d(features, 1).flatten(1)])
        channel = self.channel(pooled).sum(0).sigmoid()[..., None, None]
        features = features * channel if self.kind == "serial" else features
        spatial = self.spatial(torch.cat([features.mean(1, keepdim=True), features.max(1, keepdim=True).values], 1))
        if self.kind in ("serial", "product"):
            return features * (spatial if self.kind == "serial" else channel * spatial)
        return features * (channel + spatial if self.kind == "sum" else (1 + channel + spatial) / 2)


class Block(nn.Module):
    def __init__(self, in_channels: int, width: int, options: WaveletOptions) -> None:
        super().__init__()
        first, second = (build_conv_block(channels, width, bias=False) for channels in (in_channels, width))
        self.convolve = nn.Sequential(first, second[:2])
        self.attention = nn.Identity() if options.attention == "none" else ParallelAttention(width, options)
        self.shortcut = nn.Identity() if in_channels == width else nn.Conv2d(in_channels, width, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return (self.attention(self.convolve(features)) + self.shortcut(features)).relu()


class WaveletNet(Network):
    Options = WaveletOptions
    WINDOW_ONLY = False
    MIN_WINDOW_SIZE = 7

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        options, band_count, width = self.options, sum(self.source_widths), self.options.width
        self.split = WaveletSplit(options.wavelet, options.border) if options.wavelet else None
        detail_count = 3 * options.levels * band_count * bool(self.split)
        self.centre = nn.Buffer(torch.zeros(band_count + detail_count, 1, 1))
        self.spread = nn.Buffer(torch.ones(band_count + detail_count, 1, 1))
        is_pooled = config.window >= _MIN_POOLED_SIZE and not config.dense
        pool = nn.MaxPool2d(2, ceil_mode=True) if is_pooled else nn.Identity()
        stem = build_conv_block(band_count, width, bias=False)
        self.trunk = nn.Sequential(stem, Block(width, 2 * width, options), pool)
        detail_blocks = (build_conv_block(channels, width, bias=False) for channels in (detail_count, width))
        self.details = self.split and nn.Sequential(*detail_blocks, nn.Dropout2d(options.detail_dropout), pool)
        joint_block = Block((2 + bool(self.split)) * width, 4 * width, options)
        self.deep = nn.Sequential(joint_block, pool, Block(4 * width, 4 * width, options), pool)
        self.head = nn.Linear(4 * width, config.outputs)

    def fit_statistics(self, features: Tensor) -> None:
        std, mean = torch.std_mean(self.compute_sub_bands(features), (0, 2, 3), correction=0)
        self.centre.copy_(mean[:, None, None])
        self.spread.copy_(torch.where(std > 1e-6, std, 1)[:, None, None])

    def compute_sub_bands(self, features: Tensor) -> Tensor:
        """Return the coarsest LL sub-band of each band, followed by all detail sub-bands pooled to its grid."""
        details: list[Tensor] = []
        for _ in range(self.options.levels):
            details = [F.avg_pool2d(detail, 2, ceil_mode=True) for detail in details]
            if self.split:
                sub_bands = self.split(features)
                features, details = sub_bands[:, :, 0], [*details, sub_bands[:, :, 1:].flatten(1, 2)]
            else:
                features = F.avg_pool2d(features, 2, ceil_mode=True)
        return torch.cat([features, *details], 1)

    def forward(self, features: Tensor) -> Tensor:
        band_count, height, width = features.shape[1:]
        sub_bands = (self.compute_sub_bands(features) - self.centre) / self.spread
        sub_bands = sub_bands.contiguous(memory_format=torch.channels_last)
        hidden = self.trunk(sub_bands[:, :band_count])
        hidden = self.deep(torch.cat([hidden, self.details(sub_bands[:, band_count:])], 1) if self.details else hidden)
        if not self.config.dense:
            return self.head(hidden.mean((2, 3)))
        # The logits are upsampled to the labels' grid, since downsampling the labels would lose small objects.
        logits = self.head(hidden.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return F.interpolate(logits, scale_factor=2**self.options.levels, mode="bilinear")[..., :height, :width]
