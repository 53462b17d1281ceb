"""The ranks of a run: their process group, actions on rank 0, stop requests and lost ranks."""

import atexit
import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object

from bimim.errors import UserError
from bimim.runtime.global_state import is_cuda_enabled, preserve_global_state
from bimim.runtime.options import ComputeOptions
from bimim.runtime.precision import is_launched_by_accelerate, tune_device
from bimim.runtime.transfer import select_device

Result = TypeVar("Result")
_LOST_RANK = re.compile(r"Connection (closed|reset)|Broken pipe|Timed out|timeout|remote process exited", re.IGNORECASE)
_STOP_SIGNALS, _HEARTBEAT_SECONDS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT), 0.5


@contextmanager
def initialize_distributed(options: ComputeOptions) -> Iterator[Accelerator]:
    """Connect the launched ranks and tune their device. The `Accelerator` is valid only within the block.

    The global state is restored afterwards. The process group stays open until the process exits, so that a launched
    script can make several calls.
    """
    is_cpu, launched_count = not is_cuda_enabled(), int(os.environ.get("WORLD_SIZE", 1))
    backend, timeout = "gloo" if is_cpu else "nccl", timedelta(seconds=options.timeout)
    handlers = [InitProcessGroupKwargs(backend=backend, timeout=timeout)] if launched_count > 1 else []
    atexit.unregister(_destroy_process_group)  # after an error, it could wait for a lost rank
    try:
        with preserve_global_state():
            # The trainer applies precision and compilation itself, so that a model is the same inside and outside it.
            accelerator = Accelerator(cpu=is_cpu, mixed_precision="no", dynamo_backend="no", kwargs_handlers=handlers)
            _check_launch(accelerator, launched_count)
            options.check_ranks(launched_count)
            if not accelerator.is_main_process:
                logging.getLogger("bimim").setLevel(logging.ERROR)
            tune_device(accelerator.device, options.threads)
            yield accelerator
    except torch.OutOfMemoryError:
        remedy = "Raise --accumulate, which does not change the result, or add --gradient-checkpointing."
        raise UserError(f"The device ran out of memory. {remedy}") from None
    except RuntimeError as error:
        if launched_count == 1 or not _LOST_RANK.search(str(error)):
            raise
        raise ConnectionError(
            f"Rank {os.environ.get('RANK')} lost contact with another rank, which died or was unresponsive for "
            f"{options.timeout:g} s. Run the same command again to resume. ({error})"
        ) from None
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _check_launch(accelerator: Accelerator, launched_count: int) -> None:
    if accelerator.num_processes != launched_count:
        raise UserError(
            f"{launched_count} ranks were launched, but this one is in a group of {accelerator.num_processes}, so "
            "each would train alone. Launch them as docs/cluster.md shows."
        )
    if (distributed_type := accelerator.distributed_type.value) not in ("NO", "MULTI_GPU", "MULTI_CPU"):
        raise UserError(
            f"accelerate is configured for {distributed_type}, but BIMIM supports only data parallelism. "
            "Launch with --config_file configs/accelerate/one_node.yaml."
        )


def run_on_main(accelerator: Accelerator, action: Callable[[], Result]) -> Result:
    """Call `action` on rank 0. Every rank returns its result, or raises its `UserError` or `OSError` as `UserError`."""
    outcome = _capture_outcome(action) if accelerator.is_main_process else (None, None)
    return _unpack_outcome(*broadcast_object_list([*outcome]))


def run_with_heartbeat(accelerator: Accelerator, action: Callable[[], Result]) -> Result:
    """As `run_on_main`, but the other ranks wait for as long as rank 0 is alive. `action` must use no collective."""
    with _exchange_heartbeats(accelerator):
        outcome = _capture_outcome(action) if accelerator.is_main_process else (None, None)
    return _unpack_outcome(*broadcast_object_list([*outcome]))


def run_on_all(accelerator: Accelerator, action: Callable[[], object]) -> None:
    """Call `action`, which must use no collective, on every rank. All wait for it, and raise the first error."""
    with _exchange_heartbeats(accelerator):
        _, message = _capture_outcome(action)
    _unpack_outcome(None, next((text for text in gather_object([message]) if text is not None), None))


def _capture_outcome(action: Callable[[], Any]) -> tuple[Any, str | None]:
    """Return the result of `action`, and the message of its `UserError` or `OSError`."""
    try:
        return action(), None
    except (UserError, OSError) as error:
        return None, str(error)


def _unpack_outcome(result: Any, message: str | None) -> Any:
    if message is not None:
        raise UserError(message)
    return result


@contextmanager
def _exchange_heartbeats(accelerator: Accelerator) -> Iterator[None]:
    """Wait until every rank has left the block. Meanwhile they exchange messages, so that no collective times out."""
    finished = threading.Event()

    def exchange_until_finished() -> None:
        with select_device(accelerator.device):
            running_count = torch.ones(1, device=accelerator.device)
            while accelerator.num_processes > 1 and running_count.item():
                dist.all_reduce(running_count.fill_(not finished.wait(_HEARTBEAT_SECONDS)))

    with ThreadPoolExecutor(1) as pool:
        heartbeats = pool.submit(exchange_until_finished)
        try:
            yield
        finally:
            finished.set()
            heartbeats.result()


@contextmanager
def watch_stop_requests(stop_file: Path | None) -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a signal has arrived, `stop_file` exists, or the launcher has exited.

    Only the main thread can handle signals. A second SIGINT raises `KeyboardInterrupt`, except under a launcher.
    """
    received_signals, launcher_id = set[int](), os.getppid()

    def record_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals and not is_launched_by_accelerate():
            raise KeyboardInterrupt
        received_signals.add(signal_number)

    def is_stop_requested() -> bool:
        # The single-process launcher forwards no signal: it exits and would leave the training running.
        is_orphaned = is_launched_by_accelerate() and os.getppid() != launcher_id
        return bool(received_signals) or is_orphaned or (stop_file is not None and stop_file.exists())

    with ExitStack() as restorers:
        for signal_number in _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(signal_number) is not None:  # a handler that was installed from C could not be restored
                restorers.callback(signal.signal, signal_number, signal.signal(signal_number, record_signal))
        yield is_stop_requested
