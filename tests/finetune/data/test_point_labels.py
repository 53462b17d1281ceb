"""Points in CSV, KML and GPX files as --labels."""

import numpy as np
import pytest
import shapely
from rasterio.warp import transform

from bimim import UserError
from finetune.data.point_series import PointTable
from helpers.imagery import NORTH, WEST, write_area, write_raster
from helpers.label_data import count_labels, read_targets, write_csv, write_image, write_images
from shards.reading.options import ReadOptions

PIXELS = [(2 + 3 * index, 29 - 2 * index) for index in range(10)]  # rows and columns
CLASSES = ["crop", "forêt"] * 5


def locate_pixel(row, column):
    (longitude,), (latitude,) = transform("EPSG:32633", "EPSG:4326", [WEST + 10 * column + 5], [NORTH - 10 * row - 5])
    return longitude, latitude


POINTS = [(*locate_pixel(*pixel), name) for pixel, name in zip(PIXELS, CLASSES, strict=True)]


def format_minutes(degrees):
    return f"{int(degrees)}°{degrees % 1 * 60:.4f}'"


def format_placemarks(points, content):
    return "".join(
        f"<Placemark>{content.format(index=index, name=name)}<Point><coordinates>{x},{y},0</coordinates></Point>"
        "</Placemark>"
        for index, (x, y, name) in enumerate(points)
    )


def format_kml(body):
    return f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document><name>Survey</name>{body}</Document></kml>'


_EXTENDED_DATA = '<name>P{index}</name><ExtendedData><Data name="class"><value>{name}</value></Data></ExtendedData>'
FILES = {
    "plain.csv": "id,longitude,latitude,class\n" + "".join(f"{i},{x},{y},{c}\n" for i, (x, y, c) in enumerate(POINTS)),
    "excel.csv": "\ufeffSurvey;;\r\nLand Cover;Lat (WGS84);Long (WGS84)\r\n"
    + "".join(f"{c};{y};{x}\r\n" for x, y, c in POINTS).replace(".", ","),
    "gps.txt": "name\tlat\tlon\tele\ttime\tdesc\n"
    + "".join(
        f"WP{i}\tN{format_minutes(y)}\tE{format_minutes(x)}\t{i}\t10:0{i}\t{c}\n" for i, (x, y, c) in enumerate(POINTS)
    ),
    "unusual.csv": "X,Y,name,habitat\n" + "".join(f"{x},{y},P{i},{c}\n" for i, (x, y, c) in enumerate(POINTS)),
    "names.kml": format_kml(format_placemarks(POINTS, "<name>{name}</name>")),
    "data.kml": format_kml(format_placemarks(POINTS, _EXTENDED_DATA)),
    "folders.kml": format_kml(
        "".join(
            f"<Folder><name>{CLASSES[start]}</name>{format_placemarks(POINTS[start::2], '<name>Pin</name>')}</Folder>"
            for start in (0, 1)
        )
    ),
    "waypoints.gpx": '<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1">'
    + "".join(f'<wpt lat="{y}" lon="{x}"><name>{i}</name><cmt>{c}</cmt></wpt>' for i, (x, y, c) in enumerate(POINTS))
    + "</gpx>",
}


@pytest.fixture
def scene(tmp_path):
    return write_image(tmp_path / "scene.tif")


def write_points(directory, points):
    return write_csv(directory / "points.csv", ["lon", "lat", "class"], points)


@pytest.mark.parametrize("name", FILES)
def test_each_point_labels_its_pixel(scene, tmp_path, name):
    (path := tmp_path / name).write_text(FILES[name], encoding="utf-8")
    targets = read_targets(scene, (32, 32), labels=path)
    assert [targets[pixel] for pixel in PIXELS] == [0, 1] * 5 and np.count_nonzero(targets >= 0) == 10
    assert count_labels(scene, labels=path) == {(1, "crop"): 5, (2, "forêt"): 5}


def test_swapped_points_are_rejected_by_line(scene, tmp_path):
    points = [(y, x, name) if index in (1, 4) else (x, y, name) for index, (x, y, name) in enumerate(POINTS)]
    with pytest.raises(UserError, match="were swapped: line 3, line 6. Swap"):
        count_labels(scene, labels=write_points(tmp_path, points))
    (tmp_path / "a.kml").write_text(format_kml(format_placemarks(points, "<name>{name}</name>")), encoding="utf-8")
    with pytest.raises(UserError, match="were swapped: placemark 2, placemark 5. Swap"):
        count_labels(scene, labels=tmp_path / "a.kml")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(35.1, 139.2, "a"), (35.2, 139.3, "b")], "line 12, line 13. Longitude and latitude are swapped"),
        ([(WEST, NORTH, "a")], "not degrees, such as 500000 5000000: line 12"),
        ([("", 45.1, "a")], "line 12 has the longitude ''"),
    ],
)
def test_invalid_coordinates_are_rejected_by_line(scene, tmp_path, rows, expected):
    with pytest.raises(UserError, match=expected):
        count_labels(scene, labels=write_points(tmp_path, [*POINTS, *rows]))


def test_unusable_points_are_listed_by_line(scene, tmp_path, caplog):
    write_raster(
        tmp_path / "scene_SCL.tif", np.where(np.arange(32) == PIXELS[2][1], 9, 4)[None].repeat(32, 0).astype("u1")
    )
    path = write_points(tmp_path, [*POINTS, (0, 0, "crop"), (*POINTS[0][:2], "forêt"), (15.1, 45, "crop")])
    assert sum(count_labels(scene, labels=path).values()) == 8
    assert "outside the imagery, and are not used: line 12, line 14." in caplog.text
    assert "cannot be used: line 2, line 4, line 13." in caplog.text


def test_points_outside_area_are_listed(scene, tmp_path, caplog):
    area = write_area(tmp_path / "area.gpkg", shapely.box(0, 0, 32, 25))
    assert sum(count_labels(scene, labels=write_points(tmp_path, POINTS), aoi=area).values()) == 8
    assert "outside the imagery or --aoi, and are not used: line 10, line 11." in caplog.text


@pytest.mark.parametrize(("column", "prefix"), [("name", "WP"), ("id", "")])
def test_point_names_are_not_taken_for_classes(scene, tmp_path, column, prefix):
    rows = [(x, y, f"{prefix}{index}") for index, (x, y, _) in enumerate(POINTS)]
    with pytest.raises(UserError, match="Select the label with --label-column"):
        count_labels(scene, labels=write_csv(tmp_path / "a.csv", ["lon", "lat", column], rows))


def test_table_of_images_may_have_coordinates(tmp_path):
    rows = [(name, "ab"[index % 2], 15, 45) for index, name in enumerate(write_images(tmp_path / "images", 4))]
    path = write_csv(tmp_path / "a.csv", ["name", "class", "longitude", "latitude"], rows)
    assert count_labels(tmp_path / "images", labels=path) == {(0, "a"): 2, (1, "b"): 2}


def test_series_table_has_same_coordinate_spellings(tmp_path):
    header, rows = ["id", "date", "B04", "Lat (deg)", "Long"], [[1, "2020-06-04", 500, "9°30'S", "-63,25"]]
    rows.append([2, "2020-06-04", 500, "", ""])
    assert PointTable.read_csv(write_csv(tmp_path / "a.csv", header, rows), ReadOptions()).coordinates == [
        (-63.25, -9.5),
        None,
    ]
    rows[1][3:] = 139, 35
    with pytest.raises(UserError, match="point 2. Longitude and latitude are swapped"):
        PointTable.read_csv(write_csv(tmp_path / "a.csv", header, rows), ReadOptions())
