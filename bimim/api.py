"""The Python API: one function for each main command.

Keyword arguments are the command's flags, with the same recipes and defaults: `--batch-size 8` is `batch_size=8`, and
`--optimizer.lr 1e-4` is `optimizer={"lr": 1e-4}`. `bimim COMMAND --help-all` lists them. A path is a string or a
`Path`. A model is a reference (`bimim-tiny-s2`, a directory, a Hub id or a URL), a `RunResult` or a loaded model.
Invalid input raises `bimim.UserError`.

Progress is logged to the logger `bimim`, and to standard error if the program has configured no logging.
"""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from bimim.api_calls import (
    Bands,
    Imagery,
    Model,
    PathLike,
    build_training_result,
    convert_imagery,
    get_model_source,
    make_absolute,
    resolve_model,
    start_call,
)
from bimim.errors import require
from bimim.results import ImageryResult, RunResult, ShardResult


def inspect_imagery(
    source: Imagery,
    *,
    bands: Bands | None = None,
    file_bands: Bands | None = None,
    picture: PathLike | None = None,
    **options: Any,
) -> ImageryResult:
    """Report what would be read from imagery, as `bimim inspect` does.

    Args:
        source: One or more files, directories, products, archives, URLs or STAC, or a NumPy array or xarray object.
        bands: The bands to read. For an array without band names, the names of its layers.
        file_bands: The bands in each multi-band file, in order, if the file does not name them.
        picture: A PNG file to write a quicklook to.
        **options: The command's other flags.
    """
    with start_call("inspect") as call:
        sources, bands = convert_imagery(source, bands)
        parsed = call.parse_options("InspectOptions", options, bands=bands, file_bands=file_bands, picture=picture)
        parsed.paths = sources
        metadata = call.module.inspect_imagery(parsed)
        return ImageryResult(call.module.format_metadata(metadata), metadata)


def read_image(source: Imagery, *, bands: Bands | None = None, window: Any = None, **options: Any) -> Any:
    """Read one scene into memory, as a model takes it.

    Args:
        source: A file, a directory of band files, a product, an archive or a URL, or a NumPy array or xarray object.
        bands: The bands to read, in order. For an array without band names, the names of its layers.
        window: A `rasterio.windows.Window` on the grid of the finest band. By default, the full scene.
        **options: The other reading flags of `bimim inspect`, such as `aoi`, `file_bands` and `offset`.

    Returns:
        A `shards.Image`, whose `values` are float32 (bands, height, width) with NaN for nodata.
    """
    with start_call("inspect") as call:
        # Building a parser takes longer than reading a chip.
        options = vars(call.parse_options("SelectionOptions", options)) if options else {}
        return import_module("shards").read_image(source, window=window, **(options | {"bands": bands}))


def build_shards(
    sources: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    bands: Bands | None = None,
    chip: int | None = None,
    workers: int | None = None,
    **options: Any,
) -> ShardResult:
    """Cut imagery into chips and pack them into shards for pretraining, as `bimim shard` does.

    Args:
        sources: One or more files, directories, products, archives, URLs or STAC.
        out: The output directory; required. An interrupted build resumes when the call is repeated.
        bands: The bands to store.
        chip: The chip size in pixels. By default, images up to 512 px are not cut, and larger ones are cut at 128.
        workers: The number of processes; by default, one for each core.
        **options: The command's other flags.
    """
    with start_call("shard") as call:
        sources = [sources] if isinstance(sources, str | os.PathLike) else sources
        parsed = call.parse_options(
            "ShardOptions", options, sources=sources, out=out, bands=bands, chip=chip, workers=workers
        )
        manifest = call.module.build_shards(parsed)
        summary = call.module.format_manifest(manifest, parsed)
        return ShardResult(summary, make_absolute(parsed.out), manifest.samples, [*manifest.bands])


def build_index(
    sources: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    file_bands: Bands | None = None,
    modalities: str | Sequence[str] | None = None,
    **options: Any,
) -> ShardResult:
    """Index tars, zipped Zarr or Parquet files so that pretraining streams them in place, as `bimim index` does.

    Args:
        sources: One or more files, directories or brace patterns, on disk or at an http, s3 or hf URL.
        out: The output directory; required. Repeating the call resumes or updates the index.
        file_bands: The bands in each member, in order, unless the set is a known one or its members name them.
        modalities: The directories or members to join by key, such as `["S2L2A", "S1GRD"]`.
        **options: The command's other flags.
    """
    with start_call("index") as call:
        sources = [sources] if isinstance(sources, str | os.PathLike) else sources
        parsed = call.parse_options(
            "IndexOptions", options, sources=sources, out=out, file_bands=file_bands, modalities=modalities
        )
        manifest = call.module.index_sources(parsed)
        summary = call.module.format_index(call.module.describe_index(manifest, parsed.out))
        return ShardResult(summary, make_absolute(parsed.out), manifest.samples, [*manifest.bands])


def pretrain_encoder(
    data: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    init: Model | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> RunResult:
    """Pretrain an encoder on shards, as `bimim pretrain` does. Repeating the call resumes the run.

    Args:
        data: One or more shard sets, indexes or tars, or the result of `build_shards` or `build_index`; required
            unless `config` sets it.
        out: The run directory; required unless `config` sets it.
        config: A recipe's name or a YAML file; by default, `nano`. Keyword arguments override it.
        init: The model to continue from, a public checkpoint, `timm:<name>` or `random`.
        steps: The number of updates. It overrides `epochs`.
        epochs: The number of passes over the data.
        batch_size: Images in one update, over all ranks.
        **options: The command's other flags.

    Raises:
        KeyboardInterrupt: The run was stopped by a signal or a `stop` file, after it saved a checkpoint.
    """
    with start_call("pretrain") as call:
        schedule = {"steps": steps, "epochs": epochs, "batch_size": batch_size}
        init = call.convert_to_reference(init, out)
        flags = call.format_flags("PretrainOptions", options, data=data, out=out, config=config, init=init, **schedule)
        parsed = call.module.parse_arguments(flags)
        return build_training_result(call.module.pretrain(parsed), parsed.out)


def finetune_model(
    data: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    labels: PathLike | None = None,
    after: PathLike | None = None,
    time_series: bool | None = None,
    config: PathLike | None = None,
    init: Model | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> RunResult:
    """Train a model on labels and evaluate it, as `bimim finetune` does. Repeating the call resumes the run.

    Args:
        data: One or more labelled datasets, or the imagery or STAC for `labels`; required unless `config` sets it.
        out: The run directory; required unless `config` sets it.
        labels: A label raster, a directory of masks, a CSV file, or a file of polygons or points.
        after: The second date of `data`, for change detection.
        time_series: Whether the dates of one footprint are one sample.
        config: A recipe's name or a YAML file; by default, the labels select the recipe. Keyword arguments override it.
        init: The model to start from, a public checkpoint, `timm:<name>` or `random`; by default, `bimim-tiny-s2`.
        steps: The number of updates. It overrides `epochs`.
        epochs: The number of passes over the training data.
        batch_size: Samples in one update, over all ranks.
        **options: The command's other flags.

    Raises:
        KeyboardInterrupt: The run was stopped by a signal or a `stop` file, after it saved a checkpoint.
    """
    with start_call("finetune") as call:
        named = {"data": data, "out": out, "labels": labels, "steps": steps, "epochs": epochs, "batch_size": batch_size}
        named |= {"after": after, "time_series": time_series}
        init = call.convert_to_reference(init, out)
        flags = call.format_flags("FinetuneOptions", options, config=config, init=init, **named)
        parsed, labelled_set = call.module.parse_arguments(flags)
        model_subdirectory = f"seed-{parsed.seed}" if parsed.repeats > 1 else ""
        return build_training_result(call.module.finetune(parsed, labelled_set), parsed.out, model_subdirectory)


def probe_encoder(
    encoder: Model | Sequence[Model],
    data: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    labels: PathLike | None = None,
    **options: Any,
) -> RunResult:
    """Evaluate an encoder's frozen features with kNN and a linear classifier, as `bimim probe` does.

    Args:
        encoder: A model, a public checkpoint, `timm:<name>` or `random`. Those in a list are ranked on the same split:
            the result is that of the best, and `metrics["ranking"]` has one row for each.
        data: Chips with one label each; required.
        out: The directory for the metrics and the report; required.
        labels: A CSV file of labels, if `data` has no class directories.
        **options: The command's other flags, such as `shots` and `repeats`.
    """
    with start_call("probe") as call:
        encoders: list[Any] = [*encoder] if isinstance(encoder, list | tuple) else [encoder]
        references = [call.convert_to_reference(model, out) for model in encoders]
        parsed = call.parse_options("ProbeOptions", options, ref=references, data=data, out=out, labels=labels)
        metrics = call.module.probe_encoder(parsed)
        best_encoder = encoders[metrics["ranking"][0]["index"] if "ranking" in metrics else 0]
        return RunResult(metrics, make_absolute(parsed.out), get_model_source(best_encoder))


def evaluate_model(
    model: Model,
    data: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    labels: PathLike | None = None,
    split: PathLike | None = None,
    **options: Any,
) -> RunResult:
    """Evaluate a fine-tuned model on labelled data, as `bimim evaluate` does.

    Args:
        model: A fine-tuned model.
        data: One or more labelled datasets, or the imagery or STAC for `labels`; required.
        out: The directory for the metrics and the report; required.
        labels: A label raster, a directory of masks, a CSV file, or a file of polygons or points.
        split: A split file, such as a run's `split.csv`. Without a split, every label is evaluated.
        **options: The command's other flags.
    """
    with start_call("evaluate") as call:
        reference = call.convert_to_reference(model, out)
        parsed = call.parse_options(
            "EvaluateOptions", options, ref=reference, data=data, out=out, labels=labels, split=split
        )
        return RunResult(call.module.evaluate_model(parsed), make_absolute(parsed.out), get_model_source(model))


def predict_map(
    model: Model,
    source: Imagery,
    bands: Bands | None = None,
    out: PathLike | None = None,
    *,
    after: Imagery | None = None,
    probabilities: bool = False,
    **options: Any,
) -> Any:
    """Apply a fine-tuned model to imagery, as `bimim predict` does.

    Args:
        model: A fine-tuned model. A loaded model is not modified.
        source: One or more paths, a NumPy array (bands, height, width), or an xarray `DataArray` or `Dataset`. Arrays
            hold raw values, with NaN or a mask for nodata. For a time-series model, xarray has a time dimension.
        bands: For an array without band names, the names of its layers. Otherwise, the flag `--bands`.
        out: A `.tif` file for one scene, a directory for several, a `.gpkg` file for polygons, or a `.csv` for chips.
        after: The second date for a change model, as one path or array. An encoder then gives a change score.
        probabilities: Whether to return or write the class probabilities too.
        **options: The command's other flags, such as `confidence`, `novelty`, `min_area` and `overwrite`.

    Returns:
        With `out`, its `Path`. Otherwise the map of the one scene: a `DataArray` with coordinates for an xarray
        `source`, a masked array for a masked one, and a NumPy array for any other. It holds class codes (height,
        width), with the data type's maximum for nodata; float32 values (height, width) for regression; or float32
        probabilities (classes, height, width) for a multilabel model. A classifier gives one cell for each chip.
        With `probabilities`, a class map is returned as (codes, probabilities from 0 to 1 in steps of 0.01).
        `confidence` and `novelty` each append an array (height, width) to that tuple, in this order.
    """
    with start_call("predict") as call:
        after_sources = [] if after is None else convert_imagery(after, bands)[0]
        require(len(after_sources) < 2, "`after` takes one path or array.")
        sources, bands = convert_imagery(source, bands, allows_dates=True)
        parsed = call.parse_options("PredictOptions", options, bands=bands, out=out, probabilities=probabilities)
        parsed.after = next(iter(after_sources), None)
        parsed.inputs, (parsed.model, loaded_model) = sources, resolve_model(model)
        return call.module.predict_map(parsed, loaded_model, template=source)


def compute_embeddings(
    model: Model,
    source: Imagery,
    bands: Bands | None = None,
    out: PathLike | None = None,
    *,
    pooled: bool | None = None,
    time_series: bool | None = None,
    **options: Any,
) -> Any:
    """Apply a model's encoder to imagery, as `bimim embed` does.

    Args:
        model: A model, a public checkpoint, `timm:<name>` or `random`. A loaded model is not modified.
        source: As for `predict_map`, or a NumPy array of chips (chips, bands, height, width).
        bands: For an array without band names, the names of its layers. Otherwise, the bands to use.
        out: A `.parquet` or `.npz` file for one vector for each chip, or a `.tif` file or a directory for token maps.
        pooled: Without `out`, whether to return one vector for each chip instead of a token map. By default, that
            is done for an array of chips and for paths that hold several images.
        time_series: Whether to embed the dates of one footprint together, which gives three times the features.
        **options: The command's other flags.

    Returns:
        With `out`, its `Path`. Otherwise float32 vectors (chips, features), in the order of the array or of the
        sorted file names, or a token map (features, height / stride, width / stride). Nodata is NaN. The array is of
        the same kind as for `predict_map`.
    """
    with start_call("embed") as call:
        require(pooled is None or out is None, "`pooled` applies only without `out`, whose suffix selects the output.")
        is_batch = getattr(source, "ndim", 0) == 4 and not hasattr(source, "dims")
        sources, selected_bands = convert_imagery([*source] if is_batch else source, bands, True)  # type: ignore[misc]
        parsed = call.parse_options("EmbedOptions", options, bands=selected_bands, out=out, time_series=time_series)
        parsed.inputs, (parsed.model, loaded_model) = sources, resolve_model(model)
        pooled = True if is_batch and pooled is None else pooled
        return call.module.compute_embeddings(parsed, loaded_model, template=source, pooled=pooled, layer_bands=bands)


def estimate_area(
    map: PathLike,
    out: PathLike | None = None,
    *,
    reference: PathLike | None = None,
    zones: PathLike | None = None,
    sample: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return each class's hectares in a map, as `bimim area` does: a dict for each row, with None where undefined.

    Args:
        map: A raster of class codes.
        out: A `.csv` file for the rows or, with `sample`, a `.gpkg`, `.geojson` or `.csv` file for the points.
        reference: The labelled points of a random sample, which add the estimates and their intervals.
        zones: Polygons, each of which gets its own rows.
        sample: The number of reference points to draw.
        **options: The command's other flags.
    """
    with start_call("area") as call:
        named_options = {"map": map, "out": out, "reference": reference, "zones": zones, "sample": sample}
        return call.module.estimate_area(call.parse_options("AreaOptions", options, **named_options))


def export_onnx(
    model: Model, out: PathLike | None = None, *, image_size: int | None = None, int8: bool = False, **options: Any
) -> Path:
    """Write a model as an ONNX file that takes raw values, as `bimim export` does, and return the file's path.

    Args:
        model: An encoder or a fine-tuned model.
        out: The `.onnx` file; required.
        image_size: The height and width of the input; by default, that of the training chips or tiles.
        int8: Whether to quantize the linear layers to 8 bits.
        **options: The command's other flag, `overwrite`.
    """
    with start_call("export") as call:
        reference = call.convert_to_reference(model, out)
        parsed = call.parse_options(
            "ExportOptions", options, model=reference, out=out, image_size=image_size, int8=int8
        )
        return call.module.export_onnx(parsed)
