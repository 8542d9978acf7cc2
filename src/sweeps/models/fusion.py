"""Late fusion: a model for each feature, blended with weights from inner folds of the training set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sweeps.models import Cost, Pipeline
from sweeps.models.ensemble import WeightedEnsemble, fit_blend_weights
from sweeps.sets import Floats, TrainingSet
from sweeps.sets.splits import split_inner_folds
from sweeps.steps.columns import FeatureSelection

INNER_FOLDS = 4
_PRIOR_STRENGTH = 4.0  # of the penalty on the log-likelihood for deviating from equal weights


@dataclass(frozen=True)
class LateFusion:
    """`pipeline` has the steps that use labels, so that inner predictions are held out from them too."""

    pipeline: Pipeline

    @property
    def folds_per_chunk(self) -> int:
        return max(1, self.pipeline.folds_per_chunk // (INNER_FOLDS + 1))

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        costs = [self.pipeline.cost(subject_count, {name: width}) for name, width in widths.items()]
        largest = max(costs, key=lambda cost: cost.memory)
        return replace(largest, seconds=INNER_FOLDS * sum(cost.seconds for cost in costs))

    def check_fold(self, training: TrainingSet) -> str | None:
        return max(self.pipeline.check_fold(training.select_feature(n)) or "" for n in training.subjects.features)

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[WeightedEnsemble]:
        for training in training_sets:
            folds, members, held_out = split_inner_folds(training, INNER_FOLDS), {}, []
            for name in training.subjects.features:
                # Without `scratch`, as the members would resume from each other's checkpoints.
                subset = replace(training.select_feature(name), scratch=None)
                members[name], *inner = self.pipeline.fit([subset, *(f.select_training_set(subset) for f in folds)])
                held_out.append(scores := np.zeros((len(training), training.target.output_count)))
                for fold, fitted in zip(folds, inner, strict=True):
                    scores[fold.test] = fitted.score(subset.subjects.take(fold.test))
            all_scores, indices = np.array(held_out), range(len(members))
            yield WeightedEnsemble(
                tuple(replace(member, steps=(FeatureSelection(n), *member.steps)) for n, member in members.items()),
                _fit_weights(all_scores, training),
                {f"{name}_{key}": curve for name, member in members.items() for key, curve in member.curves.items()},
                tuple(members),
                np.array([np.insert(_fit_weights(np.delete(all_scores, i, 0), training), i, 0) for i in indices]),
            )


def _fit_weights(scores: Floats, training: TrainingSet) -> Floats:
    return fit_blend_weights(scores, training, np.full(len(scores), 1 / len(scores)), _PRIOR_STRENGTH)
