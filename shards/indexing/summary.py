"""The description of an index that `bimim index` and `bimim inspect` print."""

from typing import Any

from bimim.errors import format_count, format_truncated_list
from shards.index_format import IndexManifest, compute_window_size


def describe_index(manifest: IndexManifest, name: str) -> dict[str, Any]:
    """Return the summary as JSON values."""
    date_count, height, width = manifest.image_shape
    window_size = compute_window_size(height, width, manifest.settings["chip"])
    return {
        "index": name,
        "layout": manifest.layout,
        "sources": manifest.settings["sources"],
        "files": len(manifest.files),
        "bytes": sum(file.size for file in manifest.files),
        "samples": manifest.samples,
        "dates": date_count,
        "height": height,
        "width": width,
        "window": window_size if window_size < max(height, width) else None,
        "pixel_size": manifest.pixel_size,
        "level": manifest.radiometry.level,
        "has_cloud_mask": manifest.sample_format.cloud_mask is not None,
        "bands": manifest.bands,
        "units": manifest.units,
        "mean": dict(zip(manifest.bands, manifest.mean, strict=True)),
        "std": dict(zip(manifest.bands, manifest.std, strict=True)),
        "offsets": manifest.offsets,
        **manifest.counts,
        "problems": [entry["reason"] for entry in manifest.skipped],
    }


def format_index(summary: dict[str, Any]) -> str:
    details = [
        f"{format_count(summary['dates'], 'date')} of {summary['width']} x {summary['height']} px",
        summary["window"] and f"read in random windows of {summary['window']} px",
        summary["pixel_size"] and f"{summary['pixel_size']:g} m a pixel",
        summary["level"],
        "with a cloud mask" if summary["has_cloud_mask"] else "no cloud mask",
    ]
    lines = [
        f"{summary['index']}: {format_count(summary['samples'], 'sample')} in {format_count(summary['files'], 'file')} "
        f"({summary['bytes'] / 1e9:,.2f} GB) of {summary['layout'] or format_truncated_list(summary['sources'], 2)}",
        f"Each sample: {', '.join(filter(None, details))}",
        f"Bands: {format_truncated_list(summary['bands'], 20)} ({', '.join(dict.fromkeys(summary['units']))})",
        f"Statistics from {format_count(summary['sampled'], 'sample')}",
    ]
    if filtered_count := summary["sampled_filtered"]:
        lines[-1] += f", of which {filtered_count} would be replaced for cloud or nodata (--max-cloud, --min-valid)"
    for entry in summary["offsets"]:
        if entry["offset"] or entry["from"] != "none":
            origin = "the files' tags" if entry["from"] == "none" else entry["from"]
            lines.append(f"Offset {entry['offset'] + 0:g} for {entry['sampled']} of them: {origin}")
    if summary["incomplete_samples"]:
        lines.append(f"Left out, samples that lack a member or a modality: {summary['incomplete_samples']:,}")
    if summary["problems"]:
        lines += ["Corrupt samples, which stop training without --stream.skip-damaged:", *summary["problems"][:5]]
    return "\n".join(lines)
