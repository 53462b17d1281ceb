"""Detects on a CPU the host synchronisations and recompilations that would break or slow a step on a GPU."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bimim.runtime.transfer import move_tensors
from bimim.training.updater import Updater
from helpers.training_jobs import JOBS, intercept_first_update, read_micro_batches

META = torch.device("meta")


class RejectHostTensors(TorchDispatchMode):
    """The meta device itself rejects a synchronisation, but would accept a copy from the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for value in tree_leaves((args, kwargs)):
            assert not (isinstance(value, torch.Tensor) and value.is_cpu and value.ndim), f"{function} on the host"
        return None if function.__name__.startswith("_fused_adamw_") else function(*args, **(kwargs or {}))


class RejectPythonData(TorchFunctionMode):
    """Python lists become tensors before the dispatcher sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        indices = args[1] if function.__name__ in ("__getitem__", "__setitem__") else ()
        has_list = any(isinstance(index, list) for index in (indices if isinstance(indices, tuple) else [indices]))
        assert not has_list and function.__name__ not in ("tensor", "new_tensor"), f"{function} on the host"
        return function(*args, **(kwargs or {}))


@pytest.fixture
def run_on_meta(monkeypatch):
    autocast = torch.autocast  # torch has neither autocast nor fused optimizers for the meta device
    monkeypatch.setattr(torch, "autocast", lambda _, *arguments, **options: autocast("cpu", *arguments, **options))
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda _: None)

    def run_update(host_updater):
        options = replace(host_updater.options, optimizer=replace(host_updater.options.optimizer, name="muon"))
        batches = move_tensors(read_micro_batches(host_updater, 0), META)
        updater = Updater(host_updater.task, options, META)
        with RejectHostTensors(), RejectPythonData():
            assert updater.run_update(0, batches, 1e-3).is_meta

    return run_update


@pytest.mark.parametrize("job", JOBS)
def test_step_uses_no_host_tensor_and_never_synchronises(build_job_arguments, run_on_meta, job):
    options = ["--public.cache-gb", 0] * (job == "pretrain-distilled")  # the cache is indexed on the host
    intercept_first_update(build_job_arguments(job, *options), run_on_meta)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss * loss.item(), "meta"),
        (lambda loss: loss + torch.ones(1).to(loss.device).sum(), "on the host"),
        (lambda loss: loss[None][[0, 0]].sum(), "on the host"),
    ],
)
def test_meta_check_detects_injected_faults(build_job_arguments, run_on_meta, fault, message):
    def inject_fault(updater):
        compute_loss = updater.task.compute_loss
        updater.task.compute_loss = lambda *arguments: fault(compute_loss(*arguments))
        with pytest.raises((RuntimeError, AssertionError), match=message):
            run_on_meta(updater)

    intercept_first_update(build_job_arguments("pixel"), inject_fault)


@pytest.mark.parametrize("job", ["pretrain-distilled", "classify", "segment", "pixel"])
def test_each_region_is_one_graph_and_is_compiled_once(build_job_arguments, monkeypatch, job):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    def count_graphs(updater):
        regions = updater.task.list_regions() + updater.optimizer.list_regions()
        for step in range(3):
            assert updater.run_update(step, read_micro_batches(updater, step), 1e-3 * (step + 1)).isfinite().all()
            if step == 0:
                first_count = len(graphs)
        assert len(graphs) == first_count
        # The first block has no stochastic depth, so it differs from the others.
        assert 0 <= first_count - len({(type(owner), name) for owner, name in regions}) <= 1

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    intercept_first_update(build_job_arguments(job, "--compile", "--drop-path", 0.1), count_graphs)
