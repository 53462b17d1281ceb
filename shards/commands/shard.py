"""Cut imagery into chips and pack them into shards for pretraining."""

from collections.abc import Sequence

from bimim.errors import format_count, format_truncated_list
from bimim.options import parse
from shards.builder import build_shards
from shards.chipping import ShardOptions
from shards.format import Manifest

_CHIP_COUNT_THRESHOLD = 300  # below this, a smaller --chip is suggested
_EXCLUSION_REASONS = {
    "chips_without_enough_data": "chips with too few valid pixels (--min-valid)",
    "chips_under_cloud": "chips under cloud or its shadow (--max-cloud)",
    "scenes_of_another_sensor": "scenes of another sensor (choose them with --bands)",
    "other_layers": "quality, preview or label layers, and coarser copies of bands",
}


def main(arguments: Sequence[str]) -> None:
    options = parse(ShardOptions, arguments, "shard", positional=["sources..."])
    print(format_manifest(build_shards(options), options))


def format_manifest(manifest: Manifest, options: ShardOptions) -> str:
    """Summarise a build: its size, bands and offsets, and what was excluded."""
    counts, megabytes = manifest.counts, sum(shard.size for shard in manifest.shards) / 1e6
    lines = [
        f"{options.out}: {format_count(manifest.samples, 'chip')} from {format_count(counts['scenes_read'], 'scene')} "
        f"in {format_count(len(manifest.shards), 'shard')} ({megabytes:,.1f} MB)",
        f"Bands: {format_truncated_list(manifest.bands, 20)} ({', '.join(dict.fromkeys(manifest.units))})",
    ]
    if manifest.date_count:
        lines.append(f"Time series of up to {manifest.date_count} dates")
    if manifest.levels:
        lines.append(f"Processing level: {', '.join(manifest.levels)}")
    for entry in manifest.offsets:
        if entry["from"] != "none":
            lines.append(f"Offset {entry['offset']:g} for {format_count(entry['scenes'], 'scene')}: {entry['from']}")
    lines += [f"Left out, {reason}: {counts[key]:,}" for key, reason in _EXCLUSION_REASONS.items() if counts[key]]
    small_chip_count = max(manifest.valid_pixels) // 64**2
    if options.chip is None and not manifest.date_count and manifest.samples < _CHIP_COUNT_THRESHOLD < small_chip_count:
        lines.append(f"That is few chips to pretrain on. --chip 64 would cut about {small_chip_count:,}.")
    if manifest.skipped:
        lines.append(f"Skipped {format_count(len(manifest.skipped), 'scene')}; manifest.json lists them all:")
    return "\n".join([*lines, *(f"  {entry['reason']}" for entry in manifest.skipped[:10])])
