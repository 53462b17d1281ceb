"""Reads the dates of one footprint as one image, in the channel layout of `bimim.dates`."""

import resource
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing

import numpy as np
from rasterio.windows import Window

from bimim.dates import SERIES, count_epoch_days, split_channels
from bimim.errors import format_truncated_list, require
from shards.format import Encoding, compute_data_mask
from shards.reading.grid import Grid
from shards.reading.raster import limit_gdal_cache, open_raster
from shards.reading.scene import Scene
from shards.reading.source import Source

_RESERVED_DESCRIPTORS, _MIN_CACHE_SIZE = 64, 2**25


class DatedScene(AbstractContextManager):
    """Has the reading interface of `Scene`. Each date is calibrated by its own metadata, and resampled onto `grid`.

    Args:
        source: A source with `members`.
        channels: The result of `list_channels`, which is `bands` here. A shorter series is padded with NaN.
        grid: The grid of the result.
        open_member: Opens one date on a grid, with the dataset that all dates share if they are layers of one file.
    """

    def __init__(self, source: Source, channels: list[str], grid: Grid, open_member: Callable[..., Scene]) -> None:
        self.source, self.name, self.bands, self.grid = source, source.name, channels, grid
        self._date_bands, layout, self._date_count = split_channels(channels)
        self._is_series, count = layout == SERIES, len(channels)
        self.encoding = Encoding(np.dtype(np.float32), None, np.ones(count), np.zeros(count))
        file_count = sum("://" not in path for path in source.all_files)
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        require(
            limit == resource.RLIM_INFINITY or file_count + _RESERVED_DESCRIPTORS <= limit,
            f"{source.name} has {file_count:,} files, and a process may open {limit:,}. Raise that with `ulimit -n`.",
        )
        # The checks of each date read samples, which would otherwise fill the cache for as long as it is open.
        with limit_gdal_cache(_MIN_CACHE_SIZE), ExitStack() as resources:
            is_stack = bool(source.members[0].layers)
            dataset = resources.enter_context(closing(open_raster(source.files[0], source.name))) if is_stack else None
            self._scenes = [resources.enter_context(open_member(member, grid, dataset)) for member in source.members]
            name_by_level = {scene.level: scene.name for scene in self._scenes if scene.level}
            require(
                len(name_by_level) < 2,
                f"{format_truncated_list(f'{name} ({level})' for level, name in name_by_level.items())} differ in "
                "processing level, which would look like change. Use dates of one level.",
            )
            self._resources = resources.pop_all()
        self.level, self.calibrations = next(iter(name_by_level), None), self._scenes[0].calibrations
        self.has_cloud_layer = any(scene.has_cloud_layer for scene in self._scenes)

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    close = __exit__

    @property
    def cache_size(self) -> int:
        """Bytes for a little more than one row of every file's blocks."""
        scenes = self._scenes[:1] if self.source.members[0].layers else self._scenes
        return int(np.clip(1.1 * sum(scene.block_row_size for scene in scenes), _MIN_CACHE_SIZE, 2**31))

    def read_values(self, window: Window | None = None) -> np.ndarray:
        """Return (channels, H, W) float32. In a pair, a value that one date lacks is NaN in both."""
        window, band_count = window or self.grid.full_window, len(self._date_bands)
        values = np.empty((self._date_count, len(self.bands) // self._date_count, *_get_shape(window)), np.float32)
        values[len(self._scenes) :] = np.nan
        for date_values, scene in zip(values, self._scenes, strict=False):
            date_values[:band_count] = scene.read_values(window)
            if self._is_series and scene.source.date:
                has_data = compute_data_mask(np.isfinite(date_values[:band_count]), self._date_bands)
                date_values[band_count] = np.where(has_data, count_epoch_days(scene.source.date), np.nan)
        if not self._is_series:
            np.copyto(values, np.nan, where=np.isnan(values).any(0))
        return values.reshape(len(self.bands), *values.shape[2:])

    read_raw_values = read_values

    def read_band_cloud_masks(self, window: Window) -> np.ndarray:
        """Return (channels or 1, H, W). A cloud masks its own date of a series, and both dates of a pair."""
        is_cloudy = np.zeros((self._date_count, *_get_shape(window)), bool)
        for index, scene in enumerate(self._scenes):
            if scene.has_cloud_layer:
                is_cloudy[index] = scene.read_band_cloud_masks(window).any(0)
        if self._is_series:
            return is_cloudy.repeat(len(self.bands) // self._date_count, 0)
        return np.logical_or.reduce(is_cloudy, keepdims=True)

    def require_cloud_layer(self) -> None:
        for scene in self._scenes:
            scene.require_cloud_layer()


def _get_shape(window: Window) -> tuple[int, int]:
    return int(window.height), int(window.width)
