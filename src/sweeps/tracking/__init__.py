"""Mirrors the store into MLflow and Optuna, and copies back what users change there. Nothing else writes to either."""

import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from sweeps.core.files import compute_digest, read_cached, write_text
from sweeps.core.process import default_environment, silence_loggers
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking.databases import set_aside_if_damaged
from sweeps.tracking.server_errors import describe_failure
from sweeps.tracking.uris import OFFLINE, get_remote_uri, load_mlflow_ids

if TYPE_CHECKING:
    from sweeps.tracking.mlflow_runs import MlflowRuns

log = logging.getLogger(__name__)


class Tracker:
    """Syncs a store to MLflow and Optuna. A failure never stops training: it is logged once, and a later call syncs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.failing = False
        self.interrupted = False  # if set, folds are left to the next command, but run statuses are still synced
        self._lock = FileLock(store.locks / "tracking.lock")
        self._stamp_path, self._pull_time_path = store.cache / "mirrored.json", store.root / "store" / "pulled.json"

    @cached_property
    def _mlflow(self) -> "MlflowRuns":
        from sweeps.tracking.mlflow_runs import MlflowRuns

        return MlflowRuns(self.store, lambda: self.interrupted, self._read_pull_time)

    def sync_if_idle(self) -> None:
        """Sync every run, unless the store is empty or read-only, or a command is training and syncs them itself."""
        if self.store.is_read_only or not self.store.runs.directory.exists():
            return
        if self.store.runs.is_in_use():
            self.store.runs.close_abandoned()
        else:
            self.sync_all()

    def sync_all(self) -> None:
        """Sync every run in the store to MLflow and Optuna."""
        self.store.runs.close_abandoned()

        def sync_mirrors() -> None:
            self._pull_edits()
            self._mlflow.sync_all()
            if not self.interrupted:
                runs_digest = self._digest_runs()
                self._sync_studies()
                stamp = {"databases": self._digest_databases(), "runs": runs_digest}
                write_text(self._stamp_path, json.dumps(stamp), durable=False)

        # The stamp of the last full sync lets a quick command skip importing MLflow.
        stamp = {"databases": self._digest_databases(), "runs": self._digest_runs()}
        if get_remote_uri() or read_cached(self._stamp_path) != stamp:
            self._attempt_sync(sync_mirrors)
        elif max((run.used for run in self.store.runs.list_runs()), default=0) > self._read_pull_time():
            write_text(self._pull_time_path, str(time.time()), durable=False)

    def add_model(self, run: Run, directory: Path) -> str | None:
        """Log the bundle in `directory` under `run`, and return its model URI, or None on failure."""
        if self.store.is_read_only:
            return None
        has_mirror = get_remote_uri() or (self.store.root / "mlflow.db").exists()
        ids = load_mlflow_ids(self.store).get(run.token) if has_mirror else None
        # A run that MLflow has already needs no lock, which training holds.
        return self._attempt_sync(lambda: self._mlflow.log_directory(run, directory, ids and ids.run_id), lock=not ids)

    def sync_run(self, experiment: str, run_id: str, include_studies: bool) -> None:
        """Sync one run to MLflow and, if `include_studies` is set, users' edits and all studies too."""

        def sync_mirrors() -> None:
            if include_studies:
                self._pull_edits()
            if run := self.store.runs.get(experiment, run_id):
                self._mlflow.sync_run(run)
            if include_studies:
                self._sync_studies()

        self._attempt_sync(sync_mirrors)

    def _pull_edits(self) -> None:
        start_time = time.time()
        self._mlflow.pull_edits()
        write_text(self._pull_time_path, str(start_time), durable=False)

    def _read_pull_time(self) -> float:
        """Return when MLflow was last read. A run that was trained since then is not hidden by an older deletion."""
        return read_cached(self._pull_time_path) or math.inf

    def _sync_studies(self) -> None:
        from sweeps.tracking.optuna_studies import sync_studies

        self._mlflow.add_parent_tags(sync_studies(self.store))

    def _attempt_sync[R](self, sync: Callable[[], R], *, lock: bool = True) -> R | None:
        """Return the result of `sync`, or None after a failure, of which the first in a row is logged."""
        try:
            with (
                self._lock if lock else nullcontext(),
                default_environment(OFFLINE),
                silence_loggers("mlflow", "alembic", "urllib3"),
            ):
                result = self._sync_with_repair(sync)
        except Exception as error:
            if not self.failing:
                log.warning(
                    "Tracking is behind (%s). Results are safe in %s, and the next sweeps command syncs them.",
                    describe_failure(error),
                    self.store.root.name,
                )
            self.failing = True
            return None
        self.failing = False
        return result

    def _sync_with_repair[R](self, sync: Callable[[], R]) -> R:
        try:
            return sync()
        except Exception:
            self.__dict__.pop("_mlflow", None)
            if not [path for path in list(self.store.root.glob("*.db")) if set_aside_if_damaged(path)]:
                raise
        return sync()

    def _digest_runs(self) -> str:
        states = [(run.token, run.state) for run in self.store.runs.list_runs()]
        return compute_digest(states, sorted(self.store.runs.removals.list_tokens()))

    def _digest_databases(self) -> str:
        stats = [path.stat() for path in sorted(self.store.root.glob("*.db"))]
        return compute_digest(str(self.store.root), bool(get_remote_uri()), [(s.st_size, s.st_mtime_ns) for s in stats])
