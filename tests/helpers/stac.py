"""Synthetic STAC items, and a STAC API on loopback."""

import json
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import rasterio
import shapely
from rasterio.warp import transform_bounds

from bimim.bands import DEFAULT_BANDS, describe_band
from helpers.imagery import write_raster
from helpers.servers import RangeFileHandler, serve_directory

ASSET_KEYS = ("blue", "green", "red", "rededge1", "rededge2", "rededge3", "nir", "nir08", "swir16", "swir22")
CLEAR, CLOUD = 4, 9  # in the SCL layer


def describe_asset(band, key, spelling, offset):
    eo = {"common_name": key.rstrip("123") if "edge" in key else key}
    eo["center_wavelength"] = describe_band(band).nanometres / 1000
    raster = {"scale": 1e-4, "offset": offset}
    prefixed = {f"raster:{name}": value for name, value in raster.items()}
    named = {"name": band} | {f"eo:{name}": value for name, value in eo.items()}
    return {
        "1.0": {"eo:bands": [{"name": band} | eo], "raster:bands": [raster | {"nodata": 0}]},
        "1.1": {"bands": [named | prefixed | {"nodata": 0}]},
        "1.1 shared": {"bands": [named], "nodata": 0} | prefixed,
        "none": {},
    }[spelling]


def write_item(directory, name, values, day="2024-06-10", cloud=None, offset=0, spelling="1.0", properties=(), **grid):
    """Write a file for each band of `values`, `item.json` beside them, and return the item.

    The file names tell nothing. `cloud` is a boolean mask, and `offset` is only declared.
    """
    assets = {}
    for index, (band, key) in enumerate(zip(DEFAULT_BANDS, ASSET_KEYS, strict=True)):
        path = write_raster(directory / name / f"file{index}.tif", values[index], **grid)
        assets[key] = {"href": path.name, "type": "image/tiff; application=geotiff", "roles": ["data"]}
        assets[key] |= describe_asset(band, key, spelling, offset)
    cloud = np.zeros(values.shape[1:], bool) if cloud is None else cloud
    write_raster(directory / name / "file10.tif", np.where(cloud, CLOUD, CLEAR).astype(np.uint8), **grid)
    assets["scl"] = {"href": "./file10.tif", "type": "image/tiff"}
    assets["visual"] = {"href": "absent.tif", "type": "image/tiff", "eo:bands": [{"name": "B04"}, {"name": "B03"}]}
    assets["red-jp2"] = assets["red"] | {"href": "absent.jp2", "type": "image/jp2"}
    assets["metadata"] = {"href": "absent.xml", "type": "application/xml"}
    with rasterio.open(path) as file:
        bounds = transform_bounds(file.crs, "EPSG:4326", *file.bounds)
    defaults = {"datetime": f"{day}T10:20:30.123Z", "platform": "sentinel-2a", "eo:cloud_cover": 100 * cloud.mean()}
    item = {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": name,
        "collection": "sentinel-2-l2a",
        "bbox": bounds,
        "geometry": shapely.box(*bounds).__geo_interface__,
        "properties": defaults | dict(properties),
        "assets": dict(sorted(assets.items(), reverse=True)),
        "links": [],
    }
    return save_item(directory, item)


def save_item(directory, item):
    (directory / item["id"] / "item.json").write_text(json.dumps(item))
    return item


def write_catalogue(directory, items):
    """Write a catalogue with one collection of `items`, and return its path."""
    links = [{"rel": "item", "href": f"../{item['id']}/item.json"} for item in items]
    links.append({"rel": "root", "href": "../catalog.json"})
    (directory / "s2").mkdir()
    (directory / "s2/collection.json").write_text(
        json.dumps({"type": "Collection", "id": "sentinel-2-l2a", "links": links})
    )
    links = [{"rel": "child", "href": "./s2/collection.json"}]
    (directory / "catalog.json").write_text(json.dumps({"type": "Catalog", "id": "root", "links": links}))
    return directory / "catalog.json"


class StacHandler(RangeFileHandler):
    """An API at /api with pages of two items. It filters by collection only, and records each search's parameters.

    Every other search request fails while `server.failures` lasts. With `server.token`, assets need it, and /sign
    appends it. It changes after `server.token_uses` reads of pixels.
    """

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        query = dict(parse_qsl(parts.query))
        if parts.path == "/api":
            links = [{"rel": "search", "href": f"{server.url}/api/search", "method": name} for name in server.methods]
            links.append({"rel": "data", "href": f"{server.url}/api/collections"})
            return self.send_json({"type": "Catalog", "id": "api", "conformsTo": [], "links": links})
        if parts.path == "/api/collections":
            return self.send_json({"collections": [{"id": "sentinel-2-l2a"}], "links": []})
        if parts.path == "/api/collections/sentinel-2-l2a":
            links = [{"rel": "items", "href": f"{server.url}/api/search"}]
            return self.send_json({"type": "Collection", "id": "sentinel-2-l2a", "links": links})
        if parts.path == "/api/search":
            return self.send_page(query, "GET")
        if parts.path == "/sign":
            return self.send_json({"signed": f"{query['href']}?token={server.token}"})
        if server.token and parts.path.endswith(".tif"):
            if query.get("token") != server.token:
                return self.send_error(403)
            server.token_uses -= not self.headers.get("Range", "bytes=0-").startswith("bytes=0-")
            if not server.token_uses:
                server.token, server.token_uses = server.token + "x", -1
        return super().do_GET()

    def do_POST(self):
        self.send_page(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), "POST")

    def send_page(self, parameters, method):
        server = self.server
        server.searches.append(parameters)
        if server.failures and len(server.searches) % 2:
            return self.send_json({"code": "busy"}, server.failures.pop())
        items = [
            item for item in server.items if item["collection"] in parameters.get("collections", item["collection"])
        ]
        start, url = int(parameters.get("start", 0)), f"{server.url}/api/search"
        link = {"href": url, "method": "POST", "body": {"start": start + 2}, "merge": True}
        link = link if method == "POST" else {"href": f"{url}?start={start + 2}"}
        features = [
            item | {"links": [{"rel": "self", "href": f"{server.url}/{item['id']}/item.json"}]}
            for item in items[start : start + 2]
        ]
        links = [link | {"rel": "next"}] if start + 2 < len(items) else []
        matched = server.matched_count or len(items)
        return self.send_json(
            {"type": "FeatureCollection", "features": features, "links": links, "numberMatched": matched}
        )

    def send_json(self, content, status=200):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serve_stac(directory, items, **settings):
    defaults = {"methods": ["GET", "POST"], "failures": [], "token": None, "token_uses": -1, "matched_count": None}
    with serve_directory(directory, handler=StacHandler) as server:
        vars(server).update(defaults | settings, items=items, searches=[])
        yield server
