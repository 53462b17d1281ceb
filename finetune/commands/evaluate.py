"""Evaluate a fine-tuned model on labelled data."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bimim.cli import run_as_program
from bimim.dates import SERIES
from bimim.errors import UserError, format_truncated_list, require
from bimim.models.config import InputSpec
from bimim.models.serialization import is_model_complete, read_config
from bimim.options import parse
from bimim.pretrained.loading import resolve_model_directory
from bimim.reporting.report import Section
from bimim.runtime.distributed import run_with_heartbeat
from bimim.runtime.inference import start_inference
from bimim.utils.imports import preload_model_libraries
from finetune.data.class_schema import ClassSchema
from finetune.data.discovery import find_labelled_set
from finetune.data.records import TEST
from finetune.data.splits import Split
from finetune.evaluation.calibration import summarize_calibration
from finetune.evaluation.label_audit import audit_labels
from finetune.evaluation.options import EvaluationOptions
from finetune.evaluation.summary import Summary
from finetune.inference.inputs import check_input_compatibility, describe_pixel_mismatch
from finetune.models.task_models import load_task_model
from finetune.tasks.base import get_task, select_task
from shards.reading.schema import infer_schema

log = logging.getLogger("bimim.finetune")
_MAX_CHECKED_SAMPLES = 10_000
_NO_SPLIT_WARNING = "Every label is evaluated, including any training labels. --split RUN/split.csv excludes those."


@dataclass(kw_only=True)
class EvaluateOptions(EvaluationOptions):
    """Evaluates all of the data or, if it has a split, the samples that fine-tuning would evaluate."""


def evaluate_model(options: EvaluateOptions) -> Summary:
    """Evaluate `options.ref`, write the results to `options.out`, and return the contents of metrics.json."""
    with start_inference(options) as (accelerator, runtime):
        directory = options.check_output_directory(accelerator)
        # The settings suffice to read the chips, so timm and matplotlib are imported while workers do that.
        settings = _read_settings(options.ref)
        with open_evaluator(settings, options, directory, accelerator, runtime) as (evaluator, split):
            preload_model_libraries()
            from finetune.evaluation.report import write_results

            model, task, has_split = load_task_model(options.ref).to(runtime.device), evaluator.task, split is not None
            split = split or Split(np.full(len(evaluator.dataset.counts), TEST))
            require(len(split.evaluation_indices), f"The split leaves nothing of {options.data_name} to evaluate.")
            if not has_split:
                log.warning(_NO_SPLIT_WARNING)
            result = evaluator.evaluate_model(model, split.evaluation_indices)

            def write_report() -> Summary:
                summary = task.summarize_result(model, evaluator, split, result.metrics, options.seed)
                summary |= summarize_calibration(model, result.label_outputs) if result.label_outputs else {}
                options.save_settings(directory)
                counts, sections = audit_labels(model, evaluator, split, result.label_outputs, directory)
                summary |= counts
                sections += task.build_figures(model, evaluator, split, result)
                sections.append(Section("Settings", listing=options.format_yaml()))
                if not has_split:
                    summary["scored_part"] = "whole"
                    sections.insert(0, Section("No split", _NO_SPLIT_WARNING))
                write_results(directory, f"Evaluation: {directory.name}", summary, sections)
                log.info(f"Report: {directory / 'report.html'}")
                return summary

            return run_with_heartbeat(accelerator, write_report)


@contextmanager
def open_evaluator(
    settings: dict[str, Any], options: EvaluationOptions, directory: Path, accelerator: Any, runtime: Any
) -> Iterator[tuple[Any, Split | None]]:
    """Yield an evaluator of the data in the bands and classes of a model's `settings`, and its split, if any."""
    if "head" in settings and get_task(settings["head"]["task"]).date_layout == SERIES:
        options = replace(options, time_series=True)
    labelled, spec, classes = find_labelled_set(options), InputSpec(**settings["encoder"]["input"]), None
    if head := settings.get("head"):
        task = select_task(labelled, head["task"], options.data_name)
        require(
            task.name == head["task"], f"{options.ref} gives one label an image, but {options.data_name} has several."
        )
        classes = ClassSchema(head["codes"], head["classes"])
        if head.get("ignored") is not None:
            labelled.ignore = ",".join(map(str, head["ignored"])) or "none"
    else:  # an encoder takes whole chips, and has no head that another processing level could bias
        task, spec = get_task("segment") if labelled.has_masks else select_task(labelled), replace(spec, levels=[])
    sources, size = [example.source for example in labelled.examples], (head or settings["encoder"])["image_size"]
    if labelled.points:
        labelled.points.check_units(spec)
    else:
        check_input_compatibility(infer_schema(sources, options, spec.bands), sources, spec)
    context = task.open_dataset(labelled, options, directory, accelerator, size, bands=spec.bands, classes=classes)
    with context as (dataset, predefined_split):
        indices = np.arange(0, len(dataset.counts), len(dataset.counts) // _MAX_CHECKED_SAMPLES + 1)
        _check_dataset_compatibility(options.data_name, dataset.compute_input_spec(indices), spec)
        has_split = predefined_split or options.split or options.shots or options.fraction
        split = dataset.build_split(predefined_split, options.seed) if has_split else None
        yield task.evaluator_class(task, dataset, accelerator, runtime), split


def _read_settings(ref: str) -> dict[str, Any]:
    """Return the settings of a fine-tuned model. Anything else is loaded, which raises an error with the cause."""
    directory = resolve_model_directory(ref)
    with suppress(KeyError, TypeError):
        settings = read_config(directory)["settings"]
        InputSpec(**settings["encoder"]["input"])
        if settings["head"].keys() >= {"task", "codes", "classes", "image_size"} and is_model_complete(directory):
            return settings
    return load_task_model(ref).get_settings()


def _check_dataset_compatibility(data_name: str, data_spec: InputSpec, spec: InputSpec) -> None:
    """Check the pixel sizes and levels of all chips, since `check_input_compatibility` reads only a few images."""
    for sizes in data_spec.pixel_sizes:
        if spec.get_resampling_factors(sizes) != (1, 1):
            raise UserError(f"{describe_pixel_mismatch(data_name, sizes, spec)}. Resample the data first.")
    if spec.levels and (other_levels := sorted({*data_spec.levels} - {*spec.levels})):
        raise UserError(
            f"{data_name} has images of the processing level {format_truncated_list(other_levels)}, but the model was "
            f"trained on {format_truncated_list(spec.levels)}. Remove them, or pass --level "
            f"{shlex.quote(spec.levels[0])} to evaluate them regardless."
        )


def main(arguments: Sequence[str]) -> Summary:
    return evaluate_model(parse(EvaluateOptions, arguments, "evaluate", positional=["ref"]))


if __name__ == "__main__":
    run_as_program(main)
