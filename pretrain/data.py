"""Resolves --data into shard sets and indexes. Files that have no index get one in the run directory."""

import logging
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from accelerate import Accelerator

from bimim.errors import UserError, require
from bimim.runtime.distributed import run_on_main, run_with_heartbeat
from bimim.training.run_directory import RunDirectory
from bimim.utils.files import lock_directory
from bimim.utils.http import redact_url
from pretrain.options import PretrainOptions
from shards.indexing.builder import export_settings
from shards.indexing.discovery import expand_pattern, is_file_pattern, is_radar_requested, list_data_files
from shards.indexing.distributed import build_index_on_ranks
from shards.indexing.files import FileStore
from shards.indexing.options import IndexOptions
from shards.indexing.summary import describe_index, format_index
from shards.storage import MissingManifestError, ShardSet

log = logging.getLogger("bimim.pretrain")


class ResolvedData(NamedTuple):
    locations: list[str]  # of manifests
    signed_urls: list[str]  # the indexed URLs whose passwords or queries the index does not store


def resolve_data(options: PretrainOptions, run: RunDirectory, accelerator: Accelerator) -> ResolvedData:
    """Every rank calls this. A resumed run keeps its index, so that a file which has changed is rejected."""
    locations, sources = run_with_heartbeat(accelerator, lambda: _partition_locations(options))
    if not sources:
        require(not options.file_bands, "--file-bands applies only to tars without an index. Leave it out.")
        return ResolvedData(locations, [])
    bands = options.bands if is_radar_requested(options.bands) else None  # only to select that modality too
    index_options = IndexOptions(sources=sources, out=str(run.index), bands=bands, file_bands=options.file_bands)

    def lock_run() -> None:
        run.check_is_run_or_empty()
        lock.enter_context(lock_directory(run.path))

    if not run_on_main(accelerator, lambda: _has_index(run, index_options)):
        with ExitStack() as lock:
            run_on_main(accelerator, lock_run)
            manifest = build_index_on_ranks(index_options, accelerator)
        log.info(format_index(describe_index(manifest, str(run.index))))
    signed_urls = [url for source in sources if redact_url(source) != source for url in expand_pattern(source)]
    return ResolvedData([*locations, str(run.index)], signed_urls)


def _partition_locations(options: PretrainOptions) -> tuple[list[str], list[str]]:
    """Return the locations that have a manifest, and those that hold files to index."""
    locations, sources = [], []
    for pattern in options.locations:
        if is_file_pattern(pattern):
            sources.append(pattern)
            continue
        for location in expand_pattern(pattern):
            try:
                ShardSet(location, options.stream.retries)
                locations.append(location)
            except MissingManifestError:
                with closing(FileStore(options.stream.retries)) as store:
                    if not list_data_files(location, store):
                        raise
                sources.append(location)
    return locations, sources


def _has_index(run: RunDirectory, options: IndexOptions) -> bool:
    with suppress(UserError):
        stored, settings = ShardSet(str(run.index)).manifest.settings, export_settings(options)
        return run.identity.is_file() and all(stored.get(name) == settings[name] for name in ("sources", "file_bands"))
    return False
