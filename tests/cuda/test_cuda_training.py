"""Training on a GPU. `make test-cuda` runs these."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import bimim
from bimim.bands import DEFAULT_BANDS
from bimim.runtime import collectives
from bimim.runtime.transfer import move_tensors
from helpers.imagery import WEST, make_textured_image, read_json, write_raster
from helpers.runs import run_distributed_job
from helpers.training_jobs import JOBS, intercept_first_update, read_micro_batches

pytestmark = pytest.mark.skipif("BIMIM_TEST_DEVICE" not in os.environ, reason="needs CUDA: run `make test-cuda`")


def read_losses(run_directory):
    step_count = read_json(run_directory / "metrics.json")["steps"]
    return load_file(run_directory / f"checkpoints/step-{step_count}/losses.safetensors")["losses"]


@pytest.fixture
def train_job(run_cli, build_job_arguments, tmp_path, device):
    def run_job(job, name, *options):
        assert f"on {device.type}" in run_cli(*build_job_arguments(job, *options, "--out", tmp_path / name))
        return read_losses(tmp_path / name)

    return run_job


@pytest.mark.parametrize("job", JOBS)
def test_graph_replay_gives_eager_losses(train_job, job):
    options = ["--precision", "fp32", "--optimizer.lr", 1e-4]
    expected = train_job(job, "eager", *options, "--cuda-graph", "false")
    torch.testing.assert_close(train_job(job, "graph", *options), expected, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("job", ["pretrain-distilled", "pretrain-described", "classify", "segment"])
def test_compiled_losses_follow_eager_losses_for_300_steps(train_job, job):
    options = ["--steps", 300, "--batch-size", 16, "--optimizer.lr", 5e-4]
    expected = train_job(job, "eager", *options, "--cuda-graph", "false", "--compile", "false")
    actual = train_job(job, "compiled", *options, "--compile", "true")
    assert expected[-50:].mean() < 0.95 * expected[:10].mean()
    # In bfloat16 the weights drift apart by rounding, so later steps are compared in windows of 50.
    torch.testing.assert_close(actual[:10], expected[:10], rtol=0.01, atol=1e-3)
    actual_means, expected_means = (losses.view(-1, 50).mean(1) for losses in (actual, expected))
    torch.testing.assert_close(actual_means, expected_means, rtol=0.03, atol=0.01 * float(expected[0]))


@pytest.mark.parametrize("job", ["pretrain", "classify", "segment", "pixel"])
def test_step_does_not_synchronise(build_job_arguments, device, job):
    def run_steps(updater):
        batches = [move_tensors(read_micro_batches(updater, step), device) for step in range(6)]
        results = [updater.run_update(step, batches[step], 1e-3) for step in range(2)]
        assert updater.uses_graph
        torch.cuda.set_sync_debug_mode("error")
        try:
            results += [updater.run_update(step, batches[step], 1e-3) for step in range(2, 6)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert len({*torch.stack(results)[:, 0].tolist()}) == 6

    intercept_first_update(build_job_arguments(job), run_steps)


def copy_unfinished_run(source, target):
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("step-8", "model", "metrics.json"))


@pytest.mark.parametrize("job", ["pretrain-accumulated", "classify", "spectralformer"])
def test_resumed_run_equals_uninterrupted_run(train_job, tmp_path, job):
    options = ["--save-every", 4, "--precision", "fp32"]
    expected = train_job(job, "full", *options)
    copy_unfinished_run(tmp_path / "full", tmp_path / "resumed")
    torch.testing.assert_close(train_job(job, "resumed", *options), expected, rtol=1e-4, atol=1e-5)


def test_checkpoints_and_models_move_between_devices(train_job, build_job_arguments, tmp_path, device):
    train_job("pretrain", "gpu", "--save-every", 4)
    on_cpu = build_job_arguments("pretrain", "--save-every", 4, "--out")
    output = run_distributed_job(1, [*on_cpu, copy_unfinished_run(tmp_path / "gpu", tmp_path / "gpu-cpu")], tmp_path)
    assert "step-4" in output and "on cpu" in output
    run_distributed_job(1, [*on_cpu, tmp_path / "cpu"], tmp_path)
    copy_unfinished_run(tmp_path / "cpu", tmp_path / "cpu-gpu")
    assert torch.equal(train_job("pretrain", "cpu-gpu", "--save-every", 4)[:4], read_losses(tmp_path / "cpu")[:4])
    for name in ("gpu", "gpu-cpu", "cpu-gpu"):
        encoder, images = bimim.from_pretrained(tmp_path / name), 3000 * torch.rand(2, 10, 32, 32)
        expected = encoder(images)
        torch.testing.assert_close(encoder.to(device)(images.to(device)).cpu(), expected, atol=1e-3, rtol=1e-3)


def use_test_device(rank):
    """Ranks share one GPU through Gloo. A single rank forms an NCCL group, so that it calls its collectives too."""
    collectives.BUCKET_BYTES = 2**18
    if os.environ["BIMIM_TEST_DEVICE"] == "cuda":
        del os.environ["ACCELERATE_USE_CPU"]
        if not torch.distributed.is_initialized():
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)


@pytest.mark.parametrize(("job", "rank_count"), [("pretrain", 2), ("classify", 2), ("pretrain", 1)])
def test_collectives_between_graphs_give_single_rank_losses(train_job, build_job_arguments, tmp_path, job, rank_count):
    expected = train_job(job, "single", "--precision", "fp32")
    arguments = build_job_arguments(job, "--precision", "fp32", "--out", tmp_path / "ranks")
    assert f"on {os.environ['BIMIM_TEST_DEVICE']}" in run_distributed_job(
        rank_count, arguments, tmp_path, use_test_device
    )
    torch.testing.assert_close(read_losses(tmp_path / "ranks"), expected, rtol=2e-3, atol=1e-4)


def test_chips_of_varying_sizes_train_through_a_graph(run_cli, train_job, tmp_path):
    for index in range(24):
        values = make_textured_image(index, DEFAULT_BANDS, 32 + 3 * index, 40)
        write_raster(tmp_path / f"chips/{index}.tif", values, DEFAULT_BANDS, west=WEST + 2000 * index)
    run_cli("shard", tmp_path / "chips", "--out", tmp_path / "shards")
    options = ["--data", tmp_path / "shards", "--precision", "fp32"]
    expected = train_job("pretrain", "eager", *options, "--cuda-graph", "false")
    torch.testing.assert_close(train_job("pretrain", "graph", *options), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [["--gradient-checkpointing"], ["--optimizer.name", "nadam"]])
def test_step_that_cannot_be_captured_still_trains(train_job, options):
    assert train_job("pretrain", "run", *options).isfinite().all()
