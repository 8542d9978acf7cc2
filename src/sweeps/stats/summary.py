"""Computes the contents of `metrics.json`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from sweeps.sets import Floats
from sweeps.stats.intervals import compute_intervals
from sweeps.stats.metrics import COVARIATE_BALANCED, compute_pairwise_aucs
from sweeps.stats.predictions import Predictions

ONE_CLASS_FRACTION = 0.95
_MAX_LEVELS = 40
_AGE_BAND_COUNT = 3
STATISTICS_REVISION = 3  # increment when a statistic changes, so that stored metrics are recomputed


def summarise_predictions(predictions: Predictions, estimates: Mapping[str, float] | None = None) -> dict[str, Any]:
    """Return the metrics, intervals and details of `predictions`.

    `estimates` replace the metrics of `predictions` where those are biased by selection.
    """
    estimates = estimates or predictions.compute_mean_metrics()
    summary = {
        **estimates,
        "intervals": compute_intervals(predictions, estimates, predictions.cross_validated),
        "repeats": predictions.repeat_count,
        **_DETAILS[predictions.target.kind](predictions),
    }
    if predictions.sites is not None and "auc" in estimates:
        summary["pooled_auc"] = replace(predictions, sites=None, covariates=None).compute_mean_metrics()["auc"]
    if covariates := predictions.covariates:
        name = predictions.scoring.balanced_name
        size, has_overlap = predictions.scoring.measure_overlap(covariates.design, predictions.labels)
        if not has_overlap or not np.isfinite(summary[name]):
            del summary[name], summary["intervals"][name]
        summary[COVARIATE_BALANCED] = {
            "score": summary.get(name),
            "interval": summary["intervals"].get(name),
            "covariates": list(covariates.names),
            "effective_sample_size": size,
        }
    return summary


def summarise_subgroups(predictions: Predictions, covariates: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return `summarise_by_level` for each of `covariates` that has a few levels, with age in bands."""
    levels = {name: _name_age_bands(values) if name == "age" else values for name, values in covariates.items()}
    return {
        name: summarise_by_level(predictions, values)
        for name, values in levels.items()
        if 1 < len(set(values) - {None}) <= _MAX_LEVELS
    }


def _name_age_bands(ages: Sequence[float | None]) -> list[str | None]:
    """Return each subject's third of the cohort by age. The limits are whole numbers unless ages span only a few."""
    if not len(known := np.array([age for age in ages if age is not None])):
        return [None] * len(ages)
    limits = np.quantile(known, np.arange(1, _AGE_BAND_COUNT) / _AGE_BAND_COUNT).round(0 if np.ptp(known) > 9 else 1)
    limits = np.unique(limits[limits > known.min()])
    bounds = [np.floor(known.min()), *limits]
    names = [*(f"{low:g} to under {high:g}" for low, high in pairwise(bounds)), f"{bounds[-1]:g} and over"]
    return [None if age is None else names[np.searchsorted(limits, age, "right")] for age in ages]


def summarise_by_level(predictions: Predictions, levels: Sequence[str | None]) -> dict[str, dict[str, Any]]:
    """Return the metrics that are defined within each of `levels` (such as sites), in their natural order.

    A level has intervals if all its metrics are defined, and each of its classes has several subjects.
    """
    summaries, target = {}, predictions.target
    scored, values = predictions.is_scored.any(axis=0), np.array(levels, object)
    for level in sorted({level for level in values[scored] if level is not None}, key=_split_numbers):
        subset = replace(predictions.select_subjects(np.flatnonzero(scored & (values == level))), sites=None)
        counts = np.bincount(subset.class_indices, minlength=target.output_count).tolist()
        repeat_metrics = subset.compute_by_repeat().items()
        metrics = {
            name: float(np.nanmean(by_repeat)) for name, by_repeat in repeat_metrics if np.isfinite(by_repeat).any()
        }
        entry: dict[str, Any] = {"subjects": sum(counts), "class_counts": counts, **metrics}
        if target.kind == "binary":
            entry |= {"cases": counts[1], "controls": counts[0]}
        if min(filter(None, counts)) > 1 and len(metrics) == len(repeat_metrics):
            entry["intervals"] = compute_intervals(subset, metrics, predictions.cross_validated)
        else:
            entry = {name: value for name, value in entry.items() if name not in ("precision", "pr_auc", "f1", "mcc")}
        summaries[level] = entry
    return summaries


def _split_numbers(text: str) -> list[Any]:
    return [float(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+\.?\d*)", text))]


def compute_mean_pairwise_aucs(predictions: Predictions) -> dict[tuple[int, int], float]:
    """Return the AUC of each pair of classes that occur, averaged over repeats."""
    weights = np.ones((len(predictions.labels), 1))
    by_repeat = [compute_pairwise_aucs(scores, predictions.labels, weights) for scores in predictions.scores]
    means = {pair: float(np.mean([aucs[pair] for aucs in by_repeat])) for pair in by_repeat[0]}
    return {pair: auc for pair, auc in means.items() if np.isfinite(auc)}


def _describe_two_classes(predictions: Predictions) -> dict[str, Any]:
    matrix = predictions.compute_confusion_matrix()
    cells = ("true_positive", "false_negative", "false_positive", "true_negative")
    return {
        "confusion": dict(zip(cells, matrix.ravel()[::-1].tolist(), strict=True)),
        "predicted_positive": float(matrix[:, 1].sum() / matrix.sum()),
        "one_class": _predicts_one_class(matrix),
    }


def _describe_several_classes(predictions: Predictions) -> dict[str, Any]:
    """Return the confusion matrix, and metrics by class and pair. A class's AUC is the mean over its pairs."""
    matrix, classes = predictions.compute_confusion_matrix(), predictions.target.classes
    pair_aucs = compute_mean_pairwise_aucs(predictions)
    per_class = {
        classes[label]: {
            "recall": float(matrix[label, label] / matrix[label].sum()),
            "precision": float(matrix[label, label] / (matrix[:, label].sum() or 1)),
            "auc": float(np.mean([auc for pair, auc in pair_aucs.items() if label in pair])),
        }
        for label in sorted({label for pair in pair_aucs for label in pair})
    }
    return {
        "per_class": per_class,
        "pairwise_auc": [
            {"classes": [classes[label] for label in pair], "auc": auc} for pair, auc in pair_aucs.items()
        ],
        "confusion": {
            name: dict(zip(classes, row, strict=True)) for name, row in zip(classes, matrix.tolist(), strict=True)
        },
        "one_class": _predicts_one_class(matrix),
    }


def _describe_number(predictions: Predictions) -> dict[str, Any]:
    """Return `dummy_mae`, the error of predicting the mean label of the subjects outside each fold."""
    labels, errors = predictions.labels, []
    for folds in predictions.folds:
        sums, sizes = np.bincount(folds + 1, labels), np.bincount(folds + 1)
        means = (labels.sum() - sums) / (len(labels) - sizes).clip(1)
        errors.append(np.abs(labels - means[folds + 1])[folds >= 0].mean())
    return {"dummy_mae": float(np.mean(errors))}


def _predicts_one_class(matrix: Floats) -> bool:
    # Rarely predicting rare classes is correct, so their rate must also be far below their prevalence.
    label = matrix.sum(axis=0).argmax()
    other_rate, other_prevalence = 1 - np.array([matrix[:, label].sum(), matrix[label].sum()]) / matrix.sum()
    return bool(other_rate <= 1 - ONE_CLASS_FRACTION and other_rate < other_prevalence / 2)


_DETAILS: dict[str, Callable[[Predictions], dict[str, Any]]] = {
    "binary": _describe_two_classes,
    "multiclass": _describe_several_classes,
    "regression": _describe_number,
}
