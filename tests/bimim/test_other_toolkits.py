"""The encoders inside other toolkits. `make test-peers` installs them."""

import pytest
import torch

import bimim


@pytest.mark.parametrize("name", ["bimim_swin_nano", "bimim_vit_nano_pyramid"])
def test_segmentation_models_pytorch(name):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = smp.UPerNet(f"tu-{name}", encoder_weights=None, in_channels=10, classes=4)
    logits = model(5000 * torch.rand(2, 10, 64, 96))
    logits.square().mean().backward()
    gain = next(weight for key, weight in model.named_parameters() if key.endswith("band_gain"))
    assert logits.shape == (2, 4, 64, 96) and gain.grad.abs().sum() > 0


def test_segmentation_models_pytorch_starts_from_a_pretrained_encoder(pretrained_run):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = smp.UPerNet("tu-bimim_vit_nano_pyramid", encoder_weights=None, in_channels=10, init=str(pretrained_run))
    gain = next(weight for key, weight in model.named_parameters() if key.endswith("band_gain"))
    assert torch.equal(gain, bimim.from_pretrained(pretrained_run).patch_embed.band_gain)


@pytest.mark.parametrize("is_dense", [False, True])
def test_torchgeo_trains_an_encoder(is_dense):
    trainers, lightning = pytest.importorskip("torchgeo.trainers"), pytest.importorskip("lightning")
    if is_dense:
        task = trainers.SemanticSegmentationTask("upernet", "tu-bimim_swin_nano", in_channels=10, num_classes=3)
    else:
        task = trainers.ClassificationTask("bimim_vit_nano", in_channels=10, num_classes=3)
    labels = {"mask": torch.randint(3, (64, 64))} if is_dense else {"label": torch.tensor(1)}
    loader = torch.utils.data.DataLoader(
        [{"image": 5000 * torch.rand(10, 64, 64)} | labels for _ in range(4)], batch_size=2
    )
    gain = next(weight for key, weight in task.named_parameters() if key.endswith("band_gain"))
    initial_gain = gain.detach().clone()
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu").fit(
        task, loader, loader
    )
    assert not torch.equal(gain, initial_gain)
