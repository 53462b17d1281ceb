"""Shards of time series, pretraining with masked dates, and fine-tuning from the result."""

import numpy as np
import pytest
import torch

import bimim
from bimim.models.autoencoder import MaskOptions
from helpers.dated_imagery import BANDS, DATES, make_series, write_chip_series, write_point_table, write_series
from helpers.imagery import write_raster
from helpers.runs import assert_same_weights, load_weights, run_distributed_job
from pretrain.series_model import SeriesAutoencoder, SeriesDraws, SeriesOptions
from shards.loader import ShardLoader

DAYS = np.array(DATES, "datetime64[D]").astype(int)


def read_series(shard_directories, bands=None):
    """Return all chips as (chips, dates, bands + 1, H, W)."""
    loader = ShardLoader([*map(str, shard_directories)], bands, len(shard_directories))
    return loader.read_batch(0, range(len(loader))).decode_chips().unflatten(1, (loader.date_count, -1)).numpy()


@pytest.fixture(scope="module")
def series_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("series")
    bimim.build_shards(write_chip_series(directory / "chips"), directory / "shards", time_series=True)
    write_point_table(directory / "points.csv")
    return directory


@pytest.fixture(scope="module")
def pixel_run(series_directory):
    shards, out = series_directory / "shards", series_directory / "pixel"
    return bimim.pretrain_encoder(shards, out, time_series=True, steps=100, batch_size=4)


@pytest.mark.parametrize("factor", [1, 1.01, 12])
def test_shards_hold_exact_values_and_mask_cloud(factor, tmp_path):
    """The factors give int16, fractions, and values above the range of int16."""
    expected = (make_series(np.zeros((16, 16))) * np.float32(factor)).astype(np.float32)
    write_series(tmp_path / "cube", expected)
    write_raster(tmp_path / f"cube/S2_{DATES[1]}_SCL.tif", np.repeat(np.uint8([9] * 4 + [4] * 12), 16).reshape(16, 16))
    bimim.build_shards(tmp_path / "cube", tmp_path / "shards", time_series=True, scale=1)
    (actual,), expected[1, :, :4] = read_series([tmp_path / "shards"]), np.nan
    np.testing.assert_array_equal(actual[:, :-1], expected)
    np.testing.assert_array_equal(actual[:, -1, -1, 0], DAYS)
    spec = ShardLoader([str(tmp_path / "shards")], None, 1).input_spec
    np.testing.assert_allclose(spec.mean, np.nanmean(expected, (0, 2, 3), np.float64))


def test_sets_of_different_lengths_are_padded_and_bands_are_selected(tmp_path):
    values = make_series(np.zeros((16, 16)))
    for count in (3, 6):
        cube = write_series(tmp_path / f"cube{count}", values[:count], DATES[:count])
        bimim.build_shards(cube, tmp_path / f"shards{count}", time_series=True)
    chips = read_series([tmp_path / "shards3", tmp_path / "shards6"], "B08,B03")
    short, long = sorted(chips, key=lambda chip: np.isfinite(chip).sum())
    np.testing.assert_array_equal(long[:, :-1], values[:, [BANDS.index("B08"), BANDS.index("B03")]])
    np.testing.assert_array_equal(short[:3], long[:3])
    assert np.isnan(short[3:]).all()


@pytest.mark.parametrize("size", [1, 16])
def test_masked_values_do_not_reach_the_prediction(size, pixel_run):
    encoder = pixel_run.model if size == 1 else bimim.create_model("vit_nano", bands=BANDS).eval()
    model = SeriesAutoencoder(encoder, SeriesOptions(max_dates=3, band_ratio=0.3), MaskOptions(ratio=0.8))
    dates = torch.rand(8, len(DATES), len(BANDS) + 1, size, size) * 3000
    dates[:, :, -1], dates[:, 2] = torch.tensor(DAYS)[:, None, None].float(), torch.nan
    draws = SeriesDraws(torch.rand(8, 1), torch.rand(8, len(DATES)), torch.rand(8, len(DATES), len(BANDS)))
    expected = model(dates.flatten(1, 2), draws)
    assert not (expected.is_masked | expected.is_visible)[:, 2].any() and expected.is_masked.flatten(1).any(1).all()
    assert expected.is_visible.flatten(2).any(2).sum(1).max() == 3
    dates[:, :, :-1][expected.is_masked] += 500
    actual = model(dates.flatten(1, 2), draws)
    assert torch.equal(actual.prediction, expected.prediction) and actual.loss != expected.loss


def test_pixel_encoder_learns_and_initializes_finetuning(pixel_run, series_directory, tmp_path):
    assert pixel_run.metrics["preview_l1"] < pixel_run.metrics["floors"]["interpolation_l1"]
    options = {"init": pixel_run, "steps": 1, "optimizer": {"lr": 1e-9}}
    run = bimim.finetune_model(series_directory / "points.csv", tmp_path / "run", **options)
    tuned_weights = load_weights(run.run_directory)
    for name, expected in load_weights(pixel_run.run_directory).items():
        torch.testing.assert_close(tuned_weights[f"encoder.{name}"], expected)
    assert run.model.encoder.config.input.mean == pixel_run.model.config.input.mean


def test_image_encoder_initializes_finetuning(series_directory, tmp_path):
    options = {"image_size": 16, "steps": 2, "batch_size": 4}
    run = bimim.pretrain_encoder(series_directory / "shards", tmp_path / "pretrained", config="chip_series", **options)
    assert run.metrics["skipped_steps"] == 0
    tuned = bimim.finetune_model(series_directory / "chips", tmp_path / "run", init=run, time_series=True, **options)
    assert tuned.model.config.task == "chip_series" and tuned.model.encoder.config == run.model.config


def test_two_ranks_pretrain_like_one(series_directory, run_cli, tmp_path):
    arguments = ["pretrain", "--time-series", "--data", series_directory / "shards", "--steps", 4, "--batch-size", 4]
    arguments += ["--optimizer.name", "sgd", "--optimizer.lr", 0.5]
    run_cli(*arguments, "--out", tmp_path / "one")
    run_distributed_job(2, [*arguments, "--out", tmp_path / "two"], tmp_path)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)


def test_mismatched_shards_and_models_name_the_remedy(pixel_run, series_directory, shard_directory, tmp_path):
    shards, points, out = series_directory / "shards", series_directory / "points.csv", tmp_path / "run"
    scene = series_directory / f"chips/early/field_0/S2_{DATES[0]}.tif"
    for expected, function in {
        "Add --time-series": lambda: bimim.pretrain_encoder(shards, out),
        "bimim shard --time-series": lambda: bimim.pretrain_encoder(shard_directory, out, time_series=True),
        "one kind at a time": lambda: bimim.pretrain_encoder([shards, shard_directory], out, bands=BANDS),
        "Pass --bands B02,B03,B04,B08": lambda: bimim.finetune_model(points, out, init=pixel_run, bands="B04,B08"),
        "Leave out --init": lambda: bimim.finetune_model(points, out, init="bimim-tiny-s2"),
        "encoder of a pixel's time series": lambda: bimim.compute_embeddings(pixel_run, scene),
        "only for the recipes": lambda: bimim.predict_map(pixel_run, scene, after=scene),
        "other --time-series": lambda: bimim.build_shards(series_directory / "chips", shards),
    }.items():
        with pytest.raises(bimim.UserError, match=expected):
            function()
