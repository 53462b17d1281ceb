"""Arrays that are read one image at a time: the interface, and those in NumPy, PyTorch and TIFF files."""

import html
import io
import math
import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import imagecodecs
import numpy as np

from shards.indexing.files import ByteRange, RangeStream
from shards.indexing.zip_archive import MAX_DECODED_BYTES, ZipArchive, check_decoded_size
from shards.reading import tiff_blocks

_GDAL_ITEM = re.compile(r'<Item name="(\w+)"[^>]* sample="(\d+)"[^>]*>([^<]*)')
_MODEL_TYPE_KEY, _LINEAR_UNITS_KEY, _PROJECTED, _METRE = 1024, 3076, 1, 9001


class UnsafePickleError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "it is a pickle that needs code execution, and only plain tensors and arrays are loaded. If you trust "
            "its author, load it yourself and save the pixels as .npy"
        )


class StoredArray(ABC):
    """Its axes are up to two leading ones, for samples and dates, and then those of an image."""

    shape: tuple[int, ...]
    nodata: float | None = None
    labels: Sequence[str] = ()  # the names that the file gives its bands
    calibrations: Sequence[tuple[float, float]] = ()  # the tagged scale and offset: of each band, or one for all
    pixel_sizes: tuple[float, float] | None = None  # metres along x and y

    @abstractmethod
    def read_block(self, index: tuple[int, ...]) -> np.ndarray:
        """Return `array[index]`, which may be read-only."""

    def get_image_shape(self, band_axis: int | None) -> tuple[int, int, int, int, int]:
        """Return the numbers of samples, dates, bands, rows and columns."""
        shape = (*self.shape[:-2], 1, *self.shape[-2:]) if band_axis is None else self.shape
        if not 3 <= len(shape) <= 5 or 0 in shape:
            raise ValueError(f"its array has the shape {self.shape}, which is not that of images")
        sample_count, date_count, *image = (1,) * (5 - len(shape)) + tuple(shape)
        band_count, height, width = (image[2], *image[:2]) if band_axis == -1 else image
        return sample_count, date_count, band_count, height, width

    def read_image(self, item: int, date: int, band_axis: int | None, rows: range) -> np.ndarray:
        """Return (bands, len(rows), width). An array with fewer dates, such as elevation, repeats them."""
        sample_count, date_count, *image_shape = self.get_image_shape(band_axis)
        check_decoded_size(math.prod(image_shape))
        if item >= sample_count:
            raise ValueError(f"its array has the shape {self.shape}, without a sample {item}")
        leading_count = len(self.shape) - (2 if band_axis is None else 3)
        block = self.read_block((item, date % date_count)[2 - leading_count :])
        image = block[None] if band_axis is None else block.transpose(2, 0, 1) if band_axis == -1 else block
        return image[:, rows.start : rows.stop]


class MemoryArray(StoredArray):
    def __init__(self, values: np.ndarray) -> None:
        self._values, self.shape = values, values.shape

    def read_block(self, index: tuple[int, ...]) -> np.ndarray:
        return self._values[index]


class RawArray(StoredArray):
    """An uncompressed array in C order, which begins `offset` bytes into `content`."""

    def __init__(self, content: ByteRange, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._content = content.select_range(offset, math.prod(shape) * dtype.itemsize)
        self.shape, self._dtype = shape, dtype

    def read_block(self, index: tuple[int, ...]) -> np.ndarray:
        block_shape = self.shape[len(index) :]
        size = math.prod(block_shape) * self._dtype.itemsize
        content = self._content.read_bytes(flatten_index(index, self.shape) * size, size)
        return np.frombuffer(content, self._dtype).reshape(block_shape)


def flatten_index(index: Sequence[int], shape: Sequence[int]) -> int:
    """Return the position of `index` among the leading axes of `shape`, in C order."""
    position = 0
    for coordinate, length in zip(index, shape, strict=False):
        position = position * length + coordinate
    return position


def open_npy(content: ByteRange) -> StoredArray:
    stream = RangeStream(content, read_ahead=256)
    prefix = stream.read(8)
    length_field = stream.read(2 if prefix[6:7] == b"\x01" else 4)
    header = stream.read(min(int.from_bytes(length_field, "little"), 2**16))
    shape, is_fortran_order, dtype = _parse_npy_header(prefix + length_field + header)
    if dtype.hasobject:
        raise UnsafePickleError
    if is_fortran_order:
        check_decoded_size(content.size)
        return MemoryArray(RawArray(content, stream.tell(), shape[::-1], dtype).read_block(()).T)
    return RawArray(content, stream.tell(), shape, dtype)


@lru_cache(maxsize=256)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0)(stream)


def open_tensors(content: ByteRange) -> dict[str, StoredArray]:
    """Return the tensor that `torch.save` wrote, under the name "", or the tensors of a dictionary.

    A single contiguous tensor stays in its file, so that one patch and date is read without the others.
    """
    if bytes(content.read_bytes(0, 2)) == b"PK":
        archive = ZipArchive(content)
        names = archive.list_names()
        pickle_name = next(name for name in names if name.endswith("/data.pkl"))
        root = pickle_name.removesuffix("data.pkl")
        storage_names = [name for name in names if name.startswith(f"{root}data/")]
        if storage_names == [f"{root}data/0"] and (layout := _describe_tensor(bytes(archive.read_entry(pickle_name)))):
            return {"": RawArray(archive.open_entry(storage_names[0]), *layout)}
        for name in storage_names:  # torch.load does not check the checksums
            archive.open_entry(name)
    check_decoded_size(content.size)
    loaded = _load_weights_only(content.read_bytes(), "cpu")
    tensors = loaded if isinstance(loaded, dict) else {"": loaded}
    return {str(name): MemoryArray(_convert_tensor(value)) for name, value in tensors.items() if hasattr(value, "ndim")}


@lru_cache(maxsize=256)
def _describe_tensor(pickled: bytes) -> tuple[int, tuple[int, ...], np.dtype] | None:
    """Return the byte offset, shape and dtype of a tensor that NumPy can read in place, from a data.pkl alone."""
    import torch

    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, record in (("data.pkl", pickled), ("version", b"3\n"), ("data/0", b"")):
            archive.writestr(f"archive/{name}", record)
    tensor = _load_weights_only(stream.getvalue(), "meta")
    if not isinstance(tensor, torch.Tensor) or not tensor.is_contiguous() or tensor.dtype == torch.bfloat16:
        return None
    dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
    return int(tensor.storage_offset()) * dtype.itemsize, tuple(tensor.shape), dtype


def _load_weights_only(content: bytes, device: str) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(content), map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnsafePickleError if "GLOBAL" in str(error) else ValueError("it is not a PyTorch file") from None


def _convert_tensor(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


class TiffArray(StoredArray):
    """A TIFF's first image, as (bands, height, width)."""

    def __init__(self, content: Any) -> None:
        if (byte_order := tiff_blocks.BYTE_ORDERS.get(bytes(content[:2]))) is None:
            raise ValueError("it is not a TIFF file")
        self._content, self._tags = content, tiff_blocks.read_tags(content, byte_order)
        self.shape = tiff_blocks.get_image_shape(self._tags)
        if nodata_text := self._tags.get(tiff_blocks.GDAL_NODATA, b"").strip(b"\0 "):
            self.nodata = float(nodata_text)
        metadata = self._tags.get(tiff_blocks.GDAL_METADATA, b"")
        self.labels, self.calibrations = _parse_gdal_metadata(metadata, self.shape[0])
        keys = self._tags.get(tiff_blocks.GEO_KEYS, ())
        values = dict(zip(keys[4::4], keys[7::4], strict=False))
        if values.get(_MODEL_TYPE_KEY) == _PROJECTED and values.get(_LINEAR_UNITS_KEY, _METRE) == _METRE:
            self.pixel_sizes = self._tags.get(tiff_blocks.PIXEL_SCALE, ())[:2] or None

    def read_block(self, index: tuple[int, ...]) -> np.ndarray:
        return self.read_image(0, 0, -3, range(self.shape[1]))[index]

    def read_image(self, item: int, date: int, band_axis: int | None, rows: range) -> np.ndarray:
        with suppress(KeyError, ValueError):  # libtiff has further codecs, and reports the cause for a corrupt file
            return tiff_blocks.decode_pixels(self._content, self._tags, MAX_DECODED_BYTES, rows).transpose(2, 0, 1)
        check_decoded_size(math.prod(self.shape))
        pixels = imagecodecs.tiff_decode(self._content)
        image = pixels if pixels.shape == self.shape else np.atleast_3d(pixels).transpose(2, 0, 1)
        return image[:, rows.start : rows.stop]


@lru_cache(maxsize=256)
def _parse_gdal_metadata(metadata: bytes, band_count: int) -> tuple[list[str], list[tuple[float, float]]]:
    """Return the bands' descriptions, or [] if one has none, and their scales and offsets."""
    items: list[dict[str, str]] = [{} for _ in range(band_count)]
    for name, band_index, text in _GDAL_ITEM.findall(metadata.decode(errors="replace")):
        items[int(band_index)][name] = html.unescape(text)
    labels = [item.get("DESCRIPTION", "") for item in items]
    offsets = (item.get("BOA_ADD_OFFSET") or item.get("RADIO_ADD_OFFSET") or item.get("OFFSET", 0) for item in items)
    calibrations = [(float(item.get("SCALE", 1)), float(offset)) for item, offset in zip(items, offsets, strict=True)]
    return labels if all(labels) else [], calibrations
