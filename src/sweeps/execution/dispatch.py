"""Dispatches tasks to workers. File locks prevent concurrent commands from running the same task twice."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock, Timeout

from sweeps.core.errors import WorkerRefusedError
from sweeps.core.files import remove_if_closed
from sweeps.execution import POLL_SECONDS, TaskCancelledError, Workers, is_never_cancelled
from sweeps.execution.devices import DeviceChoice, get_device_choice, use_device
from sweeps.execution.progress import Progress

_RANKED_WORK_COUNT = 64  # of the earliest added, among which the next task is chosen


@dataclass(eq=False, kw_only=True)
class Task[R]:
    """A unit of work. `run` is pickled for a worker; the callbacks run in this process.

    Tasks with the same `name` give the same result. For progress estimates, a task is `size` units of `work`, each
    expected to take `estimated_seconds`.
    """

    name: str
    run: Callable[[], R]
    is_needed: Callable[[], bool]  # called just before submission, as another command may have run the task
    on_result: Callable[[R], None]
    on_error: Callable[[Exception], None]
    work: Hashable
    size: int
    estimated_seconds: float
    scratch: Sequence[Path] = ()
    is_cancelled: Callable[[], bool] = is_never_cancelled  # polled from any thread; then `on_error` is called
    on_start: Callable[[], None] = lambda: None
    on_done: Callable[[], None] = lambda: None  # called after success, failure or a skip
    gpu: bool = False  # whether it goes to a GPU worker, of which there must be some
    ended: bool = False


class Dispatcher:
    """Starts tasks only during a call to `finish`: first those of the work that is expected to end soonest.

    A task stays locked until its result is stored. A task that another command has locked is requeued.
    """

    def __init__(self, workers: Workers, locks: Path, progress: Progress) -> None:
        self.workers, self.locks, self.progress = workers, locks, progress
        self._pending: dict[bool, dict[Hashable, deque[Task[Any]]]] = {True: {}, False: {}}  # by `gpu` and `work`
        self._poll_time, self._candidate_count = time.monotonic(), _RANKED_WORK_COUNT
        self._running: dict[Future[tuple[Any, float]], tuple[Task[Any], BaseFileLock]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for _, lock in self._running.values():
            _release_lock(lock)

    def add(self, tasks: Sequence[Task[Any]]) -> None:
        for task in tasks:
            self.progress.add_planned_folds(task.work, task.size, task.estimated_seconds)
            self._enqueue(task)

    @contextmanager
    def keep_order(self) -> Iterator[None]:
        """Start work in the order added. A search waits for its oldest trial, so deferring that idles the workers."""
        self._candidate_count = 1
        try:
            yield
        finally:
            self._candidate_count = _RANKED_WORK_COUNT

    def finish(self, tasks: Sequence[Task[Any]]) -> None:
        """Block until `tasks` have ended. Idle workers meanwhile start later tasks."""
        for task in tasks:
            while not task.ended:
                self._submit_pending(True, self.workers.gpu_size)
                self._submit_pending(False, self.workers.size)
                if any(self._pending.values()) and not self._running:
                    time.sleep(0.2)
                for future in wait(self._running, timeout=POLL_SECONDS, return_when=FIRST_COMPLETED).done:
                    self._collect_result(future)
                if time.monotonic() - self._poll_time > POLL_SECONDS:
                    self._end_cancelled_tasks()

    def _enqueue(self, task: Task[Any]) -> None:
        self._pending[task.gpu].setdefault(task.work, deque()).append(task)

    def _submit_pending(self, gpu: bool, size: int) -> None:
        queues, locked_tasks = self._pending[gpu], []
        if queues:
            self.progress.workers = size
        while queues and sum(task.gpu == gpu for task, _ in self._running.values()) < size:
            work = min(islice(queues, self._candidate_count), key=self.progress.rank_work)
            task = queues[work].popleft()
            if not queues[work]:
                del queues[work]
            lock = FileLock(self.locks / f"{task.name}.task")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                locked_tasks.append(task)
                continue
            self.progress.start(task, task.work, task.size, task.scratch)
            if not task.is_needed():
                self._end_task(task, lock, None)
            elif task.is_cancelled():
                self._cancel_task(task, lock)
            else:
                task.on_start()
                run = partial(_run_timed, task.run, get_device_choice())
                self._running[self.workers.submit(run, gpu, task.is_cancelled)] = task, lock
        for task in locked_tasks:
            self._enqueue(task)

    def _end_cancelled_tasks(self) -> None:
        """End the cancelled tasks that wait, and abandon those that their workers have not interrupted."""
        check_once = cache(lambda is_cancelled: is_cancelled())  # the tasks of a run share one function
        for future, (task, lock) in list(self._running.items()):
            if not future.done() and check_once(task.is_cancelled):
                del self._running[future]
                self._cancel_task(task, lock)
        waiting_tasks = [task for queues in self._pending.values() for queue in queues.values() for task in queue]
        self._pending = {True: {}, False: {}}
        for task in waiting_tasks:
            if check_once(task.is_cancelled):
                self.progress.start(task, task.work, task.size)
                self._cancel_task(task, None)
            else:
                self._enqueue(task)
        self._poll_time = time.monotonic() + 1e-3 * len(waiting_tasks)

    def _cancel_task(self, task: Task[Any], lock: BaseFileLock | None) -> None:
        task.on_error(TaskCancelledError())
        self._end_task(task, lock, None)

    def _collect_result(self, future: Future[tuple[Any, float]]) -> None:
        task, lock = self._running[future]
        if isinstance(error := future.exception(), Exception) and not isinstance(error, WorkerRefusedError):
            seconds = None
            task.on_error(error)
        else:
            result, seconds = future.result()
            task.on_result(result)
        del self._running[future]
        self._end_task(task, lock, seconds)

    def _end_task(self, task: Task[Any], lock: BaseFileLock | None, seconds: float | None) -> None:
        if lock:
            _release_lock(lock)
        self.progress.finish(task, seconds)
        task.ended = True
        task.on_done()


def _run_timed[R](run: Callable[[], R], device: DeviceChoice) -> tuple[R, float]:
    start_time = time.perf_counter()
    with use_device(device):
        return run(), time.perf_counter() - start_time


def _release_lock(lock: BaseFileLock) -> None:
    remove_if_closed(Path(lock.lock_file))
    lock.release()
