"""Label layouts and formats, and the splits that are drawn from them."""

import json
import shutil
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from bimim.bands import DEFAULT_BANDS, PRESETS
from finetune.data import label_readers
from helpers.imagery import (
    BAND_VALUES,
    WEST,
    make_class_image,
    make_constant_image,
    make_stripe_labels,
    read_csv,
    read_json,
    write_band_files,
    write_class_directories,
    write_raster,
    write_segmentation_dataset,
    write_shapes,
)
from helpers.label_data import open_dataset


@contextmanager
def open_split(data, seed=0, **options):
    """Yield the dataset with its split."""
    with open_dataset(data, **options) as (dataset, predefined):
        yield dataset, dataset.build_split(predefined, seed)


def count_by_name(dataset):
    return dict(zip(dataset.classes.names, dataset.counts.sum(0).tolist(), strict=True))


def test_class_directories_in_a_zip(tmp_path):
    write_class_directories(tmp_path / "outer/inner", ("Fields", "River", "Town"))
    with open_split(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "outer")) as (dataset, split):
        assert count_by_name(dataset) == {"Fields": 8, "River": 8, "Town": 8}
        assert dataset.counts[split.evaluation_indices].sum(0).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\nA/chip_0_0.tif,Forêt\nA/chip_0_1.tif,Forêt\nB/chip_1_0.tif,Eau\n", "utf-8"),
        (
            "Survey 2024;\r\n\r\nFile Name;CLASS\r\nA\\chip_0_0.tif;Forêt\r\n;\r\n"
            "A\\chip_0_1.tif; forêt \r\nB/chip_1_0.tif;Eau\r\nB/chip_1_1.tif;\r\n",
            "utf-8",
        ),
        ("\tImage\tCover\n0\tA/chip_0_0.tif\tForêt\n1\tA/chip_0_1.tif\tForêt\n2\tB/chip_1_0.tif\tEau", "utf-8-sig"),
    ],
)
def test_spreadsheet_exports_are_parsed(tmp_path, text, encoding):
    data = write_class_directories(tmp_path / "data", "AB", 2)
    (data / "table.csv").write_text(text, encoding)
    for source, labels in ((data / "table.csv", None), (data, data / "table.csv")):
        with open_split(source, labels=labels) as (dataset, _):
            assert count_by_name(dataset) == {"Eau": 1, "Forêt": 2}


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("label", ["wet, green", "green", "wet"], {"green": 2, "wet": 2}),
        ("tags", ["wet green", "green", "wet"], {"green": 2, "wet": 2}),
        ("label", ["Forest, dry", "Forest, wet", "Forest"], {"Forest": 1, "Forest, dry": 1, "Forest, wet": 1}),
    ],
)
def test_cell_is_split_only_if_its_tokens_are_labels(tmp_path, column, cells, expected):
    data = write_class_directories(tmp_path / "data", "A", 3)
    rows = "".join(f'chip_0_{index},"{cell}"\n' for index, cell in enumerate(cells))
    (data / "labels.csv").write_text(f"name,{column}\n{rows}")
    with open_split(data) as (dataset, _):
        assert count_by_name(dataset) == expected


def test_labels_in_one_corner_of_a_large_scene_can_still_be_split(tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_constant_image(height=700), DEFAULT_BANDS)
    with open_split(scene, labels=write_raster(tmp_path / "corner.tif", make_stripe_labels(0, 100, 100))) as (
        dataset,
        split,
    ):
        assert dataset.counts.sum() == 100 * 100 and dataset.counts[split.evaluation_indices].any(0).all()


def test_numeric_labels_are_their_own_codes(tmp_path):
    data = write_class_directories(tmp_path / "data", "AB", 2)
    (data / "labels.csv").write_text("name,label\nchip_0_0,10.0\nchip_0_1,10\nchip_1_0,2\n")
    (data / "classes.csv").write_text("code,name\n2,rice\n10,maize\n")
    with open_split(data) as (dataset, _):
        assert dataset.classes.codes == [2, 10] and count_by_name(dataset) == {"rice": 1, "maize": 2}


@pytest.mark.parametrize("has_label_columns", [False, True])
def test_multilabel_table_trains_and_predicts(run_cli, finetune_arguments, tmp_path, has_label_columns):
    data = write_class_directories(tmp_path / "data", "ABC", 6)
    tags = {
        "A": "1,0,1" if has_label_columns else "Wet|Green",
        "B": "0,0,1" if has_label_columns else "Green",
        "C": "1,1,0" if has_label_columns else "Wet; Built",
    }
    rows = [f"{path.relative_to(data)},{tags[path.parent.name]}" for path in data.glob("*/*.tif")]
    (data / "tags.csv").write_text("\n".join(["path,Wet,Built,Green" if has_label_columns else "path,tags", *rows]))
    run_cli(
        *finetune_arguments, "--data", data / "tags.csv", "--steps", 40, "--batch-size", 8, "--out", tmp_path / "run"
    )
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["map"] > 90 and list(metrics["per_class"]) == ["Built", "Green", "Wet"]
    run_cli("predict", tmp_path / "run", data / "A", "--probabilities", "--out", tmp_path / "a.csv")
    assert all(float(row["p_Green"]) > float(row["p_Built"]) for row in read_csv(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("encode_labels", "options"),
    [
        (lambda labels: np.where(labels == 11, np.nan, labels).astype(np.float32), {}),
        (lambda labels: np.where(labels == 11, -1, labels.astype(np.int16)), {}),
        (lambda labels: np.where(labels == 11, 255, labels), {}),
        (lambda labels: labels, {"ignore_label": "11"}),
        (lambda labels: labels, {"ignore_label": "11,NaN"}),
    ],
)
def test_every_unlabelled_convention_is_ignored(tmp_path, encode_labels, options):
    with open_split(write_segmentation_dataset(tmp_path / "data", encode_labels=encode_labels), **options) as (
        dataset,
        _,
    ):
        assert dataset.classes.codes == [3, 40] and dataset.ignored_values in (None, [11])
        expected = np.select([make_stripe_labels(0) == 3, make_stripe_labels(0) == 40], [0, 1], -1)
        np.testing.assert_array_equal(dataset.read_dense_batch([0])[1][0], expected)


@pytest.mark.parametrize(("metres_east", "column_shift"), [(1e-7, 0), (4, 0), (10, 1)])
def test_mask_is_warped_only_if_its_offset_exceeds_rounding(tmp_path, monkeypatch, metres_east, column_shift):
    data, calls, warp = write_segmentation_dataset(tmp_path / "data"), [], label_readers.open_warped
    write_raster(data / "labels/0.tif", make_stripe_labels(0), west=WEST + metres_east)
    monkeypatch.setattr(
        label_readers, "open_warped", lambda *args, **kwargs: calls.append(args) or warp(*args, **kwargs)
    )
    with open_split(data) as (dataset, _):
        labels = np.searchsorted(dataset.classes.codes, make_stripe_labels(0))
        expected = np.pad(labels, ((0, 0), (column_shift, 0)), constant_values=-1)[:, : labels.shape[1]]
        np.testing.assert_array_equal(dataset.read_dense_batch([0])[1][0], expected)
    assert bool(calls) == (metres_east > 1)


def test_mostly_zero_masks_require_ignore_label(run_cli, finetune_arguments, tmp_path):
    data = write_segmentation_dataset(
        tmp_path / "data", encode_labels=lambda labels: labels * (np.arange(32)[:, None] > 28)
    )
    assert "--ignore-label 0" in run_cli.run_expecting_error(
        *finetune_arguments, "--data", data, "--out", tmp_path / "run"
    )
    for ignore_label, codes in (("0", [3, 11, 40]), ("none", [0, 3, 11, 40])):
        with open_split(data, ignore_label=ignore_label) as (dataset, _):
            assert dataset.classes.codes == codes


def test_binary_png_masks_beside_their_images(tmp_path):
    for index in range(10):
        write_raster(
            tmp_path / f"data/{index}.tif",
            make_class_image(make_stripe_labels(index)),
            DEFAULT_BANDS,
            west=1000 * index,
        )
        Image.fromarray(np.uint8(255) * (make_stripe_labels(index) == 3)).save(tmp_path / f"data/{index}_mask.png")
    with open_split(tmp_path / "data") as (dataset, split):
        assert dataset.classes.codes == [0, 255] and len(split.evaluation_indices) == 2


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", make_class_image(make_stripe_labels(0, 120, 150)), DEFAULT_BANDS)


def test_one_scene_is_split_by_area_and_its_split_can_be_reused(run_cli, finetune_arguments, scene, tmp_path):
    labels = write_raster(tmp_path / "truth.tif", make_stripe_labels(0, 120, 150)[::2, ::2], metres=20)
    run_cli(*finetune_arguments, "--data", scene, "--labels", labels, "--out", tmp_path / "first")
    with open_split(scene, seed=5, labels=labels, split=tmp_path / "first/split.csv") as (dataset, split):
        assert split.names.tolist() == [row["split"] for row in read_csv(tmp_path / "first/split.csv")]
        coverage_counts = np.zeros((120, 150), int)
        for chip in dataset.chips:
            top, left = map(int, chip.name.partition("#")[2].split("_"))
            coverage_counts[top : top + chip.shape[0], left : left + chip.shape[1]] += 1
        assert (coverage_counts == 1).all() and dataset.counts[split.evaluation_indices].any(0).all()


def test_chip_with_most_of_a_class_is_in_the_training_split(tmp_path):
    for index in range(10):
        labels = make_stripe_labels(codes=(3, 11, 3))
        labels[: 30 if index == 4 else 1, :9] = 40
        write_raster(
            tmp_path / f"set/images/{index}.tif", make_class_image(labels), DEFAULT_BANDS, west=WEST + 1000 * index
        )
        write_raster(tmp_path / f"set/labels/{index}.tif", labels, west=WEST + 1000 * index)
    with open_dataset(tmp_path / "set") as (dataset, _):
        for split in (dataset.build_split(None, seed) for seed in range(12)):
            assert split.names[4] == "train" and len(split.evaluation_indices) == 2


def test_resumed_run_keeps_its_stored_split(run_cli, finetune_arguments, tmp_path, monkeypatch):
    arguments = [*finetune_arguments, "--data", write_segmentation_dataset(tmp_path / "set"), "--out", tmp_path / "run"]
    run_cli(*arguments)
    stored_split = (tmp_path / "run/split.csv").read_text()
    monkeypatch.setattr("finetune.data.splits.HOLDOUT_FRACTION", 0.4)
    assert "Resuming" in run_cli(*arguments, "--steps", 3)
    assert (tmp_path / "run/split.csv").read_text() == stored_split


def test_chips_in_different_splits_do_not_overlap(tmp_path):
    for index in range(30):
        for directory, values, names in (
            ("images", make_class_image(make_stripe_labels()), DEFAULT_BANDS),
            ("labels", make_stripe_labels(), None),
        ):
            write_raster(tmp_path / f"data/{directory}/{index}.tif", values, names, west=WEST + 160 * index)
    with open_split(tmp_path / "data") as (dataset, split):
        assert len(split["train"]) == 22 and len(split.evaluation_indices) == 6
        west_edges = np.array([chip.footprint.transform[2] for chip in dataset.chips])
        assert np.abs(west_edges[split["train"], None] - west_edges[split.evaluation_indices]).min() >= 480


@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", "EPSG:4326"), ("a.gpkg", "EPSG:3857"), ("a.shp", "EPSG:32634")]
)
def test_polygons_and_points_in_any_crs(scene, tmp_path, name, crs):
    with open_split(scene, labels=write_shapes(tmp_path / name, crs)) as (dataset, _):
        assert dataset.classes.codes == [3, 11, 40]
        assert count_by_name(dataset) == {"water": 2100 + (name != "a.shp"), "crop": 2100, "town": 2100}
    with open_split(scene, labels=tmp_path / name, label_column="name") as (dataset, _):
        assert dataset.classes.names == ["crop", "town", "water"]


def test_fraction_is_seeded_and_changes_only_the_training_split(tmp_path):
    data = write_class_directories(tmp_path / "data")
    for split_name, indices in (("train", range(4)), ("val", (4, 5)), ("test", (6, 7))):
        names = [f"chip_{code}_{index}.jpg" for code in range(3) for index in indices]
        (data / f"eurosat-{split_name}.txt").write_text("\r\n".join([*names, "", f"absent_{split_name}.jpg"]))
    drawn_splits = []
    for seed in (0, 0, 1):
        with open_split(data, seed, fraction=0.5) as (dataset, split):
            assert Counter(split.names) == {"train": 6, "unused": 6, "val": 6, "test": 6}
            assert dataset.counts[split["train"]].sum(0).tolist() == [2, 2, 2]
            drawn_splits.append(split.names.tolist())
    assert drawn_splits[0] == drawn_splits[1] != drawn_splits[2]


def test_invalid_labels_are_rejected_before_training(run_cli, finetune_arguments, scene, tmp_path):
    def get_error_message(*arguments):
        message = run_cli.run_expecting_error(*finetune_arguments, *arguments, "--out", tmp_path / "run")
        assert not list(tmp_path.glob("*run*"))
        return message

    assert "far.geojson lies outside" in get_error_message(
        "--data", scene, "--labels", write_shapes(tmp_path / "far.geojson", "EPSG:4326", 9000)
    )
    assert "scene.tif has no label" in get_error_message("--data", scene)
    assert "only the class Forest" in get_error_message("--data", write_class_directories(tmp_path / "one", ["Forest"]))
    classes = write_class_directories(tmp_path / "classes")
    assert "left for evaluation" in get_error_message("--data", classes, "--shots", 8)
    assert "Use --config classify" in get_error_message("--data", classes, "--config", "segment")
    assert "both hold" in get_error_message("--data", classes, "--val-data", classes)
    (classes / "table.csv").write_text("path,label\nRiver/chip_1_0.tif,a\nRiver/gone.tif,b\n")
    assert "line 3 labels River/gone.tif" in get_error_message("--data", classes / "table.csv")
    (classes / "table.csv").write_text("path,label\nRiver/chip_0_0.tif,a\n")  # that chip is in Forest
    assert "no such image" in get_error_message("--data", classes, "--labels", classes / "table.csv")
    data = write_segmentation_dataset(tmp_path / "masked")
    write_raster(data / "labels/3.tif", make_stripe_labels(), west=0)
    assert "labels/3.tif does not overlap" in get_error_message("--data", data)
    write_raster(data / "labels/3.tif", make_stripe_labels(height=16), crs=None, transform=None)
    assert "labels/3.tif is 48 x 16 px" in get_error_message("--data", data)
    (data / "images/3.tif").unlink()
    assert "no image for the label masked/labels/3.tif" in get_error_message("--data", data)


def test_untrained_class_is_reported_with_fewer_samples_than_a_batch(run_cli, finetune_arguments, tmp_path):
    data_arguments = [
        "--data",
        write_class_directories(tmp_path / "a", "AB", 1),
        "--val-data",
        write_class_directories(tmp_path / "b", "ABC", 1),
    ]
    arguments = [*finetune_arguments, *data_arguments, "--batch-size", 16, "--out", tmp_path / "run"]
    assert "share ground" in run_cli.run_expecting_error(*arguments)
    assert "class C is never trained" in run_cli(*arguments, "--allow-overlap")
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["count"] == 3 and metrics["per_class"]["C"]["accuracy"] == 0
    assert metrics["overlapping_chips"] == pytest.approx(200 / 3)


def test_fmow_layout(tmp_path):
    for split_name in ("train", "val"):
        for category in ("zoo", "airport"):
            write_raster(
                tmp_path / f"fmow/fmow-sentinel/{split_name}/{category}/{category}_0/{category}_0_1.tif",
                make_constant_image(BAND_VALUES, 45, 60),
            )
        (tmp_path / f"fmow/{split_name}.csv").write_text(
            'category,location_id,image_id,polygon\nzoo,0,1,"1, 2"\nairport,0,1,"3, 4"\n'
        )
    with open_split(tmp_path / "fmow") as (dataset, split):
        assert dataset.classes.names == ["airport", "zoo"] and Counter(split.names) == {"train": 2, "val": 2}
        assert dataset.compute_input_spec(split["train"]).mean == [BAND_VALUES[band] for band in DEFAULT_BANDS]


def test_segmunich_layout(tmp_path):
    root = tmp_path / "TUM_128"
    (root / "dataset").mkdir(parents=True)
    for split_name in ("train", "val"):
        write_raster(root / split_name / "img/7.tif", make_constant_image(width=48))
        write_raster(root / split_name / "label/7.tif", make_stripe_labels(codes=(0, 21, 5)))
        (root / f"dataset/{split_name}.txt").write_text("7\n")
    with open_split(tmp_path) as (dataset, split):
        assert (
            dataset.classes.names == ["background", "surface water", "arable land"]
            and len(split.evaluation_indices) == 1
        )


def test_bigearthnet_v2_layout(tmp_path):
    patches = {
        f"S2A_MSIL2A_20170613T101031_N9999_R022_T33UUP_26_{index}": split_name
        for index, split_name in enumerate(["train", "validation", "test"])
    }
    for patch in patches:
        write_band_files(
            tmp_path / "data/BigEarthNet-S2" / patch[:-5] / patch, patch + "_{band}.tif", PRESETS["s2-l2a"]
        )
    table = {
        "patch_id": [*patches],
        "split": [*patches.values()],
        "labels": [["Beaches, dunes, sands", "Pastures"]] * 3,
    }
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "data/metadata.parquet")
    with open_split(tmp_path / "data") as (dataset, split):
        assert dataset.classes.codes == [4, 14] and split.names.tolist() == ["train", "val", "test"]


def test_bigearthnet_v1_layout(tmp_path):
    labels = {"train": ["Vineyards", "Olive groves", "Peatbogs"], "val": ["Pastures", "Airports"], "test": ["Airports"]}
    for split_name, names in labels.items():
        patch = f"S2A_MSIL2A_20170613T101031_{len(split_name)}_1"
        directory = write_band_files(
            tmp_path / "data/BigEarthNet-v1.0" / patch, patch + "_{band}.tif", PRESETS["s2-l2a"]
        )
        (directory / f"{patch}_labels_metadata.json").write_text(json.dumps({"labels": names}))
        (tmp_path / f"data/{split_name}.csv").write_text(f"{patch},S1A_other\n")
    with open_split(tmp_path / "data") as (dataset, split):
        assert count_by_name(dataset) == {"Permanent crops": 1, "Pastures": 1, "Inland wetlands": 1}
        assert split.names.tolist() == ["val", "train"]


@pytest.mark.parametrize(
    ("directory", "options", "class_count", "label_count"),
    [
        ("dense/marida", {"file_bands": "marida", "ignore_label": "0"}, 15, 147_575),
        ("agrifieldnet", {}, 13, 50_534),
        ("dense/sen1floods11", {}, 2, None),
        ("dense/sen1floods11", {"bands": "VV,VH"}, 2, None),
        ("formats/bigearthnet_v1", {}, None, None),
    ],
)
def test_sample_datasets(sample_directory, directory, options, class_count, label_count):
    with open_split(sample_directory / directory, **options) as (dataset, split):
        assert class_count in (None, len(dataset.classes)) and label_count in (None, dataset.counts.sum())
        assert len(split["train"]) > len(split.evaluation_indices) > 0
