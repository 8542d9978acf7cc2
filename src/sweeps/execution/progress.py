"""Tracks completed work and estimates the remaining time."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from sweeps.core.files import PROGRESS_FILE, read_cached

# Short measurements are mostly start-up time, so they barely correct the other estimates.
_PRIOR_SECONDS = 60


@dataclass
class _WorkProgress:
    folds: int
    estimated_seconds: float  # per fold, from the model's cost estimate
    done: int = 0
    timed_folds: int = 0
    seconds: float = 0.0


@dataclass
class Progress:
    """Evaluation writes to this, and a display may read it from another thread."""

    activity: str = ""
    unit: str = "folds"
    workers: int = 1
    share: float = 1.0  # the fraction of the total work that is planned so far; a search plans round by round
    _work: dict[Hashable, _WorkProgress] = field(default_factory=dict)
    _running: dict[Hashable, tuple[Hashable, int, float, Sequence[Path]]] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def set_share(self, share: float) -> None:
        self.share = share

    def add_planned_folds(self, work: Hashable, fold_count: int, estimated_seconds: float) -> None:
        """Add `fold_count` folds to the planned total of `work`."""
        with self._lock:
            self._work.setdefault(work, _WorkProgress(0, estimated_seconds)).folds += fold_count

    def start(self, task: Hashable, work: Hashable, fold_count: int, scratch: Sequence[Path] = ()) -> None:
        with self._lock:
            self._running[task] = (work, fold_count, time.monotonic(), scratch)

    def finish(self, task: Hashable, seconds: float | None) -> None:
        """Mark `task` as done. `seconds` is None if it failed or another command ran it."""
        with self._lock:
            work, fold_count, _, _ = self._running.pop(task)
            self._work[work].done += fold_count
            if seconds is not None:
                self._work[work].timed_folds += fold_count
                self._work[work].seconds += seconds

    def rank_work(self, key: Hashable) -> tuple[bool, float]:
        """Return a sort key that puts the shortest remaining work first.

        Work that is running but not yet timed comes last, so that a wrong estimate holds up only one worker.
        """
        work = self._work[key]
        is_untimed = not work.timed_folds and any(entry[0] == key for entry in self._running.values())
        fold_seconds = work.seconds / work.timed_folds if work.timed_folds else work.estimated_seconds
        return is_untimed, (work.folds - work.done) * fold_seconds

    def get_fold_counts(self) -> tuple[int, int]:
        """Return the numbers of completed and planned folds."""
        with self._lock:
            return sum(work.done for work in self._work.values()), sum(work.folds for work in self._work.values())

    def estimate_remaining_seconds(self) -> tuple[float, bool]:
        """Return the estimated remaining seconds, and whether the estimate is based on any measurement.

        Unmeasured estimates are scaled by the ratio of measured to estimated time of the other work.
        """
        with self._lock:
            measured_seconds = {
                key: work.seconds / work.timed_folds for key, work in self._work.items() if work.timed_folds
            }
            running, timed_folds = [], {key: float(work.timed_folds) for key, work in self._work.items()}
            for key, fold_count, started, scratch in self._running.values():
                elapsed = time.monotonic() - started
                record: dict[str, float] = next(
                    filter(None, (read_cached(directory / PROGRESS_FILE) for directory in scratch)), {}
                )
                if "total" in record:
                    measured_seconds.setdefault(key, record["total"])
                    elapsed, timed_folds[key] = record["spent"], timed_folds[key] or record["spent"] / record["total"]
                running.append((key, fold_count, elapsed))
            measured_total = sum(seconds * timed_folds[key] for key, seconds in measured_seconds.items())
            estimated_total = sum(self._work[key].estimated_seconds * timed_folds[key] for key in measured_seconds)
            slowdown = (measured_total + _PRIOR_SECONDS) / (estimated_total + _PRIOR_SECONDS)
            fold_seconds = {
                key: measured_seconds.get(key, work.estimated_seconds * slowdown) for key, work in self._work.items()
            }
            for key, fold_count, elapsed in running:
                # Raise an estimate that the elapsed time is about to exceed.
                if fold_count and key not in measured_seconds:
                    fold_seconds[key] = max(fold_seconds[key], 1.25 * elapsed / fold_count)
            remaining_seconds = sum((work.folds - work.done) * fold_seconds[key] for key, work in self._work.items())
            remaining_seconds -= sum(
                min(elapsed, 0.95 * fold_count * fold_seconds[key]) for key, fold_count, elapsed in running
            )
            remaining_seconds += (1 / self.share - 1) * sum(
                work.folds * fold_seconds[key] for key, work in self._work.items()
            )
            return remaining_seconds / self.workers, bool(measured_seconds)


def format_duration(seconds: float) -> str:
    for unit, size, limit in [("s", 1, 90), ("min", 60, 90), ("h", 3600, 48)]:
        if seconds < size * limit:
            return f"{seconds / size:.1f} h" if unit == "h" else f"{max(1, round(seconds / size))} {unit}"
    return f"{seconds / 86400:,.1f} days"
