"""The records paper's network: dense ReLU layers with dropout, trained by Adam."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from sweeps.core.settings import settings
from sweeps.models import Cost
from sweeps.models.balancing import estimate_network_offset
from sweeps.models.classifier import standardise_inputs
from sweeps.models.dense import Layers, compute_activations, compute_attribution
from sweeps.models.mlp.hyperparameters import PerceptronSettings
from sweeps.sets import Floats, Ints, Relevance, Subjects, TrainingSet
from sweeps.sets.splits import select_validation_rows

_GROUP_VALUES = 60_000_000  # of inputs, dropout masks and weights, in memory at once
_MIN_GPU_WEIGHTS = 50_000  # a smaller network is bound by kernel launches, and stays on the CPU


@dataclass(frozen=True, eq=False)
class FittedPerceptron:
    centre: Floats
    scale: Floats
    layers: Layers
    curves: dict[str, Floats]

    stores_training_data = False

    def score(self, subjects: Subjects) -> Floats:
        return self._compute_activations(subjects)[-1]

    def relevance(self, training: TrainingSet) -> dict[str, Relevance]:
        return training.subjects.split_by_feature(
            compute_attribution(self.layers, self._compute_activations(training.subjects), np.sign, training.target)
        )

    def _compute_activations(self, subjects: Subjects) -> list[Floats]:
        return compute_activations(
            self.layers, (subjects.matrix() - self.centre) / self.scale, lambda sums: sums.clip(0)
        )


@settings
class Perceptron(PerceptronSettings):
    folds_per_chunk: ClassVar[int] = 50

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        width = sum(widths.values())
        min_epochs = min(self.epochs, self.patience if self.patience and self.validation else self.epochs)
        epochs = min(self.epochs, 2 * min_epochs)
        step_count, time_factors = subject_count / self.batch_size * epochs, (min_epochs / epochs, self.epochs / epochs)
        seconds = step_count * (1e-5 + self._count_weights(width) * (self.batch_size * 2e-10 + 2e-9))
        memory = 400_000_000 + 12 * max(_GROUP_VALUES, self._count_values(subject_count, width))
        gpu_folds = self.folds_per_chunk if self._count_weights(width) >= _MIN_GPU_WEIGHTS else 0
        return Cost(memory, seconds, gpu_folds=gpu_folds, shared=2e-4 * step_count, time_factors=time_factors)

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedPerceptron]:
        from sweeps.models.mlp.network import FoldData, train_folds

        group_size = max(1, _GROUP_VALUES // self._count_values(len(training_sets[0]), training_sets[0].subjects.width))
        for start in range(0, len(training_sets), group_size):
            group, scalings, folds = training_sets[start : start + group_size], [], []
            for training in group:
                inputs, centre, scale = standardise_inputs(training)
                folds.append(FoldData(inputs, training, select_validation_rows(training, self.validation)))
                scalings.append((centre, scale))
            for fold, scaling, trained in zip(folds, scalings, train_folds(self, folds), strict=True):
                fitted = FittedPerceptron(*scaling, *trained)
                is_binary = fold.training.target.kind == "binary"
                yield _balance_output_bias(fitted, fold.training, fold.validation_indices) if is_binary else fitted

    def _count_weights(self, width: int) -> int:
        return sum(a * b for a, b in pairwise([width, *self.layers, 2]))

    def _count_values(self, subject_count: int, width: int) -> int:
        return subject_count * (2 * width + sum(self.layers) // 2) + 5 * self._count_weights(width)


def _balance_output_bias(fitted: FittedPerceptron, training: TrainingSet, validation_indices: Ints) -> FittedPerceptron:
    offset = estimate_network_offset(fitted.score(training.subjects) @ [-1, 1], training, validation_indices)
    *hidden, (matrix, bias) = fitted.layers
    return replace(fitted, layers=[*hidden, (matrix, bias - np.array([0, offset], bias.dtype))])
