"""Access to a shard set in a directory or at any URL that fsspec opens, and the local cache of remote shards."""

import hashlib
import os
import shlex
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO, TypeVar

import fsspec
from filelock import FileLock

from bimim.errors import UserError, import_extra, require
from bimim.utils.files import PARTIAL_SUFFIX
from bimim.utils.http import TIMEOUT_SECONDS, call_with_retries, is_missing_file, redact_url
from shards.format import MANIFEST_NAME, CorruptShardError, Shard
from shards.index_format import parse_manifest

Result = TypeVar("Result")


class MissingManifestError(UserError):
    """A directory holds neither a finished shard set nor an index."""


class ShardSet:
    """The manifest and the files of a shard set or an index at `location`.

    Each remote read is retried up to `retry_count` times.
    """

    def __init__(self, location: str, retry_count: int = 8) -> None:
        self.retry_count, self._closed = retry_count, Event()
        self.is_remote = "://" in location and not location.startswith("file://")
        base, separator, query = location.partition("?") if self.is_remote else (location, "", "")
        base, self._query = base.removesuffix(MANIFEST_NAME).rstrip("/") or ".", separator + query
        self.name = redact_url(base)
        self._filesystem, self._base = open_filesystem(base)
        try:
            text = self._fetch_file(MANIFEST_NAME, self._filesystem.cat_file)
        except (FileNotFoundError, NotADirectoryError):
            require(self.is_remote or Path(self._base).exists(), f"There is no directory {self.name}.")
            raise MissingManifestError(
                f"{self.name} has no {MANIFEST_NAME}. If it holds imagery, shard it first with `bimim shard "
                f"{shlex.quote(self.name)} --out SHARDS`; if it holds tars, `bimim index` indexes them. If either "
                "was interrupted, run that command again."
            ) from None
        self.manifest = parse_manifest(text, f"{self.name}/{MANIFEST_NAME}")

    def close(self) -> None:
        """Cancel the transfers that other threads have started."""
        self._closed.set()

    def get_url(self, name: str) -> str:
        return f"{self._base}/{name}{self._query}"

    def read_range(self, name: str, start: int, size: int) -> bytes:
        return self._fetch_file(name, lambda url: self._filesystem.cat_file(url, start=start, end=start + size))

    def stream_file(self, name: str, target: BinaryIO | None = None) -> tuple[int, str]:
        """Return the size and SHA-256 of the file `name`, and copy it to the start of `target` if that is given."""

        def transfer_file(url: str) -> tuple[int, str]:
            digest, size = hashlib.sha256(), 0
            if target:
                target.seek(0)
            # Block size 0 makes HTTP one request, which needs no support for ranges.
            with self._filesystem.open(url, "rb", **({"block_size": 0} if url.startswith("http") else {})) as file:
                while chunk := file.read(2**22):
                    if self._closed.is_set():
                        raise CancelledError
                    if target:
                        target.write(chunk)
                    digest.update(chunk)
                    size += len(chunk)
            return size, digest.hexdigest()

        return self._fetch_file(name, transfer_file)

    def _fetch_file(self, name: str, read_url: Callable[[str], Result]) -> Result:
        url = self.get_url(name)
        return (
            fetch_with_retries(lambda: read_url(url), url, self.retry_count, self._closed)
            if self.is_remote
            else read_url(url)
        )


def fetch_with_retries(action: Callable[[], Result], url: str, retry_count: int, cancelled: Event) -> Result:
    """Call `action`, which reads `url`. Errors name the file without the credentials in that URL."""
    name = redact_url(url)
    try:
        return call_with_retries(action, name, retry_count, cancelled)
    except Exception as error:
        if is_missing_file(error):
            raise FileNotFoundError(name) from None
        cause = str(error.__cause__ or error).replace(url, name.rpartition("/")[2])
        cause = cause.replace("".join(url.partition("?")[1:]) or "\0", "")
        raise UserError(
            f"Could not fetch {name}: {cause or type(error).__name__}. "
            "Check the URL and the credentials, then run the same command again."
        ) from None


def open_filesystem(url: str) -> tuple[Any, str]:
    """Return a new file system, so that no listing is cached from an earlier call, and the path of `url` in it."""
    options: dict[str, Any] = {"skip_instance_cache": True}
    if url.startswith("s3://"):
        import_extra("s3fs", "s3")
        if (
            not fsspec.config.conf.get("s3")
            and not import_extra("botocore.session", "s3").get_session().get_credentials()
        ):
            options["anon"] = True
    elif url.startswith("http"):
        from aiohttp import ClientTimeout

        # aiohttp's default timeout limits a whole transfer to five minutes, even while data is arriving.
        timeout = ClientTimeout(connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
    try:
        return fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {redact_url(url)}: {error}") from None


class ShardCache:
    """A least-recently-used cache of at most `capacity` bytes, which the processes of a machine share."""

    def __init__(self, directory: Path, capacity: int) -> None:
        self.directory, self.capacity = directory.expanduser(), capacity
        (self.directory / "locks").mkdir(parents=True, exist_ok=True)

    def open_shard(self, shard_set: ShardSet, shard: Shard) -> int:
        """Return a file descriptor of a verified copy. It remains valid if the copy is evicted."""
        path = self.directory / f"{shard.sha256}.shard"
        with suppress(FileNotFoundError):
            return _touch_and_open(path)
        with self._create_lock(shard.sha256[:3]):  # a prefix, to bound the number of lock files
            with suppress(FileNotFoundError):
                return _touch_and_open(path)
            return self._download_shard(shard_set, shard, path)

    def evict_shard(self, shard: Shard) -> None:
        (self.directory / f"{shard.sha256}.shard").unlink(missing_ok=True)

    def _create_lock(self, name: str) -> FileLock:
        return FileLock(self.directory / "locks" / name)

    def _download_shard(self, shard_set: ShardSet, shard: Shard, path: Path) -> int:
        """Files are added and renamed under the lock `space`, or a concurrent `_free_space` could miss them."""
        temporary_path = path.with_name(path.name + PARTIAL_SUFFIX)
        with self._create_lock("space"):
            self._free_space(shard.size)
            file = temporary_path.open("w+b")
            file.truncate(shard.size)  # reserves the space
        try:
            with file:
                # The second attempt distinguishes a faulty transfer from a shard that is corrupt at its source.
                if not any(shard_set.stream_file(shard.name, file) == (shard.size, shard.sha256) for _ in range(2)):
                    raise CorruptShardError(f"{shard_set.name}/{shard.name}", "its checksum is wrong")
                file.flush()
                with self._create_lock("space"), suppress(FileNotFoundError):  # it may already have been evicted
                    temporary_path.rename(path)
                return os.dup(file.fileno())
        finally:
            temporary_path.unlink(missing_ok=True)

    def _free_space(self, required_bytes: int) -> None:
        entries = []
        for path in self.directory.glob(f"{'[0-9a-f]' * 64}.shard*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        excess_bytes = sum(size for _, size, _ in entries) + required_bytes - self.capacity
        for _, size, path in sorted(entries):
            if excess_bytes > 0:
                path.unlink(missing_ok=True)
            excess_bytes -= size


def _touch_and_open(path: Path) -> int:
    os.utime(path)
    return os.open(path, os.O_RDONLY)
