"""Turns a model's scores into the columns of `sweeps predict`, by what its held-out predictions showed."""

__lazy_modules__ = ["scipy.optimize", "scipy.special", "sklearn.linear_model"]

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

from sweeps.sets import Floats
from sweeps.stats.predictions import Predictions

INTERVAL_COVERAGE = 0.9
_MAX_SLOPE = 100


class Calibration(Protocol):
    @classmethod
    def fit(cls, predictions: Predictions) -> Self: ...

    def compute_logits(self, scores: Floats) -> Floats:
        """Return the calibrated `scores`, for equally common classes. A number stays as it is."""
        ...

    def build_columns(self, scores: Floats, labels: Floats | None, about: Mapping[str, Any]) -> dict[str, Any]:
        """Return arrays by column name. `labels` are NaN where unknown, and `about` is the bundle's metadata."""
        ...


@dataclass(frozen=True)
class BinaryCalibration:
    """Platt scaling: the log-likelihood ratio is `slope` × score + `intercept`. Above `threshold` is positive."""

    slope: float
    intercept: float
    threshold: float = 0.0

    @classmethod
    def fit(cls, predictions: Predictions) -> Self:
        scores, labels = predictions.pool_repeats()
        spread = float(scores.std()) or 1.0
        weights = np.full(len(labels), 1 / predictions.repeat_count)  # repeats add no subjects
        regression = LogisticRegression(class_weight="balanced").fit(scores[:, None] / spread, labels, weights)
        slope = float(regression.coef_[0, 0]) / spread
        return cls(slope, float(regression.intercept_[0])) if slope > 0 else cls(0.0, 0.0)

    def compute_logits(self, scores: Floats) -> Floats:
        return self.slope * scores + self.intercept

    def compute_probabilities(self, scores: Floats, prevalence: float) -> Floats:
        return expit(self.compute_logits(scores) + np.log(prevalence / (1 - prevalence)))

    def build_columns(self, scores: Floats, labels: Floats | None, about: Mapping[str, Any]) -> dict[str, Any]:
        predicted = (scores > self.threshold).astype(int)
        return {
            "score": scores,
            "predicted": predicted,
            "class": np.array(about["classes"], object)[predicted],
            "probability": self.compute_probabilities(scores, about["prevalence"]),
            **({} if labels is None else {"label": _look_up_labels([0, 1], labels)}),
            "probability_threshold": self.compute_probabilities(
                np.full(len(scores), self.threshold), about["prevalence"]
            ),
        }


@dataclass(frozen=True)
class ClassCalibration:
    """Temperature scaling. Like the predicted class, the probabilities take all classes as equally common."""

    slope: float

    @classmethod
    def fit(cls, predictions: Predictions) -> Self:
        scores, labels = predictions.pool_repeats()
        weights = 1 / np.bincount(labels)[labels]

        def compute_loss(slope: float) -> float:
            return float(predictions.target.compute_losses(slope * scores, labels) @ weights)

        return cls(float(minimize_scalar(compute_loss, bounds=(1e-3, _MAX_SLOPE)).x))

    def compute_logits(self, scores: Floats) -> Floats:
        return self.slope * scores

    def build_columns(self, scores: Floats, labels: Floats | None, about: Mapping[str, Any]) -> dict[str, Any]:
        classes, probabilities = about["classes"], softmax(self.compute_logits(scores), axis=1)
        return {
            "predicted": np.array(classes, object)[scores.argmax(axis=1)],
            **{f"probability_{name}": values for name, values in zip(classes, probabilities.T, strict=True)},
            **({} if labels is None else {"label": _look_up_labels(classes, labels)}),
        }


@dataclass(frozen=True)
class ResidualCalibration:
    """An interval lies from `lower` to `upper` around a prediction, and errors average `slope` × label + `intercept`.

    Subtracting that line is the correction of Beheshti et al. (2019).
    """

    lower: float
    upper: float
    slope: float
    intercept: float
    label_range: tuple[float, float]
    label_mean: float

    @classmethod
    def fit(cls, predictions: Predictions) -> Self:
        scores, labels = predictions.pool_repeats()
        subject_count = len(np.unique(predictions.group_ids[predictions.is_scored.any(axis=0)]))
        tail = max(0, 1 - INTERVAL_COVERAGE * (1 + 1 / subject_count)) / 2  # as in conformal prediction
        lower, upper = np.quantile(labels - scores, [tail, 1 - tail]).tolist()
        errors, mean = scores - labels, float(labels.mean())
        slope = float(errors @ (labels - mean) / (np.square(labels - mean).sum() or 1))
        label_range = float(predictions.labels.min()), float(predictions.labels.max())
        return cls(lower, upper, slope, float(errors.mean()) - slope * mean, label_range, mean)

    def compute_logits(self, scores: Floats) -> Floats:
        return scores

    def correct_errors(self, scores: Floats, labels: Floats) -> Floats:
        return scores - labels - (self.slope * labels + self.intercept)

    def build_columns(self, scores: Floats, labels: Floats | None, about: Mapping[str, Any]) -> dict[str, Any]:
        columns = {
            "predicted": scores,
            "prediction_lower": scores + self.lower,
            "prediction_upper": scores + self.upper,
        }
        if labels is None:
            return columns
        errors = {
            "prediction_error": scores - labels,
            "prediction_error_corrected": self.correct_errors(scores, labels),
        }
        return columns | {
            name: np.where(np.isnan(labels), np.array(None), values)
            for name, values in {"label": labels, **errors}.items()
        }


def fit_calibration(predictions: Predictions) -> Calibration:
    classes: dict[str, type[Calibration]] = {
        "binary": BinaryCalibration,
        "multiclass": ClassCalibration,
        "regression": ResidualCalibration,
    }
    return classes[predictions.target.kind].fit(predictions)


def _look_up_labels(values: list[Any], labels: Floats) -> Any:
    return np.array([*values, None], object)[np.nan_to_num(labels, nan=-1).astype(int)]
