"""FusAtNet (Mohla et al., CVPR Workshops 2020): attention masks from each source on deep features of the first."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from bimim.errors import require, require_positive
from finetune.models.networks.base import Network, NetworkConfig

_WINDOW_SIZE = 11


@dataclass(kw_only=True)
class FusAtNetOptions:
    """FusAtNet."""

    width: int = 128
    """The channel count of the narrowest layers. The others have two and eight times as many."""
    penalty: float = 0.01
    """The weight of the sum of the squared kernels in the loss."""

    def __post_init__(self) -> None:
        require_positive(self, "width", prefix="fusatnet.")


def _build_units(*channels: int, padding: int = 1) -> nn.Sequential:
    """Return a convolution, a ReLU and a batch norm for each pair of consecutive `channels`."""
    layers = nn.Sequential()
    for in_channels, width in pairwise(channels):
        layers.extend([nn.Conv2d(in_channels, width, 3, padding=padding), nn.ReLU(inplace=True), nn.BatchNorm2d(width)])
    return layers


class UnitPair(nn.Module):
    """Two consecutive units whose outputs are concatenated."""

    def __init__(self, in_channels: int, first_width: int, second_width: int) -> None:
        super().__init__()
        self.first, self.second = _build_units(in_channels, first_width), _build_units(first_width, second_width)

    def forward(self, features: Tensor) -> Tensor:
        features = self.first(features)
        return torch.cat([features, self.second(features)], 1)


class FusAtNet(Network):
    Options = FusAtNetOptions
    NEEDS_TWO_SOURCES = True

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        require(config.window == _WINDOW_SIZE, f"fusatnet needs --window {_WINDOW_SIZE}.")
        narrow, middle, wide = (self.options.width * factor for factor in (1, 2, 8))
        first_width, second_width, joint_width = *self.source_widths, sum(self.source_widths) + 2 * wide

        def build_spatial_mask(in_channels: int) -> nn.Sequential:
            pairs = UnitPair(in_channels, narrow, narrow), UnitPair(2 * narrow, narrow, middle)
            return nn.Sequential(*pairs, _build_units(narrow + middle, middle, wide))

        self.extractor = _build_units(first_width, *[middle] * 5, wide)
        self.joint_extractor = _build_units(joint_width, *[middle] * 5, wide)
        stages = [UnitPair(in_channels, middle, middle) for in_channels in (first_width, 2 * middle)]
        last_stage, pool = _build_units(2 * middle, middle, wide), nn.MaxPool2d(2)
        self.spectral_mask = nn.Sequential(stages[0], pool, stages[1], pool, last_stage, pool)
        self.spatial_mask, self.joint_mask = build_spatial_mask(second_width), build_spatial_mask(joint_width)
        self.classifier, self.head = _build_units(wide, *[middle] * 4, wide, padding=0), nn.Linear(wide, config.outputs)

    def forward(self, features: Tensor) -> Tensor:
        first, second = features.split(self.source_widths, 1)
        extracted = self.extractor(first)
        joint = torch.cat([features, extracted * self.spectral_mask(first), extracted * self.spatial_mask(second)], 1)
        return self.head(self.classifier(self.joint_extractor(joint) * self.joint_mask(joint)).flatten(1))

    def forward_with_penalty(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        squared_norms = torch.stack([weight.square().sum() for weight in self.parameters() if weight.ndim > 1])
        return self(features), self.options.penalty * squared_norms.sum()
