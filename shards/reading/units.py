"""The units of stored values, and their conversion."""

from collections.abc import Iterable

import numpy as np

from bimim.bands import EIGHT_BIT, LANDSAT_SENSORS, RAW, REFLECTANCE, UNIT_REFLECTANCE, describe_band
from shards.reading.pixel_evidence import compute_fraction_below

DECIBELS_PER_DECADE = {"power": 10, "amplitude": 20}
RADAR_ADVICE = "Pass --radar-units db, db-x100, power or amplitude"


def compute_decibels(values: np.ndarray, decibels_per_decade: int) -> np.ndarray:
    """Convert linear radar `values` to dB, with a lower limit of -60 dB."""
    return decibels_per_decade * np.log10(np.maximum(values, 10 ** (-60 / decibels_per_decade)))


def convert_tagged_calibration(band: str, scale: float, offset: float) -> tuple[float, float]:
    """Return a file's `scale` and `offset` tags, changed to give reflectance x 10,000 where they give 0..1."""
    multiplier = 10_000 if describe_band(band).is_reflective and scale < 0.01 else 1
    return round(scale * multiplier, 9), round(offset * multiplier, 6)


def infer_reflectance_units(band: str, dtype: np.dtype, is_unscaled: bool, samples: Iterable[np.ndarray]) -> str | None:
    """Return the units of the reflective bands of `band`'s sensor, or None without a valid pixel.

    `samples` yields valid, calibrated values. It is consumed only if the stored `dtype` does not decide.
    """
    is_unscaled_landsat = is_unscaled and describe_band(band).sensor in LANDSAT_SENSORS
    if dtype == np.uint8 and is_unscaled:
        return EIGHT_BIT
    if dtype.kind != "f" and not is_unscaled_landsat:
        return REFLECTANCE
    if not (values := np.concatenate([*samples])).size:
        return None
    if compute_fraction_below(values, 2) > 0.99:
        return UNIT_REFLECTANCE
    # Landsat's 16-bit digital numbers start at 5,000 or more.
    return RAW if is_unscaled_landsat and compute_fraction_below(values, 4500) < 0.1 else REFLECTANCE
