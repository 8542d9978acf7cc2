"""The figure of a run's performance, for each kind of label. Reports and MLflow share it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit

from sweeps.figures.plots import COLOURS, GREY, abbreviate_labels, create_figure, truncate_text, use_plot_style
from sweeps.sets import Floats
from sweeps.stats.predictions import Predictions
from sweeps.stats.summary import compute_mean_pairwise_aucs
from sweeps.store.cohorts import CohortMetadata

_TICKS = (0, 0.5, 1)
_MAX_POINTS = 2000
_MAX_LEVELS = 25
_MAX_ANNOTATED_CLASSES = 10


@use_plot_style()
def plot_performance(runs: Mapping[str, Predictions], cohort_metadata: CohortMetadata) -> Figure:
    """Plot the performance of the first of `runs`. For two classes, the others' curves are drawn too."""
    return _PLOTTERS[cohort_metadata.target.kind](runs, cohort_metadata)


def _plot_several_classes(runs: Mapping[str, Predictions], cohort_metadata: CohortMetadata) -> Figure:
    predictions, classes = next(iter(runs.values())), cohort_metadata.classes
    figure = create_figure(min(3.6, 2.3 + 0.18 * len(classes)), cohort_metadata.simulated)
    confusion_axes, auc_axes = figure.subplots(1, 2)
    _plot_confusion_matrix(confusion_axes, predictions)
    aucs = np.full((len(classes), len(classes)), np.nan)
    for pair, auc in compute_mean_pairwise_aucs(predictions).items():
        aucs[pair] = aucs[pair[::-1]] = auc
    _plot_matrix(auc_axes, 2 * aucs - 1, np.vectorize("{:.2f}".format)(aucs), classes)
    auc_axes.set(title="AUC of each pair")
    return figure


def _plot_number(runs: Mapping[str, Predictions], cohort_metadata: CohortMetadata) -> Figure:
    predictions, name = next(iter(runs.values())), truncate_text(cohort_metadata.label_name, 24)
    predicted, true = predictions.average_repeats(), predictions.labels
    covariates = {
        key: np.array(values, object)
        for key, values in cohort_metadata.covariates.items()
        if key in ("site", "sex") and 1 < len(set(values) - {None}) <= _MAX_LEVELS
    }
    widths = [1, 1, *(0.45 + 0.07 * len(set(values)) for values in covariates.values())]
    figure = create_figure(2.6, cohort_metadata.simulated)
    scatter_axes, residual_axes, *level_axes = figure.subplots(1, len(widths), width_ratios=widths)
    shown, errors = slice(None, None, -(-len(true) // _MAX_POINTS)), predicted - true
    style: dict[str, Any] = {"markersize": 3, "markeredgewidth": 0, "alpha": min(0.8, 12 / len(true[shown]) ** 0.5)}
    scatter_axes.plot(true[shown], predicted[shown], "o", **style)
    scatter_axes.plot(*[[true.min(), true.max()]] * 2, color=GREY, linestyle=":")
    scatter_axes.set(title="Predicted against true", xlabel=name, ylabel=f"predicted {name}")
    residual_axes.plot(true[shown], errors[shown], "o", **style)
    residual_axes.set(title="Residuals", xlabel=name, ylabel="predicted − true")
    for axes, (key, values) in zip(level_axes, covariates.items(), strict=True):
        levels = sorted(set(values[np.isfinite(errors)]) - {None})
        samples = [errors[(values == level) & np.isfinite(errors)] for level in levels]
        axes.boxplot(samples, showfliers=False, widths=0.6, medianprops={"color": COLOURS[0]})
        rotation = 90 if len("".join(levels)) > 14 else 0
        axes.set_xticks(range(1, len(levels) + 1), [truncate_text(level, 12) for level in levels], rotation=rotation)
        axes.set(title=f"By {key}", ylim=residual_axes.get_ylim())
    for axes in (residual_axes, *level_axes):
        axes.axhline(0, color=GREY, linestyle=":")
    return figure


def _plot_two_classes(runs: Mapping[str, Predictions], cohort_metadata: CohortMetadata) -> Figure:
    """Plot ROC and precision-recall curves for all `runs`, and calibration and confusion matrix for the first."""
    # Fixed layout: MLflow stores one figure per configuration, and automatic layout takes longer than drawing.
    legend_columns = 3 if max(map(len, runs)) <= 32 else 2
    legend_height = 0.15 * -(-len(runs) // legend_columns)
    height = 2.2 + legend_height
    figure = create_figure(height, cohort_metadata.simulated, constrained_layout=False)
    margins = {
        "left": 0.065,
        "right": 0.99,
        "wspace": 0.36,
        "top": 1 - 0.33 / height,
        "bottom": (0.48 + legend_height) / height,
    }
    roc, precision, calibration, confusion = figure.subplots(1, 4, gridspec_kw=margins)
    grid = np.linspace(0, 1, 201)
    for index, (name, predictions) in enumerate(zip(abbreviate_labels(list(runs), 58), runs.values(), strict=True)):
        curves = np.mean([_compute_curves(scores, predictions, grid) for scores in predictions.scores], axis=0)
        line_style: dict[str, Any] = {"linewidth": 0.8 if index else 1.6, "zorder": 2 if index else 3}
        roc.plot(np.r_[0, grid], np.r_[0, curves[0]], label=name, **line_style)
        precision.plot(grid, curves[1], **line_style)
    first_predictions = next(iter(runs.values()))
    precision.axhline(first_predictions.labels.mean(), color=GREY, linestyle=":")
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    _plot_calibration(calibration, first_predictions)
    roc.set(title="ROC", xlabel="1 − specificity", ylabel="sensitivity")
    precision.set(title="Precision and recall", xlabel="recall", ylabel="precision")
    calibration.set(title="Calibration", xlabel="predicted probability", ylabel="observed share")
    for axes in (roc, precision, calibration):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=_TICKS, yticks=_TICKS, aspect=1)
    _plot_confusion_matrix(confusion, first_predictions)
    figure.legend(loc="lower center", ncols=legend_columns)
    return figure


def _compute_curves(scores: Floats, predictions: Predictions, grid: Floats) -> tuple[Floats, Floats]:
    """Return the sensitivity at each false positive rate in `grid`, and the precision at each recall in `grid`."""
    # Not scikit-learn's curves: importing it would add a second to every tracked command.
    order = np.argsort(-scores)[: np.isfinite(scores).sum()]
    threshold_indices = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    true_positives = np.cumsum(predictions.labels[order])[threshold_indices]
    recall = true_positives / true_positives[-1]
    precision = true_positives / (threshold_indices + 1)
    false_positive_rate = (threshold_indices + 1 - true_positives) / (len(order) - true_positives[-1])
    sensitivity = np.interp(grid, np.r_[0, false_positive_rate], np.r_[0, recall])
    return sensitivity, precision[np.searchsorted(recall, grid.clip(1e-9))]


def _plot_calibration(axes: Axes, predictions: Predictions) -> None:
    """Plot the calibration curve with the classes weighted equally, as the scores assume."""
    scores, labels = predictions.pool_repeats()
    weights, probabilities = 1 / np.bincount(labels)[labels], expit(scores)
    bins = np.array_split(np.argsort(scores), int(np.clip(predictions.is_scored[0].sum() // 15, 2, 10)))
    points = [[np.average(values[rows], weights=weights[rows]) for values in (probabilities, labels)] for rows in bins]
    axes.plot(*np.transpose(points), marker="o", markersize=3, linewidth=1.6)


def _plot_confusion_matrix(axes: Axes, predictions: Predictions) -> None:
    """Plot the counts, and their fractions of each true class. On the diagonal that is the recall."""
    order, decimals = predictions.target.display_order, 1 if predictions.repeat_count > 1 else 0
    counts = predictions.compute_confusion_matrix()[np.ix_(order, order)]
    fractions = counts / counts.sum(axis=1, keepdims=True)
    texts = np.vectorize(lambda count, fraction: f"{count:,.{decimals}f}\n{fraction:.0%}")(counts, fractions)
    _plot_matrix(axes, fractions, texts, [predictions.target.classes[label] for label in order])
    axes.set(title="Confusion matrix", xlabel="predicted", ylabel="true")


def _plot_matrix(axes: Axes, shades: Floats, texts: Any, classes: list[str]) -> None:
    axes.pcolormesh(shades, cmap="Blues", vmin=0, vmax=1)
    for (row, column), shade in np.ndenumerate(shades):
        if np.isfinite(shade) and len(classes) <= _MAX_ANNOTATED_CLASSES:
            colour = "white" if shade > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, texts[row, column], ha="center", va="center", color=colour)
    ticks, names = np.arange(len(classes)) + 0.5, abbreviate_labels(classes, 14)
    axes.set_xticks(ticks, names, rotation=90 if len(classes) > 4 else 0)
    axes.set_yticks(ticks, names, rotation=90 if len(classes) == 2 else 0, va="center")
    axes.set(aspect=1, ylim=(len(classes), 0))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


_PLOTTERS: dict[str, Callable[[Mapping[str, Predictions], CohortMetadata], Figure]] = {
    "binary": _plot_two_classes,
    "multiclass": _plot_several_classes,
    "regression": _plot_number,
}
