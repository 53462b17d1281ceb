"""Metrics against scikit-learn and worked examples."""

import numpy as np
import pytest
from sklearn import metrics as reference

from finetune.evaluation.bootstrap import Bootstrap
from finetune.evaluation.metrics import (
    ConfusionMetrics,
    MultilabelMetrics,
    PixelMetrics,
    RegressionMetrics,
    SegmentationMetrics,
    get_metric_sign,
    merge_metrics,
)

NAN = float("nan")


def accumulate_samples(metrics_class, targets, predictions, class_count=4, unit_ids=None):
    unit_ids = np.arange(len(targets)) if unit_ids is None else np.array(unit_ids)
    return metrics_class.from_predictions(np.array(targets), np.array(predictions), class_count, unit_ids)


def assert_metrics_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert np.asarray(actual[name]).tolist() == pytest.approx(expected[name], nan_ok=True), name


def draw_samples(metrics_class, sample_count=60):
    """Return targets and predictions for four classes. Probabilities have ties, and include exactly 0.5."""
    generator = np.random.default_rng(0)
    if metrics_class is MultilabelMetrics:
        return generator.integers(2, size=(sample_count, 4)), generator.random((sample_count, 4)).round(1)
    if metrics_class is RegressionMetrics:
        return generator.normal(-5, 2, sample_count), generator.normal(-4, 1, sample_count)
    return generator.integers(3, size=sample_count), generator.integers(4, size=sample_count)


def compute_reference(metrics_class, targets, predictions):
    """Return the summary that scikit-learn computes."""
    if metrics_class is RegressionMetrics:
        return {
            "rmse": reference.root_mean_squared_error(targets, predictions),
            "mae": reference.mean_absolute_error(targets, predictions),
            "r2": 100 * reference.r2_score(targets, predictions),
        }
    if metrics_class is MultilabelMetrics:
        return {
            "map": 100 * reference.average_precision_score(targets, predictions),
            "micro_map": 100 * reference.average_precision_score(targets, predictions, average="micro"),
            "f1": 100 * reference.f1_score(targets, predictions >= 0.5, average="macro"),
        }
    labelled_classes = {"labels": np.unique(targets), "average": "macro"}
    return {
        "oa": 100 * reference.accuracy_score(targets, predictions),
        "aa": 100 * reference.recall_score(targets, predictions, **labelled_classes),
        "kappa": 100 * reference.cohen_kappa_score(targets, predictions),
        "f1": 100 * reference.f1_score(targets, predictions, **labelled_classes),
        "miou": 100 * reference.jaccard_score(targets, predictions, **labelled_classes),
    }


def test_confusion_metrics_of_worked_example():
    """Class 2 has one label. Class 3 has none, so it is excluded from the means although it is predicted."""
    targets, predictions = [0, 0, 0, 0, 1, 1, 1, 2], [0, 0, 0, 1, 1, 0, 3, 2]
    metrics = accumulate_samples(PixelMetrics, targets, predictions, unit_ids=[7, 7, 7, 2, 2, 7, 9, 9])
    assert metrics.export_details() == {"confusion": [[3, 1, 0, 0], [1, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]]}
    assert metrics.count_class_units() == [2, 3, 1, 0]
    assert_metrics_equal(
        metrics.compute_class_metrics(),
        {
            "count": [4, 3, 1, 0],
            "precision": [75, 50, 100, 0],
            "recall": [75, 100 / 3, 100, NAN],
            "accuracy": [75, 100 / 3, 100, NAN],
            "f1": [75, 40, 100, NAN],
            "iou": [60, 25, 100, NAN],
        },
    )
    kappa = 100 * (40 - 23) / (64 - 23)  # the chance agreement is (4 * 4 + 3 * 2 + 1 * 1) / 64
    expected = {"oa": 62.5, "aa": 625 / 9, "kappa": kappa, "f1": 215 / 3, "miou": 185 / 3, "count": 8}
    assert_metrics_equal(metrics.compute_summary(), expected)


@pytest.mark.parametrize(("prediction", "accuracy"), [(1, 100), (0, 0)])
def test_kappa_of_single_sample_is_zero(prediction, accuracy):
    summary = accumulate_samples(ConfusionMetrics, [1], [prediction]).compute_summary()
    assert_metrics_equal(summary, {"oa": accuracy, "aa": accuracy, "kappa": 0, "f1": accuracy, "count": 1})


def test_pooled_draws_report_sample_counts_of_one_draw():
    parts = [accumulate_samples(ConfusionMetrics, targets, targets) for targets in ([0, 0, 0, 1], [0, 0, 0, 2])]
    pooled = merge_metrics(parts, draw_count=2)
    assert pooled.compute_summary()["count"] == 4 and pooled.compute_class_metrics()["count"].tolist() == [3, 1, 1, 0]


def test_merging_one_part_keeps_its_metrics():
    metrics = accumulate_samples(ConfusionMetrics, [0, 1], [0, 0])
    assert merge_metrics([metrics]).compute_summary() == metrics.compute_summary()


def test_multilabel_metrics_of_worked_example():
    targets = [[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]
    probabilities = [[0.9, 0.1, 0.6], [0.8, 0.4, 0.1], [0.5, 0.45, 0.1], [0.2, 0.1, 0.1]]
    metrics = accumulate_samples(MultilabelMetrics, targets, probabilities, 3)
    expected = {"count": [2, 1, 0], "ap": [50 * (1 + 2 / 3), 50, NAN], "f1": [80, 0, NAN]}
    expected |= {"precision": [200 / 3, NAN, 0], "recall": [100, 0, NAN]}
    assert_metrics_equal(metrics.compute_class_metrics(), expected)
    micro_map = 100 * (1 + 2 / 4 + 3 / 6) / 3  # the positives have the ranks 1, 4 and 6
    assert_metrics_equal(metrics.compute_summary(), {"map": 200 / 3, "micro_map": micro_map, "f1": 40, "count": 4})
    assert metrics.count_class_units() == [2, 1, 0]


def test_regression_metrics_of_worked_example():
    metrics = accumulate_samples(RegressionMetrics, [1, 3, 5, 7], [2, 3, 2, 7], unit_ids=[5, 2, 5, 2])
    assert_metrics_equal(metrics.compute_summary(), {"rmse": 2.5**0.5, "mae": 1, "r2": 50, "count": 4})
    assert (metrics.compute_class_metrics(), metrics.count_class_units(), metrics.export_details()) == ({}, [], {})


def test_regression_metrics_of_single_sample_are_finite():
    summary = accumulate_samples(RegressionMetrics, [3], [3]).compute_summary()
    assert summary == {"rmse": 0, "mae": 0, "r2": 100, "count": 1}


def test_unsigned_targets_do_not_overflow():
    targets, predictions = np.uint8([200, 100]), np.uint8([100, 100])
    assert accumulate_samples(RegressionMetrics, targets, predictions).compute_summary()["r2"] == -100
    assert accumulate_samples(ConfusionMetrics, targets, predictions, 201).matrix[200, 100] == 1


def test_resample_without_regression_samples_is_nan():
    metrics, bootstrap = accumulate_samples(RegressionMetrics, [3], [4]), Bootstrap(np.arange(2), 0)
    is_drawn = bootstrap.sum_values(np.array([0]), np.array([0]), None, 1)[:, 0] > 0
    with np.errstate(all="raise"):
        errors = metrics.compute_resampled(bootstrap)[0]["mae"]
    np.testing.assert_array_equal(errors, np.where(is_drawn, 1, NAN))


@pytest.mark.parametrize(
    ("metrics_class", "name", "sign"),
    [
        (ConfusionMetrics, "oa", 1),
        (PixelMetrics, "oa", 1),
        (SegmentationMetrics, "miou", 1),
        (MultilabelMetrics, "map", 1),
        (RegressionMetrics, "rmse", -1),
    ],
)
def test_selection_metric_is_main_metric_with_higher_is_better_sign(metrics_class, name, sign):
    metrics = accumulate_samples(metrics_class, *draw_samples(metrics_class))
    assert get_metric_sign(name) == sign and metrics.selection_metric == sign * metrics.compute_summary()[name]


@pytest.mark.parametrize("metrics_class", [SegmentationMetrics, MultilabelMetrics, RegressionMetrics])
def test_merged_batches_and_their_resamples_match_scikit_learn(metrics_class):
    (targets, predictions), unit_ids = draw_samples(metrics_class), np.arange(60) // 5 * 3
    batches = (slice(1), slice(1, 23), slice(23, None))  # the boundaries are inside units
    metrics = merge_metrics(
        [accumulate_samples(metrics_class, targets[batch], predictions[batch], 4, unit_ids[batch]) for batch in batches]
    )
    expected = compute_reference(metrics_class, targets, predictions)
    assert_metrics_equal(metrics.compute_summary(), expected | {"count": 60})
    bootstrap = Bootstrap(unit_ids, 0)
    indices = np.arange(60).repeat(bootstrap.sum_values(unit_ids, np.arange(60), None, 60)[7].astype(int))
    resampled = {name: values[7] for name, values in metrics.compute_resampled(bootstrap)[0].items()}
    assert_metrics_equal(resampled, compute_reference(metrics_class, targets[indices], predictions[indices]))


def test_resampled_precision_of_distinct_probabilities_matches_scikit_learn():
    targets, probabilities = np.array([[1], [0], [1], [0], [1], [1]]), np.linspace(0.9, 0.1, 6)[:, None]
    metrics, bootstrap = accumulate_samples(MultilabelMetrics, targets, probabilities, 1), Bootstrap(np.arange(6), 0)
    weights = bootstrap.sum_values(np.arange(6), np.arange(6), None, 6)[:10]
    expected = [100 * reference.average_precision_score(targets, probabilities, sample_weight=row) for row in weights]
    assert metrics.compute_resampled(bootstrap)[0]["map"][:10] == pytest.approx(expected)


def test_subsampled_thresholds_give_unbiased_precision_of_at_most_100():
    generator, unit_ids = np.random.default_rng(0), np.arange(2000) // 100
    targets = generator.integers(2, size=(2000, 1))
    probabilities = 0.4 * generator.random((2000, 1)) + 0.6 * targets
    targets[:20] = 1 - targets[:20]  # resamples without unit 0 are perfect
    bootstrap = Bootstrap(unit_ids, 0)
    metrics = accumulate_samples(MultilabelMetrics, targets, probabilities, 1, unit_ids)
    precision = metrics.compute_resampled(bootstrap)[0]["map"]
    assert precision[0] == pytest.approx(metrics.compute_summary()["map"]) and precision.max() == 100


def test_kappa_of_constant_predictions_is_exactly_zero():
    for sample_count in range(3, 40):
        metrics = accumulate_samples(ConfusionMetrics, np.arange(sample_count) % 3, [0] * sample_count)
        assert metrics.compute_summary()["kappa"] == 0
