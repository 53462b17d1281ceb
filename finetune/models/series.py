"""Classifiers of a time series, which take the input of `bimim.models.series`."""

from typing import Any

import torch
from torch import Tensor, nn

from bimim.dates import SERIES
from bimim.models.backbone import FeatureBackbone
from bimim.models.series import INPUT_NOTE, PixelSeriesConfig, PixelSeriesEncoder, SeriesEncoder, pool_dates
from finetune.models.heads import SpectralWhitening
from finetune.models.networks.base import Dropout, NetworkConfig
from finetune.models.task_models import HeadConfig, TaskModel

_NETWORK_VERSION, _HIDDEN_WIDTH = 2, 64


class ChipSeriesClassifier(TaskModel):
    """A linear layer on the features of `SeriesEncoder`. Returns logits (B, classes)."""

    kind, input_mode, date_layout = "classifier", "resize", SERIES

    def __init__(self, encoder: FeatureBackbone, config: HeadConfig) -> None:
        super().__init__(encoder, config)
        self.head = nn.Linear(SeriesEncoder(encoder).pooled_feature_count, len(config.classes))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    @property
    def input_note(self) -> str:
        return INPUT_NOTE

    def forward(self, images: Tensor) -> Tensor:
        features = SeriesEncoder(self.encoder).compute_pooled_features(self.fit_input_size(images))
        return self.scale_outputs(self.head(features))


class PixelSeriesNetwork(PixelSeriesEncoder):
    """The encoder with an MLP. Returns logits (B, classes)."""

    def __init__(self, config: NetworkConfig) -> None:
        sizes = {"width": config.components, "anchor_count": config.options["anchor_count"]}
        super().__init__(PixelSeriesConfig(input=config.input, **sizes))
        self.config, hidden_width = config, config.options["hidden_width"]
        self.head = nn.Sequential(
            Dropout(0.2),
            nn.Linear(self.num_features, hidden_width),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_width, config.outputs),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(super().forward(images))


class _FirstVersionNetwork(PixelSeriesNetwork):
    """Runs saved networks without a version, which whiten the spectra, and append the maximum over the dates."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.spectra, self.date_layer = SpectralWhitening(config.input), nn.Linear(config.components, config.components)
        self.head[1] = nn.Linear(self.num_features + config.components, config.options["hidden_width"])

    def normalize_spectra(self, values: Tensor) -> Tensor:
        return self.spectra(values.flatten(1)[None])[0].view(values.shape)

    def pool_features(self, features: Tensor, positions: Tensor) -> Tensor:
        features = features.relu() * positions.isfinite()
        return torch.cat([pool_dates(features, positions, self.anchor_count), features.amax(1)])


def build_pixel_network(encoder: PixelSeriesConfig, class_count: int) -> PixelSeriesNetwork:
    options = {"version": _NETWORK_VERSION, "anchor_count": encoder.anchor_count, "hidden_width": _HIDDEN_WIDTH}
    sizes: dict[str, Any] = {"components": encoder.width, "window": 1, "outputs": class_count, "options": options}
    return PixelSeriesNetwork(NetworkConfig(name=encoder.name, input=encoder.input, dense=False, **sizes))


def restore_pixel_network(config: NetworkConfig) -> PixelSeriesNetwork:
    return PixelSeriesNetwork(config) if "version" in config.options else _FirstVersionNetwork(config)


class PixelSeriesClassifier(TaskModel):
    """Takes one pixel's series, (B, channels, 1, 1). Returns logits (B, classes)."""

    kind, input_mode, date_layout = "specialist", "window", SERIES
    restore_network = staticmethod(restore_pixel_network)

    @property
    def input_note(self) -> str:
        return f"It labels one pixel. {INPUT_NOTE}"

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Any:
        """With `targets`, return (logits, penalty) as `Specialist` does."""
        logits = self.scale_outputs(self.encoder(self.fit_input_size(images)))
        return logits if targets is None else (logits, 0.0)
