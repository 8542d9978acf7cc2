"""Finds an experiment's runs, and ranks them within the groups that can be compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from sweeps.core.errors import InputError, format_count, format_list, suggest_nearest
from sweeps.core.files import compute_digest
from sweeps.results.formatting import format_title
from sweeps.results.predictions import load_predictions, refresh_metrics, summarise_with_selection_correction
from sweeps.stats.metrics import METRICS, Metric
from sweeps.stats.predictions import Predictions
from sweeps.stats.scoring import Scoring, get_scoring
from sweeps.store import Store
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.runs import Run


class Estimate(NamedTuple):
    """With a `candidate_count`, `metrics` are corrected for picking the best of so many."""

    metrics: dict[str, Any]
    candidate_count: int = 0
    is_best: bool = False


@dataclass
class Group:
    """An experiment's runs that share subjects, labels and folds. Only such runs are compared.

    Sensitivity analyses do not compete, unless `ranks_sensitivity`.
    """

    runs: list[Run]
    store: Store
    ranks_sensitivity: bool = False

    def __str__(self) -> str:
        seed_suffix = f", seed {self.seed}" if self.seed != "0" else ""
        return f"{self.cohort_metadata}, {self.describe_scheme()}{seed_suffix}"

    @property
    def key(self) -> str:
        return self.runs[0].group

    @property
    def seed(self) -> str:
        return self.runs[0].params["seed"]

    @property
    def cohort_metadata(self) -> CohortMetadata:
        return self.store.cohorts.load(max(self.runs, key=lambda run: run.used).cohort_key)

    @property
    def scoring(self) -> Scoring:
        return get_scoring(self.cohort_metadata.target)

    @cached_property
    def metric(self) -> Metric:
        """The metric that ranks the runs: that of the latest command."""
        return METRICS[max(self.runs, key=lambda run: run.used).metric]

    @property
    def main_names(self) -> list[str]:
        """The names of the metrics that tables show."""
        return self.scoring.list_main_names(self.metric)

    @property
    def train_fraction(self) -> float:
        return float(self.runs[0].params.get("cv.train_fraction", 1))

    @cached_property
    def test_folds_key(self) -> str:
        """A key that the groups of one learning curve share."""
        metadata = self.cohort_metadata
        return compute_digest(
            metadata.subjects, metadata.labels, metadata.group_ids, self.seed, self._describe_test_folds()
        )

    @property
    def removed(self) -> int:
        """The number of runs that were removed from this group."""
        return sum(self.store.runs.removals.count_runs(name, self.key) for name in self.experiments)

    @property
    def experiments(self) -> list[str]:
        return list(dict.fromkeys(run.experiment for run in self.runs))

    @property
    def title(self) -> str:
        """The names of its experiments, as MLflow shows them."""
        titles = (next(r.experiment_title for r in self.runs if r.experiment == name) for name in self.experiments)
        return ", ".join(titles)

    @cached_property
    def hidden_candidates(self) -> list[Run]:
        """The runs that were deleted in MLflow, and that the selection correction still counts."""
        runs = (run for name in self.experiments for run in self.store.runs.list_runs(name))
        hidden_runs = [run for run in runs if run.hidden and run.group == self.key]
        return replace(self, runs=hidden_runs).ranked_runs if hidden_runs else []

    @cached_property
    def unlisted_candidates(self) -> list[Run]:
        """The hidden runs and, for a primary analysis that was declared late, other experiments' on these folds."""
        is_late = self.primary_run and self.primary_run.declaration not in ("first", "search")
        others = [r for r in self.store.runs.list_runs() if r.group == self.key] if is_late else []
        own_folds = {run.folds[0] for run in [*self.scored_runs, *self.hidden_candidates]}
        distinct = {run.folds[0]: run for run in replace(self, runs=others).ranked_runs} if others else {}
        return [*self.hidden_candidates, *(run for fold, run in distinct.items() if fold not in own_folds)]

    @cached_property
    def scored_runs(self) -> list[Run]:
        """The runs with a score, except searches and superseded runs: the best first, trials that ended early last."""
        scored = [run for run in self.runs if run.metrics and not run.superseded and run.kind != "search"]
        return sorted(
            scored,
            key=lambda run: (
                run.kind == "trial" and run.status != "finished",
                -run.metrics["repeats"] if run.status == "pruned" else 0,
                -self.metric.sign * run.metrics.get(self.metric.name, -self.metric.sign * math.inf),
            ),
        )

    @cached_property
    def ranked_runs(self) -> list[Run]:
        """The `scored_runs` that compete."""
        return [run for run in self.scored_runs if self.ranks_sensitivity or run.role != "sensitivity"]

    @property
    def sensitivity_runs(self) -> list[Run]:
        runs = [run for run in self.runs if run.role == "sensitivity" and not self.ranks_sensitivity]
        return [run for run in runs if run.metrics and not run.superseded and run.kind != "trial"]

    @cached_property
    def primary_run(self) -> Run | None:
        return next((r for r in self.runs if r.role == "primary" and r.metrics and not r.superseded), None)

    @property
    def lead_run(self) -> Run:
        """The run to report and export: the primary one, or else the best."""
        return self.primary_run or (self.ranked_runs or self.scored_runs)[0]

    def resolve_search(self, run: Run) -> Run:
        """Return the winning trial if `run` is a flat search, and otherwise `run`."""
        return next((other for other in self.runs if other.id == run.search.get("winner")), run)

    def estimate_run(self, run: Run) -> "Estimate":
        """Return what to report for `run`. If it was picked, that is no better than the corrected estimate."""
        if run.declaration == "first":
            return Estimate(run.metrics)
        is_outside_ranking = run.role == "sensitivity" or run.declaration == "promoted sensitivity"
        group, metric = replace(self, ranks_sensitivity=True) if is_outside_ranking else self, self.metric
        if not (estimate := group.estimate) or metric.name not in run.metrics:
            return Estimate(run.metrics)
        is_best = run.id == group.ranked_runs[0].id
        if is_best or metric.sign * estimate[metric.name] < metric.sign * run.metrics[metric.name]:
            return Estimate(
                estimate, estimate["candidates"], is_best or self.resolve_search(run).id == group.ranked_runs[0].id
            )
        return Estimate(run.metrics)

    def list_checked_runs(self, run: Run) -> list[Run]:
        """Return `run`, and then the runs whose checks hold for it too. A trial has none of its own."""
        searches = [r for r in self.runs if any(trial["run"] == run.id for trial in r.search.get("trials", []))]
        return [run, *searches, *(other for other in self.runs if other.data == run.data and not other.superseded)]

    def find_transfer_checks(self, run: Run) -> dict[str, Any]:
        return next(filter(None, (r.metrics.get("leave_group_out") for r in self.list_checked_runs(run))), {})

    @cached_property
    def predictions(self) -> dict[str, Predictions]:
        """The predictions of the scored runs by run ID, best first. Runs with missing folds are omitted."""
        runs = [*self.scored_runs, *self.unlisted_candidates]
        loaded = {run.id: load_predictions(run, self.store, run.metrics["repeats"]) for run in runs}
        return {run_id: result for run_id, result in loaded.items() if result is not None}

    @cached_property
    def estimate(self) -> dict[str, Any] | None:
        """The best run's selection-corrected metrics. None unless there are several runs, all with predictions."""
        runs = [*self.ranked_runs, *self.unlisted_candidates] if self.ranked_runs else []
        candidates = [self.predictions[run.id] for run in runs if run.id in self.predictions]
        return (
            summarise_with_selection_correction(candidates, candidates[0], self.metric)
            if len(candidates) == len(runs) > 1 and self.metric.name in self.ranked_runs[0].metrics
            else None
        )

    def describe_missing_folds(self) -> str:
        """Return a message that names the runs whose stored folds are damaged or missing, or ""."""
        commands = [
            run.command for run in [*self.scored_runs, *self.unlisted_candidates] if run.id not in self.predictions
        ]
        problem = f"Stored folds of {format_count(len(commands), 'run')} are damaged or missing. To train them again:"
        return "\n".join([problem, *commands[:5]]) if commands else ""

    @property
    def covariates_only(self) -> dict[str, Any] | None:
        """The metrics of age, sex and site alone on these folds, or None if no run has them."""
        return next(filter(None, (run.metrics.get("covariates_only") for run in [*self.ranked_runs, *self.runs])), None)

    @property
    def is_correction_approximate(self) -> bool:
        """Whether the ranked runs come from an adaptive search, or differ in their numbers of repeats."""
        is_adaptive = any(run.kind == "search" and run.params["search.sampler"] != "random" for run in self.runs)
        return is_adaptive or len({run.metrics["repeats"] for run in self.ranked_runs}) > 1

    def describe_scheme(self) -> str:
        """Return a description of the cross-validation scheme."""
        suffix = "" if self.train_fraction == 1 else f", with {self.train_fraction:.0%} of each training set"
        return self._describe_test_folds() + suffix

    def _describe_test_folds(self) -> str:
        params = self.runs[0].params
        group_suffix = f", grouped by {params['cv.group']}" if "cv.group" in params else ""
        if params["cv"] == "temporal":
            return f"validation forward in time{group_suffix}"
        if "cv.folds" in params:
            return f"{params['cv.folds']}-fold cross-validation{group_suffix}"
        if "cv.test_size" in params:
            return f"{float(params['cv.test_size']):.0%} held out{group_suffix}"
        return {"sites": "leave one site out"}.get(params["cv"], params["cv"])

    def describe_unfinished_runs(self) -> str:
        """Return a sentence that names the unfinished runs, or "" if there are none."""
        unfinished_runs = [
            run for run in self.runs if (run.is_active or run.status == "interrupted") and not run.superseded
        ]
        titles = [format_title(run) for run in unfinished_runs if run.kind != "trial"]
        return f"Not finished, so the best may yet change: {format_list(titles, 3)}." if titles else ""

    def list_differences(self, other: "Group") -> list[str]:
        """Return phrases that describe how this group differs from `other`."""
        labels, other_labels = (
            dict(zip(group.cohort_metadata.subjects, group.cohort_metadata.labels, strict=True))
            for group in (self, other)
        )
        missing_count, extra_count = len(other_labels.keys() - labels), len(labels.keys() - other_labels)
        relabelled_count = sum(labels[subject] != other_labels[subject] for subject in labels.keys() & other_labels)
        if missing_count == len(other_labels):
            return [f"another cohort, of {self.cohort_metadata}"]
        phrases = [
            f"{format_count(count, 'subject')} {direction}"
            for count, direction in [(missing_count, "fewer"), (extra_count, "more")]
            if count
        ]
        if relabelled_count:
            swapped = relabelled_count == len(other_labels) - missing_count
            if not len(self.cohort_metadata.classes) == len(other.cohort_metadata.classes) == 2:
                phrases.append(f"another label, {self.cohort_metadata.target.describe_question()}")
            else:
                phrases.append(
                    "the classes swapped"
                    if swapped
                    else f"{format_count(relabelled_count, 'subject')} in the other class"
                )
        if self.describe_scheme() != other.describe_scheme():
            phrases.append(self.describe_scheme())
        if self.seed != other.seed:
            phrases.append(f"seed {self.seed}")
        return phrases or ["other folds"]


def group_runs(runs: Sequence[Run], store: Store) -> list[Group]:
    """Return those of `runs` that are not hidden in comparable groups, the most recently used first.

    Simulated groups come after real ones, because omitting `data=` by mistake creates a simulated group. Of a
    cohort's groups, that of its primary analysis comes first, and those with only sensitivity analyses last. Of a
    learning curve's groups, the one with the most training subjects comes first.
    """
    runs_by_group: dict[str, list[Run]] = {}
    for run in (run for run in runs if not run.hidden):
        runs_by_group.setdefault(run.group, []).append(refresh_metrics(run, store))
    groups = [Group(runs, store) for runs in runs_by_group.values()]
    groups.sort(key=lambda group: (group.cohort_metadata.simulated, -max(run.used for run in group.runs)))
    cohorts = [group.cohort_metadata.identity for group in groups]
    groups.sort(
        key=lambda g: (
            cohorts.index(g.cohort_metadata.identity),
            not g.primary_run,
            bool(g.scored_runs and not g.ranked_runs),
        )
    )
    curve_keys = [group.test_folds_key for group in groups]
    return sorted(
        groups, key=lambda group: (curve_keys.index(group.test_folds_key), not group.primary_run, -group.train_fraction)
    )


def load_experiment_runs(store: Store, name: str | None) -> list[Run]:
    """Return the runs of the experiment `name`, or of the most recently used experiment if `name` is None."""
    if name and (runs := store.runs.list_runs(store.runs.resolve_name(name))):
        return runs
    if not (all_runs := store.runs.list_runs()):
        raise InputError(f"There are no runs in {store.root}. Work in the directory where `sweeps train` ran.")
    if name:
        raise InputError(
            f'There is no experiment "{name}". {suggest_nearest(name, {run.experiment for run in all_runs})}'
        )
    latest_experiment = max(all_runs, key=lambda run: (not run.hidden, run.used)).experiment
    return [run for run in all_runs if run.experiment == latest_experiment]


def describe_hidden_runs(runs: Sequence[Run]) -> str:
    return (
        f"Deleted in MLflow, and still counted as tried: {format_count(len(runs), 'run')}. Restore there, train again, "
        "or use `sweeps remove`."
    )


def list_scored_groups(runs: Sequence[Run], store: Store) -> list[Group]:
    """Return the groups of `runs` that have a score, first one that has a ranked run. Raise `InputError` for none."""
    if all(run.hidden for run in runs):
        raise InputError(describe_hidden_runs(runs))
    if not (groups := [group for group in group_runs(runs, store) if group.scored_runs]):
        raise InputError(f'No run of "{runs[0].experiment}" has finished yet. `sweeps runs name=NAME` shows why.')
    first = next((group for group in groups if group.ranked_runs), None)
    return (
        sorted(groups, key=lambda g: g is not first) if first else [replace(g, ranks_sensitivity=True) for g in groups]
    )


def include_trials(runs: Sequence[Run], store: Store) -> list[Run]:
    """Return `runs`, plus the trials that belong only to searches in `runs`."""
    selected_runs = {run.id: run for run in runs}
    all_runs = store.runs.list_runs()
    references = [(run.id, trial["run"]) for run in all_runs for trial in run.search.get("trials", [])]
    trial_ids = {trial_id for search_id, trial_id in references if search_id in selected_runs}
    trial_ids -= {trial_id for search_id, trial_id in references if search_id not in selected_runs}
    trials = {run.id: run for run in all_runs if run.id in trial_ids and run.kind == "trial"}
    return list((selected_runs | trials).values())
