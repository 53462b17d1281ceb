"""Every label source is mapped onto one schema of codes and names."""

import numpy as np
import pytest
import rasterio

from bimim.errors import UserError
from finetune.data.class_schema import ClassSchema
from helpers.imagery import WEST, write_raster
from helpers.label_data import (
    count_labels,
    open_dataset,
    read_targets,
    write_csv,
    write_image,
    write_images,
    write_squares,
)

MODEL_CLASSES = ClassSchema([1, 2, 3], ["crop", "urban", "water"])


@pytest.fixture
def scene(tmp_path):
    return write_image(tmp_path / "scene.tif")


def write_mask(path, codes, dtype=np.uint8, **options):
    """Write 8 columns of each of the four `codes`."""
    return write_raster(path, np.tile(np.repeat(codes, 8), (32, 1)).astype(dtype), **options)


def write_text(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def write_label_table(directory, cells, column="label"):
    return write_csv(
        directory / "labels.csv", [column, "path"], zip(cells, write_images(directory, len(cells)), strict=True)
    )


@pytest.mark.parametrize(
    "properties",
    [
        [{"class": "Water"}, {"class": "urban"}],
        [{"class": "water", "id": 1}, {"class": "urban", "id": 3}],
        [{"class": "water", "class_id": 0}, {"class": "urban", "class_id": 9}],
        [{"class": 3}, {"class": 2}],
    ],
)
def test_polygons_are_matched_to_model_classes(scene, tmp_path, properties):
    labels = write_squares(tmp_path / "check.geojson", properties)
    assert read_targets(scene, (32, 32), labels=labels, model_classes=MODEL_CLASSES)[0, [0, 8, 16]].tolist() == [
        2,
        1,
        -1,
    ]


def test_masks_and_tables_are_matched_to_model_classes_by_name(scene, tmp_path):
    write_text(tmp_path / "classes.csv", "code,name\n0,water\n1,urban\n2,crop\n")
    mask = write_mask(tmp_path / "mask.tif", [0, 1, 2, 255])
    assert read_targets(scene, (32, 32), labels=mask, model_classes=MODEL_CLASSES)[0, ::8].tolist() == [2, 1, 0, -1]
    counts = count_labels(write_label_table(tmp_path, [0, 0, 1]), model_classes=MODEL_CLASSES)
    assert counts == {(1, "crop"): 0, (2, "urban"): 1, (3, "water"): 2}


def test_unknown_names_are_rejected(scene, tmp_path):
    labels = write_squares(tmp_path / "check.geojson", [{"class": "crop"}, {"class": "forest"}])
    with pytest.raises(UserError, match="forest, which the model does not know"):
        count_labels(scene, labels=labels, model_classes=MODEL_CLASSES)
    with pytest.raises(UserError, match="crop, forest, which the model does not know"):
        count_labels(scene, labels=labels, model_classes=ClassSchema([1, 2], ["1", "2"]))
    write_text(tmp_path / "classes.csv", "code,name\n1,crop\n2,urban\n")
    for data, overrides in ((scene, {"labels": labels}), (write_label_table(tmp_path, ["crop", "forest"]), {})):
        with pytest.raises(UserError, match="uses forest, but"):
            count_labels(data, **overrides)


def test_id_column_gives_codes_only_if_it_matches_names(scene, tmp_path):
    names = ["water", "crop", "water"]
    for ids, expected in (([10, 30, 10], [(10, "water"), (30, "crop")]), ([1, 2, 3], [(1, "crop"), (2, "water")])):
        rows = [{"id": code, "class": name} for code, name in zip(ids, names, strict=True)]
        assert [*count_labels(scene, labels=write_squares(tmp_path / "fields.geojson", rows))] == expected
    rows = zip(write_images(tmp_path, 3), names, [10, 30, 10], strict=True)
    assert count_labels(write_csv(tmp_path / "table.csv", ["path", "label", "class_id"], rows)) == {
        (10, "water"): 2,
        (30, "crop"): 1,
    }


@pytest.mark.parametrize(
    ("codes", "text", "expected"),
    [
        ([0, 1, 2, 255], "forest\nurban\nwater", [(0, "forest"), (1, "urban"), (2, "water")]),
        ([0, 1, 2, 3], "forest\nurban\nwater", [(1, "forest"), (2, "urban"), (3, "water")]),
        ([1, 2, 2, 1], "forest\nurban\nwater", [(1, "forest"), (2, "urban")]),
        ([0, 1, 2, 2], "unlabelled\nurban\nwater", [(1, "urban"), (2, "water")]),
        ([0, 0, 0, 1], "background\nbuilding", [(0, "background"), (1, "building")]),
        ([0, 1, 1, 0], "forest\nurban\nwater", None),
        ([10, 20, 30, 30], "forest\nurban\nwater", None),
    ],
)
def test_name_list_is_numbered_to_fit_codes(scene, tmp_path, codes, text, expected):
    options = {"labels": write_mask(tmp_path / "mask.tif", codes), "classes": write_text(tmp_path / "names.txt", text)}
    if expected:
        assert [*count_labels(scene, **options)] == expected
    else:
        with pytest.raises(UserError, match="Begin each line with its code"):
            count_labels(scene, **options)


def test_conflicting_declarations_are_rejected(scene, tmp_path):
    def assert_rejected(message, labels, **options):
        with pytest.raises(UserError, match=message):
            count_labels(scene, labels=labels, **options)

    rows = [{"class_id": 1, "class": "crop"}, {"class_id": 2, "class": "urban"}]
    assert_rejected(
        "1 is 'crop', and 1 is 'water'",
        write_squares(tmp_path / "a.geojson", [*rows, {"class_id": 1, "class": "water"}]),
    )
    mask = write_mask(tmp_path / "mask.tif", [0, 1, 2, 2], nodata=0)
    assert_rejected("a second name", mask, classes=write_text(tmp_path / "twice.txt", "1 crop\n1 urban"))
    write_text(tmp_path / "classes.csv", "code,name\n0,water\n1,urban\n2,crop\n")
    assert_rejected("names the code 1 'crop', but", write_squares(tmp_path / "b.geojson", rows))
    assert_rejected("it is the nodata value", mask)
    assert count_labels(scene, labels=mask, ignore_label="none")[0, "water"] == 8 * 32
    write_text(tmp_path / "class_names.txt", "water\ncrop\nurban")
    assert_rejected("list different classes", mask)


def test_codes_with_one_name_are_merged(scene, tmp_path):
    write_text(tmp_path / "classes.csv", "code,name\n1,crop\n2,water\n7,Water\n")
    mask = write_mask(tmp_path / "mask.tif", [1, 2, 7, 7])
    assert count_labels(scene, labels=mask) == {(1, "crop"): 256, (2, "water"): 768}
    assert read_targets(scene, (32, 32), labels=mask)[0, ::8].tolist() == [0, 1, 1, 1]
    with open_dataset(scene, labels=mask) as (dataset, _):
        assert all(len(dataset.get_anchors(index, 1)) for index in range(len(dataset.chips)))


def test_validation_data_is_recoded_by_name(tmp_path):
    for index, (name, legend) in enumerate([("train", "1,crop\n2,water"), ("check", "1,water\n2,crop")]):
        write_image(tmp_path / name / "images/a.tif", west=WEST + 1000 * index)
        write_mask(tmp_path / name / "labels/a.tif", [1, 2, 2, 2], west=WEST + 1000 * index)
        write_text(tmp_path / name / "classes.csv", f"code,name\n{legend}")
    with open_dataset(tmp_path / "train", val_data=tmp_path / "check") as (dataset, _):
        assert dataset.counts.tolist() == [[256, 768], [768, 256]]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [([1, 2, 255, 300], [1, 2, 255, 300]), ([1, 2, 254, 255], [1, 2, 254, 255]), ([1, 2, 255, 65535], [1, 2])],
)
def test_255_is_a_class_if_codes_reach_it(scene, tmp_path, codes, expected):
    assert [
        code for code, _ in count_labels(scene, labels=write_mask(tmp_path / "mask.tif", codes, np.uint16))
    ] == expected


def test_mask_band_marks_unlabelled_pixels(scene, tmp_path):
    mask = write_mask(tmp_path / "mask.tif", [0, 1, 2, 2])
    with rasterio.open(mask, "r+") as dataset:
        dataset.write_mask(np.tile(np.arange(32) >= 8, (32, 1)))
    assert count_labels(scene, labels=mask) == {(1, "1"): 256, (2, "2"): 512}


def test_empty_cell_is_a_negative_sample_only_with_several_labels(tmp_path):
    with open_dataset(write_label_table(tmp_path, ["a|b", "", "b", "NA"])) as (dataset, _):
        assert dataset.counts.tolist() == [[1, 1], [0, 0], [0, 1]]
    table = write_label_table(tmp_path, ["a", "", "b"])
    for task, expected in (("multilabel", [[1, 0], [0, 0], [0, 1]]), (None, [[1, 0], [0, 1]])):
        with open_dataset(table, task) as (dataset, _):
            assert dataset.counts.tolist() == expected


@pytest.mark.parametrize(
    "names",
    [["Crop, irrigated", "Crop, rainfed", "Pasture, rainfed"], ["Forest; dense", "Water"], ["Open water", "Вода"]],
)
def test_names_are_read_verbatim(tmp_path, names):
    assert count_labels(write_label_table(tmp_path, names)) == dict.fromkeys(enumerate(names), 1)


def test_ambiguous_commas_in_a_list_column_need_class_names(tmp_path):
    names = ["Crop, irrigated", "Crop, rainfed", "Pasture, rainfed"]
    table = write_label_table(tmp_path, names, "labels")
    with pytest.raises(UserError, match="one name or several"):
        count_labels(table)
    write_csv(tmp_path / "classes.csv", ["code", "name"], enumerate(names))
    assert count_labels(table) == dict.fromkeys(enumerate(names), 1)


def test_corrected_names_do_not_reuse_a_finished_run(run_cli, finetune_arguments, tmp_path):
    arguments = [*finetune_arguments, "--data", write_label_table(tmp_path, [1, 2] * 3), "--out", tmp_path / "run"]
    write_text(tmp_path / "classes.csv", "code,name\n1,crop\n2,water\n")
    run_cli(*arguments)
    write_text(tmp_path / "classes.csv", "code,name\n1,water\n2,crop\n")
    assert "1 water" in run_cli.run_expecting_error(*arguments)
