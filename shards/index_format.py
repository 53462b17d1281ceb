"""The stored form of an index: where each sample lies in files that BIMIM did not write, and how to decode it.

An index directory holds manifest.json and one sample table. The table has a row for each sample, with one
`MEMBER_DTYPE` entry for each of the sample's members. The rows of one shard are consecutive.
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bimim.errors import UserError, require
from bimim.utils.files import parse_versioned_json, write_json
from shards.format import MANIFEST_NAME, SERIES_FORMAT_VERSION, Manifest

INDEX_FORMAT_VERSION = 3  # follows the shards' versions, so that a release without indexes asks for an upgrade
MAX_MEMBER_BYTES = 2**32 - 1
# `start` and `size` are in bytes; in Parquet, `start` is the row group. `item` selects one of a member's several
# samples, or the row in the group. `checksum` is the member's CRC-32, or 0 if it was not computed.
MEMBER_DTYPE = np.dtype([("start", "<u8"), ("size", "<u4"), ("item", "<u4"), ("file", "<u4"), ("checksum", "<u4")])
OFFSET_FROM_PIXELS, OFFSET_FROM_PRODUCT = "each sample's pixel values", "the baseline in each sample's product name"
SSL4EO_CLOUD_CODES = "ssl4eo"
_MAX_UNCUT_SIZE, _DEFAULT_WINDOW_SIZE = 512, 264
_REMOTE_URL = re.compile(r"(?:https?|s3|hf|gs|gcs|az|abfs)://(?!.*::)")


@dataclass(frozen=True)
class IndexedFile:
    """`url` is an absolute path or a URL. `version` is a modification time, an ETag or a hash."""

    url: str
    size: int
    version: str

    def __post_init__(self) -> None:
        # A manifest is untrusted input, and some of fsspec's protocols run code.
        is_supported = _REMOTE_URL.match(self.url) if "://" in self.url else self.url.startswith("/")
        require(is_supported, f"{self.url} is neither a path nor an http, https, s3, hf, gs or az URL.")


@dataclass(frozen=True)
class IndexedShard:
    """The samples of the file at `file` in the manifest's list. `table_start` is in bytes."""

    name: str
    file: int
    samples: int
    table_start: int
    table_checksum: str


@dataclass(frozen=True)
class Part:
    """One array of each sample. `member` is its member's column in the sample table, and `array` its name there."""

    member: int
    array: str
    bands: list[str]  # one name for each layer, or "" if it is not read
    band_axis: int | None  # -3, -1, or None if the array has none
    labels: list[str] = field(default_factory=list)  # a GeoTIFF's band descriptions, which all samples must share


@dataclass(frozen=True)
class SampleFormat:
    """How to read a sample. `extensions` has the type of each member, such as `npy`.

    `cloud_mask` names one layer: `SSL4EO_CLOUD_CODES`, or a name that `get_cloud_decoder` knows.
    """

    extensions: list[str]
    parts: list[Part]
    finest_part: int  # it defines the grid and the dates
    cloud_mask: Part | None

    @property
    def bands(self) -> list[str]:
        return [band for part in self.parts for band in part.bands if band]


@dataclass(frozen=True)
class SampleRadiometry:
    """How stored values are calibrated. With a per-sample `origin`, `offset` serves the inconclusive samples."""

    offset: float | None
    origin: str
    scale: float | None
    radar_units: str | None
    level: str | None


@dataclass(frozen=True, kw_only=True)
class IndexManifest(Manifest):
    """The content of an index's manifest.json. Its statistics come from a random sample."""

    shards: list[IndexedShard]  # type: ignore[assignment]
    layout: str | None  # the name of a known set
    image_shape: list[int]  # dates, height and width of the first sample
    sample_format: SampleFormat
    radiometry: SampleRadiometry
    files: list[IndexedFile]
    table: str

    @property
    def fingerprint(self) -> str:
        """It identifies the batches, and does not depend on where the files lie."""
        filters = [self.settings[name] for name in ("chip", "min_valid", "max_cloud")]
        content = [self.table, self.bands, self.mean, self.std, filters, asdict(self.radiometry)]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def write_file(self, directory: Path) -> None:
        write_json(directory / MANIFEST_NAME, {"format_version": INDEX_FORMAT_VERSION, **self.export_fields()})


def compute_window_size(height: int, width: int, chip_size: int | None) -> int:
    """Return the maximum size of the window that is read from an image. `chip_size` is the option --chip."""
    return chip_size or (_MAX_UNCUT_SIZE if max(height, width) <= _MAX_UNCUT_SIZE else _DEFAULT_WINDOW_SIZE)


def parse_manifest(text: bytes, source_name: object) -> Manifest:
    """Parse the manifest of a shard set or of an index."""
    content = parse_versioned_json(text, source_name, SERIES_FORMAT_VERSION)
    if "table" not in content:
        return Manifest.parse_json(text, source_name)
    try:
        stored: dict[str, Any] = content["sample_format"]
        stored["parts"] = [Part(**part) for part in stored["parts"]]
        stored["cloud_mask"] = stored["cloud_mask"] and Part(**stored["cloud_mask"])
        content["sample_format"] = SampleFormat(**stored)
        content["radiometry"] = SampleRadiometry(**content["radiometry"])
        content["shards"] = [IndexedShard(**shard) for shard in content["shards"]]
        content["files"] = [IndexedFile(**file) for file in content["files"]]
        manifest = IndexManifest(**content)
        require(re.fullmatch(r"samples-[0-9a-f]+\.bin", manifest.table), f"{source_name} names no sample table.")
    except (KeyError, TypeError):
        raise UserError(f"{source_name} is corrupt or is not the manifest of an index.") from None
    return manifest
