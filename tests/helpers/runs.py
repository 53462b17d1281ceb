"""Runs distributed jobs, and compares the weights that runs save."""

import sys

import torch
from safetensors.torch import load_file

from benchmarks.ranks import RankGroup
from bimim.options import extract_data_paths


def run_distributed_job(rank_count, arguments, directory, prepare=None):
    """Return the output of a job on `rank_count` ranks, which must all succeed."""
    job = RankGroup(rank_count, arguments, directory, prepare)
    assert job.wait_for_exit() == [0] * rank_count, job.output
    return job.output


def block_raster_library(rank):
    """A `prepare` function that makes the rank fail if it has imported rasterio, or does so later."""
    assert sys.modules.setdefault("rasterio", None) is None


def load_weights(run_directory):
    return load_file(run_directory / "model/model.safetensors")


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(load_weights(first), load_weights(second), atol=tolerance, rtol=0)


def omit_data(arguments):
    """Return `arguments` without --data, to which a second --data would add."""
    return extract_data_paths([*map(str, arguments)])[1]
