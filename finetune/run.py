"""A fine-tuning run, from labels to report."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bimim.bands import format_band_list
from bimim.errors import UserError, format_count, require
from bimim.models.serialization import save_pretrained
from bimim.pretrained.catalog import parse_checkpoint_reference
from bimim.pretrained.loading import BUNDLED_CHECKPOINT, describe_normalization, read_model_bands
from bimim.pretrained.options import RANDOM_INIT
from bimim.reporting.plots import plot_training_curves
from bimim.reporting.report import Section, save_figures
from bimim.runtime.distributed import initialize_distributed, run_on_main, run_with_heartbeat
from bimim.runtime.inference import InferenceRuntime
from bimim.training.migration import check_saved_class_names, is_legacy_run
from bimim.training.run_directory import RunDirectory
from bimim.training.trainer import Trainer
from bimim.utils.files import check_output_path, list_directory
from bimim.utils.http import redact_url
from finetune.data.discovery import find_labelled_set
from finetune.data.records import TEST, TRAIN, VALIDATION, LabelledSet, parse_split_name
from finetune.data.split_files import PredefinedSplit, open_split_table
from finetune.data.splits import Split
from finetune.evaluation import report
from finetune.evaluation.calibration import calibrate_model
from finetune.evaluation.evaluator import EvaluationResult, Evaluator
from finetune.evaluation.label_audit import audit_labels
from finetune.evaluation.label_outputs import LabelOutputs
from finetune.evaluation.metrics import get_metric_sign
from finetune.evaluation.novelty import attach_domain
from finetune.evaluation.summary import Summary
from finetune.models.builder import check_model_names, load_teacher, select_trainable_parameters
from finetune.options import FinetuneOptions
from finetune.tasks.base import FinetuneTask, get_task, select_task
from finetune.tasks.training import SupervisedTraining
from shards.sampler import create_permutation

log = logging.getLogger("bimim.finetune")
# These may differ when a run resumes, because the dataset's fingerprint and the step count are compared instead.
_RESOLVED_OPTIONS = (
    *("labels", "val_data", "split", "classes", "file_bands", "label_column", "label_layer"),
    *("extra", "extra_bands", "allow_overlap", "mask_clouds", "min_steps"),
    *("time_series", "dates", "after", "aoi", "collection", "max_cloud", "mosaic", "after_dates", "class_table"),
)


def find_labels(options: FinetuneOptions) -> LabelledSet:
    """Find the labelled set of `options`, reading label tables as its task expects them."""
    expects_lists = bool(options.task and get_task(options.task).target_format.expects_label_lists)
    return find_labelled_set(options, expects_lists)


def finetune(options: FinetuneOptions, labelled: LabelledSet | None = None) -> Summary | None:
    """Run or resume fine-tuning on `labelled`, which defaults to `find_labels(options)`.

    Returns:
        The contents of metrics.json, or None if the run was stopped.
    """
    require(options.out, "Pass a run directory with --out.")
    require(
        options.init or options.network or not options.model.name,
        f"--model.name {options.model.name} needs --init: a saved model of that size, or `random`. "
        f"Without both options, fine-tuning starts from {BUNDLED_CHECKPOINT}.",
    )
    options = replace(options, init=options.init or (RANDOM_INIT if options.network else BUNDLED_CHECKPOINT))
    check_model_names(str(options.init), options.model)
    is_run = RunDirectory(str(options.out)).identity.is_file()
    inputs = [] if is_run else options.input_paths
    directory = check_output_path(str(options.out), inputs)
    labelled = replace(labelled or find_labels(options), is_legacy_run=is_legacy_run(directory, options.seed))
    task = select_task(labelled, options.task, options.data_name)
    task.check_options(options)
    names = [path.name for path in list_directory(directory)]
    if options.repeats == 1:
        require(is_run or not names, f"{directory} is not empty and holds no run. Choose another --out.")
    elif names:
        has_only_repeats = all(name.startswith(("seed-", "metrics.json", "report.html")) for name in names)
        if not (has_only_repeats and any(directory.glob("seed-*"))):
            raise UserError(f"{directory} holds something other than repeats. Choose another --out.")
    with initialize_distributed(options) as accelerator:
        bands, runtime = read_model_bands(str(options.init)), InferenceRuntime(accelerator.device, options.precision)
        context = task.open_dataset(labelled, options, directory, accelerator, options.window, preferred_bands=bands)
        with context as (dataset, predefined_split):
            evaluator, summaries = task.evaluator_class(task, dataset, accelerator, runtime), {}
            for seed in range(options.seed, options.seed + options.repeats):
                run_directory = directory / f"seed-{seed}" if options.repeats > 1 else directory
                seed_options = replace(options, seed=seed, repeats=1, out=str(run_directory))
                summary = _run_seed(seed_options, task, evaluator, predefined_split)
                if summary is None:
                    return None
                summaries[seed] = summary
            if options.repeats > 1:
                summary = run_on_main(accelerator, lambda: report.write_repeat_results(directory, summaries))
            dataset.cache.is_retained = False
            return summary


def _run_seed(
    options: FinetuneOptions, task: FinetuneTask, evaluator: Evaluator, predefined_split: PredefinedSplit | None
) -> Summary | None:
    dataset, accelerator, run = evaluator.dataset, evaluator.accelerator, RunDirectory(str(options.out))
    split_path = run.path / "split.csv"
    split = dataset.build_split(predefined_split, options.seed, needs_validation=options.patience is not None)
    split = _restore_split(split, split_path, predefined_split) if split.is_drawn else split
    dataset.check_trainable(split)
    model = task.build_model(options, evaluator, split[TRAIN])
    step_count = options.compute_step_count(len(split[TRAIN]))
    teacher = load_teacher(options.distil.teacher, model, options.data_name) if options.distil.teacher else None
    merge_adapters = select_trainable_parameters(model, options.freeze, options.lora_rank)
    stored_options = replace(options, init=redact_url(str(options.init)), data=options.redact_data())
    resolved = {
        "data": f"chips {dataset.compute_fingerprint(split)}",
        "bands": model.bands,
        "task": task.name,
        "class_names": [f"{code} {name}" for code, name in zip(model.config.codes, model.config.classes, strict=True)],
    } | describe_normalization(str(options.init))
    run_on_main(accelerator, lambda: check_saved_class_names(run.path, dataset.classes.names))
    with run.acquire_run(accelerator, stored_options, step_count, resolved, _RESOLVED_OPTIONS):
        summary = run_on_main(accelerator, lambda: run.read_final_metrics(step_count))
        # A finished run's truncated split file is rewritten, since `evaluate --split` would silently use other samples.
        if not summary or run_on_main(accelerator, lambda: _is_truncated(split_path, split)):
            run_on_main(accelerator, lambda: dataset.save_split(split, split_path))
        if summary:
            log.info(f"{run.path} is finished. {report.format_baseline_comparison(summary)}")
            return summary
        dataset.cache.is_retained = True  # until every seed has finished, so that resuming reads no image again
        log.info(
            f"Task: {task.name}, {len(dataset.classes)} classes, bands {format_band_list(model.bands)}. "
            f"{format_count(len(split[TRAIN]), dataset.sample_noun)} for training, {len(split.validation_indices):,} "
            f"for checkpoint selection and {len(split.evaluation_indices):,} for evaluation."
        )
        if options.init == RANDOM_INIT:  # layer decay only serves to preserve pretrained early layers
            options = replace(options, optimizer=replace(options.optimizer, layer_decay=1.0))
        training = task.get_training_class()(model, options, split, evaluator, teacher)
        if not training.pretrain_model(run):
            return None
        trainer = Trainer(training, options, step_count, accelerator, run)
        if not trainer.train_model():
            return None
        merge_adapters()
        task.finish_model(model, evaluator, split[TRAIN], options.seed)
        attach_domain(model, evaluator, split, options.seed)
        run_on_main(accelerator, lambda: _save_model(training, trainer))  # before evaluation, which may fail
        result = evaluator.evaluate_model(model, split.evaluation_indices)
        outputs = _compute_label_outputs(training, result, trainer.history.step * options.batch_size)
        return run_with_heartbeat(accelerator, lambda: _write_results(training, trainer, result, outputs))


def _compute_label_outputs(
    training: SupervisedTraining, result: EvaluationResult, drawn_count: int
) -> dict[str, LabelOutputs]:
    """Return the uncalibrated outputs of each split. `drawn_count`, the samples that training drew, limits the cost."""
    if not result.label_outputs:
        return {}
    split, outputs = training.split, {training.split.evaluation_name: result.label_outputs}
    train_indices = np.sort(split[TRAIN][create_permutation(len(split[TRAIN]), training.options.seed, 8)[:drawn_count]])
    audited_indices = {TRAIN: train_indices} if result.label_outputs.has_class_indices else {}
    for name, indices in ({VALIDATION: split.validation_indices} | audited_indices).items():
        if len(indices):
            outputs[name] = training.evaluator.evaluate_model(training.model, indices).label_outputs
    return outputs


def _is_truncated(split_path: Path, split: Split) -> bool:
    return not split_path.is_file() or split_path.read_bytes().count(b"\n") <= len(split.names)


def _restore_split(split: Split, path: Path, predefined_split: PredefinedSplit | None) -> Split:
    """Return the split that the run stored in `path`, even if a later release draws another `split`."""
    if not path.is_file() or not path.read_bytes().endswith(b"\n"):
        return split
    names = np.array([parse_split_name(row["split"]) for _, row in open_split_table(path)], object)
    if len(names) != len(split.names) or (predefined_split and ((names == TEST) != (split.names == TEST)).any()):
        return split
    return Split(names, overlap_percent=split.overlap_percent)


def _save_model(training: SupervisedTraining, trainer: Trainer, **card_sections: dict[str, Any]) -> None:
    model, options, init = training.model, training.options, redact_url(str(training.options.init))
    init = reference.name if (reference := parse_checkpoint_reference(init)) else init
    settings = {
        "task": model.config.task,
        "data": ", ".join(Path(redact_url(path)).name for path in options.data_paths),
        f"training {training.dataset.sample_noun}s": len(training.split[TRAIN]),
        "started from": Path(init).name if Path(init).exists() else init,
        "steps": trainer.compute_metrics()["steps"],
        "batch size": options.batch_size,
        "image size": model.config.image_size,
        "peak learning rate": options.optimizer.lr,
    }
    save_pretrained(model, trainer.run.model, {"fine-tuning": settings} | card_sections)


def _write_results(
    training: SupervisedTraining, trainer: Trainer, result: EvaluationResult, outputs: dict[str, LabelOutputs]
) -> Summary:
    model, evaluator, split, run = training.model, training.evaluator, training.split, trainer.run
    summary, task = trainer.compute_metrics(), evaluator.task
    summary |= task.summarize_result(model, evaluator, split, result.metrics, training.options.seed)
    audit_sections: list[Section] = []
    if outputs:
        summary |= calibrate_model(model, outputs.get(VALIDATION), outputs[split.evaluation_name])
        labels = LabelOutputs.merge_parts([*outputs.values()])
        labels = labels._replace(outputs=labels.outputs / (model.config.temperature or 1))
        counts, audit_sections = audit_labels(model, evaluator, split, labels, run.path)
        summary |= counts
    comparison, main_name = report.format_baseline_comparison(summary), result.metrics.main_name
    _save_model(training, trainer, scores=report.format_headline(summary) | {"Baseline": comparison})
    sections = audit_sections + task.build_figures(model, evaluator, split, result)
    save_figures(sections, run.path / "pictures")
    curve_name = f"validation {'-' * (get_metric_sign(main_name) < 0)}{report.get_display_name(main_name)}"
    sections.insert(0, Section("Training", figures=[plot_training_curves(trainer.history, "loss", curve_name)]))
    sections.append(Section("Settings", listing=run.config.read_text(encoding="utf-8")))
    report.write_results(run.path, f"Fine-tuning: {run.path.name}", summary, sections)
    log.info(f"Model:  {run.model}\nReport: {run.report}")
    return summary
