"""Opens raster files, and resamples them onto a common grid."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import rasterio
from affine import Affine
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.vrt import WarpedVRT
from rasterio.warp import reproject
from rasterio.windows import Window

from bimim.bands import KNOWN_BANDS, canonicalize_band
from bimim.errors import UserError, require
from shards.reading.archives import has_no_sidecar
from shards.reading.arrays import open_array, parse_array_path
from shards.reading.band_names import find_band_tokens
from shards.reading.fast_tiff import open_small_tiff
from shards.reading.grid import Grid

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
# Without the first setting GDAL lists the directory for every file, which is quadratic in a directory of chips.
_GDAL_SETTINGS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    "GDAL_HTTP_MAX_RETRY": 4,
    "GDAL_HTTP_RETRY_DELAY": 0.5,  # seconds, which double; the default is 30
    "CPL_VSIL_CURL_CACHE_SIZE": 2**28,  # a scene is sampled for its checks before it is read
}
_REMOTE_READ_SETTINGS = {"GDAL_HTTP_MULTIRANGE": "SERIAL"}  # parallel range requests bypass that cache
_MIN_WEIGHT = 1e-6  # of a pixel in an average; smaller weights come from rounded coordinates


class CorruptRasterError(UserError):
    """GDAL cannot open or decode a file."""


def limit_gdal_cache(size: int = 2**28) -> rasterio.Env:
    """Limit GDAL's block cache to `size` bytes. By default it takes 5% of the machine's memory in every process."""
    return rasterio.Env(GDAL_CACHEMAX=size, **_GDAL_SETTINGS)


def to_display_name(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, so that `name` can be printed and stored."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def get_file_name(path: str) -> str:
    """Return the last component of a path or URL, without the query string."""
    return path.partition("?")[0].rpartition("/")[2]


def may_be_remote(path: str) -> bool:
    return "://" in path or path.lower().endswith(".vrt")


@contextmanager
def translate_gdal_errors(path: str, name: str) -> Iterator[None]:
    """Raise `CorruptRasterError` for the file's display `name`. A query string in `path` is kept secret.

    Every read is made in this context, so it also applies the settings for remote files.
    """
    try:
        with rasterio.Env(**_REMOTE_READ_SETTINGS) if may_be_remote(path) else nullcontext():
            yield
    except RasterioError as error:
        cause = " ".join(str(error.__cause__ or error).replace(path, get_file_name(path)).split())
        cause = cause.replace(path.partition("?")[2] or "\0", "").rstrip(".")
        remedy = "Check the URL, and your access to it" if "://" in path else "Replace or remove it"
        raise CorruptRasterError(to_display_name(f"{name} cannot be read ({cause}). {remedy}.")) from None
    except UnicodeDecodeError:  # rasterio cannot decode a GDAL error that quotes a file name which is not UTF-8
        raise CorruptRasterError(f"{to_display_name(name)} cannot be read. Replace or remove it.") from None


def open_raster(path: str, name: str, label_shape: tuple[int, int] | None = None) -> Any:
    """Return a rasterio dataset or an `ArrayRaster`. `label_shape` selects an array file's label map over its cube."""
    if parse_array_path(path):
        return open_array(path, label_shape)
    return open_small_tiff(path, lambda: open_in_gdal(path, name)) or open_in_gdal(path, name)


def open_in_gdal(path: str, name: str, **options: Any) -> rasterio.DatasetReader:
    """Open `path` with rasterio. A container with one variable per band, such as NetCDF, opens as one stack."""
    listing_mode = "EMPTY_DIR" if "://" in path or has_no_sidecar(path) else "TRUE"
    settings = _GDAL_SETTINGS | {"GDAL_DISABLE_READDIR_ON_OPEN": listing_mode}
    is_configured = rasterio.env.hasenv() and settings.items() <= rasterio.env.getenv().items()
    # rasterio passes only UTF-8 paths to GDAL, whose /vsicached takes any bytes in percent-encoding.
    gdal_path = path if to_display_name(path) == path else f"/vsicached?file={quote(os.fsencode(path))}"
    with translate_gdal_errors(path, name), nullcontext() if is_configured else rasterio.Env(**settings):
        dataset = rasterio.open(gdal_path, **options)
        if dataset.count:
            return dataset
        require(dataset.subdatasets, f"{name} holds no raster variable. Export its bands as two-dimensional variables.")
        with dataset, ExitStack() as resources:
            variables = (rasterio.open(path, **_get_open_options(path)) for path in dataset.subdatasets)
            vrt = _build_stack_vrt(dict(zip(dataset.subdatasets, map(resources.enter_context, variables), strict=True)))
            return rasterio.open(vrt)


def _get_open_options(path: str) -> dict[str, str]:
    """Without this option GDAL ignores NetCDF coordinates that lack CF attributes, and flips a north-up image."""
    return {"IGNORE_XY_AXIS_NAME_CHECKS": "YES"} if path.lower().startswith("netcdf:") else {}


def _build_stack_vrt(variables: dict[str, Any]) -> str:
    """Return a VRT of the subdatasets `variables`, on the largest band's grid. Time steps are `B04`, `B04_1`..."""
    names = {path: path.rpartition(":")[2].rpartition("/")[2] for path in variables}
    band_names = {name for name in names.values() if find_band_tokens(name) or canonicalize_band(name) in KNOWN_BANDS}
    band_paths = [path for path in variables if names[path] in band_names]
    largest = max(map(variables.__getitem__, band_paths or variables), key=lambda item: item.width * item.height)
    variables = {path: item for path, item in variables.items() if path in band_paths or item.shape == largest.shape}
    data_type = typename_fwd[dtype_rev[np.result_type(*(item.dtypes[0] for item in variables.values())).name]]
    root = Element("VRTDataset", rasterXSize=str(largest.width), rasterYSize=str(largest.height))
    transform = None if largest.transform.is_identity else ",".join(map(repr, largest.transform.to_gdal()))
    _add_children(root, SRS=largest.crs.wkt if largest.crs else None, GeoTransform=transform)
    for path, variable in variables.items():
        for index in range(variable.count):
            band = SubElement(root, "VRTRasterBand", dataType=data_type)
            _add_children(band, Description=names[path] + (f"_{index}" if index else ""))
            _add_children(band, NoDataValue=variable.nodatavals[index], UnitType=variable.units[index])
            _add_children(band, Scale=variable.scales[index], Offset=variable.offsets[index])
            metadata, source = SubElement(band, "Metadata"), SubElement(band, "SimpleSource")
            for key, value in variable.tags(index + 1).items():
                if key != "wavelength" or not find_band_tokens(names[path]):  # B4 is a sensor's band, not a cube's
                    SubElement(metadata, "MDI", key=key).text = value
                if units := variable.tags().get(units_key := f"{key.removeprefix('NETCDF_DIM_')}#units"):
                    SubElement(metadata, "MDI", key=units_key).text = units
            _add_children(source, SourceFilename=path, SourceBand=index + 1)
            options = SubElement(source, "OpenOptions")
            for key, value in _get_open_options(path).items():
                SubElement(options, "OOI", key=key).text = value
            for tag, extent in (("SrcRect", variable), ("DstRect", largest)):
                SubElement(source, tag, xOff="0", yOff="0", xSize=str(extent.width), ySize=str(extent.height))
    return tostring(root, "unicode")


def _add_children(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        if value is not None:
            SubElement(parent, tag).text = str(value)


@contextmanager
def open_warped(path: str, name: str, grid: Grid, open_options: dict | None = None, **options: Any) -> Iterator[Any]:
    """Yield a view of the file at `path` on `grid`. `options` are those of `WarpedVRT`."""
    target = {"crs": grid.crs, "transform": grid.transform, "width": grid.width, "height": grid.height}
    # Entering a dataset binds it to a thread-local GDAL environment, and another thread may close this view.
    with closing(open_in_gdal(path, name, **open_options or {})) as dataset:
        source = Grid.from_dataset(dataset).align_longitudes(grid)
        west, east = sorted((source.transform.c, (source.transform @ (source.width, 0))[0]))
        if source.crs and source.crs.is_geographic and (west < -180 or east > 180):
            # PROJ would otherwise wrap the longitudes beyond the antimeridian, and so miss that part of the file.
            target["src_crs"] = f"{source.crs.to_proj4()} +lon_wrap={(west + east) / 2}"
        with closing(WarpedVRT(dataset, src_transform=source.transform, **target, **options)) as view:
            yield view


class GriddedRaster:
    """A view of `dataset` on `grid`. Coarser pixels are repeated, so values stay as stored and nodata does not spread.

    Args:
        name: The file's name in messages.
        is_categorical: Never average the values.
        pads_with_nan: Pixels outside the file are NaN, and 0 remains a valid value, as it is for an elevation.
    """

    _mapping: Affine | None = None  # from the grid's pixels to the file's, if no warping is needed
    _view: Any = None  # the warped dataset, if it is needed
    _mask_view: Any = None

    def __init__(self, dataset: Any, grid: Grid, name: str, is_categorical: bool, pads_with_nan: bool) -> None:
        self.dataset, self.grid, self.name = dataset, grid, name
        self._is_averaged, native_grid = False, Grid.from_dataset(dataset)
        if native_grid.matches_grid(grid):
            return
        if not (native_grid.is_georeferenced and grid.is_georeferenced):
            self._mapping = Affine.scale(native_grid.width / grid.width, native_grid.height / grid.height)
            require(
                abs(self._mapping.a * grid.height - native_grid.height) <= 1,
                f"{name} is {native_grid.width} x {native_grid.height} px where its scene is {grid.width} x "
                f"{grid.height}, and there is no georeferencing to align them by.",
            )
        elif native_grid.crs == grid.crs and _covers_with_coarser_pixels(native_grid, grid):
            self._mapping = ~native_grid.transform @ grid.transform
        else:
            self._is_averaged = not is_categorical and (native_grid.pixel_size or 1) < 0.9 * (grid.pixel_size or 1)
            resampling = Resampling.average if self._is_averaged else Resampling.nearest
            fill: dict = {} if dataset.nodata is not None or is_categorical else {"src_nodata": 0, "nodata": 0}
            fill = {"nodata": np.nan, "dtype": "float32"} if pads_with_nan else fill
            self._resources = ExitStack()
            self._view = self._open_view(resampling=resampling, **fill)

    def close(self) -> None:
        if self._view:
            self._resources.close()

    def read_window(self, band_numbers: Sequence[int], window: Window) -> np.ndarray:
        return self._read_on_grid((self._view or self.dataset).read, band_numbers, window)

    def read_masks(self, band_numbers: Sequence[int], window: Window) -> np.ndarray:
        """Return the validity masks, 0 where invalid, in a shape that broadcasts to that of `read_window`."""
        if self._view is None:
            return self._read_on_grid(self.dataset.read_masks, band_numbers, window)
        self._mask_view = self._mask_view or self._open_view(add_alpha=True, src_nodata=None, nodata=None)
        return self._read_on_grid(self._mask_view.read, [self._mask_view.count], window)

    def find_averaged_pixels(
        self, band_numbers: Sequence[int], window: Window, select: Callable[[np.ndarray], np.ndarray | None]
    ) -> np.ndarray | None:
        """Return where `read_window` averages a pixel of the file that `select` marks, or None if that is nowhere."""
        if not self._is_averaged:
            return None
        source, target = Grid.from_dataset(self.dataset).align_longitudes(self.grid), self.grid.crop_to_window(window)
        if (source_window := source.find_covering_window(target)) is None:
            return None
        with translate_gdal_errors(self.dataset.name, self.name):
            is_selected = select(self._view.src_dataset.read(band_numbers, window=source_window))
        if is_selected is None or not is_selected.any():
            return None
        fractions = np.zeros((len(band_numbers), target.height, target.width), np.float32)
        origin = {"src_transform": source.crop_to_window(source_window).transform, "src_crs": source.crs}
        destination = {"dst_transform": target.transform, "dst_crs": target.crs}
        reproject(is_selected.view(np.uint8), fractions, **origin, **destination, resampling=Resampling.average)
        return fractions > _MIN_WEIGHT

    def _open_view(self, **options: Any) -> Any:
        path = getattr(self.dataset, "gdal_path", self.dataset.name)
        return self._resources.enter_context(open_warped(path, self.name, self.grid, **options))

    def _read_on_grid(self, read: Callable[..., np.ndarray], band_numbers: Sequence[int], window: Window) -> np.ndarray:
        with translate_gdal_errors(self.dataset.name, self.name):
            if (mapping := self._mapping) is None:
                return read(band_numbers, window=window)
            rows = _compute_source_indices(window.row_off, window.height, mapping.e, mapping.f, self.dataset.height)
            columns = _compute_source_indices(window.col_off, window.width, mapping.a, mapping.c, self.dataset.width)
            covering = Window(columns[0], rows[0], columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0])
            return read(band_numbers, window=covering).take(columns - columns[0], axis=2).take(rows - rows[0], axis=1)


def _covers_with_coarser_pixels(native_grid: Grid, grid: Grid) -> bool:
    mapping = ~native_grid.transform @ grid.transform
    if mapping.b or mapping.d or not (0 < mapping.a <= 1.001 and 0 < mapping.e <= 1.001):
        return False
    # Providers round each resolution's extent to its own pixels, so a coarse band may end up to a pixel early.
    tolerance, (right, bottom) = 1 if mapping.a < 0.75 else 0.5, mapping @ (grid.width, grid.height)
    return min(mapping.c, mapping.f, native_grid.width - right, native_grid.height - bottom) > -tolerance


def _compute_source_indices(start: int, count: int, step: float, origin: float, size: int) -> np.ndarray:
    return np.clip(np.floor((np.arange(start, start + count) + 0.5) * step + origin), 0, size - 1).astype(np.intp)
