"""Determines which band is in which layer of which file, and which bands a scene reads."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rasterio.enums import ColorInterp

from bimim import bands
from bimim.bands import KNOWN_BANDS, PRESETS, SENTINEL_2, canonicalize_band, describe_band, list_presets, parse_bands
from bimim.errors import UserError, format_count, format_truncated_list, require
from shards.reading import band_names, instance_property
from shards.reading.band_names import ANY_LANDSAT, MIN_CUBE_BANDS, is_auxiliary_layer, read_wavelength_names
from shards.reading.cloud_masks import get_cloud_decoder, is_cloud_layer_name, select_cloud_layer
from shards.reading.options import SENSORS, ReadOptions
from shards.reading.product_metadata import ProductMetadata
from shards.reading.radiometry import Radiometry
from shards.reading.source import Source, get_stem
from shards.reading.stored import Layer, SceneFiles, StoredBands

_RGBA = (ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha)
_WAVELENGTH_TOLERANCE = 0.04  # relative difference between a header's wavelength and that of the band it names
_MAX_LAYOUTS = 1024


class OtherSensorError(UserError):
    """A scene has none of the requested bands, as with a radar scene among optical ones."""


class BandLayout:
    """What the headers of a scene's `files` and the `options` determine. Chips with equal headers share an instance.

    Attributes:
        layers: Every layer by name, which is `primary_layers` and the `extra_layers` of --extra.
        available_bands: The names of the layers that are imagery.
        bands: The bands to read. `layer_names` has their keys in `layers`, which differ for aliases.
        stored: Set by the first scene that reads pixels.
        radiometry: Set by the first scene that resolves it from headers alone.
    """

    stored: StoredBands | None = None
    radiometry: Radiometry | None = None

    def __init__(self, files: SceneFiles, options: ReadOptions, requested_bands: Sequence[str] | None) -> None:
        source = files.source
        self.primary_layers = _map_primary_layers(files, options)
        self.extra_layers = _map_extra_layers(files, options) if source.extra else {}
        if source.extra and (shared_bands := [name for name in self.extra_layers if name in self.primary_layers]):
            raise UserError(
                f"{source.name} and {source.extra.name} both have {format_truncated_list(shared_bands)}. "
                "Give --extra other bands than --data has."
            )
        self.layers = self.primary_layers | self.extra_layers
        self.available_bands = [*filter(_is_imagery, self.layers)]
        require(self.available_bands, f"{source.name} holds only quality layers.")
        self.check_alpha_channel(files, options)
        self.bands = self._select_bands(files, options) if requested_bands is None else [*requested_bands]
        aliases = self._find_aliases(source)
        self.layer_names = [aliases.get(band, band) for band in self.bands]
        try:
            bands.get_band_indices(self.layer_names, self.available_bands, source.name)
        except UserError as error:
            raise error if self.layers.keys() & self.layer_names else OtherSensorError(*error.args) from None
        self._quality_layers = {name: name for name in self.layers if not _is_imagery(name)}
        self.cloud_layer_name = select_cloud_layer(self._quality_layers)
        primary_indices = {layer.file_index for layer in self.primary_layers.values()}
        selected_indices = primary_indices & {self.layers[name].file_index for name in self.layer_names}
        self.grid_file_indices = sorted(selected_indices or primary_indices, key=files.paths.__getitem__)

    def check_alpha_channel(self, files: SceneFiles, options: ReadOptions) -> None:
        """GDAL tags the fourth band of any 8-bit GeoTIFF as alpha by default, so the values must confirm the tag."""
        if files.source.band_tokens or (dataset := files.get_dataset(0)).count != 4 or dataset.driver == "PNG":
            return
        if tuple(dataset.colorinterp) != _RGBA or dataset.descriptions[3]:
            return
        is_opaque = files.sample_valid_values("alpha", Layer(0, 4)) >= 255  # the sample has no zeros
        if "alpha" in self.layers and not options.file_bands and is_opaque.size and is_opaque.mean() <= 0.5:
            raise UserError(
                f"{files.source.name} tags its fourth band as alpha, but its values vary like imagery. Pass "
                "--file-bands rgbn if it is near infrared, or --file-bands rgb if it is transparency."
            )
        if "alpha" not in self.layers and is_opaque.size and is_opaque.all():
            raise UserError(
                f"The fourth band of {files.source.name} is an alpha channel, with only transparent and opaque pixels, "
                "but --file-bands names it as imagery. Leave --file-bands out, or name the first three bands only."
            )

    @instance_property
    def band_indices_by_cloud_layer(self) -> dict[str | None, list[int]]:
        """The optical bands that each cloud layer masks: `scl_1`, if present, masks `B02#1`, and `scl` masks `B02`."""
        band_indices: dict[str | None, list[int]] = {}
        for index, band in enumerate(self.bands):
            if describe_band(band).is_optical:
                qualifier = band.partition("#")[2]
                names = {name: name for name in self._quality_layers if is_cloud_layer_name(name, qualifier)}
                band_indices.setdefault(select_cloud_layer(names) or self.cloud_layer_name, []).append(index)
        return band_indices

    def _select_bands(self, files: SceneFiles, options: ReadOptions) -> list[str]:
        """Return `options.bands`, or by default all but the thermal, panchromatic, derived and bad bands."""
        source, known_bands = files.source, [band for band in map(describe_band, self.available_bands) if band.is_known]
        defaults = [band.name for band in known_bands if band.role not in ("thermal", "panchromatic")]
        defaults = defaults or self.available_bands
        others = [name for name in self.available_bands if name not in defaults]
        if options.bands is not None:
            return bands.choose_bands(options.bands, defaults + others, source.name)
        # Layers that the user has named, or has added with --extra, are read too.
        named_layers = self.layers if options.file_bands or source.preset else self.extra_layers
        selected = defaults + [name for name in others if name in named_layers and not describe_band(name).is_known]
        bad_numbers = () if source.band_tokens else band_names.find_bad_bands(files.get_dataset(0))
        bad_bands = {name for name, layer in self.primary_layers.items() if layer.band_number in bad_numbers}
        return [name for name in selected if name not in bad_bands] or selected

    def _find_aliases(self, source: Source) -> dict[str, str]:
        """Return the layers' names by the aliases that a model may have stored: STAC asset keys, a cube's `17of200`."""
        tokens = dict(enumerate(map(canonicalize_band, source.band_tokens)))  # by file index
        tokens |= enumerate(map(canonicalize_band, source.extra.band_tokens if source.extra else ()), len(source.files))
        aliases = {}
        for name, layer in self.layers.items():
            alias = tokens.get(layer.file_index)
            if alias and alias not in self.layers and describe_band(alias).sensor == bands.GENERIC:
                aliases[alias] = name
        if not source.band_tokens and describe_band(self.available_bands[0]).sensor == bands.SPECTROMETER:
            aliases |= zip(band_names.number_bands(len(self.primary_layers)), self.primary_layers, strict=True)
        return aliases


_layouts: dict[tuple, BandLayout] = {}


def get_band_layout(files: SceneFiles, options: ReadOptions, requested_bands: Sequence[str] | None) -> BandLayout:
    """Return the layout of `files`. Small TIFFs with equal headers, name hints and options share one."""
    source, product = files.source, files.products[0]
    has_metadata = (
        source.band_tokens or source.extra or source.layers or product.sentinel_2_text or product.landsat_text
    )
    layout_id = None if has_metadata or source.stac else getattr(files.get_dataset(0), "layout_id", None)
    if layout_id is None or "." in str(options.file_bands):  # the contents of a wavelength file may change
        return BandLayout(files, options, requested_bands)
    overrides = (options.offset, options.scale, options.sensor, options.level, options.radar_units, source.area)
    band_lists = (str(options.file_bands), str(options.bands), source.preset, *(requested_bands or ()))
    name_hints = (_find_sensor(source, options), *band_names.find_band_tokens(get_stem(source.name)))
    cloud_decoder = source.cloud_file and get_cloud_decoder(os.path.basename(source.cloud_file))
    key = (layout_id, overrides, band_lists, name_hints, product.hints, source.product_directory, cloud_decoder)
    if layout := _layouts.get(key):
        layout.check_alpha_channel(files, options)
        return layout
    if len(_layouts) >= _MAX_LAYOUTS:
        _layouts.clear()
    return _layouts.setdefault(key, BandLayout(files, options, requested_bands))


def _is_imagery(name: str) -> bool:
    return name != "alpha" and not is_auxiliary_layer(name)


def _map_primary_layers(files: SceneFiles, options: ReadOptions) -> dict[str, Layer]:
    flag = "bands=" if files.source.raster and not options.file_bands else "--file-bands"
    namer = _LayerNamer(files.products[0], options, flag)
    if files.source.layers:
        return namer.map_date_layers()
    if namer.has_item_bands:
        return namer.map_item_bands(0)
    if not files.source.band_tokens:
        return {name: Layer(0, number) for number, name in enumerate(namer.name_stack(files.get_dataset(0)), 1)}
    layers = namer.map_band_files(0)
    if files.paths[0].lower().partition("?")[0].endswith((".tif", ".tiff", ".jp2", ".nc")):
        return layers
    # The wavelengths in ENVI headers override file names that contradict them.
    names = [name for index, _ in layers.values() for name in read_wavelength_names(files.get_dataset(index)) or ()]
    is_consistent = len({*names}) < len(layers) or all(map(_matches_wavelength, layers, names))
    return layers if is_consistent else dict(zip(names, layers.values(), strict=True))


def _map_extra_layers(files: SceneFiles, options: ReadOptions) -> dict[str, Layer]:
    """Return the imagery of --extra. Unnamed layers are numbered, unless their count fits a preset."""
    options = replace(options, file_bands=options.extra_bands, sensor=None)
    namer = _LayerNamer(files.products[1], options, "--extra-bands")
    dataset = files.get_dataset(first_index := len(files.source.files))
    if namer.has_item_bands:
        return namer.map_item_bands(first_index)
    if namer.source.band_tokens:
        return namer.map_band_files(first_index)
    try:
        names = namer.name_stack(dataset)
    except UserError:
        if options.extra_bands or list_presets(dataset.count):
            raise
        names = [f"extra{number}" for number in range(1, dataset.count + 1)]
    return {name: Layer(first_index, number) for number, name in enumerate(names, 1) if _is_imagery(name)}


def _find_sensor(source: Source, options: ReadOptions, *descriptions: str) -> str | None:
    """Return `options.sensor`, or else the sensor in the file's name, its directory's name or `descriptions`."""
    names = source.files[0].partition("?")[0].split("/")[:-3:-1]
    return SENSORS[options.sensor] if options.sensor else band_names.detect_sensor(*names, *descriptions)


class _LayerNamer:
    """Names the layers of one `product`. `flag` is the spelling of `options.file_bands` in messages."""

    def __init__(self, product: ProductMetadata, options: ReadOptions, flag: str) -> None:
        self.source, self.product_sensor, self.options, self.flag = product.source, product.sensor, options, flag

    def map_band_files(self, first_index: int) -> dict[str, Layer]:
        """Return the layers of a product with one file per band, whose file indices start at `first_index`."""
        tokens = self.source.band_tokens
        return self._map_tokens(tokens, [Layer(first_index + index, 1) for index in range(len(tokens))])

    @property
    def has_item_bands(self) -> bool:
        """Whether a STAC item names every band. The user's list overrides its names for a single stack."""
        is_overridden = self.options.file_bands and len(self.source.files) == 1 and not self.source.band_tokens
        return bool(self.source.stac and all(band.token for band in self.source.stac.bands) and not is_overridden)

    def map_item_bands(self, first_index: int) -> dict[str, Layer]:
        entries = self.source.stac.bands if self.source.stac else ()
        layers = [Layer(first_index + band.file_index, band.band_number) for band in entries]
        return self._map_tokens([band.token for band in entries], layers)

    def _map_tokens(self, tokens: Sequence[str], layers: list[Layer]) -> dict[str, Layer]:
        sensor = self.product_sensor or _find_sensor(self.source, self.options)
        sensor = self._resolve_sensor(sensor, tokens, [*map(os.path.basename, self.source.files)])
        names = self._resolve_common_names([canonicalize_band(token, sensor) for token in tokens])
        return {name: layers[names.index(name)] for name in bands.sort_bands(names)}

    def map_date_layers(self) -> dict[str, Layer]:
        """Return the bands and the quality layers of one date in a stack of several."""
        entries, labels = self.source.layers, [label for _, label in self.source.layers]
        numbers = {tokens[-1]: number for number, label in entries if (tokens := band_names.find_band_tokens(label))}
        sensor = self.product_sensor or _find_sensor(self.source, self.options, *labels)
        sensor = self._resolve_sensor(sensor, [*numbers], labels)
        names = self._resolve_common_names([canonicalize_band(token, sensor) for token in numbers])
        layers = {label.lower(): Layer(0, number) for number, label in entries if is_auxiliary_layer(label)}
        return {name: Layer(0, number) for name, number in zip(names, numbers.values(), strict=True)} | layers

    def name_stack(self, dataset: Any) -> list[str]:
        """Return a name for every layer of `dataset`, quality layers included. An alpha channel is named `alpha`."""
        source, count, descriptions = self.source, dataset.count, [*dataset.descriptions]
        if count > (limit := bands.MAX_BANDS):
            raise UserError(f"{source.name} has {count:,} bands, and the limit is {limit:,}. Are its bands last?")
        has_alpha = dataset.colorinterp[-1] == ColorInterp.alpha
        if not descriptions[-1]:
            descriptions[-1] = dataset.tags(1).get("NETCDF_VARNAME") if count == 1 else "alpha" if has_alpha else None
        sensor = self.product_sensor or _find_sensor(source, self.options, *filter(None, descriptions))
        wavelength_names = read_wavelength_names(dataset)
        described_names = self._parse_descriptions(descriptions, sensor, wavelength_names)
        if self.options.file_bands or source.preset:
            names = self._parse_declared_bands(self.options.file_bands or str(source.preset), sensor)
            names += ["alpha"] * (has_alpha and len(names) == count - 1)
            origin = f"{self.flag} names" if self.options.file_bands or source.raster else "its dataset has"
            if len(names) != count:
                advice = " A NumPy array's axes must be (bands, height, width)." if source.raster else ""
                raise UserError(f"{source.name} has {format_count(count, 'band')}, but {origin} {len(names)}.{advice}")
            if any(name in KNOWN_BANDS and name != names[index] for index, name in enumerate(described_names)):
                raise UserError(
                    f"{source.name} names its own bands ({format_truncated_list(described_names, 15)}), and "
                    f"{self.flag} contradicts that. Leave {self.flag} out."
                )
            return names
        if KNOWN_BANDS.keys() & described_names:
            return self._resolve_common_names(described_names)
        if wavelength_names or count >= MIN_CUBE_BANDS or described_names:
            return wavelength_names or (band_names.number_bands(count) if count >= MIN_CUBE_BANDS else described_names)
        if len(tokens := band_names.find_band_tokens(get_stem(source.name))) == count:
            sensor = self._resolve_sensor(sensor, tokens, [source.name]) if sensor == ANY_LANDSAT else sensor
            return self._resolve_common_names(parse_bands(tokens, sensor or SENTINEL_2))
        if count >= 3 and tuple(dataset.colorinterp) == _RGBA[:count]:
            return [*PRESETS["rgb"], "alpha"][:count]
        raise UserError(self._format_unnamed_bands(descriptions))

    def _parse_descriptions(
        self, descriptions: list[str | None], sensor: str | None, wavelength_names: list[str] | None
    ) -> list[str]:
        """Return the band names in `descriptions`, or [] if they only count layers or contradict the wavelengths."""
        labels = band_names.parse_layer_labels(tuple(descriptions), sensor)
        # A cube's layers may be called B2 to B200. So many are a multispectral sensor's only if its bands repeat.
        if not labels or (
            len(labels) >= MIN_CUBE_BANDS
            and (wavelength_names or not any("#" in name for name in _canonicalize_labels(labels, SENTINEL_2)))
        ):
            return []
        if wavelength_names:
            sensors = [sensor] if sensor and sensor != ANY_LANDSAT else dict.fromkeys(SENSORS.values())
            candidates = (_canonicalize_labels(labels, candidate) for candidate in sensors)
            return next((names for names in candidates if all(map(_matches_wavelength, names, wavelength_names))), [])
        if self.options.file_bands and sensor == ANY_LANDSAT and not band_names.infer_landsat_sensor(labels, labels):
            return []
        return _canonicalize_labels(labels, self._resolve_sensor(sensor, labels, [*filter(None, descriptions)]))

    def _parse_declared_bands(self, declared: list[str] | str, sensor: str | None) -> list[str]:
        if isinstance(declared, str) and re.search(r"(?i)\.(txt|csv|tsv)$", declared):
            return band_names.read_wavelengths(Path(declared).expanduser())
        text = declared if isinstance(declared, str) else ",".join(declared)
        sensor = sensor or (ANY_LANDSAT if "sr_b" in text.lower() else SENTINEL_2)
        return parse_bands(text, self._resolve_sensor(sensor, parse_bands(text), [text]))

    def _resolve_common_names(self, names: list[str]) -> list[str]:
        """In a sensor's product, STAC asset keys such as `nir08` are that sensor's bands."""
        sensor = self.product_sensor or SENSORS.get(self.options.sensor or "")
        resolved_names = [bands.resolve_common_name(name, sensor) for name in names]
        return resolved_names if len({*resolved_names}) == len(names) else names

    def _resolve_sensor(self, sensor: str | None, tokens: Sequence[str], layer_names: Sequence[str]) -> str:
        """Return the sensor whose band numbers `tokens` are, given the `sensor` that names or metadata suggest."""
        if sensor not in bands.UNTABULATED_SENSORS and {"B8A", "B12"} & {*map(canonicalize_band, tokens)}:
            return SENTINEL_2  # no other sensor has these, whatever a directory is called
        if sensor == ANY_LANDSAT and not (sensor := band_names.infer_landsat_sensor(tokens, layer_names)):
            raise UserError(
                f"{self.source.name} has the Landsat bands {format_truncated_list(tokens, 12)}, and B4 is red on "
                "Landsat 8 and 9 but near infrared on Landsat 4 to 7. Pass --sensor landsat-8, landsat-7 or, for MSS, "
                "mss-1-3 or mss-4-5."
            )
        if not sensor and band_names.has_landsat_numbering(tokens):
            raise UserError(
                f"{self.source.name} has the bands {format_truncated_list(tokens, 12)}, which fit both Landsat and "
                "Sentinel-2, and B5 is not the same on both. Pass --sensor landsat-8, landsat-7 or sentinel-2."
            )
        return sensor or SENTINEL_2

    def _format_unnamed_bands(self, descriptions: list[str | None]) -> str:
        count, presets = len(descriptions), list_presets(len(descriptions))
        band_lists = "; ".join(f"{preset} is {','.join(PRESETS[preset])}" for preset in presets)
        advice = f"{self.flag} with the bands in their stored order"
        advice += f", or with the preset that fits: {' or '.join(presets)} ({band_lists})." if presets else "."
        numbered_names = [f"B{number}" for number in range(1, count + 1)]
        if [canonicalize_band(text or "") for text in descriptions] == [*map(canonicalize_band, numbered_names)]:
            return (
                f"{self.source.name} has the layers {descriptions[0]} to {descriptions[-1]}, which may be band names "
                f"or only layer numbers. If they are Sentinel-2's band names, pass {self.flag} "
                f"{','.join(numbered_names)}. Otherwise pass {advice}"
            )
        problem = f"has {format_count(count, 'band')} without names, and a count does not determine their order"
        return f"{self.source.name} {problem}. Pass {advice}"


def _canonicalize_labels(labels: list[str], sensor: str) -> list[str]:
    names = [canonicalize_band(label, sensor) for label in labels]
    renamed = bands.name_repeated_bands(names, sensor)
    return [name if is_auxiliary_layer(name) else new_name for name, new_name in zip(names, renamed, strict=True)]


def _matches_wavelength(name: str, wavelength_name: str) -> bool:
    expected, declared = describe_band(name).nanometres, describe_band(wavelength_name).nanometres
    return bool(expected and declared and abs(expected / declared - 1) <= _WAVELENGTH_TOLERANCE)
