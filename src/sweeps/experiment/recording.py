"""Evaluates plans and keeps their run records in the store up to date."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

from sweeps.core.errors import describe_error
from sweeps.core.files import compute_digest
from sweeps.evaluation import EvaluationState, Evaluator
from sweeps.experiment.plans import Plan
from sweeps.experiment.roles import Assignment
from sweeps.results.formatting import format_title
from sweeps.results.predictions import load_predictions, refresh_metrics
from sweeps.stats.predictions import Predictions
from sweeps.stats.summary import STATISTICS_REVISION, summarise_predictions
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.runs import Kind, Run
from sweeps.tracking.sync_worker import SyncWorker

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RunResult:
    """The result for the requested repeats, which may be fewer than `run` holds. Unfinished, it has no predictions."""

    run: Run
    cohort_metadata: CohortMetadata
    predictions: Predictions | None
    metrics: dict[str, Any]
    error: Exception | None = None
    costs: dict[str, float] = field(default_factory=dict)  # the objectives beside the metric


class Recorder:
    def __init__(
        self,
        evaluator: Evaluator,
        sync_worker: SyncWorker,
        owner: str,
        thread_count: int,
        roles: Mapping[str, Assignment],
    ) -> None:
        self.evaluator, self.store, self.sync_worker, self.owner = evaluator, evaluator.store, sync_worker, owner
        self.thread_count, self.roles = thread_count, roles
        self._cohort_keys: dict[CohortMetadata, str] = {}
        self._logged_notices: set[str] = set()
        self._runs_by_identity: dict[str, dict[str, Run]] = {}
        for run in self.store.runs.list_runs():
            for key in _compute_identity_keys(run):
                self._runs_by_identity.setdefault(key, {})[run.id] = run

    def with_stop_check(self, run: Run) -> Self:
        """Return a recorder whose evaluations are also cancelled when `run` is stopped."""
        recorder, is_cancelled = copy(self), self.evaluator.is_cancelled
        recorder.evaluator = replace(
            self.evaluator, is_cancelled=lambda: is_cancelled() or self.store.runs.is_stop_requested(run)
        )
        return recorder

    def start(self, plans: Sequence[Plan], kind: Kind) -> list[Callable[[], RunResult]]:
        """Queue `plans`, and return a function for each that waits for its result. Each is recorded when it ends."""
        runs, states = self.begin(plans, kind), self.evaluator.start([plan.evaluation for plan in plans])
        return [self._watch_evaluation(*arguments) for arguments in zip(plans, runs, states, strict=True)]

    def begin(self, plans: Sequence[Plan], kind: Kind) -> list[Run]:
        for cohort_metadata in {plan.cohort_metadata for plan in plans} - set(self._cohort_keys):
            self._cohort_keys[cohort_metadata] = self.store.cohorts.save(cohort_metadata)
        runs = self.store.runs.begin([self._create_run(plan, kind) for plan in plans])
        for run in runs:
            if run.is_active:
                self.sync_worker.request_sync(run)
            for old_run in self._find_outdated_runs(run):
                self._log_once(
                    f"The {'code' if old_run.code != run.code else 'data'} has changed since an earlier run with the "
                    "same settings, so its folds are not reused. Its results stay, marked as superseded."
                )
        return runs

    def _create_run(self, plan: Plan, kind: Kind) -> Run:
        is_sensitivity = plan.configuration.general.analysis_role == "sensitivity"
        trial_assignment = Assignment(
            "sensitivity" if is_sensitivity and not self.store.runs.removals.is_counted(plan.id) else "exploratory"
        )
        role, declaration = trial_assignment if kind == "trial" else self.roles[plan.id]
        run = plan.create_run(kind, self._cohort_keys[plan.cohort_metadata], self.owner)
        return replace(run, thread_count=self.thread_count, role=role, declaration=declaration)

    def update(self, run: Run, **changes: Any) -> Run:
        if any(getattr(run, name) != value for name, value in changes.items()):
            self.sync_worker.request_sync(run := self.store.runs.update(run, **changes))
        if run.status in ("finished", "pruned"):
            for old_run in self._find_outdated_runs(run):
                self.sync_worker.request_sync(self.store.runs.update(old_run, superseded=True))
        return run

    def mark_running(self, run: Run, **changes: Any) -> Run:
        return self.update(run, status="running", start_time=run.start_time or time.time(), **changes)

    def mark_cancelled(self, plan: Plan, run: Run) -> RunResult:
        status = "stopped" if self.store.runs.is_stop_requested(run) else "interrupted"
        run = self.store.runs.reload(run) or run
        return RunResult(self.update(run, status=status, end_time=time.time()), plan.cohort_metadata, None, {})

    def fail(self, plan: Plan, run: Run, error: Exception) -> RunResult:
        log.warning("%s failed: %s", format_title(run), describe_error(error))
        return RunResult(
            self.update(run, status="failed", error=describe_error(error), end_time=time.time()),
            plan.cohort_metadata,
            None,
            {},
            error,
        )

    def _watch_evaluation(self, plan: Plan, run: Run, state: EvaluationState) -> Callable[[], RunResult]:
        @cache
        def get_result() -> RunResult:
            return self._finish_run(plan, run, state)

        @cache
        def on_start() -> None:
            if run.is_active:
                self.mark_running(run)

        def on_chunk() -> None:
            if state.ended:
                get_result()
            else:
                self.sync_worker.request_sync(run)

        def wait_for_result() -> RunResult:
            self.evaluator.finish(state)
            return get_result()

        state.on_start, state.on_chunk = on_start, on_chunk
        state.is_cancelled = self.with_stop_check(run).evaluator.is_cancelled
        if state.ended:
            get_result()
        return wait_for_result

    def _finish_run(self, plan: Plan, run: Run, state: EvaluationState) -> RunResult:
        if state.was_cancelled:
            return self.mark_cancelled(plan, run)
        if state.error:
            return self.fail(plan, run, state.error)
        if plan.evaluation.folds and not state.trained_count and run.kind == "configuration":
            self._log_once("Folds that were stored already are not trained again.")
        # An equal trial, or another command, may have extended the run meanwhile.
        run = max(self.store.runs.reload(run) or run, run, key=lambda candidate: len(candidate.folds))
        run = refresh_metrics(run, self.store)
        requested_predictions = state.predictions(plan.sites)
        all_predictions = (
            requested_predictions
            if len(run.folds) == len(plan.evaluation.folds)
            else load_predictions(run, self.store) or requested_predictions
        )
        metrics = (
            run.metrics
            if run.metrics.get("repeats") == all_predictions.repeat_count
            else {**run.metrics, **summarise_predictions(all_predictions)}
        )
        costs = state.summarise_costs()
        details: dict[str, Any] = {name: value for name, value in costs.items() if name != "seconds_per_fold"}
        details |= {"blend": blend} if (blend := state.summarise_blend(plan.sites)) else {}
        is_whole_run = requested_predictions.repeat_count == all_predictions.repeat_count
        end_time = run.end_time or time.time()
        complete_folds = [fold for fold in run.folds if fold.repeat < all_predictions.repeat_count]
        run = self.update(
            run,
            metrics=metrics | details if is_whole_run else details | metrics,
            status="pruned" if run.status == "pruned" else "finished",
            folds=complete_folds,
            statistics_revision=STATISTICS_REVISION,
            start_time=run.start_time or end_time,
            end_time=end_time,
        )
        if not is_whole_run:
            metrics = summarise_predictions(requested_predictions)
        return RunResult(run, plan.cohort_metadata, requested_predictions, metrics | details, costs=costs)

    def _find_outdated_runs(self, run: Run) -> list[Run]:
        matching_runs = {
            old_run.id: old_run
            for key in _compute_identity_keys(run)
            for old_run in self._runs_by_identity.get(key, {}).values()
        }
        return [old_run for old_run in matching_runs.values() if old_run.id != run.id and not old_run.superseded]

    def _log_once(self, notice: str) -> None:
        if notice not in self._logged_notices:
            self._logged_notices.add(notice)
            log.info("%s", notice)


def _compute_identity_keys(run: Run) -> list[str]:
    """Return keys that are shared by runs that differ only in their code or in the contents of their data files."""
    method_params = {key: value for key, value in run.params.items() if not key.startswith("data.")}
    return [
        compute_digest(run.experiment, run.group, run.params),
        compute_digest(run.experiment, run.group, method_params, run.data),
    ]
