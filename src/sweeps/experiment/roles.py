"""Decides each plan's role in its study. A role never changes in a way that would avoid the selection correction."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from sweeps.config.params import list_params
from sweeps.core.errors import InputError
from sweeps.experiment.plans import Plan
from sweeps.results.formatting import format_title
from sweeps.store import Store
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.runs import Declaration, Role, Run
from sweeps.tracking.uris import create_id_formatter

log = logging.getLogger(__name__)

_MIN_SHARED_FRACTION = 0.8  # of the smaller cohort's labelled subjects, from which results count for both
_LOCATION_KEYS = ("data.table", "data.images")


class Assignment(NamedTuple):
    role: Role
    declaration: Declaration = ""


def assign_roles(plans: Sequence[Plan], store: Store) -> dict[str, Assignment]:
    """Return the role of each plan, by its ID. Raise `InputError` for a second primary analysis of a cohort."""
    primary_cohorts = [p.cohort_metadata.identity for p in plans if p.configuration.general.analysis_role == "primary"]
    if len(set(primary_cohorts)) < len(primary_cohorts):
        raise InputError("analysis_role=primary is for one configuration of a cohort, and this command has several.")
    return {plan.id: _assign_role(plan, store) for plan in plans}


def _assign_role(plan: Plan, store: Store) -> Assignment:
    requested, is_explicit = (
        plan.configuration.general.analysis_role,
        "analysis_role" in plan.configuration.raw_config["typed"],
    )
    previous = store.runs.get(plan.configuration.experiment, plan.id)
    if previous and previous.role == "primary":
        if is_explicit and requested != "primary":
            log.warning("%s stays the primary analysis, as which it was declared.", format_title(previous))
        return Assignment("primary", previous.declaration)
    if requested == "primary":
        return Assignment("primary", _declare_primary(plan, previous, store))
    has_competed = (
        previous.role == "exploratory" and _has_results(previous)
        if previous
        else store.runs.removals.is_counted(plan.id)
    )
    if requested == "sensitivity" and has_competed:
        title = format_title(plan.create_run("configuration", "", ""))
        log.warning("%s stays exploratory: a run that has competed cannot become a sensitivity analysis.", title)
        return Assignment("exploratory")
    return Assignment(previous.role if previous and not is_explicit and requested == "exploratory" else requested)


def _declare_primary(plan: Plan, previous: Run | None, store: Store) -> Declaration:
    runs, cohort = store.runs.list_runs(), plan.cohort_metadata
    for run in runs:
        if (
            run.role == "primary"
            and not run.superseded
            and store.cohorts.load(run.cohort_key).identity == cohort.identity
        ):
            own_params = list_params(plan.configuration)
            differing_keys = {key for key, _ in run.params.items() ^ own_params.items()} - {*_LOCATION_KEYS}
            if differing_keys:
                run_id = create_id_formatter(store)(run)
                raise InputError(
                    f'This cohort has a primary analysis already: {format_title(run)}, in "{run.experiment}". Run this '
                    f"one with analysis_role=sensitivity, or remove that one with `sweeps remove run={run_id}`; the "
                    "next is then corrected for selection."
                )
            if run.data == plan.evaluation.data_key:  # the same analysis, with newer code or under another name
                return run.declaration
    if previous and _has_results(previous):
        return "promoted sensitivity" if previous.role == "sensitivity" else "promoted"
    if plan.search:
        return "search"
    if store.runs.removals.was_cohort_scored(cohort.identity):
        return "late"
    cohort_keys = {run.cohort_key for run in runs if _has_results(run)}
    cohort_keys |= store.runs.removals.list_scored_cohort_keys() & store.cohorts.list_keys()
    return "late" if any(_share_subjects(cohort, store.cohorts.load(key)) for key in cohort_keys) else "first"


def _has_results(run: Run) -> bool:
    return bool(run.metrics) or (run.start_time is not None and run.status != "failed")


def _share_subjects(first: CohortMetadata, second: CohortMetadata) -> bool:
    """Return whether the cohorts ask the same question of mostly the same subjects, with any order of classes."""
    first_pairs, second_pairs = (
        {
            (subject.lower(), cohort.classes[label] if cohort.classes else label)
            for subject, label in zip(cohort.subjects, cohort.labels, strict=True)
        }
        for cohort in (first, second)
    )
    shared_fraction = len(first_pairs & second_pairs) / min(len(first_pairs), len(second_pairs))
    return first.identity == second.identity or shared_fraction >= _MIN_SHARED_FRACTION
