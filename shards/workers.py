"""The worker processes of a shard build."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from time import sleep
from typing import Any

from joblib import Parallel

ParallelMap = Callable[[Callable[..., Any], Iterable[tuple]], Generator[Any, None, None]]


@contextmanager
def start_workers(worker_count: int, may_fork: bool) -> Iterator[ParallelMap]:
    """Yield an ordered `starmap` on `worker_count` processes.

    Forked workers skip the imports, which take as long as 1,000 chips. Forking is safe only in a single-threaded
    process without torch; `may_fork` is False when the process holds network connections. Otherwise joblib's
    loky starts the workers, which does not import the caller's script, so that needs no `__main__` guard.
    """
    is_fork_safe = sys.platform == "linux" and threading.active_count() == 1 and "torch" not in sys.modules
    if worker_count > 1 and may_fork and is_fork_safe:
        pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _watch_parent, (os.getpid(),))
        try:
            pool.submit(int).result()  # forks all workers before the caller starts a thread
            yield partial(_map_on_pool, pool)
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        with Parallel(worker_count, return_as="generator", max_nbytes=None, batch_size=1) as parallel:
            yield partial(_map_on_joblib, parallel)


def _watch_parent(parent_pid: int) -> None:
    """Exit this worker without a traceback on Ctrl-C, and when the parent process is killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_when_orphaned, daemon=True).start()


def _map_on_pool(pool: ProcessPoolExecutor, function: Callable, calls: Iterable[tuple]) -> Generator[Any, None, None]:
    yield from pool.map(function, *zip(*calls, strict=True))


def _map_on_joblib(parallel: Any, function: Callable, calls: Iterable[tuple]) -> Generator[Any, None, None]:
    results = parallel((function, arguments, {}) for arguments in calls)
    with warnings.catch_warnings(action="ignore", category=UserWarning), closing(results):
        yield from results
