"""An update depends on neither the ranks nor accumulation, and a run reports its timings."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import torch

from bimim.runtime import collectives
from bimim.runtime.distributed import initialize_distributed
from bimim.runtime.options import ComputeOptions
from bimim.training import checkpoints
from bimim.training.trainer import History
from finetune.augmentation import mix_samples
from helpers.imagery import read_json
from helpers.runs import assert_same_weights, run_distributed_job
from pretrain.task import PretrainingTask
from shards.loader import ShardLoader


def use_small_buckets(rank):
    collectives.BUCKET_BYTES = 2**16


def test_mixup_and_token_dropout_depend_on_neither_ranks_nor_accumulation(run_cli, build_job_arguments, tmp_path):
    arguments = build_job_arguments("classify", "--batch-size", 5, "--optimizer.name", "sgd", "--optimizer.lr", 0.1)
    run_cli(*arguments, "--out", tmp_path / "single")
    run_cli(*arguments, "--accumulate", 5, "--out", tmp_path / "accumulated")
    run_distributed_job(2, [*arguments, "--out", tmp_path / "ranks"], tmp_path, use_small_buckets)
    for name in ("accumulated", "ranks"):
        assert_same_weights(tmp_path / "single", tmp_path / name, 1e-5)
    for flag in (["--augment.mixup=0", "--augment.cutmix=0"], ["--augment.drop-tokens=0"]):
        run_cli(*arguments, *flag, "--out", tmp_path / flag[0])
        with pytest.raises(AssertionError):
            assert_same_weights(tmp_path / "single", tmp_path / flag[0], 1e-5)


def test_mixup_replaces_nodata_with_the_band_mean():
    images, paired_images = torch.tensor([[4.0, torch.nan, torch.nan]]), torch.tensor([[torch.nan, 8.0, torch.nan]])
    samples = [
        (values[..., None, None], targets)
        for values, targets in zip((images, paired_images), torch.eye(2), strict=True)
    ]
    mixed, targets = mix_samples(*samples, torch.full((1, 1), 0.25), torch.tensor(2.0), None)
    torch.testing.assert_close(mixed.flatten(), torch.tensor([3.5, 3.5, torch.nan]), equal_nan=True)
    assert targets.tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("metric_values", "is_stopped"), [([5, 5], False), ([5, 5, 5], True), ([5, 4, 6, 6], False), ([5, 7, 6, 7], True)]
)
def test_early_stopping_counts_from_the_first_best_metric(metric_values, is_stopped):
    assert History(validation=list(enumerate(metric_values))).should_stop_early(2) == is_stopped


def test_images_per_second_counts_evaluations_and_checkpoints(run_cli, build_job_arguments, tmp_path, monkeypatch):
    save = checkpoints.save_checkpoint
    monkeypatch.setattr(PretrainingTask, "evaluate_model", lambda *_: time.sleep(0.25))
    monkeypatch.setattr(checkpoints, "save_checkpoint", lambda *arguments: time.sleep(0.25) or save(*arguments))
    run_cli(*(arguments := build_job_arguments("pretrain", "--steps", 3, "--save-every", 1, "--evaluate-every", 1)))
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["samples_seen"] / metrics["images_per_second"] > 5 * 0.25  # the last checkpoint stores the total
    run_cli(*arguments)
    assert read_json(tmp_path / "run/metrics.json") == metrics


def delay_reading_on_rank_one(rank):
    read = ShardLoader.read_batch
    ShardLoader.read_batch = lambda *arguments: time.sleep(0.5 * rank) or read(*arguments)


def test_slow_rank_is_named(build_job_arguments, tmp_path):
    arguments = build_job_arguments("pretrain", "--steps", 4, "--workers", 0)
    output = run_distributed_job(2, arguments, tmp_path, delay_reading_on_rank_one)
    fast, slow = read_json(tmp_path / "run/metrics.json")["data_wait_share_by_rank"]
    assert slow > 5 * fast and "Rank 1 on" in output


def test_nccl_errors_other_than_a_lost_rank_keep_their_text(monkeypatch):
    def raise_within_ranks(message):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setattr("bimim.runtime.distributed.Accelerator", lambda **_: raise_error(message))
        with initialize_distributed(ComputeOptions()):
            pass

    def raise_error(message):
        raise torch.distributed.DistBackendError(message)

    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        raise_within_ranks("NCCL error: invalid usage\nDuplicate GPU detected")
    with pytest.raises(ConnectionError, match=r"(?s)lost contact.*node-7"):
        raise_within_ranks("NCCL error: remote process exited\nConnection closed by remote peer node-7")


@pytest.mark.parametrize("target", ["test-cuda", "benchmark-cuda"])
def test_cuda_targets_fail_clearly_without_a_gpu(target):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    result = subprocess.run(["make", target], cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode and "needs a CUDA GPU" in result.stderr and "Traceback" not in result.stderr
