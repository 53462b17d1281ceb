"""The confidence, novelty and polygons that `predict` writes."""

from dataclasses import replace

import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from rasterio.features import rasterize
from scipy import ndimage

import bimim
from bimim.bands import DEFAULT_BANDS
from finetune.inference import polygons
from finetune.inference.scene_predictor import ScenePredictor
from finetune.inference.writers import RasterLayout, open_cog_writer
from helpers.imagery import NORTH, WEST, make_class_image, make_stripe_labels, read_csv, read_raster, write_raster
from shards.reading.grid import Grid

TRANSFORM = Affine(10, 0, WEST, 0, -10, NORTH)


def read_polygons(path):
    metadata, _, geometries, columns = pyogrio.raw.read(path)
    return shapely.from_wkb(geometries), dict(zip(metadata["fields"], columns, strict=True))


def rasterize_polygons(path, shape, transform=TRANSFORM):
    shapes, columns = read_polygons(path)
    assert shapely.is_valid(shapes).all()
    pairs = [*zip(shapes, columns["code"], strict=True)]
    return rasterize(pairs, shape, 255, transform=transform, dtype="uint8") if pairs else np.full(shape, 255)


def write_class_map(path, codes, crs="EPSG:32633", transform=TRANSFORM):
    grid, layout = Grid(crs, transform, *codes.shape), RasterLayout.from_classes([0, 1, 2], ["a", "007", "=1+1"])
    with open_cog_writer(path, grid, layout, {}) as write_rows:
        write_rows(0, codes[None].astype(np.uint8))
    return path


def test_confidence_is_probability_of_mapped_class_and_novelty_marks_unseen_spectra(segmenter_directory):
    values = make_class_image(make_stripe_labels(0, 70, 48)).astype(np.float32)
    values[:, 40:50, 5:20], values[:, :3, :3] = 9000, np.nan
    _, probabilities, confidence, novelty = bimim.predict_map(
        segmenter_directory / "run", values, DEFAULT_BANDS, probabilities=True, confidence=True, novelty=True
    )
    np.testing.assert_allclose(confidence, probabilities.max(0), atol=0.011)
    assert (novelty[40:50, 5:20] == 1).all() and (novelty[:3, :3] == 255).all()
    assert (novelty == 1).sum() < 150 + 0.05 * novelty.size


def test_novel_chips_are_marked_in_tables_and_maps(run_cli, classifier_directory, tmp_path):
    known = make_class_image(np.zeros((32, 32)), 3)
    for name, values in {
        "chips/known": known,
        "chips/novel": known[::-1],
        "scene": np.dstack([known, known[::-1]]),
    }.items():
        write_raster(tmp_path / f"{name}.tif", values, DEFAULT_BANDS)
    for source, out in (("chips", "chips.csv"), ("scene.tif", "map.tif")):
        run_cli("predict", classifier_directory / "run", tmp_path / source, "--novelty", "--out", tmp_path / out)
    assert [row["novel"] for row in read_csv(tmp_path / "chips.csv")] == ["0", "1"]
    assert read_raster(tmp_path / "map_novelty.tif").tolist() == [[[0, 1]]]


def test_model_of_earlier_release_has_confidence_but_no_novelty(segmenter_directory):
    model, values = bimim.from_pretrained(segmenter_directory / "run"), make_class_image(make_stripe_labels())
    model.domain, model.config = None, replace(model.config, temperature=None, reference_count=None)
    assert bimim.predict_map(model, values, DEFAULT_BANDS, confidence=True)[1].min() > 1 / 3
    with pytest.raises(bimim.UserError, match="--novelty"):
        bimim.predict_map(model, values, DEFAULT_BANDS, novelty=True)


def test_polygons_equal_map_and_another_minimum_area_reuses_it(run_cli, segmenter_directory, tmp_path, monkeypatch):
    scene = write_raster(tmp_path / "scene.tif", make_class_image(make_stripe_labels()), DEFAULT_BANDS)
    arguments = [
        "predict",
        segmenter_directory / "run",
        scene,
        "--quick-look",
        "false",
        "--out",
        tmp_path / "scene.gpkg",
    ]
    run_cli(*arguments)
    codes = read_raster(tmp_path / "scene_classes.tif")[0]
    np.testing.assert_array_equal(rasterize_polygons(tmp_path / "scene.gpkg", codes.shape), codes)
    assert {*read_polygons(tmp_path / "scene.gpkg")[1]["class"]} == {"water", "<script>", "=1+1"}
    assert "--overwrite" in run_cli.run_expecting_error(*arguments)
    monkeypatch.setattr(ScenePredictor, "_write_map", lambda *_: pytest.fail("ran the model again"))
    run_cli(*arguments, "--min-area", 5, "--overwrite")
    assert shapely.area(read_polygons(tmp_path / "scene.gpkg")[0]).min() >= 50_000


def test_polygon_requests_are_checked_before_the_model_runs(run_cli, segmenter_directory, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_class_image(make_stripe_labels()), DEFAULT_BANDS, crs=None)
    arguments = ["predict", segmenter_directory / "run", scene, "--out"]
    assert "no CRS" in run_cli.run_expecting_error(*arguments, tmp_path / "map.gpkg")
    assert ".gpkg" in run_cli.run_expecting_error(*arguments, tmp_path / "map.tif", "--min-area", 1)
    assert [*tmp_path.iterdir()] == [scene]


@settings(max_examples=12, phases=[Phase.generate])
@given(st.integers(0, 1000), st.integers(1, 14), st.sampled_from([0, 0, 4, 9, 1000]))
def test_polygons_partition_map_whatever_the_strips(tmp_path_factory, seed, strip_height, min_pixels):
    directory, generator = tmp_path_factory.mktemp("polygons"), np.random.default_rng(seed)
    codes = generator.choice([0, 1, 2, 255], (13, 11), p=[0.55, 0.2, 0.1, 0.15])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polygons, "STRIP_PIXELS", 11 * strip_height)
        polygons.write_polygons(write_class_map(directory / "map.tif", codes), directory / "map.gpkg", min_pixels / 100)
    actual, shapes = rasterize_polygons(directory / "map.gpkg", codes.shape), read_polygons(directory / "map.gpkg")[0]
    assert len(shapes) == sum(ndimage.label(actual == code)[1] for code in range(3))
    assert shapely.area(shapes).sum() == 100 * (actual != 255).sum() and (actual[codes == 255] == 255).all()
    assert (shapely.area(shapes) >= 100 * min_pixels).all()
    for code in range(3):  # a region that is large enough keeps its class
        regions = ndimage.label(codes == code)[0]
        assert (actual[(regions > 0) & (np.bincount(regions.ravel())[regions] >= min_pixels)] == code).all()


def test_noise_is_merged_without_leaving_holes(tmp_path):
    codes = np.random.default_rng(0).integers(3, size=(60, 60))
    polygons.write_polygons(write_class_map(tmp_path / "map.tif", codes), tmp_path / "map.gpkg", 2)
    areas = shapely.area(read_polygons(tmp_path / "map.gpkg")[0])
    assert areas.min() >= 20_000 and areas.sum() == 100 * codes.size


def test_polygon_hectares_equal_those_of_area_command_in_degrees(tmp_path):
    codes, transform = make_stripe_labels(codes=(0, 1, 2)), Affine(0.01, 0, 10, 0, -0.01, 60)
    path = write_class_map(tmp_path / "map.tif", codes, "EPSG:4326", transform)
    polygons.write_polygons(path, tmp_path / "map.gpkg")
    columns, rows = read_polygons(tmp_path / "map.gpkg")[1], bimim.estimate_area(path)
    np.testing.assert_allclose(
        np.bincount(columns["code"], columns["area_ha"]), [row["mapped_ha"] for row in rows], 1e-4
    )
    assert sorted(columns["class"]) == ["007", "=1+1", "a"]
