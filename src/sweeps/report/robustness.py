"""The report sections on whether the result holds: transfer, subgroups and sensitivity analyses."""

from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.core.errors import join_with_and
from sweeps.core.targets import Target
from sweeps.report import figures
from sweeps.report.blocks import Block, FigureBlock, Section, Table, Text
from sweeps.report.context import ReportContext
from sweeps.results.formatting import format_metric, format_param, format_with_interval, tabulate_levels
from sweeps.results.verdicts import describe_balance, describe_transfer, format_difference
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.metrics import COVARIATE_BALANCED, METRICS
from sweeps.stats.summary import summarise_subgroups
from sweeps.store.runs import Run

_SUBGROUP_NOUNS = {"age": "age band", "date": "period"}
_SCHEME_NAMES = {"sites": "sites left out", "temporal": "forward in time"}
_UNNAMED_KEYS = (
    "data.table",
    "data.images",
    "data.drop",
    "data.where",
    "data.id",
    "data.site",
    "data.date",
    "search.space",
)


def build_robustness_section(context: ReportContext) -> Section:
    blocks: list[Block] = []
    if balanced := context.headline_metrics.get(COVARIATE_BALANCED):
        size = balanced["effective_sample_size"]
        blocks.append(
            Text(
                f"{describe_balance(context.headline_metrics, context.group.scoring)} The effective sample size is "
                f"{size:,.0f}."
            )
        )
    for column, check in context.group.find_transfer_checks(context.selected).items():
        blocks.append(Text(describe_transfer({column: check})))
        if check["score"] is not None:
            metric = METRICS[check["metric"]]
            rows = [
                [name, format_metric({metric.name: score}, metric.name)]
                for name, score in check["group_scores"].items()
            ]
            change = format_difference(
                check["score"] - check["reference_score"],
                check["difference_interval"],
                {metric.name: check["score"]},
                metric.name,
            )
            caption = (
                f'The linear model on each part of "{column}", trained on the others. Against ordinary folds, the '
                f"{metric.label} changes by {change}. Parts that are too small or hold one class are pooled."
            )
            blocks.append(
                Table(f"transfer_{check['role']}", caption, ["Left out", metric.label], rows, visible_row_count=6)
            )
    subgroups = summarise_subgroups(context.get_predictions(context.lead), context.cohort_metadata.covariates)
    title = context.format_run_title(context.lead)
    return Section(
        "Does it hold?",
        blocks + build_subgroup_tables(subgroups, context.target, context.group.main_names, "by", title),
    )


def build_subgroup_tables(
    subgroups: Mapping[str, Any], target: Target, names: Sequence[str], prefix: str, title: str
) -> list[Block]:
    blocks: list[Block] = []
    for role, levels in subgroups.items():
        noun = _SUBGROUP_NOUNS.get(role, role)
        header, *rows = tabulate_levels(
            levels, target, [n for n in names if any(n in m for m in levels.values())], noun.capitalize()
        )
        blocks.append(Table(f"{prefix}_{role}", f"{title}, within each {noun}, with 95% intervals.", header, rows))
    return blocks


def build_sensitivity_section(context: ReportContext) -> Section:
    """Return one forest plot of the reported run and all sensitivity analyses, except a learning curve's points."""
    metric, lead = context.group.scoring.default_metric, context.lead
    curve_ids = {run.id for curve in context.learning_curves for _, run in curve.points[:-1]}
    groups = [(group, run) for group in (context.group, *context.others) for run in group.sensitivity_runs]
    groups = [
        (g, run) for g, run in groups if run.id not in {*curve_ids, context.selected.id} and metric.name in run.metrics
    ]
    if not groups:
        return Section("Sensitivity analyses", [])
    entries = [(f"Reported: {context.format_run_title(lead)}", context.headline_metrics, "")]
    for group, run in groups:
        change = ""
        if group is context.group and (predictions := group.predictions.get(group.resolve_search(run).id)):
            [difference] = compare_configurations([predictions, context.get_predictions(lead)], [(0, 1)], metric)
            change = format_difference(difference.estimate, difference.interval, run.metrics, metric.name)
        differences = [] if group in context.study_groups else group.list_differences(context.group)
        entries.append(
            (", ".join([*_name_changes(run, lead), *differences]) or "the same settings", run.metrics, change)
        )
    if (baseline := context.group.covariates_only) and "intervals" in baseline:
        entries.append((f"{join_with_and(baseline['covariates'])} alone", baseline, ""))
    chance = context.group.scoring.get_chance(lead.metrics)
    points = [(name, metrics[metric.name], metrics["intervals"][metric.name]) for name, metrics, _ in entries]
    rows = [[name, format_with_interval(metrics, metric.name), change or "–"] for name, metrics, change in entries]
    caption = "Sensitivity analyses, each named by what it changes. They do not compete with the reported analysis."
    return Section(
        "Sensitivity analyses",
        [
            FigureBlock(
                "sensitivity", caption, figures.plot_forest(points, metric, chance, context.cohort_metadata.simulated)
            ),
            Table(
                "sensitivity",
                "Sensitivity analyses, with 95% intervals. A paired change needs the same folds.",
                ["Analysis", metric.label, "Paired change"],
                rows,
            ),
        ],
    )


def _name_changes(run: Run, lead: Run) -> list[str]:
    """Return the settings in which `run` differs from `lead`, less those that follow from another model or scheme."""
    keys = [
        key
        for key in lead.params | run.params
        if run.params.get(key) != lead.params.get(key) and key not in _UNNAMED_KEYS
    ]
    keys = [key for key in keys if "." not in key or key.partition(".")[0] not in keys]
    if "model" in keys and "pool" in keys and "pool" not in run.settings["typed"]:
        keys.remove("pool")
    return [
        _SCHEME_NAMES[run.params[key]]
        if key == "cv" and run.params[key] in _SCHEME_NAMES
        else f"{key}={format_param(run, key)}"
        if key in run.params
        else f"without {key}"
        for key in keys
    ]
