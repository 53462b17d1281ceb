"""Supervised losses. None is NaN when nothing is labelled, and none synchronises with the host."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.errors import require, require_fraction, require_positive
from finetune.data.class_schema import compute_inverse_frequency_weights


@dataclass(kw_only=True)
class LossOptions:
    """The loss."""

    smoothing: float = 0.0
    """Label smoothing."""
    class_weights: float = 0.0
    """Weight each class by its inverse frequency to this power: 0 for equal weights, 1 for fully balanced."""
    focal_gamma: float = 0.0
    """The exponent of the focal loss. Above 0, easy samples have less weight; 2 is typical."""
    dice: float = 0.0
    """The weight of the Dice loss, from 0 to 1, for segmentation."""
    context: float = 0.0
    """The weight of a penalty on a dense model's context features, which limits them to where spectra are ambiguous."""
    pixels: float = 1.0
    """The fraction of each window that the pixel branch is trained on, labelled pixels first. Less is faster."""

    def __post_init__(self) -> None:
        require_fraction(self, "smoothing", "class_weights", "dice", "pixels", prefix="loss.")
        require_positive(self, "pixels", prefix="loss.")
        require(min(self.focal_gamma, self.context) >= 0, "--loss.focal-gamma and --loss.context must not be negative.")


class ClassLoss(nn.Module):
    """Cross-entropy of logits (B, K). Targets are (B, K) probabilities, since MixUp blends them.

    Subclasses implement the losses of other targets. `class_counts` (K,) are the training labels of each class, and
    `target_std` is the standard deviation of continuous targets.
    """

    weights: Tensor

    def __init__(self, options: LossOptions, class_counts: np.ndarray, target_std: float = 1.0) -> None:
        super().__init__()
        self.options, self.target_std = options, target_std
        weights = compute_inverse_frequency_weights(class_counts, options.class_weights)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._compute_cross_entropy(outputs.float().log_softmax(1), targets).mean()

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor, temperature: float) -> Tensor:
        student, teacher = ((logits.float() / temperature).log_softmax(1) for logits in (outputs, teacher_outputs))
        return temperature**2 * F.kl_div(student, teacher, reduction="none", log_target=True).sum(1).mean()

    def _compute_cross_entropy(self, log_probabilities: Tensor, targets: Tensor) -> Tensor:
        """Reduce (B, K, ...) to (B, ...)."""
        terms = log_probabilities
        if self.options.focal_gamma:
            terms = terms * self._compute_focal_weights(terms.exp())
        log_likelihood = (targets * terms).sum(1)
        if self.options.smoothing:
            log_likelihood = torch.lerp(log_likelihood, log_probabilities.mean(1), self.options.smoothing)
        return -log_likelihood * (targets * self.weights.view(-1, *[1] * (targets.ndim - 2))).sum(1)

    def _compute_focal_weights(self, target_probabilities: Tensor) -> Tensor:
        return (1 - target_probabilities).clamp(min=1e-6) ** self.options.focal_gamma


class MultilabelLoss(ClassLoss):
    """Binary cross-entropy of each of the logits (B, K)."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        smoothed = torch.lerp(targets, torch.full_like(targets, 0.5), self.options.smoothing)
        losses = F.binary_cross_entropy_with_logits(
            outputs.float(), smoothed, pos_weight=self.weights, reduction="none"
        )
        return (losses * self._compute_focal_weights(1 - (outputs.float().sigmoid() - targets).abs())).mean()

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor, temperature: float) -> Tensor:
        student, teacher = outputs.float() / temperature, teacher_outputs.float() / temperature
        return temperature**2 * F.binary_cross_entropy_with_logits(student, teacher.sigmoid())


class SegmentationLoss(ClassLoss):
    """Cross-entropy and Dice loss of logits (B, K, H, W). Targets are class indices, negative where unlabelled."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        log_probabilities, mask = outputs.float().log_softmax(1), (targets >= 0).float()
        one_hot = torch.zeros_like(log_probabilities).scatter_(1, targets.clamp(min=0)[:, None], 1)
        loss = average_per_image(self._compute_cross_entropy(log_probabilities, one_hot), mask)
        if not self.options.dice:
            return loss
        probabilities, one_hot = log_probabilities.exp() * mask[:, None], one_hot * mask[:, None]
        areas = one_hot.sum((2, 3))
        dice = 1 - (2 * (probabilities * one_hot).sum((2, 3)) + 1) / (probabilities.sum((2, 3)) + areas + 1)
        return torch.lerp(loss, average_per_image(dice, (areas > 0).float()), self.options.dice)


class RegressionLoss(ClassLoss):
    """Huber loss of values (B, 1, H, W), in units of `target_std`. Targets are NaN where unlabelled."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = (outputs[:, 0] - targets.nan_to_num(0, 0, 0)) / self.target_std
        losses = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")
        return average_per_image(losses, targets.isfinite().float())

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor, temperature: float) -> Tensor:
        return self(outputs, teacher_outputs[:, 0])


def average_per_image(losses: Tensor, weights: Tensor) -> Tensor:
    """Weight images equally whatever their label counts, so that the loss is independent of the number of ranks."""
    return ((losses * weights).flatten(1).sum(1) / weights.flatten(1).sum(1).clamp(min=1)).mean()
