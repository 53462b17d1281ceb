"""Arithmetic and memory of each pretraining recipe on one rank, counted on the meta device."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.common import print_table
from benchmarks.steps import count_multiply_adds
from bimim.bands import DEFAULT_BANDS
from bimim.models.config import InputSpec
from bimim.options import parse
from pretrain.options import PretrainOptions
from pretrain.task import PretrainingTask

RECIPES = ["tiny", "small", "vit_base", "vit_base_described", "vit_large", "swin_tiny", "swin_base"]


def run_forward(task: PretrainingTask, chip_count: int) -> None:
    images = torch.zeros(chip_count * task.view_count, len(DEFAULT_BANDS), *task.view_shape)
    task.model(images, task.model.masks.draw_noise(len(images), *task.view_shape))


def count_activation_bytes(task: PretrainingTask, chip_count: int) -> int:
    """Return the float32 size of the tensors that autograd saves for the backward pass."""
    saved_tensors = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_tensors.update({id(tensor): tensor}), lambda _: None
    ):
        run_forward(task, chip_count)
    return sum(tensor.nbytes for tensor in saved_tensors.values())


def main() -> None:
    rows = []
    stream: Any = SimpleNamespace(input_spec=InputSpec.create_nominal(DEFAULT_BANDS))
    with torch.device("meta"):
        for name in RECIPES:
            task = PretrainingTask(parse(PretrainOptions, [], "pretrain", recipe=name), stream)
            parameter_bytes = 4 * sum(weight.numel() for weight in task.model.parameters())
            # Weights, and what is folded from them, cost the same for one chip as for two.
            multiply_adds = count_multiply_adds(partial(run_forward, task, 2)) - count_multiply_adds(
                partial(run_forward, task, 1)
            )
            activation_bytes = count_activation_bytes(task, 2) - count_activation_bytes(task, 1)
            rows.append(
                [
                    f"`{name}`",
                    multiply_adds / 1e9,
                    round(parameter_bytes / 1e6),
                    4 * parameter_bytes / 1e9,
                    round(activation_bytes / 1e6),
                ]
            )
    print_table(["recipe", "G multiply-adds a chip", "gradients, MB", "state, GB", "activations a chip, MB"], rows)


if __name__ == "__main__":
    main()
