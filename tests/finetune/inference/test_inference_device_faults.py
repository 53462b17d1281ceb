"""Inference on the meta device, which fails on a stray CPU tensor or a host synchronisation."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bimim
from bimim.runtime.inference import InferenceRuntime
from finetune.commands.embed import build_token_tiling
from finetune.inference.sliding_window import Tiling
from helpers.training_jobs import intercept_first_update

META = InferenceRuntime(torch.device("meta"), batch_size=500)


class RejectBlockingCopies(TorchDispatchMode):
    """Host data may reach the device only by an asynchronous copy. The meta device itself rejects reading back."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        is_mixed = len({tensor.device.type for tensor in tensors if tensor.ndim}) > 1
        assert not is_mixed or (kwargs or {}).get("non_blocking"), f"{function} uses a host tensor"
        return result


@pytest.fixture(autouse=True)
def support_meta_device(monkeypatch):
    autocast, create_tensor = torch.autocast, torch.tensor

    def create_host_tensor(*arguments, **options):  # the dispatcher does not see this copy
        assert options.get("device") != META.device, "torch.tensor uses a host tensor"
        return create_tensor(*arguments, **options)

    monkeypatch.setattr(torch, "autocast", lambda _, *arguments, **options: autocast("cpu", *arguments, **options))
    monkeypatch.setattr(torch, "tensor", create_host_tensor)


def map_on_meta(tiling, band_count, converters=(torch.clone,)):
    pixels = torch.rand(1, band_count, 9, 41)
    with RejectBlockingCopies():
        strips = tiling.predict_strips(lambda top, row_count: pixels[:, :, top : top + row_count], *pixels.shape[2:])
        layers = [convert(outputs[0]) for _, outputs in strips for convert in converters]
    assert layers and all(layer.is_meta for layer in layers)


@pytest.mark.parametrize("job", ["classify", "multilabel", "segment", "regress", "pixel", "pixel-encoder"])
def test_mapping_and_evaluation_stay_on_the_device(build_job_arguments, job):
    def run_inference(updater):
        model, evaluator, indices = updater.task.model.eval().to(META.device), updater.task.evaluator, np.arange(2)
        task, evaluator.runtime = evaluator.task, META
        converters = [product.convert for product in task.build_products(model, META, with_probabilities=True)]
        map_on_meta(task.build_tiling(model, META), len(model.bands), converters)
        table = evaluator.project_table(model) if task.name == "pixel" else None
        with RejectBlockingCopies():
            if table is not None:
                assert evaluator.classify_pixels(model, table, indices).is_meta
                return
            targets, outputs = evaluator.build_predictor(model)[0](indices)
            errors = task.measure_errors(META.copy_to_device(targets), outputs, task.decode_outputs(outputs))
        assert errors.is_meta and errors.shape == (2,)

    intercept_first_update(build_job_arguments(job), run_inference)


def test_token_map_stays_on_the_device():
    encoder = bimim.create_model("vit_nano").eval().to(META.device)
    map_on_meta(build_token_tiling(encoder, META, 32), len(encoder.bands))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tiles: tiles * tiles.sum().item(), "meta"),
        (lambda tiles: tiles.cpu(), "meta"),
        (lambda tiles: tiles + torch.ones(16).to(tiles.device), "host tensor"),
        (lambda tiles: tiles + torch.tensor([1.0], device=tiles.device), "host tensor"),
        (lambda tiles: tiles[:, torch.arange(1)], "host tensor"),
    ],
)
def test_meta_check_detects_planted_faults(function, message):
    with pytest.raises((RuntimeError, AssertionError), match=message):
        map_on_meta(Tiling.create(function, META, band_count=2, tile_size=16), 2)
