"""Restores the process-wide settings that training and inference change."""

import os
import random
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from bimim.runtime.cpu_tuning import set_memory_retention

_LOCK, _RESTORERS, _active_count = Lock(), ExitStack(), 0


def is_cuda_enabled() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true" and torch.cuda.is_available()


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the random generators, torch's thread count, cuDNN's autotuning, malloc's settings and `os.environ`.

    Within the block accelerate's singletons are reset, so that they do not conflict with the caller's `Accelerator`.
    If blocks are nested or overlap in several threads, the first saves the state and the last restores it.
    """
    global _active_count
    with _LOCK:
        if not _active_count:
            _save_global_state(_RESTORERS)
        _active_count += 1
    try:
        yield
    finally:
        with _LOCK:
            _active_count -= 1
            if not _active_count:
                _RESTORERS.close()


def _save_global_state(restorers: ExitStack) -> None:
    cuda_indices = range(torch.cuda.device_count() if is_cuda_enabled() or torch.cuda.is_initialized() else 0)
    restorers.enter_context(torch.random.fork_rng(cuda_indices, device_type="cuda"))
    restorers.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
    restorers.callback(random.setstate, random.getstate())
    restorers.callback(_restore_thread_count, torch.get_num_threads())
    restorers.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    allows_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    restorers.callback(setattr, torch.backends.cudnn, "allow_tf32", allows_tf32)
    restorers.callback(set_memory_retention, False)
    restorers.callback(_restore_mapping, os.environ, dict(os.environ))
    for singleton in (PartialState, AcceleratorState, GradientState):
        restorers.callback(_restore_mapping, singleton._shared_state, dict(singleton._shared_state))
        singleton._shared_state.clear()


def _restore_thread_count(thread_count: int) -> None:
    if torch.get_num_threads() != thread_count:  # any call would disable MKL's dynamic threads
        torch.set_num_threads(thread_count)


def _restore_mapping(mapping: MutableMapping[str, Any], saved: dict[str, Any]) -> None:
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    mapping.update(saved)
