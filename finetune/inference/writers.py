"""Output files of inference: their paths, which of them exist already, and Cloud-Optimized GeoTIFFs."""

import hashlib
import logging
import os
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.windows import Window

from bimim.errors import UserError, require
from bimim.reporting.colors import assign_class_colors
from bimim.utils.files import check_output_path, encode_text, remove_stale_temporaries, write_atomically, write_text
from finetune.inference.inputs import Inputs
from shards.reading.grid import Grid
from shards.reading.raster import open_in_gdal
from shards.reading.source import PHOTO_SUFFIXES, RASTER_SUFFIXES, Source

log = logging.getLogger("bimim.finetune")

RowWriter = Callable[[int, np.ndarray], None]  # takes the first row's index and the values (layers, rows, width)
MAP_SUFFIXES = (".tif", ".tiff")
_JOB_TAG, _BLOCK_SIZE, _MAX_READ_BYTES = "BIMIM_JOB", 512, 2**24


@dataclass(frozen=True)
class RasterLayout:
    dtype: str
    nodata: float
    layers: list[str]
    classes: dict[int, str] = field(default_factory=dict)  # names by code, for a class map
    scale: float = 1.0

    @classmethod
    def from_classes(cls, codes: list[int], names: list[str]) -> "RasterLayout":
        """Return the layout with the smallest data type that holds `codes` and a larger value for nodata."""
        dtype = "int32" if min(codes) < 0 or max(codes) >= 2**16 - 1 else "uint8" if max(codes) < 255 else "uint16"
        return cls(dtype, np.iinfo(dtype).max, ["class"], dict(zip(codes, names, strict=True)))

    @property
    def has_palette(self) -> bool:
        return bool(self.classes) and self.dtype != "int32"


@dataclass(frozen=True)
class MapProduct:
    """One raster to write for each scene."""

    stem_suffix: str  # appended to the map's file name; empty for the map itself
    layout: RasterLayout
    convert: Callable[[Any], Any] = lambda outputs: outputs  # from outputs (K, rows, columns) to layers, on the device

    def build_path(self, map_path: Path) -> Path:
        return map_path.with_stem(map_path.stem + self.stem_suffix)


class MapJob:
    """Finds the maps that remain to be written. Each file is tagged with a digest of everything that determines it."""

    def __init__(
        self, inputs: Inputs, model: Any, overlap: float, products: list[MapProduct], quick_look: bool
    ) -> None:
        self.inputs, self.products, self.has_quick_look, options = inputs, products, quick_look, inputs.options
        settings = model.get_settings(), asdict(options.extract_read_options()), options.pixel_size, options.mask_clouds
        self._digest = hashlib.sha256(repr((*settings, overlap)).encode())
        for weight in model.state_dict().values():
            self._digest.update(weight.cpu().contiguous().numpy().data)

    def compute_tags(self, source: Source) -> dict[str, str]:
        """An in-memory source has no identity, so its tag matches no existing file."""
        members = [(member.name, member.size, member.modification_time, member.date) for member in source.members]
        identity = repr((source.name, source.size, source.modification_time, *members, *source.describe_selection()))
        identity = secrets.token_hex() if any(item.raster for item in (source, *source.members)) else identity
        return {_JOB_TAG: hashlib.sha256(self._digest.digest() + identity.encode()).hexdigest()[:16]}

    def list_pending(self, out: Path, keeps_finished: bool = False) -> list[tuple[int, Path]]:
        """Return the source index and the path of each map to write. Only --overwrite replaces another job's files.

        It replaces this job's finished maps too, unless `keeps_finished`.
        """
        sources, overwrite = self.inputs.sources, self.inputs.options.overwrite and not keeps_finished
        map_paths = _build_map_paths(sources, out)
        raster_paths = [map_product.build_path(path) for path in map_paths for map_product in self.products]
        quick_look_paths = [path.with_suffix(".png") for path in map_paths if self.has_quick_look]
        derived_paths = [*raster_paths, *map(_get_sidecar_path, raster_paths), *quick_look_paths]
        check_output_path(out, self.inputs.list_paths(), suffixes=MAP_SUFFIXES, derived_paths=derived_paths)
        pending = [(index, path) for index, path in enumerate(map_paths) if overwrite or self._is_pending(index, path)]
        if len(pending) < len(sources):
            log.info(f"{len(sources) - len(pending):,} of {len(sources):,} maps are done already.")
        remove_stale_temporaries(map_paths[0].parent)
        return pending

    def _is_pending(self, source_index: int, map_path: Path) -> bool:
        """Whether a raster is missing or corrupt. Raises `UserError` if writing it would replace another file."""
        tag, is_pending, foreign_paths = self.compute_tags(self.inputs.sources[source_index])[_JOB_TAG], False, []
        for map_product in self.products:
            path = map_product.build_path(map_path)
            if _read_job_tag(path) == tag:
                is_pending = is_pending or not _is_readable(path)
                continue
            is_pending, sidecar_path, sidecar = True, _get_sidecar_path(path), _format_sidecar(map_product.layout)
            is_own_sidecar = sidecar_path.is_file() and sidecar_path.read_bytes() == encode_text(sidecar)
            foreign_paths += [path] if is_own_sidecar else [path, sidecar_path]
        if is_pending and self.has_quick_look and _read_job_tag(map_path.with_suffix(".png")) != tag:
            foreign_paths.append(map_path.with_suffix(".png"))
        for path in filter(os.path.lexists, [] if self.inputs.options.overwrite else foreign_paths):
            raise UserError(f"{path} exists and is not from this job. Pass --overwrite, or choose another --out.")
        return is_pending


def check_table_path(out: Path, input_paths: list[str], overwrite: bool) -> None:
    """Reject the path of a table if it is one of `input_paths` or, without `overwrite`, if it exists."""
    check_output_path(out, input_paths, suffixes=[out.suffix.lower()])
    require(overwrite or not out.exists(), f"{out} exists. Pass --overwrite, or choose another --out.")
    remove_stale_temporaries(out.parent)


def _build_map_paths(sources: list[Source], out: Path) -> list[Path]:
    if out.suffix.lower() in MAP_SUFFIXES:
        require(
            len(sources) == 1, f"The input has {len(sources)} scenes, so --out must be a directory, not {out.name}."
        )
        return [out]
    suffixes = "|".join(map(re.escape, (*RASTER_SUFFIXES, *PHOTO_SUFFIXES, ".safe", ".zip", ".tar")))
    names = [
        [re.sub(rf"(?i)({suffixes})$", "", part) for part in source.name.split("/") if part not in ("", ".", "..")]
        for source in sources
    ]
    base_name_counts = Counter(parts[-1] for parts in names)
    stems = [parts[-1] if base_name_counts[parts[-1]] == 1 else "_".join(parts) for parts in names]
    for stem, count in Counter(stems).items():
        require(count == 1, f"Several inputs are called {stem}, so their maps would collide. Map them separately.")
    return [out / f"{stem}.tif" for stem in stems]


def _read_job_tag(path: Path) -> str | None:
    with suppress(UserError), open_in_gdal(str(path), path.name) as file:
        return file.tags().get(_JOB_TAG)
    return None


@contextmanager
def open_cog_writer(path: Path, grid: Grid, layout: RasterLayout, tags: dict[str, str]) -> Iterator[RowWriter]:
    """Yield a function that writes rows. The file is read back and verified before it is renamed to `path`."""
    checksums = []

    def write_rows(top: int, values: np.ndarray) -> None:
        checksums.append(_compute_checksum(values))
        with translate_write_errors(path):
            file.write(values, window=Window(0, top, grid.width, values.shape[1]))

    def verify_and_write_sidecar(temporary_path: Path) -> None:
        # GDAL does not report every failed write, and reads a missing block as nodata.
        with translate_write_errors(path):
            if read_checksum(temporary_path) != sum(checksums):
                raise RasterioError("the file differs from what was written")
        if layout.has_palette:
            write_text(_get_sidecar_path(path), _format_sidecar(layout))
        else:
            _get_sidecar_path(path).unlink(missing_ok=True)  # it describes the raster that is being replaced

    with write_atomically(path, verify=verify_and_write_sidecar) as temporary_path:
        uncompressed_path = temporary_path.with_name(f"{temporary_path.name[:100]}.rows")
        with translate_write_errors(path):
            file = _create_raster(uncompressed_path, grid, layout, tags)
        with file:
            yield write_rows
        options = {"compress": "deflate", "level": 1, "bigtiff": "if_safer", "num_threads": "all_cpus"}
        resampling = "nearest" if layout.classes else "average"  # averaged class codes would be other classes
        with translate_write_errors(path):
            rasterio.shutil.copy(uncompressed_path, temporary_path, "COG", overview_resampling=resampling, **options)


def _create_raster(path: Path, grid: Grid, layout: RasterLayout, tags: dict[str, str]) -> rasterio.io.DatasetWriter:
    profile = {**grid.georeferencing, "dtype": layout.dtype, "nodata": layout.nodata, "photometric": "minisblack"}
    file = rasterio.open(path, "w", "GTiff", grid.width, grid.height, len(layout.layers), **profile)
    file.descriptions, file.scales = layout.layers, [layout.scale] * len(layout.layers)
    file.update_tags(**tags, **{f"CLASS_{code}": name for code, name in layout.classes.items()})
    if layout.has_palette:
        colors = assign_class_colors([*layout.classes.values()]).tolist()
        file.write_colormap(1, {code: (*color, 255) for code, color in zip(layout.classes, colors, strict=True)})
    return file


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (RasterioError, CPLE_BaseError, SystemError) as error:  # rasterio's SystemError is an unnamed GDAL error
        cause = error.__cause__ or error
        raise OSError(f"Cannot write {path} ({cause}). Free disk space, then run the same command again.") from None


def read_checksum(path: Path) -> int:
    """Decode every block of a GeoTIFF and of its overviews, and return the checksum of its full-resolution pixels."""

    def read_level(**options: int) -> tuple[int, int]:
        with rasterio.open(path, driver="GTiff", num_threads="all_cpus", **options) as file:
            block_bytes = _BLOCK_SIZE**2 * file.count * np.dtype(file.dtypes[0]).itemsize
            width = _BLOCK_SIZE * max(_MAX_READ_BYTES // block_bytes, 1)
            corners = product(range(0, file.height, _BLOCK_SIZE), range(0, file.width, width))
            windows = (Window(left, top, width, _BLOCK_SIZE).crop(*file.shape) for top, left in corners)
            return sum(_compute_checksum(file.read(window=window)) for window in windows), len(file.overviews(1))

    checksum, overview_count = read_level()
    for level in range(overview_count):
        read_level(overview_level=level)
    return checksum


def _is_readable(path: Path) -> bool:
    with suppress(RasterioError):
        read_checksum(path)
        return True
    return False


def _compute_checksum(values: np.ndarray) -> int:
    """Sum the pixels' bit patterns. Unlike a hash, the sum is the same whether it is taken by rows or by blocks."""
    return int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))


def _get_sidecar_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.aux.xml")


def _format_sidecar(layout: RasterLayout) -> str:
    """Return GDAL's sidecar file, the only form in which QGIS reads class names, or "" if `layout` has no palette."""
    if not layout.has_palette:
        return ""
    root = ElementTree.Element("PAMDataset")
    names = ElementTree.SubElement(ElementTree.SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
    for code in range(max(layout.classes) + 1):
        ElementTree.SubElement(names, "Category").text = layout.classes.get(code, "")
    return ElementTree.tostring(root, encoding="unicode")
