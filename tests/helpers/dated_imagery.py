"""Synthetic time series, whose classes differ only in when they are green, and pairs with a changed square."""

from datetime import date

import numpy as np

from helpers.imagery import WEST, write_raster

BANDS = ["B02", "B03", "B04", "B08"]
DATES = [date(2020, month, day) for month, day in ((3, 1), (3, 20), (5, 2), (7, 9), (8, 1), (9, 30))]
CLASS_NAMES = ("early", "late")
_SPECTRA = np.array([[900, 1200, 1600, 2000], [300, 600, 350, 3600]])  # soil and vegetation


def _render_image(is_green, generator):
    values = np.moveaxis(_SPECTRA[is_green.astype(int)], -1, -3)
    return (values + generator.integers(-80, 80, values.shape)).astype(np.uint16)


def make_series(labels, seed=0):
    """Return (dates, bands, H, W). The class 0 is green in the first half of `DATES`, and 1 in the second."""
    return _render_image(np.arange(len(DATES))[:, None, None] // 3 == labels, np.random.default_rng(seed))


def write_series(directory, images, dates=DATES, **location):
    for value, image in zip(dates, images, strict=True):
        write_raster(directory / f"S2_{value}.tif", image, BANDS, **location)
    return directory


def write_chip_series(directory):
    """Six footprints a class, every other one without its last date."""
    for code, name in enumerate(CLASS_NAMES):
        for index in range(6):
            images, count = make_series(np.full((16, 16), code), index), len(DATES) - index % 2
            west = WEST + 1000 * (6 * code + index)
            write_series(directory / name / f"field_{index}", images[:count], DATES[:count], west=west)
    return directory


def write_point_table(path, labelled_count=40):
    """Forty points in groups of four, each without one of the dates. The first `labelled_count` have a label."""
    lines = [f"id,label,group,longitude,latitude,date,{','.join(BANDS)}"]
    for index in range(40):
        label = CLASS_NAMES[index % 2] if index < labelled_count else ""
        spectra, cells = make_series(np.full((1, 1), index % 2), index), [index, label, index // 4]
        for date_index in {*range(len(DATES))} - {1 + index % 5}:
            lines.append(",".join(map(str, [*cells, index, index, DATES[date_index], *spectra[date_index].ravel()])))
    path.write_text("\n".join(lines) + "\n")
    return path


def make_changed_pair(seed):
    """Return two dates (bands, 32, 32) of vegetation, and the mask of a square that is soil in the second."""
    generator, labels = np.random.default_rng(seed), np.zeros((32, 32), np.uint8)
    top, left = generator.integers(4, 16, 2)
    labels[top : top + 14, left : left + 14] = 1
    return _render_image(labels >= 0, generator), _render_image(labels == 0, generator), labels


def write_change_dataset(directory):
    for index in range(10):
        for name, values in zip(("before", "after", "labels"), make_changed_pair(index), strict=True):
            names = None if name == "labels" else BANDS
            write_raster(directory / f"{name}/site_{index}.tif", values, names, west=WEST + 1000 * index)
    return directory
