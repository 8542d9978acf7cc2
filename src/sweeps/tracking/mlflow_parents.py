"""Finds, creates, hides and removes the parent runs and their experiments."""

import json
from collections.abc import Callable, Mapping

from mlflow import MlflowClient
from mlflow.entities import Experiment, ViewType
from mlflow.entities import Run as MlflowRun

from sweeps.core.files import write_text
from sweeps.results.formatting import format_title
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking.mlflow_children import RunWriter
from sweeps.tracking.mlflow_content import STATE_TAG, TOKEN_TAG, convert_to_milliseconds, get_user_name, truncate_value
from sweeps.tracking.mlflow_edits import NAME_TAG, NOTE_TAG, WRITTEN_NAME_TAG, save_edits, select_user_tags
from sweeps.tracking.mlflow_search import list_experiments, search_runs
from sweeps.tracking.uris import (
    MlflowIds,
    format_experiment_link,
    get_artifacts_uri,
    get_ids_path,
    get_remote_uri,
    load_mlflow_ids,
)


class Parents:
    """`get_pull_time` returns when users' edits were last read."""

    def __init__(
        self, client: MlflowClient, writer: RunWriter, store: Store, get_pull_time: Callable[[], float]
    ) -> None:
        self.client, self.writer, self.store, self.get_pull_time = client, writer, store, get_pull_time

    def list_all(self) -> dict[str, MlflowRun]:
        """Return all parent runs by token, deleted ones included."""
        return self._search(f"tags.`{TOKEN_TAG}` != ''")

    def get_or_create(self, run: Run) -> MlflowRun:
        if parent := self._find_parent(run):
            return parent
        title = format_title(run)[:240]
        tags = {
            **{key: truncate_value(value) for key, value in select_user_tags(run.tags).items()},
            **({NOTE_TAG: run.edits["description"]} if "description" in run.edits else {}),
            TOKEN_TAG: run.token,
            NAME_TAG: run.edits.get("name", title),
            WRITTEN_NAME_TAG: title,
            "mlflow.user": get_user_name(),
            "mlflow.source.name": "sweeps",
            "mlflow.source.type": "LOCAL",
        }
        run_id = self.writer.create_parent(
            self._get_or_create_experiment(run), convert_to_milliseconds(run.created), tags
        )
        self.writer.set_deleted([run_id] if run.hidden else [], True)
        self.save_ids({run.token: (parent := self.client.get_run(run_id))})
        return parent

    def pull_edits(self, run: Run, parent: MlflowRun, experiment: Experiment) -> Run:
        """Return `run` with users' edits. If it was trained again after it was deleted, `parent` is restored."""
        is_deleted = parent.info.lifecycle_stage != "active"
        if is_deleted and not run.hidden and run.created < self.get_pull_time() < run.used:
            self._restore_experiment(experiment.experiment_id)
            self.writer.set_deleted([parent.info.run_id], is_deleted := False)
        return save_edits(run, parent.data.tags, experiment.name, is_deleted, self.store)

    def purge_removed(self, parents: Mapping[str, MlflowRun]) -> None:
        """Delete those of `parents` whose runs were removed, and the experiments that this leaves empty."""
        removed = [parents[token] for token in self.store.runs.removals.list_tokens() & parents.keys()]
        for parent in removed:
            is_marked = parent.data.tags.get(STATE_TAG) == "removed" and parent.info.lifecycle_stage != "active"
            if not (is_marked and get_remote_uri()):
                self.writer.purge_parent(parent.info)
        used_ids = {parents[r.token].info.experiment_id for r in self.store.runs.list_runs() if r.token in parents}
        for experiment_id in {parent.info.experiment_id for parent in removed} - used_ids - {"0"}:  # 0 is permanent
            experiment = self.client.get_experiment(experiment_id)
            if experiment.lifecycle_stage == "active" and not self.client.search_runs([experiment_id], max_results=1):
                # A deleted experiment keeps its name reserved.
                self.client.rename_experiment(experiment_id, f"removed {experiment_id}")
                self.client.delete_experiment(experiment_id)

    def save_ids(self, parents: Mapping[str, MlflowRun]) -> None:
        stored_ids = load_mlflow_ids(self.store)
        new_ids = {token: MlflowIds(parent.info.experiment_id, parent.info.run_id) for token, parent in parents.items()}
        if {**stored_ids, **new_ids} != stored_ids:
            write_text(get_ids_path(self.store), json.dumps({**stored_ids, **new_ids}), durable=False)

    def _get_or_create_experiment(self, run: Run) -> Experiment:
        """Return the experiment of the run's siblings, whatever it is called now, or else the one of its name."""
        ids, siblings = load_mlflow_ids(self.store), self.store.runs.list_runs(run.experiment)
        name = siblings[0].experiment_title if siblings else run.experiment
        synced_sibling = next((sibling for sibling in siblings if sibling.token in ids and sibling.id != run.id), None)
        if synced_sibling and (parent := self._find_parent(synced_sibling)):
            return self._restore_experiment(parent.info.experiment_id)
        if experiment := self.client.get_experiment_by_name(name):
            return self._restore_experiment(experiment.experiment_id)
        location = None if get_remote_uri() else get_artifacts_uri(self.store)
        return self.client.get_experiment(self.client.create_experiment(name, location))

    def _restore_experiment(self, experiment_id: str) -> Experiment:
        """Restore the experiment if it is deleted, but not the runs that were deleted with it."""
        if (experiment := self.client.get_experiment(experiment_id)).lifecycle_stage != "active":
            self.client.restore_experiment(experiment_id)
            runs = search_runs(self.client, [experiment_id], "", ViewType.ACTIVE_ONLY)
            self.writer.set_deleted([run.info.run_id for run in runs], True)
        return experiment

    def describe_experiment(self, experiment: Experiment) -> None:
        """Link to the ranked runs from every page of the experiment, and declare that it is not one of GenAI."""
        link = format_experiment_link("", experiment.experiment_id).lstrip("/")
        tags = {"mlflow.experimentKind": "custom_model_development", NOTE_TAG: f"[The ranked configurations]({link})"}
        for key, value in tags.items():
            if key not in experiment.tags or experiment.tags[key].endswith("_inferred"):
                self.client.set_experiment_tag(experiment.experiment_id, key, value)

    def _find_parent(self, run: Run) -> MlflowRun | None:
        return self._search(f"tags.`{TOKEN_TAG}` = '{run.token}'").get(run.token)

    def _search(self, condition: str) -> dict[str, MlflowRun]:
        ids = list(list_experiments(self.client))
        runs = search_runs(self.client, ids, condition, ViewType.ALL) if ids else []
        return {parent.data.tags[TOKEN_TAG]: parent for parent in runs}
