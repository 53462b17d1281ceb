"""Timing training steps side by side, on a CPU or a GPU."""

from collections.abc import Callable
from itertools import count
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import measure_seconds
from bimim.runtime.cpu_tuning import use_fast_cpu_kernels
from bimim.runtime.precision import create_autocast, uses_bfloat16
from bimim.runtime.transfer import move_tensors
from bimim.training.task import StepContext
from bimim.training.trainer import Trainer

Step = Callable[[], object]
_CPU = torch.device("cpu")


def measure_device_seconds(step: Step, device: torch.device, repeat_count: int = 1) -> float:
    def synchronize_device() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()

    def run_repeats() -> None:
        for _ in range(repeat_count):
            step()
        synchronize_device()

    synchronize_device()
    return measure_seconds(run_repeats) / repeat_count


def measure_matmul_rate(precision: str, device: torch.device) -> float:
    """Return the best rate of a large square matmul, in floating-point operations a second."""
    size = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if uses_bfloat16(precision, device) else torch.float32
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    with use_fast_cpu_kernels(device):
        return 2 * size**3 / min(measure_device_seconds(lambda: F.linear(matrix, matrix), device, 3) for _ in range(5))


def count_multiply_adds(run_forward: Step) -> float:
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run_forward()
    return counter.get_total_flops() / 2


def count_task_multiply_adds(trainer: Trainer) -> float:
    """Return the multiply-adds of the forward pass for one image of a single rank's batch."""
    task, batch_size = trainer.task, trainer.options.batch_size
    sample_range = range(batch_size)
    batch = move_tensors(task.read_batch(0, sample_range), trainer.device)
    inputs = task.augment_batch(task.prepare_batch(batch, StepContext(0, 0, sample_range, batch_size, trainer.device)))
    return count_multiply_adds(lambda: task.compute_loss(inputs, sample_range)) / batch_size


class TrainerStep:
    """One step of `trainer` for each call, including data loading."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.step_indices = trainer, count()
        self.batches = trainer.read_batches(range(trainer.step_count))

    def __call__(self) -> None:
        self.trainer.run_step(next(self.step_indices), self.batches)


def build_baseline_step(
    model: nn.Module, compute_loss: Callable[[], Tensor], precision: str, device: torch.device
) -> Step:
    """Return a step without data loading, with the trainer's precision, kernels and fused AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run_step() -> None:
        with create_autocast(precision, device), use_fast_cpu_kernels(device):
            loss = compute_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def time_interleaved_steps(steps: dict[str, Step], round_count: int, device: torch.device = _CPU) -> dict[str, float]:
    """Return each step's median seconds. The steps alternate, so that other load affects all equally."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
        if isinstance(step, TrainerStep):
            step.trainer.wait_seconds = 0.0
    for _ in range(round_count):
        for name, step in steps.items():
            times[name].append(measure_device_seconds(step, device))
    return {name: median(times[name]) for name in steps}
