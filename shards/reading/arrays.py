"""MATLAB and NumPy files, behind the subset of rasterio's dataset interface that the reader uses.

Cubes are stored as (height, width, bands). The reference `scene.mat:name` selects one array of a file.
"""

import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from affine import Affine
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from bimim.errors import UserError, require

ARRAY_SUFFIXES = (".mat", ".npy", ".npz")
_REFERENCE = re.compile(r"(?i)(.*\.(?:mat|npy|npz))(?::([\w.-]+))?", re.DOTALL)
_WAVELENGTH_VARIABLE = re.compile(r"(?i)wavelengths?(?:_[nu]m)?|wl|wvl|lambda")
_MASK_BAND_FLAGS: tuple = ([], [MaskFlags.per_dataset], [MaskFlags.per_dataset, MaskFlags.nodata])


class ArrayRaster(AbstractContextManager):
    """An array (height, width) or (height, width, bands), with the attribute and method names of a rasterio dataset."""

    crs, nodata, driver, transform, gcps, rpcs = None, None, "array", Affine.identity(), ((), None), None

    def __init__(self, name: str, array: Any, wavelengths: Sequence[float] = ()) -> None:
        self.name, self._array = name, array
        self.height, self.width, self.count = (*array.shape, 1)[:3]
        self._dtype = np.dtype(np.uint8) if array.dtype.kind == "b" else array.dtype.newbyteorder("=")
        self.dtypes, self.colorinterp = [self._dtype.name] * self.count, [ColorInterp.undefined] * self.count
        self.scales, self.offsets = [1.0] * self.count, [0.0] * self.count
        self.descriptions = self.nodatavals = self.units = list[Any]([None] * self.count)
        self.band_tags = {number: {"wavelength": f"{value:g}"} for number, value in enumerate(wavelengths, 1)}

    def __exit__(self, *_: object) -> None:
        """Other readers share the array, so nothing is freed."""

    close = __exit__

    @property
    def block_shapes(self) -> list[tuple[int, int]]:
        return [(1, self.width)]

    def tags(self, band_number: int = 0) -> dict[str, str]:
        return self.band_tags.get(band_number, {})

    def read(self, indexes: int | Sequence[int], window: Window | None = None) -> np.ndarray:
        slices = get_window_slices(window) if window else (slice(None), slice(None))
        block = np.atleast_3d(self._array[slices]).transpose(2, 0, 1)
        if indexes == [*range(1, self.count + 1)]:
            return np.array(block, self._dtype, order="C")
        return block.take(np.array(indexes) - 1, 0).astype(self._dtype, copy=False)


def has_mask_band(dataset: Any) -> bool:
    """Whether `dataset` has a validity mask other than its nodata tag or alpha channel."""
    return any(flags in _MASK_BAND_FLAGS for flags in getattr(dataset, "mask_flag_enums", ()))


def get_window_slices(window: Window) -> tuple[slice, slice]:
    """Return the row and column slices of an integer `window`. `Window.toslices` takes as long as copying a chip."""
    top, left = int(window.row_off), int(window.col_off)
    return slice(top, top + int(window.height)), slice(left, left + int(window.width))


def parse_array_path(reference: object) -> str | None:
    """Return the file's path if `reference` is to a local array file, or else None."""
    text = str(reference).lower()
    match = (".mat" in text or ".np" in text) and _REFERENCE.fullmatch(str(reference))
    return match[1] if match and "://" not in match[1] else None


def load_arrays(path: str) -> dict[str, Any]:
    """Return the numeric arrays by name. Those of .npy and MAT 7.3 files stay on disk until they are indexed."""
    status = os.stat(path)
    return _load_cached_arrays(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=3)
def _load_cached_arrays(path: str, modification_time: int, size: int) -> dict[str, Any]:
    import h5py
    from scipy.io.matlab import MatReadError, loadmat

    arrays: dict[str, Any]
    try:
        if not path.lower().endswith(".mat"):
            content = np.load(path, mmap_mode="r")
            arrays = {"array": content} if isinstance(content, np.ndarray) else dict(content)
        elif h5py.is_hdf5(path):
            arrays = {name: _TransposedDataset(array) for name, array in _flatten_structs(h5py.File(path))}
        else:
            arrays = dict(_flatten_structs(loadmat(path)))
    except (ValueError, OSError, EOFError, IndexError, TypeError, MatReadError, BadZipFile, ZlibError) as error:
        raise UserError(f"{path} cannot be read ({error}). Download or save it again.") from None
    return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}


def _flatten_structs(variables: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array of a MAT file by name. A struct's field is `scene.values`, and a cell's element `scene.1`."""
    for name, value in variables.items():
        if name.startswith("#"):  # MAT 7.3's table of references
            continue
        if hasattr(value, "items"):
            yield from _flatten_structs(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            yield from _flatten_structs({field: value[field].item() for field in value.dtype.names}, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray) and (value.dtype.names or value.dtype.kind == "O"):
            elements = {str(index): np.asarray(element) for index, element in enumerate(value.flat, 1)}
            yield from _flatten_structs(elements if value.ndim else {}, f"{prefix}{name}.")
        elif hasattr(value, "dtype"):
            yield prefix + name, value


class _TransposedDataset:
    """A lazy view of an HDF5 dataset with its axes reversed, which is how MATLAB writes them."""

    def __init__(self, stored: Any) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape[::-1], stored.dtype

    def __getitem__(self, slices: tuple[slice, slice]) -> np.ndarray:
        return self.stored[..., slices[1], slices[0]].T


def open_array(reference: str, label_shape: tuple[int, int] | None = None) -> ArrayRaster:
    """Open the array that `reference` names, or else the file's only cube or its only label map of `label_shape`."""
    path = str(parse_array_path(reference))
    arrays, name = load_arrays(path), reference[len(path) + 1 :]
    shapes = {key: array.shape for key, array in arrays.items()}
    contents = ", ".join(f"{key} ({' x '.join(map(str, shape))})" for key, shape in shapes.items()) or "no numbers"
    shapes = {key: shape for key, shape in shapes.items() if len(shape) in (2, 3) and min(shape[:2]) > 1}
    if name:
        require(name in shapes, f"{path} has no image or map called {name}. It holds {contents}.")
    else:
        maps = [key for key, shape in shapes.items() if math.prod(shape[2:]) == 1]
        preferred = [key for key in shapes if key not in maps]
        if label_shape:
            preferred = [key for key in maps if shapes[key][:2] == label_shape]
        require(preferred or maps, f"{path} has no {'map of labels' if label_shape else 'image'}. It holds {contents}.")
        name, *alternatives = preferred or maps
        example = shlex.quote(f"{path}:{name}")
        require(not alternatives, f"{path} holds {contents}. Name the one you mean, as in {example}.")
    return ArrayRaster(reference, *_move_bands_last(arrays[name], arrays))


def _move_bands_last(image: Any, arrays: dict[str, Any]) -> tuple[Any, Any]:
    """Return `image` as (height, width, bands), and the wavelength vector among `arrays` that fits it, if any.

    The bands are first if that vector says so or, without one, if the image is square in its last two axes only.
    """
    if len(image.shape) == 2:
        return image, ()
    names = [name for name in arrays if _WAVELENGTH_VARIABLE.fullmatch(name.rpartition(".")[2])]
    vectors = (np.ravel(getattr(arrays[name], "stored", arrays[name])) for name in names)
    wavelengths = next((vector for vector in vectors if len(vector) in image.shape[::2]), ())
    is_square = isinstance(image, np.ndarray) and image.shape[0] != image.shape[1] == image.shape[2]
    has_bands_first = image.shape[2] != len(wavelengths) if len(wavelengths) else is_square
    return image[:, :].transpose(1, 2, 0) if has_bands_first else image, wavelengths
