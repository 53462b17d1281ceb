"""Builds a native encoder from pretrained weights, and adapts it to the imagery's bands."""

import logging
import re
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed, resample_patch_embed
from torch import Tensor

from bimim.errors import UserError, require
from bimim.models.config import InputSpec
from bimim.models.native import NativeEncoder, build_network
from bimim.models.native_config import NativeConfig, NetworkArchitecture, NetworkInput
from bimim.models.pyramid import select_stages
from bimim.models.serialization import load_state_strictly
from bimim.pretrained.channel_mapping import log_channel_sources, map_channels
from bimim.pretrained.options import ModelOptions

log = logging.getLogger(__name__)
_STEM_WEIGHT = re.compile(r"patch_embed\.proj(\.\d+)?\.weight")


@dataclass(frozen=True, kw_only=True)
class PretrainedNetwork:
    """Weights under timm's names. The `arguments` of a ViT with a linear stem include its `patch_size`."""

    name: str
    source_name: object  # the file or the name, for messages
    licence: str | None
    architecture: NetworkArchitecture
    network_input: NetworkInput
    state: dict[str, Tensor]
    image_size: int
    optional_prefixes: tuple[str, ...] = ()  # of tensors that keep their initial values if `state` lacks them


def import_network(
    pretrained: PretrainedNetwork,
    spec: InputSpec,
    options: ModelOptions,
    image_size: int | None = None,
    drop_path_rate: float = 0.0,
) -> NativeEncoder:
    """Return an encoder for the input `spec`. A ViT's position embedding is resampled for `image_size`."""
    name, architecture, pretraining = pretrained.name, pretrained.architecture, pretrained.network_input.spec
    require(not options.normalization, f"{name} keeps its own normalisation. Pass --model.normalization null.")
    sources, image_size = map_channels(name, pretraining, spec, options.statistics), image_size or pretrained.image_size
    if is_vit := "patch_size" in architecture.arguments:
        architecture = _resize_architecture(architecture, image_size, options.patch_size)
    network, state = build_network(architecture, drop_path_rate), pretrained.state
    if is_vit:
        state = _resample_state(state, network, pretrained.architecture.arguments["patch_size"])
    initial = {
        key: value for key, value in network.state_dict().items() if key.startswith(pretrained.optional_prefixes)
    }
    load_state_strictly(network, initial | state, pretrained.source_name)
    stages = [network.feature_info[index] for index in select_stages(network.feature_info)]
    require(
        options.patch_size in (None, stages[0]["reduction"]),
        f"--model.patch-size is {options.patch_size}, but the stem of {name} cannot be resized. Omit that option.",
    )
    has_tokens = is_vit or _compute_sample_features(network, architecture, len(sources), name).ndim == 3
    config = NativeConfig(
        name=name,
        input=spec,
        image_size=image_size,
        patch_size=stages[0]["reduction"],
        stride=stages[-1]["reduction"],
        width=stages[0]["num_chs"],
        class_token=has_tokens and getattr(network, "cls_token", None) is not None,
        has_tokens=has_tokens,
        licence=pretrained.licence,
        architecture=architecture,
        network_input=pretrained.network_input,
        sources=sources,
    )
    licence = f" Their licence is {pretrained.licence}." if pretrained.licence else ""
    log.info(f"Loaded {len(state)} tensors from {pretrained.source_name}.{licence}")
    log_channel_sources(name, pretraining, spec, sources)
    return NativeEncoder(config, network)


def _resize_architecture(
    architecture: NetworkArchitecture, image_size: int, patch_size: int | None
) -> NetworkArchitecture:
    if patch_size in (None, architecture.arguments["patch_size"]):
        patch_size = int(architecture.arguments["patch_size"])
    else:
        architecture = replace(architecture, stem_padding=0)
    assert patch_size
    sizes = {"img_size": image_size + -image_size % patch_size, "patch_size": patch_size, "dynamic_img_size": True}
    return replace(architecture, arguments=architecture.arguments | sizes)


def _resample_state(state: dict[str, Tensor], network: Any, old_patch_size: int) -> dict[str, Tensor]:
    """Return `state` with the patch size and the grid of the ViT `network`. A misshapen tensor is left as it is."""
    stem, expected, state = network.patch_embed, network.state_dict(), dict(state)
    for key in state.keys() & expected.keys():
        value = state[key]
        if _STEM_WEIGHT.fullmatch(key) and value.shape[2:] == (old_patch_size,) * 2 != stem.patch_size:
            state[key] = resample_patch_embed(value, [*stem.patch_size])
        elif key.endswith("pos_embed") and value.ndim == 3:
            prefix_count = expected[key].shape[1] - stem.num_patches
            if (patch_count := value.shape[1] - prefix_count) > 0 and isqrt(patch_count) ** 2 == patch_count:
                state[key] = resample_abs_pos_embed(value, [*stem.grid_size], None, prefix_count)
    return state


@torch.no_grad()
def _compute_sample_features(network: Any, architecture: NetworkArchitecture, channel_count: int, name: str) -> Tensor:
    """Return `forward_features` of one image, or raise `UserError` if that is not a map at the last stage's stride."""
    size, stride = architecture.fixed_size or 128, network.feature_info[-1]["reduction"]
    features = network.eval().forward_features(torch.zeros(1, channel_count, size, size))
    if isinstance(features, Tensor) and features.ndim == 4:
        return features
    if isinstance(features, Tensor) and features.ndim == 3 and 0 <= features.shape[1] - (size // stride) ** 2 < 16:
        return features
    raise UserError(f"The last layer of {name} has no feature map, which BIMIM needs. Choose another timm model.")
