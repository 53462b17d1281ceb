"""--aoi crops scenes to an area, and makes the pixels outside it nodata."""

import json

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.transform import from_origin
from rasterio.warp import transform

import bimim
from bimim.bands import DEFAULT_BANDS
from helpers.imagery import (
    NORTH,
    WEST,
    make_textured_image,
    read_csv,
    read_raster,
    read_shards,
    write_area,
    write_band_files,
    write_raster,
)
from helpers.servers import RangeFileHandler, serve_directory

TRIANGLE = shapely.Polygon([(10, 5), (50.2, 5), (10, 35.3)])


def compute_centres(image):
    rows, columns = np.mgrid[: image.values.shape[1], : image.values.shape[2]] + 0.5
    return image.transform @ (columns, rows)


@pytest.fixture
def scene_path(tmp_path):
    return write_raster(tmp_path / "scene.tif", make_textured_image(0, height=60), DEFAULT_BANDS)


@pytest.mark.parametrize(
    ("name", "crs"), [("a.gpkg", "EPSG:32633"), ("a.shp", "EPSG:3857"), ("a.geojson", "EPSG:4326")]
)
def test_polygon_selects_pixels_by_centre(tmp_path, name, crs):
    product = write_band_files(tmp_path / "product")
    full, image = (
        bimim.read_image(product),
        bimim.read_image(product, aoi=write_area(tmp_path / name, TRIANGLE, crs=crs)),
    )
    is_inside = shapely.contains_xy(TRIANGLE, *np.meshgrid(np.arange(10, 50) + 0.5, np.arange(5, 35) + 0.5))
    assert image.transform == from_origin(WEST + 100, NORTH - 50, 10, 10)
    np.testing.assert_array_equal(image.values, np.where(is_inside, full.values[:, 5:35, 10:50], np.nan))


@pytest.mark.parametrize(
    ("crs", "west", "north", "bounds"),
    [
        ("EPSG:32720", 700_000, 8_900_000, (-61.1745, -9.9495, -61.1715, -9.9470)),
        ("EPSG:32660", 833_700, 100_000, (179.9985, 0.8995, -179.9990, 0.9025)),
    ],
)
def test_bounds_select_pixels_by_longitude_and_latitude(run_cli, tmp_path, crs, west, north, bounds):
    path = write_raster(tmp_path / "a.tif", make_textured_image(0, height=70), DEFAULT_BANDS, 10, west, north, crs=crs)
    x, y = compute_centres(bimim.read_image(path))
    longitudes, latitudes = map(np.array, transform(crs, "EPSG:4326", x.ravel(), y.ravel()))
    is_inside = (longitudes - bounds[0]) % 360 < (bounds[2] - bounds[0]) % 360
    expected_count = np.count_nonzero(is_inside & (bounds[1] < latitudes) & (latitudes < bounds[3]))
    assert 500 < expected_count == bimim.read_image(path, aoi=bounds).valid[0].sum()
    for arguments in ([",".join(map(str, bounds))], bounds):
        metadata = json.loads(run_cli("inspect", "--aoi", *arguments, path, "--json"))
        assert round(metadata["valid_fraction"] * metadata["width"] * metadata["height"]) == expected_count


def test_area_around_whole_scene_changes_nothing(scene_path):
    actual = bimim.read_image(scene_path, aoi="-180,-90,180,90").values
    np.testing.assert_array_equal(actual, bimim.read_image(scene_path).values)


def test_photograph_without_nodata_value_is_masked(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.zeros((3, 40, 60), np.uint8), ["red", "green", "blue"])
    assert bimim.read_image(path).valid.all()
    assert 0.45 < bimim.read_image(path, aoi=write_area(tmp_path / "a.gpkg", TRIANGLE)).valid.mean() < 0.55


@pytest.mark.parametrize(
    ("aoi", "expected"),
    [
        ("45.1,15.0,45.2,15.1", "scene.tif covers 15.0000,45.1481,15.0076,45.1535"),
        ("15.1,45.1,15.0,45.2", "not in the order west, south, east, north"),
        ("500000,4999000,501000,5000000", "For projected coordinates"),
        ("15,45,16", "neither a file nor four numbers"),
        ("missing.gpkg", "neither a file nor four numbers"),
    ],
)
def test_invalid_area_is_rejected(run_cli, scene_path, aoi, expected):
    assert expected in run_cli.run_expecting_error("inspect", scene_path, "--aoi", aoi)


@pytest.mark.filterwarnings("ignore:Non closed ring")
@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        ({"type": "Polygon", "coordinates": [[(15, 45), (16, 45), (16, 46), (15, 46)]]}, "an unclosed ring"),
        ({"type": "Point", "coordinates": (15, 45)}, "has no polygons"),
    ],
)
def test_file_without_valid_polygon_is_rejected(run_cli, scene_path, tmp_path, geometry, expected):
    (tmp_path / "a.geojson").write_text(json.dumps(geometry))
    assert expected in run_cli.run_expecting_error("inspect", scene_path, "--aoi", tmp_path / "a.geojson")


def test_second_source_without_georeferencing_is_not_stretched_over_area(tmp_path, scene_path):
    np.save(tmp_path / "height.npy", np.ones((60, 60), np.float32))
    with pytest.raises(bimim.UserError, match="height.npy has no georeferencing"):
        bimim.read_image(
            scene_path, extra=tmp_path / "height.npy", aoi=write_area(tmp_path / "a.gpkg", shapely.box(0, 0, 30, 30))
        )


def test_shards_hold_only_area_and_detect_its_change(run_cli, tmp_path, scene_path):
    write_raster(tmp_path / "distant.tif", make_textured_image(1), DEFAULT_BANDS, west=WEST + 9000)
    area = write_area(tmp_path / "area.gpkg", shapely.box(8, 20, 40, 36))
    arguments = ["shard", scene_path, tmp_path / "distant.tif", "--aoi", area, "--chip", 16, "--out", tmp_path / "out"]
    run_cli(*arguments)
    corners = sorted(metadata["transform"][2::3] for _, metadata in read_shards(tmp_path / "out"))
    assert corners == [[WEST + 80, NORTH - 200], [WEST + 240, NORTH - 200]]
    write_area(area, shapely.box(0, 0, 32, 16))
    assert "other --aoi" in run_cli.run_expecting_error(*arguments)


def test_map_covers_only_area(run_cli, tmp_path, segmenter_directory):
    scene, area = segmenter_directory / "data/images/0.tif", write_area(tmp_path / "a.gpkg", shapely.box(4, 2, 44, 30))
    arguments = ["predict", segmenter_directory / "run", scene, "--aoi", area, "--out", tmp_path / "map.tif"]
    run_cli(*arguments)
    full_map = bimim.predict_map(segmenter_directory / "run", scene)
    assert (read_raster(tmp_path / "map.tif")[0] == full_map[2:30, 4:44]).mean() > 0.98
    write_area(area, TRIANGLE)
    assert "not from this job" in run_cli.run_expecting_error(*arguments)


def test_chips_in_area_are_classified_whole(run_cli, tmp_path, classifier_directory):
    area = write_area(tmp_path / "area.gpkg", shapely.box(30, 0, 110, 5))
    arguments = ["predict", classifier_directory / "run", classifier_directory / "data"]
    run_cli(*arguments, "--aoi", area, "--out", tmp_path / "part.csv")
    run_cli(*arguments, "--out", tmp_path / "all.csv")
    expected = [row for row in read_csv(tmp_path / "all.csv") if row["name"].endswith(("_0_0.tif", "_0_1.tif"))]
    assert read_csv(tmp_path / "part.csv") == expected


def test_evaluation_counts_only_labels_in_area(tmp_path, segmenter_directory):
    area = write_area(tmp_path / "area.gpkg", shapely.box(8, 0, 120, 20))
    result = bimim.evaluate_model(segmenter_directory / "run", segmenter_directory / "data", tmp_path / "out", aoi=area)
    assert np.sum(result.metrics["confusion"]) == (40 + 20) * 20


def test_one_percent_of_remote_tile_transfers_under_five_percent(tmp_path, segmenter_directory):
    """The area straddles nine of the 400 blocks."""
    pattern = make_textured_image(0, height=64) + np.random.default_rng(0).integers(0, 50, (10, 64, 64), np.uint16)
    options = {"tiled": True, "blockxsize": 64, "blockysize": 64}
    path = write_raster(tmp_path / "tile.tif", np.tile(pattern, (1, 20, 20)), DEFAULT_BANDS, **options)
    area = write_area(tmp_path / "area.gpkg", shapely.box(600, 600, 728, 728))
    with serve_directory(tmp_path, handler=RangeFileHandler) as server:
        bimim.predict_map(segmenter_directory / "run", f"{server.url}/tile.tif", out=tmp_path / "map.tif", aoi=area)
    with rasterio.open(tmp_path / "map.tif") as file:
        assert file.shape == (128, 128) and file.read_masks().all()
    assert server.sent_bytes.total() < 0.05 * path.stat().st_size
