"""Opens a labelled set as a dataset. The ranks divide the examples that the chip cache lacks, and read each once."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import chain
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object
from joblib import Parallel, delayed

from bimim.errors import UserError, require
from bimim.runtime.collectives import wait_for_ranks
from bimim.runtime.distributed import run_on_main, run_with_heartbeat
from bimim.runtime.precision import count_rank_cores
from bimim.utils.files import CHIP_CACHE, check_output_path, remove_stale_temporaries, write_json
from bimim.utils.imports import preload_model_libraries
from bimim.utils.iteration import create_progress_bar
from finetune.data.chip_cache import (
    IMAGERY_KEY_LENGTH,
    BandSchema,
    ChipCache,
    compute_input_key,
    compute_key,
    compute_scene_keys,
    compute_settings_key,
    read_chip_records,
    write_chip_file,
)
from finetune.data.chip_dataset import ChipDataset
from finetune.data.chipping import MAX_UNREADABLE_FRACTION, MIN_BLOCK_SIZE, Chip, CuttingOptions
from finetune.data.class_schema import ClassSchema
from finetune.data.class_table import ClassTable
from finetune.data.footprints import ChipLinks
from finetune.data.label_coverage import report_unused_points
from finetune.data.pixel_dataset import PixelDataset
from finetune.data.records import DataOptions, Example, LabelledSet
from finetune.data.split_files import PredefinedSplit, find_pixel_table, find_predefined_split
from finetune.data.targets import PixelClassTargets, TargetFormat
from shards.reading.cloud_masks import has_cloud_class
from shards.reading.schema import CollectionSchema, infer_model_schema, infer_schema

log = logging.getLogger("bimim.finetune")
_EXAMPLES_PER_FILE, _MIN_FILE_COUNT = 250, 8
_MIN_PARALLEL_EXAMPLES = 750  # for fewer, starting worker processes takes longer than reading
_MAX_SCHEMA_WARNINGS = 1000
_MIN_LOCATION_COUNT = 10  # fewer independent locations are cut into blocks


@contextmanager
def open_chip_dataset(
    labelled: LabelledSet,
    options: DataOptions,
    target_format: TargetFormat,
    output_directory: Path,
    accelerator: Accelerator,
    bands: list[str] | None = None,
    classes: ClassSchema | None = None,
    preferred_bands: Sequence[str] = (),
    margin: int = 0,
) -> Iterator[tuple[ChipDataset, PredefinedSplit | None]]:
    """Yield the dataset and its predefined split. Chips are cached in `options.cache`, or else in `output_directory`.

    Args:
        bands: The bands of the model to evaluate, which the images must have.
        classes: The classes of that model, onto which the labels are mapped.
        preferred_bands: Without `bands`, the bands of the pretrained encoder.
        margin: Pixels of imagery to store around each dense chip.
    """
    options = replace(options, split=None) if labelled.is_split_by_pixel else options  # --split gave the labels
    labelled = replace(labelled, ignore=labelled.ignore if options.ignore_label is None else options.ignore_label)
    labelled = target_format.resolve_labels(labelled, options)
    examples, predefined = labelled.examples, find_predefined_split(labelled, options)
    draws_split = classes is None or options.shots or options.fraction
    cutting = replace(target_format.build_cutting_options(options, margin), mask_clouds=options.mask_clouds)
    class_names = [*labelled.list_class_names()]
    if options.class_table:
        class_names = ClassTable.read_csv(options.class_table).rename_labels(class_names)
    if options.mask_clouds is None and (
        labelled.is_legacy_run or has_cloud_class(classes.names if classes else class_names)
    ):
        cutting = replace(cutting, mask_clouds=False)

    @cache
    def infer_once() -> CollectionSchema:
        sources = [example.source for example in examples]
        return infer_schema(sources, options, bands) if bands else infer_model_schema(sources, options, preferred_bands)

    with _open_cache(examples, options, output_directory, accelerator) as chip_cache:
        input_key = run_with_heartbeat(accelerator, lambda: compute_input_key(examples, options))
        schema_path = chip_cache.directory / f"{compute_key(input_key, options.bands, bands, [*preferred_bands])}.json"
        schema = run_on_main(accelerator, lambda: _load_schema(schema_path, infer_once))
        # Commands that select the same bands in different ways share their chip files.
        imagery_values = compute_settings_key(options), schema.bands, schema.units
        loader = _ChipLoader(chip_cache, input_key, imagery_values, examples, infer_once, accelerator)
        if target_format.is_dense and predefined and predefined.block_splits:
            chips = loader.load_matching_blocks(cutting, {*predefined.block_splits})
        elif target_format.is_dense and draws_split and not (predefined and predefined.has_evaluation):
            candidates = loader.iterate_refinements(cutting)
            chips = next(candidates) if labelled.is_legacy_run else [*candidates][-1]
        else:
            chips = loader.load_chips(cutting)
        for message in loader.errors.values():
            log.warning(f"Skipped: {message}")
        if loader.cloud_pixel_count:
            log.warning(
                f"{loader.cloud_pixel_count:,} labelled pixels of {options.data_name} are masked as cloud or its "
                "shadow, as in a map. --mask-clouds false keeps them."
            )
        dataset = ChipDataset(
            labelled, options, target_format, schema, margin, chips, chip_cache, loader.errors.keys(), classes
        )
        report_unused_points(dataset)
        yield dataset, predefined
        wait_for_ranks()


@contextmanager
def open_pixel_dataset(
    labelled: LabelledSet,
    options: DataOptions,
    output_directory: Path,
    accelerator: Accelerator,
    window_size: int,
    min_margin: int,
    **model_metadata: Any,
) -> Iterator[tuple[PixelDataset, PredefinedSplit | None]]:
    """Like `open_chip_dataset`, whose `bands`, `classes` and `preferred_bands` it takes, with a sample per pixel.

    Chips get a margin of half of `window_size`, or `min_margin` pixels if that is more.
    """
    split_table, margin = find_pixel_table(options.split), max(window_size // 2, min_margin)
    options = replace(options, split=None) if split_table else options
    with open_chip_dataset(
        labelled, options, PixelClassTargets(), output_directory, accelerator, margin=margin, **model_metadata
    ) as (chip_dataset, predefined):
        yield PixelDataset(chip_dataset, window_size // 2, split_table), predefined


@contextmanager
def _open_cache(
    examples: list[Example], options: DataOptions, output_directory: Path, accelerator: Accelerator
) -> Iterator[ChipCache]:
    with ExitStack() as stack:
        if options.cache and not any("://" in path for example in examples for path in example.source.all_files):
            chip_cache = ChipCache(check_output_path(options.cache, options.input_paths, option="--cache"))
            require(
                not chip_cache.directory.resolve().is_relative_to(output_directory.resolve()),
                f"--cache {options.cache} is inside --out {output_directory}. Choose a directory outside it.",
            )
            if accelerator.is_local_main_process:
                remove_stale_temporaries(chip_cache.directory)
            wait_for_ranks()
        else:
            if options.cache:
                log.info("--cache is not used for images given by URL, because changes to them cannot be detected.")
            chip_cache = ChipCache(output_directory / CHIP_CACHE)
            run_on_main(accelerator, lambda: stack.enter_context(chip_cache.lock_private_directory()))
        chip_cache.directory.mkdir(parents=True, exist_ok=True)
        yield chip_cache


def _load_schema(path: Path, infer: Callable[[], CollectionSchema]) -> BandSchema:
    """Read the cached schema at `path` and log its warnings again, or else call `infer` and cache the result."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        schema = BandSchema(**json.loads(path.read_bytes()))
        for message in schema.warnings:
            log.warning(message)
        return schema
    recorder, reader_log = BufferingHandler(_MAX_SCHEMA_WARNINGS), logging.getLogger("bimim.shards")
    recorder.setLevel(logging.WARNING)
    reader_log.addHandler(recorder)
    try:
        inferred = infer()
    finally:
        reader_log.removeHandler(recorder)
    schema = BandSchema(inferred.channels, inferred.units, [record.getMessage() for record in recorder.buffer])
    write_json(path, asdict(schema))
    return schema


@dataclass
class _ChipLoader:
    """Loads the chips of `examples` through the cache. Every rank must make the same calls."""

    chip_cache: ChipCache
    input_key: str
    imagery_values: tuple[object, ...]  # what determines a block's pixels, besides its files and the cutting options
    examples: list[Example]
    get_schema: Callable[[], CollectionSchema]  # called only on a cache miss
    accelerator: Accelerator
    errors: dict[int, str] = field(default_factory=dict)  # by the index of each unreadable example
    cloud_pixel_count: int = 0  # labelled pixels under masked cloud, in the last load

    def load_chips(self, options: CuttingOptions) -> list[Chip]:
        """Return the chips that `options` cut. Raises UserError if too many examples are unreadable."""
        imagery_key = compute_key(self.imagery_values, options.margin, options.mask_clouds)[:IMAGERY_KEY_LENGTH]
        key = imagery_key + compute_key(self.input_key, self.imagery_values, asdict(options))[IMAGERY_KEY_LENGTH:]
        example_count = len(self.examples)
        file_count = max(-(-example_count // _EXAMPLES_PER_FILE), min(example_count, _MIN_FILE_COUNT))
        paths = [self.chip_cache.directory / f"{key}-{file_index}.chips" for file_index in range(file_count)]
        self._fill_cache(paths, options)
        chips, incomplete_paths, self.cloud_pixel_count = [], [], 0
        for path in paths:
            if (records := read_chip_records(path)) is None:
                raise UserError(f"{path} was deleted or changed while the cache was filled. Run the command again.")
            chip_records, errors, cloud_counts, _ = json.loads(records)
            chips += [Chip.from_record(record, path) for record in chip_records]
            self.cloud_pixel_count += sum(cloud_counts)
            self.errors.update(errors)
            incomplete_paths += [path] if errors else []
        if (error_count := len(self.errors)) > MAX_UNREADABLE_FRACTION * example_count:
            wait_for_ranks()
            for path in incomplete_paths:  # the cause may be temporary, so it must not be cached
                path.unlink(missing_ok=True)
            summary = f"{error_count:,} of {example_count:,} images cannot be used. " if error_count > 1 else ""
            raise UserError(summary + " ".join([*self.errors.values()][:3]))
        return chips

    def load_matching_blocks(self, options: CuttingOptions, block_names: set[str]) -> list[Chip]:
        """Return the chips whose names best match the `block_names` in an earlier run's split."""
        best_chips, best_similarity = list[Chip](), -1.0
        for chips in chain(self.iterate_refinements(options), map(self.load_chips, [options])):
            names = {chip.name for chip in chips if "#" in chip.name}
            if (similarity := len(names & block_names) / len(names | block_names)) > best_similarity:
                best_chips, best_similarity = chips, similarity
            if similarity == 1:
                break
        return best_chips

    def iterate_refinements(self, options: CuttingOptions) -> Iterator[list[Chip]]:
        """Yield ever finer chips, until a spatial split can be drawn. The first depend only on the scene count."""
        example_count = len(self.examples)
        options = replace(options, scenes_to_split=example_count if example_count < _MIN_LOCATION_COUNT else 0)
        yield (chips := self.load_chips(options))
        if not chips:
            return
        # The dates of one area are one location, which is known only once their footprints have been read.
        location_count = _count_locations(ChipLinks.from_footprints([chip.footprint for chip in chips], []))
        scene_count = max(round(location_count * example_count / len(chips)), 1)
        if location_count < _MIN_LOCATION_COUNT and scene_count < min(example_count, _MIN_LOCATION_COUNT):
            options = replace(options, scenes_to_split=scene_count)
            yield (chips := self.load_chips(options))
        # A block that holds several polygons joins them into one group.
        while polygon_count := len({shape_id for chip in chips for shape_id in chip.shape_ids}):
            links = ChipLinks.from_footprints([chip.footprint for chip in chips], [chip.shape_ids for chip in chips])
            block_size = 2 ** (max(max(chip.shape) for chip in chips) - 1).bit_length() // 2
            if not links.is_in_large_group.any() or block_size < MIN_BLOCK_SIZE:
                return
            if _count_locations(links) >= min(_MIN_LOCATION_COUNT, polygon_count):
                return
            options = replace(options, max_block_size=block_size)
            yield (chips := self.load_chips(options))

    def _fill_cache(self, paths: list[Path], options: CuttingOptions) -> None:
        """Write the missing files of `paths`, so that every rank can read all of them."""
        accelerator, example_indices = self.accelerator, np.array_split(np.arange(len(self.examples)), len(paths))
        # The second partition has work only if the cache is on a local disk, which lacks the files of other machines.
        partitions = [(accelerator.process_index, accelerator.num_processes)]
        if (local_rank_count := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) < accelerator.num_processes:
            partitions.append((accelerator.local_process_index, local_rank_count))
        for rank, rank_count in partitions:
            errors: list[Exception] = []
            try:
                jobs = {
                    path: {index: self.examples[index] for index in indices.tolist()}
                    for path, indices in [*zip(paths, example_indices, strict=True)][rank::rank_count]
                    if read_chip_records(path) is None
                }
                if jobs:
                    self._write_files(jobs, self.get_schema(), options)
            except (UserError, OSError) as error:
                errors.append(error)
            if errors := gather_object(errors):
                raise errors[0]
            self.chip_cache.list_files()

    def _write_files(self, jobs: dict[Path, dict], schema: CollectionSchema, options: CuttingOptions) -> None:
        is_parallel = sum(map(len, jobs.values())) > _MIN_PARALLEL_EXAMPLES
        scene_keys = compute_scene_keys({index: item for examples in jobs.values() for index, item in examples.items()})
        imagery_key = next(iter(jobs)).name[:IMAGERY_KEY_LENGTH]
        blocks_by_scene = self.chip_cache.find_stored_blocks(imagery_key) if scene_keys else {}

        def create_job(path: Path, examples: dict[int, Example]) -> Any:
            keys = {index: scene_keys[index] for index in examples if index in scene_keys}
            blocks = {index: blocks_by_scene[key] for index, key in keys.items() if key in blocks_by_scene}
            return delayed(write_chip_file)(path, examples, schema, options, keys, blocks)

        process_count = count_rank_cores() if is_parallel else 1
        results = Parallel(process_count, return_as="generator")(create_job(*job) for job in jobs.items())
        preload_model_libraries()
        shows_progress = is_parallel and self.accelerator.is_main_process
        list(create_progress_bar("Reading", iterable=results, total=len(jobs), disable=not shows_progress))


def _count_locations(links: ChipLinks) -> int:
    """Count chips that are not linked to each other, up to at least _MIN_LOCATION_COUNT."""
    if links.group_count >= _MIN_LOCATION_COUNT:
        return links.group_count
    return len(np.unique(links.find_clusters(np.ones(len(links), bool))))
