"""Loads a pretrained timm model, and describes its architecture and the input that it was trained on."""

import logging
from dataclasses import replace
from math import isqrt
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import timm
from timm.layers import PatchEmbed
from timm.models import Eva, SwinTransformer, SwinTransformerV2, VisionTransformer

from bimim.bands import EIGHT_BIT, parse_bands
from bimim.errors import UserError, require
from bimim.models.config import InputSpec
from bimim.models.native_config import NetworkArchitecture, NetworkInput
from bimim.models.serialization import HUB_ERRORS, load_state_strictly
from bimim.pretrained.channel_mapping import create_typical_spec
from bimim.pretrained.checkpoint_files import read_state_dict
from bimim.pretrained.native_import import PretrainedNetwork
from bimim.pretrained.options import TIMM_PREFIX, ImportOptions

log = logging.getLogger(__name__)
PHOTO_MEAN, PHOTO_STD = 0.45, 0.225  # of natural photographs, on a scale of 0 to 1
_MAX_DEFAULT_SIZE, _REDUCED_SIZE = 256, 224  # DINOv2's 518 px cost eight times as much, for chips of about 64 px


def load_timm_model(ref: str, options: ImportOptions) -> Any:
    """Return the timm model `ref` without a classifier, with its published weights or those of `options.weights`."""
    name = ref.removeprefix(TIMM_PREFIX)
    try:
        if options.weights is None:
            return timm.create_model(name, pretrained=True, num_classes=0)
        state = read_state_dict(Path(options.weights))
        stem_name = getattr(timm.get_pretrained_cfg(name), "first_conv", None) or "patch_embed.proj"
        filters = state.get(f"{stem_name}.weight")
        channel_count = filters.shape[1] if filters is not None and filters.ndim == 4 else 3
        source = timm.create_model(name, num_classes=0, in_chans=channel_count)
    except (RuntimeError, UnpicklingError, *HUB_ERRORS) as error:
        raise UserError(f"Cannot load {ref}: {str(error).strip().splitlines()[0]}") from None
    source.pretrained_cfg = source.pretrained_cfg | {"input_size": (channel_count, *_get_input_size(source)[1:])}
    if _has_linear_stem(source) and source.pos_embed is not None and "pos_embed" in state:
        patch_count = state["pos_embed"].shape[-2] - source.pos_embed.shape[1] + source.patch_embed.num_patches
        if 0 < patch_count != source.patch_embed.num_patches:  # trained at another size than timm's weights
            source.set_input_size(isqrt(patch_count) * source.patch_embed.patch_size[0])
    initial, classifiers = source.state_dict(), source.pretrained_cfg.get("classifier") or ()
    head_prefixes = ("head.", *([classifiers] if isinstance(classifiers, str) else classifiers))
    state = {key: value for key, value in state.items() if key in initial or not key.startswith(head_prefixes)}
    final_norm = {key: value for key, value in initial.items() if key.startswith("norm.")}
    if final_norm.keys() - state.keys():
        log.info("The weights have no final norm, so it is newly initialised.")
    load_state_strictly(source, final_norm | state, options.weights)
    return source


def list_channel_bands(ref: str, channel_count: int, options: ImportOptions) -> list[str]:
    """Return the band of each of the `channel_count` input channels of `ref`."""
    require(options.bands or channel_count == 3, f"{ref} takes {channel_count} bands. Give --model.timm.bands.")
    bands = parse_bands(options.bands or "rgb")
    require(
        len(bands) == channel_count, f"{ref} takes {channel_count} bands, but --model.timm.bands names {len(bands)}."
    )
    return bands


def describe_timm_model(source: Any, ref: str, spec: InputSpec, options: ImportOptions) -> PretrainedNetwork:
    """Describe the result `source` of `load_timm_model`, so that it can be rebuilt offline for any input size."""
    is_supported = hasattr(source, "forward_intermediates") and getattr(source, "feature_info", None)
    require(is_supported, f"timm gives no feature maps for {ref}. Choose another model.")
    config, (channel_count, size, _), name = (
        source.pretrained_cfg,
        _get_input_size(source),
        ref.removeprefix(TIMM_PREFIX),
    )
    # A model from `hf-hub:` or `local-dir:` has a registered architecture, and may have arguments for it.
    arguments, fixed_size = {**getattr(source, "pretrained_model_args", {}), "in_chans": channel_count}, None
    arguments.pop("num_classes", None)
    if _has_linear_stem(source):
        arguments["patch_size"] = source.patch_embed.patch_size[0]
    elif isinstance(source, SwinTransformer | SwinTransformerV2):
        arguments["strict_img_size"] = False
    elif config.get("fixed_input_size"):
        fixed_size = size
    return PretrainedNetwork(
        name=ref,
        source_name=options.weights or ref,
        licence=None if options.weights else config.get("license"),
        architecture=NetworkArchitecture(
            name=config["architecture"] if ":" in name else name, arguments=arguments, fixed_size=fixed_size
        ),
        network_input=_describe_input(list_channel_bands(ref, channel_count, options), config, spec, options),
        state=source.state_dict(),
        image_size=fixed_size or (size if size <= _MAX_DEFAULT_SIZE else _REDUCED_SIZE),
    )


def _get_input_size(source: Any) -> tuple[int, int, int]:
    return source.pretrained_cfg["input_size"]


def _has_linear_stem(source: Any) -> bool:
    return isinstance(source, VisionTransformer | Eva) and type(source.patch_embed) is PatchEmbed


def _describe_input(bands: list[str], config: dict[str, Any], spec: InputSpec, options: ImportOptions) -> NetworkInput:
    def create_spec(units: str, mean: float, std: float) -> InputSpec:
        return InputSpec(bands=bands, units=[units] * len(bands), mean=[mean] * len(bands), std=[std] * len(bands))

    if not options.bands:
        offset, divisor = ([255 * value for value in config[key]] for key in ("mean", "std"))
        return NetworkInput(
            spec=create_spec(EIGHT_BIT, 255 * PHOTO_MEAN, 255 * PHOTO_STD), offset=offset, divisor=divisor
        )
    if not options.divisor:  # no imagery has these units, so each band is standardised by the data's statistics
        pretraining = create_spec("standard deviations", 0, 1)
    elif options.divisor == 10_000:
        pretraining = replace(create_typical_spec(bands), levels=[])
    else:
        pretraining = create_spec(spec.units[0], PHOTO_MEAN * options.divisor, PHOTO_STD * options.divisor)
    return NetworkInput(spec=pretraining, offset=[0] * len(bands), divisor=[options.divisor or 1] * len(bands))
