"""A pretraining run, from its options to its model, metrics and report."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bimim.bands import format_band_list
from bimim.errors import require
from bimim.models.serialization import save_pretrained
from bimim.pretrained.loading import describe_normalization, read_native_bands
from bimim.pretrained.options import RANDOM_INIT
from bimim.runtime.distributed import initialize_distributed, run_with_heartbeat
from bimim.training.run_directory import RunDirectory
from bimim.training.trainer import Trainer
from bimim.utils.files import check_output_path, write_json
from bimim.utils.http import redact_url
from pretrain.data import resolve_data
from pretrain.options import PretrainOptions
from pretrain.report import write_pretraining_report
from pretrain.series_report import write_series_report
from pretrain.series_task import SeriesPretrainingTask
from pretrain.task import PretrainingTask
from shards.loader import ShardLoader

log = logging.getLogger("bimim.pretrain")
_MIN_RECOMMENDED_CHIPS = 300
_OPERATIONAL_OPTIONS = ("stream", "probe", "evaluate_every")
ReportWriter = Callable[[Trainer, dict[str, Any]], None]


def pretrain(options: PretrainOptions) -> dict[str, Any] | None:
    """Run or resume pretraining. Return the metrics, or None if the run was stopped."""
    require(options.locations, "Give the shards or tars with --data. `bimim shard` makes shards from imagery.")
    require(options.out, "Give a run directory with --out.")
    with initialize_distributed(options) as accelerator:
        is_cuda = accelerator.device.type == "cuda"
        inputs = [] if RunDirectory(str(options.out)).identity.is_file() else options.locations
        run = RunDirectory(check_output_path(str(options.out), inputs))
        locations, signed_urls = resolve_data(options, run, accelerator)
        loader = ShardLoader(
            locations,
            options.bands,
            options.batch_size,
            options.seed,
            options.stream,
            is_cuda,
            options.two_dates,
            signed_urls,
            read_native_bands(options.init),
        )
        machine_count = accelerator.num_processes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        run_with_heartbeat(accelerator, lambda: loader.check_storage(options.batch_size // machine_count))
        task, step_count = _create_task(options, loader), options.compute_step_count(len(loader))
        stored = replace(options, data=[*map(redact_url, options.locations)], init=redact_url(options.init))
        resolved = {"data": f"shards {loader.fingerprint}", "bands": loader.input_spec.bands}
        resolved |= describe_normalization(options.init)
        with closing(loader), run.acquire_run(accelerator, stored, step_count, resolved, _OPERATIONAL_OPTIONS):
            log.info(
                f"Pretraining {task.model.encoder.config.name} on {len(loader):,} chips with the bands "
                f"{format_band_list(loader.input_spec.bands)}: {step_count * options.batch_size / len(loader):,.1f} "
                f"epochs{', in which no chip is dropped' * loader.has_fixed_chips}."
            )
            if options.init == RANDOM_INIT and not options.time_series and len(loader) < _MIN_RECOMMENDED_CHIPS:
                log.info("That is few chips for random initial weights. `--config public` needs fewer.")
            if options.batch_size > len(loader):
                log.warning(f"A batch of {options.batch_size} is larger than the data, so chips repeat within it.")
            optimizer = options.resolve_optimizer(task.teacher_name)
            trainer = Trainer(task, replace(options, optimizer=optimizer), step_count, accelerator, run)
            if not trainer.train_model():
                return None
            return run_with_heartbeat(accelerator, lambda: _write_results(task, trainer))


def _create_task(options: PretrainOptions, loader: ShardLoader) -> PretrainingTask | SeriesPretrainingTask:
    name = loader.shard_sets[0].name
    if options.time_series:
        require(loader.date_count, f"{name} holds no time series. Make such shards with `bimim shard --time-series`.")
        return SeriesPretrainingTask(options, loader)
    require(not loader.date_count, f"{name} holds time series. Add --time-series.")
    return PretrainingTask(options, loader)


def _write_results(task: PretrainingTask | SeriesPretrainingTask, trainer: Trainer) -> dict[str, Any]:
    """Write the model, report.html and metrics.json, and return the metrics."""
    options, run, metrics = task.options, trainer.run, trainer.compute_metrics()
    if isinstance(task, SeriesPretrainingTask):
        objective, write_report = _evaluate_series(task, metrics)
    else:
        objective, write_report = _evaluate_images(task, metrics)
    provenance = {
        "data": ", ".join(
            getattr(shard_set.manifest, "layout", None) or Path(shard_set.name).name
            for shard_set in task.loader.shard_sets
        ),
        "chips": len(task.loader),
        "steps": metrics["steps"],
        "batch size": options.batch_size,
        "peak learning rate": trainer.options.optimizer.lr,
        **objective,
        "final L1": f"{metrics['preview_l1']:.4f}",
    }
    save_pretrained(task.model.encoder, run.model, {"pretraining": provenance})
    write_report(trainer, metrics)
    write_json(run.metrics, metrics)
    if metrics.get("skipped_samples"):
        log.warning(f"{metrics['skipped_samples']} samples of corrupt shards were replaced by others.")
    log.info(f"The loss went from {metrics['loss_first']:.4f} to {metrics['loss_last']:.4f}.")
    log.info(f"Model:  {run.model}\nReport: {run.report}")
    return metrics


def _evaluate_images(task: PretrainingTask, metrics: dict[str, Any]) -> tuple[dict[str, Any], ReportWriter]:
    """Add the preview and the probes to `metrics`. Return the model card's entries on the objective."""
    options, model, preview = task.options, task.model, task.create_preview()
    metrics |= {"preview_l1": preview.loss, "floors": {"visible_mean_l1": preview.baseline_loss}}
    if probe := task.online_probe:
        accuracies = probe.evaluate_encoder(model.encoder)
        intervals = {name: probe.compute_interval(accuracy) for name, accuracy in accuracies.items()}
        metrics["floors"]["logistic_regression"] = {"oa": accuracies.pop("floor")}
        metrics["floor_intervals"] = {"logistic_regression": {"oa": intervals.pop("floor")}}
        metrics |= accuracies | {"intervals": intervals}
    heads = {"texture": model.texture, "two views": model.projector, "distillation": model.translator}
    mask, loss_name = options.mask, " + ".join(["L1", *(name for name, head in heads.items() if head)])
    objective = {
        "image size": options.image_size,
        "masks": f"{'up to ' * mask.vary}{mask.ratio:.0%}, {mask.kind}, in units of {model.masks.unit} px",
        "loss": loss_name,
        **({"teacher": task.teacher_name} if task.teacher_name else {}),
    }
    return objective, partial(write_pretraining_report, preview=preview, loss_name=loss_name)


def _evaluate_series(task: SeriesPretrainingTask, metrics: dict[str, Any]) -> tuple[dict[str, Any], ReportWriter]:
    """As `_evaluate_images`."""
    mask, preview = task.options.mask, task.create_preview()
    metrics |= {"preview_l1": preview.loss, "floors": {"interpolation_l1": preview.baseline_loss}}
    masks = f"{'up to ' * mask.vary}{mask.ratio:.0%} of up to {task.loader.date_count} dates"
    return {"masks": masks, "loss": "L1"}, partial(write_series_report, preview=preview)
