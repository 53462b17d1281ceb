"""Parses a TIFF's tags and decodes its strips or tiles, without GDAL."""

import math
import struct
from functools import lru_cache
from typing import Any

import imagecodecs
import numpy as np

Tags = dict[int, Any]  # by tag code: tuples of numbers, or bytes for text

_WIDTH, _HEIGHT, _STRIP_ROWS, _TILE_WIDTH, _TILE_HEIGHT = 256, 257, 278, 322, 323
_STRIPS, _TILES = (273, 279), (324, 325)  # block offsets and byte counts
_BITS, _COMPRESSION, _SAMPLES, _PLANAR, _PREDICTOR, _FORMAT, _PHOTOMETRIC = 258, 259, 277, 284, 317, 339, 262
PIXEL_SCALE, GEO_KEYS, GDAL_METADATA, GDAL_NODATA = 33550, 34735, 42112, 42113
ENCODING_TAGS = (_BITS, _COMPRESSION, _SAMPLES, _PLANAR, _PREDICTOR, _FORMAT, _PHOTOMETRIC)
_GEOMETRY_TAGS = (_WIDTH, _HEIGHT, _STRIP_ROWS, _TILE_WIDTH, _TILE_HEIGHT, *ENCODING_TAGS)
_SUBFILE_TYPE, _MASK_BIT, _MAX_DIRECTORIES = 254, 4, 32

BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_FIELD_TYPES = {1: ("B", 1), 2: ("s", 1), 3: ("H", 2), 4: ("I", 4), 12: ("d", 8), 16: ("Q", 8)}
_UNCOMPRESSED, _CODECS = 1, {5: "lzw_decode", 8: "deflate_decode", 32946: "deflate_decode", 50000: "zstd_decode"}


def get_image_shape(tags: Tags) -> tuple[int, int, int]:
    """Return (bands, height, width)."""
    return tags.get(_SAMPLES, (1,))[0], tags[_HEIGHT][0], tags[_WIDTH][0]


def decode_pixels(content: bytes, tags: Tags, max_bytes: int, rows: range | None = None) -> np.ndarray:
    """Return the pixels (height, width, bands) of the file `content`. Only the blocks that hold `rows` are decoded.

    Raises ValueError or KeyError for an unsupported encoding, or if the blocks decode to more than `max_bytes`.
    """
    byte_order, geometry = BYTE_ORDERS[bytes(content[:2])], [*map(tags.get, _GEOMETRY_TAGS)]
    decoder = _build_decoder(byte_order, max_bytes, *geometry)
    offsets, sizes = map(tags.__getitem__, _TILES if decoder.is_tiled else _STRIPS)
    if rows is None:
        return decoder.decode_pixels(content, offsets, sizes)
    plane_count, blocks_across, block_height, *_ = decoder.shape
    first, stop = rows.start // block_height, -(-rows.stop // block_height)
    offsets, sizes = np.reshape([offsets, sizes], (2, plane_count, -1, blocks_across))[:, :, first:stop].reshape(2, -1)
    top = first * block_height
    geometry[_GEOMETRY_TAGS.index(_HEIGHT)] = (min(stop * block_height, decoder.height) - top,)
    pixels = _build_decoder(byte_order, max_bytes, *geometry).decode_pixels(content, offsets.tolist(), sizes.tolist())
    return pixels[rows.start - top : rows.stop - top]


def read_tags(content: bytes, byte_order: str) -> Tags:
    """Parse the first image file directory. Raises ValueError if the file has a mask band."""
    (version,) = struct.unpack_from(f"{byte_order}H", content, 2)
    word_size, offset_format, count_format = {42: (4, "I", "H"), 43: (8, "Q", "Q")}[version]
    (start,) = struct.unpack_from(byte_order + offset_format, content, word_size)
    directories: list[tuple[Tags, list[tuple]]] = []
    while start and len(directories) < _MAX_DIRECTORIES:
        (entry_count,) = struct.unpack_from(byte_order + count_format, content, start)
        end = (first := start + struct.calcsize(count_format)) + entry_count * (4 + 2 * word_size)
        directories.append(_parse_directory(bytes(content[first:end]), byte_order, offset_format))
        (start,) = struct.unpack_from(byte_order + offset_format, content, end)
    if any(inline_tags.get(_SUBFILE_TYPE, (0,))[0] & _MASK_BIT for inline_tags, _ in directories[1:]):
        raise ValueError("the file has a mask band")
    tags = directories[0][0].copy()
    for code, unpack, offset, is_text in directories[0][1]:
        tags[code] = unpack(content, offset)[0] if is_text else unpack(content, offset)
    return tags


@lru_cache(maxsize=256)  # the chips of a dataset often have identical directories
def _parse_directory(directory: bytes, byte_order: str, offset_format: str) -> tuple[Tags, list[tuple]]:
    """Return the tags stored in `directory`, and (code, unpack function, offset, is_text) for the others."""
    word_size, inline_tags, external_tags = struct.calcsize(byte_order + offset_format), {}, []
    for code, field_type, count, field in struct.iter_unpack(f"{byte_order}HH{offset_format}{word_size}s", directory):
        if field_type in _FIELD_TYPES:
            letter, size = _FIELD_TYPES[field_type]
            unpack = struct.Struct(f"{byte_order}{count}{letter}").unpack_from
            if count * size > word_size:
                external_tags.append((code, unpack, *struct.unpack(byte_order + offset_format, field), letter == "s"))
            else:
                inline_tags[code] = unpack(field)[0] if letter == "s" else unpack(field)
    return inline_tags, external_tags


class _BlockDecoder:
    """Decodes the strips or tiles of greyscale or RGB images whose `_GEOMETRY_TAGS` have `tag_values`."""

    def __init__(self, byte_order: str, max_bytes: int, *tag_values: tuple[int, ...] | None) -> None:
        tags = {code: values for code, values in zip(_GEOMETRY_TAGS, tag_values, strict=True) if values is not None}

        def get_value(code: int, default: int = 1) -> int:
            (value,) = {*tags.get(code, [default])}  # some tags repeat their value for each band
            return value

        self.height, self.width, self.is_tiled = get_value(_HEIGHT, 0), get_value(_WIDTH, 0), _TILE_WIDTH in tags
        rows = get_value(_TILE_HEIGHT) if self.is_tiled else min(get_value(_STRIP_ROWS, self.height), self.height)
        columns, plane_count = get_value(_TILE_WIDTH, self.width), {1: 1, 2: get_value(_SAMPLES)}[get_value(_PLANAR)]
        blocks_down, blocks_across = -(-self.height // rows), -(-self.width // columns)
        self.shape = (plane_count, blocks_across, rows, columns, get_value(_SAMPLES) // plane_count)
        kind, item_size = {1: "u", 2: "i", 3: "f"}[get_value(_FORMAT)], {8: 1, 16: 2, 32: 4, 64: 8}[get_value(_BITS)]
        if get_value(_PHOTOMETRIC, 0) not in (1, 2) or blocks_down * math.prod(self.shape) * item_size > max_bytes:
            raise ValueError("unsupported photometric interpretation or size")
        last_rows = rows if self.is_tiled else self.height % rows or rows  # the last strip may be short, but no tile is
        block_rows = [rows] * (blocks_down * blocks_across - 1) + [last_rows]
        self.block_sizes = [count * columns * self.shape[4] * item_size for count in block_rows] * plane_count
        self.dtype, compression = np.dtype(f"{byte_order}{kind}{item_size}"), get_value(_COMPRESSION)
        self.decompress = None if compression == _UNCOMPRESSED else getattr(imagecodecs, _CODECS[compression])
        self.predictor = get_value(_PREDICTOR) if self.decompress else 1

    def decode_pixels(self, content: bytes, offsets: list[int], sizes: list[int]) -> np.ndarray:
        """Return the pixels (height, width, bands) of the file `content`."""
        plane_count, blocks_across, rows, columns, sample_count = self.shape
        samples = self._decompress_blocks(content, offsets, sizes)
        lines, native = samples.reshape(-1, columns, sample_count), self.dtype.newbyteorder("=")
        if self.predictor == 2:  # horizontal differences of the bit patterns as integers
            lines = imagecodecs.delta_decode(lines.astype(native).view(f"u{native.itemsize}"), axis=1).view(native)
        elif self.predictor == 3:  # each row's bytes by significance, whatever the file's byte order
            lines = imagecodecs.floatpred_decode(lines.view(native).copy(), axis=1)
        if self.is_tiled:
            lines = lines.reshape(plane_count, -1, blocks_across, rows, columns * sample_count).swapaxes(2, 3)
        pixels = lines.reshape(plane_count, -1, blocks_across * columns, sample_count)[:, : self.height, : self.width]
        return pixels[0] if plane_count == 1 else pixels[..., 0].transpose(1, 2, 0)

    def _decompress_blocks(self, content: bytes, offsets: list[int], sizes: list[int]) -> np.ndarray:
        decoded, decompress = np.empty(sum(self.block_sizes) + 1, np.uint8), self.decompress
        source, target, position = memoryview(content), decoded.data, 0
        for offset, size, expected_size in zip(offsets, sizes, self.block_sizes, strict=True):
            block, end = source[offset : offset + size], position + expected_size
            if decompress:  # the spare byte exposes a block that decodes to more than `expected_size`
                actual_size = len(decompress(block, out=target[position : end + 1]))
            else:
                target[position:end], actual_size = block, size
            if len(block) != size or actual_size != expected_size:
                raise ValueError("the block sizes contradict the header")
            position = end
        return decoded[:-1].view(self.dtype)


_build_decoder = lru_cache(maxsize=256)(_BlockDecoder)
