"""Embeddings, encoders and saved models."""

import os
import stat
import subprocess
import sys
from itertools import product

import pytest
import timm
import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import load_file, save_file

import bimim
from benchmarks.steps import count_multiply_adds
from bimim.bands import DEFAULT_BANDS, parse_bands
from bimim.models.autoencoder import MaskedAutoencoder
from bimim.models.backbone import FeatureBackbone
from bimim.models.embeddings import MaskedImage


def make_raw_images(image_count=2, band_count=10, height=32, width=32):
    return 5000 * torch.rand(image_count, band_count, height, width, generator=torch.Generator().manual_seed(1))


def compute_reference_embedding(embedding, pixels, visible):
    """The unfolded form of the embedding, with an explicit token for every band."""
    patches = rearrange(pixels, "b c (h p) (w q) -> b h w c (p q)", p=8, q=8)
    projected = embedding.projection(patches)
    if projected.shape[-1] > len(embedding.mask_token):  # unshared: each band has separate rows
        projected = projected.unflatten(-1, embedding.band_code.shape).diagonal(dim1=-3, dim2=-2).mT
    projected = torch.where(visible.permute(0, 2, 3, 1)[..., None], projected, embedding.mask_token)
    codes = embedding.band_code
    if embedding.radar_code is not None:
        codes = torch.cat([codes[:-2], codes[-2:] + embedding.radar_code])
    tokens = fused = projected + codes
    inner_weights = torch.ones_like(tokens[..., 0]).split(1, -1)
    if embedding.group_size > 1:
        groups, inner_weights = tokens.split(embedding.group_size, -2), []
        for group in groups:
            padded = F.pad(group, (0, 0, 0, embedding.group_size - group.shape[-2]))
            inner_weights.append(
                embedding.group_out(embedding.group_in(padded.flatten(-2)))[..., : group.shape[-2]].softmax(-1)
            )
        fused = torch.stack(
            [(weight[..., None] * group).sum(-2) for weight, group in zip(inner_weights, groups, strict=True)], -2
        )
    hidden = F.gelu(embedding.fusion_hidden(F.gelu(embedding.fusion_in(fused.flatten(-2)))))
    group_weights = embedding.fusion_out(hidden).softmax(-1).split(1, -1)
    weights = torch.cat([first * second for first, second in zip(inner_weights, group_weights, strict=True)], -1)
    if embedding.band_gain is not None:
        tokens = embedding.band_gain * projected + codes
    return (weights[..., None] * tokens).sum(-2)


CUBE_AND_RADAR = [*(f"{400 + 10 * band}nm" for band in range(38)), "VV", "VH"]


@pytest.mark.parametrize(
    ("embedding_name", "bands"),
    [*product(["see", "see-gain"], [DEFAULT_BANDS, CUBE_AND_RADAR]), ("unshared", DEFAULT_BANDS)],
)
def test_folded_embedding_equals_reference_in_values_and_gradients(embedding_name, bands):
    embedding = bimim.create_model("nano", bands, embedding_name).patch_embed.double()
    assert embedding.group_size == {10: 1, 40: 7}[len(bands)]
    for weight in embedding.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    pixels = torch.randn(2, len(bands), 16, 24, dtype=torch.double, requires_grad=True)
    visible, output_gradient = torch.rand(2, len(bands), 2, 3) < 0.5, torch.randn(2, 2, 3, 96, dtype=torch.double)
    results = []
    for tokens in (embedding(MaskedImage(pixels, visible)), compute_reference_embedding(embedding, pixels, visible)):
        results.append(
            [tokens, *torch.autograd.grad((tokens * output_gradient).sum(), [pixels, *embedding.parameters()])]
        )
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-11)


def test_vit_base_has_reference_parameter_count_and_cost():
    with torch.device("meta"):
        encoder = bimim.create_model("vit_base", embedding="see")
        model, image = MaskedAutoencoder(encoder), torch.zeros(1, 10, 96, 96)
        visible = torch.ones(1, 10, 12, 12, dtype=torch.bool)
        # Folding is done once for each batch, so the cost of an image is the difference between two batch sizes.
        folded_cost = count_multiply_adds(lambda: encoder(image.expand(2, -1, -1, -1))) - count_multiply_adds(
            lambda: encoder(image)
        )
    reference_cost = count_multiply_adds(
        lambda: encoder.blocks(compute_reference_embedding(encoder.patch_embed, image, visible).flatten(1, 2))
    )
    assert sum(weight.numel() for weight in encoder.parameters()) == pytest.approx(91.8e6, abs=0.1e6)
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(92.3e6, abs=0.1e6)
    assert reference_cost == pytest.approx(13.6e9, abs=0.05e9)
    assert folded_cost < 12.8e9


@pytest.mark.parametrize("name", bimim.list_models())
def test_every_size_builds(name):
    with torch.device("meta"):
        encoder = bimim.create_model(name)
        assert encoder(torch.zeros(1, 10, 96, 96)).shape == (1, encoder.num_features)
    assert isinstance(encoder, FeatureBackbone)


def test_normalization_clips_at_two_standard_deviations():
    normalise = bimim.create_model("nano", ["B02"], mean=[1000], std=[100]).patch_embed.normalise
    raw = torch.tensor([0, 800, 900, 1000, 1200, 60000], dtype=torch.uint16).view(1, 1, 1, 6)
    assert normalise(raw).flatten().tolist() == [-1, -1, -0.5, 0, 1, 1]


@pytest.mark.parametrize("name", ["vit_nano", "swin_nano"])
@pytest.mark.parametrize("embedding_name", ["see", "see-gain"])
def test_saved_model_reloads_with_equal_outputs(name, embedding_name, tmp_path):
    model = bimim.create_model(name, "B4,b3,B8A", embedding_name, mean=[1, 2, 3], std=[900, 800, 700]).eval()
    model.save_pretrained(tmp_path)
    loaded, images = bimim.from_pretrained(tmp_path), make_raw_images(band_count=3, height=70, width=50)
    assert loaded.bands == ["B04", "B03", "B8A"]
    assert torch.equal(loaded.compute_feature_map(images), model.compute_feature_map(images))
    assert torch.equal(loaded(images), loaded(images))
    assert "| B8A | Sentinel-2 | 864.7 | reflectance x 10000 | 3 | 700 |" in (tmp_path / "README.md").read_text()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert len(modes) == 1


def test_feature_map_is_in_spatial_order():
    model, images = bimim.create_model("nano").eval(), make_raw_images(1, height=32, width=48)
    changed = images.clone()
    changed[..., 8:16, 32:40] = 0
    difference = (model.compute_feature_map(images) - model.compute_feature_map(changed)).norm(dim=-1)[0]
    assert difference.shape == (4, 6) and divmod(difference.argmax().item(), 6) == (1, 4)


def test_output_is_invariant_to_band_permutation(pretrained_run):
    order, images = [3, 9, 0, 7, 1, 8, 2, 6, 4, 5], make_raw_images()
    permuted = bimim.from_pretrained(pretrained_run, bands=[DEFAULT_BANDS[index] for index in order])
    torch.testing.assert_close(
        permuted(images[:, order]), bimim.from_pretrained(pretrained_run)(images), atol=1e-4, rtol=0
    )


def test_wrong_channel_count_is_rejected_with_both_counts():
    with pytest.raises(bimim.UserError, match=r"\(batch, 10, .*got \(2, 13,"):
        bimim.create_model("nano")(make_raw_images(band_count=13))


def test_loading_is_strict(tmp_path):
    bimim.create_model("nano").save_pretrained(tmp_path)
    tensors = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    del tensors["blocks.2.mlp.fc1.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(bimim.UserError, match="missing: blocks.2.mlp.fc1.bias"):
        bimim.from_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(bimim.UserError, match="Upgrade BIMIM"):
        bimim.from_pretrained(tmp_path)


def test_saving_does_not_overwrite_a_readme(tmp_path):
    (tmp_path / "README.md").write_text("user notes")
    with pytest.raises(bimim.UserError, match="another directory"):
        bimim.create_model("nano").save_pretrained(tmp_path)
    assert os.listdir(tmp_path) == ["README.md"]


@pytest.mark.parametrize(("name", "strides"), [("vit_nano", [8] * 4), ("swin_nano", [4, 8, 16, 32])])
def test_timm_builds_the_encoders(name, strides):
    images = make_raw_images(height=64, width=64)
    assert timm.create_model(f"bimim_{name}", num_classes=7)(images).shape == (2, 7)
    features = timm.create_model(f"bimim_{name}", features_only=True)
    assert features.feature_info.reduction() == strides
    assert [level.shape[1:] for level in features(images)] == [
        (channels, 64 // stride, 64 // stride)
        for channels, stride in zip(features.feature_info.channels(), strides, strict=True)
    ]
    with pytest.raises(bimim.UserError, match="s2-l1c"):
        timm.create_model(f"bimim_{name}", in_chans=13)


@pytest.mark.parametrize(
    "text", ["B02,B03,B8A", "b2 b3 b8a", " B2; B03 ;B08A,", "['B02', 'B03', 'B8A']", "Band 2,band_3\nB8a"]
)
def test_parse_bands_accepts_common_spellings_and_separators(text):
    assert parse_bands(text) == ["B02", "B03", "B8A"]


def test_loading_imports_no_training_or_raster_library(pretrained_run):
    script = f"""
import sys, bimim
assert "torch" not in sys.modules
bimim.from_pretrained({str(pretrained_run)!r})
import timm
assert timm.is_model("bimim_vit_base")
assert not {{"rasterio", "accelerate", "tensorboard", "matplotlib", "shards"}} & set(sys.modules)
import pretrain.run
assert "rasterio" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("shape", [(32, 48), (128, 72)])
def test_training_resamples_positions_as_inference_does(shape):
    encoder, images = bimim.create_model("vit_nano"), 3000 * torch.rand(2, 10, *shape)
    torch.testing.assert_close(
        encoder.train().compute_tokens(images), encoder.eval().compute_tokens(images), atol=1e-4, rtol=1e-4
    )
