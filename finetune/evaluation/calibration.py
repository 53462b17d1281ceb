"""Temperature scaling, and the expected calibration error (ECE) of the most probable class."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

from finetune.evaluation.label_outputs import LabelOutputs, compute_label_limit
from finetune.models.task_models import TaskModel

MIN_UNIT_COUNT = 5  # independent groups of validation labels
_BIN_COUNT, _FOLD_COUNT, _MAX_TEMPERATURE = 15, 5, 20.0


def calibrate_model(model: TaskModel, validation: LabelOutputs | None, evaluation: LabelOutputs) -> dict[str, Any]:
    """Set the temperature of `model` from its `validation` outputs, and return the entries of metrics.json.

    If `evaluation` is `validation`, each fold of it is measured at the temperature that the other folds give.
    """
    is_cross_validated = validation is evaluation
    if not validation or len(np.unique(validation.unit_ids)) < MIN_UNIT_COUNT:
        return summarize_calibration(model, evaluation)
    validation, evaluation = _expand_to_decisions(validation), _expand_to_decisions(evaluation)
    model.config = replace(model.config, temperature=fit_temperature(validation))
    temperatures = np.full(len(evaluation.targets), model.config.temperature)
    if is_cross_validated:
        folds = np.unique(validation.unit_ids, return_inverse=True)[1] % _FOLD_COUNT
        for fold in range(_FOLD_COUNT):
            temperatures[folds == fold] = fit_temperature(validation.select_labels(folds != fold))
    summary = summarize_calibration(model, evaluation._replace(outputs=evaluation.outputs / temperatures[:, None]))
    uncalibrated_error = summarize_calibration(model, evaluation)["ece"]
    summary["calibration"] |= {"uncalibrated_ece": uncalibrated_error, "is_cross_validated": is_cross_validated}
    return summary


def summarize_calibration(model: TaskModel, labels: LabelOutputs) -> dict[str, Any]:
    """Return the ECE of `labels` as a fraction, and its bins of equal width that are not empty."""
    labels = _expand_to_decisions(labels)
    confidences = 1 / (1 + _compute_error_odds(_compute_logit_gaps(labels.outputs), 1.0))
    bins, is_correct = np.minimum((confidences * _BIN_COUNT).astype(int), _BIN_COUNT - 1), _find_correct(labels)
    weights = labels.weights / labels.weights.sum()
    sums = np.array([np.bincount(bins, weights * term) for term in (1, confidences, is_correct)])
    fractions, confidence_sums, correct_sums = sums[:, sums[0] > 0]
    columns = {"fraction": fractions, "confidence": confidence_sums / fractions, "accuracy": correct_sums / fractions}
    details = {"temperature": model.config.temperature} | {name: value.tolist() for name, value in columns.items()}
    return {"ece": float(np.abs(confidence_sums - correct_sums).sum()), "calibration": details}


def fit_temperature(labels: LabelOutputs) -> float:
    """Minimise the log loss of the highest probability as a forecast that its class is correct.

    The targets follow Laplace's rule over the independent units, so that a few correct ones do not imply certainty.
    """
    smoothing = 1 / (len(np.unique(labels.unit_ids)) + 2)
    labels = labels.select_labels(np.arange(0, len(labels.targets), -(-len(labels.targets) // compute_label_limit(2))))
    gaps, error_targets = _compute_logit_gaps(labels.outputs), np.where(_find_correct(labels), smoothing, 1 - smoothing)

    def compute_loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        # The odds are factored, since they underflow for a large gap.
        log_odds = gaps[:, -1] / temperature + np.log(_compute_error_odds(gaps - gaps[:, -1:], temperature))
        return np.average(np.logaddexp(0, log_odds) - error_targets * log_odds, weights=labels.weights)

    bounds = -np.log(_MAX_TEMPERATURE), np.log(_MAX_TEMPERATURE)
    return round(float(np.exp(minimize_scalar(compute_loss, bounds=bounds, options={"xatol": 1e-3}).x)), 3)


def _expand_to_decisions(labels: LabelOutputs) -> LabelOutputs:
    """Turn each class of a multilabel sample into a sample of two classes, absent and present."""
    if labels.has_class_indices:
        return labels
    logits = np.pad(labels.outputs.reshape(-1, 1), ((0, 0), (1, 0)))
    repeated = labels._replace(targets=labels.weights, outputs=labels.weights)
    repeated = repeated.select_labels(np.arange(len(logits)) // labels.outputs.shape[1])
    return repeated._replace(targets=labels.targets.ravel().astype(int), outputs=logits)


def _find_correct(labels: LabelOutputs) -> np.ndarray:
    return labels.outputs.argmax(1) == labels.targets


def _compute_logit_gaps(logits: np.ndarray) -> np.ndarray:
    """Return (N, K - 1): the other logits minus the highest, in ascending order."""
    ordered = np.sort(logits.astype(np.float32), 1)
    return ordered[:, :-1] - ordered[:, -1:]


def _compute_error_odds(gaps: np.ndarray, temperature: float) -> np.ndarray:
    return np.exp(gaps / np.float32(temperature)).sum(1, dtype=np.float64)
