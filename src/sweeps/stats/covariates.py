"""Scores with age, sex, site and date balanced: overlap weights for classes, and a partial correlation for a number.

Each function takes `weights`, (subjects, weightings), and fits anew for each weighting.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from sweeps.core.files import compute_digest
from sweeps.core.targets import Labels
from sweeps.sets import Floats, Ints

_MAX_LEVELS = 100  # of a covariate; rarer ones share a level
_PENALTY = 0.01  # on the propensity's coefficients, which keeps them finite where a level has one class
_MAX_NEWTON_STEPS = 25
_MAX_STEP = 3.0
_MIN_OVERLAP = 0.1  # relative to classes that the covariates do not tell apart
_MIN_EFFECTIVE_SIZE = 10
_MIN_UNEXPLAINED_FRACTION = 0.02  # of a numeric label's variance


@dataclass(frozen=True, eq=False)
class Covariates:
    """`design` has a column of ones, standardised numbers, and indicators of categories and of missing values."""

    names: tuple[str, ...]
    design: Floats

    @classmethod
    def create(cls, columns: Mapping[str, Sequence[Any]]) -> Self | None:
        """Return those of `columns` that vary, or None. They hold numbers or texts, and None where missing."""
        encoded = {name: _encode_column(values) for name, values in columns.items() if len(set(values) - {None}) > 1}
        parts = [part for column in encoded.values() for part in column]
        return cls(tuple(encoded), np.column_stack([np.ones_like(parts[0], float), *parts])) if parts else None

    def take(self, rows: Ints) -> Self:
        return replace(self, design=self.design[rows])


def _encode_column(values: Sequence[Any]) -> list[Floats]:
    if any(isinstance(value, str) for value in values):
        array = np.array(values, object)
        return [(array == level).astype(float) for level, _ in Counter(values).most_common(_MAX_LEVELS)[1:]]
    numbers = np.array(values, float)
    standardised = np.nan_to_num((numbers - np.nanmean(numbers)) / np.nanstd(numbers))
    return [standardised, *([np.isnan(numbers).astype(float)] if np.isnan(numbers).any() else [])]


def compute_overlap_weights(design: Floats, labels: Ints, weights: Floats) -> Floats:
    """Return generalised overlap weights (Li and Li 2019). For two classes, the propensity of the other class."""
    results = _get_result_holder(compute_digest(design, labels, weights))
    if not results:
        logits = [np.zeros_like(weights)]
        for label in range(1, labels.max() + 1):  # each class against the first, as in Begg and Gray (1984)
            logits.append(
                design @ fit_logistic(design, labels == label, weights * np.isin(labels, (0, label))[:, None])
            )
        inverse_odds = np.exp(np.min(logits, axis=0) - logits)
        results.append(inverse_odds[labels, np.arange(len(labels))] / inverse_odds.sum(axis=0))
    return results[0]


@lru_cache(maxsize=8)
def _get_result_holder(key: str) -> list[Floats]:
    """Return a list for the weights of `key`. All runs of a cohort share them."""
    return []


def measure_overlap(design: Floats, labels: Ints) -> tuple[float, bool]:
    """Return the effective sample size under overlap weights, and whether the classes overlap enough for a score."""
    weights = compute_overlap_weights(design, labels, np.ones((len(labels), 1)))[:, 0]
    counts = np.bincount(labels)
    totals, squares = (np.bincount(labels, values)[counts > 0] for values in (weights, weights**2))
    overlap = float(totals.min() * np.sum(1 / counts[counts > 0]))
    size = float(np.sum(totals**2 / squares))
    # Equal weights near 0, as for separated classes, would pass for a large sample.
    size = size if overlap >= _MIN_OVERLAP else min(size, overlap * len(labels))
    return size, overlap >= _MIN_OVERLAP and size >= _MIN_EFFECTIVE_SIZE


def measure_residual_variation(design: Floats, labels: Labels) -> tuple[float, bool]:
    """Return the residual degrees of freedom, and whether the covariates leave enough of a numeric label."""
    coefficients, _, rank, _ = np.linalg.lstsq(design, labels)
    has_variance = np.var(labels - design @ coefficients) >= _MIN_UNEXPLAINED_FRACTION * np.var(labels)
    return float(len(labels) - rank + 1), bool(has_variance and len(labels) - rank >= _MIN_EFFECTIVE_SIZE)


@np.errstate(invalid="ignore", divide="ignore")
def compute_partial_correlation(design: Floats, scores: Floats, labels: Labels, weights: Floats) -> Floats:
    """Return the correlation of each repeat's `scores` with `labels` given `design`, (repeats, weightings)."""
    is_scored, correlations = np.isfinite(scores), np.empty((len(scores), weights.shape[1]))
    for mask in {mask.tobytes(): mask for mask in is_scored}.values():
        repeats, rows, row_weights = (is_scored == mask).all(axis=1), design[mask], weights[mask]
        values = np.column_stack([labels[mask], scores[repeats][:, mask].T])
        values -= values.mean(axis=0)
        cross = np.stack([row_weights.T @ (rows * column[:, None]) for column in values.T], 2)
        slopes = np.linalg.solve(_sum_outer_products(rows, row_weights) + 1e-8 * np.eye(rows.shape[1]), cross)
        variances = row_weights.T @ values**2 - (cross * slopes).sum(axis=1)
        covariances = row_weights.T @ (values * values[:, :1]) - (cross * slopes[..., :1]).sum(axis=1)
        correlations[repeats] = (covariances / np.sqrt((variances * variances[:, :1]).clip(1e-30)))[:, 1:].T
    return correlations.clip(-1, 1)


def fit_logistic(design: Floats, is_case: Any, weights: Floats) -> Floats:
    """Return the coefficients, (columns, weightings), by Newton's method from those of the mean weighting."""
    start = fit_logistic(design, is_case, weights.mean(axis=1, keepdims=True)) if weights.shape[1] > 1 else 0.0
    coefficients = np.zeros((design.shape[1], weights.shape[1])) + start
    for _ in range(_MAX_NEWTON_STEPS):
        propensities = 0.5 + 0.5 * np.tanh(design @ (coefficients / 2))
        gradients = design.T @ (weights * (is_case[:, None] - propensities)) - _PENALTY * coefficients
        hessians = _sum_outer_products(design, weights * propensities * (1 - propensities))
        steps = np.linalg.solve(hessians + _PENALTY * np.eye(design.shape[1]), gradients.T[..., None])[..., 0].T
        coefficients += steps / np.maximum(1, np.abs(steps).max(axis=0) / _MAX_STEP)
        if (steps * gradients).sum(axis=0).max() < 1e-3:
            break
    return coefficients


def _sum_outer_products(design: Floats, weights: Floats) -> Floats:
    """Return XᵀWX for each weighting, without the products of indicators that exclude each other."""
    first, second = np.nonzero(np.triu(np.abs(design).T @ np.abs(design)))
    sums = np.zeros((weights.shape[1], design.shape[1], design.shape[1]))
    sums[:, first, second] = sums[:, second, first] = weights.T @ (design[:, first] * design[:, second])
    return sums
