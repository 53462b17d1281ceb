"""bimim-tiny-s2, which ships with the package."""

import pytest
import timm
import torch
from huggingface_hub import constants

import bimim
from bimim.bands import DEFAULT_BANDS
from helpers.imagery import read_json


@pytest.fixture(autouse=True)
def disable_hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_loads_by_name_and_through_timm():
    encoder, images = bimim.from_pretrained("bimim-tiny-s2"), 3000 * torch.rand(2, 10, 64, 64)
    assert encoder.bands == list(DEFAULT_BANDS)
    torch.testing.assert_close(timm.create_model("bimim_vit_tiny", pretrained=True).eval()(images), encoder(images))
    with pytest.raises(bimim.UserError, match="Only bimim_vit_tiny"):
        timm.create_model("bimim_vit_nano", pretrained=True)


def test_ten_shot_probe_beats_baseline_on_real_chips(run_cli, sample_directory, tmp_path):
    data = ["--data", sample_directory / "eurosat_ms", "--file-bands", "eurosat"]
    run_cli("probe", "bimim-tiny-s2", *data, "--shots", 10, "--out", tmp_path)
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["linear"] > 85 and metrics["beats_floor"]
