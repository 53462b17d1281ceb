"""Maps full scenes. Reading, computing and writing overlap, and only a few rows of tiles are in memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from affine import Affine
from rasterio.windows import Window
from torch import Tensor

from bimim.errors import require
from bimim.pretrained.loading import initialize_encoder, is_imported, read_model_bands
from bimim.pretrained.options import RANDOM_INIT, ModelOptions
from bimim.runtime.distributed import run_with_heartbeat
from bimim.runtime.inference import InferenceRuntime
from bimim.runtime.precision import count_rank_cores
from bimim.utils.iteration import create_progress_bar, prefetch_map
from finetune.inference.arrays import convert_raster
from finetune.inference.inputs import InputOptions, Inputs, log_cloud_fraction, measure_input_spec
from finetune.inference.sliding_window import PixelStrips, PixelWindows, Tiling
from finetune.inference.writers import MapJob, MapProduct, RowWriter, open_cog_writer
from shards.format import compute_data_mask
from shards.reading.grid import Grid
from shards.reading.raster import CorruptRasterError, limit_gdal_cache
from shards.reading.scene import Scene
from shards.reading.source import Source

MAX_WIDTH, _MAX_DEFAULT_QUICK_LOOKS = 200_000, 20
_COLUMN_ALIGNMENT = 1024  # a multiple of the common block widths, so that no two threads decode the same block
BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"


class SceneReader:
    """Reads horizontal strips of `scene` on several threads, into host memory that a GPU can copy from.

    Each thread has its own file handles, and reads the same columns of every strip or, in striped files, its own rows.
    By default a GPU gets one thread for each core, and a CPU, whose cores run the model, gets one.
    """

    def __init__(self, inputs: Inputs, scene: Scene, runtime: InferenceRuntime, thread_count: int = 0) -> None:
        self.inputs, self.scene, self.runtime, self.width = inputs, scene, runtime, scene.grid.width
        self._scene_by_thread, self._resources = {0: scene}, ExitStack()
        thread_count = thread_count or (count_rank_cores() if runtime.is_cuda else 1)
        self._column_step, self._row_part_count = self.width, 1
        if thread_count > 1 and self.width > _COLUMN_ALIGNMENT and not (scene.source.raster or scene.source.members):
            with closing(scene.source.open_file(scene.source.files[0], scene.name)) as dataset:
                if dataset.block_shapes[0][1] < dataset.width:
                    self._column_step = -(-self.width // (thread_count * _COLUMN_ALIGNMENT)) * _COLUMN_ALIGNMENT
                elif scene.source.files[0].lower().endswith((".tif", ".tiff")):
                    self._row_part_count = thread_count
        self._pool = ThreadPoolExecutor(thread_count)
        self._counts_by_thread = np.zeros((thread_count, 2), np.int64)  # cloudy pixels, and all pixels read

    @property
    def cloud_fraction(self) -> float:
        cloud_count, pixel_count = self._counts_by_thread.sum(0)
        return float(cloud_count / max(pixel_count, 1))

    def __enter__(self) -> Self:
        is_parallel = self._column_step < self.width or self._row_part_count > 1
        self._resources.enter_context(limit_gdal_cache(self.scene.cache_size * (1 + is_parallel)))
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()
        self._resources.close()

    def read_rows(self, top: int, row_count: int) -> tuple[Tensor, np.ndarray]:
        """Return the pixels (C, row_count, width) in the model's bands, and the mask of pixels that hold data."""
        row_step = -(-row_count // self._row_part_count)
        windows = [
            Window(left, top + row, min(self._column_step, self.width - left), min(row_step, row_count - row))
            for row in range(0, row_count, row_step)
            for left in range(0, self.width, self._column_step)
        ]
        if len(windows) == 1:
            values, is_valid = self._read_window(0, windows[0])
            return torch.from_numpy(values), is_valid
        pixels = self.runtime.allocate_host_tensor(len(self.inputs.channels), row_count, self.width)
        values, is_valid = pixels.numpy(), np.empty((row_count, self.width), bool)

        def copy_window(index: int, window: Window) -> None:
            rows, columns = Window(window.col_off, window.row_off - top, window.width, window.height).toslices()
            values[:, rows, columns], is_valid[rows, columns] = self._read_window(index, window)

        list(self._pool.map(copy_window, range(len(windows)), windows))
        return pixels, is_valid

    def _read_window(self, index: int, window: Window) -> tuple[np.ndarray, np.ndarray]:
        if index not in self._scene_by_thread:
            scene = self.inputs.schema.open_scene(self.scene.source, self.scene.grid)
            self._scene_by_thread[index] = self._resources.enter_context(scene)
        values, cloud_count = self.inputs.read_window(self._scene_by_thread[index], window)
        self._counts_by_thread[index] += (cloud_count, values[0].size)
        return values, compute_data_mask(np.isfinite(values), self.inputs.channels)


class ImageProduct(MapProduct):
    """A product whose `convert` takes the host pixels (C, H, W) of a strip, in place of the model's outputs."""


@dataclass(frozen=True)
class ScenePredictor:
    """Runs `tiling` over the scenes of `inputs`, and converts its outputs to each of `products`."""

    inputs: Inputs
    tiling: Tiling | PixelWindows | PixelStrips
    products: list[MapProduct]

    def write_maps(
        self, model: Any, out: Path, accelerator: Accelerator, has_quick_look: bool | None, keeps_finished: bool = False
    ) -> None:
        """Write the maps of this rank's scenes. Those that `MapJob.list_pending` finds finished are kept."""
        if has_quick_look is None:
            has_quick_look = len(self.inputs.sources) <= _MAX_DEFAULT_QUICK_LOOKS
        job = MapJob(self.inputs, model, self.tiling.overlap, self.products, has_quick_look)
        pending = run_with_heartbeat(accelerator, lambda: job.list_pending(out, keeps_finished))
        pending = pending[accelerator.process_index :: accelerator.num_processes]
        is_quiet = not accelerator.is_main_process
        with create_progress_bar("Mapping", total=len(pending), disable=is_quiet, bar_format=BAR_FORMAT) as bar:
            for finished_count, (source_index, path) in enumerate(pending, 1):
                try:
                    self._write_map(job, self.inputs.sources[source_index], path, bar)
                except CorruptRasterError as error:
                    self.inputs.skip_unreadable(str(error))
                bar.update(finished_count - bar.n)

    def compute_maps(self, template: Any) -> list[Any]:
        """Return each product for the only scene, as the kind of array that `template` is."""
        scene_count = len(self.inputs.sources)
        require(scene_count == 1, f"The input has {scene_count} scenes. Pass one, or pass a directory as `out`.")
        with create_progress_bar("Mapping", total=1, bar_format=BAR_FORMAT, delay=1) as bar:
            rasters, native_grid, grid = self.compute_rasters(self.inputs.sources[0], bar)
        cell_to_pixel = Affine.identity() if grid is native_grid else ~native_grid.transform @ grid.transform
        pairs, cell_shape = zip(rasters, self.products, strict=True), (cell_to_pixel.e, cell_to_pixel.a)
        return [convert_raster(raster, product.layout, cell_shape, template) for raster, product in pairs]

    def compute_rasters(self, source: Source, bar: Any) -> tuple[list[np.ndarray], Grid, Grid]:
        """Return each product's layers for `source`, the scene's native grid and the grid of the layers."""

        def store_rows(raster: np.ndarray, top: int, values: np.ndarray) -> None:
            raster[:, top : top + values.shape[1]] = values

        layouts = [product.layout for product in self.products]
        with self._open_scene(source) as (reader, native_grid, grid):
            rasters = [np.empty((len(layout.layers), grid.height, grid.width), layout.dtype) for layout in layouts]
            self._predict_scene(reader, grid, [partial(store_rows, raster) for raster in rasters], bar)
        return rasters, native_grid, grid

    @contextmanager
    def _open_scene(self, source: Source) -> Iterator[tuple[SceneReader, Grid, Grid]]:
        """Yield a reader, the scene's native grid and the map's grid, which is coarser for cells of several pixels."""
        (scene, native_grid), cell_size = self.inputs.open_resampled(source), self.tiling.cell_size
        height, width = -(-scene.grid.height // cell_size), -(-scene.grid.width // cell_size)
        grid = replace(scene.grid, transform=scene.grid.transform @ Affine.scale(cell_size), height=height, width=width)
        with scene, SceneReader(self.inputs, scene, self.tiling.runtime) as reader:
            require(reader.width <= MAX_WIDTH, f"{scene.name} is over {MAX_WIDTH:,} px wide. Map it in parts.")
            yield reader, native_grid, native_grid if cell_size == 1 else grid

    def _write_map(self, job: MapJob, source: Source, path: Path, bar: Any) -> None:
        tags, quick_look = job.compute_tags(source), None
        with self._open_scene(source) as (reader, _, grid), ExitStack() as files:
            if job.has_quick_look:
                from finetune.inference.quick_look import QuickLook  # matplotlib is slow to import

                bands, layout = self.inputs.channels, self.products[0].layout
                quick_look = QuickLook(bands, reader.scene.grid, self.tiling.cell_size, layout)
            writers = [
                files.enter_context(open_cog_writer(product.build_path(path), grid, product.layout, tags))
                for product in self.products
            ]
            self._predict_scene(reader, grid, writers, bar, quick_look)
            if quick_look:  # before the map is renamed, which marks the scene as finished
                quick_look.save_png(path.with_suffix(".png"), reader.scene.name, tags)

    def _predict_scene(
        self, reader: SceneReader, grid: Grid, writers: list[RowWriter], bar: Any, quick_look: Any = None
    ) -> None:
        """Pass each product's rows on `grid` to its writer, and advance the progress `bar` by 1 in all."""
        cell_size, runtime, valid_by_top = self.tiling.cell_size, self.tiling.runtime, dict[int, np.ndarray]()
        shape, initial_progress = (reader.scene.grid.height, reader.scene.grid.width), bar.n
        pixels_by_top, keeps_pixels = (
            dict[int, Any](),
            any(isinstance(product, ImageProduct) for product in self.products),
        )
        cell_counts = [-(-size // cell_size) for size in shape]
        # The nearest cell of each row and column of `grid`. They differ if the scene was resampled.
        cell_rows, cell_columns = (
            ((np.arange(size) + 0.5) * cell_count / size).astype(np.intp)
            for size, cell_count in zip((grid.height, grid.width), cell_counts, strict=True)
        )

        def read_rows(top: int, row_count: int) -> Tensor:
            pixels, is_valid = reader.read_rows(top, row_count)
            if cell_size > 1:
                valid_fractions = F.avg_pool2d(torch.from_numpy(is_valid)[None].float(), cell_size, ceil_mode=True)
                is_valid = (valid_fractions[0] >= 0.5).numpy()
            valid_by_top[top // cell_size] = is_valid
            pixels_by_top[top // cell_size] = pixels if keeps_pixels else None
            if quick_look:
                quick_look.add_image(top, pixels.numpy())
            return pixels[None]

        def convert_strip(top: int, outputs: Tensor) -> tuple[int, list[Callable[[], np.ndarray]]]:
            pixels, row_count = pixels_by_top.pop(top), outputs.shape[2] * cell_size
            layers = (
                product.convert(pixels[:, :row_count] if isinstance(product, ImageProduct) else outputs[0])
                for product in self.products
            )
            return top, [*map(runtime.copy_to_host, layers)]

        def write_strip(strip: tuple[int, list[Callable[[], np.ndarray]]]) -> float:
            top, host_copies = strip
            is_missing = ~valid_by_top.pop(top)
            for product, write_rows, wait_for_copy in zip(self.products, writers, host_copies, strict=True):
                values = wait_for_copy().astype(product.layout.dtype)
                np.copyto(values, product.layout.nodata, where=is_missing[: values.shape[1]])
                if quick_look and product is self.products[0]:
                    quick_look.add_map(top, values[0])
                first_row, end_row = np.searchsorted(cell_rows, [top, top + values.shape[1]])
                if [grid.height, grid.width] != cell_counts:
                    values = values.take(cell_rows[first_row:end_row] - top, 1).take(cell_columns, 2)
                if end_row > first_row:
                    write_rows(first_row, values)
            return end_row / grid.height

        with (
            runtime.distribute_threads() as thread_count,
            closing(self.tiling.predict_strips(read_rows, shape[0], shape[1], thread_count)) as strips,
        ):
            converted_strips = (convert_strip(*strip) for strip in strips)
            # On a CPU, the model's threads already run while this thread writes.
            with closing(prefetch_map(write_strip, converted_strips, int(runtime.is_cuda))) as fractions:
                for fraction in fractions:
                    bar.update(initial_progress + fraction - bar.n)
        log_cloud_fraction(reader.scene.name, reader.cloud_fraction)


def prepare_model(model: Any, runtime: InferenceRuntime) -> Any:
    """Return `model` in float32 evaluation mode on the device. It is copied if that would modify it."""
    weight = next(model.parameters())
    is_ready = (weight.device, weight.dtype) == (runtime.device, torch.float32)
    if is_ready and not any(module.training for module in model.modules()):
        return model
    return deepcopy(model).to(runtime.device, torch.float32).eval()


def initialize_for_inputs(options: InputOptions) -> Any:
    """Return a new or an imported encoder for the bands of `options.inputs`, or None if the model is a saved one."""
    if not (options.model == RANDOM_INIT or is_imported(options.model)):
        return None
    torch.manual_seed(0)
    spec = measure_input_spec(options, read_model_bands(options.model))
    return initialize_encoder(options.model, ModelOptions(), spec, None)
