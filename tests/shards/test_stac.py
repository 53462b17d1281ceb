"""STAC items, catalogues and APIs as input, and mosaics of their scenes."""

import json
import logging
from datetime import date

import numpy as np
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio.warp import transform
from rasterio.windows import Window

import bimim
from bimim.bands import DEFAULT_BANDS
from bimim.dates import count_epoch_days, parse_period
from helpers.imagery import (
    NORTH,
    WEST,
    make_constant_image,
    make_textured_image,
    read_shards,
    write_area,
    write_raster,
)
from helpers.servers import serve_http
from helpers.stac import StacHandler, save_item, serve_stac, write_catalogue, write_item
from shards.reading.dated_sources import attach_after, find_series
from shards.reading.discovery import find_scenes
from shards.reading.mosaic_sources import merge_scenes
from shards.reading.options import DateOptions
from shards.reading.schema import infer_schema

GROUND = make_textured_image(0, height=32, width=80)
IS_CLOUDY = np.zeros((32, 80), bool)
IS_CLOUDY[4:12, 10:60] = True
IS_ALWAYS_CLOUDY = IS_CLOUDY & (np.arange(80) < 14)
REMOVED, KEPT = ({"earthsearch:boa_offset_applied": value} for value in (True, False))


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    """Two overlapping tiles of three dates. June is the clearest. July is 1 brighter, and has the +1000 offset."""
    directory, items = tmp_path_factory.mktemp("stac"), []
    july_cloud = IS_ALWAYS_CLOUDY | (np.arange(32) >= 20)[:, None]
    dates = {"06": (0, 0, IS_CLOUDY), "07": (1001, -0.1, july_cloud), "08": (0, 0, np.ones((32, 80), bool))}
    for month, (added, offset, cloud) in dates.items():
        values = np.where(cloud, 8000, GROUND + added).astype(np.uint16)
        for tile, left in (("west", 0), ("east", 32)):
            columns, west = np.s_[..., left : left + 48], WEST + 10 * left
            name, day = f"{tile}{month}", f"2024-{month}-10"
            items.append(write_item(directory, name, values[columns], day, cloud[columns], offset, west=west))
    return write_catalogue(directory, items), items


def open_source(source, options):
    return infer_schema([source], options).open_scene(source)


def list_names(location, **options):
    return [source.name for source in find_scenes([location], DateOptions(**options))]


@pytest.mark.parametrize("spelling", ["1.0", "1.1", "1.1 shared"])
def test_item_gives_bands_scale_and_offset(tmp_path, spelling):
    write_item(tmp_path, "a", GROUND + 1000, offset=-0.1, spelling=spelling, properties={"platform": None})
    image = bimim.read_image(tmp_path / "a/item.json")
    assert (image.bands, image.level) == (DEFAULT_BANDS, "L2A")
    np.testing.assert_array_equal(image.values, GROUND)


@pytest.mark.parametrize(
    ("stored", "expected", "arguments"),
    [
        (3000, 3000, {"offset": -0.1, "properties": REMOVED}),
        (300, 300, {"offset": -0.1, "properties": KEPT}),
        (300, 300, {"offset": -0.1}),
        (3000, 2000, {"offset": -0.1}),
        (3000, 2000, {"offset": -1000}),
        (3000, 2000, {"spelling": "none", "properties": {"s2:processing_baseline": "05.10"}}),
        (3000, 3000, {"spelling": "none", "properties": {"s2:processing_baseline": "03.01"}}),
    ],
)
def test_offset_is_subtracted_exactly_once(tmp_path, stored, expected, arguments):
    write_item(tmp_path, "a", np.full((10, 8, 8), stored, np.uint16), **arguments)
    assert (bimim.read_image(tmp_path / "a/item.json").values == expected).all()


def test_unreliable_flag_over_bright_ground_needs_offset_option(tmp_path):
    write_item(tmp_path, "a", np.full((10, 8, 8), 3000, np.uint16), offset=-0.1, properties=KEPT)
    with pytest.raises(bimim.UserError, match="Pass --offset 0"):
        bimim.read_image(tmp_path / "a/item.json")


@pytest.mark.parametrize(
    ("platform", "expected"), [("landsat-9", ["L8_B2", "L8_B4", "L8_B5"]), ("other", ["blue", "red", "nir08"])]
)
def test_stack_asset_has_bands_of_its_platform(tmp_path, platform, expected):
    write_raster(tmp_path / "a.tif", np.array([30_000, 10_000, 7], np.uint16)[:, None, None].repeat(4, 1).repeat(4, 2))
    bands = [{"name": f"B{number}", "common_name": name} for number, name in ((5, "nir08"), (4, "red"), (2, "blue"))]
    asset = {"href": "a.tif", "eo:bands": bands, "raster:bands": [{"scale": 2.75e-5, "offset": -0.2, "nodata": 7}] * 3}
    properties = {"datetime": "2024-06-10T00:00:00Z", "platform": platform}
    item = {"type": "Feature", "id": "a", "geometry": None, "properties": properties, "assets": {"image": asset}}
    (tmp_path / "item.json").write_text(json.dumps(item))
    image = bimim.read_image(tmp_path / "item.json")
    assert sorted(image.bands) == sorted(expected)
    values = [image.values[image.bands.index(band), 0, 0] for band in expected]
    np.testing.assert_allclose(values, [np.nan, 750, 6250], rtol=1e-6)


def test_mosaic_has_first_clear_pixel_in_any_window(catalogue):
    options = DateOptions()
    (source,) = merge_scenes(find_scenes([catalogue[0]], options), options)
    expected = np.where(IS_ALWAYS_CLOUDY, 8000, GROUND + IS_CLOUDY)
    with open_source(source, options) as scene:
        assert (scene.grid.transform.c, scene.grid.width, scene.grid.height) == (WEST, 80, 32)

        @given(st.integers(0, 79), st.integers(0, 31), st.integers(1, 80), st.integers(1, 32))
        def check_window(left, top, width, height):
            window = Window(left, top, width, height).intersection(scene.grid.full_window)
            np.testing.assert_array_equal(scene.read_values(window), expected[:, *window.toslices()])
            np.testing.assert_array_equal(scene.read_cloud_mask(window), IS_ALWAYS_CLOUDY[window.toslices()])

        check_window()


def test_mosaic_joins_two_utm_zones_without_gap(tmp_path):
    for zone, crs in enumerate(("EPSG:32633", "EPSG:32634")):
        (x,), (y,) = transform("EPSG:4326", crs, [17.994 + 0.005 * zone], [45.003])
        write_item(tmp_path, f"zone{zone}", make_constant_image(height=70) + zone, crs=crs, west=x, north=y)
    features = [json.loads(path.read_text()) for path in tmp_path.glob("*/item.json")]
    for item in features:
        item["links"] = [{"rel": "self", "href": str(tmp_path / item["id"] / "item.json")}]
    (tmp_path / "items.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    image = bimim.read_image(tmp_path / "items.geojson", aoi="17.995,44.998,18.006,45.002")
    columns = np.flatnonzero(image.valid[0, 22])
    assert len(columns) == np.ptp(columns) + 1 > 80 and {*image.values[0, 22, columns]} == {500, 501}


def test_distant_or_mixed_scenes_are_not_mosaicked(tmp_path):
    items = [write_item(tmp_path, "a", GROUND), write_item(tmp_path, "far", GROUND, west=WEST + 200_000)]
    with pytest.raises(bimim.UserError, match="too far apart"):
        bimim.read_image(path := write_catalogue(tmp_path, items))
    write_item(tmp_path, "far", GROUND, west=WEST + 500, properties={"s2:product_type": "S2MSI1C"})
    with pytest.raises(bimim.UserError, match="differ in processing level"):
        bimim.read_image(path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dates": "2024-07"}, ["east07", "west07"]),
        ({"dates": "2024-07-11/.."}, ["east08", "west08"]),
        ({"dates": "2024-06/2024-06,2024-08-10/2024-08-10", "max_cloud": 0.5}, ["east06", "west06"]),
        ({"dates": "2024", "max_cloud": 15}, ["east06"]),
        ({"dates": "2024-06-10", "aoi": "15.0,45.151,15.002,45.153"}, ["west06"]),
    ],
)
def test_options_select_items(catalogue, options, expected):
    assert list_names(catalogue[0], **options) == expected


def test_period_includes_its_last_day():
    assert parse_period("2024-01/2024-02") == (date(2024, 1, 1), date(2024, 2, 29))
    assert parse_period("2024-06-01T00:00:00Z/2024") == (date(2024, 6, 1), date(2024, 12, 31))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--dates", "2023"], "No item of {} matches (6 outside --dates)"),
        (["--dates", "2024-06-01,2024-08-31"], "Write 2024-06-01/2024-08-31 for the range"),
        (["--dates", "2024-08/2024-06"], "ends before it starts"),
        (["--dates", "01/06/2024"], "where a date such as 2020-06-04 should be"),
        (["--collection", "landsat"], "Choose a --collection among sentinel-2-l2a"),
        (["--max-cloud", "101"], "from 0 to 100"),
    ],
)
def test_invalid_selection_is_rejected(run_cli, catalogue, arguments, expected):
    assert expected.format(catalogue[0]) in run_cli.run_expecting_error("inspect", catalogue[0], *arguments)


@pytest.mark.parametrize("arguments", [["--collection", "x"], ["--dates", "2024"], ["--max-cloud", "0.2"]])
def test_selection_without_stac_is_rejected(run_cli, catalogue, arguments):
    path = catalogue[0].parent / "west06/file0.tif"
    assert f"{arguments[0]} is for STAC" in run_cli.run_expecting_error("inspect", path, *arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{", "is not JSON"),
        ('{"type": "FeatureCollection", "features": [{"type": "Feature"}]}', "is not a STAC item"),
        ('{"type": "Feature", "assets": {}}', "the field 'properties' is missing"),
        ('{"links": [{"rel": "item", "href": "absent.json"}]}', "there is no such file"),
    ],
)
def test_invalid_document_is_rejected(run_cli, tmp_path, text, expected):
    (tmp_path / "a.json").write_text(text)
    assert expected in run_cli.run_expecting_error("inspect", tmp_path / "a.json")


@pytest.mark.parametrize("methods", [["GET", "POST"], ["GET"]])
def test_search_is_paged_and_retried(catalogue, methods):
    with serve_stac(catalogue[0].parent, catalogue[1], methods=methods, failures=[429, 503]) as server:
        options = {"collection": "sentinel-2-l2a", "dates": "2024-07/2024-08", "aoi": [14.9, 45.1, 15.1, 45.2]}
        assert list_names(f"{server.url}/api", **options) == ["east07", "east08", "west07", "west08"]
    assert len(server.searches) == 3 + 2
    assert server.searches[0]["datetime"] == "2024-07-01T00:00:00Z/2024-08-31T23:59:59.999999Z"
    assert server.searches[0]["bbox"] in (options["aoi"], "14.9,45.1,15.1,45.2")


@pytest.mark.parametrize("path", ["catalog.json", "api/search", "api/collections/sentinel-2-l2a"])
def test_remote_location_lists_all_items(catalogue, path):
    with serve_stac(catalogue[0].parent, catalogue[1]) as server:
        assert len(list_names(f"{server.url}/{path}")) == 6


def test_failed_search_names_its_cause(run_cli, catalogue):
    with serve_stac(catalogue[0].parent, catalogue[1]) as server:
        assert "among sentinel-2-l2a" in run_cli.run_expecting_error(
            "inspect", f"{server.url}/api", "--collection", "x"
        )
        message = run_cli.run_expecting_error("inspect", f"{server.url}/absent?key=secret")
        assert "HTTP status 404" in message and "secret" not in message
        server.matched_count, server.searches = 10**6, []
        assert "over 10,000 items" in run_cli.run_expecting_error("inspect", f"{server.url}/api")
        assert len(server.searches) == 1


def test_remote_item_cannot_name_local_file(run_cli, tmp_path):
    item = write_item(tmp_path, "a", GROUND)
    item["assets"]["red"]["href"] = (tmp_path / "a/file2.tif").as_uri()
    with serve_stac(tmp_path, [item]) as server:
        assert "which is not remote" in run_cli.run_expecting_error("inspect", f"{server.url}/api")


def test_clear_area_reads_no_pixel_of_later_items(tmp_path):
    values = make_textured_image(0, height=128)
    items = [write_item(tmp_path, f"day{day}", values, f"2024-06-0{day}") for day in range(1, 6)]
    with serve_stac(tmp_path, items) as server:
        np.testing.assert_array_equal(bimim.read_image(f"{server.url}/api").values, values)
    # The first three are sampled for their radiometry. The others give only the header of their first file.
    assert server.sent_bytes["file9.tif"] <= 3 * (tmp_path / "day1/file9.tif").stat().st_size


def test_assets_are_signed_and_expired_signature_is_renewed(tmp_path, caplog):
    item = write_item(tmp_path, "a", values := make_textured_image(0, height=128))
    with serve_stac(tmp_path, [item], token="secret", token_uses=7) as server, caplog.at_level(logging.INFO, "bimim"):
        with pytest.raises(bimim.UserError, match="your access"):
            bimim.read_image(f"{server.url}/api")
        parameters = {"href": {"in": "query", "required": True}, "duration": {"in": "query", "required": False}}
        flow = {"authorizationApi": f"{server.url}/sign", "method": "GET", "responseField": "signed"}
        scheme = {"type": "signedUrl", "flows": {"authorizationCode": flow | {"parameters": parameters}}}
        item["properties"]["auth:schemes"] = {"signing": scheme}
        for asset in item["assets"].values():
            asset["auth:refs"] = ["signing"]
        np.testing.assert_array_equal(bimim.read_image(f"{server.url}/api").values, values)
    assert server.token == "secretx" and "secret" not in caplog.text


def test_planetary_computer_assets_get_container_token(tmp_path, monkeypatch):
    class TokenHandler(StacHandler):
        def do_GET(self):
            self.send_json({"token": f"sig={self.path}", "msft:expiry": "2999-01-01T00:00:00Z"})

    item = write_item(tmp_path, "a", GROUND)
    item["links"] = [{"rel": "root", "href": "https://planetarycomputer.microsoft.com/api/stac/v1"}]
    item["assets"]["red"]["href"] = href = "https://account.blob.core.windows.net/container/red.tif"
    save_item(tmp_path, item)
    (source,) = find_scenes([tmp_path / "a/item.json"], DateOptions())
    with serve_http(TokenHandler) as server:
        monkeypatch.setattr(pytest.importorskip("planetary_computer").settings.Settings.get(), "sas_url", server.url)
        assert source.find_signer(href).sign_url(href) == f"{href}?sig=/account/container"


def test_series_has_a_mosaic_for_each_date_of_its_items(catalogue, tmp_path):
    options = DateOptions(time_series=True, aoi=str(write_area(tmp_path / "a.gpkg", shapely.box(20, 0, 70, 4))))
    (series,) = find_series([catalogue[0]], options)
    with open_source(series, options) as scene:
        values = scene.read_values().reshape(3, 11, 4, 50)
    np.testing.assert_array_equal(values[:2, :10], [GROUND[:, :4, 20:70], GROUND[:, :4, 20:70] + 1])
    assert values[:, 10, 0, 0].tolist() == [count_epoch_days(date(2024, month, 10)) for month in (6, 7, 8)]


def test_pair_has_a_mosaic_for_each_period(catalogue):
    options = DateOptions(dates="2024-06", after=str(catalogue[0]), after_dates="2024-07")
    before = merge_scenes(find_scenes([catalogue[0]], options), options)
    with open_source(attach_after(before, options)[0], options) as scene:
        values = scene.read_values(Window(0, 0, 80, 4))
    assert (values[10:] - values[:10] == 1).all()
    with pytest.raises(bimim.UserError, match="Both dates have the items east06, west06"):
        attach_after(before, DateOptions(after=str(catalogue[0])))


def test_shards_keep_items_separate_unless_mosaicked(catalogue, tmp_path):
    bimim.build_shards(catalogue[0], tmp_path / "items")
    assert {metadata["source"] for _, metadata in read_shards(tmp_path / "items")} == {
        "west06",
        "east06",
        "west07",
        "east07",
    }
    bimim.build_shards(catalogue[0], tmp_path / "mosaic", mosaic=True)
    assert [values.shape for values, _ in read_shards(tmp_path / "mosaic")] == [(10, 32, 80)]


def test_several_scenes_give_one_cloud_masked_map(run_cli, catalogue, segmenter_directory, tmp_path):
    run, arguments = segmenter_directory / "run", ["--out", tmp_path / "map.tif"]
    composite = np.where(IS_ALWAYS_CLOUDY, np.nan, GROUND + IS_CLOUDY)
    run_cli("predict", run, catalogue[0], *arguments)
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.bounds.left, file.bounds.top) == (WEST, NORTH)
        np.testing.assert_array_equal(file.read_masks(1) == 0, IS_ALWAYS_CLOUDY)
        np.testing.assert_array_equal(file.read(1), bimim.predict_map(run, composite, bands=DEFAULT_BANDS))
    assert "not from this job" in run_cli.run_expecting_error(
        "predict", run, catalogue[0], "--dates", "2024-06", *arguments
    )
    run_cli("predict", run, catalogue[0], "--dates", "2024-06", "--out", tmp_path / "maps")
    assert sorted(path.name for path in tmp_path.glob("maps/*.tif")) == ["east06.tif", "west06.tif"]


def test_files_in_area_give_one_map(segmenter_directory, tmp_path):
    paths = [
        write_raster(tmp_path / f"{left}.tif", GROUND[..., left : left + 40], DEFAULT_BANDS, west=WEST + 10 * left)
        for left in (0, 40)
    ]
    actual = bimim.predict_map(segmenter_directory / "run", paths, aoi=[14, 45, 16, 46])
    np.testing.assert_array_equal(actual, bimim.predict_map(segmenter_directory / "run", GROUND, bands=DEFAULT_BANDS))
