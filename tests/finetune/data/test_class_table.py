"""--class-table, a repeated --data, and class names in CSV outputs."""

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import bimim
from bimim import UserError
from finetune.data.class_schema import ClassSchema
from finetune.data.class_table import ClassTable
from helpers.dated_imagery import CLASS_NAMES, write_point_table
from helpers.imagery import WEST, read_csv, write_class_directories, write_raster
from helpers.label_data import count_labels, open_dataset, write_csv, write_image, write_squares
from shards.tables import unescape_cell, write_table

NAMES = {1: "wheat", 2: "maize", 5: "forest", 7: "plantation"}


def write_class_table(directory, *rows):
    return write_csv(directory / "table.csv", ["from", "to"], rows)


def write_masks(directory, names, west=WEST):
    """Write one scene whose classes have 32, 64, 96 and 128 pixels."""
    write_image(directory / "images/0.tif", 10, 32, west=west)
    write_raster(
        directory / "labels/0.tif", np.repeat([*names], [1, 2, 3, 4])[:, None].repeat(32, 1).astype("u1"), west=west
    )
    write_csv(directory / "classes.csv", ["code", "name"], names.items())
    return directory


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("wheat", "crop"), ("2", "Crop."), ("Forest", "drop")], {(1, "crop"): 96, (7, "plantation"): 128}),
        (
            [("wheat", "maize"), ("maize", "wheat"), ("forest", "plantation")],
            {(1, "maize"): 32, (2, "wheat"): 64, (7, "plantation"): 224},
        ),
        ([("1", "5"), ("5", "trees"), ("2.0", "30"), ("7", "ignore")], {(5, "trees"): 128, (30, "30"): 64}),
    ],
)
def test_table_regroups_mask_classes(tmp_path, rows, expected):
    assert (
        count_labels(write_masks(tmp_path / "data", NAMES), class_table=write_class_table(tmp_path, *rows)) == expected
    )


def test_table_regroups_every_kind_of_label(tmp_path):
    table = write_class_table(
        tmp_path, ("Town", "drop"), ("River", "Forest"), ("Road", "Built"), (CLASS_NAMES[0], "drop")
    )
    directories = write_class_directories(tmp_path / "chips", ("Forest", "River", "Road", "Town"), 2)
    assert count_labels(directories, class_table=table) == {(0, "Forest"): 4, (2, "Built"): 2}
    polygons = write_squares(tmp_path / "a.geojson", [{"class": name} for name in ("Town", "River", "Forest")])
    assert count_labels(write_image(tmp_path / "a.tif"), labels=polygons, class_table=table) == {(1, "Forest"): 128}
    assert [*count_labels(write_point_table(tmp_path / "series.csv"), class_table=table).values()] == [20]


def test_evaluation_maps_regrouped_labels_onto_model(tmp_path):
    table = write_class_table(tmp_path, ("wheat", "crop"), ("maize", "crop"), ("plantation", "forest"))
    options = {"model_classes": ClassSchema([0, 9], ["forest", "crop"]), "class_table": table}
    assert count_labels(write_masks(tmp_path / "data", NAMES), **options) == {(0, "forest"): 224, (9, "crop"): 96}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("wheat", "crop"), ("plantaton", "forest")], "line 3 has 'plantaton', but .* has 'plantation'"),
        ([("wheat", "")], "line 2 gives 'wheat' no new class"),
        ([("wheat", "a"), ("WHEAT", "b")], "line 3 lists 'WHEAT' again"),
        ([("wheat", "a"), ("1", "b")], "line 2 and .* line 3 both describe 'wheat'"),
        ([("crop", "wheat")], "lists no class of .* which has wheat, maize"),
        ([(code, "drop") for code in NAMES], "drops every class"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, rows, expected):
    with pytest.raises(UserError, match=expected):
        count_labels(write_masks(tmp_path / "data", NAMES), class_table=write_class_table(tmp_path, *rows))


@given(st.lists(st.sampled_from(["drop", "a", "B", "b", "maize"]), min_size=3, max_size=3))
def test_labels_share_a_class_exactly_if_their_new_names_are_equal(tmp_path_factory, targets):
    path = write_class_table(tmp_path_factory.getbasetemp(), *zip(["wheat", "5", "plantation"], targets, strict=True))
    original = ClassSchema([*NAMES], [*NAMES.values()]), {code: index for index, code in enumerate(NAMES)}
    classes, index_by_code = ClassTable.read_csv(str(path)).regroup_classes(*original, True, "labels")
    expected = {
        code: name.lower() for code, name in zip([1, 5, 7, 2], [*targets, "maize"], strict=True) if name != "drop"
    }
    assert {code: classes.names[index].lower() for code, index in index_by_code.items()} == expected
    assert len(classes) == len({*expected.values()}) and classes.codes == sorted({*classes.codes})


def test_repeated_data_is_matched_by_class_name(tmp_path):
    other_names = {1: "forest", 2: "water", 3: "wheat", 4: "maize"}
    paths = [
        str(write_masks(tmp_path / "a/data", NAMES)),
        str(write_masks(tmp_path / "b/data", other_names, WEST + 900)),
    ]
    with open_dataset(paths) as (dataset, _):
        counts = dict(zip(dataset.classes.names, dataset.counts.sum(0).tolist(), strict=True))
        assert len({chip.name for chip in dataset.chips}) == len(dataset.chips)
    assert counts == {"wheat": 32 + 96, "maize": 64 + 128, "forest": 96 + 32, "plantation": 128, "water": 64}
    with pytest.raises(UserError, match="another kind of labels"):
        count_labels([paths[0], str(write_class_directories(tmp_path / "chips", count=1))])


def test_repeated_data_keeps_each_split(tmp_path):
    for index, name in enumerate(("a/train/x", "a/test/x", "b/y")):
        write_image(tmp_path / name / "0.tif", west=WEST + 1000 * index)
    with open_dataset([str(tmp_path / "a"), str(tmp_path / "b")]) as (_, predefined):
        assert predefined.example_splits == ["test", "train", "train"]


def test_command_takes_repeated_data_and_class_table(run_cli, tmp_path, finetune_arguments):
    root = write_class_directories(tmp_path / "a", ("Forest", "River", "Town"), 5)
    (tmp_path / "b").mkdir()
    (root / "Town").rename(tmp_path / "b/Town")
    table = write_class_table(tmp_path, ("River", "10-20"))
    arguments = ["--data", root, f"--data={tmp_path / 'b'}", "--class-table", table]
    run_cli(*finetune_arguments, *arguments, "--out", tmp_path / "run")
    assert bimim.from_pretrained(tmp_path / "run").config.classes == ["Forest", "10-20", "Town"]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"] == [str(root), str(tmp_path / "b")]
    run_cli("evaluate", *arguments[2:], *arguments[:2], tmp_path / "run", "--out", tmp_path / "command")
    result = bimim.evaluate_model(tmp_path / "run", [root, tmp_path / "b"], tmp_path / "call", class_table=table)
    assert np.sum(result.metrics["confusion"], 1).tolist() == [5, 5, 5]


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", "-shrub", "10-20", "1/2", "007", "1.10", "1e3", "50%", "+7"])
def test_class_name_stays_text(tmp_path, name):
    write_table(tmp_path / "a.csv", ["class", "confidence"], [[name, "0.9500"], ["12", -1.5], ["forest 2", ""]])
    rows = [[*row.values()] for row in read_csv(tmp_path / "a.csv")]
    assert rows == [[f"'{name}", "0.9500"], ["12", "-1.5"], ["forest 2", ""]] and unescape_cell(rows[0][0]) == name
