"""The supervised losses, against torch's implementations and their formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from finetune.losses import ClassLoss, LossOptions, MultilabelLoss, RegressionLoss, SegmentationLoss

CLASS_COUNTS = np.array([1, 1, 4])


@pytest.mark.parametrize("option_name", ["smoothing", "focal_gamma", "class_weights"])
def test_segmentation_loss_matches_formula(option_name):
    logits, labels = torch.randn(1, 3, 4, 4), torch.randint(-1, 3, (1, 4, 4))
    losses = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")[labels >= 0]
    expected = {
        "smoothing": F.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=1.0),
        "focal_gamma": ((1 - (-losses).exp()) * losses).mean(),
        "class_weights": (losses * torch.tensor([2, 2, 0.5])[labels[labels >= 0]]).mean(),
    }
    loss = SegmentationLoss(LossOptions(**{option_name: 1.0}), CLASS_COUNTS)
    assert_close(loss(logits, labels), expected[option_name])


def test_dice_loss_is_zero_for_perfect_logits_and_without_labels():
    logits, labels = torch.randn(1, 3, 4, 4), torch.randint(-1, 3, (1, 4, 4))
    loss = SegmentationLoss(LossOptions(dice=1.0), CLASS_COUNTS)
    perfect_logits = 50 * (labels[:, None] == torch.arange(3)[:, None, None]).float()
    assert loss(perfect_logits, labels) < 1e-6 < loss(logits, labels)
    assert loss(logits, torch.full_like(labels, -1)) == 0


def test_chip_losses_match_torch():
    logits, targets = torch.randn(5, 3), torch.rand(5, 3).softmax(1)
    assert_close(ClassLoss(LossOptions(), CLASS_COUNTS)(logits, targets), F.cross_entropy(logits, targets))
    expected = F.binary_cross_entropy_with_logits(logits, targets)
    assert_close(MultilabelLoss(LossOptions(), CLASS_COUNTS)(logits, targets), expected)


def test_regression_loss_is_standardised_and_skips_unlabelled_pixels():
    loss, targets = RegressionLoss(LossOptions(), np.array([2]), 10.0), torch.tensor([[[5.0, torch.nan, 30.0]]])
    assert loss(torch.zeros(1, 1, 1, 3), targets) == pytest.approx((0.5 * 0.5**2 + 2.5) / 2)


@pytest.mark.parametrize("loss_class", [ClassLoss, MultilabelLoss, SegmentationLoss, RegressionLoss])
def test_distillation_loss_is_minimal_at_teacher_outputs(loss_class):
    loss, teacher_outputs = loss_class(LossOptions(), CLASS_COUNTS), torch.randn(2, 3, 4, 4)
    outputs = teacher_outputs.clone().requires_grad_()
    minimum = loss.compute_distillation_loss(outputs, teacher_outputs, 2.0)
    assert torch.autograd.grad(minimum, outputs)[0].abs().max() < 1e-6
    assert loss.compute_distillation_loss(-teacher_outputs, teacher_outputs, 2.0) > minimum
