"""Convert table columns and coarse maps to coordinates in which two rows of one person are close."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from sweeps.core.threads import map_in_threads
from sweeps.sets import Floats, Ints

MAX_MEASURES = 3000
MIN_MEASURES = 2
_MIN_FILLED_FRACTION = 0.5
_MAX_MODE_FRACTION = 0.9
_CONTINUOUS_MODE_FRACTION = 0.15
_SAMPLED_ROWS = 2000
_MIN_SITE_SIZE = 12
_BRAIN_FRACTION = 0.2  # of the largest mean magnitude


def select_evenly[T](items: Sequence[T], limit: int) -> Sequence[T]:
    return items[:: -(-len(items) // limit)] if len(items) else items


def compute_table_coordinates(columns: Sequence[Floats], sites: Ints | None = None) -> list[Floats]:
    """Return one or two matrices, (rows, measures): of the continuous `columns`, and of all that are informative.

    Columns with many ties or missing values add noise to distances, which could mask links in the continuous ones.
    """
    informative, continuous = [], []
    for column in select_evenly(columns, MAX_MEASURES):
        sample = column[:: -(-len(column) // _SAMPLED_ROWS)]
        counts = np.unique(sample[~np.isnan(sample)], return_counts=True)[1]
        if counts.sum() >= _MIN_FILLED_FRACTION * len(sample) and counts.max() <= _MAX_MODE_FRACTION * counts.sum():
            informative.append(column)
            continuous.append(counts.max() + len(sample) - counts.sum() <= _CONTINUOUS_MODE_FRACTION * len(sample) + 2)
    if len(informative) < MIN_MEASURES:
        return []
    scores = _centre_sites(_compute_normal_scores(informative), sites)
    subsets = [scores[:, continuous]] if MIN_MEASURES <= sum(continuous) < 0.9 * len(continuous) else []
    return [_limit_leading_components(values) for values in (*subsets, scores)]


def remove_gain(maps: Floats) -> Floats:
    """Return `maps`, (rows, voxels), each divided by its own mean magnitude."""
    return maps / np.abs(maps).mean(axis=1, keepdims=True).clip(1e-30)


def compute_map_coordinates(maps: Floats, sites: Ints | None = None) -> list[Floats]:
    """Return the coordinates of coarse `maps`, (rows, voxels), from a few thousand voxels inside the brain."""
    magnitudes = np.abs(remove_gain(maps[:: -(-len(maps) // 200)])).mean(axis=0)
    voxels = select_evenly(np.flatnonzero(magnitudes > _BRAIN_FRACTION * magnitudes.max()).tolist(), MAX_MEASURES)
    if len(voxels) < MIN_MEASURES:
        return []
    scores = _compute_normal_scores(list(remove_gain(maps[:, voxels]).T))
    return [_limit_leading_components(_centre_sites(scores, sites))]


def _centre_sites(scores: Floats, sites: Ints | None) -> Floats:
    """Subtract each sizeable site's mean in place, so that a shared scanner does not make rows similar."""
    for site in () if sites is None else np.flatnonzero(np.bincount(sites) >= _MIN_SITE_SIZE):
        scores[sites == site] -= scores[sites == site].mean(axis=0)
    return scores


def _compute_normal_scores(columns: Sequence[Floats]) -> Floats:
    """Rank-normalise `columns`. Ties and missing values are randomised, so that equal values are no evidence."""
    row_count = len(columns[0])
    scores = np.empty((len(columns), row_count), np.float32)
    quantiles = ndtri((np.arange(row_count) + 0.5) / row_count).astype(np.float32)

    def normalise_columns(indices: range) -> None:
        rng = np.random.default_rng(indices.start)
        for index in indices:
            shuffle = rng.permutation(row_count)
            shuffle = shuffle[~np.isnan(columns[index][shuffle])]
            if len(shuffle) < row_count:
                scores[index] = rng.standard_normal(row_count, np.float32)
            ranks = (np.arange(len(shuffle)) + 0.5) * (row_count / len(shuffle))
            scores[index, shuffle[np.argsort(columns[index][shuffle])]] = quantiles[ranks.astype(int)]

    list(
        map_in_threads(
            normalise_columns, (range(len(columns))[start : start + 25] for start in range(0, len(columns), 25))
        )
    )
    return np.ascontiguousarray(scores.T)


def _limit_leading_components(scores: Floats) -> Floats:
    """Shrink the few strongest principal components to the next one's size.

    Head size, age and scanner shift all measures, which would make unrelated subjects close and rescans distant.
    """
    component_count = min(5, scores.shape[1] // 10, len(scores) // 20)
    if not component_count:
        return scores
    sample = scores[:: -(-len(scores) // _SAMPLED_ROWS)]
    basis: Floats = np.random.default_rng(0).standard_normal((scores.shape[1], 2 * component_count + 2), np.float32)
    for _ in range(4):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    _, sizes, rotation = np.linalg.svd(sample @ basis, full_matrices=False)
    components = rotation[:component_count] @ basis.T
    return scores - (scores @ components.T * (1 - sizes[component_count] / sizes[:component_count])) @ components
