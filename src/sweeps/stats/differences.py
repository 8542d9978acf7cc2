"""Where the classes differ, or what goes with a numeric label: standardised differences, and a max-T threshold."""

from dataclasses import dataclass

import numpy as np

from sweeps.core.threads import map_in_threads
from sweeps.sets import Floats, ImageSource, Ints, TableSource, TrainingSet
from sweeps.steps.columns import ELIGIBLE_FRACTION

PERMUTATION_COUNT = 499
SIGNIFICANCE_LEVEL = 0.05
_READ_VALUES = 2**22
_BLOCK_COLUMNS = 1024  # whose statistics under all permutations stay in the CPU cache
_SAMPLED_MAPS = 16  # from which the brain is found


@dataclass(frozen=True, eq=False)
class GroupDifference:
    """`values` are for the grid's `voxels`, or for a table's columns. Sizes above `threshold` are significant.

    A table's `levels` are the categories of each column. With two, its value is that of the second's indicator.
    """

    values: Floats
    voxels: Ints | None = None
    threshold: float | None = None
    covariates: tuple[str, ...] = ()
    levels: tuple[tuple[str, ...] | None, ...] = ()


def compute_map_difference(
    dataset: TrainingSet, source: ImageSource, design: Floats, strata: Ints
) -> GroupDifference | None:
    """Return each voxel's difference given `design`, in residual standard deviations, from one row of each group.

    For a number it is that of one standard deviation of the label, and for several classes twice Cohen's f. The
    threshold is from permutations within `strata`. The result is None if `design` leaves nothing of the label.
    """
    rows = np.unique(dataset.group_ids, return_index=True)[1]
    left, singular_values, _ = np.linalg.svd(design[rows], full_matrices=False)
    basis = left[:, singular_values > 1e-8 * singular_values[0]]
    targets = _encode_labels(dataset)[rows]
    residuals = targets - basis @ (basis.T @ targets)
    degrees = len(rows) - basis.shape[1] - targets.shape[1]
    if degrees < 2 or np.linalg.norm(residuals) < 1e-6 * len(rows):
        return None
    random, orders = np.random.default_rng(0), [np.arange(len(rows))]
    for _ in range(PERMUTATION_COUNT):
        orders.append(order := np.empty(len(rows), int))
        order[np.argsort(strata[rows], kind="stable")] = np.lexsort((random.random(len(rows)), strata[rows]))
    permuted = residuals[orders]
    vectors, norms, _ = np.linalg.svd(permuted - basis @ (basis.T @ permuted), full_matrices=False)
    directions = (vectors * (norms > 1e-6)[:, None]).transpose(2, 0, 1).reshape(-1, len(rows)).astype(np.float32)
    basis, sign_direction = basis.astype(np.float32), residuals.sum(axis=1).astype(np.float32)

    def test_columns(columns: Ints) -> tuple[Floats, Floats]:
        """Return the columns' signed partial correlations, and the largest square under each permutation."""
        values, correlations, maxima = source.read(dataset.subjects.rows[rows], columns), [], np.zeros(len(orders))
        for start in range(0, len(columns), _BLOCK_COLUMNS):
            block = values[:, start : start + _BLOCK_COLUMNS] - values[0, start : start + _BLOCK_COLUMNS]
            block -= basis @ (basis.T @ block)
            block /= np.sqrt(np.einsum("ij,ij->j", block, block)).clip(1e-30)
            squares = np.square(products := directions @ block, out=products)
            squares = squares.reshape(-1, len(orders), block.shape[1]).sum(axis=0) if targets.shape[1] > 1 else squares
            maxima = np.maximum(maxima, squares.max(axis=1))
            correlations.append(np.sqrt(squares[0]) * np.sign(sign_direction @ block))
        return np.concatenate(correlations), maxima

    columns = _find_brain_columns(source)
    parts, maxima = zip(
        *map_in_threads(test_columns, np.array_split(columns, len(columns) * len(rows) // _READ_VALUES + 1)),
        strict=True,
    )
    limit = np.sqrt(np.sort(np.max(maxima, axis=0))[-int(SIGNIFICANCE_LEVEL * len(orders)) - 1])
    correlations = np.append(np.concatenate(parts), limit).clip(-1 + 1e-6, 1 - 1e-6)
    scale = np.sqrt(degrees) / (np.linalg.norm(residuals) if targets.shape[1] == 1 else np.sqrt(len(rows)) / 2)
    values = (scale * correlations / np.sqrt(1 - correlations**2)).astype(np.float32)
    return GroupDifference(values[:-1], columns if source.mask is None else source.mask[columns], float(values[-1]))


def compute_table_difference(dataset: TrainingSet, source: TableSource) -> GroupDifference:
    """Return each column's rank correlation with the label, or with not being in the first class. Categories give 0."""
    target, correlations = _encode_labels(dataset).sum(axis=1), np.zeros(source.width)
    for index, (values, levels) in enumerate(zip(source.read(dataset.subjects.rows).T, source.levels, strict=True)):
        is_filled = np.isfinite(values)
        _, indices, counts = np.unique(values[is_filled], return_inverse=True, return_counts=True)
        if len(counts) > 1 and len(levels or ()) <= 2 and np.ptp(target[is_filled]):
            correlations[index] = np.corrcoef((np.cumsum(counts) - counts / 2)[indices], target[is_filled])[0, 1]
    return GroupDifference(correlations, levels=source.levels)


def _encode_labels(dataset: TrainingSet) -> Floats:
    """Return the indicators of all classes but the first, or the standardised number."""
    encoded = dataset.target.encode_labels(dataset.labels)
    return encoded[:, 1:] if dataset.target.classes else (encoded - encoded.mean()) / (encoded.std() or 1)


def _find_brain_columns(source: ImageSource) -> Ints:
    if source.mask is not None:
        return np.arange(source.width)
    rows = np.arange(len(source))[:: -(-len(source) // _SAMPLED_MAPS)]
    magnitudes = sum(np.abs(source.read(row)[0]) for row in rows[:, None])
    return np.flatnonzero(magnitudes >= ELIGIBLE_FRACTION * np.max(magnitudes))
