"""Studies: row expansion, timed pretraining, parallel workers and the result table."""

import shlex
from pathlib import Path

import pytest
import torch
import yaml

import bimim
from benchmarks.baselines import TransformersAutoencoder
from benchmarks.peers import PeerOptions
from bimim.options import list_recipes, parse, read_recipe
from bimim.study.rows import read_rows
from finetune.commands.probe import ProbeOptions
from finetune.options import FinetuneOptions
from helpers.imagery import read_json

GRID = """
command: Probe
seeds: 1
pretrain: --image-size 32 --batch-size 4
rows:
  - {name: untrained, pretrain: null}
  - {name: ours, pretrain: --steps 2, Grid: {--mask.kind: [bands, groups], mask.vary: no}}
  - {name: peer, program: benchmarks.peers, pretrain: --peer satmae, seconds: [0.1, 0.3]}
"""


@pytest.mark.parametrize("name", list_recipes("study"))
def test_every_row_of_every_study_has_valid_options(name):
    for row in read_rows(yaml.safe_load(read_recipe(name, "study")), name):
        arguments = shlex.split(row.options)
        if row.command == "probe":
            assert parse(ProbeOptions, [*arguments, "--out=run"], "probe").shots
        else:
            assert parse(FinetuneOptions, arguments, "finetune", recipe="classify").task
        if row.pretrain is not None:
            assert parse(PeerOptions, shlex.split(row.pretrain), "pretrain", recipe="nano").steps


def test_timed_pretraining_grid_is_probed_plotted_and_resumed(run_cli, classifier_directory, shard_directory, tmp_path):
    (tmp_path / "grid.yaml").write_text(GRID)
    output_directory = tmp_path / "out"
    study = [
        "study",
        tmp_path / "grid.yaml",
        "--shards",
        shard_directory,
        "--data",
        classifier_directory / "data",
        "--shots",
        2,
    ]
    run_cli(*study, "--out", output_directory)
    table = (output_directory / "table.md").read_text()
    assert "|  | Linear | kNN |" in table and "| ours, mask.kind groups, mask.vary false |" in table
    mask = yaml.safe_load(
        (output_directory / "ours-mask-kind-groups-mask-vary-false/pretrain-0/config.yaml").read_text()
    )["mask"]
    assert (mask["kind"], mask["vary"]) == ("groups", False)
    assert bimim.from_pretrained(output_directory / "peer-0-3-s/pretrain-0").config.embedding == "grouped"
    assert (
        read_json(output_directory / "peer-0-3-s/pretrain-0/metrics.json")["steps"]
        == read_json(output_directory / "peer-0-3-s/length.json")["steps"]
    )
    assert (output_directory / "score_against_time.png").stat().st_size and read_json(
        output_directory / "metrics.json"
    )["untrained"][0]["seconds"] == 0
    assert (
        "timing" not in run_cli(*study, "--out", output_directory)
        and (output_directory / "table.md").read_text() == table
    )


def test_workers_get_distinct_gpus(run_cli, classifier_directory, shard_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    # Each run waits for the other, so one worker cannot take both.
    Path("record_gpu.py").write_text(
        "import os, pathlib, time\n"
        "def main(arguments):\n"
        "    pathlib.Path('gpu-' + os.environ['CUDA_VISIBLE_DEVICES']).touch()\n"
        "    for _ in range(600):\n"
        "        time.sleep(0.1 * (len([*pathlib.Path().glob('gpu-*')]) < 2))\n"
    )
    Path("study.yaml").write_text("rows: [{name: a, pretrain: '', program: record_gpu, seeds: 2}]")
    run_cli("study", "study.yaml", "--shards", shard_directory, "--jobs", 2, "--out", "out")
    assert sorted(path.name for path in tmp_path.glob("gpu-*")) == ["gpu-5", "gpu-7"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("rows: [{name: a, seconds: 3}]", "no pretrain"),
        ("rows: [{name: a, pretrain: '', seconds: long}]", "seconds must be numbers"),
        ("rows: [{name: a, command: predict}]", "finetune or probe"),
        ("grid: [1, 2]", "must list `rows`"),
        ("grid: {steps: [1, 1]}", "same name"),
        ("rows: [{name: a, pretrain: '', program: absent}]", "The program absent"),
    ],
)
def test_invalid_study_is_rejected(run_cli, tmp_path, text, expected_message):
    (tmp_path / "study.yaml").write_text(text)
    assert expected_message in run_cli.run_expecting_error(
        "study", tmp_path / "study.yaml", "--shards", "any", "--out", tmp_path / "out"
    )


def test_vitmae_export_reproduces_its_features():
    pytest.importorskip("transformers")
    model, raw = TransformersAutoencoder(bimim.create_model("nano").config).eval(), 5000 * torch.rand(2, 10, 64, 64)
    model.mae.config.mask_ratio = 0.0
    expected = model.mae.vit(model.encoder.patch_embed.normalise(raw), noise=torch.arange(64.0).expand(2, -1))
    torch.testing.assert_close(
        model.export_encoder().compute_tokens(raw), expected.last_hidden_state, atol=1e-4, rtol=0
    )
