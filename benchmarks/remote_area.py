"""The bytes that `bimim predict --aoi` transfers for 1 % of a full Sentinel-2 tile, served as COGs on loopback."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from rasterio.transform import from_origin

from benchmarks.common import BIMIM_EXECUTABLE, measure_command, print_table
from benchmarks.tile import FULL_TILE_SIZE, TEN_METRE_BANDS
from bimim.bands import DEFAULT_BANDS
from shards.simulation import CRS, NORTH, WEST, simulate_scene
from tests.helpers.servers import RangeFileHandler, serve_directory

_AREA_SIZE, _BLOCK_SIZE = FULL_TILE_SIZE // 10, 1024  # as in Earth Search, whose 20 m bands have blocks of 512 px
_CORNERS = {"2 x 2": (4500, 4500), "2 x 3": (4500, 5100), "3 x 3": (5100, 5100)}  # by the blocks that the area touches


def write_item(directory: Path) -> int:
    """Write item.json and its assets, and return their size. Bands of one resolution are links to one file."""
    pattern, assets = simulate_scene(99, _BLOCK_SIZE)[0] + 1000, {}
    files = {"10m": (pattern[2], 1), "20m": (pattern[8], 2), "classes": (np.full_like(pattern[0], 4, np.uint8), 2)}
    for name, (values, step) in files.items():
        size, repeat_count = FULL_TILE_SIZE // step, -(-FULL_TILE_SIZE // _BLOCK_SIZE)
        profile = {"crs": CRS, "transform": from_origin(WEST, NORTH, 10 * step, 10 * step), "dtype": values.dtype}
        layout = {"blocksize": _BLOCK_SIZE // step, "compress": "deflate", "level": 1, "resampling": "nearest"}
        with rasterio.open(directory / f"{name}.tif", "w", "COG", size, size, 1, nodata=0, **profile, **layout) as file:
            file.write(np.tile(values[::step, ::step], (repeat_count, repeat_count))[:size, :size], 1)
    for band in [*DEFAULT_BANDS, "SCL"]:
        target = "classes" if band == "SCL" else "10m" if band in TEN_METRE_BANDS else "20m"
        (directory / f"{band}.tif").symlink_to(f"{target}.tif")
        assets[band] = {"href": f"{band}.tif", "raster:bands": [{"scale": 1e-4, "offset": -0.1}] * (band != "SCL")}
    properties = {"datetime": "2024-06-01T10:00:00Z", "platform": "sentinel-2a"}
    item = {"type": "Feature", "id": "tile", "geometry": None, "properties": properties, "assets": assets}
    (directory / "item.json").write_text(json.dumps(item))
    return sum((directory / asset["href"]).stat().st_size for asset in assets.values())


def write_area(path: Path, row: int, column: int) -> None:
    west, north, size = WEST + 10 * column, NORTH - 10 * row, 10 * _AREA_SIZE
    ring = [(west + size * x, north - size * y) for x, y in ((0, 0), (0, 1), (1, 1), (1, 0), (0, 0))]
    crs = {"type": "name", "properties": {"name": CRS}}
    path.write_text(json.dumps({"type": "Polygon", "crs": crs, "coordinates": [ring]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a segmentation model of the ten default bands, such as the tutorial's")
    model, rows = parser.parse_args().model, []
    with TemporaryDirectory() as name, serve_directory(directory := Path(name), handler=RangeFileHandler) as server:
        total_size = write_item(directory)
        for blocks, corner in _CORNERS.items():
            write_area(area := directory / "area.geojson", *corner)
            server.sent_bytes.clear()
            arguments = [f"{server.url}/item.json", "--aoi", area, "--out", directory / "map.tif"]
            measure_command(BIMIM_EXECUTABLE, "predict", model, *arguments, "--overwrite", "--overlap", 0)
            sent_size = server.sent_bytes.total()
            rows.append([blocks, sent_size / 1e6, total_size / 1e6, 100 * sent_size / total_size])
    print_table(["blocks", "MB transferred", "MB in the tile", "%"], rows)


if __name__ == "__main__":
    main()
