"""Trains one configuration, a grid or a search."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from sweeps import experiment
from sweeps.api.console import show_progress
from sweeps.api.keywords import build_grid, flatten_keywords, save_estimators
from sweeps.api.runs import Runs
from sweeps.core.errors import InputError
from sweeps.core.user_code import remove_import_directories
from sweeps.execution.progress import Progress
from sweeps.experiment.recording import RunResult
from sweeps.experiment.rerun import load_run, restore_settings
from sweeps.experiment.standard_analyses import compose_study
from sweeps.results.groups import group_runs
from sweeps.results.prediction_files import tabulate_predictions
from sweeps.store import Store


class CrossValidation(NamedTuple):
    """The result of `cross_validate`: the contents of `metrics.json` and `predictions.csv`."""

    metrics: dict[str, Any]
    predictions: pd.DataFrame


def train_models(config_dir: str | None = None, **keys: Any) -> Runs:
    """Train as `sweeps train -m` would, and return these runs with the earlier ones that they compete with.

    Keywords are the command's keys. A group's settings come as a dict, with its choice under "name". A list sweeps a
    key, and for a key that takes a list, a list of lists does. The table may be a DataFrame, and a model an estimator:

        train_models(data={"table": frame, "label": "dx", "positive": "sz"}, model=["linear", SVC()], name="x")

    If a configuration fails, the others finish and are stored before its error is raised.
    """
    results = _run_keywords(keys, config_dir, store := Store(), lists_sweep=True)
    if error := next((result.error for result in results if result.error), None):
        raise error
    names, group_keys = {result.run.experiment for result in results}, {result.run.group for result in results}
    runs = [run for name in sorted(names) for run in store.runs.list_runs(name) if run.group in group_keys]
    return Runs(group_runs(runs, store))


def cross_validate(config_dir: str | None = None, **keys: Any) -> CrossValidation:
    """Run one configuration or search. It takes the keywords of `train_models`, but a list is one value."""
    [result] = _run_keywords(keys, config_dir, Store(), lists_sweep=False)
    if result.predictions is None:
        raise result.error or InputError(
            f"The run did not finish: it was {result.run.status}. The same call continues it."
        )
    columns = tabulate_predictions(result.predictions, result.cohort_metadata.subjects)
    return CrossValidation(result.metrics, pd.DataFrame(columns))


def _run_keywords(keys: Mapping[str, Any], config_dir: Any, store: Store, *, lists_sweep: bool) -> list[RunResult]:
    overrides, original_run, stored_config = flatten_keywords(keys, store), None, None
    if reference := overrides.pop("rerun", None):
        stored_config = restore_settings(original_run := load_run(store, str(getattr(reference, "id", reference))))
        config_dir = config_dir or stored_config["config_dir"]
    config_dir = config_dir and str(config_dir)
    try:
        grid, config_dir = save_estimators(
            build_grid(overrides, config_dir, lists_sweep=lists_sweep), config_dir, store
        )
        configurations = compose_study(grid, config_dir, stored_config, store)
        if len(configurations) > 1 and not lists_sweep:
            raise InputError(f"This preset has {len(configurations)} configurations. Narrow it, or use train_models.")
        with show_progress(progress := Progress(), log_lines=False):
            return list(filter(None, experiment.run_experiment(configurations, store, progress, original_run)))
    finally:
        remove_import_directories()
