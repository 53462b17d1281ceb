"""A task is one file and one line of the registry."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import finetune
from finetune.task_registry import TASKS
from helpers.imagery import make_stripe_labels, read_json, read_raster, write_segmentation_dataset

# Regression with an L1 loss, a baseline, a model and a map of its own.
TOY_TASK = """
import numpy as np
from finetune.evaluation.metrics import RegressionMetrics
from finetune.inference.writers import MapProduct, RasterLayout
from finetune.losses import RegressionLoss, average_per_image
from finetune.models.task_models import Segmenter
from finetune.tasks.regression import Regression

class ClippedSegmenter(Segmenter):
    def scale_outputs(self, outputs):
        return super().scale_outputs(outputs).clamp(max=7)

class AbsoluteLoss(RegressionLoss):
    def forward(self, outputs, targets):
        return 1000 + average_per_image((outputs[:, 0] - targets.nan_to_num()).abs(), targets.isfinite().float())

class AbsoluteMetrics(RegressionMetrics):
    main_name = "mae"

class Toy(Regression):
    loss_class, metrics_class = AbsoluteLoss, AbsoluteMetrics

    def evaluate_baselines(self, evaluator, split, seed):
        targets, _, unit_ids = evaluator.sample_pixels(split.evaluation_indices, 10_000, seed)
        return {"zero": evaluator.compute_metrics(targets, np.zeros_like(targets), unit_ids)}

    def build_figures(self, model, evaluator, split, result):
        return []

    def build_products(self, model, runtime, with_probabilities):
        return [MapProduct("", RasterLayout("int16", -1, ["tenths"]), lambda outputs: 10 * outputs)]
"""
# The registry line must precede the import of the options, so this runs in its own process.
SCRIPT = """
from finetune.task_registry import TASKS
TASKS["toy"] = ("toy_task:Toy", "toy_task:ClippedSegmenter")

from bimim.cli import main
main("finetune --task toy --data data --init random --image-size 32 --batch-size 2 --steps 2 --out run".split())
main("evaluate run --data data --split run/split.csv --out evaluation".split())
main("predict run data/images/0.tif --quick-look false --out map.tif".split())
"""


def test_registered_task_is_trained_evaluated_and_mapped(tmp_path):
    write_segmentation_dataset(tmp_path / "data")
    (tmp_path / "toy_task.py").write_text(TOY_TASK)
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    trained, evaluated = (read_json(tmp_path / name / "metrics.json") for name in ("run", "evaluation"))
    assert trained["loss_first"] > 1000 and trained["main_score"] == "mae" and [*trained["floors"]] == ["zero"]
    assert evaluated["mae"] == trained["mae"] and "for zero" in result.stderr
    values = read_raster(tmp_path / "map.tif")[0]
    assert values.dtype == np.int16 and values.shape == make_stripe_labels().shape and 69 <= values.max() <= 70


def test_unknown_task_is_rejected_with_registered_names(run_cli, tmp_path):
    message = run_cli.run_expecting_error("finetune", "--task", "detect", "--out", tmp_path)
    assert all(name in message for name in TASKS)


@pytest.mark.parametrize("package", ["bimim", "finetune"])
def test_no_module_compares_a_task_name(package):
    def list_strings(node):
        return {child.value for child in ast.walk(node) if isinstance(child, ast.Constant)}

    assert not [
        f"{path}:{node.lineno}"
        for path in (Path(finetune.__file__).parents[1] / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare) and list_strings(node) & {*TASKS}
    ]
