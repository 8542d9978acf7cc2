"""Stored runs as DataFrames and figures."""

__lazy_modules__ = ["matplotlib.figure", "sweeps.figures.performance"]

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from sweeps.core.errors import InputError
from sweeps.figures.performance import plot_performance
from sweeps.results.formatting import find_distinguishing_keys, format_title
from sweeps.results.groups import Group, group_runs, load_experiment_runs
from sweeps.results.listing import describe_run, flatten_metrics
from sweeps.results.prediction_files import tabulate_predictions
from sweeps.results.predictions import load_fold_results
from sweeps.stats.predictions import Predictions
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking import Tracker
from sweeps.tracking.uris import create_id_formatter


@dataclass(frozen=True, eq=False)
class TrainedRun:
    """One configuration or trial. `id` works wherever a command takes `run=`."""

    id: str
    title: str
    _run: Run = field(repr=False)
    _group: Group = field(repr=False)

    @property
    def settings(self) -> dict[str, Any]:
        return describe_run(self._run, self.id)["settings"]

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`. For the best of several runs these are too good: see `corrected_metrics`."""
        return self._run.metrics

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The content of `predictions.csv`."""
        return pd.DataFrame(tabulate_predictions(self._get_predictions(), self._group.cohort_metadata.subjects))

    @cached_property
    def folds(self) -> pd.DataFrame:
        """A row for each fold, with its seconds and device."""
        results = load_fold_results(self._run.folds, self._group.store).items()
        return pd.DataFrame(
            {"repeat": fold.repeat, "fold": fold.fold, "seconds": result.seconds, "device": result.device}
            for fold, result in results
        )

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A network's training curves, with a row for each fold, curve and epoch."""
        rows = (
            (fold.repeat, fold.fold, name, epoch, value)
            for fold, result in load_fold_results(self._run.folds, self._group.store).items()
            for name, curve in result.curves.items()
            for epoch, value in enumerate(curve.tolist())
        )
        return pd.DataFrame(rows, columns=["repeat", "fold", "curve", "epoch", "value"])

    def plot_performance(self) -> "Figure":
        return plot_performance({self.title: self._get_predictions()}, self._group.cohort_metadata)

    def _get_predictions(self) -> Predictions:
        if self._run.id not in self._group.predictions:
            raise InputError(self._group.describe_missing_folds())
        return self._group.predictions[self._run.id]


class Runs(Sequence[TrainedRun]):
    """The scored runs, the best first. `best_run` is the one that `sweeps report` leads with."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = sorted(
            (g for g in groups if g.scored_runs), key=lambda group: (not group.ranked_runs, group.train_fraction < 1)
        )
        if not self._groups:
            raise InputError("No run has finished yet. The call that started them continues them.")
        format_id = create_id_formatter(groups[0].store, length=None)
        keys = find_distinguishing_keys([run for group in self._groups for run in group.scored_runs])
        self._runs = [
            TrainedRun(format_id(run), format_title(run, keys), run, group)
            for group in self._groups
            for run in group.scored_runs
        ]

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: Any) -> Any:
        return self._runs[index]

    def __repr__(self) -> str:
        return f"<Runs: {len(self)} on {self._groups[0]}>"

    @property
    def best_run(self) -> TrainedRun:
        """The primary analysis, or else the best run."""
        lead_id = self._groups[0].resolve_search(self._groups[0].lead_run).id
        return next(run for run in self._runs if run._run.id == lead_id)

    @property
    def corrected_metrics(self) -> dict[str, Any]:
        """The estimate to report: that of `best_run`, corrected for having been picked."""
        if problem := self._groups[0].describe_missing_folds():
            raise InputError(problem)
        return self._groups[0].estimate_run(self._groups[0].lead_run).metrics

    @property
    def leaderboard(self) -> pd.DataFrame:
        """A row for each run: its ID, settings and metrics. Only runs of one `group` share subjects and folds."""
        settings = pd.DataFrame({"run": run.id, **run.settings} for run in self._runs)
        metrics = pd.DataFrame(flatten_metrics(run.metrics) for run in self._runs)
        states = pd.DataFrame(
            {"status": run._run.status, "analysis_role": run._run.role, "group": run._run.group[:8]}
            for run in self._runs
        )
        return pd.concat([settings, metrics, states], axis=1)


def load_runs(name: str | None = None) -> Runs:
    """Return the runs of the experiment `name`, or of the latest one."""
    Tracker(store := Store()).sync_if_idle()
    return Runs(group_runs(load_experiment_runs(store, name), store))
