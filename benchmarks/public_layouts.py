"""Writes images in the layouts of the public pretraining sets, for benchmarks and tests."""

import io
import json
import math
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

Members = Iterable[tuple[str, bytes]]
_ENCODERS: dict[str, Callable[[np.ndarray], bytes]] = {
    "zstd": lambda chunk: imagecodecs.zstd_encode(chunk.tobytes()),
    "zlib": lambda chunk: imagecodecs.zlib_encode(chunk.tobytes()),
    "none": np.ndarray.tobytes,
}


def write_tar(path: Path, members: Members, tar_format: int = tarfile.USTAR_FORMAT) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tar_format) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
            archive.members.clear()
    return path


def encode_with(save: Callable[..., object], *arguments: Any, **options: Any) -> bytes:
    """Return what `save(file, ...)` writes, such as `np.save`."""
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def encode_tensor(value: Any, **options: Any) -> bytes:
    import torch

    value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    return encode_with(lambda stream: torch.save(value, stream, **options))


def encode_geotiff(values: np.ndarray, labels: Sequence[str] = (), metres: float = 10, **profile: Any) -> bytes:
    from rasterio.io import MemoryFile
    from rasterio.transform import from_origin

    (count, height, width), transform = values.shape, from_origin(500_000, 5_000_000, metres, metres)
    tags = {name: profile.pop(name) for name in ("scales", "offsets") if name in profile}
    size = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    with MemoryFile() as file:
        with file.open(driver="GTiff", crs="EPSG:32633", transform=transform, **size, **profile) as dataset:
            dataset.write(values)
            for name, value in (tags | ({"descriptions": labels} if labels else {})).items():
                setattr(dataset, name, value)
        return file.read()


def encode_zarr(
    arrays: Mapping[str, tuple[Sequence[str], np.ndarray]],
    chunk_sizes: Mapping[str, int],
    codec: str = "blosc-lz4",
    block_size: int = 0,
    zip_method: int = zipfile.ZIP_STORED,
) -> bytes:
    """Return a zipped Zarr 2 store as xarray writes it. `arrays` have their axes' names, which `chunk_sizes` use."""
    codec_id, _, blosc_codec = codec.partition("-")
    compressor: Any = {"id": codec_id} | ({"cname": blosc_codec, "clevel": 5, "shuffle": 1} if blosc_codec else {})
    metadata: dict[str, Any] = {".zgroup": {"zarr_format": 2}, ".zattrs": {}}

    def encode_chunk(chunk: np.ndarray) -> bytes:
        if not blosc_codec:
            return _ENCODERS[codec](chunk)
        settings = {"compressor": blosc_codec, "shuffle": 1, "blocksize": block_size}
        elements = chunk.reshape(-1).view(f"u{math.gcd(chunk.itemsize, 8)}")  # their size is the unit of the shuffle
        return imagecodecs.blosc_encode(elements, 5, **settings)

    with zipfile.ZipFile(stream := io.BytesIO(), "w", zip_method) as archive:
        for name, (axes, values) in arrays.items():
            chunks = [min(chunk_sizes.get(axis, size), size) for axis, size in zip(axes, values.shape, strict=True)]
            metadata[f"{name}/.zattrs"] = {"_ARRAY_DIMENSIONS": [*axes]}
            metadata[f"{name}/.zarray"] = {
                "zarr_format": 2, "shape": values.shape, "chunks": chunks, "dtype": values.dtype.str, "order": "C",
                "compressor": None if codec == "none" else compressor, "fill_value": None, "filters": None,
            }  # fmt: skip
            for index in product(*(range(-(-size // step)) for size, step in zip(values.shape, chunks, strict=True))):
                block = values[
                    (*(slice(at * step, (at + 1) * step) for at, step in zip(index, chunks, strict=True)), ...)
                ]
                chunk = np.zeros(chunks, values.dtype)
                chunk[tuple(map(slice, block.shape))] = block
                archive.writestr(f"{name}/{'.'.join(map(str, index)) or 0}", encode_chunk(chunk))
        for name, content in (metadata | {".zmetadata": {"zarr_consolidated_format": 1, "metadata": metadata}}).items():
            archive.writestr(name, json.dumps(content, indent=4))
    return stream.getvalue()


def encode_ssl4eo_store(
    values: np.ndarray, bands: Sequence[str], cloud_codes: np.ndarray | None = None, date_chunk: int = 1, **options: Any
) -> bytes:
    """Return a store of SSL4EO-S12 v1.1 or TerraMesh. `values` is ([samples,] dates, bands, height, width)."""
    axes, sample_shape = ("sample", "time", "band", "y", "x")[-values.ndim :], values.shape[:-4]
    arrays = {
        "band": (["band"], np.array(bands)),
        "bands": (axes, values),
        **{name: ([name], np.arange(values.shape[axes.index(name)])) for name in ("time", "y", "x")},
        **{name: (axes[:-4], np.ones(sample_shape)) for name in ("center_lat", "center_lon", "crs")},
    }
    if cloud_codes is not None:
        arrays["cloud_mask"] = ([axis for axis in axes if axis != "band"], cloud_codes.astype(np.uint8))
    return encode_zarr(arrays, {"time": date_chunk}, **options)


def list_copernicus_members(cell: str, patches: Mapping[str, tuple[Sequence[int], np.ndarray]]) -> Members:
    """Yield the members of a grid cell. `patches` has patch ids and values (patches, dates, ...) by modality."""
    names = {
        modality: [
            [[f"{cell}_0.0_0.0/{patch}_0.0_0.0/2021010{date}"] for date in range(values.shape[1])] for patch in ids
        ]
        for modality, (ids, values) in patches.items()
    }
    yield f"{cell}.json", json.dumps(names).encode()
    yield from ((f"{cell}.{modality}.pth", encode_tensor(values)) for modality, (_, values) in patches.items())


def write_major_tom(path: Path, samples: Iterable[tuple[str, Mapping[str, np.ndarray]]], **profile: Any) -> Path:
    """Write a row group for each (baseline such as N0400, layers by name). A layer's size gives its resolution."""
    import pyarrow
    import pyarrow.parquet

    rows = []
    for index, (baseline, layers) in enumerate(samples):
        size = max(len(layer) for layer in layers.values())
        product_id = f"S2A_MSIL2A_20220706T085611_{baseline}_R007_T33NZA_20220706T153419"
        rows.append({"product_id": product_id, "grid_cell": f"{path.stem}U_{index}R", "thumbnail": b"PNG"})
        for name, layer in layers.items():
            rows[-1][name] = encode_geotiff(layer[None], metres=10 * size / len(layer), compress="deflate", **profile)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=1)
    return path
