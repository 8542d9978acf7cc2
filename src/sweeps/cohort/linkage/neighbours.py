"""Find pairs of rows that are much closer together than unrelated rows are.

Around a row, the number of unrelated rows within a distance d grows as d to the power of the data's local dimension.
Both the scale and the dimension are estimated from farther neighbours, which gives each close pair the expected number
of unrelated rows within its distance. With few measures that number is never small, and nothing is linked.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sweeps.core.threads import map_in_threads
from sweeps.sets import Floats, Ints

_FIRST_PAIR_RATE = 0.03  # the chance that a cohort of strangers gets a link
_FALSE_DISCOVERY_RATE = 0.15  # for further pairs, once the cohort is known to contain rescans
_MAX_EXPECTED_COUNT = 0.03
_MAX_RATIO = 0.8  # of a pair's distance to the reference distance
_NEAR_RANK = 7  # of the reference neighbour
_FAR_RANK = 60  # for people with more rows than that
_MIN_ROWS = 12
_MIN_COLUMNS = 3
_MAX_EXACT_SEARCH_ROWS = 12_000  # beyond that, candidates come from random partitions and the scale from a sample
_REFERENCE_ROWS = 600
_PARTITION_COUNT = 10
_BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class ClosePairs:
    """`pairs` is (2, pairs). `expected_counts` is the expected number of unrelated rows within each one's distance."""

    pairs: Ints
    expected_counts: Floats


def find_close_pairs(coordinates: Floats, group_ids: Ints) -> Iterator[ClosePairs]:
    """Yield the significant pairs: against a near reference, and for cohorts with many rows per person, a far one.

    Pairs with equal `group_ids` are linked already, and must not loosen the threshold for the others.
    """
    row_count = len(coordinates)
    if row_count < _MIN_ROWS or coordinates.shape[1] < _MIN_COLUMNS:
        return
    far_rank, exact = min(_FAR_RANK, row_count // 4), row_count <= _MAX_EXACT_SEARCH_ROWS
    sample = np.arange(row_count) if exact else np.random.default_rng(0).choice(row_count, _REFERENCE_ROWS, False)
    depth = min(row_count - 1, max(3 * _NEAR_RANK, 2 * far_rank if exact else 0))
    neighbours, distances = _find_neighbours(coordinates, sample, depth)
    if exact:
        pairs = np.stack([np.repeat(sample, _NEAR_RANK - 1), neighbours[:, : _NEAR_RANK - 1].ravel()])
        pair_distances = distances[:, : _NEAR_RANK - 1].ravel()
    else:
        pairs, pair_distances = _find_candidates(coordinates)
    unlinked = group_ids[pairs[0]] != group_ids[pairs[1]]
    pairs, pair_distances = pairs[:, unlinked], pair_distances[unlinked]
    density = row_count / len(sample)
    yield _select_pairs(pairs, pair_distances, distances[:, : 3 * _NEAR_RANK], _NEAR_RANK, density)
    if exact and far_rank > _NEAR_RANK:
        far = _select_pairs(pairs, pair_distances, distances, far_rank, density)
        # A small site also passes the far reference, so it applies only if most rows are in a significant pair.
        if 2 * len(np.unique(far.pairs)) > row_count:
            yield far


def _select_pairs(pairs: Ints, pair_distances: Floats, distances: Floats, rank: int, density: float) -> ClosePairs:
    """Apply Benjamini and Hochberg's rule to each row's closest pair. The reference is the neighbour of this `rank`."""
    row_count, reference = len(distances), distances[:, rank - 1]
    growth = np.log(distances[:, -1] / reference)
    dimension = np.log(distances.shape[1] / rank) / max(float(np.median(growth)), 1e-3)
    ratios = pair_distances / np.sqrt(reference[pairs].prod(axis=0))
    expected_counts = np.where(ratios < _MAX_RATIO, density * rank * ratios.clip(max=1) ** dimension, np.inf)
    smallest = np.full(row_count, np.inf)
    np.minimum.at(smallest, pairs[0], expected_counts)
    limits = 2 * _FIRST_PAIR_RATE + _FALSE_DISCOVERY_RATE * np.arange(-1, row_count - 1)  # a pair is two rows
    limits = (limits / row_count).clip(_FIRST_PAIR_RATE / row_count, _MAX_EXPECTED_COUNT)
    significant = expected_counts <= limits[np.sort(smallest) <= limits].max(initial=-1)
    return ClosePairs(pairs[:, significant], expected_counts[significant])


def _find_neighbours(coordinates: Floats, sample: Ints, depth: int) -> tuple[Ints, Floats]:
    """Return each row's `depth` nearest other rows among `sample`, and their distances, nearest first."""
    targets, norms = -2 * coordinates[sample].T, np.einsum("ij,ij->i", coordinates, coordinates)
    positions = np.full(len(coordinates), -1)
    positions[sample] = np.arange(len(sample))

    def search_block(rows: Ints) -> tuple[Ints, Floats]:
        squared_distances = coordinates[rows] @ targets + norms[sample]
        sampled = np.flatnonzero(positions[rows] >= 0)
        squared_distances[sampled, positions[rows[sampled]]] = np.inf
        nearest = np.argpartition(squared_distances, depth - 1, axis=1)[:, :depth]
        nearest = np.take_along_axis(nearest, np.take_along_axis(squared_distances, nearest, 1).argsort(axis=1), 1)
        return sample[nearest], np.sqrt(
            (np.take_along_axis(squared_distances, nearest, 1) + norms[rows, None]).clip(1e-12)
        )

    blocks = np.array_split(np.arange(len(coordinates)), len(coordinates) * len(sample) // _BLOCK_VALUES + 1)
    neighbours, distances = zip(*map_in_threads(search_block, blocks), strict=True)
    return np.concatenate(neighbours), np.concatenate(distances)


def _find_candidates(coordinates: Floats) -> tuple[Ints, Floats]:
    """Return each row's nearest neighbour in each of several random partitions, in about linear time.

    A row's cell is the random direction along which it reaches farthest (cross-polytope hashing).
    """
    row_count, norms = len(coordinates), np.einsum("ij,ij->i", coordinates, coordinates)

    def search_partition(seed: int) -> tuple[Ints, Floats]:
        rng = np.random.default_rng(seed)
        directions = rng.standard_normal((coordinates.shape[1], int(row_count**0.5) // 3), np.float32)
        cells = []
        for block in np.array_split(coordinates, row_count // 4000 + 1):
            projections = block @ directions
            strongest = np.abs(projections).argmax(axis=1)
            cells.append(2 * strongest + (projections[np.arange(len(block)), strongest] > 0))
        order = np.argsort(row_cells := np.concatenate(cells), kind="stable")
        cuts = np.union1d(np.flatnonzero(np.diff(row_cells[order])) + 1, np.arange(4000, row_count, 4000))
        nearest, squares = np.empty(row_count, np.int64), np.empty(row_count, np.float32)
        for rows in np.split(order, cuts):
            members = coordinates[rows]
            cell_squares = -2 * members @ members.T + norms[rows]
            np.fill_diagonal(cell_squares, np.inf)
            best = cell_squares.argmin(axis=1)
            nearest[rows], squares[rows] = rows[best], cell_squares[np.arange(len(rows)), best] + norms[rows]
        return np.stack([np.arange(row_count), nearest]), np.sqrt(squares.clip(1e-12))

    pairs, distances = zip(*map_in_threads(search_partition, range(_PARTITION_COUNT)), strict=True)
    return np.hstack(pairs), np.concatenate(distances)
