"""Runs a search: flat, with one run per trial, or nested, with a study inside each outer fold."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweeps.config.commands import format_command
from sweeps.config.space import Search
from sweeps.core.errors import InputError
from sweeps.evaluation import Evaluation, EvaluationState, Evaluator
from sweeps.evaluation.studies import StudyCallbacks, Trial, run_studies, select_best_trial
from sweeps.evaluation.trial_analysis import compute_importances, find_pareto_front
from sweeps.execution import TaskCancelledError
from sweeps.experiment.plans import Plan, describe_feature
from sweeps.experiment.recording import Recorder, RunResult
from sweeps.experiment.search_history import (
    SearchHistory,
    build_history,
    describe_trial,
    format_trial_params,
    read_initial_trials,
)
from sweeps.results.formatting import parse_numeric_params
from sweeps.results.predictions import load_predictions, summarise_with_selection_correction
from sweeps.sets import TrainingSet
from sweeps.sets.splits import KFold, count_minority_groups
from sweeps.stats.intervals import Z95
from sweeps.stats.summary import summarise_predictions
from sweeps.store.runs import Run

ALL_TRIALS_FAILED = "Every trial of the search failed."


def run_search(plan: Plan, recorder: Recorder, original_run: Run | None = None) -> RunResult:
    """Run the search of `plan`. If it repeats `original_run`, it takes over the trials that were enqueued there."""
    settings = plan.search
    assert settings
    [run] = recorder.begin([plan], "nested search" if settings.nested else "search")
    if run.is_active or run.search.get("asked") != [settings.trials, plan.configuration.cv.repeats]:
        run = recorder.mark_running(run, command=format_command(plan.configuration.raw_config), owner=recorder.owner)
    is_repeat = original_run and original_run.params.get("search.space") == run.params["search.space"]
    if original_run and is_repeat and not run.search and "enqueued" in original_run.search:
        run = recorder.update(run, search={"enqueued": original_run.search["enqueued"]})
    recorder = recorder.with_stop_check(run)
    try:
        return (_run_nested_search if settings.nested else _run_flat_search)(plan, settings, run, recorder)
    finally:
        recorder.evaluator.progress.set_share(1)


def _run_flat_search(plan: Plan, settings: Search, run: Run, recorder: Recorder) -> RunResult:
    results: dict[int, RunResult] = {}
    history = SearchHistory(plan, settings, run, recorder)

    def start_trial(trial: Trial, repeats: int) -> Callable[[], Mapping[str, float]]:
        trial_plan = plan.create_trial(trial.values).take_repeats(repeats)
        history.run_ids[trial.number] = trial_plan.id
        if _has_failed(trial_plan.evaluation, recorder.evaluator):
            return lambda: {}
        [wait] = recorder.start([trial_plan], "trial")

        def wait_for_metrics() -> Mapping[str, float]:
            if (result := wait()).error:
                recorder.store.folds.save_failure(trial_plan.evaluation.stored_folds, result.error)
            elif not result.predictions:
                raise TaskCancelledError
            results[trial.number] = result
            return result.metrics | result.costs

        return wait_for_metrics

    is_cancelled, set_share = recorder.evaluator.is_cancelled, recorder.evaluator.progress.set_share
    callbacks = StudyCallbacks(start_trial, history.get_request, is_cancelled, set_share, history.save_if_due)
    [trials] = run_studies(settings, plan.conditional_space, [plan.seed], plan.configuration.cv.repeats, callbacks)
    _record_trial_states(trials, results, recorder)
    record = history.build_record(trials)
    is_partial = is_cancelled() and (len(trials) < settings.trials or any(t.was_interrupted for t in trials))
    if is_partial and len(trials) < len(run.search.get("trials", [])):  # an earlier command got further
        return recorder.mark_cancelled(plan, run)
    if (best := select_best_trial(trials, plan.metric)) is None:
        run = recorder.update(run, search=record)
        if any(trial.state == "stopped" for trial in trials) or is_partial:
            return recorder.mark_cancelled(plan, run)
        return recorder.fail(plan, run, InputError(ALL_TRIALS_FAILED))
    best_result = results[best.number]
    assert best_result.predictions
    recorder.evaluator.progress.set_share(1)
    recorder.evaluator.evaluate([plan.create_variant(best.values).take_repeats(1).evaluation])
    by_repeats = sorted((trial for trial in trials if trial.scores), key=lambda trial: trial.repeats)
    scored = {history.run_ids[trial.number]: results[trial.number] for trial in by_repeats}  # equal trials once
    metrics = summarise_with_selection_correction(
        [result.predictions for result in scored.values() if result.predictions], best_result.predictions, plan.metric
    )
    metrics |= {"winner": format_trial_params(best), "winner_command": best_result.run.command}
    metrics |= _sum_costs([result.costs for result in scored.values()])
    metrics |= _analyse_trials(plan, settings, trials, results)
    folds = [fold for fold in best_result.run.folds if fold.repeat < best_result.predictions.repeat_count]
    record["winner"] = best_result.run.id
    run = recorder.update(run, metrics={**run.metrics, **metrics}, search=record, folds=folds)
    run = recorder.mark_cancelled(plan, run).run if is_partial else _mark_finished(run, recorder)
    return RunResult(run, plan.cohort_metadata, best_result.predictions, metrics)


def _record_trial_states(trials: Sequence[Trial], results: Mapping[int, RunResult], recorder: Recorder) -> None:
    """Mark the runs of pruned trials, unless an equal trial or an earlier command gave them all repeats."""
    max_repeats = max((trial.repeats for trial in trials), default=0)
    for trial in (trial for trial in trials if trial.state in ("complete", "pruned")):
        run = recorder.store.runs.reload(results[trial.number].run)
        if run and run.kind == "trial" and run.metrics["repeats"] <= max(trial.repeats, max_repeats - 1):
            folds = [fold for fold in run.folds if fold.repeat < run.metrics["repeats"]]
            recorder.update(run, status="pruned" if trial.state == "pruned" else "finished", folds=folds)


def _sum_costs(costs: Collection[Mapping[str, float]]) -> dict[str, float]:
    return {name: sum(entry.get(name, 0) for entry in costs) for name in ("training_seconds", "fit_count")}


def _mark_finished(run: Run, recorder: Recorder) -> Run:
    return run if run.status == "finished" else recorder.update(run, status="finished", end_time=time.time())


def _analyse_trials(
    plan: Plan, settings: Search, trials: Sequence[Trial], results: Mapping[int, RunResult]
) -> dict[str, Any]:
    """Return the hyperparameters' importances and, for several objectives, the trials that trade them off best."""
    scored = [trial for trial in trials if trial.score is not None]
    params = [parse_numeric_params(format_trial_params(trial)) for trial in scored]
    scores = [trial.scores[min(trial.scores)] for trial in scored]  # on the repeats that all have
    analysis: dict[str, Any] = {"importances": compute_importances(params, scores, plan.configuration.model_name)}
    if objectives := settings.objectives[1:] and settings.objectives:
        complete = [trial for trial in trials if trial.state == "complete"]
        front = [complete[index] for index in find_pareto_front([trial.metrics for trial in complete], objectives)]
        points: list[dict[str, Any]] = [
            {"run": results[trial.number].run.id, "settings": format_trial_params(trial)}
            | {name: trial.metrics[name] for name in objectives}
            for trial in front
        ]
        name, sign = plan.metric.name, plan.metric.sign
        worse_bound = min(sign * bound for bound in results[front[0].number].metrics["intervals"][name])
        threshold = sign * points[0][name] - (sign * points[0][name] - worse_bound) / Z95  # one standard error worse
        smallest = min((p for p in points if sign * p[name] >= threshold), key=lambda point: point[objectives[1]])
        analysis |= {"pareto_front": points, "smallest_within_noise": smallest}
    return analysis


def run_inner_studies(
    plan: Plan, settings: Search, outer_sets: Sequence[TrainingSet], evaluator: Evaluator
) -> list[list[Trial]]:
    """Run a study on each of `outer_sets`, cross-validated by inner folds, and return each study's trials."""
    minority_count = min(map(count_minority_groups, outer_sets))
    if minority_count < settings.inner_folds:
        raise InputError(
            f"search.inner_folds={settings.inner_folds} is more than the {minority_count} independent subjects that "
            "the smaller class has in an outer fold's training set. Use fewer inner folds."
        )
    folds = [
        KFold(folds=settings.inner_folds, repeats=settings.inner_repeats).split(outer_set) for outer_set in outer_sets
    ]

    def start_trial(trial: Trial, repeats: int) -> Callable[[], Mapping[str, float]]:
        trial_evaluation, training = plan.create_trial(trial.values).evaluation, outer_sets[trial.study]
        dataset = replace(training, subjects=replace(trial_evaluation.dataset.subjects, rows=training.subjects.rows))
        inner_folds = [fold for fold in folds[trial.study] if fold.repeat < repeats]
        evaluation = replace(trial_evaluation, dataset=dataset, folds=inner_folds, explain=False, save_models=False)
        if _has_failed(evaluation, evaluator):
            return lambda: {}
        [state] = evaluator.start([evaluation])
        return lambda: _collect_metrics(evaluator.finish(state), evaluator)

    requests = read_initial_trials(plan, settings)
    callbacks = StudyCallbacks(start_trial, requests.get, evaluator.is_cancelled, evaluator.progress.set_share)
    seeds = [outer_set.seed for outer_set in outer_sets]
    return run_studies(settings, plan.conditional_space, seeds, settings.inner_repeats, callbacks)


def _run_nested_search(plan: Plan, settings: Search, run: Run, recorder: Recorder) -> RunResult:
    folds = plan.evaluation.folds
    studies = run_inner_studies(
        plan, settings, [fold.select_training_set(plan.evaluation.dataset) for fold in folds], recorder.evaluator
    )
    best_trials = [best for trials in studies if (best := select_best_trial(trials, plan.metric))]
    if recorder.evaluator.is_cancelled():
        return recorder.mark_cancelled(plan, run)
    if len(best_trials) < len(folds):
        return recorder.fail(plan, run, InputError(ALL_TRIALS_FAILED))
    recorder.evaluator.progress.set_share(1)
    refits = [
        replace(plan.create_trial(best.values).evaluation, folds=[fold], explain=True)
        for best, fold in zip(best_trials, folds, strict=True)
    ]
    states = recorder.evaluator.evaluate(refits)
    if errors := [state.error for state in states if state.error]:
        is_cancelled = isinstance(errors[0], TaskCancelledError)
        return recorder.mark_cancelled(plan, run) if is_cancelled else recorder.fail(plan, run, errors[0])
    features = {
        name: describe_feature(plan.cohort, name) for refit in refits for name in refit.dataset.subjects.features
    }
    run = recorder.update(run, folds=[refit.stored_folds[0] for refit in refits], features=features)
    predictions = load_predictions(run, recorder.store)
    assert predictions
    choices = [
        {
            "repeat": fold.repeat,
            "fold": fold.index,
            f"inner_{plan.metric.name}": best.score,
            **format_trial_params(best),
        }
        for best, fold in zip(best_trials, folds, strict=True)
    ]
    # The best trials' inner scores, which a non-nested search would have reported.
    inner_metrics = {
        name: float(np.mean([best.metrics[name] for best in best_trials]))
        for name in predictions.compute_mean_metrics()
    }
    metrics = {**summarise_predictions(predictions), "best_seen": inner_metrics, "choices": choices}
    inner_costs = [trial.metrics for trials in studies for trial in trials]
    metrics |= _sum_costs([*inner_costs, *(state.summarise_costs() for state in states)])
    first_repeat = [(fold, trials) for fold, trials in zip(folds, studies, strict=True) if fold.repeat == 0]
    records = [
        describe_trial(trial, run.id, settings, outer_fold=fold.index)
        for fold, trials in first_repeat
        for trial in trials
    ]
    history = build_history(plan, settings, records) | {"fold_values": [best.values for best in best_trials]}
    run = _mark_finished(recorder.update(run, metrics={**run.metrics, **metrics}, search=history), recorder)
    return RunResult(run, plan.cohort_metadata, predictions, metrics)


def _collect_metrics(state: EvaluationState, evaluator: Evaluator) -> dict[str, float]:
    if state.was_cancelled:
        raise TaskCancelledError
    if state.error:
        evaluator.store.folds.save_failure(state.evaluation.stored_folds, state.error)
        return {}
    return state.predictions().compute_mean_metrics() | state.summarise_costs()


def _has_failed(evaluation: Evaluation, evaluator: Evaluator) -> bool:
    return evaluator.store.folds.has_failed(evaluation.stored_folds)
