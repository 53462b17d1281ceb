"""A summary of a model's training imagery, against which other imagery is measured to find what is novel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.dates import SERIES, DateLayout
from bimim.models.config import InputSpec
from finetune.models.heads import SpectralWhitening

POOLED_CHIP_SIZE, _MIN_STD = 16, 1e-6
_MAX_DISTANCE_COUNT = 2**20  # of a matrix that stays in the cache


class SpectralDescriptor(nn.Module):
    """Describes a pixel by its whitened spectrum, and a chip or a time series by that one's mean and deviation."""

    def __init__(self, spec: InputSpec, date_layout: DateLayout | None, describes_chips: bool) -> None:
        super().__init__()
        self.spectra, self.band_count = SpectralWhitening(spec), len(spec.bands)
        self.is_series, self.describes_chips = date_layout == SERIES, describes_chips
        self.width = self.band_count * (2 if date_layout or describes_chips else 1)

    def fit_whitening(self, images: Tensor) -> None:
        pixels = self._split_dates(images).movedim(2, 4).reshape(-1, self.band_count)
        self.spectra.fit_whitening(pixels[pixels.isfinite().any(1)])

    def forward(self, images: Tensor) -> Tensor:
        """Map raw `images` (B, channels, H, W) to (B, width, H, W), or as chips to (B, width, 1, 1)."""
        dates = self._split_dates(images)
        spectra = self.spectra(dates.flatten(0, 1).flatten(2)).view(dates.shape)
        if not (self.is_series or self.describes_chips):
            return spectra.flatten(1, 2)
        is_valid, dims = dates.isfinite().any(2, keepdim=True), (1, 3, 4) if self.describes_chips else (1,)
        counts = is_valid.sum(dims, keepdim=True).clamp(min=1)
        mean, mean_square = (values.sum(dims, keepdim=True) / counts for values in (spectra, spectra.square()))
        return torch.cat([mean, (mean_square - mean.square()).clamp(min=0).sqrt()], 2)[:, 0]

    def _split_dates(self, images: Tensor) -> Tensor:
        """Return (B, dates, bands, H, W)."""
        images = pool_chips(images) if self.describes_chips else images.float()
        return images.unflatten(1, (-1, self.band_count + self.is_series))[:, :, : self.band_count]


class FeatureDescriptor(nn.Module):
    """Describes a chip by the direction of its standardised pooled features (B, width, 1, 1)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.mean, self.std = width, nn.Buffer(torch.zeros(width, 1, 1)), nn.Buffer(torch.ones(width, 1, 1))

    def fit_whitening(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))
        self.std.copy_(features.std(0, correction=0).clamp(min=_MIN_STD))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.mean) / self.std)


Descriptor = SpectralDescriptor | FeatureDescriptor


class TrainingDomain(nn.Module):
    """The descriptors of some training samples. A descriptor farther than `radius` from all of them is novel."""

    def __init__(self, descriptor: Descriptor, reference_count: int) -> None:
        super().__init__()
        self.descriptor = descriptor
        self.references = nn.Buffer(torch.zeros(reference_count, descriptor.width))
        self.radius = nn.Buffer(torch.ones(()))

    def measure_novelty(self, inputs: Tensor) -> Tensor:
        """Return (B, H, W): the distance of each descriptor of `inputs` to the nearest reference, over `radius`."""
        descriptors = self.descriptor(inputs).transpose(0, 1)
        norms, chunk_size = self.references.square().sum(1, keepdim=True), _MAX_DISTANCE_COUNT // len(self.references)
        chunks = descriptors.flatten(1).split(chunk_size * (1 if descriptors.is_cpu else 64), 1)
        nearest = torch.cat([torch.addmm(norms, self.references, chunk, alpha=-2).amin(0) for chunk in chunks])
        return (nearest.view(descriptors.shape[1:]) + descriptors.square().sum(0)).clamp(min=0).sqrt() / self.radius


def pool_chips(images: Tensor) -> Tensor:
    """Average the valid pixels of `images` (B, C, H, W) to `POOLED_CHIP_SIZE`, so that resizing changes little."""
    sums = F.adaptive_avg_pool2d(images.float().nan_to_num(0, 0, 0), POOLED_CHIP_SIZE)
    return sums / F.adaptive_avg_pool2d(images.isfinite().float(), POOLED_CHIP_SIZE)
