"""AsyFFNet (Li et al., IEEE TNNLS): shared convolutions, separate norms, and exchange of low-scale channels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.errors import require
from finetune.models.networks.base import Network, NetworkConfig, build_conv_block


@dataclass(kw_only=True)
class AsyFfNetOptions:
    """AsyFFNet."""

    width: int = 128
    threshold: float = 0.002
    """A channel whose batch-norm scale is below this value is replaced by the other source's."""
    penalty: float = 0.05
    """The weight of the L1 norm of those scales in the loss."""

    def __post_init__(self) -> None:
        require(self.width > 0 and self.width % 4 == 0, f"--asyffnet.width must be a multiple of 4, not {self.width}.")


class SharedConvolution(nn.Module):
    """One convolution for both sources, and a batch norm for each."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, padding: int = 0) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, bias=False)
        self.first, self.second = nn.BatchNorm2d(out_channels), nn.BatchNorm2d(out_channels)

    def forward(self, sources: list[Tensor]) -> list[Tensor]:
        return [self.first(self.convolution(sources[0])), self.second(self.convolution(sources[1]))]


class Bottleneck(nn.Module):
    def __init__(self, width: int, threshold: float) -> None:
        super().__init__()
        self.narrow, self.threshold = SharedConvolution(width, width // 2, 1), threshold
        self.middle = SharedConvolution(width // 2, width // 2, 3, 1)
        self.widen = SharedConvolution(width // 2, width, 1)

    def forward(self, sources: list[Tensor]) -> list[Tensor]:
        first, second = self.middle([source.relu() for source in self.narrow(sources)])
        exchanged = [
            torch.where((norm.weight.abs() < self.threshold)[:, None, None], replacement, features).relu()
            for norm, features, replacement in ((self.middle.first, first, second), (self.middle.second, second, first))
        ]
        return [(residual + source).relu() for residual, source in zip(self.widen(exchanged), sources, strict=True)]

    def compute_scale_norm(self) -> Tensor:
        """Return the L1 norm of the scales. It covers a different half of the channels for each source."""
        return self.middle.first.weight.chunk(2)[0].abs().sum() + self.middle.second.weight.chunk(2)[1].abs().sum()


class ExternalAttention(nn.Module):
    def __init__(self, width: int, memory_size: int = 64) -> None:
        super().__init__()
        self.keys = nn.Sequential(nn.Conv2d(width, width, 1), nn.Conv2d(width, memory_size, 1, bias=False))
        values = nn.Conv2d(memory_size, width, 1, bias=False)
        self.values = nn.Sequential(values, build_conv_block(width, width, 1, bias=False)[:2])

    def forward(self, features: Tensor) -> Tensor:
        weights = self.keys(features).flatten(2).softmax(2).unflatten(2, features.shape[2:])
        return (self.values(weights / (weights.sum(1, keepdim=True) + 1e-9)) + features).relu()


class SelfCalibration(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.split, self.norm = nn.Conv2d(2 * width, 2 * width, 1, bias=False), nn.BatchNorm2d(2 * width)
        self.k1, self.k2, self.k3, self.k4 = (build_conv_block(width, width, bias=False)[:2] for _ in range(4))

    def forward(self, features: Tensor) -> Tensor:
        halves = self.split(features)
        gated, ungated = self.norm(halves).relu().chunk(2, 1)
        gate = (halves.chunk(2, 1)[0] + F.interpolate(self.k2(F.avg_pool2d(gated, 2)), gated.shape[2:])).sigmoid()
        return torch.cat([self.k4(self.k3(gated) * gate), self.k1(ungated)], 1)


class AsyFfNet(Network):
    Options = AsyFfNetOptions
    NEEDS_TWO_SOURCES = True
    MIN_WINDOW_SIZE = 5

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        width = self.options.width
        self.stems = nn.ModuleList(build_conv_block(channels, width, 1, bias=False) for channels in self.source_widths)
        self.shared = SharedConvolution(width, width, 3)
        self.early, self.late = (Bottleneck(width, self.options.threshold) for _ in range(2))
        self.fuse = nn.Sequential(ExternalAttention(2 * width), SelfCalibration(width))
        self.hidden, self.head = nn.Linear(2 * width, width), nn.Linear(width, config.outputs)

    def forward(self, features: Tensor) -> Tensor:
        sources = [stem(source) for stem, source in zip(self.stems, features.split(self.source_widths, 1), strict=True)]
        sources = self.late(self.early([source.relu() for source in self.shared(sources)]))
        return self.head(self.hidden(self.fuse(torch.cat(sources, 1)).mean((2, 3))).relu())

    def forward_with_penalty(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits, sparsity = self(features), self.early.compute_scale_norm() + self.late.compute_scale_norm()
        return logits, self.options.penalty * sparsity
