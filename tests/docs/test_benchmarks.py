"""Benchmarks that the manual cites and that neither mypy nor another test covers, on small inputs."""

import sys

import torch

from benchmarks import profiles, sizing, specialists


def test_sizing_reproduces_documented_row(monkeypatch, capsys):
    monkeypatch.setattr(sizing, "RECIPES", ["tiny"])
    sizing.main()
    assert "| `tiny` | 0.4" in capsys.readouterr().out


def test_profiles_lists_slowest_operators(monkeypatch, capsys):
    monkeypatch.setattr(profiles, "MODELS", {"linear": (lambda: torch.nn.Linear(4, 4), (2, 4))})
    monkeypatch.setattr(profiles, "measure_matmul_rate", lambda *_: 1e9)
    monkeypatch.setattr(profiles, "tune_device", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["profiles", "--rounds", "1"])
    profiles.main()
    assert "| linear |" in capsys.readouterr().out


def test_step_comparison_is_relative_to_first_step(capsys):
    specialists.compare_steps("step", {"first": lambda: None, "second": lambda: None}, 1)
    assert "| 1.00 |\n| second |" in capsys.readouterr().out
