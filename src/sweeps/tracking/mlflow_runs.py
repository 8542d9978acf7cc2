"""Syncs the store's runs to MLflow. Every call is idempotent and safe to interrupt."""

__lazy_modules__ = ["sweeps"]

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunInfo, RunTag
from mlflow.entities import Run as MlflowRun

from sweeps.config.configuration import format_config
from sweeps.figures import plots
from sweeps.figures.performance import plot_performance
from sweeps.results.formatting import format_title
from sweeps.results.prediction_files import format_result_files
from sweeps.results.predictions import load_fold_results, load_predictions
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking import mlflow_content as content
from sweeps.tracking.live_curves import LiveCurves
from sweeps.tracking.mlflow_children import ClientRunWriter, RunWriter
from sweeps.tracking.mlflow_content import STATE_TAG
from sweeps.tracking.mlflow_edits import (
    NAME_TAG,
    NOTE_TAG,
    OPTIONAL_TAGS,
    WRITTEN_NAME_TAG,
    read_description,
    select_user_tags,
)
from sweeps.tracking.mlflow_file import SqlRunWriter, has_known_schema, open_database
from sweeps.tracking.mlflow_parents import Parents
from sweeps.tracking.mlflow_search import list_experiments
from sweeps.tracking.server_errors import RetryingClient
from sweeps.tracking.uris import VIEW_STATE_KEY, format_sqlite_uri, get_remote_uri

_TERMINAL_STATUSES = ("FINISHED", "FAILED", "KILLED")


class MlflowRuns:
    """Writes runs to MLflow. The caller holds the tracking lock. No folds are added while `is_interrupted()`."""

    def __init__(self, store: Store, is_interrupted: Callable[[], bool], get_pull_time: Callable[[], float]) -> None:
        self.store, self.is_interrupted = store, is_interrupted
        self.client, self.writer = _connect_to_mlflow(store)
        self._parents = Parents(self.client, self.writer, store, get_pull_time)
        self._live_curves = LiveCurves(self.client, store)

    def pull_edits(self) -> None:
        parents, experiments = self._parents.list_all(), list_experiments(self.client)
        for run in self.store.runs.list_runs():
            if parent := parents.get(run.token):
                self._parents.pull_edits(run, parent, experiments[parent.info.experiment_id])

    def sync_all(self) -> None:
        """Sync every run that was changed, hidden, restored or removed."""
        runs, parents = self.store.runs.list_runs(), self._parents.list_all()
        self._parents.purge_removed(parents)
        self._parents.save_ids({run.token: parents[run.token] for run in runs if run.token in parents})
        incomplete_ids = self.writer.list_parents_of_deleted()
        names = {run.experiment for run in runs}
        keys = {name: content.list_varying_keys([run for run in runs if run.experiment == name]) for name in names}
        for run in runs:
            parent = parents.get(run.token)
            if not parent or parent.data.tags.get(STATE_TAG) != run.state or parent.info.run_id in incomplete_ids:
                self.sync_run(run, force=True)
            else:
                self._set_tags(parent, self._build_name_tags(run, keys[run.experiment], ""))

    def sync_run(self, requested_run: Run, force: bool = False) -> None:
        """Sync the run if its state has changed, or with `force` in any case."""
        if (run := self.store.runs.reload(requested_run)) is None:
            return
        parent = self._parents.get_or_create(run)
        experiment = self.client.get_experiment(parent.info.experiment_id)
        if (run := self._parents.pull_edits(run, parent, experiment)).hidden:
            children = self.writer.list_children(parent.info).values()
            self.writer.set_deleted([child.run_id for child in children if not child.deleted], True)
            return
        if parent.data.tags.get(STATE_TAG) == run.state and not force:
            return
        run_id, siblings = parent.info.run_id, self.store.runs.list_runs(run.experiment)
        if not parent.data.tags.get(STATE_TAG):
            self._parents.describe_experiment(experiment)
            if run.is_active:
                self._log_texts(run_id, _format_settings_files(run))
        is_complete, progress = (
            self._measure_search(run) if run.kind == "search" else self._sync_children(run, parent.info)
        )
        self._sync_parent(run, parent, content.list_varying_keys(siblings), progress if run.is_active else "")
        if is_complete and not run.is_active:
            self._log_files(run, run_id)
            latest = max([run, *siblings], key=lambda other: other.used)
            view = content.build_view_state(siblings, latest, self.store.cohorts.load(latest.cohort_key).target)
            self.client.set_experiment_tag(experiment.experiment_id, f"mlflow.sharedViewState.{VIEW_STATE_KEY}", view)
            self.client.set_tag(run_id, STATE_TAG, run.state)
        elif parent.data.tags.get(STATE_TAG) != "unfinished":
            self.client.set_tag(run_id, STATE_TAG, "unfinished")

    def log_directory(self, run: Run, directory: Path, run_id: str | None) -> str:
        """Log `directory` as the model of `run`, and return its `runs:/` URI."""
        if not run_id:
            self.sync_run(run)
            run_id = self._parents.get_or_create(run).info.run_id
        self.client.log_artifacts(run_id, str(directory), "model")
        return f"runs:/{run_id}/model"

    def add_parent_tags(self, tags: Mapping[str, Mapping[str, str]]) -> None:
        """Add `tags`, which are keyed by run token, to the active parent runs. A user's description is kept."""
        for token, parent in self._parents.list_all().items():
            if parent.info.lifecycle_stage == "active":
                kept_key = NOTE_TAG if read_description(parent.data.tags) else None
                self._set_tags(parent, {key: value for key, value in tags.get(token, {}).items() if key != kept_key})

    def _sync_parent(self, run: Run, parent: MlflowRun, varying_keys: Sequence[str], progress: str) -> None:
        run_id, data, now = parent.info.run_id, parent.data, content.convert_to_milliseconds(time.time())
        params = [
            Param(key, value) for key, value in content.build_parent_params(run).items() if key not in data.params
        ]
        values = content.build_parent_metrics(run)
        metrics = [Metric(key, value, now, 0) for key, value in values.items() if data.metrics.get(key) != value]
        tags = content.build_parent_tags(run, self.store.cohorts.load(run.cohort_key))
        tags |= self._build_name_tags(run, varying_keys, progress) | ({"progress": progress} if progress else {})
        self.client.log_batch(run_id, metrics, params, [RunTag(k, v) for k, v in tags.items() if data.tags.get(k) != v])
        for key in (key for key in OPTIONAL_TAGS if key in data.tags and key not in tags):
            self.client.delete_tag(run_id, key)
        if select_user_tags(tags) != run.mirrored_tags:
            self.store.runs.update(run, mirrored_tags=select_user_tags(tags))
        if (status := content.MLFLOW_STATUSES[run.status]) != parent.info.status:
            (self.client.set_terminated if status in _TERMINAL_STATUSES else self.client.update_run)(run_id, status)

    def _build_name_tags(self, run: Run, varying_keys: Sequence[str], progress: str) -> dict[str, str]:
        name = content.format_parent_name(run, self.store.cohorts.load(run.cohort_key), varying_keys, progress)
        return {} if "name" in run.edits else {NAME_TAG: name, WRITTEN_NAME_TAG: name}

    def _set_tags(self, parent: MlflowRun, tags: Mapping[str, str]) -> None:
        if changed := [RunTag(key, value) for key, value in tags.items() if parent.data.tags.get(key) != value]:
            self.client.log_batch(parent.info.run_id, tags=changed)

    def _measure_search(self, run: Run) -> tuple[bool, str]:
        return True, f"{len(run.search.get('trials', []))}/{run.settings['search']['trials']} trials"

    def _sync_children(self, run: Run, parent: RunInfo) -> tuple[bool, str]:
        """Sync the child runs of `parent`. Return whether every stored fold now has one, and the run's progress."""
        cohort_metadata = self.store.cohorts.load(run.cohort_key)
        labels = np.array(cohort_metadata.labels)
        existing = self.writer.list_children(parent)
        child_by_fold = {fold: existing.pop(content.format_fold_address(fold), None) for fold in run.folds}
        self.writer.set_deleted([child.run_id for child in child_by_fold.values() if child and child.deleted], False)
        missing_folds = [fold for fold, child in child_by_fold.items() if not (child and child.finished)]
        results = load_fold_results(missing_folds, self.store)
        partial_ids = {fold: child.run_id for fold in missing_folds if (child := child_by_fold[fold])}
        for writer, is_partial in [(ClientRunWriter(self.client), True), (self.writer, False)]:
            children = (
                content.build_child_run(fold, result, labels, cohort_metadata.target, parent, partial_ids.get(fold))
                for fold, result in results.items()
                if (fold in partial_ids) == is_partial
            )
            writer.add_children(parent, takewhile(lambda _: not self.is_interrupted(), children))
        self._live_curves.sync(
            run, parent, {fold: partial_ids.get(fold) for fold in missing_folds if fold not in results}
        )
        # The remaining children are stale: a nested search with more trials has selected other configurations.
        self.writer.set_deleted([child.run_id for child in existing.values() if not child.deleted], True)
        finished_count = len(run.folds) - len(missing_folds) + len(results)
        progress = f"{finished_count}/{len(run.folds)} folds" if run.folds else ""
        return not (missing_folds and self.is_interrupted()), progress

    def _log_files(self, run: Run, run_id: str) -> None:
        files = _format_settings_files(run)
        if run.metrics and (predictions := load_predictions(run, self.store, run.metrics["repeats"])):
            cohort_metadata = self.store.cohorts.load(run.cohort_key)
            files |= format_result_files(predictions, run.metrics, cohort_metadata)
            if run.kind != "trial":
                figure = plot_performance({format_title(run): predictions}, cohort_metadata)
                files["performance.svg"] = plots.encode_figure(figure, "svg").decode()
        self._log_texts(run_id, files)

    def _log_texts(self, run_id: str, files: Mapping[str, str]) -> None:
        with tempfile.TemporaryDirectory() as directory:
            for name, text in files.items():
                Path(directory, name).write_bytes(text.encode())
            self.client.log_artifacts(run_id, directory)


def _format_settings_files(run: Run) -> dict[str, str]:
    return {
        "command.txt": f"{run.command}\n",
        "config.yaml": format_config(run.settings),
        "run.json": run.format_record(),
    }


def _connect_to_mlflow(store: Store) -> tuple[MlflowClient, RunWriter]:
    if uri := get_remote_uri():
        remote_client: Any = RetryingClient(MlflowClient(uri))
        return remote_client, ClientRunWriter(remote_client)
    engine = open_database(store)
    client = MlflowClient(format_sqlite_uri(store.root / "mlflow.db"))
    return client, SqlRunWriter(engine, store.root / "artifacts") if has_known_schema(engine) else ClientRunWriter(
        client
    )
