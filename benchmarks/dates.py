"""Accuracy and speed with several dates: Rondônia's points and cube.

python -m benchmarks.dates points rondonia_points.csv --out runs/points [--options "shots: 10"] [--validate]
python -m benchmarks.dates cube Rondonia-20LMR --points rondonia_points.csv --out runs/cube
"""

import argparse
import csv
import logging
import os
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import torch
import yaml
from rasterio.windows import Window
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GroupKFold

import bimim
from benchmarks.common import BIMIM_EXECUTABLE, measure_command, print_table
from bimim.runtime.inference import start_inference
from finetune.data.point_series import PointTable
from finetune.evaluation.series_analysis import fill_gaps
from finetune.inference.inputs import InputOptions, Inputs
from finetune.tasks.base import get_task
from shards.reading.options import ReadOptions
from shards.reading.raster import limit_gdal_cache
from shards.tables import write_table

TREE_COUNT, FOLD_COUNT, TIMED_ROW_COUNT = 300, 5, 32
VALIDATION_FOLDS = (0, 1)


def read_points(path: Path) -> tuple[PointTable, np.ndarray]:
    points = PointTable.read_csv(path, ReadOptions())
    return points, np.array([cells["label"] for cells in points.attributes])


def fit_forest(values: np.ndarray, labels: np.ndarray, seed: int) -> RandomForestClassifier:
    return RandomForestClassifier(TREE_COUNT, random_state=seed).fit(values.reshape(len(values), -1), labels)


@torch.no_grad()
def classify_series(model: Any, values: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Return the class name of each series in `values`, from the dates that `is_kept` marks."""
    images = torch.from_numpy(np.where(is_kept[..., None], values, np.nan)).flatten(1)[..., None, None]
    return np.array(model.config.classes)[model(images).argmax(1).numpy()]


def measure_points(arguments: argparse.Namespace) -> None:
    """Five folds grouped by half-degree cell. The forest trains on the same labels as the model.

    Settings are chosen on `VALIDATION_FOLDS`, so the other folds are also reported alone.
    """
    (points, labels), options = read_points(arguments.data), yaml.safe_load(arguments.options)
    cells = np.unique(np.floor(2 * np.array(points.coordinates)), axis=0, return_inverse=True)[1]
    folds = [test for _, test in GroupKFold(FOLD_COUNT).split(labels, groups=cells)]
    positions = np.broadcast_to(np.arange(date_count := points.values.shape[1]), points.values.shape[:2])
    percentages = np.full((len(arguments.seeds), 4, len(labels)), np.nan)  # 100 for a correct prediction
    for seed, seed_percentages in zip(arguments.seeds, percentages, strict=True):
        is_random_half = np.random.default_rng(seed).permuted(positions, axis=1) < (date_count + 1) // 2
        for fold in VALIDATION_FOLDS if arguments.validate else range(FOLD_COUNT):
            directory, split_path = arguments.out / f"{seed}-{fold}", arguments.out / f"fold-{fold}.csv"
            splits = np.where(np.isin(np.arange(len(labels)), test := folds[fold]), "test", "train")
            write_table(split_path, ["name", "split"], zip(points.names, splits, strict=True))
            model = bimim.finetune_model(arguments.data, directory, split=split_path, seed=seed, **options).model
            split_rows = csv.DictReader((directory / "split.csv").read_text().splitlines())
            is_train = np.array([row["split"] == "train" for row in split_rows])
            forest = fit_forest(points.values[is_train, :, :-1], labels[is_train], seed)
            masks = positions >= 0, is_random_half, positions % 2 == 0
            predictions = [classify_series(model, points.values[test], mask[test]) for mask in masks]
            predictions.append(forest.predict(points.values[test, :, :-1].reshape(len(test), -1)))
            seed_percentages[:, test] = 100 * (np.array(predictions) == labels[test])
    rows = [[seed, *row] for seed, row in zip(arguments.seeds, np.nanmean(percentages, 2).tolist(), strict=True)]
    rows.append(["Mean", *np.nanmean(percentages, (0, 2)).tolist()])
    if not arguments.validate:
        is_validation = np.isin(np.arange(len(labels)), np.concatenate([folds[fold] for fold in VALIDATION_FOLDS]))
        for name, is_selected in {"validation": is_validation, "other": ~is_validation}.items():
            rows.append([f"Mean of the {name} folds", *percentages[..., is_selected].mean((0, 2)).tolist()])
    print_table(["Seed", "OA", "A random half of the dates", "Every second date", "Forest"], rows)


def measure_cube(arguments: argparse.Namespace) -> None:
    """Map the cube, then alternate the model and the forest on strips of it that are already in memory."""
    run = bimim.finetune_model(arguments.points, arguments.out / "run")
    command = ("predict", run.run_directory, arguments.data, "--out", arguments.out / "map.tif", "--overwrite")
    initial_seconds, megabytes = sum(os.times()[2:4]), measure_command(BIMIM_EXECUTABLE, *command)[1]
    seconds = sum(os.times()[2:4]) - initial_seconds  # the user and system time of child processes
    (points, labels), model = read_points(arguments.points), run.model
    inputs = Inputs(InputOptions(inputs=[str(arguments.data)], time_series=True), model.encoder.config.input)
    # The forest needs the cube's number of dates, so it trains on that many.
    date_count, totals = len(inputs.sources[0].members), np.zeros(3)
    forest = fit_forest(points.values[:, -date_count:, :-1], labels, 0)
    with (
        start_inference(inputs.options) as (_, runtime),  # with the allocator's settings of `bimim predict`
        inputs.schema.open_scene(inputs.sources[0]) as scene,
        limit_gdal_cache(scene.cache_size),
    ):
        tiling = get_task(model.config.task).build_tiling(model, runtime)
        width, tops = scene.grid.width, range(0, 3 * TIMED_ROW_COUNT, TIMED_ROW_COUNT)
        for top in tops:
            pixels = torch.from_numpy(inputs.read_window(scene, Window(0, top, width, TIMED_ROW_COUNT))[0])[None]
            times = [process_time()]
            list(tiling.predict_strips(partial(pixels.narrow, 2), TIMED_ROW_COUNT, width))
            times.append(process_time())
            filled = fill_gaps(pixels[0].flatten(1).T.unflatten(1, (date_count, -1)).numpy())[1]
            times.append(process_time())
            forest.predict(filled.reshape(len(filled), -1))
            totals += np.diff([*times, process_time()])
    names = ["Model", "Gap filling", "Forest"]
    microseconds = (1e6 * totals / (len(tops) * TIMED_ROW_COUNT * width)).tolist()
    print_table(
        ["Command, CPU s", "Peak MB", *(f"{name}, CPU µs/px" for name in names)], [[seconds, megabytes, *microseconds]]
    )


def main() -> None:
    benchmarks = {"points": measure_points, "cube": measure_cube}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--points", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--options", default="{}", help="of `finetune_model`, as YAML")
    parser.add_argument("--validate", action="store_true", help="use only the folds on which settings are chosen")
    arguments = parser.parse_args()
    logging.getLogger("bimim").setLevel(logging.WARNING)
    benchmarks[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
