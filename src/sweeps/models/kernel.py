"""Ridge regression in the feature space of a Gaussian kernel, tuned by its leave-one-group-out errors."""

from dataclasses import dataclass, field

import numpy as np

from sweeps.core.targets import merge_contrasts
from sweeps.models.linear import solve_ridge
from sweeps.models.principal import centre_gram, compute_eigenpairs, decompose_columns, decompose_gram
from sweeps.sets import Floats, Relevance, Subjects, TrainingSet

MAX_EXACT_SUBJECTS = 1500  # with more, the kernel is approximated from landmarks (Nyström's method)
LANDMARK_COUNT = 800
_MAX_GRADIENT_ROWS = 1000


@dataclass(frozen=True, eq=False)
class FittedKernelRidge:
    """`landmarks` are training rows. `coefficients` have a column for each output, or for two classes are a vector."""

    landmarks: Floats
    gamma: float
    coefficients: Floats
    bias: float | Floats
    curves: dict[str, Floats] = field(default_factory=dict)

    stores_training_data = True

    @property
    def parameter_count(self) -> int:
        return self.landmarks.size + self.coefficients.size

    def score(self, subjects: Subjects) -> Floats:
        sums = compute_kernel(subjects.matrix(), self.landmarks, self.gamma) @ self.coefficients + self.bias
        return np.outer(sums, [0, 1]) if sums.ndim == 1 else sums

    def relevance(self, training: TrainingSet) -> dict[str, Relevance]:
        contrasts = (
            self.coefficients[:, None]
            if self.coefficients.ndim == 1
            else self.coefficients @ training.target.contrasts.T
        )
        gradient = compute_kernel_gradient(training.subjects.matrix(), self.landmarks, self.gamma, contrasts)
        return training.subjects.split_by_feature(merge_contrasts(gradient))


def fit_kernel_ridge(training: TrainingSet) -> tuple[FittedKernelRidge, Floats]:
    """Return the model, and its left-out scores of `training`. The kernel's width is the mean distance of two rows."""
    inputs, sample_weights = training.subjects.matrix(), training.balancing_weights() / len(training)
    gamma = 0.5 / (float(inputs.var(axis=0, dtype=np.float64).sum()) or 1)
    if len(training) <= MAX_EXACT_SUBJECTS:
        landmarks, kernel = inputs, compute_kernel(inputs, inputs, gamma)
        decomposition = decompose_gram(centre_gram(kernel, sample_weights), sample_weights, np.float32)
        back_projection = decomposition.back_projection
    else:
        landmarks = inputs[training.random(0, 7).choice(len(training), LANDMARK_COUNT, replace=False)]
        kernel = compute_kernel(inputs, landmarks, gamma)
        values, vectors = compute_eigenpairs(compute_kernel(landmarks, landmarks, gamma))
        whitening = vectors / np.sqrt(values)
        decomposition = decompose_columns((kernel - sample_weights @ kernel) @ whitening, sample_weights)
        back_projection = whitening @ decomposition.back_projection
    weights, bias, held_out = solve_ridge(decomposition, training)
    coefficients = back_projection @ weights
    return FittedKernelRidge(landmarks, gamma, coefficients, bias - sample_weights @ kernel @ coefficients), held_out


def compute_kernel(inputs: Floats, landmarks: Floats, gamma: float) -> Floats:
    """Return exp(−`gamma` ‖input − landmark‖²), (inputs, landmarks)."""
    first, second = inputs.astype(np.float64), landmarks.astype(np.float64)
    exponents = first @ (2 * gamma * second.T)
    exponents -= gamma * np.einsum("ij,ij->i", first, first)[:, None]
    exponents -= gamma * np.einsum("ij,ij->i", second, second)
    return np.exp(exponents, out=exponents)


def compute_kernel_gradient(inputs: Floats, landmarks: Floats, gamma: float, coefficients: Floats) -> Floats:
    """Return the mean gradient of `compute_kernel(…) @ coefficients` over `inputs`, (outputs, columns)."""
    inputs = inputs[:: -(-len(inputs) // _MAX_GRADIENT_ROWS)]
    kernel = compute_kernel(inputs, landmarks, gamma)
    return (
        2
        * gamma
        / len(inputs)
        * ((coefficients.T * kernel.sum(axis=0)) @ landmarks - (kernel @ coefficients).T @ inputs)
    )
