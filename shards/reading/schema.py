"""Infers the bands, units and offset that the scenes of a collection share, and checks each scene against them."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from bimim.bands import (
    DEFAULT_BANDS,
    REFLECTANCE,
    SENTINEL_2,
    choose_bands,
    describe_band,
    get_sensor,
    group_by_source,
    sort_bands,
)
from bimim.dates import list_channels
from bimim.errors import UserError, format_truncated_list
from bimim.models.config import InputSpec
from shards.reading.dated_scene import DatedScene
from shards.reading.grid import Grid
from shards.reading.mosaic_scene import MosaicScene
from shards.reading.options import ReadOptions
from shards.reading.pixel_evidence import OffsetEvidence, is_mostly_impossible, may_contain_offset
from shards.reading.radiometry import OFFSET_FROM_NAME, OFFSET_REMOVED, AmbiguousRadiometryError, CollectionPrior
from shards.reading.scene import Scene
from shards.reading.source import Source

log = logging.getLogger("bimim.shards")
_SAMPLED_SOURCE_COUNT, _SAMPLED_PART_COUNT = 48, 3
_LEVEL_NAMES = {"L1": "top of atmosphere", "L2": "surface reflectance"}  # also for L1C and L2A
_ABSENT = (OffsetEvidence.ABSENT, OffsetEvidence.LIKELY_ABSENT)
_PRESENT = (OffsetEvidence.LIKELY_PRESENT, OffsetEvidence.POSSIBLY_PRESENT)


@dataclass(frozen=True)
class CollectionSchema:
    options: ReadOptions
    bands: list[str]
    units: list[str]
    reference_name: str  # of a scene that has these units
    offset_free_name: str | None = None  # of a scene whose calibrated Sentinel-2 values clearly have no offset
    prior: CollectionPrior = field(default_factory=CollectionPrior)
    channels: list[str] = field(default_factory=list)  # `bands`, for every date of sources that have several

    def open_scene(self, source: Source, grid: Grid | None = None) -> Any:
        """Open `source` as a `Scene`, a `DatedScene` or a `MosaicScene`.

        Raises `UserError` if its units or offset differ.
        """
        if not (source.members or source.parts):
            return self._open_single(source, grid)
        if grid is None:
            with Scene(source, self.options, self.bands) as reference:
                grid = reference.grid
        if source.members:
            return DatedScene(source, self.channels, grid, self._open_date)
        return MosaicScene(source, grid, self._open_single)

    def _open_date(self, source: Source, grid: Grid, dataset: Any) -> Any:
        return self.open_scene(source, grid) if source.parts else self._open_single(source, grid, dataset)

    def _open_single(self, source: Source, grid: Grid | None, dataset: Any = None) -> Scene:
        scene = Scene(source, self.options, self.bands, grid, self.prior, dataset)
        try:
            self._check_scene(scene)
        except BaseException:
            scene.close()
            raise
        return scene

    def _check_scene(self, scene: Scene) -> None:
        for actual, expected in zip(scene.units, self.units, strict=True):
            if actual not in (None, expected):
                raise UserError(
                    f"{scene.name} holds {actual} values, but {self.reference_name} holds {expected}, and the two "
                    "scales cannot be mixed. Process them separately; --scale 10000 converts reflectance 0..1."
                )
        residual = self.offset_free_name and _classify_residual(scene, errors_only=True)
        if residual is OffsetEvidence.LIKELY_PRESENT:
            raise UserError(
                f"{scene.name} seems to keep Sentinel-2's +1000 offset, with its darkest surfaces at about 1000, while "
                f"{self.offset_free_name} does not. Process such scenes separately with --offset -1000, or pass "
                "--offset 0 if their values are correct."
            )
        if residual is OffsetEvidence.NEGATIVE:
            raise UserError(
                f"--offset makes {scene.name} negative, so it has no +1000 offset, while {self.offset_free_name} has. "
                "Process the two kinds separately."
            )


def check_level(scene: Scene, spec: InputSpec) -> None:
    """Reject a scene whose processing level is known and is not among the known levels in `spec`."""
    if scene.level and spec.levels and scene.level not in spec.levels:
        actual, *expected = (f"{name} ({_LEVEL_NAMES.get(name[:2], 'other')})" for name in (scene.level, *spec.levels))
        raise UserError(
            f"{scene.name} has the processing level {actual}, but the model was trained on {' and '.join(expected)}, "
            "and its predictions would be biased. Use imagery of that level or fine-tune on this one. To apply the "
            f"model regardless, pass --level {shlex.quote(spec.levels[0])}."
        )


def has_unexpected_offset(scene: Scene, spec: InputSpec) -> bool:
    """Whether `scene` seems to keep the +1000 offset, and the training data that `spec` describes did not."""
    if _classify_residual(scene) not in _PRESENT:
        return False
    indices = [index for index, band in enumerate(scene.bands) if describe_band(band).sensor == SENTINEL_2]
    trained = spec.select_bands([scene.bands[index] for index in indices])
    differences = np.ma.masked_invalid(scene.sample[indices].reshape(len(indices), -1)).mean(1) - np.array(trained.mean)
    had_dark_pixels = (np.array(trained.mean) - trained.std).min() < 800
    return bool(had_dark_pixels and np.abs(differences - 1000).mean() < np.abs(differences).mean())


def sample_sources(sources: Sequence[Source], count: int = _SAMPLED_SOURCE_COUNT) -> list[Source]:
    """Return up to `count` evenly spaced `sources`. Each date of a source counts as one.

    A mosaic gives only its first parts, since the later ones may never be read.
    """
    sources = [member for source in sources for member in source.members or (source,)]
    sources = [part for source in sources for part in source.parts[:_SAMPLED_PART_COUNT] or (source,)]
    return [sources[index] for index in np.unique(np.linspace(0, len(sources) - 1, count).round().astype(int))]


def infer_schema(sources: Sequence[Source], options: ReadOptions, bands: list[str] | None = None) -> CollectionSchema:
    """Infer the schema from a sample of `sources`, on `bands` or else on the bands that they share.

    Unreadable scenes are skipped here and fail when they are opened. If none is readable, the first error is raised.
    """
    layout, date_count = sources[0].date_layout, max(len(source.members) for source in sources)
    sources, options = sample_sources(sources), options.extract_read_options()
    bands = bands or _find_common_bands(sources, options)
    units, residuals, errors, offset_count = {}, {}, [], 0
    origins, radar_units = Counter[str](), Counter[str]()
    for source in sources:
        try:
            with Scene(source, options, bands) as scene:
                units[source.name], residuals[source.name] = tuple(scene.units), _classify_residual(scene)
                origins.update(scene_origins := {calibration.origin for calibration in scene.calibrations})
                radar_units.update(filter(None, [scene.radiometry.radar_units]))
                if OFFSET_FROM_NAME in scene_origins:
                    offset_count += scene.resolver.offset_evidence is OffsetEvidence.LIKELY_PRESENT
        except UserError as error:
            errors.append(error)
    ambiguities = [error for error in errors if isinstance(error, AmbiguousRadiometryError)]
    # Dark amplitude resembles power, so power is accepted only if most scenes show it.
    if not units or 0 < radar_units["power"] <= 2 * len(ambiguities):
        raise (ambiguities or errors)[0]
    votes = Counter(values for values in units.values() if None not in values) or Counter(units.values())
    common_units = votes.most_common(1)[0][0]
    reference_name = next(name for name, values in units.items() if values == common_units)
    offset_free_name = next((name for name, residual in residuals.items() if residual in _ABSENT), None)
    if not offset_free_name and origins.keys() == {"none"} and {*residuals.values()} & {*_PRESENT}:
        log.warning("No band is darker than about 1000. If these scenes keep the +1000 offset, pass --offset -1000.")
    common_radar_units = max(radar_units, key=radar_units.__getitem__, default=None)
    prior = CollectionPrior(origins[OFFSET_REMOVED] > offset_count, common_radar_units)
    band_units = [value or REFLECTANCE for value in common_units]
    channels = list_channels(bands, layout, date_count)
    return CollectionSchema(options, bands, band_units, reference_name, offset_free_name, prior, channels)


def infer_model_schema(
    sources: Sequence[Source], options: ReadOptions, preferred: Sequence[str] = ()
) -> CollectionSchema:
    """Infer the schema on `options.bands`, or else on the scenes' default bands and any in `preferred`."""
    bands = _find_common_bands(sample_sources(sources), options.extract_read_options())
    if not options.bands:
        default_bands = choose_bands(None, bands, sources[0].name)
        bands = sort_bands(band for band in bands if band in default_bands or band in preferred)
    return infer_schema(sources, options, bands)


def _find_common_bands(sources: list[Source], options: ReadOptions) -> list[str]:
    """Return the bands that the scenes of the most frequent sensor share. An optical sensor wins over radar."""
    band_lists: dict[str, list[list[str]]] = {}  # by sensor
    errors, unused_layers = [], dict[str, None]()
    for source in sources:
        try:
            with Scene(source, options) as scene:
                band_lists.setdefault(get_sensor(scene.bands), []).append(scene.bands)
                unused_layers |= dict.fromkeys(name for name in scene.available_bands if name not in scene.bands)
        except UserError as error:
            errors.append(error)
    if not band_lists:
        raise errors[0]
    scenes = max(band_lists.values(), key=lambda lists: (not describe_band(lists[0][0]).is_radar, len(lists)))
    counts = Counter(band for bands in scenes for band in bands)
    # Level 2A has no B10, so a mixed collection drops it. A missing default band is an error of its scene.
    bands = [band for band, count in counts.items() if count >= len(scenes) / (2 if band in DEFAULT_BANDS else 1)]
    if dropped_bands := [band for band in counts if band not in bands]:
        log.info(f"Not every scene has {format_truncated_list(dropped_bands)}, so no scene is read with them.")
    if options.bands is not None:
        return bands or scenes[0]
    if unused_layers:
        log.info(f"Read only if --bands names them: {format_truncated_list(unused_layers, 13)}.")
    return _drop_empty_bands(sources, options, bands or scenes[0])


def _drop_empty_bands(sources: list[Source], options: ReadOptions, bands: list[str]) -> list[str]:
    """Drop the bands that are nodata in all of `sources` while other bands of their sensor have data."""
    empty_bands = {*bands}
    for source in sources:
        if not empty_bands or source.band_tokens:  # a product's band files are slow to sample, and are not left empty
            return bands
        with suppress(UserError), Scene(source, options, bands) as scene:
            empty_bands -= {*compress(bands, np.isfinite(scene.sample).any((1, 2)))}
    for indices in group_by_source(bands):
        if empty_bands >= (source_bands := {bands[index] for index in indices}):
            empty_bands -= source_bands
    if names := [band for band in bands if band in empty_bands]:
        log.warning(f"Left out, because they are nodata throughout: {format_truncated_list(names, 20)}.")
    return [band for band in bands if band not in empty_bands]


def _classify_residual(scene: Scene, errors_only: bool = False) -> OffsetEvidence:
    """Classify the offset that remains in the Sentinel-2 reflectance of `scene` after calibration.

    With `errors_only`, INCONCLUSIVE may also stand for an absent offset, which saves sampling most bands.
    """
    index = next((index for index, band in enumerate(scene.bands) if describe_band(band).sensor == SENTINEL_2), None)
    if index is None or scene.units[index] != REFLECTANCE:
        return OffsetEvidence.INCONCLUSIVE
    _, offset, origin = scene.calibrations[index]
    if origin == "--offset" and offset >= 0:
        return OffsetEvidence.INCONCLUSIVE
    if origin != "none":
        is_negative = origin == "--offset" and is_mostly_impossible(scene.resolver.iterate_offset_samples())
        return OffsetEvidence.NEGATIVE if is_negative else OffsetEvidence.ABSENT
    if errors_only and not may_contain_offset(scene.resolver.iterate_offset_samples()):
        return OffsetEvidence.INCONCLUSIVE
    return scene.resolver.offset_evidence
