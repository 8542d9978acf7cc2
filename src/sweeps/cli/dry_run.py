"""Prints what a `sweeps train` command would do, and the time and memory to expect."""

import time
from collections.abc import Sequence

from rich.text import Text

from sweeps.api.console import console, create_table, print_message
from sweeps.config.configuration import Configuration
from sweeps.execution.gpus import find_gpus
from sweeps.execution.progress import format_duration
from sweeps.experiment import build_executor
from sweeps.experiment.estimates import estimate_command, estimate_plan
from sweeps.experiment.planning import create_plans
from sweeps.experiment.requests import add_enqueued_plans
from sweeps.results.formatting import find_distinguishing_keys, format_title
from sweeps.store import Store


def show_dry_run(configurations: Sequence[Configuration], store: Store) -> None:
    start_time, executor = time.monotonic(), build_executor(configurations)
    plans = add_enqueued_plans(create_plans(configurations, store), store)
    reading_seconds = time.monotonic() - start_time
    estimates = [estimate_plan(plan, store) for plan in plans]
    runs = [plan.create_run("search" if plan.configuration.search else "configuration", "", "") for plan in plans]
    keys = find_distinguishing_keys(runs)
    table = create_table("configuration", "folds stored", "to train", "on one core", "MB a worker", numeric_from=1)
    for run, estimate in zip(runs, estimates, strict=True):
        duration = format_duration(estimate.seconds[1]) if estimate.missing_count else "–"
        counts = (f"{count:,}" for count in (estimate.stored_count, estimate.missing_count))
        table.add_row(Text(format_title(run, keys)), *counts, duration, f"{estimate.memory / 1e6:,.0f}")
    console.print(table)
    seconds, memory = estimate_command(estimates, executor)
    least, expected, most = seconds + reading_seconds
    if round(most) > round(least):
        cause = (
            "the trials drawn and early stopping decide"
            if any(c.search for c in configurations)
            else "early stopping decides"
        )
        print_message(f"As {cause} the time, its range is {least:.0f} s to {most:.0f} s.")
    if (
        any(plan.evaluation.cost.uses_gpu for plan in plans)
        and configurations[0].general.device != "cpu"
        and find_gpus()
    ):
        print_message("These times are for the CPU. The networks will train on the GPU.")
    if timeout := configurations[0].general.timeout_seconds:
        print_message(f"timeout_seconds ends the command after {timeout:g} s.")
    count = sum(search.trials if (search := plan.configuration.search) else 1 for plan in plans)
    fold_count = sum(estimate.missing_count for estimate in estimates)
    print_message(f"{count} configurations, {fold_count} folds to train, about {expected:.0f} s, {memory / 1e6:.0f} MB")
