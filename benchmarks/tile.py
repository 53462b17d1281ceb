"""A full-size Sentinel-2 tile of simulated values, one compressed file a band at 10 and 20 m."""

from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from rasterio.windows import Window

from bimim.bands import DEFAULT_BANDS
from shards.simulation import simulate_scene

FULL_TILE_SIZE = 10_980
TEN_METRE_BANDS = ("B02", "B03", "B04", "B08")


def make_tile(directory: Path, tile_size: int = FULL_TILE_SIZE) -> Path:
    if directory.exists():
        return directory
    pattern, _ = simulate_scene(99, 1024)
    for band, values in zip(DEFAULT_BANDS, pattern, strict=True):
        step = 1 if band in TEN_METRE_BANDS else 2
        band_size, strip = tile_size // step, np.tile(values[::step, ::step], (step, -(-tile_size // 1024)))
        profile = {"crs": "EPSG:32633", "transform": from_origin(399_960, 5_300_040, 10 * step, 10 * step), "nodata": 0}
        layout = {
            "tiled": True,
            "blockxsize": 512,
            "blockysize": 512,
            "compress": "deflate",
            "predictor": 2,
            "zlevel": 1,
        }
        path = directory / f"R{10 * step}m/T33UUP_20240601T100031_{band}_{10 * step}m.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(path, "w", "GTiff", band_size, band_size, 1, dtype="uint16", **profile, **layout) as file:
            for top in range(0, band_size, 1024):
                row_count = min(1024, band_size - top)
                file.write(strip[:row_count, :band_size], 1, window=Window(0, top, band_size, row_count))
    return directory
