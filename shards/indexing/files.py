"""Random access to local and remote files, and the check that they are unchanged."""

import io
import os
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import cached_property
from threading import Event, Lock
from typing import Any, TypeVar
from urllib.parse import urlsplit

from bimim.errors import UserError, import_extra
from bimim.utils.http import redact_url
from shards.index_format import IndexedFile
from shards.storage import fetch_with_retries, open_filesystem

Result = TypeVar("Result")
_VERSION_KEYS = ("blob_id", "ETag", "etag", "Last-Modified")  # of the Hub, S3 and HTTP, Google and Azure, and HTTP


class FileStore:
    """Lists and reads files. Each remote request is retried up to `retry_count` times. It is thread-safe.

    `signed_urls` are URLs with their passwords or queries, which an index does not store.
    """

    def __init__(self, retry_count: int = 8, signed_urls: list[str] | None = None) -> None:
        self.retry_count, self._closed, self._lock = retry_count, Event(), Lock()
        self._signed_urls = {redact_url(url): url for url in signed_urls or ()}
        self._filesystems: dict[tuple[str, str], Any] = {}

    def close(self) -> None:
        """Make the reads of other threads fail."""
        self._closed.set()

    def check_is_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError

    def call_filesystem(self, url: str, action: Callable[[Any, str], Result]) -> Result:
        """Return `action(filesystem, url)` for a remote `url`. A missing file raises `FileNotFoundError`."""
        url = self._signed_urls.get(url, url)
        with self._lock:
            if (host := urlsplit(url)[:2]) not in self._filesystems:
                self._filesystems[host] = open_filesystem(url)[0]
        filesystem = self._filesystems[host]
        return fetch_with_retries(lambda: action(filesystem, url), url, self.retry_count, self._closed)

    def describe_file(self, url: str) -> IndexedFile:
        """Return the current size and version of the file at `url`."""
        if "://" not in url:
            status = os.stat(url)
            return IndexedFile(url, status.st_size, str(status.st_mtime_ns))
        info = self.call_filesystem(url, lambda filesystem, path: filesystem.info(path))
        if info["size"] is None:
            raise UserError(f"The server does not report the size of {redact_url(url)}. Download the file.")
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return IndexedFile(redact_url(url), info["size"], version)

    def check_range_support(self, url: str) -> None:
        """Reject an HTTP server that would send the entire file at `url` for each byte range."""

        def read_first_byte(filesystem: Any, path: str) -> bytes:
            with filesystem.open(path, block_size=0, headers={"Range": "bytes=0-0"}) as file:
                return file.read(2)

        if url.startswith("http") and len(self.call_filesystem(url, read_first_byte)) > 1:
            raise UserError(
                f"The server of {redact_url(url)} ignores range requests, which streaming in place needs. Use a server "
                "that supports them, such as nginx or an object store, or download the files."
            )


def describe_change(indexed: IndexedFile, store: FileStore) -> str | None:
    """Return how the file differs from its description `indexed`, or None if it does not."""
    try:
        current = store.describe_file(indexed.url)
    except FileNotFoundError:
        return "it is missing"
    if current.size != indexed.size:
        return f"it has {current.size:,} bytes instead of {indexed.size:,}"
    marker = "ETag or modification time" if "://" in indexed.url else "modification time"
    return None if current.version == indexed.version else f"its {marker} differs"


class SourceFile:
    """An open file. Its descriptor is closed when the object is released, so threads can share it from a cache.

    With a set `verified_starts`, a large zip entry is checked in full before a part of it is first read, and its
    position is added to the set.
    """

    def __init__(self, store: FileStore, description: IndexedFile, verified_starts: set[int] | None = None) -> None:
        self.store, self.description, self.name = store, description, description.url
        self.is_remote = "://" in self.name
        self.verified_starts = verified_starts
        if not self.is_remote:
            self._descriptor = os.open(self.name, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def read_range(self, start: int, size: int) -> bytes:
        self.store.check_is_open()
        if not self.is_remote:
            return os.pread(self._descriptor, size, start)
        options = {"cache_type": "none"} if self.name.startswith("hf://") else {}  # its default reads 5 MB ahead
        return self.store.call_filesystem(
            self.name, lambda filesystem, url: filesystem.cat_file(url, start=start, end=start + size, **options)
        )

    def select_range(self, start: int = 0, size: int | None = None) -> "ByteRange":
        return ByteRange(self, start, self.description.size - start if size is None else size)

    @cached_property
    def parquet_metadata(self) -> Any:
        return open_parquet(self).metadata


class ByteRange:
    """`size` bytes of `file`, from `start`. Reads that lie within a prefetched range are served from memory."""

    def __init__(self, file: SourceFile, start: int, size: int, prefetched: tuple[int, Any] = (0, b"")) -> None:
        self.file, self.start, self.size, self._prefetched = file, start, size, prefetched

    def select_range(self, offset: int, size: int) -> "ByteRange":
        self._check_bounds(offset, size)
        return ByteRange(self.file, self.start + offset, size, self._prefetched)

    def prefetch_range(self, offset: int = 0, size: int | None = None) -> "ByteRange":
        """Return this range with `size` bytes from `offset` in memory; by default, with all the rest."""
        size = self.size - offset if size is None else min(size, self.size - offset)
        return ByteRange(self.file, self.start, self.size, (self.start + offset, self.read_bytes(offset, size)))

    def read_bytes(self, offset: int = 0, size: int | None = None) -> Any:
        """Return bytes or a memoryview. Raises ValueError for bytes beyond this range or beyond the file."""
        size = self.size - offset if size is None else size
        self._check_bounds(offset, size)
        prefetched_start, content = self._prefetched
        if 0 <= (position := self.start + offset - prefetched_start) <= len(content) - size:
            return memoryview(content)[position : position + size]
        content = self.file.read_range(self.start + offset, size) if size else b""
        if len(content) != size:
            raise ValueError("the file ends within it")
        return content

    def _check_bounds(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise ValueError("it is truncated, or an offset in it is wrong")


class RangeStream(io.RawIOBase):
    """A file object over `byte_range`. A read fetches at least `read_ahead` bytes."""

    def __init__(self, byte_range: ByteRange, read_ahead: int = 0) -> None:
        self._range, self._read_ahead, self._position = byte_range, read_ahead, 0
        self._buffer_start, self._buffer = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._range.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, remaining = self._position, self._range.size - self._position
        if (size := remaining if size < 0 else min(size, remaining)) <= 0:
            return b""
        if not 0 <= start - self._buffer_start <= len(self._buffer) - size:
            self._buffer = bytes(self._range.read_bytes(start, min(max(size, self._read_ahead), remaining)))
            self._buffer_start = start
        self._position += size
        return self._buffer[start - self._buffer_start : self._position - self._buffer_start]


def open_parquet(file: SourceFile, metadata: Any = None) -> Any:
    """Return a `pyarrow.parquet.ParquetFile`, which only one thread may use."""
    stream = RangeStream(file.select_range())
    return import_extra("pyarrow.parquet", "parquet").ParquetFile(
        stream, metadata=metadata, pre_buffer=False, page_checksum_verification=True
    )
