"""A replayed step trains like an eager one: nothing that changes between steps is fixed by the capture."""

import pytest

from bimim.bands import DEFAULT_BANDS
from bimim.runtime import collectives
from helpers.imagery import WEST, make_textured_image, write_raster
from helpers.runs import assert_same_weights, run_distributed_job
from helpers.simulated_graphs import SimulatedGraph, simulate_cuda_graphs


@pytest.fixture
def compare_replay(run_cli, tmp_path, monkeypatch):
    def count_replays(arguments):
        run_cli(*arguments, "--out", tmp_path / "eager")
        simulate_cuda_graphs(monkeypatch.setattr)
        monkeypatch.setattr(SimulatedGraph, "replayed", [])
        run_cli(*arguments, "--out", tmp_path / "replayed")
        assert_same_weights(tmp_path / "replayed", tmp_path / "eager", 1e-6)
        return len(SimulatedGraph.replayed)

    return count_replays


@pytest.mark.parametrize("job", ["pretrain-accumulated", "pretrain-distilled", "multilabel", "segment", "pixel"])
def test_replay_gives_eager_weights(build_job_arguments, compare_replay, job):
    assert compare_replay(build_job_arguments(job, "--steps", 4)) == 3


def test_chips_of_varying_sizes_are_cropped_before_the_graph(run_cli, build_job_arguments, compare_replay, tmp_path):
    for index in range(16):
        values = make_textured_image(index, DEFAULT_BANDS, 32 + 5 * index, 40)
        write_raster(tmp_path / f"chips/{index}.tif", values, DEFAULT_BANDS, west=WEST + 2000 * index)
    run_cli("shard", tmp_path / "chips", "--out", tmp_path / "shards")
    assert compare_replay(build_job_arguments("pretrain", "--data", tmp_path / "shards", "--steps", 5)) == 3


def simulate_graphs_on_first_rank(rank):
    collectives.BUCKET_BYTES = 2**18
    if rank == 0:
        simulate_cuda_graphs()


def test_collectives_run_once_between_replayed_graphs(run_cli, build_job_arguments, tmp_path):
    arguments = build_job_arguments("pretrain", "--steps", 4, "--optimizer.name", "sgd", "--timeout", 30)
    run_cli(*arguments, "--out", tmp_path / "single")
    run_distributed_job(2, [*arguments, "--out", tmp_path / "ranks"], tmp_path, simulate_graphs_on_first_rank)
    assert_same_weights(tmp_path / "ranks", tmp_path / "single", 1e-6)
