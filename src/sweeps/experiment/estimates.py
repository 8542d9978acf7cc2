"""Estimates the time and memory of plans without training them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from sweeps.config.space import Search
from sweeps.core.threads import count_available_threads
from sweeps.evaluation import Evaluation
from sweeps.execution import Executor
from sweeps.execution.local import Local
from sweeps.experiment.plans import Plan, combine_requirements
from sweeps.sets import Floats
from sweeps.store import Store
from sweeps.tracking.enqueued_trials import EnqueuedTrials, format_search_study_name

_START_SECONDS = 5.0  # to start workers and MLflow
_RECORDING_SECONDS = 0.3  # for each run's statistics and its entries in MLflow
_DRIVER_BYTES = 500_000_000  # of this process and the one that writes to MLflow
_THREAD_EFFICIENCY = 0.6  # the exponent of the speed-up from a worker's threads
_WORKER_EFFICIENCY = 0.8  # of workers that share a machine
_SAMPLED_TRIALS = 60


@dataclass(frozen=True)
class PlanEstimate:
    """`seconds` are the least, expected and most for the missing folds, on one core."""

    plan: Plan
    stored_count: int
    missing_count: int
    seconds: Floats
    memory: int


def estimate_plan(plan: Plan, store: Store) -> PlanEstimate:
    if search := plan.configuration.search:
        return _estimate_search(plan, search, store)
    evaluation = plan.evaluation
    results = store.folds.load(evaluation.evaluation_key)
    chunks = evaluation.list_missing_chunks(results, store, gpu=False)
    missing_count = sum(map(len, chunks))
    permuted_count = plan.configuration.general.permutations * sum(not fold.repeat for fold in evaluation.folds)
    seconds = _estimate_seconds(evaluation, missing_count + permuted_count)
    if results:
        seconds = np.full(3, (missing_count + permuted_count) * fmean(result.seconds for result in results.values()))
    seconds += _RECORDING_SECONDS
    stored_count = len(evaluation.folds) - missing_count
    return PlanEstimate(plan, stored_count, missing_count + permuted_count, seconds, evaluation.cost.memory)


def estimate_command(estimates: Sequence[PlanEstimate], executor: Executor) -> tuple[Floats, int]:
    """Return the least, expected and most seconds of the whole command, and its peak memory in bytes."""
    requirements = combine_requirements([estimate.plan for estimate in estimates])
    if isinstance(executor, Local):
        worker_count = executor.count_workers(requirements)
        core_count, thread_count = count_available_threads(), executor.count_threads(requirements)
        speed = max(1, _WORKER_EFFICIENCY * min(core_count, worker_count * thread_count**_THREAD_EFFICIENCY))
    else:
        speed = worker_count = min(requirements.tasks, getattr(executor, "workers", None) or 1)
    memory = max((estimate.memory for estimate in estimates if estimate.missing_count), default=0)
    seconds = np.sum([estimate.seconds for estimate in estimates], axis=0)
    setup_seconds = max(estimate.plan.evaluation.cost.setup for estimate in estimates)
    return _START_SECONDS + setup_seconds + seconds / speed, _DRIVER_BYTES + worker_count * memory


def _estimate_seconds(evaluation: Evaluation, fold_count: float) -> Floats:
    cost = evaluation.cost
    factors = np.array([cost.time_factors[0], 1, cost.time_factors[1]])
    return factors * (fold_count * cost.seconds + np.ceil(fold_count / evaluation.chunk_size) * cost.shared)


def _estimate_search(plan: Plan, search: Search, store: Store) -> PlanEstimate:
    """Estimate from random points of the space. An adaptive sampler may prefer cheaper or dearer ones."""
    from sweeps.evaluation.studies import count_repeats, draw_trials, list_rungs  # which imports Optuna

    sampling = Search(sampler="random", objectives=(plan.metric.name,), trials=min(_SAMPLED_TRIALS, 4 * search.trials))
    trials = draw_trials(sampling, plan.conditional_space, plan.seed)
    evaluations = [plan.create_trial(trial.values).evaluation for trial in trials]
    outer_count, repeats = len(plan.evaluation.folds), plan.configuration.cv.repeats
    study_count, fold_count = 1, outer_count
    if search.nested:
        study_count, fold_count, repeats = outer_count, search.inner_folds * search.inner_repeats, search.inner_repeats
    run = store.runs.get(plan.configuration.experiment, plan.id)
    history = run.search if run and run.search.get("asked", [0, 0])[1] == plan.configuration.cv.repeats else {}
    ended_count = sum(trial["state"] not in ("running", "interrupted") for trial in history.get("trials", []))
    ended_count = history.get("asked", [0])[0] if search.nested else ended_count
    waiting_count = len(EnqueuedTrials(store, format_search_study_name(run)).read_if_changed()) if run else 0
    total_count = max(search.trials, 0 if search.nested else ended_count + waiting_count)

    def count_folds(trial_count: int) -> int:
        return study_count * fold_count * count_repeats(list_rungs(search, trial_count, repeats)) // repeats

    stored_count = count_folds(min(ended_count, total_count))
    if run and run.status != "finished" and not search.nested:  # its later rungs may not have begun
        trained_repeats = sum(max([1, *(rung[0] for rung in t.get("rungs", ()))]) for t in history.get("trials", []))
        stored_count = min(stored_count, fold_count * trained_repeats // repeats)
    missing_count = count_folds(total_count) - stored_count
    seconds = np.mean([_estimate_seconds(evaluation, fold_count) for evaluation in evaluations], axis=0)
    seconds *= missing_count / fold_count * np.array([0.5, 1, 2])
    seconds += 0 if search.nested else _RECORDING_SECONDS * max(0, total_count - ended_count)
    return PlanEstimate(plan, stored_count, missing_count, seconds, max(e.cost.memory for e in evaluations))
