"""Draws maps on a template brain, and lists their peaks."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from sweeps.cohort.images.geometry import SPM_GRID, load_template, resample_volume
from sweeps.figures import plots, slices
from sweeps.sets import Floats, Grid

_PEAK_COUNT = 10
_PEAK_DISTANCE_MM = 20
_PEAK_CANDIDATES = 50_000


class Layer(NamedTuple):
    """A row of slices. `values` of 0 are transparent, and `outline` marks voxels to draw a contour around."""

    label: str
    values: Floats
    colour_map: str
    limits: tuple[float, float]
    outline: Floats | None = None


def find_peaks(values: Floats, grid: Grid) -> list[tuple[int, Floats]]:
    """Return the voxel and position in mm of the largest magnitudes that lie apart from all larger peaks."""
    voxels = np.flatnonzero(values)
    voxels = voxels[np.argsort(-np.abs(values[voxels]), kind="stable")[:_PEAK_CANDIDATES]]
    positions, peaks = grid.locate_voxels(voxels), list[tuple[int, Floats]]()
    while len(voxels) and len(peaks) < _PEAK_COUNT:
        peaks.append((int(voxels[0]), positions[0]))
        is_apart = np.linalg.norm(positions - positions[0], axis=1) > _PEAK_DISTANCE_MM
        voxels, positions = voxels[is_apart], positions[is_apart]
    return peaks


@cache
def _load_background() -> Floats:
    return load_template("template", SPM_GRID)


@plots.use_plot_style()
def plot_layers(layers: Sequence[Layer], grid: Grid, simulated: bool) -> Figure:
    """Plot each of `layers` in the slices where the first is strongest."""

    def resample(values: Floats) -> Floats:
        return resample_volume(values.reshape(grid.shape), grid, SPM_GRID)

    volumes = [resample(layer.values) for layer in layers]
    weights = np.square(volumes[0], dtype=np.float64)
    weights.flat[weights.argmax()] = weights.sum()  # so that the highest peak is shown
    positions = [
        (axis, index)
        for axis, count in [(2, 5), (1, 2)]
        for index in slices.select_top_slices(weights, SPM_GRID, axis, count, 10)
    ]
    figure = plots.create_figure(0.25 + 1.12 * len(layers), simulated)
    rows = figure.subplots(len(layers), len(positions), squeeze=False)
    for row, volume, layer in zip(rows, volumes, layers, strict=True):
        outline = None if layer.outline is None else resample(layer.outline)
        for axes, (axis, index) in zip(row, positions, strict=True):
            brain, overlay = slices.cut_slice(_load_background(), axis, index), slices.cut_slice(volume, axis, index)
            axes.imshow(np.ma.masked_less(brain, 0.02), cmap="gray", vmin=-0.3, vmax=1.05, interpolation="none")
            image = axes.imshow(
                np.ma.masked_equal(overlay, 0), cmap=layer.colour_map, clim=layer.limits, interpolation="none"
            )
            if outline is not None and (mask := slices.cut_slice(outline, axis, index)).any():
                axes.contour(mask, [0.5], colors="#111", linewidths=0.5)
            axes.set_axis_off()
            if layer is layers[0]:
                title = f"L   {'xyz'[axis]} = {slices.get_position_mm(SPM_GRID, axis, index):.0f}   R"
                axes.set_title(title if grid.oriented else "sides unknown", loc="center", size=6, weight="normal")
        figure.colorbar(image, ax=row, label=layer.label, shrink=0.85, pad=0.01, aspect=14)
    return figure
