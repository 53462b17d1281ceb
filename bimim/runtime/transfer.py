"""Copies batches from the host to the device while the device computes."""

from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def select_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` current. A new thread starts on GPU 0, where pinning memory would create a context."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def move_tensors(batch: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def pin_tensors(batch: Any) -> Any:
    """Return `batch` in pinned memory, from which a copy does not block the host. Pinned tensors are not copied."""
    return tree_map_only(Tensor, Tensor.pin_memory, batch)


def transfer_batches(batches: Iterable[Any], device: torch.device) -> Generator[Any, None, None]:
    """Yield `batches` on `device`. On CUDA, the next one is already being copied on a side stream."""
    if device.type != "cuda":
        yield from (move_tensors(batch, device) for batch in batches)
        return
    stream, pending = torch.cuda.Stream(), []
    for batch in batches:
        with torch.cuda.stream(stream):
            pending.append((move_tensors(batch, device), stream.record_event()))
        if len(pending) > 1:
            yield _await_copy(*pending.pop(0))
    if pending:
        yield _await_copy(*pending.pop())


def _await_copy(batch: Any, copy_event: Any) -> Any:
    stream = torch.cuda.current_stream()
    stream.wait_event(copy_event)
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor):
            leaf.record_stream(stream)  # the side stream must not reuse its memory before this one has read it
    return batch
