"""Runs tasks in this process, in spawned processes or on a cluster. It does not depend on folds."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

POLL_SECONDS = 0.25  # between checks for cancellation


@dataclass(frozen=True)
class ResourceRequirements:
    """The maximum number of concurrent `tasks`, and the peak `memory` of one, in bytes.

    Completed work is included, so that a resumed command gets the same threads per worker and thus the same results.
    """

    tasks: int
    memory: int = 0
    gpu: bool = False


class WorkerDiedError(RuntimeError):
    """The worker process died on every attempt to run a task."""


class TaskCancelledError(Exception):
    """A task was cancelled, because its run was stopped or the command's time is up."""


def is_never_cancelled() -> bool:
    return False


class Workers(Protocol):
    @property
    def size(self) -> int:
        """The number of tasks to keep submitted."""
        ...

    @property
    def gpu_size(self) -> int:
        """The number of additional GPU tasks to keep submitted. If 0, GPU tasks count towards `size`."""
        ...

    def submit[R](self, task: Callable[[], R], gpu: bool, is_cancelled: Callable[[], bool]) -> Future[R]:
        """Start `task`. Workers that can interrupt it poll `is_cancelled`, and then end with `TaskCancelledError`."""
        ...


class Executor(Protocol):
    """A dataclass of settings."""

    def start(self, requirements: ResourceRequirements) -> AbstractContextManager[Workers]: ...
