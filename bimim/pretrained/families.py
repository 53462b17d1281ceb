"""Converts each family of public checkpoints to a timm network, and gives the input that it was pretrained on.

Shapes: D features, C bands, P x P pixels in a patch.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from bimim.bands import DEFAULT_BANDS, PRESETS, SPECTROMETER, describe_band
from bimim.errors import UserError, format_truncated_list, require
from bimim.models.config import InputSpec
from bimim.models.native_config import NetworkArchitecture, NetworkInput
from bimim.pretrained.catalog import FAMILIES, CheckpointReference
from bimim.pretrained.channel_mapping import (
    SENTINEL_2_SPECS,
    apply_typical_statistics,
    create_reflectance_spec,
    get_level,
)
from bimim.pretrained.checkpoint_files import read_state_dict
from bimim.pretrained.native_import import PretrainedNetwork

State = dict[str, Tensor]

# Each publisher's means and standard deviations, in reflectance x 10,000.
_SOFTCON_SPEC = create_reflectance_spec(
    PRESETS["s2-l1c"],
    [1612.9, 1397.6, 1322.3, 1373.1, 1561.0, 2108.4, 2390.7, 2318.7, 2581.0, 837.7, 22.0, 2195.2, 1537.4],
    [791.0, 854.3, 878.7, 1144.9, 1127.5, 1164.2, 1276.0, 1249.5, 1345.9, 577.5, 47.5, 1340.0, 1142.9],
    "L1C",
)
_PRITHVI_SPEC = create_reflectance_spec(
    FAMILIES["prithvi"].bands, [1087, 1342, 1433, 2734, 1958, 1363], [2248, 2179, 2178, 1850, 1242, 1049], "L2A"
)
_TERRAMIND_SPECS = {
    "L1C": create_reflectance_spec(
        PRESETS["s2-l1c"],
        [2357.089, 2137.385, 2018.788, 2082.986, 2295.651, 2854.537, 3122.849, 3040.56, 3306.481, 1473.847, 506.07,
         2472.825, 1838.929],
        [1624.683, 1675.806, 1557.708, 1833.702, 1823.738, 1733.977, 1732.131, 1679.732, 1727.26, 1024.687, 442.165,
         1331.411, 1160.419],
        "L1C",
    ),
    "L2A": create_reflectance_spec(
        PRESETS["s2-l2a"],
        [1390.458, 1503.317, 1718.197, 1853.91, 2199.1, 2779.975, 2987.011, 3083.234, 3132.22, 3162.988, 2424.884,
         1857.648],
        [2106.761, 2141.107, 2038.973, 2134.138, 2085.321, 1889.926, 1820.257, 1871.918, 1753.829, 1797.379, 1434.261,
         1334.311],
        "L2A",
    ),
}  # fmt: skip
_SATMAE_SPEC = create_reflectance_spec(
    DEFAULT_BANDS,
    [1184.3824625, 1120.77120066, 1136.26026392, 1263.73947144, 1645.40315151, 1846.87040806, 1762.59530783,
     1972.62420416, 1732.16362238, 1247.91870117],
    [650.2842772, 712.12507725, 965.23119807, 948.9819932, 1108.06650639, 1258.36394548, 1233.1492281, 1364.38688993,
     1310.36996126, 1087.6020813],
    None,  # the publisher applies the same statistics to every dataset
)  # fmt: skip
_SATMAE_GROUPS = (["B02", "B03", "B04", "B08"], ["B05", "B06", "B07", "B8A"], ["B11", "B12"])
# DOFA's code of a wavelength changes with every nanometre, so similar bands get the values of its pretraining. Those
# of B01, B8A, B09 and B10, which it did not have, are TerraTorch's.
_DOFA_NANOMETRES = (440, 490, 560, 665, 705, 740, 783, 842, 864, 945, 1373, 1610, 2190)
_DOFA_RADAR_NANOMETRES, _DOFA_MAX_GAP_NANOMETRES = 3750, 15
_DOFA_CODE_WIDTH, _DOFA_HEAD_COUNT, _DOFA_FILTER_SCALE = 128, 4, 0.01
_PRETRAINING_ONLY_KEY = re.compile(r"decoder|mask_token$|(head|fc|projector)\.|(temporal|location)_embed_")
_BACKBONE_PREFIXES = ("base_encoder.", "encoder_q.", "backbone.")  # in the training checkpoints of MoCo and DINO


@dataclass(frozen=True)
class _Conversion:
    state: State
    network_input: NetworkInput
    arguments: dict[str, Any] = field(default_factory=dict)  # of timm's model
    changes: dict[str, Any] = field(default_factory=dict)  # other fields of `NetworkArchitecture`
    optional_prefixes: tuple[str, ...] = ()


def convert_checkpoint(reference: CheckpointReference, path: Path, spec: InputSpec) -> PretrainedNetwork:
    """Read the file `path` of `reference`. The stems of DOFA and TerraMind depend on the imagery's `spec`."""
    checkpoint, family, state = reference.checkpoint, reference.family, read_state_dict(path)
    patch_size = re.search(r"_patch(\d+)", checkpoint.architecture)
    try:
        with torch.no_grad():
            conversion = _CONVERTERS[checkpoint.family]({key: value.float() for key, value in state.items()}, spec)
    except (KeyError, RuntimeError, IndexError) as error:
        cause = f"missing: {error.args[0]}" if isinstance(error, KeyError) else "shape mismatch in the stem"
        raise UserError(f"The tensors in {path} do not fit {reference.name} ({cause}). Download it again.") from None
    arguments = {"in_chans": len(conversion.network_input.spec.bands)}
    arguments |= {"patch_size": int(patch_size[1])} if patch_size else {}
    return PretrainedNetwork(
        name=reference.name,
        source_name=reference.path or reference.name,
        licence=family.licence,
        architecture=NetworkArchitecture(
            name=checkpoint.architecture, arguments=arguments | conversion.arguments, **conversion.changes
        ),
        network_input=conversion.network_input,
        state=conversion.state,
        image_size=family.image_size,
        optional_prefixes=conversion.optional_prefixes,
    )


def _select_encoder_state(state: State, prefixes: tuple[str, ...] = ()) -> State:
    """Return the tensors under the first of `prefixes` that occurs, without those of pretraining heads."""
    prefix = next((prefix for prefix in prefixes if any(key.startswith(prefix) for key in state)), "")
    state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    return {key: value for key, value in state.items() if not _PRETRAINING_ONLY_KEY.match(key)}


def _create_standardized_input(spec: InputSpec) -> NetworkInput:
    return NetworkInput(spec=spec, offset=spec.mean, divisor=[std or 1.0 for std in spec.std])


def _create_quantized_input(spec: InputSpec) -> NetworkInput:
    """Map each band's range of mean ± 2 std to [0, 1], in 8 bits."""
    offset = [mean - 2 * std for mean, std in zip(spec.mean, spec.std, strict=True)]
    return NetworkInput(spec=spec, offset=offset, divisor=[4 * std for std in spec.std], is_quantized=True)


def _encode_positions(positions: Tensor, width: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Return the sines and then the cosines of `positions` (N,) at geometrically spaced frequencies, as (N, width)."""
    frequencies = 1 / 10_000 ** (torch.arange(width // 2, dtype=dtype) / (width / 2))
    angles = positions.to(dtype)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1).float()


def _list_grid_positions(patch_size: int) -> tuple[Tensor, ...]:
    """Return the row and the column of each patch of an image of 224 px."""
    return torch.cartesian_prod(*[torch.arange(224 // patch_size)] * 2).unbind(1)


def _convert_ssl4eo(state: State, _: InputSpec) -> _Conversion:
    spec = SENTINEL_2_SPECS["L1C"]
    network_input = NetworkInput(spec=spec, offset=[0] * len(spec.bands), divisor=[10_000] * len(spec.bands))
    return _Conversion(_select_encoder_state(state, _BACKBONE_PREFIXES), network_input, optional_prefixes=("norm.",))


def _convert_softcon(state: State, _: InputSpec) -> _Conversion:
    state = _select_encoder_state(state, _BACKBONE_PREFIXES)
    return _Conversion(state, _create_quantized_input(_SOFTCON_SPEC), optional_prefixes=("norm.",))


def _convert_prithvi(state: State, _: InputSpec) -> _Conversion:
    """One date, without the optional codes of time and location."""
    state = {key.replace("_timm_module.", ""): value for key, value in state.items()}
    state = _select_encoder_state(state, ("encoder.",))
    filters = state["patch_embed.proj.weight"] = state["patch_embed.proj.weight"].squeeze(2)
    (rows, columns), unit = _list_grid_positions(filters.shape[-1]), len(filters) // 16
    codes = [
        _encode_positions(*arguments) for arguments in ((columns, 6 * unit), (rows, 6 * unit), (0 * rows, 4 * unit))
    ]
    state["pos_embed"] = F.pad(torch.cat(codes, 1), (0, 0, 1, 0))[None]
    network_input = _create_standardized_input(replace(_PRITHVI_SPEC, pixel_size=30))
    return _Conversion(state, network_input, changes={"norm_epsilon": 1e-5})


def _convert_terramind(state: State, spec: InputSpec) -> _Conversion:
    """The encoder with the stem of the imagery's processing level, or of L2A if that is unknown."""
    level = "L1C" if get_level(spec) in ("L1C", "L1") else "L2A"
    stem, network_input = f"encoder_embeddings.untok_sen2{level.lower()}@224", _TERRAMIND_SPECS[level]
    filters = state[f"{stem}.proj.weight"].unflatten(1, (16, 16, -1)).permute(0, 3, 1, 2)
    codes = [_encode_positions(positions, len(filters) // 2) for positions in _list_grid_positions(16)]
    converted = {
        "patch_embed.proj.weight": filters,
        "patch_embed.proj.bias": state[f"{stem}.mod_emb"].flatten(),
        "pos_embed": torch.cat(codes, 1)[None],
    }
    for prefix, new_prefix in (("encoder.", "blocks."), ("encoder_norm.", "norm.")):
        converted |= {key.replace(prefix, new_prefix, 1): state[key] for key in state if key.startswith(prefix)}
    norms = [key.removesuffix("weight") for key in converted if re.search(r"norm\d?\.weight$", key)]
    converted = {f"{norm}bias": torch.zeros(len(filters)) for norm in norms} | converted  # they are not learnt
    arguments = {"class_token": False, "global_pool": "avg", "fc_norm": False}
    return _Conversion(converted, _create_standardized_input(network_input), arguments)


def _convert_satmae(state: State, _: InputSpec) -> _Conversion:
    """A token's position code is followed by its group's code, which is folded into the bias of that group's stem."""
    state = _select_encoder_state(state)
    positions, group_codes = state.pop("pos_embed"), state.pop("channel_embed")[0]
    group_codes, positions = F.pad(group_codes, (positions.shape[2], 0)), F.pad(positions, (0, group_codes.shape[1]))
    state |= {"cls_token": state["cls_token"] + positions[:, :1], "patch_embed.pos_embed": positions[:, 1:]}
    for index in range(len(_SATMAE_GROUPS)):
        state[f"patch_embed.proj.{index}.weight"] = state.pop(f"patch_embed.{index}.proj.weight")
        state[f"patch_embed.proj.{index}.bias"] = state.pop(f"patch_embed.{index}.proj.bias") + group_codes[index]
    spec = _SATMAE_SPEC.select_bands([band for group in _SATMAE_GROUPS for band in group])
    changes = {"group_sizes": [*map(len, _SATMAE_GROUPS)]}
    return _Conversion(state, _create_quantized_input(spec), {"patch_size": 8}, changes)


def _convert_dofa(state: State, spec: InputSpec) -> _Conversion:
    """The filters are generated once for the imagery's wavelengths, and are then ordinary weights."""
    wavelengths = {band: value for band in spec.bands if (value := get_dofa_wavelength(band))}
    require(
        wavelengths,
        f"DOFA needs each band's wavelength, and those of {format_truncated_list(spec.bands)} are unknown. Name the "
        "bands with --file-bands, as in B04 or 865nm.",
    )
    state = _select_encoder_state(state)
    filters, bias = _generate_dofa_filters(state, torch.tensor([*wavelengths.values()]))
    state = {key: value for key, value in state.items() if not key.startswith(("patch_embed.", "norm."))}
    state |= {"patch_embed.proj.weight": filters, "patch_embed.proj.bias": bias}
    spec = replace(apply_typical_statistics(spec.select_bands([*wavelengths])), pixel_size=None, pixel_sizes=[])
    arguments = {"global_pool": "avg", "fc_norm": True}
    return _Conversion(state, _create_standardized_input(spec), arguments, {"stem_padding": 1}, ("fc_norm.",))


def get_dofa_wavelength(name: str) -> float | None:
    """Return the wavelength in nanometres that DOFA is given for the band `name`, or None if it has none."""
    band = describe_band(name)
    if band.is_radar:
        return _DOFA_RADAR_NANOMETRES
    if not (nanometres := band.nanometres) or band.sensor == SPECTROMETER:
        return nanometres
    nearest = min(_DOFA_NANOMETRES, key=lambda value: abs(value - nanometres))
    return nearest if abs(nearest - nanometres) <= _DOFA_MAX_GAP_NANOMETRES else nanometres


def _generate_dofa_filters(state: State, nanometres: Tensor) -> tuple[Tensor, Tensor]:
    """Return the filters (D, C, P, P) and the bias (D,) that DOFA's hypernetwork predicts for `nanometres` (C,)."""
    generator = "patch_embed.weight_generator"

    def apply_linear(name: str, values: Tensor) -> Tensor:
        return F.linear(values, state[f"{name}.weight"], state[f"{name}.bias"])

    codes = _encode_positions(nanometres, _DOFA_CODE_WIDTH, torch.float32)  # rounded as in pretraining
    codes = codes + apply_linear("patch_embed.fclayer.w2", apply_linear("patch_embed.fclayer.w1", codes).relu()).relu()
    layer = nn.TransformerEncoderLayer(_DOFA_CODE_WIDTH, _DOFA_HEAD_COUNT, activation="gelu").eval()
    layer.load_state_dict({key: state[f"{generator}.transformer_encoder.layers.0.{key}"] for key in layer.state_dict()})
    outputs = layer(torch.cat([state[f"{generator}.weight_tokens"], codes, state[f"{generator}.bias_token"]]))
    filters = apply_linear(f"{generator}.fc_weight", outputs[-len(codes) - 1 : -1] + codes)
    filters = rearrange(filters, "c (p q d) -> d c p q", p=16, q=16)
    return _DOFA_FILTER_SCALE * filters, _DOFA_FILTER_SCALE * apply_linear(f"{generator}.fc_bias", outputs[-1])


_CONVERTERS: dict[str, Callable[[State, InputSpec], _Conversion]] = {
    "ssl4eo": _convert_ssl4eo,
    "softcon": _convert_softcon,
    "dofa": _convert_dofa,
    "prithvi": _convert_prithvi,
    "terramind": _convert_terramind,
    "satmae": _convert_satmae,
}
