"""Calibrates the stored images of indexed samples, and infers from a random sample of them how to do so."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bimim.bands import DECIBELS, RAW, REFLECTANCE, SENTINEL_2, SPECTROMETER, describe_band
from bimim.errors import UserError, require
from shards.format import Encoding
from shards.index_format import OFFSET_FROM_PIXELS, OFFSET_FROM_PRODUCT, SampleRadiometry
from shards.reading import invalid_values, pixel_evidence, units
from shards.reading.pixel_evidence import OffsetEvidence

SENTINEL_2_OFFSET = -1000.0
_SAMPLED_SIZE, _VALIDITY_ROW_COUNT = 32, 8  # rows and columns; a row costs cache misses in every band
# A sample that is bright in all bands is several times more likely with the offset than without it, where only deserts
# and clouds are. Such samples are therefore taken to have it if the conclusive ones have it at these odds or higher.
_MIN_OFFSET_ODDS = 0.2
_OFFSET_BASELINE = re.compile(r"_N0[4-9]\d\d_")
_DEVICE_DTYPES = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "i4", "f4")))


class StoredBand(NamedTuple):
    values: np.ndarray  # (H, W)
    nodata: float | None  # as tagged
    calibration: tuple[float, float]  # the tagged scale and offset
    may_hold_reserved_values: bool


@dataclass(frozen=True)
class StoredImage:
    """One date of a sample on one grid. `invalid_mask` marks the pixels that its cloud mask calls nodata."""

    bands: dict[str, StoredBand]
    product_name: str | None
    invalid_mask: np.ndarray | None

    def subsample_pixels(self) -> "StoredImage":
        bands = {name: band._replace(values=subsample_plane(band.values).copy()) for name, band in self.bands.items()}
        mask = None if self.invalid_mask is None else subsample_plane(self.invalid_mask).copy()
        return StoredImage(bands, self.product_name, mask)

    def sample_valid_values(self, name: str, scale: float | None = None) -> np.ndarray:
        band = self.bands[name]
        fill, reserved_values = invalid_values.list_invalid_values(name, band.values.dtype, band.nodata, False)
        values = invalid_values.select_valid_values(subsample_plane(band.values).ravel(), fill, reserved_values)
        return values * np.float32(scale) if scale else values


class Chip(NamedTuple):
    """The requested bands of `image`. Each of `planes` (H, W) is cast to the encoding's dtype when it is batched."""

    planes: list[np.ndarray]
    encoding: Encoding
    image: StoredImage

    def decode_values(self) -> np.ndarray:
        """Return calibrated float32 values (C, H, W), with NaN for nodata."""
        values = np.array(self.planes, self.encoding.dtype)
        return self.encoding.decode_values(values)

    def compute_valid_fraction(self) -> float:
        """Return the fraction of valid pixels in the band that has the fewest."""
        values = np.array([subsample_plane(plane, _VALIDITY_ROW_COUNT) for plane in self.planes], self.encoding.dtype)
        return float(np.count_nonzero(self.encoding.compute_valid_mask(values), axis=(1, 2)).min() / values[0].size)


def subsample_plane(plane: np.ndarray, row_count: int = _SAMPLED_SIZE) -> np.ndarray:
    row_stride = max(len(plane) // row_count, 1)
    return plane[row_stride // 2 :: row_stride, :: max(plane.shape[1] // _SAMPLED_SIZE, 1)]


class Calibrator:
    """Calibrates the images of a set that has `stored_bands`."""

    def __init__(self, radiometry: SampleRadiometry, stored_bands: Sequence[str]) -> None:
        sentinel_2_bands = [band for band in stored_bands if describe_band(band).sensor == SENTINEL_2]
        self.radiometry, self.evidence_bands = radiometry, pixel_evidence.select_offset_bands(sentinel_2_bands)
        self.sampled_bands = self.evidence_bands + ["B01"] * ("B01" in stored_bands)  # the darkest over bare soil

    def calibrate_image(self, image: StoredImage, names: Sequence[str]) -> Chip:
        """Return the bands `names`, with one nodata value and each band's scale and offset."""
        bands, offset = [image.bands[name] for name in names], self.resolve_offset(image)
        invalid = [
            invalid_values.list_invalid_values(name, band.values.dtype, band.nodata, False)
            for name, band in zip(names, bands, strict=True)
        ]
        dtype, nodata = _select_storage(image, names, {fill for fill, _ in invalid})
        missing, planes, calibrations = dtype.type(np.nan if dtype.kind == "f" else nodata or 0), [], []
        decibel_factor = units.DECIBELS_PER_DECADE.get(self.radiometry.radar_units or "", 0)
        for name, band, (fill, reserved_values) in zip(names, bands, invalid, strict=True):
            plane, calibration = band.values, self._resolve_calibration(name, band, offset)
            is_linear_radar = decibel_factor and describe_band(name).is_radar
            masks = [] if image.invalid_mask is None else [image.invalid_mask]
            if fill is not None and (fill != nodata or is_linear_radar):
                masks.append(plane == fill)
            if band.may_hold_reserved_values:
                masks.append(invalid_values.find_reserved_values(plane, reserved_values))
            for mask in masks:
                plane = np.where(mask, missing, plane)
            if is_linear_radar:
                plane = units.compute_decibels(plane * calibration[0] + calibration[1], decibel_factor)
            planes.append(plane)
            calibrations.append((1, 0) if is_linear_radar else calibration)
        return Chip(planes, Encoding(dtype, nodata, *np.array(calibrations, np.float64).T), image)

    def resolve_offset(self, image: StoredImage) -> float:
        """Return the offset of the Sentinel-2 bands that have no calibration tags."""
        has_offset = None
        if self.radiometry.origin == OFFSET_FROM_PRODUCT:
            has_offset = bool(_OFFSET_BASELINE.search(image.product_name or ""))
        elif self.radiometry.origin == OFFSET_FROM_PIXELS:
            has_offset = self.detect_offset(image)
        return self.radiometry.offset or 0 if has_offset is None else SENTINEL_2_OFFSET * has_offset

    def classify_offset(self, image: StoredImage) -> OffsetEvidence:
        return pixel_evidence.classify_offset(
            self.evidence_bands,
            lambda band: image.sample_valid_values(band, self.radiometry.scale),
            self.radiometry.level == "L2A",
        )

    def detect_offset(self, image: StoredImage) -> bool | None:
        """Return whether the stored values have the +1000 offset, or None where all bands are bright."""
        evidence = self.classify_offset(image)
        if evidence is not OffsetEvidence.INCONCLUSIVE:
            return evidence in (OffsetEvidence.LIKELY_PRESENT, OffsetEvidence.POSSIBLY_PRESENT)
        samples = {band: image.sample_valid_values(band, self.radiometry.scale) for band in self.sampled_bands}
        if pixel_evidence.is_water(samples):  # it is impossibly dark without the offset, and may be negative with it
            return True
        if not pixel_evidence.may_contain_offset(samples.values()):
            return False
        return True if "B10" in samples else None  # without the offset, B10 is rarely near 1000

    def _resolve_calibration(self, name: str, band: StoredBand, sentinel_2_offset: float) -> tuple[float, float]:
        """The user's flags take precedence, then the file's tags, then the offset of the set or the sample."""
        radiometry, description, (scale, offset) = self.radiometry, describe_band(name), band.calibration
        if is_tagged := (scale, offset) != (1, 0):
            scale, offset = units.convert_tagged_calibration(name, scale, offset)
        if description.is_radar and radiometry.radar_units == "db-x100":
            return scale / 100, offset / 100
        if description.is_reflective or description.sensor == SPECTROMETER:
            if radiometry.scale is not None:
                scale, offset = radiometry.scale, offset * radiometry.scale / scale
            if radiometry.origin == "--offset" or (description.sensor == SENTINEL_2 and not is_tagged):
                offset = sentinel_2_offset
        return scale, offset


def _select_storage(
    image: StoredImage, names: Sequence[str], fills: set[float | None]
) -> tuple[np.dtype, float | None]:
    """Return the stored dtype if it and one nodata value serve all of `names`, and otherwise float32."""
    bands, nodata = [image.bands[name] for name in names], next(iter(fills)) if len(fills) == 1 else None
    dtype, *other_dtypes = {band.values.dtype.newbyteorder("=") for band in bands}
    has_untagged_pixels = image.invalid_mask is not None or any(band.may_hold_reserved_values for band in bands)
    needs_nan = nodata is None and (len(fills) > 1 or has_untagged_pixels)
    needs_floats = needs_nan or any(describe_band(name).is_radar for name in names)
    return np.dtype(np.float32) if needs_floats or other_dtypes or dtype not in _DEVICE_DTYPES else dtype, nodata


def infer_radiometry(
    images: list[StoredImage], declared: SampleRadiometry, is_known_set: bool, source_name: str
) -> SampleRadiometry:
    """Complete `declared` with the radar units and the usual offset of `images`, which must not contradict it."""
    bands = [*images[0].bands]
    radiometry = replace(declared, radar_units=declared.radar_units or _infer_radar_units(images, source_name))
    calibrator = Calibrator(radiometry, bands)
    if not calibrator.evidence_bands or (radiometry.origin == "--offset" and radiometry.offset != SENTINEL_2_OFFSET):
        return radiometry
    if radiometry.origin == OFFSET_FROM_PIXELS:
        votes = Counter(map(calibrator.detect_offset, images))
        return replace(radiometry, offset=SENTINEL_2_OFFSET * (votes[True] > votes[False] * _MIN_OFFSET_ODDS))
    counts, first_band = Counter[tuple[bool, OffsetEvidence]](), calibrator.evidence_bands[0]
    for image in images:
        is_subtracted = calibrator.calibrate_image(image, [first_band]).encoding.offset[0] < 0
        counts[bool(is_subtracted), calibrator.classify_offset(image)] += image.bands[first_band].values.itemsize > 1
    negative_count, kept_count = counts[True, OffsetEvidence.ABSENT], counts[False, OffsetEvidence.LIKELY_PRESENT]
    doubtful_count = counts[False, OffsetEvidence.POSSIBLY_PRESENT]
    if doubtful_count > len(images) / 2 and not counts[False, OffsetEvidence.ABSENT]:
        kept_count += doubtful_count
    limit = len(images) * (0.5 if is_known_set else 0.1)  # haze and deep shadow cause a few false positives
    for count, problem in (
        (negative_count, "become impossibly negative without Sentinel-2's +1000 offset"),
        (kept_count, "seem to keep Sentinel-2's +1000 offset, with their darkest surfaces at about 1000"),
    ):
        if count > limit:
            raise UserError(
                f"{count} of {len(images)} sampled images in {source_name} {problem}. Run `bimim index` with --offset "
                "-1000 if all samples have the offset, --offset 0 if none has, or --mixed-offsets if some have."
            )
    return radiometry


def _infer_radar_units(images: list[StoredImage], source_name: str) -> str | None:
    """Return one of the values of --radar-units, RAW for uncalibrated integers, or None without radar."""
    bands = {name: band for name, band in images[0].bands.items() if describe_band(name).is_radar}
    samples = {
        name: np.concatenate([image.sample_valid_values(name) for image in images]).astype(np.float32)
        * band.calibration[0]
        + band.calibration[1]
        for name, band in bands.items()
    }
    if not (samples := {name: values for name, values in samples.items() if values.size}):
        return None
    first_band, candidates = next(iter(bands.values())), pixel_evidence.list_radar_units(samples)
    if first_band.values.dtype.kind != "f" and first_band.calibration == (1, 0) and "power" in candidates:
        return RAW
    if len(candidates) != 1:
        problem = f"could be {' or '.join(candidates)}" if candidates else "are dB on an unknown scale"
        raise UserError(f"The radar values in {source_name} {problem}. {units.RADAR_ADVICE} to `bimim index`.")
    return candidates[0]


def infer_units(chips: list[Chip], bands: list[str], radiometry: SampleRadiometry, source_name: str) -> list[str]:
    """Return the units of `bands`, which are those of `chips`. Chips on different scales raise `UserError`."""
    indices, votes = [index for index, band in enumerate(bands) if describe_band(band).is_reflective], Counter[str]()
    for chip in chips if indices else ():
        name, values = bands[indices[0]], chip.decode_values()[indices]
        dtype, is_unscaled = chip.image.bands[name].values.dtype, chip.encoding.scale[indices[0]] == 1
        if chip_units := units.infer_reflectance_units(name, dtype, is_unscaled, [values[np.isfinite(values)]]):
            votes[chip_units] += 1
    require(
        len(votes) < 2 or votes.keys() == {RAW, REFLECTANCE},  # a cloudy Landsat chip resembles digital numbers
        f"{source_name} mixes images in {' and '.join(sorted(votes))}. Index each kind separately; --scale 10000 "
        "converts reflectance 0..1.",
    )
    reflectance_units = max(votes, key=votes.__getitem__, default=REFLECTANCE)
    radar_units = RAW if radiometry.radar_units == RAW else DECIBELS
    return [
        reflectance_units if band.is_reflective else radar_units if band.is_radar else RAW
        for band in map(describe_band, bands)
    ]
