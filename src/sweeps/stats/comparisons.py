"""Tests between configurations that share subjects and folds."""

__lazy_modules__ = ["scipy.stats"]

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import mannwhitneyu

from sweeps.sets import Floats
from sweeps.stats.intervals import Z95, bootstrap_metrics, compute_standard_error
from sweeps.stats.metrics import Metric
from sweeps.stats.predictions import Predictions

_CROSS_VALIDATION_FACTOR = 2**0.5  # a difference depends on the training sets more than either score does


@dataclass(frozen=True)
class Difference:
    """The metric of candidate `first` minus that of candidate `second`. Each is over all its repeats."""

    first: int
    second: int
    estimate: float
    low: float
    high: float
    p: float
    adjusted_p: float

    @property
    def interval(self) -> list[float]:
        return [self.low, self.high]


def compare_configurations(
    candidates: Sequence[Predictions], pairs: Sequence[tuple[int, int]], metric: Metric
) -> list[Difference]:
    """Return the paired difference in `metric` for each of `pairs`, with Holm's correction over all pairs.

    Standard errors are computed as for the intervals, by `compute_standard_error`, on the repeats that a pair shares.
    """
    observed = [candidate.compute_by_repeat()[metric.name] for candidate in candidates]
    resampled = [bootstrap_metrics(candidate, metric.name)[metric.name] for candidate in candidates]
    rows = []
    for first, second in pairs:
        repeat_count = min(len(observed[first]), len(observed[second]))
        estimate = float(observed[first].mean() - observed[second].mean())
        standard_error = compute_standard_error(resampled[first][:repeat_count] - resampled[second][:repeat_count])
        standard_error *= _CROSS_VALIDATION_FACTOR if candidates[first].cross_validated else 1
        p = math.erfc(abs(estimate) / max(standard_error, 1e-12) / math.sqrt(2))
        rows.append(
            (
                first,
                second,
                estimate,
                max(metric.low - metric.high, estimate - Z95 * standard_error),
                min(metric.high - metric.low, estimate + Z95 * standard_error),
                np.nan_to_num(p, nan=1),
            )
        )
    adjusted = adjust_by_holm(np.array([row[-1] for row in rows]))
    return [Difference(*row, p) for row, p in zip(rows, adjusted.tolist(), strict=True)]


def adjust_by_holm(p: Floats) -> Floats:
    """Return the p-values `p` after Holm's step-down correction, in their original order."""
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


def run_mann_whitney_test(first: Predictions, second: Predictions) -> tuple[float, int]:
    """Return the p-value and direction (1 if `first` is better, -1 if worse, or 0) of the MRI paper's test.

    That is a Mann-Whitney test on the repeats' accuracies, which treats the repeats as independent.
    """
    first_accuracies, second_accuracies = first.compute_by_repeat()["accuracy"], second.compute_by_repeat()["accuracy"]
    result = mannwhitneyu(first_accuracies, second_accuracies)
    return float(np.nan_to_num(result.pvalue, nan=1)), int(
        np.sign(result.statistic - len(first_accuracies) * len(second_accuracies) / 2)
    )
