"""The arrays of a zipped Zarr 2 store. Only the chunks of one image are read, and of a Blosc chunk only its blocks."""

import bz2
import json
import lzma
import math
import struct
from collections.abc import Callable
from itertools import product
from typing import Any

import imagecodecs
import numpy as np

from shards.indexing.arrays import StoredArray, flatten_index
from shards.indexing.files import ByteRange
from shards.indexing.zip_archive import ZipArchive, check_decoded_size

_BLOSC_HEADER, _BLOSC_IS_UNCOMPRESSED = struct.Struct("<4sIII"), 2  # versions and flags; raw, block and frame sizes
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "blosc": lambda content: imagecodecs.blosc_decode(content, numthreads=1),
    "zstd": lambda content: imagecodecs.zstd_decode(content),
    "zlib": lambda content: imagecodecs.deflate_decode(content),
    "gzip": lambda content: imagecodecs.gzip_decode(content),
    "lz4": lambda content: imagecodecs.lz4_decode(content, header=True),
    "bz2": bz2.decompress,
    "lzma": lzma.decompress,
}
_MAX_CACHED_ENTRIES = 1024
_metadata_cache: dict[tuple[str, int, int], dict[str, Any]] = {}


def list_zarr_arrays(archive: ZipArchive) -> list[str]:
    """Return the paths of the arrays in the store. An array at its root has the path ""."""
    names = archive.list_names()
    if paths := [name.removesuffix(".zarray").rstrip("/") for name in names if name.endswith(".zarray")]:
        return paths
    is_version_3 = any(name.endswith("zarr.json") for name in names)
    raise ValueError("it is in Zarr 3, and only Zarr 2 is read" if is_version_3 else "it holds no Zarr array")


def _read_metadata(archive: ZipArchive, name: str) -> dict[str, Any]:
    """Return the JSON entry `name`, or {}. A set's samples share most of them, so they are cached by checksum."""
    if (entry := archive.find_entry(name)) is None:
        return {}
    if (content := _metadata_cache.get(key := (name, entry.checksum, entry.size))) is None:
        content = json.loads(bytes(archive.read_entry(name)))
        if len(_metadata_cache) < _MAX_CACHED_ENTRIES:
            _metadata_cache[key] = content
    return content


class ZarrArray(StoredArray):
    def __init__(self, archive: ZipArchive, path: str) -> None:
        self._archive, self._path = archive, f"{path}/" if path else ""
        metadata, attributes = (_read_metadata(archive, self._path + name) for name in (".zarray", ".zattrs"))
        if not metadata:
            raise ValueError(f"it has no array {path!r}")
        self._metadata = metadata
        self.shape, self._chunk_shape = tuple(metadata["shape"]), tuple(metadata["chunks"])
        self._dtype, self._codec = np.dtype(metadata["dtype"]), (metadata["compressor"] or {}).get("id")
        self._fill_value = float(metadata["fill_value"] or 0) if self._dtype.kind in "iuf" else 0
        self.nodata = self._fill_value or None  # 0 is Zarr's default, and declares nothing
        self.calibrations = [(attributes.get("scale_factor", 1), attributes.get("add_offset", 0))]

    def read_block(self, index: tuple[int, ...]) -> np.ndarray:
        filters = [codec["id"] for codec in self._metadata["filters"] or ()]
        if unsupported := {*filters, self._codec} - {*_DECODERS, None}:
            raise ValueError(f"its array {self._path.rstrip('/')} has the unsupported codec {unsupported.pop()}")
        shape, chunk_shape = self.shape[len(index) :], self._chunk_shape[len(index) :]
        check_decoded_size(max(math.prod(shape), math.prod(self._chunk_shape)) * self._dtype.itemsize)
        leading_chunk = [coordinate // length for coordinate, length in zip(index, self._chunk_shape, strict=False)]
        inner_index = tuple(coordinate % length for coordinate, length in zip(index, self._chunk_shape, strict=False))
        if shape == chunk_shape:
            return self._read_chunk([*leading_chunk, *[0] * len(shape)], inner_index)
        block = np.empty(shape, self._dtype)
        for corner in product(*map(range, [0] * len(shape), shape, chunk_shape)):
            target = block[tuple(map(slice, corner, np.add(corner, chunk_shape)))]
            chunk = self._read_chunk([*leading_chunk, *map(int.__floordiv__, corner, chunk_shape)], inner_index)
            target[:] = chunk[tuple(map(slice, target.shape))]
        return block

    def read_strings(self) -> list[str]:
        """Return the elements of an array with one axis, as text."""
        if self._dtype.kind != "O":
            return self.read_block(()).astype(str).tolist()
        content, position, strings = bytes(self._decode_chunk(self._archive.open_entry(f"{self._path}0"))), 4, []
        while position < len(content):  # the codec vlen-utf8: a count, then each string after its size
            end = position + 4 + int.from_bytes(content[position : position + 4], "little")
            strings.append(content[position + 4 : end].decode())
            position = end
        return strings

    def _read_chunk(self, coordinates: list[int], inner_index: tuple[int, ...]) -> np.ndarray:
        """Return `chunk[inner_index]` of the chunk at `coordinates`."""
        name = self._path + self._metadata.get("dimension_separator", ".").join(map(str, coordinates))
        shape = self._chunk_shape[len(inner_index) :]
        if self._archive.find_entry(name) is None:
            return np.full(shape, self._fill_value, self._dtype)
        content = self._archive.open_entry(name)
        if self._metadata["order"] == "F":
            chunk = np.frombuffer(self._decode_chunk(content), self._dtype)
            return chunk.reshape(self._chunk_shape, order="F")[inner_index]
        size = math.prod(shape) * self._dtype.itemsize
        start = flatten_index(inner_index, self._chunk_shape) * size
        if self._codec is None:
            pixels = content.read_bytes(start, size)
        elif self._codec == "blosc" and math.prod(shape) < math.prod(self._chunk_shape):
            pixels = decode_blosc_range(content, start, size)
        else:
            pixels = memoryview(self._decode_chunk(content))[start : start + size]
        return np.frombuffer(pixels, self._dtype).reshape(shape)

    def _decode_chunk(self, content: ByteRange) -> Any:
        return _DECODERS[self._codec](content.read_bytes()) if self._codec else content.read_bytes()


def decode_blosc_range(frame: ByteRange, start: int, size: int) -> Any:
    """Return `size` decoded bytes from `start`.

    A frame's blocks are compressed independently, so those that hold the range are decoded as a frame of their own.
    """
    flags, total_size, block_size, frame_size = _BLOSC_HEADER.unpack(frame.read_bytes(0, _BLOSC_HEADER.size))
    if flags[2] & _BLOSC_IS_UNCOMPRESSED:
        return frame.read_bytes(_BLOSC_HEADER.size + start, size)
    # A frame must have one full block, so a short last block is decoded with its predecessor.
    first, stop = min(start // block_size, max(total_size // block_size - 1, 0)), -(-(start + size) // block_size)
    offsets = np.frombuffer(frame.read_bytes(_BLOSC_HEADER.size, 4 * -(-total_size // block_size)), "<i4")
    selected = offsets[first:stop]  # not ascending if several threads compressed the frame
    body_start, body_end = int(selected.min()), int(offsets[offsets > selected.max()].min(initial=frame_size))
    header_size = _BLOSC_HEADER.size + selected.nbytes
    decoded_size = min(stop * block_size, total_size) - first * block_size
    header = _BLOSC_HEADER.pack(flags, decoded_size, block_size, header_size + body_end - body_start)
    body = frame.read_bytes(body_start, body_end - body_start)
    decoded = _DECODERS["blosc"](b"".join([header, (selected + (header_size - body_start)).tobytes(), body]))
    return memoryview(decoded)[start - first * block_size :][:size]
