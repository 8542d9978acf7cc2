"""Writes runs in bulk through MLflow's client. `mlflow_file` has a faster SQL writer for the local database."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from mlflow import MlflowClient
from mlflow.entities import Experiment, Param, RunInfo, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from sweeps.tracking.mlflow_content import FOLD_TAG, PARENT_TAG, STATE_TAG, ChildRun
from sweeps.tracking.mlflow_search import list_experiments, search_runs


class ExistingChild(NamedTuple):
    run_id: str
    finished: bool
    deleted: bool


class RunWriter(Protocol):
    def create_parent(self, experiment: Experiment, start_time: int, tags: Mapping[str, str]) -> str:
        """Create a parent run and return its ID."""
        ...

    def list_children(self, parent: RunInfo) -> dict[str, ExistingChild]:
        """Return the child runs of `parent` by fold address. An active one takes precedence over a deleted one."""
        ...

    def list_parents_of_deleted(self) -> set[str]:
        """Return the IDs of the runs that have a deleted child."""
        ...

    def add_children(self, parent: RunInfo, children: Iterable[ChildRun]) -> None: ...

    def set_deleted(self, run_ids: Sequence[str], deleted: bool) -> None: ...

    def purge_parent(self, parent: RunInfo) -> None:
        """Delete `parent` with its children and files, as permanently as the backend allows."""
        ...


class ClientRunWriter:
    """Writes runs one at a time through `client`. The next `add_children` completes a partially written child."""

    def __init__(self, client: MlflowClient) -> None:
        self.client = client

    def create_parent(self, experiment: Experiment, start_time: int, tags: Mapping[str, str]) -> str:
        return self.client.create_run(experiment.experiment_id, start_time, dict(tags)).info.run_id

    def list_children(self, parent: RunInfo) -> dict[str, ExistingChild]:
        runs = search_runs(
            self.client, [parent.experiment_id], f"tags.`{PARENT_TAG}` = '{parent.run_id}'", ViewType.ALL
        )
        return {
            run.data.tags[FOLD_TAG]: ExistingChild(
                run.info.run_id, run.info.status == "FINISHED", run.info.lifecycle_stage != "active"
            )
            for run in sorted(runs, key=lambda run: run.info.lifecycle_stage == "active")
            if FOLD_TAG in run.data.tags
        }

    def list_parents_of_deleted(self) -> set[str]:
        ids = list(list_experiments(self.client))
        runs = search_runs(self.client, ids, f"tags.`{FOLD_TAG}` != ''", ViewType.DELETED_ONLY)
        return {run.data.tags[PARENT_TAG] for run in runs}

    def add_children(self, parent: RunInfo, children: Iterable[ChildRun]) -> None:
        for child in children:
            run_id = (
                child.partial_run_id
                or self.client.create_run(parent.experiment_id, child.start_time, child.tags).info.run_id
            )
            self.client.log_batch(run_id, child.metrics, [Param(*pair) for pair in child.params.items()])
            self.client.set_terminated(run_id, end_time=child.end_time)

    def set_deleted(self, run_ids: Sequence[str], deleted: bool) -> None:
        for run_id in run_ids:
            (self.client.delete_run if deleted else self.client.restore_run)(run_id)

    def purge_parent(self, parent: RunInfo) -> None:
        """Delete the files, and mark the runs as deleted. A server's `mlflow gc` does the rest."""
        self.set_deleted([child.run_id for child in self.list_children(parent).values() if not child.deleted], True)
        with suppress(MlflowException, OSError, NotImplementedError):  # not every artifact store allows it
            get_artifact_repository(parent.artifact_uri, self.client.tracking_uri).delete_artifacts()
        if parent.lifecycle_stage == "active":  # only then can it be tagged
            self.client.set_tag(parent.run_id, STATE_TAG, "removed")
            self.client.delete_run(parent.run_id)
