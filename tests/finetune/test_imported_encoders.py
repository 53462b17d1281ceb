"""Encoders imported from timm, and probes of pretrained encoders."""

import pytest
import timm
import torch
from safetensors.torch import save_file

import bimim
from bimim.bands import PRESETS
from bimim.models.config import InputSpec
from bimim.pretrained.importers import import_timm
from bimim.pretrained.options import ImportOptions, ModelOptions
from helpers.imagery import read_json
from helpers.runs import assert_same_weights


@pytest.mark.parametrize(("name", "patch_size"), [("vit_tiny_patch16_224", 16), ("swin_tiny_patch4_window7_224", 4)])
def test_import_with_rank_one_filters_reproduces_source_features(tmp_path, name, patch_size):
    source = timm.create_model(name, in_chans=13, num_classes=0).eval()
    filters = source.patch_embed.proj.weight.data
    filters.copy_(torch.randn(len(filters), 13, 1, 1) * filters[:, :1])
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    spec, images = InputSpec.create_nominal(PRESETS["eurosat"]), 5000 * torch.rand(1, 13, 224, 224)
    options = ImportOptions(weights=str(tmp_path / "weights.pth"), bands="s2-l1c")
    encoder = import_timm(f"timm:{name}", spec, ModelOptions(timm=options, patch_size=patch_size), 224).eval()
    source_images = images[:, [spec.bands.index(band) for band in PRESETS["s2-l1c"]]] / 10_000
    with torch.no_grad():
        expected = source.forward_features(source_images)
        torch.testing.assert_close(encoder.forward_features(images), expected, atol=2e-3, rtol=0)
        encoder.save_pretrained(tmp_path / "model")
        assert torch.equal(bimim.from_pretrained(tmp_path / "model")(images), encoder(images))


def test_import_is_pretrained_and_probed(run_cli, pretrain_arguments, classifier_directory, tmp_path):
    save_file(timm.create_model("vit_tiny_patch16_224").state_dict(), tmp_path / "rgb.safetensors")
    init = ["--init", "timm:vit_tiny_patch16_224", "--model.timm.weights", tmp_path / "rgb.safetensors"]
    output = run_cli(*pretrain_arguments, *init, "--mask.skip-empty", 0.5, "--steps", 2, "--out", tmp_path / "run")
    assert "B04 (as red)" in output
    options = ["--data", classifier_directory / "data", "--shots", 4, "--repeats", 2]
    run_cli("probe", tmp_path / "run", *options, "--out", tmp_path / "probe")
    metrics = read_json(tmp_path / "probe/metrics.json")
    assert metrics["linear"] > 60 and metrics["knn"] > 34 and metrics["count"] == 12 and "linear" in metrics["std"]
    arguments = [*pretrain_arguments, "--out", tmp_path / "rejected"]
    assert "Cannot load timm:no_such_model" in run_cli.run_expecting_error(*arguments, "--init", "timm:no_such_model")
    assert "takes 3 bands, but" in run_cli.run_expecting_error(*arguments, *init, "--model.timm.bands", "s2-l1c")


def test_online_probe_does_not_change_weights(
    run_cli, pretrain_arguments, pretrained_run, classifier_directory, tmp_path
):
    options = ["--probe.data", classifier_directory / "data", "--probe.shots", 4, "--evaluate-every", 3]
    run_cli(*pretrain_arguments, *options, "--out", tmp_path)
    assert read_json(tmp_path / "metrics.json")["linear"] > 60
    assert_same_weights(tmp_path, pretrained_run)
