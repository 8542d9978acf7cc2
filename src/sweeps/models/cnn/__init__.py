"""The MRI paper's 3D convolutional network, with a branch for each map."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np

from sweeps.core.errors import InputError
from sweeps.core.settings import settings
from sweeps.models import Cost
from sweeps.models.cnn.hyperparameters import CnnParameters, CnnSettings
from sweeps.models.volumes import MAX_CACHED_BYTES
from sweeps.sets import TABLE, Floats, Relevance, Subjects, TrainingSet


class FittedNetwork(CnnParameters):
    stores_training_data = False

    @property
    def parameter_count(self) -> int:
        return sum(values.size for name, values in self.weights.items() if not re.search("running_|_tracked", name))

    def score(self, subjects: Subjects) -> Floats:
        from sweeps.models.cnn.training import score_subjects

        return score_subjects(self, subjects)

    def relevance(self, training: TrainingSet) -> dict[str, Relevance]:
        from sweeps.models.cnn.training import compute_relevance

        return compute_relevance(self, training)


@settings
class ConvolutionalNetwork(CnnSettings):
    folds_per_chunk: ClassVar[int] = 1
    prefers_gpu: ClassVar[bool] = True
    input_type: ClassVar[str] = "volume"

    def check(self, dataset: TrainingSet) -> None:
        if TABLE in dataset.subjects.features:
            raise InputError(
                "model=cnn3d takes maps only, not features=table. For a table, try model=mlp or model=auto."
            )

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        # A masked map is convolved on its full grid, which is about four times the brain.
        voxel_count = sum(
            min(4 * width, max(width, 2_200_000)) if width > 300_000 else width for width in widths.values()
        )
        downsampling = (self.conv_stride * self.pool_stride) ** 3
        position_counts = [
            max(1, voxel_count / self.conv_stride**3 / downsampling**depth) for depth in range(len(self.filters))
        ]
        channel_pairs = list(pairwise([1, *self.filters]))
        operation_count = sum(n * b * (27 * a + 100) for n, (a, b) in zip(position_counts, channel_pairs, strict=True))
        cache_bytes = min(4 * voxel_count * subject_count, MAX_CACHED_BYTES * len(widths))
        activation_bytes = (
            self.batch_size * np.dot(position_counts, self.filters) * (10 if self.supports_fast_path else 40)
        )
        weight_bytes = 20 * 27 * len(widths) * sum(a * b for a, b in channel_pairs)
        epoch_seconds = subject_count * (
            5e-3 / self.batch_size + operation_count * (1e-10 if self.supports_fast_path else 1e-9)
        )
        min_epochs = min(self.epochs, self.patience or self.epochs, self.min_epochs if self.paper_stop else self.epochs)
        epochs = min(self.epochs, 2 * (self.patience or self.epochs))
        return Cost(
            int(600_000_000 + cache_bytes + activation_bytes + weight_bytes),
            0.5 + 2e-8 * subject_count * voxel_count + epochs * epoch_seconds,
            gpu=True,
            time_factors=(max(1, min_epochs) / epochs, self.epochs / epochs),
        )

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedNetwork]:
        from sweeps.models.cnn.training import fit_network

        return (FittedNetwork(**vars(fit_network(self, training))) for training in training_sets)
