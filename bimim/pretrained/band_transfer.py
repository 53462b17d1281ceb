"""Adapts a trained encoder to another set of bands."""

import logging
import shlex
from dataclasses import replace
from typing import Any

from bimim.bands import find_nearest_band
from bimim.errors import UserError, format_truncated_list, require
from bimim.models.config import InputSpec
from bimim.models.encoders import Encoder, build_encoder
from bimim.models.native import NativeEncoder
from bimim.pretrained.channel_mapping import get_level, log_channel_sources, map_channels
from bimim.pretrained.options import Statistics

log = logging.getLogger(__name__)


def has_distribution_shift(data_spec: InputSpec, model_spec: InputSpec) -> bool:
    """Return whether most band means of the data are more than one std from the model's, as for water against land.

    The model's normalisation would clip much of such data, and compress the rest into one end of its range.
    """
    shared_bands = [name for name in data_spec.bands if name in model_spec.bands]
    data, model = data_spec.select_bands(shared_bands), model_spec.select_bands(shared_bands)
    indices = [index for index, unit in enumerate(data.units) if unit == model.units[index]]
    return 2 * sum(abs(data.mean[index] - model.mean[index]) > model.std[index] for index in indices) > len(indices)


def transfer_bands(
    source: Encoder,
    bands: list[str],
    data_spec: InputSpec | None = None,
    use_data_statistics: bool = False,
    **timm_options: Any,
) -> Encoder:
    """Return a copy of `source` for `bands`. Known bands keep their weights; new ones copy the most similar band's.

    A known band also keeps its normalisation if `data_spec` has the same units, since the weights depend on it. Other
    bands take the statistics of `data_spec` or, without it, those of their source band. With `use_data_statistics`,
    all bands take those of `data_spec`.
    """
    if isinstance(source, NativeEncoder):
        return transfer_native_bands(
            source, bands, data_spec, "data" if use_data_statistics else "auto", **timm_options
        )
    config = source.config
    require(
        config.embedding in ("see", "see-gain") or bands == source.bands,
        f"A model with the {config.embedding} embedding is tied to its bands. "
        f"Pass --bands {shlex.quote(','.join(source.bands))}.",
    )
    source_bands = {name: find_nearest_band(name, source.bands) for name in bands}
    spec = data_spec if data_spec and use_data_statistics else _merge_statistics(config.input, source_bands, data_spec)
    encoder = build_encoder(replace(config, input=spec), **timm_options)
    source_state, state, group_size = source.state_dict(), encoder.state_dict(), config.band_group or 1
    band_indices = [source.bands.index(name) if name else None for name in source_bands.values()]
    # A band group takes the fusion weights of the source group of its first band.
    group_indices = [None if index is None else index // group_size for index in band_indices[::group_size]]
    for name in ("band_code", "band_gain", "fusion_out.weight", "fusion_out.bias", "fusion_in.weight"):
        if (key := f"patch_embed.{name}") in source_state:
            old, new, is_fusion = source_state.pop(key), state[key], name.startswith("fusion")
            if name == "fusion_in.weight":
                old, new = (weight.unflatten(1, (-1, config.width)).transpose(0, 1) for weight in (old, new))
            for index, source_index in enumerate(group_indices if is_fusion else band_indices):
                # A band without a source band gets the mean fusion weights, and keeps its random code and gain.
                if source_index is not None or is_fusion:
                    new[index] = old.mean(0) if source_index is None else old[source_index]
    encoder.load_state_dict({key: source_state.get(key, state[key]) for key in state})  # only one may have radar_code
    _log_transfer(source.bands, source_bands)
    return encoder.train(source.training)


def transfer_native_bands(
    source: NativeEncoder, bands: list[str], data_spec: InputSpec | None, statistics: Statistics, **timm_options: Any
) -> NativeEncoder:
    """As `transfer_bands`. A channel keeps its source band and conversion, unless their units or level have changed."""
    config, pretraining = source.config, source.config.network_input.spec
    source_bands = {name: find_nearest_band(name, source.bands) for name in bands}
    spec = data_spec if data_spec and statistics == "data" else _merge_statistics(config.input, source_bands, data_spec)
    channel_sources = map_channels(config.name, pretraining, data_spec or spec, statistics)
    units = {*zip(config.input.bands, config.input.units, strict=True)} & {*zip(spec.bands, spec.units, strict=True)}
    if statistics == "auto" and get_level(spec) in (None, get_level(config.input)):
        pairs = zip(config.sources, channel_sources, strict=True)
        channel_sources = [old if old.band in dict(units) else new for old, new in pairs]
    encoder = NativeEncoder(replace(config, input=spec, sources=channel_sources), **timm_options)
    gains = encoder.patch_embed.band_gain.detach()
    for name in {*bands} & {*source.bands}:
        gains[bands.index(name)] = source.patch_embed.band_gain.detach()[source.bands.index(name)]
    encoder.network.load_state_dict(source.network.state_dict())
    log_channel_sources(config.name, pretraining, spec, channel_sources)
    return encoder.train(source.training)


def _merge_statistics(
    model_spec: InputSpec, source_bands: dict[str, str | None], data_spec: InputSpec | None
) -> InputSpec:
    entries = []
    for name, source_band in source_bands.items():
        inherited = model_spec.select_bands([source_band]) if source_band else None
        entry = data_spec.select_bands([name]) if data_spec else inherited
        if not entry:
            raise UserError(f"The model has no band like {name}, so its range is unknown. Fine-tune on data with it.")
        entry = inherited if inherited and source_band == name and inherited.units == entry.units else entry
        entries.append((*entry.units, *entry.mean, *entry.std))
    units, mean, std = map(list, zip(*entries, strict=True))
    # The pixel sizes and processing levels are those of the data.
    return replace(data_spec or model_spec, bands=list(source_bands), units=units, mean=mean, std=std)


def _log_transfer(model_bands: list[str], source_bands: dict[str, str | None]) -> None:
    pairs = source_bands.items()
    groups = {
        "Bands that keep their weights": [name for name, source in pairs if source == name],
        "New bands": [f"{name} (from {source or 'random weights'})" for name, source in pairs if source != name],
        "Bands of the model that are not used": [name for name in model_bands if name not in source_bands],
    }
    for title, names in groups.items():
        if names:
            log.info(f"{title}: {format_truncated_list(names, 20)}.")
