"""Selects and extracts slices of a volume for figures. In every slice, the subject's left is on the left."""

import numpy as np

from sweeps.sets import Floats, Grid


def cut_slice(values: Floats, axis: int, index: int) -> Floats:
    """Return the slice of `values` at `index` along `axis`, oriented for `imshow`."""
    return np.rot90(values.take(index, axis))


def select_top_slices(weights: Floats, grid: Grid, axis: int, count: int, min_distance_mm: float) -> list[int]:
    """Return the indices of the `count` slices with the largest total weight, at least `min_distance_mm` apart."""
    totals = np.moveaxis(weights, axis, 0).sum(axis=(1, 2)).astype(np.float64)
    indices = np.arange(len(totals))
    totals -= 1e-9 * np.abs(indices - len(totals) / 2)  # ranks empty slices by distance from the centre
    selected_indices = []
    for _ in range(count):
        selected_indices.append(best_index := int(totals.argmax()))
        totals[np.abs(indices - best_index) * grid.voxel_mm[axis] < min_distance_mm] = -np.inf
    return sorted(set(selected_indices))


def get_position_mm(grid: Grid, axis: int, index: int) -> float:
    return float(grid.affine[axis, axis] * index + grid.affine[axis, 3])
