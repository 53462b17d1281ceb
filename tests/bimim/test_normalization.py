"""The normalisation of raw values inside an encoder."""

import pytest
import torch

import bimim
from bimim.models.config import InputSpec
from bimim.pretrained.loading import initialize_encoder
from bimim.pretrained.options import ModelOptions

SPEC = InputSpec.create_nominal(["B02", "VV"])


def create_encoder(normalization):
    return initialize_encoder("random", ModelOptions(normalization=normalization), SPEC, 16).eval()


def normalize_values(normalization, reflectances, decibels):
    raw = torch.tensor([reflectances, decibels])[None, :, None]
    return create_encoder(normalization).patch_embed.normalise(raw)[0, :, 0]


def test_log_and_clip_agree_near_the_mean():
    values = [2490.0, 2500, 2510], [-16.0, -15, -14]
    assert torch.allclose(normalize_values("log", *values), normalize_values("clip", *values), atol=1e-5)


def test_log_separates_bright_values_and_stretches_dark_ones():
    values = [100.0, 200, 8000, 9000], [-30.0, -20, -10, 0]
    (log_optical, log_radar), (clipped_optical, clipped_radar) = (
        normalize_values(name, *values) for name in ("log", "clip")
    )
    assert log_optical.diff()[0] > 3 * clipped_optical.diff()[0]
    assert clipped_optical.diff()[2] == 0 < log_optical.diff()[2]
    assert torch.allclose(log_radar, clipped_radar, atol=1e-6)


def test_log_is_finite_for_negative_and_missing_values():
    normalized = normalize_values("log", [-9999.0, torch.nan, torch.inf], [torch.nan, -torch.inf, -15])
    assert -4 <= normalized[0, 0] < -1
    assert normalized.flatten()[1:].tolist() == [0] * 5


@pytest.mark.parametrize("normalization", ["clip", "log"])
def test_denormalization_and_contrast_invert_the_normalization(normalization):
    module = create_encoder(normalization).patch_embed.normalise
    raw = module.mean + module.span * torch.linspace(-0.6, 0.6, 9).view(1, 1, 3, 3)
    assert torch.allclose(module.denormalize_pixels(module(raw)), raw, rtol=1e-5)
    adjusted = module.adjust_contrast(raw, torch.tensor(0.1), torch.tensor(0.05))
    assert torch.allclose(module(adjusted), 1.1 * module(raw) + 0.05, atol=1e-5)


def test_saved_model_keeps_its_normalization(tmp_path):
    encoder, raw = create_encoder("log"), 9000 * torch.rand(1, 2, 16, 16)
    encoder.save_pretrained(tmp_path)
    assert torch.equal(bimim.from_pretrained(tmp_path)(raw), encoder(raw))
    assert bimim.from_pretrained(tmp_path, bands="B02").config.normalization == "log"
    with pytest.raises(bimim.UserError, match=r"--model\.normalization is clip, but .* has log"):
        initialize_encoder(str(tmp_path), ModelOptions(normalization="clip"), SPEC, 16)


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_run_does_not_resume_after_its_init_was_replaced(
    command, run_cli, shard_directory, classifier_directory, tmp_path
):
    data = shard_directory if command == "pretrain" else classifier_directory / "data"
    arguments = [command, "--data", data, "--init", tmp_path / "init", "--out", tmp_path / "run"]
    arguments += ["--image-size", 32, "--batch-size", 4]
    bimim.create_model("nano").save_pretrained(tmp_path / "init")
    run_cli(*arguments, "--steps", 1)
    bimim.create_model("nano", mean=[2400] * 10).save_pretrained(tmp_path / "init")
    assert "--init's statistics" in run_cli.run_expecting_error(*arguments, "--steps", 2)
