"""Bootstrap intervals, and the comparison with the baseline."""

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier

from bimim.bands import DEFAULT_BANDS
from finetune.evaluation import baselines
from finetune.evaluation.bootstrap import Bootstrap, compute_interval
from finetune.evaluation.metrics import ConfusionMetrics, MultilabelMetrics, RegressionMetrics, SegmentationMetrics
from finetune.evaluation.report import format_baseline_comparison
from finetune.evaluation.summary import compute_main_interval, summarize_evaluation
from helpers.imagery import WEST, make_class_image, make_stripe_labels, read_json, write_raster


def compare_predictions(metrics_class, targets, predictions, baseline_predictions, unit_ids):
    metrics = metrics_class.from_predictions(targets, predictions, 2, unit_ids)
    baseline = metrics_class.from_predictions(targets, baseline_predictions, 2, unit_ids)
    return summarize_evaluation(metrics, {"constant": baseline}, ["a", "b"], "test", 0)


def compute_accuracy_interval(is_wrong, unit_ids, seed=0):
    metrics = ConfusionMetrics.from_predictions(np.zeros(len(is_wrong), int), is_wrong, 2, unit_ids)
    return compute_main_interval(metrics, seed)


def test_interval_covers_true_accuracy_of_correlated_pixels():
    """The accuracy of a chip varies around 70 %, so an interval over its 50 pixels would cover far too rarely."""
    generator, unit_ids, is_covered = np.random.default_rng(0), np.arange(30).repeat(50), []
    for seed in range(150):
        is_wrong = generator.random(1500) > generator.beta(1.4, 0.6, 30)[unit_ids]
        lower, upper = compute_accuracy_interval(is_wrong, unit_ids, seed)
        is_covered.append(lower <= 70 <= upper)
    assert 0.91 <= np.mean(is_covered) <= 0.99


def test_interval_of_many_units_matches_binomial_interval():
    indices = np.arange(20_000)
    assert compute_accuracy_interval(indices < 4000, indices) == pytest.approx([79.446, 80.554], abs=0.08)


def test_perfect_accuracy_has_exact_binomial_bound():
    is_wrong = np.zeros(330, bool)
    assert compute_accuracy_interval(is_wrong, np.arange(330) // 33) == pytest.approx([69.15, 100], abs=0.01)
    assert compute_accuracy_interval(is_wrong, np.zeros(330, int)) is None


def test_rounding_error_does_not_move_bound_off_zero():
    assert compute_interval(np.array([80.0] * 500 + [1.7e-14] * 500), 30) == [0, 80]


@pytest.mark.parametrize(
    ("model_errors", "baseline_errors", "expected_text"),
    [
        (range(40), range(41), "may be chance"),
        (range(40), range(50), "model beats"),  # the two intervals overlap, but the paired difference is significant
        (range(40), range(50, 100), "may be chance"),
        (range(50), range(40), "simpler method is better"),
    ],
)
@pytest.mark.parametrize("metrics_class", [ConfusionMetrics, RegressionMetrics])
def test_beating_baseline_requires_significant_difference(metrics_class, model_errors, baseline_errors, expected_text):
    indices = np.arange(100)
    targets = indices % 2
    predictions = [targets ^ np.isin(indices, errors) for errors in (model_errors, baseline_errors)]
    summary = compare_predictions(metrics_class, targets, *predictions, indices)
    assert expected_text in format_baseline_comparison(summary)
    assert summary["beats_floor"] == (expected_text == "model beats")


@pytest.mark.parametrize("unit_count", [1, 3])
def test_few_units_cannot_beat_baseline(unit_count):
    targets, unit_ids = np.arange(300) % 2, np.arange(300) % unit_count
    assert not compare_predictions(ConfusionMetrics, targets, targets, 1 - targets, unit_ids)["beats_floor"]


@pytest.mark.parametrize("metrics_class", [SegmentationMetrics, MultilabelMetrics, RegressionMetrics])
def test_resample_equals_metrics_of_repeated_samples(metrics_class):
    generator, unit_ids = np.random.default_rng(0), np.arange(60) // 5
    targets = generator.integers(0, 2, (60, 3)) if metrics_class is MultilabelMetrics else generator.integers(0, 3, 60)
    is_categorical = metrics_class is SegmentationMetrics
    predictions = generator.integers(0, 3, 60) if is_categorical else generator.random(targets.shape).round(1)
    bootstrap, metrics = Bootstrap(unit_ids, 0), metrics_class.from_predictions(targets, predictions, 3, unit_ids)
    resampled, class_resampled = metrics.compute_resampled(bootstrap)
    counts = bootstrap.sum_values(unit_ids, np.arange(60), None, 60)[7].astype(int)
    indices = np.arange(60).repeat(counts)
    expected = metrics_class.from_predictions(targets[indices], predictions[indices], 3, unit_ids[indices])
    assert counts.max() > 1 and {*resampled} == {*expected.compute_summary()} - {"count"}
    for name, values in resampled.items():
        assert values[7] == pytest.approx(expected.compute_summary()[name])
    for name, values in class_resampled.items():
        assert values[7] == pytest.approx(expected.compute_class_metrics()[name])


def test_single_scene_is_resampled_in_blocks(run_cli, segmenter_directory, tmp_path):
    labels = make_stripe_labels(2, 64, 96)
    scene_path = write_raster(tmp_path / "scene.tif", make_class_image(labels), DEFAULT_BANDS)
    data = ["--data", scene_path, "--labels", write_raster(tmp_path / "labels.tif", labels.astype(np.uint8))]
    output = run_cli("evaluate", segmenter_directory / "run", *data, "--out", tmp_path / "out")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert metrics["bootstrap_units"] == 4 * 6 and metrics["beats_floor"] and "interval of the difference" in output
    for name, (lower, upper) in metrics["intervals"].items():
        assert lower <= metrics[name] <= upper and lower < upper


def test_repeated_probe_counts_each_chip_once(run_cli, pretrained_run, classifier_directory, tmp_path):
    arguments = ["probe", pretrained_run, "--data", classifier_directory / "data", "--shots", 2, "--out"]
    run_cli(*arguments, tmp_path / "once")
    output = run_cli(*arguments, tmp_path / "repeated", "--repeats", 3)
    once, repeated = (read_json(tmp_path / name / "metrics.json") for name in ("once", "repeated"))
    assert f"Scored {once['count']}\n" in output and repeated["floors"]["logistic_regression"]["count"] == once["count"]
    assert sum(metrics["count"] for metrics in repeated["per_class"].values()) == repeated["count"] == once["count"]
    assert repeated["intervals"]["knn"][0] <= repeated["knn"] <= repeated["intervals"]["knn"][1]


@pytest.mark.parametrize("command", ["evaluate", "probe"])
def test_accepted_overlap_is_reported_with_metrics(run_cli, classifier_directory, tmp_path, command):
    lines = ["path,label,split"]
    for index, split_name in enumerate(["train", "train", "test", "test"]):
        image = make_class_image(np.full((32, 32), index % 2), index)
        west = WEST + 1000 * (index % 3)  # the last chip covers the first
        write_raster(tmp_path / f"{index}.tif", image, DEFAULT_BANDS, west=west)
        lines.append(f"{index}.tif,{['<script>', 'Forest $x$'][index % 2]},{split_name}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    options = ["--data", tmp_path / "labels.csv", "--allow-overlap", "--out", tmp_path / "out"]
    assert "50 % of the evaluated chips overlap" in run_cli(command, classifier_directory / "run", *options)
    assert read_json(tmp_path / "out/metrics.json")["overlapping_chips"] == 50


def test_forest_of_many_classes_stays_within_memory_limit(monkeypatch):
    forests, fit_forest = [], ExtraTreesClassifier.fit
    monkeypatch.setattr(ExtraTreesClassifier, "fit", lambda forest, *data: forests.append(fit_forest(forest, *data)))
    monkeypatch.setattr(baselines, "_MAX_FOREST_BYTES", 2**24)
    pixels = np.random.default_rng(0).random((600, 4))
    assert len(baselines.predict_with_forest(pixels, np.arange(600) % 200, pixels, 0)) == 600
    assert 2**23 < sum(tree.tree_.value.nbytes for tree in forests[0].estimators_) <= 2**24
