"""Measures how much one column alone says about the label."""

import math
from typing import NamedTuple

import numpy as np

from sweeps.cohort.tables.columns import Column
from sweeps.core.targets import Labels, Target
from sweeps.sets import Flags, Floats, Ints

LEAKAGE_STRENGTH = 0.95
STRONG_STRENGTH = 0.8
MIN_CLASS_SIZE = 10  # subjects per class for a meaningful AUC
_CONFOUNDING_STRENGTHS = {"AUC": 0.65, "correlation": 0.3}  # for columns such as a year or a site
_MIN_LABEL_PERMUTATIONS = 20_000  # with fewer subjects, required for a perfect AUC to be significant
_SAMPLE_SIZE = 20_000


class Association(NamedTuple):
    """`strength` is an AUC or the size of a correlation, as `measure` says. `mechanism` is a phrase for messages."""

    strength: float
    mechanism: str
    measure: str = "AUC"

    def __str__(self) -> str:
        return f"{self.measure} {self.strength:.2f}"

    @property
    def is_confounding(self) -> bool:
        return self.strength >= _CONFOUNDING_STRENGTHS[self.measure]


def measure_association(column: Column, labels: Labels, target: Target) -> Association:
    """Return the association of `column` with a number, or its strongest with one class against the others."""
    if not target.classes:
        return _measure_correlation(column, labels)
    if len(target.classes) == 2:
        return Association(*_measure_auc(column, labels))
    results = [(*_measure_auc(column, labels == label), name) for label, name in enumerate(target.classes)]
    strength, mechanism, name = max(results, key=lambda result: result[0])
    return Association(strength, f'{mechanism}, for "{name}"')


def _measure_correlation(column: Column, labels: Floats) -> Association:
    """Return Spearman's correlation, or for categories that of their other rows' mean label."""
    step = -(-len(labels) // _SAMPLE_SIZE)
    values, labels = column.values[::step], labels[::step]
    filled = ~np.isnan(values)
    associations = [(0.0, "")]
    if _has_enough_subjects(filled):
        associations.append((_correlate_ranks(filled, labels), "by being filled"))
    mechanism = "by its values" if filled.all() else "where it is filled"
    values, labels = values[filled], labels[filled]
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(values) >= MIN_CLASS_SIZE:
        if column.numeric or len(counts) == 2:
            associations.append((_correlate_ranks(values, labels), mechanism))
        if 1 < len(counts) <= len(values) / 5:
            other_means = (np.bincount(codes, labels)[codes] - labels + labels.mean()) / counts[codes]
            associations.append((float(np.corrcoef(other_means, labels)[0, 1]) if np.ptp(labels) else 0, mechanism))
            if np.count_nonzero(np.diff(codes[np.argsort(labels, kind="stable")])) == len(counts) - 1:
                associations.append((1.0, "as bands of it"))
    return Association(*max(associations, key=lambda association: association[0]), "correlation")


def _correlate_ranks(first: Floats | Flags, second: Floats) -> float:
    ranks = []
    for values in (first, second):
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((np.cumsum(counts) - counts / 2)[codes])
    return abs(float(np.corrcoef(ranks[0], ranks[1])[0, 1])) if np.ptp(ranks, axis=1).all() else 0.0


def _measure_auc(column: Column, labels: Labels) -> tuple[float, str]:
    """Return the univariate AUC of `column` for `labels`, and a phrase that describes the mechanism."""
    step = -(-len(labels) // _SAMPLE_SIZE)
    sampled_rows = np.concatenate(
        [np.flatnonzero(labels == label)[:: step if (labels == label).sum() > 2000 else 1] for label in (0, 1)]
    )
    values, is_positive = column.values[sampled_rows], labels[sampled_rows] == 1
    filled = ~np.isnan(values)
    associations = [(0.5, "")]
    if _has_enough_subjects(is_positive) and not filled.all():
        filled_fractions = sorted([filled[is_positive].mean(), filled[~is_positive].mean()])
        associations.append((0.5 + (filled_fractions[1] - filled_fractions[0]) / 2, "by being filled"))
        # If the column is filled in one class only, every filled cell reveals the label.
        if (
            filled_fractions[1] >= 0.3
            and filled_fractions[0] <= 0.02 * filled_fractions[1]
            and filled.sum() >= 2 * MIN_CLASS_SIZE
        ):
            associations.append(
                (1 - filled_fractions[0] / filled_fractions[1] / 2, "where it is filled, which is in one class only")
            )
        elif (
            filled_fractions[0] == 0
            and filled.sum() >= MIN_CLASS_SIZE
            and np.mean(is_positive == is_positive[filled][0]) ** filled.sum() < 1e-3
        ):
            associations.append((STRONG_STRENGTH, "where it is filled, which is in one class only"))
    values, is_positive = values[filled], is_positive[filled]
    if (
        _has_enough_subjects(is_positive)
        or math.comb(len(is_positive), int(min(is_positive.sum(), (~is_positive).sum()))) > _MIN_LABEL_PERMUTATIONS
    ):
        mechanism = "by its values" if filled.all() else "where it is filled"
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        if column.numeric or len(counts) == 2:
            associations.append((0.5 + abs(_compute_rank_auc(codes, is_positive) - 0.5), mechanism))
        if not column.numeric or len(counts) <= len(values) / 10:
            associations.append((_compute_category_auc(codes, is_positive), mechanism))
        if not _has_enough_subjects(is_positive):  # only a perfect AUC is significant
            associations = [
                association for association in associations if association[1] != mechanism or association[0] == 1
            ]
    return max(associations, key=lambda association: association[0])


def _has_enough_subjects(is_positive: Flags) -> bool:
    return bool(min(is_positive.sum(), (~is_positive).sum()) >= MIN_CLASS_SIZE)


def _compute_rank_auc(ranks: Ints, is_positive: Flags) -> float:
    """Return the AUC of the dense `ranks` for `is_positive`."""
    negative_counts = np.bincount(ranks[~is_positive], minlength=ranks.max() + 1)
    return float((np.cumsum(negative_counts) - negative_counts / 2)[ranks[is_positive]].mean() / negative_counts.sum())


def _compute_category_auc(codes: Ints, is_positive: Flags) -> float:
    """Return the AUC of each category's out-of-fold positive fraction, so that rare categories cannot inflate it."""
    folds = np.empty(len(codes), np.int64)
    for rows in (is_positive, ~is_positive):
        folds[rows] = np.random.default_rng(0).permutation(rows.sum()) % 5
    counts = np.zeros((5, codes.max() + 1, 2))
    np.add.at(counts, (folds, codes, is_positive.astype(int)), 1)
    out_of_fold_counts = counts.sum(axis=0) - counts
    positive_fractions = (out_of_fold_counts[..., 1] + 0.1 * is_positive.mean()) / (
        out_of_fold_counts.sum(axis=2) + 0.1
    )
    return _compute_rank_auc(np.unique(positive_fractions[folds, codes], return_inverse=True)[1], is_positive)
