"""Held-out predictions, and their metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sweeps.core.targets import TWO_CLASSES, Labels, Target
from sweeps.sets import Flags, Floats, Ints
from sweeps.stats.covariates import Covariates, compute_overlap_weights, compute_partial_correlation
from sweeps.stats.scoring import Scoring, get_scoring


@dataclass(frozen=True, eq=False)
class Predictions:
    """Held-out `scores`, as `Target.reduce_scores` gives them, with a leading axis of repeats.

    They are NaN where a subject was not held out, and `folds`, (repeats, subjects), is then -1. With `sites`, the AUC
    is the mean of the per-site AUCs, weighted by site size. With `covariates`, there is a balanced metric too.
    """

    scores: Floats
    folds: Ints
    labels: Labels
    group_ids: Ints
    sites: Ints | None = None
    target: Target = TWO_CLASSES
    covariates: Covariates | None = None

    @classmethod
    def from_folds(
        cls,
        folds: Sequence[tuple[int, int, Ints, Floats]],
        labels: Labels,
        group_ids: Ints,
        sites: Ints | None,
        target: Target,
        covariates: Covariates | None = None,
    ) -> Self:
        """Assemble predictions from each fold's repeat, index, held-out rows and its model's scores for them."""
        fold_indices = np.full((max(repeat for repeat, *_ in folds) + 1, len(labels)), -1)
        scores = np.full((*fold_indices.shape, *target.reduce_scores(folds[0][3]).shape[1:]), np.nan)
        for repeat, index, rows, fold_scores in folds:
            scores[repeat, rows], fold_indices[repeat, rows] = target.reduce_scores(fold_scores), index
        return cls(scores, fold_indices, labels, group_ids, sites, target, covariates)

    @property
    def scoring(self) -> Scoring:
        return get_scoring(self.target)

    @property
    def repeat_count(self) -> int:
        return len(self.scores)

    @property
    def is_scored(self) -> Flags:
        return self.folds >= 0

    @property
    def class_indices(self) -> Ints:
        return self.target.get_class_indices(self.labels)

    @property
    def cross_validated(self) -> bool:
        """Whether the scored subjects also trained each other's models."""
        return bool(self.folds.max() > 0)

    def take_repeats(self, repeats: int) -> Self:
        """Return the predictions of the first `repeats` repeats."""
        return replace(self, scores=self.scores[:repeats], folds=self.folds[:repeats])

    def select_subjects(self, subjects: Ints) -> "Predictions":
        sites = None if self.sites is None else self.sites[subjects]
        scores, folds = self.scores[:, subjects], self.folds[:, subjects]
        return Predictions(scores, folds, self.labels[subjects], self.group_ids[subjects], sites, self.target)

    def pool_repeats(self) -> tuple[Floats, Labels]:
        """Return the scores of all repeats in one array, and their labels."""
        return self.scores[self.is_scored], np.broadcast_to(self.labels, self.folds.shape)[self.is_scored]

    @np.errstate(invalid="ignore")
    def average_repeats(self) -> Floats:
        """Return each subject's mean score, for a target with one for each. It is NaN if never held out."""
        return np.nansum(self.scores, axis=0) / self.is_scored.sum(axis=0)

    def compute_weighted(self, weights: Floats, only: str | None = None) -> dict[str, Floats]:
        """Return each metric as (repeats, weightings) for `weights` (subjects, weightings). NaN where undefined.

        With `only`, other metrics than the one of that name may be left out.
        """
        name = self.scoring.balanced_name
        metrics = {} if only == name else self._compute_plain_metrics(weights, only)
        if self.covariates and only in (None, name):
            design = self.covariates.design
            if self.target.classes:
                balanced_weights = weights * compute_overlap_weights(design, self.labels, weights)
                metrics[name] = self._compute_plain_metrics(balanced_weights, "auc")["auc"]
            else:
                metrics[name] = compute_partial_correlation(design, self.scores, self.labels, weights)
        return metrics

    def _compute_plain_metrics(self, weights: Floats, only: str | None) -> dict[str, Floats]:
        by_repeat = [
            self.scoring.compute_weighted(scores, self.labels, weights, only == "auc") for scores in self.scores
        ]
        for metrics, scores, is_scored in zip(by_repeat, self.scores, self.is_scored, strict=True):
            if self.sites is not None and "auc" in metrics:
                metrics["auc"] = self._compute_within_site_auc(
                    scores, np.where(is_scored, self.sites, -1), weights, metrics["auc"]
                )
        return {name: np.array([metrics[name] for metrics in by_repeat]) for name in by_repeat[0]}

    def compute_by_repeat(self) -> dict[str, Floats]:
        """Return each metric's unweighted value in each repeat."""
        return {name: values[:, 0] for name, values in self.compute_weighted(np.ones((len(self.labels), 1))).items()}

    def compute_mean_metrics(self) -> dict[str, float]:
        """Return each metric, computed over each repeat's pooled predictions and then averaged over repeats."""
        return {name: float(values.mean()) for name, values in self.compute_by_repeat().items()}

    def compute_confusion_matrix(self) -> Floats:
        """Return the number of subjects by true and predicted class, averaged over repeats."""
        (scores, labels), class_count = self.pool_repeats(), self.target.output_count
        cells = class_count * labels + self.target.predict_labels(scores)
        return np.bincount(cells, minlength=class_count**2).reshape(class_count, -1) / self.repeat_count

    @np.errstate(invalid="ignore")
    def _compute_within_site_auc(self, scores: Floats, sites: Ints, weights: Floats, pooled_auc: Floats) -> Floats:
        """Return the weighted mean AUC of the sites that have two classes, or `pooled_auc` if no site has."""
        weighted_sum, total_weight = np.zeros((2, weights.shape[1]))
        for site in np.unique(sites[sites >= 0]):
            rows = np.flatnonzero(sites == site)
            auc = self.scoring.compute_weighted(scores[rows], self.labels[rows], weights[rows], True)["auc"]
            site_weight = weights[rows].sum(axis=0) * np.isfinite(auc)
            weighted_sum += site_weight * np.nan_to_num(auc)
            total_weight += site_weight
        return np.where(total_weight > 0, weighted_sum / total_weight, pooled_auc)
