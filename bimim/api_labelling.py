"""The Python API that finds locations to label. It follows the conventions of `bimim.api`."""

from typing import Any

from bimim.api_calls import Bands, Imagery, Model, PathLike, convert_imagery, resolve_model, start_call


def suggest_labels(
    model: Model,
    source: Imagery,
    bands: Bands | None = None,
    out: PathLike | None = None,
    *,
    count: int | None = None,
    labels: PathLike | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return uncertain and diverse locations to label next, as `bimim suggest` does: a dict for each.

    Args:
        model: A model that was fine-tuned on classes.
        source: One or more paths, or an xarray object with a CRS.
        bands: As for `predict_map`.
        out: A `.gpkg`, `.geojson` or `.csv` file for the points.
        count: The number of locations; by default, 50.
        labels: The points or polygons that are labelled already. They are avoided, and copied to a `.gpkg` at `out`.
        **options: The command's other flags, such as `spacing` and `after`.
    """
    with start_call("suggest") as call:
        sources, bands = convert_imagery(source, bands, allows_dates=True)
        parsed = call.parse_options("SuggestOptions", options, bands=bands, out=out, count=count, labels=labels)
        parsed.inputs, (parsed.model, loaded_model) = sources, resolve_model(model)
        return call.module.suggest_labels(parsed, loaded_model)


def search_similar(
    model: Model,
    source: Imagery,
    bands: Bands | None = None,
    out: PathLike | None = None,
    *,
    like: PathLike,
    count: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return the locations that most resemble example points, as `bimim search` does: a dict for each.

    Args:
        model: An encoder, a fine-tuned model, a public checkpoint or `timm:<name>`.
        source: One or more paths, or an xarray object with a CRS.
        bands: As for `compute_embeddings`.
        out: A `.gpkg`, `.geojson` or `.csv` file for the points, or a `.tif` file for the similarity everywhere.
        like: The examples, as a CSV with longitude and latitude or as a vector file.
        count: The number of locations; by default, 50.
        **options: The command's other flags, such as `spacing`.
    """
    with start_call("search") as call:
        sources, selected_bands = convert_imagery(source, bands, allows_dates=True)
        parsed = call.parse_options("SearchOptions", options, bands=selected_bands, out=out, like=like, count=count)
        parsed.inputs, (parsed.model, loaded_model) = sources, resolve_model(model)
        return call.module.search_similar(parsed, loaded_model, layer_bands=bands)
