"""`bimim finetune` on chips and masks: initialisation, training options, resuming and ranks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import bimim
from bimim.bands import DEFAULT_BANDS, PRESETS
from bimim.options import list_recipes, parse
from finetune.options import FinetuneOptions
from helpers.imagery import (
    make_class_image,
    make_stripe_labels,
    read_csv,
    read_json,
    read_raster,
    snapshot_directory,
    write_class_directories,
    write_raster,
    write_segmentation_dataset,
)
from helpers.runs import assert_same_weights, load_weights, run_distributed_job

NEGLIGIBLE_LEARNING_RATES = ["--optimizer.lr", 1e-30, "--optimizer.gain-lr", 1e-30]


@pytest.fixture
def classify_arguments(finetune_arguments, classifier_directory):
    return [*finetune_arguments, "--data", classifier_directory / "data"]


def test_classifier_learns_and_is_compared_with_baseline(classifier_directory):
    run = classifier_directory / "run"
    metrics, report = read_json(run / "metrics.json"), (run / "report.html").read_text()
    assert metrics["count"] == 6 and metrics["oa"] > 80 and {"aa", "kappa"} <= metrics.keys()
    assert metrics["floors"]["logistic_regression"]["oa"] == 100 and "does NOT beat its baseline" in report
    assert "<script>" not in report + (run / "model/README.md").read_text() and "&lt;script&gt;" in report


def test_segmenter_learns_and_preserves_codes_and_names(segmenter_directory):
    run = segmenter_directory / "run"
    metrics, config = read_json(run / "metrics.json"), bimim.from_pretrained(run).config
    assert metrics["miou"] > 90 and metrics["count"] == 2 * 32 * 48 and "miou" in metrics["floors"]["pixel_forest"]
    assert (config.codes, config.classes) == ([3, 11, 40], ["water", "<script>", "=1+1"])


def test_last_row_of_odd_sized_image_affects_outputs(segmenter_directory):
    model = bimim.from_pretrained(segmenter_directory / "run")
    image = torch.from_numpy(make_class_image(make_stripe_labels(0, 70, 70)))[None].float()
    outputs, changed_outputs = model(image), model(image.index_fill(2, torch.tensor(69), 100))
    assert outputs.shape == (1, 3, 70, 70) and not torch.equal(outputs[..., :60, :], changed_outputs[..., :60, :])


@pytest.mark.parametrize("model", [["swin_nano"], ["vit_nano", "--model.patch-size", 16, "--head.pixel-width", 0]])
def test_other_encoders_map_non_square_images(run_cli, segmenter_directory, tmp_path, model):
    options = ["--init", "random", "--model.name", *model, "--image-size", 32, "--batch-size", 4, "--steps", 120]
    run_cli("finetune", "--data", segmenter_directory / "data", *options, "--out", tmp_path / "run")
    labels = make_stripe_labels(1, 64, 96)
    scene_path = write_raster(tmp_path / "scene.tif", make_class_image(labels), DEFAULT_BANDS)
    run_cli("predict", tmp_path / "run", scene_path, "--quick-look", "false", "--out", tmp_path / "map.tif")
    assert (read_raster(tmp_path / "map.tif")[0] == labels).mean() > 0.7


def test_regression_predicts_in_label_units(run_cli, finetune_arguments, tmp_path):
    def convert_to_values(labels):
        return np.where(labels == 11, -9999, labels * 2.5 + 100).astype(np.float32)

    data = write_segmentation_dataset(tmp_path / "data", encode_labels=convert_to_values)
    arguments = [*finetune_arguments, "--data", data, "--out", tmp_path / "run"]
    assert "--config regress" in run_cli.run_expecting_error(*arguments)
    run_cli(*arguments, "--config", "regress", "--steps", 60)
    assert read_json(tmp_path / "run/metrics.json")["r2"] > 80
    run_cli("predict", tmp_path / "run", data / "images/0.tif", "--out", tmp_path / "map.tif")
    assert read_raster(tmp_path / "map.tif")[0][make_stripe_labels() == 40].mean() == pytest.approx(200, abs=15)


def test_initial_weights_are_logged_and_equal_the_file(run_cli, classify_arguments, pretrained_run, tmp_path):
    output = run_cli(*classify_arguments, *NEGLIGIBLE_LEARNING_RATES, "--model.statistics", "model", "--out", tmp_path)
    assert f"tensors from {pretrained_run}" in output and "Newly initialised: head" in output
    weights = load_weights(tmp_path)
    for name, expected in load_weights(pretrained_run).items():
        torch.testing.assert_close(weights[f"encoder.{name}"], expected, atol=1e-20, rtol=0)
    assert bimim.from_pretrained(tmp_path).encoder.config.input == bimim.from_pretrained(pretrained_run).config.input


@pytest.mark.parametrize(
    ("bands", "expected_message", "source_indices"),
    [
        ("B02,B03,B04", "keep their weights: B02, B03, B04.", [0, 1, 2]),
        ("all", "B01 (from B02), B09 (from B8A), B10 (from B11)", [0, 0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 8, 9]),
        ("landsat", "L8_B5 (from B8A)", [0, 2, 7, 9]),
    ],
)
def test_bands_are_initialised_from_same_or_nearest_band(
    run_cli, finetune_arguments, pretrained_run, tmp_path, bands, expected_message, source_indices
):
    data, options = write_class_directories(tmp_path / "data", count=3, bands=PRESETS["s2-l1c"]), ["--bands", bands]
    if bands == "landsat":
        for index, path in enumerate(sorted(data.glob("*/*.tif"))):
            write_raster(path, read_raster(path)[:4], ["SR_B2", "SR_B4", "SR_B5", "SR_B7"], west=1000 * index)
        options = ["--sensor", "landsat-8"]
    options += [*NEGLIGIBLE_LEARNING_RATES, "--out", tmp_path / "run"]
    assert expected_message in run_cli(*finetune_arguments, "--data", data, *options)
    for name in ("band_gain", "band_code", "fusion_out.weight"):
        expected = load_weights(pretrained_run)[f"patch_embed.{name}"][source_indices]
        torch.testing.assert_close(load_weights(tmp_path / "run")[f"encoder.patch_embed.{name}"], expected)


def test_default_init_is_bundled_checkpoint(run_cli, classifier_directory, tmp_path):
    options = ["--image-size", 32, "--batch-size", 2, "--steps", 1, "--out", tmp_path]
    assert "tensors from bimim-tiny-s2" in run_cli("finetune", "--data", classifier_directory / "data", *options)


def test_model_name_without_init_is_rejected(run_cli, classifier_directory, tmp_path):
    options = ["--data", classifier_directory / "data", "--model.name", "vit_nano", "--out", tmp_path]
    assert "--model.name vit_nano needs --init" in run_cli.run_expecting_error("finetune", *options)


def test_invalid_init_is_rejected_without_output(run_cli, classify_arguments, pretrained_run, tmp_path):
    arguments = [*classify_arguments, "--out", tmp_path / "run"]
    corrupt_directory, weights = tmp_path / "corrupt", load_weights(pretrained_run)
    shutil.copytree(pretrained_run / "model", corrupt_directory)
    del weights["norm.bias"]
    save_file(weights, corrupt_directory / "model.safetensors")
    assert "missing: norm.bias" in run_cli.run_expecting_error(*arguments, "--init", corrupt_directory)
    assert "absent" in run_cli.run_expecting_error(*arguments, "--init", tmp_path / "absent")
    message = run_cli.run_expecting_error(*arguments, "--model.embedding", "see")
    assert "is see," in message and "has see-gain" in message
    assert [*tmp_path.iterdir()] == [corrupt_directory]


@pytest.mark.parametrize(
    ("options", "frozen_names", "trained_name"),
    [
        (["--freeze", 2], ["patch_embed.projection.weight", "blocks.1.attn.qkv.weight"], "blocks.2.attn.qkv.weight"),
        (["--lora-rank", 2], ["blocks.3.norm1.weight", "blocks.3.attn.qkv.bias"], "blocks.0.attn.qkv.weight"),
    ],
)
def test_freeze_and_lora_update_only_trainable_weights(
    run_cli, classify_arguments, pretrained_run, tmp_path, options, frozen_names, trained_name
):
    run_cli(*classify_arguments, *options, "--steps", 4, "--out", tmp_path)
    before, after = load_weights(pretrained_run), bimim.from_pretrained(tmp_path).encoder.state_dict()
    assert all(torch.equal(before[name], after[name]) for name in frozen_names)
    assert not torch.equal(before[trained_name], after[trained_name])


def test_layer_decay_reduces_updates_of_early_layers(run_cli, classify_arguments, pretrained_run, tmp_path):
    run_cli(*classify_arguments, "--optimizer.layer-decay", 0.5, "--steps", 4, "--out", tmp_path)
    before, after = load_weights(pretrained_run), load_weights(tmp_path)
    names = [f"blocks.{index}.mlp.fc1.bias" for index in (0, 3)]
    first_update, last_update = ((after[f"encoder.{name}"] - before[name]).abs().mean() for name in names)
    assert last_update / first_update == pytest.approx(8, rel=0.4)


@pytest.mark.parametrize("kind", ["classifier", "segmenter"])
def test_run_with_all_training_options_resumes_exactly(run_cli, finetune_arguments, request, tmp_path, kind):
    directory, complete, resumed = request.getfixturevalue(f"{kind}_directory"), tmp_path / "a", tmp_path / "b"
    options = (
        "--augment.mixup 0.8 --augment.cutmix 1 --augment.gain 0.1 --balance 1 --loss.class-weights 1 --loss.dice 0.5 "
        "--loss.focal-gamma 2 --drop-path 0.1 --precision bf16 --batch-size 5 --steps 4 --save-every 2"
    )
    inputs = ["--data", directory / "data", "--distil.teacher", directory / "run"]
    run_cli(*finetune_arguments, *inputs, *options.split(), "--out", complete)
    shutil.copytree(complete, resumed, ignore=shutil.ignore_patterns("step-4", "model"))
    run_cli("finetune", "--config", complete / "config.yaml", "--out", resumed)
    assert_same_weights(resumed, complete)
    assert read_json(complete / "metrics.json")["skipped_steps"] == 0


def test_student_follows_teacher_against_swapped_labels(run_cli, finetune_arguments, classifier_directory, tmp_path):
    data = shutil.copytree(classifier_directory / "data", tmp_path / "data")
    for old_name, new_name in (("<script>", "swap"), ("=1+1", "<script>"), ("swap", "=1+1")):
        (data / old_name).rename(data / new_name)
    options = ["--distil.teacher", classifier_directory / "run", "--distil.weight", 1, "--steps", 60, "--batch-size", 8]
    run_cli(*finetune_arguments, "--data", data, *options, "--out", tmp_path / "run")
    assert np.argmax(read_json(tmp_path / "run/metrics.json")["confusion"], 1).tolist() == [1, 0, 2]


def test_early_stopping_does_not_use_evaluation_split(run_cli, classify_arguments, classifier_directory, tmp_path):
    options = ["--patience", 1, "--evaluate-every", 1, "--optimizer.head-lr", 10, "--steps", 200]
    run_cli(*classify_arguments, *options, "--out", tmp_path)

    def read_sample_names(run: Path, split_name: str) -> set[str]:
        return {row["name"] for row in read_csv(run / "split.csv") if row["split"] == split_name}

    assert read_sample_names(tmp_path, "test") == read_sample_names(classifier_directory / "run", "val")
    assert read_sample_names(tmp_path, "val")
    step_count = read_json(tmp_path / "metrics.json")["steps"]
    best_weights = load_file(tmp_path / f"checkpoints/step-{step_count}/best.safetensors")
    assert step_count < 200 and torch.equal(best_weights["head.weight"], load_weights(tmp_path)["head.weight"])


def test_repeats_report_mean_and_standard_deviation(run_cli, classify_arguments, tmp_path):
    run_cli(*classify_arguments, "--shots", 2, "--repeats", 2, "--out", tmp_path)
    summary = read_json(tmp_path / "metrics.json")
    accuracies = [read_json(tmp_path / f"seed-{seed}/metrics.json")["oa"] for seed in (0, 1)]
    assert summary["count"] == 18 and summary["oa"] == pytest.approx(np.mean(accuracies))
    assert summary["std"]["oa"] == pytest.approx(np.std(accuracies, ddof=1))
    assert read_csv(tmp_path / "seed-0/split.csv") != read_csv(tmp_path / "seed-1/split.csv")
    assert "holds no run" in run_cli.run_expecting_error(*classify_arguments, "--out", tmp_path)
    message = run_cli.run_expecting_error(*classify_arguments, "--repeats", 2, "--out", tmp_path / "seed-0")
    assert "other than repeats" in message


def test_changed_labels_do_not_resume_run(run_cli, finetune_arguments, classifier_directory, tmp_path):
    data, run = shutil.copytree(classifier_directory / "data", tmp_path / "data"), tmp_path / "run"
    run_cli(*finetune_arguments, "--data", data, "--out", run)
    snapshot = snapshot_directory(run)
    (data / "=1+1/chip_1_0.tif").rename(data / "<script>/chip_1_0.tif")
    assert "--data is" in run_cli.run_expecting_error(*finetune_arguments, "--data", data, "--out", run)
    assert "other results" in run_cli.run_expecting_error("evaluate", run, "--data", data, "--out", run)
    assert snapshot_directory(run) == snapshot


def test_odd_chip_count_gives_same_metrics_on_two_ranks(run_cli, classifier_directory, tmp_path):
    ignore = shutil.ignore_patterns("*_[4-7].tif", "*_0_0.tif")
    data = shutil.copytree(classifier_directory / "data", tmp_path / "data", ignore=ignore)
    arguments = ["evaluate", classifier_directory / "run", "--data", data]
    run_cli(*arguments, "--out", tmp_path / "one")
    run_distributed_job(2, [*arguments, "--out", tmp_path / "two"], tmp_path)
    expected, actual = (read_json(tmp_path / name / "metrics.json") for name in ("one", "two"))
    assert actual == expected and actual["count"] == 11


def test_two_ranks_train_like_one(run_cli, finetune_arguments, segmenter_directory, tmp_path):
    options = ["--data", segmenter_directory / "data", "--loss.dice", 0.3, "--patience", 9, "--steps", 3]
    run_cli(*finetune_arguments, *options, "--out", tmp_path / "one")
    run_distributed_job(2, [*finetune_arguments, *options, "--out", tmp_path / "two"], tmp_path)
    expected, actual = (read_json(tmp_path / name / "metrics.json") for name in ("one", "two"))
    assert (actual["world_size"], actual["count"]) == (2, expected["count"])
    assert actual["loss_last"] == pytest.approx(expected["loss_last"], rel=1e-3)


@pytest.mark.parametrize("name", list_recipes("finetune"))
def test_recipe_parses(name):
    assert parse(FinetuneOptions, ["--config", name], "finetune", recipe="classify").compute_step_count(100) > 1
