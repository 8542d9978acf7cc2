"""Logs the curves of long folds to their child runs while they train."""

from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Metric, RunInfo

from sweeps.core.files import PROGRESS_FILE, read_cached
from sweeps.store import Store
from sweeps.store.folds import StoredFold
from sweeps.store.runs import Run
from sweeps.tracking.mlflow_content import build_child_tags, compute_child_start_time, sanitise_key

_MIN_ELAPSED_SECONDS = 10  # a shorter fold is logged when it ends


class LiveCurves:
    def __init__(self, client: MlflowClient, store: Store) -> None:
        self.client, self.store = client, store
        self._last_epochs: dict[tuple[str, str], int] = {}

    def sync(self, run: Run, parent: RunInfo, child_ids: Mapping[StoredFold, str | None]) -> None:
        """Log the new points of the unfinished folds in `child_ids`, or end their child runs if `run` has ended."""
        for fold, child_id in child_ids.items():
            if run.status == "running":
                record = read_cached(self.store.get_scratch_directory(fold.evaluation_key, fold.key) / PROGRESS_FILE)
                if record and record.get("elapsed", 0) >= _MIN_ELAPSED_SECONDS:
                    self._log_curves(child_id or self._create_child(fold, parent), record["curves"], parent)
            elif child_id and not run.is_active:
                self.client.set_terminated(child_id, "KILLED")

    def _create_child(self, fold: StoredFold, parent: RunInfo) -> str:
        start_time = compute_child_start_time(fold, parent)
        return self.client.create_run(parent.experiment_id, start_time, build_child_tags(fold, parent)).info.run_id

    def _log_curves(self, child_id: str, curves: Mapping[str, list[tuple[int, float]]], parent: RunInfo) -> None:
        metrics = []
        for name, points in curves.items():
            last_epoch = self._last_epochs.get((child_id, name), -1)
            key = sanitise_key(name)
            metrics += [Metric(key, value, parent.start_time, epoch) for epoch, value in points if epoch > last_epoch]
            self._last_epochs[child_id, name] = max([last_epoch, *(epoch for epoch, _ in points)])
        self.client.update_run(child_id, "RUNNING")
        self.client.log_batch(child_id, metrics)
