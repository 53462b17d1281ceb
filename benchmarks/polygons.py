"""Maps from a few polygons: train on squares sampled from a scene's dense labels, and evaluate on the other pixels."""

from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from scipy.ndimage import binary_erosion

import shards
from benchmarks.common import print_table
from bimim.cli import dispatch_command
from finetune.evaluation.baselines import predict_with_forest
from finetune.evaluation.metrics import SegmentationMetrics

SQUARE_COUNT, SQUARE_SIZE, UNLABELLED = 40, 8, -1
VARIANTS = {
    "the default": [],
    "no neighbourhood": ["--head.neighbourhood=false"],
    "no context regularisation": ["--augment.drop-context=0", "--loss.context=0"],
}


def sample_label_squares(dense_labels: np.ndarray, seed: int) -> np.ndarray:
    """Simulate drawn polygons: an equal number of squares for each class, none of which crosses a class boundary."""
    sparse_labels, generator, codes = (
        np.full_like(dense_labels, UNLABELLED),
        np.random.default_rng(seed),
        np.unique(dense_labels[dense_labels >= 0]),
    )
    for code in codes:
        centres = np.argwhere(binary_erosion(dense_labels == code, np.ones((SQUARE_SIZE, SQUARE_SIZE))))
        for top, left in generator.choice(centres, SQUARE_COUNT // len(codes)) - SQUARE_SIZE // 2:
            sparse_labels[top : top + SQUARE_SIZE, left : left + SQUARE_SIZE] = code
    return sparse_labels


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scene")
    parser.add_argument("labels", help="On the scene's grid, with the classes 0, 1, ... and -1 for unlabelled.")
    parser.add_argument("--init", default="random")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with rasterio.open(arguments.labels) as file:
        dense_labels, profile = file.read(1), file.profile
    pixels, mious = shards.read_image(arguments.scene, bands="s2-10").values.transpose(1, 2, 0), defaultdict(list)
    for seed in range(arguments.seeds):
        sparse_labels = sample_label_squares(dense_labels, seed)
        is_evaluated = (dense_labels >= 0) & (sparse_labels < 0)
        predictions = {
            "pixel forest": predict_with_forest(
                pixels[sparse_labels >= 0], sparse_labels[sparse_labels >= 0], pixels[is_evaluated], seed
            )
        }
        for name, options in VARIANTS.items():
            with TemporaryDirectory() as directory:
                label_path, run_directory, map_path = (
                    str(Path(directory, file_name)) for file_name in ("labels.tif", "run", "map.tif")
                )
                with rasterio.open(label_path, "w", **profile) as file:
                    file.write(sparse_labels, 1)
                data = ["--data", arguments.scene, "--labels", label_path, "--init", arguments.init]
                dispatch_command(["finetune", *data, *options, f"--seed={seed}", "--out", run_directory])
                dispatch_command(["predict", run_directory, arguments.scene, "--out", map_path])
                with rasterio.open(map_path) as file:
                    predictions[name] = file.read(1)[is_evaluated]
        for name, values in predictions.items():
            metrics = SegmentationMetrics.from_predictions(
                dense_labels[is_evaluated], values, dense_labels.max() + 1, np.zeros(len(values), int)
            )
            mious[name].append(metrics.selection_metric)
    print_table(
        ["", "mIoU", "standard deviation"],
        [[name, np.mean(values), np.std(values, ddof=1)] for name, values in mious.items()],
    )


if __name__ == "__main__":
    main()
