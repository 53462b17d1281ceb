"""Metrics in percent. They are sums over samples, so neither the batch size nor the number of ranks changes them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from finetune.evaluation.bootstrap import Bootstrap

MetricArrays = dict[str, np.ndarray]
_MAX_THRESHOLD_COUNT = 256


def get_metric_sign(name: str) -> int:
    """Return 1 if higher values of the metric `name` are better, and -1 otherwise."""
    return -1 if name in ("rmse", "mae") else 1


@dataclass
class Metrics(ABC):
    """The statistics from which a task's metrics are computed. Every array field has one row for each of `unit_ids`."""

    main_name: ClassVar[str]  # the metric that selects checkpoints and is compared with the baselines
    unit_ids: np.ndarray

    @classmethod
    @abstractmethod
    def from_predictions(
        cls, targets: np.ndarray, predictions: np.ndarray, class_count: int, unit_ids: np.ndarray
    ) -> Self:
        """Accumulate N samples. `unit_ids` (N,) gives the bootstrap unit of each."""

    @abstractmethod
    def compute_summary(self) -> dict[str, Any]:
        """Return each metric by name, and the number of samples as `count`."""

    @abstractmethod
    def compute_resampled(self, bootstrap: Bootstrap) -> tuple[MetricArrays, MetricArrays]:
        """Return the metrics of each resample as (resamples,), and those of the classes as (resamples, classes)."""

    def compute_class_metrics(self) -> MetricArrays:
        return {}

    def count_class_units(self) -> list[int]:
        """Return the number of bootstrap units that contain each class."""
        return []

    def export_details(self) -> dict[str, Any]:
        """Return further entries of metrics.json."""
        return {}

    @property
    def selection_metric(self) -> float:
        """The main metric, with the sign that makes higher values better."""
        return get_metric_sign(self.main_name) * self.compute_summary()[self.main_name]


def merge_metrics(parts: list[Metrics], **changes: Any) -> Metrics:
    """Return the metrics over all samples of `parts`, with the fields in `changes` replaced."""
    names = [field.name for field in fields(parts[0]) if isinstance(getattr(parts[0], field.name), np.ndarray)]
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **arrays, **changes)


@dataclass
class ConfusionMetrics(Metrics):
    """Metrics of class indices. Means over classes exclude the classes that have no label."""

    main_name = "oa"
    names: ClassVar[tuple[str, ...]] = ("oa", "aa", "kappa", "f1")
    cells: np.ndarray  # (n, 3): true class, predicted class, sample count
    class_count: int
    draw_count: int = 1  # the number of pooled evaluations; sample counts are reported for one

    @classmethod
    def from_predictions(
        cls, targets: np.ndarray, predictions: np.ndarray, class_count: int, unit_ids: np.ndarray
    ) -> Self:
        keys, counts = np.unique((unit_ids * class_count + targets) * class_count + predictions, return_counts=True)
        cells = np.stack([keys // class_count % class_count, keys % class_count, counts], 1)
        return cls(keys // class_count**2, cells, class_count)

    @cached_property
    def matrix(self) -> np.ndarray:
        """Sample counts, with true classes as rows and predicted classes as columns."""
        matrix = np.zeros((self.class_count, self.class_count), np.int64)
        np.add.at(matrix, (self.cells[:, 0], self.cells[:, 1]), self.cells[:, 2])
        return matrix

    def compute_summary(self) -> dict[str, Any]:
        summary = {name: float(value) for name, value in self._compute_metrics(*self._get_marginals())[0].items()}
        return summary | {"count": round(int(self.matrix.sum()) / self.draw_count)}

    def compute_resampled(self, bootstrap: Bootstrap) -> tuple[MetricArrays, MetricArrays]:
        targets, predictions, counts = self.cells.T
        terms = ((targets, counts * (targets == predictions)), (targets, counts), (predictions, counts))
        return self._compute_metrics(*(bootstrap.sum_values(self.unit_ids, *term, self.class_count) for term in terms))

    def compute_class_metrics(self) -> MetricArrays:
        return {"count": -(-self.matrix.sum(1) // self.draw_count)} | self._compute_metrics(*self._get_marginals())[1]

    def count_class_units(self) -> list[int]:
        pairs = np.unique(self.unit_ids * self.class_count + self.cells[:, 0])
        return np.bincount(pairs % self.class_count, minlength=self.class_count).tolist()

    def export_details(self) -> dict[str, Any]:
        return {"confusion": self.matrix.tolist()}

    def _get_marginals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.matrix.diagonal(), self.matrix.sum(1), self.matrix.sum(0)

    def _compute_metrics(
        self, correct: np.ndarray, labelled: np.ndarray, predicted: np.ndarray
    ) -> tuple[MetricArrays, MetricArrays]:
        """Return the overall and the class metrics for sample counts of shape (..., classes)."""
        class_metrics = {
            "accuracy": _compute_percent(correct, labelled),
            "f1": _compute_f1(correct, labelled, predicted),
            "iou": _compute_percent(correct, np.where(labelled > 0, labelled + predicted - correct, 0)),
        }
        total = np.maximum(labelled.sum(-1, keepdims=True), 1)
        accuracy = _compute_percent(correct.sum(-1), labelled.sum(-1))
        chance = (labelled / total * (predicted / total)).sum(-1)
        metrics = dict(zip(("aa", "f1", "miou"), map(_average_classes, class_metrics.values()), strict=True))
        metrics["oa"] = accuracy
        class_metrics = _compute_precision_recall(correct, labelled, predicted) | class_metrics
        excess = accuracy - 100 * chance  # a rounding error for constant predictions
        metrics["kappa"] = np.where(np.abs(excess) < 1e-12, 0, excess / np.maximum(1 - chance, 1e-12))
        return {name: metrics[name] for name in self.names}, class_metrics


class PixelMetrics(ConfusionMetrics):
    names = (*ConfusionMetrics.names, "miou")


class SegmentationMetrics(PixelMetrics):
    main_name = "miou"


class ChangeMetrics(ConfusionMetrics):
    """Adds the F1, precision and recall of change, which is every class but the first."""

    main_name = "change_f1"
    names = ("oa", "kappa", "miou")

    def _compute_metrics(
        self, correct: np.ndarray, labelled: np.ndarray, predicted: np.ndarray
    ) -> tuple[MetricArrays, MetricArrays]:
        metrics, class_metrics = super()._compute_metrics(correct, labelled, predicted)
        labelled_count, predicted_count = labelled[..., 1:].sum(-1), predicted[..., 1:].sum(-1)
        detected_count = labelled_count - (predicted[..., 0] - correct[..., 0])
        change_metrics = {
            "change_f1": 200 * detected_count / np.maximum(labelled_count + predicted_count, 1),
            "change_precision": 100 * detected_count / np.maximum(predicted_count, 1),
            "change_recall": 100 * detected_count / np.maximum(labelled_count, 1),
        }
        return change_metrics | metrics, class_metrics


@dataclass
class MultilabelMetrics(Metrics):
    """Metrics of label probabilities. F1 counts a label as predicted from a probability of 0.5."""

    main_name = "map"
    targets: np.ndarray  # (samples, classes)
    probabilities: np.ndarray

    @classmethod
    def from_predictions(
        cls, targets: np.ndarray, predictions: np.ndarray, class_count: int, unit_ids: np.ndarray
    ) -> Self:
        return cls(unit_ids, targets.astype(bool), predictions)

    def compute_summary(self) -> dict[str, Any]:
        class_metrics = self.compute_class_metrics()
        return {
            "map": float(_average_classes(class_metrics["ap"])),
            "micro_map": _compute_average_precision(self.targets.ravel(), self.probabilities.ravel()),
            "f1": float(_average_classes(class_metrics["f1"])),
            "count": len(self.targets),
        }

    def compute_resampled(self, bootstrap: Bootstrap) -> tuple[MetricArrays, MetricArrays]:
        class_count, is_predicted = self.targets.shape[1], self.probabilities >= 0.5
        nonzero = map(np.nonzero, (self.targets & is_predicted, self.targets, is_predicted))
        counts = [bootstrap.sum_values(self.unit_ids[rows], columns, None, class_count) for rows, columns in nonzero]
        columns = zip(self.targets.T, self.probabilities.T, strict=True)
        precision = np.stack([_resample_precision(bootstrap, self.unit_ids, *column) for column in columns], 1)
        pooled = (self.unit_ids.repeat(class_count), self.targets.ravel(), self.probabilities.ravel())
        micro_precision, f1 = _resample_precision(bootstrap, *pooled), _compute_f1(*counts)
        metrics = {"map": _average_classes(precision), "micro_map": micro_precision, "f1": _average_classes(f1)}
        return metrics, _compute_precision_recall(*counts) | {"ap": precision, "f1": f1}

    def compute_class_metrics(self) -> MetricArrays:
        counts, is_predicted = self.targets.sum(0), self.probabilities >= 0.5
        precision = np.array([*map(_compute_average_precision, self.targets.T, self.probabilities.T)])
        marginals = (is_predicted & self.targets).sum(0), counts, is_predicted.sum(0)
        return {
            "count": counts,
            **_compute_precision_recall(*marginals),
            "ap": precision,
            "f1": _compute_f1(*marginals),
        }

    def count_class_units(self) -> list[int]:
        return [len(np.unique(self.unit_ids[column])) for column in self.targets.T]


@dataclass
class RegressionMetrics(Metrics):
    """Metrics of continuous values. MAE and RMSE are in the labels' units."""

    main_name = "rmse"
    sums: np.ndarray  # (n, 5): count, target, squared target, absolute error, squared error

    @classmethod
    def from_predictions(
        cls, targets: np.ndarray, predictions: np.ndarray, class_count: int, unit_ids: np.ndarray
    ) -> Self:
        targets, errors = targets.astype(np.float64), predictions.astype(np.float64) - targets
        unique_ids = np.unique(unit_ids)
        indices, terms = np.searchsorted(unique_ids, unit_ids), (None, targets, targets**2, np.abs(errors), errors**2)
        return cls(unique_ids, np.stack([np.bincount(indices, term) for term in terms], 1))

    def compute_summary(self) -> dict[str, Any]:
        sums = self.sums.sum(0)
        return {name: float(value) for name, value in self._compute_metrics(sums).items()} | {"count": int(sums[0])}

    def compute_resampled(self, bootstrap: Bootstrap) -> tuple[MetricArrays, MetricArrays]:
        rows, columns = np.indices(self.sums.shape).reshape(2, -1)
        sums = bootstrap.sum_values(self.unit_ids[rows], columns, self.sums.ravel(), self.sums.shape[1])
        return self._compute_metrics(sums.T), {}

    @staticmethod
    def _compute_metrics(sums: np.ndarray) -> MetricArrays:
        _, mean, mean_square, mae, mse = sums / np.where(sums[0] > 0, sums[0], np.nan)
        return {"rmse": mse**0.5, "mae": mae, "r2": 100 * (1 - mse / np.maximum(mean_square - mean**2, 1e-12))}


def _compute_percent(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(denominator > 0, 100 * numerator / np.maximum(denominator, 1), np.nan)


def _average_classes(values: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis, excluding the classes that have no label and are therefore NaN."""
    return _compute_percent(np.nansum(values, -1), np.isfinite(values).sum(-1)) / 100


def _compute_precision_recall(correct: np.ndarray, labelled: np.ndarray, predicted: np.ndarray) -> MetricArrays:
    return {"precision": _compute_percent(correct, predicted), "recall": _compute_percent(correct, labelled)}


def _compute_f1(correct: np.ndarray, labelled: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return _compute_percent(2 * correct, np.where(labelled > 0, labelled + predicted, 0))


def _compute_average_precision(targets: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import average_precision_score  # slow to import, and other tasks do not need it

    return 100 * float(average_precision_score(targets, scores)) if targets.any() else np.nan


def _resample_precision(
    bootstrap: Bootstrap, unit_ids: np.ndarray, targets: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Return the average precision of each resample. Thresholds are subsampled, and the resulting bias is removed."""
    thresholds = np.unique(scores[targets])
    thresholds = thresholds[:: len(thresholds) // _MAX_THRESHOLD_COUNT + 1]
    bins, bin_count = len(thresholds) - np.searchsorted(thresholds, scores, "right"), len(thresholds) + 1
    positives, totals = (bootstrap.sum_values(unit_ids, bins, values, bin_count) for values in (targets, None))
    precision_sums = (positives * positives.cumsum(1) / np.maximum(totals.cumsum(1), 1)).sum(1)
    precision = _compute_percent(precision_sums, positives.sum(1))
    return np.minimum(precision + (_compute_average_precision(targets, scores) - precision[0]), 100)
