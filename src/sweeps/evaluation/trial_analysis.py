"""Summarises a study's trials: which hyperparameters mattered, and which trials trade the objectives off best."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sweeps.core.process import silence_loggers
from sweeps.evaluation.studies import get_objective_sign

type Params = Mapping[str, int | float | str]

MIN_IMPORTANCE_TRIALS = 5
ALL_MODELS = "all models"


def infer_distributions(params: Sequence[Params]) -> dict[str, BaseDistribution]:
    """Return a distribution for each key that holds its values in all of `params`."""
    keys = dict.fromkeys(key for trial_params in params for key in trial_params)
    return {key: _infer_distribution([values[key] for values in params if key in values]) for key in keys}


def create_frozen_trial(
    params: Params, distributions: Mapping[str, BaseDistribution], **fields: Any
) -> optuna.trial.FrozenTrial:
    values = {
        key: str(value) if isinstance(distributions[key], CategoricalDistribution) else value
        for key, value in params.items()
    }
    return optuna.create_trial(params=values, distributions={key: distributions[key] for key in values}, **fields)


def compute_importances(params: Sequence[Params], scores: Sequence[float], model: str) -> dict[str, dict[str, float]]:
    """Return each hyperparameter's fraction of the explained variance of `scores`, largest first, by model.

    `model` is that of the trials without one in their `params`. `ALL_MODELS` has the keys that several models share.
    """
    models = [str(trial_params.get("model", model)) for trial_params in params]
    scopes = {name: [index for index, other in enumerate(models) if other == name] for name in models}
    scopes = ({ALL_MODELS: list(range(len(params)))} if len(scopes) > 1 else {}) | scopes
    importances = {
        name: _run_fanova([params[index] for index in indices], [scores[index] for index in indices])
        for name, indices in scopes.items()
        if len(indices) >= MIN_IMPORTANCE_TRIALS
    }
    return {name: fractions for name, fractions in importances.items() if fractions}


def find_pareto_front(metrics: Sequence[Mapping[str, float]], objectives: Sequence[str]) -> list[int]:
    """Return the indices of the `metrics` that no other equals or beats in all `objectives`, by the first."""
    losses = [[-get_objective_sign(name) * values[name] for name in objectives] for values in metrics]
    front: list[int] = []
    for index in sorted(range(len(losses)), key=losses.__getitem__):
        if not any(all(map(operator.le, losses[other], losses[index])) for other in front):
            front.append(index)
    return front


@silence_loggers("optuna")
def _run_fanova(params: Sequence[Params], scores: Sequence[float]) -> dict[str, float]:
    distributions = infer_distributions(params)
    keys = [key for key, entry in distributions.items() if not entry.single() and all(key in p for p in params)]
    if not keys or len(set(scores)) < 2:
        return {}
    study = optuna.create_study(direction="maximize")
    study.add_trials(
        create_frozen_trial(p, distributions, value=score) for p, score in zip(params, scores, strict=True)
    )
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=32, max_depth=6, seed=0)
    importances = optuna.importance.get_param_importances(study, evaluator=evaluator, params=keys)
    return {key: float(fraction) for key, fraction in importances.items()}


def _infer_distribution(values: Sequence[Any]) -> BaseDistribution:
    if any(isinstance(value, str) for value in values):
        return CategoricalDistribution(sorted(set(map(str, values))))
    low, high = min(values), max(values)
    distribution_class = IntDistribution if all(isinstance(value, int) for value in values) else FloatDistribution
    return distribution_class(low, high, log=low > 0 and high >= 20 * low)
