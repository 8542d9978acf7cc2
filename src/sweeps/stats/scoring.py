"""How each kind of label is scored: its metrics, their chance level and uncertainty, and what else summarises it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeps.core.errors import InputError, suggest_nearest
from sweeps.core.targets import Labels, Target
from sweeps.sets import Floats
from sweeps.stats.covariates import measure_overlap, measure_residual_variation
from sweeps.stats.metrics import (
    COVARIATE_BALANCED,
    METRICS,
    Metric,
    compute_binary_metrics,
    compute_multiclass_metrics,
    compute_regression_metrics,
)


@dataclass(frozen=True)
class Scoring:
    """`names` are those of all metrics. `main_names` are the ones that tables show, the default first.

    Under cross-validation each subject also trains the others' models, which resampling the scores does not capture.
    Standard errors are then multiplied by `cross_validation_factor`.
    """

    names: tuple[str, ...]
    main_names: tuple[str, ...]
    compute_weighted: Callable[[Floats, Labels, Floats, bool], dict[str, Floats]]
    get_chance: Callable[[Mapping[str, Any]], float]  # of the default metric, from a summary
    cross_validation_factor: float
    balanced_name: str = "covariate_balanced_auc"
    balanced_chance: float = 0.5
    measure_overlap: Callable[[Floats, Labels], tuple[float, bool]] = measure_overlap

    @property
    def default_metric(self) -> Metric:
        return METRICS[self.main_names[0]]

    def find_metric(self, name: str | None) -> Metric:
        if name in (COVARIATE_BALANCED, self.balanced_name):
            return METRICS[self.balanced_name]
        if name is not None and name not in self.names:
            hint = suggest_nearest(name, [*self.names, COVARIATE_BALANCED])
            raise InputError(f"metric={name} does not apply to this label. {hint}")
        return METRICS[name] if name else self.default_metric

    def list_main_names(self, metric: Metric) -> list[str]:
        """Return the names of the metrics that a table ranked by `metric` shows."""
        return list(dict.fromkeys([metric.name, *self.main_names]))

    def compute_metrics(self, scores: Floats, labels: Labels) -> dict[str, float]:
        """Return the metrics of one set of `scores`, omitting those that are undefined for these `labels`."""
        metrics = self.compute_weighted(scores, labels, np.ones((len(labels), 1)), False)
        return {name: float(values[0]) for name, values in metrics.items() if np.isfinite(values[0])}


_SCORINGS = {
    "binary": Scoring(
        ("auc", "balanced_accuracy", "sensitivity", "specificity", "accuracy", "precision", "pr_auc", "f1", "mcc"),
        ("auc", "balanced_accuracy", "sensitivity", "specificity"),
        compute_binary_metrics,
        lambda summary: 0.5,
        2**0.5,
    ),
    "multiclass": Scoring(
        names := ("auc", "balanced_accuracy", "accuracy"), names, compute_multiclass_metrics, lambda summary: 0.5, 1.15
    ),
    "regression": Scoring(
        errors := ("mae", "rmse", "r2", "pearson_r"),
        errors,
        compute_regression_metrics,
        lambda summary: summary["dummy_mae"],
        1.1,
        "partial_r",
        0.0,
        measure_residual_variation,
    ),
}


def get_scoring(target: Target) -> Scoring:
    return _SCORINGS[target.kind]
