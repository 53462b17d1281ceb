"""Training on pairs of dates, whose illumination and atmosphere vary independently."""

from typing import Any

from torch import Tensor

from bimim.training.task import StepContext
from finetune.augmentation import BandDraws, DatedAugmentation
from finetune.tasks.training import DenseTraining

_BAND_GAIN_FRACTION = 0.5  # of `--augment.gain`, by which each band's gain differs from that of its date


class PairAugmentation(DatedAugmentation):
    """Draws a gain for each date and band, so that the model learns that a difference in illumination is no change."""

    def draw_band_changes(self, step: StepContext, size: int) -> BandDraws:
        draws = super().draw_band_changes(step, size)
        return draws._replace(gain=step.draw_uniform(2, 1 + len(self.std))) if self.options.gain else draws

    def augment_bands(self, images: Tensor, draws: BandDraws) -> Tensor:
        if draws.gain is not None:
            offsets = self.options.gain * (2 * draws.gain - 1)
            gains = 1 + (offsets[..., :1] + _BAND_GAIN_FRACTION * offsets[..., 1:]) * self.is_optical
            images = images * gains.flatten(1)[..., None, None]
        return super().augment_bands(images, draws._replace(gain=None))


class ChangeTraining(DenseTraining):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        options, spec = self.options, self.model.encoder.config.input
        self.augmentation = PairAugmentation(options.augment, spec, options.seed, self.dataset.bands)
