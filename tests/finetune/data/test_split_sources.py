"""Splits follow every kind of georeferencing, polygon groups, and the layout of the data."""

import numpy as np
import pytest
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.warp import transform

from helpers.imagery import NORTH, WEST
from helpers.label_data import (
    make_square,
    open_dataset,
    write_csv,
    write_geojson,
    write_image,
    write_images,
    write_squares,
)


def draw_split(data, **options):
    with open_dataset(data, **options) as (dataset, predefined):
        split = dataset.build_split(predefined, 0)
        return {dataset.get_sample_name(index): split_name for index, split_name in enumerate(split.names)}


def build_georeferencing(kind, west):
    """Locate an image of 8 x 8 pixels of 10 m, in UTM zone 60, whose western edge is at `west`."""
    rows, columns = np.array([(0, 0, 8, 8), (0, 8, 0, 8)])
    longitudes, latitudes = transform("EPSG:32660", "EPSG:4326", west + 10 * columns, NORTH - 10 * rows)
    if kind == "control points":
        points = [*map(GroundControlPoint, rows, columns, longitudes, latitudes)]
        return {"gcps": points, "crs": "EPSG:4326", "transform": None}
    if kind == "rpcs":
        one, by_longitude, by_latitude = np.eye(3, 20)
        offsets = {"long_off": longitudes[0], "lat_off": latitudes[0], "samp_off": -0.5, "line_off": -0.5}
        scales = {"long_scale": 0.001, "lat_scale": 0.0007, "samp_scale": 8, "line_scale": 8, "height_scale": 1}
        numerators = {"samp_num_coeff": [*by_longitude], "line_num_coeff": [*-by_latitude]}
        rpcs = RPC(**offsets, **scales, **numerators, height_off=0, samp_den_coeff=[*one], line_den_coeff=[*one])
        return {"rpcs": rpcs, "crs": None, "transform": None}
    return {"crs": "EPSG:32660" if kind == "transform" else None, "west": west}


@pytest.mark.parametrize("kinds", [("transform", "control points", "rpcs"), ("no CRS", "no CRS")])
def test_overlap_is_found_with_any_georeferencing(tmp_path, kinds):
    antimeridian = transform("EPSG:4326", "EPSG:32660", [180], [45.114])[0][0]
    for location in range(3):
        for date, kind in enumerate(kinds):
            georeferencing = build_georeferencing(kind, antimeridian - 60 + 200 * location + 20 * date)
            write_image(tmp_path / f"data/{location}/{date}.tif", 8, 8, **georeferencing)
    with open_dataset(tmp_path / "data") as (dataset, _):
        assert dataset.links.group_ids.tolist() == np.arange(3).repeat(len(kinds)).tolist()


def test_blocks_of_a_scene_with_control_points_do_not_overlap(tmp_path):
    scene = write_image(tmp_path / "scene.tif", 64, 64, **build_georeferencing("control points", WEST))
    np.save(tmp_path / "labels.npy", np.arange(64 * 64).reshape(64, 64) % 2 + 1)
    with open_dataset(scene, "segment", labels=tmp_path / "labels.npy") as (dataset, _):
        assert dataset.links.group_ids.tolist() == [*range(16)]


@pytest.mark.parametrize(
    ("crs", "placeholder"),
    [("EPSG:4326", Affine(1, 0, 0, 0, -1, 8)), (None, Affine.scale(2)), (None, Affine.translation(64, 128))],
)
def test_placeholder_transform_links_no_images(tmp_path, crs, placeholder):
    for index in range(3):
        write_image(tmp_path / f"data/{index}/a.tif", 8, 8, crs=crs, transform=placeholder)
    with open_dataset(tmp_path / "data") as (dataset, _):
        assert dataset.links.group_ids.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("task", "attribute"), [("segment", "class"), ("regress", "height")])
def test_polygons_of_one_group_stay_in_one_split(tmp_path, task, attribute):
    features = [
        (
            make_square(32 * row + 4, 32 * column + 4),
            {"class": "ab"[row % 2], "height": 4 * row + column, "group": column},
        )
        for row in range(4)
        for column in range(4)
    ]
    labels, scene = write_geojson(tmp_path / "fields.geojson", features), write_image(tmp_path / "a.tif", 128, 128)
    splits = draw_split(scene, task=task, labels=labels, label_column=attribute)
    pairs = {(name.rpartition("_")[2], split_name) for name, split_name in splits.items()}
    assert sorted(split_name for _, split_name in pairs) == ["train", "train", "train", "val"]


def test_group_attribute_that_groups_classes_links_no_polygons(tmp_path):
    features = [(make_square(4, 32 * column + 4), {"class": "ab"[column % 2], "group": "crop"}) for column in range(4)]
    labels, scene = write_geojson(tmp_path / "fields.geojson", features), write_image(tmp_path / "a.tif", 32, 128)
    with open_dataset(scene, labels=labels) as (dataset, _):
        assert dataset.links.group_ids.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("layout", ["table", "labels option", "labels.csv"])
def test_split_directories_apply_to_a_label_table(tmp_path, layout):
    names = [f"{'test' if index < 4 else 'train'}/{index}.tif" for index in range(8)]
    for index, name in enumerate(names):
        write_image(tmp_path / "data" / name, 8, 8, west=WEST + 1000 * index)
    table_path = tmp_path / "data" / ("labels.csv" if layout == "labels.csv" else "table.csv")
    write_csv(table_path, ["path", "label"], [(name, "ab"[index % 2]) for index, name in enumerate(names)])
    options = {"labels": table_path} if layout == "labels option" else {}
    splits = draw_split(table_path if layout == "table" else tmp_path / "data", **options)
    assert [*splits.values()] == ["test"] * 4 + ["train"] * 4


def test_split_lists_below_the_data_apply_with_the_labels_option(tmp_path):
    names = write_images(tmp_path / "data", 8)
    labels = write_csv(tmp_path / "table.csv", ["path", "label"], zip(names, "abababab", strict=True))
    (tmp_path / "data/splits").mkdir()
    (tmp_path / "data/splits/train.txt").write_text("\n".join(names[:4]))
    (tmp_path / "data/splits/test.txt").write_text("\n".join(names[4:]))
    assert [*draw_split(tmp_path / "data", labels=labels).values()] == ["train"] * 4 + ["test"] * 4


@pytest.mark.parametrize("label_format", ["table", "polygons"])
def test_split_column_is_found_by_its_values(tmp_path, label_format):
    rows = [{"class": "ab"[index % 2], "Phase": "test" if index < 4 else "train"} for index in range(8)]
    if label_format == "table":
        cells = [(name, *row.values()) for name, row in zip(write_images(tmp_path / "data", 8), rows, strict=True)]
        data, options = write_csv(tmp_path / "data/table.csv", ["path", "class", "Phase"], cells), {}
    else:
        data, options = write_image(tmp_path / "a.tif"), {"labels": write_squares(tmp_path / "a.geojson", rows)}
    assert [*draw_split(data, **options).values()] == sorted(["test", "train"] * (4 if label_format == "table" else 1))


def test_split_file_matches_decomposed_accents(tmp_path):
    for index, name in enumerate(["a/fore\u0302t.tif", "a/x.tif", "b/y.tif"]):
        write_image(tmp_path / "data" / name, 8, 8, west=WEST + 1000 * index)
    split = write_csv(tmp_path / "split.csv", ["name", "split"], [("for\u00eat.tif", "test"), ("y.tif", "val")])
    assert [*draw_split(tmp_path / "data", split=split).values()] == ["test", "train", "val"]


def test_links_to_one_file_without_georeferencing_are_one_group(tmp_path):
    for name in "ab":
        path = write_image(tmp_path / f"data/{name}/0.tif", 8, 8, crs=None, transform=None)
        path.with_name("1.tif").symlink_to(path)
    with open_dataset(tmp_path / "data") as (dataset, _):
        assert dataset.links.group_ids.tolist() == [0, 0, 1, 1]
