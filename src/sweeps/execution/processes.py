"""Worker processes on this machine, which are restarted when they die."""

__lazy_modules__ = ["joblib.externals.loky.backend"]

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from importlib import import_module

import psutil
from joblib.externals.loky.backend import get_context

from sweeps.core.threads import limit_threads
from sweeps.execution import POLL_SECONDS, TaskCancelledError, WorkerDiedError
from sweeps.execution.gpus import Gpu, attach_gpu, is_gpu_memory_error

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3


class WorkerProcess:
    """One lazily started worker. Each has a separate process pool, so that a crash affects only its current task."""

    def __init__(self, threads: int, prepare_device: Callable[[], None] | None) -> None:
        self.threads, self.prepare_device = threads, prepare_device
        self.executor: ProcessPoolExecutor | None = None
        self.closed = False

    def preload(self, module_name: str) -> None:
        """Start the process, and import `module_name` in it without waiting."""
        self._start().submit(_load_module, module_name)

    def _start(self) -> ProcessPoolExecutor:
        # loky's processes are spawned without running the main script again, so it needs no `__main__` guard.
        self.executor = self.executor or ProcessPoolExecutor(
            1, get_context("loky"), _initialize_worker, (self.threads, self.prepare_device, os.getpid())
        )
        return self.executor

    def run[R](self, task: Callable[[], R], is_cancelled: Callable[[], bool]) -> R:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if self.closed:
                break
            try:
                future = self._start().submit(task)
                while not wait([future], POLL_SECONDS).done:
                    if is_cancelled():
                        self._kill_process()
                        raise TaskCancelledError
                return future.result()
            except BrokenExecutor:
                self.executor = None
                if attempt < MAX_ATTEMPTS and not self.closed:
                    log.warning("A worker died. Its work starts again on a new one.")
        raise WorkerDiedError(f"its worker died {MAX_ATTEMPTS} times, most likely for lack of memory")

    def close(self) -> None:
        self.closed = True
        self._kill_process()

    def _kill_process(self) -> None:
        executor, self.executor = self.executor, None
        if executor:
            for process in list((executor._processes or {}).values()):
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(process.pid).kill()
            executor.shutdown(cancel_futures=True)


class GpuProcess(WorkerProcess):
    """A worker with a fraction of a GPU's memory. A task that exceeds it runs again without that limit.

    `lock`, which the GPU's workers share, lets one such task run at a time. Ending the process frees its memory.
    """

    def __init__(self, threads: int, gpu: Gpu, lock: threading.Lock) -> None:
        super().__init__(threads, partial(attach_gpu, gpu, gpu.worker_count))
        self.gpu, self.lock = gpu, lock

    def run[R](self, task: Callable[[], R], is_cancelled: Callable[[], bool]) -> R:
        try:
            return super().run(task, is_cancelled)
        except Exception as error:
            if self.gpu.worker_count == 1 or not is_gpu_memory_error(error):
                raise
        self._kill_process()
        with self.lock:
            attach_shared_gpu, self.prepare_device = self.prepare_device, partial(attach_gpu, self.gpu, 1)
            try:
                return super().run(task, is_cancelled)
            finally:
                self._kill_process()
                self.prepare_device = attach_shared_gpu


def _initialize_worker(threads: int, prepare_device: Callable[[], None] | None, parent_pid: int) -> None:
    def exit_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):  # on Windows, os.getppid does not change when the parent dies
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent also receives SIGINT, and kills its workers
    limit_threads(threads)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch, which speed up wide layers by a tenth
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if prepare_device:
        prepare_device()


def _load_module(name: str) -> None:
    import_module(name)  # a module cannot be pickled as a task's result
