"""The data of a report: one group of an experiment's runs, its leading run, and the runs compared with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from sweeps.core.errors import InputError, suggest_nearest
from sweeps.core.targets import Target
from sweeps.results.formatting import find_distinguishing_keys, format_title
from sweeps.results.groups import Estimate, Group, list_scored_groups
from sweeps.results.learning_curves import LearningCurve, find_learning_curves, list_curve_groups
from sweeps.stats.comparisons import Difference, compare_configurations
from sweeps.stats.metrics import Metric
from sweeps.stats.predictions import Predictions
from sweeps.store import Store
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.runs import Run
from sweeps.store.validations import Validation
from sweeps.tracking.uris import create_id_formatter, find_run

_MAX_PAIRWISE_RUNS = 8  # with more runs, each is compared with the best run only
_PAPER_TEST_SIZE = 0.4


@dataclass
class ReportContext:
    group: Group
    others: list[Group]
    requested_runs: list[Run]  # the runs that compare= names
    target_run: Run | None = None  # the one that run= names
    prevalence: float | None = None

    @classmethod
    def create(
        cls, runs: Sequence[Run], store: Store, references: Sequence[str] = (), target_run: Run | None = None
    ) -> "ReportContext":
        """Return the context for the group of `target_run`, or of the runs in `references`, or else the latest.

        Among several test sizes, the one closest to the records paper's is used, so that no score affects the choice.
        """
        groups = [group for group in list_scored_groups(runs, store) if group.predictions]
        if not (eligible_groups := [group for group in groups if target_run is None or group.key == target_run.group]):
            raise InputError("These runs have no stored predictions yet, so there is nothing to report.")
        if target_run and not (target_run.metrics and not target_run.superseded):
            raise InputError(
                f"run={create_id_formatter(store)(target_run)} has no score to report. To get "
                f"one:\n{target_run.command}"
            )
        splits = [] if target_run or groups[0].primary_run else cls(groups[0], groups[1:], []).splits
        splits = sorted(splits, key=lambda group: abs(float(group.runs[0].params["cv.test_size"]) - _PAPER_TEST_SIZE))
        models = {run.params["model"] for run in runs}
        for group in splits + eligible_groups:
            if not group.ranked_runs and not target_run:
                continue
            resolved = [_resolve_run(reference, group, models) for reference in references]
            requested_runs = {run.id: run for run in resolved if run}
            if not references or (
                all(resolved) and len(requested_runs) > 1 and set(requested_runs) <= set(group.predictions)
            ):
                return cls(
                    group, [other for other in groups if other is not group], list(requested_runs.values()), target_run
                )
        raise InputError(
            "compare= takes two or more different, finished runs of this experiment that share subjects, labels and "
            "folds. `sweeps runs name=NAME` shows them in one table."
        )

    @property
    def store(self) -> Store:
        return self.group.store

    @property
    def cohort_metadata(self) -> CohortMetadata:
        return self.store.cohorts.load(self.lead.cohort_key)

    @property
    def target(self) -> Target:
        return self.cohort_metadata.target

    @property
    def metric(self) -> Metric:
        return self.group.metric

    @cached_property
    def learning_curves(self) -> list[LearningCurve]:
        curves = find_learning_curves(self.group, [self.group, *self.others])
        return sorted(curves, key=lambda curve: curve.points[-1][1].id != self.lead.id)

    @property
    def unreported_groups(self) -> list[Group]:
        """The other groups that are neither splits of this one nor points of its learning curves."""
        curve_groups = list_curve_groups(self.group, self.others) if self.learning_curves else []
        reported_keys = {group.key for group in (*self.splits, *curve_groups)}
        return [group for group in self.others if group.key not in reported_keys and group.ranked_runs]

    @cached_property
    def ranked(self) -> list[Run]:
        return [run for run in self.group.ranked_runs or self.group.scored_runs if run.id in self.group.predictions]

    @cached_property
    def selected(self) -> Run:
        """The run that the report is about: the one that was named, the primary one or the best."""
        target_id = self.target_run and self.target_run.id
        return next((run for run in self.group.runs if run.id == target_id), None) or self.group.lead_run

    @property
    def lead(self) -> Run:
        """`selected`, or if that is a search its winner."""
        return self.group.resolve_search(self.selected)

    @cached_property
    def estimate(self) -> Estimate:
        return self.group.estimate_run(self.selected)

    @property
    def headline_metrics(self) -> dict[str, Any]:
        return self.estimate.metrics

    @cached_property
    def study_groups(self) -> list[Group]:
        """All groups of the reported cohort, the reported one first."""
        identity = self.cohort_metadata.identity
        return [group for group in (self.group, *self.others) if group.cohort_metadata.identity == identity]

    @cached_property
    def validations(self) -> list[tuple[Run, Validation]]:
        """The external validations of this cohort's runs, those of the selected one first."""
        runs = [self.selected, self.lead, *(run for group in self.study_groups for run in group.runs)]
        unique_runs = {run.token: run for run in runs}.values()
        return [(run, validation) for run in unique_runs for validation in self.store.validations.load_all(run.token)]

    @cached_property
    def title_keys(self) -> list[str]:
        return find_distinguishing_keys([*self.ranked, self.lead])

    @cached_property
    def format_short_id(self) -> Callable[[Run], str]:
        """A function that returns a run's short ID."""
        return create_id_formatter(self.store)

    def format_run_title(self, run: Run) -> str:
        return format_title(run, self.title_keys)

    def get_predictions(self, run: Run) -> Predictions:
        return self.group.predictions[run.id]

    @cached_property
    def best_per_model(self) -> list[Run]:
        """The leading run, and then the best of each other model and feature type."""
        best: dict[tuple[str | None, ...], Run] = {}
        for run in (self.lead, *self.ranked):
            best.setdefault(tuple(map(run.params.get, ("model", "features", "reduction", "fusion"))), run)
        return [run for run in best.values() if run.status != "pruned" or run is self.lead]

    @property
    def compared_runs(self) -> list[Run]:
        return [run for run in self.requested_runs or self.best_per_model if self.metric.name in run.metrics]

    @cached_property
    def differences(self) -> list[Difference]:
        pairs = list(combinations(range(len(self.compared_runs)), 2))
        if not self.requested_runs and len(self.compared_runs) > _MAX_PAIRWISE_RUNS:
            pairs = [pair for pair in pairs if pair[0] == 0]
        return (
            compare_configurations([self.get_predictions(run) for run in self.compared_runs], pairs, self.metric)
            if pairs
            else []
        )

    @cached_property
    def splits(self) -> list[Group]:
        """The groups that differ only in `cv.test_size`, if there are several."""

        def get_match_key(group: Group) -> Any:
            return "cv.test_size" in group.runs[0].params and (
                group.cohort_metadata.subjects,
                group.cohort_metadata.labels,
                group.seed,
                group.train_fraction,
            )

        matching_groups = [
            group
            for group in (self.group, *self.others)
            if get_match_key(group) and get_match_key(group) == get_match_key(self.group)
        ]
        return (
            sorted(matching_groups, key=lambda group: -float(group.runs[0].params["cv.test_size"]))
            if matching_groups[1:]
            else []
        )


def _resolve_run(reference: str, group: Group, models: set[str]) -> Run | None:
    """Return the run that `reference` names. A model name resolves to its best run in `group`, or to None."""
    if reference in models:
        return next((run for run in group.ranked_runs if run.params["model"] == reference), None)
    try:
        run = find_run(group.store, reference)
    except InputError as error:
        raise InputError(f"compare: {error} {suggest_nearest(reference, models)}") from None
    return group.store.runs.get(run.experiment, run.search.get("winner", run.id)) or run
