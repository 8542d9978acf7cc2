"""From scores to decisions: thresholds, predictive values, net benefit and calibration."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sweeps.sets import Floats, Ints
from sweeps.stats.covariates import fit_logistic
from sweeps.stats.predictions import Predictions


def choose_threshold(predictions: Predictions, name: str, minimum: float) -> float:
    """Return the score above which a subject is positive, such that `name` just reaches `minimum` when held out.

    `name` is "sensitivity" or "specificity". The threshold lies halfway between two subjects' scores.
    """
    scores, labels = predictions.pool_repeats()
    sign, label = (-1, 1) if name == "sensitivity" else (1, 0)
    limit = np.quantile(sign * scores[labels == label], minimum, method="inverted_cdf")
    beyond = sign * scores[sign * scores > limit]
    return float(sign * (limit + (beyond.min() if len(beyond) else limit + 1)) / 2)


def apply_threshold(predictions: Predictions, threshold: float) -> Predictions:
    return replace(predictions, scores=predictions.scores - threshold)


def compute_predictive_values(metrics: Mapping[str, Any], prevalence: float) -> dict[str, Any]:
    """Return `ppv` and `npv` at `prevalence`. Their `intervals` take both rates at the same end of their own."""
    sensitivity, specificity = (
        np.array([metrics[n], *metrics["intervals"][n]]) for n in ("sensitivity", "specificity")
    )
    true_positive, true_negative = sensitivity * prevalence, specificity * (1 - prevalence)
    values = {
        "ppv": (true_positive / (true_positive + 1 - prevalence - true_negative).clip(1e-12)).tolist(),
        "npv": (true_negative / (true_negative + prevalence - true_positive).clip(1e-12)).tolist(),
    }
    estimates = {name: triple[0] for name, triple in values.items()}
    return {"prevalence": prevalence, **estimates, "intervals": {name: triple[1:] for name, triple in values.items()}}


def compute_net_benefit(log_odds: Floats, labels: Ints, prevalence: float, risks: Floats) -> Floats:
    """Return the net benefit (Vickers and Elkin 2006) of acting from each of `risks`, given balanced `log_odds`."""
    cuts = np.log(risks / (1 - risks) * (1 - prevalence) / prevalence)
    false_rate, true_rate = (
        1 - np.searchsorted(np.sort(log_odds[labels == c]), cuts) / np.sum(labels == c) for c in (0, 1)
    )
    return true_rate * prevalence - false_rate * (1 - prevalence) * risks / (1 - risks)


def measure_calibration(log_odds: Floats, labels: Ints) -> dict[str, float]:
    """Return the slope and intercept of a class-balanced logistic regression on `log_odds`: ideally 1 and 0."""
    design, weights = np.column_stack([np.ones(len(labels)), log_odds]), len(labels) / 2 / np.bincount(labels)[labels]
    return dict(
        zip(("intercept", "slope"), fit_logistic(design, labels == 1, weights[:, None])[:, 0].tolist(), strict=True)
    )
