"""The best runs' curves and metrics, and what each member of a blend adds."""

from typing import Any

from sweeps.figures.performance import plot_performance
from sweeps.report import figures
from sweeps.report.blocks import Block, FigureBlock, Section, Table, make_slug
from sweeps.report.context import ReportContext
from sweeps.results.formatting import format_metric, format_with_interval
from sweeps.results.predictions import load_fold_results
from sweeps.results.verdicts import format_difference
from sweeps.stats.metrics import METRICS

_MAX_BLENDS = 4
_CAPTIONS = {
    "binary": (
        "Held-out predictions, averaged over repeats. Calibration (with the classes weighted alike) and the confusion "
        "matrix are those of {}."
    ),
    "multiclass": "Held-out predictions of {}, averaged over repeats. The diagonal's percentages are the "
    "classes' recalls.",
    "regression": (
        "Held-out predictions of {}, each subject's averaged over repeats. Residuals fall with the label in any "
        "imperfect "
        "model, since it predicts towards the mean."
    ),
}


def build_performance_section(context: ReportContext) -> Section:
    best, plotted_runs = context.lead, context.best_per_model[:6] or [context.lead]
    figure = plot_performance(
        {context.format_run_title(run): context.get_predictions(run) for run in plotted_runs}, context.cohort_metadata
    )
    caption = _CAPTIONS[context.target.kind].format(context.format_run_title(best))
    sources: dict[str, Any] = {
        "Corrected for selection": context.estimate.candidate_count and context.headline_metrics,
        "As scored": best.metrics,
    }
    columns = {name: metrics for name, metrics in sources.items() if metrics}
    rows = [
        [METRICS[metric].label, *(format_with_interval(metrics, metric) for metrics in columns.values())]
        for metric in METRICS
        if metric in best.metrics
    ]
    if "dummy_mae" in best.metrics:
        rows.append(
            ["MAE of guessing the mean", *(format_metric(metrics, "dummy_mae") for metrics in columns.values())]
        )
    blocks: list[Block] = [
        FigureBlock("performance", caption, (figure)),
        Table("metrics", f"All metrics of {context.format_run_title(best)}, with 95% intervals.", ["", *columns], rows),
    ]
    if per_class := best.metrics.get("per_class"):
        rows = [[name, *(f"{value:.3f}" for value in values.values())] for name, values in per_class.items()]
        caption = "Each class, as scored. Its AUC is the mean over its pairs."
        blocks.append(Table("per_class", caption, ["Class", "Recall", "Precision", "AUC"], rows))
    best_by_model = {run.params["model"]: run for run in reversed(plotted_runs)}
    for model, run in reversed(best_by_model.items()):
        results = load_fold_results([fold for fold in run.folds if fold.repeat == 0], context.store)
        if run.kind != "nested search" and (curves := [result.curves for result in results.values() if result.curves]):
            figure = figures.plot_training_curves(curves[:20], context.cohort_metadata.simulated)
            caption = f"Training of {context.format_run_title(run)}: a line for each fold of the first repeat."
            blocks.append(FigureBlock(f"curves_{make_slug(model)}", caption, (figure)))
    return Section("Performance", blocks)


def build_blends_section(context: ReportContext) -> Section:
    blocks: list[Block] = []
    metric = context.group.scoring.default_metric
    for run in [run for run in context.best_per_model if "blend" in run.metrics][:_MAX_BLENDS]:
        title, members = context.format_run_title(run), run.metrics["blend"]
        rows = [[name, f"{entry['weight']:.0%}"] for name, entry in members.items()]
        header, caption = (
            ["Member", "Mean weight"],
            f"What {title} blended. The weights were fitted within each training set.",
        )
        if "fusion" in run.params:
            header = ["Modality", header[1], f"Change in {metric.label}"]
            caption += " The change is from the blend without that modality, with its paired 95% interval."
            for row, entry in zip(rows, members.values(), strict=True):
                row.append(format_difference(entry["added"], entry["interval"], run.metrics, metric.name))
        blocks.append(Table(f"blend_{context.format_short_id(run)}", caption, header, rows))
    return Section("What each part adds", blocks)
