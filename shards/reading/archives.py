"""Members of zip and tar archives, addressed by their GDAL virtual paths."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from tarfile import TarError
from typing import Any
from zipfile import BadZipFile

from bimim.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar")
_MEMBER_PATH = re.compile(r"/vsi(?:zip|tar)/\{(.*?\.(?:zip|tar))\}/(.*)", re.IGNORECASE)


def list_members(archive_path: str) -> Iterator[tuple[str, str, int]]:
    """Yield each member's GDAL path, name and size in bytes."""
    for name, details in sorted(_get_archive(archive_path).find("", detail=True).items()):
        name = name.removeprefix("./")
        yield f"/vsi{archive_path[-3:].lower()}/{{{archive_path}}}/{name}", name, details["size"]


def read_optional_text(path: str) -> str | None:
    """Read a small metadata file on disk or in an archive, or return None if it does not exist."""
    if member := _MEMBER_PATH.fullmatch(path):
        archive = _get_archive(member[1])
        name = next(filter(archive.isfile, (member[2], f"./{member[2]}")), None)
        return archive.cat_file(name).decode(errors="replace") if name else None
    return Path(path).read_text(errors="replace") if os.path.isfile(path) else None


def has_no_sidecar(path: str) -> bool:
    """Whether `path` is the only member of its archive with that stem. GDAL would list the archive to find out."""
    member = _MEMBER_PATH.fullmatch(path)
    return bool(member and _count_stems(member[1], os.stat(member[1]).st_mtime_ns)[_get_stem(member[2])] == 1)


def read_standalone_file(path: str, max_bytes: int) -> bytes | None:
    """Read a file on disk or in a zip. Return None if it exceeds `max_bytes` or a sidecar may override its header."""
    if member := _MEMBER_PATH.fullmatch(path):
        archive = _get_archive(member[1])
        # Threads can share an open zip, but not an open tar.
        entry = archive.zip.NameToInfo.get(member[2]) if path.startswith("/vsizip") else None
        return archive.zip.read(entry) if entry and entry.file_size <= max_bytes and has_no_sidecar(path) else None
    sidecars = (f"{path}.aux.xml", f"{path}.aux", f"{path.rpartition('.')[0]}.aux", f"{path}.msk")
    if "://" in path or any(os.access(sidecar, os.F_OK) for sidecar in sidecars):
        return None
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        return os.pread(descriptor, size, 0) if size <= max_bytes else None
    finally:
        os.close(descriptor)


@lru_cache(maxsize=4)
def _count_stems(archive_path: str, modification_time: int) -> Counter[str]:
    return Counter(_get_stem(name) for _, name, _ in list_members(archive_path))


def _get_stem(name: str) -> str:
    return re.sub(r"(\.[a-z]\w*)+$", "", name.lower())


def _get_archive(path: str) -> Any:
    return _open_archive(path, os.stat(path).st_mtime_ns)


@lru_cache(maxsize=4)
def _open_archive(path: str, modification_time: int) -> Any:
    import fsspec  # 40 ms, which only archives need

    try:
        return fsspec.filesystem(path[-3:].lower(), fo=open(path, "rb"), skip_instance_cache=True)
    except (BadZipFile, TarError) as error:
        raise UserError(f"{path} cannot be read ({error}). Download it again, or remove it.") from None


os.register_at_fork(after_in_child=_open_archive.cache_clear)  # a forked process would share the file offsets
