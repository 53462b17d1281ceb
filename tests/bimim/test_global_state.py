"""Training can be called repeatedly, on any thread, and restores the global state of the process."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from bimim.cli import dispatch_command
from bimim.runtime.distributed import initialize_distributed
from bimim.runtime.global_state import preserve_global_state
from bimim.runtime.options import ComputeOptions
from helpers.imagery import read_json
from helpers.runs import assert_same_weights, run_distributed_job
from pretrain.main import main as run_pretraining


def read_global_state():
    return {
        "threads": torch.get_num_threads(),
        "cudnn": torch.backends.cudnn.benchmark,
        "torch": torch.get_rng_state().tolist(),
        "numpy": str(np.random.get_state()),  # noqa: NPY002
        "random": random.getstate(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "environment": dict(os.environ),
        "accelerate": dict(AcceleratorState._shared_state),
    }


@pytest.fixture
def user_accelerator():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    yield accelerator
    AcceleratorState._reset_state(reset_partial_state=True)


def test_repeated_training_restores_global_state(user_accelerator, pretrain_arguments, pretrained_run, tmp_path):
    arguments, expected = [*map(str, pretrain_arguments[1:])], read_global_state()
    with torch.no_grad():
        run_pretraining([*arguments, "--steps=1", "--precision=bf16", "--threads=2", f"--out={tmp_path}/first"])
    assert read_global_state() == expected
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_pretraining, [*arguments, f"--out={tmp_path}/second"]).result()
    assert read_global_state() == expected and user_accelerator.mixed_precision == "bf16"
    assert_same_weights(tmp_path / "second", pretrained_run)


def test_global_state_is_restored_after_an_error():
    expected = read_global_state()
    with pytest.raises(KeyError), initialize_distributed(ComputeOptions(threads=2)):
        torch.rand(1), np.random.rand(), random.random()  # noqa: NPY002
        torch.backends.cudnn.benchmark, os.environ["BIMIM_TEST_VARIABLE"] = not expected["cudnn"], "1"
        raise KeyError
    assert read_global_state() == expected


def test_last_of_overlapping_blocks_restores_global_state():
    expected, first_block = read_global_state(), preserve_global_state()
    first_block.__enter__()
    with initialize_distributed(ComputeOptions(threads=2)) as accelerator:
        first_block.__exit__(None, None, None)
        assert accelerator.is_main_process and torch.get_num_threads() == 2
    assert read_global_state() == expected


def run_first_command(arguments, rank):
    dispatch_command([*map(str, arguments)])


def test_ranks_stay_connected_between_calls(pretrain_arguments, tmp_path):
    arguments = [*pretrain_arguments, "--steps", 1, "--out"]
    prepare = partial(run_first_command, [*arguments, tmp_path / "first"])
    run_distributed_job(2, [*arguments, tmp_path / "second"], tmp_path, prepare)
    assert [read_json(tmp_path / name / "metrics.json")["world_size"] for name in ("first", "second")] == [2, 2]
    assert_same_weights(tmp_path / "first", tmp_path / "second")
