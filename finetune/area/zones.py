"""Named polygons on a class map, and the area of each class within them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.features import geometry_mask
from rasterio.windows import Window

from bimim.errors import UserError, format_truncated_list, import_extra, require
from finetune.area.class_map import MAX_CLASS_COUNT, Block, ClassAreas, ClassMap
from finetune.data.vector_labels import VectorFile
from shards.reading.grid import Grid

_NAME_COLUMNS = ("zone", "name", "region", "district", "id")


class Zones:
    """Features with one name form one zone. Zones may overlap, and a pixel belongs to those that contain its centre."""

    def __init__(self, path: Path, column: str | None, layer: str | None, class_map: ClassMap) -> None:
        self.shapely, self.grid = import_extra("shapely", "vector"), class_map.grid
        file = VectorFile(path, layer, layer_flag="--zone-layer")
        feature_names, selection = _read_zone_names(file, column), file.select_shapes(self.grid, class_map.name)
        require(len(selection.shapes), f"No polygon of {path} lies on {class_map.name}. Check the CRS of both.")
        require((self.shapely.get_dimensions(selection.shapes) == 2).all(), f"{path} must contain only polygons.")
        self.names, self.shapes = [*dict.fromkeys(feature_names)], selection.shapes
        self._shape_names = [feature_names[index] for index in file.feature_indices[selection.shape_indices]]
        self._tree = self.shapely.STRtree(self.shapes)

    def add_block(self, block: Block, areas_by_zone: dict[str, ClassAreas]) -> None:
        grid, shapes_by_name = self.grid.crop_to_window(block.window), defaultdict(list)
        for index in self._tree.query(self.shapely.box(*grid.compute_bounds())):
            shapes_by_name[self._shape_names[index]].append(self.shapes[index])
        for name, shapes in shapes_by_name.items():
            if window := _find_window(self.shapely.total_bounds(shapes), grid):
                crop, slices = grid.crop_to_window(window), window.toslices()
                is_inside = geometry_mask(shapes, (crop.height, crop.width), crop.transform, invert=True)
                is_inside &= block.is_valid[slices]
                areas_by_zone[name].add_pixels(block.codes[slices][is_inside], block.hectares[slices][is_inside])

    def find_members(self, coordinates: np.ndarray) -> dict[str, list[int]]:
        """Return, for each zone, the indices of the `coordinates` (N, 2) whose pixels belong to it."""
        centres = self.grid.transform @ tuple(np.floor(~self.grid.transform @ tuple(coordinates.T)) + 0.5)
        members: dict[str, set[int]] = {name: set() for name in self.names}
        for point_index, shape_index in self._tree.query(self.shapely.points(*centres), "intersects").T.tolist():
            members[self._shape_names[shape_index]].add(point_index)
        return {name: sorted(indices) for name, indices in members.items()}


def measure_areas(class_map: ClassMap, zones: Zones | None) -> tuple[ClassAreas, dict[str, ClassAreas]]:
    """Return the areas of the entire map, and those of each zone."""
    areas, areas_by_zone = ClassAreas(), {name: ClassAreas() for name in zones.names} if zones else {}
    for block in class_map.iterate_blocks():
        selection = ... if block.is_valid.all() else block.is_valid  # a view, where no copy is needed
        areas.add_pixels(block.codes[selection].ravel(), block.hectares[selection].ravel())
        message = f"{class_map.name} has over {MAX_CLASS_COUNT:,} different values, so it is not a class map."
        require(len(areas.hectares) <= MAX_CLASS_COUNT, message)
        if zones:
            zones.add_block(block, areas_by_zone)
    require(areas.hectares, f"Every pixel of {class_map.name} is nodata.")
    return areas, areas_by_zone


def _read_zone_names(file: VectorFile, column: str | None) -> list[str]:
    """A feature without a name is named by its position in the file."""
    if column:
        matches = [name for name in file.attributes if name == column.lower()]
    else:
        matches = [name for name in _NAME_COLUMNS if name in file.attributes][:1] or [*file.attributes]
    if len(matches) > 1 or (column and not matches):
        attribute_names = format_truncated_list(file.attributes, 12) or "none"
        raise UserError(f"{file.name} has the attributes {attribute_names}. Select the name with --zone-column.")
    texts = file.attributes[matches[0]] if matches else [""] * file.feature_count
    return [text or f"feature {number}" for number, text in enumerate(texts, 1)]


def _find_window(bounds: Any, grid: Grid) -> Window | None:
    """Return the pixels of `grid` that `bounds` (west, south, east, north) cover, or None if there is none."""
    corners = np.array(~grid.transform @ (bounds[[0, 0, 2, 2]], bounds[[1, 3, 1, 3]]))
    start = np.floor(corners.min(1)).clip(min=0).astype(int)
    size = np.minimum(np.ceil(corners.max(1)), (grid.width, grid.height)).astype(int) - start
    return Window(*start.tolist(), *size.tolist()) if size.min() > 0 else None
