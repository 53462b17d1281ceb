"""Kernel ridge regression on a pixel's own spectrum, blended into a network's prediction where context misleads it.

Shapes: N training pixels, C bands, F context features, K classes.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_SUPPORT_COUNT = 2_000
_SPECTRAL_RIDGE, _CONTEXT_RIDGE = 0.01, 0.1
_FOLD_COUNT, _WEIGHTS = 4, (0.0, 0.25, 0.5, 0.75, 1.0)
_MIN_ACCURACY_GAIN = 0.01  # a smaller gain on the held-out pixels is noise, and does not justify slower prediction
_MIN_PROBABILITY = 1e-6


class SpectralBlend(nn.Module):
    """An RBF kernel on standardised spectra, with the weight of its scores in the blend."""

    def __init__(self, support_count: int, band_count: int, class_count: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.zeros(band_count)), nn.Buffer(torch.ones(band_count))
        self.support = nn.Buffer(torch.zeros(support_count, band_count))
        self.coefficients = nn.Buffer(torch.zeros(support_count, class_count))
        self.weight = nn.Buffer(torch.zeros(()))

    @classmethod
    def fit_to_pixels(cls, spectra: Tensor, context: Tensor, targets: Tensor, block_ids: Tensor) -> Self | None:
        """Return the blend that is most accurate on held-out blocks, or None if that is the network alone.

        The network has been trained on every block. So a second kernel, on its `context` features (N, F), is refitted
        in its place. `spectra` (N, C) are raw, `targets` (N, K) are one-hot, and `block_ids` (N,) define the folds.
        """
        folds = block_ids.unique(return_inverse=True)[1] % _FOLD_COUNT
        if not folds.any():
            return None
        support, mean, std = _standardize_features(spectra)
        context, targets = _standardize_features(context)[0], targets.double()
        spectral_kernel = _compute_kernel(support, support)
        spectral_scores = _predict_folds(spectral_kernel, targets, folds, _SPECTRAL_RIDGE)
        context_scores = _predict_folds(_compute_kernel(context, context), targets, folds, _CONTEXT_RIDGE)
        predictions = torch.stack([context_scores.lerp(spectral_scores, weight).argmax(1) for weight in _WEIGHTS])
        accuracies = (predictions == targets.argmax(1)).double().mean(1)
        if accuracies.max() < accuracies[0] + _MIN_ACCURACY_GAIN:
            return None
        blend = cls(len(spectra), spectra.shape[1], targets.shape[1])
        state = {"mean": mean, "std": std, "support": support, "weight": torch.tensor(_WEIGHTS[accuracies.argmax()])}
        blend.load_state_dict(state | {"coefficients": _solve_ridge(spectral_kernel, targets, _SPECTRAL_RIDGE)})
        return blend

    def forward(self, raw: Tensor) -> Tensor:
        """Map `raw` (..., C) to scores (..., K), which approximate probabilities. Nodata becomes the mean."""
        with torch.autocast(raw.device.type, enabled=False):  # the coefficients are large, and mostly cancel
            spectra = ((raw.float() - self.mean) / self.std).nan_to_num(0, 0, 0)
            return _compute_kernel(spectra, self.support) @ self.coefficients

    def blend_logits(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Return the log-probabilities of the blend of a network's `logits` (B, K) and this module's `scores`."""
        return logits.float().softmax(1).lerp(scores.float(), self.weight).clamp(min=_MIN_PROBABILITY).log()


def _standardize_features(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `features` (N, C) standardised in float64 with 0 for nodata, and their mean and standard deviation."""
    mean = features.double().nanmean(0).nan_to_num()
    centred = (features - mean).nan_to_num(0, 0, 0)
    std = centred.std(0, correction=0)
    std = torch.where(std > 0, std, 1)
    return centred / std, mean, std


def _compute_kernel(queries: Tensor, support: Tensor) -> Tensor:
    squared_distances = queries.square().sum(-1, keepdim=True) + support.square().sum(1) - 2 * queries @ support.T
    return (squared_distances / -support.shape[1]).exp()


def _solve_ridge(kernel: Tensor, targets: Tensor, ridge: float) -> Tensor:
    return torch.linalg.solve(kernel + ridge * torch.eye(len(kernel)), targets)


def _predict_folds(kernel: Tensor, targets: Tensor, folds: Tensor, ridge: float) -> Tensor:
    """Return each pixel's scores (N, K) from a fit to the other folds."""
    scores = torch.empty_like(targets)
    for is_held_out in F.one_hot(folds).T.bool():
        columns = kernel[:, ~is_held_out]
        scores[is_held_out] = columns[is_held_out] @ _solve_ridge(columns[~is_held_out], targets[~is_held_out], ridge)
    return scores
