"""Rank the locations of scenes by their similarity to example points, with no training."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bimim.cli import run_as_program
from bimim.errors import format_count, require
from bimim.options import parse
from bimim.runtime.inference import start_inference
from bimim.utils.iteration import create_progress_bar
from finetune.commands.embed import build_token_tiling, load_encoder
from finetune.data.feature_files import POINT_SUFFIXES, Row, write_points
from finetune.inference.inputs import Inputs
from finetune.inference.scene_predictor import BAR_FORMAT, ScenePredictor, prepare_model
from finetune.inference.writers import MAP_SUFFIXES, MapProduct, RasterLayout, open_cog_writer
from finetune.labelling.locations import locate_pixels, read_feature_set, thin_locations
from finetune.labelling.options import LocationOptions
from finetune.labelling.similarity import build_similarity_tiling, find_peaks
from finetune.models.series import SeriesEncoder
from shards.reading.raster import CorruptRasterError

log = logging.getLogger("bimim.finetune")
MAX_EXAMPLE_COUNT = 1_000
_LAYOUT, _DEFAULT_SPACING_CELLS = RasterLayout("float32", np.nan, ["similarity"]), 4


@dataclass(kw_only=True)
class SearchOptions(LocationOptions):
    """Compares the imagery in INPUTS with the points of --like, by the features of the encoder of MODEL."""

    like: str | None = None
    """The examples: a CSV with longitude and latitude, or a vector file. A polygon gives one point inside it."""
    like_layer: str | None = None
    """The layer of --like, if it has several."""
    out: str | None = None
    """The best locations as .gpkg, .geojson or .csv, or the similarity everywhere in one scene as .tif."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.like, "--like is required: a file of points that show what to search for.")
        require(not self.after, "--after is for change models. Search one date, or a stack with --time-series.")


def search_similar(options: SearchOptions, model: Any = None, layer_bands: Any = None) -> list[Row]:
    """Return a row for each of the most similar locations, and write `options.out` if it is set.

    `model` and `layer_bands` are those of `finetune.commands.embed.compute_embeddings`.
    """
    like, suffixes = Path(str(options.like)).expanduser(), (*POINT_SUFFIXES, *MAP_SUFFIXES)
    out = options.check_output_file([like], suffixes)
    points = read_feature_set(like, options.like_layer, "--like-layer")
    require(
        0 < len(points.coordinates) <= MAX_EXAMPLE_COUNT, f"{like} must have from 1 to {MAX_EXAMPLE_COUNT:,} points."
    )
    with start_inference(options) as (accelerator, runtime):
        require(accelerator.num_processes == 1, "`bimim search` uses one process. Run it without a launcher.")
        encoder, size = load_encoder(options, model, layer_bands)
        encoder = prepare_model(encoder, runtime)
        inputs = Inputs(options, replace(encoder.config.input, levels=[]))  # features are valid on any level
        options.check_output_file(inputs.list_paths(), suffixes)
        writes_raster = bool(out and out.suffix.lower() in MAP_SUFFIXES)
        require(not writes_raster or len(inputs.sources) == 1, f"{out} takes one scene. Give --out a .gpkg name.")
        encoder = SeriesEncoder(encoder) if options.time_series else encoder
        tiling = build_token_tiling(encoder, runtime, size, len(inputs.channels))
        predictor = ScenePredictor(
            inputs, build_similarity_tiling(inputs, tiling, points, str(like)), [MapProduct("", _LAYOUT)]
        )
        rows = _rank_locations(predictor, options, points.coordinates, out if writes_raster else None)
    require(rows or writes_raster, f"Every location is within --spacing of a point of {like}. Lower --spacing.")
    if len(rows) < options.count and not writes_raster:
        log.warning(f"Only {format_count(len(rows), 'location')} kept --spacing from the others. Lower it for more.")
    if out and not writes_raster:
        write_points(out, "similar", rows)
    if out:
        log.info(f"Written: {out}")
    return rows


def _rank_locations(
    predictor: ScenePredictor, options: SearchOptions, examples: np.ndarray, raster_path: Path | None
) -> list[Row]:
    inputs, rows, spacing = predictor.inputs, list[Row](), options.spacing
    with create_progress_bar("Searching", total=len(inputs.sources), bar_format=BAR_FORMAT, delay=1) as bar:
        for source in inputs.sources:
            try:
                (similarity,), _, grid = predictor.compute_rasters(source, bar)
            except CorruptRasterError as error:
                inputs.skip_unreadable(str(error))
                continue
            require(grid.pixel_sizes, f"{source.name} has no CRS, so it has no locations. Georeference it first.")
            if raster_path:
                with open_cog_writer(raster_path, grid, _LAYOUT, {}) as write_rows:
                    write_rows(0, similarity)
            spacing = _DEFAULT_SPACING_CELLS * float(grid.pixel_size or 0) if spacing is None else spacing
            peaks = find_peaks(similarity[0])
            coordinates, values = locate_pixels(grid, *peaks), similarity[0][peaks]
            for index in thin_locations(coordinates, spacing, options.count, examples):
                (longitude, latitude), value = coordinates[index].tolist(), round(float(values[index]), 4)
                rows.append({"longitude": longitude, "latitude": latitude, "similarity": value, "scene": source.name})
    rows.sort(key=lambda row: -row["similarity"])
    coordinates = np.reshape([(row["longitude"], row["latitude"]) for row in rows], (-1, 2))
    indices = thin_locations(coordinates, spacing or 0, options.count, examples)
    return [{"rank": rank} | rows[index] for rank, index in enumerate(indices, 1)]


def main(arguments: Sequence[str]) -> None:
    options = parse(SearchOptions, arguments, "search", positional=["model", "inputs..."])
    options.print_rows(search_similar(options))


if __name__ == "__main__":
    run_as_program(main)
