"""Recognises what a directory of files holds from its first samples: a known set, or members with declared bands."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bimim import bands as band_tables
from bimim.bands import KNOWN_BANDS, PRESETS, SENTINEL_2, canonicalize_band, describe_band, parse_bands, sort_bands
from bimim.errors import UserError, format_count, format_truncated_list, require
from shards.index_format import OFFSET_FROM_PIXELS, OFFSET_FROM_PRODUCT, SSL4EO_CLOUD_CODES, Part, SampleFormat
from shards.indexing.arrays import StoredArray, UnsafePickleError
from shards.indexing.discovery import get_directory, is_radar_requested
from shards.indexing.files import SourceFile
from shards.indexing.members import PARQUET, Member, MemberError, open_member, translate_decoder_errors
from shards.indexing.options import IndexOptions
from shards.indexing.tars import TarMember, iterate_members, split_suffix
from shards.indexing.zarr_arrays import ZarrArray
from shards.reading import band_names
from shards.reading.cloud_masks import select_cloud_layer
from shards.reading.options import SENSORS


class KnownSet(NamedTuple):
    name: str
    offset: float | None  # None where it differs between samples
    offset_origin: str


SSL4EO = KnownSet("SSL4EO-S12 v1.1", 0, "the set has none")
SSL4EO_2025 = KnownSet("SSL4EO-S12 v1.1, the Zarr files of 2025", -1000, "every sample of the set has it")
TERRAMESH = KnownSet("TerraMesh", None, OFFSET_FROM_PIXELS)
COPERNICUS = KnownSet("Copernicus-Pretrain", None, OFFSET_FROM_PIXELS)
MAJOR_TOM = KnownSet("Major TOM Core", None, OFFSET_FROM_PRODUCT)
_KNOWN_BANDS = {  # by directory or member field, for files that do not name their bands
    **dict.fromkeys(("S2L1C", "s2_toa"), PRESETS["s2-l1c"]),
    **dict.fromkeys(("S1GRD", "S1RTC", "s1_grd"), PRESETS["s1"]),
    "S2L2A": PRESETS["s2-l2a"],
    "S2RGB": PRESETS["rgb"],
    **{name: [name.lower()] for name in ("DEM", "NDVI", "LULC")},
}
_COPERNICUS_FIELDS = ("s2_toa", "s1_grd")  # its other modalities cover the grid cell, not the patch
_OWN_KEY, _SAMPLED_MEMBER_COUNT = re.compile(r"\d{8}-\d{6}-\d{6}"), 64


@dataclass(frozen=True)
class Layout:
    """The content of a directory. `suffixes` names the member in each column of the sample table."""

    known_set: KnownSet | None
    suffixes: list[str]
    sample_format: SampleFormat
    has_sample_axis: bool
    image_shape: tuple[int, int, int]  # dates, height and width of the first sample
    pixel_sizes: tuple[float, float] | None


@contextmanager
def explain_member_errors(file: SourceFile, member_name: str | None = None) -> Iterator[None]:
    """Raise a `UserError` that names `file` and `member_name` if the block cannot decode them."""
    try:
        with translate_decoder_errors():
            yield
    except MemberError as error:
        name = f"{member_name} in {file.name}" if member_name and file.name.endswith(".tar") else file.name
        raise UserError(f"{name} cannot be read: {error}. Replace the file, or leave it out of the sources.") from None


def detect_layout(file: SourceFile, options: IndexOptions, is_extra: bool) -> Layout:
    """Describe the directory whose first file is `file`. `is_extra` says that --extra names it."""
    if file.name.endswith(PARQUET):
        with explain_member_errors(file):
            return _detect_parquet_layout(file, options)
    members: dict[str, TarMember] = {}  # the first one of each field
    suffixes = set()
    for member in islice(iterate_members(file), _SAMPLED_MEMBER_COUNT):
        field, extension = split_suffix(member.suffix)
        suffixes.add(member.suffix)
        if extension:
            members.setdefault(field, member)
    require(
        members,
        f"{file.name} begins with no .npy, .npz, .tif, .zarr.zip or .pth member"
        f"{', but with .' * bool(suffixes)}{format_truncated_list(sorted(suffixes))}. Leave it out of the sources.",
    )
    require(
        not ("json" in suffixes and all(_OWN_KEY.fullmatch(member.key) for member in members.values())),
        f"`bimim shard` wrote {file.name}, so it needs no index. Give its directory to --data. If that has no "
        "manifest.json, sharding was interrupted: run that command again.",
    )
    cloud_field = select_cloud_layer({field: field for field in members})
    fields = _select_fields([field for field in members if field != cloud_field], options, file.name)
    builder = _LayoutBuilder(file, options, is_extra)
    for field in [*fields, *filter(None, [cloud_field])]:
        member, extension = members[field], str(split_suffix(members[field].suffix)[1])
        with explain_member_errors(file, member.name):
            opened = open_member(file, extension, member.start, member.size)
            builder.add_member(member, extension, opened, field, is_cloud_mask=field == cloud_field)
    return builder.build_layout()


def _select_fields(fields: list[str], options: IndexOptions, file_name: str) -> list[str]:
    """Return the fields of a sample's members that hold its imagery."""
    if named_fields := [name for name in options.modality_names if name in fields]:
        if {*fields} & {*_COPERNICUS_FIELDS} and (others := {*named_fields} - {*_COPERNICUS_FIELDS}):
            raise UserError(f"--modalities {min(others)} has another extent than the patches. Choose s2_toa or s1_grd.")
        return named_fields
    if patch_fields := [name for name in _COPERNICUS_FIELDS if name in fields]:
        return patch_fields if is_radar_requested(options.bands) else patch_fields[:1]
    if band_fields := {canonicalize_band(field): field for field in fields if canonicalize_band(field) in KNOWN_BANDS}:
        return [band_fields[band] for band in sort_bands(band_fields)]
    image_fields = [field for field in fields if not band_names.is_quality_layer(field)] or fields
    require(
        len(image_fields) == 1,
        f"The samples in {file_name} have the members {format_truncated_list(image_fields, 9) or 'of a cloud mask'}. "
        "Name those with imagery with --modalities.",
    )
    return image_fields


def _detect_parquet_layout(file: SourceFile, options: IndexOptions) -> Layout:
    member, builder = open_member(file, PARQUET, 0, 0), _LayoutBuilder(file, options, is_extra=False)
    columns = {canonicalize_band(name): name for name in member.list_names() if canonicalize_band(name) in KNOWN_BANDS}
    require(columns, f"{file.name} has no band column such as B02 or vv, which Major TOM's Parquet files have.")
    builder.known_set = MAJOR_TOM if member.product_name is not None else None
    builder.suffixes, builder.extensions = [PARQUET], [PARQUET]
    for band in sort_bands(columns):
        builder.add_image(member.get_array(columns[band]), columns[band], columns[band], [])
    if cloud_name := select_cloud_layer({name: name for name in member.list_names() if name != "cloud_cover"}):
        builder.cloud_mask = Part(0, cloud_name, [cloud_name], None)
    return builder.build_layout()


def _open_arrays(member: Member) -> dict[str, StoredArray]:
    """Return the arrays of `member`. Pickled metadata beside an image is left out."""
    arrays, names = {}, member.list_names()
    for name in names:
        with suppress(UnsafePickleError):
            arrays[name] = member.get_array(name)
    if len(arrays) < len(names) and all(len(array.shape) < 2 for array in arrays.values()):
        raise UnsafePickleError
    return arrays


class _LayoutBuilder:
    """Collects the members of one sample. Each added array belongs to the last member."""

    def __init__(self, file: SourceFile, options: IndexOptions, is_extra: bool) -> None:
        self.file, self.options, self.is_extra = file, options, is_extra
        self.known_set: KnownSet | None = None
        self.cloud_mask: Part | None = None
        self.suffixes, self.extensions = list[str](), list[str]()
        self.parts, self.arrays = list[Part](), list[StoredArray]()

    def add_member(self, header: TarMember, extension: str, member: Member, field: str, is_cloud_mask: bool) -> None:
        column, arrays = len(self.suffixes), _open_arrays(member)
        self.suffixes.append(header.suffix)
        self.extensions.append(extension)
        raster_names = [name for name in arrays if len(arrays[name].shape) > 1]
        require(raster_names, f"{header.name} in {self.file.name} holds no image. Choose other --modalities.")
        if is_cloud_mask:
            self.cloud_mask = Part(column, raster_names[0], [field], None)
            return
        cloud_name = select_cloud_layer({name: name for name in raster_names})
        name = max(
            raster_names,
            key=lambda name: (name == "bands", not band_names.is_auxiliary_layer(name), math.prod(arrays[name].shape)),
        )
        array, labels = arrays[name], list(arrays[name].labels)
        if isinstance(coordinate := arrays.get(re.sub("[^/]*$", "band", name, count=1)), ZarrArray):
            labels = coordinate.read_strings()
        if field in _COPERNICUS_FIELDS:
            self.known_set = COPERNICUS
        elif name == "bands" and ("center_lat" in arrays or header.key.startswith(("ssl4eos12_", "majortom_"))):
            has_dates = array.get_image_shape(-3)[1] > 1
            self.known_set = SSL4EO_2025 if len(array.shape) == 5 else SSL4EO if has_dates else TERRAMESH
        self.add_image(array, name, field, labels)
        if cloud_name and not self.cloud_mask:
            self.cloud_mask = Part(column, cloud_name, [SSL4EO_CLOUD_CODES if self.known_set else cloud_name], None)

    def add_image(self, array: StoredArray, array_name: str, field: str, labels: list[str]) -> None:
        flag = "--extra-bands" if self.is_extra or self.parts else "--file-bands"
        names, shape = self._name_layers(array, field, labels, flag), array.shape
        band_axis = next((axis for axis in (-3, -1) if len(shape) > 2 and shape[axis] == len(names)), None)
        if band_axis is None and len(names) > 1:
            raise UserError(
                f"The arrays in {self.file.name} have the shape {shape}, without an axis for the "
                f"{format_count(len(names), 'band')} {format_truncated_list(names, 13)}. Correct {flag}, or index "
                "another modality with --extra and --extra-bands."
            )
        bands = ["" if band_names.is_auxiliary_layer(name) else name for name in names]
        part = Part(len(self.suffixes) - 1, array_name, bands, band_axis, [*array.labels])
        if cloud_name := select_cloud_layer({name: name for name in names}):
            self.cloud_mask = replace(part, bands=[name * (name == cloud_name) for name in names])
        array.get_image_shape(band_axis)
        self.parts.append(part)
        self.arrays.append(array)

    def build_layout(self) -> Layout:
        shapes = [array.get_image_shape(part.band_axis) for part, array in zip(self.parts, self.arrays, strict=True)]
        is_optical = [any(describe_band(band).is_optical for band in part.bands) for part in self.parts]
        finest = max(range(len(shapes)), key=lambda index: (is_optical[index], shapes[index][3]))
        sample_format = SampleFormat(self.extensions, self.parts, finest, self.cloud_mask)
        require(sample_format.bands, f"{self.file.name} holds only quality layers. Choose other --modalities.")
        _, date_count, _, height, width = shapes[finest]
        has_sample_axis = len(self.arrays[finest].shape) == (4 if self.parts[finest].band_axis is None else 5)
        pixel_sizes = (10.0, 10.0) if self.known_set not in (None, MAJOR_TOM) else self.arrays[finest].pixel_sizes
        image_shape = (date_count, height, width)
        return Layout(self.known_set, self.suffixes, sample_format, has_sample_axis, image_shape, pixel_sizes)

    def _name_layers(self, array: StoredArray, field: str, labels: list[str], flag: str) -> list[str]:
        """Return a name for each layer of `array`: its field, its `labels`, the known set's, or those of `flag`."""
        declared = self.options.extra_bands if flag == "--extra-bands" else self.options.file_bands
        if canonicalize_band(field) in KNOWN_BANDS:
            return [canonicalize_band(field, self._detect_sensor([field]))]
        labels = band_names.parse_layer_labels(tuple(labels), self.options.sensor) or [] if labels else []
        described = [canonicalize_band(label, self._detect_sensor(labels)) for label in labels]
        if declared:
            is_table = isinstance(declared, str) and declared.lower().endswith((".txt", ".csv", ".tsv"))
            sensor = SENSORS.get(self.options.sensor or "", SENTINEL_2)
            names = band_names.read_wavelengths(Path(str(declared))) if is_table else parse_bands(declared, sensor)
            if any(name in KNOWN_BANDS and name != other for name, other in zip(described, names, strict=False)):
                raise UserError(
                    f"{self.file.name} names its own bands ({format_truncated_list(described, 15)}), and {flag} "
                    f"contradicts that. Leave {flag} out."
                )
            return names
        known_bands = _KNOWN_BANDS.get(field or get_directory(self.file.name).rpartition("/")[2])
        if self.known_set and known_bands and not KNOWN_BANDS.keys() & described:
            return known_bands
        if described:
            return described
        band_count = min(array.shape[-3:]) if len(array.shape) > 2 else 1
        presets = " or ".join(band_tables.list_presets(band_count))
        raise UserError(
            f"{self.file.name} is not a known set, and its arrays of shape {array.shape} do not name their bands. "
            f"Name them in order with {flag}{f', such as {flag} {presets}' * bool(presets)}."
        )

    def _detect_sensor(self, labels: Sequence[str]) -> str:
        """Return the sensor that band numbers such as B5 refer to."""
        if self.options.sensor or self.known_set:
            return SENSORS.get(self.options.sensor or "", SENTINEL_2)
        sensor = band_names.detect_sensor(*self.file.name.split("/")[:-3:-1])
        if sensor == band_names.ANY_LANDSAT or (not sensor and band_names.has_landsat_numbering(labels)):
            raise UserError(f"The band numbers in {self.file.name} fit several sensors. Name one with --sensor.")
        return sensor or SENTINEL_2
