"""Rank tests of voxels against the labels, for many training sets at once.

Each voxel's subjects are sorted once. A scan in that order then gives every set its rank sums and ties, counting only
the set's own subjects, so the result is exactly that of testing those subjects alone.
"""

from collections.abc import Callable, Sequence

import numba
import numpy as np

from sweeps.sets import Flags, Floats, Ints, TrainingSet

# From each voxel's sorted subjects and its eligibility by set, gives statistics (sets, voxels); -1 where ineligible.
type RankTest = Callable[[Ints, Flags], Floats]

_LANES = 16  # sets are padded to a multiple of this, so that the inner loops vectorise without a remainder
_LAST_OF_TIE = 0x8000


def create_rank_test(sets: Sequence[TrainingSet], rows: Sequence[Ints], subject_count: int) -> RankTest:
    """Return Mann and Whitney's test for two classes, Kruskal and Wallis's for several, or Spearman's for a number.

    `rows` has the indices of each set's subjects among the `subject_count` that were sorted.
    """
    training_mask = np.zeros((subject_count, -(-len(sets) // _LANES) * _LANES), np.int32)
    for lane, set_rows in enumerate(rows):
        training_mask[set_rows, lane] = 1
    if sets[0].target.kind == "binary":
        positive = np.zeros_like(training_mask)
        for lane, (training, set_rows) in enumerate(zip(sets, rows, strict=True)):
            positive[set_rows, lane] = training.labels
        return lambda order, eligible: _compute_z_scores(order, eligible, training_mask, positive)
    weights = np.zeros((len(sets[0].target.contrasts), *training_mask.shape))
    for lane, (training, set_rows) in enumerate(zip(sets, rows, strict=True)):
        weights[:, set_rows, lane] = _compute_label_basis(training).T
    return lambda order, eligible: _compute_chi_squares(order, eligible, training_mask.astype(np.float64), weights)


def _compute_label_basis(training: TrainingSet) -> Floats:
    """Return an orthonormal basis, (subjects, contrasts), of the centred ranks of the encoded labels."""
    ranks = []
    for column in training.target.encode_labels(training.labels).T[-len(training.target.contrasts) :]:
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks.append((np.cumsum(counts) - counts / 2)[codes] - len(column) / 2)
    basis, triangle = np.linalg.qr(np.transpose(ranks))
    return basis * (triangle.diagonal() != 0)


def sort_subjects(by_voxel: Floats) -> Ints:
    """Return the order of each voxel's subjects, as a `RankTest` takes it."""
    keys = _build_sort_keys(by_voxel.view(np.int32))
    keys.sort(axis=1)
    return _extract_order(keys)


@numba.njit(cache=True, nogil=True)
def _build_sort_keys(bits: Ints) -> Ints:
    """Return int64 keys that sort like the float32 values in `bits`, with the subject index in the low 32 bits."""
    keys = np.empty(bits.shape, np.int64)
    for voxel in range(bits.shape[0]):
        for subject in range(bits.shape[1]):
            value = np.int64(bits[voxel, subject])
            keys[voxel, subject] = (value if value >= 0 else -(value & 0x7FFFFFFF)) << 32 | subject
    return keys


@numba.njit(cache=True, nogil=True)
def _extract_order(keys: Ints) -> Ints:
    """Return the subject indices of the sorted `keys`, with `_LAST_OF_TIE` set where a run of equal values ends."""
    order = np.empty(keys.shape, np.uint16)
    last = keys.shape[1] - 1
    for voxel in range(keys.shape[0]):
        for index in range(last):
            ends = keys[voxel, index] >> 32 != keys[voxel, index + 1] >> 32
            order[voxel, index] = (keys[voxel, index] & 0xFFFF) | ends * _LAST_OF_TIE
        order[voxel, last] = (keys[voxel, last] & 0xFFFF) | _LAST_OF_TIE
    return order


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _compute_z_scores(order: Ints, eligible: Flags, training_mask: Ints, positive: Ints) -> Floats:
    """Return |z| with tie and continuity correction, (sets, voxels): 0 where the p-value is 1, -1 if ineligible."""
    set_count, lanes = eligible.shape[1], training_mask.shape[1] // _LANES * _LANES
    z = np.empty((set_count, len(order)))
    total, cases = training_mask.sum(axis=0).astype(np.float64), positive.sum(axis=0).astype(np.float64)
    below, twice_ranks = np.zeros(lanes, np.int32), np.zeros(lanes, np.int32)
    tied, tied_cases = np.zeros(lanes, np.int32), np.zeros(lanes, np.int32)
    ties = np.zeros(lanes)
    for voxel in range(len(order)):
        below[:] = twice_ranks[:] = 0
        ties[:] = 0
        in_tie = False
        for entry in order[voxel]:
            subject = np.uint64(entry & (_LAST_OF_TIE - 1))
            if entry < _LAST_OF_TIE:
                in_tie = True
                for lane in range(lanes):
                    tied[lane] += training_mask[subject, lane]
                    tied_cases[lane] += positive[subject, lane]
            elif in_tie:
                in_tie = False
                for lane in range(lanes):
                    size = np.int32(tied[lane] + training_mask[subject, lane])
                    twice_rank = np.int32(2 * below[lane] + size + 1)
                    twice_ranks[lane] += np.int32(tied_cases[lane] + positive[subject, lane]) * twice_rank
                    below[lane] += size
                    ties[lane] += np.float64(size) * np.int32(size * size - 1)
                    tied[lane] = tied_cases[lane] = 0
            else:
                for lane in range(lanes):
                    below[lane] += training_mask[subject, lane]
                    twice_ranks[lane] += np.int32(-positive[subject, lane]) & np.int32(2 * below[lane])
        for lane in range(set_count):
            n, n1 = total[lane], cases[lane]
            distance = abs(twice_ranks[lane] - n1 * (n + 1)) / 2 - 0.5
            std = np.sqrt(n1 * (n - n1) / 12 * ((n + 1) - ties[lane] / (n * (n - 1))))
            z[lane, voxel] = (distance / std if distance > 0 else 0.0) if eligible[voxel, lane] else -1.0
    return z


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _compute_chi_squares(order: Ints, eligible: Flags, training_mask: Floats, weights: Floats) -> Floats:
    """Return (n − 1) times the fraction of the ranks' variance that lies in the span of `weights`, (sets, voxels).

    That is the tie-corrected H for classes, and (n − 1) times the square of Spearman's correlation for a number.
    """
    set_count, lanes = eligible.shape[1], training_mask.shape[1] // _LANES * _LANES
    statistics, total = np.empty((set_count, len(order))), training_mask.sum(axis=0)
    below, tied, ties = np.zeros(lanes), np.zeros(lanes), np.zeros(lanes)
    sums, tied_weights = np.zeros((len(weights), lanes)), np.zeros((len(weights), lanes))
    for voxel in range(len(order)):
        below[:] = ties[:] = 0
        sums[:] = 0
        in_tie = False
        for entry in order[voxel]:
            subject = np.uint64(entry & (_LAST_OF_TIE - 1))
            if entry >= _LAST_OF_TIE and not in_tie:
                for lane in range(lanes):
                    below[lane] += training_mask[subject, lane]
                for contrast in range(len(weights)):
                    for lane in range(lanes):
                        sums[contrast, lane] += weights[contrast, subject, lane] * below[lane]
                continue
            for lane in range(lanes):
                tied[lane] += training_mask[subject, lane]
            for contrast in range(len(weights)):
                for lane in range(lanes):
                    tied_weights[contrast, lane] += weights[contrast, subject, lane]
            in_tie = entry < _LAST_OF_TIE
            if not in_tie:
                for contrast in range(len(weights)):
                    for lane in range(lanes):
                        sums[contrast, lane] += tied_weights[contrast, lane] * (below[lane] + (tied[lane] + 1) / 2)
                        tied_weights[contrast, lane] = 0
                for lane in range(lanes):
                    below[lane] += tied[lane]
                    ties[lane] += tied[lane] * (tied[lane] * tied[lane] - 1)
                    tied[lane] = 0
        for lane in range(set_count):
            n, squares = total[lane], 0.0
            for contrast in range(len(weights)):
                squares += sums[contrast, lane] * sums[contrast, lane]
            variance = (n * (n * n - 1) - ties[lane]) / (12 * (n - 1))
            # Rounded, so that equal statistics tie exactly.
            statistic = np.float32(squares / variance) if variance > 0 else 0.0
            statistics[lane, voxel] = statistic if eligible[voxel, lane] else -1.0
    return statistics
