"""Assigns the imagery's bands to a pretrained network's input channels, and converts their units and level."""

import logging
from dataclasses import replace

from bimim.bands import (
    EIGHT_BIT,
    PRESETS,
    REFLECTANCE,
    UNIT_REFLECTANCE,
    describe_band,
    find_nearest_band,
    get_base_band,
)
from bimim.errors import format_truncated_list, require
from bimim.models.config import InputSpec
from bimim.models.native_config import ChannelSource
from bimim.pretrained.options import Statistics

log = logging.getLogger(__name__)
WHITE_REFLECTANCE = 2750  # the reflectance x 10,000 that is white in EuroSAT's RGB images
_MAX_GAP_NANOMETRES = 35  # between two bands that are treated as the same
_MIN_MATCH_COUNT = 3
_UNIT_FACTORS = {
    (UNIT_REFLECTANCE, REFLECTANCE): 10_000,
    (REFLECTANCE, EIGHT_BIT): 255 / WHITE_REFLECTANCE,
    (UNIT_REFLECTANCE, EIGHT_BIT): 10_000 * 255 / WHITE_REFLECTANCE,
}


def create_reflectance_spec(bands: list[str], mean: list[float], std: list[float], level: str | None) -> InputSpec:
    """Return the specification of Sentinel-2 imagery at 10 m."""
    units, levels = [REFLECTANCE] * len(bands), [level] if level else []
    return InputSpec(bands=[*bands], units=units, mean=mean, std=std, pixel_size=10, levels=levels)


# The statistics that SSL4EO-S12 publishes for the same worldwide scenes at both levels.
SENTINEL_2_SPECS = {
    "L1C": create_reflectance_spec(
        PRESETS["s2-l1c"],
        [1605.6, 1390.8, 1314.9, 1363.5, 1549.4, 2091.7, 2371.7, 2299.9, 2560.3, 830.1, 22.1, 2177.1, 1524.1],
        [786.8, 850.3, 875.1, 1138.8, 1122.2, 1161.6, 1274.4, 1248.4, 1345.5, 577.3, 51.2, 1336.1, 1136.5],
        "L1C",
    ),
    "L2A": create_reflectance_spec(
        PRESETS["s2-l2a"],
        [752.4, 884.3, 1144.2, 1297.5, 1624.9, 2194.6, 2422.2, 2517.8, 2581.6, 2645.5, 2368.5, 1805.1],
        [1108.0, 1155.2, 1183.6, 1368.1, 1370.3, 1355.6, 1416.5, 1474.8, 1439.3, 1582.3, 1455.5, 1343.5],
        "L2A",
    ),
}


def get_level(spec: InputSpec) -> str | None:
    """Return the processing level of `spec`, or None if it is unknown or mixed."""
    return spec.levels[0] if len(spec.levels) == 1 else None


def apply_typical_statistics(spec: InputSpec) -> InputSpec:
    """Return `spec` with worldwide statistics for its Sentinel-2 bands of reflectance."""
    typical = SENTINEL_2_SPECS["L2A" if get_level(spec) == "L2A" else "L1C"]
    mean, std = [*spec.mean], [*spec.std]
    for index, band in enumerate(map(get_base_band, spec.bands)):
        if band in typical.bands and (factor := _get_unit_factor(spec.units[index], REFLECTANCE)):
            mean[index], std[index] = (value / factor for value in _get_moments(typical, band))
    return replace(spec, mean=mean, std=std)


def create_typical_spec(bands: list[str]) -> InputSpec:
    """Return the specification without data. As for files, the atmospheric bands imply the processing level."""
    levels = ["L1C"] if "B10" in bands else ["L2A"] if {"B01", "B09"} <= {*bands} else []
    return apply_typical_statistics(replace(InputSpec.create_nominal(bands), levels=levels))


def match_similar_bands(channel_bands: list[str], bands: list[str]) -> dict[int, int]:
    """Map the index of each channel to that of a band in `bands` at about its wavelength, if there is one."""
    matches = {}
    for channel, name in enumerate(channel_bands):
        if nearest := find_nearest_band(name, bands):
            gap = (describe_band(nearest).nanometres or 0) - (describe_band(name).nanometres or 0)
            if abs(gap) <= _MAX_GAP_NANOMETRES:
                matches[channel] = bands.index(nearest)
    return matches


def match_channels(channel_bands: list[str], bands: list[str]) -> dict[int, int]:
    """As `match_similar_bands`, but with under three matches, the other channels get evenly spaced unused bands."""
    matches = match_similar_bands(channel_bands, bands)
    if len(matches) < min(len(channel_bands), _MIN_MATCH_COUNT):
        unused = [band for band in range(len(bands)) if band not in matches.values()] or list(range(len(bands)))
        unmatched = [channel for channel in range(len(channel_bands)) if channel not in matches]
        matches |= {channel: unused[index * len(unused) // len(unmatched)] for index, channel in enumerate(unmatched)}
    return matches


def map_channels(name: str, pretraining: InputSpec, data: InputSpec, statistics: Statistics) -> list[ChannelSource]:
    """Return the source in `data` of each channel of the network `name`, which was trained on `pretraining`."""
    matches = similar = match_similar_bands(pretraining.bands, data.bands)
    if pretraining.bands == PRESETS["rgb"]:  # a network for photographs also finds shapes in false colour
        matches = match_channels(pretraining.bands, data.bands)
    require(
        len(matches) >= min(len(pretraining.bands), _MIN_MATCH_COUNT),
        f"{name} takes {format_truncated_list(pretraining.bands, 13)}, and fewer than {_MIN_MATCH_COUNT} of them "
        f"resemble the imagery's {format_truncated_list(data.bands, 13)}. Choose dofa-base, which takes any "
        "wavelengths and radar, or a timm model.",
    )
    data_level, level = get_level(data), get_level(pretraining)
    converts_level = statistics == "auto" and {data_level, level} == SENTINEL_2_SPECS.keys()
    sources, is_level_converted = [ChannelSource(None)] * len(pretraining.bands), False
    for channel, index in matches.items():
        band, units = data.bands[index], pretraining.units[channel]
        factor = _get_unit_factor(data.units[index], units)
        if statistics == "data" or factor is None or channel not in similar:
            target_moments = _get_moments(pretraining, pretraining.bands[channel])
            gain, shift = _match_moments(_get_moments(data, band), target_moments)
        elif converts_level and units == REFLECTANCE and band in SENTINEL_2_SPECS["L2A"].bands:
            level_moments = (_get_moments(SENTINEL_2_SPECS[str(key)], band) for key in (data_level, level))
            gain, shift = _match_moments(*level_moments)
            gain, is_level_converted = gain * factor, True
        else:
            gain, shift = factor, 0
        sources[channel] = ChannelSource(band, float(gain), float(shift))
    if is_level_converted:
        log.info(f"The {data_level} values are converted to {level}, as {name} expects (--model.statistics).")
    return sources


def log_channel_sources(name: str, pretraining: InputSpec, data: InputSpec, sources: list[ChannelSource]) -> None:
    pairs = [(source.band, channel) for source, channel in zip(sources, pretraining.bands, strict=True)]
    groups = {
        f"{name} takes": [band if band == channel else f"{band} (as {channel})" for band, channel in pairs if band],
        "Channels that the imagery lacks, which get their mean": [channel for band, channel in pairs if not band],
        "Bands that are used only after training": [band for band in data.bands if band not in dict(pairs)],
    }
    for title, names in groups.items():
        if names:
            log.info(f"{title}: {format_truncated_list(names, 20)}.")
    if data.pixel_sizes and pretraining.get_resampling_factors(data.pixel_sizes[0]) != (1, 1):
        log.info(f"{name} was pretrained on pixels of {pretraining.pixel_size:g} m. The imagery is not resampled.")


def _get_unit_factor(units: str, target_units: str) -> float | None:
    return 1 if units == target_units else _UNIT_FACTORS.get((units, target_units))


def _get_moments(spec: InputSpec, band: str) -> tuple[float, float]:
    return spec.mean[spec.bands.index(band)], spec.std[spec.bands.index(band)]


def _match_moments(source: tuple[float, float], target: tuple[float, float]) -> tuple[float, float]:
    """Return the gain and shift that give values with the mean and std `source` those of `target`."""
    gain = target[1] / (source[1] or 1)
    return gain, target[0] - gain * source[0]
