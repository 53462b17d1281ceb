"""`bimim suggest` and `bimim search`."""

from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio.warp import transform
from scipy.spatial.distance import cdist, pdist

import bimim
from bimim.bands import DEFAULT_BANDS
from finetune.data.vector_labels import VectorFile, read_class_codes
from finetune.labelling.locations import thin_locations
from finetune.labelling.selection import select_samples
from helpers.imagery import (
    NORTH,
    WEST,
    make_class_image,
    make_stripe_labels,
    read_csv,
    read_raster,
    write_raster,
    write_shapes,
)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_pixels(rows):
    """Return the row and column (N, 2) of each result on the grid of the test imagery."""
    x, y = transform(
        "EPSG:4326", "EPSG:32633", *([float(row[axis]) for row in rows] for axis in ("longitude", "latitude"))
    )
    return np.transpose([NORTH - np.array(y), np.array(x) - WEST]) / 10


def write_example_points(*pixels, header="lon,lat"):
    rows, columns = np.transpose(pixels)
    coordinates = zip(*transform("EPSG:32633", "EPSG:4326", WEST + 10 * columns, NORTH - 10 * rows), strict=True)
    Path("like.csv").write_text("\n".join([header, *(f"{x},{y}" for x, y in coordinates)]))


def test_selection_takes_one_uncertain_sample_from_each_cluster():
    features, margins = np.repeat([[0.0], [5], [10], [50]], [12, 4, 4, 500], 0), np.linspace(0, 1, 520)
    margins[20:30], features[20:30] = 0.03, 10
    assert sorted(features[select_samples(margins, features, 3, 0), 0]) == [0, 5, 10]


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 3))
def test_selection_is_distinct_even_if_features_repeat(sample_count, count, value_count):
    margins, features = np.linspace(1, 0, sample_count), np.arange(sample_count)[:, None] % value_count
    assert len({*select_samples(margins, features.astype(float), count, 0)}) == min(count, sample_count)


def test_spacing_applies_across_the_antimeridian():
    coordinates = np.array([[179.9999, 0], [-179.9999, 0], [-179.99, 0], [10, 0], [20, 0], [30, 0]])
    assert thin_locations(coordinates, 100, 3, np.array([[10, 0.0001]])).tolist() == [0, 2, 4]


def test_suggestions_are_where_classes_mix_and_not_on_sharp_edges(run_cli, segmenter_directory):
    values = make_class_image(make_stripe_labels(0, 96, 96)).astype(np.float32)
    first, second = (make_class_image(np.full((96, 96), code))[:, 60:] for code in (3, 11))
    values[:, 60:], values[:, 60:, :20] = (
        first + np.linspace(0.3, 0.7, 36)[:, None] * (second - first.astype(float)),
        np.nan,
    )
    write_raster("scene.tif", values, DEFAULT_BANDS)
    run_cli("suggest", segmenter_directory / "run", "scene.tif", "--count", 3, "--out", "next.csv")
    pixels = get_pixels(rows := read_csv("next.csv"))
    assert len(rows) == 3 and (pixels > [60, 20]).all() and pdist(pixels).min() > 5
    assert {row["predicted"] for row in rows} <= {"water", "<script>", "'=1+1"} and not any(
        row["class"] for row in rows
    )
    np.testing.assert_array_equal(
        get_pixels(bimim.suggest_labels(segmenter_directory / "run", "scene.tif", count=3)), pixels
    )
    assert "--overwrite" in run_cli.run_expecting_error(
        "suggest", segmenter_directory / "run", "scene.tif", "--out", "next.csv"
    )


def test_chips_are_suggested_at_their_centres(classifier_directory, pretrained_run):
    rows = bimim.suggest_labels(classifier_directory / "run", classifier_directory / "data", count=4, windows=10)
    assert len({row["scene"] for row in rows}) == 4
    np.testing.assert_allclose(get_pixels(rows) % 100, 16, atol=0.01)
    with pytest.raises(bimim.UserError, match="encoder without classes"):
        bimim.suggest_labels(pretrained_run, classifier_directory / "data")


@pytest.mark.parametrize("recipe", ["segment", "pixel"])
def test_labelled_suggestions_train_again_in_one_command(run_cli, pretrained_run, recipe):
    labels = make_stripe_labels(0, 120, 150)
    write_raster("scene.tif", make_class_image(labels), DEFAULT_BANDS)
    write_shapes(Path("fields.gpkg"), "EPSG:3857")
    options = {"init": pretrained_run, "image_size": 32} if recipe == "segment" else {"window": 3, "shots": 20}
    bimim.finetune_model("scene.tif", "first", labels="fields.gpkg", config=recipe, steps=2, cache="chips", **options)
    rows = bimim.suggest_labels("first", "scene.tif", out="next.gpkg", count=6, labels="fields.gpkg")
    pixels = get_pixels(rows)
    assert not ((pixels[:, 0] > 40) & (pixels[:, 0] < 110) & ((pixels[:, 1] - 10) % 50 < 30)).any()
    metadata, _, shapes, (codes, names, *columns) = pyogrio.raw.read("next.gpkg")
    assert shapely.get_dimensions(shapely.from_wkb(shapes)).tolist() == [2] * 3 + [0] * 7
    assert np.isnan(codes[4:]).all() and names.tolist() == ["water", "crop", "town", "water", *[None] * 6]
    codes[4:], names[4:] = 50, "new"
    arguments = shapes, [codes, names, *columns], metadata["fields"]
    pyogrio.raw.write("next.gpkg", *arguments, layer="suggestions", crs=metadata["crs"], geometry_type="Unknown")
    run_cli("finetune", "--config", "first/config.yaml", "--labels", "next.gpkg", "--out", "second")
    assert bimim.from_pretrained("second").config.classes == ["water", "crop", "town", "new"]


def test_copy_of_table_keeps_its_label_column_and_splits(segmenter_directory):
    write_raster("scene.tif", make_class_image(make_stripe_labels()), DEFAULT_BANDS)
    Path("points.csv").write_text("fid,lon,lat,cover,split\n1,15.001,45.152,007,train\n2,15.002,45.152,reed,test\n")
    bimim.suggest_labels(segmenter_directory / "run", "scene.tif", out="next.gpkg", count=1, labels="points.csv")
    file = VectorFile(Path("next.gpkg"), None)
    assert file.attributes["split"] == ["train", "test", "train"]
    assert [*read_class_codes(file, None, None, True)[1].values()] == ["007", "reed"]


def test_search_finds_other_instances_in_every_scene(run_cli):
    for name, west, corners in (("a", 0, [(16, 16), (72, 48)]), ("b", 100, [(40, 64)])):
        codes = make_stripe_labels(0, 96, 96, (3, 11, 3))
        for top, left in corners:
            codes[top : top + 16, left : left + 16] = 40
        write_raster(f"scenes/{name}.tif", make_class_image(codes), DEFAULT_BANDS, west=WEST + 10 * west)
    write_example_points((24, 24))
    run_cli("search", "bimim-tiny-s2", "scenes", "--like", "like.csv", "--count", 4, "--out", "similar.csv")
    rows = read_csv("similar.csv")
    assert cdist([(80, 56), (48, 172)], get_pixels(rows[:2]), "chebyshev").min(1).max() < 8
    assert (np.diff([float(row["similarity"]) for row in rows]) <= 0).all() and len(rows) == 4


def test_search_writes_raster_and_rejects_points_without_imagery(run_cli, pretrained_run):
    values = make_class_image(make_stripe_labels(0, 64, 90)).astype(np.float32)
    values[:, 48:, :16] = np.nan
    write_raster("scene.tif", values, DEFAULT_BANDS)
    write_example_points((40, 80))
    rows = bimim.search_similar(pretrained_run, "scene.tif", out="similar.tif", like="like.csv", spacing=100)
    similarity = read_raster("similar.tif")[0]
    assert get_pixels(rows)[0, 1] > 60 and np.isnan(similarity[-1, 0]) and 0.8 < np.nanmax(similarity) < 1.001
    arguments = ["search", pretrained_run, "scene.tif", "--like", "like.csv"]
    write_example_points((40, 80), (60, 5), (40, 500))
    assert "line 3, line 4. Correct" in run_cli.run_expecting_error(*arguments)
    write_example_points((40, 80), header="lat,lon")
    assert "swapped" in run_cli.run_expecting_error(*arguments)
