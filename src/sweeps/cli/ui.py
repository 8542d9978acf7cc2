"""Serve the MLflow UI and the Optuna dashboard on this machine only, until Ctrl-C.

Usage: sweeps ui [name=NAME] [port=5000] [optuna_port=8080]

  sweeps ui
  sweeps ui name=brno port=5050

The MLflow link opens on the configurations of the latest experiment, or of NAME, ranked by its metric.
From another computer: ssh -L 5000:127.0.0.1:5000 -L 8080:127.0.0.1:8080 HOST"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from sweeps.cli.arguments import parse_options
from sweeps.core.errors import InputError
from sweeps.core.settings import settings
lazy from sweeps.api.console import print_message
lazy from sweeps.results.groups import load_experiment_runs
lazy from sweeps.store import Store
lazy from sweeps.tracking import Tracker, servers, uris

_SYNC_SECONDS = 2
Port = Annotated[int, Field(ge=1, le=65535)]


@settings
class Ui:
    name: str | None = None
    port: Port | None = None
    optuna_port: Port | None = None


def run_command(arguments: Sequence[str]) -> None:
    options = parse_options(Ui, arguments)

    store = Store()
    load_experiment_runs(store, options.name)
    if store.is_read_only:
        raise InputError(f"{store.root} is read-only, and MLflow's server writes to it. Work in a copy.")
    mlflow_port = servers.find_free_port(options.port or uris.MLFLOW_PORT, bool(options.port))
    default_optuna_port = uris.OPTUNA_PORT + 1 if mlflow_port == uris.OPTUNA_PORT else uris.OPTUNA_PORT
    optuna_port = servers.find_free_port(options.optuna_port or default_optuna_port, bool(options.optuna_port))
    print_message("Starting…")
    (tracker := Tracker(store)).sync_all()
    ids, address = uris.load_mlflow_ids(store), uris.get_mlflow_address(mlflow_port)
    experiment_ids = [
        ids[run.token].experiment_id for run in load_experiment_runs(store, options.name) if run.token in ids
    ]
    with suppress(KeyboardInterrupt), servers.run_servers(store, mlflow_port, optuna_port) as processes:
        print_message(
            f"MLflow:  {uris.format_experiment_link(address, experiment_ids[-1]) if experiment_ids else address}"
        )
        print_message(f"Optuna:  http://{servers.HOST}:{optuna_port}/dashboard/")
        print_message("Ctrl-C stops both.")
        while all(process.poll() is None for process in processes):
            time.sleep(_SYNC_SECONDS)
            if not uris.get_remote_uri():
                tracker.sync_if_idle()  # so that a restored run gets its folds back
        raise InputError(f"A server has stopped. Its messages are in {store.cache / 'ui.log'}.")
