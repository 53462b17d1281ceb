"""Imports a pretrained plain ViT or Swin from timm into the `see-gain` embedding.

A patch filter over (bands, pixels) is approximately the outer product of one gain for each band and one spatial
pattern. Its best rank-one fit gives a row of the shared projection and a column of the gains. The fusion weights are
initialised to be equal. Shapes: D features, C bands, Q pixels in a patch.
"""

import logging
import math
import re
from typing import Any

import torch
from timm.layers import PatchEmbed, resample_abs_pos_embed, resample_patch_embed
from timm.models import SwinTransformer, VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from bimim.bands import REFLECTANCE, describe_band
from bimim.errors import format_truncated_list, require
from bimim.models.config import EncoderConfig, InputSpec, get_default_band_group
from bimim.models.encoders import Encoder, SpectralEncoder, build_encoder
from bimim.models.native_config import NATIVE_EMBEDDING
from bimim.models.serialization import load_state_strictly
from bimim.pretrained.channel_mapping import WHITE_REFLECTANCE, match_channels
from bimim.pretrained.native_import import import_network
from bimim.pretrained.options import ImportOptions, ModelOptions
from bimim.pretrained.timm_models import PHOTO_MEAN, PHOTO_STD, describe_timm_model, list_channel_bands, load_timm_model

log = logging.getLogger(__name__)
_CORRELATION = 0.9  # assumed between any two bands, and between adjacent pixels


def import_timm(
    ref: str, spec: InputSpec, options: ModelOptions, image_size: int | None = None, **timm_options: Any
) -> Encoder:
    """Return an encoder for the input `spec` from the timm model `ref`: native, unless it is a plain ViT or Swin."""
    message = f"{ref} is imported as see-gain or native, but --model.embedding is {options.embedding}."
    require(options.embedding in (None, "see-gain", NATIVE_EMBEDDING), message)
    source = load_timm_model(ref, options.timm)
    if options.embedding != NATIVE_EMBEDDING and _is_plain_transformer(source):
        config = _derive_config(source, ref, spec, image_size, options)
        return _import_into_embedding(source, config, options.timm, **timm_options)
    message = f"Only a plain ViT or Swin fits see-gain, and {ref} is neither. Pass --model.embedding native."
    require(options.embedding != "see-gain", message)
    pretrained = describe_timm_model(source, ref, spec, options.timm)
    return import_network(pretrained, spec, options, image_size, **timm_options)


def _import_into_embedding(
    source: Any, config: EncoderConfig, options: ImportOptions, **timm_options: Any
) -> SpectralEncoder:
    ref, spec = config.name, config.input
    encoder, state, resized = build_encoder(config, **timm_options), _remove_head(source.state_dict()), []
    filters, bias = state.pop("patch_embed.proj.weight"), state.pop("patch_embed.proj.bias")
    if filters.shape[-1] != config.patch_size:
        filters = resample_patch_embed(filters, [config.patch_size] * 2)
        resized.append(f"patch filters to {config.patch_size} px")
    if "pos_embed" in state and source.patch_embed.grid_size != (grid := encoder.patch_embed.grid_size):
        state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], [*grid], None, int(config.class_token))
        resized.append(f"pos_embed to {grid[0]} x {grid[1]}")
    embedding = _convert_patch_filters(filters.flatten(2), bias, source, ref, spec, options)
    initial = encoder.patch_embed.state_dict(prefix="patch_embed.")
    # Zeroing these makes the fusion weights independent of the input. The gains then compensate for them.
    embedding |= {
        key: value.zero_() for key, value in initial.items() if re.search(r"fusion_out|group_out.3|radar", key)
    }
    fusion_weights = encoder.patch_embed.compute_fusion_map(torch.zeros(1, len(spec.bands), 1, 1))
    embedding["patch_embed.band_gain"] /= fusion_weights.detach().view(-1, 1)
    load_state_strictly(encoder, initial | embedding | state, ref)
    new = sorted({key.split(".")[1] for key in initial.keys() - embedding.keys() - state.keys()})
    log.info(f"Loaded {len(state)} tensors from {ref}. Resized: {', '.join(resized) or 'none'}. New: {', '.join(new)}.")
    return encoder


def create_photo_input_spec(bands: list[str]) -> InputSpec:
    """Return the nominal specification, with the visible-light bands scaled as in a photograph."""
    spec = InputSpec.create_nominal(bands)
    for index, name in enumerate(bands):
        if (describe_band(name).nanometres or math.inf) < 700 and spec.units[index] == REFLECTANCE:
            spec.mean[index], spec.std[index] = PHOTO_MEAN * WHITE_REFLECTANCE, PHOTO_STD * WHITE_REFLECTANCE
    return spec


def _remove_head(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if not key.startswith("head.")}


def _is_plain_transformer(source: Any) -> bool:
    """Return whether `source` has the blocks of BIMIM's own ViT or Swin."""
    if type(source) is SwinTransformer:
        return len({stage.blocks[0].attn.window_size for stage in source.layers}) == 1
    if type(source) is not VisionTransformer or type(block := source.blocks[0]) is not Block:
        return False
    optional_layers = (block.ls1, getattr(block.attn, "q_norm", None), source.norm_pre, source.fc_norm)
    return (
        all(isinstance(layer, nn.Identity) for layer in optional_layers)
        and type(getattr(block.mlp, "act", None)) is nn.GELU
        and block.mlp.fc1.out_features == 4 * source.embed_dim
        and block.attn.qkv.bias is not None
        and type(source.patch_embed) is PatchEmbed
        and source.attn_pool is source.reg_token is None
        and not source.no_embed_class
    )


def _derive_config(
    source: Any, ref: str, spec: InputSpec, image_size: int | None, options: ModelOptions
) -> EncoderConfig:
    patch_size = options.patch_size
    fields = {
        "name": ref,
        "input": spec,
        "normalization": options.normalization or "clip",
        "width": source.embed_dim,
        "band_group": get_default_band_group(len(spec.bands)),
    }
    if isinstance(source, SwinTransformer):
        attention, patch_size = source.layers[0].blocks[0].attn, patch_size or source.patch_embed.patch_size[0]
        fields |= {"depths": [len(stage.blocks) for stage in source.layers], "window": attention.window_size[0]}
        image_size = source.patch_embed.grid_size[0] * patch_size  # the grid size determines the windows
    else:
        attention = source.blocks[0].attn
        fields |= {"depths": [len(source.blocks)], "class_token": source.cls_token is not None}
        patch_size = patch_size or min(source.patch_embed.patch_size[0], 8)
    return EncoderConfig(image_size=image_size or 96, patch_size=patch_size, heads=attention.num_heads, **fields)


def _convert_patch_filters(
    filters: Tensor, bias: Tensor, source: Any, ref: str, spec: InputSpec, options: ImportOptions
) -> dict[str, Tensor]:
    """Return the embedding's tensors that approximate the source's `filters` (D, channels, Q) and `bias` (D,)."""
    (width, channel_count), band_count, divisor = filters.shape[:2], len(spec.bands), options.divisor
    source_bands = list_channel_bands(ref, channel_count, options)

    # The source's input in each channel is `slope` times one normalised band, plus `offset`.
    slope, offset = torch.zeros(channel_count, band_count), torch.zeros(channel_count)
    band_by_channel = match_channels(source_bands, spec.bands)
    for channel, band in band_by_channel.items():
        if options.bands and divisor:
            message = f"{spec.bands[band]} holds {spec.units[band]} values. Give their scale with --model.timm.divisor."
            require(spec.units[band] == REFLECTANCE or divisor != 10_000, message)
            slope[channel, band], offset[channel] = 2 * spec.std[band] / divisor, spec.mean[band] / divisor
        elif options.bands:
            slope[channel, band] = 2
        else:
            mean, std = (source.pretrained_cfg[key][channel] for key in ("mean", "std"))
            slope[channel, band], offset[channel] = 2 * PHOTO_STD / std, (PHOTO_MEAN - mean) / std
    matched_bands, gains = sorted({*band_by_channel.values()}), torch.zeros(width, band_count)
    gains[:, matched_bands], patterns = _fit_rank_one(torch.einsum("dsq,sc->dcq", filters, slope[:, matched_bands]))

    pairs = [f"{spec.bands[band]} (as {source_bands[channel]})" for channel, band in band_by_channel.items()]
    log.info(f"Bands that take the pretrained filters: {format_truncated_list(pairs, 20)}.")
    if new_bands := [name for band, name in enumerate(spec.bands) if band not in matched_bands]:
        log.info(f"New bands, whose gains start at zero and are learnt: {format_truncated_list(new_bands, 20)}.")
    return {
        "patch_embed.projection.weight": patterns,
        "patch_embed.projection.bias": torch.zeros(width),
        "patch_embed.band_gain": gains.T,
        "patch_embed.band_code": (bias + filters.sum(2) @ offset).expand(band_count, -1),
        "patch_embed.mask_token": torch.zeros(width),
    }


def _fit_rank_one(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unit-norm gains (D, C) and the patterns (D, Q) whose outer products approximate `filters` (D, C, Q).

    Bands and adjacent pixels of real images are correlated, so the approximation error is weighted by `_CORRELATION`.
    """
    band_count, patch_size = filters.shape[1], math.isqrt(filters.shape[2])
    positions = torch.cartesian_prod(torch.arange(patch_size), torch.arange(patch_size)).float()
    band_factor = torch.linalg.cholesky(_CORRELATION ** (1 - torch.eye(band_count))).T
    pixel_factor = torch.linalg.cholesky(_CORRELATION ** torch.cdist(positions, positions))
    left, singular_values, right = torch.linalg.svd(band_factor @ filters @ pixel_factor, full_matrices=False)
    gains, patterns = left[:, :, 0] @ band_factor.inverse().T, right[:, 0] @ pixel_factor.inverse()
    norms = gains.norm(dim=1, keepdim=True)
    return gains / norms, patterns * singular_values[:, :1] * norms
