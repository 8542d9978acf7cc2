"""The figures that only the report uses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from sweeps.core.errors import join_with_and
from sweeps.figures.plots import (
    COLOURS,
    GREY,
    abbreviate_labels,
    create_figure,
    measure_rows,
    use_plot_style,
    wrap_labels,
)
from sweeps.results.groups import Group
from sweeps.sets import Floats
from sweeps.stats.metrics import METRICS, Metric
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.runs import Run

_MAX_TICKS = 8
_TITLES = {
    "pool": "Pool",
    "depth": "Depth",
    "first_width": "First width",
    "last_width": "Last width",
    "features": "Features",
}


@use_plot_style()
def plot_ranking(runs: Sequence[Run], names: Sequence[str], group: Group) -> Figure:
    """Plot each run's score and interval, with reference lines for chance and the covariates-only baseline."""
    metric, baseline, simulated = group.metric, group.covariates_only, group.cohort_metadata.simulated
    figure = create_figure(0.9 + measure_rows(labels := wrap_labels(names, 48)), simulated)
    axes, models = figure.subplots(), list(dict.fromkeys(run.params["model"] for run in runs))
    for index, run in enumerate(runs):
        colour = COLOURS[models.index(run.params["model"]) % len(COLOURS)]
        if metric.name not in run.metrics:
            continue
        axes.plot(run.metrics["intervals"][metric.name], [index, index], color=colour, linewidth=1.4)
        axes.plot(run.metrics[metric.name], index, "o", color=colour, markersize=5)
    if metric == group.scoring.default_metric:
        chance = group.scoring.get_chance(runs[0].metrics)
        axes.axvline(chance, color=GREY, linestyle=":", label="chance")
        if baseline and metric.sign * (baseline[metric.name] - chance) > 0:
            label = f"{join_with_and(baseline['covariates'])} alone"
            axes.axvline(baseline[metric.name], color=GREY, linestyle="--", label=label)
        figure.legend(loc="outside lower right", ncols=2)
    if metric.name == "auc":
        axes.set_xlim(min(0.4, axes.get_xlim()[0]), 1)
    axes.set_yticks(range(len(runs)), labels)
    axes.set(ylim=(len(runs) - 0.4, -0.6), xlabel=f"{metric.label}, with its 95% interval")
    return figure


@use_plot_style()
def plot_trends(
    runs: Sequence[Run],
    numeric_params: Sequence[Mapping[str, Any]],
    keys: Sequence[str],
    metric: Metric,
    simulated: bool,
) -> Figure:
    """Plot each run's `metric` and interval against each of `keys`. A line joins a model's means at repeated values."""
    figure = create_figure(2.5, simulated)
    models = list(
        dict.fromkeys(
            run.params["model"] for run, params in zip(runs, numeric_params, strict=True) if set(keys) & set(params)
        )
    )
    for axes, key in zip(figure.subplots(1, len(keys), sharey=True, squeeze=False)[0], keys, strict=True):
        levels = sorted(
            {params[key] for params in numeric_params if key in params},
            key=lambda level: (isinstance(level, str), level),
        )
        is_categorical = len(levels) <= 6 or isinstance(levels[-1], str)
        for index, model in enumerate(models):
            points = [
                (params[key], run)
                for run, params in zip(runs, numeric_params, strict=True)
                if key in params and run.params["model"] == model
            ]
            x = np.array(
                [
                    levels.index(level) + 0.07 * (index - (len(models) - 1) / 2) if is_categorical else level
                    for level, _ in points
                ]
            )
            y, colour = np.array([run.metrics[metric.name] for _, run in points]), COLOURS[index % len(COLOURS)]
            bounds = np.array([run.metrics["intervals"][metric.name] for _, run in points]).reshape(-1, 2)
            is_stopped = np.array([run.status != "finished" for _, run in points], bool)
            axes.vlines(x, *bounds.T, color=colour, alpha=max(0.12, min(0.5, 4 / (1 + len(x)))), linewidth=0.7)
            for mask, fill, label in [(~is_stopped, colour, model), (is_stopped, "white", f"{model}, stopped early")]:
                if mask.any():
                    axes.plot(
                        x[mask],
                        y[mask],
                        "o",
                        color=colour,
                        markerfacecolor=fill,
                        markersize=3,
                        markeredgewidth=0.7,
                        label=label,
                    )
            x, y = x[~is_stopped], y[~is_stopped]
            if 1 < len(set(x)) <= len(x) / 1.5 and key != "features":
                axes.plot(np.unique(x), [y[x == level].mean() for level in np.unique(x)], color=colour)
        if is_categorical:
            ticks = np.unique(np.linspace(0, len(levels) - 1, min(len(levels), _MAX_TICKS)).round().astype(int))
            labels = abbreviate_labels([str(levels[tick]) for tick in ticks], 16)
            label_style: dict[str, Any] = {"rotation": 35, "ha": "right"} if len("".join(labels)) > 18 else {}
            axes.set_xticks(ticks, labels, **label_style)
            axes.set_xlim(-0.5, len(levels) - 0.5)
        elif levels[0] > 0 and levels[-1] >= 20 * levels[0]:
            axes.set_xscale("log")
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.set(title=_TITLES.get(key, key.removeprefix("model.")), ylabel=metric.label if key == keys[0] else "")
    handles = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=5)
    return figure


@use_plot_style()
def plot_splits(lines: Mapping[str, Sequence[tuple[float, Run]]], names: Sequence[str], simulated: bool) -> Figure:
    """Plot the metrics `names` against training size, with one line per configuration."""
    figure = create_figure(2.7, simulated)
    for axes, metric in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for index, (name, points) in enumerate(zip(wrap_labels(list(lines), 38), lines.values(), strict=True)):
            sizes = np.array([size for size, _ in points]) * (1 + 0.008 * (index - (len(lines) - 1) / 2))
            scores = np.array([run.metrics[metric] for _, run in points])
            error_bars = np.abs(np.array([run.metrics["intervals"][metric] for _, run in points]).T - scores)
            axes.errorbar(
                sizes,
                scores,
                error_bars,
                marker="o",
                markersize=4,
                elinewidth=0.8,
                label=name if metric == names[0] else None,
            )
        axes.set(title=METRICS[metric].label, xlabel="training subjects")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@use_plot_style()
def plot_training_curves(folds: Sequence[Mapping[str, Floats]], simulated: bool) -> Figure:
    """Plot one line per fold. The training and validation curves of a quantity share a panel."""
    panels: dict[str, list[str]] = {}
    for name in folds[0]:
        panels.setdefault(name.removeprefix("train_").removeprefix("validation_"), []).append(name)
    column_count = min(4, len(panels))
    figure = create_figure(2 * -(-len(panels) // column_count), simulated)
    for panel_number, (panel, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(-(-len(panels) // column_count), column_count, panel_number)
        for name, colour in zip(names, COLOURS, strict=False):
            for index, curve in enumerate(fold[name] for fold in folds if name in fold):
                label = None if index else name.partition("_")[0]
                axes.plot(curve, color=colour, alpha=max(0.4, 1 / len(folds)), linewidth=1, label=label)
        axes.set(
            title="MAE, in SD of the label" if panel == "mae" else panel.replace("_", " ").capitalize(), xlabel="epoch"
        )
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if names[1:]:
            axes.legend()
    return figure


@use_plot_style()
def plot_table_overview(cohort_metadata: CohortMetadata) -> Figure:
    """Plot the label's distribution and the correlation heat map."""
    classes, order = cohort_metadata.classes, cohort_metadata.target.display_order
    label_name = f"not {classes[0]}" if classes[2:] else classes[1] if classes else cohort_metadata.label_name
    names = abbreviate_labels([label_name, *cohort_metadata.correlations["names"]], 30)
    figure = create_figure(1.9 + 0.15 * len(names), cohort_metadata.simulated)
    balance_axes, heatmap_axes = figure.subplots(1, 2, width_ratios=(1, 3.2))
    if classes:
        bars = balance_axes.bar(
            range(len(order)), np.bincount(cohort_metadata.labels)[order], color=np.take(COLOURS, order, mode="wrap")
        )
        balance_axes.bar_label(bars, fmt="{:,.0f}")
        ticks = abbreviate_labels([classes[label] for label in order], 14)
        balance_axes.set_xticks(range(len(order)), ticks, rotation=90 if len("".join(ticks)) > 16 else 0)
    else:
        balance_axes.hist(cohort_metadata.labels, 20)
    balance_axes.margins(y=0.12)
    balance_axes.set(title="Class balance" if classes else names[0], ylabel="subjects", box_aspect=1.3, anchor="N")
    mesh = heatmap_axes.pcolormesh(cohort_metadata.correlations["matrix"], cmap="RdBu_r", vmin=-1, vmax=1)
    heatmap_axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=50, ha="right", rotation_mode="anchor", size=6)
    heatmap_axes.set_yticks(np.arange(len(names)) + 0.5, names, size=6)
    heatmap_axes.set(title="Correlations", ylim=(len(names), 0))
    heatmap_axes.spines[:].set_visible(False)
    figure.colorbar(mesh, shrink=0.6, label="Pearson's r")
    return figure


@use_plot_style()
def plot_importances(names: Sequence[str], folds: Floats, has_direction: Sequence[bool], simulated: bool) -> Figure:
    """Plot each column's mean and per-fold relevance. `folds` has the shape (folds, columns)."""
    figure = create_figure(0.7 + measure_rows(labels := wrap_labels(names, 60, 2)), simulated)
    axes, means = figure.subplots(), folds.mean(axis=0)
    colours = [COLOURS[int(mean > 0)] if signed else GREY for mean, signed in zip(means, has_direction, strict=True)]
    axes.barh(range(len(names)), means, color=colours, alpha=0.75)
    axes.plot(folds.T, range(len(names)), "|", color="#333", markersize=4, markeredgewidth=0.6, alpha=0.6)
    axes.set_yticks(range(len(names)), labels)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel="relevance: the mean, and each fold's")
    return figure


@use_plot_style()
def plot_forest(
    rows: Sequence[tuple[str, float, Sequence[float]]], metric: Metric, chance: float | None, simulated: bool
) -> Figure:
    """Plot each of `rows`, a name with its estimate and interval, beside a line at the first one's estimate."""
    names, estimates, intervals = zip(*rows, strict=True)
    figure = create_figure(0.9 + measure_rows(labels := wrap_labels(names, 52)), simulated)
    axes, colours = figure.subplots(), [COLOURS[1], *[COLOURS[0]] * (len(rows) - 1)]
    axes.axvline(estimates[0], color=COLOURS[1], linewidth=0.6, alpha=0.6)
    axes.hlines(range(len(rows)), *np.transpose(intervals), color=colours)
    axes.scatter(estimates, range(len(rows)), 16, colours, marker="s", zorder=3)
    if chance is not None:
        axes.axvline(chance, color=GREY, linestyle=":", label="chance")
        figure.legend(loc="outside lower right")
    axes.set_yticks(range(len(rows)), labels)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{metric.label}, with its 95% interval")
    return figure
