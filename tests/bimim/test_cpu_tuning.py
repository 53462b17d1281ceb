"""The fast CPU kernels, enabled on any processor."""

from functools import partial

import pytest
import torch
from torch.profiler import profile

import bimim
from bimim.runtime import cpu_tuning

CPU = torch.device("cpu")


def profile_operators(function):
    with profile() as profiler:
        result = function()
    return result, {event.key.removeprefix("aten::") for event in profiler.key_averages()}


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.fixture
def images():
    return 5000 * torch.rand(8, 10, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "bfloat16", "operator_name", "tolerance"),
    [
        ("vit_nano", False, "conv2d", 1e-4),
        ("swin_nano", False, "conv2d", 1e-4),
        ("vit_nano", True, "scaled_dot_product_attention", 0.05),
    ],
)
def test_fast_kernels_give_the_same_values_and_gradients(monkeypatch, images, name, bfloat16, operator_name, tolerance):
    monkeypatch.setattr(cpu_tuning, "_IS_AMD_AVX512", True)
    torch.manual_seed(0)
    model = bimim.create_model(name)

    def run_step(is_fast):
        model.zero_grad()
        with torch.autocast("cpu", enabled=bfloat16), cpu_tuning.use_fast_cpu_kernels(CPU, is_fast):
            tokens = model.compute_tokens(images).float()
        tokens[..., ::3].square().mean().backward()
        return tokens, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    (expected, default_operators), (actual, fast_operators) = (
        profile_operators(partial(run_step, is_fast)) for is_fast in (False, True)
    )
    assert operator_name in default_operators ^ fast_operators
    assert max(map(compute_relative_error, actual, expected)) < tolerance


def test_model_uses_fast_kernels_only_without_gradients_and_compiles(monkeypatch, images):
    monkeypatch.setattr(cpu_tuning, "_IS_AMD_AVX512", True)
    model = bimim.create_model("vit_nano").eval()
    expected, with_gradients = profile_operators(lambda: model(images))
    with torch.no_grad():
        actual, without_gradients = profile_operators(lambda: model(images))
        compiled = torch.compile(model, backend="eager", fullgraph=True)(images)
    assert "conv2d" in without_gradients - with_gradients
    assert max(compute_relative_error(actual, expected), compute_relative_error(compiled, expected)) < 1e-4


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
def test_traced_model_keeps_its_linear_layers(monkeypatch, images):
    monkeypatch.setattr("bimim.runtime.cpu_tuning._IS_AMD_AVX512", True)
    with torch.no_grad():
        traced = torch.jit.trace(bimim.create_model("vit_nano").eval(), images, check_trace=False)
    assert "convolution" not in str(traced.inlined_graph)
