"""A fast path for small TIFFs, on which GDAL's overhead exceeds the decoding time.

The chips of a dataset differ only in size, transform and pixels. GDAL interprets the first file of each layout, and
the others reuse its CRS, band names, scales and nodata. Unsupported or corrupt files fall back to GDAL.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from affine import Affine

from shards.reading.archives import read_standalone_file
from shards.reading.arrays import ArrayRaster, has_mask_band
from shards.reading.tiff_blocks import (
    BYTE_ORDERS,
    ENCODING_TAGS,
    GDAL_METADATA,
    GDAL_NODATA,
    GEO_KEYS,
    PIXEL_SCALE,
    decode_pixels,
    read_tags,
)

_FILL_ORDER, _EXTRA_SAMPLES = 266, 338
_LAYOUT_TAGS = (*ENCODING_TAGS, _FILL_ORDER, _EXTRA_SAMPLES, GEO_KEYS, 34736, 34737, GDAL_NODATA)  # with the CRS
_TRANSFORM_TAGS = (PIXEL_SCALE, 33922, 34264)  # with the tie point and the matrix
_MAX_BYTES, _MAX_LAYOUTS = 2**21, 4096
_BAND_ITEM = re.compile(rb'<Item name="(?:(?!STATISTICS_)[^>]* sample=|NODATA_VALUES)[^<]*')
_BAND_ATTRIBUTES = ("nodatavals", "descriptions", "colorinterp", "scales", "offsets", "dtypes", "units")
_headers: dict[tuple, dict[str, Any] | None] = {}  # by layout; None if GDAL read its first file differently


class SmallTiff(ArrayRaster):
    """A decoded TIFF. `header` holds the attributes that all files of one layout share."""

    layout_id: object

    def __init__(self, name: str, pixels: np.ndarray, transform: Affine, header: dict[str, Any]) -> None:
        vars(self).update(header)
        self.name, self._array, (self.height, self.width, self.count) = name, pixels, pixels.shape
        self.transform = transform @ Affine.translation(-0.5, -0.5) if header["is_pixel_point"] else transform

    def get_band(self, band_number: int) -> np.ndarray:
        return self._array[..., band_number - 1]


def open_small_tiff(path: str, open_in_gdal: Callable[[], Any]) -> SmallTiff | None:
    """Decode the file at `path`, or return None if GDAL must read it."""
    try:
        if not path.lower().endswith((".tif", ".tiff")) or not (content := read_standalone_file(path, _MAX_BYTES)):
            return None
        tags = read_tags(content, byte_order := BYTE_ORDERS[content[:2]])
        transform = _parse_transform(*[tags.get(code, ()) for code in _TRANSFORM_TAGS])
        layout = (byte_order, *map(tags.get, _LAYOUT_TAGS), _extract_band_items(tags.get(GDAL_METADATA, b"")))
        header = _headers.get(layout, len(_headers) < _MAX_LAYOUTS)
        if transform is None or GEO_KEYS not in tags or not header:
            return None
        pixels = decode_pixels(content, tags, _MAX_BYTES)
        if header is True:  # the first file of this layout
            with open_in_gdal() as dataset:
                header = _headers[layout] = _read_verified_header(dataset, pixels, transform)
        return SmallTiff(path, pixels, transform, header) if isinstance(header, dict) else None
    except Exception:  # a corrupt file can raise any exception here, and GDAL will report the cause
        return None


def _read_verified_header(dataset: Any, pixels: np.ndarray, transform: Affine) -> dict[str, Any] | None:
    """Return GDAL's reading of the shared attributes, or None if GDAL disagrees on `pixels` or `transform`."""
    header = {name: getattr(dataset, name) for name in ("crs", "driver", "nodata", *_BAND_ATTRIBUTES)}
    header["band_tags"] = {number: dataset.tags(number) for number in dataset.indexes}
    header["is_pixel_point"] = dataset.tags().get("AREA_OR_POINT") == "Point"
    header["_dtype"], header["layout_id"] = pixels.dtype.newbyteorder("="), object()
    is_equal = (
        SmallTiff(dataset.name, pixels, transform, header).transform == dataset.transform
        and not has_mask_band(dataset)
        and {*dataset.dtypes} == {pixels.dtype.name}
        and np.array_equal(dataset.read(), pixels.transpose(2, 0, 1), equal_nan=True)
    )
    return header if is_equal else None


def _parse_transform(scale: tuple[float, ...], tie: tuple[float, ...], matrix: tuple[float, ...]) -> Affine | None:
    if len(matrix) == 16 and not scale:
        return Affine(*(matrix[index] for index in (0, 1, 3, 4, 5, 7)))
    if len(tie) == 6 and len(scale) == 3 and min(scale[:2]) > 0 and tie[0] == tie[1] == 0:
        return Affine(scale[0], 0, tie[3], 0, -scale[1], tie[4])
    return None


@lru_cache(maxsize=64)
def _extract_band_items(gdal_metadata: bytes) -> bytes:
    return b"".join(_BAND_ITEM.findall(gdal_metadata))
