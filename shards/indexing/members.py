"""Opens a member of a tar, or a row of a Parquet file, as named arrays."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

from bimim.errors import UserError
from shards.indexing.arrays import StoredArray, TiffArray, open_npy, open_tensors
from shards.indexing.files import ByteRange, SourceFile, open_parquet
from shards.indexing.zarr_arrays import ZarrArray, list_zarr_arrays
from shards.indexing.zip_archive import ZipArchive, compute_checksum

ZARR, PARQUET = "zarr.zip", "parquet"
MEMBER_EXTENSIONS = ("npy", "npz", "tif", "tiff", ZARR, "pth", "pt")
_MAX_SINGLE_REQUEST_BYTES, _ZIP_TAIL_BYTES = 2**21, 2**15


class MemberError(ValueError):
    """A member cannot be decoded. The message is the cause, and `__cause__` is the decoder's exception."""


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Raise `MemberError` for any exception that corrupt bytes can cause, but not for a failed transfer."""
    try:
        yield
    except (UserError, MemberError, CancelledError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise MemberError(cause if isinstance(error, ValueError) else f"{type(error).__name__}: {cause}") from error


class Member:
    """Named arrays, which are opened on first use. A format with a single array calls it ""."""

    product_name: str | None = None

    def __init__(self, list_names: Callable[[], list[str]], open_array: Callable[[str], StoredArray]) -> None:
        self.list_names, self._open_array, self._arrays = list_names, open_array, dict[str, StoredArray]()

    def get_array(self, name: str) -> StoredArray:
        if name not in self._arrays:
            self._arrays[name] = self._open_array(name)
        return self._arrays[name]


def open_member(file: SourceFile, extension: str, start: int, size: int, item: int = 0, checksum: int = 0) -> Member:
    """Open the member that an entry of the sample table describes."""
    if extension == PARQUET:
        return _open_parquet_row(file, start, item)
    content = file.select_range(start, size)
    if checksum or (file.is_remote and size <= _MAX_SINGLE_REQUEST_BYTES):
        content = content.prefetch_range()
    elif file.is_remote and extension in (ZARR, "npz", "pth", "pt"):
        content = content.prefetch_range(size - _ZIP_TAIL_BYTES)
    if checksum and compute_checksum(content) != checksum:
        raise ValueError("it does not match its checksum")
    return _open_content(content, extension)


def _open_content(content: ByteRange, extension: str) -> Member:
    if extension == ZARR:
        archive = ZipArchive(content)
        return Member(partial(list_zarr_arrays, archive), partial(ZarrArray, archive))
    if extension == "npz":
        archive = ZipArchive(content)
        return Member(
            lambda: [name.removesuffix(".npy") for name in archive.list_names()],
            lambda name: open_npy(archive.open_entry(f"{name}.npy")),
        )
    if extension in ("pth", "pt"):
        arrays = open_tensors(content)
    else:
        arrays = {"": open_npy(content) if extension == "npy" else TiffArray(content.read_bytes())}
    return Member(lambda: [*arrays], arrays.__getitem__)


def _open_parquet_row(file: SourceFile, row_group: int, row: int) -> Member:
    """Each binary column holds a TIFF file."""
    parquet = open_parquet(file, file.parquet_metadata)

    def read_cell(column: str) -> Any:
        return parquet.read_row_group(row_group, [column], use_threads=False)[0][row]

    def open_cell(column: str) -> StoredArray:
        return TiffArray(memoryview(read_cell(column).as_buffer()).cast("B"))

    member = Member(lambda: parquet.schema.names, open_cell)
    if "product_id" in member.list_names():
        member.product_name = read_cell("product_id").as_py()
    return member
