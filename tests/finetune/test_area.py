"""`bimim area`: mapped hectares, reference samples and the stratified estimate."""

import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.warp import transform

import bimim
from finetune.area.estimation import compute_area_limits
from finetune.data.point_tables import read_point_table
from helpers.imagery import NORTH, WEST, read_csv, write_raster

# The worked example of Olofsson et al. 2014, table 8: pixels of 30 m, and points by map class and reference class.
PAPER_PIXELS = np.array([200_000, 150_000, 3_200_000, 6_450_000])
PAPER_COUNTS = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
NAMES = {1: "forest", 2: "=1+1", 3: "water"}


def write_points(path, map_path, pixels, labels):
    with rasterio.open(map_path) as file:
        longitudes, latitudes = transform(file.crs, "EPSG:4326", *file.xy(*np.transpose(pixels)))
    rows = [f"{x:.8f},{y:.8f},{label}" for x, y, label in zip(longitudes, latitudes, labels, strict=True)]
    path.write_text("\n".join(["longitude,latitude,reference", *rows]))
    return path


def write_zones(path, names, column_ranges):
    boxes = [shapely.box(WEST + 10 * start, NORTH - 20_000, WEST + 10 * stop, NORTH) for start, stop in column_ranges]
    options = {"geometry_type": "Polygon", "crs": "EPSG:32633"}
    pyogrio.raw.write(path, shapely.to_wkb(boxes), [np.array(names, object)], ["Name"], **options)
    return path


@pytest.fixture
def map_path(tmp_path):
    """1,100 rows, so two blocks: 70 columns of class 1, 25 of class 2, 1 of class 3 and 4 of nodata."""
    codes = np.repeat(np.uint8([1, 2, 3, 255]), [70, 25, 1, 4])[None].repeat(1100, 0)
    with rasterio.open(write_raster(tmp_path / "map.tif", codes, nodata=255), "r+") as file:
        file.update_tags(**{f"CLASS_{code}": name for code, name in NAMES.items()})
    return tmp_path / "map.tif"


def test_worked_example_is_reproduced_to_the_hectare(tmp_path):
    codes = np.repeat(np.uint8([1, 2, 3, 4]), PAPER_PIXELS).reshape(4000, 2500)
    path = write_raster(tmp_path / "map.tif", codes, metres=30, crs="EPSG:6933", compress="deflate")
    starts = (PAPER_PIXELS.cumsum() - PAPER_PIXELS) // 2500
    pixels = [(row, column) for row, count in zip(starts, PAPER_COUNTS.sum(1), strict=True) for column in range(count)]
    labels = np.tile([1, 2, 3, 4], 4).repeat(PAPER_COUNTS.ravel())
    rows = bimim.estimate_area(path, reference=write_points(tmp_path / "points.csv", path, pixels, labels))
    assert [round(row["mapped_ha"]) for row in rows] == [18_000, 13_500, 288_000, 580_500]
    assert [round(row["estimated_ha"]) for row in rows] == [21_158, 11_686, 285_770, 581_386]
    assert [round(row["ci95_ha"]) for row in rows] == [6_158, 3_756, 15_510, 16_282]
    assert [(round(row["users_accuracy"]), round(row["users_accuracy_ci95"])) for row in rows] == [
        (88, 7),
        (73, 10),
        (93, 4),
        (96, 2),
    ]
    assert [round(row["producers_accuracy"]) for row in rows] == [75, 85, 93, 96]
    assert round(rows[0]["producers_accuracy_ci95"]) == 21
    assert (round(rows[0]["overall_accuracy"]), round(rows[0]["overall_accuracy_ci95"])) == (95, 2)


def test_limits_cover_the_true_area_of_rare_classes():
    fractions, generator = PAPER_COUNTS / PAPER_COUNTS.sum(1, keepdims=True), np.random.default_rng(0)
    samples = generator.multinomial(PAPER_COUNTS.sum(1), fractions, (1000, 4))
    lower, upper = np.stack([compute_area_limits(counts, PAPER_PIXELS) for counts in samples], 1)
    coverage = np.mean((lower <= PAPER_PIXELS @ fractions) & (PAPER_PIXELS @ fractions <= upper), 0)
    assert ((coverage >= 0.93) & (coverage <= 0.97)).all()


def compute_band_hectares(south, north, longitude_span):
    """Return the area between two parallels on the WGS 84 ellipsoid, in closed form."""
    minor_axis, eccentricity = 6_356_752.314245, 0.0818191908426

    def integrate_area(latitude):
        sine = math.sin(math.radians(latitude))
        return sine / (1 - (eccentricity * sine) ** 2) + math.atanh(eccentricity * sine) / eccentricity

    return minor_axis**2 / 2 * math.radians(longitude_span) * (integrate_area(north) - integrate_area(south)) / 1e4


@pytest.mark.parametrize(
    ("crs", "west", "south", "north"),
    [("EPSG:4326", 10, 59, 60), ("EPSG:4326", 179.5, -1, 0), ("EPSG:4326", 0, 88, 90), ("EPSG:3857", 10, 59, 60)],
)
def test_area_is_on_the_ellipsoid(tmp_path, crs, west, south, north):
    (left, right), (bottom, top) = transform("EPSG:4326", crs, [west, west + 1], [south, north])
    location = Affine((right - left) / 50, 0, left, 0, (bottom - top) / 1200, top)
    path = write_raster(tmp_path / "map.tif", np.ones((1200, 50), np.uint8), crs=crs, transform=location)
    assert bimim.estimate_area(path)[0]["mapped_ha"] == pytest.approx(compute_band_hectares(south, north, 1), rel=1e-5)


def test_zones_may_overlap_and_names_stay_text(run_cli, map_path, tmp_path):
    zones = write_zones(tmp_path / "zones.gpkg", ["@west", "@west", "east"], [(0, 30), (20, 40), (30, 200)])
    run_cli("area", map_path, "--zones", zones, "--out", tmp_path / "area.csv")
    actual = {(row["zone"], row["class"]): float(row["mapped_ha"]) / 11 for row in read_csv(tmp_path / "area.csv")}
    classes = ("forest", "'=1+1", "water")
    expected = dict(
        zip([(zone, name) for zone in ("'@west", "east") for name in classes], [40, 0, 0, 40, 25, 1], strict=True)
    )
    assert actual == pytest.approx(expected, rel=1e-3)


def test_labelled_sample_corrects_the_map_in_each_zone(map_path, tmp_path):
    rows = bimim.estimate_area(map_path, tmp_path / "sample.gpkg", sample=400)
    assert [row["sample_count"] for row in rows] == [258, 92, 50]
    with pytest.raises(bimim.UserError, match=r"No point of .* has a label"):
        bimim.estimate_area(map_path, reference=tmp_path / "sample.gpkg")
    metadata, _, geometries, _ = pyogrio.raw.read(tmp_path / "sample.gpkg")
    x, y = np.array(transform(metadata["crs"], "EPSG:32633", *shapely.get_coordinates(shapely.from_wkb(geometries)).T))
    columns = (x - WEST) // 10
    assert len({*geometries}) == 400 and Counter(np.digitize(columns, [70, 95, 96]).tolist()) == {0: 258, 1: 92, 2: 50}
    assert 0.02 < np.mean(NORTH - y > 10_240) < 0.14  # the second block has 7 % of the pixels
    labels = np.where(columns < 20, "WATER", "1").astype(object)
    pyogrio.raw.write(
        tmp_path / "labelled.gpkg", geometries, [labels], ["reference"], geometry_type="Point", crs=metadata["crs"]
    )
    forest, _, water = bimim.estimate_area(map_path, reference=tmp_path / "labelled.gpkg")
    assert 150 < water["lower_ha"] < 220 < water["upper_ha"] < 300 and water["users_accuracy"] == 0
    assert forest["estimated_ha"] + water["estimated_ha"] == pytest.approx(96 * 11, rel=1e-3)
    zones = write_zones(tmp_path / "zones.gpkg", ["west", "outside"], [(0, 20), (300, 400)])
    rows = bimim.estimate_area(map_path, reference=tmp_path / "labelled.gpkg", zones=zones)
    assert [row["estimated_ha"] for row in rows] == [0, 0, pytest.approx(220, rel=1e-3), None, None, None]


@pytest.mark.parametrize(
    ("columns", "labels", "message"),
    [
        ([0, 1, 70, 71, 95, 95], [1, 1, 2, 2, 3, "watr"], "line 7 has the class 'watr'"),
        ([0, 1, 70, 98, 95, 200], [1] * 6, "on its nodata: line 5, line 7. Correct"),
        ([0, 1, 70, 71, 95, 0], [1] * 6, "fewer than 2 labelled points where"),
    ],
)
def test_invalid_reference_is_rejected(run_cli, map_path, tmp_path, columns, labels, message):
    points = write_points(tmp_path / "points.csv", map_path, [*enumerate(columns)], labels)
    assert message in run_cli.run_expecting_error("area", map_path, "--reference", points, "--out", tmp_path / "a.csv")
    assert not (tmp_path / "a.csv").exists()


def test_swapped_axes_are_named(run_cli, map_path, tmp_path):
    points = write_points(tmp_path / "points.csv", map_path, [(0, 0), (5, 5)], [1, 1])
    points.write_text(points.read_text().replace("longitude,latitude", "lat,lon"))
    message = run_cli.run_expecting_error("area", map_path, "--reference", points)
    assert "line 2, line 3. Longitude and latitude are swapped" in message


def test_class_table_regroups_reference_classes(map_path, tmp_path):
    pixels, table = [(row, column) for column in (0, 80, 95) for row in (0, 1)], tmp_path / "table.csv"
    points = write_points(tmp_path / "points.csv", map_path, pixels, ["oak", "pine", 2, 2, "water", "water"])
    table.write_text("from,to\noak,forest\npine,forest\n")
    assert bimim.estimate_area(map_path, reference=points, class_table=table)[0]["overall_accuracy"] == 100


def test_labelled_sample_is_not_overwritten(run_cli, map_path, tmp_path):
    (tmp_path / "sample.csv").write_text("labels")
    assert "--overwrite" in run_cli.run_expecting_error(
        "area", map_path, "--sample", 9, "--out", tmp_path / "sample.csv"
    )
    assert (tmp_path / "sample.csv").read_text() == "labels"


@pytest.mark.parametrize(
    ("values", "profile", "message"),
    [
        (np.full((4, 4), 0.5, np.float32), {}, "no class code"),
        (np.ones((2, 4, 4), np.uint8), {}, "has 2 bands"),
        (np.ones((4, 4), np.uint8), {"crs": None}, "has no CRS"),
        (np.ones((4, 4), np.uint8), {"nodata": 1}, "is nodata"),
        (np.arange(1600, dtype=np.uint16).reshape(40, 40), {}, "over 1,000 different values"),
    ],
)
def test_other_rasters_are_rejected(run_cli, tmp_path, values, profile, message):
    assert message in run_cli.run_expecting_error("area", write_raster(tmp_path / "map.tif", values, **profile))


@given(
    st.integers(-89 * 3600, 89 * 3600), st.sampled_from(["{v}", "{c}", "{a}{h}", "{h} {d} {m} {s}", "{d}°{m}'{s}''{h}"])
)
def test_coordinate_spellings_agree(tmp_path_factory, seconds, pattern):
    value, parts = seconds / 3600, {"d": abs(seconds) // 3600, "m": abs(seconds) // 60 % 60, "s": abs(seconds) % 60}
    text = pattern.format(v=value, c=str(value).replace(".", ","), a=f"{abs(value):.9f}", h="NS"[seconds < 0], **parts)
    (path := tmp_path_factory.getbasetemp() / "spelling.csv").write_text(f"Survey\nLat (deg);GPS_Long\n{text};7\n")
    np.testing.assert_allclose(read_point_table(path).coordinates, [[7, value]], atol=1e-8)


def test_area_imports_no_torch(map_path):
    program = f"import bimim, sys; bimim.estimate_area({str(map_path)!r}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
