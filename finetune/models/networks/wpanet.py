"""WPANet (Wang, Gao, Zhang and Gan 2023), by the paper's equations: wavelet attention and parallel fusion."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from bimim.errors import require
from finetune.models.networks.base import Network, NetworkConfig, build_conv_block, compute_attention
from finetune.models.networks.wavelet import WaveletSplit

_HEAD_COUNT, _STAGE_WIDTHS = 8, (64, 128, 256)


@dataclass(kw_only=True)
class WpaNetOptions:
    """WPANet."""

    width: int = 512
    """The feature count of the wavelet transformers."""
    wave: bool = True
    """Add a wavelet transformer after each convolution of the first source."""
    fuse: bool = True
    """Fuse the sources after each stage."""

    def __post_init__(self) -> None:
        require(self.width > 0 and self.width % _HEAD_COUNT == 0, "--wpanet.width must be a positive multiple of 8.")


class WaveletAttention(nn.Module):
    """Attention on a grid (B, h, w, D) whose keys and values come from its Haar sub-bands at half resolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.haar = nn.Linear(width, width, False), WaveletSplit("haar")
        self.reduce, self.filter = build_conv_block(width, width // 4, 1), build_conv_block(width, width)
        self.key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width, False))
        self.merge = nn.Linear(width + width // 4, width)

    def forward(self, grid: Tensor) -> Tensor:
        sub_bands = self.filter(self.haar(self.reduce(grid.permute(0, 3, 1, 2))).flatten(1, 2))
        query, (key, value) = self.query(grid).flatten(1, 2), self.key_value(sub_bands.flatten(2).mT).chunk(2, -1)
        attended = compute_attention(_HEAD_COUNT, query, key, value).reshape(grid.shape)
        restored = self.haar.invert_haar(sub_bands.unflatten(1, (-1, 4))).permute(0, 2, 3, 1)
        return self.merge(torch.cat([attended, restored], -1))


class WaveletTransformer(nn.Module):
    def __init__(self, channels: int, grid_size: int, width: int) -> None:
        super().__init__()
        self.widen, self.narrow = nn.Linear(channels, width), nn.Linear(width, channels)
        self.position = nn.Parameter(0.02 * torch.randn(grid_size, grid_size, width))
        layers = [layer for _ in range(2) for layer in (WaveletAttention(width), Mlp(width, 2 * width))]
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), layer) for layer in layers)

    def forward(self, features: Tensor) -> Tensor:
        grid = self.widen(features.permute(0, 2, 3, 1)) + self.position
        for layer in self.layers:
            grid = grid + layer(grid)
        return self.narrow(grid).permute(0, 3, 1, 2)


class SourceFusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, width // 16), nn.ReLU(), nn.Linear(width // 16, width), nn.Sigmoid())

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        # The paper's agreement and difference terms, (w h + w s) + |w h - w s|, equal twice the weighted maximum.
        fused = 2 * self.gate((first * second).mean((2, 3)))[..., None, None] * torch.maximum(first, second)
        return first + fused, second + fused


class WpaNet(Network):
    Options = WpaNetOptions
    NEEDS_TWO_SOURCES = True
    MIN_WINDOW_SIZE = 8

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        require(config.window % 2 == 0, f"wpanet halves its grids, so --window must be even, not {config.window}.")
        options, grid_sizes = self.options, [config.window - 2 * stage for stage in (1, 2, 3)]
        self.first, self.second = (
            nn.ModuleList(build_conv_block(*pair, padded=False) for pair in pairwise((channels, *_STAGE_WIDTHS)))
            for channels in self.source_widths
        )
        stages = zip(_STAGE_WIDTHS, grid_sizes, strict=True)
        self.waves = nn.ModuleList(WaveletTransformer(*stage, options.width) for stage in stages if options.wave)
        self.fuses = nn.ModuleList(SourceFusion(width) for width in _STAGE_WIDTHS if options.fuse)
        layers = (nn.Linear(factor * _STAGE_WIDTHS[-1] * grid_sizes[-1], config.outputs) for factor in (1, 1, 2))
        self.heads = nn.ModuleList(nn.Sequential(nn.Dropout(0.6), layer) for layer in layers)
        self.shares = nn.Parameter(torch.ones(2))

    def forward(self, features: Tensor) -> Tensor:
        first, second = features.split(self.source_widths, 1)
        for stage in range(len(_STAGE_WIDTHS)):
            first, second = self.first[stage](first), self.second[stage](second)
            if self.waves:
                first = first + self.waves[stage](first)
            if self.fuses:
                first, second = self.fuses[stage](first, second)
        first, second, weights = first.amax(3).flatten(1), second.amax(3).flatten(1), self.shares.sigmoid()
        joint_logits = self.heads[2](torch.cat([first, second], 1))
        return joint_logits + weights[0] * self.heads[0](first) + weights[1] * self.heads[1](second)
