"""Resolves each product's scale, offset, units and processing level, whatever bands are selected.

The user's flags take precedence, then the product's metadata. Pixel values can contradict the metadata, which raises
`UserError`, or decide what the metadata leaves ambiguous if only one alternative is physically possible.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bimim.bands import (
    DECIBELS,
    LANDSAT_SENSORS,
    RAW,
    SENTINEL_2,
    SPECTROMETER,
    describe_band,
    get_base_band,
)
from bimim.errors import UserError
from shards.format import Encoding
from shards.reading import instance_property, pixel_evidence
from shards.reading.options import ReadOptions
from shards.reading.pixel_evidence import OffsetEvidence
from shards.reading.product_metadata import ProductMetadata, parse_radar_units
from shards.reading.raster import get_file_name
from shards.reading.stored import Layer, SceneFiles, StoredBands
from shards.reading.units import (
    DECIBELS_PER_DECADE,
    RADAR_ADVICE,
    compute_decibels,
    convert_tagged_calibration,
    infer_reflectance_units,
)

OFFSET_FROM_NAME, OFFSET_REMOVED = "baseline in the product name", "already removed by the provider"
_STAC_ORIGIN, _MAX_SAMPLED_BANDS = "STAC item", 4
_OFFSET_ADVICE = "Pass --offset 0 if the provider has removed the offset, or --offset -1000 if it has not."


class AmbiguousRadiometryError(UserError):
    """Neither metadata nor pixel values determine a product's encoding. The rest of its collection may."""


class Calibration(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    origin: str = "none"


@dataclass(frozen=True)
class CollectionPrior:
    """What the conclusive products of a collection show, for the products whose own pixels are inconclusive."""

    is_offset_removed: bool = False
    radar_units: str | None = None


class Radiometry(NamedTuple):
    """How the `stored` bands become physical values: `convert_to_decibels`, then `encoding`."""

    stored: StoredBands
    encoding: Encoding
    calibrations: list[Calibration]
    units: list[str | None]  # None if there is no valid pixel to infer them from
    level: str | None  # the processing level of the optical bands, if it is known
    radar_units: str | None  # as stored
    linear_radar_bands: list[tuple[int, Calibration, int]]  # band index, calibration, decibels per decade

    def convert_to_decibels(self, raw: np.ndarray) -> np.ndarray:
        """Convert the linear radar bands of `raw` (C, H, W) in place."""
        for index, (scale, offset, _), factor in self.linear_radar_bands:
            raw[index] = compute_decibels(raw[index] * scale + offset, factor)
        return raw


def resolve_radiometry(bands: list[str], resolvers: Sequence["RadiometryResolver"], stored: StoredBands) -> Radiometry:
    """Resolve each of `bands` with the one of `resolvers` whose product has it."""
    calibrations, linear_radar_bands, level, radar_units = [Calibration()] * len(bands), [], None, None
    units: list[str | None] = [RAW] * len(bands)
    for resolver in resolvers:
        for index, band in enumerate(bands):
            if band not in resolver.layers:
                continue
            scale, offset, _ = calibrations[index] = resolver.resolve_calibration(band)
            if describe_band(band).is_reflective:
                units[index], level = resolver.reflectance_units, level or resolver.level
            elif describe_band(band).is_radar:
                radar_units = radar_units or resolver.radar_units
                units[index] = RAW if resolver.radar_units == RAW else DECIBELS
                if factor := DECIBELS_PER_DECADE.get(resolver.radar_units or ""):
                    linear_radar_bands.append((index, calibrations[index], factor))
                    calibrations[index] = Calibration()
                elif resolver.radar_units == "db-x100":
                    calibrations[index] = Calibration(scale / 100, offset / 100, "dB x 100")
    encoding = Encoding(stored.dtype, stored.nodata, *np.array([values[:2] for values in calibrations], np.float64).T)
    return Radiometry(stored, encoding, calibrations, units, level, radar_units, linear_radar_bands)


@dataclass
class RadiometryResolver:
    """Resolves one product. `layers` are all its layers, so that the evidence does not depend on the selected bands."""

    files: SceneFiles
    layers: dict[str, Layer]
    metadata: ProductMetadata
    options: ReadOptions
    prior: CollectionPrior
    samples: dict[str, np.ndarray] = field(default_factory=dict)  # valid stored values, by band

    def resolve_calibration(self, band: str) -> Calibration:
        calibration, options, description = self._read_calibration(band), self.options, describe_band(band)
        if (description.is_reflective or description.sensor == SPECTROMETER) and calibration.origin != "MTL":
            if options.scale is not None:
                offset = calibration.offset * options.scale / calibration.scale
                calibration = Calibration(options.scale, offset, calibration.origin)
            if options.offset is not None:
                return Calibration(calibration.scale, options.offset, "--offset")
        if description.sensor != SENTINEL_2 or options.scale is not None:
            return calibration
        if calibration.origin == "none" and self.metadata.hints.has_offset_baseline:
            calibration = Calibration(1, -1000, OFFSET_FROM_NAME)
        if calibration.offset < 0 and self._is_offset_removed(calibration.origin):
            return Calibration(calibration.scale, 0, OFFSET_REMOVED)
        return calibration

    def _read_calibration(self, band: str) -> Calibration:
        """Return the calibration that the metadata declares for `band`."""
        (file_index, number), description, metadata = self.layers[band], describe_band(band), self.metadata
        if metadata.source.stac and (declared := self.files.find_stac_band(self.layers[band])) and declared.scale:
            scale, offset = convert_tagged_calibration(band, declared.scale, declared.offset or 0)
            if scale != 1 or declared.offset is not None:  # Sentinel-2's scale alone leaves its offset open
                return Calibration(scale, offset, _STAC_ORIGIN)
        dataset = self.files.get_dataset(file_index)
        scale, offset = dataset.scales[number - 1], dataset.offsets[number - 1]
        if (scale, offset) != (1, 0):
            return Calibration(*convert_tagged_calibration(band, scale, offset), "file tags")
        if not description.is_reflective:
            return Calibration()
        if metadata.hints.is_browser_export and dataset.dtypes[number - 1] == "uint16":
            return Calibration(10_000 / 65_535, 0, "Copernicus Browser's file name")
        if description.sensor == SENTINEL_2:
            if scaling := metadata.get_sentinel_2_scaling(get_base_band(band)):
                return Calibration(*scaling, "product metadata")
            tags = dataset.tags(number)
            if tagged_offset := tags.get("BOA_ADD_OFFSET") or tags.get("RADIO_ADD_OFFSET"):
                return Calibration(1, float(tagged_offset), "file tags")
        elif description.sensor in LANDSAT_SENSORS:
            if scaling := metadata.get_landsat_scaling(get_base_band(band)):
                return Calibration(*scaling, "MTL")
            if metadata.hints.is_collection_2_surface:
                return Calibration(0.275, -2000.0, "product name")
        return Calibration()

    def _is_offset_removed(self, origin: str) -> bool:
        """Some providers subtract the offset and keep the name or the XML that declares it."""
        source, is_earth_search = self.metadata.source, self.metadata.hints.is_earth_search
        if (self.metadata.sentinel_2_text or source.stac) and source.files[0].lower().endswith(".jp2"):
            return False  # ESA's JPEG 2000 files are never rescaled, and sampling them takes seconds
        if self.metadata.declares_offset_removed:
            return True
        evidence = self.offset_evidence
        if origin == _STAC_ORIGIN and not is_earth_search:  # items are often generated from the original product's XML
            return evidence is OffsetEvidence.ABSENT
        if origin != OFFSET_FROM_NAME and not is_earth_search:
            if evidence is OffsetEvidence.ABSENT:
                raise UserError(
                    f"{source.name} declares Sentinel-2's +1000 offset in its {origin}, but subtracting it gives "
                    f"impossibly negative reflectance. {_OFFSET_ADVICE}"
                )
            return False
        if evidence in (OffsetEvidence.ABSENT, OffsetEvidence.LIKELY_PRESENT):
            return evidence is OffsetEvidence.ABSENT
        if not self.prior.is_offset_removed and (is_earth_search or evidence is OffsetEvidence.LIKELY_ABSENT):
            raise AmbiguousRadiometryError(
                f"{source.name} has a processing baseline with Sentinel-2's +1000 offset, but its provider may have "
                f"removed it, and the pixel values are inconclusive. {_OFFSET_ADVICE}"
            )
        return self.prior.is_offset_removed

    @instance_property
    def offset_evidence(self) -> OffsetEvidence:
        bands = _select_offset_bands(tuple(self.layers))
        return pixel_evidence.classify_offset(bands, self._sample_digital_numbers, is_surface=self.level == "L2A")

    def iterate_offset_samples(self) -> Iterator[np.ndarray]:
        """Lazily sample the Sentinel-2 bands that give evidence of the offset, darkest first."""
        return map(self._sample_digital_numbers, _select_offset_bands(tuple(self.layers)))

    @instance_property
    def reflectance_units(self) -> str | None:
        """The units of the reflective bands, or None without a valid pixel."""
        bands = [band for band in self.layers if describe_band(band).is_reflective]
        dtype, is_unscaled = self.files.get_dtype(self.layers[bands[0]]), self.resolve_calibration(bands[0]).scale == 1
        sampled_bands = bands[:: -(-len(bands) // _MAX_SAMPLED_BANDS)]
        samples = (self._sample_values(band, self.resolve_calibration(band)) for band in sampled_bands)
        return infer_reflectance_units(bands[0], dtype, is_unscaled, samples)

    @instance_property
    def radar_units(self) -> str | None:
        """One of the values of --radar-units, RAW for uncalibrated integers, or None without a valid pixel."""
        if self.options.radar_units:
            return self.options.radar_units
        bands = [band for band in self.layers if describe_band(band).is_radar][:_MAX_SAMPLED_BANDS]
        layer = self.layers[bands[0]]
        dtype, name = self.files.get_dtype(layer), self.files.names[layer.file_index]
        is_integer = dtype.kind != "f" and self._read_calibration(bands[0]).origin == "none"
        if is_integer and dtype.kind == "u":
            return RAW
        samples = {band: self._sample_values(band, self._read_calibration(band)) for band in bands}
        if not (samples := {band: values for band, values in samples.items() if values.size}):
            return None
        candidates, declared_units = pixel_evidence.list_radar_units(samples), self._read_radar_units(*layer)
        is_logarithmic = "power" not in candidates
        if is_integer and not is_logarithmic and declared_units != "db":
            return RAW
        if declared_units and candidates:
            if (declared_units != "db" and is_logarithmic) or (declared_units == "db" and candidates == ["power"]):
                problem = f"declares its radar values as {declared_units}, but they look like {candidates[0]}"
                raise UserError(f"{name} {problem}. {RADAR_ADVICE}.")
            return candidates[0] if is_logarithmic else declared_units
        if self.prior.radar_units == "db" and not is_logarithmic and pixel_evidence.is_too_bright_for_power(samples):
            return "db"
        if len(candidates) == 1:
            return candidates[0]
        if self.prior.radar_units in (candidates or ["db-x100"]):
            return self.prior.radar_units
        problem = f"could be {' or '.join(candidates)}" if candidates else "are dB on an unknown scale"
        raise AmbiguousRadiometryError(
            f"{name} does not declare its radar units, and its values {problem}. {RADAR_ADVICE}, or set its scale tag."
        )

    def _read_radar_units(self, file_index: int, number: int) -> str | None:
        dataset = self.files.get_dataset(file_index)
        tags = {key.lower(): value for key, value in dataset.tags(number).items()}
        labels = (dataset.units[number - 1], tags.get("units"), tags.get("unit"), dataset.descriptions[number - 1])
        return parse_radar_units(get_file_name(self.files.paths[file_index]), *labels)

    @instance_property
    def level(self) -> str | None:
        if level := self.options.level or self.metadata.level:
            return level
        band = next(band for band in map(describe_band, self.layers) if band.is_reflective)
        (file_index, number), source = self.layers[band.name], self.metadata.source
        dataset = self.files.get_dataset(file_index)
        if band.sensor in LANDSAT_SENSORS:
            labels = f"{dataset.descriptions[number - 1]} {source.files[0].rpartition('/')[2]}"
            return "L2" if "sr_b" in labels.lower() else None
        if band.sensor != SENTINEL_2:
            return None
        if "BOA_ADD_OFFSET" in (tags := dataset.tags(number)):
            return "L2A"
        if "RADIO_ADD_OFFSET" in tags or "B10" in self.layers:  # atmospheric correction drops B10, but not B01 or B09
            return "L1C"
        has_scl = "scl" in self.layers or re.search(r"(?i)(?<![a-z])scl(?![a-z])[^/]*$", source.cloud_file or "")
        has_level_2_layers = has_scl or self.layers.keys() >= {"B01", "B09"}
        return self.metadata.hints.directory_level or ("L2A" if has_level_2_layers else None)

    def _sample_values(self, band: str, calibration: Calibration) -> np.ndarray:
        if band not in self.samples:
            self.samples[band] = self.files.sample_valid_values(band, self.layers[band])
        values, (scale, offset, _) = self.samples[band], calibration
        return values if (scale, offset) == (1, 0) else values * np.float32(scale) + np.float32(offset)

    def _sample_digital_numbers(self, band: str) -> np.ndarray:
        """Return values on the scale of reflectance x 10,000, with no offset applied."""
        return self._sample_values(band, Calibration(self.options.scale or self._read_calibration(band).scale))


@lru_cache(maxsize=256)
def _select_offset_bands(layer_names: tuple[str, ...]) -> list[str]:
    bands = [name for name in layer_names if describe_band(name).sensor == SENTINEL_2]
    return pixel_evidence.select_offset_bands(bands)
