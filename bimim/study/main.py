"""Run a table of configurations over several seeds, and report them side by side."""

import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout
from joblib import Parallel, delayed

from bimim.cli import configure_logging, dispatch_command
from bimim.errors import UserError, format_flag, format_truncated_list, require, require_positive
from bimim.options import extract_data_paths, parse, read_recipe
from bimim.study.rows import MAX_RUNS, Row, read_rows
from bimim.study.table import RowResult, write_tables
from bimim.utils.files import check_output_path, list_directory, write_json, write_text

log = logging.getLogger(__name__)
_MARKER_FILE = ".study"
_CALIBRATION_STEPS = 20


@dataclass(kw_only=True)
class StudyOptions:
    """Any other option, such as --data, is passed to every run and overrides the study's. Rerun to resume."""

    study: str = ""
    out: str | None = None
    """The output directory for the runs and the table."""
    seeds: int | None = None
    """The number of seeds for each row. It overrides the study's."""
    only: str | None = None
    """Run only the rows whose names contain this text."""
    shards: list[str] | str | None = None
    """The shards for rows that pretrain first."""
    jobs: int = 1
    """The number of parallel runs, which are distributed over the GPUs. For small models on a CPU, use one per core."""

    def __post_init__(self) -> None:
        require(self.out, "Give an output directory for the study with --out.")
        require_positive(self, "seeds", "jobs")


def main(arguments: Sequence[str]) -> None:
    study_arguments, run_arguments = _split_arguments(arguments)
    options = parse(StudyOptions, study_arguments, "study", positional=["study"])
    shards = [options.shards] if isinstance(options.shards, str) else options.shards or []
    directory, text = check_output_path(str(options.out), shards), read_recipe(options.study, "study", "The study")
    rows = _select_rows(read_rows(yaml.safe_load(text), options.study), options)
    is_study = (directory / _MARKER_FILE).is_file()
    require(is_study or not list_directory(directory), f"{directory} holds something other than a study.")
    needs_shards = any(row.pretrain is not None for row in rows)
    require(shards or not needs_shards, f"Rows of {options.study} pretrain first. Give their shards with --shards.")
    write_text(directory / _MARKER_FILE, text)
    runner = Runner(directory, run_arguments, shards, _list_gpus() if options.jobs > 1 else [])
    # Ordered by seed, so that an error in any row is raised before a second seed is run.
    runs = sorted(((row, seed) for row in rows for seed in range(row.seeds)), key=lambda run: run[1])
    results = {row.label: RowResult(row, runner.get_run_directory(row, 0), []) for row in rows}
    with Parallel(options.jobs, return_as="generator", batch_size=1) as parallel:
        timed_rows = {row.label: row for row in rows if row.seconds}
        calibrated = parallel(delayed(runner.calibrate_step_count)(row) for row in timed_rows.values())
        step_counts = dict(zip(timed_rows, calibrated, strict=True))
        if None in step_counts.values():
            return
        run_metrics = parallel(delayed(runner.run_seed)(row, seed, step_counts.get(row.label)) for row, seed in runs)
        for (row, _), metrics in zip(runs, run_metrics, strict=False):
            if metrics is None:
                return
            results[row.label].runs.append(metrics)
    print(write_tables(directory, Path(options.study).stem, list(results.values())))
    log.info(f"Report: {directory / 'report.html'}")


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments of the study itself, and those that are passed to its runs."""
    study_flags = {"-h", "--help", "--help-all", *(format_flag(field.name) for field in fields(StudyOptions))}
    study_arguments, run_arguments, flag = list[str](), list[str](), "--study"
    for argument in arguments:
        flag = argument.partition("=")[0] if re.match(r"--|-h$", argument) else flag
        require(flag not in ("--seed", "--repeats"), "A study chooses the seeds. Give their number with --seeds.")
        (study_arguments if flag in study_flags else run_arguments).append(argument)
    return study_arguments, run_arguments


def _select_rows(rows: list[Row], options: StudyOptions) -> list[Row]:
    selected = [row for row in rows if (options.only or "").lower() in row.label.lower()]
    labels = format_truncated_list((row.label for row in rows), 20)
    require(selected, f"{options.study} has no such row. It has {labels or 'none'}.")
    for row in selected:
        row.seeds = options.seeds or row.seeds
    require(sum(row.seeds for row in selected) <= MAX_RUNS, f"A study is limited to {MAX_RUNS:,} runs.")
    return selected


def _list_gpus() -> list[str]:
    import torch

    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_devices.split(",") if visible_devices else [*map(str, range(torch.cuda.device_count()))]


@dataclass(frozen=True)
class Runner:
    """Executes runs in this process or in a worker. Its methods return None after a stop request."""

    directory: Path
    run_arguments: list[str]  # for every fine-tuning or probe run
    shards: list[str]
    gpus: list[str]  # distributed over the workers

    def calibrate_step_count(self, row: Row) -> int | None:
        """Return the step count that takes `row.seconds`. It is measured once and stored, so that runs can resume."""
        assert row.seconds
        path = self.directory / row.directory_name / "length.json"
        if not path.is_file():
            self._start_run(f"{row.label}: timing {_CALIBRATION_STEPS} steps")
            with TemporaryDirectory(dir=self.directory) as run_directory:
                if not (metrics := self._run_pretraining(row, 0, run_directory, _CALIBRATION_STEPS)):
                    return None
            write_json(path, {"steps": max(round(row.seconds * _CALIBRATION_STEPS / _compute_seconds(metrics)), 1)})
        return json.loads(path.read_bytes())["steps"]

    def run_seed(self, row: Row, seed: int, step_count: int | None) -> dict[str, Any] | None:
        """Return the metrics of `row` for `seed`, with the training time of both stages as `seconds`."""
        self._start_run(f"{row.label}, seed {seed}")
        row_arguments = shlex.split(row.options)
        if extract_data_paths(self.run_arguments)[0]:  # it replaces the row's --data, and does not add to it
            row_arguments = extract_data_paths(row_arguments)[1]
        arguments, init, seconds = [*row_arguments, *self.run_arguments], row.init, 0.0
        if row.pretrain is not None:
            init = str(self.directory / row.directory_name / f"pretrain-{seed}")
            if not (metrics := self._run_pretraining(row, seed, init, step_count)):
                return None
            seconds = _compute_seconds(metrics)
        if row.command == "probe":
            arguments.insert(0, init or "random")
        elif init:
            arguments.append(f"--init={init}")
        arguments += [f"--seed={seed}", f"--out={self.get_run_directory(row, seed)}"]
        metrics = dispatch_command([row.command, *arguments])
        return metrics and metrics | {"seconds": seconds + _compute_seconds(metrics)}

    def get_run_directory(self, row: Row, seed: int) -> Path:
        return self.directory / row.directory_name / f"seed-{seed}"

    def _run_pretraining(
        self, row: Row, seed: int, run_directory: str, step_count: int | None
    ) -> dict[str, Any] | None:
        arguments = [
            *shlex.split(row.pretrain or ""),
            "--data",
            *self.shards,
            f"--seed={seed}",
            f"--out={run_directory}",
        ]
        arguments += [f"--steps={step_count}"] if step_count else []
        return _import_main(row.program)(arguments) if row.program else dispatch_command(["pretrain", *arguments])

    def _start_run(self, title: str) -> None:
        configure_logging()
        log.info(f"\n{title}")
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[_acquire_worker_index(self.directory)[0] % len(self.gpus)]


@cache
def _acquire_worker_index(directory: Path) -> tuple[int, BaseFileLock]:
    """Return the lowest index that no other worker holds. The cached lock holds it until this process exits."""
    index = 0
    while True:
        with suppress(Timeout):
            return index, FileLock(directory / f".worker-{index}").acquire(blocking=False).lock
        index += 1


def _import_main(module: str) -> Any:
    sys.path.append(os.getcwd())  # as `python -m` would
    try:
        return import_module(module).main
    except (ImportError, AttributeError) as error:
        raise UserError(f"The program {module} cannot be run ({error}). Start the study in its directory.") from None


def _compute_seconds(metrics: dict[str, Any]) -> float:
    """Return the duration of training, without start-up and evaluation."""
    return metrics["samples_seen"] / metrics["images_per_second"] if metrics.get("images_per_second") else 0.0
