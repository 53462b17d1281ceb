"""The PNG beside a map. It is a separate module because matplotlib is slow to import."""

from pathlib import Path

import numpy as np
from matplotlib.colors import Normalize

from bimim.dates import PAIR, split_channels
from bimim.reporting.colors import assign_class_colors, convert_to_rgb, find_composites
from bimim.reporting.plots import (
    add_colorbar,
    add_legend,
    colorize_classes,
    colorize_values,
    plot_image_grid,
    truncate_label,
)
from bimim.reporting.report import encode_png
from bimim.utils.files import write_bytes
from finetune.inference.writers import RasterLayout
from shards.reading.grid import Grid

_MAX_SIZE = 900


class QuickLook:
    """Subsamples a scene on `grid` and the first layer of its map, strip by strip, to at most `_MAX_SIZE` px."""

    def __init__(self, bands: list[str], grid: Grid, cell_size: int, layout: RasterLayout) -> None:
        stride = -(-max(grid.height, grid.width) // _MAX_SIZE)
        self.rows, self.columns = np.arange(0, grid.height, stride), np.arange(0, grid.width, stride)
        date_bands, layout_of_dates, date_count = split_channels(bands)
        date_starts = np.arange(0, len(bands), len(bands) // date_count)[:, None]
        date_starts = date_starts[1:] if layout_of_dates == PAIR else date_starts  # a series shows its median
        self.channels = date_starts + next(iter(find_composites(date_bands).values()))  # (dates, 3)
        self.cell_size, self.layout = cell_size, layout
        self.image = np.full((3, len(self.rows), len(self.columns)), np.nan, np.float32)
        self.map = np.zeros(self.image.shape[1:], layout.dtype)

    def add_image(self, top: int, values: np.ndarray) -> None:
        in_strip = (self.rows >= top) & (self.rows < top + values.shape[1])
        images = values[np.ix_(self.channels.ravel(), self.rows[in_strip] - top, self.columns)]
        images = np.sort(images.reshape(*self.channels.shape, *images.shape[1:]), 0)  # NaN is last
        self.image[:, in_strip] = np.take_along_axis(images, np.isfinite(images).sum(0, keepdims=True) // 2, 0)[0]

    def add_map(self, top: int, values: np.ndarray) -> None:
        rows = self.rows // self.cell_size
        in_strip = (rows >= top) & (rows < top + len(values))
        self.map[in_strip] = values[np.ix_(rows[in_strip] - top, self.columns // self.cell_size)]

    def save_png(self, path: Path, scene_name: str, tags: dict[str, str]) -> None:
        class_names, is_valid = [*self.layout.classes.values()], self.map != self.layout.nodata
        if class_names:
            class_indices = np.where(is_valid, np.searchsorted([*self.layout.classes], self.map), -1)
            map_image = colorize_classes(class_indices, assign_class_colors(class_names))
        else:
            values = np.where(is_valid, self.map * self.layout.scale, np.nan)
            scale = Normalize(*np.nanpercentile(values, [1, 99])) if np.isfinite(values).any() else Normalize(0, 1)
            map_image = colorize_values(values, scale)
        titles = [truncate_label(scene_name.rpartition("/")[2], 70), self.layout.layers[0]]
        figure = plot_image_grid({"": [convert_to_rgb(self.image), map_image]}, titles, cell_inches=5.5)
        if class_names:
            add_legend(figure, class_names, np.unique(class_indices[is_valid]))
        else:
            add_colorbar(figure, scale)
        write_bytes(path, encode_png(figure, tags), durable=False)
