"""Pretraining with a timm teacher, and band dropout."""

import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

import bimim
from bimim.models.autoencoder import MaskedAutoencoder, MaskOptions
from bimim.models.embeddings import MaskedImage
from bimim.pretrained.band_transfer import transfer_bands
from helpers.imagery import read_json
from helpers.runs import assert_same_weights
from pretrain.objectives import sample_feature_map
from pretrain.teacher import TimmTeacher
from shards.loader import ShardLoader
from shards.transforms import CropOptions, apply_random_symmetry, build_box_grid


def test_cached_teacher_runs_once_per_chip_and_trains_like_the_online_one(
    run_cli, build_job_arguments, tmp_path, monkeypatch
):
    calls, forward = [], TimmTeacher.forward
    monkeypatch.setattr(TimmTeacher, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    arguments = build_job_arguments("pretrain-distilled", "--batch-size", 16, "--save-every", 6)
    assert "cached" in run_cli(*arguments, "--out", tmp_path / "cached") and len(calls) == 4  # two epochs of 64 chips
    assert (
        "in each step" in run_cli(*arguments, "--public.cache-gb", 0, "--out", tmp_path / "online") and len(calls) == 12
    )
    assert_same_weights(tmp_path / "cached", tmp_path / "online")
    shutil.copytree(tmp_path / "cached", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-8", "model"))
    assert "step-6" in run_cli(*arguments, "--out", tmp_path / "resumed")
    assert_same_weights(tmp_path / "cached", tmp_path / "resumed")
    assert read_json(tmp_path / "cached/model/config.json")["provenance"]["pretraining"]["teacher"] == "timm:test_vit"


@pytest.mark.parametrize(("name", "dense_shape"), [("test_vit", (64, 4, 4)), ("test_resnet", (96, 2, 2))])
def test_teacher_features_are_standardised(shard_directory, tmp_path, name, dense_shape):
    save_file(timm.create_model(name).state_dict(), tmp_path / "weights.safetensors")
    loader = ShardLoader([str(shard_directory)], None, 32)
    teacher = TimmTeacher(f"timm:{name}", str(tmp_path / "weights.safetensors"), loader.input_spec, 64, "fp32")
    teacher.fit_statistics([batch := loader.read_batch(0, range(32))])
    pooled, dense = teacher.split_features(teacher(batch))
    assert dense.shape[1:] == dense_shape and pooled.mean(0).abs().max() < 0.02
    assert dense.mean((0, 2, 3)).abs().max() < 0.02 and dense.std((0, 2, 3)).max() == pytest.approx(1, abs=0.02)


def test_dense_targets_follow_crops_and_flips():
    features, sizes = torch.arange(64.0).view(1, 1, 8, 8), torch.tensor([[64.0, 64.0]])
    grid = build_box_grid(torch.tensor([[16.0, 8.0]]), torch.tensor([[32.0, 32.0]]), (32, 32))
    flipped = apply_random_symmetry(grid, CropOptions(), torch.tensor([[0.0, 1.0, 1.0]]))
    expected = features[0, 0, 2:6, 1:5]
    torch.testing.assert_close(sample_feature_map(features, sizes, grid, 8)[0, ..., 0], expected)
    torch.testing.assert_close(sample_feature_map(features, sizes, flipped, 8)[0, ..., 0], expected.flip(0))


def test_dropped_bands_give_the_tokens_of_a_model_loaded_without_them():
    encoder, raw, band_indices = bimim.create_model("vit_nano"), 3000 * torch.rand(2, 10, 16, 16), [0, 1, 2, 6]
    is_present = torch.zeros(2, 10, dtype=torch.bool).index_fill(1, torch.tensor(band_indices), True)
    image = MaskedImage(
        encoder.patch_embed.normalise(raw), is_present[..., None, None].expand(-1, -1, 2, 2), is_present
    )
    smaller = transfer_bands(encoder, [encoder.bands[index] for index in band_indices])
    torch.testing.assert_close(
        encoder.compute_tokens(image), smaller.compute_tokens(raw[:, band_indices]), atol=1e-4, rtol=1e-4
    )
    masks = MaskedAutoencoder(encoder, MaskOptions(drop_bands=0.5)).masks
    is_present = masks.select_present_bands(torch.rand(2000, 12))
    assert is_present[:, :3].all() and 0.5 < is_present.all(1).float().mean() < 0.6 and (is_present.sum(1) == 3).any()


def test_teacher_errors_name_the_flag(run_cli, build_job_arguments):
    assert "--public.teacher start" in run_cli.run_expecting_error(
        *build_job_arguments("pretrain-distilled", "--bands", "B08,B11")
    )
    assert "--public.teacher-weights" in run_cli.run_expecting_error(
        *build_job_arguments("pretrain", "--public.teacher=timm:absent")
    )
    assert "timm:<name>" in run_cli.run_expecting_error(*build_job_arguments("pretrain", "--public.teacher=dinov2"))
