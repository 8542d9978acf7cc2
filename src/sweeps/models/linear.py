"""Ridge regression, or for classes a regularised linear discriminant. Its penalty is tuned on the training rows alone.

Selecting the single best penalty is noisy with a hundred subjects. So each penalty is weighted by the tempered
likelihood of its leave-one-group-out predictions: with many subjects that converges to selecting the best.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from sweeps.core.settings import Positive, settings
from sweeps.models import Cost
from sweeps.models.principal import Decomposition, FittedLinear, PrincipalComponents
from sweeps.sets import Floats, Ints, TrainingSet

PENALTIES = np.logspace(-2, 3, 21)  # in units of the mean eigenvalue
_MAX_GROUP_SIZE = 100  # larger groups are split, as leaving one out costs the cube of its size
_TEMPERING_EXPONENT = 0.25
_CORRELATION_VARIANCE_FACTOR = 8.0
_MAX_CORRELATION = 0.99


@settings
class Ridge:
    penalty: Positive | None = None

    folds_per_chunk: ClassVar[int] = 100
    uses_inner_products: ClassVar[bool] = True

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        rank = min(subject_count, sum(widths.values()))
        gram_seconds = subject_count * sum(widths.values()) * (2e-9 + 1e-11 * subject_count)
        return Cost(
            400_000_000 + 60 * subject_count * rank, 0.005 + 4e-10 * subject_count * rank**2, setup=gram_seconds
        )

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedLinear]:
        return (fit_ridge(training, self.penalty)[0] for training in training_sets)


class RidgeSolution(NamedTuple):
    """Outputs are `coordinates @ weights + bias`. `held_out` are the scores of each group, fitted without it."""

    weights: Floats
    bias: float | Floats
    held_out: Floats


def fit_ridge(training: TrainingSet, penalty: float | None = None) -> tuple[FittedLinear, Floats]:
    """Return the model, and its leave-one-group-out scores of `training`."""
    components = PrincipalComponents(training)
    weights, bias, held_out = solve_ridge(components.decomposition, training, penalty)
    return components.create_model(weights, bias), held_out


def solve_ridge(decomposition: Decomposition, training: TrainingSet, penalty: float | None = None) -> RidgeSolution:
    if not len(decomposition.variances):
        shape = () if training.target.kind == "binary" else (training.target.output_count,)
        return RidgeSolution(np.zeros((0, *shape)), 0.0, np.zeros((len(training), training.target.output_count)))
    return _SOLVERS[training.target.kind](_RidgePath(decomposition, training, penalty))


class _RidgePath:
    """Ridge regressions on the principal coordinates of `training`, at all candidate penalties."""

    def __init__(self, decomposition: Decomposition, training: TrainingSet, penalty: float | None) -> None:
        self.training, self.coordinates = training, decomposition.coordinates
        self.sample_weights = training.balancing_weights() / len(training)
        self.group_ids, variances = _split_large_groups(training.group_ids), decomposition.variances
        self.gains = 1 / (
            variances[:, None] + variances.mean() * (PENALTIES if penalty is None else np.array([penalty]))
        )
        group_count = len(np.unique(training.group_ids))
        self.effective_size = group_count / len(training) / (self.sample_weights @ self.sample_weights)

    def regress(self, targets: Floats) -> tuple[Floats, Floats]:
        """Return the weights for centred `targets`, and their left-out predictions, with a column for each penalty."""
        coordinates, sample_weights, group_ids = self.coordinates, self.sample_weights, self.group_ids
        weights = self.gains * (coordinates.T @ (sample_weights * targets))[:, None]
        residuals = compute_left_out_residuals(
            coordinates, self.gains, sample_weights, targets[:, None] - coordinates @ weights, group_ids
        )
        # Leaving a group out biases the intercept against its label, which carries no information about the weights.
        intercept_bias = np.bincount(group_ids, sample_weights * targets) / (
            1 - np.bincount(group_ids, sample_weights)
        ).clip(1e-9)
        return weights, (targets + intercept_bias[group_ids])[:, None] - residuals

    def weigh_penalties(self, errors: Floats) -> Floats:
        """Return the penalties' tempered likelihoods, relative to the best, from their mean squared `errors`."""
        return (errors / errors.min()) ** (-_TEMPERING_EXPONENT * self.effective_size / 2)


def _solve_regression(path: _RidgePath) -> RidgeSolution:
    labels = path.training.labels
    weights, predictions = path.regress(targets := labels - labels.mean())
    penalty_weights = path.weigh_penalties(np.square(predictions - targets[:, None]).mean(axis=0) + 1e-30)
    shares = penalty_weights[:, None] / penalty_weights.sum()
    return RidgeSolution(weights @ shares, np.array([labels.mean()]), labels.mean() + predictions @ shares)


def _solve_two_classes(path: _RidgePath) -> RidgeSolution:
    weights, _, held_out = _fit_discriminant(path, 2.0 * path.training.labels - 1)
    return RidgeSolution(2 * weights, 0.0, np.outer(held_out, [0, 2]))


def _solve_several_classes(path: _RidgePath) -> RidgeSolution:
    """Fit a discriminant for each of the classes' optimal scores (Hastie et al. 1994), and add their logits."""
    labels, class_count = path.training.labels, path.training.target.output_count
    basis = np.linalg.qr(path.training.target.contrasts.T).Q * class_count**0.5
    covariances = path.coordinates.T @ (path.sample_weights[:, None] * basis[labels])
    _, rotation = np.linalg.eigh(covariances.T @ (path.gains[:, path.gains.shape[1] // 2, None] * covariances))
    class_scores = basis @ rotation
    discriminants = [_fit_discriminant(path, scores[labels]) for scores in class_scores.T]
    weights, separations, held_out = map(np.transpose, zip(*discriminants, strict=True))
    bias = -np.square(class_scores) @ separations / 2
    return RidgeSolution(weights @ class_scores.T, bias, held_out @ class_scores.T + bias)


def _fit_discriminant(path: _RidgePath, targets: Floats) -> tuple[Floats, float, Floats]:
    """Return weights w, a separation s and the left-out wx. A class with `targets` t has the logit t·wx − t²s/2."""
    weights, predictions = path.regress(targets)
    stds, correlations = _compute_std_and_correlation(predictions, targets, path.sample_weights)
    penalty_weights = path.weigh_penalties(1 - correlations**2) / stds
    std, correlation = _compute_std_and_correlation(predictions @ penalty_weights, targets, path.sample_weights)
    # Scores of variance 1 that correlate r with the targets have the slope r / (1 − r²). Near 0, r is only known to
    # its standard error; using it uncorrected would scale each fold differently.
    slope = np.sqrt(correlation**2 + _CORRELATION_VARIANCE_FACTOR / path.effective_size) / (1 - correlation**2)
    shares = penalty_weights / std * slope
    return weights @ shares, float(slope * correlation), predictions @ shares


_SOLVERS: dict[str, Callable[[_RidgePath], RidgeSolution]] = {
    "binary": _solve_two_classes,
    "multiclass": _solve_several_classes,
    "regression": _solve_regression,
}


def _compute_std_and_correlation(predictions: Floats, targets: Floats, sample_weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted standard deviation of `predictions`, and their clipped correlation with `targets`."""
    std = np.sqrt(sample_weights @ (predictions - sample_weights @ predictions) ** 2).clip(1e-12)
    return std, ((sample_weights * targets) @ predictions / std).clip(0, _MAX_CORRELATION)


def _split_large_groups(group_ids: Ints) -> Ints:
    """Return `group_ids` renumbered from 0, with groups larger than `_MAX_GROUP_SIZE` split."""
    order = np.argsort(group_ids, kind="stable")
    _, starts, sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    subgroup_ids = np.empty_like(group_ids)
    subgroup_ids[order] = np.cumsum((np.arange(len(group_ids)) - np.repeat(starts, sizes)) % _MAX_GROUP_SIZE == 0) - 1
    return subgroup_ids


def compute_left_out_residuals(
    coordinates: Floats, gains: Floats, sample_weights: Floats, residuals: Floats, group_ids: Ints
) -> Floats:
    """Return the leave-one-group-out residuals, (subjects, penalties), without refitting."""
    order = np.argsort(group_ids, kind="stable")
    _, starts, sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    left_out = np.empty_like(residuals)
    for size in np.unique(sizes):
        rows = order[starts[sizes == size, None] + np.arange(size)]
        if size == 1:
            single_rows = rows[:, 0]
            left_out[single_rows] = residuals[single_rows] / (
                1 - sample_weights[single_rows, None] * (1 + coordinates[single_rows] ** 2 @ gains)
            )
            continue
        block = coordinates[rows]
        for penalty_index, gain in enumerate(gains.T):
            hat_matrix = (1 + (block * gain) @ block.swapaxes(1, 2)) * sample_weights[rows][:, None]
            solution = np.linalg.solve((1 + 1e-12) * np.eye(size) - hat_matrix, residuals[rows, penalty_index, None])
            left_out[rows, penalty_index] = solution[..., 0]
    return left_out
