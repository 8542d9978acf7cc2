"""Quality control outputs: a figure per subject, a table of volumes and measures, and an HTML page."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sweeps.cohort.images.geometry import load_template
from sweeps.cohort.images.volumes import Volume
from sweeps.core.files import format_csv, open_atomically
from sweeps.core.outputs import Output
from sweeps.figures import plots, slices
from sweeps.figures.pages import render_page

TABLE, PAGE = "volumes.csv", "quality.html"
_SLICE_POSITIONS_MM = ((0, -6), (1, -18), (2, 10))
_COLOUR_SCALES = {"t1": ("gray", 0, 125), "gmd": ("magma", 0, 1), "lvc": ("RdBu_r", 0.4, 1.6)}


@plots.use_plot_style()
def draw_quality_figure(maps: Mapping[str, Volume], path: Path) -> None:
    """Save a PNG of each map in three planes, with the outlines of the template's brain and white matter."""
    grid = maps["t1"].grid
    outlines = {"brain_mask": load_template("brain_mask", grid), "wm_template": load_template("wm_template", grid)}
    figure = plots.create_figure(1.85, False, 14.4)
    panels = iter(figure.subplots(1, 9, width_ratios=[145 / 121, 1, 0.85] * 3))
    for name, (colour_map, low, high) in _COLOUR_SCALES.items():
        for axis, position_mm in _SLICE_POSITIONS_MM:
            axes, index = next(panels), round((position_mm - grid.affine[axis, 3]) / grid.affine[axis, axis])
            axes.imshow(slices.cut_slice(maps[name].values, axis, index), cmap=colour_map, clim=(low, high))
            for outline in list(outlines.values())[: 2 if name == "t1" else 1]:
                axes.contour(slices.cut_slice(outline, axis, index), [0.5], colors="#1db9a0", linewidths=0.5)
            axes.set_axis_off()
            axes.set_title(["", "L", "L"][axis] or name.upper(), size=9)
    with open_atomically(path, durable=False) as file:
        figure.savefig(file, format="png", dpi=100)


def write_summary(
    output: Output, figure_directory: Path, measures: Mapping[str, Mapping[str, float]], failures: Mapping[str, str]
) -> None:
    """Write the table of `measures` and the quality page, which lists the lowest template correlations first."""
    rows = [[subject, *(float(f"{value:.5g}") for value in values.values())] for subject, values in measures.items()]
    table = format_csv([["participant_id", *next(iter(measures.values()), ())], *rows])
    correlations = np.array([values["template_correlation"] for values in measures.values()] or [0])
    outlier_threshold = np.median(correlations) - max(
        0.03, 3 * 1.4826 * np.median(np.abs(correlations - np.median(correlations)))
    )
    ranked_subjects = sorted(measures.items(), key=lambda pair: pair[1]["template_correlation"])
    variables = {
        "subjects": ranked_subjects,
        "failures": failures,
        "outlier_threshold": outlier_threshold,
        "figure_directory": figure_directory.name,
        "table": TABLE,
    }
    output.write({TABLE: table, PAGE: render_page(f"prepare/{PAGE}", **variables)})
