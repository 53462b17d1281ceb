"""Propose uncertain and diverse locations to label next."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bimim.cli import run_as_program
from bimim.errors import import_extra, require, require_positive
from bimim.options import parse
from bimim.runtime.inference import start_inference
from finetune.commands.predict import adapt_options
from finetune.data.feature_files import POINT_SUFFIXES, Row, open_layer_writer, write_points
from finetune.data.label_tables import SPLIT_COLUMNS
from finetune.data.point_tables import GEOGRAPHIC_CRS
from finetune.data.records import TRAIN, parse_split_name
from finetune.data.vector_labels import SUGGESTION_COLUMNS
from finetune.inference.inputs import Inputs
from finetune.inference.scene_predictor import prepare_model
from finetune.labelling.candidates import Candidates, find_candidates
from finetune.labelling.locations import FeatureSet, read_feature_set, thin_locations
from finetune.labelling.options import LocationOptions
from finetune.labelling.selection import build_features, select_samples
from finetune.models.task_models import TaskModel, load_task_model

log = logging.getLogger("bimim.finetune")
_LAYER, _LABEL_COLUMN, _DEFAULT_SPACING_PIXELS, _FALLBACK_PIXEL_SIZE = "suggestions", "class", 5, 10
_MAX_FITTED_CANDIDATES = 2_000
_RESERVED_COLUMNS = ("fid", "geom")  # of a GeoPackage


@dataclass(kw_only=True)
class SuggestOptions(LocationOptions):
    """Finds where in INPUTS a label would help the fine-tuned MODEL most."""

    out: str | None = None
    """The points, as .gpkg, .geojson or .csv. Enter each one's class in the empty column `class`."""
    labels: str | None = None
    """The points or polygons that are labelled already. Suggestions avoid them, and a .gpkg at --out gets a copy of
    them, so that it holds all labels for the next run."""
    label_layer: str | None = None
    """The layer of --labels, if it has several."""
    windows: int = 2_000
    """About how many random tiles or chips the model runs on."""
    seed: int = 0
    """The seed of the sample and of the clusters."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "windows")
        require(self.seed >= 0, f"--seed must not be negative, but is {self.seed}.")


def suggest_labels(options: SuggestOptions, model: Any = None) -> list[Row]:
    """Return a row for each suggestion, the most uncertain first, and write `options.out` if it is set.

    A loaded `model` replaces `options.model`.
    """
    out = options.check_output_file([options.labels], POINT_SUFFIXES)
    labelled = (
        read_feature_set(Path(options.labels).expanduser(), options.label_layer, "--label-layer")
        if options.labels
        else None
    )
    with start_inference(options) as (accelerator, runtime):
        require(accelerator.num_processes == 1, "`bimim suggest` uses one process. Run it without a launcher.")
        model = prepare_model(model or load_task_model(options.model), runtime)
        require(
            isinstance(model, TaskModel) and len(model.config.classes) > 1,
            f"{options.model} predicts no classes, so it has no uncertainty. Give a model that was trained on classes.",
        )
        inputs = Inputs(adapt_options(options, model), model.encoder.config.input)
        options.check_output_file(inputs.list_paths(), POINT_SUFFIXES)
        candidates = find_candidates(model, inputs, runtime, options.windows, options.seed)
    rows = _select_rows(model, _thin_candidates(candidates, model, options, labelled), options)
    if len(rows) < options.count:
        log.warning(f"Only {len(rows):,} sampled locations are far enough apart. Lower --spacing, or raise --windows.")
    if out and labelled and out.suffix.lower() == ".gpkg":
        _write_with_labels(out, rows, labelled)
    elif out:
        write_points(out, _LAYER, rows)
    if out:
        log.info(f"{out}: enter the class of the {len(rows):,} suggested points, then pass the file as --labels.")
    return rows


def _thin_candidates(
    candidates: Candidates, model: TaskModel, options: SuggestOptions, labelled: FeatureSet | None
) -> Candidates:
    """Of the candidates that are near each other, keep the most uncertain. Omit those at `labelled`."""
    order, excluded = np.argsort(candidates.margins, kind="stable"), np.zeros((0, 2))
    if labelled:
        excluded = labelled.coordinates
    if labelled and labelled.shapes is not None:
        shapely = import_extra("shapely", "vector")
        covered = shapely.STRtree(shapely.points(candidates.coordinates)).query(labelled.shapes, "intersects")[1]
        order = order[~np.isin(order, covered)]
    pixel_count = model.config.chip_size / 2 if model.resizes_input else _DEFAULT_SPACING_PIXELS
    spacing = pixel_count * (model.encoder.config.input.pixel_size or _FALLBACK_PIXEL_SIZE)
    spacing = spacing if options.spacing is None else options.spacing
    indices = order[thin_locations(candidates.coordinates[order], spacing, len(order), excluded)]
    require(len(indices), "Every sampled location is labelled or lacks data. Lower --spacing, or give more imagery.")
    return candidates.select_rows(indices)


def _select_rows(model: TaskModel, candidates: Candidates, options: SuggestOptions) -> list[Row]:
    descriptor, images = model.build_descriptor(), torch.from_numpy(candidates.images)
    descriptor.fit_whitening(images[:: len(images) // _MAX_FITTED_CANDIDATES + 1])
    descriptors = torch.cat([*map(descriptor, images.split(_MAX_FITTED_CANDIDATES))]).flatten(1).numpy()
    features = build_features(candidates.probabilities, descriptors)
    return [
        {
            "rank": rank,
            **dict(zip(("longitude", "latitude"), candidates.coordinates[index].tolist(), strict=True)),
            _LABEL_COLUMN: None,
            "predicted": model.config.classes[candidates.probabilities[index].argmax()],
            "margin": round(float(candidates.margins[index]), 4),
            "scene": candidates.scene_names[index],
        }
        for rank, index in enumerate(select_samples(candidates.margins, features, options.count, options.seed), 1)
    ]


def _write_with_labels(out: Path, rows: list[Row], labelled: FeatureSet) -> None:
    """Write the features of `labelled`, then `rows` with their columns empty. A split column gets `train`."""
    shapely, labelled_count = import_extra("shapely", "vector"), len(labelled.coordinates)
    points = shapely.points([(row["longitude"], row["latitude"]) for row in rows])
    shapes = np.concatenate(
        [shapely.points(labelled.coordinates) if labelled.shapes is None else labelled.shapes, points]
    )
    added = {name: [None] * labelled_count + [row[name] for row in rows] for name in SUGGESTION_COLUMNS}
    columns: dict[str, Any] = {}
    for name, values in labelled.columns.items():
        is_split = name.lower() in SPLIT_COLUMNS and any(parse_split_name(str(value)) == TRAIN for value in values)
        if name.lower() not in (*added, *_RESERVED_COLUMNS):
            columns[name] = [*values, *[TRAIN if is_split else None] * len(rows)]
    geometry_type = "Unknown" if shapely.get_type_id(shapes).any() else "Point"
    with open_layer_writer(out, _LAYER, GEOGRAPHIC_CRS, geometry_type) as writer:
        writer.write_features(shapes, columns | added)


def main(arguments: Sequence[str]) -> None:
    options = parse(SuggestOptions, arguments, "suggest", positional=["model", "inputs..."])
    options.print_rows(suggest_labels(options))


if __name__ == "__main__":
    run_as_program(main)
