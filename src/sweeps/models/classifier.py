"""Any scikit-learn classifier or regressor, on standardised inputs."""

__lazy_modules__ = ["scipy.special", "sklearn.base", "sklearn.ensemble", "sklearn.exceptions"]

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning

from sweeps.core.errors import InputError
from sweeps.core.targets import merge_contrasts
from sweeps.models import Cost
from sweeps.models.balancing import estimate_balancing_offset, estimate_class_offsets
from sweeps.models.kernel import compute_kernel_gradient
from sweeps.models.regressors import convert_to_regressor
from sweeps.models.relevance import permute_inputs, sign_importances
from sweeps.models.trees import Trees
from sweeps.sets import TABLE, Floats, Relevance, Subjects, TrainingSet

_MIN_PROBABILITY = 1e-4
_MAX_ESTIMATORS = 100_000
_SUMMARY_MODULES = tuple(
    f"sklearn.{name}"
    for name in (
        "discriminant_analysis",
        "ensemble._bagging",
        "ensemble._forest",
        "ensemble._gb",
        "ensemble._hist",
        "linear_model",
        "naive_bayes",
        "tree",
    )
)


@dataclass(frozen=True, eq=False)
class FittedClassifier:
    """Scores are `slope` × (the estimator's outputs − `offset`). For two classes, its one output is the log-odds."""

    centre: Floats
    scale: Floats
    estimator: Any
    offset: float | Floats = 0.0
    slope: float = 1.0
    curves: dict[str, Floats] = field(default_factory=dict)
    output_count: int = 2

    @property
    def stores_training_data(self) -> bool:
        return not _holds_only_summaries(self.estimator)

    def score(self, subjects: Subjects) -> Floats:
        outputs = compute_outputs(self.estimator, (subjects.matrix() - self.centre) / self.scale, self.output_count)
        scores = self.slope * (outputs - self.offset)
        return np.outer(scores, [0, 1]) if scores.ndim == 1 else scores

    def portable(self) -> "FittedClassifier":
        """Return the form to export. scikit-learn's trees cannot be loaded safely, so a forest becomes `Trees`."""
        forest_classes = RandomForestClassifier, ExtraTreesClassifier, RandomForestRegressor, ExtraTreesRegressor
        is_forest = type(self.estimator) in forest_classes
        return replace(self, estimator=Trees.from_forest(self.estimator)) if is_forest else self

    def relevance(self, training: TrainingSet) -> dict[str, Relevance]:
        """Return the estimator's mean gradient, or its `feature_importances_`, or the effect of permuting inputs."""
        if hasattr(self.estimator, "feature_importances_"):
            return sign_importances(self.estimator.feature_importances_, training, self.score(training.subjects))
        inputs = (training.subjects.matrix() - self.centre) / self.scale
        gradient = _compute_mean_gradient(self.estimator, inputs)
        if gradient is None or len(gradient) != (1 if self.output_count <= 2 else self.output_count):
            return permute_inputs(self, training)
        gradient = training.target.contrasts @ gradient if self.output_count > 2 else gradient
        return training.subjects.split_by_feature(merge_contrasts(gradient))


@dataclass(frozen=True)
class Classifier:
    estimator: Any

    folds_per_chunk: ClassVar[int] = 10

    def __post_init__(self) -> None:
        if not is_classifier(self.estimator) and not is_regressor(self.estimator):
            raise InputError(f"model._target_: {type(self.estimator).__name__} is not a classifier or a regressor.")
        try:
            for component in (self.estimator, *self.estimator.get_params().values()):
                if hasattr(component, "_parameter_constraints"):
                    component._validate_params()
        except ValueError as error:
            raise InputError(f"model: {error}") from None
        for key, value in self.estimator.get_params().items():
            if key.endswith("n_estimators") and (value or 0) > _MAX_ESTIMATORS:
                raise InputError(f"model.{key}={value} is past the limit of {_MAX_ESTIMATORS:,}.")

    def check(self, dataset: TrainingSet) -> None:
        Classifier(self._get_template(dataset))  # validates a regressor's converted settings

    def _get_template(self, training: TrainingSet) -> Any:
        if training.target.kind == "regression":
            return convert_to_regressor(self.estimator)
        if not is_classifier(self.estimator):
            raise InputError(
                f"model._target_: {type(self.estimator).__name__} takes a number, and the label has classes."
            )
        return self.estimator

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        """Return the cost from the number of members and of features that each looks at: a forest's, or a bagging's."""
        width, params = sum(widths.values()), self.estimator.get_params(False)
        max_features = params.get("max_features") or width
        if isinstance(max_features, str):
            max_features = width**0.5
        elif isinstance(max_features, float):
            max_features *= width
        value_seconds = 6e-7 if "min_samples_leaf" in params else 2.5e-7
        seconds = (params.get("n_estimators") or 1) * (1.7e-3 + value_seconds * subject_count * max_features)
        return Cost(300_000_000 + subject_count * (24 * width + 30_000), seconds)

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedClassifier]:
        for training in training_sets:
            inputs, centre, scale = standardise_inputs(training)
            estimator = fit_estimator(self._get_template(training), inputs, training)
            offset = _estimate_prior_offset(estimator, inputs, training)
            if training.target.kind == "binary":
                offset += _estimate_forest_offset(estimator, inputs, training, float(offset))
            yield FittedClassifier(centre, scale, estimator, offset, output_count=training.target.output_count)


def _compute_mean_gradient(estimator: Any, inputs: Floats) -> Floats | None:
    """Return the gradient of each output, (outputs, inputs), of a linear or RBF estimator or a bagging of them."""
    if hasattr(estimator, "estimators_features_"):
        total = None
        for member, columns in zip(estimator.estimators_, estimator.estimators_features_, strict=True):
            gradient = _compute_mean_gradient(member, inputs[:, columns])
            if gradient is None or (total is not None and len(gradient) != len(total)):
                return None
            total = np.zeros((len(gradient), inputs.shape[1])) if total is None else total
            np.add.at(total.T, columns, gradient.T)
        return total
    if hasattr(estimator, "dual_coef_") and len(getattr(estimator, "classes_", ())) > 2:  # outputs by pair of classes
        return None
    if getattr(estimator, "kernel", None) == "rbf" and hasattr(estimator, "support_vectors_"):
        return compute_kernel_gradient(inputs, estimator.support_vectors_, estimator._gamma, estimator.dual_coef_.T)
    return np.atleast_2d(estimator.coef_) if hasattr(estimator, "coef_") else None


def _holds_only_summaries(estimator: Any) -> bool:
    """Return whether `estimator` and its nested estimators are scikit-learn types that store no training rows."""
    module = type(estimator).__module__
    is_summary_type = module.startswith(_SUMMARY_MODULES) or (
        module.startswith("sklearn.") and type(estimator).__name__ in ("LinearSVC", "LinearSVR")
    )
    return is_summary_type and all(
        _holds_only_summaries(parameter)
        for parameter in estimator.get_params(False).values()
        if hasattr(parameter, "fit")
    )


def standardise_inputs(training: TrainingSet) -> tuple[Floats, Floats, Floats]:
    """Return the standardised training inputs, their centre and their scale. Table columns are already scaled."""
    inputs = training.subjects.matrix()
    centre, scale = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
    sources = training.subjects.features
    scale[np.repeat([name == TABLE for name in sources], [source.width for source in sources.values()])] = 1
    return (inputs - centre) / scale, centre, scale


def fit_estimator(template: Any, inputs: Floats, training: TrainingSet, **settings: Any) -> Any:
    """Fit a clone of `template` with `settings`. Each unset `random_state` is taken from `training.seed`."""
    estimator = clone(template)
    unseeded_keys = [
        key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None
    ]
    estimator.set_params(**dict.fromkeys(unseeded_keys, training.seed % 2**32), **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return estimator.fit(inputs, training.labels)


def compute_outputs(estimator: Any, inputs: Floats, output_count: int) -> Floats:
    """Return the predicted numbers, the decision function, or else the logits of the predicted classes.

    The shape is (subjects, `output_count`), except that two classes give one vector.
    """
    if output_count == 1:
        return estimator.predict(inputs).astype(np.float64).reshape(-1, 1)
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(inputs).astype(np.float64)
    if hasattr(estimator, "predict_proba"):
        probabilities = estimator.predict_proba(inputs)
    else:
        probabilities = np.eye(output_count)[estimator.predict(inputs)]
    return _compute_log_odds(probabilities[:, 1]) if output_count == 2 else np.log(probabilities + _MIN_PROBABILITY)


def _compute_log_odds(probability: Floats) -> Floats:
    probability = _MIN_PROBABILITY + (1 - 2 * _MIN_PROBABILITY) * probability.astype(np.float64)
    return np.log(probability / (1 - probability))


def _estimate_forest_offset(estimator: Any, inputs: Floats, training: TrainingSet, offset: float) -> float:
    """Return the class ratio's bias in a bagged forest's log-odds beyond `offset`, from out-of-bag predictions."""
    if not (isinstance(estimator, RandomForestClassifier | ExtraTreesClassifier) and estimator.bootstrap):
        return 0.0
    totals, counts = np.zeros((2, len(inputs)))
    inputs = np.ascontiguousarray(inputs, np.float32)
    for tree, sampled_rows in zip(estimator.estimators_, estimator.estimators_samples_, strict=True):
        rows = np.flatnonzero(np.bincount(sampled_rows, minlength=len(inputs)) == 0)
        totals[rows] += tree.predict_proba(inputs[rows], check_input=False)[:, 1]
        counts[rows] += 1
    has_prediction = counts > 0
    return estimate_balancing_offset(
        _compute_log_odds(totals[has_prediction] / counts[has_prediction]) - offset, training.labels[has_prediction]
    )


def _estimate_prior_offset(estimator: Any, inputs: Floats, training: TrainingSet) -> float | Floats:
    """Return the bias that the class ratio of `training` adds to the estimator's output."""
    if not is_classifier(estimator):
        return 0.0
    is_balanced = any(
        key.endswith("class_weight") and str(value).startswith("balanced")
        for key, value in estimator.get_params().items()
    )
    if is_balanced and training.target.kind == "binary":
        return 0.0
    if hasattr(estimator, "decision_function"):
        margins, first_rows = compute_outputs(estimator, inputs, training.target.output_count), slice(50)
        logits = np.outer(margins[first_rows], [0, 1]) if margins.ndim == 1 else margins[first_rows]
        if not hasattr(estimator, "predict_proba") or not np.allclose(
            estimator.predict_proba(inputs[first_rows]), softmax(logits, axis=1), atol=1e-4
        ):  # margins, not logits
            if margins.ndim == 2:
                return estimate_class_offsets(margins, training.labels)
            return float(np.average(margins, weights=training.balancing_weights()))
    if is_balanced:
        return 0.0
    log_priors = training.log_priors()
    return float(log_priors @ [-1, 1]) if len(log_priors) == 2 else log_priors
