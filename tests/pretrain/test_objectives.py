"""The terms of the pretraining loss, Muon, and the embeddings of the ablations."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import bimim
from bimim.training.optimizer import Muon
from helpers.imagery import write_raster
from pretrain.objectives import (
    compute_texture_loss,
    compute_texture_targets,
    compute_two_view_loss,
    count_texture_targets,
)


def test_two_view_loss_equals_infonce_for_any_sample_range():
    views = F.normalize(torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0)), dim=2)
    expected = torch.zeros(2, 5)
    for view in range(2):
        for index in range(5):
            similarities = (views @ views[view, index] / 0.2).exp()
            expected[view, index] = -(
                similarities[1 - view, index] / (similarities.sum() - similarities[view, index])
            ).log()
    for sample_range in (range(5), range(1, 3)):
        torch.testing.assert_close(
            compute_two_view_loss(views[:, sample_range], views, sample_range, 0.2), expected[:, sample_range].mean()
        )


def test_texture_targets_measure_contrast_and_anisotropy_and_skip_nodata():
    noise = 0.2 * torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0))
    images = torch.stack([torch.zeros(3, 16, 16), noise, noise[:1, :1].expand(3, 16, 16)])
    targets = compute_texture_targets(images)
    assert targets.shape == (3, count_texture_targets(3), 2, 2)
    (smooth, textured, _), (_, random, striped) = targets[:, 0], targets[:, 8]
    assert textured.min() > smooth.max() + 3 and striped.min() > 1.9 > 0 > random.max()
    prediction, valid_mask = targets.permute(0, 2, 3, 1).clone(), torch.ones_like(images, dtype=torch.bool)
    prediction[:, 0, 1] += 4
    assert compute_texture_loss(prediction, images, valid_mask) == pytest.approx(1)
    valid_mask[:, 2, 0, 15] = False
    assert compute_texture_loss(prediction, images, valid_mask) == 0


def test_muon_matches_torch_muon():
    start = torch.randn(2, 24, 8)
    actual, expected = ([matrix.clone().requires_grad_() for matrix in start] for _ in range(2))
    muon = Muon([{"params": actual, "lr": torch.tensor(0.1), "weight_decay": 0.05}], 0.9, torch.float32)
    muon.found_inf, muon.grad_scale = torch.zeros(()), None
    reference = torch.optim.Muon(expected, 0.1, 0.05, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for first, second in zip(actual, expected, strict=True):
            first.grad = second.grad = torch.randn(24, 8)
        muon.step()
        reference.step()
    assert (torch.stack(actual) - torch.stack(expected)).norm() < 0.03 * (torch.stack(expected) - start).norm()


def test_start_teacher_limits_drift_of_timm_weights(run_cli, pretrain_arguments, tmp_path):
    source = timm.create_model("vit_tiny_patch16_224")
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    start = ["--init", "timm:vit_tiny_patch16_224", "--model.timm.weights", tmp_path / "weights.safetensors"]
    drift = {}
    for name, options in {"distilled": [], "unconstrained": ["--public.lr", "null", "--public.distil", 0]}.items():
        run_cli(*pretrain_arguments, *start, *options, "--steps", 3, "--out", tmp_path / name)
        encoder = bimim.from_pretrained(tmp_path / name)
        drift[name] = (encoder.blocks[5].mlp.fc1.weight - source.blocks[5].mlp.fc1.weight).abs().max()
        assert ("distillation" in (tmp_path / name / "model/README.md").read_text()) == (name == "distilled")
    run_cli(
        *pretrain_arguments,
        "--init",
        tmp_path / "distilled",
        "--public.teacher=start",
        "--steps",
        1,
        "--out",
        tmp_path / "continued",
    )
    assert "distillation" in (tmp_path / "continued/model/README.md").read_text()
    assert drift["distilled"] < 2e-4 < 2e-3 < drift["unconstrained"]
    assert bimim.from_pretrained(tmp_path / "distilled").patch_embed.band_gain[-1].abs().mean() > 0.01  # SWIR is learnt


@pytest.mark.parametrize("kind", ["stacked", "grouped", "unshared"])
def test_ablation_embedding_is_pretrained_and_finetuned(
    run_cli, pretrain_arguments, finetune_arguments, classifier_directory, tmp_path, kind
):
    run_cli(
        *pretrain_arguments,
        "--model.embedding",
        kind,
        "--mask.kind",
        "alternating",
        "--steps",
        2,
        "--out",
        tmp_path / "a",
    )
    arguments = [*finetune_arguments, "--init", tmp_path / "a", "--data", classifier_directory / "data"]
    run_cli(*arguments, "--out", tmp_path / "b")
    assert bimim.from_pretrained(tmp_path / "b").encoder.config.embedding == kind
    assert "tied to its bands" in run_cli.run_expecting_error(*arguments, "--bands", "rgb", "--out", tmp_path / "c")


def test_statistics_are_recomputed_after_distribution_shift(run_cli, finetune_arguments, pretrained_run, tmp_path):
    input_spec = bimim.from_pretrained(pretrained_run).config.input
    mean, std = (np.array(values)[:, None, None] for values in (input_spec.mean, input_spec.std))
    for name, shift in (("near", 0.5), ("far", 3)):
        for index in range(12):
            pixels = mean + std * (shift + np.random.default_rng(index).normal(0, 0.01, (10, 32, 32)))
            write_raster(
                tmp_path / f"{name}/{index % 2}/{index}.tif",
                pixels.astype("float32"),
                input_spec.bands,
                west=1000 * index,
            )

    def finetune_and_read_means(data, *options):
        run_cli(
            *finetune_arguments,
            "--data",
            tmp_path / data,
            "--offset",
            0,
            *options,
            "--out",
            out := tmp_path / f"run-{data}{len(options)}",
        )
        return bimim.from_pretrained(out).encoder.config.input.mean

    assert (
        finetune_and_read_means("near")
        == finetune_and_read_means("far", "--model.statistics", "model")
        == input_spec.mean
    )
    assert finetune_and_read_means("far") == pytest.approx((mean + 3 * std).ravel(), rel=0.01)
