"""The slowest operators in a training step of each network family, and the step's fraction of the matmul rate."""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.profiler import profile

import bimim
from benchmarks.common import print_table
from benchmarks.specialists import DEVICE, build_network
from benchmarks.steps import build_baseline_step, count_multiply_adds, measure_matmul_rate, time_interleaved_steps
from bimim.models.autoencoder import MaskedAutoencoder
from bimim.runtime.precision import tune_device
from finetune.models.task_models import HeadConfig, Segmenter


def build_segmenter(name: str, width: int) -> nn.Module:
    head = HeadConfig(
        task="segment",
        classes=[*"abcdefgh"],
        codes=[*range(8)],
        image_size=96,
        chip_size=96,
        width=width,
        pixel_width=32,
    )
    return Segmenter(bimim.create_model(name), head)


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "Swin-T autoencoder": (lambda: MaskedAutoencoder(bimim.create_model("swin_tiny")), (16, 10, 96, 96)),
    "UperNet on Swin-T": (partial(build_segmenter, "swin_tiny", 32), (16, 10, 96, 96)),
    "UperNet on ViT-S": (partial(build_segmenter, "vit_small", 96), (8, 10, 96, 96)),
    "UperNet on nano": (partial(build_segmenter, "vit_nano", 32), (16, 10, 64, 64)),
    "CAMFT": (partial(build_network, "camft", 30, 21), (32, 30, 21, 21)),
    "wavelet": (partial(build_network, "wavelet", 12, 128, True), (8, 12, 128, 128)),
}


def _compute_loss(model: nn.Module, images: Tensor) -> Tensor:
    outputs = model(images)
    return outputs.loss if isinstance(outputs, tuple) else outputs.float().square().mean()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tune_device(DEVICE)
    matmul_rate, rows = measure_matmul_rate("auto", DEVICE), []
    time_attribute = "self_device_time_total" if DEVICE.type == "cuda" else "self_cpu_time_total"
    for name, (build_model, shape) in MODELS.items():
        if arguments.only in name:
            compute_loss = partial(_compute_loss, model := build_model().to(DEVICE), torch.rand(shape, device=DEVICE))
            step = build_baseline_step(model, compute_loss, "auto", DEVICE)
            seconds = time_interleaved_steps({name: step}, arguments.rounds, DEVICE)[name]
            with profile() as profiler:
                step()
            times = sorted(
                ((getattr(event, time_attribute), event.key) for event in profiler.key_averages()), reverse=True
            )
            total = sum(time for time, _ in times)
            top_operators = ", ".join(
                f"{key.removeprefix('aten::').lstrip('_')} {time / total:.0%}" for time, key in times[:5]
            )
            rows.append(
                [
                    name,
                    shape[0] / seconds,
                    f"{6 * count_multiply_adds(compute_loss) / seconds / matmul_rate:.0%}",
                    top_operators,
                ]
            )
    print_table(["network", "images/s", f"of the matmul rate ({matmul_rate / 1e9:,.0f} GFLOP/s)", "most time"], rows)


if __name__ == "__main__":
    main()
