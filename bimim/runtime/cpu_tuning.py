"""Settings of MKL and malloc, and faster kernels for AMD CPUs with AVX-512, which MKL leaves unused on them.

The kernels reach oneDNN instead of MKL. Their results differ only by rounding.
"""

import ctypes
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

IS_AMD = "AMD" in torch.cpu.get_capabilities()["cpu_name"]
_IS_AMD_AVX512 = IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_MULTIPLICATIONS = 2**22  # below this, the overhead of a convolution exceeds its gain
_MAX_TOKENS = 512  # attention matrices grow with the square of this
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_TORCH_LIBRARY = ctypes.CDLL(torch._C.__file__)
_is_retaining_memory = False


def enable_mkl_dynamic_threads() -> None:
    """Undo the fixed thread count that torch gives MKL in every new thread, which triples the time of attention."""
    if hasattr(_TORCH_LIBRARY, "MKL_Set_Dynamic"):
        _TORCH_LIBRARY.MKL_Set_Num_Threads_Local(0)
        _TORCH_LIBRARY.MKL_Set_Dynamic(1)


def set_memory_retention(is_enabled: bool) -> None:
    """Set whether glibc keeps freed blocks. Otherwise every step page-faults its large tensors in again.

    glibc can neither report its thresholds nor resume adapting them, so disabling sets the values that it converges to.
    """
    global _is_retaining_memory
    if is_enabled != _is_retaining_memory and platform.libc_ver()[0] == "glibc":
        libc, _is_retaining_memory = ctypes.CDLL(None), is_enabled
        libc.mallopt(_M_MMAP_MAX, 0 if is_enabled else 2**16)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if is_enabled else 2**26)
        if not is_enabled:
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
            libc.malloc_trim(0)


def use_fast_cpu_kernels(device: torch.device, is_enabled: bool = True) -> AbstractContextManager[Any]:
    """Not for checkpointed blocks, whose recomputation would run outside this context and save other tensors."""
    is_applicable = is_enabled and _IS_AMD_AVX512 and device.type == "cpu"
    is_eager = is_applicable and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    return _FastKernelMode() if is_eager else nullcontext()


class _FastKernelMode(TorchFunctionMode):
    """Calls a kernel of `_FAST_KERNELS`, and torch's function if that returns None."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = _FAST_KERNELS.get(func)
        result = kernel(*args, **(kwargs or {})) if kernel and args and type(args[0]) is Tensor else None
        return func(*args, **(kwargs or {})) if result is None else result


def _compute_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Compute `F.linear` as a 1 x 1 convolution."""
    is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_float32 or weight.ndim != 2 or input.numel() * len(weight) < _MIN_MULTIPLICATIONS:
        return None
    row = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    # The stride has no effect on a single row, but without it torch selects MKL again on one thread.
    return F.conv2d(row, weight[..., None, None], bias, (2, 1)).permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Compute `F.scaled_dot_product_attention` with explicit matrix products."""
    is_additive = attn_mask is None or attn_mask.is_floating_point()
    if query.dtype != torch.bfloat16 or key.shape[-2] > _MAX_TOKENS or is_causal or enable_gqa or not is_additive:
        return None
    logits = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    logits = logits if attn_mask is None else logits + attn_mask.to(logits.dtype)
    return F.dropout(logits.softmax(-1), dropout_p) @ value


_FAST_KERNELS: dict[Any, Callable] = {F.linear: _compute_linear, F.scaled_dot_product_attention: _compute_attention}
