"""The stored values that are not measurements: nodata, untagged fill and saturation."""

from functools import lru_cache

import numpy as np

from bimim.bands import SENTINEL_2, describe_band

_COMMON_FILLS, THEIA_FILL = (-9999, -32767, -32768), -10_000
_MAX_FLOAT = 1e30  # beyond it lie the extremes of float32 and NetCDF's default fill


@lru_cache(maxsize=4096)
def list_invalid_values(
    band: str, dtype: np.dtype, tag: float | None, has_full_range: bool
) -> tuple[float | None, tuple[int, ...]]:
    """Return the nodata value of `band`, and the fill and saturation values that are invalid whatever its `tag` is.

    Without a usable tag, satellite products use 0 as nodata, and 8-bit photographs have none. `has_full_range` is
    True for a product that scales its measurements up to 65535.
    """
    description, is_integer = describe_band(band), dtype.kind in "iu"
    minimum, maximum = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    fill = tag
    if tag is None or not (np.isfinite(tag) and minimum <= tag <= maximum):
        is_photograph = dtype == np.uint8 and description.sensor != SENTINEL_2
        fill = 0.0 if (description.is_reflective or description.is_radar) and not is_photograph else None
    values: tuple[int, ...] = _COMMON_FILLS if fill is None else ()
    if description.is_optical or description.is_radar:
        values = (*_COMMON_FILLS, THEIA_FILL, *([] if has_full_range else [32_767 if dtype == np.int16 else 65_535]))
    return fill, tuple(value for value in values if minimum <= value <= maximum and not (is_integer and value == fill))


def may_hold_reserved_values(block: np.ndarray) -> bool:
    """Test the range of `block`, which is much faster than `find_reserved_values` and excludes most blocks."""
    if block.dtype.itemsize == 1 or not block.size:
        return False
    if block.dtype == np.int16 and block.view(np.uint16).max() < 32_767:  # one pass excludes negative values too
        return False
    if np.fmax.reduce(block, None) >= (32_767 if block.dtype == np.int16 else 65_535):
        return True
    return block.dtype.kind != "u" and bool(np.fmin.reduce(block, None) <= max(_COMMON_FILLS))


def find_reserved_values(values: np.ndarray, reserved_values: tuple[int, ...]) -> np.ndarray:
    is_reserved = np.abs(values) > _MAX_FLOAT if values.dtype.kind == "f" else np.zeros(values.shape, bool)
    for reserved_value in reserved_values:
        is_reserved |= values == reserved_value
    return is_reserved


def select_valid_values(values: np.ndarray, fill: float | None, reserved_values: tuple[int, ...]) -> np.ndarray:
    is_valid = values != 0  # zero fill also occurs in files that declare another nodata value
    if fill:
        is_valid &= values != fill
    if values.dtype.kind == "f":
        is_valid &= np.isfinite(values)
    if may_hold_reserved_values(values):
        is_valid &= ~find_reserved_values(values, reserved_values)
    return values if np.count_nonzero(is_valid) == len(values) else values[is_valid]
