"""Binds configurations to their cohorts, and validates them before training starts."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from sweeps.cohort.load import Audit, Cohort, Roles, audit_cohort
from sweeps.cohort.settings import ALL_MAPS, DEFAULT_MAP
from sweeps.cohort.tables.selection import format_drop_advice
from sweeps.config.configuration import Configuration, split_features
from sweeps.config.space import Search
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, UnusableRowsError, format_count, format_list
from sweeps.core.files import compute_digest, read_cached, write_text
from sweeps.core.settings import describe_settings
from sweeps.experiment.plans import ANY_MAP, Plan
from sweeps.experiment.requests import read_request
from sweeps.sets import TABLE
from sweeps.sets.splits import Fold
from sweeps.store import Store
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.migration import list_keys_with_site

log = logging.getLogger(__name__)


def create_plans(configurations: Sequence[Configuration], store: Store) -> list[Plan | None]:
    """Return a plan for each configuration, or None where the cohort lacks its features.

    Raises one `InputError` that lists every problem with the cohorts, or else with the configurations.
    """
    configurations = _resolve_renamed_experiments(configurations, store)
    members = [member for configuration in configurations for member in configuration.families or [configuration]]
    member_plans = iter(_create_member_plans(members, store))
    plans: list[Plan | None] = []
    diagnostics = Diagnostics()
    for configuration in configurations:
        if configuration.families:
            families = tuple(filter(None, islice(member_plans, len(configuration.families))))
            plans.append(replace(families[0], configuration=configuration, families=families) if families else None)
        else:
            plans.append(next(member_plans))
        if (plan := plans[-1]) and plan.search:
            with diagnostics.collect_problems():
                _check_search(plan, plan.search)
    diagnostics.raise_problems()
    return plans


def _resolve_renamed_experiments(configurations: Sequence[Configuration], store: Store) -> list[Configuration]:
    names = {name: store.runs.resolve_name(name) for name in {config.experiment for config in configurations}}
    return [
        config
        if names[config.experiment] == config.experiment
        else config.from_config(config.raw_config | {"name": names[config.experiment]})
        for config in configurations
    ]


def _create_member_plans(configurations: Sequence[Configuration], store: Store) -> list[Plan | None]:
    diagnostics, cohorts = Diagnostics(), _load_cohorts(configurations, store)
    metadata = {id(cohort): CohortMetadata.from_cohort(cohort) for cohort in set(cohorts)}
    splits: dict[str, list[Fold]] = {}
    plans: list[Plan | None] = []
    notices, keys_with_site = [], list_keys_with_site(store.runs.list_runs())
    for configuration, cohort in zip(configurations, cohorts, strict=True):
        with diagnostics.collect_problems():
            if configuration.features == (DEFAULT_MAP,):
                loaded = [name for name in (cohort.default_feature, *cohort.features) if name in cohort.features]
                configuration = configuration.apply_overrides({"features": loaded[0]}, as_overrides=False)
            if not set(configuration.features) <= set(cohort.features):
                plans.append(None)
                continue
            seed, cv = configuration.general.seed, configuration.cv
            if (key := compute_digest(id(cohort), seed, describe_settings(cv))) not in splits:
                splits[key] = _split_cohort(configuration, cohort)
            plans.append(plan := Plan.create(configuration, cohort, metadata[id(cohort)], splits[key], keys_with_site))
            notices.append(_check_first_fold(plan))
    diagnostics.raise_problems()
    if skipped := [c for c, plan in zip(configurations, plans, strict=True) if plan is None]:
        missing_features = format_list(dict.fromkeys("+".join(config.features) for config in skipped))
        if not any(plans):
            raise InputError(f"This preset needs maps that the cohort lacks: {missing_features}.")
        log.warning(
            "Left out, as the cohort lacks their maps: %s (%s).",
            format_count(len(skipped), "configuration"),
            missing_features,
        )
    for notice in dict.fromkeys([*filter(None, notices), *_generate_notices([plan for plan in plans if plan])]):
        log.warning("%s", notice)
    return plans


def _load_cohorts(configurations: Sequence[Configuration], store: Store) -> list[Cohort]:
    """Return each configuration's cohort. A cohort is read once, with all features that any configuration needs."""
    roles = [Roles(config.cv.group, config.general.confounds, config.cv.infer_groups) for config in configurations]
    keys = [
        compute_digest(describe_settings(config.data), describe_settings(role))
        for config, role in zip(configurations, roles, strict=True)
    ]
    audits = {}
    for key in dict.fromkeys(keys):
        requested_features = {
            name
            for config, cohort_key in zip(configurations, keys, strict=True)
            if cohort_key == key
            for name in _list_requested_features(config)
        }
        audits[key] = audit_cohort(
            configurations[keys.index(key)].data, requested_features, store.cache, roles[keys.index(key)]
        )
    _log_audit_notices(list(audits.values()), store)
    Diagnostics([problem for audit in audits.values() for problem in audit.diagnostics.problems]).raise_problems()
    return [cohort for key in keys if (cohort := audits[key].cohort)]


def _log_audit_notices(audits: Sequence[Audit], store: Store) -> None:
    """Log the notices. Those of a cohort that an earlier command showed are only counted."""
    notices = list(dict.fromkeys(notice for audit in audits for notice in audit.diagnostics.notices))
    cohorts = [audit.cohort for audit in audits if audit.cohort]
    path = store.cache / "notices" / f"{compute_digest(sorted({cohort.key for cohort in cohorts}))}.json"
    seen = (read_cached(path) or []) if len(cohorts) == len(audits) and store.runs.list_runs() else []
    new_notices = [notice for notice in notices if compute_digest(notice) not in seen]
    for notice in new_notices:
        log.warning("%s", notice)
    if seen_count := len(notices) - len(new_notices):
        log.info("%s on this cohort shown earlier; `sweeps check` repeats them.", format_count(seen_count, "note"))
    if new_notices and len(cohorts) == len(audits) and log.isEnabledFor(logging.WARNING):
        write_text(path, json.dumps([*seen, *map(compute_digest, new_notices)]), durable=False)


def _list_requested_features(configuration: Configuration) -> list[str]:
    dimension = configuration.space.get("features")
    if dimension == ANY_MAP or configuration.raw_config.get("optional_features"):
        return [ALL_MAPS]
    if dimension:
        return [name for option in dimension.list_extremes() for name in split_features(option)]
    return list(configuration.features)


def _check_search(plan: Plan, search: Search) -> None:
    from sweeps.evaluation.studies import draw_trials  # which imports Optuna

    draw_trials(replace(search, trials=1), plan.conditional_space, plan.seed)
    for values in search.initial_trials:
        read_request(plan, values, "search.initial_trials")
    if not plan.space and not plan.families:
        raise InputError(
            f"There is nothing to search: model={plan.configuration.model_name} has no space, or every key of it is "
            "fixed. Give a key some choices or a range, e.g. pool=500,1000 or 'pool=interval(100,5000)'."
        )
    if plan.configuration.general.permutations:
        raise InputError(
            "permutations= would test the search's winner as if it had been chosen beforehand. Leave it out and read "
            "the search's interval, or test a configuration that you fixed in advance, such as model=auto."
        )
    for family in plan.plans_by_model.values():
        baseline_values = {key: dimension.list_extremes()[0] for key, dimension in family.space.items()}
        for key, dimension in family.space.items():
            for value in dimension.list_extremes():
                family.create_trial({**baseline_values, key: value})
        _check_first_fold(family.create_trial(baseline_values))


def _split_cohort(configuration: Configuration, cohort: Cohort) -> list[Fold]:
    try:
        return configuration.cv.split(cohort.create_dataset([], configuration.general.seed))
    except UnusableRowsError as error:
        advice = format_drop_advice(configuration.data, [cohort.subjects[row] for row in error.rows])
        raise InputError(f"{error} {advice}") from None


def _check_first_fold(plan: Plan) -> str | None:
    return plan.evaluation.pipeline.check_fold(plan.evaluation.folds[0].select_training_set(plan.evaluation.dataset))


def _generate_notices(plans: Sequence[Plan]) -> Iterator[str]:
    configurations = [plan.configuration for plan in plans]
    override_keys = {
        key for config in configurations for key, value in config.raw_config["typed"].items() if value is not None
    }
    if "pool" in override_keys and not any(config.pool or "features" in config.space for config in configurations):
        models = format_list(
            dict.fromkeys(config.model_name for config in configurations if config.features != (TABLE,))
        )
        reason = f"model={models} takes whole maps" if models else "a pool is drawn from maps, and all columns are used"
        yield f"pool= has no effect here: {reason}."
    if (keys := sorted(key for key in override_keys if key.startswith("table."))) and not any(
        TABLE in config.features or "features" in config.space for config in configurations
    ):
        yield f"{format_list(keys)} has no effect here, as the table is not among the features. Try features=gmd+table"
    if any(c.general.fusion == "late" for c in configurations) and not any(
        config.fuses_late or "features" in config.space for config in configurations
    ):
        yield "fusion=late has no effect here, as there is one feature. Try features=gmd+table"
    if any(plan.configuration.general.harmonize and _has_unseen_sites(plan) for plan in plans):
        yield (
            "ComBat cannot estimate a site that training has not seen twice. Its subjects are scored as they are, by a "
            "model whose training sites were all moved to their common mean and spread."
        )


def _has_unseen_sites(plan: Plan) -> bool:
    sites = plan.evaluation.dataset.subjects.get_site_codes()
    test_sets = [fold.test for fold in plan.evaluation.folds if fold.repeat == 0]
    return any(
        np.bincount(np.delete(sites, test), minlength=sites.max() + 1)[sites[test]].min() < 2 for test in test_sets
    )
