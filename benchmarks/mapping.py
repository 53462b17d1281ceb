"""`bimim predict` on a simulated Sentinel-2 tile, beside reading alone and the bare model on as many tiles."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import measure_seconds, print_table
from benchmarks.tile import FULL_TILE_SIZE, make_tile
from bimim.runtime.inference import start_inference
from bimim.utils.iteration import prefetch_map
from finetune import main as finetune
from finetune.commands import predict
from finetune.inference.inputs import InputOptions, Inputs
from finetune.inference.scene_predictor import SceneReader
from finetune.inference.sliding_window import Tiling
from finetune.models.task_models import TaskModel, load_task_model
from shards.commands import simulate

_TIMED_BATCH_COUNT = 16


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=FULL_TILE_SIZE)
    parser.add_argument("--model", default="vit_tiny", help="The segmenter's encoder.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        measurements = measure_mapping(Path(directory), arguments.size, arguments.model)
    print_table(["measurement", "value"], [*measurements.items()])


def measure_mapping(directory: Path, tile_size: int, model_name: str = "vit_tiny") -> dict[str, float]:
    """Map a square tile of `tile_size` px on the default device. All files are created in the empty `directory`.

    `mapping_seconds` is the full `predict` command, from loading the model to the verified map and its quicklook.
    It runs in this process, so imports are not timed.
    """
    tile, run_directory = make_tile(directory / "tile", tile_size), directory / "segmenter"
    simulate.main(["--out", f"{directory}/scenes", "--scenes", "2", "--size", "256"])
    training = ["--init", "random", "--model.name", model_name, "--steps", "30", "--batch-size", "8"]
    finetune.main(["--data", f"{directory}/scenes", *training, "--compile", "false", "--out", str(run_directory)])

    options = InputOptions(inputs=[str(tile)])
    with start_inference(options) as (_, runtime):
        model = load_task_model(str(run_directory))
        multiply_adds = count_multiply_adds(model)
        tiling = Tiling.create(model.to(runtime.device), runtime, len(model.bands), model.config.image_size)
        tile_count = len(tiling.list_starts(tile_size)) ** 2
        model_seconds = tile_count * measure_seconds_per_tile(tiling, len(model.bands))
        reading_seconds = measure_seconds(lambda: read_scene(Inputs(options, model.encoder.config.input), tiling))
    if runtime.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    mapping_seconds = measure_seconds(
        lambda: predict.main([str(run_directory), str(tile), "--out", f"{directory}/map.tif"])
    )
    return {
        "mapping_seconds": mapping_seconds,
        "reading_seconds": reading_seconds,
        "model_seconds": model_seconds,
        "tiles_per_second": tile_count / mapping_seconds,
        "multiply_adds_per_tile": multiply_adds,
        "peak_device_memory_mb": torch.cuda.max_memory_allocated() / 1e6 if runtime.is_cuda else 0.0,
        "batch_size": tiling.batch_size,
    }


def count_multiply_adds(model: TaskModel) -> float:
    tile = torch.zeros(1, len(model.bands), model.config.image_size, model.config.image_size)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # fused attention is not counted
        model(tile)
    return counter.get_total_flops() / 2


def measure_seconds_per_tile(tiling: Tiling, band_count: int) -> float:
    """Time the model on batches that are already on the device, with the threads that mapping gives it."""
    runtime = tiling.runtime
    tiles = 3000 * torch.rand(tiling.batch_size, band_count, tiling.tile_size, tiling.tile_size, device=runtime.device)

    def run_batches(batch_count: int) -> None:
        with runtime.distribute_threads() as thread_count:
            for _ in prefetch_map(tiling.function, [tiles] * batch_count, 0 if runtime.is_cuda else thread_count):
                pass
        if runtime.is_cuda:
            torch.cuda.synchronize()

    run_batches(2)
    return measure_seconds(lambda: run_batches(_TIMED_BATCH_COUNT)) / (_TIMED_BATCH_COUNT * tiling.batch_size)


def read_scene(inputs: Inputs, tiling: Tiling) -> None:
    """Read and decode the scene in the strips that `tiling` requests."""
    scene, _ = inputs.open_resampled(inputs.sources[0])
    height, tops = scene.grid.height, tiling.list_starts(scene.grid.height)
    with scene, SceneReader(inputs, scene, tiling.runtime) as reader:
        for rows in tiling.list_strips(height, scene.grid.width):
            reader.read_rows(tops[rows.start], min(tops[rows.stop - 1] + tiling.tile_size, height) - tops[rows.start])


if __name__ == "__main__":
    main()
