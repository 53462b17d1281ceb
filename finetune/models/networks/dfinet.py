"""DFINet (Gao et al., IEEE TGRS 2022): cross-attention between the sources, then their depthwise correlation."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from bimim.errors import require_positive
from finetune.models.networks.base import Network, NetworkConfig, build_conv_block

_TEMPERATURE = 0.025


@dataclass(kw_only=True)
class DfiNetOptions:
    """DFINet."""

    width: int = 128
    consistency: float = 0.01
    """The weight of the squared difference between the sources' features in the loss."""
    discrimination: float = 0.03
    """The weight of the loss term that increases the similarity of pixels of the same class."""

    def __post_init__(self) -> None:
        require_positive(self, "width", prefix="dfinet.")


def _build_extractor(in_channels: int, stem_width: int, width: int) -> nn.Sequential:
    stem = build_conv_block(in_channels, stem_width)
    blocks = [build_conv_block(channels, width, padded=False) for channels in (stem_width, width)]
    return nn.Sequential(stem, *blocks, nn.Flatten(2))


class DfiNet(Network):
    Options = DfiNetOptions
    NEEDS_TWO_SOURCES = True
    MIN_WINDOW_SIZE = 5

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        width = self.options.width
        self.first = _build_extractor(self.source_widths[0], 2 * width, width)
        self.second = _build_extractor(self.source_widths[1], width, width)
        self.kernel = nn.Conv1d(1, 1, 3, padding=1, bias=False)
        self.hidden = nn.Sequential(nn.Linear(width, 64), nn.LayerNorm(64), nn.ReLU(), nn.Dropout(0.5))
        self.head = nn.Linear(64, config.outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.hidden(self._correlate_sources(features)[0]))

    def forward_with_penalty(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        correlation, first, second = self._correlate_sources(features)
        normalized = F.normalize(correlation.float(), dim=1)
        similarity = normalized @ normalized.T / 2
        discrimination = (F.softplus(similarity) - (targets @ targets.T) * similarity).mean()
        penalty = self.options.consistency * F.mse_loss(first, second) + self.options.discrimination * discrimination
        return self.head(self.hidden(correlation)), penalty

    def _correlate_sources(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the correlation (B, D), and each source's features (B, D, positions)."""
        first, second = features.split(self.source_widths, 1)
        first, second = self.first(first), self.second(second)
        cosines = F.normalize(first, dim=1).mT @ F.normalize(second, dim=1)
        return 2 * (first * self._compute_gate(cosines) * second * self._compute_gate(cosines.mT)).sum(2), first, second

    def _compute_gate(self, cosines: Tensor) -> Tensor:
        weights = self.kernel(cosines.mean(1, keepdim=True))
        return 1 + ((cosines * weights).mean(2) / _TEMPERATURE).softmax(1)[:, None]
