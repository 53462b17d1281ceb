"""Band scaling and PCA. They are fitted before training and saved with the model."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn

from bimim.bands import group_by_source
from bimim.errors import require_positive


@dataclass(kw_only=True)
class SpectraOptions:
    """The per-pixel preprocessing of a task-specific network."""

    scaling: Literal["standard", "minmax"] = "standard"
    """Scale each band to mean 0 and standard deviation 1, or to the range 0 to 1."""
    components: float | None = None
    """PCA of the optical bands: the number of components or, below 1, the fraction of the variance to keep."""
    whiten: bool = False
    """Scale every component to the same variance."""
    noise_adjusted: bool = False
    """Rank components by signal-to-noise ratio (MNF), with the noise estimated from adjacent pixels."""
    fit_on: Literal["train", "windows", "scene"] = "train"
    """In the pixel task, the pixels that scaling and PCA are fitted on: the training pixels, all pixels of their
    windows, or the entire scene with the test split, as many papers do."""

    def __post_init__(self) -> None:
        require_positive(self, "components", prefix="spectra.")


class Projection(nn.Module):
    """Maps raw values (..., C) to features (..., F): the first source's, then the second's. Nodata becomes the mean."""

    def __init__(self, bands: list[str], component_count: int) -> None:
        super().__init__()
        first_width = len(group_by_source(bands)[0])
        self.widths = (component_count or first_width, len(bands) - first_width)
        self.mean = nn.Buffer(torch.zeros(len(bands)))
        self.matrix = nn.Buffer(torch.zeros(len(bands), sum(self.widths)))
        self.shift = nn.Buffer(torch.zeros(sum(self.widths)))

    @classmethod
    def fit_to_pixels(cls, bands: list[str], pixels: Tensor, adjacent_pixels: Tensor, options: SpectraOptions) -> Self:
        """Return a projection fitted to the raw `pixels` (N, C). `adjacent_pixels` (N, C) give the noise estimate."""
        sources, mean = group_by_source(bands), pixels.double().nanmean(0).nan_to_num()
        first, order = sources[0], [index for indices in sources for index in indices]
        centred = (pixels - mean).nan_to_num(0, 0, 0)
        low, high = centred.aminmax(dim=0)
        span = high - low if options.scaling == "minmax" else centred.std(0, correction=0)
        span = torch.where(span > 0, span, 1)
        matrix, shift = torch.diag(1 / span)[:, order], (-low / span)[order] * (options.scaling == "minmax")
        if options.components:
            noise = (pixels - adjacent_pixels).nan_to_num(0, 0, 0) / span
            axes = _fit_principal_axes((centred / span)[:, first], noise[:, first], options)
            matrix = torch.cat([matrix[:, : len(first)] @ axes, matrix[:, len(first) :]], 1)
            shift = torch.cat([shift.new_zeros(axes.shape[1]), shift[len(first) :]])
        projection = cls(bands, axes.shape[1] if options.components else 0)
        projection.load_state_dict({"mean": mean, "matrix": matrix, "shift": shift})
        return projection

    def forward(self, raw: Tensor) -> Tensor:
        with torch.autocast(raw.device.type, enabled=False):  # bfloat16 would lose the small components
            return (raw.float() - self.mean).nan_to_num(0, 0, 0) @ self.matrix + self.shift


def _fit_principal_axes(centred: Tensor, noise: Tensor, options: SpectraOptions) -> Tensor:
    basis = torch.eye(centred.shape[1], dtype=centred.dtype)
    if options.noise_adjusted:
        _, axes, whitening_scales = _decompose_covariance(noise)
        basis = axes * whitening_scales
    variances, axes, whitening_scales = _decompose_covariance(centred @ basis)
    requested = options.components or 0
    count = int(requested) if requested >= 1 else int((variances.cumsum(0) < requested * variances.sum()).sum()) + 1
    return (basis @ axes * (whitening_scales if options.whiten else 1))[:, :count]


def _decompose_covariance(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the variances of `values` (N, C) in descending order, their axes, and the scales that whiten them."""
    variances, axes = (tensor.flip(-1) for tensor in torch.linalg.eigh(values.T @ values / len(values)))
    variances, signs = variances.clamp(min=0), axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    # LAPACK's signs are arbitrary. The regularisation limits the gain of the axes without variance.
    return variances, axes * signs, (variances + 1e-5 * variances[0] + 1e-12).rsqrt()
