"""Small files in the layouts of the public checkpoints, and a catalog that expects them."""

from argparse import Namespace
from dataclasses import replace

import timm
import torch
from torch import nn

from bimim.pretrained.catalog import CHECKPOINTS

WIDTH, SMALL_VIT = 32, {"embed_dim": 32, "depth": 2, "num_heads": 2}


def shrink_timm_models(monkeypatch):
    """Give every ViT two blocks of `WIDTH`, and every model random weights in place of a download."""
    create_model = timm.create_model

    def create_small_model(name, pretrained=False, **options):
        sizes = SMALL_VIT if name.startswith(("vit_", "beit_")) else {}
        return create_model(name, **sizes | options)

    monkeypatch.setattr(timm, "create_model", create_small_model)
    resnet = replace(CHECKPOINTS["ssl4eo-moco-resnet18"], architecture="test_resnet")
    monkeypatch.setitem(CHECKPOINTS, "ssl4eo-moco-resnet18", resnet)


def create_checkpoint(name):
    """Return the content of the file of the public checkpoint `name`, after `shrink_timm_models`."""
    checkpoint = CHECKPOINTS[name]
    sizes = {} if "resnet" in name else {"img_size": 224}
    state = timm.create_model(checkpoint.architecture, in_chans=13, num_classes=0, **sizes).state_dict()
    if checkpoint.family in ("ssl4eo", "softcon"):
        return state
    state = {key: value for key, value in state.items() if not key.startswith("patch_embed")}
    return globals()[f"_create_{checkpoint.family}_checkpoint"](state)


def _create_prithvi_checkpoint(state):
    state |= nn.Conv3d(6, WIDTH, (1, 16, 16)).state_dict(prefix="patch_embed.proj.")
    state |= {"pos_embed": torch.zeros(1, 785, WIDTH), "temporal_embed_enc.scale": torch.ones(1)}
    return {f"encoder.{key}": value for key, value in state.items()} | {"decoder.mask_token": torch.zeros(1)}


def _create_terramind_checkpoint(state):
    del state["cls_token"], state["pos_embed"]
    state = {key.replace("blocks.", "encoder.").replace("norm.", "encoder_norm."): state[key] for key in state}
    for level, band_count in (("l1c", 13), ("l2a", 12)):
        stem = f"encoder_embeddings.untok_sen2{level}@224."
        state |= nn.Linear(256 * band_count, WIDTH, bias=False).state_dict(prefix=f"{stem}proj.")
        state[f"{stem}mod_emb"] = torch.randn(1, 1, WIDTH)
    return state


def _create_satmae_checkpoint(state):
    state |= {"pos_embed": torch.randn(1, 145, WIDTH - 8), "channel_embed": torch.randn(1, 3, 8)}
    for index, band_count in enumerate((4, 4, 2)):
        state |= nn.Conv2d(band_count, WIDTH, 8).state_dict(prefix=f"patch_embed.{index}.proj.")
    return {"model": state | {"mask_token": torch.zeros(1)}, "epoch": 199, "args": Namespace(lr=1e-3)}


def _create_dofa_checkpoint(state):
    generator = "patch_embed.weight_generator."
    layers = {
        "patch_embed.fclayer.w1.": nn.Linear(128, 128),
        "patch_embed.fclayer.w2.": nn.Linear(128, 128),
        f"{generator}transformer_encoder.layers.0.": nn.TransformerEncoderLayer(128, 4),
        f"{generator}fc_weight.": nn.Linear(128, 256 * WIDTH),
        f"{generator}fc_bias.": nn.Linear(128, WIDTH),
    }
    for prefix, layer in layers.items():
        state |= layer.state_dict(prefix=prefix)
    state |= {f"{generator}weight_tokens": torch.randn(128, 128), f"{generator}bias_token": torch.randn(1, 128)}
    return {key: value for key, value in state.items() if not key.startswith("norm.")}
