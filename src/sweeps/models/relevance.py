"""What a fitted model relies on: its own measure of that, or else the effect of permuting its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweeps.core.targets import merge_contrasts
from sweeps.core.threads import map_in_threads
from sweeps.sets import (
    ALL,
    Columns,
    Floats,
    ImageSource,
    Ints,
    Relevance,
    Source,
    Subjects,
    TrainingSet,
    get_root_source,
    split_column_blocks,
)
from sweeps.steps.adjustment import AdjustedSource
from sweeps.steps.pool import ColumnSubset
from sweeps.steps.regions import number_blocks

type DeferredRelevance = Callable[[], Mapping[str, Relevance]]

_ROWS_PER_READ = 128
_COMBINATIONS_PER_PASS = 10  # these are in memory together, at full resolution
_MAX_PERMUTED_VOXELS = 1000  # of a map; with more, blocks are permuted
_PERMUTED_BLOCK_MM = 20
_PERMUTED_ROWS = 8000  # that are scored for one feature
_BATCH_VALUES = 2**23


def defer_relevance(model: Any, training: TrainingSet, combiner: "RowCombiner") -> DeferredRelevance:
    """Return a function that gives the relevance of a fitted `model`'s inputs, and holds no reference to it."""
    if hasattr(model, "defer_relevance"):
        return model.defer_relevance(training, combiner)
    relevance = model.relevance(training) if hasattr(model, "relevance") else permute_inputs(model, training)
    return lambda: relevance


class RowCombiner:
    """Computes linear combinations of a cohort's maps, reading them once for several folds."""

    def __init__(self) -> None:
        self._coefficients: dict[ImageSource, list[Any]] = {}
        self._combined: dict[ImageSource, tuple[int, Floats]] = {}

    def add(self, source: ImageSource, rows: Ints, coefficients: Floats) -> Callable[[], Floats]:
        """Return a function that gives `combine_rows` of these arguments. Call it after all have been added."""
        entries = self._coefficients.setdefault(source, [])
        entries.append([np.bincount(rows, row, len(source)) for row in coefficients])
        index = len(entries) - 1
        return lambda: self._compute_combination(source, index)

    def _compute_combination(self, source: ImageSource, index: int) -> Floats:
        first_index = index - index % _COMBINATIONS_PER_PASS
        if source not in self._combined or self._combined[source][0] != first_index:
            weights = np.array(self._coefficients[source][first_index : first_index + _COMBINATIONS_PER_PASS])
            rows = np.flatnonzero(weights.any(axis=(0, 1))) if weights.any() else np.arange(1)
            combined = combine_rows(source, rows, weights[..., rows].reshape(-1, len(rows)))
            self._combined[source] = first_index, combined.reshape(*weights.shape[:2], -1)
        return self._combined[source][1][index - first_index]


def combine_rows(source: Source, rows: Ints, coefficients: Floats) -> Floats:
    """Return Σ coefficient × row over `rows`, for `coefficients` that sum to 0.

    Each row of 2D `coefficients` gives one combination, all in one pass over `source`.
    """
    # Each row of a map is a file, so reading fewer rows at once gives longer reads, and fewer of them.
    tile_size = _ROWS_PER_READ if isinstance(source, ImageSource) else len(rows)
    tiles = np.split(np.arange(1, len(rows)), range(tile_size, len(rows) - 1, tile_size))

    def combine_tile(indices: Ints, columns: Columns) -> Floats:
        values = source.read(rows[np.append(0, indices)], columns)
        values[1:] -= values[0]
        return coefficients[..., indices].astype(np.float32) @ values[1:]

    def combine_block(columns: Columns) -> Floats:
        if isinstance(source, AdjustedSource) and isinstance(source.source, ImageSource):
            return source.combine_rows(rows, coefficients, columns)
        return np.sum([combine_tile(indices, columns) for indices in tiles], axis=0)

    combined = np.zeros((*coefficients.shape[:-1], source.width), np.float32)
    blocks = split_varying_columns(source, min(tile_size, len(rows)))
    for columns, values in zip(blocks, map_in_threads(combine_block, blocks), strict=True):
        combined[..., columns] = values
    return combined


def split_varying_columns(source: Source, row_count: int) -> Sequence[Columns]:
    """Return blocks of the columns of `source`, excluding those that it declares constant."""
    if (varying := getattr(source, "varying", None)) is None:
        return split_column_blocks(source, row_count)
    return np.array_split(varying, len(varying) * row_count // 2**21 + 1)


def sign_importances(importances: Floats, training: TrainingSet, scores: Floats) -> dict[str, Relevance]:
    """Return `importances` by feature, each with the sign of its input's covariance with the `scores` of `training`."""
    outputs, weights = training.target.contrasts @ scores.T, training.balancing_weights()
    centred, subjects = weights * (outputs - np.average(outputs, 1, weights, keepdims=True)), training.subjects
    covariances = np.hstack([combine_rows(source, subjects.rows, centred) for source in subjects.features.values()])
    return subjects.split_by_feature(np.sign(merge_contrasts(covariances)) * importances)


def permute_inputs(model: Any, training: TrainingSet) -> dict[str, Relevance]:
    """Return the RMS change of the score when a column, or a block of a map, is taken from another subject."""
    importances = [_permute_feature(model, training, name) for name in training.subjects.features]
    return sign_importances(np.concatenate(importances), training, model.score(training.subjects))


@dataclass(frozen=True, eq=False)
class _ReplacedSource:
    """Its row i is row `rows[i]` of `source`, with the columns of `groups[i]` from `read_replacement`."""

    source: Source
    column_groups: Ints
    rows: Ints
    groups: Ints
    read_replacement: Callable[[Ints, Columns], Floats] | None

    @property
    def width(self) -> int:
        return self.source.width

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        values = self.source.read(self.rows[rows], columns)
        if self.read_replacement:
            is_replaced = self.column_groups[columns] == self.groups[rows, None]
            np.copyto(values, self.read_replacement(self.rows[rows], columns), where=is_replaced)
        return values


def score_replacements(
    model: Any, subjects: Subjects, name: str, column_groups: Ints, read_replacement: Callable[[Ints, Columns], Floats]
) -> Floats:
    """Return how much the scores fall as each group of `name`'s columns is replaced: (groups, subjects, outputs).

    `read_replacement` takes rows of the cohort and columns. Columns of group -1 are never replaced.
    """
    group_count = int(column_groups.max()) + 1
    rows, groups = np.tile(subjects.rows, group_count), np.repeat(np.arange(group_count), len(subjects))
    features = {
        key: _ReplacedSource(source, column_groups, rows, groups, read_replacement if key == name else None)
        for key, source in subjects.features.items()
    }
    covariates = {key: replace(table, values=table.values[rows]) for key, table in subjects.covariates.items()}
    scores = np.asarray(model.score(subjects), np.float64)
    changes, batch_size = np.tile(scores, (group_count, 1)), max(1, _BATCH_VALUES // max(subjects.width, 1000))
    for start in range(0, len(rows), batch_size):
        batch = np.arange(start, min(start + batch_size, len(rows)))
        changes[batch] -= model.score(Subjects(features, batch, covariates))
    return changes.reshape(group_count, *scores.shape)


def _permute_feature(model: Any, training: TrainingSet, name: str) -> Floats:
    subjects, source = training.subjects, training.subjects.features[name]
    column_groups = _group_columns(source, subjects.rows)
    size = int(np.clip(_PERMUTED_ROWS // max(column_groups.max() + 1, 1), 8, 200))
    sample, donors = training.random(0, 8).permutation(subjects.rows)[:size], np.zeros(subjects.rows.max() + 1, int)
    donors[sample] = np.roll(sample, 1)
    changes = score_replacements(
        model,
        replace(subjects, rows=sample),
        name,
        column_groups,
        lambda rows, columns: source.read(donors[rows], columns),
    )
    squares = np.square(changes @ training.target.contrasts.T).sum(axis=2).mean(axis=1)
    return np.append(np.sqrt(squares), 0)[column_groups]


def _group_columns(source: Source, rows: Ints) -> Ints:
    """Return the group that each column is permuted with, or -1 for a voxel that does not vary."""
    image = get_root_source(source)
    is_voxels = isinstance(source, ColumnSubset) or source.width == image.width
    if not isinstance(image, ImageSource) or not is_voxels or source.width <= _MAX_PERMUTED_VOXELS:
        return np.arange(source.width)
    blocks = number_blocks(image, _PERMUTED_BLOCK_MM)[source.columns if isinstance(source, ColumnSubset) else ALL]
    varies = np.ptp(source.read(rows[:8]), axis=0) > 0
    groups = np.full(source.width, -1)
    groups[varies] = np.unique(blocks[varies], return_inverse=True)[1]
    return groups
