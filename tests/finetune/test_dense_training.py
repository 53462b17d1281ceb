"""Pixel sampling and context dropout in a segmenter's training step."""

import numpy as np
import pytest
import torch

import bimim
from bimim.bands import DEFAULT_BANDS
from finetune.models.task_models import PixelSampling
from helpers.imagery import (
    WEST,
    make_class_image,
    make_constant_image,
    make_stripe_labels,
    read_json,
    read_raster,
    write_raster,
    write_segmentation_dataset,
)
from helpers.runs import assert_same_weights


def test_sampled_outputs_equal_subset_of_full_outputs(segmenter_directory):
    model, rows_columns = bimim.from_pretrained(segmenter_directory / "run"), torch.rand(3, 2, 40).topk(9).indices
    images = torch.tensor(np.stack([make_class_image(make_stripe_labels(index, 40, 40)) for index in range(3)])).float()
    outputs, context_magnitude = model(images, PixelSampling(rows_columns, (True, False, True)))
    full_outputs, (spectral_outputs, zero_magnitude) = model(images), model(images, PixelSampling(None, (False,) * 3))
    for index, expected in enumerate([full_outputs, spectral_outputs, full_outputs]):
        rows, columns = rows_columns[index]
        torch.testing.assert_close(outputs[index], expected[index][:, rows][..., columns], atol=1e-4, rtol=0)
    assert context_magnitude > 0 == zero_magnitude and not torch.allclose(full_outputs, spectral_outputs, atol=1e-3)
    spectral_outputs.sum().backward()
    # Ranks would wait forever for a missing gradient.
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_outputs_without_context_depend_only_on_the_pixel(segmenter_directory):
    model = bimim.from_pretrained(segmenter_directory / "run")
    image = torch.from_numpy(make_class_image(make_stripe_labels(0, 32, 32))).float()
    images = torch.stack([image, 2 * image.flip(2)])
    images[1, :, 9, 9] = image[:, 9, 9]
    torch.testing.assert_close(*model(images, PixelSampling(None, (False, False)))[0][..., 9, 9], atol=1e-4, rtol=0)
    assert not torch.allclose(*model(images)[..., 9, 9], atol=1e-2)


def test_nodata_is_neither_contrast_nor_texture(segmenter_directory):
    head = bimim.from_pretrained(segmenter_directory / "run").head
    images = torch.from_numpy(make_constant_image())[None, :, :32, :32].float().repeat(2, 1, 1, 1)
    images[1, :, :, 18:] = images[1, 3, 5, 5] = torch.nan
    features = torch.zeros(2, head.context.in_channels, 8, 8)
    torch.testing.assert_close(*head(features, images)[0][..., 6:, :18], atol=1e-2, rtol=0)


def test_pixel_sampling_includes_every_point_label(run_cli, finetune_arguments, tmp_path):
    rows, columns = np.mgrid[:32, :48]
    is_point, losses = (rows == 7 * columns % 32) & (columns % 4 == 0), []
    data = write_segmentation_dataset(tmp_path / "data", encode_labels=lambda labels: np.where(is_point, labels, 255))
    for fraction in (0.25, 1):
        options = ["--loss.pixels", fraction, "--loss.context", 0]  # the penalty also covers unlabelled pixels
        run_cli(*finetune_arguments, "--data", data, *options, "--out", tmp_path / str(fraction))
        losses.append(read_json(tmp_path / f"{fraction}/metrics.json")["loss_first"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_micro_batches_of_one_sample_train_like_full_batch(run_cli, finetune_arguments, segmenter_directory, tmp_path):
    for count in (1, 4):
        options = ["--optimizer.name", "sgd", "--accumulate", count]
        run_cli(*finetune_arguments, "--data", segmenter_directory / "data", *options, "--out", tmp_path / str(count))
    assert_same_weights(tmp_path / "1", tmp_path / "4", 1e-5)


@pytest.mark.parametrize("has_neighbourhood", [True, False])
def test_context_separates_classes_with_identical_spectra(run_cli, finetune_arguments, tmp_path, has_neighbourhood):
    """With the neighbourhood, the trained model must also succeed without the encoder's context."""
    rows, columns = np.mgrid[:32, :32]
    for index in range(10):
        cell_size, west = (1, 4)[index % 2], WEST + 1000 * index
        image = make_constant_image() + 100 * ((rows // cell_size + columns // cell_size) % 2).astype(np.uint16)
        write_raster(tmp_path / f"data/images/{index}.tif", image, DEFAULT_BANDS, west=west)
        write_raster(tmp_path / f"data/labels/{index}.tif", np.full((32, 32), cell_size, np.uint8), west=west)
    options = ["--head.neighbourhood", str(has_neighbourhood).lower()]
    run_cli(*finetune_arguments, "--data", tmp_path / "data", "--steps", 100, *options, "--out", tmp_path / "run")
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["oa"] > 95 and metrics["floors"]["pixel_forest"]["oa"] == 50
    if has_neighbourhood:
        head = bimim.from_pretrained(tmp_path / "run").head
        images = torch.tensor(
            np.stack([read_raster(tmp_path / f"data/images/{index}.tif") for index in (0, 1)])
        ).float()
        classes = head(torch.zeros(2, head.context.in_channels, 8, 8), images)[0].argmax(1)
        assert (classes == torch.arange(2)[:, None, None]).float().mean() > 0.95


def test_context_penalty_reduces_context_magnitude(run_cli, finetune_arguments, segmenter_directory, tmp_path):
    data = segmenter_directory / "data"
    run_cli(*finetune_arguments, "--data", data, "--steps", 60, "--loss.context", 0, "--out", tmp_path)
    image = torch.from_numpy(read_raster(data / "images/0.tif"))[None].float()
    penalized_magnitude, unpenalized_magnitude = (
        bimim.from_pretrained(run)(image, PixelSampling(None, ()))[1] for run in (segmenter_directory / "run", tmp_path)
    )
    assert penalized_magnitude < unpenalized_magnitude / 2
