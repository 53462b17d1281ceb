"""Batched crops, flips and rotations, expressed as grids of the positions that output pixels are sampled from.

A grid has the shape (B, h, w, 2) and holds (row, column) positions, with pixel centres at integers. `sizes` (B, 2)
holds each chip's height and width without padding.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bimim.errors import require, require_positive

CROP_DRAW_COUNT = 7
_MAX_ASPECT_RATIO = 4 / 3
_SIGNED_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_EDGE_MARGIN = 1e-3  # excludes the last pixel's neighbour, which may be padding, from the interpolation


@dataclass(kw_only=True)
class CropOptions:
    """The random view of each chip."""

    min_area: float = 0.5
    """The minimum fraction of the chip's area that a crop covers before it is resized."""
    max_shrink: float | None = 1.5
    """In pretraining, a crop's size is at most this multiple of the image size, so large chips keep their detail."""
    flips: bool = True
    """Flip horizontally and vertically."""
    turns: bool = True
    """Rotate by multiples of 90 degrees."""

    def __post_init__(self) -> None:
        require(0 < self.min_area <= 1, f"--crop.min-area must be above 0 and at most 1, not {self.min_area}.")
        require_positive(self, "max_shrink", prefix="crop.")


def build_random_grid(
    sizes: Tensor, shape: tuple[int, int], options: CropOptions, draws: Tensor, view: tuple[int, int] | None = None
) -> Tensor:
    """Return the grid of random resized crops to `shape`, from uniform `draws` (B, CROP_DRAW_COUNT).

    With a `view` shape smaller than `shape`, the grid has that shape and about the scale of the full image: it is
    zoomed out as often as in.
    """
    max_extent = sizes if options.max_shrink is None else sizes.clamp(max=options.max_shrink * max(shape))
    area = max_extent.prod(1) * (options.min_area + (1 - options.min_area) * draws[:, 0])
    if view and view != shape:
        area = max_extent.prod(1) * (math.prod(view) / math.prod(shape)) * options.min_area ** (2 * draws[:, 0] - 1)
        shape = view
    aspect_ratio = shape[0] / shape[1] * torch.exp((2 * draws[:, 1] - 1) * math.log(_MAX_ASPECT_RATIO))
    extent = torch.minimum(torch.stack([area * aspect_ratio, area / aspect_ratio], 1).sqrt(), sizes)
    return apply_random_symmetry(build_box_grid((sizes - extent) * draws[:, 2:4], extent, shape), options, draws[:, 4:])


def apply_random_symmetry(grid: Tensor, options: CropOptions, draws: Tensor) -> Tensor:
    """Flip and rotate each sample's grid according to uniform `draws` (B, 3). Only square grids are rotated."""
    is_applied = (draws < 0.5)[:, :, None, None, None]
    if options.flips:
        grid = torch.where(is_applied[:, 0], grid.flip(1), grid)
        grid = torch.where(is_applied[:, 1], grid.flip(2), grid)
    if options.turns and grid.shape[1] == grid.shape[2]:
        grid = torch.where(is_applied[:, 2], grid.rot90(1, (1, 2)), grid)
    return grid


def build_box_grid(corner: Tensor, extent: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return a grid of `shape` that covers the boxes with the top left `corner` (B, 2) and `extent` (B, 2).

    Each coordinate is a contiguous plane in memory, since a CPU cannot vectorise along an axis of length 2.
    """
    rows, columns = (
        corner[:, axis, None] + extent[:, axis, None] * ((torch.arange(size, device=corner.device) + 0.5) / size) - 0.5
        for axis, size in enumerate(shape)
    )
    return torch.stack(torch.broadcast_tensors(rows[:, :, None], columns[:, None]), 1).permute(0, 2, 3, 1)


def build_center_grid(sizes: Tensor, shape: tuple[int, int], max_shrink: float | None) -> Tensor:
    """Return the grid of each full chip, or of its centre if that would be downscaled by more than `max_shrink`."""
    extent = sizes if max_shrink is None else sizes.clamp(max=max_shrink * max(shape))
    return build_box_grid((sizes - extent) / 2, extent, shape)


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize `images` (B, C, H, W) to (B, C, size, size), exactly as training and evaluation resize stored chips."""
    sizes = [images.new_full((len(images),), length, dtype=torch.float32) for length in images.shape[2:]]
    chip_sizes = torch.stack(sizes, 1)
    return resample_images(images, chip_sizes, build_center_grid(chip_sizes, (size, size), None))


def resample_images(images: Tensor, sizes: Tensor, grid: Tensor) -> Tensor:
    """Sample `images` (B, C, H, W) bilinearly at `grid`. Positions outside a chip's size get its edge value."""
    (rows, columns), (height, width) = _clamp_grid(grid, sizes).unbind(-1), images.shape[2:]
    normalized_grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], -1)
    return F.grid_sample(images, normalized_grid, "bilinear", padding_mode="border", align_corners=False)


def gather_neighbors(raw: Tensor, sizes: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the four pixels around each position (B, C, 4 h, w), in the dtype of `raw`, and weights (B, 4, h, w)."""
    grid = _clamp_grid(grid, sizes)
    top_left, (down, right), width = grid.long(), grid.frac().unbind(-1), raw.shape[3]
    corner = top_left[..., 0] * width + top_left[..., 1]
    row, column = ((sizes[:, axis] > 1).long()[:, None, None] for axis in (0, 1))
    flat_indices = torch.cat([corner, corner + column, corner + row * width, corner + row * width + column], 1)
    weights = torch.stack([(1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right], 1)
    return _gather_pixels(raw, flat_indices), weights


def gather_nearest_pixels(raw: Tensor, sizes: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixel at each position (B, C, h, w), in the dtype of `raw`, and a mask of those outside the chip."""
    rows, columns = grid.round().long().unbind(-1)
    heights, widths = sizes.long().T[..., None, None]
    is_outside = (rows < 0) | (rows >= heights) | (columns < 0) | (columns >= widths)
    return _gather_pixels(raw, (rows * raw.shape[3] + columns) * ~is_outside), is_outside


def _clamp_grid(grid: Tensor, sizes: Tensor) -> Tensor:
    return torch.minimum(grid, (sizes - 1)[:, None, None] - _EDGE_MARGIN).clamp(min=0)


def _gather_pixels(raw: Tensor, flat_indices: Tensor) -> Tensor:
    bits = raw.view(_SIGNED_DTYPES[raw.itemsize])  # torch cannot gather uint16
    pixels = bits.flatten(2).gather(2, flat_indices.flatten(1)[:, None].expand(-1, raw.shape[1], -1))
    return pixels.view(raw.dtype).unflatten(2, flat_indices.shape[1:])
