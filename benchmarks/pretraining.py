"""ViT-B pretraining from simulated shards, beside a SatMAE-B-shaped baseline. On a CPU."""

import os
import resource
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.baselines import GroupedAutoencoder
from benchmarks.common import print_table
from benchmarks.steps import (
    TrainerStep,
    build_baseline_step,
    count_multiply_adds,
    count_task_multiply_adds,
    measure_matmul_rate,
    time_interleaved_steps,
)
from bimim.bands import DEFAULT_BANDS
from bimim.cli import dispatch_command
from bimim.models.config import EncoderConfig, InputSpec
from bimim.options import parse
from bimim.runtime.distributed import initialize_distributed
from bimim.runtime.precision import uses_bfloat16
from bimim.training.run_directory import RunDirectory
from bimim.training.trainer import Trainer
from pretrain.options import PretrainOptions
from pretrain.task import PretrainingTask
from shards.loader import ShardLoader

BASELINE = "SatMAE-B shape"


def main() -> None:
    os.environ["ACCELERATE_USE_CPU"] = "true"
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["vit_base_described", "vit_base"])
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        dispatch_command(["simulate", "--out", f"{directory}/scenes", "--scenes", "4"])
        dispatch_command(["shard", f"{directory}/scenes/images", "--chip", "96", "--out", f"{directory}/shards"])
        flags = [
            f"--data={directory}/shards",
            f"--batch-size={arguments.batch_size}",
            f"--precision={arguments.precision}",
        ]
        recipes = {name: parse(PretrainOptions, flags, "pretrain", recipe=name) for name in arguments.recipes}
        compare_recipes(recipes, Path(directory), arguments.rounds)


def compare_recipes(recipes: dict[str, PretrainOptions], directory: Path, round_count: int) -> None:
    first_options = next(iter(recipes.values()))
    batch_size, image_size = first_options.batch_size, first_options.shape[0]
    with initialize_distributed(first_options) as accelerator:
        device = accelerator.device
        images = 2500 + 1250 * torch.randn(batch_size, 10, image_size, image_size, device=device)
        baseline = GroupedAutoencoder(
            EncoderConfig.create_for_size("vit_base", InputSpec.create_nominal(DEFAULT_BANDS))
        ).to(device)
        multiply_adds = {BASELINE: count_multiply_adds(lambda: baseline(images)) / batch_size}
        steps = {BASELINE: build_baseline_step(baseline, lambda: baseline(images), first_options.precision, device)}
        trainers = {}
        for name, options in recipes.items():
            task = PretrainingTask(options, ShardLoader(options.locations, None, batch_size))
            trainers[name] = Trainer(task, options, 100_000, accelerator, RunDirectory(directory / name))
            steps[name], multiply_adds[name] = TrainerStep(trainers[name]), count_task_multiply_adds(trainers[name])
        results, matmul_rate = (
            time_interleaved_steps(steps, round_count),
            measure_matmul_rate(first_options.precision, device),
        )

    rows = []
    for name, step_seconds in results.items():
        wait_fraction = (
            f"{trainers[name].wait_seconds / (round_count * step_seconds):.2%}" if name in trainers else "no loading"
        )
        operation_count = 6 * multiply_adds[name] * batch_size  # 3 passes (forward, 2 backward) of 2 operations each
        matmul_fraction = f"{operation_count / step_seconds / matmul_rate:.0%}"
        speedup, image_rate = results[BASELINE] / step_seconds, batch_size / step_seconds
        rows.append([name, image_rate, speedup, multiply_adds[name] / 1e9, matmul_fraction, wait_fraction])
    print_table(["model", "images/s", "ratio", "G multiply-adds", "of matmul rate", "data wait"], rows)
    precision = "bfloat16" if uses_bfloat16(first_options.precision, device) else "float32"
    hardware = f"CPU, {torch.get_num_threads()} threads"
    print(f"\n{hardware}, {precision}, batch {batch_size}; measured matmul rate {matmul_rate / 1e9:,.0f} GFLOP/s")
    print(f"Peak host memory with all models loaded: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    main()
