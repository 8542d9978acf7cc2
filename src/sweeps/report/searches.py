"""The report section on searches: which hyperparameters mattered, and the trade-off between objectives."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from sweeps.figures.plots import COLOURS, COLUMN_WIDTH, GREY, create_figure, use_plot_style
from sweeps.report.blocks import Block, FigureBlock, Section, Table, Text
from sweeps.report.context import ReportContext
from sweeps.results.formatting import format_objective, format_settings
from sweeps.stats.metrics import METRICS
from sweeps.store.runs import Run

_OBJECTIVE_NAMES = {name: metric.label for name, metric in METRICS.items()}
_OBJECTIVE_NAMES |= {"parameter_count": "Parameters", "seconds_per_fold": "Seconds per fold"}


def build_searches_section(context: ReportContext) -> Section:
    blocks: list[Block] = []
    searches = [run for run in context.group.runs if run.kind == "search" and run.metrics and not run.superseded]
    for number, run in enumerate(searches, 1):
        name = f"the search {context.format_short_id(run)}"
        rows = [
            [model, key, f"{fraction:.0%}"]
            for model, fractions in run.metrics.get("importances", {}).items()
            for key, fraction in fractions.items()
        ]
        if rows:
            scores = [trial["score"] for trial in run.search["trials"] if trial["score"] is not None]
            caption = (
                f"Which hyperparameters mattered in {name}: their shares of the explained variance of "
                f"{METRICS[run.metric].inline_label} "
                f"(fANOVA), which ranged from {min(scores):.3g} to {max(scores):.3g} over {len(scores)} trials."
            )
            blocks.append(Table(f"importances_{number}", caption, ["Model", "Hyperparameter", "Importance"], rows, 2))
        if "pareto_front" in run.metrics:
            blocks += _build_pareto_blocks(run, name, f"pareto_front_{number}", context.cohort_metadata.simulated)
    return Section("Searches", blocks)


def _build_pareto_blocks(run: Run, name: str, file_name: str, simulated: bool) -> list[Block]:
    front, smallest, objectives = (
        run.metrics["pareto_front"],
        run.metrics["smallest_within_noise"],
        run.search["objectives"],
    )
    rows = [[format_settings(p["settings"]), *(format_objective(key, p[key]) for key in objectives)] for p in front]
    trials = [{run.metric: t["score"], **t["costs"]} for t in run.search["trials"] if t["state"] == "complete"]
    caption = f"The Pareto front of {name}: no other trial is as good in every objective. Scores are not corrected."
    return [
        FigureBlock(file_name, caption, _plot_front(trials, front, smallest, objectives, simulated)),
        Table(file_name, caption, ["Settings", *map(_OBJECTIVE_NAMES.__getitem__, objectives)], rows),
        Text(
            f"The smallest model within noise (one standard error) of the best is "
            f"{format_settings(smallest['settings'])}."
        ),
    ]


@use_plot_style()
def _plot_front(
    trials: Sequence[Mapping[str, Any]],
    front: Sequence[Mapping[str, Any]],
    smallest: Mapping[str, Any],
    objectives: Sequence[str],
    simulated: bool,
) -> Figure:
    figure = create_figure(2.6, simulated, COLUMN_WIDTH)
    axes, (metric, cost) = figure.subplots(), objectives[:2]
    for points, marker, colour, label in [
        (trials, ".", GREY, "trial"),
        (sorted(front, key=lambda point: point[cost]), "o-", COLOURS[0], "Pareto front"),
        ([smallest], "D", COLOURS[1], "smallest within noise"),
    ]:
        x, y = ([point[key] for point in points] for key in (cost, metric))
        axes.plot(x, y, marker, color=colour, label=label, drawstyle="steps-post")
    axes.set(xscale="log", xlabel=_OBJECTIVE_NAMES[cost], ylabel=_OBJECTIVE_NAMES[metric])
    figure.legend(loc="outside lower right", ncols=3)
    return figure
