"""Check every shard of a set, or every file of an index, against its manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

from bimim.errors import require, require_positive
from bimim.options import parse
from shards.index_format import IndexManifest
from shards.storage import ShardSet
from shards.verification import find_corrupt_files, find_corrupt_shards, find_radiometric_faults


@dataclass(kw_only=True)
class VerifyOptions:
    """Reads every shard in the directory or URL SHARDS, and lists those whose size or SHA-256 is wrong. For an
    index, it lists the files that have changed or that hold a sample which cannot be decoded."""

    shards: str = ""
    workers: int = 4
    """The number of shards that are read concurrently."""

    def __post_init__(self) -> None:
        require_positive(self, "workers")


def main(arguments: Sequence[str]) -> None:
    options = parse(VerifyOptions, arguments, "verify", positional=["shards"])
    shard_set = ShardSet(options.shards)
    shards = shard_set.manifest.shards
    if isinstance(manifest := shard_set.manifest, IndexManifest):
        file_faults = find_corrupt_files(shard_set, options.workers)
        require(
            not file_faults,
            f"{len(file_faults)} of {len(shards)} shards in the index {shard_set.name} have changed or are corrupt. "
            "Copy their files again, then run the same `bimim index` command.\n  " + "\n  ".join(file_faults),
        )
        print(f"{shard_set.name}: {len(manifest.files):,} files are unchanged; {manifest.samples:,} samples decode.")
        return
    faults = find_corrupt_shards(shard_set, options.workers)
    require(
        not faults,
        f"{len(faults)} of {len(shards)} shards in {shard_set.name} are corrupt. Copy them again, or run the same "
        "`bimim shard` command, which rebuilds them.\n  " + "\n  ".join(faults.values()),
    )
    radiometric_faults = find_radiometric_faults(shard_set)
    require(
        not radiometric_faults,
        f"The shards in {shard_set.name} are intact, but an earlier release stored wrong values in them. Shard the "
        "sources again with another --out.\n  " + "\n  ".join(radiometric_faults),
    )
    print(f"{shard_set.name}: all {len(shards):,} shards are intact, with {shard_set.manifest.samples:,} chips.")
