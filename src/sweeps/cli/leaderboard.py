"""Prints a group's runs, ranked, and the estimate that is corrected for selecting the best."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rich.text import Text

from sweeps.api.console import MAX_TABLE_WIDTH, console, create_table, print_message, print_rows
from sweeps.core.errors import format_count, format_list
from sweeps.results.formatting import (
    count_trials,
    describe_covariates_baseline,
    find_distinguishing_keys,
    format_importances,
    format_metric,
    format_named_title,
    format_objective,
    format_permutation_test,
    format_score,
    format_settings,
    format_title,
    format_with_interval,
    is_explained_by_covariates,
    tabulate_choices,
    tabulate_levels,
)
from sweeps.results.groups import Group, describe_hidden_runs
from sweeps.results.learning_curves import find_learning_curves
from sweeps.results.verdicts import (
    describe_adjustment,
    describe_balance,
    describe_blend,
    describe_role,
    describe_transfer,
    list_transfer_commands,
)
from sweeps.stats.metrics import METRICS, Metric
from sweeps.store.runs import Run

_MAX_LISTED_GROUPS = 3
_SHORT_LABELS = {
    "balanced_accuracy": "bal. acc.",
    "sensitivity": "sens.",
    "specificity": "spec.",
    "covariate_balanced_auc": "cov. bal.",
}


def show_group(
    group: Group, format_id: Callable[[Run], str], requested_ids: Collection[str], top_count: int = 10
) -> None:
    """Print the leaderboard of `group`: its best `top_count` runs, and those with `requested_ids`."""
    print_message(f"\n{group.title}: {group}", "bold")
    keys, ranked = find_distinguishing_keys([run for run in group.runs if run.kind != "search"]), group.ranked_runs
    rows = [(str(rank), run) for rank, run in enumerate(ranked, 1) if rank <= top_count or run.id in requested_ids]
    hidden_count = len(ranked) - len(rows)
    rows += [("–", run) for run in group.sensitivity_runs]
    balanced_names = [name for name in [group.scoring.balanced_name] if any(name in run.metrics for _, run in rows)]
    names = list(dict.fromkeys([group.main_names[0], *balanced_names, *group.main_names]))
    first_label, *labels = (_SHORT_LABELS.get(name, METRICS[name].inline_label) for name in names)
    table = create_table("#", "run", "configuration", "reps", f"{first_label} (95%)", *labels, numeric_from=3)
    for rank, run in rows:
        annotations = [
            annotation
            for annotation, applies in [
                (run.status, run.status != "finished"),
                (run.role, run.role != "exploratory"),
                ("one class!", run.metrics.get("one_class")),
            ]
            if applies
        ]
        title = f"{run.experiment}: " if group.experiments[1:] else ""
        title += format_named_title(run, keys) + "".join(f" ({annotation})" for annotation in annotations)
        scores = [format_metric(run.metrics, name) if name in run.metrics else "–" for name in names[1:]]
        table.add_row(
            rank,
            format_id(run),
            Text(title),
            str(run.metrics["repeats"]),
            format_with_interval(run.metrics, names[0]),
            *scores,
        )
    if rows:
        console.print(table, width=MAX_TABLE_WIDTH)
    if hidden_count:
        print_message(f"…and {hidden_count:,} more, which `sweeps runs` lists.")
    if group.hidden_candidates:
        print_message(describe_hidden_runs(group.hidden_candidates))
    for run in (run for run in group.runs if run.id in requested_ids):
        for note in run.notes:
            print_message(f"{format_id(run)}  Note: {note}")
        if run.superseded or run.status not in ("finished", "pruned"):
            state = "superseded" if run.superseded else run.status
            print_message(
                f"{format_id(run)}  {format_title(run, keys)}: {state}{f' ({run.error})' if run.error else ''}"
            )
        if "search" in run.kind and run.metrics and not run.superseded:
            _show_search(run, group, format_id)
    metrics = group.lead_run.metrics if group.scored_runs else {}
    for noun in (noun for noun in ("site", "period") if f"{noun}s" in metrics):
        heading = f"By {noun}:"
        if pooled_auc := metrics.get("pooled_auc"):
            heading = f"The AUC above is the mean within {noun}s; pooled, it is {pooled_auc:.3f}. {heading}"
        print_message(f"\n{format_title(group.lead_run, keys)}. {heading}")
        print_rows(tabulate_levels(metrics[f"{noun}s"], group.cohort_metadata.target, group.main_names[:3], noun))
    if ranked:
        _show_group_notes(group, format_id)


def show_excluded_runs(selected: Group, other_groups: Sequence[Group], format_id: Callable[[Run], str]) -> None:
    """Print notes on the unfinished runs of `selected`, and on the `other_groups` that a command ignores."""
    if unfinished := selected.describe_unfinished_runs():
        print_message(f"Note: {unfinished}", "yellow")
    other_groups = [group for group in other_groups if group.ranked_runs]
    for group in other_groups[:_MAX_LISTED_GROUPS]:
        print_message(
            f"Note: not comparable, and so not considered: {format_count(len(group.ranked_runs), 'run')} "
            f"({format_list(group.list_differences(selected))}). "
            f"To take those, use run={format_id(group.ranked_runs[0])}",
            "yellow",
        )
    if unlisted_count := len(other_groups[_MAX_LISTED_GROUPS:]):
        print_message(f"Note: `sweeps runs name=NAME` lists {format_count(unlisted_count, 'more group')}.", "yellow")


def show_learning_curves(group: Group, groups: Sequence[Group]) -> None:
    """Print the learning curves that `group` ends, with their other points from `groups`."""
    for curve in find_learning_curves(group, groups)[:_MAX_LISTED_GROUPS]:
        print_message(f"\nLearning curve of {format_title(curve.points[-1][1])}:", "bold")
        rows = [
            [f"{point_group.train_fraction:g}", f"{size:,}", format_with_interval(run.metrics, group.metric.name)]
            for size, (point_group, run) in zip(curve.training_sizes, curve.points, strict=True)
        ]
        print_rows([["cv.train_fraction", "training subjects", f"{group.metric.inline_label} (95%)"], *rows])
        print_message(curve.describe_trend())


def _format_estimate(metrics: Mapping[str, Any], metric: Metric, group: Group, raw_scope: str = "") -> str:
    scores = ", ".join(format_score(metrics, METRICS[name]) for name in group.scoring.list_main_names(metric)[:2])
    return f"{scores}. Raw best {metric.inline_label}{raw_scope}: {format_metric(metrics['best_seen'], metric.name)}."


def _show_search(run: Run, group: Group, format_id: Callable[[Run], str]) -> None:
    metrics, trial_count = run.metrics, count_trials(run)
    if run.kind == "search":
        state_counts = Counter(trial["state"] for trial in run.search["trials"])
        state_summary = format_list(f"{count} {state}" for state, count in state_counts.items())
        print_message(f"\nSearch {format_id(run)}, {format_count(trial_count, 'trial')} ({state_summary}).")
        if repeated_count := trial_count - len({trial["run"] for trial in run.search["trials"]}):
            print_message(f"{format_count(repeated_count, 'trial')} drew an earlier one's settings, and share its run.")
        print_message(f"Winner: {format_settings(metrics['winner'])}")
        is_exact = run.params["search.sampler"] == "random" and metrics["shared_repeats"] == metrics["repeats"]
        qualifier = "" if is_exact else ", approximately"
        print_message(
            f"Corrected for the search{qualifier}: {_format_estimate(metrics, METRICS[run.metric], group)}",
            "bold",
        )
        for model, fractions in metrics.get("importances", {}).items():
            print_message(f"Hyperparameter importance, {model}: {format_importances(fractions)}.")
        if "pareto_front" in metrics:
            _show_pareto_front(run, {trial.id: format_id(trial) for trial in group.runs})
        return
    print_message(
        f"\nNested search {format_id(run)}, {format_count(trial_count, 'trial')} in each outer fold. "
        "The first repeat's folds chose:"
    )
    print_rows([row[1:] for row in tabulate_choices([choice for choice in metrics["choices"] if not choice["repeat"]])])
    print_message(
        f"Nested estimate: {_format_estimate(metrics, METRICS[run.metric], group, ', on inner folds')}",
        "bold",
    )


def _show_pareto_front(run: Run, short_ids: Mapping[str, str]) -> None:
    objectives, smallest = run.search["objectives"], run.metrics["smallest_within_noise"]
    print_message("\nPareto front:", "bold")
    table = create_table("run", "settings", *objectives, numeric_from=2)
    for point in run.metrics["pareto_front"]:
        values = (format_objective(name, point[name]) for name in objectives)
        table.add_row(short_ids.get(point["run"], "–"), Text(format_settings(point["settings"])), *values)
    console.print(table, width=MAX_TABLE_WIDTH)
    print_message(f"Smallest within noise (one standard error) of the best: {format_settings(smallest['settings'])}")


def _show_group_notes(group: Group, format_id: Callable[[Run], str]) -> None:
    searches = [run for run in group.runs if run.kind == "search" and run.metrics and not run.superseded]
    estimate, lead = group.estimate, group.lead_run
    lead_estimate = group.estimate_run(lead)
    if len(group.ranked_runs) + len(group.unlisted_candidates) > 1 and (
        missing_folds_message := group.describe_missing_folds()
    ):
        print_message(missing_folds_message, "yellow")
    if estimate and not any(
        (run.metrics["candidates"], run.metric) == (estimate["candidates"], group.metric.name) for run in searches
    ):
        qualifier = ", approximately" if group.is_correction_approximate else ""
        print_message(
            f"\nThe best of {estimate['candidates']}, corrected for being picked{qualifier}: "
            f"{_format_estimate(estimate, group.metric, group)}",
            "bold",
        )
    if group.primary_run:
        score = format_score(lead_estimate.metrics, group.metric)
        print_message(
            f"\nThe primary analysis, {format_title(lead)}: {score}. {describe_role(lead, lead_estimate)}", "bold"
        )
    if group.removed:
        print_message(
            f"The correction leaves out {format_count(group.removed, 'removed run')}, "
            "so the best looks better than it is.",
            "yellow",
        )
    for sentence in filter(None, (describe_blend(group.resolve_search(lead)), describe_adjustment(group, lead))):
        print_message(sentence)
    for run in group.scored_runs:
        if test := run.metrics.get("permutation_test"):
            print_message(f"{format_id(run)} against chance: {format_permutation_test(test)}.")
    if group.ranked_runs and "dummy_mae" in (metrics := group.ranked_runs[0].metrics):
        print_message(f"Guessing the training mean gives an MAE of {format_metric(metrics, 'dummy_mae')}.")
    if group.ranked_runs and (baseline := group.covariates_only):
        best_metrics = lead_estimate.metrics
        if is_explained_by_covariates(best_metrics, baseline):
            has_adjusted_run = any("confounds" in run.params for run in group.scored_runs)
            advice = "" if has_adjusted_run else " confounds= takes them out."
            print_message(describe_covariates_baseline(best_metrics, baseline) + advice, "yellow")
        else:
            print_message(describe_covariates_baseline(best_metrics, baseline))
    if sentence := describe_balance(lead_estimate.metrics, group.scoring):
        print_message(sentence)
    for column, check in group.find_transfer_checks(lead).items():
        print_message(describe_transfer({column: check}), "yellow" if check["falls"] else None)
        for command in list_transfer_commands({column: check}, run := group.resolve_search(lead), format_id(run)):
            print_message(f"To evaluate your model that way: {command}", "yellow")
    if any(run.metrics.get("one_class") for run in group.ranked_runs):
        print_message(
            "(one class!) marks a model that puts nearly everyone in one class. Its accuracy means little.", "yellow"
        )
    if group.cohort_metadata.simulated:
        print_message("The cohort is simulated: these figures say nothing about real patients.")
