"""Thread limits for this process, and a thread-parallel map."""

__lazy_modules__ = ["joblib"]

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from joblib import cpu_count
from threadpoolctl import threadpool_limits

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


def count_available_threads() -> int:
    """Return `OMP_NUM_THREADS`, which is set in workers, or else the core count that affinity and cgroups allow."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit), cpu_count()) if limit.isdigit() and int(limit) else cpu_count(only_physical_cores=True)


def limit_threads(thread_count: int) -> None:
    """Set the thread count of native libraries, both those already loaded and those loaded later."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(thread_count)))
    threadpool_limits(thread_count)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """Yield `function(item)` in order, buffering only a few results. `function` should release the GIL."""
    thread_count = count_available_threads()
    if thread_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
