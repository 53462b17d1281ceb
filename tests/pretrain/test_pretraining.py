"""Pretraining runs: outputs, recipes, resuming and input validation."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from formats.generate import STEP_COUNT, build_arguments, extract_archive
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bimim.options import list_recipes, parse
from bimim.utils.files import lock_directory
from helpers.imagery import flip_byte, read_json, snapshot_directory
from helpers.runs import assert_same_weights
from pretrain.options import PretrainOptions
from pretrain.task import PretrainingTask
from shards.loader import ShardLoader


def test_run_directory_holds_metrics_report_and_tensorboard_logs(pretrained_run):
    metrics = read_json(pretrained_run / "metrics.json")
    assert (metrics["steps"], metrics["samples_seen"], metrics["world_size"]) == (6, 48, 1)
    assert metrics["loss_last"] < metrics["loss_first"] and metrics["images_per_second"] > 0
    report = (pretrained_run / "report.html").read_text()
    assert report.count("data:image/png") == 4 and "false colour" in report and "://" not in report
    tags = EventAccumulator(str(pretrained_run / "tensorboard")).Reload().Tags()
    assert "train/loss" in tags["scalars"] and "preview/true_colour" in tags["images"]


@pytest.mark.parametrize("recipe", ["nano", "swin_nano"])
def test_loss_decreases_on_real_chips(run_cli, sample_directory, tmp_path, recipe):
    run_cli("shard", sample_directory / "eurosat_ms", "--file-bands", "eurosat", "--out", tmp_path / "shards")
    run_cli(
        "pretrain",
        "--config",
        recipe,
        "--data",
        tmp_path / "shards",
        "--steps",
        60,
        "--batch-size",
        16,
        "--out",
        tmp_path / "run",
    )
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["loss_last"] < 0.8 * metrics["loss_first"]


@pytest.mark.parametrize("recipe", ["nano", "swin_nano"])
def test_image_size_may_be_rectangular_and_indivisible(run_cli, pretrain_arguments, tmp_path, recipe):
    run_cli(
        *pretrain_arguments,
        "--config",
        recipe,
        "--image-size",
        "[36,50]",
        "--steps",
        2,
        "--precision",
        "bf16",
        "--out",
        tmp_path,
    )
    assert read_json(tmp_path / "metrics.json")["skipped_steps"] == 0


@pytest.mark.parametrize("name", [name for name in list_recipes("pretrain") if "series" not in name])
def test_every_recipe_builds_a_model(name, shard_directory):
    options = parse(PretrainOptions, ["--config", name], "pretrain", recipe="nano")
    with torch.device("meta"):
        task = PretrainingTask(replace(options, init="random"), ShardLoader([str(shard_directory)], options.bands, 1))
    encoder = task.model.encoder
    assert encoder.config.name.endswith(re.sub("cube|public", "nano", name.removesuffix("_described")))
    assert (task.view_count == 1) == (task.model.masks.options.ratio == 0.9) == name.endswith("_described")
    assert (encoder.config.embedding == "see") == name.endswith("_described")


def test_described_recipe_follows_the_specified_schedule():
    options = parse(PretrainOptions, ["--config", "vit_base_described"], "pretrain", recipe="nano")
    steps = options.compute_step_count(256 * 100)
    rates = [options.optimizer.compute_learning_rate(step, steps) for step in range(steps)]
    assert steps == 5000 and rates[:500] == sorted(rates[:500]) and rates[500:] == sorted(rates[500:], reverse=True)
    assert [rates[249], rates[499], rates[2750], rates[-1]] == pytest.approx([5e-5, 1e-4, 5.5e-5, 1e-5], rel=1e-3)


@pytest.mark.parametrize("workers", [0, 2])
def test_resumed_run_equals_uninterrupted_run(run_cli, pretrain_arguments, tmp_path, workers):
    arguments = [*pretrain_arguments, "--drop-path", 0.2, "--save-every", 3, "--workers", workers]
    run_cli(*arguments, "--out", tmp_path / "uninterrupted")
    shutil.copytree(tmp_path / "uninterrupted", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-6", "model"))
    assert "step-3" in run_cli(*arguments, "--out", tmp_path / "resumed")
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("name", "position"), [("model.safetensors", -9), ("optimizer.safetensors", 20), ("state.json", 70)]
)
def test_corrupt_latest_checkpoint_is_skipped(run_cli, pretrain_arguments, pretrained_run, tmp_path, name, position):
    run_cli(*pretrain_arguments, "--save-every", 2, "--out", tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-4", "step-6"]
    flip_byte(tmp_path / "checkpoints/step-6" / name, position)
    output = run_cli(*pretrain_arguments, "--out", tmp_path)
    assert "step-6 is corrupt" in output and "Resuming from" in output
    assert_same_weights(tmp_path, pretrained_run)


@pytest.mark.parametrize("option", [["--accumulate", 3], ["--gradient-checkpointing"]])
def test_memory_options_do_not_change_the_weights(run_cli, pretrain_arguments, pretrained_run, tmp_path, option):
    run_cli(*pretrain_arguments, *option, "--out", tmp_path)
    assert_same_weights(tmp_path, pretrained_run, 1e-3)  # Adam magnifies the rounding noise of the keys' bias


def test_stored_config_reproduces_the_run(run_cli, pretrained_run, tmp_path):
    run_cli("pretrain", "--out", tmp_path, "--config", pretrained_run / "config.yaml")
    assert_same_weights(tmp_path, pretrained_run)


def test_more_steps_extend_a_run_and_other_settings_are_rejected(run_cli, pretrain_arguments, pretrained_run, tmp_path):
    run = shutil.copytree(pretrained_run, tmp_path / "run")
    expected_snapshot = snapshot_directory(run)
    message = run_cli.run_expecting_error(*pretrain_arguments, "--optimizer.lr", 0.5, "--seed", 3, "--out", run)
    assert "--optimizer.lr is 0.5" in message and "--seed is 3 (the run has 0)" in message
    assert "can only grow" in run_cli.run_expecting_error(*pretrain_arguments, "--steps", 2, "--out", run)
    with lock_directory(run):
        assert "Another command" in run_cli.run_expecting_error(*pretrain_arguments, "--out", run)
    assert snapshot_directory(run) == expected_snapshot
    assert "step-6" in run_cli(*pretrain_arguments, "--steps", 8, "--out", run)
    assert read_json(run / "metrics.json")["steps"] == 8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "absent"], "There is no directory absent"),
        (["--data", ".", "--out", "../unused"], "bimim shard"),
        (["--bands", "B02,B10"], "lacks the band B10"),
        (["--optimiser.lr", 1], "Did you mean --optimizer.lr?"),
        (["--steps", "many"], "steps"),
        (["--batch-size", 0], "--batch-size must be above 0"),
        (["--optimizer.clip", ".inf"], "--optimizer.clip must be a finite number"),
        (["--batch-size", "null"], "batch"),
        (["--config", "huge"], "vit_base"),
        (["--config", "typo.yaml"], "Unknown option --setps in the --config file"),
        (["--config", "broken.yaml"], "broken.yaml is not valid YAML"),
        (["--model.name", "resnet"], "swin_tiny"),
        (["--mask.unit", 12], "multiple of the patch size"),
        (["--init", "./absent"], "no model"),
        (["--out", "."], "not empty"),
    ],
)
def test_invalid_input_is_rejected_before_training(
    run_cli, pretrain_arguments, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("setps: 3")
    (tmp_path / "broken.yaml").write_text("steps: [3")
    assert cause in run_cli.run_expecting_error(*pretrain_arguments, "--out", "run", *arguments)
    assert len(list(tmp_path.iterdir())) == 2


def test_epochs_flag_overrides_recipe_steps():
    assert parse(PretrainOptions, ["--epochs", "3"], "pretrain", recipe="nano").compute_step_count(640) == 15
    assert (
        parse(PretrainOptions, ["--steps", "7", "--epochs", "3"], "pretrain", recipe="nano").compute_step_count(640)
        == 7
    )


def test_recipe_accepts_variant_spellings(capsys, tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text("# café\r\nBatch-Size: 7\r\noptimizer:\r\n  lr: 1e-4\r\nbands: [B2, B3]\r\n", "utf-8")
    with pytest.raises(SystemExit):
        parse(PretrainOptions, ["--steps=5", f"--config={path}", "--print_config"], "pretrain", recipe="nano")
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["batch_size"], printed["optimizer"]["lr"], printed["steps"]) == (7, 1e-4, 5)


def test_pretraining_continues_from_a_saved_encoder(run_cli, pretrain_arguments, pretrained_run, tmp_path):
    output = run_cli(*pretrain_arguments, "--init", pretrained_run, "--optimizer.lr", 1e-30, "--out", tmp_path / "run")
    assert "Newly initialised: the decoder" in output and "Resuming" not in output
    assert_same_weights(tmp_path / "run", pretrained_run, 1e-20)
    message = run_cli.run_expecting_error(
        *pretrain_arguments, "--init", pretrained_run, "--model.name", "vit_base", "--out", tmp_path / "other"
    )
    assert "vit_base" in message and "vit_nano" in message


def test_format_1_run_accepts_its_original_command_after_its_stored_config(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extract_archive("dd72234", tmp_path)
    run_cli("pretrain", "--config", "runs/pretrain/config.yaml", "--out", "runs/pretrain")
    assert f"step-{STEP_COUNT}" in run_cli(*build_arguments("pretrain", "runs/pretrain"))
