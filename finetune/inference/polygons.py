"""Converts a class map to polygons, a strip at a time. Pixels that share an edge and a class form one polygon."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from affine import Affine
from rasterio import features
from rasterio.windows import Window

from bimim.errors import format_count, import_extra
from bimim.utils.files import create_temporary_directory
from finetune.area.class_map import SQUARE_METRES_PER_HECTARE, ClassMap, open_class_map
from finetune.data.feature_files import open_layer_writer
from finetune.inference.writers import translate_write_errors

log = logging.getLogger("bimim.finetune")
POLYGON_SUFFIX = ".gpkg"
STRIP_PIXELS, _BATCH_SIZE = 2**23, 2_000
MAX_SIEVED_PIXELS, _SIEVE_FACTOR, _MAX_SIEVE_REPEATS = 2**30, 4, 8
_Batch = tuple[np.ndarray, np.ndarray]  # shapely polygons in the map's pixel coordinates, and their codes


def write_polygons(map_path: Path, out: Path, min_hectares: float = 0.0) -> None:
    """Write the class map at `map_path` to the GeoPackage `out`.

    A region under `min_hectares` takes the class of its largest neighbour, or is omitted if it cannot reach that size.
    """
    shapely, omitted_count = import_extra("shapely", "vector"), 0
    with (
        open_class_map(str(map_path)) as class_map,
        open_layer_writer(out, "classes", class_map.grid.crs.to_wkt(), "Polygon") as writer,
        create_temporary_directory(out.parent) as directory,
        translate_write_errors(out),
        ExitStack() as files,
    ):
        pixel_hectares = math.prod(class_map.grid.pixel_sizes or ()) / SQUARE_METRES_PER_HECTARE
        min_pixels, dataset = math.ceil(round(min_hectares / pixel_hectares, 6)), class_map.dataset
        mask = files.enter_context(_create_raster(directory / "mask.tif", dataset, "uint8"))
        codes = files.enter_context(_create_raster(directory / "codes.tif", dataset, dataset.dtypes[0]))
        for window in _list_strips(dataset):
            mask.write(dataset.read_masks(1, window=window), 1, window=window)
            codes.write(dataset.read(1, window=window), 1, window=window)
        _merge_small_regions(codes, mask, min(min_pixels, math.prod(dataset.shape) - 1))
        writer.write_features(
            *_describe_polygons(np.zeros(0, object), np.zeros(0, int), class_map)
        )  # creates the layer
        for polygons, polygon_codes in _trace_polygons(codes, mask):
            is_kept = shapely.area(polygons) >= min_pixels
            omitted_count += int(np.count_nonzero(~is_kept))
            writer.write_features(*_describe_polygons(polygons[is_kept], polygon_codes[is_kept], class_map))
    log.info(f"{out} has {format_count(writer.feature_count, 'polygon')}.")
    if omitted_count:
        log.info(f"Omitted: {format_count(omitted_count, 'region')} under --min-area without a larger neighbour.")


def _create_raster(path: Path, template: Any, dtype: str) -> Any:
    """Without georeferencing, GDAL traces polygons in pixel coordinates."""
    return rasterio.open(
        path, "w+", "GTiff", template.width, template.height, 1, dtype=dtype, transform=Affine.identity()
    )


def _list_strips(dataset: Any) -> list[Window]:
    height = max(STRIP_PIXELS // dataset.width, 1)
    return [Window(0, top, dataset.width, height).crop(*dataset.shape) for top in range(0, dataset.height, height)]


def _merge_small_regions(codes: Any, mask: Any, min_pixels: int) -> None:
    """Sieve the dataset `codes` in place, with a threshold that rises to `min_pixels`.

    GDAL leaves a small region as it is unless a chain of largest neighbours leads to a large one. So the smallest
    regions merge first, and the last pass is repeated.
    """
    threshold, repeat_count = 1, 0
    while min_pixels > 1 and repeat_count < _MAX_SIEVE_REPEATS:
        threshold, is_changed = min(_SIEVE_FACTOR * threshold, min_pixels), False
        sieved = features.sieve(rasterio.band(codes, 1), threshold, mask=rasterio.band(mask, 1))
        for window in _list_strips(codes):
            is_changed = is_changed or (codes.read(1, window=window) != sieved[window.toslices()]).any()
            codes.write(sieved[window.toslices()], 1, window=window)
        del sieved
        if threshold == min_pixels:
            repeat_count += 1 if is_changed else _MAX_SIEVE_REPEATS


def _trace_polygons(codes: Any, mask: Any) -> Iterator[_Batch]:
    """Yield the polygons of the dataset `codes`, and erase those that lie inside one strip from the dataset `mask`.

    GDAL keeps all polygons of a call in memory, so only those that reach another strip are traced over the full map.
    """
    from scipy import ndimage

    for window in _list_strips(codes):
        values, is_valid = codes.read(1, window=window), mask.read(1, window=window) > 0
        edge_rows = [0] * (window.row_off > 0) + [-1] * (window.row_off + window.height < codes.height)
        is_deferred = np.zeros(values.shape, bool)
        for code in np.unique(values[edge_rows][is_valid[edge_rows]]):
            regions, region_count = ndimage.label((values == code) & is_valid)
            reaches_edge = np.bincount(regions[edge_rows].ravel(), minlength=region_count + 1) > 0
            reaches_edge[0] = False
            is_deferred |= reaches_edge[regions]
        mask.write(is_deferred.view(np.uint8), 1, window=window)
        offset = Affine.translation(0, window.row_off)
        yield from _collect_batches(features.shapes(values, is_valid & ~is_deferred, transform=offset))
    yield from _collect_batches(features.shapes(rasterio.band(codes, 1), rasterio.band(mask, 1)))


def _collect_batches(shapes: Iterator[tuple[dict, float]]) -> Iterator[_Batch]:
    """Build shapely's polygons from flat arrays, which is several times faster than one by one."""
    shapely = import_extra("shapely", "vector")
    while True:
        coordinates, ring_sizes, ring_counts, codes = [], [0], [0], []
        for geometry, code in islice(shapes, _BATCH_SIZE):
            rings = geometry["coordinates"]
            coordinates.append(np.fromiter(chain.from_iterable(chain.from_iterable(rings)), float))
            ring_sizes += map(len, rings)
            ring_counts.append(len(rings))
            codes.append(code)
        if not codes:
            return
        points, offsets = np.concatenate(coordinates).reshape(-1, 2), (np.cumsum(ring_sizes), np.cumsum(ring_counts))
        yield shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, offsets), np.array(codes, int)


def _describe_polygons(polygons: np.ndarray, codes: np.ndarray, class_map: ClassMap) -> tuple[np.ndarray, dict]:
    """Return `polygons` in the map's CRS, and their attributes. A pixel's area is taken at the polygon's centroid."""
    shapely = import_extra("shapely", "vector")
    columns, rows = shapely.get_coordinates(shapely.centroid(polygons)).T - 0.5
    hectares = shapely.area(polygons) * class_map.compute_pixel_hectares(rows, columns)
    names = np.array([class_map.names[code] for code in codes.tolist()], object)
    located = shapely.transform(polygons, lambda points: np.transpose(class_map.grid.transform @ tuple(points.T)))
    return located, {"class": names, "code": codes, "area_ha": hectares}
