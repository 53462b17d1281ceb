"""`bimim area` on a full tile beside counting its pixels with rasterio, and the coverage of its intervals."""

import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from affine import Affine

from benchmarks.common import measure_command, print_table
from benchmarks.tile import FULL_TILE_SIZE
from finetune.area.class_map import ClassAreas
from finetune.area.estimation import compute_area_limits, compute_stratified_estimates
from finetune.area.sampling import allocate_sample

_BASELINE = "import numpy, rasterio, sys; numpy.unique(rasterio.open(sys.argv[1]).read(1), return_counts=True)"
# The worked example of Olofsson et al. 2014, whose error rates are taken as the truth.
_PIXEL_COUNTS = np.array([200_000, 150_000, 3_200_000, 6_450_000])
_POINT_COUNTS = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
_CLASS_NAMES, _FIELD_SIZE = ["deforestation", "forest gain", "stable forest", "stable non-forest"], 20


def write_map(path: Path) -> None:
    fields = np.random.default_rng(0).integers(10, size=(FULL_TILE_SIZE // _FIELD_SIZE,) * 2, dtype=np.uint8)
    profile = {"crs": "EPSG:32633", "transform": Affine(10, 0, 4e5, 0, -10, 5e6), "compress": "deflate", "tiled": True}
    with rasterio.open(path, "w", "GTiff", FULL_TILE_SIZE, FULL_TILE_SIZE, 1, dtype="uint8", **profile) as file:
        file.write(fields.repeat(_FIELD_SIZE, 0).repeat(_FIELD_SIZE, 1), 1)


def measure_coverage(sample_size: int, repeat_count: int = 1000) -> list[str]:
    """Return, for each class, the percentage of samples in which the limits, and `ci95_ha`, contain the true area."""
    fractions, generator = _POINT_COUNTS / _POINT_COUNTS.sum(1, keepdims=True), np.random.default_rng(0)
    areas = ClassAreas(Counter(dict(enumerate(_PIXEL_COUNTS))), dict(enumerate(_PIXEL_COUNTS)))
    sizes, is_covered = [*allocate_sample(areas, sample_size).values()], []
    for _ in range(repeat_count):
        counts, truth = generator.multinomial(sizes, fractions), _PIXEL_COUNTS @ fractions
        lower, upper = compute_area_limits(counts, _PIXEL_COUNTS)
        value, margin = compute_stratified_estimates(counts, _PIXEL_COUNTS).hectares
        is_covered.append([(lower <= truth) & (truth <= upper), abs(value - truth) <= margin])
    return [f"{limits:.1f} ({normal:.1f})" for limits, normal in 100 * np.mean(is_covered, 0).T]


def main() -> None:
    with TemporaryDirectory() as directory:
        write_map(Path(path := f"{directory}/map.tif"))
        command = "import bimim.cli; bimim.cli.main()", "area", path
        jobs = {
            "rasterio and numpy.unique": (_BASELINE, path),
            "bimim area": command,
            "bimim area --sample 1000": (*command, "--sample=1000", f"--out={directory}/sample.gpkg"),
        }
        rows = [[name, *measure_command(sys.executable, "-c", *job)] for name, job in jobs.items()]
        print_table(["job", "seconds", "peak MB"], rows)
    print_table(["points", *_CLASS_NAMES], [[size, *measure_coverage(size)] for size in (300, 640, 2000)])


if __name__ == "__main__":
    main()
