"""Imagery for a trained model. Bands, units, levels and pixel sizes that differ are rejected or converted."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np
from rasterio.warp import transform
from rasterio.windows import Window

from bimim.bands import (
    EIGHT_BIT,
    REFLECTANCE,
    SPECTROMETER,
    UNIT_REFLECTANCE,
    choose_bands,
    describe_band,
    get_band_indices,
    group_by_source,
)
from bimim.errors import UserError, format_truncated_list, require
from bimim.models.config import InputSpec, merge_levels
from bimim.runtime.options import InferenceOptions
from finetune.data.chipping import MAX_UNREADABLE_FRACTION
from shards.format import compute_data_mask
from shards.reading.area_selection import restore_whole_chip, select_area
from shards.reading.arrays import parse_array_path
from shards.reading.dated_sources import attach_after, find_series
from shards.reading.discovery import attach_cloud_files, find_scenes
from shards.reading.grid import Grid
from shards.reading.mosaic_sources import merge_scenes
from shards.reading.options import DateOptions
from shards.reading.raster import CorruptRasterError, limit_gdal_cache, open_in_gdal
from shards.reading.scene import Scene
from shards.reading.schema import (
    CollectionSchema,
    check_level,
    has_unexpected_offset,
    infer_model_schema,
    infer_schema,
    sample_sources,
)
from shards.reading.shapes import VECTOR_SUFFIXES
from shards.reading.source import MAX_UNCUT_SIZE, RASTER_SUFFIXES, Source

log = logging.getLogger("bimim.finetune")

_MAX_RESAMPLING_FACTOR = 4
# A scene has another scale if more than this fraction of its bands is off by this factor.
_MISMATCHED_BAND_FRACTION, _SCALE_MISMATCH_FACTOR = 0.93, 8
_REMEDY_BY_UNITS = {
    (UNIT_REFLECTANCE, REFLECTANCE): "Pass --scale 10000.",
    (REFLECTANCE, UNIT_REFLECTANCE): "Pass --scale 0.0001.",
    (EIGHT_BIT, REFLECTANCE): "Use the original product, or give the conversion factor with --scale.",
}


@dataclass(kw_only=True)
class InputOptions(DateOptions, InferenceOptions):
    """The model and the imagery that it is applied to."""

    model: str = ""
    inputs: list[Any] = field(default_factory=list)  # paths or, from the API, in-memory sources
    pixel_size: Literal["resample", "keep"] = "resample"
    """If the pixel size is not the model's, `resample` resamples scenes and rejects chips, and `keep` accepts both."""
    allow_missing: bool = False
    """Run a two-source model, such as optical and radar, on one source alone."""
    mask_clouds: bool | None = None
    """Mask optical pixels under cloud or cloud shadow. By default every scene with a cloud layer is masked, unless
    the model has a cloud class. `true` also rejects a scene without a cloud layer."""
    overwrite: bool = False
    """Replace existing files at --out."""

    def __post_init__(self) -> None:
        DateOptions.__post_init__(self)
        InferenceOptions.__post_init__(self)

    @property
    def has_single_output(self) -> bool:
        """Whether the command's --out describes one scene, unlike a directory of maps or a table of chips."""
        out = getattr(self, "out", None)
        return not out or out.lower().endswith((*RASTER_SUFFIXES, *VECTOR_SUFFIXES))

    @property
    def input_paths(self) -> list[str]:
        return [path for path in (*self.inputs, self.after) if isinstance(path, str)]


@dataclass
class ChipMetadata:
    name: str
    has_data: bool = False
    cloud_fraction: float = 0.0
    longitude: float | None = None  # of the centre
    latitude: float | None = None
    error: str | None = None  # why the file cannot be read


class Inputs:
    """The scenes or chips of `options.inputs`, checked against and read for a model's input `spec`."""

    def __init__(self, options: InputOptions, spec: InputSpec) -> None:
        self.options, self.spec, self._skipped_count = options, spec, 0
        self.sources = find_inputs(options)
        available_spec = spec if self.sources[0].members else spec.select_bands(self._select_available_bands())
        self.schema = infer_schema(self.sources, options, available_spec.bands)
        check_input_compatibility(self.schema, self.sources, available_spec)
        self.channels = self.schema.channels if self.sources[0].members else spec.bands  # of the model's input

    def list_paths(self) -> list[str]:
        """Return the files and directories that the command reads, both as given and as discovered."""
        options = self.options
        paths = [parse_array_path(path) or path for source in self.sources for path in source.all_files]
        for path in [path for path in paths if path.lower().endswith(".vrt")]:
            with open_in_gdal(path, path) as mosaic:
                paths += mosaic.files
        values = [value for value in (options.file_bands, options.extra_bands, options.aoi) if isinstance(value, str)]
        return [*options.input_paths, options.extra or "", *paths, *filter(os.path.isfile, values)]

    def copy_for_worker(self) -> "Inputs":
        """Return a copy without the sources, and without the command's options class, whose module imports torch."""
        values = {option.name: getattr(self.options, option.name) for option in fields(InputOptions)}
        worker_inputs = copy(self)
        worker_inputs.sources, worker_inputs.options = [], replace(InputOptions(**values), inputs=[], after=None)
        return worker_inputs

    def read_window(self, scene: Scene, window: Window) -> tuple[np.ndarray, int]:
        """Return (C, H, W) in the model's bands with NaN for missing values, and the count of cloudy pixels."""
        values, bands, cloud_count = scene.read_values(window), self.channels, 0
        if self.options.mask_clouds:
            scene.require_cloud_layer()
        if self.options.mask_clouds is not False and scene.has_cloud_layer:
            np.copyto(values, np.nan, where=(is_cloudy := scene.read_band_cloud_masks(window)))
            cloud_count = int(np.count_nonzero(is_cloudy.any(0)))
        if len(values) == len(bands):
            return values, cloud_count
        all_values = np.full((len(bands), *values.shape[1:]), np.nan, np.float32)
        all_values[get_band_indices(scene.bands, bands, "The model")] = values
        return all_values, cloud_count

    def open_resampled(self, source: Source) -> tuple[Scene, Grid]:
        """Return the scene at the model's pixel size, and its native grid."""
        scene, factors = self._open_scene(source)
        if factors == (1, 1):
            return scene, scene.grid
        scene.close()
        mismatch = describe_pixel_mismatch(scene.name, scene.grid.pixel_sizes, self.spec)
        require(
            all(1 / _MAX_RESAMPLING_FACTOR <= factor <= _MAX_RESAMPLING_FACTOR for factor in factors),
            f"{mismatch}. The resampling factor is limited to {_MAX_RESAMPLING_FACTOR}; pass --pixel-size keep.",
        )
        log.info(f"{mismatch}, so it is resampled.")
        return self.schema.open_scene(source, scene.grid.scale_pixels(*factors)), scene.grid

    def read_chips(self, sources: list[Source], chip_size: int) -> list[tuple[ChipMetadata, np.ndarray]]:
        """Read each chip. A corrupt one is (C, chip_size, chip_size) of NaN, with the error in its metadata."""
        chips, chips_by_crs = [], defaultdict(list)
        with limit_gdal_cache():
            for source in sources:
                try:
                    grid, values, cloud_count = self._read_chip(source, chip_size)
                except CorruptRasterError as error:
                    values = np.full((len(self.channels), chip_size, chip_size), np.nan, np.float32)
                    chips.append((ChipMetadata(source.name, error=str(error)), values))
                    continue
                has_data = bool(compute_data_mask(np.isfinite(values), self.channels).any())
                chips.append((chip := ChipMetadata(source.name, has_data, cloud_count / values[0].size), values))
                if grid.is_georeferenced:
                    centre = grid.transform @ (grid.width / 2, grid.height / 2)
                    chips_by_crs[grid.crs.wkt].append((chip, grid.crs, *centre))
        # Creating a coordinate transformation takes longer than reading a chip, so each CRS has one.
        for group in chips_by_crs.values():
            metadata, (crs, *_), xs, ys = zip(*group, strict=True)
            for chip, longitude, latitude in zip(metadata, *transform(crs, "EPSG:4326", xs, ys), strict=True):
                chip.longitude, chip.latitude = round((longitude + 180) % 360 - 180, 6), round(latitude, 6)
        return chips

    def skip_unreadable(self, message: str) -> None:
        """Log the error of a corrupt source, or raise it once `MAX_UNREADABLE_FRACTION` is exceeded."""
        self._skipped_count += 1
        require(self._skipped_count <= MAX_UNREADABLE_FRACTION * len(self.sources), message)
        log.warning(f"Skipped: {message}")

    def _select_available_bands(self) -> list[str]:
        """Return the model's bands or, with --allow-missing, those of the one source that the imagery has."""
        bands = self.spec.bands
        groups = [[bands[index] for index in indices] for indices in group_by_source(bands)]
        if len(groups) == 1:
            return bands
        stored_bands = infer_schema(self.sources[:3], replace(self.options.extract_read_options(), bands="all")).bands
        missing_groups = [group for group in groups if not {*group} & {*stored_bands}]
        if len(missing_groups) != 1:
            return bands
        require(
            self.options.allow_missing,
            f"{self.sources[0].name} lacks the bands {format_truncated_list(missing_groups[0])}, one of the model's "
            "two sources. Give the second source with --extra, or predict without it with --allow-missing.",
        )
        return [band for band in bands if band not in missing_groups[0]]

    def _read_chip(self, source: Source, chip_size: int) -> tuple[Grid, np.ndarray, int]:
        scene, factors = self._open_scene(restore_whole_chip(source))
        with scene:
            grid = scene.grid
            require(
                max(grid.height, grid.width) <= max(MAX_UNCUT_SIZE, 2 * chip_size),
                f"{scene.name} is {grid.width} x {grid.height} px, a scene and not a chip. Give --out a .tif name.",
            )
            if factors != (1, 1):
                mismatch = describe_pixel_mismatch(scene.name, grid.pixel_sizes, self.spec)
                raise UserError(f"{mismatch}. Resample it, or pass --pixel-size keep.")
            return grid, *self.read_window(scene, grid.full_window)

    def _open_scene(self, source: Source) -> tuple[Scene, tuple[float, float]]:
        """Return the scene on its native grid, and the factors that resample it to the model's pixel size."""
        scene = self.schema.open_scene(source)
        try:
            check_level(scene, self.spec)
        except UserError:
            scene.close()
            raise
        pixel_sizes = None if self.options.pixel_size == "keep" else scene.grid.pixel_sizes
        return scene, self.spec.get_resampling_factors(pixel_sizes)


def find_inputs(options: InputOptions) -> list[Source]:
    """Return the scenes, the time series or the pairs of `options`."""
    if options.time_series:
        return select_area(find_series(options.inputs, options), options)
    sources = attach_cloud_files(find_scenes(options.inputs, options), options.inputs)
    require(
        not any(source.members for source in sources),
        "The array has a time dimension, but a scene has one date. Select one with .isel(), reduce with .median(), "
        "or read it with --time-series.",
    )
    if options.mosaic or options.has_single_output:
        sources = merge_scenes(sources, options, is_single=True)
    return attach_after(sources, options) if options.after else sources


def measure_input_spec(options: InputOptions, preferred_bands: Sequence[str] = ()) -> InputSpec:
    """Return the statistics and levels of a sample of the input, to which an imported or new encoder is adapted."""
    sources = find_inputs(options)
    schema, samples, levels = infer_model_schema(sources, options, preferred_bands), [], []
    for source in sample_sources(sources, 200):
        with suppress(CorruptRasterError), schema.open_scene(source) as scene:  # reported when it is embedded
            samples.append(scene.sample.reshape(len(schema.bands), -1)[:, ::7])
            levels.append([scene.level] if scene.level else [])
    mean, std = (np.nan_to_num(measure(np.hstack(samples), 1)).tolist() for measure in (np.nanmean, np.nanstd))
    return InputSpec(bands=schema.bands, units=schema.units, mean=mean, std=std, levels=merge_levels(levels))


def check_input_compatibility(schema: CollectionSchema, sources: list[Source], spec: InputSpec) -> None:
    """Reject `sources` whose units, scale or processing level differ from those of the model's input `spec`."""
    options = schema.options
    require(
        options.bands is None or {*choose_bands(options.bands, spec.bands, "The model")} == {*spec.bands},
        f"The model takes {format_truncated_list(spec.bands, 15)}, so --bands cannot choose others.",
    )
    for units, model_units in zip(schema.units, spec.units, strict=True):
        require(
            units == model_units or (options.scale is not None and model_units == EIGHT_BIT),
            f"{schema.reference_name} holds {units} values, but the model was trained on {model_units}. "
            + _REMEDY_BY_UNITS.get((units, model_units), "Convert it with --scale, or fine-tune on such imagery."),
        )
    # A single chip of a lake or a cloud is an outlier, so the majority of a sample decides.
    mismatches = []
    for source in sample_sources(sources, 16):
        with suppress(CorruptRasterError), schema.open_scene(source) as scene:  # reported when it is read
            check_level(scene, spec)
            mismatches.append(_find_scale_mismatch(scene, spec, options.scale))
    require(2 * sum(map(bool, mismatches)) <= len(mismatches), next(filter(None, mismatches), ""))


def describe_pixel_mismatch(name: str, pixel_sizes: Sequence[float] | None, spec: InputSpec) -> str:
    def format_sizes(sizes: Sequence[float | None]) -> str:
        return " x ".join(dict.fromkeys(f"{size:.3g}" for size in sizes))

    model_sizes = " or ".join(map(format_sizes, spec.pixel_sizes)) or format_sizes([spec.pixel_size])
    return f"{name} has pixels of {format_sizes(pixel_sizes or [])} m and the model of {model_sizes} m"


def log_cloud_fraction(name: str, cloud_fraction: float) -> None:
    if cloud_fraction:
        log.info(f"{cloud_fraction:.1%} of {name} is masked as cloud or its shadow. --mask-clouds false keeps it.")


def _find_scale_mismatch(scene: Scene, spec: InputSpec, user_scale: float | None) -> str | None:
    """Return an error message if the optical values of `scene` have another scale or offset than `spec`."""
    is_optical = [band.is_reflective or band.sensor == SPECTROMETER for band in map(describe_band, spec.bands)]
    mean, std, values = np.array(spec.mean)[is_optical], np.array(spec.std)[is_optical], scene.sample[is_optical]
    if not len(values) or not np.isfinite(values).any((1, 2)).all():
        return None
    low, high = np.nanpercentile(values, [1, 99], axis=(1, 2))
    # Not all bands, since some bands of a cube hold only noise around zero.
    is_low, is_high = high < mean / _SCALE_MISMATCH_FACTOR, low > (mean + 2 * std) * _SCALE_MISMATCH_FACTOR
    if user_scale is None and max(is_low.mean(), is_high.mean()) > _MISMATCHED_BAND_FRACTION:
        return (
            f"{scene.name} has values around {np.nanmedian(values):.4g}, but the model was trained on about "
            f"{np.median(mean):.4g}. Give the factor with --scale, or pass --scale 1 if the values are correct."
        )
    if has_unexpected_offset(scene, spec):
        return (
            f"{scene.name} seems to keep Sentinel-2's +1000 offset, unlike the model's training data. "
            "Pass --offset -1000, or --offset 0 if the values are correct."
        )
    return None
