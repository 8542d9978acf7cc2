"""Steps that learn a projection of each map, or of the table if there is no map."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweeps.core.settings import Count, settings
from sweeps.core.targets import create_target
from sweeps.models.classifier import fit_estimator
from sweeps.models.principal import FittedLinear, PrincipalComponents, RowCombination
from sweeps.models.relevance import combine_rows
from sweeps.sets import ALL, TABLE, Columns, Floats, Ints, Relevance, Source, Subjects, TrainingSet
from sweeps.steps import StepCost

_TYPICAL_WIDTH = 1000


@dataclass(frozen=True, eq=False)
class PrincipalProjection:
    linear: FittedLinear
    width: int

    stores_training_data = False

    def project(self, subjects: Subjects) -> Floats:
        return self.linear.score(subjects)

    def map_back(self, values: Floats) -> Floats:
        [weights] = self.linear.weights.values()
        if isinstance(weights, RowCombination):
            return combine_rows(weights.source, weights.rows, weights.coefficients @ values)
        return weights @ values


@dataclass(frozen=True, eq=False)
class TransformerProjection:
    """`training` holds the subjects that it was fitted on, for the relevance. It is not exported."""

    transformer: Any
    width: int
    training: Subjects | None

    def portable(self) -> "TransformerProjection":
        return replace(self, training=None)

    def project(self, subjects: Subjects) -> Floats:
        values = self.transformer.transform(subjects.matrix())
        return values.toarray() if hasattr(values, "toarray") else np.asarray(values)

    def map_back(self, values: Floats) -> Floats:
        """Return `values` at the selected inputs, or else each input's covariance with the weighted outputs."""
        assert self.training
        if hasattr(self.transformer, "get_support"):
            return Relevance(values, self.transformer.get_support(True)).to_dense(self.training.width)
        outputs = self.project(self.training)
        sums = (outputs - outputs.mean(axis=0)) / outputs.std(axis=0).clip(1e-12) @ values
        return combine_rows(next(iter(self.training.features.values())), self.training.rows, sums)


type Projection = PrincipalProjection | TransformerProjection


@dataclass(frozen=True, eq=False)
class ProjectedSource:
    source: Source
    name: str
    projection: Projection

    @property
    def width(self) -> int:
        return self.projection.width

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        return self.projection.project(Subjects({self.name: self.source}, rows))[:, columns].astype(np.float32)


@dataclass(frozen=True, eq=False)
class FittedReduction:
    projections: dict[str, Projection]

    @property
    def stores_training_data(self) -> bool:
        return any(isinstance(projection, TransformerProjection) for projection in self.projections.values())

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {}

    def transform(self, subjects: Subjects) -> Subjects:
        return subjects.with_features(
            {name: ProjectedSource(subjects.features[name], name, p) for name, p in self.projections.items()}
        )

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        return {**relevance} | {
            name: Relevance(projection.map_back(relevance[name].to_dense(projection.width)))
            for name, projection in self.projections.items()
        }


@settings
class PrincipalReduction:
    """Keeps fewer than `n_components` if the training set has a lower rank."""

    n_components: Count = 20

    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        rank = min(subject_count, sum(widths.values()))
        return StepCost(_limit_widths(widths, self.n_components), seconds_per_fold=4e-10 * subject_count * rank**2)

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedReduction]:
        for training in sets:
            unweighted = replace(training, target=create_target(()))  # one class, so that labels play no part
            yield FittedReduction({name: self._fit_feature(unweighted, name) for name in _list_reduced(training)})

    def _fit_feature(self, training: TrainingSet, name: str) -> PrincipalProjection:
        components = PrincipalComponents(training.select_feature(name))
        if not len(variances := components.decomposition.variances):
            return PrincipalProjection(components.create_constant_model(), 1)
        order = np.argsort(-variances)[: self.n_components]
        weights = np.eye(len(variances))[:, order] / np.sqrt(variances[order].mean())
        return PrincipalProjection(components.create_model(weights, 0.0), len(order))


@dataclass(frozen=True)
class TransformerReduction:
    transformer: Any

    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        value_count = subject_count * sum(widths.values())
        return StepCost(_limit_widths(widths, _TYPICAL_WIDTH), seconds_per_fold=2e-8 * value_count)

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedReduction]:
        for training in sets:
            yield FittedReduction({name: self._fit_feature(training, name) for name in _list_reduced(training)})

    def _fit_feature(self, training: TrainingSet, name: str) -> TransformerProjection:
        subjects = training.select_feature(name).subjects
        projection = TransformerProjection(fit_estimator(self.transformer, subjects.matrix(), training), 0, subjects)
        return replace(projection, width=projection.project(subjects.take(np.arange(1))).shape[1])


def _list_reduced(training: TrainingSet) -> list[str]:
    return [name for name in training.subjects.features if name != TABLE] or [TABLE]


def _limit_widths(widths: Mapping[str, int], limit: int) -> dict[str, int]:
    return {name: width if name == TABLE and len(widths) > 1 else min(width, limit) for name, width in widths.items()}
