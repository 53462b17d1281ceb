"""Builds an index. The scan of each file is stored, so that a later call repeats only those of new or changed files."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from bimim.errors import require
from bimim.utils import files
from bimim.utils.http import redact_url
from bimim.utils.iteration import create_progress_bar
from shards.format import MANIFEST_NAME
from shards.index_format import INDEX_FORMAT_VERSION, IndexedFile, IndexedShard, IndexManifest, parse_manifest
from shards.indexing.discovery import get_file_name
from shards.indexing.files import FileStore, SourceFile
from shards.indexing.members import PARQUET
from shards.indexing.options import IndexOptions
from shards.indexing.plan import IndexPlan, Modality, plan_index
from shards.indexing.scanning import Scan, has_duplicates, hash_key, match_keys, scan_file
from shards.indexing.statistics import measure_statistics

log = logging.getLogger("bimim.shards")
_SCAN_DIRECTORY = "scans"


def build_index(options: IndexOptions) -> IndexManifest:
    """Build, resume or update the index in `options.out`, and return its manifest."""
    builder = IndexBuilder(options)
    with builder.lock_output():
        builder.scan_files()
        return builder.write_index()


def export_settings(options: IndexOptions) -> dict[str, Any]:
    """Return the options that determine an index, as its manifest stores them."""
    settings = {name: value for name, value in asdict(options).items() if name not in ("out", "workers")}
    return settings | {
        "sources": [*map(redact_url, options.sources)],
        "extra": options.extra and redact_url(options.extra),
    }


class IndexBuilder:
    """The stages of `build_index`. It can be pickled, so that other ranks share the scanning."""

    def __init__(self, options: IndexOptions) -> None:
        require(options.out, "Give an output directory for the index with --out.")
        self.options, self.directory = options, files.check_output_path(str(options.out))
        self._check_output_directory()
        self.plan: IndexPlan = plan_index(options)

    @contextmanager
    def lock_output(self) -> Iterator[None]:
        with files.lock_directory(self.directory):
            (self.directory / _SCAN_DIRECTORY).mkdir(exist_ok=True)
            files.remove_stale_temporaries(self.directory / _SCAN_DIRECTORY)
            yield
        files.remove_path(self.directory / files.LOCK_FILE)

    def scan_files(self, rank: int = 0, rank_count: int = 1) -> None:
        """Scan those of this rank's files that have no stored scan."""
        jobs = [(modality, file) for modality in self.plan.modalities for file in modality.files][rank::rank_count]
        pending_jobs = [job for job in jobs if not self._get_scan_path(*job).exists()]
        progress = {"total": len(jobs), "initial": len(jobs) - len(pending_jobs), "disable": rank > 0}
        with ThreadPoolExecutor(self.options.workers) as pool, self._open_store() as store:
            results = pool.map(lambda job: self._load_scan(job[0], job[1], store).incomplete_count, pending_jobs)
            for _ in create_progress_bar("Indexing", iterable=results, unit="file", **progress):
                pass

    def write_index(self) -> IndexManifest:
        """Join the scans into the sample table, measure the statistics, and write the manifest."""
        plan, shards, counts, digest = self.plan, list[IndexedShard](), Counter[str](), xxh3_64()
        with self._open_store() as store, files.create_temporary_directory(self.directory) as directory:
            with (table_path := directory / "table").open("wb") as table_file:
                for file_index, rows in self._join_scans(store, counts):
                    file, content = plan.modalities[0].files[file_index], rows.tobytes()
                    shard = IndexedShard(
                        get_file_name(file.url), file_index, len(rows), table_file.tell(), xxh3_64_hexdigest(content)
                    )
                    shards.append(shard)
                    digest.update(content)
                    table_file.write(content)
            require(
                shards,
                f"No sample of {plan.files[0].url} or the other sources has all the members to index. Joined "
                "modalities must have the same keys. Check the sources and --modalities.",
            )
            sample_count = sum(shard.samples for shard in shards)
            statistics = measure_statistics(plan, self.options, store, table_path, sample_count)
            statistics["counts"]["incomplete_samples"] = counts["incomplete_samples"]
            manifest = IndexManifest(
                **statistics,
                samples=sample_count,
                settings=export_settings(self.options),
                shards=shards,
                files=plan.files,
                table=f"samples-{digest.hexdigest()}.bin",
            )
            with files.write_atomically(self.directory / manifest.table) as temporary_path:
                table_path.rename(temporary_path)
        manifest.write_file(self.directory)
        self._remove_unused_files(manifest)
        return manifest

    def _check_output_directory(self) -> None:
        if (path := self.directory / MANIFEST_NAME).is_file():
            is_index = isinstance(parse_manifest(path.read_bytes(), path), IndexManifest)
            require(is_index, f"{self.directory} holds shards that `bimim shard` wrote. Choose another --out.")
            return
        for entry in files.list_directory(self.directory):
            is_scan_directory = entry.name == _SCAN_DIRECTORY and all(
                path.match("scan-*.npz") for path in files.list_directory(entry)
            )
            require(
                is_scan_directory or entry.match("samples-*.bin"),
                f"{self.directory} is not empty and holds no index. Choose another --out.",
            )

    def _open_store(self) -> closing[FileStore]:
        return closing(FileStore(signed_urls=self.plan.urls))

    def _get_scan_path(self, modality: Modality, file: IndexedFile) -> Path:
        layout, is_joined = modality.layout, len(self.plan.modalities) > 1
        arrays = [(part.array, part.band_axis) for part in layout.sample_format.parts] * layout.has_sample_axis
        identity = [INDEX_FORMAT_VERSION, asdict(file), layout.suffixes, arrays, self.options.checksums]
        identity.append(is_joined and layout.suffixes == [PARQUET])
        return self.directory / _SCAN_DIRECTORY / f"scan-{xxh3_64_hexdigest(json.dumps(identity).encode())}.npz"

    def _load_scan(self, modality: Modality, file: IndexedFile, store: FileStore) -> Scan:
        """Return the stored scan of `file`. A missing or corrupt one is made and stored."""
        path = self._get_scan_path(modality, file)
        with suppress(FileNotFoundError, BadZipFile, EOFError, ValueError, KeyError), np.load(path) as stored:
            return Scan(stored["keys"], stored["members"], int(stored["incomplete_count"]))
        is_joined = len(self.plan.modalities) > 1
        scan = scan_file(SourceFile(store, file), modality.layout, self.options.checksums, with_keys=is_joined)
        with files.write_atomically(path, durable=False) as temporary_path:
            np.savez(temporary_path, **scan._asdict())
        return scan

    def _iterate_scans(self, modality: Modality, store: FileStore) -> Iterator[Scan]:
        first_index = self.plan.files.index(modality.files[0])
        for file_index, file in enumerate(modality.files, first_index):
            scan = self._load_scan(modality, file, store)
            scan.members["file"] = file_index
            yield scan

    def _join_scans(self, store: FileStore, counts: Counter[str]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the table rows of each file of the first modality that has complete samples."""
        primary, *others = self.plan.modalities
        joined_members = [self._match_modality(other, store) for other in others]
        start = 0
        for file_index, scan in enumerate(self._iterate_scans(primary, store)):
            blocks, is_complete = [scan.members], np.ones(len(scan.keys), bool)
            for members, indices in joined_members:
                indices = indices[start : start + len(scan.keys)]
                blocks.append(members[indices])
                is_complete &= indices >= 0
            start += len(scan.keys)
            counts["incomplete_samples"] += scan.incomplete_count + int(np.count_nonzero(~is_complete))
            if is_complete.any():
                yield file_index, np.concatenate(blocks, 1)[is_complete]

    def _match_modality(self, other: Modality, store: FileStore) -> tuple[np.ndarray, np.ndarray]:
        """Return the members of `other`, and the row of them for each sample of the first modality, or -1.

        Unique keys match in any file. Keys that restart in each file match between files of the same name.
        """
        modalities, scans = (self.plan.modalities[0], other), [*self._iterate_scans(other, store)]
        require(
            any(len(scan.keys) for scan in scans), f"{other.files[0].url} and its directory hold no complete sample."
        )
        file_keys = [[scan.keys for scan in self._iterate_scans(modalities[0], store)], [scan.keys for scan in scans]]
        keys = [*map(np.concatenate, file_keys)]
        # SSL4EO-S12 has each key in both S1GRD and S1RTC. The first one is used.
        checked_count = 1 if other.layout.known_set else 2
        if any(map(has_duplicates, keys[:checked_count])):
            keys = [
                np.concatenate(
                    [
                        values ^ np.uint64(hash_key(get_file_name(file.url)))
                        for values, file in zip(lists, modality.files, strict=True)
                    ]
                )
                for lists, modality in zip(file_keys, modalities, strict=True)
            ]
            require(
                not any(map(has_duplicates, keys[:checked_count])),
                f"Keys repeat within files named like {get_file_name(other.files[0].url)}, so the modalities cannot be "
                "joined. Index each split or directory separately.",
            )
        return np.concatenate([scan.members for scan in scans]), match_keys(*keys)

    def _remove_unused_files(self, manifest: IndexManifest) -> None:
        used_paths = {
            self._get_scan_path(modality, file) for modality in self.plan.modalities for file in modality.files
        }
        used_paths.add(self.directory / manifest.table)
        for path in {
            *self.directory.glob("samples-*.bin"),
            *self.directory.glob(f"{_SCAN_DIRECTORY}/scan-*.npz"),
        } - used_paths:
            path.unlink()
