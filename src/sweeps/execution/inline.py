"""Runs tasks in this process, which saves starting a worker."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from types import FrameType

from sweeps.execution import POLL_SECONDS, TaskCancelledError


class _Interrupt(BaseException):
    """Raised inside a cancelled task. A model's `except Exception` does not catch it."""


class Inline:
    size, gpu_size = 1, 0

    def submit[R](self, task: Callable[[], R], gpu: bool, is_cancelled: Callable[[], bool]) -> Future[R]:
        future: Future[R] = Future()
        try:
            with _interrupt_when(is_cancelled):
                result = task()
        except _Interrupt:
            future.set_exception(TaskCancelledError())
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)
        return future


@contextmanager
def _interrupt_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Raise `_Interrupt` in the block once `is_cancelled()`. That needs POSIX signals, and so the main thread."""
    if not hasattr(signal, "SIGUSR1") or threading.current_thread() is not threading.main_thread():
        yield
        return
    ended, thread_id = threading.Event(), threading.get_ident()

    def handle_signal(number: int, frame: FrameType | None) -> None:
        # An interrupted import would leave a broken module for the next task, and a finaliser discards exceptions.
        is_deferred = any(
            "importlib._bootstrap" in caller.f_code.co_filename or caller.f_code.co_name == "__del__"
            for caller, _ in traceback.walk_stack(frame)
        )
        if not ended.is_set() and not is_deferred:
            ended.set()
            raise _Interrupt

    def watch_task() -> None:
        while not ended.wait(POLL_SECONDS):
            if is_cancelled():
                signal.pthread_kill(thread_id, signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, handle_signal)
    (watcher := threading.Thread(target=watch_task, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, previous_handler)
