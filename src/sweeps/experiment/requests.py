"""Trials that a user requests: in `search.initial_trials`, or with Optuna's `enqueue_trial` on a mirrored study."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sweeps.config.files import flatten_config
from sweeps.config.params import list_params
from sweeps.core.errors import InputError, format_list
from sweeps.core.settings import format_setting
from sweeps.experiment.plans import Plan
from sweeps.results.formatting import STACK_KEYS, STACK_PARAMS
from sweeps.store import Store
from sweeps.tracking.enqueued_trials import EnqueuedTrials, format_grid_study_name

log = logging.getLogger(__name__)


def read_request(plan: Plan, request: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the settings in `request` by full key, or raise an `InputError` that names its `source`."""
    values = flatten_config(request)
    models = plan.plans_by_model
    model = values.pop("model", None if plan.families else plan.configuration.model_name)
    if model not in models:
        raise InputError(f"{source}: {request} needs a model among {format_list(models)}.")
    if stack := {name: values.pop(name) for name in STACK_PARAMS if name in values}:
        keys = [key for key in STACK_KEYS if key in list_params(models[model].configuration)]
        if (
            not keys
            or len(stack) < len(STACK_PARAMS)
            or not all(isinstance(n, int) and 0 < n < 1e5 for n in stack.values())
        ):
            raise InputError(f"{source}: a stack of layers takes whole numbers for {format_list(STACK_PARAMS)}.")
        widths = np.geomspace(stack["first_width"], stack["last_width"], stack["depth"])
        values[keys[0]] = format_setting(widths.round().astype(int).tolist())
    values = {
        key
        if key in ("features", "pool") or key.startswith("reduction.")
        else f"model.{key.removeprefix('model.')}": value
        for key, value in values.items()
    }
    values = ({"model": model} if plan.families else {}) | values
    try:
        plan.create_trial(values)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return values


def iterate_enqueued(
    plan: Plan, waiting: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[Mapping[str, Any], dict[str, Any]]]:
    """Yield the parameters of each valid trial in `waiting`, and its settings. Log the others."""
    for params in waiting:
        try:
            yield params, read_request(plan, params, "An enqueued trial is left waiting")
        except InputError as error:
            log.warning("%s", error)


def add_enqueued_plans(planned: Sequence[Plan | None], store: Store) -> list[Plan]:
    """Return the distinct plans, and one for each trial that waits in a grid's study. It varies its model's first."""
    plans_by_study: dict[str, list[Plan]] = {}
    all_plans = list(filter(None, planned))
    for plan in (plan for plan in all_plans if not plan.search):
        plans_by_study.setdefault(format_grid_study_name(plan.configuration.experiment, plan.group), []).append(plan)
    for name, plans in plans_by_study.items():
        for params in EnqueuedTrials(store, name).read_if_changed():
            base = next((plan for plan in plans if plan.configuration.model_name == params.get("model")), plans[0])
            all_plans += [base.create_variant(values) for _, values in iterate_enqueued(base, [params])]
    return list({plan.id: plan for plan in all_plans}.values())
