"""NumPy arrays and xarray objects as scene sources. xarray is optional, and is never imported here."""

import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.io import MemoryFile
from rasterio.windows import Window

from bimim.bands import KNOWN_BANDS, MAX_BANDS, BandList, canonicalize_band
from bimim.errors import UserError, require
from shards.reading.arrays import ArrayRaster, get_window_slices
from shards.reading.band_names import parse_layer_labels, read_wavelength_names
from shards.reading.source import Source

_NAME, _PATH = "array", "<array>"
# Dimension names, and values of CF's `axis` and `standard_name` attributes.
_AXIS_NAMES = {
    "y": {"y", "lat", "latitude", "northing", "row", "rows", "height", "projection_y_coordinate"},
    "x": {"x", "lon", "longitude", "easting", "col", "column", "columns", "width", "projection_x_coordinate"},
}
_COORDINATE_TOLERANCE = 0.01  # pixels


class _Band(NamedTuple):
    values: np.ndarray  # (height, width)
    name: str | None = None
    attributes: Mapping[str, Any] = {}


class InMemoryRaster(ArrayRaster):
    """Holds views of the caller's arrays and never modifies them. Threads can share an instance."""

    def __init__(self, bands: Sequence[_Band], crs: CRS | None = None, transform: Affine | None = None) -> None:
        dtypes = [band.values.dtype for band in bands]
        require(bands and bands[0].values.size, "The array is empty. Pass at least one band of at least one pixel.")
        for dtype in dtypes:
            require(dtype.kind in "biuf", f"The array has the dtype {dtype}. Convert it to integers or floats.")
        dtype = np.result_type(*{np.float32 if dtype == np.float16 else dtype for dtype in dtypes})
        super().__init__(_NAME, np.broadcast_to(np.zeros((), dtype), (*bands[0].values.shape, len(bands))))
        self._bands, self.descriptions = [band.values for band in bands], [band.name for band in bands]
        self.crs, self.transform = crs, transform or Affine.identity()
        self.nodatavals = [_get_number(band, "_FillValue", "nodata", "missing_value") for band in bands]
        self.scales = [_get_number(band, "scale_factor") or 1 for band in bands]
        self.offsets = [_get_number(band, "add_offset") or 0 for band in bands]
        self.units = [str(band.attributes.get("units", "")) for band in bands]
        self.band_tags = {
            number: {key: str(value) for key, value in band.attributes.items()} for number, band in enumerate(bands, 1)
        }
        self.nodata, self.mask_flag_enums = self.nodatavals[0], [list[Any]()] * any(map(np.ma.is_masked, self._bands))

    @property
    def has_band_names(self) -> bool:
        """Whether the layers have wavelengths, or labels that are more than a counter or a single variable's name."""
        if self.count == 1 and canonicalize_band(self.descriptions[0] or "") not in KNOWN_BANDS:
            return False
        return bool(parse_layer_labels(tuple(self.descriptions), None) or read_wavelength_names(self))

    def read(self, indexes: int | Sequence[int], window: Window | None = None) -> np.ndarray:
        return self._stack_bands(np.ma.getdata, indexes, window).astype(self._dtype, copy=False)

    def read_masks(self, indexes: int | Sequence[int], window: Window | None = None) -> np.ndarray:
        return ~self._stack_bands(np.ma.getmaskarray, indexes, window)

    def _stack_bands(self, extract: Any, indexes: int | Sequence[int], window: Window | None) -> np.ndarray:
        slices = get_window_slices(window) if window else ...
        blocks = np.array([extract(self._bands[number - 1][slices]) for number in np.atleast_1d(indexes)], order="C")
        return blocks if np.ndim(indexes) else blocks[0]

    @cached_property
    def gdal_path(self) -> str:
        """The path of a copy in GDAL's in-memory file system. Only warping needs it."""
        file = MemoryFile()
        weakref.finalize(self, file.close)
        shape = (self.width, self.height, self.count)
        with file.open("GTiff", *shape, self.crs, self.transform, self._dtype, self.nodata, interleave="band") as copy:
            for number in copy.indexes:
                copy.write(self.read(number), number)
        return file.name


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy array, an xarray DataArray or an xarray Dataset."""
    xarray = sys.modules.get("xarray")
    return isinstance(value, (np.ndarray, xarray.DataArray, xarray.Dataset) if xarray else np.ndarray)


def build_array_source(array: Any, bands: BandList | None = None) -> Source:
    """Wrap in-memory imagery in a `Source`. Rows and columns keep their order.

    Args:
        array: A NumPy array (bands, height, width) or (height, width), in which NaN and masked values are nodata,
            or an xarray DataArray or Dataset with its dimensions in any order. Lazy xarray data is loaded.
        bands: The names of all layers in stored order, or a preset. They must agree with any names in `array`.
    """
    if isinstance(array, np.ndarray):
        require(
            array.ndim == 2 or (array.ndim == 3 and len(array) <= MAX_BANDS),
            f"The array has the shape {array.shape}. Pass (bands, height, width), with at most {MAX_BANDS:,} bands.",
        )
        raster = InMemoryRaster([*map(_Band, array if array.ndim == 3 else [array])])
    else:
        raster = _convert_xarray(array)
    preset = bands if bands is None or isinstance(bands, str) else ",".join(map(str, bands))
    return Source(_NAME, (_PATH,), preset=preset, raster=raster)


def get_spatial_dimensions(array: Any) -> tuple[str, str]:
    """Return the names of the y and x dimensions of an xarray object."""
    dimensions = []
    for axis, names in _AXIS_NAMES.items():
        matches = [dimension for dimension in array.dims if names & _get_axis_labels(array[dimension])]
        require(
            len(matches) == 1,
            f"The array has the dimensions {tuple(array.dims)}, and {'several are' if matches else 'none is'} "
            f"recognised as its {axis} axis. Name exactly one of them '{axis}' with .rename().",
        )
        dimensions += matches
    return dimensions[0], dimensions[1]


def _get_axis_labels(coordinate: Any) -> set[str]:
    return {str(label).lower() for label in (coordinate.name, *map(coordinate.attrs.get, ("axis", "standard_name")))}


def _convert_xarray(array: Any) -> InMemoryRaster:
    y, x = get_spatial_dimensions(array)
    variables = array.data_vars.values() if hasattr(array, "data_vars") else [array]
    variables = [variable for variable in variables if {y, x} <= {*variable.dims}]
    bands = [band for variable in variables for band in _split_bands(variable, y, x, len(variables) == 1)]
    if not all(name in array.coords and array.sizes[name] for name in (y, x)):
        return InMemoryRaster(bands)
    crs_list = [crs for variable in variables if (crs := _read_crs(variable, array))]
    require(all(crs == crs_list[0] for crs in crs_list), "The Dataset's variables differ in CRS. Reproject them.")
    is_geographic = {"lon", "longitude"} & _get_axis_labels(array[x])
    crs = crs_list[0] if crs_list else CRS.from_epsg(4326) if is_geographic else None
    x_step, y_step = _measure_step(array[x]), _measure_step(array[y])
    # An axis of one pixel has no step of its own, so the pixels are taken as square.
    x_step, y_step = x_step or abs(y_step), y_step or -abs(x_step)
    if not x_step:
        return InMemoryRaster(bands)
    left, top = float(array[x][0]) - x_step / 2, float(array[y][0]) - y_step / 2  # coordinates are pixel centres
    return InMemoryRaster(bands, crs, Affine(x_step, 0, left, 0, y_step, top))


def _split_bands(variable: Any, y: str, x: str, is_only_variable: bool) -> list[_Band]:
    """Return the layers of one DataArray, after dropping its non-spatial dimensions of length 1."""
    variable = variable.squeeze([name for name, size in variable.sizes.items() if size == 1 and name not in (y, x)])
    variable, attributes = variable.transpose(..., y, x), variable.attrs
    if variable.ndim == 2:
        scalars = [variable[name] for name in ("band", "bands", "variable") if name in variable.coords]
        labels = [label for scalar in scalars if is_only_variable for label in _read_band_names(scalar, attributes)]
        labels = [*labels, variable.name, attributes.get("long_name")]
        names = [label for label in labels if isinstance(label, str) and label != "band_data"]  # rioxarray's default
        return [_Band(variable.values, names[0] if names else None, attributes)]
    coordinate = variable[variable.dims[0]]
    require(
        variable.ndim == 3 and is_only_variable and coordinate.name != "time" and coordinate.dtype.kind != "M",
        f"The array has the dimensions {dict(variable.sizes)}, but a scene has one date and one band axis, which in "
        "a Dataset of several variables is the variables. Select one index with .isel(), or reduce with .median().",
    )
    band_attributes = [attributes] * len(coordinate)
    if "wavelength" in coordinate.coords and coordinate["wavelength"].ndim:
        band_attributes = [attributes | {"wavelength": value} for value in coordinate["wavelength"].values]
    return [*map(_Band, variable.values, _read_band_names(coordinate, attributes), band_attributes)]


def _read_band_names(coordinate: Any, attributes: Mapping[str, Any]) -> Sequence[str | None]:
    """Return the labels of the band `coordinate`, or else the `long_name` list that rioxarray writes."""
    labels, long_names = np.ravel(coordinate), np.ravel(attributes.get("long_name", [])).astype(str).tolist()
    if labels.dtype.kind not in "iuf":
        return labels.astype(str).tolist()
    # Selecting bands leaves `long_name` as it was, and the coordinate keeps the file's band numbers.
    if len(long_names) > len(labels) and {*labels} <= {*range(1, len(long_names) + 1)}:
        return [long_names[int(number) - 1] for number in labels]
    if len(long_names) != len(labels):
        return [None] * len(labels)
    require(
        (labels[1:] > labels[:-1]).all() or labels.max() > len(labels),
        f"The array's {coordinate.name} coordinate is reordered ({labels.tolist()}), so its long_name may be in either "
        f"order. Name the bands with .assign_coords({coordinate.name}=[...]).",
    )
    return long_names


def _read_crs(variable: Any, container: Any) -> CRS | None:
    """Return the CRS in the grid mapping of `variable`, or else in attributes or stackstac's `epsg` coordinate."""
    mapping_names = (variable.attrs.get("grid_mapping"), variable.encoding.get("grid_mapping"), "spatial_ref", "crs")
    members = getattr(container, "variables", container.coords)
    mapping: dict = next((members[name].attrs for name in mapping_names if name in members), {})
    scalars = {"epsg": members["epsg"].values.item()} if "epsg" in members and members["epsg"].size == 1 else {}
    declarations = [
        attributes[key]
        for attributes in (mapping, variable.attrs, container.attrs, scalars)
        for key in ("crs_wkt", "spatial_ref", "crs", "epsg")
        if attributes.get(key) is not None
    ]
    advice = "Set attrs['crs'] or the grid mapping's crs_wkt to WKT or to a code such as 'EPSG:32633'."
    require(declarations or "grid_mapping_name" not in mapping, f"The array's grid mapping has no WKT. {advice}")
    try:
        return CRS.from_user_input(re.sub(r"^(?=\d+$)", "EPSG:", str(declarations[0]))) if declarations else None
    except ValueError as error:
        raise UserError(f"The array's CRS cannot be parsed ({error}). {advice}") from None


def _measure_step(coordinate: Any) -> float:
    """Return the spacing of an evenly spaced `coordinate`, or 0 if it has one value."""
    message = f"The array's {coordinate.name} coordinate is not evenly spaced numbers. Resample it to a regular grid."
    require(coordinate.dtype.kind in "iuf", message)
    values = coordinate.values.astype(float)
    step = (values[-1] - values[0]) / max(len(values) - 1, 1)
    tolerance = max(_COORDINATE_TOLERANCE * abs(step), 2 * np.spacing(np.abs(coordinate.values).max()))
    is_regular = np.abs(values - np.linspace(values[0], values[-1], len(values))).max() <= tolerance
    require(is_regular and (step or len(values) == 1), message)
    return float(step)


def _get_number(band: _Band, *keys: str) -> float | None:
    """Return the first of the attributes `keys` that `band` has."""
    key = next((key for key in keys if band.attributes.get(key) is not None), None)
    if key is None:
        return None
    value = np.asarray(band.attributes[key])
    require(value.size == 1 and value.dtype.kind in "biuf", f"The array's {key} must be one number, not {value}.")
    return float(value.item())
