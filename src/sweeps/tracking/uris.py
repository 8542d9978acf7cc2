"""Locations of the MLflow and Optuna databases and UIs, and lookup of runs by ID."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from sweeps.core.errors import InputError, format_list
from sweeps.core.files import read_cached
from sweeps.core.process import remove_credentials
from sweeps.store import Store
from sweeps.store.runs import Run

MLFLOW_PORT, OPTUNA_PORT = 5000, 8080
VIEW_STATE_KEY = "sweep"
RUN_FILE = ".hydra/run.txt"  # in an output directory; contains the run's ID in the store
RECORD_FILE = ".hydra/run.json"  # likewise; contains the whole record, for `rerun=`
# Disables MLflow's own network requests, and keeps an unreachable server from blocking a command for minutes.
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}


class MlflowIds(NamedTuple):
    experiment_id: str
    run_id: str


def get_remote_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def format_sqlite_uri(path: Path) -> str:
    """Return the SQLite URI of `path`, percent-encoded because SQLAlchemy interprets % and ?, and Optuna braces."""
    return f"sqlite:///{quote(path.as_posix(), safe='/:')}"


def get_artifacts_uri(store: Store) -> str:
    return (store.root / "artifacts").as_uri()


def get_ids_path(store: Store) -> Path:
    return store.root / "store" / "mlflow_ids.json"


def load_mlflow_ids(store: Store) -> dict[str, MlflowIds]:
    """Return the MLflow IDs of the synced runs, by run token."""
    return {token: MlflowIds(*ids) for token, ids in (read_cached(get_ids_path(store)) or {}).items()}


def create_id_formatter(store: Store, length: int | None = 8) -> Callable[[Run], str]:
    """Return a function that formats a run as a prefix of its MLflow ID, or of its token until it is synced.

    In the local `mlflow.db`, a new run's ID is its token.
    """
    ids = load_mlflow_ids(store)
    return lambda run: (ids[run.token].run_id if run.token in ids else run.token)[:length]


def find_run(store: Store, reference: str) -> Run:
    """Return the run that `reference` names: an MLflow run ID, a unique prefix of one, or an output directory."""
    ids, prefix = load_mlflow_ids(store), reference.lower()
    if Path(reference, RUN_FILE).is_file():
        prefix = Path(reference, RUN_FILE).read_text(encoding="utf-8").strip()
    elif Path(reference, "0", RUN_FILE).is_file():
        raise InputError(
            f"{reference} contains a sweep. Name one of its job directories, such as {Path(reference, '0')}"
        )
    runs = store.runs.list_runs()
    matches = [run for run in runs if run.token in ids and ids[run.token].run_id.startswith(prefix)]
    matches = matches or [run for run in runs if run.id.startswith(prefix) or run.token.startswith(prefix)]
    if len(matches) > 1:
        matching_ids = format_list(map(create_id_formatter(store), matches))
        raise InputError(f'"{reference}" is a prefix of several run IDs: {matching_ids}. Give a longer prefix.')
    if not matches:
        raise InputError(f'There is no run "{reference}" in {store.root}. `sweeps runs name=NAME` lists the IDs.')
    return matches[0]


def get_mlflow_address(port: int = MLFLOW_PORT) -> str:
    uri = remove_credentials(get_remote_uri() or "")
    return uri.rstrip("/") if uri.startswith("http") else f"http://127.0.0.1:{port}"


def format_experiment_link(address: str, experiment_id: str) -> str:
    return (
        f"{address}/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={VIEW_STATE_KEY}"
    )
