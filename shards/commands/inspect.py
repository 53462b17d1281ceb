"""Show what would be read from imagery, or why it cannot be read."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from rasterio.windows import Window

from bimim.bands import describe_band
from bimim.errors import UserError, format_truncated_list, require
from bimim.options import parse
from bimim.reporting.colors import convert_to_rgb, find_composites
from bimim.utils.files import check_output_path, write_atomically
from bimim.utils.iteration import create_progress_bar
from shards.format import MANIFEST_NAME, Moments
from shards.index_format import IndexManifest, parse_manifest
from shards.indexing.summary import describe_index, format_index
from shards.reading.discovery import attach_cloud_files, find_scenes
from shards.reading.mosaic_sources import merge_scenes
from shards.reading.options import SelectionOptions
from shards.reading.raster import limit_gdal_cache
from shards.reading.scene import Scene
from shards.reading.schema import infer_schema, sample_sources

_MAX_QUICK_LOOK_SIZE, _VALUES_PER_STRIP, _SOFTWARE_TAG = 1024, 16_000_000, "bimim inspect"


@dataclass(kw_only=True)
class InspectOptions(SelectionOptions):
    """Reads one scene of PATHS in full. If there are several, it reads the first and opens up to 48. For a
    directory that `bimim index` wrote, it prints the summary and the statistics."""

    paths: list[Any] = field(default_factory=list)  # from the API, also in-memory sources
    json: bool = False
    """Print the metadata as JSON."""
    picture: str | None = None
    """A PNG file to write a quicklook to."""


def main(arguments: Sequence[str]) -> None:
    options = parse(InspectOptions, arguments, "inspect", positional=["paths..."])
    metadata = inspect_imagery(options)
    print(json.dumps(metadata, indent=1) if options.json else format_metadata(metadata))


def inspect_imagery(options: InspectOptions) -> dict[str, Any]:
    """Return the metadata and statistics of the first readable scene, and the errors of the other sampled scenes."""
    if len(options.paths) == 1 and _is_index(options.paths[0]):
        return _inspect_index(options)
    sources = merge_scenes(attach_cloud_files(find_scenes(options.paths, options), options.paths), options)
    picture_path = _check_picture_path(options.picture, (file for source in sources for file in source.all_files))
    schema, readable_sources, errors = infer_schema(sources, options), [], []
    for source in sample_sources(sources):
        try:
            schema.open_scene(source).close()
            readable_sources.append(source)
        except UserError as error:
            errors.append(str(error))
    require(readable_sources, "\n".join(errors[:3]))
    with limit_gdal_cache(), schema.open_scene(sources[0] if sources[0].parts else readable_sources[0]) as scene:
        metadata, thumbnail = _measure_scene(scene)
    if picture_path:
        _write_quick_look(picture_path, thumbnail)
    return {"scenes": len(sources), **metadata, "problems": errors}


def _is_index(path: Any) -> bool:
    manifest_path = Path(path, MANIFEST_NAME).expanduser() if isinstance(path, str) else None
    with suppress(OSError, UserError):  # some providers' products have a manifest.json too
        return bool(manifest_path and isinstance(parse_manifest(manifest_path.read_bytes(), path), IndexManifest))
    return False


def _inspect_index(options: InspectOptions) -> dict[str, Any]:
    """Return an index's summary. The quicklook shows its first sample."""
    # Deferred, because the imports of remote storage would slow every other inspection.
    from shards.indexing.reader import IndexReader
    from shards.storage import ShardSet

    shard_set = ShardSet(options.paths[0])
    with closing(IndexReader(shard_set, shard_set.manifest.bands)) as reader:
        if picture_path := _check_picture_path(options.picture, []):
            ((chips, _),) = reader.draw_samples(
                reader.manifest.shards[0], np.zeros(1, int), [""], 1, skip_corrupt=False
            )
            channels = next(iter(find_composites(reader.manifest.bands).values()))
            _write_quick_look(picture_path, chips[0].decode_values()[channels])
        return describe_index(reader.manifest, shard_set.name)


def _check_picture_path(picture: str | None, input_files: Iterable[str]) -> Path | None:
    if not picture:
        return None
    path = check_output_path(picture, input_files, suffixes=[".png"], allow_directory=False, option="--picture")
    require(
        not os.path.lexists(path) or _is_quick_look(path),
        f"{path} exists and was not written by `bimim inspect`. Delete it, or choose another --picture.",
    )
    return path


def _write_quick_look(path: Path, composite: np.ndarray) -> None:
    (tags := PngInfo()).add_text("Software", _SOFTWARE_TAG)
    with write_atomically(path) as temporary_path:
        Image.fromarray(convert_to_rgb(composite)).save(temporary_path, "PNG", pnginfo=tags)


def format_metadata(metadata: dict[str, Any]) -> str:
    if "index" in metadata:
        return "\n".join([format_index(metadata), "", *_format_band_table(metadata)])
    pixel_sizes = " x ".join(dict.fromkeys(f"{metres:.3g}" for metres in metadata["pixel_sizes"] or ()))
    cloud = "no cloud layer" if metadata["cloud_fraction"] is None else f"{metadata['cloud_fraction']:.1%} cloud"
    lines = [
        metadata["source"] + (f", one of {metadata['scenes']:,} scenes" if metadata["scenes"] > 1 else ""),
        f"{metadata['width']} x {metadata['height']} px, {metadata['dtype']}, {metadata['crs'] or 'no CRS'}"
        + (f", {pixel_sizes} m a pixel" if pixel_sizes else ""),
        f"scale {metadata['scale']:g}, offset {metadata['offset']:g} (from: {metadata['offset_from']}), "
        f"processing level {metadata['level'] or 'unknown'}",
        f"{metadata['valid_fraction']:.1%} valid in all bands, {cloud}\n",
        *_format_band_table(metadata),
    ]
    if metadata["other_bands"]:
        lines.append(f"Read only if --bands names them: {format_truncated_list(metadata['other_bands'], 13)}")
    if metadata["problems"]:
        lines += ["", "Scenes that would not be read with this one:", *metadata["problems"][:5]]
    return "\n".join(lines)


def _format_band_table(metadata: dict[str, Any]) -> list[str]:
    lines = [f"{'band':<24}{'mean':>10}{'std':>11}  units"]
    for band, units in zip(metadata["bands"], metadata["units"], strict=True):
        mean, std = ("-" if metadata[name][band] is None else f"{metadata[name][band]:.5g}" for name in ("mean", "std"))
        lines.append(f"{band:<10}{describe_band(band).role:<14}{mean:>10}{std:>11}  {units or '-'}")
    return lines


def _is_quick_look(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _SOFTWARE_TAG
    return False


def _measure_scene(scene: Scene) -> tuple[dict[str, Any], np.ndarray]:
    """Read `scene` in strips, and return its metadata and a subsampled composite (3, H, W)."""
    grid, encoding, calibration = scene.grid, scene.encoding, scene.calibrations[0]
    stride, pixel_count = -(-max(grid.height, grid.width) // _MAX_QUICK_LOOK_SIZE), grid.height * grid.width
    channels = next(iter(find_composites(scene.bands).values()))
    strip_height = max(_VALUES_PER_STRIP // (len(scene.bands) * grid.width), 1)
    strip_moments, strips, valid_count, cloud_counts = [], [], 0, []
    for top in create_progress_bar("Reading", iterable=range(0, grid.height, strip_height), delay=2, leave=False):
        window = Window(0, top, grid.width, min(strip_height, grid.height - top))
        raw_values, is_cloudy = scene.read_raw_values(window), scene.read_cloud_mask(window)
        is_valid = encoding.compute_valid_mask(raw_values)
        strip_moments.append(Moments.measure_chip(raw_values, is_valid, encoding))
        valid_count += int(np.count_nonzero(is_valid.all(0)))
        cloud_counts += [] if is_cloudy is None else [np.count_nonzero(is_cloudy)]
        strips.append(encoding.decode_values(raw_values[:, -top % stride :: stride, ::stride])[channels])
    moments = Moments.merge_moments(strip_moments, len(scene.bands))
    metadata = {
        "source": scene.name,
        "bands": scene.bands,
        "other_bands": [band for band in scene.available_bands if band not in scene.bands],
        "units": scene.units,
        "height": grid.height,
        "width": grid.width,
        "dtype": encoding.dtype.name,
        "crs": grid.crs_name,
        "pixel_size": grid.pixel_size,
        "pixel_sizes": grid.pixel_sizes,
        "level": scene.level,
        "scale": calibration.scale,
        "offset": calibration.offset,
        "offset_from": calibration.origin,
        "valid_fraction": valid_count / pixel_count,
        "cloud_fraction": sum(cloud_counts) / pixel_count if cloud_counts else None,
    }
    for name, values in (("mean", moments.mean), ("std", moments.std)):
        entries = zip(scene.bands, values, moments.count, strict=True)
        metadata[name] = {band: float(value) if count else None for band, value, count in entries}
    return metadata, np.concatenate(strips, 1)
