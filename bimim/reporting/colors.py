"""RGB composites of bands, and class colours. This module imports no matplotlib."""

import colorsys
import re
from collections.abc import Sequence

import numpy as np

from bimim.bands import SPECTROMETER, describe_band, find_nearest_wavelength, group_by_source

_COMPOSITE_NANOMETRES = {"true colour": (665, 560, 490), "false colour": (835, 665, 560)}
_MAX_GAP_NANOMETRES = 60
_COLORS_BY_PATTERN = {
    "water|river|lake|sea|flood": (58, 122, 194),
    "forest|trees?|wood": (34, 105, 60),
    "crop|arable": (166, 200, 88),
    "grass|pasture|meadow": (110, 190, 130),
    "bare|soil|sand|fallow|dry": (216, 188, 140),
    "town|urban|built|residential": (200, 60, 55),
    "cloud|snow|ice": (235, 235, 240),
}
_PALETTE = [
    (230, 159, 0), (136, 78, 160), (86, 180, 233), (240, 228, 66), (204, 121, 167), (0, 158, 145), (140, 86, 45),
    (40, 50, 120), (255, 110, 90), (120, 120, 20), (190, 170, 235), (110, 20, 60), (150, 235, 215), (90, 90, 90),
]  # fmt: skip


def find_composites(bands: Sequence[str]) -> dict[str, list[int]]:
    """Return the red, green and blue band indices of each composite that `bands` allow. There is at least one."""
    composites = {}
    for title, targets in _COMPOSITE_NANOMETRES.items():
        names = {target: find_nearest_wavelength(target, bands) or bands[0] for target in targets}
        if all(abs((describe_band(names[target]).nanometres or 0) - target) <= _MAX_GAP_NANOMETRES for target in names):
            composites[title] = [bands.index(name) for name in names.values()]
    source_indices = group_by_source(bands)[0]
    # The first and last bands of a cube are mostly noise.
    fractions = (0.25, 0.14, 0.07) if describe_band(bands[source_indices[0]]).sensor == SPECTROMETER else (1, 0.5, 0)
    fallback = [source_indices[int(fraction * (len(source_indices) - 1))] for fraction in fractions]
    return composites or {", ".join(bands[index] for index in fallback): fallback}


def compute_stretch_limits(values: np.ndarray) -> np.ndarray:
    """Return the black and white points of `values` (..., 3, H, W), as (2, 3, 1, 1)."""
    channels = [channel[np.isfinite(channel)] for channel in np.moveaxis(values, -3, 0)]
    low, high = np.array([np.percentile(channel, [1, 99]) if channel.size else [0, 1] for channel in channels]).T
    # A black point for each channel removes haze; one shared range keeps the colour balance.
    return np.stack([low, low + max((high - low).max(), 1e-9)])[..., None, None]


def convert_to_rgb(values: np.ndarray, limits: np.ndarray | None = None) -> np.ndarray:
    """Stretch `values` (3, H, W) between `limits` to bytes (H, W, 3). NaN becomes grey."""
    low, high = compute_stretch_limits(values) if limits is None else limits
    scaled = np.clip((values - low) / (high - low), 0, 1) ** 0.75
    return (np.nan_to_num(scaled, nan=0.5) * 255).astype(np.uint8).transpose(1, 2, 0)


def assign_class_colors(class_names: list[str]) -> np.ndarray:
    """Return distinct colours as bytes (classes, 3). Common land-cover names get their conventional colour."""
    conventional, palette = dict(_COLORS_BY_PATTERN), iter(_PALETTE)
    colors = np.zeros((len(class_names), 3), np.uint8)
    for index, name in enumerate(class_names):
        pattern = next((pattern for pattern in conventional if re.search(rf"\b({pattern})", name.lower())), None)
        generated = colorsys.hsv_to_rgb(index * 0.618 % 1, 0.45 + index % 3 * 0.2, 0.9 - index % 4 * 0.12)
        colors[index] = conventional.pop(pattern) if pattern else next(palette, 255 * np.array(generated))
    return colors
