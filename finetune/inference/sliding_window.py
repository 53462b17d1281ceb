"""Runs a model over images of any size in overlapping tiles, one horizontal strip at a time."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bimim.runtime.inference import InferenceRuntime, TensorFunction
from bimim.runtime.transfer import move_tensors, transfer_batches
from bimim.utils.iteration import prefetch_map
from finetune.data.pixel_dataset import build_window_offsets, choose_window_batch_size, cut_windows
from finetune.models.task_models import TaskModel
from shards.reading.grid import reflect_indices

DEFAULT_OVERLAP = 0.25
_CPU_BATCH_PIXELS = 2**16  # keeps the activations in the cache
_MAX_STRIP_PIXELS, _MIN_STRIP_HEIGHT = 2**22, 8
_PIXELS_PER_STRIP, _CPU_PIXEL_BATCH_SIZE = 2**15, 2048  # of `PixelStrips`


class _Strip(NamedTuple):
    """Consecutive rows of tiles. N counts the tiles that hold data."""

    pixels: Tensor  # (B, C, H, W)
    origins: Tensor  # (N, 3): image index, and top and left in cells from the strip's corner
    row_weights: Tensor  # (N, span)
    column_weights: Tensor  # (N, span)


@dataclass(frozen=True)
class Tiling:
    function: TensorFunction  # (N, C, tile_size, tile_size) to (N, K, span, span)
    runtime: InferenceRuntime
    tile_size: int
    overlap: float = DEFAULT_OVERLAP
    cell_size: int = 1  # input pixels for each output pixel
    batch_size: int = 16

    @classmethod
    def create(
        cls,
        function: TensorFunction,
        runtime: InferenceRuntime,
        band_count: int,
        tile_size: int,
        overlap: float = DEFAULT_OVERLAP,
        cell_size: int = 1,
    ) -> "Tiling":
        """Return a tiling that runs `function` with the precision and batch size of `runtime`."""
        run_function = runtime.wrap_function(function)
        cpu_batch_size = max(_CPU_BATCH_PIXELS // tile_size**2, 1)
        batch_size = runtime.choose_batch_size(run_function, (band_count, tile_size, tile_size), cpu_batch_size)
        return cls(run_function, runtime, tile_size, overlap, cell_size, batch_size)

    @property
    def span(self) -> int:
        """A tile's size in cells."""
        return self.tile_size // self.cell_size

    def list_starts(self, size: int) -> list[int]:
        """Return the tiles' offsets in cells along an axis of `size` pixels. The last tile ends at the edge."""
        last_start = max(-(-size // self.cell_size) - self.span, 0)
        return [*range(0, last_start, max(self.span - round(self.span * self.overlap), 1)), last_start]

    def list_strips(self, height: int, width: int) -> list[slice]:
        """Group the rows of tiles into strips that fill about one batch."""
        row_count = len(self.list_starts(height))
        step = min(self.batch_size // len(self.list_starts(width)), _MAX_STRIP_PIXELS // (self.tile_size * width))
        # An incomplete last cell is mirrored within its strip, so that strip must not depend on the batch size.
        firsts = sorted({*range(0, row_count, max(step, 1)), row_count - bool(height % self.cell_size), row_count})
        return [*map(slice, firsts, firsts[1:])]

    def predict_strips(
        self,
        read_rows: Callable[[int, int], Tensor],
        height: int,
        width: int,
        thread_count: int = 0,
        required_mask: Tensor | None = None,
    ) -> Generator[tuple[int, Tensor], None, None]:
        """Yield (first row, outputs (B, K, rows, columns)) on the device, from top to bottom, in cells.

        `read_rows(top, row_count)` returns host pixels (B, C, row_count, width). One thread calls it, in order.
        With `required_mask` (B, height, width), only the outputs where it is True are valid: other tiles are skipped.
        """
        tops, lefts, device = self.list_starts(height), self.list_starts(width), self.runtime.device
        row_weights, column_weights = self._compute_weights(tops), self._compute_weights(lefts)
        strip_slices = self.list_strips(height, width)

        def read_strip(rows: slice) -> _Strip:
            first_row, last_tile_row = tops[rows.start] * self.cell_size, tops[rows.stop - 1] * self.cell_size
            pixels = read_rows(first_row, min(last_tile_row + self.tile_size, height) - first_row)
            strip_tops, strip_lefts = np.array(tops[rows]) - tops[rows.start], np.array(lefts)
            is_selected = self._find_tiles(pixels.numpy(), strip_tops, strip_lefts)
            if required_mask is not None:
                is_required = required_mask[:, None, first_row : first_row + pixels.shape[2]].numpy()
                is_selected &= self._find_tiles(np.where(is_required, np.float32(0), np.nan), strip_tops, strip_lefts)
            is_selected[0, 0, 0] |= not is_selected.any()  # one tile gives the outputs' shape
            images, row_indices, column_indices = is_selected.nonzero()
            origins = np.stack([images, strip_tops[row_indices], strip_lefts[column_indices]], 1)
            arrays = (origins, row_weights[rows][row_indices], column_weights[column_indices])
            return self.runtime.pin_batch(_Strip(pixels, *map(torch.from_numpy, arrays)))

        host_strips = prefetch_map(read_strip, strip_slices, min(thread_count, 1), 1 + self.runtime.is_cuda)
        serial_strips = (move_tensors(strip, device) for strip in host_strips)
        strips = transfer_batches(host_strips, device) if thread_count else serial_strips
        # CUDA kernels are asynchronous, so the calling thread launches them.
        compute_thread_count = 0 if self.runtime.is_cuda else thread_count
        blended = prefetch_map(self._blend_strip, strips, compute_thread_count, prefetch_count=compute_thread_count)
        bounds = [tops[rows.start] for rows in strip_slices] + [-(-height // self.cell_size)]
        carried = None
        # Closed in this order, no thread is left reading a file that the caller is about to close.
        with closing(host_strips), closing(blended):
            for top, bottom, outputs in zip(bounds[:-1], bounds[1:], blended, strict=True):
                if carried is not None:
                    outputs[:, :, : carried.shape[2]] += carried
                carried = outputs[:, :, bottom - top :]
                yield top, outputs[:, :, : bottom - top, : -(-width // self.cell_size)]

    def predict_images(self, images: Tensor, required_mask: Tensor | None = None) -> Tensor:
        """Return the outputs (B, K, H, W) on the device for host `images` (B, C, H, W)."""
        height, width = images.shape[2:]
        strips = self.predict_strips(
            lambda top, count: images[:, :, top : top + count], height, width, 0, required_mask
        )
        return torch.cat([outputs for _, outputs in strips], 2)

    def _compute_weights(self, starts: list[int]) -> np.ndarray:
        """Return each tile's weights along one axis, (tiles, span). They fade to its edges and sum to 1 everywhere."""
        taper = np.sin(np.pi * (np.arange(self.span) + 0.5) / self.span) ** 2
        positions = np.array(starts)[:, None] + np.arange(self.span)
        return (taper / np.bincount(positions.ravel(), np.tile(taper, len(starts)))[positions]).astype(np.float32)

    def _find_tiles(self, pixels: np.ndarray, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
        """Return whether each tile holds data, as (B, len(tops), len(lefts))."""
        tops, lefts = tops * self.cell_size, lefts * self.cell_size
        has_data = ~np.isnan(pixels[:, :, tops[:, None], lefts]).all(1)
        for row_index in np.flatnonzero(~has_data.all((0, 2))):  # only where a tile's corner is nodata
            column_has_data = ~np.isnan(pixels[:, :, tops[row_index] : tops[row_index] + self.tile_size]).all((1, 2))
            counts = np.pad(column_has_data, ((0, 0), (1, self.tile_size))).cumsum(1)
            has_data[:, row_index] = counts[:, lefts + self.tile_size] > counts[:, lefts]
        return has_data

    def _blend_strip(self, strip: _Strip) -> Tensor:
        """Return the weighted sum of the outputs of the strip's tiles, (B, K, rows, columns) in cells."""
        height, width = (max(-(-size // self.cell_size), self.span) for size in strip.pixels.shape[2:])
        pixels = self._pad_pixels(strip.pixels, height * self.cell_size, width * self.cell_size)
        # (B, top, left, C, tile_size, tile_size): a view of the tile at every cell.
        tile_rows = pixels.unfold(2, self.tile_size, self.cell_size)
        windows = tile_rows.unfold(3, self.tile_size, self.cell_size).permute(0, 2, 3, 1, 4, 5)
        steps = torch.arange(self.span, device=pixels.device)
        offsets, total = (steps[:, None] * width + steps).flatten(), None
        batch_count = -(-len(strip.origins) // self.batch_size)
        batches = (tensor.tensor_split(batch_count) for tensor in strip[1:])
        for origins, row_weights, column_weights in zip(*batches, strict=True):
            images, tops, lefts = origins.unbind(1)
            outputs = self.function(windows[images, tops, lefts].contiguous())
            weighted = (outputs * (row_weights[:, :, None] * column_weights[:, None])[:, None]).transpose(0, 1)
            if total is None:
                total = outputs.new_zeros(outputs.shape[1], len(pixels) * height * width)
            positions = (((images * height + tops) * width + lefts)[:, None] + offsets).flatten()
            total.scatter_add_(1, positions.expand(len(total), -1), weighted.flatten(1))
        assert total is not None
        return total.view(-1, len(pixels), height, width).transpose(0, 1)

    def _pad_pixels(self, pixels: Tensor, height: int, width: int) -> Tensor:
        """Pad to (height, width) with NaN, as in a dense model's training, or by mirroring if `cell_size` > 1."""
        if pixels.shape[2:] == (height, width):
            return pixels
        if self.cell_size == 1:
            return F.pad(pixels, (0, width - pixels.shape[3], 0, height - pixels.shape[2]), value=torch.nan)
        rows = self.runtime.copy_to_device(reflect_indices(0, height, pixels.shape[2]))
        return pixels[:, :, rows[:, None], self.runtime.copy_to_device(reflect_indices(0, width, pixels.shape[3]))]


@dataclass(frozen=True)
class PixelWindows:
    """Has the interface of `Tiling`. Each pixel is read and projected once, however many windows hold it."""

    project: TensorFunction  # host pixels (..., C) to features (..., F) on the device
    function: TensorFunction  # (N, F, window_size, window_size) to (N, K)
    runtime: InferenceRuntime
    window_size: int
    batch_size: int = 128
    overlap, cell_size = 0.0, 1

    @classmethod
    def create(cls, model: TaskModel, runtime: InferenceRuntime) -> "PixelWindows":
        project = replace(runtime, precision="fp32").wrap_function(model.project_pixels)
        classify, window_size = runtime.wrap_function(model.classify_windows), model.config.image_size
        feature_count = project(torch.zeros(1, len(model.bands), device=runtime.device)).shape[1]
        batch_size = choose_window_batch_size(runtime, classify, feature_count, window_size)
        return cls(project, classify, runtime, window_size, batch_size)

    def predict_strips(
        self, read_rows: Callable[[int, int], Tensor], height: int, width: int, thread_count: int = 0
    ) -> Generator[tuple[int, Tensor], None, None]:
        """As `Tiling.predict_strips`, for one image."""
        tops = range(0, height, max(self.window_size // 2, _MIN_STRIP_HEIGHT, self.batch_size // width))

        def read_strip(top: int) -> Tensor:
            return self.project(read_rows(top, min(tops.step, height - top))[0].permute(1, 2, 0))

        strips = prefetch_map(read_strip, tops, min(thread_count, 1), prefetch_count=1)
        thread_count = 0 if self.runtime.is_cuda else thread_count
        logits = prefetch_map(self._classify_strip, self._add_margins(strips, tops, width), thread_count, thread_count)
        with closing(strips), closing(logits):
            yield from zip(tops, logits, strict=True)

    def _add_margins(self, strips: Iterator[Tensor], tops: range, width: int) -> Iterator[Tensor]:
        """A strip is at least as high as the margin, so its two neighbours hold all that it needs."""
        margin, neighbours = self.window_size // 2, [next(strips)]
        columns = self.runtime.copy_to_device(reflect_indices(-margin, width + margin, width))
        for top in tops:
            if top + tops.step < tops.stop:
                neighbours.append(next(strips))
            rows = reflect_indices(top - margin, min(top + tops.step, tops.stop) + margin, tops.stop) - max(
                top - tops.step, 0
            )
            yield torch.cat(neighbours)[self.runtime.copy_to_device(rows)[:, None], columns]
            neighbours = neighbours[-2:]

    def _classify_strip(self, padded: Tensor) -> Tensor:
        (height, width), margin = padded.shape[:2], self.window_size // 2
        indices = torch.arange(height * width, device=padded.device).view(height, width)
        centres = indices[margin : height - margin, margin : width - margin]
        table, widths = padded.flatten(0, 1), centres.new_full((1,), width)
        offsets, batches = (
            build_window_offsets(self.window_size, padded.device),
            centres.flatten().split(self.batch_size),
        )
        logits = torch.cat([self.function(cut_windows(table, batch, widths, offsets)) for batch in batches])
        return logits.unflatten(0, centres.shape).permute(2, 0, 1)[None]


@dataclass(frozen=True)
class PixelStrips:
    """Has the interface of `Tiling`, for a model that classifies each pixel from its own channels alone."""

    function: TensorFunction  # (N, C, 1, 1) to (N, K)
    runtime: InferenceRuntime
    overlap, cell_size = 0.0, 1

    def predict_strips(
        self, read_rows: Callable[[int, int], Tensor], height: int, width: int, thread_count: int = 0
    ) -> Generator[tuple[int, Tensor], None, None]:
        """As `Tiling.predict_strips`, for one image. Strip heights are powers of two, which divide a file's blocks."""
        tops = range(0, height, 2 ** max((_PIXELS_PER_STRIP // width).bit_length() - 1, 0))
        batch_size = _PIXELS_PER_STRIP if self.runtime.is_cuda else _CPU_PIXEL_BATCH_SIZE

        def classify_strip(pixels: Tensor) -> Tensor:
            batches = pixels[0].flatten(1).T[..., None, None].split(batch_size)
            return torch.cat([*map(self.function, batches)]).T.unflatten(1, pixels.shape[2:])[None]

        strips = prefetch_map(lambda top: read_rows(top, min(tops.step, height - top)), tops, min(thread_count, 1), 1)
        thread_count = 0 if self.runtime.is_cuda else thread_count
        logits = prefetch_map(classify_strip, strips, thread_count, thread_count)
        with closing(strips), closing(logits):
            yield from zip(tops, logits, strict=True)
