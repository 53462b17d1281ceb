"""Compute one embedding vector for each chip, or a raster of tokens for each scene."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bimim.bands import parse_bands
from bimim.cli import run_as_program
from bimim.errors import import_extra, require
from bimim.models.encoders import Encoder
from bimim.models.series import SeriesEncoder
from bimim.options import parse
from bimim.pretrained.band_transfer import transfer_bands
from bimim.pretrained.loading import check_image_encoder, from_pretrained
from bimim.runtime.distributed import run_on_main
from bimim.runtime.inference import InferenceRuntime, start_inference
from bimim.utils.files import check_output_path, write_atomically
from finetune.inference.arrays import convert_vectors
from finetune.inference.chip_predictor import predict_chips
from finetune.inference.inputs import ChipMetadata, InputOptions, Inputs
from finetune.inference.scene_predictor import ScenePredictor, initialize_for_inputs, prepare_model
from finetune.inference.sliding_window import Tiling
from finetune.inference.writers import MAP_SUFFIXES, MapProduct, RasterLayout, check_table_path

log = logging.getLogger("bimim.finetune")
_TABLE_SUFFIXES = (".parquet", ".npz")


@dataclass(kw_only=True)
class EmbedOptions(InputOptions):
    """Applies the encoder of MODEL to the imagery in INPUTS."""

    out: str | None = None
    """A .parquet or .npz for one vector for each chip; a .tif, or a directory of them, for rasters of tokens."""


def main(arguments: Sequence[str]) -> None:
    options = parse(EmbedOptions, arguments, "embed", positional=["model", "inputs..."])
    require(options.out, "--out is required: a .parquet, .npz or .tif file, or a directory.")
    compute_embeddings(options)


def compute_embeddings(
    options: EmbedOptions, model: Any = None, template: Any = None, pooled: bool | None = None, layer_bands: Any = None
) -> Any:
    """Write the embeddings and return `options.out` or, without it, return an array of the kind of `template`.

    Args:
        options: The command's options.
        model: A loaded model, which replaces `options.model`.
        template: The caller's input.
        pooled: Without `options.out`, whether to return vectors. By default that is done for several images.
        layer_bands: The bands of an in-memory input. An encoder is adapted to them if they lack one of its own.
    """
    out = options.out and check_output_path(options.out, options.input_paths, suffixes=_TABLE_SUFFIXES + MAP_SUFFIXES)
    require(not options.after, "--after is for `bimim predict`, which maps the distance of two dates' embeddings.")
    with start_inference(options) as (accelerator, runtime):
        encoder, size = load_encoder(options, model, layer_bands)
        encoder = prepare_model(encoder, runtime) if model else encoder.to(runtime.device).eval()
        inputs = Inputs(options, replace(encoder.config.input, levels=[]))  # features are valid on any level
        encoder = SeriesEncoder(encoder) if options.time_series else encoder
        pooled = len(inputs.sources) > 1 if pooled is None else pooled
        if out.suffix.lower() in _TABLE_SUFFIXES if out else pooled:
            if out:
                run_on_main(accelerator, lambda: check_table_path(out, inputs.list_paths(), options.overwrite))
                if out.suffix.lower() == ".parquet":
                    import_extra("pyarrow.parquet", "parquet")
            chips = predict_chips(inputs, encoder.compute_pooled_features, size, size, accelerator, runtime)
            vectors = np.stack([vector if chip.has_data else np.full_like(vector, np.nan) for chip, vector in chips])
            if not out:
                return convert_vectors(vectors, template)
            run_on_main(accelerator, lambda: _write_vectors(out, [chip for chip, _ in chips], vectors))
        else:
            layout = RasterLayout("float32", np.nan, [f"feature_{index}" for index in range(encoder.num_features)])
            tiling = build_token_tiling(encoder, runtime, size, len(inputs.channels))
            predictor = ScenePredictor(inputs, tiling, [MapProduct("", layout)])
            if not out:
                return predictor.compute_maps(template)[0]
            predictor.write_maps(encoder, out, accelerator, has_quick_look=False)
        log.info(f"Written: {out}")
    return out


def build_token_tiling(
    encoder: Encoder | SeriesEncoder, runtime: InferenceRuntime, image_size: int, channel_count: int = 0
) -> Tiling:
    def compute_tokens(tiles: torch.Tensor) -> torch.Tensor:
        return encoder.compute_feature_map(tiles).permute(0, 3, 1, 2)

    tile_size = image_size + -image_size % encoder.config.stride
    return Tiling.create(
        compute_tokens, runtime, channel_count or len(encoder.bands), tile_size, cell_size=encoder.config.stride
    )


def load_encoder(options: InputOptions, model: Any, layer_bands: Any) -> tuple[Any, int]:
    """Return the encoder, and the image size that it was trained at."""
    if encoder := initialize_for_inputs(options):
        return encoder, encoder.config.image_size
    model = model or from_pretrained(options.model)
    check_image_encoder(model, options.model)
    if model.kind == "encoder" and (options.bands or layer_bands):
        bands = parse_bands(options.bands or layer_bands)
        if bands != model.bands and (options.bands or {*model.bands} - {*bands}):
            model = transfer_bands(model, bands)
    return model.encoder, model.config.image_size


def _write_vectors(out: Path, chips: list[ChipMetadata], vectors: np.ndarray) -> None:
    columns = {"name": np.array([chip.name for chip in chips])}
    columns |= {axis: np.array([getattr(chip, axis) for chip in chips], float) for axis in ("longitude", "latitude")}
    with write_atomically(out) as temporary_path, temporary_path.open("wb") as file:
        if out.suffix.lower() == ".parquet":
            arrow = import_extra("pyarrow", "parquet")
            embedding = arrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            arrow.parquet.write_table(arrow.table(columns | {"embedding": embedding}), file)
        else:
            np.savez(file, allow_pickle=False, **columns, embedding=vectors)


if __name__ == "__main__":
    run_as_program(main)
