"""Finds the stored files that only removed runs needed."""

import json
from pathlib import Path

from sweeps.store import Store


def list_garbage(store: Store) -> list[Path]:
    """Return the files and directories that no run refers to. A damaged record might refer to any, so then none."""
    if store.runs.has_damaged_records():
        return []
    runs = store.runs.list_runs()
    cohort_keys = {run.cohort_key for run in runs}
    subjects = {subject.lower() for key in cohort_keys for subject in store.cohorts.load(key).subjects}
    settings = json.dumps([run.settings for run in runs])
    removed_keys = store.runs.removals.list_evaluation_keys() - {f.evaluation_key for run in runs for f in run.folds}
    difference_keys = {key for run in runs for key in run.difference_keys.values()}
    tokens = {run.token for run in runs}
    return [
        # Runs do not list their inner folds and permutations, which therefore stay while any run does.
        *(path for path in store.folds.directory.glob("*") if path.name in removed_keys or not runs),
        *(path for path in store.permutations.directory.glob("*") if not runs),
        *(path for path in store.cohorts.directory.glob("*.json") if path.stem not in cohort_keys),
        *(path for path in store.differences.directory.glob("*") if path.stem not in difference_keys),
        *(path for path in store.validations.directory.glob("*") if path.name not in tokens),
        *(path for path in store.tables.glob("*") if path.name not in settings),
        *(
            path
            for path in store.references.directory.glob("*.npz")
            if not (reference := store.references.load(path.stem)) or subjects.isdisjoint(map(str.lower, reference.ids))
        ),
    ]


def remember_scored_cohorts(store: Store) -> None:
    """Keep a digest of each cohort on which a removed run had a score, as its record is about to be deleted."""
    for key in store.runs.removals.list_scored_cohort_keys() & store.cohorts.list_keys():
        store.runs.removals.mark_cohort_scored(store.cohorts.load(key).identity)
