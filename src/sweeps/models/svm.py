"""A support vector machine. Inner folds choose its C, and turn its margins into logits."""

__lazy_modules__ = ["sklearn.svm"]

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR

from sweeps.core.errors import InputError
from sweeps.core.settings import Positive, settings
from sweeps.models import Cost
from sweeps.models.balancing import estimate_balancing_offset, estimate_class_offsets
from sweeps.models.classifier import FittedClassifier, compute_outputs, fit_estimator, standardise_inputs
from sweeps.models.principal import FittedLinear, PrincipalComponents
from sweeps.sets import Floats, TrainingSet
from sweeps.sets.splits import KFold, count_minority_groups

C_CANDIDATES = {"linear": (0.03, 0.3, 3.0, 30.0), "rbf": (0.3, 1.0, 3.0, 10.0)}  # for inputs with a total variance of 1
INNER_FOLDS = 5
MAX_RBF_SUBJECTS = 20_000
_MIN_SEPARATION = 0.2  # of the classes' inner margins, in standard deviations, so the slope stays positive


@settings
class SupportVectorMachine:
    kernel: Literal["linear", "rbf"] = "linear"
    c: Positive | None = None

    folds_per_chunk: ClassVar[int] = 50

    @property
    def uses_inner_products(self) -> bool:
        return self.kernel == "linear"

    def check(self, dataset: TrainingSet) -> None:
        if self.kernel == "rbf" and len(dataset) > MAX_RBF_SUBJECTS:
            raise InputError(f"model.kernel=rbf takes up to {MAX_RBF_SUBJECTS:,} subjects. Use model.kernel=linear.")

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        width = sum(widths.values()) if self.kernel == "rbf" else min(subject_count, sum(widths.values()))
        seconds = subject_count * (subject_count * (4e-7 + 5.5e-9 * width) if self.kernel == "rbf" else 1.6e-6 * width)
        return Cost(500_000_000 + 40 * subject_count * width, (0.05 + seconds) / (3 if self.c else 1))

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedLinear | FittedClassifier]:
        for training in training_sets:
            is_regression, output_count = training.target.kind == "regression", training.target.output_count
            if self.kernel == "rbf":
                inputs, centre, scale = standardise_inputs(training)
                template = SVR() if is_regression else SVC(class_weight="balanced")
                estimator, offset, slope = self._fit_tuned_estimator(template, inputs, training)
                yield FittedClassifier(centre, scale, estimator, offset, slope, output_count=output_count)
            elif len((components := PrincipalComponents(training)).decomposition.variances):
                options = {"dual": False, "intercept_scaling": 10, "tol": 1e-8 if output_count == 2 else 1e-4}
                template = (
                    LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.1, **options)
                    if is_regression
                    else LinearSVC(class_weight="balanced", **options)
                )
                estimator, offset, slope = self._fit_tuned_estimator(
                    template, components.decomposition.coordinates, training
                )
                weights, bias = np.atleast_2d(estimator.coef_).T, estimator.intercept_
                if output_count == 2:
                    weights, bias = weights[:, 0], bias[0]
                yield components.create_model(slope * weights, slope * (bias - offset))
            else:
                yield components.create_constant_model()

    def _fit_tuned_estimator(self, template: Any, inputs: Floats, training: TrainingSet) -> tuple[Any, Any, float]:
        """Return the estimator fitted with the best C, and the offset and slope that map its outputs to scores."""
        candidates, output_count = (self.c,) if self.c else C_CANDIDATES[self.kernel], training.target.output_count
        folds = KFold(folds=min(INNER_FOLDS, max(2, count_minority_groups(training))), repeats=1)
        outputs = np.zeros((len(candidates), len(training), *([] if output_count == 2 else [output_count])))
        needs_inner_folds = count_minority_groups(training) > 1 and (output_count > 1 or not self.c)
        for fold in folds.split(training) if needs_inner_folds else []:
            inner_training, inner_inputs = fold.select_training_set(training), np.delete(inputs, fold.test, axis=0)
            if count_minority_groups(inner_training):
                for candidate_outputs, c in zip(outputs, candidates, strict=True):
                    estimator = fit_estimator(template, inner_inputs, inner_training, C=c)
                    candidate_outputs[fold.test] = compute_outputs(estimator, inputs[fold.test], output_count)
        best, offset, slope = _SELECTORS[training.target.kind](outputs, training)
        return fit_estimator(template, inputs, training, C=candidates[best]), offset, slope


def _select_by_error(outputs: Floats, training: TrainingSet) -> tuple[int, float, float]:
    return int(np.abs(outputs[..., 0] - training.labels).mean(axis=1).argmin()), 0.0, 1.0


def _select_by_separation(margins: Floats, training: TrainingSet) -> tuple[int, float, float]:
    weights, signs = training.balancing_weights(), 2 * training.labels - 1
    mean_differences = 2 * margins @ (weights * signs) / len(training)
    stds = np.sqrt(sum(margins[:, training.labels == label].var(axis=1) for label in (0, 1)) / 2) + 1e-9
    best, slope = _select_best_separated(mean_differences, stds)
    return best, estimate_balancing_offset(margins[best], training.labels), slope if margins.any() else 1.0


def _select_by_pairwise_separation(margins: Floats, training: TrainingSet) -> tuple[int, Floats, float]:
    """Select as for two classes, on the differences between the margins of each pair of classes."""
    differences, variances = [], []
    for pair in combinations(range(training.target.output_count), 2):
        first, second = (np.subtract(*margins[:, training.labels == label].T[list(pair)]) for label in pair)
        differences.append(first.mean(axis=0) - second.mean(axis=0))
        variances += [first.var(axis=0), second.var(axis=0)]
    best, slope = _select_best_separated(np.mean(differences, axis=0), np.sqrt(np.mean(variances, axis=0)) + 1e-9)
    return best, estimate_class_offsets(margins[best], training.labels), slope if margins.any() else 1.0


def _select_best_separated(mean_differences: Floats, stds: Floats) -> tuple[int, float]:
    best = int(np.argmax(mean_differences / stds))
    return best, float(min(max(mean_differences[best] / stds[best], _MIN_SEPARATION) / stds[best], 100.0))


# Each takes the candidates' held-out outputs, and returns the best one's index, offset and slope.
_SELECTORS: dict[str, Callable[[Floats, TrainingSet], tuple[int, Any, float]]] = {
    "binary": _select_by_separation,
    "multiclass": _select_by_pairwise_separation,
    "regression": _select_by_error,
}
