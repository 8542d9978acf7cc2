"""Fitted models whose scores are averaged."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.optimize import minimize

from sweeps.core.stable_names import stored_as
from sweeps.models import Fitted, may_store_training_data
from sweeps.models.relevance import DeferredRelevance, RowCombiner, defer_relevance
from sweeps.sets import Floats, Relevance, Subjects, TrainingSet

_MIN_WEIGHT = 0.001  # so that a fold in which no member helps still ranks its subjects


@dataclass(frozen=True, eq=False)
class WeightedEnsemble:
    """`ablation_weights`, if any, have a row for each member: the weights that were fitted without it."""

    members: tuple[Fitted, ...]
    weights: Floats = field(metadata=stored_as("shares"))
    curves: dict[str, Floats] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    ablation_weights: Floats | None = None

    @property
    def stores_training_data(self) -> bool:
        return any(map(may_store_training_data, self.members))

    def score(self, subjects: Subjects) -> Floats:
        pairs = zip(self.weights, self.members, strict=True)
        return np.sum([weight * np.asarray(member.score(subjects)) for weight, member in pairs if weight], axis=0)

    def list_shares(self) -> dict[str, float]:
        """Return each member's fraction of the total weight, by name."""
        return dict(zip(self.names, (self.weights / self.weights.sum()).tolist(), strict=False))

    def list_ablations(self) -> dict[str, "WeightedEnsemble"]:
        """Return the ensemble without each member, by that member's name."""
        rows = () if self.ablation_weights is None else self.ablation_weights
        return {name: replace(self, weights=weights) for name, weights in zip(self.names, rows, strict=False)}

    def defer_relevance(self, training: TrainingSet, combiner: RowCombiner) -> DeferredRelevance:
        """Return a function that gives the sum of the members' relevance, each at unit norm times its weight."""
        getters = [defer_relevance(member, training, combiner) for member in self.members]
        weights, widths = self.weights, {name: source.width for name, source in training.subjects.features.items()}

        def compute_relevance() -> Mapping[str, Relevance]:
            totals: dict[str, Relevance] = {}
            for weight, get_relevance in zip(weights.tolist(), getters, strict=True):
                relevance = get_relevance()
                factor = weight / (float(np.linalg.norm([np.linalg.norm(r.values) for r in relevance.values()])) or 1)
                for name, item in relevance.items():
                    item = replace(item, values=factor * item.values)
                    if name in totals:
                        item = Relevance(totals[name].to_dense(widths[name]) + item.to_dense(widths[name]))
                    totals[name] = item
            return totals

        return compute_relevance


def fit_blend_weights(scores: Floats, dataset: TrainingSet, prior_weights: Floats, prior_strength: float) -> Floats:
    """Return the weights of the members' held-out `scores` of `dataset` that minimise the penalised loss."""
    sample_weights, target = dataset.balancing_weights(), dataset.target
    min_loss = min(target.compute_losses(values, dataset.labels) @ sample_weights for values in scores)
    sample_weights = sample_weights / target.estimate_dispersion(float(min_loss) / len(dataset))

    def compute_loss(weights: Floats) -> float:
        losses = target.compute_losses(np.tensordot(weights, scores, 1), dataset.labels)
        return float(losses @ sample_weights + prior_strength / 2 * np.sum((weights - prior_weights) ** 2))

    return minimize(compute_loss, prior_weights, bounds=[(_MIN_WEIGHT, None)] * len(prior_weights)).x
