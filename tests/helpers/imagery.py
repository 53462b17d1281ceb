"""Small synthetic imagery. Each band has a distinct value in `BAND_VALUES` that identifies it."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from rasterio.transform import from_origin
from rasterio.warp import transform
from webdataset.tariterators import group_by_keys, tar_file_expander

from bimim.bands import DEFAULT_BANDS, PRESETS

BAND_VALUES = {band: 300 + 200 * index for index, band in enumerate(PRESETS["s2-l1c"])}
BAND_RESOLUTIONS = {
    band: 10 if band in ("B02", "B03", "B04", "B08") else 20 if band in DEFAULT_BANDS else 60 for band in BAND_VALUES
}
WEST, NORTH = 500_000, 5_000_000


def write_raster(path, values, names=None, metres=10, west=WEST, north=NORTH, **profile):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    values = values[None] if values.ndim == 2 else values
    location = {"driver": "GTiff", "crs": "EPSG:32633", "transform": from_origin(west, north, metres, metres)}
    count, height, width = values.shape
    with rasterio.open(
        path, "w", count=count, height=height, width=width, dtype=values.dtype, **location | profile
    ) as file:
        file.write(values)
        if names:
            file.descriptions = names
    return path


def make_constant_image(bands=DEFAULT_BANDS, height=32, width=None):
    return np.stack([np.full((height, width or height), BAND_VALUES[band], np.uint16) for band in bands])


def make_textured_image(index, bands=DEFAULT_BANDS, height=32, width=None):
    """Return `BAND_VALUES` plus a sinusoidal texture. The first pixel is the band's value plus `index`."""
    rows, columns = np.mgrid[:height, : width or height]
    waves = 100 * np.sin(rows / (3 + index % 5)) * np.sin(columns / (3 + index % 7)) + index
    return (make_constant_image(bands, height, width) + waves).astype(np.uint16)


def write_chips(directory, count, first_index=0):
    for index in range(first_index, first_index + count):
        write_raster(directory / f"chip_{index}.tif", make_textured_image(index), DEFAULT_BANDS)
    return directory


def write_band_files(directory, pattern="{band}.tif", bands=tuple(BAND_VALUES), size=60, added_offset=0):
    """Write one file per band at its native resolution. The second 60 m cell of the top row is 500 higher."""
    for band in bands:
        step = BAND_RESOLUTIONS[band] // 10
        values = make_constant_image([band], size)[0] + added_offset
        values[:6, 6:12] += 500
        name = pattern.format(band=band, short=band.replace("B0", "B"), metres=BAND_RESOLUTIONS[band])
        write_raster(directory / name, values[::step, ::step], metres=BAND_RESOLUTIONS[band])
    return directory


def write_safe_product(directory, baseline="05.00", offset=-1000, added_offset=1000, acquisition_date="20190101"):
    product = (
        directory
        / f"S2A_MSIL2A_{acquisition_date}T100000_N{baseline.replace('.', '')}_R022_T33UUP_20230101T000000.SAFE"
    )
    pattern = f"GRANULE/L2A_T33UUP/IMG_DATA/R{{metres}}m/T33UUP_{acquisition_date}T100000_{{band}}_{{metres}}m.tif"
    write_band_files(product, pattern, PRESETS["s2-l2a"], added_offset=added_offset)
    write_band_files(product, "GRANULE/L2A_T33UUP/QI_DATA/MSK_DETFOO_{band}.tif", ["B02", "B03"])
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{index}">{offset}</BOA_ADD_OFFSET>' for index in range(13))
    (product / "MTD_MSIL2A.xml").write_text(
        f"<Product><BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{offsets * bool(offset)}</Product>"
    )
    return product


def read_json(path):
    return json.loads(Path(path).read_text())


def read_shards(directory):
    """Return every (array, metadata) sample of a shard set, read with webdataset alone."""
    samples = []
    for path in sorted(Path(directory).glob("*.tar")):
        with path.open("rb") as file:
            for sample in group_by_keys(tar_file_expander([{"url": str(path), "stream": file}])):
                samples.append((np.load(io.BytesIO(sample["npy"]), allow_pickle=False), json.loads(sample["json"])))
    return samples


def snapshot_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)


def get_chip_indices(batch):
    """Return the `write_chips` index of each chip in `batch`."""
    return [int(value) - BAND_VALUES["B02"] for value in batch.groups[0].raw[:, 0, 0, 0].numpy()]


def make_class_image(codes, index=0, bands=DEFAULT_BANDS):
    """Return an image (bands, H, W) with a distinct spectrum for each value of `codes` (H, W)."""
    modulation = np.cos(np.arange(len(bands))[:, None, None] * (1 + np.asarray(codes, float) % 7) / 2)
    return (make_textured_image(index, bands, *np.shape(codes)) + 150 * (1 + modulation)).astype(np.uint16)


def write_class_directories(directory, names=("Forest", "River", "Town"), count=8, bands=DEFAULT_BANDS):
    for code, name in enumerate(names):
        for index in range(count):
            location = {"west": WEST + 1000 * index, "north": NORTH + 1000 * code}
            write_raster(
                directory / name / f"chip_{code}_{index}.tif",
                make_class_image(np.full((32, 32), code), index, bands),
                bands,
                **location,
            )
    return directory


def make_stripe_labels(index=0, height=32, width=48, codes=(3, 11, 40)):
    """Return three vertical stripes of `codes`, with a corner block that makes flips and transposes detectable."""
    labels = np.roll(np.repeat(codes, width // 3 + 1)[:width], 5 * index)[None].repeat(height, 0)
    labels[: height // 4, : width // 2] = codes[0]
    return labels.astype(np.uint8)


def write_segmentation_dataset(directory, count=10, encode_labels=lambda labels: labels, **profile):
    for index in range(count):
        write_raster(
            directory / f"images/{index}.tif",
            make_class_image(make_stripe_labels(index), index),
            DEFAULT_BANDS,
            west=WEST + 1000 * index,
        )
        write_raster(
            directory / f"labels/{index}.tif",
            encode_labels(make_stripe_labels(index)),
            west=WEST + 1000 * index,
            **profile,
        )
    return directory


def make_class_cube(labels, bands=40, noise=20):
    """Return (H, W, bands) with a distinct spectrum for each code, on a slope that identifies the bands."""
    spectra = 2000 + 10 * np.arange(bands) + 300 * np.cos(np.arange(bands) * labels[..., None].astype(float) / 50)
    return (spectra + np.random.default_rng(0).normal(0, noise, spectra.shape)).astype(np.uint16)


def make_radar_image(labels):
    """Return VV and VH in dB, (2, H, W)."""
    return np.stack([-5 - labels / 4, -12 - labels / 5]).astype(np.float32)


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read()


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_area(path, *polygons, crs="EPSG:32633"):
    """Write `polygons`, whose coordinates are pixels of `write_raster`'s default grid, in `crs`."""

    def locate_pixels(points):
        return np.transpose(transform("EPSG:32633", crs, WEST + 10 * points[:, 0], NORTH - 10 * points[:, 1]))

    shapes = shapely.transform(polygons, locate_pixels)
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], geometry_type="Polygon", crs=crs)
    return path


def write_shapes(path, crs, shift=0):
    boxes = [shapely.box(WEST + left, NORTH - 1100, WEST + left + 300, NORTH - 400) for left in (100, 600, 1100)]
    shapes = boxes + [shapely.Point(WEST + 15, NORTH - 15)] * (path.suffix != ".shp")
    shapes = shapely.transform(shapes, lambda points: np.transpose(transform("EPSG:32633", crs, *(points + shift).T)))
    fields = [
        np.array([3, 11, 40, 3][: len(shapes)]),
        np.array(["water", "crop", "town", "water"][: len(shapes)], object),
    ]
    geometry_type = "Polygon" if path.suffix == ".shp" else "Unknown"
    pyogrio.raw.write(path, shapely.to_wkb(shapes), fields, ["Class_ID", "Name"], geometry_type=geometry_type, crs=crs)
    return path
