"""Reads one date and window of an indexed sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from shards.format import CorruptDataError
from shards.index_format import (
    OFFSET_FROM_PIXELS,
    SSL4EO_CLOUD_CODES,
    Part,
    SampleFormat,
    SampleRadiometry,
    compute_window_size,
)
from shards.indexing.arrays import StoredArray, UnsafePickleError
from shards.indexing.files import SourceFile
from shards.indexing.members import Member, MemberError, open_member, translate_decoder_errors
from shards.indexing.radiometry import Calibrator, Chip, StoredBand, StoredImage, subsample_plane
from shards.indexing.tars import find_member_name
from shards.reading.cloud_masks import get_cloud_decoder
from shards.reading.invalid_values import may_hold_reserved_values

_WINDOW_ATTEMPT_COUNT = 4
_SSL4EO_FIRST_CLOUD_CODE, _SSL4EO_NODATA_CODE = 3, 6  # land, water, snow; thin cloud, thick cloud, shadow; nodata


class CorruptSampleError(CorruptDataError):
    """One sample cannot be decoded."""

    def __init__(self, file_name: str, member_name: str | None, error: MemberError) -> None:
        self.file_name, self.is_unsafe_pickle = file_name, isinstance(error.__cause__, UnsafePickleError)
        summary = f"{member_name or 'A sample'} in {file_name} cannot be read: {error}."
        remedy = "Replace the file (`bimim verify` checks a whole index), or train with --stream.skip-damaged."
        super().__init__(summary, "" if self.is_unsafe_pickle else remedy)


class Window(NamedTuple):
    rows: range
    columns: range


class Sample:
    """The open members of one row of the sample table."""

    def __init__(self, row: np.ndarray, sample_format: SampleFormat, open_file: Callable[[int], SourceFile]) -> None:
        self._entries, self._format, self._open_file = row.tolist(), sample_format, open_file
        self._members: dict[int, Member] = {}
        self._current_column = 0  # of the member that was accessed last

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Raise `CorruptSampleError` if the block cannot decode this sample."""
        try:
            with translate_decoder_errors():
                yield
        except MemberError as error:
            start, _, _, file_index, _ = self._entries[self._current_column]
            file = self._open_file(file_index)
            raise CorruptSampleError(file.name, find_member_name(file, start), error) from None

    def get_image_shape(self) -> tuple[int, int, int]:
        """Return the number of dates, and the height and width of the finest band."""
        part = self._format.parts[self._format.finest_part]
        _, date_count, _, height, width = self._get_array(part).get_image_shape(part.band_axis)
        return date_count, height, width

    def read_cloud_codes(self, date: int, window: Window) -> np.ndarray | None:
        part = self._format.cloud_mask
        return self._read_part(part, date, window)[part.bands.index(max(part.bands))] if part else None

    def read_image(self, parts: list[Part], date: int, window: Window, invalid_mask: np.ndarray | None) -> StoredImage:
        bands = {}
        for part in parts:
            array, block = self._get_array(part), self._read_part(part, date, window)
            if len(block) != len(part.bands) or (array.labels and part.labels and [*array.labels] != part.labels):
                raise ValueError(f"it has other bands than the first sample, in an array of shape {array.shape}")
            if block.dtype.kind not in "iuf":
                raise ValueError(f"it holds {block.dtype} values")
            block = block.astype(np.float32) if block.dtype == np.float16 else block
            calibrations, is_suspect = array.calibrations or [(1, 0)], may_hold_reserved_values(block)
            for index, name in enumerate(part.bands):
                if name:
                    bands[name] = StoredBand(
                        block[index], array.nodata, calibrations[index % len(calibrations)], is_suspect
                    )
        return StoredImage(bands, self._members[parts[0].member].product_name, invalid_mask)

    def _get_array(self, part: Part) -> StoredArray:
        self._current_column = column = part.member
        if column not in self._members:
            start, size, item, file_index, checksum = self._entries[column]
            file, extension = self._open_file(file_index), self._format.extensions[column]
            self._members[column] = open_member(file, extension, start, size, item, checksum)
        return self._members[column].get_array(part.array)

    def _read_part(self, part: Part, date: int, window: Window) -> np.ndarray:
        """Return (bands, rows, columns). A coarser array is resampled to the nearest pixel, as `bimim shard` does."""
        full_shape, array = self.get_image_shape()[1:], self._get_array(part)
        shape, item = array.get_image_shape(part.band_axis)[3:], self._entries[part.member][2]
        if shape == full_shape:
            return array.read_image(item, date, part.band_axis, window.rows)[
                ..., window.columns.start : window.columns.stop
            ]
        rows, columns = (
            (2 * np.arange(positions.start, positions.stop) + 1) * size // (2 * full_size)
            for positions, size, full_size in zip(window, shape, full_shape, strict=True)
        )
        return (
            array.read_image(item, date, part.band_axis, range(rows[0], rows[-1] + 1))
            .take(columns, 2)
            .take(rows - rows[0], 1)
        )


@dataclass(frozen=True)
class ChipFilter:
    """The options `chip`, `min_valid` and `max_cloud` of an index."""

    chip: int | None
    min_valid: float
    max_cloud: float


class ChipSelector:
    """Draws chips with `bands` from samples."""

    def __init__(
        self, sample_format: SampleFormat, radiometry: SampleRadiometry, chip_filter: ChipFilter, bands: list[str]
    ) -> None:
        self.bands, self._filter = bands, chip_filter
        self._calibrator = Calibrator(radiometry, sample_format.bands)
        read_bands = {*bands, *self._calibrator.sampled_bands * (radiometry.origin == OFFSET_FROM_PIXELS)}
        self._parts = [part for part in sample_format.parts if read_bands & {*part.bands}]
        self._cloud_codes = max(sample_format.cloud_mask.bands) if sample_format.cloud_mask else ""

    def draw_chips(self, sample: Sample, generator: Random, date_count: int, is_filtered: bool = True) -> list[Chip]:
        """Return up to `date_count` random dates of one random window, or none if no attempt passes the filter.

        Only `Random.random` is used, since no other method is stable across Python versions.
        """
        stored_date_count, height, width = sample.get_image_shape()
        for window in self._draw_windows(height, width, generator):
            chips = []
            for date in sorted(range(stored_date_count), key=lambda _: generator.random()):
                if chip := self.read_chip(sample, date, window, is_filtered):
                    chips.append(chip)
                if len(chips) == date_count:
                    break
            if chips:
                return chips
        return []

    def read_chip(self, sample: Sample, date: int, window: Window, is_filtered: bool) -> Chip | None:
        codes, invalid_mask = sample.read_cloud_codes(date, window), None
        if codes is not None:
            if is_filtered and self._decode_clouds(subsample_plane(codes)).mean() > self._filter.max_cloud:
                return None
            if self._cloud_codes == SSL4EO_CLOUD_CODES and codes.max() >= _SSL4EO_NODATA_CODE:
                invalid_mask = codes == _SSL4EO_NODATA_CODE
        chip = self._calibrator.calibrate_image(sample.read_image(self._parts, date, window, invalid_mask), self.bands)
        return None if is_filtered and chip.compute_valid_fraction() < self._filter.min_valid else chip

    def _decode_clouds(self, codes: np.ndarray) -> np.ndarray:
        if self._cloud_codes == SSL4EO_CLOUD_CODES:
            return (codes >= _SSL4EO_FIRST_CLOUD_CODE) & (codes < _SSL4EO_NODATA_CODE)
        return get_cloud_decoder(self._cloud_codes)(codes)

    def _draw_windows(self, height: int, width: int, generator: Random) -> Iterator[Window]:
        size = compute_window_size(height, width, self._filter.chip)
        for _ in range(_WINDOW_ATTEMPT_COUNT if max(height, width) > size else 1):
            starts = [int(generator.random() * (max(length - size, 0) + 1)) for length in (height, width)]
            yield Window(
                range(starts[0], min(starts[0] + size, height)), range(starts[1], min(starts[1] + size, width))
            )
