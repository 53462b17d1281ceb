"""Classify chips into a CSV file, or map scenes into Cloud-Optimized GeoTIFFs or polygons."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from bimim.cli import run_as_program
from bimim.dates import PAIR, SERIES
from bimim.errors import import_extra, require
from bimim.options import parse
from bimim.pretrained.loading import check_image_encoder, from_pretrained
from bimim.runtime.distributed import run_on_main, run_with_heartbeat
from bimim.runtime.inference import InferenceRuntime, TensorFunction, start_inference
from bimim.utils.files import check_output_path
from finetune.data.point_series import PointTable, is_point_table
from finetune.inference.chip_predictor import predict_chips
from finetune.inference.inputs import ChipMetadata, InputOptions, Inputs
from finetune.inference.polygons import MAX_SIEVED_PIXELS, POLYGON_SUFFIX, write_polygons
from finetune.inference.scene_predictor import ScenePredictor, initialize_for_inputs, prepare_model
from finetune.inference.sliding_window import DEFAULT_OVERLAP, Tiling
from finetune.inference.uncertainty import build_confidence_product, build_novelty_function, build_novelty_product
from finetune.inference.writers import MAP_SUFFIXES, MapProduct, RasterLayout, check_table_path
from finetune.models.change import compute_change_score
from finetune.models.task_models import TaskModel, load_task_model
from finetune.tasks.base import get_task
from shards.reading.cloud_masks import has_cloud_class
from shards.tables import write_table

log = logging.getLogger("bimim.finetune")
Options = TypeVar("Options", bound=InputOptions)
_POINT_BATCH_SIZE = 1024


@dataclass(kw_only=True)
class PredictOptions(InputOptions):
    """Applies the fine-tuned MODEL to the imagery in INPUTS. With --after, an encoder gives a change score."""

    out: str | None = None
    """A .tif for the map of one scene, a directory for several, a .gpkg for polygons, or a .csv for chips."""
    probabilities: bool = False
    """Also write the class probabilities. They are more columns, or <map>_probabilities.tif in percent."""
    confidence: bool = False
    """Also write <map>_confidence.tif: the probability of the mapped class, in percent."""
    novelty: bool = False
    """Also write <map>_novelty.tif, or the column `novel`: 1 where the imagery is unlike anything in training."""
    min_area: float = 0.0
    """The minimum mapping unit of polygons, in hectares. A smaller region joins its largest neighbour."""
    overlap: float = DEFAULT_OVERLAP
    """The fraction of a tile that overlaps the next tile."""
    quick_look: bool | None = None
    """Write a PNG beside each map. By default that is done for up to 20 scenes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.overlap <= 0.75, f"--overlap must be from 0 to 0.75, not {self.overlap}.")
        require(self.min_area >= 0, f"--min-area must not be negative, but is {self.min_area}.")
        has_polygons = str(self.out).lower().endswith(POLYGON_SUFFIX)
        require(
            has_polygons or not self.min_area, f"--min-area applies to polygons. Give --out a {POLYGON_SUFFIX} name."
        )


def main(arguments: Sequence[str]) -> None:
    options = parse(PredictOptions, arguments, "predict", positional=["model", "inputs..."])
    require(options.out, "--out is required: a .tif, .gpkg or .csv file, or a directory.")
    predict_map(options)


def predict_map(options: PredictOptions, model: Any = None, template: Any = None) -> Any:
    """Write the predictions and return `options.out` or, without it, return arrays of the kind of `template`.

    A loaded `model` replaces `options.model`.
    """
    suffixes = (*MAP_SUFFIXES, POLYGON_SUFFIX, ".csv")
    out = options.out and check_output_path(options.out, options.input_paths, suffixes=suffixes)
    with start_inference(options) as (accelerator, runtime):
        model = prepare_model(model, runtime) if model else _load_model(options).to(runtime.device).eval()
        options = adapt_options(options, model)
        if out and out.suffix.lower() == ".csv":
            _write_table(model, options, out, accelerator, runtime)
        else:
            predictor = _build_predictor(model, options, runtime)
            if not out:
                maps = predictor.compute_maps(template)
                return maps[0] if len(maps) == 1 else tuple(maps)
            if out.suffix.lower() == POLYGON_SUFFIX:
                _write_map_and_polygons(model, options, out, predictor, accelerator)
            else:
                predictor.write_maps(model, out, accelerator, options.quick_look)
        log.info(f"Written: {out}")
    return out


def _load_model(options: PredictOptions) -> Any:
    if not options.after:
        return load_task_model(options.model)
    return initialize_for_inputs(options) or from_pretrained(options.model)


def adapt_options(options: Options, model: Any) -> Options:
    """Return `options` with the dates and the cloud masking that `model` implies."""
    if not isinstance(model, TaskModel):
        require(options.after, "The model is an encoder without classes. Fine-tune it first.")
        check_image_encoder(model, options.model)
        return options
    name, layout = options.model, model.date_layout
    require(options.after or layout != PAIR, f"{name} detects change. Give the second date with --after.")
    require(not options.after or layout == PAIR, f"{name} is no change model. Train one with --config change.")
    require(not options.time_series or layout == SERIES, f"{name} was trained without --time-series. Leave it out.")
    keeps_clouds = options.mask_clouds is None and has_cloud_class(model.config.classes)
    return replace(options, time_series=layout == SERIES, mask_clouds=False if keeps_clouds else options.mask_clouds)


def _has_point_table(options: PredictOptions) -> bool:
    return options.time_series and any(map(is_point_table, options.input_paths))


def _build_predictor(model: Any, options: PredictOptions, runtime: InferenceRuntime) -> ScenePredictor:
    require(not _has_point_table(options), "The input is a table of points. Give --out a .csv name.")
    if not isinstance(model, TaskModel):
        for name in ("probabilities", "confidence", "novelty"):
            require(not getattr(options, name), f"An encoder's change score has no --{name}. Leave that out.")
        inputs, size = Inputs(options, replace(model.config.input, levels=[])), model.config.image_size
        score_tiles = partial(compute_change_score, model)
        product = MapProduct("", RasterLayout("float32", np.nan, ["change_score"]))
        return ScenePredictor(
            inputs, Tiling.create(score_tiles, runtime, len(inputs.channels), size, options.overlap), [product]
        )
    inputs, task = Inputs(options, model.encoder.config.input), get_task(model.config.task)
    products = task.build_products(model, runtime, options.probabilities)
    tiling = task.build_tiling(model, runtime, options.overlap)
    if options.confidence:
        require(products[0].layout.classes, f"{options.model} maps no single class, so it has no --confidence.")
        products.append(build_confidence_product())
    if (options.confidence or options.probabilities) and not model.config.temperature and len(model.config.classes) > 1:
        log.warning(f"{options.model} is not calibrated, so its probabilities may be too high or too low.")
    if options.novelty:
        products.append(build_novelty_product(build_novelty_function(model, options.model), runtime, tiling.cell_size))
    return ScenePredictor(inputs, tiling, products)


def _write_map_and_polygons(
    model: Any, options: PredictOptions, out: Path, predictor: ScenePredictor, accelerator: Accelerator
) -> None:
    """The raster is kept beside `out`, so that polygons with another --min-area do not run the model again."""
    inputs, map_path = predictor.inputs, out.with_name(f"{out.stem}_classes.tif")
    require(predictor.products[0].layout.classes, f"{options.model} maps no single class. Give --out a .tif name.")
    scene_count = len(inputs.sources)
    require(scene_count == 1, f"The input has {scene_count} scenes, but {out.name} takes one. Join them with --mosaic.")
    with inputs.schema.open_scene(inputs.sources[0]) as scene:
        require(scene.grid.pixel_sizes, f"{scene.name} has no CRS, which polygons need. Give --out a .tif name.")
        require(
            not options.min_area or scene.grid.height * scene.grid.width <= MAX_SIEVED_PIXELS,
            f"{scene.name} has over {MAX_SIEVED_PIXELS:,} pixels, the limit of --min-area. Select a part with --aoi.",
        )
    for module in ("pyogrio", "shapely"):
        import_extra(module, "vector")
    run_on_main(accelerator, lambda: check_table_path(out, inputs.list_paths(), options.overwrite))
    predictor.write_maps(model, map_path, accelerator, options.quick_look, keeps_finished=True)
    run_with_heartbeat(accelerator, lambda: write_polygons(map_path, out, options.min_area))


def _predict_points(
    model: TaskModel, options: PredictOptions, function: TensorFunction, runtime: InferenceRuntime
) -> list[tuple[ChipMetadata, np.ndarray]]:
    require(len(options.inputs) == 1, "Give one table of points, and no other input.")
    require(model.input_mode == "window", f"{options.model} takes chips, and {options.inputs[0]} holds points.")
    points = PointTable.read_csv(Path(options.inputs[0]).expanduser(), options, model.bands)
    points.check_units(model.encoder.config.input)
    batches = torch.from_numpy(points.values).flatten(1)[..., None, None].split(_POINT_BATCH_SIZE)
    outputs = torch.cat([*map(runtime.wrap_function(function), batches)]).cpu().numpy()
    rows = zip(points.names, points.has_data.tolist(), points.coordinates, outputs, strict=True)
    return [(ChipMetadata(name, has_data, 0, *location or (None, None)), row) for name, has_data, location, row in rows]


def _write_table(
    model: TaskModel, options: PredictOptions, out: Path, accelerator: Accelerator, runtime: InferenceRuntime
) -> None:
    """Write a row for each chip, or for each point of a table."""
    is_dense = not isinstance(model, TaskModel) or get_task(model.config.task).target_format.is_dense
    require(
        _has_point_table(options) or not is_dense,
        f"{options.model} labels pixels. Give --out a .tif name or a directory.",
    )
    config, task = model.config, get_task(model.config.task)
    inputs = None if _has_point_table(options) else Inputs(options, model.encoder.config.input)
    input_paths = inputs.list_paths() if inputs else options.input_paths
    run_on_main(accelerator, lambda: check_table_path(out, input_paths, options.overwrite))
    mark_novel_samples = build_novelty_function(model, options.model) if options.novelty else None

    def compute_probabilities(images: Tensor) -> Tensor:
        """With --novelty, the last column is 1 for a novel sample."""
        probabilities = task.compute_probabilities(model(images).float())
        if not mark_novel_samples:
            return probabilities
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([probabilities, mark_novel_samples(images)[:, 0].float()], 1)

    def format_row(chip: ChipMetadata, outputs: np.ndarray) -> list[Any]:
        probabilities = outputs[: len(config.classes)]
        selected = [
            (config.classes[index], str(config.codes[index]), f"{probabilities[index]:.4f}")
            for index in task.select_classes(probabilities)
        ]
        cells = ["|".join(entry[column] for entry in selected) for column in range(3)]
        cells += [str(int(outputs[-1]))] if options.novelty else []
        cells += [f"{probability:.4f}" for probability in probabilities] if options.probabilities else []
        cells = cells if chip.has_data else [""] * len(cells)
        return [chip.name, *cells[:3], chip.longitude, chip.latitude, *cells[3:]]

    if inputs:
        chips = predict_chips(inputs, compute_probabilities, config.image_size, config.chip_size, accelerator, runtime)
    else:
        chips = _predict_points(model, options, compute_probabilities, runtime)
    header = ["name", "class", "code", "confidence", "longitude", "latitude", *["novel"] * options.novelty]
    header += [f"p_{name}" for name in config.classes if options.probabilities]
    run_with_heartbeat(accelerator, lambda: write_table(out, header, (format_row(*chip) for chip in chips)))


if __name__ == "__main__":
    run_as_program(main)
