"""Tiles and pixel windows, compared with direct implementations."""

import threading
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bimim.runtime.inference import InferenceRuntime
from finetune.inference.sliding_window import PixelWindows, Tiling

CPU = InferenceRuntime(torch.device("cpu"))


def predict(tiling, images, thread_count=0):
    """Return the outputs, and the (top, row_count) of each read. Reads must stay inside the image."""
    reads, (height, width) = [], images.shape[2:]

    def read_rows(top, row_count):
        assert 0 <= top < top + row_count <= height
        reads.append((top, row_count))
        return images[:, :, top : top + row_count]

    tops, strips = zip(*tiling.predict_strips(read_rows, height, width, thread_count), strict=True)
    assert [*tops] == np.cumsum([0, *(strip.shape[2] for strip in strips[:-1])]).tolist()
    return torch.cat(strips, 2), reads


def record_tiles(batches):
    return lambda tiles: batches.append(tiles) or tiles


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.25, 0.6]), st.integers(0, 2), st.integers(1, 40))
def test_pointwise_function_is_reproduced(height, width, overlap, thread_count, batch_size):
    images = torch.rand(2, 3, height, width)
    actual, _ = predict(Tiling(lambda tiles: 2 * tiles, CPU, 16, overlap, batch_size=batch_size), images, thread_count)
    torch.testing.assert_close(actual, 2 * images)


@pytest.mark.parametrize("shape", [(3, 50), (50, 7), (16, 32), (41, 38), (46, 18)])
@pytest.mark.parametrize("batch_size", [1, 64])
def test_incomplete_cells_are_mirrored(shape, batch_size):
    images = torch.rand(2, 3, *shape)
    padding = [(0, 0), (0, 0), *((0, -size % 4) for size in shape)]
    expected = F.avg_pool2d(torch.from_numpy(np.pad(images.numpy(), padding, "symmetric")), 4)
    tiling = Tiling(lambda tiles: F.avg_pool2d(tiles, 4), CPU, 16, cell_size=4, batch_size=batch_size)
    torch.testing.assert_close(predict(tiling, images)[0], expected)


def test_mirrored_cell_does_not_depend_on_the_batch_size():
    images = torch.rand(1, 1, 17, 8)
    tilings = [Tiling(lambda tiles: F.avg_pool2d(tiles, 8), CPU, 8, cell_size=8, batch_size=size) for size in (1, 9)]
    assert torch.equal(*(tiling.predict_images(images) for tiling in tilings))


def test_dense_model_receives_nodata_beyond_the_edges():
    images, batches = torch.rand(1, 2, 5, 6), []
    Tiling(record_tiles(batches), CPU, 8).predict_images(images)
    torch.testing.assert_close(torch.cat(batches), F.pad(images, (0, 2, 0, 3), value=torch.nan), equal_nan=True)


def test_overlapping_tiles_are_blended_with_squared_sine_weights():
    def compute_tile_mean(tiles):
        return tiles.mean((2, 3), keepdim=True).expand_as(tiles)

    images, taper = torch.rand(1, 1, 14, 17), torch.sin(torch.pi * (torch.arange(8) + 0.5) / 8) ** 2
    totals, weights = torch.zeros(2, 14, 17)
    for top in (0, 6):
        for left in (0, 6, 9):
            totals[top : top + 8, left : left + 8] += (
                taper.outer(taper) * images[..., top : top + 8, left : left + 8].mean()
            )
            weights[top : top + 8, left : left + 8] += taper.outer(taper)
    actual = Tiling(compute_tile_mean, CPU, 8, 0.25, batch_size=1).predict_images(images)
    torch.testing.assert_close(actual[0, 0], totals / weights)


@pytest.mark.parametrize(
    ("tile_size", "overlap", "cell_size", "size", "expected"),
    [(8, 0.25, 1, 20, [0, 6, 12]), (8, 0, 1, 5, [0]), (16, 0.25, 4, 29, [0, 3, 4]), (4, 0.75, 4, 13, [0, 1, 2, 3])],
)
def test_tile_offsets(tile_size, overlap, cell_size, size, expected):
    assert Tiling(None, CPU, tile_size, overlap, cell_size).list_starts(size) == expected


def test_only_tiles_with_data_are_computed():
    images, batches = torch.full((2, 2, 8, 16), torch.nan), []
    pixels = [
        (0, 0, 0, 4),
        (0, 1, 3, 11),
        (0, 0, 7, 0),
        (1, 1, 1, 12),
        (1, 0, 4, 4),
        (1, 0, 6, 15),
    ]  # one for each tile
    for value, position in enumerate(pixels, 1):
        images[position] = value
    tiling = Tiling(record_tiles(batches), CPU, 4, overlap=0, batch_size=8)
    tiling.predict_images(images)
    assert torch.cat(batches).nansum((1, 2, 3)).tolist() == [1, 2, 3, 4, 5, 6]
    batches.clear()
    tiling.predict_images(images[:1])
    assert torch.cat(batches).nansum((1, 2, 3)).tolist() == [1, 2, 3]
    for image, expected_count in ((images[:1, :, :4, :4], 1), (images[:1, :, :4], 2)):  # one tile gives the shape
        batches.clear()
        assert tiling.predict_images(image).shape == image.shape and len(torch.cat(batches)) == expected_count


def test_batches_and_strips_respect_their_limits():
    batches = []
    _, reads = predict(Tiling(record_tiles(batches), CPU, 4, overlap=0, batch_size=5), torch.rand(1, 1, 20, 8))
    assert reads == [(0, 8), (8, 8), (16, 4)] and [*map(len, batches)] == [4, 4, 2]
    batches.clear()
    _, reads = predict(Tiling(record_tiles(batches), CPU, 4, overlap=0, batch_size=3), torch.rand(1, 1, 8, 16))
    assert reads == [(0, 4), (4, 4)] and [*map(len, batches)] == [2] * 4
    strips = Tiling(None, CPU, 64, overlap=0, batch_size=8192).list_strips(512, 2**14)
    assert strips == [slice(0, 4), slice(4, 8)]  # 2**22 pixels each


@pytest.mark.parametrize(("tile_size", "expected"), [(64, 16), (512, 1)])
def test_cpu_batch_size_follows_the_tile_size(tile_size, expected):
    assert Tiling.create(torch.clone, CPU, 3, tile_size).batch_size == expected


@settings(max_examples=25)
@example(16, 9, 3, 0, 8)
@example(40, 3, 21, 1, 8)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 24), st.integers(0, 2), st.sampled_from([8, 128]))
def test_each_pixel_gets_its_mirrored_window(height, width, window_size, thread_count, batch_size):
    image = torch.arange(2.0 * height * width).view(1, 2, height, width)
    windows = PixelWindows(lambda pixels: pixels, lambda batch: batch.flatten(1), CPU, window_size, batch_size)
    padded = np.pad(image.numpy(), [(0, 0)] * 2 + [(window_size // 2, (window_size - 1) // 2)] * 2, "symmetric")
    expected = F.unfold(torch.from_numpy(padded), window_size).unflatten(2, (height, width))
    actual, reads = predict(windows, image, thread_count)
    assert torch.equal(actual, expected)
    assert reads[0] == (0, min(max(window_size // 2, 8, batch_size // width), height))
    assert all(top + row_count == next_top for (top, row_count), (next_top, _) in pairwise(reads))


def test_pixel_window_batch_size_follows_the_projected_features():
    config = SimpleNamespace(image_size=32)
    model = SimpleNamespace(bands=range(200), config=config, classify_windows=None)
    model.project_pixels = lambda pixels: pixels[..., :64]
    assert PixelWindows.create(model, CPU).batch_size == 2**21 // (32**2 * 64)


@pytest.mark.parametrize("kind", ["tiles", "windows"])
@pytest.mark.parametrize("thread_count", [0, 3])
def test_reading_is_sequential_and_stays_a_few_strips_ahead(kind, thread_count):
    reader_threads, model_threads, tops = set(), set(), []

    def read_rows(top, row_count):
        reader_threads.add(threading.current_thread())
        tops.append(top)
        return torch.zeros(1, 1, row_count, 8)

    def run_model(batch):
        model_threads.add(threading.current_thread())
        return batch if kind == "tiles" else batch.flatten(1)

    tiling = Tiling(run_model, CPU, 8, 0, 1, 1) if kind == "tiles" else PixelWindows(torch.clone, run_model, CPU, 3, 64)
    for top, _ in tiling.predict_strips(read_rows, 160, 8, thread_count):
        assert tops[-1] - top <= 8 * (thread_count + 3)
    assert tops == [*range(0, 160, 8)] and len(reader_threads) == 1
    assert (threading.current_thread() in reader_threads | model_threads) == (thread_count == 0)


@settings(max_examples=15)
@given(st.integers(5, 60), st.integers(5, 60), st.integers(1, 40), st.integers(0, 99))
def test_required_pixels_keep_their_outputs(height, width, batch_size, seed):
    generator = torch.Generator().manual_seed(seed)
    images, draws = (torch.rand(2, *shape, height, width, generator=generator) for shape in ((3,), ()))
    is_required = draws <= draws.flatten().kthvalue(3).values
    tiling = Tiling(lambda tiles: tiles - tiles.nanmean((2, 3), keepdim=True), CPU, 16, batch_size=batch_size)
    actual, expected = (tiling.predict_images(images, mask).movedim(1, 3) for mask in (is_required, None))
    torch.testing.assert_close(actual[is_required], expected[is_required])


def test_tiles_without_a_required_pixel_are_skipped():
    batches, is_required = [], torch.zeros(1, 64, 64, dtype=torch.bool)
    is_required[0, 30, 25] = True  # in the tiles at row 24 and at the columns 12 and 24
    Tiling(record_tiles(batches), CPU, 16, batch_size=25).predict_images(torch.rand(1, 1, 64, 64), is_required)
    assert len(torch.cat(batches)) == 2
