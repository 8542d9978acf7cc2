"""Mirrors each search, and each group's grid, as a study in `optuna.db`. Only finished trials are written.

Trials that a user enqueued stay in their study until a finished trial has their parameters. The dashboard's contour
plot pairs the nth complete trial's value with the nth trial's parameters, in the order of their rows. So complete
trials get the first rows, and all keep their numbers.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import NullPool

from sweeps.core.files import compute_digest
from sweeps.core.process import silence_loggers
from sweeps.core.settings import format_setting
from sweeps.evaluation.studies import STATES, list_directions
from sweeps.evaluation.trial_analysis import create_frozen_trial, infer_distributions
from sweeps.results.formatting import find_distinguishing_keys, parse_numeric_params
from sweeps.results.groups import group_runs
from sweeps.stats.metrics import METRICS
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking.databases import build_database, connect_database
from sweeps.tracking.enqueued_trials import format_grid_study_name, format_search_study_name
from sweeps.tracking.mlflow_edits import NOTE_TAG, format_study_link
from sweeps.tracking.optuna_notes import RUN_ATTRIBUTE, pull_notes, push_notes
from sweeps.tracking.uris import (
    OPTUNA_PORT,
    MlflowIds,
    format_sqlite_uri,
    get_mlflow_address,
    load_mlflow_ids,
)

_EXPERIMENT_ATTRIBUTE, _DIGEST_ATTRIBUTE = "experiment", "content"
_TRIAL_TABLES = [
    f"trial_{name}" for name in ("params", "values", "intermediate_values", "user_attributes", "system_attributes")
]


@dataclass(frozen=True)
class _Trial:
    params: Mapping[str, str]
    state: str
    values: list[float] | None
    run: Run | None
    notes: Mapping[str, Any]
    rungs: Sequence[Any] = ()  # its number of repeats and its score, at each rung that it reached


@silence_loggers("optuna")
def sync_studies(store: Store) -> dict[str, dict[str, str]]:
    """Sync `optuna.db` with `store`, and return the MLflow tags that link each run to its study, by run token."""
    path, ids = store.root / "optuna.db", load_mlflow_ids(store)
    if not path.exists():
        build_database(path, lambda partial_path: _open_storage(partial_path).remove_session())
    storage = _open_storage(path)
    existing_studies = {study.study_name: study for study in storage.get_all_studies()}
    links: dict[str, dict[str, str]] = {}
    for name, owner, objectives, trials in _iterate_studies(store):
        frozen_trials = _build_frozen_trials(trials, ids)
        digest = compute_digest(
            [(repr(t.distributions), t.params, t.values, t.state.name, t.user_attrs) for t in frozen_trials], objectives
        )
        existing = existing_studies.pop(name, None)
        study_id = existing._study_id if existing else storage.create_new_study(_list_directions(objectives), name)
        if (stored_digest := existing and existing.user_attrs.get(_DIGEST_ATTRIBUTE)) is not None:
            pull_notes(storage, study_id, owner, store)
        if stored_digest != digest:
            for previous in storage.get_all_trials(study_id):
                _carry_over_attributes(previous, frozen_trials)
                _carry_over_enqueued(previous, trials, owner, frozen_trials)
            _clear_study(path, study_id, objectives)  # as a study rejects changed choices, and a grid grows
            study = optuna.load_study(storage=storage, study_name=name)
            _describe_study(study, owner, objectives, store)
            _add_trials(study, frozen_trials, path)
            push_notes(storage, study_id, owner, store)
            study.set_user_attr(_DIGEST_ATTRIBUTE, digest)
        study_url = f"http://127.0.0.1:{OPTUNA_PORT}/dashboard/studies/{study_id}"
        links[owner.token] = _build_link_tags(name, study_url)
        for number, trial in enumerate(trials):
            if trial.run and trial.run.kind != "nested search":
                trial_url = f"{study_url}/trials?numbers={number}"
                links[trial.run.token] = _build_link_tags(name, trial_url) | {"optuna_trial": str(number)}
    for name in (name for name, study in existing_studies.items() if _EXPERIMENT_ATTRIBUTE in study.user_attrs):
        optuna.delete_study(study_name=name, storage=storage)
    storage.remove_session()
    return links


def _list_directions(objectives: Sequence[str]) -> list[StudyDirection]:
    return [StudyDirection[direction.upper()] for direction in list_directions(objectives)]


def _clear_study(path: Path, study_id: int, objectives: Sequence[str]) -> None:
    """Delete the study's trials, their notes and its digest, which Optuna has no method for. It keeps its address."""
    with connect_database(path) as connection:
        connection.execute("PRAGMA secure_delete = ON")
        for table in (*_TRIAL_TABLES, "trials"):
            connection.execute(
                f"DELETE FROM {table} WHERE trial_id IN (SELECT trial_id FROM trials WHERE study_id = ?)", [study_id]
            )
        for table, pattern in [("system", "dashboard:[0-9]*:note_*"), ("user", _DIGEST_ATTRIBUTE)]:
            connection.execute(
                f"DELETE FROM study_{table}_attributes WHERE study_id = ? AND key GLOB ?", [study_id, pattern]
            )
        connection.execute(
            "UPDATE study_directions SET direction = ? WHERE study_id = ? AND objective = 0",
            [_list_directions(objectives)[0].name, study_id],
        )


def _add_trials(study: optuna.Study, trials: Sequence[FrozenTrial], path: Path) -> None:
    numbers = sorted(range(len(trials)), key=lambda number: trials[number].state != TrialState.COMPLETE)
    trial_ids = [study._storage.create_new_trial(study._study_id, trials[number]) for number in numbers]
    with connect_database(path) as connection:
        connection.executemany("UPDATE trials SET number = ? WHERE trial_id = ?", zip(numbers, trial_ids, strict=True))


def _describe_study(study: optuna.Study, owner: Run, objectives: list[str], store: Store) -> None:
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        study.set_metric_names(objectives)
    study.set_user_attr(_EXPERIMENT_ATTRIBUTE, owner.experiment)
    study.set_user_attr("cohort", str(store.cohorts.load(owner.cohort_key)))
    study.set_user_attr(
        "objective", f"{METRICS[objectives[0]].label}. The best value is optimistic: see `sweeps runs`."
    )


def _carry_over_attributes(previous: FrozenTrial, frozen_trials: Sequence[FrozenTrial]) -> None:
    """Give the attributes that a user set on `previous` to the trial that replaces it."""
    for frozen in frozen_trials:
        if (key := previous.system_attrs.get(RUN_ATTRIBUTE)) and key == frozen.system_attrs.get(RUN_ATTRIBUTE):
            frozen.user_attrs = previous.user_attrs | frozen.user_attrs


def _carry_over_enqueued(
    enqueued: FrozenTrial, trials: Sequence[_Trial], owner: Run, frozen_trials: list[FrozenTrial]
) -> None:
    """If a user enqueued it, give the attributes of `enqueued` to the trial that ran it, or else keep it waiting."""
    if (params := enqueued.system_attrs.get("fixed_params")) is None:
        return
    if owner.kind == "search":
        numbers = [entry["number"] for entry in owner.search.get("enqueued", []) if entry["params"] == params]
        run_ids = [trial["run"] for number, trial in enumerate(owner.search["trials"]) if number in numbers]
    else:
        expected = parse_numeric_params({key: format_setting(value) for key, value in params.items()}).items()
        run_ids = [t.run.id for t in trials if t.run and expected <= parse_numeric_params(t.run.params).items()]
    for trial, frozen in zip(trials, frozen_trials, strict=False):
        if trial.run and trial.run.id in run_ids:
            frozen.user_attrs = enqueued.user_attrs | frozen.user_attrs
            frozen.system_attrs = frozen.system_attrs | {"fixed_params": params}
            return
    if enqueued.state == TrialState.WAITING:
        frozen_trials.append(enqueued)


def _open_storage(path: Path) -> RDBStorage:
    return RDBStorage(format_sqlite_uri(path), {"poolclass": NullPool, "connect_args": {"timeout": 60}})


def _build_link_tags(study_name: str, url: str) -> dict[str, str]:
    return {"optuna_study": study_name, NOTE_TAG: format_study_link(url)}


def _iterate_studies(store: Store) -> Iterator[tuple[str, Run, list[str], list[_Trial]]]:
    """Yield the name, owning run, objectives and trials of each study that `store` should have."""
    by_experiment: dict[str, list[Run]] = {}
    for run in store.runs.list_runs():
        by_experiment.setdefault(run.experiment, []).append(run)
    for name, runs in by_experiment.items():
        by_id = {run.id: run for run in runs}
        for group in group_runs(runs, store):
            grid = [run for run in group.runs if run.kind == "configuration" and not run.superseded]
            if finished_runs := [run for run in grid if run.metrics or run.status == "failed"]:
                keys = find_distinguishing_keys(finished_runs)
                trials = [
                    _Trial(
                        {key: run.params[key] for key in keys if key in run.params},
                        "complete" if run.metrics else "failed",
                        [run.metrics[group.metric.name]] if run.metrics else None,
                        run,
                        {},
                    )
                    for run in finished_runs
                ]
                yield format_grid_study_name(name, group.key), finished_runs[0], [group.metric.name], trials
        for run in (run for run in runs if not run.hidden):
            stored_trials = [
                trial for trial in run.search.get("trials", []) if trial["run"] in by_id and trial["state"] in STATES
            ]
            if trials := [_read_trial(trial, by_id[trial["run"]]) for trial in stored_trials]:
                yield format_search_study_name(run), run, run.search.get("objectives", [run.metric]), trials


def _read_trial(record: Mapping[str, Any], run: Run) -> _Trial:
    is_scored = record["state"] in ("complete", "pruned")
    values = [record["score"], *record.get("costs", {}).values()] if is_scored else None
    return _Trial(record["params"], record["state"], values, run, record["notes"], record.get("rungs", ()))


def _build_frozen_trials(trials: Sequence[_Trial], ids: Mapping[str, MlflowIds]) -> list[FrozenTrial]:
    params = [parse_numeric_params(trial.params) for trial in trials]
    distributions = infer_distributions(params)
    frozen_trials, occurrences = [], Counter[str]()
    for trial, values in zip(trials, params, strict=True):
        user_attrs = {**trial.notes, **{key: text for key, text in trial.params.items() if key not in values}}
        if trial.run and (mlflow_ids := ids.get(trial.run.token)):
            user_attrs["mlflow_run_id"] = mlflow_ids.run_id
            user_attrs["mlflow_url"] = (
                f"{get_mlflow_address()}/#/experiments/{mlflow_ids.experiment_id}/runs/{mlflow_ids.run_id}"
            )
        frozen = create_frozen_trial(
            values,
            distributions,
            state=STATES[trial.state],
            values=trial.values,
            user_attrs=user_attrs,
            intermediate_values=dict(trial.rungs),
        )
        if trial.run:
            occurrences[trial.run.id] += 1  # a nested search's trials share one run
            frozen.system_attrs = {RUN_ATTRIBUTE: [trial.run.id, f"trial note {occurrences[trial.run.id]}"]}
            start_time = trial.run.start_time or trial.run.created
            frozen.datetime_start = datetime.fromtimestamp(start_time)
            frozen.datetime_complete = datetime.fromtimestamp(trial.run.end_time or start_time)
        frozen_trials.append(frozen)
    return frozen_trials
