"""`read_image`, which reads all of one scene into memory."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from affine import Affine
from rasterio.windows import Window

from bimim.errors import UserError, format_truncated_list
from shards.reading.discovery import find_scenes
from shards.reading.in_memory import build_array_source, is_array
from shards.reading.mosaic_sources import merge_scenes
from shards.reading.options import SelectionOptions
from shards.reading.scene import Scene
from shards.reading.schema import infer_schema

MAX_VALUES = 2**31


@dataclass(frozen=True)
class Image:
    """A scene in memory, as a model takes it."""

    values: np.ndarray  # (C, H, W) float32 with the scale and offset applied, and NaN for nodata
    bands: list[str]
    units: list[str | None]
    crs: Any
    transform: Affine
    level: str | None = None  # the processing level, if it is known

    @property
    def valid(self) -> np.ndarray:
        return np.isfinite(self.values)


def read_image(path: Any, *, window: Window | None = None, **options: Any) -> Image:
    """Read one scene into memory.

    Args:
        path: A file, a directory of band files, a product, an archive, a URL or STAC. Or in-memory imagery: a NumPy
            array (bands, height, width), or an xarray DataArray or Dataset.
        window: The window to read, on the grid of the finest band.
        **options: The reading flags of `bimim inspect`, such as `bands`, `file_bands`, `offset` and `aoi`. For an array
            whose layers have no other names, `bands` names them.

    Raises:
        UserError: If the input is not exactly one readable scene, or its bands or encoding are ambiguous.
    """
    if is_array(path):
        path = build_array_source(path, options.get("bands"))
        if options.get("file_bands") or path.raster.has_band_names:
            path = replace(path, preset=None)
        else:
            options["bands"] = None
    elif not isinstance(path, str | os.PathLike):
        raise UserError(f"read_image takes a path, a NumPy array or an xarray object, not {type(path).__name__}.")
    read_options = SelectionOptions(**options)
    if len(sources := merge_scenes(find_scenes([path], read_options), read_options, is_single=True)) != 1:
        names = format_truncated_list(source.name for source in sources)
        raise UserError(f"{path} holds {len(sources)} scenes. Give one: {names}.")
    schema = infer_schema(sources, read_options) if sources[0].parts else None
    with schema.open_scene(sources[0]) if schema else Scene(sources[0], read_options) as scene:
        grid, window = scene.grid, window or scene.grid.full_window
        if not (
            0 <= window.row_off <= grid.height - window.height and 0 <= window.col_off <= grid.width - window.width
        ):
            raise UserError(f"{window} reaches outside {scene.name}, which is {grid.width} x {grid.height} px.")
        if len(scene.bands) * window.height * window.width > MAX_VALUES:
            raise UserError(f"{scene.name} would take more than 8 GiB as one array. Pass window= or fewer bands.")
        transform = grid.crop_to_window(window).transform
        return Image(scene.read_values(window), [*scene.bands], [*scene.units], grid.crs, transform, scene.level)
