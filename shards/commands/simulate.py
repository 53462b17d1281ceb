"""Write simulated Sentinel-2 scenes with labels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from rasterio.errors import RasterioError
from rasterio.transform import from_origin

from bimim.bands import DEFAULT_BANDS
from bimim.errors import require, require_positive
from bimim.options import parse
from bimim.utils.files import check_output_path, list_directory, write_atomically
from shards.simulated_survey import write_survey
from shards.simulation import CLASSES, CRS, NORTH, PIXEL_SIZE, WEST, simulate_scene


@dataclass(kw_only=True)
class SimulateOptions:
    """Writes images/, labels/ and classes.csv."""

    out: str | None = None
    """A new or empty output directory."""
    scenes: int = 8
    """The number of scenes."""
    size: int = 512
    """The height and width of a scene, in pixels of 10 m."""
    seed: int = 0
    """The random seed."""
    survey: bool = False
    """Write one landscape instead: a STAC catalogue of four cloudy scenes, area.geojson, points.csv for training,
    a random sample in reference.csv, and the true classes in truth.tif and classes.csv."""

    def __post_init__(self) -> None:
        require(self.out, "--out is required: the output directory.")
        require_positive(self, "scenes")
        require(32 <= self.size <= 4096 and self.seed >= 0, "--size must be from 32 to 4096, and --seed 0 or more.")


def main(arguments: Sequence[str]) -> None:
    options = parse(SimulateOptions, arguments, "simulate")
    out, size = check_output_path(str(options.out)).absolute(), options.size
    require(not list_directory(out), f"{options.out} is not empty. Choose another --out.")
    with write_atomically(out) as directory:
        if options.survey:
            write_survey(directory, options.seed, size, partial(_write_raster, out=out))
        else:
            _write_scenes(directory, options, out)
        rows = "".join(f"{code},{name}\n" for code, name in CLASSES.items())
        (directory / "classes.csv").write_text(f"code,name\n{rows}")
    content = "a simulated survey" if options.survey else f"{options.scenes} simulated scenes"
    print(f"{options.out}: {content} of {size} x {size} px")


def _write_scenes(directory: Path, options: SimulateOptions, out: Path) -> None:
    for index in range(options.scenes):
        values, labels = simulate_scene(options.seed * 1_000_000 + index, options.size)
        name, west = f"scene_{index:03d}.tif", WEST + index * options.size * PIXEL_SIZE
        _write_raster(directory / "images" / name, values, DEFAULT_BANDS, west, out)
        _write_raster(directory / "labels" / name, labels[None], ["class"], west, out)


def _write_raster(path: Path, values: np.ndarray, layer_names: Sequence[str], west: int, out: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {"crs": CRS, "transform": from_origin(west, NORTH, PIXEL_SIZE, PIXEL_SIZE), "dtype": values.dtype}
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], nodata=0, **profile) as dataset:
        dataset.write(values)
        dataset.descriptions = layer_names
        dataset.update_tags(NOTE="Simulated by BIMIM, not observed")
    # GDAL does not report a write that fails when the file is closed.
    with suppress(RasterioError), rasterio.open(path) as dataset:
        if np.array_equal(dataset.read(), values):
            return
    raise OSError(f"Cannot write {out}. Free disk space, then run the same command again.")
