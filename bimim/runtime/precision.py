"""The precision, thread count and backend settings that suit this machine."""

import os

import joblib
import torch

from bimim.runtime.cpu_tuning import IS_AMD, set_memory_retention


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Resolve `precision`. On a CPU, `auto` selects bfloat16 only with AMD's native instructions or Intel's AMX.

    oneDNN also accepts bfloat16 on other AVX-512 CPUs, where it is slower than float32.
    """
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_native = (IS_AMD and torch.cpu._is_avx512_bf16_supported()) or torch.cpu._is_amx_tile_supported()
    return is_native and torch.backends.cpu.get_cpu_capability() == "AVX512"


def create_autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(precision, device))


def is_launched_by_accelerate() -> bool:
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ


def count_rank_cores(physical: bool = False) -> int:
    return max(joblib.cpu_count(only_physical_cores=physical) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def tune_device(device: torch.device, thread_count: int | None = None) -> None:
    """Apply the fastest settings for `device` to the process. `preserve_global_state` reverts them."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # torch's default would run float32 convolutions in TF32
    elif thread_count is None and is_launched_by_accelerate() and os.environ.get("OMP_NUM_THREADS") == "1":
        thread_count = count_rank_cores(physical=True)  # the launcher's default of one thread is meant for GPUs
    if thread_count:
        torch.set_num_threads(thread_count)
    if device.type == "cpu":
        set_memory_retention(True)
