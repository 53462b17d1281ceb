"""Shards for the pretraining studies, from the sample data. They hold no evaluation chip."""

import csv
import shutil
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from bimim.cli import dispatch_command

OTHER_SOURCES = [
    "dense/sen1floods11/S2Hand",
    "formats/bigearthnet_v1",
    "formats/ssl4eo_s12",
    "formats/nan_stack/lahinch",
]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    sample_directory, output_directory = arguments.samples, arguments.out
    train_names = {
        Path(name).stem for name in (sample_directory / "eurosat_splits/eurosat-train.txt").read_text().split()
    }

    def build_shards(name: str, sources: list[Path], *flags: str) -> None:
        dispatch_command(["shard", *map(str, sources), *flags, f"--out={output_directory / name}"])

    def copy_files(files: list[Path], directory: Path) -> list[Path]:
        directory.mkdir()
        for file in files:
            shutil.copy(file, directory)
        return [directory]

    with TemporaryDirectory() as temporary_directory, ZipFile(sample_directory / "eurosat_rgb.zip") as archive:
        scratch_directory, marida = Path(temporary_directory), sample_directory / "dense/marida"
        archive.extractall(
            scratch_directory / "rgb", [name for name in archive.namelist() if Path(name).stem in train_names]
        )
        build_shards("rgb", [scratch_directory / "rgb"])
        chips = [file for file in sample_directory.glob("eurosat_ms/*/*.tif") if file.stem in train_names]
        build_shards("eurosat", copy_files(chips, scratch_directory / "eurosat"), "--file-bands=eurosat")
        with (marida / "index.csv").open() as index:
            chips = [
                marida / "images" / f"{row['name']}.tif"
                for row in csv.DictReader(index)
                if row["suggested_split"] == "train"
            ]
        build_shards("marida", copy_files(chips, scratch_directory / "marida"), "--file-bands=marida")
        build_shards("others", [sample_directory / source for source in OTHER_SOURCES], "--bands=s2-10", "--chip=96")


if __name__ == "__main__":
    main()
