"""Feature maps at four scales from any encoder, for dense heads."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bimim.errors import require
from bimim.models.backbone import FeatureBackbone

_LEVEL_COUNT = 4


def select_stages(feature_info: list[dict[str, Any]]) -> list[int]:
    """Return the index in timm's `feature_info` of the last map at each stride, for the four coarsest strides."""
    return [*{info["reduction"]: index for index, info in enumerate(feature_info)}.values()][-_LEVEL_COUNT:]


class Pyramid(nn.Module):
    """A hierarchical encoder's stages unchanged or, for a ViT, four blocks resampled to strides 4, 8, 16 and 32."""

    def __init__(self, encoder: FeatureBackbone, width: int | None = None) -> None:
        """`width` is the channel count of the upsampled levels, where the ViT's width would be most expensive."""
        super().__init__()
        config, feature_info, levels = encoder.config, encoder.feature_info, range(_LEVEL_COUNT)
        require(config.embedding != "grouped", "The grouped embedding is for labels on whole chips, not for maps.")
        self.indices = select_stages(feature_info)
        if len(self.indices) > 1:
            self.channels = [feature_info[index]["num_chs"] for index in self.indices]
            self.strides = [feature_info[index]["reduction"] for index in self.indices]
            self.rescale = nn.ModuleList(nn.Identity() for _ in self.indices)
            return
        self.indices = [math.ceil(len(feature_info) * (level + 1) / _LEVEL_COUNT) - 1 for level in levels]
        scales = [2 ** (round(math.log2(config.patch_size / 4)) - level) for level in levels]
        self.channels = [width if scale > 1 and width else config.width for scale in scales]
        self.strides = [round(config.patch_size / scale) for scale in scales]
        self.rescale = nn.ModuleList(_build_resampler(config.width, width or config.width, scale) for scale in scales)

    def forward(self, encoder: FeatureBackbone, raw: Tensor) -> list[Tensor]:
        levels = encoder.forward_intermediates(raw, self.indices, norm=True, intermediates_only=True)
        levels = (level.contiguous(memory_format=torch.channels_last) for level in levels)  # faster in convolutions
        return [rescale(level) for rescale, level in zip(self.rescale, levels, strict=True)]


def _build_resampler(in_channels: int, upsampled_channels: int, scale: float) -> nn.Module:
    if scale > 1:
        return nn.ConvTranspose2d(in_channels, upsampled_channels, int(scale), int(scale))
    return nn.MaxPool2d(round(1 / scale), ceil_mode=True) if scale < 1 else nn.Identity()


class PyramidEncoder(nn.Module):
    """A ViT and its pyramid with timm's `features_only` interface, for toolkits that need strides 4 to 32."""

    def __init__(self, encoder: FeatureBackbone) -> None:
        super().__init__()
        self.encoder, self.pyramid = encoder, Pyramid(encoder)
        self.feature_info = [
            {"module": f"pyramid.rescale.{level}", "num_chs": self.pyramid.channels[level], "reduction": stride}
            for level, stride in enumerate(self.pyramid.strides)
        ]

    def forward(self, raw: Tensor) -> list[Tensor]:
        return self.pyramid(self.encoder, raw)

    def forward_intermediates(self, raw: Tensor, indices: Any = _LEVEL_COUNT, **_: Any) -> list[Tensor]:
        levels = self(raw)
        return levels[-indices:] if isinstance(indices, int) else [levels[index] for index in indices]
