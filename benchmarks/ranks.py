"""Ranks started from a fork server, with a file rendezvous so that nothing listens beyond loopback."""

import multiprocessing
import os
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["pretrain.main", "pretrain.run", "torch._dynamo"])


class RankGroup:
    """Runs `bimim <arguments>` in `rank_count` processes. Each calls `prepare_rank(rank)` before the command."""

    def __init__(
        self,
        rank_count: int,
        arguments: Sequence[object],
        directory: Path,
        prepare_rank: Callable[[int], None] | None = None,
    ) -> None:
        rendezvous_directory = directory / f"ranks-{uuid.uuid4().hex}"
        rendezvous_directory.mkdir(parents=True)
        self.log_paths = [rendezvous_directory / f"{rank}.log" for rank in range(rank_count)]
        self.processes = [
            _PROCESSES.Process(
                target=_run_rank,
                args=(rank, rank_count, [*map(str, arguments)], rendezvous_directory, prepare_rank),
                daemon=True,
            )
            for rank in range(rank_count)
        ]
        for process in self.processes:
            process.start()

    @property
    def output(self) -> str:
        return "".join(log_path.read_text() for log_path in self.log_paths if log_path.exists())

    @property
    def is_running(self) -> bool:
        return any(process.is_alive() for process in self.processes)

    def wait_until(self, condition: Callable[[], object], timeout_seconds: float = 120) -> None:
        """Return when `condition()` is true or all ranks have exited. Kill them and raise after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while self.is_running and not condition():
            if time.monotonic() > deadline:
                self.kill_processes()
                raise TimeoutError(self.output)
            time.sleep(0.005)

    def wait_for_exit(self, timeout_seconds: float = 180) -> list[int | None]:
        self.wait_until(lambda: False, timeout_seconds)
        return [process.exitcode for process in self.processes]

    def kill_processes(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _run_rank(
    rank: int,
    rank_count: int,
    arguments: list[str],
    rendezvous_directory: Path,
    prepare_rank: Callable[[int], None] | None,
) -> None:
    import torch

    from bimim.cli import main

    log_descriptor = os.open(rendezvous_directory / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", ACCELERATE_USE_CPU="true")
    if rank_count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE=str(rank_count), LOCAL_WORLD_SIZE=str(rank_count))
        torch.distributed.init_process_group(
            "gloo", f"file://{rendezvous_directory}/store", rank=rank, world_size=rank_count
        )
    if prepare_rank:
        prepare_rank(rank)
    main(arguments)
