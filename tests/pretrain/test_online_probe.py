"""The probe during pretraining."""

import pytest

from helpers.imagery import read_json


def test_perfect_probe_on_18_chips_has_a_wide_interval(run_cli, build_job_arguments, job_data_directory, tmp_path):
    run_cli(
        *build_job_arguments(
            "pretrain", "--steps", 1, "--probe.data", job_data_directory / "classes", "--probe.shots", 2
        )
    )
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["floors"]["logistic_regression"]["oa"] == 100
    assert metrics["floor_intervals"]["logistic_regression"]["oa"] == pytest.approx([100 * 0.025 ** (1 / 18), 100])
    assert metrics["intervals"]["knn"][0] < metrics["knn"] <= metrics["intervals"]["knn"][1]
