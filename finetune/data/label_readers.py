"""Readers of label rasters. They return float32 on the image's grid, with NaN where there is no label."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from affine import Affine
from rasterio.enums import MaskFlags, Resampling
from rasterio.warp import reproject
from rasterio.windows import Window

from bimim.errors import UserError, require
from finetune.data.class_schema import Legend, is_unlabelled_name
from shards.reading.arrays import parse_array_path
from shards.reading.grid import Grid, check_alignment
from shards.reading.raster import open_raster, open_warped, translate_gdal_errors
from shards.reading.source import Source

WindowReader = Callable[[Window], np.ndarray]
MAX_FILL_VALUE = -9999  # measurements are filled with this or less, often without a nodata tag
_MIN_FLOAT_FILL_VALUE = 1e20  # as in NetCDF's 9.97e36 and float32's maximum
_MIN_VALID_FRACTION = 0.5  # of a pixel's area, for a resampled measurement


class UnreadableFileError(UserError):
    """One example's image or mask cannot be read, which need not stop a large dataset."""


@contextmanager
def mark_unreadable() -> Iterator[None]:
    """Convert a UserError into an UnreadableFileError."""
    try:
        yield
    except UserError as error:
        raise UnreadableFileError(str(error)) from None


@contextmanager
def _open_label_raster(source: Source, grid: Grid, image_name: str) -> Iterator[tuple[Any, bool]]:
    """Yield the one-band dataset of `source`, and whether it must be resampled onto `grid`."""
    with mark_unreadable():
        dataset = open_raster(source.files[0], source.name, (grid.height, grid.width))
    with dataset:
        require(dataset.count == 1, f"{source.name} has {dataset.count} bands. A mask is one band of class codes.")
        native_grid = Grid.from_dataset(dataset)
        check_alignment(native_grid, source.name, grid, image_name)
        yield dataset, not native_grid.matches_grid(grid) and native_grid.is_georeferenced and grid.is_georeferenced


def _read_valid_values(dataset: Any, name: str, window: Window, keep_nodata: bool, dtype: type) -> np.ndarray:
    """Read `window` as `dtype`, with NaN for the nodata value and outside the dataset's mask band."""
    with mark_unreadable(), translate_gdal_errors(dataset.name, name):
        values = dataset.read(1, window=window)
        is_invalid = values == (None if keep_nodata else dataset.nodata)
        if MaskFlags.per_dataset in getattr(dataset, "mask_flag_enums", [()])[0]:
            is_invalid |= dataset.read_masks(1, window=window) == 0
    return np.where(is_invalid, np.nan, values.astype(dtype))


@dataclass(frozen=True, slots=True)
class RasterLabels:
    """A raster of class codes."""

    source: Source
    recoding: tuple[tuple[int, int], ...] = ()  # pairs of a code in the file and the dataset's code for that name

    @property
    def name(self) -> str:
        return self.source.name

    @contextmanager
    def open_reader(self, grid: Grid, image_name: str, keep_nodata: bool) -> Iterator[WindowReader]:
        with ExitStack() as stack:
            dataset, needs_resampling = stack.enter_context(_open_label_raster(self.source, grid, image_name))
            require(
                (dataset.scales[0], dataset.offsets[0]) == (1, 0),
                f"{self.name} has a scale or an offset tag, so it holds measurements and not class codes. "
                "Start a new run with --config regress.",
            )
            if needs_resampling:
                nodata = None if keep_nodata else dataset.nodata
                fill = {"src_nodata": nodata, "nodata": np.nan, "dtype": "float32", "resampling": Resampling.nearest}
                open_options = {"OVERVIEW_LEVEL": "NONE"}  # overviews may be averaged, which creates false codes
                dataset = stack.enter_context(open_warped(self.source.files[0], self.name, grid, open_options, **fill))

            def read_codes(window: Window) -> np.ndarray:
                codes = _read_valid_values(dataset, self.name, window, keep_nodata, np.float32)
                for is_source, target in [(codes == source, target) for source, target in self.recoding]:
                    codes[is_source] = target
                return codes

            yield read_codes

    def check_nodata_is_unlabelled(self, legend: Legend) -> None:
        """Reject a nodata value that `legend` names as a class."""
        if not legend.has_codes or parse_array_path(self.source.files[0]):
            return
        with open_raster(self.source.files[0], self.name) as dataset:
            nodata = dataset.nodata
        if nodata in legend.names and not is_unlabelled_name(name := legend.names[nodata], background_is_class=False):
            raise UserError(
                f"{legend.source_name} names the code {nodata:g} {name!r}, but it is the nodata value of {self.name}. "
                f"Pass --ignore-label none if it is a class, or --ignore-label {nodata:g} if not."
            )


def mask_fill_values(values: np.ndarray, ignored: list[float] | None, dtype: np.dtype | None = None) -> np.ndarray:
    """Replace the `ignored` stored values with NaN, or by default the conventional fill values of `dtype`."""
    if ignored is not None:
        is_fill = np.isin(values.astype(np.float32), np.array(ignored, np.float32))
    else:
        is_fill = (values <= MAX_FILL_VALUE) | (values >= _MIN_FLOAT_FILL_VALUE)
        if dtype is not None and dtype.kind in "iu" and dtype.itemsize > 1:
            is_fill |= values == np.iinfo(dtype).max
    return np.where(is_fill | np.isinf(values), np.nan, values)


@dataclass(frozen=True, slots=True)
class RasterTargets:
    """A raster of measurements. Fill values are masked, then scale and offset are applied, then it is resampled."""

    source: Source
    ignored: list[float] | None

    @property
    def name(self) -> str:
        return self.source.name

    @contextmanager
    def open_reader(self, grid: Grid, image_name: str, keep_nodata: bool) -> Iterator[WindowReader]:
        with _open_label_raster(self.source, grid, image_name) as (dataset, needs_resampling):

            def read_native(window: Window) -> np.ndarray:
                values = _read_valid_values(dataset, self.name, window, keep_nodata, np.float64)
                values = mask_fill_values(values, self.ignored, np.dtype(dataset.dtypes[0]))
                return (values * dataset.scales[0] + dataset.offsets[0]).astype(np.float32)

            if needs_resampling:
                native_grid = Grid.from_dataset(dataset).align_longitudes(grid)
                yield lambda window: _resample_measurements(read_native, native_grid, grid.crop_to_window(window))
            else:
                yield read_native


def _resample_measurements(read_native: WindowReader, native_grid: Grid, grid: Grid) -> np.ndarray:
    """Average finer measurements over each pixel of `grid`, in strips of bounded size. Coarser ones are repeated."""
    if (window := native_grid.find_covering_window(grid)) is None:
        return np.full((grid.height, grid.width), np.nan, np.float32)
    if window.width * window.height > 2**24 and grid.height > 1:
        halves = [(0, grid.height // 2), (grid.height // 2, grid.height - grid.height // 2)]
        strips = [grid.crop_to_window(Window(0, top, grid.width, height)) for top, height in halves]
        return np.concatenate([_resample_measurements(read_native, native_grid, strip) for strip in strips])
    is_finer = (native_grid.pixel_size or 1) < 0.9 * (grid.pixel_size or 1)
    # A border of invalid pixels makes the area beyond the raster count as missing.
    values = np.pad(read_native(window), 1, constant_values=np.nan)
    is_valid = np.isfinite(values)
    sums = np.zeros((2, grid.height, grid.width))
    reproject(
        np.stack([np.where(is_valid, values, 0), is_valid], dtype=float),
        sums,
        src_transform=native_grid.crop_to_window(window).transform @ Affine.translation(-1, -1),
        src_crs=native_grid.crs,
        dst_transform=grid.transform,
        dst_crs=grid.crs,
        resampling=Resampling.average if is_finer else Resampling.nearest,
    )
    is_measured = sums[1] >= _MIN_VALID_FRACTION
    return np.where(is_measured, sums[0] / np.maximum(sums[1], _MIN_VALID_FRACTION), np.nan).astype(np.float32)
