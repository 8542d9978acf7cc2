"""Fitted steps that select features, or select and scale their columns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from sweeps.sets import ALL, TABLE, Columns, Floats, Ints, Relevance, Source, Subjects

ELIGIBLE_FRACTION = 0.1  # of the largest mean magnitude in a map, above which a voxel is in the brain


@dataclass(frozen=True, eq=False)
class FeatureSelection:
    name: str

    stores_training_data = False

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {}

    def transform(self, subjects: Subjects) -> Subjects:
        return subjects.select_feature(self.name)

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        return relevance


@dataclass(frozen=True, eq=False)
class ScaledSource:
    source: Source
    columns: Ints
    centre: Floats
    scale: Floats

    @property
    def width(self) -> int:
        return len(self.columns)

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        values = self.source.read(rows, self.columns[columns])
        values -= self.centre[columns]
        values /= self.scale[columns]
        return values


@dataclass(frozen=True, eq=False)
class ColumnScaling:
    """Has the selected columns of each feature, their centres and their scales."""

    scalings: dict[str, tuple[Ints, Floats, Floats]]

    stores_training_data = False

    @classmethod
    def fit(cls, subjects: Subjects, map_names: Collection[str]) -> "ColumnScaling":
        """Give each feature a total variance of 1. Of `map_names`, select the columns in the brain.

        Except in the table, which is scaled already, all of a feature's columns get the same variance.
        """
        scalings: dict[str, tuple[Ints, Floats, Floats]] = {}
        for name, source in subjects.features.items():
            values = source.read(subjects.rows)
            magnitudes = np.abs(values).mean(axis=0)
            is_eligible = magnitudes >= ELIGIBLE_FRACTION * magnitudes.max() * (name in map_names)
            values = values[:, columns := np.flatnonzero(is_eligible)]
            variances = np.where(np.ptp(values, axis=0) > 0, values.var(axis=0), 0)
            scales = np.sqrt(np.full_like(variances, variances.sum()) if name == TABLE else variances * len(columns))
            scalings[name] = columns, values.mean(axis=0), np.where(scales > 0, scales, np.inf).astype(np.float32)
        return cls(scalings)

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {}

    def transform(self, subjects: Subjects) -> Subjects:
        features = subjects.features
        return subjects.with_features({n: ScaledSource(features[n], *scaling) for n, scaling in self.scalings.items()})

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        return {
            n: Relevance(relevance[n].to_dense(len(columns)), columns) for n, (columns, *_) in self.scalings.items()
        }
