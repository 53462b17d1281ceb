"""The functions of `bimim.api` give the results of their commands."""

import logging
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import yaml

import bimim
from bimim.bands import DEFAULT_BANDS
from helpers.imagery import make_class_image, make_stripe_labels, read_json, read_raster, write_raster

LABELS = make_stripe_labels(2, 64, 96)
QUICK = {"image_size": 32, "batch_size": 4, "steps": 2}


@pytest.fixture(autouse=True)
def use_temporary_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))


@pytest.fixture
def values():
    values = make_class_image(LABELS).astype(np.float32)
    values[:, :4, :8] = np.nan
    return values


@pytest.fixture
def data_array(values):
    coordinates = {"band": DEFAULT_BANDS, "y": 5e6 - 10 * np.arange(64) - 5, "x": 5e5 + 10 * np.arange(96) + 5}
    return xr.DataArray(values, coordinates, attrs={"crs": "EPSG:32633"}).assign_coords(
        time=np.datetime64("2024-05-01")
    )


def test_pretraining_equals_the_command(shard_directory, pretrained_run):
    run = bimim.pretrain_encoder(shard_directory, Path("run"), image_size=32, batch_size=np.int64(8), steps=6)
    assert run.metrics == read_json("run/metrics.json") and run.run_directory == Path("run").resolve()
    torch.testing.assert_close(
        run.model.state_dict(), bimim.from_pretrained(pretrained_run).state_dict(), rtol=0, atol=0
    )
    assert "Pretraining vit_nano" in repr(run) and "Steps: 6" in repr(run)


def test_finetuning_has_the_recipe_and_flags_of_the_command(
    run_cli, finetune_arguments, pretrained_run, segmenter_directory
):
    data = segmenter_directory / "data"
    run_cli(
        *finetune_arguments, "--data", data, "--optimizer.lr", "1e-5", "--optimizer.clip", "null", "--out", "command"
    )
    run = bimim.finetune_model(data, "call", init=pretrained_run, optimizer={"lr": 1e-5, "clip": None}, **QUICK)
    actual, expected = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in ("call", "command"))
    assert actual == expected | {"out": "call"} and actual["task"] == "segment"
    assert run.metrics["miou"] == read_json("command/metrics.json")["miou"]
    evaluation = bimim.evaluate_model(run, data, "evaluation", split=run.run_directory / "split.csv")
    assert evaluation.metrics["miou"] == run.metrics["miou"] and evaluation.model.config == run.model.config


def test_loaded_model_is_accepted_and_its_run_resumes(pretrained_run, classifier_directory):
    encoder, data = bimim.from_pretrained(pretrained_run), classifier_directory / "data"
    first, resumed = (bimim.finetune_model(data, "<b>run", init=encoder, **QUICK) for _ in range(2))
    assert resumed.metrics["oa"] == first.metrics["oa"]
    assert "&lt;b&gt;run" in first._repr_html_() and "<b>" not in first._repr_html_() and "<b>run" in repr(first)
    with torch.no_grad():
        next(encoder.parameters()).add_(1)
    with pytest.raises(bimim.UserError, match="--init"):
        bimim.finetune_model(data, "<b>run", init=encoder, **QUICK)
    probe = bimim.probe_encoder(encoder, data, "probe")
    assert probe.model is encoder and probe.metrics["knn"] == read_json("probe/metrics.json")["knn"]
    assert not os.listdir("cache/bimim")


def test_result_of_repeats_has_the_first_model(pretrained_run, classifier_directory):
    run = bimim.finetune_model(classifier_directory / "data", "run", init=pretrained_run, repeats=2, seed=3, **QUICK)
    assert run.metrics["seeds"] == [3, 4] and "2 seeds" in repr(run)
    torch.testing.assert_close(run.model.state_dict(), bimim.from_pretrained("run/seed-3").state_dict())


def test_stopped_run_interrupts_the_program(shard_directory, monkeypatch):
    monkeypatch.setattr("pretrain.main.pretrain", lambda options: None)
    with pytest.raises(KeyboardInterrupt, match="Repeat the call"):
        bimim.pretrain_encoder(shard_directory, "run")


def test_imagery_is_inspected_read_and_sharded(run_cli, values):
    scene = write_raster(Path("<i>.tif"), make_class_image(LABELS), DEFAULT_BANDS)
    inspection = bimim.inspect_imagery(scene)
    assert repr(inspection) == run_cli("inspect", scene).strip() and inspection.metadata["width"] == 96
    assert "<i>" not in inspection._repr_html_()
    assert bimim.inspect_imagery(values, bands="s2-10").metadata["valid_fraction"] == pytest.approx(
        1 - 32 / LABELS.size
    )
    image = bimim.read_image(scene, bands=("B04", "B02"), scale=2)
    np.testing.assert_array_equal(image.values, 2 * read_raster(scene)[[2, 0]])
    shards = bimim.build_shards(scene, "shards", chip=32, workers=1)
    assert (shards.chip_count, shards.bands) == (6, DEFAULT_BANDS) and "6 chips" in repr(shards)
    assert Path(shards, "manifest.json").is_file()


def test_maps_of_paths_and_arrays_equal_the_written_map(segmenter_directory, values, data_array):
    run, scene = segmenter_directory / "run", write_raster(Path("scene.tif"), values, DEFAULT_BANDS, nodata=np.nan)
    assert bimim.predict_map(run, scene, out="map.tif", probabilities=True, quick_look=False) == Path("map.tif")
    expected, percentages = read_raster("map.tif")[0], read_raster("map_probabilities.tif")
    assert (expected[:4, :8] == 255).all() and (expected == LABELS).mean() > 0.9
    np.testing.assert_array_equal(bimim.predict_map(run, scene), expected, strict=True)
    codes, probabilities = bimim.predict_map(run, values[::-1], DEFAULT_BANDS[::-1], probabilities=True)
    np.testing.assert_array_equal(codes, expected, strict=True)
    np.testing.assert_allclose(probabilities, np.where(expected == 255, np.nan, percentages / 100), atol=1e-6)
    masked = bimim.predict_map(run, np.ma.masked_invalid(values), "s2-10")
    assert masked.mask.sum() == 32 and (masked.filled() == expected).all()
    for source in (data_array.transpose("x", "band", "y"), data_array.to_dataset("band")):
        actual = bimim.predict_map(run, source)
        xr.testing.assert_equal(actual, data_array.isel(band=0, drop=True).copy(data=expected))
        assert (actual.crs, actual.nodata, actual.CLASS_3) == ("EPSG:32633", 255, "water")


def test_resampled_array_keeps_its_grid(segmenter_directory, data_array):
    fine = data_array.isel(y=np.arange(128) // 2, x=np.arange(192) // 2)
    fine = fine.assign_coords(y=5e6 - 5 * np.arange(128) - 2.5, x=5e5 + 5 * np.arange(192) + 2.5)
    actual, expected = (bimim.predict_map(segmenter_directory / "run", source) for source in (fine, data_array))
    assert actual.x.equals(fine.x) and (actual.values[::2, ::2] == expected.values).mean() > 0.99


def test_classifier_map_has_the_coordinates_of_its_cells(classifier_directory, data_array):
    codes, probabilities = bimim.predict_map(classifier_directory / "run", data_array, probabilities=True)
    assert codes.x.values.tolist() == [500_160, 500_480, 500_800] and codes.y.values.tolist() == [4_999_840, 4_999_520]
    assert probabilities.dims == ("class", "y", "x") and "<script>" in probabilities["class"]


def test_map_of_another_array_is_not_taken_as_finished(segmenter_directory, values):
    run, options = segmenter_directory / "run", {"out": "map.tif", "quick_look": False}
    bimim.predict_map(run, values, "s2-10", **options)
    with pytest.raises(bimim.UserError, match="overwrite=..."):
        bimim.predict_map(run, values[:, :, ::-1], "s2-10", **options)
    bimim.predict_map(run, values[:, :, ::-1], "s2-10", overwrite=True, **options)
    assert (read_raster("map.tif") == LABELS[:, ::-1]).mean() > 0.9


def test_embeddings_of_paths_and_arrays(pretrained_run, classifier_directory, values, data_array):
    chip_paths = sorted((classifier_directory / "data").rglob("*.tif"))[:3]
    expected = np.load(bimim.compute_embeddings(pretrained_run, chip_paths, out="chips.npz"))["embedding"]
    chips = np.stack([bimim.read_image(path).values for path in chip_paths])
    np.testing.assert_allclose(bimim.compute_embeddings(pretrained_run, chip_paths), expected)
    np.testing.assert_allclose(bimim.compute_embeddings(pretrained_run, chips, "s2-10"), expected, atol=1e-5)
    np.testing.assert_allclose(bimim.compute_embeddings(pretrained_run, chips[:1], "s2-10"), expected[:1], atol=1e-4)
    tokens = bimim.compute_embeddings(pretrained_run, data_array)
    assert dict(tokens.sizes) == {"feature": 96, "y": 8, "x": 12} and tokens.x[0] == 500_040
    np.testing.assert_array_equal(bimim.compute_embeddings(pretrained_run, values, "s2-10"), tokens)
    assert bimim.compute_embeddings(pretrained_run, values[:3], "B02,B03,B04", pooled=True).shape == (1, 96)


def test_call_changes_neither_the_model_nor_global_state(segmenter_directory, values, monkeypatch, capsys):
    def get_state():
        return logger.level, [*logger.handlers], [*sys.path], torch.get_num_threads(), torch.get_rng_state().tolist()

    model, logger = bimim.from_pretrained(segmenter_directory / "run").train(), logging.getLogger("bimim")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", False)
    logger.setLevel(logging.NOTSET)
    expected = get_state()
    bimim.predict_map(model, values, "s2-10", "map.tif", quick_look=False, threads=2)
    with pytest.raises(bimim.UserError):
        bimim.predict_map(model, values[:3], "rgb")
    assert get_state() == expected and model.training and capsys.readouterr().err.count("Written: map.tif") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 3}, "Unknown keyword argument `step=...`. Did you mean `steps=...`"),
        ({"lables": "a.tif"}, "Did you mean `labels=...`"),
        ({"lr": 0.1}, 'Did you mean `optimizer={"lr": ...}`'),
        ({"optimizer": {"lrr": 0.1}}, 'Did you mean `optimizer={"lr": ...}`'),
        ({"model": "vit_tiny"}, "`model` is a group of options"),
        ({"help": True}, "Unknown keyword"),
        ({"steps": "many"}, "steps"),
        ({"batch_size": 0}, "In Python, --batch-size is `batch_size=...`"),
        ({"labels": np.zeros((4, 4))}, "`labels=...` takes paths"),
        ({"init": torch.nn.Linear(1, 1)}, "not Linear"),
        ({}, "absent"),
    ],
)
def test_invalid_argument_raises_user_error(options, message):
    with pytest.raises(bimim.UserError, match=message):
        bimim.finetune_model(data="absent", out="run", **options)
    assert not os.listdir()


def test_invalid_source_or_model_raises_user_error(segmenter_directory, pretrained_run, values):
    run = segmenter_directory / "run"
    for model, source, message in [
        (run, segmenter_directory / "data/images", "10 scenes"),
        (run, 3, "not int"),
        (run, [], "empty"),
        (bimim.from_pretrained(pretrained_run), values, "without classes"),
    ]:
        with pytest.raises(bimim.UserError, match=message):
            bimim.predict_map(model, source, "s2-10")
