"""Masking, band dropout and the reconstruction loss."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bimim
from bimim.bands import DEFAULT_BANDS
from bimim.models.autoencoder import MaskDraws, MaskedAutoencoder, MaskGenerator, MaskOptions, compute_masked_l1

CUBE_BANDS = [f"{400 + 10 * index}nm" for index in range(33)]


def create_generator(bands=DEFAULT_BANDS, patch_size=8, **options):
    return MaskGenerator(MaskOptions(**options), bands, patch_size)


def draw_masks(image_count, height, width, vary=False, **options):
    generator = create_generator(unit=16, vary=vary, **options)
    return generator(generator.draw_noise(image_count, height, width))


def create_autoencoder(name="nano", embedding="see-gain", bands=DEFAULT_BANDS, **options):
    return MaskedAutoencoder(bimim.create_model(name, bands, embedding), MaskOptions(**options))


def test_default_options_are_the_documented_ones():
    assert MaskOptions() == MaskOptions(kind="independent", ratio=0.5, vary=True, unit=None, skip_empty=0, drop_bands=0)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"ratio": 0}, "--mask.ratio"),
        ({"ratio": 1}, "--mask.ratio"),
        ({"skip_empty": -0.1}, "--mask.skip-empty"),
        ({"skip_empty": 1}, "--mask.skip-empty"),
        ({"drop_bands": 1.1}, "--mask.drop-bands"),
        ({"unit": 0}, "--mask.unit"),
        ({"unit": 12}, "multiple of the patch size, 8"),
        ({"kind": "bands", "bands": ["B02"]}, "two or more bands"),
        ({"kind": "alternating", "bands": ["B02"]}, "two or more bands"),
    ],
)
def test_invalid_mask_options_are_rejected(options, expected_message):
    with pytest.raises(bimim.UserError, match=expected_message):
        create_generator(**options)


@pytest.mark.parametrize(("patch_size", "expected_unit"), [(3, 9), (4, 8), (8, 8), (16, 16)])
def test_default_unit_is_smallest_multiple_of_patch_size_from_8(patch_size, expected_unit):
    assert create_generator(["B02"], patch_size).unit == expected_unit


def test_image_of_one_mask_unit_is_rejected():
    with pytest.raises(bimim.UserError, match="larger than one mask unit of 16 px"):
        draw_masks(1, 16, 16)


def test_generator_adds_no_key_to_checkpoints():
    assert not create_generator().state_dict()


INDEPENDENT_MASK = [[1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1], [1, 0, 1, 0]]
BAND_MASK = [[1] * 4, [0] * 4, [0] * 4, [1] * 4]
ALIGNED_MASK = [INDEPENDENT_MASK[0]] * 4


@pytest.mark.parametrize(
    ("kind", "choice", "expected_mask"),
    [
        ("independent", 0.9, INDEPENDENT_MASK),
        ("bands", 0.0, BAND_MASK),
        ("aligned", 0.0, ALIGNED_MASK),
        ("groups", 0.0, [INDEPENDENT_MASK[0], INDEPENDENT_MASK[1], INDEPENDENT_MASK[0], INDEPENDENT_MASK[1]]),
        ("alternating", 0.33, INDEPENDENT_MASK),
        ("alternating", 1 / 3, BAND_MASK),
        ("alternating", 0.66, BAND_MASK),
        ("alternating", 2 / 3, ALIGNED_MASK),
    ],
)
def test_mask_selects_lowest_noise(kind, choice, expected_mask):
    generator = create_generator(["B02", "B11", "B03", "B12"], kind=kind, vary=False)
    noise = torch.tensor([[1, 2, 8, 9], [9, 8, 1, 2], [7, 1, 9, 2], [2, 7, 1, 8]]).view(1, 4, 2, 2) / 10
    assert generator(MaskDraws(noise, torch.tensor([[0.5, choice]]))).flatten(2)[0].tolist() == expected_mask


def test_band_mask_of_two_bands_masks_one():
    generator = create_generator(["B02", "B03"], kind="bands")
    assert generator(generator.draw_noise(5, 16, 16)).flatten(2).all(2).sum(1).tolist() == [1] * 5


def test_varied_ratio_ranges_from_one_unit_to_requested_fraction():
    counts = draw_masks(500, 96, 96, vary=True).sum((2, 3))
    assert (counts == counts[:, :1]).all() and counts.unique().tolist() == [*range(1, 19)]


def test_masks_are_uniform_and_independent_between_bands():
    mask = draw_masks(500, 96, 96, ratio=0.9).float()
    correlation = torch.corrcoef(mask.transpose(0, 1).flatten(1))
    assert (correlation - torch.eye(10)).abs().max() < 0.03
    assert (mask.mean((0, 1)) - 32 / 36).abs().max() < 0.02


@pytest.mark.parametrize(("ratio", "expected_count"), [(0.01, 1), (0.55, 2), (0.65, 3), (0.99, 3)])
def test_masked_count_is_rounded_but_never_all_or_none(ratio, expected_count):
    assert draw_masks(1, 32, 32, ratio=ratio).sum((2, 3)).unique().tolist() == [expected_count]


@given(st.floats(0.01, 0.99), st.integers(17, 200), st.integers(1, 200))
def test_every_band_has_requested_masked_fraction(ratio, height, width):
    mask = draw_masks(2, height, width, ratio=ratio).flatten(2)
    counts, unit_count = mask.sum(2).unique(), mask.shape[2]
    assert len(counts) == 1 and 0 < counts[0] < unit_count and abs(counts[0] - ratio * unit_count) < 1


@pytest.mark.parametrize(
    ("kind", "vary", "expected_fraction"),
    [
        ("independent", False, 1 - 0.9**10),
        ("groups", False, 1 - 0.9**3),
        ("aligned", False, 0.1),
        ("bands", False, 1),
        ("independent", True, 1),
    ],
)
def test_expected_visible_fraction(kind, vary, expected_fraction):
    generator = create_generator(kind=kind, vary=vary, ratio=0.9)
    assert generator.expected_visible_fraction == pytest.approx(expected_fraction)


@pytest.mark.parametrize(
    ("bands", "expected_present"),
    [
        (["B08", "B02", "689nm", "690nm", "VV"], [0, 1, 1, 0, 0]),
        (["B02", "B08"], [1, 0]),
        (["VV", "VH", "B11"], [1, 0, 0]),
    ],
)
def test_band_dropout_keeps_visible_light_or_else_first_band(bands, expected_present):
    draws = torch.tensor([[0, 0.99] + [0.5] * len(bands)])
    assert create_generator(bands, drop_bands=0.1).select_present_bands(draws)[0].tolist() == expected_present


def test_band_dropout_applies_scaled_rate_to_requested_fraction_of_views():
    # The columns decide whether the view is affected, its rate (times 1.3), and each band.
    draws = torch.tensor([[0.24, 0.5, 0, 0.64, 0.66], [0.25, 0.5, 0, 0, 0], [0.9, 0.5, 0, 0, 0]])
    present = create_generator(["B02", "B08", "B11"], drop_bands=0.25).select_present_bands(draws)
    assert present.tolist() == [[1, 0, 1], [1, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize(("embedding", "bands"), [("stacked", DEFAULT_BANDS), ("see", CUBE_BANDS)])
def test_band_dropout_needs_ungrouped_spectral_embedding(embedding, bands):
    with pytest.raises(bimim.UserError, match="--mask.drop-bands needs"):
        create_autoencoder("nano", embedding, bands, drop_bands=0.5)


def test_mask_image_masks_dropped_bands_and_expands_units_to_patches():
    model = create_autoencoder(bands=["B02", "B08"], unit=16, vary=False, drop_bands=1)
    noise = torch.tensor([0.1, 0.9]).expand(1, 2, 1, 2)
    image, unit_mask = model.mask_image(
        torch.zeros(1, 2, 8, 20), MaskDraws(noise, torch.zeros(1, 2), torch.tensor([[0, 0.9, 0, 0]]))
    )
    assert unit_mask.tolist() == [[[[1, 0]], [[1, 1]]]] and image.present.tolist() == [[1, 0]]
    assert image.visible.tolist() == [[[[0, 0, 1]], [[0, 0, 0]]]]


def test_loss_is_mean_of_each_images_masked_l1():
    prediction = torch.tensor([[1.0, -3, 100], [4, 100, 100], [100, 100, 100]]).view(3, 1, 1, 3)
    loss_mask = torch.tensor([[1, 1, 0], [1, 0, 0], [0, 0, 0]]).view(3, 1, 1, 3)
    assert compute_masked_l1(prediction, torch.ones(3, 1, 1, 3), loss_mask).item() == pytest.approx((2 + 3 + 0) / 3)


def test_loss_covers_masked_valid_pixels():
    model, images = create_autoencoder(), 5000 * torch.rand(1, 10, 32, 24)
    images[0, 3] = images[0, :, :9] = torch.nan
    loss, prediction, mask, *_ = model(images)
    target = ((images - 2500) / 2500).clamp(-1, 1)
    assert loss.item() == pytest.approx((prediction - target)[mask].abs().nanmean().item(), rel=1e-5)
    assert prediction.std() < 0.012  # the initial prediction is each band's mean
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(
    ("name", "embedding", "options", "expected_counts"),
    [
        ("nano", "see", {}, [6, 6, 24, 24]),
        ("nano", "see", {"ratio": 0.99}, [1, 1, 24, 24]),
        ("nano", "see", {"skip_empty": 0.2}, None),
        ("nano", "see", {"vary": True}, None),
        ("nano", "grouped", {}, None),
        ("swin_nano", "see", {}, None),
    ],
)
def test_fully_masked_locations_skip_first_blocks_of_vit(name, embedding, options, expected_counts):
    defaults = {"kind": "aligned", "ratio": 0.75, "vary": False, "skip_empty": 0.5}
    model, token_counts = create_autoencoder(name, embedding, **defaults | options), []
    if expected_counts:
        for block in model.encoder.blocks:
            block.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    else:
        model.encoder.compute_sparse_tokens = None  # a call raises TypeError
    model(torch.rand(1, 10, 32, 48))
    assert token_counts == (expected_counts or [])


@pytest.mark.parametrize(
    ("name", "embedding", "skip_empty"),
    [
        ("nano", "see-gain", 0.75),
        ("swin_nano", "see-gain", 0),
        ("swin_nano", "stacked", 0),
        *(("nano", embedding, 0) for embedding in ("see", "unshared", "stacked", "grouped")),
    ],
)
def test_prediction_depends_on_visible_pixels_only(name, embedding, skip_empty):
    model = create_autoencoder(name, embedding, ratio=0.9, vary=False, skip_empty=skip_empty)
    images, draws = 5000 * torch.rand(2, 10, 32, 38), model.masks.draw_noise(2, 32, 38)
    _, prediction, mask, *_ = model(images, draws)
    assert prediction.shape == images.shape
    for replacement in (9999.0, torch.nan):
        assert torch.equal(model(images.masked_fill(mask, replacement), draws).prediction, prediction)
    assert not torch.equal(model(images.masked_fill(~mask, 9999.0), draws).prediction, prediction)
