"""The mIoU that radar recovers when simulated, unmasked cloud covers half of each Sen1Floods11 optical chip."""

import shutil
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from scipy.ndimage import gaussian_filter

from benchmarks.common import print_table
from bimim.cli import dispatch_command

MODELS = {
    "wavelet": "--config wavelet --wavelet.width 16 --image-size 64 --optimizer.lr 3e-3",
    "BIMIM": "--config segment --init random",
}


def write_clouded_chip(source: Path, target: Path, seed: int) -> None:
    """Copy `source` to `target` with opaque, textured cloud over half of its pixels, blended at the edge."""
    generator = np.random.default_rng(seed)
    with rasterio.open(source) as file:
        values, profile, names = file.read().astype(np.float32), file.profile, file.descriptions
    cloud_field, texture = (gaussian_filter(generator.standard_normal(values.shape[1:]), sigma) for sigma in (24, 4))
    cover = np.clip(1 + 10 * (cloud_field - np.median(cloud_field)) / cloud_field.std(), 0, 1)
    clouded = (1 - cover) * values + cover * (6000 + 700 * texture / texture.std())
    with rasterio.open(target, "w", **profile) as file:
        file.write(np.where(values > 0, clouded, 0).astype(profile["dtype"]))
        file.descriptions = names


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A directory with S2Hand, S1Hand and LabelHand.")
    parser.add_argument("--steps", default="300")
    parser.add_argument("--seeds", default="3")
    arguments, rows = parser.parse_args(), []
    with TemporaryDirectory() as name:
        clouded = Path(name, "clouded")
        shutil.copytree(arguments.data / "LabelHand", clouded / "LabelHand", copy_function=shutil.copyfile)
        clouded.joinpath("S2Hand").mkdir()
        for seed, path in enumerate(sorted(arguments.data.glob("S2Hand/*.tif"))):
            write_clouded_chip(path, clouded / "S2Hand" / path.name, seed)
        inputs = [
            [f"--data={arguments.data}"],
            [f"--data={clouded}"],
            [f"--data={clouded}", f"--extra={arguments.data}/S1Hand"],
        ]
        for model, options in MODELS.items():
            shared_arguments = [
                *options.split(),
                "--label-step=4",
                "--steps",
                arguments.steps,
                "--repeats",
                arguments.seeds,
            ]
            runs = [
                dispatch_command(["finetune", *shared_arguments, *input_arguments, f"--out={name}/{model}{index}"])
                for index, input_arguments in enumerate(inputs)
            ]
            clear, cloudy, with_radar = (run["miou"] for run in runs)
            cells = [f"{run['miou']:.1f} ± {run.get('std', {}).get('miou', np.nan):.1f}" for run in runs]
            rows.append([model, *cells, f"{(with_radar - cloudy) / (clear - cloudy):.0%}"])
    print_table(["mIoU", "clear optical", "clouded optical", "clouded, with radar", "loss recovered"], rows)


if __name__ == "__main__":
    main()
