"""The training jobs of `make benchmark-cuda`. Each runs in a separate process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import bimim
from benchmarks.baselines import GroupedAutoencoder
from benchmarks.steps import build_baseline_step, count_multiply_adds, count_task_multiply_adds
from bimim.bands import DEFAULT_BANDS
from bimim.cli import dispatch_command
from bimim.models.config import EncoderConfig, InputSpec
from bimim.training.trainer import Trainer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLASS_COUNT, IMAGE_SIZE = 10, 96
_PROFILED_STEPS = range(4, 8)
_FIRST_TIMED_STEP = 10


@dataclass(frozen=True)
class Job:
    batch_size: int
    timed_steps: int
    command: str | None = None  # BIMIM's arguments, or None for a baseline
    baseline: str | None = None  # the job whose rate this one's is divided by


class TimingFinished(BaseException):
    """Ends a command after its timed steps."""


class StepTimer:
    """Wraps each step of a job. The first compiles beside the other jobs; the others have the GPU to themselves."""

    def __init__(self, job: Job, wait_for_turn: Callable[[], object]) -> None:
        self.job, self.wait_for_turn, self.result = job, wait_for_turn, dict[str, Any]()
        self.profiler = profile(activities=[ProfilerActivity.CUDA if DEVICE.type == "cuda" else ProfilerActivity.CPU])
        self.wait_seconds = 0.0

    def run_step(self, index: int, step: Callable[[], Any]) -> Any:
        if index == 0:
            start_time = _read_synchronized_clock()
            output = step()
            self.result["first_step_seconds"] = _read_synchronized_clock() - start_time
            torch.cuda.empty_cache()
            self.wait_for_turn()
            return output
        if index == _PROFILED_STEPS.start:
            _read_synchronized_clock()
            self.profiler.start()
        if index == _PROFILED_STEPS.stop:
            _read_synchronized_clock()
            self.profiler.stop()
        if index == _FIRST_TIMED_STEP:
            self.started, self.wait_seconds = _read_synchronized_clock(), 0.0
        if index == _FIRST_TIMED_STEP + self.job.timed_steps:
            self._record_summary(_read_synchronized_clock() - self.started)
            raise TimingFinished
        return step()

    def _record_summary(self, seconds: float) -> None:
        kernels = {
            event.key: event.device_time_total / 1e6 / len(_PROFILED_STEPS)
            for event in self.profiler.key_averages()
            if event.device_type == DeviceType.CUDA and "HtoD" not in event.key  # those copies overlap the kernels
        }
        self.result |= {
            "images_per_second": self.job.batch_size * self.job.timed_steps / seconds,
            "data_wait_share": self.wait_seconds / seconds,
            "busy_share": sum(kernels.values()) * self.job.timed_steps / seconds,
            "peak_gb": torch.cuda.max_memory_reserved() / 1e9 if DEVICE.type == "cuda" else 0.0,
            "kernel_seconds": dict(sorted(kernels.items(), key=lambda item: -item[1])[:30]),
        }


def _read_synchronized_clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


def measure_job(name: str, job: Job, directory: Path, wait_for_turn: Callable[[], object]) -> dict[str, Any]:
    timer = StepTimer(job, wait_for_turn)
    with suppress(TimingFinished):
        if job.command is None:
            _run_baseline(name, timer)
        else:
            arguments = [argument.format(directory=directory) for argument in job.command.split()]
            with _time_trainer(timer):
                dispatch_command(
                    [*arguments, f"--batch-size={job.batch_size}", "--steps=100000", f"--out={directory / name}"]
                )
    return timer.result


def _time_trainer(timer: StepTimer) -> AbstractContextManager[Any]:
    """Times the command's training loop: reading, logging, previews and checkpoints included."""
    run_step = Trainer.run_step

    def run_timed_step(trainer: Trainer, index: int, batches: Iterator[list[Any]]) -> Tensor:
        if index == 1:
            timer.result["multiply_adds"] = count_task_multiply_adds(trainer)
        previous_wait_seconds = trainer.wait_seconds
        output = timer.run_step(index, lambda: run_step(trainer, index, batches))
        timer.wait_seconds += trainer.wait_seconds - previous_wait_seconds
        return output

    return patch.object(Trainer, "run_step", run_timed_step)


def _run_baseline(name: str, timer: StepTimer) -> None:
    """Compiled as one graph, in bfloat16, with fused AdamW, on a batch that is already on the device."""
    batch_size = timer.job.batch_size
    images = 2500 + 1250 * torch.randn(batch_size, len(DEFAULT_BANDS), IMAGE_SIZE, IMAGE_SIZE, device=DEVICE)
    if name == "satmae_classifier":
        model = bimim.create_model("vit_base", embedding="grouped", num_classes=CLASS_COUNT).to(DEVICE)
        labels = torch.arange(batch_size, device=DEVICE) % CLASS_COUNT

        def compute_loss(images: Tensor) -> Tensor:
            return F.cross_entropy(model(images), labels[: len(images)])
    else:
        config = EncoderConfig.create_for_size("vit_base", InputSpec.create_nominal(DEFAULT_BANDS))
        compute_loss = model = GroupedAutoencoder(config, stacked=name == "mae").to(DEVICE)
    timer.result["multiply_adds"] = count_multiply_adds(lambda: compute_loss(images[:2])) / 2
    compiled = torch.compile(compute_loss, fullgraph=True)
    step = build_baseline_step(model, lambda: compiled(images), "auto", DEVICE)
    for index in range(_FIRST_TIMED_STEP + timer.job.timed_steps + 1):
        timer.run_step(index, step)
