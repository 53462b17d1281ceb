"""Replays a function of tensors as CUDA graphs, so that its kernels are launched without Python.

Collectives are not captured. Each one ends a graph and runs between two replays, where the process group's timeout
applies to it and any backend can carry it.
"""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only


class _Recording:
    """A sequence of graphs that share one memory pool, and the host actions between them."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], object]] = []
        self._pool = torch.cuda.graph_pool_handle()

    def begin_graph(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Reader threads allocate pinned memory during the capture, which the default mode treats as an error.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end_graph(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # between consecutive collectives
            self._graph.capture_end()
        self.actions.append(self._graph.replay)


_RECORDING: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def run_outside_graph(action: Callable[[], object]) -> None:
    """Call `action` now or, during a capture, at this point of every replay. It must work in place."""
    if (recording := _RECORDING.get()) is None:
        action()
        return
    recording.end_graph()
    recording.actions.append(action)
    recording.begin_graph()


def get_signature(inputs: Any) -> tuple[Any, ...]:
    """Return what a graph fixes about nested `inputs`: the structure, tensor shapes and types, and other values."""
    leaves, structure = tree_flatten(inputs)
    return structure, [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


class GraphedFunction:
    """Wraps a `function` that does not synchronise with the host, for inputs of one signature.

    The first call runs it directly, which compiles kernels and allocates lazy state. The second call captures it.
    Every call has the function's effects exactly once.
    """

    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        self._function, self._stream = function, torch.cuda.Stream()
        self._inputs: Any = None
        self._recording: _Recording | None = None

    def __call__(self, inputs: Any) -> Tensor:
        if self._inputs is None:
            self._inputs = tree_map_only(Tensor, torch.clone, inputs)
            self._buffers = tree_leaves(self._inputs)
            return self._run_on_capture_stream(self._function).clone()
        for buffer, value in zip(self._buffers, tree_leaves(inputs), strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        if self._recording is None:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the graph's pool cannot use the blocks that the first call left cached
            self._output = self._run_on_capture_stream(self._capture)
        assert self._recording
        for action in self._recording.actions:
            action()
        return self._output.clone()

    def _run_on_capture_stream(self, function: Callable[[Any], Tensor]) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        # A capture must end on the thread that began it, and gradient hooks end graphs during the backward pass.
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            output = function(self._inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, inputs: Any) -> Tensor:
        recording = _Recording()
        token = _RECORDING.set(recording)
        recording.begin_graph()
        try:
            output = self._function(inputs)
        finally:
            _RECORDING.reset(token)
            recording.end_graph()
        self._recording = recording
        return output
