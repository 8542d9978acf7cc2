"""Tombstones of removed runs, by which the mirrors follow and the selection correction still counts them."""

import json
from pathlib import Path
from typing import Any

from sweeps.core.files import read_cached, write_text


class Removals:
    """`TOKEN.json` marks a removed run, `ID.counted` one that had competed, and `IDENTITY.scored` a deleted cohort."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def add(self, token: str, counted_id: str | None, tombstone: dict[str, Any]) -> None:
        if counted_id:
            write_text(self.directory / f"{counted_id}.counted", json.dumps(tombstone))
        write_text(self.directory / f"{token}.json", json.dumps(tombstone))

    def contains(self, token: str) -> bool:
        return (self.directory / f"{token}.json").exists()

    def list_tokens(self) -> set[str]:
        return {path.stem for path in self.directory.glob("*.json")}

    def list_scored_cohort_keys(self) -> set[str]:
        return {key for tombstone in self._read_tombstones("json").values() if (key := tombstone.get("scored_cohort"))}

    def list_evaluation_keys(self) -> set[str]:
        return {key for tombstone in self._read_tombstones("json").values() for key in tombstone.get("evaluations", ())}

    def is_counted(self, run_id: str) -> bool:
        return (self.directory / f"{run_id}.counted").exists()

    def count_runs(self, experiment: str, group: str) -> int:
        tombstones = self._read_tombstones("counted").values()
        return sum((entry.get("experiment"), entry.get("group")) == (experiment, group) for entry in tombstones)

    def discount_run(self, run_id: str) -> None:
        (self.directory / f"{run_id}.counted").unlink(missing_ok=True)

    def discount_experiment(self, experiment: str) -> None:
        for path, tombstone in self._read_tombstones("counted").items():
            if tombstone.get("experiment") == experiment:
                path.unlink()

    def mark_cohort_scored(self, identity: str) -> None:
        write_text(self.directory / f"{identity}.scored", "")

    def was_cohort_scored(self, identity: str) -> bool:
        return (self.directory / f"{identity}.scored").exists()

    def _read_tombstones(self, suffix: str) -> dict[Path, dict[str, Any]]:
        return {path: read_cached(path) or {} for path in self.directory.glob(f"*.{suffix}")}
