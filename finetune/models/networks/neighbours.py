"""BIMIM's network for few labels: a pixel's spectrum is concatenated with weighted averages of its neighbours.

Averaging spectra removes the noise that obscures small differences between crops, but a uniform window also averages
across edges. Here each head weights a neighbour by its learnt spectral and spatial distance from the centre.
Shapes: B pixels, N neighbours, F features, H heads.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bimim.errors import require_positive
from finetune.models.networks.base import Network, NetworkConfig, require_dropout_rates
from finetune.models.networks.spectral_blend import SpectralBlend

_INITIAL_SHARPNESS, _DROPPED_COST = 0.7, 1e4


@dataclass(kw_only=True)
class NeighboursOptions:
    """BIMIM's network for few labels."""

    heads: int = 3
    """The number of weighted averages, each with a learnt spatial range."""
    keys: int = 8
    """The number of features in which neighbours are compared. They are initialised to the leading components."""
    width: int = 512
    dropout: float = 0.3
    drop_neighbours: float = 0.5
    """In training, the probability that a pixel of the window is excluded from the averages."""
    drop_centre: float = 0.3
    """In training, the probability that the centre's spectrum is masked, since it is the easiest to memorise."""
    blend: bool = True
    """In the pixel task, blend in a kernel classifier of the pixel's own spectrum if held-out training blocks show a
    gain, as they do where fields are a pixel or two wide."""

    def __post_init__(self) -> None:
        require_positive(self, "heads", "keys", "width", prefix="neighbours.")
        require_dropout_rates(self, "dropout", "drop_neighbours", "drop_centre", prefix="neighbours.")


class Neighbours(Network):
    Options = NeighboursOptions

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        options, feature_count, self.core = self.options, sum(self.source_widths), 1
        key_count, offsets = min(options.keys, feature_count), torch.arange(config.window) - config.window // 2
        self.keys = nn.Parameter(torch.eye(feature_count, key_count) + 0.01 * torch.randn(feature_count, key_count))
        log_sharpness = math.log(_INITIAL_SHARPNESS / key_count)
        self.log_sharpness = nn.Parameter(torch.full((key_count, options.heads), log_sharpness))
        self.log_reach = nn.Parameter(torch.linspace(0, math.log(config.window / 2), options.heads))
        self.distances = nn.Buffer((offsets[:, None] ** 2 + offsets**2).flatten().sqrt()[:, None], persistent=False)
        self.hidden = nn.Linear((1 + options.heads) * feature_count, options.width)
        self.head = nn.Sequential(nn.GELU(), nn.Dropout(options.dropout), nn.Linear(options.width, config.outputs))
        blend_shape = (config.support_count, len(self.bands), config.outputs)
        self.blend = SpectralBlend(*blend_shape) if config.support_count else None

    def attach_blend(self, blend: SpectralBlend) -> None:
        self.blend = blend.to(self.keys.device)
        self.config = replace(self.config, support_count=len(blend.support))

    def no_weight_decay(self) -> set[str]:
        return {"keys", "log_sharpness"}

    def project_pixels(self, raw: Tensor) -> Tensor:
        """With a blend, its class scores follow the features."""
        return torch.cat([self.projection(raw), self.blend(raw)], -1) if self.blend else self.projection(raw)

    def forward(self, features: Tensor) -> Tensor:
        feature_count, centre = len(self.keys), self.config.window // 2
        logits = self.head(self.hidden(self.compute_context(features[:, :feature_count] if self.blend else features)))
        return self.blend.blend_logits(logits, features[:, feature_count:, centre, centre]) if self.blend else logits

    def compute_context(self, features: Tensor) -> Tensor:
        """Return the centre's features followed by each head's average, as (B, (1 + H) F)."""
        pixels = features.permute(0, 2, 3, 1).flatten(1, 2)  # (B, N, F)
        index = self.config.window // 2 * (self.config.window + 1)
        centre, keys = pixels[:, index], pixels @ self.keys
        costs = (keys - keys[:, index, None]) ** 2 @ self.log_sharpness.exp() + self.distances / self.log_reach.exp()
        if self.training:
            costs = costs + _DROPPED_COST * (torch.rand_like(costs[..., :1]) < self.options.drop_neighbours)
            centre = centre * (torch.rand_like(centre[:, :1]) >= self.options.drop_centre)
        averages = (-costs.mT).softmax(-1) @ pixels  # (B, H, F)
        return torch.cat([centre, averages.flatten(1)], 1)
