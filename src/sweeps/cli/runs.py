"""List the experiments, or rank one's configurations.

Usage: sweeps runs [name=NAME,…] [run=RUN,…] [tags.NAME=VALUE …] [format=json|csv]

  sweeps runs
  sweeps runs name=brno
  sweeps runs name=brno,pilot tags.owner=ana      runs of several experiments, if they share folds
  sweeps runs name=brno format=csv > runs.csv

Runs are ranked together only when they share subjects, labels and folds. The IDs work in `run=`."""

__lazy_modules__ = [
    "rich.text",
    "sweeps.api.console",
    "sweeps.cli.leaderboard",
    "sweeps.results.groups",
    "sweeps.results.learning_curves",
    "sweeps.results.listing",
    "sweeps.store",
    "sweeps.store.runs",
    "sweeps.tracking",
    "sweeps.tracking.uris",
]

import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import field
from typing import Literal

from rich.text import Text

from sweeps.api.console import console, create_table, print_message
from sweeps.cli.arguments import parse_options
from sweeps.cli.leaderboard import show_group, show_learning_curves
from sweeps.config.overrides import split_items
from sweeps.core.errors import format_list
from sweeps.core.settings import settings
from sweeps.results.groups import Group, group_runs, load_experiment_runs
from sweeps.results.learning_curves import list_curve_groups
from sweeps.results.listing import describe_run, format_runs_csv, format_runs_json
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking import Tracker
from sweeps.tracking.uris import create_id_formatter, find_run


@settings
class Runs:
    name: str | None = None
    run: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    format: Literal["table", "json", "csv"] = "table"


def run_command(arguments: Sequence[str]) -> None:
    options, store = parse_options(Runs, arguments), Store()
    with nullcontext() if options.format == "table" else redirect_stdout(sys.stderr):  # notices are not data
        Tracker(store).sync_if_idle()
        groups = group_runs(_list_runs(options, store), store)
    reference_ids = {find_run(store, reference).token for reference in split_items(options.run or "")}
    selected = [
        run
        for group in groups
        for run in {run.token: run for run in [*group.scored_runs, *group.runs]}.values()
        if options.tags.items() <= run.tags.items() and (not options.run or run.token in reference_ids)
    ]
    if options.format != "table":
        format_id = create_id_formatter(store, length=None)
        records = [describe_run(run, format_id(run)) for run in selected]
        print((format_runs_json if options.format == "json" else format_runs_csv)(records), end="")
    elif options.name or options.run or options.tags:
        _show_groups(groups, selected, store)
    else:
        _show_experiments(store)


def _list_runs(options: Runs, store: Store) -> list[Run]:
    if not options.name:
        return store.runs.list_runs()
    is_one_name = store.runs.list_runs(store.runs.resolve_name(options.name))
    names = [options.name] if is_one_name else dict.fromkeys(split_items(options.name))
    return [run for name in names for run in load_experiment_runs(store, name)]


def _show_groups(groups: Sequence[Group], selected: Sequence[Run], store: Store) -> None:
    """Print the `selected` runs. Their ranks and the correction count all that their experiments tried."""
    if not selected:
        print_message("No run has these tags." if groups else "These runs were deleted in MLflow. Restore them there.")
    tokens, experiments = {run.token for run in selected}, {run.experiment for run in selected}
    groups = [
        Group([run for run in group.runs if run.experiment in experiments], store)
        for group in groups
        if any(run.token in tokens for run in group.runs)
    ]
    for group in groups:
        if group is not groups[0]:
            differences = format_list(group.list_differences(groups[0]))
            print_message(f"\nNot comparable with the first group: {differences}.", "yellow")
        show_group(group, create_id_formatter(store), {run.id for run in selected}, top_count=0)
        if group is max(list_curve_groups(group, groups), key=lambda other: other.train_fraction):
            show_learning_curves(group, groups)


def _show_experiments(store: Store) -> None:
    runs = sorted((run for run in store.runs.list_runs() if not run.hidden), key=lambda run: -run.used)
    if not runs:
        print_message(f"There are no experiments in {store.root}.")
        return
    table = create_table("experiment", "last used", "cohort", "runs", "unfinished", "running", "queued", numeric_from=3)
    for experiment in dict.fromkeys(run.experiment for run in runs):
        experiment_runs = [run for run in runs if run.experiment == experiment]
        last_used = time.localtime(experiment_runs[0].used)
        unfinished_count = sum(run.status not in ("finished", "pruned") for run in experiment_runs)
        cells = (
            experiment_runs[-1].experiment_title,
            time.strftime("%Y-%m-%d %H:%M", last_used),
            store.cohorts.load(experiment_runs[0].cohort_key),
            len(experiment_runs),
            unfinished_count,
            *(sum(run.status == status for run in experiment_runs) for status in ("running", "queued")),
        )
        table.add_row(*(Text(str(cell)) for cell in cells))
    console.print(table)
    print_message("\n`sweeps runs name=NAME` ranks one's configurations.")
