"""The task-specific networks against their specifications."""

import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.specialists import ReferenceSpectralFormer
from bimim.models.backbone import Backbone
from bimim.models.config import InputSpec
from bimim.training.options import OptimizerOptions
from bimim.training.task import StepContext
from finetune.augmentation import Augmentation, AugmentOptions, mix_samples
from finetune.models.networks.base import Dropout, NetworkConfig
from finetune.models.networks.camft import CamftOptions, ReAttention
from finetune.models.networks.registry import NETWORKS
from finetune.models.networks.spectralformer import MaskedBandModel
from finetune.models.networks.wavelet import WaveletSplit
from finetune.models.networks.wpanet import SourceFusion

CPU = torch.device("cpu")


def create_spec(band_count, extra_count=0):
    return InputSpec.create_nominal(
        [*(f"{band}of{band_count}" for band in range(band_count)), *(f"extra{index}" for index in range(extra_count))]
    )


def build_network(name, band_count, extra_count, class_count, window, dense=False, **options):
    sizes = {"components": band_count, "window": window, "outputs": class_count, "dense": dense}
    return NETWORKS[name](
        NetworkConfig(name=name, input=create_spec(band_count, extra_count), options=options, **sizes)
    )


@pytest.mark.parametrize(
    ("arguments", "options", "count"),
    [
        (("spectralformer", 200, 0, 16, 1), {}, 346_361),
        (("spectralformer", 200, 0, 16, 7), {}, 355_577),
        (("spectralformer", 200, 0, 16, 1), {"group": 1, "caf": "none"}, 103_224),
        (("camft", 30, 0, 16, 31), {}, 825_120),
        (("camft", 30, 0, 16, 31), {"cell": 1}, 901_920),
        (("camft", 30, 0, 16, 31), {"mlp_ratio": 4}, 1_088_288),
        (("camft", 30, 0, 16, 31), {"width": 64}, 224_288),
        (("wavelet", 6, 2, 5, 128), {}, 648_043),
        (("wpanet", 30, 4, 7, 10), {}, 28_886_963),
        (("fusatnet", 144, 1, 15, 11), {}, 38_083_599),
        (("fusion_hct", 30, 1, 6, 11), {}, 433_990),
        (("asyffnet", 180, 4, 7, 11), {}, 1_135_879),
        (("dfinet", 180, 4, 7, 11), {}, 1_168_138),
    ],
)
def test_parameter_counts(arguments, options, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in build_network(*arguments, **options).parameters()) == count


REFERENCE_OPTIONS = {"caf": "gated", "wrap": False, "class_token": False, "post_norm": True}
CAMFT_SWITCHES = {
    "re_attention": ("batch_norm", "none"), "extra_skip": (False,), "branches": ("small", "large"), "depth": (1, 3),
    "read": ("small", "large"), "dbca": ("own", "none"), "convolution": (0, 3), "pool": (1, 3), "pooling": ("max",),
    "class_token": (False,), "cell": (1, 5), "small_window": (5,),
}  # fmt: skip
VARIANTS = [
    *(("camft", 11, {"width": 16, name: value}) for name, values in CAMFT_SWITCHES.items() for value in values),
    *(("spectralformer", 3, options) for options in ({}, REFERENCE_OPTIONS, {"caf": "gated", "depth": 4})),
    *(("wavelet", 9, {"width": 8, "attention": kind}) for kind in ("sum", "product", "mean", "serial", "none")),
    *(("wavelet", 13, {"width": 8, "levels": 2, "wavelet": wavelet}) for wavelet in ("haar", "db4", None)),
    *(("wpanet", 10, {"width": 16, "wave": wave, "fuse": fuse}) for wave, fuse in ((True, False), (False, True))),
    *((name, 11, {"width": 4}) for name in ("fusatnet", "asyffnet", "dfinet", "neighbours")),
    ("fusion_hct", 11, {}),
]


@pytest.mark.parametrize(("name", "window", "options"), VARIANTS, ids=str)
def test_every_parameter_gets_gradient_and_samples_are_independent(name, window, options):
    model, features = build_network(name, 6, 2, 3, window, **options), torch.randn(4, 8, window, window)
    logits, penalty = model.forward_with_penalty(features, torch.eye(3)[[0, 1, 2, 0]])
    assert isinstance(model, Backbone)
    (logits.square().sum() + penalty).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []  # ranks would hang
    assert (penalty > 0) == (name in ("fusatnet", "asyffnet", "dfinet"))
    torch.testing.assert_close(model.eval()(features)[:1], model(features[:1]), atol=1e-4, rtol=1e-4)


def test_each_camft_option_changes_logits():
    def compute_logits(**options):
        torch.manual_seed(0)
        model = build_network("camft", 6, 0, 3, 11, width=16, **options).eval()
        for name, weight in model.named_parameters():
            weight.data += 0.3 * name.endswith("mixing")
        return tuple(model(torch.arange(726.0).sin().view(1, 6, 11, 11))[0].tolist())

    outputs = [
        compute_logits(),
        *(compute_logits(**{name: value}) for name, values in CAMFT_SWITCHES.items() for value in values),
    ]
    assert len({*outputs}) == len(outputs)


def test_optimized_spectralformer_equals_reference():
    reference, optimized = (
        ReferenceSpectralFormer().double().eval(),
        build_network("spectralformer", 200, 0, 16, 7).double().eval(),
    )
    optimized.embed, optimized.head, optimized.class_token, optimized.position = (
        reference.embed,
        reference.head,
        reference.class_token,
        reference.position,
    )
    for block, (norm, qkv), merge, mlp in zip(
        optimized.blocks, reference.qkvs, reference.merges, reference.mlps, strict=True
    ):
        block.norm1, block.merge, block.norm2, block.mlp = norm, merge, mlp[0], mlp[1:]
        block.query.weight.data, block.key.weight.data, block.value.weight.data = qkv.weight.data.chunk(3)
    for fusion, convolution in zip(optimized.fusions.values(), reference.fusions, strict=True):
        fusion.weight.data, fusion.bias = convolution.weight.data[:, :, 0].mT.flatten(1), convolution.bias
    windows = torch.rand(2, 200, 7, 7, dtype=torch.double)
    torch.testing.assert_close(optimized(windows), reference(windows))


def test_masked_bands_reach_no_token():
    model, predictions = MaskedBandModel(build_network("spectralformer", 10, 0, 3, 3)).eval(), []
    model.decoder.register_forward_hook(lambda _, __, output: predictions.append(output))
    features, noise = torch.rand(1, 10, 3, 3), torch.arange(10.0)[None]
    first, second = (model(features + shift * (noise < 2)[..., None, None], noise) for shift in (0, 5))
    assert torch.equal(*predictions) and first != second


def test_re_attention_mixes_heads_and_normalizes_rows():
    attention, tokens = ReAttention(CamftOptions(width=16, heads=4)).eval(), torch.randn(2, 5, 16)
    query, key, value = attention.qkv(tokens).unflatten(2, (3, 4, 4)).permute(2, 0, 3, 1, 4)
    for mixing in (torch.eye(4), torch.rand(4, 4), -torch.rand(4, 4)):
        attention.mixing.data = mixing
        mixed = torch.einsum("hg,bhij->bgij", mixing, (query @ key.mT / 2).softmax(-1))
        expected = (mixed / mixed.sum(-1, keepdim=True) @ value).transpose(1, 2).flatten(2)
        torch.testing.assert_close(attention(tokens), attention.merge(expected))
    attention.mixing.data = torch.tensor([[1.0] * 4, [-1.0] * 4] * 2)
    assert attention(tokens).isfinite().all()


@given(st.sampled_from(["haar", "db2", "db4"]), st.integers(8, 21), st.integers(8, 21))
def test_wavelet_split_equals_pywavelets(wavelet, height, width):
    image = np.random.default_rng(height).random((2, 3, height, width), np.float32)

    def compute_expected(values):
        low, details = pywt.dwt2(values, wavelet, "periodization")
        return np.stack([low, *details], 2)

    np.testing.assert_allclose(
        WaveletSplit(wavelet, "circular")(torch.from_numpy(image)), compute_expected(image), atol=1e-5
    )
    even = np.pad(image, [(0, 0), (0, 0), (0, height % 2), (0, width % 2)], "reflect")
    reflected = compute_expected(np.pad(even, [(0, 0), (0, 0), (4, 4), (4, 4)], "reflect"))[..., 2:-2, 2:-2]
    np.testing.assert_allclose(WaveletSplit(wavelet)(torch.from_numpy(image)), reflected, atol=1e-5)


def test_haar_is_invertible_and_fusion_equals_agreement_plus_difference():
    haar, fuse, (first, second) = WaveletSplit("haar"), SourceFusion(16), torch.randn(2, 3, 16, 4, 6)
    torch.testing.assert_close(haar.invert_haar(haar(first)), first)
    gate = fuse.gate((first * second).mean((2, 3)))[..., None, None]
    expected = (gate * first + gate * second) + (gate * first - gate * second).abs()
    torch.testing.assert_close(fuse(first, second), (first + expected, second + expected))


@pytest.mark.parametrize("levels", [1, 2])
def test_sub_bands_are_standardized_and_dense_output_keeps_odd_size(levels):
    model, features = build_network("wavelet", 2, 1, 5, 32, True, levels=levels), torch.randn(4, 3, 33, 37).cumsum(3)
    model.fit_statistics(features)
    std, mean = torch.std_mean(
        (model.compute_sub_bands(features) - model.centre) / model.spread, (0, 2, 3), correction=0
    )
    assert len(std) == 3 + 9 * levels and (std - 1).abs().max() < 1e-4 and mean.abs().max() < 1e-4
    assert model(features).shape == (4, 5, 33, 37)


def test_step_schedule_with_cooldown():
    options = OptimizerOptions(lr=1, schedule="steps", warmup=0, cooldown=0.04)
    rates = [options.compute_learning_rate(step, 100) for step in (0, 9, 10, 96, 99)]
    assert rates == pytest.approx([1, 1, 0.9, 0.9**9, 0.9**9 / 4])


def test_dropout_zeroes_requested_fraction_and_keeps_mean():
    values = Dropout(0.3)(torch.ones(333, 301))
    assert (values == 0).float().mean(0).sub(0.3).abs().max() < 0.1 and values.mean() == pytest.approx(1, abs=0.01)


@given(st.integers(0, 1000))
def test_cutmix_weights_labels_by_core_window_and_bands_drop_per_sample(index):
    options = AugmentOptions(cutmix=1, drop_bands=0.5, drop_source=0)
    augment, step = Augmentation(options, create_spec(30), 0), StepContext(0, index, range(2), 2, CPU)
    samples = torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 30, 31, 31), torch.eye(2)
    paired_samples, weights = [tensor.flip(0) for tensor in samples], augment.draw_mix_weights(index, 31)
    windows, targets = mix_samples(samples, paired_samples, weights, augment.mean, 7)
    torch.testing.assert_close(targets[:, 1], windows[:, 0, 12:19, 12:19].mean((1, 2)))
    dropped = augment.augment_bands(windows, augment.draw_band_changes(step, 31)).isnan().flatten(2)
    assert torch.equal(dropped.all(2), dropped.any(2)) and not torch.equal(*dropped)
