"""Runs Optuna studies concurrently. Several trials run at once, and no result depends on the executor.

Optuna's `ask` and `tell` are always called in the same order. With six concurrent trials, trial n − 6 is passed to
`tell` before `ask` for trial n, so workers run later trials while one is awaited. Under successive halving the sampler
sees each trial's first repeat only, and the best trials get more repeats after the last has been drawn.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import optuna
from optuna.trial import TrialState

from sweeps.config.space import Search, Space
from sweeps.core.errors import InputError
from sweeps.core.process import silence_loggers
from sweeps.evaluation.samplers import create_sampler
from sweeps.execution import TaskCancelledError, is_never_cancelled
from sweeps.stats.metrics import METRICS, Metric

STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "stopped": TrialState.FAIL,
}


_HALVING_FACTOR = 3


class Rung(NamedTuple):
    """A stage of successive halving, in which the best `trial_count` trials have `repeats` repeats."""

    trial_count: int
    repeats: int


@dataclass(eq=False)
class Trial:
    """`metrics` are over its `repeats`, and empty when the trial failed."""

    study: int
    number: int
    values: dict[str, Any]
    state: Literal["running", "complete", "pruned", "failed", "stopped"] = "running"
    metrics: Mapping[str, float] = field(default_factory=dict)
    scores: dict[int, float] = field(default_factory=dict)  # the first objective, by number of repeats
    was_interrupted: bool = False  # with its study, while it was due more repeats

    @property
    def repeats(self) -> int:
        return max(self.scores, default=0)

    @property
    def score(self) -> float | None:
        return self.scores.get(self.repeats)


@dataclass
class StudyCallbacks:
    """`start_trial` queues the given number of a trial's repeats, and returns a function that waits for its metrics.

    Those are empty after a failure, and a stopped trial raises `TaskCancelledError`. `get_request` returns the values
    that were requested for a trial number, if any; a request for the number after the last extends the study.
    `on_queued` gets the fraction of the planned repeats that have been queued.
    """

    start_trial: Callable[[Trial, int], Callable[[], Mapping[str, float]]]
    get_request: Callable[[int], Mapping[str, Any] | None] = lambda number: None
    is_cancelled: Callable[[], bool] = is_never_cancelled
    on_queued: Callable[[float], None] = lambda fraction: None
    on_round: Callable[[list[Trial]], None] = lambda trials: None


class _Study:
    def __init__(self, index: int, search: Search, space: Space, seed: int, callbacks: StudyCallbacks) -> None:
        self.index, self.search, self.space, self.callbacks = index, search, space, callbacks
        self.study = optuna.create_study(
            directions=list_directions(search.objectives), sampler=create_sampler(search, seed)
        )
        self.trials: list[Trial] = []
        self.is_exhausted = False
        self._optuna_trials: list[optuna.Trial] = []
        self._pending: dict[Trial, tuple[int, Callable[[], Mapping[str, float]]]] = {}

    def ask(self, request: Mapping[str, Any] | None, repeats: int) -> None:
        if request:
            self.study.enqueue_trial(self.space.encode(request))
        try:
            self._optuna_trials.append(optuna_trial := self.study.ask())
            values = self.space.draw(optuna_trial)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"search.sampler={self.search.sampler_name} cannot draw from this space: {error}"
            ) from None
        self.trials.append(trial := Trial(self.index, len(self.trials), {**values, **(request or {})}))
        self._pending[trial] = repeats, self.callbacks.start_trial(trial, repeats)

    def tell(self, number: int) -> None:
        self._collect_metrics(trial := self.trials[number])
        values = [trial.metrics[name] for name in self.search.objectives] if trial.state == "complete" else None
        try:
            self.study.tell(self._optuna_trials[number], values, STATES[trial.state])
        except RuntimeError as error:
            if "Study.stop" not in str(error):  # which a sampler of a finite space calls after its last point
                raise
            self.is_exhausted = True

    def start_rung(self, rung: Rung) -> None:
        """Queue more repeats of the best trials. Of trials with equal values, only the first competes."""
        sign, distinct = get_objective_sign(self.search.objectives[0]), dict[str, Trial]()
        for trial in (trial for trial in self.trials if trial.state == "complete"):
            distinct.setdefault(repr(trial.values), trial)
        for trial in sorted(distinct.values(), key=lambda t: -sign * t.scores[t.repeats])[: rung.trial_count]:
            self._pending[trial] = rung.repeats, self.callbacks.start_trial(trial, rung.repeats)

    def finish_rung(self) -> None:
        """Wait for the rung, and prune the trials that have fewer repeats than another."""
        for trial in list(self._pending):
            self._collect_metrics(trial)
        complete = [trial for trial in self.trials if trial.state == "complete"]
        max_repeats = max((trial.repeats for trial in complete), default=0)
        for trial in complete:
            trial.state = "pruned" if trial.repeats < max_repeats else "complete"

    def _collect_metrics(self, trial: Trial) -> None:
        repeats, wait_for_metrics = self._pending.pop(trial)
        try:
            trial.metrics = wait_for_metrics()
        except TaskCancelledError:
            trial.was_interrupted = self.callbacks.is_cancelled()
            if not (trial.was_interrupted and trial.scores):
                trial.state = "stopped"
        else:
            trial.state = "complete" if trial.metrics else "failed"
            trial.scores = trial.scores | {repeats: trial.metrics[self.search.objectives[0]]} if trial.metrics else {}


def get_objective_sign(name: str) -> int:
    """Return 1 if higher values of the objective `name` are better, and -1 if lower ones are."""
    return METRICS[name].sign if name in METRICS else -1


def list_directions(objectives: Sequence[str]) -> list[Literal["maximize", "minimize"]]:
    return ["maximize" if get_objective_sign(name) > 0 else "minimize" for name in objectives]


def list_rungs(search: Search, trial_count: int, repeats: int) -> list[Rung]:
    """Return the rungs: one repeat for all trials, three for the best third, and all `repeats` for the best ninth."""
    if not search.prune or search.objectives[1:]:
        return [Rung(trial_count, repeats)]
    budgets = sorted({1, min(_HALVING_FACTOR, repeats), repeats})
    return [
        Rung(max(min(1, trial_count), trial_count // _HALVING_FACTOR**index), budget)
        for index, budget in enumerate(budgets)
    ]


def count_repeats(rungs: Sequence[Rung]) -> int:
    """Return the number of repeats that `rungs` train, summed over their trials."""
    return sum(
        rung.trial_count * (rung.repeats - previous.repeats) for previous, rung in pairwise([Rung(0, 0), *rungs])
    )


@silence_loggers("optuna")
def run_studies(
    search: Search, space: Space, seeds: Sequence[int], repeats: int, callbacks: StudyCallbacks
) -> list[list[Trial]]:
    """Run one study per seed, and return each study's trials. `search.objectives` starts with the metric."""
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        studies = [_Study(index, search, space, seed, callbacks) for index, seed in enumerate(seeds)]
    planned_rungs, delay = list_rungs(search, search.trials, repeats), search.max_concurrent_trials
    first_repeats, number, trial_count = planned_rungs[0].repeats, 0, 0
    while number < trial_count + delay:
        for study in studies if number >= delay else ():
            study.tell(number - delay)
        if number == trial_count and not callbacks.is_cancelled():
            request = callbacks.get_request(number)
            if request or (number < search.trials and not studies[0].is_exhausted):
                trial_count += 1
                callbacks.on_queued(min(1, trial_count * first_repeats / count_repeats(planned_rungs)))
                for study in studies:
                    study.ask(request, first_repeats)
        callbacks.on_round(studies[0].trials)
        number += 1
    rungs = list_rungs(search, trial_count, repeats)
    for index, rung in enumerate(rungs[1:] if trial_count else (), 2):
        callbacks.on_queued(count_repeats(rungs[:index]) / count_repeats(rungs))
        for study in studies:
            study.start_rung(rung)
        for study in studies:
            study.finish_rung()
    return [study.trials for study in studies]


def draw_trials(search: Search, space: Space, seed: int) -> list[Trial]:
    """Return the trials that the sampler draws without any results."""
    return run_studies(search, space, [seed], 1, StudyCallbacks(lambda *_: dict))[0]


def select_best_trial(trials: Sequence[Trial], metric: Metric) -> Trial | None:
    """Return the completed trial with the best `metric` (the earliest on ties), or None."""
    complete = (trial for trial in trials if trial.state == "complete")
    return max(complete, key=lambda trial: metric.sign * trial.metrics[metric.name], default=None)
