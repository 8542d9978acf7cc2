"""Expands `experiment=standard_analyses` into the analyses that apply to a cohort."""

__lazy_modules__ = [
    "sweeps.cohort.load",
    "sweeps.cohort.tables.association",
    "sweeps.experiment.planning",
    "sweeps.experiment.plans",
]

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sweeps.cohort.load import create_table_source
from sweeps.cohort.tables.association import LEAKAGE_STRENGTH, measure_association
from sweeps.config.composition import compose_configurations
from sweeps.config.configuration import Configuration
from sweeps.config.presets import Grid
from sweeps.core.errors import InputError
from sweeps.core.process import silence_loggers
from sweeps.experiment.planning import create_plans
from sweeps.experiment.plans import Plan
from sweeps.sets import DATE, SITE
from sweeps.sets.splits import Scheme, Sites, Temporal
from sweeps.store import Store

PRESET = "standard_analyses"
BASELINES = ("linear", "svm", "forest", "gradient_boosting")
TRAIN_FRACTIONS = (0.25, 0.5)
_CURVE_REPEATS = 3
_PERMUTATIONS, _LINEAR_PERMUTATIONS = 99, 999
_MAX_PERMUTED_FOLD_SECONDS = 1.5  # for a slower model, or a search, the linear baseline is tested against chance
_SCHEMES: dict[str, tuple[str, Scheme]] = {SITE: ("sites", Sites()), DATE: ("temporal", Temporal())}
_MODEL_KEYS = ("model", "search", "pool", "reduction", "fusion")


def compose_study(
    overrides: Grid, config_dir: str | None, stored_config: Mapping[str, Any] | None, store: Store
) -> list[Configuration]:
    """Return `compose_configurations`, or for the preset its primary analysis followed by the others."""
    if PRESET not in overrides.get("experiment", ()):
        return compose_configurations(overrides, config_dir, stored_config)
    first, *others = compose_configurations(overrides, config_dir)
    if others or "analysis_role" in overrides:
        raise InputError(f"experiment={PRESET} takes one value for each key, and sets analysis_role itself.")
    with silence_loggers("sweeps"):  # the audit's notices come with the training
        [plan] = create_plans([first], store)
    assert plan
    # Without the preset, each run's command repeats that run alone.
    primary = {"model": [first.model_name]} | {key: values for key, values in overrides.items() if key != "experiment"}
    return [
        configuration
        for grid in _generate_grids(primary, plan)
        for configuration in compose_configurations(grid, config_dir)
    ]


def _generate_grids(overrides: Grid, plan: Plan) -> Iterator[Grid]:
    configuration, covariates = plan.configuration, plan.cohort.covariates
    primary = {key: values for key, values in overrides.items() if key != "permutations"}
    baseline = {key: values for key, values in primary.items() if key.lstrip("~").partition(".")[0] not in _MODEL_KEYS}
    baseline |= {"features": ["+".join(configuration.features)]}
    tests_primary = not plan.search and (
        "permutations" in overrides or plan.evaluation.cost.seconds <= _MAX_PERMUTED_FOLD_SECONDS
    )
    test = {"permutations": overrides.get("permutations", [_PERMUTATIONS if tests_primary else _LINEAR_PERMUTATIONS])}
    yield primary | (test if tests_primary else {}) | {"analysis_role": ["primary"]}
    is_bare_baseline = not any(key != "model" and key.partition(".")[0] in _MODEL_KEYS for key in primary)
    for model in BASELINES:
        if model != configuration.model_name or not is_bare_baseline:
            pool = {"pool": ["all"]} if min(plan.cohort.eligible_voxels.values(), default=2000) < 2000 else {}
            yield baseline | pool | {"model": [model]} | (test if model == "linear" and not tests_primary else {})
    sensitivity: Grid = {"analysis_role": ["sensitivity"]}
    if configuration.general.confounds or _list_confounds(plan):
        confounds = {"confounds": [[] if configuration.general.confounds else _list_confounds(plan)]}
        yield primary | confounds | sensitivity
        if configuration.model_name != "linear":
            yield baseline | {"model": ["linear"]} | confounds | sensitivity
    without_scheme = {
        key: values
        for key, values in primary.items()
        if key.partition(".")[0] != "cv" or key in ("cv.group", "cv.infer_groups")
    }
    for role, (name, scheme) in _SCHEMES.items():
        if (
            role in covariates
            and configuration.raw_config["choices"]["cv"] != name
            and (covariates[role].codes >= 0).all()
            and _can_split(scheme, plan)
        ):
            yield without_scheme | {"cv": [name], f"data.{role}": [covariates[role].name]} | sensitivity
    for fraction in TRAIN_FRACTIONS if configuration.cv.train_fraction == 1 and not plan.search else ():
        if _can_split(replace(configuration.cv, train_fraction=fraction), plan):  # type: ignore[type-var]
            repeats = min(_CURVE_REPEATS, configuration.cv.repeats)
            yield {**primary, "cv.train_fraction": [fraction], "cv.repeats": [repeats], **sensitivity}


def _list_confounds(plan: Plan) -> list[str]:
    """Return the columns of age and sex that are complete, and not nearly the label."""
    cohort = plan.cohort
    return [
        column.name
        for role, column in cohort.covariates.items()
        if role in ("age", "sex")
        and len(column.texts) > 1
        and not ((column.codes < 0) | column.non_numeric_mask).any()
        and measure_association(column, cohort.labels, cohort.target).strength < LEAKAGE_STRENGTH
    ]


def _can_split(scheme: Scheme, plan: Plan) -> bool:
    dataset, site = plan.evaluation.dataset, plan.cohort.covariates.get(SITE)
    covariates = {**dataset.subjects.covariates, **({SITE: create_table_source([site])} if site else {})}
    try:
        scheme.split(replace(dataset, subjects=replace(dataset.subjects, covariates=covariates)))
    except InputError:
        return False
    return True
