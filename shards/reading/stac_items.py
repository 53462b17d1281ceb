"""Converts a STAC item into a `Source`: which asset holds which band, and what the item declares about the values.

STAC 1.0 describes bands in `eo:bands` and `raster:bands`. STAC 1.1 has one list, `bands`, whose fields have the
prefixes `eo:` and `raster:`, and moves the fields that all bands share up to the asset or the item.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from itertools import zip_longest
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from bimim.bands import (
    GENERIC,
    KNOWN_BANDS,
    LANDSAT_SENSORS,
    SENTINEL_2,
    canonicalize_band,
    describe_band,
    format_wavelength,
    resolve_common_name,
)
from bimim.errors import require
from bimim.utils.http import redact_url
from shards.reading.band_names import ANY_LANDSAT, detect_sensor, find_band_tokens, is_auxiliary_layer
from shards.reading.cloud_masks import select_cloud_layer
from shards.reading.product_metadata import parse_path
from shards.reading.raster import get_file_name
from shards.reading.source import IMAGE_SUFFIXES, Source, StacBand, StacMetadata, get_stem
from shards.reading.stac_signing import find_signer

_REMOTE_SCHEMES = ("http", "https", "ftp", "s3", "gs", "az", "abfs")
_PREVIEW_ROLES = {"thumbnail", "overview", "visual"}
_RASTER_TYPE = re.compile(r"image/(?!svg)|application/(x-)?netcdf")
_NUMBERED_TOKEN, _KEY_RESOLUTION = re.compile(r"(?i)b(and)?[_ ]?\d|[vh]{2}$"), re.compile(r"[_-](\d+)m$")
_LEVEL_FIELDS = ("s2:product_type", "product:type", "processing:level", "landsat:correction")
_WAVELENGTH_TOLERANCE = 0.085  # the common name `rededge` stands for bands from 704 to 783 nm


class _Asset(NamedTuple):
    key: str
    path: str
    fields: dict[str, Any]
    bands: list[dict[str, Any]]  # the fields of each band, without prefixes

    @property
    def preference(self) -> tuple[bool, float]:
        """Among assets of one band, the lowest value is read: a GeoTIFF, at the finest resolution."""
        is_tiff = "tiff" in self.fields.get("type", "") or ".tif" in get_file_name(self.path).lower()
        match, band = _KEY_RESOLUTION.search(self.key), self.bands[0]
        return not is_tiff, float(match[1] if match else band.get("spatial_resolution") or band.get("gsd") or 0)

    @property
    def is_quality_or_preview(self) -> bool:
        return bool(_PREVIEW_ROLES & {*self.fields.get("roles", ())}) or is_auxiliary_layer(self.key)


def resolve_href(href: str, base: str) -> str:
    """Return `href` as a URL or an absolute path. `base` is the location of the document that holds it."""
    if "://" in base:
        url = urljoin(base, href)
        message = f"{redact_url(base)} refers to {redact_url(href)}, which is not remote. Correct that href."
        require(urlsplit(url).scheme in _REMOTE_SCHEMES, message)
        return url
    if href.startswith("file://"):
        return unquote(urlsplit(href).path)
    return href if "://" in href else os.path.normpath(os.path.join(os.path.dirname(base), href))


def read_item_period(item: dict[str, Any]) -> tuple[date, date]:
    """Return the first and the last day of `item` in UTC."""
    properties = item["properties"]
    texts = [properties.get("datetime") or properties[name] for name in ("start_datetime", "end_datetime")]
    times = [datetime.fromisoformat(text.upper()) for text in texts]
    first, last = ((time.astimezone(UTC) if time.tzinfo else time).date() for time in times)
    return first, last


def build_item_source(item: dict[str, Any], base: str, auth_schemes: dict[str, Any], footprint: Any) -> Source | None:
    """Return the source of `item`, or None if it has no imagery. `base` is the location of its document."""
    assets, sensor = sorted(_list_assets(item, base), key=lambda asset: asset.preference), _find_sensor(item)
    imagery = [asset for asset in assets if not asset.is_quality_or_preview]
    imagery = imagery or [asset for asset in assets if asset.key.lower() in ("visual", "rgb")]
    if not (selection := _select_assets(imagery, sensor)):
        return None
    # The name of a file such as CLD_20m.jp2 tells its encoding better than the key `cloud`.
    cloud_names = {
        f"{index:03d} {asset.key} {get_stem(get_file_name(asset.path))}": asset
        for index, asset in enumerate(assets)
        if asset.is_quality_or_preview and select_cloud_layer({"": asset.key}) is not None
    }
    cloud_name = select_cloud_layer({name: name for name in cloud_names})
    files = [asset for asset, _ in selection] + ([cloud_names[cloud_name]] if cloud_name else [])
    properties, statuses = item["properties"], []
    for asset in files:
        with suppress(OSError):  # a URL, or a missing file, which is reported when it is opened
            statuses.append(os.stat(asset.path))
    baseline = next((value for name, value in properties.items() if name.endswith("processing_baseline")), None)
    offset_flags = [value for name, value in properties.items() if name.endswith(":boa_offset_applied")]
    metadata = StacMetadata(
        bands=tuple(
            _build_band(token, file_index, band_number, fields)
            for file_index, (asset, tokens) in enumerate(selection)
            for band_number, (token, fields) in enumerate(zip(tokens, asset.bands, strict=True), 1)
        ),
        date=read_item_period(item)[0],
        sensor=sensor,
        level=_find_level(item, sensor),
        has_offset_baseline=bool(re.match(r"N?0?[4-9]\.?\d", str(baseline))),
        is_offset_removed=offset_flags[0] is True if offset_flags else None,
        cloud_fraction=(properties.get("eo:cloud_cover") or 0) / 100,
        cloud_layer_name=cloud_name,
        signers=tuple(find_signer(item, asset.fields, auth_schemes) for asset in files),
        footprint=footprint,
    )
    is_file_per_band = all(len(tokens) == 1 and tokens[0] for _, tokens in selection)
    return Source(
        name=str(item["id"]).replace("/", "_"),
        files=tuple(asset.path for asset, _ in selection),
        size=sum(status.st_size for status in statuses),
        modification_time=max((status.st_mtime for status in statuses), default=0.0),
        band_tokens=tuple(tokens[0] for _, tokens in selection if is_file_per_band),
        cloud_file=files[-1].path if cloud_name else None,
        stac=metadata,
    )


def _list_assets(item: dict[str, Any], base: str) -> list[_Asset]:
    def strip_prefixes(fields: dict[str, Any]) -> dict[str, Any]:
        return {re.sub(r"^(eo|raster):", "", name): value for name, value in fields.items() if value is not None}

    properties, assets = item["properties"], []
    item_bands = [*map(strip_prefixes, properties.get("eo:bands") or properties.get("bands") or ())]
    defaults = {name: properties[name] for name in ("raster:scale", "raster:offset", "nodata") if name in properties}
    for key, fields in item["assets"].items():
        has_raster_suffix = get_file_name(fields["href"]).lower().endswith(IMAGE_SUFFIXES)
        if not (_RASTER_TYPE.match(fields["type"]) if fields.get("type") else has_raster_suffix):
            continue
        shared, bands = strip_prefixes(defaults | fields), []
        for entries in zip_longest(*(fields.get(name) or () for name in ("eo:bands", "raster:bands", "bands"))):
            band = shared.copy()
            for entry in entries:  # before STAC 1.0, `eo:bands` holds indices into the item's list
                band |= item_bands[entry] if isinstance(entry, int) else strip_prefixes(entry or {})
            bands.append(next((entry for entry in item_bands if entry.get("name") == band.get("name", "")), {}) | band)
        assets.append(_Asset(key, resolve_href(fields["href"], base), fields, bands or [shared]))
    return assets


def _select_assets(assets: list[_Asset], sensor: str | None) -> list[tuple[_Asset, list[str]]]:
    """Return the assets to read, each with a token for each of its bands. An empty token is left to the file."""
    uses_numbers = bool(sensor) or all(_fits_sentinel_2(asset, band) for asset in assets for band in asset.bands)
    selection, names = [], set[str]()
    for asset in assets:
        tokens = [_find_token(asset, band, uses_numbers) for band in asset.bands]
        if len({*tokens}) < len(tokens) or not all(tokens):  # a cube has several bands of each common name
            tokens = [_format_wavelength(band) for band in asset.bands]
        asset_names = {resolve_common_name(canonicalize_band(token, sensor or SENTINEL_2), sensor) for token in tokens}
        if all(tokens) and len(asset_names) == len(tokens) and not asset_names & names:
            selection.append((asset, tokens))
            names |= asset_names
    if selection:  # the first file stands for the item's extent, so it should be one that most models read
        return sorted(selection, key=lambda entry: entry[1][0].lower() not in ("red", "b04", "b4"))
    if len(assets) > 1 and all(len(asset.bands) == 1 for asset in assets):
        return [(asset, [asset.key]) for asset in assets]
    return [
        (asset, [str(band.get("name", "")) * (len(asset.bands) == 1) for band in asset.bands]) for asset in assets[:1]
    ]


def _find_token(asset: _Asset, band: dict[str, Any], uses_numbers: bool) -> str:
    """Return a band number such as `B04`, or else a common name, or else ""."""
    is_only_band = len(asset.bands) == 1
    names = [str(band.get("name", "")), _KEY_RESOLUTION.sub("", asset.key) * is_only_band]
    candidates = _list_numbered_tokens(*names) * uses_numbers + [*names, band.get("common_name", "")]
    if is_only_band and uses_numbers:
        candidates += _list_numbered_tokens(get_stem(get_file_name(asset.path)))
    for text in candidates:
        is_common_name = (known := KNOWN_BANDS.get(canonicalize_band(text))) and known.sensor == GENERIC
        if is_common_name or (uses_numbers and _NUMBERED_TOKEN.match(text)):
            return text
    return ""


def _list_numbered_tokens(*names: str) -> list[str]:
    """A name with several tokens, such as `B08_B04_ratio`, is no band."""
    return [
        tokens[0] for tokens in map(find_band_tokens, names) if len(tokens) == 1 and _NUMBERED_TOKEN.match(tokens[0])
    ]


def _fits_sentinel_2(asset: _Asset, band: dict[str, Any]) -> bool:
    """Whether a band's number, if it has one, agrees with its wavelength. Every sensor has a B1, but not the same."""
    tokens = _list_numbered_tokens(str(band.get("name", "")), asset.key)
    declared = describe_band(_format_wavelength(band) or band.get("common_name", "")).nanometres
    if not tokens or not declared:
        return True
    return abs((describe_band(canonicalize_band(tokens[0])).nanometres or 0) / declared - 1) <= _WAVELENGTH_TOLERANCE


def _format_wavelength(band: dict[str, Any]) -> str:
    """The specification has micrometres, but some providers give nanometres."""
    wavelength = band.get("center_wavelength")
    return format_wavelength(wavelength * (1000 if wavelength < 20 else 1)) if wavelength else ""


def _build_band(token: str, file_index: int, band_number: int, fields: dict[str, Any]) -> StacBand:
    nodata = float(fields["nodata"]) if "nodata" in fields else None
    band = StacBand(token, file_index, band_number, nodata)
    if "watt" in str(fields.get("unit", "")).lower():  # the scale gives radiance, where models expect reflectance
        return band
    scale, offset = float(fields.get("scale") or 1), float(fields["offset"]) if "offset" in fields else None
    if offset and scale < 0.01 and offset <= -100:  # in digital numbers, although it should apply after the scale
        offset *= scale
    return band if scale == 1 and not offset else replace(band, scale=scale, offset=offset)


def _find_sensor(item: dict[str, Any]) -> str | None:
    names = [str(item["properties"].get(name, "")) for name in ("platform", "eo:platform", "constellation")]
    sensor = parse_path(str(item["id"])).sensor or detect_sensor(*names, item.get("collection") or "")
    return None if sensor == ANY_LANDSAT else sensor


def _find_level(item: dict[str, Any], sensor: str | None) -> str | None:
    text = " ".join([*(str(item["properties"].get(name, "")) for name in _LEVEL_FIELDS), item.get("collection") or ""])
    pattern = r"(?:L|MSI)(1C|2A)" if sensor == SENTINEL_2 else r"L([12])" if sensor in LANDSAT_SENSORS else None
    match = pattern and re.search(pattern, text.upper())
    return f"L{match[1]}" if match else parse_path(str(item["id"])).level
