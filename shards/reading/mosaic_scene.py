"""Reads several scenes as one, with each pixel from the first scene in which it is clear."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from rasterio.windows import Window, intersect

from bimim.errors import require
from shards.format import Encoding
from shards.reading import instance_property
from shards.reading.area import iterate_masked_windows
from shards.reading.grid import Grid
from shards.reading.scene import Scene
from shards.reading.source import Source, read_source_grid
from shards.reading.stored import SAMPLE_SIZE, list_sample_windows

_MAX_OPEN_PARTS, _CACHED_PART_COUNT = 16, 3
# The quality of a pixel. A later part replaces it only with a higher one.
_MISSING, _CLOUDY, _SOME_BANDS, _CLEAR = range(4)


class MosaicScene(AbstractContextManager):
    """Has the reading interface of `Scene`. A part is opened and read only where the parts before it left gaps.

    Each part is calibrated by its own metadata. A pixel that is cloudy in all parts has the value of the first, and is
    marked in the cloud mask.

    Args:
        source: A source with `parts`.
        grid: The grid of the result.
        open_part: Opens one part on a grid.
    """

    def __init__(self, source: Source, grid: Grid, open_part: Callable[[Source, Grid], Scene]) -> None:
        self.source, self.name, self.grid, self._open_part = source, source.name, grid, open_part
        self._area_mask = source.area.project_onto_grid(grid) if source.area else None
        windows = [grid.locate_grid(read_source_grid(part)) for part in source.parts]
        self._windows = {
            index: window.intersection(grid.full_window)
            for index, window in enumerate(windows)
            if intersect(window, grid.full_window)
        }
        require(self._windows, f"{source.name} lies outside the imagery that it is read with. Check its CRS.")
        self._scenes, self._last_read = dict[int, Scene](), dict[Window, tuple[np.ndarray, np.ndarray]]()
        self._name_by_level: dict[str, str] = {}
        first = self._get_scene(next(iter(self._windows)))
        self.bands, self.available_bands, self.level = first.bands, first.available_bands, first.level
        self.units, self.calibrations, count = first.units, first.calibrations, len(first.bands)
        self.encoding = Encoding(np.dtype(np.float32), None, np.ones(count), np.zeros(count))
        self.has_cloud_layer = first.has_cloud_layer or any(part.cloud_file for part in source.parts)
        parts_per_row = math.ceil(grid.width / first.grid.width)
        self.block_row_size = first.block_row_size * min(parts_per_row * _CACHED_PART_COUNT, len(self._windows))
        self.cache_size = int(np.clip(2 * self.block_row_size, 2**25, 2**30))

    def __exit__(self, *_: object) -> None:
        while self._scenes:
            self._scenes.popitem()[1].close()

    close = __exit__

    @instance_property
    def sample(self) -> np.ndarray:
        """Representative values (C, h, w)."""
        windows = dict.fromkeys(list_sample_windows(self.grid.full_window, SAMPLE_SIZE, bool(self.source.area)))
        return np.concatenate([*map(self.read_values, windows)], 1)

    def read_values(self, window: Window | None = None) -> np.ndarray:
        """Return (C, H, W) float32 with NaN for nodata."""
        return self._read_window(window or self.grid.full_window)[0].copy()

    read_raw_values = read_values

    def read_cloud_mask(self, window: Window) -> np.ndarray | None:
        """Return (H, W), True where no part is clear, or None if no part has a cloud layer."""
        return self._read_window(window)[1] == _CLOUDY if self.has_cloud_layer else None

    def read_band_cloud_masks(self, window: Window) -> np.ndarray:
        return (self._read_window(window)[1] == _CLOUDY)[None]

    def require_cloud_layer(self) -> None:
        for index in self._windows:
            if not self.source.parts[index].cloud_file:
                self._get_scene(index).require_cloud_layer()

    def _read_window(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and their quality. The last result is kept, since the cloud mask is requested next."""
        if window not in self._last_read:
            self._last_read = {}
            values = np.full((len(self.bands), int(window.height), int(window.width)), np.nan, np.float32)
            quality = np.full(values.shape[1:], _MISSING, np.uint8)
            is_inside = self._area_mask.compute_mask(window) if self._area_mask else np.ones(quality.shape, bool)
            for index, part_window in self._windows.items():
                if intersect(window, part_window):
                    overlap = window.intersection(part_window)
                    slices = _shift_window(overlap, window).toslices()
                    arrays = values[:, *slices], quality[slices], is_inside[slices]
                    self._fill_gaps(index, _shift_window(overlap, part_window), *arrays)
            self._last_read = {window: (values, quality)}
        return self._last_read[window]

    def _fill_gaps(
        self, index: int, window: Window, values: np.ndarray, quality: np.ndarray, is_inside: np.ndarray
    ) -> None:
        """Update `values` and `quality` in place from the `window` of the part at `index`."""
        for gap, slices in iterate_masked_windows(is_inside & (quality < _CLEAR), window):
            scene = self._get_scene(index)
            gap_values = scene.read_values(gap)
            is_valid = np.isfinite(gap_values)
            gap_quality = np.where(is_valid.all(0), _CLEAR, _SOME_BANDS).astype(np.uint8)
            if scene.has_cloud_layer:
                gap_quality[scene.read_band_cloud_masks(gap).any(0)] = _CLOUDY
            gap_quality[~is_valid.any(0)] = _MISSING
            np.copyto(values[:, *slices], gap_values, where=gap_quality > quality[slices])
            np.maximum(quality[slices], gap_quality, out=quality[slices])

    def _get_scene(self, index: int) -> Scene:
        """Return the open part at `index`. The least recently used one is closed, to limit the open files."""
        if (scene := self._scenes.pop(index, None)) is None:
            if len(self._scenes) == _MAX_OPEN_PARTS:
                self._scenes.pop(next(iter(self._scenes))).close()
            scene = self._open_part(self.source.parts[index], self.grid.crop_to_window(self._windows[index]))
        self._scenes[index] = scene
        if scene.level:
            self._name_by_level.setdefault(scene.level, f"{scene.name} ({scene.level})")
        require(
            len(self._name_by_level) < 2,
            f"{' and '.join(self._name_by_level.values())} differ in processing level, which would show as a seam. "
            "Use scenes of one level.",
        )
        return scene


def _shift_window(window: Window, origin: Window) -> Window:
    """Return `window` relative to the corner of `origin`."""
    return Window(window.col_off - origin.col_off, window.row_off - origin.row_off, window.width, window.height)
