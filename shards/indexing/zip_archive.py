"""Reads the entries of a zip archive by byte range. `zipfile` takes longer to open one than a chip takes to decode."""

import struct
from typing import Any, NamedTuple

import imagecodecs

from shards.indexing.files import ByteRange

MAX_DECODED_BYTES = 2**30  # of one array or chunk
_MAX_PREFETCHED_BYTES = 2**23  # a larger entry is read in parts
_CHECKSUM_BLOCK_BYTES = 2**18  # stays in the CPU's cache
_ENTRY_SIGNATURE, _END_SIGNATURE, _ZIP64_END_SIGNATURE = b"PK\x01\x02", b"PK\x05\x06", b"PK\x06\x06"
_DIRECTORY_ENTRY = struct.Struct("<10xH4xIIIHHH8xI")
_STORED, _DEFLATED, _ZIP64_MARKER = 0, 8, 2**32 - 1
_HEADER_SIZE, _HEADER_SLACK = 30, 256  # a local header also has a name and extra fields, of unknown size


class ZipEntry(NamedTuple):
    method: int
    checksum: int
    compressed_size: int
    size: int
    header_offset: int


def check_decoded_size(byte_count: int) -> None:
    if byte_count > MAX_DECODED_BYTES:
        raise ValueError(f"it would be decoded into {byte_count:,} bytes, and the limit is {MAX_DECODED_BYTES:,}")


class ZipArchive:
    """Corrupt content raises ValueError or another exception of the decoders."""

    def __init__(self, content: ByteRange) -> None:
        self._content = content
        self._directory = self._read_directory()

    def list_names(self) -> list[str]:
        names, position = [], 0
        while position < len(self._directory):
            name_size, extra_size, comment_size = _DIRECTORY_ENTRY.unpack_from(self._directory, position)[4:7]
            position += _DIRECTORY_ENTRY.size
            names.append(self._directory[position : position + name_size].decode())
            position += name_size + extra_size + comment_size
        return names

    def find_entry(self, name: str) -> ZipEntry | None:
        """Search the directory for `name`, which is much faster than parsing all its entries."""
        directory, encoded_name = self._directory, name.encode()
        position = directory.rfind(encoded_name)
        while (start := position - _DIRECTORY_ENTRY.size) >= 0:
            *fields, name_size, extra_size, _, header_offset = _DIRECTORY_ENTRY.unpack_from(directory, start)
            if name_size == len(encoded_name) and directory.startswith(_ENTRY_SIGNATURE, start):
                entry, extra = ZipEntry._make([*fields, header_offset]), directory[position + name_size :][:extra_size]
                return _apply_zip64_fields(entry, extra) if _ZIP64_MARKER in entry[2:] else entry
            position = directory.rfind(encoded_name, 0, position)
        return None

    def read_entry(self, name: str) -> Any:
        return self.open_entry(name).read_bytes()

    def open_entry(self, name: str) -> ByteRange:
        """Return the uncompressed content of `name`, checked against its CRC-32.

        A large uncompressed entry is not read here, and is checked only if its file has `verified_starts`.
        """
        if (entry := self.find_entry(name)) is None:
            raise ValueError(f"it has no entry {name}")
        content = self._content
        is_prefetched = entry.method != _STORED or entry.size <= _MAX_PREFETCHED_BYTES
        if is_prefetched:
            check_decoded_size(entry.size)
            content = content.prefetch_range(entry.header_offset, _HEADER_SLACK + entry.compressed_size)
        name_size, extra_size = struct.unpack("<26xHH", content.read_bytes(entry.header_offset, _HEADER_SIZE))
        data = content.select_range(entry.header_offset + _HEADER_SIZE + name_size + extra_size, entry.compressed_size)
        if entry.method == _DEFLATED:
            decoded = imagecodecs.deflate_decode(data.read_bytes(), raw=True, out=entry.size) if entry.size else b""
            data = ByteRange(data.file, 0, entry.size, (0, decoded))
        elif entry.method != _STORED:
            raise ValueError(f"its entry {name} has the unsupported zip compression method {entry.method}")
        verified_starts = None if is_prefetched else data.file.verified_starts
        if is_prefetched or (verified_starts is not None and data.start not in verified_starts):
            if compute_checksum(data) != entry.checksum:
                raise ValueError(f"its entry {name} does not match its checksum")
            if verified_starts is not None:
                verified_starts.add(data.start)
        return data

    def _read_directory(self) -> bytes:
        for tail_size in (128, 2**16 + 128):  # only an archive with a comment needs the second
            tail = bytes(self._content.read_bytes(max(self._content.size - tail_size, 0)))
            if (position := tail.rfind(_END_SIGNATURE)) >= 0:
                size, offset = struct.unpack_from("<12xII", tail, position)
                if _ZIP64_MARKER in (size, offset):
                    size, offset = struct.unpack_from("<40xQQ", tail, tail.rindex(_ZIP64_END_SIGNATURE))
                return bytes(self._content.read_bytes(offset, size))
        raise ValueError("it is truncated or is not a zip archive")


def compute_checksum(content: ByteRange) -> int:
    """Return the CRC-32 of `content`."""
    checksum = 0
    block_size = _MAX_PREFETCHED_BYTES if content.file.is_remote else _CHECKSUM_BLOCK_BYTES
    for offset in range(0, content.size, block_size):
        block = content.read_bytes(offset, min(block_size, content.size - offset))
        checksum = imagecodecs.deflate_crc32(block, checksum)
    return checksum


def _apply_zip64_fields(entry: ZipEntry, extra: bytes) -> ZipEntry:
    while (field := struct.unpack_from("<HH", extra))[0] != 1:
        extra = extra[4 + field[1] :]
    names = [name for name in ("size", "compressed_size", "header_offset") if getattr(entry, name) == _ZIP64_MARKER]
    return entry._replace(**dict(zip(names, struct.unpack_from(f"<{len(names)}Q", extra, 4), strict=True)))
