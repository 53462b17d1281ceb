"""Every command and the Python API, on a small and a ten times larger input, beside a peer or a baseline.

The peers are not dependencies. --peer-python names the Python of an environment that has BIMIM's checkout,
torchgeo, terratorch, transformers, webdataset and onnxscript.
"""

import os
import sys
from argparse import ArgumentParser
from collections import defaultdict
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import rasterio
from rasterio.windows import Window

from benchmarks.common import BIMIM_EXECUTABLE, measure_command, print_table
from benchmarks.peer_jobs import BANDS, CLASS_COUNT, IMAGE_SIZE, TILE_CHIP_SIZE
from benchmarks.tile import make_tile
from bimim.bands import canonicalize_band

CHIP_COUNT, STEP_COUNT, SHARDED_TILE_SIZE, MAPPED_TILE_SIZE = 500, 10, 2200, 1400
_DISTINCT_CHIP_COUNT = 40
# The first script takes the directory of chips; the second takes a model and an image count.
_READ_SCRIPT = "import sys, pathlib, {0}\nfor path in pathlib.Path(sys.argv[1]).rglob('*.tif'): {1}"
_INFERENCE_SCRIPT = f"""import sys, torch, bimim
model, images = bimim.from_pretrained(sys.argv[1]), 3000 * torch.rand(50, 10, {IMAGE_SIZE}, {IMAGE_SIZE})
with torch.no_grad():
    for _ in range(int(sys.argv[2]) // 50):
        model(images)"""
LAUNCHER = Path(BIMIM_EXECUTABLE).with_name("accelerate")
Cost = tuple[float, float]  # seconds and peak MB


class Job(NamedTuple):
    name: str
    command: list[object]
    peer_name: str = "none"
    peer_command: list[object] | None = None


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="The peers' Python executable. Without it, the peers are skipped.")
    parser.add_argument("--only", nargs="+", default=[""], help="Run only jobs whose names contain one of these.")
    parser.add_argument("--inputs", type=Path, help="Keep the inputs in this directory for later runs.")
    parser.add_argument("--scene", nargs=2, metavar=("IMAGE", "LABELS"), help="Cut the chips from a real scene.")
    parser.add_argument("--times", type=float, nargs="+", default=[1, 10], help="The scale factors of the inputs.")
    parser.add_argument("--rounds", type=int, default=1, help="The fastest round of each command is reported.")
    arguments = parser.parse_args()
    costs: dict[tuple[str, str], dict[float, list[list[Cost]]]] = defaultdict(lambda: defaultdict(list))
    with TemporaryDirectory() as temporary_directory:
        for _, scale in product(range(arguments.rounds), arguments.times):
            inputs = prepare_inputs(
                (arguments.inputs or Path(temporary_directory)) / f"inputs-{scale:g}", scale, arguments.scene
            )
            with TemporaryDirectory() as output_directory:
                for job in list_jobs(inputs, Path(output_directory), scale, arguments.peer_python):
                    if any(substring in job.name for substring in arguments.only):
                        commands = [job.command, job.peer_command if arguments.peer_python else None]
                        round_costs = [measure_command(*command) for command in commands if command]
                        costs[job.name, job.peer_name][scale].append(round_costs)
                        print(job.name, *format_costs([round_costs]), sep=" | ", file=sys.stderr)
    titles = [f"{scale:g}x: {title}" for scale in arguments.times for title in ("BIMIM", "peer", "ratio")]
    rows = [[*names, *chain(*map(format_costs, costs_by_scale.values()))] for names, costs_by_scale in costs.items()]
    print_table(["job", "peer", *titles], rows)


def format_costs(rounds: list[list[Cost]]) -> list[str]:
    best_costs = [min(costs) for costs in zip(*rounds, strict=True)]
    cells = [f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in best_costs]
    return [*cells, f"{best_costs[1][0] / best_costs[0][0]:.1f}"] if len(best_costs) == 2 else [*cells, "", ""]


def prepare_inputs(directory: Path, scale: float, scene: list[str] | None) -> Path:
    """Write chips with class labels and masks, their shards, two tiles, a classifier and a segmenter."""
    if (directory / "segmenter/metrics.json").exists():
        return directory
    if scene:
        cut_chips(scene[0], scene[1], directory / "distinct")
    else:
        options = ["--scenes", _DISTINCT_CHIP_COUNT, "--size", IMAGE_SIZE, "--seed", 77]
        measure_command(BIMIM_EXECUTABLE, "simulate", *options, "--out", directory / "distinct")
    for index in range(round(CHIP_COUNT * scale)):
        name = f"scene_{index % _DISTINCT_CHIP_COUNT:03d}.tif"
        links = {f"chips/{index % CLASS_COUNT}": "images", "masked/images": "images", "masked/labels": "labels"}
        for subdirectory, kind in links.items():
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            os.link(directory / "distinct" / kind / name, directory / subdirectory / f"{index}.tif")
    split_rows = (f"{index},{'train' if index % 5 else 'test'}\n" for index in range(round(CHIP_COUNT * scale)))
    (directory / "split.csv").write_text("name,split\n" + "".join(split_rows))
    measure_command(BIMIM_EXECUTABLE, "shard", directory / "chips", "--out", directory / "shards")
    for tile_size in (SHARDED_TILE_SIZE, MAPPED_TILE_SIZE):
        make_tile(directory / f"tile-{tile_size}", round(tile_size * scale**0.5))
    finetuning = [BIMIM_EXECUTABLE, "finetune", "--init", "random", "--image-size", IMAGE_SIZE, "--steps", 1]
    measure_command(*finetuning, "--data", directory / "chips", "--shots", 5, "--out", directory / "classifier")
    measure_command(*finetuning, "--data", directory / "distinct", "--out", directory / "segmenter")
    return directory


def cut_chips(image: str, labels: str, directory: Path) -> None:
    """Cut chips from `image` (512 px or more, with band names), keeping its dtype, compression and interleaving."""
    for kind, path in (("images", image), ("labels", labels)):
        (directory / kind).mkdir(parents=True)
        with rasterio.open(path) as scene:
            names = BANDS if kind == "images" else []
            band_indices = [[*map(canonicalize_band, scene.descriptions)].index(name) + 1 for name in names] or [1]
            profile = {name: scene.profile.get(name) for name in ("crs", "dtype", "nodata", "compress", "interleave")}
            for index in range(_DISTINCT_CHIP_COUNT):
                window = Window(index % 8 * IMAGE_SIZE, index // 8 * IMAGE_SIZE, IMAGE_SIZE, IMAGE_SIZE)
                chip_path, transform = directory / kind / f"scene_{index:03d}.tif", scene.window_transform(window)
                with rasterio.open(
                    chip_path, "w", "GTiff", IMAGE_SIZE, IMAGE_SIZE, len(band_indices), transform=transform, **profile
                ) as chip:
                    chip.write(scene.read(band_indices, window=window))
                    chip.descriptions = names or [None]


def list_jobs(inputs: Path, output_directory: Path, scale: float, peer_python: str | None) -> list[Job]:
    chips, masks, shards, classifier, segmenter = (
        inputs / name for name in ("chips", "masked", "shards", "classifier", "segmenter")
    )
    sharded_tile, mapped_tile = inputs / f"tile-{SHARDED_TILE_SIZE}", inputs / f"tile-{MAPPED_TILE_SIZE}"
    step_count, chip_count = round(STEP_COUNT * scale), round(CHIP_COUNT * scale)
    peer, launcher = [peer_python, "-m", "benchmarks.peer_jobs"], [LAUNCHER, "launch"]
    pretraining = ["--data", shards, "--steps", step_count]
    finetuning = ["finetune", "--init", "random", "--image-size", IMAGE_SIZE, "--split", inputs / "split.csv"]

    def build_command(output_name: str, *arguments: object) -> list[object]:
        return [BIMIM_EXECUTABLE, *arguments, "--out", output_directory / output_name]

    def build_read_command(module: str, statement: str) -> list[object]:
        return [sys.executable, "-c", _READ_SCRIPT.format(module, statement), chips]

    return [
        Job("inspect", [BIMIM_EXECUTABLE, "inspect", chips], "TorchGeo's index", [*peer, "index_chips", chips]),
        Job(
            "shard chips",
            build_command("chip-shards", "shard", chips),
            "rasterio + webdataset",
            [*peer, "pack_chips", chips, output_directory / "peer"],
        ),
        Job(
            "shard a tile",
            build_command("tile-shards", "shard", sharded_tile, "--chip", TILE_CHIP_SIZE),
            "TorchGeo, reading only",
            [*peer, "read_tile", sharded_tile],
        ),
        Job("verify", [BIMIM_EXECUTABLE, "verify", shards], "sha256sum", ["sha256sum", *shards.glob("*.tar")]),
        Job(
            "pretrain",
            build_command("encoder", "pretrain", *pretraining),
            "ViTMAE + webdataset",
            [*peer, "pretrain_encoder", shards, step_count],
        ),
        Job(
            "pretrain, launched",
            [*launcher, "-m", "pretrain.main", *pretraining, "--out", output_directory / "launched"],
            "ViTMAE + webdataset",
            [*launcher, "--no_python", *peer, "pretrain_encoder", shards, step_count],
        ),
        Job(
            "finetune, classes",
            build_command("classifier", *finetuning, "--data", chips, "--steps", 8 * step_count),
            "TorchGeo + timm",
            [*peer, "train_classifier", chips, 8 * step_count],
        ),
        Job(
            "finetune, masks",
            build_command("segmenter", *finetuning, "--data", masks, "--steps", 2 * step_count),
            "TorchGeo, our network",
            [*peer, "train_segmenter", masks, 2 * step_count, segmenter],
        ),
        Job(
            "probe",
            build_command("probe", "probe", classifier, "--data", chips, "--shots", 10),
            "TorchGeo + timm",
            [*peer, "probe_encoder", chips],
        ),
        Job(
            "evaluate",
            build_command("evaluation", "evaluate", classifier, "--data", chips),
            "TorchGeo + timm",
            [*peer, "embed_chips", chips],
        ),
        Job(
            "predict chips",
            build_command("predictions.csv", "predict", classifier, chips),
            "TorchGeo + timm",
            [*peer, "embed_chips", chips],
        ),
        Job(
            "embed",
            build_command("embeddings.npz", "embed", classifier, chips),
            "TorchGeo + timm",
            [*peer, "embed_chips", chips],
        ),
        Job(
            "predict a map",
            build_command("map.tif", "predict", segmenter, mapped_tile),
            "TerraTorch, our network",
            [*peer, "map_tile", segmenter, mapped_tile, output_directory / "peer.tif"],
        ),
        Job("explain", build_command("explanation", "explain", classifier, "--data", chips)),
        Job(
            "export",
            build_command("model.onnx", "export", classifier),
            "torch.onnx, unchecked",
            [*peer, "export_onnx", classifier, output_directory / "peer.onnx"],
        ),
        Job(
            "Python: read_image",
            build_read_command("shards", "shards.read_image(path)"),
            "rasterio, raw values",
            build_read_command("rasterio", "rasterio.open(path).read()"),
        ),
        Job(
            "Python: from_pretrained",
            [sys.executable, "-c", _INFERENCE_SCRIPT, classifier, chip_count],
            "timm, in memory",
            [*peer, "run_inference", chip_count],
        ),
        Job("importing torch and timm", [sys.executable, "-c", "import gc; gc.disable(); import timm; gc.freeze()"]),
    ]


if __name__ == "__main__":
    main()
