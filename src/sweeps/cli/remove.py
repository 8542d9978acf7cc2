"""Remove runs, or a whole experiment, for good: from MLflow, Optuna and reports. It says what will go, and asks.

Usage: sweeps remove run=RUN[,RUN…] | name=NAME [yes=true]

  sweeps remove run=3fa85f64
  sweeps remove name=scratch yes=true

RUN is an MLflow run ID, a unique start of one, or an output folder. A search takes its trials with it.
Removing losers weakens the correction for picking the best, so that says how many runs were removed."""

__lazy_modules__ = [
    "sweeps.api.console",
    "sweeps.results.groups",
    "sweeps.results.formatting",
    "sweeps.store",
    "sweeps.store.runs",
    "sweeps.tracking",
    "sweeps.tracking.uris",
]

from collections.abc import Sequence

from sweeps.api.console import ask_confirmation, print_message
from sweeps.cli.arguments import parse_options
from sweeps.config.overrides import split_items
from sweeps.core.errors import InputError, format_count
from sweeps.core.settings import settings
from sweeps.results.formatting import format_title
from sweeps.results.groups import include_trials, load_experiment_runs
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking import Tracker
from sweeps.tracking.uris import create_id_formatter, find_run

_MAX_LISTED_RUNS = 20


@settings
class Remove:
    run: str | None = None
    name: str | None = None
    yes: bool = False


def run_command(arguments: Sequence[str]) -> None:
    options = parse_options(Remove, ["yes=true" if argument in ("-y", "--yes") else argument for argument in arguments])
    if bool(options.run) == bool(options.name):
        raise InputError("Specify what to remove, with either run=RUN or name=NAME. `sweeps runs` lists them.")

    store = Store()
    Tracker(store).sync_if_idle()
    runs = (
        include_trials([find_run(store, reference) for reference in split_items(options.run)], store)
        if options.run
        else load_experiment_runs(store, options.name)
    )
    _check_idle(runs, store)
    fold_count = sum(len(run.folds) for run in runs if run.kind != "search")
    print_message(
        f"This removes {format_count(len(runs), 'run')} of {runs[0].experiment}, "
        f"with {format_count(fold_count, 'fold')}:"
    )
    for run in runs[:_MAX_LISTED_RUNS]:
        print_message(f"  {create_id_formatter(store)(run)}  {format_title(run)}")
    if runs[_MAX_LISTED_RUNS:]:
        print_message(f"  and {len(runs) - _MAX_LISTED_RUNS:,} more")
    if not ask_confirmation("Remove them?", options.yes):
        print_message("Nothing was removed.")
        return
    _check_idle(runs, store)
    store.runs.remove(runs)
    Tracker(store).sync_if_idle()
    print_message("Removed. `sweeps clean` deletes their folds and frees the space. Output directories are yours.")


def _check_idle(runs: Sequence[Run], store: Store) -> None:
    owners = {other.owner for name in {run.experiment for run in runs} for other in store.runs.list_runs(name)}
    if any(map(store.runs.is_owner_alive, owners)):
        raise InputError("A command is training in this experiment, so nothing was removed. Retry after it exits.")
