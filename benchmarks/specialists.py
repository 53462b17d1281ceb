"""SpectralFormer's step beside its reference form, the wavelet split beside PyWavelets, and a ten times larger cube."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pywt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import BIMIM_EXECUTABLE, measure_command, print_table
from benchmarks.steps import Step, build_baseline_step, time_interleaved_steps
from bimim.models.config import InputSpec
from bimim.runtime.precision import tune_device
from finetune.models.networks.base import Network, NetworkConfig
from finetune.models.networks.registry import NETWORKS

BAND_COUNT, CLASS_COUNT, WINDOW_SIZE, BATCH_SIZE = 200, 16, 7, 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class ReferenceSpectralFormer(nn.Module):
    """The paper's equations: explicit attention matrices, CAF as a convolution, and every token in every block."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.dropout = nn.Linear(3 * WINDOW_SIZE**2, 64), nn.Dropout(0.1)
        self.class_token, self.position = (
            nn.Parameter(torch.randn(1, 1, 64)),
            nn.Parameter(torch.randn(BAND_COUNT + 1, 64)),
        )
        self.qkvs = nn.ModuleList(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 192, False)) for _ in range(5))
        self.merges = nn.ModuleList(nn.Linear(64, 64) for _ in range(5))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 8), nn.GELU(), self.dropout, nn.Linear(8, 64), self.dropout)
            for _ in range(5)
        )
        self.fusions = nn.ModuleList(nn.Conv2d(BAND_COUNT + 1, BAND_COUNT + 1, (1, 2)) for _ in range(3))
        self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, CLASS_COUNT))

    def forward(self, windows: Tensor) -> Tensor:
        tokens = self.embed(torch.cat([windows.flatten(2).roll(shift, 1) for shift in (1, 0, -1)], 2))
        tokens = self.dropout(torch.cat([self.class_token.expand(len(tokens), -1, -1), tokens], 1) + self.position)
        block_inputs = []
        for layer, (qkv, merge, mlp) in enumerate(zip(self.qkvs, self.merges, self.mlps, strict=True)):
            block_inputs.append(tokens)
            if layer > 1:
                tokens = self.fusions[layer - 2](torch.stack([tokens, block_inputs[layer - 2]], 3))[..., 0]
            query, key, value = qkv(tokens).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
            attended = (query @ key.mT / 4).softmax(-1) @ value
            tokens = tokens + self.dropout(merge(attended.transpose(1, 2).flatten(2)))
            tokens = tokens + mlp(tokens)
        return self.head(tokens[:, 0])


def build_network(name: str, band_count: int, window_size: int, dense: bool = False) -> Network:
    spec = InputSpec.create_nominal([f"{band}of{band_count}" for band in range(band_count)])
    config = NetworkConfig(
        name=name, input=spec, components=band_count, window=window_size, outputs=CLASS_COUNT, dense=dense, options={}
    )
    return NETWORKS[name](config).to(DEVICE)


def build_training_step(model: nn.Module, images: Tensor) -> Step:
    labels = torch.zeros_like(model(images)[:, 0], dtype=torch.long)
    return build_baseline_step(model, lambda: F.cross_entropy(model(images), labels), "auto", DEVICE)


def compare_steps(title: str, steps: dict[str, Step], round_count: int) -> None:
    seconds = list(time_interleaved_steps(steps, round_count, DEVICE).values())
    rows = [
        [name, 1000 * step_seconds, seconds[0] / step_seconds]
        for name, step_seconds in zip(steps, seconds, strict=True)
    ]
    print_table([title, "ms", "ratio"], rows)


def time_maps(directory: Path, recipe: str) -> None:
    """Time `bimim predict` on cubes of noise at 1, 10 and 30 times the size of Indian Pines."""
    generator, rows = np.random.default_rng(0), []
    for scale in (1, 10, 30):
        np.save(directory / f"{scale}.npy", generator.integers(1000, 9000, (145 * scale, 145, BAND_COUNT), np.uint16))
    np.save(
        directory / "labels.npy",
        generator.integers(1, CLASS_COUNT + 1, (145, 145)) * (generator.random((145, 145)) < 0.01),
    )
    data = ["--data", directory / "1.npy", "--labels", directory / "labels.npy", "--shots", 3]
    measure_command(BIMIM_EXECUTABLE, "finetune", "--config", recipe, *data, "--steps", 1, "--out", directory / "run")
    for scale in (1, 10, 30):
        cube = directory / f"{scale}.npy"
        costs = measure_command(BIMIM_EXECUTABLE, "predict", directory / "run", cube, "--out", cube.with_suffix(".tif"))
        rows.append([f"{145 * scale:,} x 145", cube.stat().st_size / 1e6, *costs])
    print_table([f"mapping with {recipe}", "cube, MB", "seconds", "peak MB"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--map-with", default="pixel", help="The recipe whose model maps the cubes, or `none`.")
    arguments = parser.parse_args()
    tune_device(DEVICE, arguments.threads)
    windows = torch.rand(BATCH_SIZE, WINDOW_SIZE, WINDOW_SIZE, BAND_COUNT, device=DEVICE).permute(0, 3, 1, 2)
    models = {
        "reference form": ReferenceSpectralFormer().to(DEVICE),
        "BIMIM": build_network("spectralformer", BAND_COUNT, WINDOW_SIZE),
    }
    steps = {name: build_training_step(model, windows) for name, model in models.items()}
    compare_steps("SpectralFormer step", steps, arguments.rounds)
    images, wavelet = (
        torch.rand(8, 128, 128, 12, device=DEVICE).permute(0, 3, 1, 2),
        build_network("wavelet", 12, 128, True),
    )
    bands = images.flatten(0, 1).cpu().numpy()
    steps = {
        "PyWavelets, band by band": lambda: [pywt.dwt2(band, "db2", "periodization") for band in bands],
        "in the model": lambda: wavelet.compute_sub_bands(images),
        "the full training step": build_training_step(wavelet, images),
    }
    compare_steps("wavelet split", steps, arguments.rounds)
    if arguments.map_with != "none":
        with TemporaryDirectory() as directory:
            time_maps(Path(directory), arguments.map_with)


if __name__ == "__main__":
    main()
