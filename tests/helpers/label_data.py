"""Writes labels in several formats, and opens them as fine-tuning does."""

import csv
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rasterio.warp import transform

from bimim.runtime.distributed import initialize_distributed
from bimim.runtime.options import ComputeOptions
from finetune.data.discovery import find_labelled_set
from finetune.data.records import DataOptions
from finetune.tasks.base import get_task, select_task
from helpers.imagery import NORTH, WEST, write_raster

BANDS = ["B02", "B03", "B04", "B08"]


@contextmanager
def open_dataset(data, task=None, model_classes=None, **overrides):
    """Yield the dataset and its predefined split. The chip cache lies beside `data`."""
    overrides = {name: str(value) if isinstance(value, Path) else value for name, value in overrides.items()}
    options = DataOptions(data=data if isinstance(data, list) else str(data), **overrides)
    labelled, output_directory = find_labelled_set(options), Path(options.data_paths[0]).parent / "output"
    open_task_dataset = (get_task(task) if task else select_task(labelled)).open_dataset
    with (
        initialize_distributed(ComputeOptions()) as accelerator,
        open_task_dataset(labelled, options, output_directory, accelerator, classes=model_classes) as dataset_and_split,
    ):
        yield dataset_and_split


def count_labels(data, **options):
    """Return the number of labels by (code, name)."""
    with open_dataset(data, **options) as (dataset, _):
        classes = zip(dataset.classes.codes, dataset.classes.names, strict=True)
        return dict(zip(classes, dataset.counts.sum(0).tolist(), strict=True))


def read_targets(data, shape, **options):
    """Return the targets of one scene as a float array of `shape`, with NaN outside its chips."""
    targets = np.full(shape, np.nan)
    with open_dataset(data, **options) as (dataset, _):
        for index, chip in enumerate(dataset.chips):
            (top, left), (height, width) = chip.corner, chip.shape
            targets[top : top + height, left : left + width] = dataset.read_dense_batch([index])[1][0]
    return targets


def write_image(path, height=32, width=32, **options):
    return write_raster(path, np.full((len(BANDS), height, width), 500, np.uint16), BANDS, **options)


def write_images(directory, count):
    """Write `count` small images that do not overlap, and return their names."""
    return [write_image(directory / f"{index}.tif", 8, 8, west=WEST + 1000 * index).name for index in range(count)]


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def make_square(row, column, size=8):
    """Return the ring of longitudes and latitudes around a square of pixels of `write_image`."""
    x, y = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]).T * size
    return np.transpose(transform("EPSG:32633", "EPSG:4326", WEST + 10 * (column + x), NORTH - 10 * (row + y))).tolist()


def write_geojson(path, features):
    """`features` holds pairs of a ring and its properties."""
    items = [
        {"type": "Feature", "properties": properties, "geometry": {"type": "Polygon", "coordinates": [ring]}}
        for ring, properties in features
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": items}))
    return path


def write_squares(path, properties):
    """Write one square of 8 x 8 pixels for each dict in `properties`, four to a row."""
    return write_geojson(
        path, [(make_square(index // 4 * 8, index % 4 * 8), row) for index, row in enumerate(properties)]
    )
