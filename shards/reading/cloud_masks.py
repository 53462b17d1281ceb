"""Selects and decodes cloud layers by the names that providers give them."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from shards.reading.band_names import compile_token

CloudDecoder = Callable[[np.ndarray], np.ndarray]


def _has_bits(layer: np.ndarray, mask: int) -> np.ndarray:
    return (np.nan_to_num(layer).astype(np.uint16) & mask) != 0


# In order of preference. Each decoder marks cloud and, where the layer has it, cloud shadow.
_DECODERS: dict[str, CloudDecoder] = {
    "scl": lambda layer: np.isin(layer, (3, 8, 9, 10)),
    "qa_pixel|pixel_qa_c2": lambda layer: _has_bits(layer, 1 << 3 | 1 << 4),
    "pixel_qa": lambda layer: _has_bits(layer, 1 << 3 | 1 << 5),
    # Landsat Collection 1: bit 4 is cloud, and bits 7 and 8 together are shadow at high confidence.
    "bqa": lambda layer: _has_bits(layer, 1 << 4) | (_has_bits(layer, 1 << 7) & _has_bits(layer, 1 << 8)),
    "fmask": lambda layer: _has_bits(layer, 1 << 1 | 1 << 3) & (layer != 255),
    "clm_(?:r[12]|xs)": lambda layer: layer > 0,  # THEIA: every bit is a type of cloud or shadow
    "msk_cldprb|cldprb|cld|(?:cloud_?)?probability|cloud_?prob": lambda layer: (layer > 50) & (layer <= 100),
    "qa60": lambda layer: _has_bits(layer, 3 << 10),
    "cloud_?mask|clouds?|clm|msk_classi": lambda layer: (layer > 0) & (layer != 255),
}
_PATTERNS = [*map(compile_token, _DECODERS)]
CLOUD_SUFFIX = re.compile(rf"[_. -](?:{'|'.join(_DECODERS)})$", re.IGNORECASE)  # of a cloud file's stem
_CLOUD_CLASS = re.compile(r"cloud(?![ _-]*(forest|free))|cirrus", re.IGNORECASE)


def has_cloud_class(class_names: Iterable[str]) -> bool:
    """Whether a model with `class_names` labels clouds, so that they must not be masked in its input."""
    return any(map(_CLOUD_CLASS.search, class_names))


def _get_priority(name: str) -> int | None:
    return next((index for index, pattern in enumerate(_PATTERNS) if pattern.search(name)), None)


def select_cloud_layer(names: dict[str, str]) -> str | None:
    """Return the key of the preferred cloud layer among the values of `names`, or None if there is none."""
    ranked = [(priority, name, key) for key, name in names.items() if (priority := _get_priority(name)) is not None]
    return min(ranked)[2] if ranked else None


def is_cloud_layer_name(name: str, qualifier: str) -> bool:
    """Whether `name` is a cloud layer's name with `qualifier`, such as a date or a scene's name, before or after it."""
    stems = [name.removeprefix(qualifier)] * name.startswith(qualifier)
    stems += [name.removesuffix(qualifier)] * name.endswith(qualifier)
    return any(pattern.fullmatch(stem.strip("_. -")) for stem in stems for pattern in _PATTERNS)


def get_cloud_decoder(name: str) -> CloudDecoder:
    return [*_DECODERS.values()][_get_priority(name) or 0]
