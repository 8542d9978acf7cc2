"""The report sections on using the score: calibration, decision curves, predictive values, and external validation."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit, softmax

from sweeps.bundle.calibration import fit_calibration
from sweeps.core.errors import format_count, join_with_and
from sweeps.figures.performance import plot_performance
from sweeps.figures.plots import COLOURS, COLUMN_WIDTH, GREY, abbreviate_labels, create_figure, use_plot_style
from sweeps.report.blocks import Block, FigureBlock, Section, Table, Text
from sweeps.report.context import ReportContext
from sweeps.report.robustness import build_subgroup_tables
from sweeps.results.formatting import format_with_interval
from sweeps.sets import Floats, Ints
from sweeps.stats.decisions import apply_threshold, choose_threshold, compute_net_benefit, compute_predictive_values
from sweeps.stats.intervals import compute_wilson_interval
from sweeps.stats.metrics import METRICS
from sweeps.stats.predictions import Predictions
from sweeps.stats.summary import summarise_predictions
from sweeps.store.runs import Run
from sweeps.store.validations import Validation

_OPERATING_POINT = 0.9
_SUBJECTS_PER_BIN = 20
_DECISION_HEADER = ["Threshold", "Sensitivity", "Specificity", "PPV", "NPV"]


def build_decisions_section(context: ReportContext) -> Section:
    if not context.target.classes:
        return Section("From score to decision", [])
    predictions = replace(context.get_predictions(context.lead), covariates=None)
    scores, labels = predictions.pool_repeats()
    logits, prevalence = (
        fit_calibration(predictions).compute_logits(scores),
        _get_prevalence(context, predictions.labels),
    )
    caption = (
        f"Calibration of {context.format_run_title(context.lead)} with the classes weighted alike, after the rescaling "
        "that an exported model gets. That is fitted on these same held-out scores."
    )
    blocks: list[Block] = [
        _build_decision_figure("decisions", caption, logits, labels, predictions.repeat_count, prevalence, context)
    ]
    if context.target.kind == "binary":
        rows = [["default", *_format_decision(context.headline_metrics, prevalence)]]
        for name in ("sensitivity", "specificity"):
            shifted = apply_threshold(predictions, choose_threshold(predictions, name, _OPERATING_POINT))
            rows.append([f"{name}:{_OPERATING_POINT}", *_format_decision(summarise_predictions(shifted), prevalence)])
        caption = (
            f"Predictive values at a prevalence of {prevalence:.1%}, with intervals from those of sensitivity and "
            "specificity. Thresholds other than the default are chosen on these held-out scores, uncorrected."
        )
        blocks.append(Table("predictive_values", caption, _DECISION_HEADER, rows))
    return Section("From score to decision", blocks)


def build_external_section(context: ReportContext) -> Section:
    numbered = enumerate(context.validations, 1)
    blocks = [
        block for number, entry in numbered for block in _build_validation_blocks(*entry, f"external_{number}", context)
    ]
    return Section("External validation", blocks)


def _build_validation_blocks(run: Run, validation: Validation, name: str, context: ReportContext) -> list[Block]:
    metrics, target, labels = validation.metrics, context.target, np.array(validation.labels)
    title, internal = f"{context.format_run_title(run)} on {validation.name}", validation.internal_metrics
    text = (
        f"{title}: {format_count(len(labels), 'subject')} ({target.describe_labels(labels)}), none of them in training."
    )
    if counts := [f"{count:,} ({reason})" for reason, count in validation.set_aside.items()]:
        text += f" Other rows of that table were set aside: {join_with_and(counts)}."
    if count := metrics["left_out_as_in_training"]:
        text += f" {format_count(count, 'other')} had been, and were left out."
    if calibration := metrics.get("calibration"):
        text += (
            f" The calibration slope is {calibration['slope']:.2f} (ideally 1), and the intercept "
            f"{calibration['intercept']:.2f} (ideally 0)."
        )
    if "interval_coverage" in metrics:
        text += f" The 90% prediction intervals held {metrics['interval_coverage']:.0%} of the labels."
    rows = [
        [metric.label, format_with_interval(metrics, key), format_with_interval(internal, key)]
        for key, metric in METRICS.items()
        if key in metrics
    ]
    caption = f"{title}, with 95% intervals."
    if validation.threshold:
        caption += f" Both columns use the threshold {validation.threshold}, chosen on the cross-validated scores."
    blocks: list[Block] = [
        Text(text),
        Table(name, caption, ["", "External", "Cross-validated"], rows),
    ]
    if target.classes:
        prevalence, caption = (
            context.prevalence or validation.stated_prevalence or _get_prevalence(context, labels),
            f"Calibration of {title}, with the classes weighted alike.",
        )
        blocks.append(
            _build_decision_figure(name, caption, np.array(validation.logits), labels, 1, prevalence, context)
        )
        if target.kind == "binary":
            rows = [[validation.threshold or "default", *_format_decision(metrics, prevalence)]]
            blocks.append(
                Table(
                    f"{name}_predictive_values",
                    f"{title}, at a prevalence of {prevalence:.1%}.",
                    _DECISION_HEADER,
                    rows,
                )
            )
    else:
        predictions = Predictions(
            np.array([validation.scores]),
            np.zeros((1, len(labels)), int),
            labels,
            np.array(validation.group_ids),
            None,
            target,
        )
        figure = plot_performance(
            {title: predictions}, replace(context.cohort_metadata, covariates=validation.covariates)
        )
        blocks.append(FigureBlock(name, f"Calibration and errors of {title}.", figure))
    return blocks + build_subgroup_tables(metrics["subgroups"], target, context.group.main_names, f"{name}_by", title)


def _get_prevalence(context: ReportContext, labels: Ints) -> float:
    return context.prevalence or float(np.mean(labels == 1))


def _format_decision(metrics: dict[str, Any], prevalence: float) -> list[str]:
    values = compute_predictive_values(metrics, prevalence)
    cells = [format_with_interval(metrics, name) for name in ("sensitivity", "specificity")]
    return cells + [
        "{:.3f} ({:.2f}–{:.2f})".format(values[name], *values["intervals"][name]) for name in ("ppv", "npv")
    ]


def _build_decision_figure(
    name: str, caption: str, logits: Floats, labels: Ints, repeat_count: int, prevalence: float, context: ReportContext
) -> FigureBlock:
    if logits.ndim == 1:
        caption += (
            f" The decision curve is for a prevalence of {prevalence:.1%}: the score helps where it lies above both "
            "other lines."
        )
    return FigureBlock(name, caption, _plot_decisions(logits, labels, repeat_count, prevalence, context))


@use_plot_style()
def _plot_decisions(
    logits: Floats, labels: Ints, repeat_count: int, prevalence: float, context: ReportContext
) -> Figure:
    simulated, weights = context.cohort_metadata.simulated, 1 / np.bincount(labels)[labels]
    if logits.ndim == 1:
        calibration_axes, benefit_axes = (figure := create_figure(2.7, simulated)).subplots(1, 2)
        _plot_calibration(calibration_axes, expit(logits), labels == 1, weights, repeat_count, None)
        risks = np.linspace(0.002, min(0.95, 5 * prevalence), 200)
        for values, label, colour, style in [
            (compute_net_benefit(logits, labels, prevalence, risks), "act on the score", COLOURS[0], "-"),
            (prevalence - (1 - prevalence) * risks / (1 - risks), "act on everyone", GREY, "--"),
            (0 * risks, "act on no one", GREY, ":"),
        ]:
            benefit_axes.plot(risks, values, style, color=colour, label=label)
        benefit_axes.set(
            title="Decision curve",
            xlabel="risk from which to act",
            ylabel="net benefit",
            ylim=(-0.2 * prevalence, 1.05 * prevalence),
        )
        benefit_axes.legend()
    else:
        calibration_axes = (figure := create_figure(3.2, simulated, COLUMN_WIDTH)).subplots()
        names = abbreviate_labels(context.target.classes, 20)
        for index, (name, probabilities) in enumerate(zip(names, softmax(logits, axis=1).T, strict=True)):
            _plot_calibration(calibration_axes, probabilities, labels == index, weights, repeat_count, name)
        calibration_axes.legend()
    calibration_axes.plot([0, 1], [0, 1], ":", color=GREY)
    calibration_axes.set(
        title="Calibration", xlabel="predicted probability", ylabel="observed share, with its 95% interval"
    )
    return figure


def _plot_calibration(
    axes: Axes, probabilities: Floats, is_case: Any, weights: Floats, repeat_count: int, label: str | None
) -> None:
    bins = np.array_split(
        np.argsort(probabilities), int(np.clip(len(weights) / repeat_count // _SUBJECTS_PER_BIN, 2, 10))
    )
    predicted, observed = (
        np.array([np.average(values[rows], weights=weights[rows]) for rows in bins])
        for values in (probabilities, is_case)
    )
    bounds = np.array(
        [compute_wilson_interval(share, len(rows) // repeat_count) for share, rows in zip(observed, bins, strict=True)]
    )
    axes.errorbar(
        predicted, observed, np.abs(bounds.T - observed), marker="o", markersize=3, elinewidth=0.6, label=label
    )
