"""The stored form of a chip of a time series, whose channels `bimim.dates` defines."""

import numpy as np
from rasterio.windows import Window

from shards.format import Encoding, Moments
from shards.reading.dated_scene import DatedScene

DEFAULT_SERIES_CHIP_SIZE, MAX_UNCUT_SERIES_SIZE = 32, 64
_INT16_NODATA = -32768


def read_clear_values(scene: DatedScene, window: Window) -> np.ndarray:
    """Return float32 (channels, H, W) in which cloud is nodata, since no chip is clear on every date."""
    values = scene.read_values(window)
    if scene.has_cloud_layer:
        np.copyto(values, np.nan, where=scene.read_band_cloud_masks(window))
    return values


def encode_series(values: np.ndarray) -> tuple[np.ndarray, Encoding]:
    """Return float32 `values` (channels, H, W) as int16 if that is lossless, and otherwise unchanged."""
    integers = np.fmax(values, _INT16_NODATA).clip(max=-_INT16_NODATA - 1).astype(np.int16)  # fmax replaces NaN
    is_lossless = np.where(integers == _INT16_NODATA, np.isnan(values), integers == values).all()
    raw, nodata = (integers, _INT16_NODATA) if is_lossless else (values, None)
    return raw, Encoding(raw.dtype, nodata, np.ones(len(raw)), np.zeros(len(raw)))


def measure_series(values: np.ndarray, band_count: int) -> tuple[Moments, int]:
    """Return each band's moments over all dates of `values`, and the count of pixels with two or more valid dates."""
    dates = values.reshape(-1, band_count + 1, values[0].size)
    bands = dates[:, :-1].swapaxes(0, 1)
    encoding = Encoding(values.dtype, None, np.ones(band_count), np.zeros(band_count))
    moments = Moments.measure_chip(bands, np.isfinite(bands), encoding)
    return moments, int(np.count_nonzero(np.isfinite(dates[:, -1]).sum(0) > 1))
