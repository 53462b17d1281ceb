"""Precision, batch size, threads and transfers for running a model without gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from bimim.errors import UserError
from bimim.runtime.cpu_tuning import use_fast_cpu_kernels
from bimim.runtime.distributed import initialize_distributed
from bimim.runtime.options import InferenceOptions
from bimim.runtime.precision import count_rank_cores, create_autocast
from bimim.runtime.transfer import move_tensors, pin_tensors, select_device

TensorFunction = Callable[[Tensor], Tensor]

# Larger batches are no faster, and approach the 32-bit indices and the grid limits of CUDA kernels.
_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS, _MAX_BATCH_VALUES = 8192, 2**22, 2**26
_PROBE_BATCH_SIZE, _FREE_MEMORY_FRACTION, _MAX_CUDA_THREADS = 4, 0.6, 4
# Threads overlap their reading, but only one at a time holds activations on a GPU.
_CUDA_FORWARD_LOCK = Lock()


@dataclass(frozen=True)
class InferenceRuntime:
    """How a model runs on `device`.

    Attributes:
        device: The model's device.
        precision: `auto` is TF32 on CUDA and float32 elsewhere. In bfloat16 the winner of a near tie depends on the
            batch, so a map would not match its metrics.
        batch_size: Overrides `choose_batch_size`.
    """

    device: torch.device
    precision: str = "auto"
    batch_size: int | None = None

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def wrap_function(self, function: TensorFunction) -> TensorFunction:
        """Return `function` without gradients, for any thread. Its result is float32 and stays on the device."""
        precision = "bf16" if self.precision == "bf16" else "fp32"

        def run_function(images: Tensor) -> Tensor:
            images = self.copy_to_device(images)
            with (
                _CUDA_FORWARD_LOCK if self.is_cuda else nullcontext(),
                torch.no_grad(),
                create_autocast(precision, self.device),
                use_fast_cpu_kernels(self.device),
            ):
                return function(images).float()

        return run_function

    def choose_batch_size(self, run_function: TensorFunction, sample_shape: Sequence[int], cpu_batch_size: int) -> int:
        """Return how many samples of `sample_shape` (C, H, W) to pass to `run_function` at once."""
        if self.batch_size or not self.is_cuda:
            return self.batch_size or cpu_batch_size
        samples = torch.zeros(_PROBE_BATCH_SIZE, *sample_shape, device=self.device)
        # The sum of a pass's allocations bounds its peak, and reading it does not reset torch's peak statistics.
        for _ in range(2):  # the first pass also allocates workspaces
            initial_bytes = torch.cuda.memory_stats(self.device)["allocated_bytes.all.allocated"]
            run_function(samples)
        pass_bytes = torch.cuda.memory_stats(self.device)["allocated_bytes.all.allocated"] - initial_bytes
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free_bytes = torch.cuda.mem_get_info(samples.device)[0] + cached_bytes
        return fit_batch_size(free_bytes, (pass_bytes + samples.nbytes) / _PROBE_BATCH_SIZE, sample_shape)

    def configure_backend(self) -> AbstractContextManager[None]:
        """Apply `precision` to CUDA's float32 kernels until the block ends."""
        return configure_cuda_backend(allow_tf32=self.precision != "fp32") if self.is_cuda else nullcontext()

    @contextmanager
    def distribute_threads(self) -> Iterator[int]:
        """Yield how many batches to process at once. On a CPU, one for each core is faster than all cores on each."""
        core_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield min(max(count_rank_cores(), 2), _MAX_CUDA_THREADS) if self.is_cuda else core_count
        finally:
            torch.set_num_threads(core_count)

    def allocate_host_tensor(self, *shape: int) -> Tensor:
        """Return an uninitialised float32 tensor that can be copied to the device asynchronously."""
        with self.select_device():
            return torch.empty(shape, pin_memory=self.is_cuda)

    def pin_batch(self, batch: Any) -> Any:
        with self.select_device():
            return pin_tensors(batch) if self.is_cuda else batch

    def copy_to_device(self, values: Tensor | np.ndarray) -> Tensor:
        """Start a copy that does not wait for the kernels already queued."""
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        return move_tensors(self.pin_batch(tensor), self.device) if tensor.is_cpu else tensor

    def copy_to_host(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Start a copy, and return a function that waits for it on any thread."""
        if not self.is_cuda:
            return tensor.numpy
        host_tensor = tensor.contiguous().to("cpu", non_blocking=True)
        copy_event = torch.cuda.current_stream(tensor.device).record_event()

        def wait_for_copy() -> np.ndarray:
            copy_event.synchronize()
            return host_tensor.numpy()

        return wait_for_copy

    def select_device(self) -> AbstractContextManager[Any]:
        return select_device(self.device)


def fit_batch_size(free_bytes: int, sample_bytes: float, sample_shape: Sequence[int]) -> int:
    """Return the largest useful batch size for samples that each need `sample_bytes` of device memory."""
    limits = (
        int(_FREE_MEMORY_FRACTION * free_bytes / sample_bytes),
        _MAX_BATCH_SIZE,
        _MAX_BATCH_PIXELS // math.prod(sample_shape[1:]),
        _MAX_BATCH_VALUES // math.prod(sample_shape),
    )
    return max(min(limits), 1)


@contextmanager
def configure_cuda_backend(allow_tf32: bool) -> Iterator[None]:
    """Set TF32, and disable cuDNN's autotuning, which would run again for each thread and batch size."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # Setting `allow_tf32` keeps torch's two interfaces consistent, but reading it fails if they were not.
    operators: list[Any] = [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    previous_precisions, previous_benchmark = [operator.fp32_precision for operator in operators], cudnn.benchmark
    matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = allow_tf32, allow_tf32, False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = (precision == "tf32" for precision in previous_precisions[:2])
        cudnn.benchmark = previous_benchmark
        for operator, precision in zip(operators, previous_precisions, strict=True):
            operator.fp32_precision = precision


@contextmanager
def start_inference(options: InferenceOptions) -> Iterator[tuple[Accelerator, InferenceRuntime]]:
    """Connect the ranks of an inference command, and report a lack of device memory as a `UserError`."""
    with initialize_distributed(options) as accelerator:
        runtime = InferenceRuntime(accelerator.device, options.precision, options.batch_size)
        try:
            with runtime.configure_backend():
                yield accelerator, runtime
        except torch.OutOfMemoryError:
            remedy = f"below {options.batch_size}" if options.batch_size else "such as 16"
            raise UserError(
                f"The device ran out of memory. Pass a --batch-size {remedy}, or stop other programs that use it."
            ) from None
