"""Reads a random sample of the windows that tile some scenes, so that the cost does not grow with their area."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from bimim.errors import require
from finetune.inference.inputs import Inputs
from shards.format import compute_data_mask
from shards.reading.grid import Grid
from shards.reading.raster import CorruptRasterError, limit_gdal_cache
from shards.reading.scene import Scene
from shards.reading.source import Source


class SampledWindow(NamedTuple):
    scene_name: str
    grid: Grid
    values: np.ndarray  # (C, size, size), with NaN beyond the edge of a smaller scene
    is_valid: np.ndarray  # (size, size)


@contextmanager
def open_located_scene(inputs: Inputs, source: Source) -> Iterator[Scene]:
    """Yield the scene at the model's pixel size. It must have a CRS, since results are longitudes and latitudes."""
    with inputs.open_resampled(source)[0] as scene, limit_gdal_cache(scene.cache_size):
        require(scene.grid.pixel_sizes, f"{scene.name} has no CRS, so it has no locations. Georeference it first.")
        yield scene


def sample_windows(inputs: Inputs, size: int, limit: int, seed: int) -> Iterator[SampledWindow]:
    """Yield windows with data: all of them, or from `limit` / 2 to 1.5 `limit`. Each has the same probability.

    Windows are drawn in rounds of `limit`, and each round is read in the order of the files.
    """
    generator, sampled_count = np.random.default_rng(seed), 0
    source_order = generator.permutation(len(inputs.sources))
    for source_indices in np.split(source_order, range(limit, len(source_order), limit)):
        corners = np.concatenate([_list_corners(inputs, index, size) for index in np.sort(source_indices)])
        for indices in np.split(generator.permutation(len(corners)), range(limit, len(corners), limit)):
            for window in _read_windows(inputs, corners[np.sort(indices)], size):
                sampled_count += 1
                yield window
            if 2 * sampled_count >= limit:
                return
    require(sampled_count, f"{inputs.sources[0].name} has no valid pixel. Check --aoi and --mask-clouds.")


def _list_corners(inputs: Inputs, source_index: int, size: int) -> np.ndarray:
    """Return (N, 3): the source index, the top and the left of each window. The last ones end at the edges."""
    try:
        with open_located_scene(inputs, inputs.sources[source_index]) as scene:
            lengths = scene.grid.height, scene.grid.width
    except CorruptRasterError as error:
        inputs.skip_unreadable(str(error))
        return np.zeros((0, 3), int)
    starts = (np.minimum(np.arange(0, length, size), max(length - size, 0)) for length in lengths)
    return np.stack(np.meshgrid(source_index, *starts, indexing="ij"), -1).reshape(-1, 3)


def _read_windows(inputs: Inputs, corners: np.ndarray, size: int) -> Iterator[SampledWindow]:
    for source_index in np.unique(corners[:, 0]):
        try:
            with open_located_scene(inputs, inputs.sources[source_index]) as scene:
                for top, left in corners[corners[:, 0] == source_index, 1:].tolist():
                    if (window := read_square(inputs, scene, top, left, size)).is_valid.any():
                        yield window
        except CorruptRasterError as error:
            inputs.skip_unreadable(str(error))


def read_square(inputs: Inputs, scene: Scene, top: int, left: int, size: int) -> SampledWindow:
    window = Window(left, top, size, size).crop(scene.grid.height, scene.grid.width)
    padding = (0, 0), (0, size - window.height), (0, size - window.width)
    values = np.pad(inputs.read_window(scene, window)[0], padding, constant_values=np.nan)
    is_valid = compute_data_mask(np.isfinite(values), inputs.channels)
    return SampledWindow(scene.name, scene.grid.crop_to_window(window), values, is_valid)
