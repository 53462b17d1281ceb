"""No ground pixel, polygon or group lies in two splits."""

from itertools import combinations

import numpy as np
import pytest
import shapely
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.warp import transform

from bimim.errors import UserError
from finetune.data.footprints import ChipLinks, Footprint, FootprintIndex
from finetune.data.records import DataOptions
from finetune.data.splits import draw_split
from helpers.imagery import NORTH, WEST, write_raster
from helpers.label_data import (
    make_square,
    open_dataset,
    write_csv,
    write_geojson,
    write_image,
    write_images,
    write_squares,
)

# A longitude and a latitude on a boundary between UTM zones, and the CRSs that scenes there may have.
SITES = [
    (12.0, 48.0, ["EPSG:32632", "EPSG:32633", "EPSG:3857"]),
    (180.0, -17.0, ["EPSG:32760", "EPSG:32701"]),
    (-54.0, 0.0, ["EPSG:32621", "EPSG:32722"]),
]


def generate_footprints(generator, site, location_count, extent):
    """Generate 1 to 3 dates at each location, in any of the site's CRSs, with random shifts, sizes and rotations."""
    longitude, latitude, crs_names = site
    footprints = []
    for offset in generator.uniform(-extent, extent, (location_count, 2)):
        for crs in generator.choice(crs_names, generator.integers(1, 4)).tolist():
            (x,), (y,) = transform("EPSG:4326", crs, [longitude + offset[0]], [latitude + offset[1]])
            rotation, pixel_size = generator.choice([0, 0, 30]), generator.choice([10, 20])
            affine = Affine.translation(x + generator.uniform(0, 50), y) @ Affine.rotation(rotation)
            shape = tuple(generator.integers(4, 24, 2).tolist())
            footprints.append(Footprint(crs, (affine @ Affine.scale(pixel_size, -pixel_size))[:6], shape))
    return footprints


def has_shared_pixel(footprint, other):
    """Whether the centre of a pixel of `footprint` falls on a pixel of `other`."""
    rows, columns = np.indices(footprint.shape).reshape(2, -1) + 0.5
    x, y = transform(footprint.frame, other.frame, *Affine(*footprint.transform) @ (columns, rows))
    columns, rows = ~Affine(*other.transform) @ (np.array(x), np.array(y))
    return ((columns > 0) & (columns < other.shape[1]) & (rows > 0) & (rows < other.shape[0])).any()


def assert_disjoint_footprints(footprints, splits):
    for first, second in combinations(np.flatnonzero(splits != "unused"), 2):
        if splits[first] != splits[second]:
            assert not has_shared_pixel(footprints[first], footprints[second])


@settings(max_examples=25)
@given(
    st.integers(0, 10_000),
    st.sampled_from(SITES),
    st.sampled_from([0.003, 0.01, 0.05]),
    st.sampled_from([{}, {"shots": 2}, {"fraction": 0.3}]),
    st.booleans(),
)
def test_no_ground_pixel_or_group_lies_in_two_splits(seed, site, extent, subset, needs_validation):
    generator = np.random.default_rng(seed)
    footprints = generate_footprints(generator, site, 12, extent)
    groups = generator.integers(0, 60, len(footprints))
    counts = np.eye(2, dtype=int)[generator.integers(0, 2, len(footprints))]
    links = ChipLinks.from_footprints(footprints, groups[:, None].tolist())
    split = draw_split(
        links, counts, np.full(len(counts), "train", object), DataOptions(**subset), seed, needs_validation
    )
    assert len(split["train"]) and (len(split.evaluation_indices) or split.failure)
    assert split.failure is None or extent < 0.05 or needs_validation
    assert_disjoint_footprints(footprints, split.names)
    assert all(len({*split.names[groups == group]} - {"unused"}) <= 1 for group in groups)


def test_overlaps_equal_those_of_a_geometry_library():
    footprints = generate_footprints(np.random.default_rng(0), (12.0, 48.0, ["EPSG:32633"]), 60, 0.01)
    footprints.append(footprints[0]._replace(shape=(100, 70)))
    outlines = []
    for footprint in footprints:
        a, b, c, d, e, f = footprint.transform
        outline = shapely.box(0.1, 0.1, footprint.shape[1] - 0.1, footprint.shape[0] - 0.1)
        outlines.append(shapely.affinity.affine_transform(outline, [a, b, d, e, c, f]))
    expected = {(i, j) for i, j in combinations(range(len(outlines)), 2) if outlines[i].intersects(outlines[j])}
    assert {tuple(sorted(pair)) for pair in FootprintIndex(footprints).find_overlaps().tolist()} == expected


@pytest.mark.parametrize(("frame", "size"), [("EPSG:32633", 10), ("EPSG:4326", 1e-4), ("pixels of a.tif", 1)])
def test_adjacent_footprints_do_not_overlap(frame, size):
    corners = [(0, 0), (32, 0), (16, 32), (63, 31)]
    footprints = [Footprint(frame, (size, 0, 20 + x * size, 0, -size, 60 - y * size), (32, 32)) for x, y in corners]
    assert FootprintIndex(footprints).find_overlaps().tolist() == [[1, 3]]


@pytest.mark.parametrize(("date_count", "shift"), [(3, 0), (10, 0), (10, 10)])
def test_dates_of_one_area_are_split_by_area(tmp_path, date_count, shift):
    for date in range(date_count):
        write_image(tmp_path / f"dates/{date}.tif", 64, 64, west=WEST + shift * date)
    options = {"labels": write_raster(tmp_path / "mask.tif", np.indices((64, 80)).sum(0).astype(np.uint8) % 2)}
    with open_dataset(tmp_path / "dates", **options) as (dataset, predefined):
        split = dataset.build_split(predefined, 0)
        dataset.check_trainable(split)
        dataset.save_split(split, tmp_path / "split.csv")
        pixels_by_split = {"train": np.zeros((64, 80), bool), "val": np.zeros((64, 80), bool)}
        for name, pixels in pixels_by_split.items():
            for chip in (dataset.chips[index] for index in split[name]):
                top, left = chip.corner[0], round(chip.footprint.transform[2] - WEST) // 10
                pixels[top : top + chip.shape[0], left : left + chip.shape[1]] = True
        assert not (pixels_by_split["train"] & pixels_by_split["val"]).any() and len(split["train"]) > len(
            split.evaluation_indices
        )
    with open_dataset(tmp_path / "dates", split=tmp_path / "split.csv", **options) as (dataset, predefined):
        assert dataset.build_split(predefined, 1).names.tolist() == split.names.tolist()


@pytest.mark.parametrize(("task", "options"), [("segment", {}), ("segment", {"shots": 1}), ("pixel", {"shots": 20})])
@pytest.mark.parametrize("size", [10, 24])
def test_no_polygon_lies_in_two_splits(tmp_path, task, options, size):
    corners = [(row, column) for row in range(3, 100, 25) for column in range(3, 100, 25)]
    polygon_ids = np.full((128, 128), -1)
    for index, (row, column) in enumerate(corners):
        polygon_ids[row : row + size, column : column + size] = index
    features = [(make_square(*corner, size), {"class": index % 3}) for index, corner in enumerate(corners)]
    labels = write_geojson(tmp_path / "fields.geojson", features)
    with open_dataset(write_image(tmp_path / "scene.tif", 128, 128), task, labels=labels, **options) as (dataset, _):
        split = dataset.build_split(None, 0)
        dataset.check_trainable(split)
        if task == "pixel":
            ids = [polygon_ids[*dataset.positions[indices].T] for indices in (split["train"], split.evaluation_indices)]
        else:
            windows = [
                np.s_[top : top + height, left : left + width]
                for (top, left), (height, width) in ((chip.corner, chip.shape) for chip in dataset.chips)
            ]
            ids = [
                np.concatenate([polygon_ids[windows[index]].ravel() for index in indices])
                for indices in (split["train"], split.evaluation_indices)
            ]
        assert {*np.intersect1d(*ids)} <= {-1}


def test_impossible_split_stops_unless_overlap_is_allowed(tmp_path):
    for index in range(10):
        write_image(tmp_path / f"data/class{index % 2}/{index}.tif", 8, 8)
    with open_dataset(tmp_path / "data") as (dataset, _), pytest.raises(UserError, match="10 chips form 1 group"):
        dataset.check_trainable(dataset.build_split(None, 0))
    with open_dataset(tmp_path / "data", allow_overlap=True) as (dataset, _):
        split = dataset.build_split(None, 0)
        assert (len(split.evaluation_indices), split.overlap_percent) == (2, 100)


def write_split_table(directory, splits, groups=None):
    rows = zip(
        write_images(directory, len(splits)), "ab" * len(splits), splits, groups or [""] * len(splits), strict=False
    )
    return write_csv(directory / "labels.csv", ["path", "label", "split", "group"], rows)


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (["", "", "test", "test"], ["train", "train", "test", "test"]),
        (["", "", "val", "test"], ["train", "train", "val", "test"]),
        (["train", "train", "", "test"], ["train", "train", "unused", "test"]),
        (["train", "train", "unused", "unused"], ["train", "train", "unused", "unused"]),
        (["test"] * 4, ["test"] * 4),
    ],
)
def test_incomplete_split_column_is_honoured(tmp_path, splits, expected):
    with open_dataset(write_split_table(tmp_path, splits)) as (dataset, predefined):
        assert dataset.build_split(predefined, 0).names.tolist() == expected


def test_rows_marked_test_do_not_train_beside_validation_data(tmp_path):
    write_image(tmp_path / "check/a/0.tif", north=NORTH + 5000)
    table = write_split_table(tmp_path / "data", ["train", "train", "test"])
    with open_dataset(table, val_data=tmp_path / "check") as (dataset, predefined):
        assert dataset.build_split(predefined, 0).names.tolist() == ["train", "train", "unused", "val"]


def test_predefined_split_that_divides_a_group_is_rejected(tmp_path):
    table = write_split_table(tmp_path, ["train", "train", "test", "test"], ["x", "y", "x", "z"])
    with open_dataset(table) as (dataset, predefined), pytest.raises(UserError, match="such as 2.tif.*--allow-overlap"):
        dataset.build_split(predefined, 0)
    with open_dataset(table, allow_overlap=True) as (dataset, predefined):
        assert dataset.build_split(predefined, 0).overlap_percent == 50


def test_shots_leave_whole_groups_for_testing(tmp_path):
    groups = [f"site{index // 8}" for index in range(24)]
    with open_dataset(write_split_table(tmp_path, [""] * 24, groups), shots=4) as (dataset, predefined):
        split = dataset.build_split(predefined, 0)
        assert dataset.counts[split["train"]].sum(0).tolist() == [4, 4] and len(split["test"]) == 16
        assert len({*dataset.get_group_ids()[split["train"]]}) == 1


def test_split_attribute_of_polygons_is_honoured(tmp_path):
    splits = ["train", "train", "train", "test", "unused"]
    rows = [{"class": "ab"[index % 2], "split": name} for index, name in enumerate(splits)]
    scene, labels = write_image(tmp_path / "scene.tif"), write_squares(tmp_path / "fields.geojson", rows)
    with open_dataset(scene, labels=labels) as (dataset, predefined):
        split = dataset.build_split(predefined, 0)
        assert [dataset.counts[split[name]].sum(0).tolist() for name in ("train", "test")] == [[128, 64], [0, 64]]


def test_pixels_are_not_scattered_over_several_dates(tmp_path):
    for date in range(2):
        write_image(tmp_path / f"dates/{date}.tif", 64, 64)
    labels = write_raster(tmp_path / "mask.tif", np.indices((64, 64)).sum(0).astype(np.uint8) % 2)
    with open_dataset(tmp_path / "dates", "pixel", labels=labels, fraction=0.1) as (pixels, _):
        split = pixels.build_split(None, 0)
        trained, evaluated = (
            {*map(tuple, pixels.positions[indices])} for indices in (split["train"], split.evaluation_indices)
        )
        assert trained and evaluated and not trained & evaluated
