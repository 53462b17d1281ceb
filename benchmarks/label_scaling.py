"""CPU time of matching labels, grouping footprints and early stopping, at one size and at ten times that size."""

import tracemalloc
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pyogrio.raw
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import transform

from benchmarks.common import print_table
from bimim.training.trainer import History
from finetune.data.footprints import ChipLinks, Footprint
from finetune.data.records import NameIndex
from finetune.data.vector_labels import VectorFile, VectorLabels
from shards.reading.grid import Grid

UTM, CHIP_SIZE, CHIPS_PER_ROW = "EPSG:32633", 32, 100


def build_transform(index: int) -> Affine:
    row, column = divmod(index, CHIPS_PER_ROW)
    return Affine(10, 0, 500_000 + 10 * CHIP_SIZE * column, 0, -10, 5_000_000 - 10 * CHIP_SIZE * row)


def prepare_polygons(count: int, directory: Path) -> Callable[[], object]:
    """Rasterize `count` polygons in longitude and latitude onto a fifth as many chips."""
    grids = [
        Grid(CRS.from_user_input(UTM), build_transform(index), CHIP_SIZE, CHIP_SIZE) for index in range(count // 5)
    ]
    boxes = [
        shapely.box(*grid.transform @ (left, 20), *grid.transform @ (left + 4, 4))
        for grid in grids
        for left in range(1, 30, 6)
    ]
    shapes = shapely.transform(boxes, lambda points: np.transpose(transform(UTM, "EPSG:4326", *points.T)))
    path = directory / f"{count}.gpkg"
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), [np.arange(count) % 3], ["class"], geometry_type="Polygon", crs="EPSG:4326"
    )

    def rasterize_chips() -> None:
        file = VectorFile(path, None)
        for grid in grids:
            selection = file.select_shapes(grid, "chip")
            values = (selection.shape_indices % 3).astype(np.float32)
            with VectorLabels(
                file.name, selection.shapes, values, selection.shape_indices, selection.shape_indices, file.locations
            ).open_reader(grid, "chip", False) as read_window:
                read_window(grid.full_window)

    return rasterize_chips


def prepare_names(count: int, _: Path) -> Callable[[], object]:
    names = [f"data/{index}/image.tif" for index in range(count)]

    def find_names() -> list[int | None]:
        index = NameIndex(names)
        return [index.find_index(name.removeprefix("data/"), "list") for name in names]

    return find_names


def prepare_footprints(count: int, _: Path) -> Callable[[], object]:
    footprints = [Footprint(UTM, build_transform(index)[:6], (CHIP_SIZE, CHIP_SIZE)) for index in range(count)]
    footprints.append(footprints[0]._replace(shape=(2048, 2048)))
    return lambda: ChipLinks.from_footprints(footprints, []).group_ids


def prepare_early_stopping(count: int, _: Path) -> Callable[[], object]:
    """A thousand checks of a history with `count` evaluations. The trainer makes one for each evaluation."""
    history = History(validation=[(index, index % 97) for index in range(count)])
    return lambda: [history.should_stop_early(5) for _ in range(1000)]


def main() -> None:
    cases = {
        "polygons, 5 a chip": (prepare_polygons, 500),
        "files named <id>/image.tif": (prepare_names, 4_000),
        "small chips beside one of 2,048 px": (prepare_footprints, 10_000),
        "evaluations, 1,000 checks of --patience": (prepare_early_stopping, 300),
    }
    rows = []
    with TemporaryDirectory() as directory:
        for name, (prepare, base_count) in cases.items():
            for count in (base_count, 10 * base_count):
                run_case = prepare(count, Path(directory))
                tracemalloc.start()
                run_case()
                peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
                tracemalloc.stop()
                start = process_time()
                run_case()
                rows.append([name, f"{count:,}", f"{process_time() - start:.3f}", peak_megabytes])
    print_table(["", "count", "CPU seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
