"""A run's held-out predictions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweeps.stats.metrics import COVARIATE_BALANCED, METRICS, Metric
from sweeps.stats.predictions import Predictions
from sweeps.stats.selection import correct_for_selection
from sweeps.stats.summary import STATISTICS_REVISION, summarise_predictions
from sweeps.store import Store
from sweeps.store.folds import FoldResult, StoredFold
from sweeps.store.runs import Run


def load_fold_results(folds: Sequence[StoredFold], store: Store) -> dict[StoredFold, FoldResult]:
    """Return the stored result of each of `folds` that is finished."""
    results_by_key = {
        evaluation_key: store.folds.load(evaluation_key) for evaluation_key in {fold.evaluation_key for fold in folds}
    }
    return {
        fold: results_by_key[fold.evaluation_key][fold.key]
        for fold in folds
        if fold.key in results_by_key[fold.evaluation_key]
    }


def load_predictions(run: Run, store: Store, repeats: int | None = None) -> Predictions | None:
    """Return the predictions of the run's first `repeats` repeats, or None if one of their folds is missing.

    By default, all repeats before the first incomplete one are loaded.
    """
    cohort_metadata, results = store.cohorts.load(run.cohort_key), load_fold_results(run.folds, store)
    limits = [fold.repeat for fold in run.folds if fold not in results] or [
        run.folds[-1].repeat + 1 if run.folds else 0
    ]
    if not 0 < (repeat_count := repeats or limits[0]) <= limits[0]:
        return None
    folds = [
        (fold.repeat, fold.fold, result.rows, result.scores)
        for fold, result in results.items()
        if fold.repeat < repeat_count
    ]
    labels, group_ids = np.array(cohort_metadata.labels), np.array(cohort_metadata.group_ids)
    predictions = Predictions.from_folds(
        folds, labels, group_ids, None, cohort_metadata.target, cohort_metadata.encoded_covariates
    )
    return (
        replace(predictions, sites=predictions.folds[0]) if run.params["cv"] in ("sites", "temporal") else predictions
    )


def refresh_metrics(run: Run, store: Store) -> Run:
    """Return `run`, with its metrics recomputed from the stored folds if its `statistics_revision` is outdated."""
    if not run.metrics or run.statistics_revision == STATISTICS_REVISION:
        return run
    if not (predictions := load_predictions(run, store, run.metrics["repeats"])):
        return run
    if run.kind == "search":
        trial_ids = dict.fromkeys(trial["run"] for trial in run.search["trials"] if trial["score"] is not None)
        trials = [store.runs.get(run.experiment, trial_id) for trial_id in trial_ids]
        candidates = [
            trial_predictions.take_repeats(predictions.repeat_count)
            for trial in trials
            if trial and (trial_predictions := load_predictions(trial, store))
        ]
        summary = (
            summarise_with_selection_correction(candidates, predictions, METRICS[run.metric])
            if len(candidates) == len(trials)
            else {}
        )
    else:
        summary = summarise_predictions(predictions)
    balanced_names = (COVARIATE_BALANCED, predictions.scoring.balanced_name) if summary else ()
    metrics = {name: value for name, value in run.metrics.items() if name not in balanced_names} | summary
    if not np.isfinite(metrics.get("permutation_test", {}).get("null_mean", 0)):  # revision 1 counted failures
        del metrics["permutation_test"]
    try:
        return store.runs.update(run, metrics=metrics, statistics_revision=STATISTICS_REVISION)
    except OSError:  # the store is read-only
        return replace(run, metrics=metrics)


def summarise_with_selection_correction(
    candidates: Sequence[Predictions], best: Predictions, metric: Metric
) -> dict[str, Any]:
    """Return selection-corrected metrics, with the uncorrected metrics of `best` under `best_seen`."""
    raw_metrics = best.compute_mean_metrics()
    candidates = [replace(candidate, covariates=best.covariates) for candidate in candidates]
    # The correction could improve the score by chance, so the worse is used.
    summary = summarise_predictions(
        best,
        min(
            correct_for_selection(candidates, best, metric),
            raw_metrics,
            key=lambda metrics: metric.sign * metrics[metric.name],
        ),
    )
    repeat_count = min(candidate.repeat_count for candidate in candidates)
    return {**summary, "best_seen": raw_metrics, "candidates": len(candidates), "shared_repeats": repeat_count}
