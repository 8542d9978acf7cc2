"""Syncs runs to MLflow and Optuna in a subprocess, concurrently with training.

A thread would take the GIL from training, and would import MLflow while training imports torch, which is not safe.
The process reads one line of JSON from stdin for each run to sync, and writes one line to stdout for each notice.
"""

import gc
import json
import logging
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking import Tracker
from sweeps.tracking.uris import get_remote_uri

log = logging.getLogger(__name__)

_FINISH, _INTERRUPT = "finish", "interrupt"
_POLL_SECONDS = 10  # between retries, and between updates of the running folds' curves
_STUDY_INTERVAL_SECONDS = 60  # between updates of Optuna's studies
# If MLflow is already imported, as in a notebook, shorter work is synced in-process when it ends.
_SPAWN_DELAY_SECONDS = 10


class SyncWorker:
    """Manages the sync subprocess. On any exit from its block, the store is synced or the failure has been logged."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._environment = dict(os.environ)  # with the credentials, which are hidden during training
        self._process: subprocess.Popen[str] | None = None
        self._timer = threading.Timer(_SPAWN_DELAY_SECONDS, self._spawn_process)
        self._relay_thread = threading.Thread(target=self._relay_notices, daemon=True)

    def __enter__(self) -> Self:
        if "mlflow" in sys.modules:
            self._timer.start()
        return self

    def request_sync(self, run: Run) -> None:
        """Queue `run` for syncing, starting the subprocess if it is due."""
        if not self._process and not self._timer.ident:
            self._spawn_process()
        self._send([run.experiment, run.id])

    def _spawn_process(self) -> None:
        code = (
            f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import run_sync_loop; run_sync_loop(sys.argv[1])"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-X", "utf8", "-c", code, str(self.tracker.store.root)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            env=self._environment,
            start_new_session=True,  # only the parent receives Ctrl-C, and then sends _INTERRUPT
        )
        self._relay_thread.start()

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._timer.ident:
            self._timer.cancel()
            self._timer.join()
        self.tracker.interrupted = error_type is not None
        if self._process:
            self._send(_INTERRUPT if error_type else _FINISH)
            self._relay_thread.join()
        if not self._process or self._process.wait():
            self.tracker.sync_all()

    def _send(self, message: object) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # if the subprocess has exited, __exit__ syncs in-process
                os.write(self._process.stdin.fileno(), f"{json.dumps(message)}\n".encode())

    def _relay_notices(self) -> None:
        for line in (self._process and self._process.stdout) or ():
            log.warning("%s", line.rstrip())


def run_sync_loop(root: str) -> None:
    """Sync the runs requested on stdin from the store at `root`. This is the subprocess's entry point."""
    gc.set_threshold(50_000)  # garbage collection otherwise takes a tenth of MLflow's import time
    notice_handler = logging.StreamHandler(os.fdopen(os.dup(1), "w", encoding="utf-8"))
    os.dup2(2, 1)  # redirect stdout to stderr, so that other output is not relayed as a notice
    logging.getLogger("sweeps").addHandler(notice_handler)
    tracker, wake_event, stop_event = Tracker(Store(Path(root))), threading.Event(), threading.Event()
    requests: dict[tuple[str, str], None] = {}

    # On Windows, a thread that is blocked on the standard input can deadlock an import, so a duplicate is read.
    request_descriptor = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read_requests() -> None:
        with os.fdopen(request_descriptor, encoding="utf-8") as lines:
            for message in map(json.loads, lines):
                if message in (_FINISH, _INTERRUPT):
                    tracker.interrupted = message == _INTERRUPT
                    stop_event.set()
                else:
                    requests[tuple(message)] = None
                wake_event.set()
        os._exit(1)  # stdin was closed: the parent process was killed

    threading.Thread(target=read_requests, daemon=True).start()
    last_study_sync = -math.inf  # so that Optuna is imported during training, not after it
    poll_time = time.monotonic()
    priority_keys: list[tuple[str, str]] = []
    while not stop_event.is_set():
        wake_event.wait(max(0, poll_time - time.monotonic()))
        wake_event.clear()
        while not stop_event.is_set():
            if time.monotonic() >= poll_time:
                running_runs = [run for run in tracker.store.runs.list_runs() if run.status == "running"]
                priority_keys = [(run.experiment, run.id) for run in running_runs]
                poll_time = time.monotonic() + _POLL_SECONDS
            if not priority_keys and not requests:
                break
            # A copy of `requests`, as the other thread adds to it.
            run_key = priority_keys.pop() if priority_keys else list(requests)[0]  # noqa: RUF015
            requests.pop(run_key, None)
            if include_studies := time.monotonic() - last_study_sync > _STUDY_INTERVAL_SECONDS:
                last_study_sync = time.monotonic()
            tracker.sync_run(*run_key, include_studies)
            if tracker.failing:
                requests[run_key] = None
                if stop_event.is_set() and get_remote_uri():  # the command is waiting, and the next one catches up
                    os._exit(0)
                break
    tracker.sync_all()
    os._exit(0)
