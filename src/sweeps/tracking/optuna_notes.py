"""Keeps the notes that users type in the Optuna dashboard with their runs, so that a rewritten study has them too."""

__lazy_modules__ = ["optuna_dashboard._note"]

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial
from optuna_dashboard._note import get_note_from_system_attrs, save_note_with_version

from sweeps.store import Store
from sweeps.store.runs import Run

RUN_ATTRIBUTE = "sweeps:run"  # of a trial: its run's ID, and the key of its note in that run's `edits`
_STUDY_NOTE = "study note"


class _Slot(NamedTuple):
    trial_id: int | None
    run: Run
    key: str


def pull_notes(storage: RDBStorage, study_id: int, owner: Run, store: Store) -> None:
    """Copy the notes of the study, and of its trials, to their runs."""
    attributes: dict[str, Any] = storage.get_study_system_attrs(study_id)
    if any(key.endswith("note_ver") for key in attributes):
        for trial_id, run, key in _iterate_slots(storage.get_all_trials(study_id), owner, store):
            if (text := get_note_from_system_attrs(attributes, trial_id)["body"]) != run.edits.get(key, ""):
                store.runs.update(
                    run, edits={name: value for name, value in (run.edits | {key: text}).items() if value}
                )


def push_notes(storage: RDBStorage, study_id: int, owner: Run, store: Store) -> None:
    attributes = storage.get_study_system_attrs(study_id)
    for trial_id, run, key in _iterate_slots(storage.get_all_trials(study_id), owner, store):
        if key in run.edits and not get_note_from_system_attrs(attributes, trial_id)["version"]:
            save_note_with_version(storage, study_id, trial_id, 1, run.edits[key])


def _iterate_slots(trials: Sequence[FrozenTrial], owner: Run, store: Store) -> Iterator[_Slot]:
    entries: list[Any] = [(trial._trial_id, *t) for trial in trials if (t := trial.system_attrs.get(RUN_ATTRIBUTE))]
    for trial_id, run_id, key in [(None, owner.id, _STUDY_NOTE), *entries]:
        if run := store.runs.get(owner.experiment, run_id):
            yield _Slot(trial_id, run, key)
