"""Keeps a search's trials in its run record, and hands out the trials that users request."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.config.space import Search
from sweeps.core.settings import format_setting
from sweeps.evaluation.studies import Trial
from sweeps.experiment.plans import Plan
from sweeps.experiment.recording import Recorder
from sweeps.experiment.requests import iterate_enqueued, read_request
from sweeps.store.runs import Run
from sweeps.tracking.enqueued_trials import EnqueuedTrials, format_search_study_name

_SAVE_INTERVAL_SECONDS = 2


def format_trial_params(trial: Trial) -> dict[str, str]:
    return {key: format_setting(value) for key, value in trial.values.items()}


def describe_trial(trial: Trial, run_id: str, search: Search, **notes: int) -> dict[str, Any]:
    record = {"params": format_trial_params(trial), "state": trial.state, "score": trial.score, "run": run_id}
    costs = {name: trial.metrics[name] for name in search.objectives[1:] if name in trial.metrics}
    return (
        record
        | {"notes": notes, "rungs": [[*item] for item in trial.scores.items()]}
        | ({"costs": costs} if costs else {})
    )


def build_history(plan: Plan, search: Search, trials: list[dict[str, Any]]) -> dict[str, Any]:
    asked = [search.trials, plan.configuration.cv.repeats]
    space = {
        name: {key: str(dimension) for key, dimension in p.space.items()} for name, p in plan.plans_by_model.items()
    }
    return {"asked": asked, "trials": trials, "objectives": list(search.objectives), "space": space}


def read_initial_trials(plan: Plan, search: Search) -> dict[int, dict[str, Any]]:
    return dict(enumerate(read_request(plan, values, "search.initial_trials") for values in search.initial_trials))


class SearchHistory:
    """The record of a flat search. An enqueued trial is stored with its number, so that a resumed search replays it."""

    def __init__(self, plan: Plan, search: Search, run: Run, recorder: Recorder) -> None:
        self.plan, self.search, self.run, self.recorder = plan, search, run, recorder
        self.run_ids: dict[int, str] = {}
        self._enqueued: list[dict[str, Any]] = list(run.search.get("enqueued", []))
        self._requests = read_initial_trials(plan, search) | {e["number"]: e["values"] for e in self._enqueued}
        self._previous_count = len(run.search.get("trials", []))
        self._queue = EnqueuedTrials(recorder.store, format_search_study_name(run))
        self._waiting: list[tuple[Mapping[str, Any], dict[str, Any]]] = []
        self._save_time = time.monotonic()

    def get_request(self, number: int) -> dict[str, Any] | None:
        if number in self._requests or number < self._previous_count:
            return self._requests.get(number)
        self._waiting = list(iterate_enqueued(self.plan, self._queue.read_if_changed())) or self._waiting
        for params, values in self._waiting:
            if all(params != entry["params"] for entry in self._enqueued):
                self._enqueued.append({"number": number, "params": params, "values": values})
                self._save_time = -_SAVE_INTERVAL_SECONDS
                return values
        return None

    def build_record(self, trials: Sequence[Trial]) -> dict[str, Any]:
        records = [describe_trial(trial, self.run_ids[trial.number], self.search) for trial in trials]
        for record in (record for record in records if record["state"] == "stopped"):
            if (run := self.recorder.store.runs.get(self.run.experiment, record["run"])) and run.status != "stopped":
                record["state"] = "interrupted"  # with its search, which will resume it
        return build_history(self.plan, self.search, records) | ({"enqueued": self._enqueued} if self._enqueued else {})

    def save_if_due(self, trials: Sequence[Trial]) -> None:
        """Store the `trials` so far, once they go beyond those that an earlier command stored."""
        if len(trials) > self._previous_count and time.monotonic() - self._save_time > _SAVE_INTERVAL_SECONDS:
            self.recorder.update(self.run, search=self.run.search | self.build_record(trials))
            self._save_time = time.monotonic()
