"""Runs an experiment: loads and audits the cohorts, checks every configuration, evaluates or searches, and records."""

__lazy_modules__ = [
    "sweeps.execution.local",
    "sweeps.experiment.checks",
    "sweeps.experiment.planning",
    "sweeps.experiment.plans",
    "sweeps.experiment.recording",
    "sweeps.experiment.requests",
    "sweeps.experiment.rerun",
    "sweeps.experiment.roles",
    "sweeps.evaluation",
]

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from sweeps.config.configuration import Configuration
from sweeps.core.errors import InputError, format_count
from sweeps.core.process import hide_credentials
from sweeps.core.threads import count_available_threads
from sweeps.evaluation import Evaluator
from sweeps.execution import Executor
from sweeps.execution.devices import use_device
from sweeps.execution.dispatch import Dispatcher
from sweeps.execution.local import Local, preload_gpu_workers
from sweeps.execution.progress import Progress
from sweeps.experiment.checks import Checks
from sweeps.experiment.planning import create_plans
from sweeps.experiment.plans import Plan, combine_requirements
from sweeps.experiment.recording import Recorder, RunResult
from sweeps.experiment.requests import add_enqueued_plans
from sweeps.experiment.rerun import list_changes
from sweeps.experiment.roles import assign_roles
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking import Tracker
from sweeps.tracking.sync_worker import SyncWorker

log = logging.getLogger(__name__)


def run_experiment(
    configurations: Sequence[Configuration],
    store: Store,
    progress: Progress,
    original_run: Run | None = None,
    on_results: Callable[[list[RunResult | None]], None] = lambda results: None,
) -> list[RunResult | None]:
    """Return one result per configuration, or None for a preset's configuration whose maps the cohort lacks.

    Equal configurations share a result. `original_run` is the run that they repeat, if any. `on_results` gets the
    results before MLflow and Optuna have caught up.
    """
    if store.is_read_only:
        raise InputError(f"{store.root} is read-only. Train in a directory that you can write to.")
    executor = build_executor(configurations)
    network_count = sum(getattr(c.model, "prefers_gpu", False) for c in configurations if isinstance(executor, Local))
    with use_device(configurations[0].general.device), preload_gpu_workers(network_count, "sweeps.evaluation"):
        return _plan_and_run(configurations, executor, store, progress, original_run, on_results)


def _plan_and_run(
    configurations: Sequence[Configuration],
    executor: Executor,
    store: Store,
    progress: Progress,
    original_run: Run | None,
    on_results: Callable[[list[RunResult | None]], None],
) -> list[RunResult | None]:
    deadline = time.monotonic() + (configurations[0].general.timeout_seconds or math.inf)
    progress.activity = "Reading the cohort"
    planned = create_plans(configurations, store)
    plans = add_enqueued_plans(planned, store)
    for cohort_metadata in {plan.cohort_metadata for plan in plans}:
        store.cohorts.save(cohort_metadata)  # which repairs a damaged record before the roles read it
    roles = assign_roles(plans, store)
    _log_summary(plans)
    for notice in dict.fromkeys(text for plan in plans if original_run for text in list_changes(original_run, plan)):
        log.warning("%s", notice)
    requirements = combine_requirements(plans)
    if original_run and executor == Local() and 0 < original_run.thread_count <= count_available_threads():
        executor = Local(threads=original_run.thread_count)  # for equal rounding
    thread_count = executor.count_threads(requirements) if isinstance(executor, Local) else 0
    with SyncWorker(Tracker(store)) as sync_worker:
        with (
            hide_credentials(),
            store.runs.acquire_ownership() as owner,
            executor.start(requirements) as workers,
            Dispatcher(workers, store.locks, progress) as dispatcher,
        ):
            progress.activity = "Training"
            evaluator = Evaluator(store, dispatcher, lambda: time.monotonic() > deadline)
            results = _run_plans(plans, Recorder(evaluator, sync_worker, owner, thread_count, roles), original_run)
        progress.activity = "Recording in MLflow and Optuna"
        on_results(ordered_results := [results[plan.id] if plan else None for plan in planned])
    return ordered_results


def _run_plans(plans: Sequence[Plan], recorder: Recorder, original_run: Run | None) -> dict[str, RunResult]:
    grid_plans = [plan for plan in plans if not plan.configuration.search]
    pending = dict(zip(grid_plans, recorder.start(grid_plans, "configuration"), strict=True))
    shared_checks: dict[Any, Any] = {}
    checks = {plan: Checks(plan, recorder, shared_checks) for plan in plans}
    return {
        plan.id: checks[plan].add_to_result(
            pending[plan]() if plan in pending else _run_search(plan, recorder, original_run)
        )
        for plan in sorted(plans, key=lambda plan: plan.evaluation.cost.seconds)
    }


def build_executor(configurations: Sequence[Configuration]) -> Executor:
    for key in ("executor", "device", "timeout_seconds"):
        if any(
            configuration.raw_config.get(key) != configurations[0].raw_config.get(key)
            for configuration in configurations
        ):
            raise InputError(f"{key}= cannot be swept: it applies to the whole command, and is no part of a run.")
    return configurations[0].build_executor()


def _run_search(plan: Plan, recorder: Recorder, original_run: Run | None) -> RunResult:
    from sweeps.experiment.search import run_search  # which imports Optuna

    with recorder.evaluator.dispatcher.keep_order():
        return run_search(plan, recorder, original_run)


def _log_summary(plans: Sequence[Plan]) -> None:
    for cohort_metadata in dict.fromkeys(str(plan.cohort_metadata) for plan in plans):
        log.info("%s.", cohort_metadata)
    if searches := [plan.configuration.search for plan in plans if plan.configuration.search]:
        log.info("Searching: %s.", format_count(sum(search.trials for search in searches), "trial"))
    else:
        fit_count = sum(len(plan.evaluation.folds) for plan in plans)
        log.info("%s, %s.", format_count(len(plans), "configuration"), format_count(fit_count, "fit"))
