"""The record of one scene's files, which discovery produces and `Scene` opens."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from bimim.dates import PAIR, SERIES, DateLayout
from shards.reading.area import Area
from shards.reading.arrays import ArrayRaster
from shards.reading.grid import Grid
from shards.reading.raster import CorruptRasterError, open_raster, to_display_name

if TYPE_CHECKING:
    from shards.reading.stac_signing import Signer

RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".img", ".bil", ".bsq", ".bip", ".lan", ".nc")
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png")
IMAGE_SUFFIXES = RASTER_SUFFIXES + PHOTO_SUFFIXES
MAX_UNCUT_SIZE = 512  # pixels; a larger image is a scene, and not a chip
_HEADER_THREAD_COUNT = 8


@dataclass(frozen=True, slots=True)
class StacBand:
    token: str  # such as `B04` or `nir08`; empty if the item does not name the band
    file_index: int
    band_number: int
    nodata: float | None = None
    scale: float | None = None  # None if the item declares neither a scale nor an offset
    offset: float | None = None


@dataclass(frozen=True, slots=True)
class StacMetadata:
    """What a STAC item declares about its source's files."""

    bands: tuple[StacBand, ...]
    date: datetime.date
    sensor: str | None
    level: str | None
    has_offset_baseline: bool  # Sentinel-2's processing baseline is 04.00 or later
    is_offset_removed: bool | None  # Earth Search's flag, or None for another provider
    cloud_fraction: float
    cloud_layer_name: str | None  # selects the decoder of `Source.cloud_file`
    signers: "tuple[Signer | None, ...]"  # for each file, and then for the cloud file
    footprint: Any = field(default=None, repr=False, compare=False)  # its geometry within the bounds of --aoi


@dataclass(frozen=True, slots=True)
class Source:
    """One scene's files, as found without opening them."""

    name: str  # relative to the user's path, for messages and records
    files: tuple[str, ...]  # GDAL paths
    size: int = 0  # bytes, or 0 if unknown
    modification_time: float = 0.0
    band_tokens: tuple[str, ...] = ()  # the band in each file's name; empty for a stack
    product_directory: str = ""  # where its metadata files would be
    metadata_prefix: str = ""  # of the names of its metadata files
    cloud_file: str | None = None
    preset: str | None = None  # the band list that its dataset or caller declares
    extra: "Source | None" = None  # a second source with the same extent, such as radar
    raster: ArrayRaster | None = field(default=None, repr=False)  # in-memory imagery, which replaces `files[0]`
    members: "tuple[Source, ...]" = ()  # the dates of a series or a pair; the other fields are then those of one
    date: datetime.date | None = None  # of a member of a series
    layers: tuple[tuple[int, str], ...] = ()  # the band numbers and labels of that date, in a file of several
    area: Area | None = None  # the scene is cropped to it, and is nodata outside it
    stac: StacMetadata | None = None
    parts: "tuple[Source, ...]" = ()  # the scenes of a mosaic; the other fields are then those of one
    extent: Grid | None = field(default=None, repr=False, compare=False)  # the first file's grid, or a mosaic's

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", to_display_name(self.name))

    @property
    def date_layout(self) -> DateLayout | None:
        return None if not self.members else SERIES if self.members[0].date else PAIR

    @property
    def all_files(self) -> tuple[str, ...]:
        """`files`, then those of `extra`, then `cloud_file`. With `members` or `parts`, the files of all of them."""
        if children := self.members or self.parts:
            return tuple(dict.fromkeys([*self.files, *(path for item in children for path in item.all_files)]))
        return self.files + (self.extra.files if self.extra else ()) + ((self.cloud_file,) if self.cloud_file else ())

    def get_reference(self) -> "Source":
        """Return the single scene that `files` belong to: a member, a part or the source itself."""
        if not (children := self.members or self.parts):
            return self
        return next((child for child in children if child.files == self.files), children[0]).get_reference()

    def describe_selection(self) -> list[Any]:
        """Return the area, the STAC metadata and the parts, which determine a result besides the name and the size."""
        parts = [(part.name, part.size, part.modification_time, part.stac) for part in self.parts]
        members = [entry for member in self.members for entry in member.describe_selection()]
        return [*filter(None, [self.area, self.stac, parts]), *members]

    def find_signer(self, path: str) -> "Signer | None":
        """Return what signs the URL `path`, which is one of `all_files`."""
        paths = (*self.files, self.cloud_file)
        if self.stac and path in paths:
            return self.stac.signers[paths.index(path)]
        return self.extra.find_signer(path) if self.extra else None

    def open_file(self, path: str, name: str, renews_signature: bool = False) -> Any:
        """Open `path`, which is one of `all_files`. `name` is for messages."""
        if not (signer := self.find_signer(path)):
            return open_raster(path, name)
        if not renews_signature:
            with suppress(CorruptRasterError):  # the signature may have expired
                return open_raster(signer.sign_url(path), name)
        return open_raster(signer.sign_url(path, renews=True), name)


def read_source_grid(source: Source) -> Grid:
    """Return the grid of the first file of `source`, which need not be its finest, or the extent of a mosaic."""
    if source.extent:
        return source.extent
    with source.raster or source.open_file(source.files[0], source.name) as dataset:
        return Grid.from_dataset(dataset)


def attach_extents(sources: list[Source]) -> list[Source]:
    """Set the `extent` of each source. Several headers are read at once, since each may take a request."""
    with ThreadPoolExecutor(_HEADER_THREAD_COUNT) as pool:
        grids = [*pool.map(read_source_grid, sources)]
    return [replace(source, extent=grid) for source, grid in zip(sources, grids, strict=True)]


def get_stem(name: str) -> str:
    """Like `Path(name).stem`, at a fraction of its cost."""
    file_name = name.rpartition("/")[2]
    return file_name.rpartition(".")[0] or file_name
