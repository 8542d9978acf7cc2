"""Tests between configurations, and against chance."""

from sweeps.core.errors import format_count
from sweeps.report.blocks import Block, Section, Table
from sweeps.report.context import ReportContext
from sweeps.results.formatting import format_metric
from sweeps.results.verdicts import format_difference
from sweeps.sets import TABLE
from sweeps.stats.comparisons import run_mann_whitney_test
from sweeps.stats.description import format_p_value
from sweeps.stats.metrics import METRICS
from sweeps.store.runs import Run


def build_comparisons_section(context: ReportContext) -> Section:
    blocks: list[Block] = []
    if context.differences:
        rows = [
            [
                context.format_run_title(context.compared_runs[difference.first]),
                context.format_run_title(context.compared_runs[difference.second]),
                format_difference(difference.estimate, difference.interval, context.lead.metrics, context.metric.name),
                format_p_value(difference.p),
                format_p_value(difference.adjusted_p),
            ]
            for difference in context.differences
        ]
        description = (
            "the runs that were named"
            if context.requested_runs
            else "the reported run and the best of each other model and feature type"
        )
        caption = (
            f"Paired differences in {context.metric.inline_label} among {description}, "
            f"with Holm's correction over these {format_count(len(rows), 'pair')}."
        )
        blocks.append(Table("comparisons", caption, ["First", "Second", "Difference", "p", "Holm's p"], rows, 2, 15))
    if tested_runs := [
        (run, test) for run in context.group.scored_runs if (test := run.metrics.get("permutation_test"))
    ]:
        rows = [
            [
                context.format_run_title(run),
                METRICS[name].label,
                *(format_metric(test, name, value=test[key]) for key in (name, "null_mean", "null_95th_percentile")),
                f"{test['permutations']:,}",
                f"{test['p']:.3g}",
            ]
            for run, test in tested_runs
            for name in [test.get("metric", "auc")]
        ]
        header = ["Configuration", "Metric", "First repeat", "Permuted: mean", "Best 5% from", "Permutations", "p"]
        caption = "Tests against chance. Each holds for a configuration that was chosen beforehand."
        blocks.append(Table("permutation_tests", caption, header, rows, 2))
    return Section("Comparisons", blocks + (_build_mann_whitney_table(context) if context.target.classes else []))


def _build_mann_whitney_table(context: ReportContext) -> list[Block]:
    best: dict[tuple[str, str], Run] = {}
    for run in sorted(context.ranked, key=lambda run: -run.metrics["accuracy"]):
        if len(run.features) == 1 and TABLE not in run.features and run.metrics["repeats"] > 1:
            best.setdefault((run.params["model"], run.params["features"]), run)
    runs, names = list(best.values())[:12], [" ".join(key) for key in best][:12]
    if len(runs) < 2 or not any(run.params["model"] in ("sae", "cnn3d") for run in runs):
        return []

    def format_cell(row: Run, column: Run) -> str:
        p, direction = run_mann_whitney_test(context.get_predictions(row), context.get_predictions(column))
        return format_p_value(p) + {1: " ←", 0: "", -1: " ↑"}[direction]

    rows = [
        [names[i], *(format_cell(row, other) if j > i else "" for j, other in enumerate(runs) if j)]
        for i, row in enumerate(runs[:-1])
    ]
    caption = (
        "As in Table 6 of Vyškovský et al. (2022): Mann-Whitney tests on the repeats' accuracies, for the most "
        "accurate "
        "configuration of each model and single map. Arrows point to the better. "
        "It treats repeats on the same subjects "
        "as independent, so its p-values are too small; rely on the paired differences."
    )
    return [Table("paper_mann_whitney", caption, ["", *names[1:]], rows)]
