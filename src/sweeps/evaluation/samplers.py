"""Builds the Optuna sampler that a search's settings name."""

import inspect
from typing import Any

from optuna.samplers import BaseSampler, TPESampler

from sweeps.config.instantiation import instantiate
from sweeps.config.space import SAMPLER_CLASSES, Search
from sweeps.core.blueprints import resolve_target
from sweeps.core.errors import InputError

STARTUP_TRIALS = 5  # the number of finished trials before non-random sampling begins
_PREFIX = "search.sampler."


def create_sampler(search: Search, seed: int) -> BaseSampler:
    """Return the sampler. It gets `seed` unless it sets its own, as a resumed search must draw the same trials."""
    node = search.sampler
    node = {"_target_": f"optuna.samplers.{SAMPLER_CLASSES[node]}"} if isinstance(node, str) else node
    target = resolve_target(node, _PREFIX)
    parameters = inspect.signature(target).parameters
    defaults: dict[str, Any] = {"seed": seed % 2**32}
    if search.n_startup_trials is not None:
        if "n_startup_trials" not in parameters:
            raise InputError(f"search.n_startup_trials does not apply to search.sampler={search.sampler_name}.")
        defaults["n_startup_trials"] = search.n_startup_trials
    elif isinstance(search.sampler, str):
        defaults["n_startup_trials"] = STARTUP_TRIALS
    if target is TPESampler:
        defaults["constant_liar"] = True
    sampler = instantiate({**{key: value for key, value in defaults.items() if key in parameters}, **node}, _PREFIX)
    if not isinstance(sampler, BaseSampler):
        raise InputError(f"{_PREFIX}_target_: {node['_target_']} is not an Optuna sampler.")
    if search.objectives[1:] and search.sampler_name in ("cmaes", "CmaEsSampler"):
        raise InputError("search.sampler=cmaes takes one objective. For several, use tpe or gp.")
    return sampler
