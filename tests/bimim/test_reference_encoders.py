"""Features of public checkpoints against their reference implementations, on one real chip.

`make test-peers` installs TorchGeo and TerraTorch. `BIMIM_SATMAE_SOURCE` names a checkout of SatMAE's repository. The
weights are random, and are saved by the reference's classes. Those of timm are real if they are in the cache.
"""

import os
from argparse import Namespace
from importlib import import_module

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from huggingface_hub import constants, try_to_load_from_cache

import bimim
from bimim.bands import DEFAULT_BANDS, PRESETS
from bimim.pretrained.catalog import CHECKPOINTS

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def read_chip(sample_directory):
    """Return a function from bands to raw values (1, C, size, size)."""
    path = min((sample_directory / "eurosat_ms/Industrial").glob("*.tif"))

    def read_values(bands, size=224):
        values = torch.from_numpy(bimim.read_image(path, bands=bands, file_bands="eurosat").values)
        return F.interpolate(values[None], size, mode="bilinear").round()

    return read_values


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def perturb_weights(model):
    """Move every parameter and batch norm statistic off its initial value, so that a misplaced one has an effect."""
    statistics = [buffer for name, buffer in model.named_buffers() if ".running_" in name]
    for tensor in (*model.parameters(), *statistics):
        tensor += (0.1 if tensor.ndim == 1 else 0.01) * torch.randn_like(tensor)
    return model.eval()


def load_checkpoint(name, content, directory, bands):
    torch.save(content, directory / "weights.pth")
    encoder = bimim.from_pretrained(f"{name}:{directory}/weights.pth", bands)
    (directory / "weights.pth").unlink()
    return encoder


def assert_same_features(actual, expected):
    print(f"largest difference {(actual - expected).abs().max():.1e}, standard deviation {expected.std():.2f}")
    assert expected.std() > 100 * TOLERANCE
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


def standardize_bands(raw, mean, std):
    return (raw - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2.lvd142m", "resnet18.a1_in1k", "convnext_atto.d2_in1k"])
def test_timm_with_real_weights(read_chip, monkeypatch, name):
    if not isinstance(try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str):
        pytest.skip(f"timm/{name} is not in the cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    reference = timm.create_model(name, True, num_classes=0, img_size=224 if "vit" in name else None).eval()
    raw, config = read_chip(DEFAULT_BANDS), reference.pretrained_cfg
    expected = reference(standardize_bands(raw[:, [2, 1, 0]] / 2750, config["mean"], config["std"]))
    actual = bimim.from_pretrained(f"timm:{name}", DEFAULT_BANDS)(raw)
    assert_same_features(actual[:, -expected.shape[1] :], expected)


def test_catalog_has_the_files_that_torchgeo_pins():
    models = pytest.importorskip("torchgeo.models")
    enums = [value for name, value in vars(models).items() if name.endswith("_Weights")]
    weights_by_file = {weights.url.partition(".co/")[2]: weights for enum in enums for weights in enum if weights.url}
    for checkpoint in CHECKPOINTS.values():
        if checkpoint.family in ("ssl4eo", "softcon", "dofa"):
            weights = weights_by_file[f"{checkpoint.repository}/resolve/{checkpoint.revision}/{checkpoint.file_name}"]
            assert weights.meta["model"].replace("dofa", "vit") == checkpoint.architecture


@pytest.mark.parametrize(
    ("name", "weights_name"),
    [
        ("ssl4eo-moco-small", "ViTSmall16_Weights.SENTINEL2_ALL_MOCO"),
        ("ssl4eo-dino-small", "ViTSmall16_Weights.SENTINEL2_ALL_DINO"),
        ("ssl4eo-mae-small", "ViTSmall16_Weights.SENTINEL2_ALL_MAE"),
        ("ssl4eo-moco-resnet18", "ResNet18_Weights.SENTINEL2_ALL_MOCO"),
    ],
)
def test_ssl4eo_equals_torchgeo(read_chip, tmp_path, name, weights_name):
    models, (enum_name, member) = pytest.importorskip("torchgeo.models"), weights_name.split(".")
    weights = getattr(models, enum_name)[member]
    reference = perturb_weights(getattr(models, weights.meta["model"])(in_chans=13, num_classes=0))
    encoder = load_checkpoint(name, reference.state_dict(), tmp_path, "eurosat")
    images = weights.transforms(read_chip(PRESETS["s2-l1c"], 256))  # which crops the central 224 px
    expected = reference(torch.as_tensor(images))
    actual = encoder(read_chip(PRESETS["eurosat"], 256)[..., 16:-16, 16:-16])
    assert_same_features(actual[:, -expected.shape[1] :], expected)


def test_softcon_equals_torchgeo_with_the_publishers_normalisation(read_chip, tmp_path):
    models, statistics = pytest.importorskip("torchgeo.models"), pytest.importorskip("torchgeo.models.resnet")
    reference = perturb_weights(models.vit_small_patch14_dinov2(in_chans=13, img_size=224))
    encoder, raw = load_checkpoint("softcon-small", reference.state_dict(), tmp_path, None), read_chip("s2-l1c")
    scores = standardize_bands(
        raw.double(), *(np.array(values) for values in (statistics._mean_s2, statistics._std_s2))
    )
    images = ((scores + 2) / 4 * 255).clamp(0, 255).byte() / 255
    assert_same_features(encoder.compute_tokens(raw), reference.forward_features(images))


def test_dofa_equals_torchgeo(read_chip, tmp_path):
    reference = perturb_weights(pytest.importorskip("torchgeo.models").dofa_base_patch16_224())
    reference.fc_norm.reset_parameters()
    state = {key: value for key, value in reference.state_dict().items() if not key.startswith(("fc_norm", "head"))}
    encoder, raw = (
        load_checkpoint("dofa-base", state, tmp_path, "B04,B03,B02,B08,B12"),
        read_chip("B04,B03,B02,B08,B12"),
    )
    images = standardize_bands(raw, [1363.5, 1314.9, 1390.8, 2299.9, 1524.1], [1138.8, 875.1, 850.3, 1248.4, 1136.5])
    assert_same_features(encoder(raw)[:, :768], reference.forward_features(images, [0.665, 0.56, 0.49, 0.842, 2.19]))


def test_prithvi_equals_terratorch(read_chip, tmp_path):
    prithvi = pytest.importorskip("terratorch.models.backbones.prithvi_vit")
    autoencoder = perturb_weights(prithvi.prithvi_eo_v2_tiny_tl(encoder_only=False, num_frames=4))
    torch.save(autoencoder.state_dict(), path := tmp_path / CHECKPOINTS["prithvi-v2-tiny-tl"].file_name)
    reference = prithvi.prithvi_eo_v2_tiny_tl(pretrained=True, ckpt_path=path).eval()
    images = standardize_bands(read_chip("B02,B03,B04,B8A,B11,B12"), prithvi.PRITHVI_V2_MEAN, prithvi.PRITHVI_V2_STD)
    actual = bimim.from_pretrained(path, DEFAULT_BANDS).compute_tokens(read_chip(DEFAULT_BANDS))
    assert_same_features(actual, reference(images)[-1])


@pytest.mark.parametrize(("size", "level"), [("tiny", "l1c"), ("small", "l2a")])
def test_terramind_equals_terratorch(read_chip, tmp_path, size, level):
    terramind = pytest.importorskip("terratorch.models.backbones.terramind.model.terramind_register")
    reference = perturb_weights(getattr(terramind, f"terramind_v1_{size}")(modalities=["S2L1C", "S2L2A", "S1GRD"]))
    encoder = load_checkpoint(f"terramind-{size}", reference.state_dict(), tmp_path, f"s2-{level}")
    raw, key = read_chip(f"s2-{level}"), f"untok_sen2{level}@224"
    images = standardize_bands(raw, terramind.v1_pretraining_mean[key], terramind.v1_pretraining_std[key])
    assert_same_features(encoder.compute_tokens(raw), reference({f"S2{level.upper()}": images})[-1])


def test_satmae_equals_the_publishers_code(read_chip, tmp_path, monkeypatch):
    if "BIMIM_SATMAE_SOURCE" not in os.environ:
        pytest.skip("BIMIM_SATMAE_SOURCE is not set to a checkout of SatMAE")
    monkeypatch.syspath_prepend(os.environ["BIMIM_SATMAE_SOURCE"])
    monkeypatch.setattr(np, "float", float, raising=False)  # the code predates NumPy 1.24 and timm 0.4
    pretraining, datasets = import_module("models_mae_group_channels"), import_module("util.datasets")
    block_class = pretraining.Block
    monkeypatch.setattr(pretraining, "Block", lambda *values, qk_scale, **options: block_class(*values, **options))
    sizes = {"img_size": 96, "patch_size": 8, "in_chans": 10}
    state = perturb_weights(pretraining.mae_vit_base_patch16(**sizes)).state_dict()
    reference = import_module("models_vit_group_channels").vit_base_patch16(**sizes, num_classes=0).eval()
    assert reference.load_state_dict(state, strict=False).missing_keys == ["channel_cls_embed"]
    encoder = load_checkpoint("satmae-base", {"model": state, "args": Namespace(lr=1e-3)}, tmp_path, "s2-l1c")
    raw, dataset = read_chip("s2-l1c", 96), datasets.SentinelIndividualImageDataset
    pixels = datasets.SentinelNormalize(dataset.mean, dataset.std)(raw[0].permute(1, 2, 0).numpy())
    images = torch.from_numpy(np.delete(pixels, [0, 9, 10], 2)).permute(2, 0, 1)[None] / 255
    outputs = []
    reference.norm.register_forward_hook(lambda _, __, output: outputs.append(output))
    class_token = reference.forward_features(images)
    assert_same_features(encoder(raw), torch.cat([outputs[0][:, 1:].mean(1), class_token], 1))
