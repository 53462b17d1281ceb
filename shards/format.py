"""The stored form of a shard set: chip encodings, band statistics, tar files and the manifest.

A shard is a webdataset tar of <key>.npy and <key>.json members, followed by a binary index of its chips. webdataset
ignores members named `__like_this__`, so the index is invisible to it.
"""

import hashlib
import io
import os
import re
import tarfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from bimim.bands import group_by_source
from bimim.dates import SERIES, split_channels
from bimim.errors import UserError, require
from bimim.utils.files import parse_versioned_json, write_atomically, write_json

FORMAT_VERSION, SERIES_FORMAT_VERSION = 2, 4  # 3 is that of an index
MANIFEST_NAME, INDEX_MEMBER = "manifest.json", "__index__"


class CorruptDataError(UserError):
    """A fault that --stream.skip-damaged can skip. `summary` is the message without its remedy."""

    def __init__(self, summary: str, remedy: str) -> None:
        super().__init__(f"{summary} {remedy}".rstrip())
        self.summary = summary


class CorruptShardError(CorruptDataError):
    """A shard is missing, or its bytes differ from the manifest's description."""

    def __init__(self, shard_name: object, cause: str) -> None:
        super().__init__(
            f"The shard {shard_name} is corrupt: {cause}.",
            "Copy or build it again (`bimim verify` checks a whole set), or train without it by adding "
            "--stream.skip-damaged.",
        )


@dataclass(frozen=True)
class Encoding:
    """value = raw * scale + offset, wherever raw is finite and is not `nodata`."""

    dtype: np.dtype
    nodata: float | None  # floats use NaN instead
    scale: np.ndarray  # (C,)
    offset: np.ndarray  # (C,)

    @cached_property
    def is_identity(self) -> bool:
        return {*self.scale.tolist()} == {1} and {*self.offset.tolist()} == {0}

    def compute_valid_mask(self, raw: np.ndarray) -> np.ndarray:
        if self.dtype.kind == "f":
            return np.isfinite(raw)
        return np.ones(raw.shape, bool) if self.nodata is None else raw != self.dtype.type(self.nodata)

    def is_all_valid(self, raw: np.ndarray) -> bool:
        """Return whether `raw` has no nodata. Most integer images need no mask for this."""
        is_above_nodata = self.dtype.kind != "f" and (self.nodata is None or raw.min() > self.nodata)
        return bool(is_above_nodata or self.compute_valid_mask(raw).all())

    def decode_values(self, raw: np.ndarray) -> np.ndarray:
        """Return `raw` (C, H, W) as calibrated float32 values, with NaN for nodata."""
        values = raw.astype(np.float32)
        if not self.is_identity:
            values *= self.scale[:, None, None].astype(np.float32)
            values += self.offset[:, None, None].astype(np.float32)
        if not self.is_all_valid(raw):
            np.copyto(values, np.nan, where=~self.compute_valid_mask(raw))
        return values


def compute_data_mask(valid_mask: np.ndarray, bands: list[str]) -> np.ndarray:
    """Return the pixels (H, W) to train on, evaluate and map: those where most bands of one source are valid.

    In a time series, they are those that are valid on any date.
    """
    if valid_mask.all():
        return np.ones(valid_mask.shape[1:], bool)
    date_bands, layout, _ = split_channels(bands)
    if layout == SERIES:
        return np.logical_or.reduce(valid_mask[len(date_bands) :: len(date_bands) + 1])
    sources = group_by_source(bands)
    masks = [valid_mask] if len(sources) == 1 else [valid_mask[band_indices] for band_indices in sources]
    return np.logical_or.reduce([2 * mask.sum(0, dtype=np.uint16) > len(mask) for mask in masks])


@dataclass(frozen=True)
class Moments:
    """Per-band statistics of valid pixels, in a form that can be summed over chips."""

    sums: np.ndarray  # (3, C) float64: the count, the sum and the sum of squares

    @classmethod
    def measure_chip(cls, raw: np.ndarray, valid_mask: np.ndarray, encoding: Encoding) -> "Moments":
        is_all_valid = valid_mask.all()
        values = (raw if is_all_valid else np.where(valid_mask, raw, 0)).reshape(len(raw), -1).astype(np.float64)
        count = np.full(len(raw), values.shape[1]) if is_all_valid else np.array([*map(np.count_nonzero, valid_mask)])
        total, squares = np.einsum("cn->c", values), np.einsum("cn,cn->c", values, values)
        if not encoding.is_identity:
            scale, offset = encoding.scale, encoding.offset
            squares = scale**2 * squares + 2 * scale * offset * total + offset**2 * count
            total = scale * total + offset * count
        return cls(np.array([count, total, squares]))

    @classmethod
    def from_statistics(cls, count: Iterable[int], mean: Iterable[float], std: Iterable[float]) -> "Moments":
        counts, means, stds = np.array([count, mean, std], np.float64)
        return cls(np.stack([counts, counts * means, counts * (stds**2 + means**2)]))

    @classmethod
    def merge_moments(cls, all_moments: Iterable["Moments"], band_count: int) -> "Moments":
        return cls(sum((moments.sums for moments in all_moments), np.zeros((3, band_count))))

    @property
    def count(self) -> np.ndarray:
        return self.sums[0].astype(np.int64)

    @property
    def mean(self) -> np.ndarray:
        return self.sums[1] / np.maximum(self.count, 1)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.sums[2] / np.maximum(self.count, 1) - self.mean**2, 0))


@dataclass(frozen=True)
class Shard:
    """A manifest's entry for one tar file. `samples` counts chips; `size` and `index_start` are in bytes."""

    name: str
    samples: int
    size: int
    sha256: str
    index_start: int
    index_checksum: str

    def __post_init__(self) -> None:
        # Both become parts of paths and URLs, and a manifest is untrusted input.
        is_safe = re.fullmatch(r"[\w-]+\.tar", self.name) and re.fullmatch(r"[0-9a-f]{64}", self.sha256)
        require(is_safe, f"The manifest lists {self.name!r}, which is not a valid shard name with a SHA-256 checksum.")


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json. The first five fields have one entry for each band."""

    bands: list[str]
    units: list[str]
    mean: list[float]
    std: list[float]
    valid_pixels: list[int]
    pixel_size: float | None  # metres, along y, of most chips
    samples: int
    counts: dict[str, int]  # scenes and chips that were read, filtered or skipped
    offsets: list[dict[str, Any]]  # each offset that was applied, its origin and its scene count
    skipped: list[dict[str, str]]
    settings: dict[str, Any]
    shards: list[Shard]
    pixel_sizes: list[list[float]] = field(default_factory=list)  # as in `InputSpec`
    levels: list[str] | None = None  # as in `InputSpec`; None in format 1
    date_count: int = 0  # of time series, whose chips have the channels of `bimim.dates`

    @property
    def channel_count(self) -> int:
        return self.date_count * (len(self.bands) + 1) or len(self.bands)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(shard.sha256 for shard in self.shards).encode()).hexdigest()[:16]

    def write_file(self, directory: Path) -> None:
        version = SERIES_FORMAT_VERSION if self.date_count else FORMAT_VERSION
        write_json(directory / MANIFEST_NAME, {"format_version": version, **self.export_fields()})

    def export_fields(self) -> dict[str, Any]:
        """Without time series, `date_count` is omitted, since the earlier formats lack it."""
        return {name: value for name, value in asdict(self).items() if value or name != "date_count"}

    @classmethod
    def parse_json(cls, text: bytes, source_name: object) -> "Manifest":
        content = parse_versioned_json(text, source_name, SERIES_FORMAT_VERSION)
        try:
            shards = [Shard(**shard) for shard in content.pop("shards")]
            return cls(**content, shards=shards)
        except (KeyError, TypeError):
            raise UserError(f"{source_name} is corrupt or is not a shard manifest.") from None


@cache
def get_index_dtype(band_count: int) -> np.dtype:
    """Return the dtype of one index entry: a chip's byte offset in its file, its shape, checksum and encoding."""
    layout = [("start", "<u8"), ("height", "<u4"), ("width", "<u4"), ("dtype", "S3")]
    calibration = [("scale", "<f4", (band_count,)), ("offset", "<f4", (band_count,))]
    return np.dtype([*layout, ("nodata", "<f8"), ("checksum", "<u8"), *calibration])


def build_index_entry(start: int, raw: np.ndarray, encoding: Encoding) -> tuple:
    nodata = np.nan if encoding.nodata is None else encoding.nodata
    return (start, *raw.shape[1:], raw.dtype.str, nodata, xxh3_64_intdigest(raw.data), encoding.scale, encoding.offset)


def write_shard(path: Path, index: np.ndarray, samples: Iterable[tuple[str, bytes, bytes]]) -> Shard:
    """Write one sample (key, pixels, JSON metadata) for each entry of `index`. The output is deterministic."""
    index, digest, band_count = index.copy(), hashlib.sha256(), index["scale"].shape[1]
    with write_atomically(path) as temporary_path, temporary_path.open("wb", buffering=2**20) as file:

        def write_chunks(*chunks: bytes) -> None:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)

        def add_member(name: str, header: bytes, body: bytes) -> int:
            size = len(header) + len(body)
            write_chunks(_build_member_header(name, size) + header)
            body_start = file.tell()
            write_chunks(body, bytes(-size % tarfile.BLOCKSIZE))
            return body_start

        starts, layouts = [], index[["dtype", "height", "width"]].tolist()
        for (dtype, *shape), (key, pixels, metadata) in zip(layouts, samples, strict=True):
            starts.append(add_member(f"{key}.npy", _build_npy_header(dtype.decode(), (band_count, *shape)), pixels))
            add_member(f"{key}.json", b"", metadata)
        index["start"] = starts
        index_start = add_member(INDEX_MEMBER, b"", index.tobytes())
        write_chunks(bytes(2 * tarfile.BLOCKSIZE))
        size = file.tell()
    return Shard(path.name, len(index), size, digest.hexdigest(), index_start, xxh3_64_hexdigest(index.tobytes()))


def read_index(descriptor: int, shard: Shard, band_count: int, shard_name: object) -> np.ndarray:
    """Return the index of the open file `descriptor`, after checking it against `shard`."""
    if (size := os.fstat(descriptor).st_size) != shard.size:
        raise CorruptShardError(shard_name, f"it has {size:,} bytes instead of {shard.size:,}")
    dtype = get_index_dtype(band_count)
    content = os.pread(descriptor, shard.samples * dtype.itemsize, shard.index_start)
    if xxh3_64_hexdigest(content) != shard.index_checksum:
        raise CorruptShardError(shard_name, "its index does not match the manifest")
    return np.frombuffer(content, dtype)


def _build_member_header(name: str, size: int) -> bytes:
    """Return `TarInfo.tobuf`'s USTAR header for an ASCII `name` of up to 100 characters, 10 times faster."""
    encoded_name, (template, checksum) = name.encode(), _build_unnamed_header(size)
    checksum_field = b"%06o" % (checksum + sum(encoded_name))
    return encoded_name + template[len(encoded_name) : 148] + checksum_field + template[154:]


@lru_cache(maxsize=1024)
def _build_unnamed_header(size: int) -> tuple[bytes, int]:
    member = tarfile.TarInfo()
    member.size = size
    header = member.tobuf(tarfile.USTAR_FORMAT)
    return header, int(header[148:154], 8)


@lru_cache(maxsize=256)
def _build_npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()
