"""Self-training on the points of a table that have no label."""

import json

import bimim
from helpers.dated_imagery import write_point_table
from helpers.runs import assert_same_weights, load_weights, run_distributed_job
from shards.tables import write_table


def write_split(path, point_count, test_indices):
    write_table(
        path, ["name", "split"], [[index, "test" if index in test_indices else "train"] for index in range(point_count)]
    )
    return path


def test_unlabelled_points_train_unless_linked_to_the_test_split(run_cli, tmp_path):
    """The points 18 and 19 have no label, and share their group with the test points 16 and 17."""
    points, split = write_point_table(tmp_path / "points.csv", 18), write_split(tmp_path / "split.csv", 18, (16, 17))
    arguments = ["finetune", "--data", points, "--split", split, "--steps", 40, "--batch-size", 8]
    assert "Self-training on 20 points" in run_cli(*arguments, "--out", tmp_path / "with")
    assert "Self-training" not in run_cli(*arguments, "--series.self-training", 0, "--out", tmp_path / "without")
    first, second = (load_weights(tmp_path / name)["encoder.head.1.weight"] for name in ("with", "without"))
    assert not first.equal(second)


def test_labels_that_shots_leave_out_have_no_effect(tmp_path):
    points, split = write_point_table(tmp_path / "points.csv"), write_split(tmp_path / "split.csv", 40, range(32, 40))
    options = {"steps": 40, "batch_size": 8}
    run = bimim.finetune_model(points, tmp_path / "shots", split=split, shots=3, **options)
    splits = dict(line.split(",") for line in (run.run_directory / "split.csv").read_text().splitlines()[1:])
    lines = [line.split(",") for line in points.read_text().splitlines()]
    for cells in lines[1:]:
        cells[1] *= splits[cells[0]] != "unused"
    write_table(tmp_path / "blank.csv", lines[0], lines[1:])
    write_table(split, ["name", "split"], [item for item in splits.items() if item[1] != "unused"])
    bimim.finetune_model(tmp_path / "blank.csv", tmp_path / "blank", split=split, **options)
    assert_same_weights(tmp_path / "shots", tmp_path / "blank")
    assert run.metrics["oa"] == 100


def test_two_ranks_self_train(tmp_path):
    points = write_point_table(tmp_path / "points.csv", 20)
    arguments = ["finetune", "--data", points, "--steps", 40, "--batch-size", 8, "--out", tmp_path / "run"]
    assert "Self-training on 20 points" in run_distributed_job(2, arguments, tmp_path)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["world_size"], metrics["oa"]) == (2, 100)
