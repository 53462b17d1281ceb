"""The output-path check, atomic writes, directory locks, and the encoding of text, Markdown and versioned JSON."""

import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bimim.errors import UserError, require

PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".lock"
CHIP_CACHE = ".bimim-chip-cache"
_TEMPORARY_NAME = re.compile(r"\.bimim-[0-9a-f]{16}\.partial")
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A name such as `runs/lr0.1` is a directory, so only these suffixes mark a path as a file.
_FILE_SUFFIX = re.compile(
    r"\.(tiff?|geotiff?|gtiff?|cog|jp2|vrt|img|hdr|nc|h5|hdf5?|mat|np[yz]|png|jpe?g|pdf|svg|html?|gpkg|shp|geojson|"
    r"km[lz]|fgb|gml|[ct]sv|txt|xlsx?|(geo)?parquet|feather|jsonl?|ya?ml|onnx|pth?|ckpt|safetensors|zip|tar|t?gz)",
    re.IGNORECASE,
)
# Inline syntax, table separators, TeX, and the characters that start an autolink or an emoji.
_MARKDOWN_SYNTAX = re.compile(r"(?i)[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def check_output_path(
    output: str | Path,
    inputs: Iterable[str | Path | None] = (),
    *,
    suffixes: Collection[str] = (),
    allow_directory: bool = True,
    derived_paths: Iterable[Path] = (),
    option: str = "--out",
) -> Path:
    """Return `output` as a path, or raise `UserError` if it has the wrong type or writing it could change an input.

    Paths are compared by device and inode, so links, `..` and case-insensitive file systems make no difference.

    Args:
        output: The path that the user gave.
        inputs: The files and directories that the command reads. None, URLs and missing paths are ignored.
        suffixes: The lowercase suffixes of the file formats that the command writes.
        allow_directory: Whether a path without one of `suffixes` is accepted as an output directory.
        derived_paths: Further files that the command writes, such as sidecar files or the files in `output`.
        option: The flag to name in messages.
    """
    path = Path(output).expanduser()
    # `missing/../x` becomes `x` once `missing` has been created, which only the real path shows in advance.
    real_path = Path(os.path.realpath(path))
    printable_path = encode_text(str(path)).decode()
    require(printable_path == str(path), f"{option} {printable_path} is not a UTF-8 name. Choose another {option}.")
    if path.suffix.lower() in suffixes:
        require(not real_path.is_dir(), f"{path} is a directory, but a file is needed. Choose another {option}.")
    else:
        accepted = " or ".join([f"a {suffix} file" for suffix in suffixes] + ["a directory"] * allow_directory)
        is_directory_name = real_path.is_dir() or not _FILE_SUFFIX.fullmatch(path.suffix)
        require(allow_directory and is_directory_name, f"{option} {path} is not supported. Give {accepted}.")
        require(real_path.is_dir() or not real_path.exists(), f"{path} is a file. Give {option} {accepted}.")
    input_by_identity = {identity: name for name in inputs if name and (identity := _get_file_identity(name))}
    for written_path in (path, *derived_paths):
        require(
            _get_file_identity(os.path.realpath(written_path)) not in input_by_identity,
            f"{written_path} is one of the inputs. Choose another {option}.",
        )
    for parent in real_path.parents:
        require(parent.is_dir() or not parent.exists(), f"{parent} is a file. Choose another {option} than {path}.")
        input_name = input_by_identity.get(_get_file_identity(parent) or (-1, -1))
        require(not input_name, f"{path} is inside the input {input_name}. Choose an {option} outside it.")
    return real_path if ".." in path.parts else path


def _get_file_identity(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a new, uniquely named directory in `parent`, and delete it afterwards with the parents that stay empty."""
    created_parents = [path for path in (parent, *parent.parents) if not path.exists()]
    directory = parent / f".bimim-{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    try:
        directory.mkdir(parents=True)
        with (directory / LOCK_FILE).open("wb") as lock_file:
            # While this lock is held, or if locks are unsupported, `remove_stale_temporaries` skips the directory.
            with suppress(OSError):
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            (directory / "data").mkdir()
            yield directory / "data"
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        for path in created_parents:
            with suppress(OSError):
                path.rmdir()


def remove_stale_temporaries(directory: Path) -> None:
    """Delete the temporary directories that killed processes left in `directory`, and nothing else."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        if _TEMPORARY_NAME.fullmatch(path.name) and (path / "data").is_dir():
            with suppress(OSError), (path / LOCK_FILE).open("ab") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)


@contextmanager
def write_atomically(
    target: Path, *, verify: Callable[[Path], object] | None = None, durable: bool = True
) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a directory. It is renamed to `target` on success.

    The temporary path has the name of `target`, in a private directory that may also hold intermediate files.

    Args:
        target: The final path. Missing parents are created.
        verify: Reads the temporary path before the rename and raises if it is incomplete. It is required for writers
            that do not report every failed write, such as GDAL.
        durable: Whether to call fsync, so that `target` survives a power failure.
    """
    target = Path(os.path.realpath(target)) if target.name in ("", "..") or target.is_dir() else target
    with _explain_full_disk(target), create_temporary_directory(target.parent) as directory:
        temporary_path = directory / target.name
        yield temporary_path
        if durable:
            for path in [*temporary_path.glob("**/*"), temporary_path]:
                _sync_path(path)
        if verify:
            verify(temporary_path)
        if temporary_path.is_dir() and target.is_dir():  # a rename cannot replace a directory that has entries
            target.rename(directory.with_name("previous"))
        temporary_path.replace(target)
        if durable:
            _sync_path(target.parent)


@contextmanager
def _explain_full_disk(target: Path) -> Iterator[None]:
    """Name `target` and the remedy in the `OSError` of a full disk, an exceeded quota or a file-size limit."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRORS:
            raise
        raise OSError(
            f"Cannot write {target}: {error.strerror}. Free disk space, then run the same command again."
        ) from None


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(path: Path) -> None:
    """Delete a directory so that a killed process cannot leave a part of it under its name."""
    with create_temporary_directory(path.parent) as directory:
        path.rename(directory / path.name)


def list_directory(directory: Path) -> list[Path]:
    """List the entries of `directory`, except for BIMIM's lock file, chip cache and temporary directories."""
    require(not directory.is_file(), f"{directory} is a file, but a directory is needed. Choose another --out.")
    paths = (path for path in directory.glob("*") if not _TEMPORARY_NAME.fullmatch(path.name))
    return [path for path in paths if path.name != CHIP_CACHE and not _is_lock_file(path)]


def _is_lock_file(path: Path) -> bool:
    """Return whether `path` can be BIMIM's lock file: it has that name, and is an empty regular file or absent."""
    try:
        return path.name == LOCK_FILE and stat.S_ISREG((status := path.lstat()).st_mode) and status.st_size == 0
    except FileNotFoundError:  # another process may have just released it
        return True


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock an output directory against other commands."""
    from filelock import FileLock, Timeout  # it imports asyncio, which reading imagery does not need

    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / LOCK_FILE
    require(_is_lock_file(lock_path), f"{lock_path} belongs to another program. Choose another --out.")
    try:
        lock = FileLock(lock_path).acquire(timeout=2)
    except Timeout:
        raise UserError(f"Another command is writing to {directory}. Wait, or choose another --out.") from None
    with lock:
        remove_stale_temporaries(directory)
        yield


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f'{path} is not UTF-8 text (line {line_number}). Save it with the encoding UTF-8 ("CSV UTF-8" in Excel).'
        ) from None


def encode_text(text: str) -> bytes:
    # A file name that is not UTF-8 contains surrogates. Their escapes are also valid JSON.
    return text.encode("utf-8", "backslashreplace")


def encode_json(content: dict[str, Any]) -> bytes:
    return encode_text(json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def escape_markdown(value: object) -> str:
    """Return `value` as one line that Markdown renders literally, also in a table cell."""
    line = " ".join(str(value).split())
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", line).replace("&", "&amp;").replace("<", "&lt;")


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, encode_text(text))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, encode_json(content))


def parse_versioned_json(text: str | bytes, source_name: object, max_version: int) -> dict[str, Any]:
    """Parse a JSON file that BIMIM wrote, check its `format_version`, and return the other keys."""
    try:
        content = json.loads(text)
        version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{source_name} is damaged or was not written by BIMIM.") from None
    message = f"{source_name} has format {version}; this BIMIM reads up to {max_version}. Upgrade BIMIM."
    require(version <= max_version, message)
    return content
