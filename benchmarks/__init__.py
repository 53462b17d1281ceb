"""Timings as ratios from one run. Each module runs with `python -m`."""
