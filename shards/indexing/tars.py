"""Lists the members of a tar from its headers alone."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from bimim.errors import UserError, require
from shards.index_format import MAX_MEMBER_BYTES
from shards.indexing.discovery import get_file_name
from shards.indexing.files import RangeStream, SourceFile
from shards.indexing.members import MEMBER_EXTENSIONS, ZARR

_REMOTE_READ_AHEAD = 3 * tarfile.BLOCKSIZE  # a header with a PAX extension
# A regular file without a name prefix: its name, octal size and octal checksum.
_PLAIN_HEADER = re.compile(rb"(?s)(.{100}).{24}([0-7]{11})[ \0].{12}([0-7]{6})\0 0.{188}\0")


class TarMember(NamedTuple):
    """webdataset's convention: `0001.s2.npy` has the `key` 0001 and the `suffix` s2.npy."""

    key: str
    suffix: str
    start: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.key}.{self.suffix}"


def split_suffix(suffix: str) -> tuple[str, str | None]:
    """Return the field and the extension of a member, such as (s2, npy). The extension is None if it is unreadable."""
    extension = next((name for name in MEMBER_EXTENSIONS if f".{suffix.lower()}".endswith(f".{name}")), None)
    return suffix[: -len(extension)].rstrip(".") if extension else suffix, extension


def iterate_members(file: SourceFile) -> Iterator[TarMember]:
    """Yield the members of a tar, or a zipped Zarr file as its own single member."""
    name = get_file_name(file.name)
    headers = [(name, 0, file.description.size)] if name.endswith(ZARR) else _iterate_headers(file)
    for name, start, size in headers:
        directory, separator, base_name = name.removeprefix("./").rpartition("/")
        stem, _, suffix = base_name.partition(".")
        if not stem or not suffix:  # a hidden file, or one without an extension
            continue
        key = directory + separator + stem
        if suffix[:1].isdigit() and (field := split_suffix(suffix)[0]) != suffix:  # a decimal point, as in a latitude
            key, suffix = f"{key}.{field}", suffix[len(field) + 1 :]
        require(size <= MAX_MEMBER_BYTES, f"{name} in {file.name} is larger than the limit of 4 GB for a member.")
        yield TarMember(key, suffix, start, size)


def _iterate_headers(file: SourceFile) -> Iterator[tuple[str, int, int]]:
    """Yield each regular file's name, start and size. Raise `UserError` unless the end marker follows the last."""
    stream, file_size = RangeStream(file.select_range(), _REMOTE_READ_AHEAD * file.is_remote), file.description.size
    position = 0
    while (parsed := _parse_header(stream, position)) and (position := parsed[0]) <= file_size:
        if parsed[1]:
            yield parsed[1]
    stream.seek(position)
    if (block := stream.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
        is_truncated = len(block) < tarfile.BLOCKSIZE or file_size - position < _REMOTE_READ_AHEAD
        cause = f"is truncated after {file_size:,} bytes" if is_truncated else f"has no tar header at byte {position:,}"
        raise UserError(f"{file.name} {cause}. Download or copy it again, or leave it out of the sources.")


def _parse_header(stream: RangeStream, position: int) -> tuple[int, tuple[str, int, int] | None] | None:
    """Return the next header's position, and the name, start and size of a regular file. None ends the archive.

    A plain header is parsed here, ten times faster than by `tarfile`, which handles all others.
    """
    stream.seek(position)
    block, start = stream.read(tarfile.BLOCKSIZE), position + tarfile.BLOCKSIZE
    if match := len(block) == tarfile.BLOCKSIZE and _PLAIN_HEADER.match(block):
        name, size = match[1].partition(b"\0")[0].decode(errors="surrogateescape"), int(match[2], 8)
        if int(match[3], 8) == sum(block) - sum(block[148:156]) + 8 * ord(" "):
            return start + size + -size % tarfile.BLOCKSIZE, (name, start, size)
    stream.seek(position)
    with suppress(tarfile.TarError), tarfile.open(fileobj=stream, mode="r:") as archive:
        if header := archive.next():
            is_regular = header.isreg() and not header.issparse()
            return archive.offset, (header.name, header.offset_data, header.size) if is_regular else None
    return None


def find_member_name(file: SourceFile, start: int) -> str | None:
    """Return the name in the header before the member at byte `start`, for a message."""
    if not file.name.endswith(".tar"):
        return None
    return file.read_range(start - tarfile.BLOCKSIZE, 100).partition(b"\0")[0].decode(errors="replace") or None
