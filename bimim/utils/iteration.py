"""Progress bars, and an ordered map with bounded prefetching."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def create_progress_bar(title: str, **options: Any) -> Any:
    """Return a bar that is redrawn every 0.2 s in a terminal or a notebook, and every 20 s in a log file."""
    from tqdm.auto import tqdm  # it imports asyncio, which commands without a bar do not need

    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 20
    return tqdm(desc=title, mininterval=interval, maxinterval=60, dynamic_ncols=True, **options)


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, prefetch_count: int | None = None
) -> Generator[Result, None, None]:
    """Like `map`, but compute up to `prefetch_count` results in advance: by default two for each thread."""
    if thread_count == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (prefetch_count or 2 * thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
