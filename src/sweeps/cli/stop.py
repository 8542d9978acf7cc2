"""End one run of a command that is training in this directory. Its finished folds are kept, and the other runs go on.

Usage: sweeps stop run=RUN

  sweeps stop run=3fa85f64

`sweeps runs name=NAME` lists the IDs. Stopping a search ends all its trials. The run's command continues it, except
that a search leaves a stopped trial out for good."""

from collections.abc import Sequence

from sweeps.api.console import print_message
from sweeps.cli.arguments import parse_options
from sweeps.core.errors import InputError
from sweeps.core.settings import settings
from sweeps.results.formatting import format_title
from sweeps.store import Store
from sweeps.tracking.uris import find_run


@settings
class Stop:
    run: str


def run_command(arguments: Sequence[str]) -> None:
    options, store = parse_options(Stop, arguments), Store()
    store.runs.close_abandoned()
    run = find_run(store, options.run)
    if not run.is_active:
        raise InputError(f"{format_title(run)} is not training: its status is {run.status}.")
    store.runs.request_stop(run)
    print_message(f"Stopped {format_title(run)}. Its finished folds are kept.")
