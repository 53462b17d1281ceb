"""Label rasters in longitude and latitude that cross 180 degrees."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import transform

from finetune.data.label_readers import RasterLabels
from shards.reading.discovery import find_sources
from shards.reading.grid import Grid


@pytest.mark.parametrize("west", [179, -181])
def test_chip_across_the_antimeridian_gets_the_labels_of_both_sides(tmp_path, west):
    profile = {"crs": "EPSG:4326", "transform": Affine(0.01, 0, west, 0, -0.01, -16), "dtype": "uint8"}
    with rasterio.open(tmp_path / "labels.tif", "w", "GTiff", 200, 200, 1, **profile) as dataset:
        dataset.write(np.repeat(np.uint8([1, 2]), 100)[None].repeat(200, 0), 1)
    (x,), (y,) = transform("EPSG:4326", "EPSG:32760", [180], [-17])
    grid = Grid(CRS.from_epsg(32760), Affine(10, 0, x - 320, 0, -10, y), 64, 64)
    with RasterLabels(find_sources([str(tmp_path / "labels.tif")]).sources[0]).open_reader(
        grid, "chip", False
    ) as read_codes:
        codes = read_codes(grid.full_window)
    assert (codes[:, :30] == 1).all() and (codes[:, 34:] == 2).all()
