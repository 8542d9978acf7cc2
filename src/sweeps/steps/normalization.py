"""Divides each subject's maps, and table measures, by a number of that subject alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from sweeps.core.files import compute_digest
from sweeps.sets import DIVISOR, TABLE, Floats, ImageSource, Ints, Relevance, Subjects, TableSource, TrainingSet
from sweeps.steps import StepCost

_BRAIN_FRACTION = 1 / 8  # of a map's mean magnitude, above which a voxel is in the brain, as in SPM's global


@dataclass(frozen=True, eq=False)
class FittedNormalization:
    """With `by_column`, the covariate `DIVISOR` divides the maps and the table's `columns`."""

    by_column: bool
    columns: Ints

    stores_training_data = False

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {}

    def transform(self, subjects: Subjects) -> Subjects:
        divisor, features = subjects.covariates[DIVISOR] if self.by_column else None, dict(subjects.features)
        for name, source in subjects.features.items():
            if isinstance(source, ImageSource):
                features[name] = _divide_maps(source, divisor)
            elif divisor and isinstance(source, TableSource):
                values = source.values.copy()
                values[:, self.columns] /= divisor.values
                features[name] = replace(source, values=values)
        return subjects.with_features(features)

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        return relevance


@dataclass(frozen=True)
class Normalization:
    by_column: bool

    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        return StepCost(widths, shared_seconds=0 if self.by_column else 4e-9 * subject_count * sum(widths.values()))

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedNormalization]:
        subjects, columns = sets[0].subjects, []
        if self.by_column and isinstance(table := subjects.features.get(TABLE), TableSource):
            columns = [index for index, name in enumerate(table.names) if name in subjects.covariates[DIVISOR].divides]
        yield from [FittedNormalization(self.by_column, np.array(columns, np.int64))] * len(sets)


@lru_cache(maxsize=8)
def _divide_maps(source: ImageSource, divisor: TableSource | None) -> ImageSource:
    """Return one source for all folds, so that they share its inner products and sort order."""
    divisors = divisor.values[:, 0] if divisor else [_compute_brain_mean(source, row) for row in range(len(source))]
    gains = 1 / np.array(divisors, np.float32)
    return replace(source, key=compute_digest(source.key, gains), gains=gains)


def _compute_brain_mean(source: ImageSource, row: int) -> float:
    magnitudes = np.abs(source.read(np.array([row]))[0])
    if source.mask is None:
        magnitudes = magnitudes[magnitudes >= _BRAIN_FRACTION * magnitudes.mean()]
    return float(magnitudes.mean(dtype=np.float64)) or 1.0
