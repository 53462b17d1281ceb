"""The files of a simulated field survey: a STAC catalogue of cloudy scenes, a study area, and labelled points."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine
from rasterio.features import geometry_mask
from rasterio.warp import transform
from scipy import ndimage

from bimim.bands import DEFAULT_BANDS
from bimim.utils.files import write_json
from shards.simulation import CLASSES, CRS, NORTH, PIXEL_SIZE, WEST, simulate_scene
from shards.tables import write_table

RasterWriter = Callable[[Path, np.ndarray, Sequence[str], int], None]  # a path, values, layer names, the west edge
_FIELD_POINTS_PER_CLASS, _REFERENCE_POINT_COUNT = 60, 400
_AREA_CORNERS = np.array([(0.05, 0.3), (0.1, 0.9), (0.7, 0.95), (0.95, 0.6), (0.85, 0.05), (0.3, 0.08), (0.05, 0.3)])
_CLOUD_VALUE, _SCL_CLEAR, _SCL_CLOUD, _OFFSET = 7000, 4, 9, 1000


def write_survey(directory: Path, seed: int, size: int, write_raster: RasterWriter) -> None:
    """Write one landscape as two overlapping tiles on two dates, whose clouds lie in different locations."""
    (values, labels), rng = simulate_scene(seed, size), np.random.default_rng(seed)
    noise, links = ndimage.gaussian_filter(rng.normal(size=labels.shape), size / 16), []
    low, high = np.quantile(noise, [0.25, 0.88])
    for day, is_cloudy in (("2024-06-14", noise > high), ("2024-07-09", noise < low)):
        image = np.where(is_cloudy, _CLOUD_VALUE, values + rng.integers(0, 20, values.shape)) + _OFFSET
        for tile, left, right in (("west", 0, size * 5 // 9), ("east", size * 4 // 9, size)):
            name, west, tile_cloud = f"{tile}-{day}", WEST + PIXEL_SIZE * left, is_cloudy[:, left:right]
            scl = np.where(tile_cloud, _SCL_CLOUD, _SCL_CLEAR).astype(np.uint8)
            write_raster(directory / name / "image.tif", image[..., left:right].astype(np.uint16), DEFAULT_BANDS, west)
            write_raster(directory / name / "scl.tif", scl[None], ["SCL"], west)
            corners = np.array([(left, 0), (left, size), (right, size), (right, 0), (left, 0)])
            write_json(directory / name / "item.json", _build_item(name, day, corners, 100 * tile_cloud.mean()))
            links.append({"rel": "item", "href": f"./{name}/item.json"})
    catalogue = {"type": "Catalog", "stac_version": "1.1.0", "id": "survey", "description": "Simulated by BIMIM"}
    write_json(directory / "catalog.json", catalogue | {"links": links})
    write_json(directory / "area.geojson", _build_polygon(size * _AREA_CORNERS))
    write_raster(directory / "truth.tif", labels[None], ["class"], WEST)
    outline = {"type": "Polygon", "coordinates": [(size * _AREA_CORNERS).tolist()]}
    pixels = np.flatnonzero(geometry_mask([outline], labels.shape, Affine.identity(), invert=True))
    by_class = [rng.permutation(pixels[labels.flat[pixels] == code])[:_FIELD_POINTS_PER_CLASS] for code in CLASSES]
    _write_points(directory / "points.csv", np.concatenate(by_class), labels)
    _write_points(directory / "reference.csv", rng.permutation(pixels)[:_REFERENCE_POINT_COUNT], labels)


def _build_item(name: str, day: str, corners: np.ndarray, cloud_percent: float) -> dict[str, Any]:
    calibration = {"raster:scale": 1e-4, "raster:offset": -_OFFSET / 1e4, "nodata": 0}
    assets = {key: {"href": f"./{key}.tif", "type": "image/tiff; application=geotiff"} for key in ("image", "scl")}
    geometry = _build_polygon(corners)
    return {
        "type": "Feature",
        "stac_version": "1.1.0",
        "id": name,
        "geometry": geometry,
        "bbox": [bound for limit in (np.min, np.max) for bound in limit(geometry["coordinates"][0], 0).tolist()],
        "properties": {"datetime": f"{day}T10:00:00Z", "platform": "sentinel-2a", "eo:cloud_cover": cloud_percent},
        "assets": assets
        | {"image": assets["image"] | calibration | {"bands": [{"name": band} for band in DEFAULT_BANDS]}},
        "links": [{"rel": "root", "href": "../catalog.json"}],
    }


def _build_polygon(corners: np.ndarray) -> dict[str, Any]:
    return {"type": "Polygon", "coordinates": [_locate_pixels(*corners.T).tolist()]}


def _write_points(path: Path, pixel_indices: np.ndarray, labels: np.ndarray) -> None:
    rows, columns = np.unravel_index(pixel_indices, labels.shape)
    points = zip(_locate_pixels(columns + 0.5, rows + 0.5).round(6).tolist(), labels[rows, columns], strict=True)
    write_table(path, ["longitude", "latitude", "class"], ([*location, CLASSES[code]] for location, code in points))


def _locate_pixels(columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return longitudes and latitudes (N, 2)."""
    return np.transpose(transform(CRS, "EPSG:4326", WEST + PIXEL_SIZE * columns, NORTH - PIXEL_SIZE * rows))
