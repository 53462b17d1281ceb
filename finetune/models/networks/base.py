"""The base class that makes a task-specific network a `Backbone`, and the layers that the networks share."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.errors import format_flag, require
from bimim.models.config import InputSpec
from finetune.models.networks.spectra import Projection


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The architecture and input of a network, as stored in config.json."""

    name: str
    input: InputSpec
    components: int  # the feature count of the first source after the projection
    window: int
    outputs: int
    dense: bool  # whether the network predicts every pixel of its input
    options: dict[str, Any]
    support_count: int = 0  # the training pixels that the network's `SpectralBlend` stores, if it has one


class Network(nn.Module):
    """Maps the features (B, F, H, W) that `project_pixels` computes to logits.

    Subclasses set `Options`, the dataclass of their options, and may override the other class variables.
    `WINDOW_ONLY` means that the network can only classify the centre pixel of a window.
    """

    Options: ClassVar[type]
    WINDOW_ONLY: ClassVar[bool] = True
    MIN_WINDOW_SIZE: ClassVar[int] = 1
    NEEDS_TWO_SOURCES: ClassVar[bool] = False

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, self.options, self.bands = config, self.Options(**config.options), config.input.bands
        self.projection = Projection(config.input.bands, config.components)
        self.source_widths = self.projection.widths
        self.core = config.window  # the size of the central square that determines a CutMix label
        require(config.window >= self.MIN_WINDOW_SIZE, f"{config.name} needs --window {self.MIN_WINDOW_SIZE} or more.")
        message = f"{config.name} fuses two sources, but the data has one. Add radar or heights with --extra."
        require(self.source_widths[1] or not self.NEEDS_TWO_SOURCES, message)

    def get_settings(self) -> dict[str, Any]:
        return {"encoder": asdict(self.config)}

    def project_pixels(self, raw: Tensor) -> Tensor:
        """Apply the layers that act on each pixel (..., C) alone."""
        return self.projection(raw)

    def fit_statistics(self, features: Tensor) -> None:
        """Fit the buffers that are measured on the training `features` (B, F, H, W) and not learnt."""

    def forward_with_penalty(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the logits and the network's additional loss terms. `targets` are class probabilities (B, K)."""
        return self(features), 0.0

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"all": ".*"}

    def no_weight_decay(self) -> set[str]:
        return set()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        require(not enable, f"{self.config.name} has no gradient checkpointing. Raise --accumulate to save memory.")


def require_dropout_rates(options: object, *names: str, prefix: str) -> None:
    for name in names:
        rate = getattr(options, name)
        require(0 <= rate < 1, f"{format_flag(prefix + name)} must be from 0 to below 1, not {rate}.")


class Dropout(nn.Dropout):
    """Dropout from 16 random bits for each element. On a CPU, torch's takes a third of a small model's step."""

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p and values.is_cpu) or torch.compiler.is_compiling():
            return super().forward(values)
        draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        is_kept = draws.view(torch.int16)[: values.numel()].view(values.shape) >= round(self.p * 2**16) - 2**15
        return values * is_kept.view(torch.uint8).to(values.dtype).mul_(1 / (1 - self.p))


def build_mlp(width: int, hidden_width: int, dropout: float, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    first, second = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)
    return nn.Sequential(first, activation(), Dropout(dropout), second, Dropout(dropout))


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, *, padded: bool = True, bias: bool = True
) -> nn.Sequential:
    """Return a convolution, a batch norm and a ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2 * padded, bias=bias)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def compute_attention(head_count: int, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Apply multi-head attention to tokens (B, N, D). `options` are those of `scaled_dot_product_attention`."""
    query, key, value = (tokens.unflatten(2, (head_count, -1)).transpose(1, 2) for tokens in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2).flatten(2)


def prepend_class_token(class_token: Tensor | None, tokens: Tensor) -> Tensor:
    return tokens if class_token is None else torch.cat([class_token.expand(len(tokens), -1, -1), tokens], 1)
