"""A scene's open files, and their stored values in one dtype with one nodata marker.

A pixel is invalid by a nodata tag, an untagged fill or saturation value, a mask band or an alpha channel.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from rasterio.windows import Window

from bimim.bands import SPECTROMETER, describe_band
from bimim.errors import UserError, require
from shards.reading.arrays import has_mask_band
from shards.reading.fast_tiff import SmallTiff
from shards.reading.grid import Grid
from shards.reading.invalid_values import (
    THEIA_FILL,
    find_reserved_values,
    list_invalid_values,
    may_hold_reserved_values,
    select_valid_values,
)
from shards.reading.product_metadata import ProductMetadata
from shards.reading.raster import (
    CorruptRasterError,
    GriddedRaster,
    get_file_name,
    may_be_remote,
    translate_gdal_errors,
)
from shards.reading.source import Source, StacBand

MAX_SMALL_PIXELS, SAMPLE_SIZE = 600 * 600, 128  # a small raster is sampled in full, and a large one by windows
_MIN_SAMPLED_VALUES, _MAX_SAMPLED_VALUES, _MAX_STRIP_WIDTH = 256, 4096, 4096


class Layer(NamedTuple):
    file_index: int  # into `SceneFiles.paths`
    band_number: int  # from 1, as in GDAL


class SceneFiles:
    """Opens each file of `source` once, on first use. `products` has the metadata of `source` and of its `extra`."""

    def __init__(self, source: Source, dataset: Any = None) -> None:
        """`dataset` is the first file, if the caller has opened it."""
        self.source, self.paths = source, source.all_files
        self.products = [ProductMetadata(member) for member in (source, source.extra) if member]
        self.names = [*map(self._format_display_name, self.paths)]  # for messages
        self._datasets: dict[int, Any] = {0: dataset or source.raster} if dataset or source.raster else {}
        self._rasters: dict[int, GriddedRaster] = {}
        self._renews_signatures = False

    def close(self) -> None:
        for resource in (*self._rasters.values(), *self._datasets.values()):
            resource.close()

    def call_with_signatures(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        """Call `read`. If it fails on signed URLs, which may have expired, call it again on files opened anew."""
        try:
            return read()
        except CorruptRasterError:
            if not any(map(self.source.find_signer, self.paths)):
                raise
        self.close()
        self._datasets, self._rasters, self._renews_signatures = {}, {}, True
        return read()

    def find_stac_band(self, layer: Layer) -> StacBand | None:
        is_extra = layer.file_index >= len(self.source.files)
        source, file_index = self.products[-is_extra].source, layer.file_index - is_extra * len(self.source.files)
        bands = source.stac.bands if source.stac else ()
        return next((band for band in bands if (band.file_index, band.band_number) == (file_index, layer[1])), None)

    def _format_display_name(self, path: str) -> str:
        source, file_name = self.source, get_file_name(path)
        if source.extra and path in source.extra.files:
            return source.extra.name
        return source.name if source.raster or source.name.endswith(file_name) else f"{source.name} ({file_name})"

    def get_dataset(self, file_index: int) -> Any:
        if file_index not in self._datasets:
            name = self.names[file_index]
            dataset = self._datasets[file_index] = self.source.open_file(
                self.paths[file_index], name, self._renews_signatures
            )
            if dataset.count != 1 and file_index < len(self.source.band_tokens):
                raise UserError(f"{name} is named like one band but holds {dataset.count}. Pass --file-bands.")
        return self._datasets[file_index]

    def get_raster(self, file_index: int, grid: Grid) -> GriddedRaster:
        """Return a file's view on `grid`, which must be the same in every call."""
        if file_index not in self._rasters:
            dataset, name = self.get_dataset(file_index), self.names[file_index]
            if self.source.area and not Grid.from_dataset(dataset).is_georeferenced:
                raise UserError(f"{name} has no georeferencing, so {self.source.area.name} cannot be located on it.")
            is_categorical = self.paths[file_index] == self.source.cloud_file
            pads_with_nan = not is_categorical and file_index >= len(self.source.files)
            self._rasters[file_index] = GriddedRaster(dataset, grid, name, is_categorical, pads_with_nan)
        return self._rasters[file_index]

    def read_layer(self, layer: Layer, grid: Grid, window: Window) -> np.ndarray:
        return self.get_raster(layer.file_index, grid).read_window([layer.band_number], window)[0]

    def get_dtype(self, layer: Layer) -> np.dtype:
        return _parse_dtype(self.get_dataset(layer.file_index).dtypes[layer.band_number - 1])

    def get_invalid_values(self, band: str, layer: Layer) -> tuple[float | None, tuple[int, ...]]:
        """Return the layer's nodata value, and the other values that are not measurements."""
        tag = self.get_dataset(layer.file_index).nodatavals[layer.band_number - 1]
        if tag is None and self.source.stac and (stac_band := self.find_stac_band(layer)):
            tag = stac_band.nodata
        hints = self.products[0 if layer.file_index < len(self.source.files) else -1].hints
        if tag is None and hints.is_theia and describe_band(band).is_reflective:
            tag = THEIA_FILL  # 0 is a reflectance there
        return list_invalid_values(band, self.get_dtype(layer), tag, hints.is_browser_export)

    def sample_valid_values(self, band: str, layer: Layer) -> np.ndarray:
        """Return stored values at the layer's native resolution: all of a small file, nine windows of a large one.

        A file that may be remote is sampled within the source's area only, so that no other block is transferred.
        """
        dataset, path, area = self.get_dataset(layer.file_index), self.paths[layer.file_index], self.source.area
        extent = None
        if area and may_be_remote(path):
            extent = area.project_onto_grid(Grid.from_dataset(dataset)).find_window()
        left, top, width, height = extent.flatten() if extent else (0, 0, dataset.width, dataset.height)
        if height * width <= MAX_SMALL_PIXELS:
            return self._read_valid_values(band, layer, [extent])
        windows = list_sample_windows(Window(left, top, width, height), SAMPLE_SIZE, has_area=extent is not None)
        values = self._read_valid_values(band, layer, windows)
        if not values.size:  # the valid pixels may cover so little of the file that the windows miss them
            rows = range(top, top + height, -(-height // SAMPLE_SIZE))
            return self._read_valid_values(band, layer, [Window(left, row, width, 1) for row in rows])
        return values

    def _read_valid_values(self, band: str, layer: Layer, windows: Sequence[Window | None]) -> np.ndarray:
        dataset, invalid_values = self.get_dataset(layer.file_index), self.get_invalid_values(band, layer)
        if isinstance(dataset, SmallTiff):  # already decoded, and without a mask band
            values = dataset.get_band(layer.band_number).ravel()
        else:
            with translate_gdal_errors(dataset.name, self.names[layer.file_index]):
                values = np.concatenate([dataset.read(layer.band_number, window=window) for window in windows], None)
                if has_mask_band(dataset):
                    masks = [dataset.read_masks(layer.band_number, window=window) for window in windows]
                    values = values[np.concatenate(masks, None) > 0]
        subsample = values[:: values.size // _MAX_SAMPLED_VALUES | 1]  # an odd step does not follow the columns
        valid_values = select_valid_values(subsample, *invalid_values)
        is_sufficient = len(valid_values) > _MIN_SAMPLED_VALUES or len(subsample) == len(values)
        return valid_values if is_sufficient else select_valid_values(values, *invalid_values)


class StoredBands:
    """Reads `bands` into one array. It depends on the files' headers only, so scenes of one layout share an instance.

    `dtype` is the files' integer type if one `nodata` value serves all bands, and otherwise float32 with NaN.
    """

    def __init__(self, files: SceneFiles, layers: dict[str, Layer], bands: list[str]) -> None:
        self._alpha = layers.get("alpha") or layers.get("datamask")
        self._cube_indices = [index for index, band in enumerate(bands) if describe_band(band).sensor == SPECTROMETER]
        invalid_values = [files.get_invalid_values(band, layers[band]) for band in bands]
        self._fills, self._reserved = zip(*invalid_values, strict=True)
        self._reads: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))  # by file index
        for band_index, band in enumerate(bands):
            band_indices, band_numbers = self._reads[layers[band].file_index]
            band_indices.append(band_index)
            band_numbers.append(layers[band].band_number)
        self._masked_files = {index for index in self._reads if has_mask_band(files.get_dataset(index))}
        dtype = np.result_type(*{files.get_dtype(layers[band]) for band in bands})
        require(dtype.kind in "iuf", f"{files.source.name} holds {dtype} values. Export real-valued bands.")
        has_extra_layers = any(layer.file_index >= len(files.source.files) for layer in layers.values())
        needs_floats = has_extra_layers or any(describe_band(band).is_radar for band in bands)
        self.dtype, self.nodata = self._select_storage(dtype, needs_floats, bool(files.source.area))
        self._has_other_fill = any(fill not in (None, self.nodata) for fill in self._fills)

    def _select_storage(self, dtype: np.dtype, needs_floats: bool, has_area: bool) -> tuple[np.dtype, float | None]:
        if self._alpha or ((self._masked_files or has_area) and None in self._fills):
            return (np.dtype(np.int16), -1) if dtype == np.uint8 else (np.dtype(np.float32), None)
        if dtype.kind == "f" or dtype.itemsize > 4 or needs_floats or len({*self._fills}) > 1:
            return np.dtype(np.float32), None
        # 0 is a measurement in a cube's absorption band, so it cannot mark fill.
        if self._fills[0] is None and (self._cube_indices or any(self._reserved)):
            dtype = np.dtype(np.int16) if dtype == np.uint8 else dtype
            return dtype, np.iinfo(dtype).min or np.iinfo(dtype).max
        return dtype, self._fills[0]

    def read_window(self, files: SceneFiles, grid: Grid, window: Window) -> np.ndarray:
        """Return (C, H, W) in `dtype`, with every invalid pixel set to `nodata` or NaN."""
        missing = np.nan if self.nodata is None else self.nodata
        stored = np.empty((len(self._fills), int(window.height), int(window.width)), self.dtype)
        for file_index, (indices, band_numbers) in self._reads.items():
            raster = files.get_raster(file_index, grid)
            block = raster.read_window(band_numbers, window)
            has_reserved_values = may_hold_reserved_values(block)
            if len(indices) == len(stored) and block.dtype == self.dtype:
                stored = block
            else:
                with np.errstate(over="ignore"):  # a float64 nodata value need not fit float32
                    stored[indices] = block
            for block_index, index in enumerate(indices if self._has_other_fill or has_reserved_values else ()):
                if self._fills[index] not in (None, self.nodata):
                    stored[index][block[block_index] == self._fills[index]] = missing
                if has_reserved_values:
                    stored[index][find_reserved_values(block[block_index], self._reserved[index])] = missing
            is_invalid = raster.find_averaged_pixels(band_numbers, window, partial(self._find_untagged_fill, indices))
            if is_invalid is not None:
                stored[indices] = np.where(is_invalid, self.dtype.type(missing), stored[indices])
            if file_index in self._masked_files:
                is_valid = raster.read_masks(band_numbers, window)
                stored[indices] = np.where(is_valid, stored[indices], self.dtype.type(missing))
        if len(self._cube_indices) > 1 and (is_blank := ~stored[self._cube_indices].any(0)).any():
            stored[self._cube_indices] = np.where(is_blank, missing, stored[self._cube_indices])
        elif len(stored) > 1 and all(self._fills):
            stored[:, ~stored.any(0)] = missing  # zero fill in a file that declares another nodata value
        if self._alpha:
            stored[:, files.read_layer(self._alpha, grid, window) == 0] = missing
        return stored

    def _find_untagged_fill(self, band_indices: list[int], block: np.ndarray) -> np.ndarray | None:
        """Return a mask of the untagged fill and saturation in `block`, which GDAL averages like measurements."""
        if not may_hold_reserved_values(block):
            return None
        masks = []
        for values, index in zip(block, band_indices, strict=True):
            masks.append(find_reserved_values(values, self._reserved[index]) & (values != self._fills[index]))
        return np.stack(masks)


def list_sample_windows(extent: Window, size: int, has_area: bool = False) -> list[Window]:
    """Return 3 x 3 windows of up to `size` x `size` pixels, evenly spaced over `extent`.

    A narrow area gets three strips instead. If adjacent remote blocks are read one by one, GDAL also fetches the next.
    """
    left, top, width, height = extent.flatten()
    is_strip = has_area and width <= _MAX_STRIP_WIDTH
    window_height, window_width = min(height, size), width if is_strip else min(width, size)
    return [
        Window(left + column // 6, top + row // 6, window_width, window_height)
        for row in ((height - window_height) * step for step in (1, 3, 5))
        for column in ((width - window_width) * step for step in ((0,) if is_strip else (1, 3, 5)))
    ]


@cache
def _parse_dtype(name: str) -> np.dtype:
    return np.dtype(name.replace("complex_int16", "complex64"))
