"""Batches of raw chips, which the host reads and the device decodes and crops."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass
from xxhash import xxh3_64_intdigest

from bimim.runtime.transfer import move_tensors
from shards.format import get_index_dtype
from shards.indexing.radiometry import Chip
from shards.transforms import gather_nearest_pixels, gather_neighbors, resample_images

ABSENT_BAND = -1  # in `ChipRequest.band_indices`, a channel of nodata
_GATHER_COST = 6  # pixels that can be decoded in the time that one view pixel's neighbours are gathered


class ChipRequest(NamedTuple):
    """The bands `band_indices` of the chips in `entries`, which come from the index of one open file.

    Chips that are already in memory have their bands in `planes`, at the position that their entry's `start` gives.
    """

    descriptor: int
    entries: np.ndarray
    band_indices: tuple[int, ...]
    planes: Sequence[list[np.ndarray]] = ()

    @classmethod
    def from_chips(cls, chips: list[Chip]) -> "ChipRequest":
        entries = [
            (
                index,
                *planes[0].shape,
                encoding.dtype.str,
                np.nan if encoding.nodata is None else encoding.nodata,
                0,
                encoding.scale,
                encoding.offset,
            )
            for index, (planes, encoding, _) in enumerate(chips)
        ]
        band_count = len(chips[0].planes)
        return cls(
            -1,
            np.array(entries, get_index_dtype(band_count)),
            tuple(range(band_count)),
            [chip.planes for chip in chips],
        )


class ChecksumError(Exception):
    """A chip of the request at `request_index` does not match its checksum."""

    def __init__(self, request_index: int) -> None:
        self.request_index = request_index


class ChipGroup(NamedTuple):
    """Chips of one dtype and similar size. Smaller chips are padded at the bottom and right."""

    sample_indices: Tensor  # (n,), in the batch
    raw: Tensor  # (n, stored bands, H, W)
    band_indices: Tensor | None  # (C,), or None for all bands in their stored order
    nodata: Tensor  # (n,), NaN for none
    scale: Tensor  # (n, C)
    offset: Tensor  # (n, C)

    def decode_raw(self, raw: Tensor) -> Tensor:
        """Return the selected bands of `raw` in float32, with NaN for nodata, before scale and offset."""
        values, nodata = raw.to(torch.float32, copy=True), self.nodata[:, None, None, None]
        values = values if self.band_indices is None else values.index_select(1, self.band_indices)
        if not values.is_cpu or torch.compiler.is_compiling():
            return values.masked_fill_(values == nodata, torch.nan)
        np.copyto(values.numpy(), np.nan, where=values.numpy() == nodata.numpy())  # torch takes four times as long
        return values


@dataclass
class ChipBatch:
    """Raw chips, which are decoded and cropped on the device."""

    groups: list[ChipGroup]
    sizes: Tensor  # (B, 2) height and width
    substituted_count: int = 0  # samples that replace those of corrupt shards
    checksums: np.ndarray | None = None  # (B,), which identify the chips on the host
    second_date: "ChipBatch | None" = None  # the same extents, for the second view

    def to(self, device: torch.device) -> "ChipBatch":
        return move_tensors(self, device)

    def drop_metadata(self) -> "ChipBatch":
        """Return only the tensors, as a captured step requires."""
        return ChipBatch(self.groups, self.sizes, second_date=self.second_date and self.second_date.drop_metadata())

    def sample_each_view(self, grids: list[Tensor]) -> tuple[Tensor, ...]:
        """Return `sample_views` for each of `grids`. The second one is sampled from `second_date`, if there is one."""
        if self.second_date:
            return self.sample_views(grids[0]), self.second_date.sample_views(grids[1])
        return self.sample_views(torch.cat(grids, 1)).chunk(len(grids), 2)  # decodes each chip once

    def sample_views(self, grid: Tensor, *, nearest: bool = False) -> Tensor:
        """Return float32 values (B, C, h, w) at the pixel positions `grid` (B, h, w, 2), with NaN for nodata."""
        views = []
        for group in self.groups:
            indices = group.sample_indices if len(self.groups) > 1 else slice(None)
            sizes, group_grid = self.sizes[indices], grid[indices]
            if nearest:
                pixels, is_outside = gather_nearest_pixels(group.raw, sizes, group_grid)
                views.append(group.decode_raw(pixels).masked_fill_(is_outside[:, None], torch.nan))
            elif _GATHER_COST * grid[0, ..., 0].numel() < group.raw[0, 0].numel():  # most pixels are never read
                neighbors, weights = gather_neighbors(group.raw, sizes, group_grid)
                views.append((group.decode_raw(neighbors).unflatten(2, (4, -1)) * weights[:, None]).sum(2))
            else:
                views.append(resample_images(group.decode_raw(group.raw), sizes, group_grid))
        return self._merge_groups(views)

    def decode_chips(self) -> Tensor:
        """Return float32 values (B, C, H, W) of chips of one size, without resampling."""
        return self._merge_groups([group.decode_raw(group.raw) for group in self.groups])

    def _merge_groups(self, group_values: list[Tensor]) -> Tensor:
        """Apply each group's scale and offset in place, and restore the order of the batch."""
        for values, group in zip(group_values, self.groups, strict=True):
            values.mul_(group.scale[..., None, None]).add_(group.offset[..., None, None])
        if len(group_values) == 1:
            return group_values[0]
        return torch.cat(group_values)[torch.cat([group.sample_indices for group in self.groups]).argsort()]


register_dataclass(ChipBatch)


def read_chips(requests: Sequence[ChipRequest], pin_memory: bool = False) -> ChipBatch:
    """Read chips directly into the tensors that are copied to the device, and verify each chip's checksum.

    Chips are grouped by the power of two of their size. Padding all to the largest would multiply the bytes where
    sizes differ widely, as in fMoW.
    """
    chips_by_group, sizes = defaultdict(list), list[tuple[int, int]]()
    for request_index, (_, entries, band_indices, _) in enumerate(requests):
        stored_band_count = entries["scale"].shape[1]
        scales = np.where(np.equal(band_indices, ABSENT_BAND), np.nan, entries["scale"][:, band_indices]).tolist()
        offsets = entries["offset"][:, band_indices].tolist()
        fields = entries[["start", "height", "width", "dtype", "nodata", "checksum"]].tolist()
        for (start, height, width, dtype, nodata, checksum), *calibration in zip(fields, scales, offsets, strict=True):
            key = (dtype, stored_band_count, band_indices, (max(height, width) - 1).bit_length())
            chips_by_group[key].append(
                (len(sizes), request_index, start, checksum, height, width, nodata, *calibration)
            )
            sizes.append((height, width))

    def create_tensor(values: Sequence, dtype: type = np.float32) -> Tensor:
        tensor = torch.from_numpy(np.array(values, dtype))
        return tensor.pin_memory() if pin_memory else tensor

    groups = []
    for (dtype, stored_band_count, band_indices, _), chips in chips_by_group.items():
        sample_indices, _, _, _, heights, widths, *encoding = zip(*chips, strict=True)
        shape = (len(chips), stored_band_count, max(heights), max(widths))
        raw = torch.empty(shape, dtype=getattr(torch, np.dtype(dtype.decode()).name), pin_memory=pin_memory)
        for slot, (_, request_index, start, checksum, height, width, *_) in zip(raw.numpy(), chips, strict=True):
            if planes := requests[request_index].planes:
                slot[:, height:], slot[:, :, width:] = 0, 0
                np.stack(planes[start], out=slot[:, :height, :width], casting="unsafe")
                continue
            pixels = slot if (height, width) == shape[2:] else np.empty((stored_band_count, height, width), slot.dtype)
            os.preadv(requests[request_index].descriptor, [pixels.data], start)
            if xxh3_64_intdigest(pixels.data) != checksum:
                raise ChecksumError(request_index)
            if pixels is not slot:
                slot[:] = 0
                slot[:, :height, :width] = pixels
        is_complete = band_indices == tuple(range(stored_band_count))
        selection = None if is_complete else create_tensor([max(index, 0) for index in band_indices], np.int64)
        groups.append(ChipGroup(create_tensor(sample_indices, np.int64), raw, selection, *map(create_tensor, encoding)))
    checksums = np.concatenate([request.entries["checksum"] for request in requests])
    return ChipBatch(groups, create_tensor(sizes), checksums=checksums)
