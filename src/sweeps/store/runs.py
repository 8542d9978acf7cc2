"""Stores one record per run of an experiment: its settings, its folds and its status."""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from sweeps.core.files import compute_digest, remove_if_closed, write_text
from sweeps.core.stable_names import build_from_record, convert_to_record, stored_as
from sweeps.store.folds import StoredFold
from sweeps.store.migration import migrate_run_record
from sweeps.store.removals import Removals
from sweeps.store.version import FORMAT, check_format

log = logging.getLogger(__name__)

type Status = Literal["queued", "running", "finished", "pruned", "failed", "interrupted", "stopped"]
type Kind = Literal["configuration", "trial", "search", "nested search"]
type Role = Literal["exploratory", "primary", "sensitivity"]
type Declaration = Literal["", "first", "late", "search", "promoted", "promoted sensitivity"]


@dataclass(frozen=True, kw_only=True)
class Run:
    """Runs of one `group` share subjects, labels and folds. `settings` rebuild the configuration; `params` show it."""

    id: str
    experiment: str
    kind: Kind
    group: str
    cohort_key: str = field(metadata=stored_as("roster"))
    params: dict[str, str]
    settings: dict[str, Any]
    command: str
    data: str
    code: str
    features: dict[str, dict[str, Any]]
    versions: dict[str, str]
    folds: list[StoredFold]
    status: Status = "queued"
    error: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] = field(default_factory=dict)
    superseded: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # distinguishes it from a removed run with its id
    created: float = field(default_factory=time.time)
    used: float = field(default_factory=time.time)
    owner: str = ""
    statistics_revision: int = 1  # of the code that computed `metrics`
    tags: dict[str, str] = field(default_factory=dict)
    working_directory: str = ""  # which the paths in `settings` are relative to
    data_digests: dict[str, str] = field(default_factory=dict)  # of the parts of `data`, by their names
    start_time: float | None = None
    end_time: float | None = None
    metric: str = "auc"  # the one that its latest command ranked by
    thread_count: int = 0  # of a local CPU worker, which affects rounding; 0 if unknown
    role: Role = "exploratory"
    declaration: Declaration = ""  # how it became primary; "first" is before any other result, and needs no correction
    difference_keys: dict[str, str] = field(default_factory=dict)  # of its features' group differences
    hidden: bool = False  # deleted in MLflow, where it can be restored
    edits: dict[str, str] = field(default_factory=dict)  # names and notes that users typed in MLflow or Optuna
    mirrored_tags: dict[str, str] = field(default_factory=dict)  # `tags` as MLflow last had them

    @property
    def experiment_title(self) -> str:
        return self.edits.get("experiment", self.experiment)

    @property
    def notes(self) -> list[str]:
        return [text for key, text in self.edits.items() if key not in ("name", "experiment")]

    @property
    def is_active(self) -> bool:
        return self.status in ("queued", "running")

    def format_record(self) -> str:
        return json.dumps({"format": FORMAT, **convert_to_record(self)})

    @property
    def state(self) -> str:
        """A digest that changes whenever the MLflow and Optuna mirrors need an update."""
        parts = [self.kind, self.folds, self.status, self.metrics, self.search, self.superseded, self.command]
        parts += [] if self.role == "exploratory" else [self.role]
        parts += ["hidden"] if self.hidden else []
        return compute_digest(*parts, *([self.tags, self.metric] if self.tags or self.metric != "auc" else []))


class RunStore:
    def __init__(self, directory: Path, locks: Path) -> None:
        self.directory, self.removals, self.locks = directory / "runs", Removals(directory / "removed"), locks
        self._lock = FileLock(locks / "runs.lock")
        self._parsed: dict[Path, tuple[int, Run | None]] = {}

    def list_runs(self, experiment: str | None = None) -> list[Run]:
        """Return the runs of `experiment`, or of all experiments, oldest first."""
        paths = self.directory.glob(f"{_get_directory_name(experiment) if experiment else '*'}/*.json")
        return sorted(filter(None, map(self._read_run, paths)), key=lambda run: (run.created, run.id))

    def resolve_name(self, name: str) -> str:
        """Return the experiment that was renamed to `name` in MLflow, unless one has that name itself."""
        renamed = [] if self.list_runs(name) else [run for run in self.list_runs() if run.experiment_title == name]
        return renamed[0].experiment if renamed else name

    def has_damaged_records(self) -> bool:
        return any(self._read_run(path) is None for path in self.directory.glob("*/*.json"))

    def reload(self, run: Run) -> Run | None:
        """Return the current record of `run`, or None if it has been removed."""
        return self.get(run.experiment, run.id)

    def get(self, experiment: str, run_id: str) -> Run | None:
        return self._read_run(self._get_run_path(experiment, run_id))

    def begin(self, planned: list[Run]) -> list[Run]:
        """Record the `planned` runs as started. An earlier record of the same run is extended, never shortened."""
        with self._lock:
            started_runs = [
                self._merge_with_stored(replace(run, created=run.created + 1e-6 * index))
                for index, run in enumerate(planned)
            ]
            for run in started_runs:
                self._write_run(run)
                self._get_token_directory(run).joinpath(run.token).mkdir(parents=True, exist_ok=True)
                self.removals.discount_run(run.id)
                if run.kind != "trial":  # a stopped trial stays stopped, so that its search replays the same trials
                    self._get_stop_path(run).unlink(missing_ok=True)
        return started_runs

    def update(self, run: Run, **changes: Any) -> Run:
        with self._lock:
            current = self.reload(run)
            if current is None or current.token != run.token:
                return replace(run, **changes)
            self._write_run(current := replace(current, **changes))
        return current

    def request_stop(self, run: Run) -> None:
        """Make the command that trains `run` cancel its folds."""
        write_text(self._get_stop_path(run), "")
        self.update(run, status="stopped")

    def is_stop_requested(self, run: Run) -> bool:
        return self._get_stop_path(run).exists()

    def remove(self, runs: Sequence[Run]) -> None:
        """Delete the records of `runs`. If that is interrupted, `close_abandoned` completes it."""
        with self._lock:
            for run in runs:
                has_competed = run.metrics and not run.superseded and run.role != "sensitivity"
                tombstone = {
                    "experiment": run.experiment,
                    "group": run.group,
                    "scored_cohort": run.metrics and run.cohort_key,
                    "evaluations": sorted({fold.evaluation_key for fold in run.folds}),
                }
                self.removals.add(run.token, run.id if has_competed and "search" not in run.kind else None, tombstone)
            self._delete_records(runs)

    @contextmanager
    def acquire_ownership(self) -> Iterator[str]:
        """Yield an owner ID for this command, holding a lock that the OS releases however the process exits."""
        owner = uuid.uuid4().hex
        path = self.locks / f"{owner}.owner"
        try:
            with FileLock(path):
                yield owner
        finally:
            remove_if_closed(path)

    def is_in_use(self) -> bool:
        """Return whether any command is training in this store."""
        return any(self.is_owner_alive(path.stem) for path in self.locks.glob("*.owner"))

    def is_owner_alive(self, owner: str) -> bool:
        if (path := self.locks / f"{owner}.owner").exists():
            try:
                FileLock(path, timeout=0).acquire().lock.release()
            except Timeout:
                return True
        return False

    def close_abandoned(self) -> None:
        """Mark as interrupted the runs whose command has died, and complete an interrupted removal."""
        runs, removed_tokens = self.list_runs(), self.removals.list_tokens()
        if removed_runs := [run for run in runs if run.token in removed_tokens]:
            with self._lock:
                self._delete_records([run for run in removed_runs if self.reload(run) == run])
        for run in runs:
            if run.is_active and not self.is_owner_alive(run.owner):
                with self._lock:
                    current = self.reload(run)
                    if current and current.is_active and current.owner == run.owner:
                        self._write_run(replace(current, status="interrupted"))
                remove_if_closed(self.locks / f"{run.owner}.owner")

    def _delete_records(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self._get_run_path(run.experiment, run.id).unlink(missing_ok=True)
            shutil.rmtree(self._get_token_directory(run), ignore_errors=True)
        for experiment in {run.experiment for run in runs}:
            if not self.list_runs(experiment):
                self.removals.discount_experiment(experiment)

    def _merge_with_stored(self, run: Run) -> Run:
        if (previous := self.reload(run)) is None or self.removals.contains(previous.token):
            lost_tokens = (path.name for path in self._get_token_directory(run).glob("*"))
            return replace(run, token=next((t for t in lost_tokens if not self.removals.contains(t)), run.token))
        is_complete = previous.status in ("finished", "pruned") and set(run.folds) <= set(previous.folds)
        return replace(
            run if len(run.folds) >= len(previous.folds) else replace(previous, owner=run.owner, used=run.used),
            kind="configuration" if previous.kind == "configuration" else run.kind,
            status=previous.status if is_complete else "queued",
            error="",
            params=previous.params,
            metrics=previous.metrics,
            cohort_key=run.cohort_key,
            # Other covariates give another balanced score.
            statistics_revision=previous.statistics_revision if previous.cohort_key == run.cohort_key else 0,
            role=previous.role if run.kind == "trial" else run.role,
            declaration=previous.declaration if run.kind == "trial" else run.declaration,
            difference_keys=previous.difference_keys,
            versions=previous.versions if is_complete else _merge_versions(previous.versions, run.versions),
            search=previous.search,
            superseded=False,
            hidden=False,
            edits=previous.edits,
            mirrored_tags=previous.mirrored_tags,
            token=previous.token,
            created=previous.created,
            metric=run.metric,
            tags=previous.tags | run.tags,
            thread_count=previous.thread_count or run.thread_count,
            start_time=previous.start_time,
            end_time=previous.end_time if is_complete else None,
        )

    def _get_token_directory(self, run: Run) -> Path:
        """Return the directory whose entry is named after the token, which thus outlives a damaged record."""
        return self.directory.with_name("tokens") / run.id

    def _get_stop_path(self, run: Run) -> Path:
        return self.directory.with_name("stopped") / run.token

    def _get_run_path(self, experiment: str, run_id: str) -> Path:
        return self.directory / _get_directory_name(experiment) / f"{run_id}.json"

    def _read_run(self, path: Path) -> Run | None:
        """Return the run in `path`, or None. Other processes write too, so it is always read, but parsed on change."""
        try:
            text = path.read_bytes()
        except FileNotFoundError:
            return None
        if path not in self._parsed or self._parsed[path][0] != hash(text):
            self._parsed[path] = hash(text), _parse_or_skip_run(text, path)
        return self._parsed[path][1]

    def _write_run(self, run: Run) -> None:
        write_text(self._get_run_path(run.experiment, run.id), run.format_record())


def _merge_versions(previous: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    """Return every version of each library that a run has used, for runs that resume after an upgrade."""
    return {
        name: ", ".join(dict.fromkeys(filter(None, [*previous.get(name, "").split(", "), current.get(name)])))
        for name in previous | current
    }


def _get_directory_name(experiment: str) -> str:
    return compute_digest(experiment)[:16]


def parse_run(text: bytes, path: Path) -> Run:
    """Invert `Run.format_record`. `path` is for messages."""
    content = json.loads(text)
    check_format(content.pop("format"), path)
    content = migrate_run_record(content)
    return build_from_record(Run, {**content, "folds": [StoredFold(*fold) for fold in content["folds"]]})


def _parse_or_skip_run(text: bytes, path: Path) -> Run | None:
    try:
        return parse_run(text, path)
    except (json.JSONDecodeError, UnicodeDecodeError):
        log.warning("%s is damaged, so its run is left out. Repeat its `sweeps train`, which reuses the folds.", path)
        return None
