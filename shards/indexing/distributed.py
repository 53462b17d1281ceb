"""Builds an index on all ranks of a launch."""

from contextlib import ExitStack

from accelerate import Accelerator

from bimim.runtime.distributed import run_on_all, run_with_heartbeat
from shards.index_format import IndexManifest
from shards.indexing.builder import IndexBuilder
from shards.indexing.options import IndexOptions


def build_index_on_ranks(options: IndexOptions, accelerator: Accelerator) -> IndexManifest:
    """As `build_index`, with the files divided among the ranks. Every rank calls this."""

    def start_build() -> IndexBuilder:
        builder = IndexBuilder(options)
        lock.enter_context(builder.lock_output())
        return builder

    with ExitStack() as lock:
        builder = run_with_heartbeat(accelerator, start_build)
        run_on_all(accelerator, lambda: builder.scan_files(accelerator.process_index, accelerator.num_processes))
        return run_with_heartbeat(accelerator, builder.write_index)
