"""Temperature scaling, the expected calibration error, and the sample of labels on which both are computed."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bimim
from finetune.evaluation.calibration import calibrate_model, fit_temperature, summarize_calibration
from finetune.evaluation.label_outputs import LabelOutputs, compute_label_limit, compute_stratum_limit, sample_labels
from finetune.models.task_models import HeadConfig
from helpers.imagery import read_json


def create_model():
    return SimpleNamespace(config=HeadConfig("classify", [], [], 8, 8))


def describe_labels(targets, logits):
    indices = np.arange(len(targets))
    return LabelOutputs.from_samples(indices, np.array(targets), np.array(logits, np.float32), indices)


def draw_labels(temperature, count=5000, seed=0):
    """Return logits that are calibrated once they are divided by `temperature`."""
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, 2, (count, 4))
    return describe_labels((logits + generator.gumbel(size=logits.shape)).argmax(1), logits * temperature)


def test_error_of_worked_example():
    labels = describe_labels([0, 1, 0, 0], np.log([[0.9, 0.1], [0.9, 0.1], [0.7, 0.3], [0.45, 0.55]]))
    summary = summarize_calibration(create_model(), labels._replace(weights=np.array([3.0, 1, 2, 2])))
    assert summary["ece"] == pytest.approx(4 / 8 * 0.15 + 2 / 8 * 0.3 + 2 / 8 * 0.55)
    assert summary["calibration"]["accuracy"] == [0, 1, 0.75]


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_fit_recovers_temperature(temperature):
    assert fit_temperature(draw_labels(temperature)) == pytest.approx(temperature, rel=0.06)


def test_test_labels_do_not_affect_temperature():
    summaries = [calibrate_model(create_model(), draw_labels(3), draw_labels(scale, seed=1)) for scale in (3, 0.5)]
    assert summaries[0]["calibration"]["temperature"] == summaries[1]["calibration"]["temperature"]
    assert summaries[0]["ece"] < 0.03 < 0.15 < min(summaries[0]["calibration"]["uncalibrated_ece"], summaries[1]["ece"])


@pytest.mark.parametrize("validation", [None, draw_labels(3, count=4)])
def test_model_without_enough_validation_labels_stays_uncalibrated(validation):
    calibrate_model(model := create_model(), validation, draw_labels(3))
    assert model.config.temperature is None


def test_error_on_validation_labels_is_cross_validated():
    labels = describe_labels([0, 0, 0, 0, 1], [[2, 0]] * 5)
    cross_validated, in_sample = (
        calibrate_model(create_model(), labels, other) for other in (labels, labels._replace())
    )
    assert cross_validated["ece"] > 0.25 > in_sample["ece"]


def test_few_correct_labels_do_not_imply_certainty():
    temperature = fit_temperature(describe_labels([0] * 8, [[30, 0]] * 8))
    assert 1 / (1 + np.exp(-30 / temperature)) == pytest.approx(9 / 10, abs=0.002)


def test_each_class_of_multilabel_sample_is_calibrated():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, (2000, 3))
    labels = describe_labels(logits + generator.logistic(size=logits.shape) > 0, 2 * logits)
    assert calibrate_model(create_model(), labels, labels)["calibration"]["temperature"] == pytest.approx(2, rel=0.06)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=6).filter(any), st.sampled_from([10, 1000, 2**20]))
def test_sample_is_bounded_and_its_weights_restore_class_counts(counts, class_count):
    class_indices = np.repeat(np.arange(-1, len(counts)), [7, *counts])
    positions, weights = sample_labels(class_indices, compute_stratum_limit(np.array(counts), class_count))
    assert min(sum(counts), compute_label_limit(class_count) - len(counts)) <= len(set(positions))
    assert len(positions) <= max(compute_label_limit(class_count), len(counts))
    np.testing.assert_allclose(np.bincount(class_indices[positions], weights, len(counts)), counts)


@pytest.mark.parametrize("job", ["multilabel", "segment", "change", "chip-series", "pixel-series", "pixel-encoder"])
def test_saved_model_divides_logits_by_temperature(run_cli, build_job_arguments, tmp_path, job):
    run_cli(*build_job_arguments(job, "--steps", 1))
    model, metrics = bimim.from_pretrained(tmp_path / "run"), read_json(tmp_path / "run/metrics.json")
    assert 0 <= metrics["ece"] <= 1 and model.config.temperature == metrics["calibration"]["temperature"]
    channel_count = 2 * (len(model.bands) + (model.date_layout == "series")) if model.date_layout else len(model.bands)
    images, outputs = 3000 * torch.rand(2, channel_count, *[model.config.image_size] * 2), []
    for temperature in (None, 4.0):
        model.config = replace(model.config, temperature=temperature)
        outputs.append(model(images))
    assert outputs[0].any() and torch.equal(outputs[0], 4 * outputs[1])


def test_run_is_calibrated_and_reports_precision_and_recall(classifier_directory):
    metrics, report = read_json(classifier_directory / "run/metrics.json"), classifier_directory / "run/report.html"
    assert metrics["calibration"]["is_cross_validated"] and metrics["calibration"]["temperature"] != 1
    assert all(text in report.read_text() for text in ("Calibration", "Precision (user", "Recall (producer"))
