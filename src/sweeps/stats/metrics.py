"""The metrics of each kind of label, for many weightings of the subjects at once.

Each function takes one repeat's `scores`, which are NaN for subjects that were not held out, and `weights` (subjects,
weightings). It gives a value for each weighting, which is NaN where the metric is undefined.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from sweeps.core.targets import Labels
from sweeps.sets import Floats, Ints

COVARIATE_BALANCED = "covariate_balanced"  # names the balanced metric of any kind of label


@dataclass(frozen=True)
class Metric:
    """`sign` is 1 if higher is better, and -1 if lower is."""

    name: str
    label: str
    low: float = 0.0
    high: float = 1.0
    sign: int = 1

    @property
    def inline_label(self) -> str:
        """The label within a sentence."""
        is_capitalised_word = self.label[1:2].islower() and "'" not in self.label
        return self.label[0].lower() + self.label[1:] if is_capitalised_word else self.label


METRICS = {
    metric.name: metric
    for metric in (
        Metric("auc", "AUC"),
        Metric("balanced_accuracy", "Balanced accuracy"),
        Metric("sensitivity", "Sensitivity"),
        Metric("specificity", "Specificity"),
        Metric("accuracy", "Accuracy"),
        Metric("precision", "Precision"),
        Metric("pr_auc", "PR-AUC"),
        Metric("f1", "F1"),
        Metric("mcc", "MCC", low=-1),
        Metric("mae", "MAE", high=np.inf, sign=-1),
        Metric("rmse", "RMSE", high=np.inf, sign=-1),
        Metric("r2", "R²", low=-np.inf),
        Metric("pearson_r", "Pearson's r", low=-1),
        Metric("covariate_balanced_auc", "Covariate-balanced AUC"),
        Metric("partial_r", "Partial r", low=-1),
    )
}


@np.errstate(invalid="ignore", divide="ignore")
def compute_binary_metrics(scores: Floats, labels: Ints, weights: Floats, only_auc: bool) -> dict[str, Floats]:
    order = np.argsort(scores)[: np.isfinite(scores).sum()]
    cases, controls = order[labels[order] == 1], order[labels[order] == 0]
    case_scores, control_scores, case_weights = scores[cases], scores[controls], weights[cases]
    cumulative_controls = _compute_cumulative_weights(weights[controls])
    positives, negatives = case_weights.sum(axis=0), cumulative_controls[-1]
    controls_below = cumulative_controls[np.searchsorted(control_scores, case_scores, "left")]
    controls_at_or_below = cumulative_controls[np.searchsorted(control_scores, case_scores, "right")]
    auc = np.einsum("ij,ij->j", case_weights, controls_below + controls_at_or_below) / (2 * positives * negatives)
    if only_auc:
        return {"auc": auc}
    cumulative_cases = _compute_cumulative_weights(case_weights)
    cases_at_or_above = positives - cumulative_cases[np.searchsorted(case_scores, case_scores, "left")]
    fn = cumulative_cases[np.searchsorted(case_scores, 0, "right")]
    tn = cumulative_controls[np.searchsorted(control_scores, 0, "right")]
    tp, fp = positives - fn, negatives - tn
    precisions = _divide_or_zero(cases_at_or_above, cases_at_or_above + negatives - controls_below)
    return {
        "accuracy": (tp + tn) / (positives + negatives),
        "balanced_accuracy": (tp / positives + tn / negatives) / 2,
        "sensitivity": tp / positives,
        "specificity": tn / negatives,
        "precision": _divide_or_zero(tp, tp + fp),
        "auc": auc,
        "pr_auc": np.einsum("ij,ij->j", case_weights, precisions) / positives,
        "f1": _divide_or_zero(2 * tp, 2 * tp + fp + fn),
        "mcc": _divide_or_zero(tp * tn - fp * fn, np.sqrt((tp + fp) * (tn + fn) * positives * negatives)),
    }


@np.errstate(invalid="ignore", divide="ignore")
def compute_multiclass_metrics(scores: Floats, labels: Ints, weights: Floats, only_auc: bool) -> dict[str, Floats]:
    """Return the metrics over the classes that occur. The AUC is the mean of the pairs' (Hand and Till 2001)."""
    metrics = {"auc": _average_defined(np.array(list(compute_pairwise_aucs(scores, labels, weights).values())))}
    if only_auc:
        return metrics
    membership = np.eye(scores.shape[1])[labels].T * np.isfinite(scores[:, 0])
    totals, correct = membership @ weights, (membership * (scores.argmax(axis=1) == labels)) @ weights
    accuracy = correct.sum(axis=0) / totals.sum(axis=0)
    return metrics | {"balanced_accuracy": _average_defined(correct / totals), "accuracy": accuracy}


def compute_pairwise_aucs(scores: Floats, labels: Ints, weights: Floats) -> dict[tuple[int, int], Floats]:
    """Return, for each pair of classes, the mean of the AUCs of either class's score among the subjects of both."""
    aucs: dict[tuple[int, int], Floats] = {}
    for pair in combinations(range(scores.shape[1]), 2):
        in_pair = (labels == pair[0]) | (labels == pair[1])
        first, second = (
            compute_binary_metrics(np.where(in_pair, scores[:, label], np.nan), labels == label, weights, True)["auc"]
            for label in pair
        )
        aucs[pair] = (first + second) / 2
    return aucs


@np.errstate(invalid="ignore", divide="ignore")
def compute_regression_metrics(scores: Floats, labels: Labels, weights: Floats, only_auc: bool) -> dict[str, Floats]:
    scored = np.isfinite(scores)
    centre = labels[scored].mean() if scored.any() else 0
    predicted, true, weights = scores[scored] - centre, labels[scored] - centre, weights[scored]
    errors = predicted - true
    terms = np.array([np.abs(errors), errors**2, true, true**2, predicted, predicted**2, true * predicted])
    mae, mse, true_mean, true_square, mean, square, product = terms @ weights / weights.sum(axis=0)
    variance = np.where(true_square > (1 + 1e-9) * true_mean**2, true_square - true_mean**2, np.nan)
    correlation = _divide_or_zero(product - true_mean * mean, np.sqrt(variance * (square - mean**2).clip(0)))
    return {
        "mae": mae,
        "rmse": np.sqrt(mse),
        "r2": 1 - mse / variance,
        "pearson_r": correlation.clip(-1, 1) + 0 * variance,
    }


def _average_defined(values: Floats) -> Floats:
    return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)


def _compute_cumulative_weights(weights: Floats) -> Floats:
    totals = np.zeros((len(weights) + 1, weights.shape[1]))
    np.cumsum(weights, axis=0, out=totals[1:])
    return totals


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
