"""Builds a shard set in rounds.

Each round cuts some scenes into temporary chip files and packs those into shards. This bounds the temporary disk space,
and finished rounds survive an interruption.
"""

import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, fields, replace
from math import ceil
from pathlib import Path
from time import time
from typing import Any

import numpy as np
from joblib import cpu_count
from xxhash import xxh3_64_intdigest

from bimim.errors import UserError, format_flag, format_truncated_list, require
from bimim.models.config import describe_pixel_sizes, merge_levels
from bimim.utils import files
from bimim.utils.iteration import create_progress_bar
from shards.chipping import ChipJob, ShardOptions, write_chip_file
from shards.format import MANIFEST_NAME, Manifest, Moments, Shard, write_shard
from shards.index_format import IndexManifest, parse_manifest
from shards.reading.area_selection import select_area
from shards.reading.dated_sources import find_series
from shards.reading.discovery import attach_cloud_files, attach_extras, is_stac, list_sources
from shards.reading.mosaic_sources import merge_scenes
from shards.reading.options import DateOptions, SelectionOptions
from shards.reading.schema import infer_schema
from shards.reading.source import Source
from shards.sampler import create_permutation
from shards.workers import start_workers

log = logging.getLogger("bimim.shards")
WORK_DIRECTORY, _SETTINGS_PATH = ".building", ".building/settings.json"
ROUND_SCENES, ROUND_BYTES = 20_000, 16e9
_JOB_SCENES, _JOB_BYTES, _PARTITION_BYTES, _ASSUMED_URL_BYTES = 200, 32e6, 400e6, 200_000_000
_OPERATIONAL_OPTIONS = ("sources", "out", "workers", "max_skipped")


def build_shards(options: ShardOptions) -> Manifest:
    """Build, resume or repair the shard set in `options.out`, and return its manifest."""
    require(options.out, "Give an output directory for the shards with --out.")
    sources, ignored_count = _find_shard_sources(options)
    # A source directory may contain the output: no file in it is changed, and shards are not listed as imagery.
    directory = files.check_output_path(str(options.out), [file for source in sources for file in source.all_files])
    settings = {name: value for name, value in asdict(options).items() if name not in _OPERATIONAL_OPTIONS}
    settings["aoi"] = sources[0].area and sources[0].area.digest  # a file's polygons may change
    settings["time_series"] = options.time_series or None  # as in the manifests of earlier releases, which lack it
    settings["mosaic"] = options.mosaic or None
    scenes = (scene for source in sources for item in source.members or [source] for scene in item.parts)
    names_and_sizes = "".join(f"{source.name}\0{source.size}\0" for source in [*sources, *scenes])
    settings["sources"] = hashlib.sha256(names_and_sizes.encode(errors="surrogateescape")).hexdigest()[:16]
    if manifest := _check_output_directory(directory, settings, sources):
        # Deferred, because the imports of remote storage would slow every new build.
        from shards.storage import ShardSet
        from shards.verification import find_corrupt_shards

        if corrupt_shards := find_corrupt_shards(ShardSet(str(directory)), options.workers or cpu_count()):
            log.warning(f"Rebuilding: {format_truncated_list(corrupt_shards.values())}.")
            with files.lock_directory(directory):
                _ShardBuilder(sources, options, directory).repair_shards(manifest, {*corrupt_shards})
            _remove_work_files(directory)
        else:
            log.info(f"{directory} already holds these shards.")
        return manifest
    builder = _ShardBuilder(sources, options, directory)
    with files.lock_directory(directory):
        if manifest := _check_output_directory(directory, settings, sources):
            return manifest
        if not (directory / _SETTINGS_PATH).exists():
            files.write_json(directory / _SETTINGS_PATH, settings)
        try:
            manifest = builder.build_manifest(builder.build_rounds(), settings, ignored_count)
        except UserError:
            if not any(directory.glob("*.tar")):  # there is nothing to resume, and the next call may have other options
                _remove_work_files(directory)
                with suppress(OSError):
                    directory.rmdir()
            raise
        manifest.write_file(directory)
        _remove_work_files(directory)
    return manifest


def _find_shard_sources(options: ShardOptions) -> tuple[list[Source], int]:
    """Return the scenes or the time series to cut, and the count of ignored layers."""
    if options.time_series:
        selection = {option.name: getattr(options, option.name) for option in fields(SelectionOptions)}
        selection["max_cloud"] = options.max_cloud if any(map(is_stac, options.sources)) else None
        return select_area(find_series(options.sources, DateOptions(**selection, time_series=True)), options), 0
    listing = list_sources(options.sources, options)
    sources = attach_cloud_files(select_area(listing.sources, options), options.sources)
    return merge_scenes(attach_extras(sources, options), options), listing.ignored_count


def _remove_work_files(directory: Path) -> None:
    if (directory / _SETTINGS_PATH).is_file():
        files.remove_path(directory / WORK_DIRECTORY)
    files.remove_path(directory / files.LOCK_FILE)


def _check_output_directory(directory: Path, settings: dict[str, Any], sources: list[Source]) -> Manifest | None:
    """Reject a `directory` that holds anything but this build. Return the manifest if the build is finished."""
    path = next((path for path in (directory / MANIFEST_NAME, directory / _SETTINGS_PATH) if path.is_file()), None)
    if path is None:
        for entry in files.list_directory(directory):
            if entry.name != WORK_DIRECTORY or not entry.is_dir() or files.list_directory(entry):
                raise UserError(f"{directory} is not empty and holds no shards. Choose another --out.")
        return None
    manifest = parse_manifest(path.read_bytes(), path) if path.name == MANIFEST_NAME else None
    require(not isinstance(manifest, IndexManifest), f"{directory} holds an index. Choose another --out.")
    stored, build_time = manifest.settings if manifest else json.loads(path.read_bytes()), path.stat().st_mtime
    differences = [format_flag(name) for name in settings if name != "sources" and settings[name] != stored.get(name)]
    has_newer_source = any(build_time < source.modification_time <= time() for source in sources)
    if has_newer_source or settings["sources"] != stored["sources"]:
        differences.append("source files")
    if differences:
        raise UserError(
            f"{directory} holds {'shards' if manifest else 'an unfinished build'} made with other "
            f"{', '.join(differences)}. Choose another --out, or delete it."
        )
    if manifest and (directory / _SETTINGS_PATH).is_file():  # the build was killed after its last write
        files.remove_path(directory / WORK_DIRECTORY)
    return manifest


def count_pixel_bytes(index: np.ndarray) -> np.ndarray:
    """Return the size of the pixel data of each entry of a chip `index`."""
    dtypes, dtype_indices = np.unique(index["dtype"], return_inverse=True)
    item_sizes = np.array([np.dtype(name.decode()).itemsize for name in dtypes], np.int64)
    return item_sizes[dtype_indices] * index["height"] * index["width"] * index["scale"].shape[1]


def pack_shard(path: Path, records: np.ndarray, chip_paths: list[Path]) -> Shard:
    """Write the chips in `records` to `path`. `chip_paths` names the temporary file that holds each chip."""
    index = records["index"]

    def read_sample(chip_path: Path, location: tuple, size: int, record: tuple) -> tuple[str, bytes, bytes]:
        (start, checksum), (metadata_size, scene, row, column) = location, record
        descriptor = os.open(chip_path, os.O_RDONLY)
        try:
            pixels, metadata = os.pread(descriptor, size, start), os.pread(descriptor, metadata_size, start + size)
        finally:
            os.close(descriptor)
        if xxh3_64_intdigest(pixels) != checksum or not metadata.endswith(b"}"):
            chip_path.with_suffix(".npz").unlink(missing_ok=True)
            raise UserError(f"The temporary file {chip_path} is corrupt. Run the same command again to recreate it.")
        return f"{scene:08d}-{row:06d}-{column:06d}", pixels, metadata

    columns = index[["start", "checksum"]], count_pixel_bytes(index), records[["facts_size", "scene", "row", "column"]]
    return write_shard(path, index, map(read_sample, chip_paths, *(column.tolist() for column in columns)))


class _ShardBuilder:
    """The rounds of one build. They are deterministic, and do not depend on the number of workers."""

    def __init__(self, sources: list[Source], options: ShardOptions, directory: Path) -> None:
        self.sources, self.options, self.directory = sources, options, directory
        self.schema = infer_schema(sources, options)
        sizes = [_ASSUMED_URL_BYTES if "://" in source.files[0] else source.size or 1 for source in sources]
        self.sizes, order = np.array(sizes), create_permutation(len(sources), options.seed)
        is_small = sum(sizes) < 64e6 and len(sources) < 600  # starting processes would take longer
        self.worker_count = options.workers or (1 if is_small else cpu_count())
        round_count = min(ceil(max(len(sources) / ROUND_SCENES, sum(sizes) / ROUND_BYTES)), len(sources))
        self.rounds = [np.sort(scene_indices) for scene_indices in np.array_split(order, round_count)]
        self.errors: dict[str, str] = {}  # by scene index

    def build_rounds(self) -> list[dict[str, Any]]:
        """Run the rounds that have no stored summary, and return the summaries of all."""
        summaries = []
        with self._start_workers():
            for round_index, scene_indices in enumerate(self.rounds):
                work_directory = self.directory / WORK_DIRECTORY / f"round-{round_index}"
                percent = 100 * self.sizes[scene_indices].sum() / self.sizes.sum()
                end_percent = min(self.progress.n + percent, 100)
                if not (path := work_directory.with_suffix(".json")).exists():
                    files.write_json(path, self._build_round(round_index, work_directory, self.directory, percent))
                files.remove_path(work_directory)
                summaries.append(json.loads(path.read_bytes()))
                self._record_errors(summaries[-1]["errors"])
                self.progress.update(end_percent - self.progress.n)
        return summaries

    def repair_shards(self, manifest: Manifest, names: set[str]) -> None:
        """Rebuild the shards in `names` by repeating their rounds."""
        prefixes = {name.rpartition("-")[0] for name in names}
        round_indices = [index for index in range(len(self.rounds)) if f"shard-{index:04d}" in prefixes]
        with self._start_workers(), files.create_temporary_directory(self.directory) as directory:
            rebuilt_shards = []
            for index in round_indices:
                summary = self._build_round(index, directory / "chips", directory, 100 / len(round_indices), names)
                rebuilt_shards += [Shard(**shard) for shard in summary["shards"]]
                files.remove_path(directory / "chips")
            if rebuilt_shards != [shard for shard in manifest.shards if shard.name in names]:
                raise UserError(
                    f"{format_truncated_list(sorted(names))} cannot be rebuilt as {self.directory / MANIFEST_NAME} "
                    "lists them, because the sources now give other values. Shard them again with another --out."
                )
            for shard in rebuilt_shards:
                (directory / shard.name).replace(self.directory / shard.name)

    @contextmanager
    def _start_workers(self) -> Iterator[None]:
        is_local = all("://" not in source.files[0] for source in self.sources)
        with (
            start_workers(self.worker_count, may_fork=is_local) as self.map_parallel,
            create_progress_bar(
                "Sharding", total=100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}"
            ) as self.progress,
        ):
            yield

    def _plan_jobs(self, scene_indices: np.ndarray, work_directory: Path) -> Iterator[ChipJob]:
        """Partition each large scene among the workers, and group the small ones."""
        is_large, worker_count = self.sizes[scene_indices] > _JOB_BYTES, self.worker_count
        large_indices, small_indices = scene_indices[is_large].tolist(), scene_indices[~is_large]
        for index in large_indices:
            count = ceil(max(self.sizes[index] / _PARTITION_BYTES, worker_count / len(large_indices)))
            count = ceil(count / worker_count) * worker_count if len(large_indices) < worker_count else count
            for partition in range(count):
                path = work_directory / f"{index}-{partition}-of-{count}.spool"
                yield ChipJob(path, {index: self.sources[index]}, partition, count)
        job_count = ceil(max(len(small_indices) / _JOB_SCENES, self.sizes[small_indices].sum() / _JOB_BYTES))
        for group in np.array_split(small_indices, job_count) if job_count else []:
            yield ChipJob(work_directory / f"{group[0]}.spool", {int(index): self.sources[index] for index in group})

    def _build_round(
        self, round_index: int, work_directory: Path, directory: Path, percent: float, names: set[str] | None = None
    ) -> dict[str, Any]:
        """Write a round's shards, or only those in `names`, to `directory`, and return its summary.

        The progress bar advances by `percent`.
        """
        jobs, options = [*self._plan_jobs(self.rounds[round_index], work_directory)], replace(self.options, sources=[])
        results, errors = [], dict[str, str]()
        with closing(self.map_parallel(write_chip_file, ((job, self.schema, options) for job in jobs))) as job_results:
            for job_result in job_results:
                results += job_result
                errors = {str(result["scene"]): result["error"] for result in job_result if "error" in result} | errors
                self._record_errors(errors)
                self.progress.update(0.7 * percent / len(jobs))

        job_records = [np.load(job.record_path)["chips"] for job in jobs]
        records, job_indices = np.concatenate(job_records), np.repeat(np.arange(len(jobs)), [*map(len, job_records)])
        order = np.lexsort((records["column"], records["row"], records["scene"]))  # independent of the jobs
        order = order[~np.isin(records["scene"][order], [*map(int, errors)])]
        shard_count = min(ceil(count_pixel_bytes(records["index"])[order].sum() / (options.shard_mb * 1e6)), len(order))
        shuffled_order = order[create_permutation(len(order), options.seed, round_index + 1)]
        shard_names = [f"shard-{round_index:04d}-{shard_index:05d}.tar" for shard_index in range(shard_count)]
        calls = (
            (directory / name, records[indices], [jobs[job_index].chip_path for job_index in job_indices[indices]])
            for name, indices in zip(shard_names, np.array_split(shuffled_order, max(shard_count, 1)), strict=False)
            if names is None or name in names
        )
        shards = []
        for shard in self.map_parallel(pack_shard, calls):
            shards.append(asdict(shard))
            self.progress.update(0.29 * percent / shard_count)
        moments = records["moments"][order].sum(0).tolist()
        return {"shards": shards, "errors": errors, "moments": moments, **_summarize_results(results, errors)}

    def _record_errors(self, errors: dict[str, str]) -> None:
        self.errors |= errors
        if len(self.errors) > self.options.max_skipped * len(self.sources):
            examples = "\n".join(self.errors[index] for index in sorted(self.errors, key=int)[:3])
            raise UserError(
                f"{examples}\nAt least {len(self.errors)} of {len(self.sources):,} scenes cannot be used, "
                f"which is more than --max-skipped {self.options.max_skipped:g} allows."
            )

    def build_manifest(self, summaries: list[dict[str, Any]], settings: dict[str, Any], ignored_count: int) -> Manifest:
        """Merge the rounds' `summaries`, or raise `UserError` if every chip was filtered."""

        def sum_counters(name: str) -> Counter:
            return sum((Counter(summary.get(name, {})) for summary in summaries), Counter())

        bands, counts = self.schema.bands, sum_counters("counts")
        if not (shards := [Shard(**shard) for summary in summaries for shard in summary["shards"]]):
            empty_bands = [band for band in bands if sum_counters("empty_bands")[band] == counts["scenes_read"]]
            if 0 < len(empty_bands) < len(bands):
                raise UserError(
                    "No chip is left, because these bands are nodata throughout: "
                    f"{format_truncated_list(empty_bands, 20)}. Exclude them with --bands."
                )
            raise UserError(
                f"No chip is left: {counts['chips_without_enough_data']} have too few valid pixels (--min-valid "
                f"{self.options.min_valid:g}) and {counts['chips_under_cloud']} too much cloud (--max-cloud "
                f"{self.options.max_cloud:g}). Relax these thresholds, or use other scenes."
            )
        moments = Moments.merge_moments((Moments(np.array(summary["moments"])) for summary in summaries), len(bands))
        count_names = ("scenes_read", "scenes_of_another_sensor", "chips_without_enough_data", "chips_under_cloud")
        size_counts = {tuple(map(float, key.split())): n for key, n in sum_counters("chips_by_pixel_sizes").items()}
        levels = [level for summary in summaries for level in summary.get("levels", [""])]
        offsets = [(*json.loads(key), scene_count) for key, scene_count in sorted(sum_counters("offsets").items())]
        errors = sorted((int(scene_index), error) for scene_index, error in self.errors.items())
        return Manifest(
            bands=bands,
            units=self.schema.units,
            mean=moments.mean.tolist(),
            std=moments.std.tolist(),
            valid_pixels=moments.count.tolist(),
            **describe_pixel_sizes(size_counts),  # type: ignore[arg-type]
            levels=merge_levels([level] if level else [] for level in levels),
            samples=sum(shard.samples for shard in shards),
            counts={name: counts[name] for name in count_names} | {"other_layers": ignored_count},
            offsets=[{"offset": offset, "from": origin, "scenes": count} for offset, origin, count in offsets],
            skipped=[{"source": self.sources[scene_index].name, "reason": error} for scene_index, error in errors],
            settings=settings,
            shards=shards,
            date_count=max(len(source.members) for source in self.sources),
        )


def _summarize_results(results: list[dict[str, Any]], errors: dict[str, str]) -> dict[str, Counter]:
    """Count the chips and scenes in `results`, which has one entry for each partition of each scene."""
    read_results = [result for result in results if "counts" in result and str(result["scene"]) not in errors]
    scenes = {result["scene"]: result for result in read_results}.values()
    counts = sum((Counter(result["counts"]) for result in read_results), Counter())
    counts["scenes_read"] = len(scenes)
    counts["scenes_of_another_sensor"] = len({result["scene"] for result in results if "other_sensor" in result})
    chips_by_pixel_sizes: Counter[str] = Counter()
    for result in read_results:
        if sizes := result.get("pixel_sizes"):
            chips_by_pixel_sizes[f"{sizes[0]:.3g} {sizes[1]:.3g}"] += result["counts"].get("chips", 0)
    return {
        "counts": counts,
        "offsets": Counter(json.dumps(scene["offset"]) for scene in scenes),
        "chips_by_pixel_sizes": chips_by_pixel_sizes,
        "levels": Counter(scene.get("level") or "" for scene in scenes),
        "empty_bands": Counter(band for scene in scenes for band in scene.get("empty_bands", ())),
    }
