"""Times calibration, confidence, novelty, polygons, `suggest`, `search` and retraining on a simulated tile."""

import resource
import sys
from argparse import ArgumentParser
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any
from unittest.mock import patch

import numpy as np
import shapely
from affine import Affine

from benchmarks.common import measure_command, print_table
from benchmarks.tile import FULL_TILE_SIZE, make_tile
from bimim.cli import dispatch_command
from finetune import run
from finetune.data import opening
from finetune.data.feature_files import open_layer_writer, write_points
from finetune.labelling.locations import locate_pixels
from shards.reading.grid import Grid
from shards.simulation import CLASSES, simulate_scene

_POINT_COUNT, _ADDED_POINT_COUNT, _PATTERN_SIZE, _STRIP_HEIGHT = 300, 30, 1024, 1024
_CRS, _TRANSFORM = "EPSG:32633", Affine(10, 0, 399_960, 0, -10, 5_300_040)  # of `make_tile`
_COMMAND = "import bimim.cli; bimim.cli.main()"
_POLYGONS = (
    "import sys, pathlib; from finetune.inference.polygons import write_polygons;"
    "write_polygons(*map(pathlib.Path, sys.argv[1:3]), float(sys.argv[3]))"
)
_POLYGON_BASELINE = (
    "import sys, numpy, pyogrio, rasterio.features, shapely; file = rasterio.open(sys.argv[1]);"
    "pairs = rasterio.features.shapes(file.read(1), transform=file.transform);"
    "shapes, codes = zip(*((shapely.geometry.shape(shape), code) for shape, code in pairs));"
    "pyogrio.raw.write(sys.argv[2], shapely.to_wkb(shapes), [numpy.array(codes)], ['code'], geometry_type='Polygon',"
    "crs=file.crs.to_wkt())"
)


def write_labels(path: Path, size: int, count: int) -> Path:
    """Write the first `count` of a fixed sequence of random points, with the classes of `make_tile`."""
    pixels, codes = np.random.default_rng(0).integers(size, size=(count, 2)), simulate_scene(99, _PATTERN_SIZE)[1]
    coordinates = locate_pixels(Grid(_CRS, _TRANSFORM, size, size), *pixels.T)
    points = zip(coordinates.tolist(), codes[*(pixels % _PATTERN_SIZE).T].tolist(), strict=True)
    write_points(path, "labels", [{"longitude": x, "latitude": y, "class": CLASSES[code]} for (x, y), code in points])
    return path


def measure_functions(arguments: list[object], functions: list[tuple[Any, str]]) -> tuple[float, float]:
    """Run a command in this process. Return its CPU seconds in `functions`, given by owner and name, and in all."""
    durations, start_time = [], process_time()

    def add_timer(function: Any) -> Any:
        def run_timed(*values: Any) -> Any:
            call_time, result = process_time(), function(*values)
            durations.append(process_time() - call_time)
            return result

        return run_timed

    with ExitStack() as patches:
        for owner, name in functions:
            patches.enter_context(patch.object(owner, name, add_timer(getattr(owner, name))))
        dispatch_command([*map(str, arguments)])
    return sum(durations), process_time() - start_time


def measure_training(directory: Path, tile: Path, size: int) -> None:
    arguments = ["finetune", "--data", tile, "--init", "random", "--model.name", "vit_nano"]
    labels, cache = write_labels(directory / "first.geojson", size, _POINT_COUNT), ["--cache", directory / "cache"]
    added = [(run, name) for name in ("attach_domain", "_compute_label_outputs", "calibrate_model", "audit_labels")]
    first_run = [*arguments, *cache, "--labels", labels, "--out", directory / "run"]
    rows = [["calibration, novelty and label audit, in their run", *measure_functions(first_run, added)]]
    arguments += [
        "--steps",
        1,
        "--labels",
        write_labels(directory / "more.geojson", size, _POINT_COUNT + _ADDED_POINT_COUNT),
    ]
    reading = [
        measure_functions([*arguments, *flags, "--out", directory / name], [(opening._ChipLoader, "load_chips")])[0]
        for name, flags in (("cached", cache), ("uncached", []))
    ]
    print_table(
        ["job", "CPU seconds", "of the baseline"], [*rows, ["reading after labels change, with --cache", *reading]]
    )


def measure_program(*arguments: object) -> list[float]:
    """Return the CPU seconds and the peak MB of `python -c` with `arguments`."""
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    megabytes = measure_command(sys.executable, "-c", *arguments)[1]
    return [sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds, megabytes]


def list_jobs(directory: Path, size: int) -> dict[str, tuple[object, ...]]:
    """Return the arguments of each program. A strip is as wide as the tile, so it needs as much memory."""
    inputs, map_path, strip_height = (
        (directory / "run", directory / "tile"),
        directory / "map.tif",
        min(size, _STRIP_HEIGHT),
    )
    with open_layer_writer(directory / "strip.gpkg", "strip", _CRS, "Polygon") as writer:
        box = shapely.box(*_TRANSFORM @ (0, strip_height), *_TRANSFORM @ (size, 0))
        writer.write_features(np.array([box]), {"name": ["strip"]})
    strip, examples = (
        (*inputs, "--aoi", directory / "strip.gpkg"),
        write_labels(directory / "like.csv", strip_height, 3),
    )
    return {
        "predict": (_COMMAND, "predict", *inputs, "--out", map_path),
        "suggest": (_COMMAND, "suggest", *inputs, "--out", directory / "next.gpkg"),
        "strip: predict": (_COMMAND, "predict", *strip, "--out", directory / "strip.tif"),
        "strip: with both layers": (
            _COMMAND,
            "predict",
            *strip,
            "--confidence",
            "--novelty",
            "--out",
            directory / "layers.tif",
        ),
        "strip: search": (_COMMAND, "search", *strip, "--like", examples, "--out", directory / "similar.gpkg"),
        "polygons": (_POLYGONS, map_path, directory / "all.gpkg", 0),
        "polygons, --min-area 0.5": (_POLYGONS, map_path, directory / "large.gpkg", 0.5),
        "rasterio, shapely and pyogrio": (_POLYGON_BASELINE, map_path, directory / "baseline.gpkg"),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=FULL_TILE_SIZE)
    size = parser.parse_args().size
    with TemporaryDirectory() as name:
        measure_training(directory := Path(name), make_tile(directory / "tile", size), size)
        rows = [[job, *measure_program(*arguments)] for job, arguments in list_jobs(directory, size).items()]
        print_table(["job", "CPU seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
