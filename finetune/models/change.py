"""Models of a pair of dates. They take (B, 2 C, H, W): the bands of the earlier date, then those of the later."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.dates import PAIR, list_channels
from bimim.models.backbone import FeatureBackbone
from bimim.models.embeddings import check_input_shape
from bimim.models.pyramid import Pyramid
from finetune.models.heads import SpectralWhitening, resize_like
from finetune.models.task_models import HeadConfig, TaskModel

_UNCHANGED_LOGIT = 4.0  # that of every kind of change is 0 where the dates are equal


def _split_dates(images: Tensor, bands: list[str]) -> Tensor:
    """Return (2 B, C, H, W), with the dates of a pair adjacent."""
    check_input_shape(images, list_channels(bands, PAIR, 2))
    return images.unflatten(1, (2, -1)).flatten(0, 1)


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, **options: Any) -> nn.Conv2d:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=(kernel_size - 1) // 2, **options)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return convolution


class ChangeDetector(TaskModel):
    """Decodes the differences of both dates' features at three scales. Returns logits (B, classes, H, W).

    The coarsest features are the first levels of the encoder's pyramid. The decoder has no bias and no normalisation,
    and its gates only scale differences, so two equal dates give the first class whatever the weights are.
    """

    kind, input_mode, date_layout = "segmenter", "dense", PAIR

    def __init__(self, encoder: FeatureBackbone, config: HeadConfig) -> None:
        super().__init__(encoder, config)
        width, self.feature_indices = config.width, sorted({*Pyramid(encoder).indices[: config.level_count]})
        self.spectra = SpectralWhitening(encoder.config.input)
        self.fine = nn.Sequential(
            _build_convolution(2 * len(encoder.bands), width, 1), nn.ReLU(), _build_convolution(width, width, 3)
        )
        self.medium = nn.Sequential(
            nn.ReLU(), _build_convolution(width, 2 * width, 4, stride=2),
            nn.ReLU(), _build_convolution(2 * width, 2 * width, 3),
        )  # fmt: skip
        token_width = sum(encoder.feature_info[index]["num_chs"] for index in self.feature_indices)
        self.coarse = nn.Conv2d(token_width, 2 * width, 1, bias=False)
        gate_widths = (4 * width, 4 * width, 2 * width) if config.is_gated else ()
        self.gates = nn.ModuleList(nn.Conv2d(gate_width, gate_width, 1) for gate_width in gate_widths)
        # From the coarsest level to the finest. Each takes the positive and the negative part of a difference.
        self.decoder = nn.ModuleList(
            nn.Sequential(
                _build_convolution(in_width * width, out_width * width, 1, bias=False), nn.ReLU(),
                _build_convolution(out_width * width, out_width * width, 3, bias=False), nn.ReLU(),
            )
            for in_width, out_width in ((4, 2), (4 + 2, 2), (2 + 2, 1))
        )  # fmt: skip
        self.head = nn.Conv2d(width, len(config.classes) - 1, 1, bias=False)

    @property
    def input_note(self) -> str:
        return "Its channels are the bands of the earlier date, then those of the later date."

    def forward(self, images: Tensor) -> Tensor:
        dates = _split_dates(images, self.bands).float()
        spectra = self.spectra(dates.flatten(2)).view_as(dates)
        # Relative to the tile's mean, a difference in haze or illumination cancels.
        is_valid = dates.isfinite().any(1, keepdim=True)
        means = spectra.sum((2, 3), keepdim=True) / is_valid.sum((2, 3), keepdim=True).clamp(min=1)
        pixels = torch.cat([spectra, (spectra - means) * is_valid], 1)
        fine = self.fine(pixels.contiguous(memory_format=torch.channels_last))
        options = {"norm": True, "stop_early": True, "intermediates_only": True}
        tokens, *deeper_levels = self.encoder.forward_intermediates(dates, self.feature_indices, **options)
        tokens = torch.cat([tokens, *(resize_like(level, tokens) for level in deeper_levels)], 1)
        decoded = None
        for index, features in enumerate((self.coarse(tokens), self.medium(fine), fine)):
            before, after = features.relu().unflatten(0, (-1, 2)).unbind(1)
            inputs = torch.cat([difference := after - before, -difference], 1).relu()
            if self.gates:
                inputs = inputs * (2 * self.gates[index](torch.cat([before, after], 1)).sigmoid())
            if decoded is not None:
                inputs = torch.cat([inputs, resize_like(decoded, inputs)], 1)
            decoded = self.decoder[index](inputs.contiguous(memory_format=torch.channels_last))
        return self.scale_outputs(F.pad(self.head(decoded).contiguous(), (0, 0, 0, 0, 1, 0), value=_UNCHANGED_LOGIT))

    def freeze_unused_parameters(self) -> None:
        """Freeze the encoder's layers after `feature_indices`, since ranks wait for every parameter's gradient."""
        size, was_training = self.config.image_size, self.training
        with torch.enable_grad():
            self.eval()(torch.ones(1, 2 * len(self.bands), size, size)).sum().backward()
        for parameter in self.train(was_training).parameters():
            parameter.requires_grad, parameter.grad = parameter.grad is not None, None


def compute_change_score(encoder: Any, images: Tensor) -> Tensor:
    """Return the cosine distance of the two dates' tokens, from 0 to 2, interpolated to (B, 1, H, W)."""
    tokens = encoder.compute_feature_map(_split_dates(images, encoder.bands)).float()
    before, after = F.normalize(tokens, dim=3).unflatten(0, (-1, 2)).unbind(1)
    return resize_like((after - before).square().sum(3)[:, None] / 2, images)
