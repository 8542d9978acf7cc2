"""Reads the trials that users added to a mirrored study with Optuna's `enqueue_trial`.

It reads the database directly, since importing Optuna would add half a second to every grid.
"""

import json
import sqlite3
from contextlib import suppress
from typing import Any

from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking.databases import connect_database

_QUERY = """
SELECT value_json FROM trial_system_attributes JOIN trials USING (trial_id) JOIN studies USING (study_id)
WHERE study_name = ? AND state = 'WAITING' AND key = 'fixed_params' ORDER BY number
"""


def format_grid_study_name(experiment: str, group: str) -> str:
    return f"{experiment}-grid-{group[:8]}"


def format_search_study_name(run: Run) -> str:
    return f"{run.experiment}-{run.params['model']}-{run.kind.replace(' ', '-')}-{run.id[:8]}"


class EnqueuedTrials:
    def __init__(self, store: Store, study_name: str) -> None:
        self.path, self.study_name = store.root / "optuna.db", study_name
        self._modification_time = 0

    def read_if_changed(self) -> list[dict[str, Any]]:
        """Return the parameters of each waiting trial, or none if the database is as it was at the last call."""
        with suppress(OSError, sqlite3.Error):
            if (modification_time := self.path.stat().st_mtime_ns) != self._modification_time:
                with connect_database(self.path) as connection:
                    rows = connection.execute(_QUERY, [self.study_name]).fetchall()
                self._modification_time = modification_time
                return [json.loads(text) for (text,) in rows]
        return []
