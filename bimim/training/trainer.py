"""The training loop. A task supplies its model, batches, loss and evaluation."""

import logging
import math
import socket
from array import array
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from bimim.errors import UserError, require
from bimim.models.serialization import load_state_strictly
from bimim.runtime.collectives import all_reduce_sum, broadcast_weights
from bimim.runtime.compilation import KernelCache
from bimim.runtime.distributed import run_on_main, watch_stop_requests
from bimim.runtime.precision import uses_bfloat16
from bimim.runtime.transfer import pin_tensors, select_device, transfer_batches
from bimim.training import checkpoints
from bimim.training.options import TrainingOptions
from bimim.training.run_directory import RunDirectory
from bimim.training.task import Task, TensorBoardWriter
from bimim.training.updater import Updater
from bimim.utils.iteration import create_progress_bar, prefetch_map

log = logging.getLogger(__name__)
_MIN_COMPILED_STEPS = 2000  # in a shorter run, compilation costs more time than it saves
_MAX_QUEUED_STEPS = 2  # with a longer queue, the host would wait for data while the GPU still has work
_SLOW_RANK_WAIT_FRACTION = 0.1


@dataclass
class History:
    """The progress of a run. Each checkpoint stores these fields under their names."""

    losses: array = field(default_factory=lambda: array("f"))  # one for each step; NaN where the update was skipped
    counts: Counter[str] = field(default_factory=Counter)
    timed_steps: int = 0
    timed_seconds: float = 0.0
    waiting_seconds: float = 0.0  # of the rank that waited longest in each logging interval
    rank_wait_shares: list[float] = field(default_factory=list)  # since the run last started
    validation: list[tuple[int, float]] = field(default_factory=list)  # (step, selection metric)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def best_step(self) -> int:
        """The latest of the steps with the highest selection metric."""
        return max(reversed(self.validation), key=lambda entry: entry[1])[0]

    def has_consecutive_skipped_steps(self, step_count: int) -> bool:
        return self.step >= step_count and all(map(math.isnan, self.losses[-step_count:]))

    def should_stop_early(self, patience: int | None) -> bool:
        """Return whether `patience` evaluations have followed the first one with the highest selection metric."""
        values = [value for _, value in self.validation]
        return patience is not None and bool(values) and len(values) - 1 - values.index(max(values)) >= patience

    def export_state(self) -> tuple[dict[str, Any], checkpoints.TensorFiles]:
        state = {name: copy(value) for name, value in vars(self).items() if name not in ("losses", "best_weights")}
        files = {"losses": {"losses": torch.from_numpy(np.array(self.losses, np.float32))}}
        return state, files | ({"best": self.best_weights} if self.best_weights else {})

    @classmethod
    def from_state(cls, state: dict[str, Any], files: checkpoints.TensorFiles) -> "History":
        losses = array("f", files["losses"]["losses"].tolist())
        best_weights = {name: tensor.clone() for name, tensor in files.get("best", {}).items()}
        return cls(counts=Counter(state.pop("counts")), **state, losses=losses, best_weights=best_weights)


class Trainer:
    """Trains `task` for `step_count` steps, starting from the latest checkpoint in `run`."""

    def __init__(
        self, task: Task, options: TrainingOptions, step_count: int, accelerator: Accelerator, run: RunDirectory
    ) -> None:
        self._start_time = self._last_time = perf_counter()
        self.task, self.step_count, self.accelerator, self.run = task, step_count, accelerator, run
        self.device = accelerator.device
        if options.compile is None:
            options = replace(options, compile=self.device.type == "cuda" and step_count >= _MIN_COMPILED_STEPS)
        self.options = options
        self.updater = Updater(task, options, self.device, accelerator.process_index, accelerator.num_processes)
        self.history = self._restore_checkpoint()
        broadcast_weights(task.model)
        self._kernel_cache = KernelCache(run.path)
        self._queued_steps: deque[torch.cuda.Event] = deque()
        self._pending_checkpoint: Future[None] | None = None
        self.wait_seconds = 0.0  # for data, since the last `_record_steps`
        self._rank_wait_seconds = np.zeros(accelerator.num_processes)

    def train_model(self) -> bool:
        """Train to the end and return True, or save a checkpoint on a stop request and return False."""
        options, history, is_main = self.options, self.history, self.accelerator.is_main_process
        precision = "bfloat16" if uses_bfloat16(options.precision, self.device) else "float32"
        log.info(
            f"Training for {self.step_count:,} steps of {options.batch_size} images on {self.device.type} "
            f"in {precision}, world size {self.accelerator.num_processes}."
        )
        if options.compile:
            self._kernel_cache.load_kernels()
        progress_options = {"total": self.step_count, "initial": history.step, "unit": "step", "disable": not is_main}
        with (
            watch_stop_requests(self.run.stop_file if is_main else None) as is_stop_requested,
            TensorBoardWriter(self.run.tensorboard, history.step + 1) if is_main else nullcontext() as self._writer,
            ThreadPoolExecutor(1) as self._checkpoint_executor,
            create_progress_bar("Training", **progress_options) as self._progress,
            ExitStack() as cleanup,
            closing(self.read_batches(range(history.step, self.step_count))) as batches,
            torch.enable_grad(),
        ):
            cleanup.callback(self.updater.release_graph)
            is_finished = self._run_steps(batches, is_stop_requested)
            self._wait_for_checkpoint()
        self._report_slow_ranks()
        if not is_finished:
            log.info(f"Saved step {history.step} and stopped. Run the same command again to resume.")
            return False
        if is_main:
            self._kernel_cache.remove_kernels()
        if history.best_weights:
            self.task.model.load_state_dict(history.best_weights)
        self.task.model.eval()
        return True

    def compute_metrics(self) -> dict[str, Any]:
        """Return the entries of metrics.json that describe the training."""
        history, batch_size, seconds = self.history, self.options.batch_size, self.history.timed_seconds
        losses = [loss for loss in history.losses if math.isfinite(loss)]
        last_losses = losses[-min(max(len(losses) // 10, 1), 20) :]
        return {
            "world_size": self.accelerator.num_processes,
            "steps": history.step,
            "samples_seen": history.step * batch_size,
            "loss_first": losses[0] if losses else None,
            "loss_last": sum(last_losses) / len(last_losses) if losses else None,
            "images_per_second": history.timed_steps * batch_size / seconds if seconds else None,
            "data_wait_share": history.waiting_seconds / seconds if seconds else None,
            "data_wait_share_by_rank": history.rank_wait_shares,
            "skipped_steps": history.step - len(losses),
            **history.counts,
        }

    def read_batches(self, steps: range) -> Generator[list[Any], None, None]:
        """Yield this rank's micro-batches for each of `steps`, on the device."""

        def read_step(step: int) -> list[Any]:
            with select_device(self.device):
                batches = [self.task.read_batch(step, sample_range) for sample_range in self.updater.micro_batches]
                return pin_tensors(batches) if self.device.type == "cuda" else batches

        with closing(prefetch_map(read_step, steps, self.options.workers)) as host_batches:
            yield from transfer_batches(host_batches, self.device)

    def run_step(self, step: int, batches: Iterator[list[Any]]) -> Tensor:
        """Train on the next of `batches`. Return this rank's term of the loss and the gradient norm, on the device."""
        if len(self._queued_steps) == _MAX_QUEUED_STEPS:
            self._queued_steps.popleft().synchronize()
        start_time = perf_counter()
        batch = next(batches)
        self.wait_seconds += perf_counter() - start_time
        learning_rate = self.options.optimizer.compute_learning_rate(step, self.step_count)
        result = self.updater.run_update(step, batch, learning_rate)
        if self.device.type == "cuda":
            self._queued_steps.append(torch.cuda.current_stream().record_event())
        return result

    def _run_steps(self, batches: Iterator[list[Any]], is_stop_requested: Callable[[], bool]) -> bool:
        options, history, results = self.options, self.history, []
        record_every = 1 if self.device.type == "cpu" else options.log_every
        step = first_step = history.step
        is_early_stop = history.should_stop_early(self.task.patience)
        self.task.model.train()
        while step < self.step_count and not is_early_stop:
            results.append(self.run_step(step, batches))
            if step == first_step and options.compile and self.accelerator.is_main_process:
                self._kernel_cache.save_kernels()
            step += 1
            should_evaluate = step % self.task.evaluate_every == 0 or step == self.step_count
            should_save = step % options.save_every == 0 or step == self.step_count
            if not (should_evaluate or should_save or step % record_every == 0):
                continue
            should_stop = self._record_steps(results, is_stop_requested()) and step < self.step_count
            results.clear()
            if should_evaluate or should_save or should_stop:
                self._average_norm_statistics()
            if should_evaluate:
                self._evaluate_model()
                is_early_stop = history.should_stop_early(self.task.patience)
            if should_save or should_stop or is_early_stop:
                self._save_checkpoint()
            if should_stop:
                return False
        return True

    def _record_steps(self, results: list[Tensor], is_stop_requested: bool) -> bool:
        """Log the `results` of `run_step`, and return whether any rank has a stop request.

        This is the loop's only read from the device, and one collective carries all values.
        """
        options, history, count = self.options, self.history, len(results)
        local_losses, norms = torch.stack(results).T
        host_values = torch.zeros(self.accelerator.num_processes + 1, pin_memory=self.device.type == "cuda")
        host_values[self.accelerator.process_index], host_values[-1] = self.wait_seconds, is_stop_requested
        sums = all_reduce_sum(torch.cat([local_losses, host_values.to(self.device, non_blocking=True)])).tolist()
        losses, rank_wait_seconds, stop_request_count = sums[:count], sums[count:-1], sums[-1]
        seconds = self._add_elapsed_time()
        images_per_second, self.wait_seconds = count * options.batch_size / seconds, 0.0
        history.timed_steps += count
        history.waiting_seconds += max(rank_wait_seconds)
        self._rank_wait_seconds += rank_wait_seconds
        history.rank_wait_shares = (self._rank_wait_seconds / (self._last_time - self._start_time)).tolist()
        for loss, norm in zip(losses, norms.tolist(), strict=True):
            history.losses.append(loss if math.isfinite(norm) else math.nan)
            if self._writer and (history.step % options.log_every == 0 or history.step in (1, self.step_count)):
                scalars = {
                    "loss": loss,
                    "learning_rate": options.optimizer.compute_learning_rate(history.step - 1, self.step_count),
                    "gradient_norm": norm,
                    "images_per_second": images_per_second,
                    "data_wait_share": max(rank_wait_seconds) / seconds,
                }
                for name, value in scalars.items():
                    self._writer.add_scalar(f"train/{name}", value, history.step)
        self._progress.set_postfix_str(f"loss {losses[-1]:.4f}, {images_per_second:,.1f} images/s", refresh=False)
        self._progress.update(count)
        if history.has_consecutive_skipped_steps(min(options.max_skipped_steps, self.step_count)):
            raise UserError(
                f"The gradients were not finite in the updates up to step {history.step}, which were skipped. "
                f"The checkpoints in {self.run.checkpoints} are intact. Try a new run with a lower --optimizer.lr."
            )
        return stop_request_count > 0

    def _add_elapsed_time(self) -> float:
        """Add the wall time since the last call to the history, and return it."""
        previous_time, self._last_time = self._last_time, perf_counter()
        self.history.timed_seconds += self._last_time - previous_time
        return self._last_time - previous_time

    def _report_slow_ranks(self) -> None:
        fractions, hosts = self.history.rank_wait_shares, gather_object([socket.gethostname()])
        if len(hosts) == len(fractions) > 1 and max(fractions) > _SLOW_RANK_WAIT_FRACTION:
            rank = fractions.index(max(fractions))
            log.warning(
                f"Rank {rank} on {hosts[rank]} waited for data for {fractions[rank]:.0%} of the time, and the fastest "
                f"rank for {min(fractions):.0%}. Check that machine's storage, or raise --workers."
            )

    def _average_norm_statistics(self) -> None:
        """CPU ranks cannot synchronise batch norm, but they must all evaluate the model that is saved."""
        if self.accelerator.num_processes > 1:
            for name, statistic in self.task.model.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    statistic.copy_(self.accelerator.reduce(statistic, "mean"))

    @torch.no_grad()
    def _evaluate_model(self) -> None:
        model, history = self.task.model.eval(), self.history
        selection_metric = self.task.evaluate_model(history.step, self._writer)
        model.train()
        if selection_metric is not None:
            history.validation.append((history.step, selection_metric))
            if history.best_step == history.step:
                history.best_weights = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}

    def _save_checkpoint(self) -> None:
        """Start writing a checkpoint. A GPU continues training meanwhile; a CPU waits, as it has no idle core."""
        for counts in gather_object([self.updater.counts]):
            self.history.counts.update(counts)
        self.updater.counts.clear()
        self._wait_for_checkpoint()
        self._add_elapsed_time()  # a finished run reports this total, also when it is opened again
        if self.accelerator.is_main_process:
            state, files = self.history.export_state()
            files |= {"model": self.task.model.state_dict(), "optimizer": self.updater.optimizer.state_dict()}
            files = {stem: {name: value.cpu() for name, value in tensors.items()} for stem, tensors in files.items()}
            self._pending_checkpoint = self._checkpoint_executor.submit(
                checkpoints.save_checkpoint, self.run.checkpoints, self.history.step, state, files, self.options.keep
            )
        if self.device.type == "cpu":
            self._wait_for_checkpoint()

    def _wait_for_checkpoint(self) -> None:
        future, self._pending_checkpoint = self._pending_checkpoint, None
        run_on_main(self.accelerator, lambda: future and future.result())

    def _restore_checkpoint(self) -> History:
        path = run_on_main(self.accelerator, lambda: checkpoints.find_latest_checkpoint(self.run.checkpoints))
        if path is None:
            return History()
        require(path.is_dir(), f"A rank cannot access {path}. Put --out on storage that all machines share.")
        state, files = checkpoints.load_checkpoint(path)
        load_state_strictly(self.task.model, files["model"], path)
        self.updater.optimizer.load_state_dict(files["optimizer"])
        log.info(f"Resuming from {path}.")
        return History.from_state(state, files)
