"""The collectives within a training step. Each also works between the CUDA graphs of that step."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bimim.runtime.cuda_graphs import run_outside_graph

BUCKET_BYTES = 2**25


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over the ranks, in place and without a gradient."""
    if dist.is_initialized():
        run_outside_graph(partial(dist.all_reduce, values))
    return values


def wait_for_ranks() -> None:
    """Unlike accelerate's barrier, this does not assume that every rank has a GPU of its own."""
    if dist.is_initialized():
        dist.barrier()


def broadcast_weights(model: nn.Module) -> None:
    """Give every rank the parameters and persistent buffers of rank 0."""
    if dist.is_initialized():
        for tensor in model.state_dict().values():
            dist.broadcast(tensor, 0)


def get_gradient(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


class GradientReducer:
    """Sums gradients over the ranks in buckets, each sent while the backward pass computes the next.

    It replaces DistributedDataParallel, whose collectives cannot be taken out of a CUDA graph.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._buckets: list[list[nn.Parameter]] = []
        self._pending_reductions: list[Any] = []
        bucket_bytes = BUCKET_BYTES
        for parameter in reversed([*parameters]) if dist.is_initialized() else ():
            if bucket_bytes >= BUCKET_BYTES:
                self._buckets.append([])
                bucket_bytes = 0
            self._buckets[-1].append(parameter)
            bucket_bytes += parameter.nbytes

    @contextmanager
    def reduce_gradients(self) -> Iterator[None]:
        """Reduce the gradients of the backward pass within the block, which is the last of an update."""
        missing_counts, sent_count = [len(bucket) for bucket in self._buckets], 0

        def count_ready_gradient(bucket_index: int, _: Tensor) -> None:
            nonlocal sent_count
            missing_counts[bucket_index] -= 1
            while sent_count < len(self._buckets) and not missing_counts[sent_count]:  # one order on every rank
                self._send_bucket(self._buckets[sent_count])
                sent_count += 1

        with ExitStack() as hooks:
            for bucket_index, bucket in enumerate(self._buckets):
                hook = partial(count_ready_gradient, bucket_index)
                for parameter in bucket:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield
        for bucket in self._buckets[sent_count:]:  # blocked by a parameter without a gradient
            self._send_bucket(bucket)
        if self._buckets:
            run_outside_graph(self._wait_for_buckets)

    def _send_bucket(self, bucket: list[nn.Parameter]) -> None:
        flat_gradients = torch.cat([get_gradient(weight).flatten() for weight in bucket])
        for weight, gradient in zip(bucket, flat_gradients.split([weight.numel() for weight in bucket]), strict=True):
            weight.grad = gradient.view_as(weight)
        run_outside_graph(lambda: self._pending_reductions.append(dist.all_reduce(flat_gradients, async_op=True)))

    def _wait_for_buckets(self) -> None:
        while self._pending_reductions:
            self._pending_reductions.pop(0).wait()
