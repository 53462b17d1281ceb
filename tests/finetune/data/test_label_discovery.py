"""Public datasets as they are downloaded, distant polygons, and unreadable files."""

import json
import os
from collections import Counter

import numpy as np
import pytest
from rasterio.transform import from_origin
from rasterio.warp import transform
from scipy.io import savemat

from bimim.bands import PRESETS
from bimim.errors import UserError
from finetune.data.records import NameIndex
from helpers.imagery import WEST, make_class_cube, make_stripe_labels, write_band_files, write_raster
from helpers.label_data import count_labels, make_square, open_dataset, write_geojson, write_image


def test_raw_marida_has_its_official_split_and_eleven_classes(tmp_path):
    (tmp_path / "marida/splits").mkdir(parents=True)
    codes = np.arange(16, dtype=np.float32).reshape(4, 4)
    for index, split_name in enumerate(["test", "train", "val"]):
        stem = tmp_path / f"marida/patches/S2_1-12-19_48MYU/S2_1-12-19_48MYU_{index}"
        for suffix, values in (("", np.full((11, 4, 4), 0.05, np.float32)), ("_cl", codes), ("_conf", codes % 3)):
            write_raster(f"{stem}{suffix}.tif", values)
        (tmp_path / f"marida/splits/{split_name}_X.txt").write_text(f"1-12-19_48MYU_{index}\n")
    with open_dataset(tmp_path / "marida") as (dataset, predefined):
        assert dataset.build_split(predefined, 0).names.tolist() == ["test", "train", "val"]
        assert dataset.classes.codes == [*range(1, 16)]
    counts = count_labels(tmp_path / "marida", classes="marida-11")
    assert len(counts) == 11 and counts[7, "Marine Water"] == 3 * 5 and counts[1, "Marine Debris"] == 3


@pytest.mark.parametrize("subdirectory", ["", "BigEarthNet-S2-v1.0/BigEarthNet-v1.0"])
def test_downloaded_bigearthnet_has_its_official_split(tmp_path, subdirectory):
    for index, split_name in enumerate(["val", "train", "test"]):
        patch = f"S2A_MSIL2A_20170613T101031_0_{index}"
        directory = tmp_path / "data/BigEarthNet-S2-v1.0/BigEarthNet-v1.0" / patch
        write_band_files(directory, patch + "_{band}.tif", PRESETS["s2-l2a"], size=12)
        (directory / f"{patch}_labels_metadata.json").write_text(json.dumps({"labels": ["Pastures", "Vineyards"]}))
        (tmp_path / f"data/{split_name}.csv").write_text(f"{patch},S1A_IW_GRDH_{index}\r\n")
    with open_dataset(tmp_path / "data" / subdirectory) as (dataset, predefined):
        assert dataset.build_split(predefined, 0).names.tolist() == [
            "val",
            "train",
            "test",
        ] and dataset.classes.codes == [
            3,
            4,
        ]


def test_train_image_and_test_image_are_split_maps(tmp_path):
    labels, rows = make_stripe_labels(codes=(1, 2, 3)), np.arange(32)[:, None]
    savemat(tmp_path / "data_HS_LR.mat", {"data_HS_LR": make_class_cube(labels)})
    savemat(tmp_path / "TrainImage.mat", {"TrainImage": labels * (rows < 10)})
    savemat(tmp_path / "TestImage.mat", {"TestImage": labels * (rows > 27)})
    with open_dataset(tmp_path / "data_HS_LR.mat", split=tmp_path / "TrainImage.mat") as (pixels, predefined):
        assert Counter(pixels.build_split(predefined, 0).names) == {"train": 10 * 48, "test": 4 * 48}


def make_box(west, south, east, north):
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def test_distant_polygons_are_not_projected(tmp_path):
    distant = [(make_box(x, y, x + 0.1, y + 0.1), {"class": 3}) for x, y in [(103.8, 1.3), (-74.1, 4.6)]]
    scene = write_image(tmp_path / "scene.tif")
    labels = write_geojson(tmp_path / "sites.geojson", [(make_square(0, 0), {"class": 1}), *distant])
    assert count_labels(scene, labels=labels) == {(1, "1"): 64}
    continent = write_geojson(tmp_path / "continent.geojson", [(make_box(-20, 0, 105, 70), {"class": 1})])
    assert count_labels(scene, labels=continent) == {(1, "1"): 32 * 32}


@pytest.mark.parametrize("image_west", [199.0, -161.0])
@pytest.mark.parametrize("polygon_west", [199.0, -161.0])
def test_longitudes_are_wrapped(tmp_path, image_west, polygon_west):
    scene = write_image(tmp_path / "scene.tif", crs="EPSG:4326", transform=from_origin(image_west, 20, 0.001, 0.001))
    box = make_box(polygon_west, 19.99, polygon_west + 0.005, 20)
    assert count_labels(scene, labels=write_geojson(tmp_path / "a.geojson", [(box, {"class": 1})])) == {(1, "1"): 50}


def test_polygons_on_both_sides_of_the_antimeridian(tmp_path):
    (x,), (y,) = transform("EPSG:4326", "EPSG:32760", [180], [-17])
    scene = write_image(tmp_path / "scene.tif", crs="EPSG:32760", west=x - 160, north=y + 160)
    boxes = [
        (179.999, -17.001, 179.9995, -17),
        (-179.9995, -17.001, -179.999, -17),
        (179.9995, -17, -179.9995, -16.999),
    ]
    labels = write_geojson(
        tmp_path / "a.geojson", [(make_box(*box), {"class": code}) for code, box in enumerate(boxes)]
    )
    assert [*count_labels(scene, labels=labels).values()] == pytest.approx([59, 59, 118], rel=0.15)


@pytest.mark.parametrize("directory", ["images", "labels"])
def test_one_unreadable_file_in_a_hundred_is_skipped(tmp_path, caplog, directory):
    image, mask = write_image(tmp_path / "a.tif", 4, 4), write_raster(tmp_path / "b.tif", np.eye(4, dtype=np.uint8))
    for name, path in (("images", image), ("labels", mask)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(100):
            (tmp_path / f"data/{name}/{index}.tif").write_bytes(path.read_bytes())
    (split := tmp_path / "split.csv").write_text("name,split\n1.tif,test\n")
    os.truncate(tmp_path / f"data/{directory}/0.tif", 100)
    with open_dataset(tmp_path / "data", split=split) as (dataset, _):
        assert (len(dataset.chips), dataset.skipped_count) == (99, 1)
    assert f"Skipped: data/{directory}/0.tif" in caplog.text
    os.truncate(tmp_path / f"data/{directory}/1.tif", 100)
    with pytest.raises(UserError, match="2 of 100 images cannot be used"):
        count_labels(tmp_path / "data", split=split)


def test_name_index_uses_as_many_directories_as_needed():
    index = NameIndex(["set/train/a/image.tif", "set/test/a/image.tif", "set/test/b/image.tif", "set/c.tif"])
    names = ["old/train/a/image", "test/a/image.tif", "b/image", "./c", "elsewhere/c", "d/image"]
    assert [index.find_index(name, "list") for name in names] == [0, 1, 2, 3, 3, None]
    with pytest.raises(UserError, match="matches 2 images"):
        index.find_index("a/image", "list")


def test_mistyped_model_name_is_rejected_before_reading(run_cli, tmp_path):
    for index in range(2):
        os.truncate(write_image(tmp_path / f"data/{index}/a.tif", west=WEST + 1000 * index), 100)
    arguments = ["--data", tmp_path / "data", "--out", tmp_path / "run"]
    for command in (["finetune", "--init"], ["probe"]):
        assert "no model 'vit_nanno'" in run_cli.run_expecting_error(
            *command, "random", "--model.name", "vit_nanno", *arguments
        )
        assert "Unknown model" in run_cli.run_expecting_error(*command, "timm:vit_tinny_patch16_224", *arguments)


def test_input_specification_has_the_level_and_every_pixel_size(tmp_path):
    for index, metres in enumerate([10, 30, 10]):
        write_image(tmp_path / f"data/{index % 2}/{index}.tif", metres=metres, west=WEST + 2000 * index)
    with open_dataset(tmp_path / "data", level="L2A") as (dataset, _):
        spec = dataset.compute_input_spec(np.array([0]))
    assert (spec.levels, spec.pixel_size, spec.pixel_sizes) == (["L2A"], 10, [[10, 10], [30, 30]])


def test_invalid_options_are_rejected_before_reading(run_cli, pretrained_run, segmenter_directory, tmp_path):
    for index in range(2):
        os.truncate(write_image(tmp_path / f"data/{index}/a.tif", west=WEST + 1000 * index), 100)
    arguments = ["--data", tmp_path / "data", "--out", tmp_path / "run"]
    for command in (["finetune", "--init"], ["probe"]):
        assert "has vit_nano" in run_cli.run_expecting_error(
            *command, pretrained_run, "--model.name", "vit_tiny", *arguments
        )
        assert "has 8" in run_cli.run_expecting_error(*command, pretrained_run, "--model.patch-size", 4, *arguments)
    training = ["finetune", *arguments, "--init"]
    assert "another size" in run_cli.run_expecting_error(
        *training, "timm:vit_tiny_patch16_224", "--model.name", "vit_base"
    )
    training += ["random", "--distil.teacher"]
    assert "no model directory" in run_cli.run_expecting_error(*training, tmp_path / "missing")
    assert "encoder without classes" in run_cli.run_expecting_error(*training, pretrained_run)
    assert "is for segment, but the data is for classify" in run_cli.run_expecting_error(
        *training, segmenter_directory / "run"
    )
    write_image(tmp_path / "run/other.tif")
    assert "is not empty" in run_cli.run_expecting_error(*training[:-1])


def test_polygon_attributes_that_are_not_utf8_are_rejected(tmp_path):
    labels = write_geojson(tmp_path / "fields.geojson", [(make_square(0, 0), {"class": "name"})])
    labels.write_bytes(labels.read_bytes().replace(b"name", "forêt".encode("latin-1")))
    with pytest.raises(UserError, match=r"fields\.geojson has a path or attributes that are not UTF-8"):
        count_labels(write_image(tmp_path / "scene.tif"), labels=labels)
