"""Write the files of one release: `python tests/formats/generate.py COMMIT`. See README.md in this directory."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from argparse import ArgumentParser
from configparser import ConfigParser
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import rasterio
import timm
import torch
from safetensors.torch import load_file

import bimim
from bimim.cli import main as run_command

FORMATS_DIRECTORY = Path(__file__).resolve().parent
BANDS = ["B02", "B03", "B04", "B08"]
CHIP_SIZE, CUBE_BAND_COUNT, STEP_COUNT, INTERRUPTED_STEP = 16, 36, 6, 3
SHARD_COMMAND = "shard inputs/masks/images --out shards"
_PRETRAIN = "pretrain --data shards --image-size 32"
# Token dropout is off, since 0.4.0 changed its random draws (see CHANGELOG.md).
_CHIPS = "finetune --init initial --image-size 16 --augment.drop-tokens 0"
_MASKS = "finetune --data inputs/masks --image-size 16"
_CUBE = "finetune --data inputs/cube.npy --labels inputs/cube_labels.npy --shots 4 --window 5"
COMMANDS = {
    "pretrain": f"{_PRETRAIN} --init initial",
    "public": f"{_PRETRAIN} --config public --init timm:vit_tiny_patch16_224 --views.weight 0",
    "classify": f"{_CHIPS} --data inputs/classes",
    "multilabel": f"{_CHIPS} --data inputs/classes --task multilabel",
    "segment": f"{_MASKS} --init initial --head.width 8 --head.pixel-width 4",
    "regress": f"{_MASKS} --init initial --head.width 8 --head.pixel-width 4 --task regress",
    "wavelet": f"{_MASKS} --config wavelet --wavelet.width 4 --image-size 16",
    "pixel": f"{_CUBE} --spectra.components 4 --neighbours.width 8",
    "pixel_encoder": f"{_CUBE} --config bimim_pixel --init initial_cube",
}
INTERRUPTED_JOBS = ("pretrain", "public", "classify", "segment", "pixel")


def build_arguments(job, output_directory):
    options = f"--steps {STEP_COUNT} --batch-size 4 --save-every {INTERRUPTED_STEP} --precision fp32"
    return [*COMMANDS[job].split(), *options.split(), "--out", str(output_directory)]


def read_losses(run_directory):
    path = Path(run_directory, f"checkpoints/step-{STEP_COUNT}/losses.safetensors")
    (losses,) = load_file(path).values()
    return losses.tolist()


def make_pattern(shape):
    """Return values from -1 to 1 that depend on no random number generator."""
    return torch.arange(np.prod(shape), dtype=torch.float64).square().sin().reshape(shape).float()


def compute_outputs(model, job):
    """Return 64 or more evenly spaced values of `model`'s output for a fixed batch, or all if there are fewer."""
    band_count, size = (CUBE_BAND_COUNT, 5) if job.startswith("pixel") else (len(BANDS), CHIP_SIZE)
    with torch.no_grad():
        outputs = model(2000 + 1000 * make_pattern((2, band_count, size, size))).flatten()
    return outputs[:: max(len(outputs) // 64, 1)].tolist()


def patch_timm_weights():
    """Replace each pretrained timm model with a ViT of width 8 that needs no download."""
    create_model = timm.create_model

    def create_tiny_model(name, pretrained=False, **options):
        model = create_model(name, **options | {"embed_dim": 8, "depth": 1, "num_heads": 1})
        for parameter in model.parameters():
            parameter.data = 0.2 * make_pattern(parameter.shape)
        return model

    return patch("timm.create_model", create_tiny_model)


def write_raster(path, values, chip_index, band_names=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = rasterio.Affine(10, 0, 500_000 + 5000 * chip_index, 0, -10, 5_000_000)
    profile = {"crs": "EPSG:32633", "transform": transform, "dtype": values.dtype, "compress": "deflate"}
    with rasterio.open(path, "w", "GTiff", CHIP_SIZE, CHIP_SIZE, len(values), **profile) as file:
        file.write(values)
        file.descriptions = band_names or [None]


def write_inputs(directory):
    generator = np.random.default_rng(0)
    spectra = np.tile([[600, 500, 300, 200], [400, 700, 400, 3500]], CUBE_BAND_COUNT // 4)

    def simulate_pixels(labels):
        return (spectra[labels] + generator.integers(0, 200, (*labels.shape, CUBE_BAND_COUNT))).astype(np.uint16)

    for index in range(10):
        labels = np.broadcast_to((np.arange(CHIP_SIZE) + index) // 8 % 2, (CHIP_SIZE, CHIP_SIZE))
        write_raster(directory / f"masks/images/{index}.tif", simulate_pixels(labels).T[:4], index, BANDS)
        write_raster(directory / f"masks/labels/{index}.tif", labels.T[None].astype(np.uint8) + 1, index)
        chip = simulate_pixels(np.full_like(labels, index % 2)).T[:4]
        write_raster(directory / f"classes/{('water', 'forest')[index % 2]}/{index}.tif", chip, index, BANDS)
    np.save(directory / "cube.npy", simulate_pixels(labels))
    np.save(directory / "cube_labels.npy", labels.astype(np.uint8) + 1)


def run_until_checkpoint(arguments):
    """Run a training command, and interrupt it as Ctrl-C does once its first checkpoint is written."""
    checkpoints = import_module("bimim.training.checkpoints")
    function_name = "save" if hasattr(checkpoints, "save") else "save_checkpoint"
    save_checkpoint = getattr(checkpoints, function_name)

    def save_and_interrupt(*save_arguments):
        save_checkpoint(*save_arguments)
        raise KeyboardInterrupt

    with patch.object(checkpoints, function_name, save_and_interrupt), suppress(SystemExit):
        run_command(arguments)


def write_release_files():
    """Write the files into the working directory, with the release that is first on `sys.path`."""
    torch.manual_seed(0)
    sizes = sys.modules[bimim.create_model.__module__].SIZES
    with patch.dict(sizes["vit_nano"], width=8, depths=[4], heads=1):
        bimim.create_model("vit_nano", BANDS, image_size=16).save_pretrained("initial")
        cube_bands = [f"{index + 1}of{CUBE_BAND_COUNT}" for index in range(CUBE_BAND_COUNT)]
        bimim.create_model("vit_nano", cube_bands, image_size=5, patch_size=1).save_pretrained("initial_cube")
    run_command(SHARD_COMMAND.split())
    expected = {"outputs": {}, "losses": {}}
    for job in COMMANDS:
        if job == "public" and not Path(bimim.__file__).parents[1].joinpath("configs/pretrain/public.yaml").exists():
            continue
        with patch_timm_weights():
            run_command(build_arguments(job, f"finished/{job}"))
            if job in INTERRUPTED_JOBS:
                run_until_checkpoint(build_arguments(job, f"runs/{job}"))
                expected["losses"][job] = read_losses(f"finished/{job}")
        if job != "public":
            model_directory = shutil.copytree(f"finished/{job}/model", f"models/{job}")
            expected["outputs"][job] = compute_outputs(bimim.from_pretrained(model_directory), job)
    Path("expected.json").write_text(json.dumps(expected) + "\n")


def extract_release(commit, directory):
    """Extract `commit`, with metadata that hides the entry points of the installed version."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=FORMATS_DIRECTORY.parents[1])
    metadata_directory = directory / "bimim-0.dist-info"
    metadata_directory.mkdir(parents=True)
    subprocess.run(["tar", "x"], input=archive, cwd=directory, check=True)
    setup = ConfigParser()
    setup.read(directory / "setup.cfg")
    (metadata_directory / "METADATA").write_text(f"Name: bimim\nVersion: {setup['metadata']['version']}\n")
    groups = [f"[{group}]{entries}\n" for group, entries in setup["options.entry_points"].items()]
    (metadata_directory / "entry_points.txt").write_text("".join(groups))


def write_archive(directory, name):
    """Pack `directory` without owners, times, lock files and TensorBoard logs, whose names hold the host name."""

    def anonymize_member(member):
        if member.name.endswith("/tensorboard") or Path(member.name).name.startswith("."):
            return None
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return member

    with tarfile.open(FORMATS_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=anonymize_member)


def extract_archive(name, directory):
    with tarfile.open(FORMATS_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    with TemporaryDirectory() as temporary_directory:
        source_directory, output_directory = Path(temporary_directory, "source"), Path(temporary_directory, "output")
        if not (FORMATS_DIRECTORY / "inputs.tar.xz").exists():
            write_inputs(output_directory / "inputs")
            write_archive(output_directory, "inputs")
        extract_archive("inputs", output_directory)
        extract_release(commit, source_directory)
        environment = os.environ | {
            "PYTHONPATH": f"{source_directory}{os.pathsep}{FORMATS_DIRECTORY}",
            "OMP_NUM_THREADS": "1",
            "ATEN_CPU_CAPABILITY": "avx2",
            "ACCELERATE_USE_CPU": "true",
        }
        program = "import generate; generate.write_release_files()"
        subprocess.run([sys.executable, "-P", "-c", program], cwd=output_directory, env=environment, check=True)
        for name in ("inputs", "finished", "initial_cube"):
            shutil.rmtree(output_directory / name)
        write_archive(output_directory, commit)


if __name__ == "__main__":
    main()
