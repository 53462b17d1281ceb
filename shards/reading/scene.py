"""An open scene, which reads named and calibrated bands on one grid."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from rasterio.windows import Window

from bimim.bands import SENTINEL_2, describe_band
from bimim.errors import UserError
from shards.format import Encoding
from shards.reading import instance_property
from shards.reading.area import AreaMask, iterate_masked_windows
from shards.reading.arrays import get_window_slices
from shards.reading.cloud_masks import get_cloud_decoder
from shards.reading.grid import Grid, check_alignment
from shards.reading.layers import get_band_layout
from shards.reading.options import ReadOptions
from shards.reading.radiometry import Calibration, CollectionPrior, Radiometry, RadiometryResolver, resolve_radiometry
from shards.reading.raster import get_file_name
from shards.reading.source import Source
from shards.reading.stored import MAX_SMALL_PIXELS, SAMPLE_SIZE, Layer, SceneFiles, StoredBands, list_sample_windows

MAX_SCENE_SIZE = 1_000_000
_TYPICAL_BAND_COUNT = 16
_NO_PRIOR = CollectionPrior()


class Scene(AbstractContextManager):
    """Not thread-safe: each thread and process opens its own.

    Args:
        source: The scene's files or array.
        options: The user's overrides.
        bands: Canonical band names, which override `options.bands`.
        grid: The grid to resample onto. By default it is that of the finest band, cropped to `source.area`.
        prior: What the other scenes of its collection show about its encoding.
        dataset: The source's first file, if it is open already.

    Of a source with several dates or parts, it reads the one that defines their grid. `DatedScene` and `MosaicScene`
    read all.
    """

    def __init__(
        self,
        source: Source,
        options: ReadOptions,
        bands: Sequence[str] | None = None,
        grid: Grid | None = None,
        prior: CollectionPrior = _NO_PRIOR,
        dataset: Any = None,
    ) -> None:
        self._mosaic_extent = source.extent if source.parts or source.members else None
        source = source.get_reference()
        self.source, self.options, self.name, self._grid, self._prior = source, options, source.name, grid, prior
        self._files = SceneFiles(source, dataset)
        self._layout = layout = get_band_layout(self._files, options, bands)
        self.bands, self.available_bands = layout.bands, layout.available_bands
        self.has_cloud_layer = bool(layout.cloud_layer_name or source.cloud_file)

    def __exit__(self, *_: object) -> None:
        self._files.close()

    close = __exit__

    @instance_property
    def grid(self) -> Grid:
        grids = [Grid.from_dataset(self._files.get_dataset(index)) for index in self._layout.grid_file_indices]
        grids.sort(key=lambda grid: (math.hypot(grid.transform.a, grid.transform.d), -grid.width * grid.height))
        for file_index in {layer.file_index for layer in self._layout.extra_layers.values()}:
            extra_grid = Grid.from_dataset(self._files.get_dataset(file_index))
            check_alignment(extra_grid, self._files.names[file_index], grids[0], self.name)
        grid = self._grid or self._fit_extent(grids[0])
        if max(grid.height, grid.width) > MAX_SCENE_SIZE:
            raise UserError(f"{self.name} is over {MAX_SCENE_SIZE:,} px wide. Split it.")
        return grid

    @instance_property
    def radiometry(self) -> Radiometry:
        if radiometry := self._layout.radiometry:
            return radiometry
        layout, _ = self._layout, self.grid  # misaligned files and unsupported dtypes fail before values are sampled
        layout.stored = layout.stored or StoredBands(self._files, layout.layers, layout.layer_names)
        radiometry = resolve_radiometry(layout.layer_names, self._resolvers, layout.stored)
        if not self._resolvers[0].samples:
            layout.radiometry = radiometry
        return radiometry

    @property
    def resolver(self) -> RadiometryResolver:
        """The resolver of the product that has the Sentinel-2 bands, or else of the first product."""
        extra_bands = self._layout.extra_layers.keys() & self.bands
        return self._resolvers[any(describe_band(band).sensor == SENTINEL_2 for band in extra_bands)]

    @property
    def encoding(self) -> Encoding:
        return self.radiometry.encoding

    @property
    def calibrations(self) -> list[Calibration]:
        return self.radiometry.calibrations

    @property
    def units(self) -> list[str | None]:
        return self.radiometry.units

    @property
    def level(self) -> str | None:
        return self.radiometry.level

    @instance_property
    def sample(self) -> np.ndarray:
        """Representative values (C, h, w): all of a small scene, and nine windows of a large one."""
        if self._is_small:
            return self.read_values()
        size = SAMPLE_SIZE // (4 if len(self.bands) > 2 * _TYPICAL_BAND_COUNT else 1)
        windows = list_sample_windows(self.grid.full_window, size, has_area=bool(self.source.area))
        return np.concatenate([*map(self.read_values, windows)], 1)

    @property
    def cache_size(self) -> int:
        """Bytes for two rows of every file's blocks, so that reading from top to bottom decodes no block twice."""
        return int(np.clip(2 * self.block_row_size, 2**25, 2**31))

    @property
    def block_row_size(self) -> int:
        """Bytes that one row of every file's blocks takes in GDAL's cache."""
        file_indices = {self._layout.layers[name].file_index for name in self._layout.layer_names}
        size = 0
        for dataset in map(self._files.get_dataset, file_indices):
            block_height, block_width = dataset.block_shapes[0]
            padded_width = dataset.width + -dataset.width % block_width
            size += block_height * padded_width * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
        return size

    def read_values(self, window: Window | None = None) -> np.ndarray:
        """Return (C, H, W) float32 with the scale and offset applied, and NaN for nodata."""
        return self.encoding.decode_values(self.read_raw_values(window or self.grid.full_window))

    def read_raw_values(self, window: Window) -> np.ndarray:
        """Return (C, H, W) as `encoding` describes it."""
        return self._full_raw[:, *get_window_slices(window)] if self._is_small else self._read_window(window)

    def read_cloud_mask(self, window: Window) -> np.ndarray | None:
        """Return (H, W), True under cloud or cloud shadow, or None if the scene has no cloud layer."""
        return self._read_cloud_layer(self._layout.cloud_layer_name, window) if self.has_cloud_layer else None

    def read_band_cloud_masks(self, window: Window) -> np.ndarray:
        """Return (C or 1, H, W), True where an optical band is under cloud. Each date may have its own cloud layer."""
        is_cloudy = np.zeros((len(self.bands), int(window.height), int(window.width)), bool)
        for name, band_indices in self._layout.band_indices_by_cloud_layer.items():
            if len(band_indices) == len(self.bands):
                return self._read_cloud_layer(name, window)[None]
            is_cloudy[band_indices] = self._read_cloud_layer(name, window)
        return is_cloudy

    def require_cloud_layer(self) -> None:
        if not self.has_cloud_layer:
            raise UserError(f"{self.name} has no cloud layer, such as SCL, so --mask-clouds cannot work. Leave it out.")

    def _read_cloud_layer(self, name: str | None, window: Window) -> np.ndarray:
        """Decode the layer `name`, or else the scene's separate cloud file."""
        layer = self._layout.layers[name] if name else Layer(len(self._files.paths) - 1, 1)
        name = name or (self.source.stac.cloud_layer_name if self.source.stac else None)
        decode = get_cloud_decoder(name or get_file_name(self._files.paths[-1]))
        return self._read_inside_area(
            lambda part: decode(self._files.read_layer(layer, self.grid, part)), window, (), np.False_
        )

    def _fit_extent(self, grid: Grid) -> Grid:
        """Extend the native `grid` over a mosaic, and crop it to the area."""
        if self._mosaic_extent:
            grid = grid.crop_to_window(grid.locate_grid(self._mosaic_extent))
        if not (area := self.source.area):
            return grid
        if (window := area.project_onto_grid(grid).find_window()) is None:
            raise UserError(f"{area.name} contains no pixel of {self.name}. Enlarge the area.")
        return grid.crop_to_window(window)

    @instance_property
    def _area_mask(self) -> AreaMask | None:
        return self.source.area.project_onto_grid(self.grid) if self.source.area else None

    def _read_inside_area(
        self, read: Callable[[Window], np.ndarray], window: Window, leading_shape: tuple[int, ...], fill: np.generic
    ) -> np.ndarray:
        """Call `read` on the parts of `window` that have pixels of the area. The other pixels are `fill`."""
        if self._area_mask is None:
            return self._files.call_with_signatures(partial(read, window))
        is_inside = self._area_mask.compute_mask(window)
        values = np.full((*leading_shape, *is_inside.shape), fill)
        for part, slices in iterate_masked_windows(is_inside, window):
            np.copyto(
                values[..., *slices], self._files.call_with_signatures(partial(read, part)), where=is_inside[slices]
            )
        return values

    @instance_property
    def _resolvers(self) -> list[RadiometryResolver]:
        products = zip((self._layout.primary_layers, self._layout.extra_layers), self._files.products, strict=False)
        return [RadiometryResolver(self._files, *product, self.options, self._prior) for product in products]

    @property
    def _is_small(self) -> bool:
        return self.grid.height * self.grid.width <= MAX_SMALL_PIXELS * min(_TYPICAL_BAND_COUNT / len(self.bands), 1)

    @instance_property
    def _full_raw(self) -> np.ndarray:
        return self._read_window(self.grid.full_window)

    def _read_window(self, window: Window) -> np.ndarray:
        stored = self.radiometry.stored
        fill = stored.dtype.type(0 if self._area_mask is None else np.nan if stored.nodata is None else stored.nodata)
        read = partial(stored.read_window, self._files, self.grid)
        return self.radiometry.convert_to_decibels(self._read_inside_area(read, window, (len(self.bands),), fill))
