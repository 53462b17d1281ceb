"""What pixel values prove or suggest about their encoding. `radiometry` decides what follows from it."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

import numpy as np

_OFFSET_BANDS = ("B10", "B04", "B02", "B08", "B12")  # darkest first
_NEGATIVE = 950  # with the +1000 offset, lower values are negative reflectance beyond noise
# Atmospheric correction overshoots in shadows and over water, but not down to these values. It subtracts almost
# nothing in the shortwave infrared.
_MIN_POSSIBLE, _MIN_POSSIBLE_SHORTWAVE = 600, 750
_MAX_NEGATIVE_FRACTION, _MAX_SORTED_VALUES = 0.1, 512


class OffsetEvidence(Enum):
    """Whether Sentinel-2 values contain the +1000 offset."""

    ABSENT = auto()  # with the offset, the reflectance would be physically impossible
    LIKELY_ABSENT = auto()
    LIKELY_PRESENT = auto()
    POSSIBLY_PRESENT = auto()  # as in an eighth of clean four-band EuroSAT chips, so it alone rejects no chip
    INCONCLUSIVE = auto()  # as over cloud, snow and desert
    NEGATIVE = auto()  # the user's --offset has made the reflectance impossibly negative


def select_offset_bands(available: Sequence[str]) -> list[str]:
    """Return the Sentinel-2 bands among `available` that are sampled as evidence."""
    bands = [band for band in _OFFSET_BANDS if band in available]
    others = sorted({*available} - {*bands}, key=lambda band: (band not in ("B8A", "B11"), band == "B01", band))
    return bands + others[: max(3 - len(bands), 0)]


def classify_offset(
    bands: list[str], sample_band: Callable[[str], np.ndarray], is_surface: bool = False
) -> OffsetEvidence:
    """Classify the offset from the valid values that `sample_band` returns for each of `bands`.

    `is_surface` says that the values are known to be Level-2A, in which dark surfaces have no haze.
    """
    samples, impossible_fractions = {}, []
    for band in bands:
        if (values := sample_band(band)).size:
            samples[band] = values
            limit = _MIN_POSSIBLE_SHORTWAVE if band in ("B10", "B11", "B12") else _MIN_POSSIBLE
            impossible_fractions.append(compute_fraction_below(values, limit))
            if impossible_fractions[-1] > 0.5 or sum(fraction > 0.1 for fraction in impossible_fractions) > 1:
                return OffsetEvidence.ABSENT
    if not samples:
        return OffsetEvidence.INCONCLUSIVE
    negative_fractions = {band: compute_fraction_below(values, _NEGATIVE) for band, values in samples.items()}
    if sum(fraction > 0.02 for fraction in impossible_fractions) > 1 or (
        max(negative_fractions.values()) > 0.5 and not is_water(samples)
    ):
        return OffsetEvidence.LIKELY_ABSENT
    if (negative_fraction := max(negative_fractions.values())) < _MAX_NEGATIVE_FRACTION:
        return _classify_dark_surfaces(samples, is_surface, negative_fraction)
    return OffsetEvidence.INCONCLUSIVE


def is_water(samples: dict[str, np.ndarray]) -> bool:
    """Whether most of the near infrared is as dark as water with the offset."""
    near_infrared = samples.get("B08", samples.get("B8A"))
    return near_infrared is not None and compute_fraction_below(near_infrared, 1300) > 0.5


def _classify_dark_surfaces(
    samples: dict[str, np.ndarray], is_surface: bool, negative_fraction: float
) -> OffsetEvidence:
    """Look for water, shadow or vegetation, which are nearly black in some band, at just over 1000."""
    minima, lows, medians = {}, {}, {}  # the 1st, 10th and 50th percentile
    for band, values in samples.items():
        ordered = np.sort(values[:: values.size // _MAX_SORTED_VALUES | 1])
        minima[band], lows[band], medians[band] = (float(ordered[ordered.size // divisor]) for divisor in (100, 10, 2))
    if 995 <= lows.get("B10", 0) <= medians.get("B10", 0) < 1060:  # water vapour absorbs all light below high cloud
        return OffsetEvidence.LIKELY_PRESENT
    has_few, has_many = _has_dark_surface(minima), _has_dark_surface(lows)
    if is_surface and ((has_few and negative_fraction < 0.01) or (has_many and negative_fraction < 0.05)):
        return OffsetEvidence.LIKELY_PRESENT
    if not has_many:
        return OffsetEvidence.POSSIBLY_PRESENT if has_few and negative_fraction < 0.01 else OffsetEvidence.INCONCLUSIVE
    blue, red = lows.get("B02"), lows.get("B04")
    # Haze raises dark surfaces too, but raises blue most.
    if blue and red and (infrared_band := next((band for band in ("B08", "B8A") if band in lows), None)):
        infrared = lows[infrared_band]
        is_dark_water = infrared < min(1200, red) and blue < red + 150
        is_shadow = infrared < 1500 and blue < min(red - 80, 1300)
        is_vegetation = medians[infrared_band] - 2600 > medians["B04"] > medians["B02"] - 30 and medians["B04"] < 1700
        if is_dark_water or is_shadow or (is_vegetation and blue < red + 30):
            return OffsetEvidence.LIKELY_PRESENT
    return OffsetEvidence.POSSIBLY_PRESENT


def _has_dark_surface(percentiles: dict[str, float]) -> bool:
    """Bare soil is red, and cloud is bright in blue. Other surfaces are dark in some band beyond green."""
    blue, red = percentiles.get("B02"), percentiles.get("B04")
    is_dark = any(value < 1500 for band, value in percentiles.items() if band not in ("B01", "B02", "B03", "B10"))
    return is_dark and not (blue and (blue >= 2300 or (red and red >= blue + 300)))


def may_contain_offset(samples: Iterable[np.ndarray]) -> bool:
    """A precondition of LIKELY_PRESENT and POSSIBLY_PRESENT, which most scenes fail on their first band's sample."""
    return all(compute_fraction_below(values, _NEGATIVE) < _MAX_NEGATIVE_FRACTION for values in samples)


def is_mostly_impossible(samples: Iterable[np.ndarray]) -> bool:
    """Whether subtracting 1000 would make most of a band's sample impossibly negative."""
    return any(compute_fraction_below(values, _MIN_POSSIBLE) > 0.5 for values in samples)


def compute_fraction_below(values: np.ndarray, limit: float) -> float:
    return np.count_nonzero(values < limit) / max(values.size, 1)


def is_too_bright_for_power(samples: dict[str, np.ndarray]) -> bool:
    """Whether most values exceed 1, which as power (0 dB) is rare even in a city."""
    return compute_fraction_below(np.concatenate([*samples.values()]), 1) < 0.5


def list_radar_units(samples: dict[str, np.ndarray]) -> list[str]:
    """Return the units that the non-empty backscatter `samples`, by polarisation, can have."""
    values = np.concatenate([*samples.values()])
    negative_values = values[values < -1]  # noise removal leaves power just below 0, and a fill value is constant
    has_negatives = negative_values.size and (np.ptp(negative_values) > 0 or negative_values.size > values.size / 2)
    # Cubic resampling overshoots below 0 beside bright targets, but leaves most linear values between 0 and 1.
    if has_negatives and np.count_nonzero((values > 0) & (values < 1)) <= values.size / 2:
        if compute_fraction_below(values, -100) < 0.05:
            return ["db"]
        is_scaled = compute_fraction_below(values, -6000) < 0.05 <= compute_fraction_below(values, -500)
        return ["db-x100"] if is_scaled else []
    medians = {band: float(np.median(band_values)) for band, band_values in samples.items()}
    if min(medians.values()) > 3:  # brighter than any extended surface in linear units
        return ["db", "amplitude", "power"]
    co_polarised, cross_polarised = medians.get("VV", medians.get("HH", 0)), medians.get("VH", medians.get("HV", 0))
    # As power, natural surfaces stay under -11 dB in cross-polarisation, and 5 dB or more under co-polarisation.
    may_be_amplitude = cross_polarised > 0.08 and 1.3 < co_polarised / cross_polarised < 3.3
    return ["amplitude", "power"] if may_be_amplitude else ["power"]
