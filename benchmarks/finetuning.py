"""A ViT-B fine-tuning step beside a SatMAE-B-shaped classifier, and peak memory on ten times the chips."""

import os
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F

import bimim
from benchmarks.common import BIMIM_EXECUTABLE, measure_command, print_table
from benchmarks.steps import (
    TrainerStep,
    build_baseline_step,
    count_multiply_adds,
    count_task_multiply_adds,
    time_interleaved_steps,
)
from bimim.cli import dispatch_command
from bimim.options import parse
from bimim.runtime.distributed import initialize_distributed
from bimim.runtime.inference import InferenceRuntime
from bimim.training.run_directory import RunDirectory
from bimim.training.trainer import Trainer
from finetune.data.discovery import find_labelled_set
from finetune.data.records import TRAIN
from finetune.evaluation.evaluator import ChipEvaluator
from finetune.options import FinetuneOptions
from finetune.tasks.base import get_task
from finetune.tasks.training import ChipTraining

CLASS_COUNT, IMAGE_SIZE = 10, 96


def main() -> None:
    os.environ["ACCELERATE_USE_CPU"] = "true"
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chips", type=int, default=1000, help="The chip count of the smaller memory test.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        directory = Path(name)
        dispatch_command(["simulate", "--out", f"{directory}/scene", "--scenes", "1", "--size", str(IMAGE_SIZE)])
        compare_steps(link_class_directories(directory, 200), directory, arguments.batch_size, arguments.rounds)
        rows = []
        for chip_count in (arguments.chips, 10 * arguments.chips):
            command = [BIMIM_EXECUTABLE, "finetune", "--data", link_class_directories(directory, chip_count)]
            command += ["--allow-overlap", "--init", "random", "--image-size", 32, "--steps", 20]
            rows.append([f"{chip_count:,}", *measure_command(*command, "--out", directory / f"run-{chip_count}")])
    print_table(["chips", "seconds", "peak MB"], rows)


def link_class_directories(directory: Path, chip_count: int) -> Path:
    for index in range(chip_count):
        path = directory / f"chips-{chip_count}/{index % CLASS_COUNT}/{index}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            os.link(directory / "scene/images/scene_000.tif", path)
    return directory / f"chips-{chip_count}"


def compare_steps(data: Path, directory: Path, batch_size: int, round_count: int) -> None:
    flags = [f"--data={data}", f"--batch-size={batch_size}", "--init=random", "--model.name=vit_base"]
    options = parse(FinetuneOptions, [*flags, "--allow-overlap"], "finetune", recipe="classify")
    classification, labelled_set = get_task("classify"), find_labelled_set(options)
    with (
        initialize_distributed(options) as accelerator,
        classification.open_dataset(labelled_set, options, directory / "run", accelerator) as (dataset, _),
    ):
        device, split = accelerator.device, dataset.build_split(None, 0)
        evaluator = ChipEvaluator(classification, dataset, accelerator, InferenceRuntime(device, options.precision))
        task = ChipTraining(classification.build_model(options, evaluator, split[TRAIN]), options, split, evaluator)
        images, labels = (
            torch.randn(batch_size, 10, IMAGE_SIZE, IMAGE_SIZE, device=device),
            torch.arange(batch_size, device=device) % CLASS_COUNT,
        )
        baseline = bimim.create_model("vit_base", embedding="grouped", num_classes=CLASS_COUNT).to(device)
        trainer_step = TrainerStep(Trainer(task, options, 100_000, accelerator, RunDirectory(directory / "run")))
        steps = {
            "SatMAE-B shape": build_baseline_step(
                baseline, lambda: F.cross_entropy(baseline(images), labels), options.precision, device
            ),
            "BIMIM ViT-B": trainer_step,
        }
        multiply_adds = [
            count_multiply_adds(lambda: baseline(images)) / batch_size,
            count_task_multiply_adds(trainer_step.trainer),
        ]
        seconds = [*time_interleaved_steps(steps, round_count).values()]
        trainer_step.batches.close()
    rows = [
        [name, batch_size / step_seconds, seconds[0] / step_seconds, cost / 1e9]
        for name, step_seconds, cost in zip(steps, seconds, multiply_adds, strict=True)
    ]
    print_table(["model", "images/s", "ratio", "G multiply-adds"], rows)


if __name__ == "__main__":
    main()
