"""CUDA graph semantics on a CPU: a capture has no effect, and a replay repeats its operators without Python."""

from types import SimpleNamespace
from typing import ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bimim.training.updater import Updater


def list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class SimulatedGraph:
    capturing = None
    replayed: ClassVar[list] = []

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.overwritten, self.generator_state = [], [], torch.get_rng_state()
        SimulatedGraph.capturing = self

    def capture_end(self):
        SimulatedGraph.capturing = None
        for tensor, value in reversed(self.overwritten):
            tensor.data.copy_(value)
        torch.set_rng_state(self.generator_state)

    @torch.no_grad()
    def replay(self):
        self.replayed.append(self)
        for function, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, list_tensors(function(*args, **kwargs)), strict=True):
                if output.data_ptr() != value.data_ptr():
                    output.data.copy_(value)


class SimulatedStream(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        graph, kwargs = SimulatedGraph.capturing, kwargs or {}
        if graph is None or function.namespace != "aten" or function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        for argument, value in zip(function._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                graph.overwritten += [(tensor, tensor.clone()) for tensor in list_tensors(value)]
        result = function(*args, **kwargs)
        graph.calls.append((function, args, kwargs, list_tensors(result)))
        return result


def simulate_cuda_graphs(set_attribute=setattr):
    stream, initialize = SimpleNamespace(wait_stream=lambda _: None), Updater.__init__

    def initialize_with_graph(updater, *arguments):
        initialize(updater, *arguments)
        updater.uses_graph = True

    set_attribute(Updater, "__init__", initialize_with_graph)
    set_attribute(torch.cuda, "CUDAGraph", SimulatedGraph)
    set_attribute(torch.cuda, "stream", lambda _: SimulatedStream())
    for name in ("Stream", "current_stream", "graph_pool_handle", "synchronize", "empty_cache"):
        set_attribute(torch.cuda, name, lambda: stream)
