"""Returns in-memory results as the kind of array that the caller passed: NumPy, masked or xarray."""

import sys
from typing import Any

import numpy as np

from finetune.inference.writers import RasterLayout
from shards.reading.in_memory import get_spatial_dimensions


def convert_raster(values: np.ndarray, layout: RasterLayout, cell_shape: tuple[float, float], template: Any) -> Any:
    """Return the layers `values` (K, H, W) as the kind of `template`, with a single class or value layer as (H, W).

    Args:
        values: The values that a file of `layout` would store.
        layout: Their data type, nodata value, layer names and scale. Scaled values become float32.
        cell_shape: The height and width of one element of `values`, in pixels of `template`.
        template: The caller's input. Anything but a masked array or an xarray object gives a NumPy array.
    """
    nodata, is_single_layer = layout.nodata, len(layout.layers) == 1
    if layout.scale != 1:
        values, nodata = np.where(values == nodata, np.nan, values * layout.scale).astype(np.float32), np.nan
    values = values[0] if is_single_layer else values
    if not _is_xarray(template):
        return _mask_nodata(values, nodata, template)
    dimensions: tuple[str, ...] = get_spatial_dimensions(template)
    # Scalar coordinates, such as the CRS and the time, apply at any resolution.
    kept_dimensions = {*dimensions} if cell_shape == (1, 1) else set()
    coordinates = {
        name: item.variable.copy() for name, item in template.coords.items() if {*item.dims} <= kept_dimensions
    }
    if cell_shape != (1, 1):
        for coordinate in coordinates.values():
            coordinate.attrs.pop("GeoTransform", None)
        for dimension, size, cell_size in zip(dimensions, values.shape[-2:], cell_shape, strict=True):
            if dimension in template.coords:
                pixel_centres = template[dimension].values
                spacing = (pixel_centres[-1] - pixel_centres[0]) / max(len(pixel_centres) - 1, 1)
                cell_centres = pixel_centres[0] + spacing * ((np.arange(size) + 0.5) * cell_size - 0.5)
                coordinates[dimension] = (dimension, cell_centres, template[dimension].attrs)
    attributes = {name: template.attrs[name] for name in ("crs", "grid_mapping") if name in template.attrs}
    attributes["nodata"] = nodata
    if layout.classes:
        attributes |= {f"CLASS_{code}": name for code, name in layout.classes.items()}
    if not is_single_layer:
        layer_dimension = "feature" if layout.scale == 1 else "class"
        dimensions, coordinates[layer_dimension] = (layer_dimension, *dimensions), layout.layers
    name = layout.layers[0] if is_single_layer else "embedding" if layout.scale == 1 else "probability"
    return sys.modules["xarray"].DataArray(values, coordinates, dimensions, name, attributes)


def convert_vectors(vectors: np.ndarray, template: Any) -> Any:
    """Return `vectors` (chips, features) as the kind of `template`."""
    if _is_xarray(template):
        return sys.modules["xarray"].DataArray(vectors, dims=("chip", "feature"), name="embedding")
    return _mask_nodata(vectors, np.nan, template)


def _is_xarray(value: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset)


def _mask_nodata(values: np.ndarray, nodata: float, template: Any) -> np.ndarray:
    if not np.ma.isMaskedArray(template):
        return values
    return np.ma.masked_array(values, np.isnan(values) | (values == nodata), fill_value=nodata)
