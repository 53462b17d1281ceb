"""Index tars, zipped Zarr or Parquet for pretraining in place."""

import logging
import os
from collections.abc import Sequence

from bimim.cli import run_as_program
from bimim.options import parse
from bimim.utils.http import redact_url
from shards.index_format import IndexManifest
from shards.indexing.builder import build_index
from shards.indexing.options import IndexOptions
from shards.indexing.summary import describe_index, format_index

log = logging.getLogger("bimim.shards")


def main(arguments: Sequence[str]) -> None:
    options = parse(IndexOptions, arguments, "index", positional=["sources..."])
    manifest = index_sources(options)
    if int(os.environ.get("RANK", 0)) == 0:
        print(format_index(describe_index(manifest, str(options.out))))


def index_sources(options: IndexOptions) -> IndexManifest:
    """Build the index: on all ranks under a launcher, and otherwise in this process."""
    if any(redact_url(source) != source for source in options.sources):
        log.warning("An index stores no password or query. If the URLs need theirs, give them to --data directly.")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return build_index(options)
    from bimim.runtime.distributed import initialize_distributed
    from bimim.runtime.options import ComputeOptions
    from shards.indexing.distributed import build_index_on_ranks

    with initialize_distributed(ComputeOptions()) as accelerator:
        return build_index_on_ranks(options, accelerator)


if __name__ == "__main__":
    run_as_program(main)
