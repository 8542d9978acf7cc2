"""Training rows in their principal coordinates, where a linear model has no more unknowns than there are subjects.

With more columns than rows the coordinates come from inner products. Those of a cohort's maps are computed once for
all folds: each depends on its two subjects alone, and centring uses only a fold's training rows.
"""

__lazy_modules__ = ["scipy.linalg"]

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from scipy.linalg import eigh

from sweeps.core.files import cache_array, read_cached
from sweeps.core.targets import merge_contrasts
from sweeps.core.threads import map_in_threads
from sweeps.models.relevance import DeferredRelevance, RowCombiner, combine_rows, split_varying_columns
from sweeps.sets import (
    Columns,
    Floats,
    ImageSource,
    Ints,
    Relevance,
    Source,
    Subjects,
    TrainingSet,
    split_column_blocks,
)
from sweeps.steps.residuals import ResidualSource

_CACHED_VALUES = 2**19
_RANK_TOLERANCE = 1e-6  # of an eigenvalue, relative to the mean one


@dataclass(frozen=True, eq=False)
class RowCombination:
    """Weights on a map's voxels, stored as a linear combination of the cohort's rows until they are needed."""

    source: ImageSource
    rows: Ints
    coefficients: Floats

    @property
    def parameter_count(self) -> int:
        return self.source.width * self.coefficients[0].size

    def portable(self) -> Floats:
        return combine_rows(self.source, self.rows, self.coefficients.T).T


@dataclass(frozen=True, eq=False)
class FittedLinear:
    """`weights` have a column for each output. For two classes they are one vector, which gives the log-odds."""

    weights: Mapping[str, Floats | RowCombination]
    bias: float | Floats
    curves: dict[str, Floats] = field(default_factory=dict)

    stores_training_data = False  # a `RowCombination` is exported as its weights on the voxels

    def score(self, subjects: Subjects) -> Floats:
        sums = self.bias + sum(
            _apply_weights(weights, subjects.features[name], subjects.rows) for name, weights in self.weights.items()
        )
        return np.outer(sums, [0, 1]) if np.ndim(sums) == 1 else np.asarray(sums)

    def defer_relevance(self, training: TrainingSet, combiner: RowCombiner) -> DeferredRelevance:
        """Return a function that gives the weights."""

        def contrast_weights(weights: Floats) -> Floats:
            return weights[None] if weights.ndim == 1 else training.target.contrasts @ weights.T

        getters: dict[str, Callable[[], Floats]] = {
            name: combiner.add(weights.source, weights.rows, contrast_weights(weights.coefficients))
            if isinstance(weights, RowCombination)
            else contrast_weights(weights).copy
            for name, weights in self.weights.items()
        }
        return lambda: {name: Relevance(merge_contrasts(get_weights())) for name, get_weights in getters.items()}


class Decomposition(NamedTuple):
    """Centred, uncorrelated `coordinates` of rows. `back_projection` maps weights on them to the original basis."""

    coordinates: Floats
    variances: Floats
    back_projection: Floats


def centre_gram(gram: Floats, sample_weights: Floats) -> Floats:
    """Return the inner products of the rows less their weighted mean."""
    gram = gram - sample_weights @ gram
    gram -= (gram @ sample_weights)[:, None]
    return gram


def decompose_gram(gram: Floats, sample_weights: Floats, dtype: type = np.float64) -> Decomposition:
    """Decompose a centred `gram`. The back projection gives a coefficient for each row, and they sum to 0."""
    sqrt_weights = np.sqrt(sample_weights)[:, None]
    variances, vectors = compute_eigenpairs((sqrt_weights * gram * sqrt_weights.T).astype(dtype, copy=False))
    back_projection = sqrt_weights * vectors / np.sqrt(variances)
    back_projection -= sample_weights[:, None] * back_projection.sum(axis=0)
    return Decomposition(vectors * np.sqrt(variances) / sqrt_weights, variances, back_projection)


def decompose_columns(values: Floats, sample_weights: Floats) -> Decomposition:
    """Decompose centred `values`. The back projection gives a weight for each column."""
    variances, vectors = compute_eigenpairs((values.T * sample_weights) @ values)
    return Decomposition(values @ vectors, variances, vectors)


class PrincipalComponents:
    """The `decomposition` of a training set, with equal weight on all classes.

    Each feature is scaled to a total variance of 1, so that a table has the same weight as a map.
    """

    def __init__(self, training: TrainingSet) -> None:
        self.subjects, self.sample_weights = training.subjects, training.balancing_weights() / len(training)
        self.target, self.is_wide = training.target, self.subjects.width > len(training)
        self.scales: dict[str, float] = {}
        self.decomposition = self._decompose_gram() if self.is_wide else self._decompose_covariance()

    def create_model(self, weights: Floats, bias: float | Floats) -> FittedLinear:
        """Return the model that computes `coordinates @ weights + bias` from the features of any subjects."""
        coefficients, rows = self.decomposition.back_projection @ weights, self.subjects.rows
        feature_weights: dict[str, Floats | RowCombination] = {}
        start = 0
        for name, source in self.subjects.features.items():
            if not self.is_wide:
                feature_weights[name] = coefficients[start : (start := start + source.width)] * self.scales[name] ** 0.5
            elif isinstance(source, ImageSource):
                feature_weights[name] = RowCombination(source, rows, coefficients * self.scales[name])
            elif isinstance(source, ResidualSource) and isinstance(source.source, ImageSource):
                expanded = source.expand_combination(rows, coefficients * self.scales[name])
                feature_weights[name] = RowCombination(source.source, *expanded)
            else:
                feature_weights[name] = combine_rows(source, rows, coefficients.T * self.scales[name]).T
        return FittedLinear(feature_weights, bias - self._score_mean_row(feature_weights))

    def create_constant_model(self) -> FittedLinear:
        """Return the model for a training set in which no feature varies: 0 for every output."""
        shape = () if self.target.kind == "binary" else (self.target.output_count,)
        return self.create_model(np.zeros((0, *shape)), 0.0)

    def _score_mean_row(self, feature_weights: Mapping[str, Floats | RowCombination]) -> float | Floats:
        features, rows = self.subjects.features, self.subjects.rows
        return sum(
            (
                self.sample_weights @ _apply_weights(weights, features[name], rows)
                if isinstance(weights, RowCombination)
                else self.means[name] @ weights
            )
            for name, weights in feature_weights.items()
        )

    def _decompose_gram(self) -> Decomposition:
        rows = self.subjects.rows
        total_gram, self.means = np.zeros((len(rows), len(rows))), {}
        for name, source in self.subjects.features.items():
            if (gram := _select_gram(source, rows)) is None:
                gram, self.means[name] = _compute_centred_gram(source, rows, self.sample_weights)
            gram = centre_gram(gram, self.sample_weights)
            self.scales[name] = _invert_variance(float(self.sample_weights @ gram.diagonal()))
            total_gram += gram * self.scales[name]
        return decompose_gram(total_gram, self.sample_weights)

    def _decompose_covariance(self) -> Decomposition:
        blocks, self.means = [], {}
        for name, source in self.subjects.features.items():
            values = source.read(self.subjects.rows).astype(np.float64)
            self.means[name] = self.sample_weights @ values
            values -= self.means[name]
            self.scales[name] = _invert_variance(self.sample_weights @ np.einsum("ij,ij->i", values, values))
            blocks.append(values * self.scales[name] ** 0.5)
        return decompose_columns(np.hstack(blocks), self.sample_weights)


@lru_cache(maxsize=8)
def load_cohort_gram(source: ImageSource) -> Floats:
    """Return the cached inner products of all maps in `source`, in float64, as they are centred only afterwards."""
    path = source.cache / "grams" / f"{source.key}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if (cached_gram := read_cached(path)) is not None:
            return cached_gram

        def compute_block_gram(columns: slice) -> Floats:
            values = source.read(np.arange(len(source)), columns)
            values = values.compress(values.any(axis=0), axis=1).astype(np.float64)
            return values @ values.T

        gram = sum(
            map_in_threads(
                compute_block_gram, split_column_blocks(source, len(source), max(2**22, 2**14 * len(source)))
            )
        )
        cache_array(path, gram)
    return np.asarray(gram)


def _select_gram(source: Source, rows: Ints) -> Floats | None:
    """Return the inner products of `rows`, if they follow from those of the cohort."""
    if isinstance(source, ImageSource):
        return load_cohort_gram(source)[np.ix_(rows, rows)]
    if isinstance(source, ResidualSource) and isinstance(source.source, ImageSource):
        cohort_gram = load_cohort_gram(source.source)
        return source.adjust(source.adjust(cohort_gram.__getitem__, rows).T.__getitem__, rows)
    return None


def _apply_weights(weights: Floats | RowCombination, source: Source, rows: Ints) -> Floats:
    if isinstance(weights, RowCombination):
        if source is weights.source:
            return load_cohort_gram(weights.source)[np.ix_(rows, weights.rows)] @ weights.coefficients
        if isinstance(source, ResidualSource) and source.source is weights.source:
            return source.adjust(partial(_apply_weights, weights, weights.source), rows)
        weights = weights.portable()
    vector = weights.astype(np.float64)
    blocks = split_column_blocks(source, len(rows), _CACHED_VALUES)
    return np.sum(list(map_in_threads(lambda block: source.read(rows, block) @ vector[block], blocks)), axis=0)


def _compute_centred_gram(source: Source, rows: Ints, sample_weights: Floats) -> tuple[Floats, Floats]:
    """Return the Gram matrix of the centred `rows`, and their weighted mean (0 in columns declared constant)."""

    def compute_block_gram(columns: Columns) -> tuple[Floats, Floats]:
        values = source.read(rows, columns)
        mean = sample_weights.astype(np.float32) @ values
        values -= mean
        return values @ values.T, mean

    gram, means = np.zeros((len(rows), len(rows))), np.zeros(source.width)
    blocks = split_varying_columns(source, len(rows))
    for columns, (block_gram, mean) in zip(blocks, map_in_threads(compute_block_gram, blocks), strict=True):
        gram += block_gram
        means[columns] = mean
    return gram, means


def _invert_variance(variance: float) -> float:
    return float(1 / variance) if variance > 1e-30 else 0.0


def compute_eigenpairs(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues of `matrix` that exceed the rank tolerance, and their eigenvectors."""
    # NumPy would compute in float64 whatever the type.
    values, vectors = eigh(matrix, driver="evd") if matrix.dtype == np.float32 else np.linalg.eigh(matrix)
    above_tolerance = values > _RANK_TOLERANCE * max(float(values.mean()), 1e-30)
    return values[above_tolerance], vectors[:, above_tolerance]
