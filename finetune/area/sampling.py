"""Draws a stratified random sample of a class map's pixels, and writes it for labelling."""

from pathlib import Path

import numpy as np
from rasterio.warp import transform

from bimim.errors import require
from finetune.area.class_map import ClassAreas, ClassMap
from finetune.area.estimation import MIN_STRATUM_SIZE
from finetune.data.feature_files import write_points
from finetune.data.point_tables import GEOGRAPHIC_CRS

REFERENCE_COLUMN = "reference"
_RARE_CLASS_SIZE = 50  # the least that Olofsson et al. recommend


def allocate_sample(areas: ClassAreas, sample_size: int) -> dict[int, int]:
    """Return each class's number of points: proportional to its area, but at least `_RARE_CLASS_SIZE` if it fits."""
    codes = sorted(areas.hectares)
    hectares, pixel_counts = (
        np.array([values[code] for code in codes]) for values in (areas.hectares, areas.pixel_counts)
    )
    least, most = MIN_STRATUM_SIZE * len(codes), pixel_counts.sum()
    require(least <= sample_size <= most, f"--sample must be from {least} to {most:,} for this map, not {sample_size}.")
    sizes = np.minimum(min(_RARE_CLASS_SIZE, sample_size // len(codes)), pixel_counts)
    for _ in range(sample_size - sizes.sum()):  # each point goes to the class with the most area for each point
        sizes[np.argmax(hectares / (sizes + 0.5) * (sizes < pixel_counts))] += 1
    return dict(zip(codes, sizes.tolist(), strict=True))


def draw_sample(class_map: ClassMap, sizes: dict[int, int], seed: int) -> np.ndarray:
    """Return the centres (N, 2) of distinct pixels in the map's CRS, in random order.

    Each class keeps the pixels with the lowest exponential keys, so a pixel's probability is proportional to its area.
    """
    generator, selected = np.random.default_rng(seed), {code: np.empty((0, 3)) for code in sizes}  # key, column, row
    thresholds = dict.fromkeys(sizes, np.inf)
    for window, codes, is_valid, hectares in class_map.iterate_blocks():
        keys = generator.standard_exponential(codes.shape) / hectares
        for code, size in sizes.items():
            rows, columns = np.nonzero((codes == code) & is_valid & (keys < thresholds[code]))
            candidates = np.column_stack([keys[rows, columns], columns + window.col_off, rows + window.row_off])
            candidates = np.concatenate([selected[code], candidates])
            if len(candidates) > size:
                candidates = candidates[candidates[:, 0].argpartition(size)[:size]]
                thresholds[code] = candidates[:, 0].max()
            selected[code] = candidates
    pixels = generator.permutation(np.concatenate([*selected.values()]))[:, 1:]
    return np.transpose(class_map.grid.transform @ tuple(pixels.T + 0.5))


def write_sample(path: Path, coordinates: np.ndarray, class_map: ClassMap) -> None:
    """Write the points with an empty `REFERENCE_COLUMN`. They omit the mapped class, which would bias labels."""
    longitudes, latitudes = np.round(transform(class_map.grid.crs, GEOGRAPHIC_CRS, *coordinates.T), 8)
    points = enumerate(zip(longitudes.tolist(), latitudes.tolist(), strict=True), 1)
    rows = [{"id": index, "longitude": x, "latitude": y, REFERENCE_COLUMN: None} for index, (x, y) in points]
    write_points(path, "sample", rows)
