"""Assigns polygons and points to the images that they lie on, and reports those that label nothing."""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np
from affine import Affine

from bimim.errors import UserError, format_count, require
from finetune.data.chip_dataset import ChipDataset
from finetune.data.records import DataOptions, Example, LabelledSet
from finetune.data.vector_labels import VectorFile, VectorLabels
from shards.reading.grid import Grid
from shards.reading.scene import Scene
from shards.reading.source import Source

log = logging.getLogger("bimim.finetune")


def attach_vectors(images: list[Source], vectors: VectorFile, options: DataOptions) -> LabelledSet:
    """Return an example for each of `images` that has a shape. Points with swapped axes are rejected."""
    is_covered, examples, grids = np.ones(vectors.feature_count, bool), [], []
    is_covered[vectors.feature_indices] = False
    read_options = replace(options.extract_read_options(), bands=None)  # --bands may name those of --extra
    for image in images:
        try:
            with Scene(image, read_options) as scene:
                grids.append(scene.grid)
        except UserError:  # it fails again when it is read, and is reported there
            examples.append(Example(image, mask=vectors.create_empty_selection()))
            continue
        selection = vectors.select_shapes(grids[-1], image.name)
        is_covered[vectors.feature_indices[selection.shape_indices]] = True
        examples += [Example(image, mask=selection)] if len(selection.shapes) else []
    if grids and len(outside_indices := np.flatnonzero(~is_covered)):
        _check_axes(vectors, outside_indices, grids)
        area = " or --aoi" * (options.aoi is not None)
        require(
            examples,
            f"Every feature of {vectors.name} lies outside {options.data_name}{area} "
            f"({vectors.locations.format_indices(outside_indices)}). Check the files and their CRS.",
        )
        log.warning(
            f"{len(outside_indices)} of the {vectors.feature_count} features in {vectors.name} lie outside the "
            f"imagery{area}, and are not used: {vectors.locations.format_indices(outside_indices)}."
        )
    require(examples, f"No feature of {vectors.name} has a shape.")
    return LabelledSet(examples)


def _check_axes(vectors: VectorFile, outside_indices: np.ndarray, grids: list[Grid]) -> None:
    if len(indices := vectors.find_swapped_points(outside_indices, grids)):
        raise UserError(
            f"{vectors.name} has {format_count(len(indices), 'point')} that would lie on the imagery if longitude and "
            f"latitude were swapped: {vectors.locations.format_indices(indices)}. Swap them, or remove the points."
        )


def report_unused_points(dataset: ChipDataset) -> None:
    """Warn of the labelled points within the images' bounds that gave no label to any chip."""
    examples, chip_indices = dataset.labelled.examples, defaultdict(list)
    if not isinstance(first := examples[0].mask, VectorLabels) or dataset.options.label_step > 1:
        return
    import shapely

    for chip_index, chip in enumerate(dataset.chips):
        chip_indices[chip.example_index].append(chip_index)
    candidates, used = set[int](), set[int]()
    for example_index, example in enumerate(examples):
        labels: VectorLabels = example.mask
        is_point = (shapely.get_dimensions(labels.shapes) == 0) & dataset.find_class_labels(labels.values)
        if not is_point.any():
            continue
        coordinates, features = shapely.get_coordinates(labels.shapes[is_point]), labels.feature_indices[is_point]
        candidates.update(features.tolist())
        for chip_index in chip_indices[example_index]:
            chip = dataset.chips[chip_index]
            columns, rows = np.floor(~Affine(*chip.footprint.transform) @ coordinates.T).astype(int)
            is_inside = (rows >= 0) & (rows < chip.shape[0]) & (columns >= 0) & (columns < chip.shape[1])
            stored = dataset.read_chips([chip_index], labels=True).decode_chips()[0, 0].numpy()
            used.update(features[is_inside][np.isfinite(stored[rows[is_inside], columns[is_inside]])].tolist())
    if unused := sorted(candidates - used):
        log.warning(
            f"{first.name} has {format_count(len(unused), 'point')} on cloud, on nodata, outside --aoi or on the pixel "
            f"of another class, which cannot be used: {first.locations.format_indices(unused)}."
        )
