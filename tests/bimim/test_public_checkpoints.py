"""Public checkpoints and timm backbones as native encoders: their input, their files and their downloads."""

import hashlib
import json
import os
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants

import bimim
from bimim.bands import DEFAULT_BANDS, PRESETS, RAW, UNIT_REFLECTANCE
from bimim.models.backbone import FeatureBackbone
from bimim.models.config import InputSpec
from bimim.models.pyramid import Pyramid
from bimim.pretrained import checkpoint_files
from bimim.pretrained.catalog import CHECKPOINTS
from bimim.pretrained.channel_mapping import SENTINEL_2_SPECS
from bimim.pretrained.loading import initialize_encoder
from bimim.pretrained.options import ImportOptions, ModelOptions
from helpers.checkpoints import create_checkpoint, shrink_timm_models
from helpers.servers import FileHandler, serve_directory

FAMILY_NAMES = [
    *("ssl4eo-dino-small", "ssl4eo-moco-resnet18", "softcon-small", "dofa-base"),
    *("prithvi-v2-tiny-tl", "terramind-tiny", "satmae-base"),
]


@pytest.fixture(autouse=True)
def use_small_models(monkeypatch):
    shrink_timm_models(monkeypatch)
    with torch.no_grad():
        yield


@pytest.fixture
def write_checkpoint(tmp_path):
    """Return a function that writes a checkpoint's file, and returns the reference `NAME:FILE`."""

    def write_file(name, content=None):
        torch.save(create_checkpoint(name) if content is None else content, tmp_path / "weights.pth")
        return f"{name}:{tmp_path}/weights.pth"

    return write_file


def compute_channels(ref, spec, values, **options):
    """Return the network's input channels for one pixel with the raw `values`."""
    encoder = initialize_encoder(ref, ModelOptions(**options), spec, None)
    return encoder.patch_embed(torch.tensor(values, dtype=torch.float32)[None, :, None, None])[0, :, 0, 0].numpy()


@pytest.mark.parametrize(
    "name",
    [
        *("vit_small_patch14_reg4_dinov2", "vit_small_patch16_dinov3", "beit_base_patch16_224", "test_vit"),
        *("test_resnet", "test_convnext", "test_efficientnet", "test_mambaout"),
    ],
)
def test_timm_backbone_equals_timm_and_has_maps_at_any_size(tmp_path, name):
    source = timm.create_model(name, img_size=224 if name.startswith("vit") else None).eval()
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    options = ModelOptions(timm=ImportOptions(weights=str(tmp_path / "weights.pth")))
    spec = InputSpec.create_nominal(["blue", "green", "red"])
    size = 160 if name == "test_vit" else 224
    encoder = initialize_encoder(f"timm:{name}", options, spec, size).eval()
    raw, config = 255 * torch.rand(2, 3, size, size), source.pretrained_cfg
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    features = source.forward_features((raw.flip(1) / 255 - mean) / std)
    if features.ndim == 3:
        expected, actual = features[:, source.num_prefix_tokens :], encoder.compute_feature_map(raw).flatten(1, 2)
    else:
        expected, actual = source.forward_head(features, pre_logits=True), encoder(raw)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    raw, pyramid, stride = raw[..., :57, :90], Pyramid(encoder), encoder.config.stride
    assert isinstance(encoder, FeatureBackbone) and encoder(raw).shape == (2, encoder.pooled_feature_count)
    assert encoder.compute_feature_map(raw).shape == (2, -(-57 // stride), -(-90 // stride), encoder.num_features)
    assert [level.shape[1] for level in pyramid(encoder, raw)] == pyramid.channels and len(pyramid.channels) == 4


def test_plain_vit_is_native_only_on_request():
    spec, ref = InputSpec.create_nominal(DEFAULT_BANDS), "timm:vit_tiny_patch16_224"
    assert initialize_encoder(ref, ModelOptions(), spec, 32).config.embedding == "see-gain"
    encoder = initialize_encoder(ref, ModelOptions(embedding="native", patch_size=4), spec, 32)
    assert encoder.config.embedding == "native" and encoder.compute_feature_map(torch.ones(1, 10, 32, 32)).shape[1] == 8
    for options, message in ((ModelOptions(embedding="see-gain"), "neither"), (ModelOptions(patch_size=8), "resized")):
        with pytest.raises(bimim.UserError, match=message):
            initialize_encoder("timm:test_resnet", options, spec, 32)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_checkpoint_ignores_band_order_and_is_saved_completely(write_checkpoint, tmp_path, name):
    ref, bands = write_checkpoint(name), PRESETS["s2-l1c"]
    encoder, raw = bimim.from_pretrained(ref, bands), 3000 * torch.rand(2, 13, 40, 50)
    raw[0, :, :9, :9] = torch.nan
    features = encoder(raw)
    assert features.isfinite().all() and not torch.allclose(features[0], features[1])
    torch.testing.assert_close(bimim.from_pretrained(ref, bands[::-1])(raw.flip(1)), features, atol=1e-4, rtol=0)
    encoder.patch_embed.band_gain.normal_()
    encoder.save_pretrained(tmp_path / "model")
    (tmp_path / "weights.pth").unlink()
    assert torch.equal(bimim.from_pretrained(tmp_path / "model")(raw), encoder(raw))
    reordered = bimim.from_pretrained(tmp_path / "model", bands[::-1])
    torch.testing.assert_close(reordered(raw.flip(1)), encoder(raw), atol=1e-4, rtol=0)
    assert f"whose licence is {encoder.config.licence}" in (tmp_path / "model/README.md").read_text()
    assert str(tmp_path) not in (tmp_path / "model/config.json").read_text()


def test_other_level_is_converted_and_a_missing_band_gets_its_mean(write_checkpoint):
    ref, surface, top = write_checkpoint("ssl4eo-dino-small"), SENTINEL_2_SPECS["L2A"], SENTINEL_2_SPECS["L1C"]
    values, expected = np.add(surface.mean, surface.std), np.add(top.mean, top.std)
    expected[10] = top.mean[10]
    np.testing.assert_allclose(10_000 * compute_channels(ref, surface, values), expected, rtol=1e-5)
    unit_spec = replace(surface, units=[UNIT_REFLECTANCE] * 12)
    np.testing.assert_allclose(10_000 * compute_channels(ref, unit_spec, values / 10_000), expected, rtol=1e-5)
    for spec, options in ((surface, {"statistics": "model"}), (replace(surface, levels=[]), {})):
        channels = compute_channels(ref, spec, values, **options)
        np.testing.assert_allclose(10_000 * np.delete(channels, 10), values, rtol=1e-5)


def test_other_sensor_and_unknown_units_are_mapped_to_the_pretraining_data(write_checkpoint):
    ref, landsat = write_checkpoint("prithvi-v2-tiny-tl"), InputSpec.create_nominal(PRESETS["landsat8"])
    np.testing.assert_allclose(compute_channels(ref, landsat, [9, 1087, 1342, 1433, 2734, 1958, 1363]), 0, atol=1e-6)
    counts = replace(landsat, units=[RAW] * 7, mean=[50] * 7, std=[10] * 7)
    np.testing.assert_allclose(compute_channels(ref, counts, [70] * 7), 2, atol=1e-5)
    with pytest.raises(bimim.UserError, match="Choose dofa-base"):
        bimim.from_pretrained(ref, "s1")


def test_stems_follow_the_imagery(write_checkpoint):
    ref = write_checkpoint("terramind-tiny")
    assert [bimim.from_pretrained(ref, bands).network.in_chans for bands in ("eurosat", "s2-l2a", "s2-10")] == [
        13,
        12,
        12,
    ]
    ref = write_checkpoint("dofa-base")
    assert bimim.from_pretrained(ref, "VV,VH,865nm,dem").config.network_input.spec.bands == ["VV", "VH", "865nm"]
    with pytest.raises(bimim.UserError, match="needs each band's wavelength"):
        bimim.from_pretrained(ref, "dem,slope")


def test_timm_file_with_other_bands(tmp_path):
    source = timm.create_model("test_resnet", in_chans=13)
    torch.save({"state_dict": {f"module.{key}": value for key, value in source.state_dict().items()}}, tmp_path / "w")
    options, spec = ImportOptions(weights=str(tmp_path / "w"), bands="s2-l1c"), SENTINEL_2_SPECS["L1C"]
    np.testing.assert_allclose(compute_channels("timm:test_resnet", spec, [500] * 13, timm=options), 0.05, rtol=1e-6)
    channels = compute_channels("timm:test_resnet", spec, np.add(spec.mean, spec.std), timm=replace(options, divisor=0))
    np.testing.assert_allclose(channels, 1, rtol=1e-5)


class CreatesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_files_get_one_error(run_cli, write_checkpoint, tmp_path):
    def export_model(ref):
        return run_cli.run_expecting_error("export", ref, "--out", tmp_path / "model.onnx")

    name, path = "ssl4eo-dino-small", tmp_path / "weights.pth"
    state = create_checkpoint(name)
    assert f"{path} would execute code" in export_model(
        write_checkpoint(name, state | {"x": CreatesDirectory(tmp_path / "x")})
    )
    assert not (tmp_path / "x").exists()
    del state["blocks.1.attn.qkv.weight"]
    assert f"{path} do not fit the model (missing: blocks.1.attn.qkv.weight)" in export_model(
        write_checkpoint(name, state)
    )
    assert "do not fit satmae-base (missing: channel_embed)" in export_model(f"satmae-base:{path}")
    assert f"write NAME:{path}" in export_model(path)
    path.write_bytes(path.read_bytes()[:5000])
    assert f"{path} is truncated" in export_model(f"{name}:{path}")
    assert "holds no state dict" in export_model(write_checkpoint(name, [1, 2]))
    assert "There is no file" in export_model(f"{name}:{tmp_path}/absent.pth")
    assert "similar name: terramind-tiny, terramind-small" in export_model("terramind")
    assert not (tmp_path / "model.onnx").exists()


class HubFileHandler(FileHandler):
    """Serves files at `REPOSITORY/resolve/REVISION/NAME`, with the headers of the Hugging Face Hub."""

    def end_headers(self):
        self.send_header("ETag", '"0"')
        self.send_header("X-Repo-Commit", self.path.split("/")[-2])
        super().end_headers()


@pytest.mark.parametrize("name", ["terramind-tiny", "satmae-base"])
def test_name_downloads_its_pinned_revision_once(run_cli, tmp_path, monkeypatch, name):
    checkpoint, root = CHECKPOINTS[name], tmp_path / "server"
    (root / "api/records").mkdir(parents=True)
    with serve_directory(root, handler=HubFileHandler) as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
            "HF_HUB_OFFLINE": False,
            "HF_HOME": str(tmp_path / "home"),
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr(checkpoint_files, "ZENODO_URL", server.url)
        url = checkpoint_files.format_checkpoint_url(checkpoint)
        assert f"fetch {url} elsewhere" in run_cli.run_expecting_error("download", name)
        (path := root / url.removeprefix(f"{server.url}/")).parent.mkdir(parents=True)
        torch.save(create_checkpoint(name), path)
        files = [{"key": path.name, "checksum": f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"}]
        (root / "api/records" / checkpoint.revision).write_text(json.dumps({"files": files}))
        assert "Its licence is" in run_cli("download", name, "--out", tmp_path / "copy")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached, copied = bimim.from_pretrained(name), bimim.from_pretrained(tmp_path / "copy" / checkpoint.file_name)
    torch.testing.assert_close(cached.state_dict(), copied.state_dict(), atol=0, rtol=0)


def test_list_has_names_sizes_and_licences(run_cli):
    lines = {line.split()[0]: " ".join(line.split()) for line in run_cli("download", "--list").splitlines() if line}
    assert lines.keys() >= CHECKPOINTS.keys() and "eurosat" in lines["Datasets:"]
    assert lines["satmae-base"].startswith("satmae-base 86 M 344 MB CC BY-NC 4.0")
