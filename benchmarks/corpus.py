"""Cuts the unlabelled corpus of bimim-tiny-s2 from four public datasets, as chips of 10 x 64 x 64 for `bimim shard`.

Only training lists are used, and no label is read.
"""

import re
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine

from bimim.bands import DEFAULT_BANDS, PRESETS

CHIP_SIZE = 64
Scene = tuple[str, np.ndarray]  # a name, and reflectance x 10,000 in DEFAULT_BANDS with NaN for nodata


def read_stack(path: Path, preset: str) -> np.ndarray:
    with rasterio.open(path) as file:
        return file.read([PRESETS[preset].index(band) + 1 for band in DEFAULT_BANDS]).astype(np.float32)


def read_band_files(directory: Path, pattern: str) -> np.ndarray:
    planes = []
    for band in DEFAULT_BANDS:
        with rasterio.open(next(directory.glob(pattern.format(band=band)))) as file:
            planes.append(file.read(1, masked=True).astype(np.float32).filled(np.nan))
    return np.stack(planes)


def read_eurosat(directory: Path, training_list: Path) -> Iterator[Scene]:
    for name in (Path(line).stem for line in training_list.read_text().split()):
        yield name, read_stack(directory / name.partition("_")[0] / f"{name}.tif", "eurosat")


def read_marida(directory: Path) -> Iterator[Scene]:
    for name in (directory / "splits/train_X.txt").read_text().split():
        yield name, 10_000 * read_stack(directory / f"patches/S2_{name.rpartition('_')[0]}/S2_{name}.tif", "marida")


def read_oscd(directory: Path) -> Iterator[Scene]:
    images = next(directory.glob("*Images"))
    for city in (images / "train.txt").read_text().strip().split(","):
        for date in (1, 2):
            yield f"{city}_{date}", read_band_files(images / city / f"imgs_{date}_rect", "{band}.tif")


def read_rondonia(directory: Path) -> Iterator[Scene]:
    for path in sorted(directory.glob("**/*_B02_*.tif")):
        date = re.findall(r"\d{4}-\d\d-\d\d", path.name)[0]
        yield date, read_band_files(path.parent, f"*_{{band}}_{date}.tif")


def cut_chips(scenes: Iterator[Scene], max_count: int) -> Iterator[Scene]:
    """Yield up to `max_count` random chips of each scene that have no nodata and do not overlap."""
    generator = np.random.default_rng(0)
    for name, values in scenes:
        corners = list(np.ndindex(values.shape[1] // CHIP_SIZE, values.shape[2] // CHIP_SIZE))
        chips = [
            (f"{name}_{row}_{column}", values[:, row * CHIP_SIZE :, column * CHIP_SIZE :][:, :CHIP_SIZE, :CHIP_SIZE])
            for row, column in generator.permutation(corners)
        ]
        yield from [chip for chip in chips if np.isfinite(chip[1]).all()][:max_count]


def write_chip(path: Path, values: np.ndarray) -> None:
    """Write `values` with an arbitrary transform, since pretraining does not use the location."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with rasterio.open(
        path, "w", "GTiff", **shape, dtype="uint16", crs="EPSG:3857", transform=Affine.scale(10, -10)
    ) as file:
        file.write(values.round().clip(1, 2**15).astype(np.uint16))
        file.descriptions = DEFAULT_BANDS


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    for name in ("eurosat", "eurosat-list", "marida", "oscd", "rondonia", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    sources = {
        "eurosat": read_eurosat(arguments.eurosat, arguments.eurosat_list),
        "marida": cut_chips(read_marida(arguments.marida), 6),
        "oscd": cut_chips(read_oscd(arguments.oscd), 80),
        "rondonia": cut_chips(read_rondonia(arguments.rondonia), 90),
    }
    for source_name, chips in sources.items():
        for name, values in chips:
            write_chip(arguments.out / source_name / f"{name}.tif", values)


if __name__ == "__main__":
    main()
