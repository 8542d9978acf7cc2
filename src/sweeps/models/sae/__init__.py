"""The MRI paper's stacked sparse autoencoder."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import expit

from sweeps.core.settings import MAX_EPOCHS, Fraction, NonNegative, Widths, settings
from sweeps.models import Cost
from sweeps.models.dense import compute_activations, compute_attribution
from sweeps.sets import Floats, Relevance, Subjects, TrainingSet

Epochs = Annotated[int, Field(ge=0, le=MAX_EPOCHS)]

_GROUP_VALUES = 32_000_000  # of inputs and first-layer weights, in memory at once


@dataclass(frozen=True, eq=False)
class FittedAutoencoder:
    low: Floats
    extent: Floats
    layers: list[tuple[Floats, Floats]]
    log_priors: Floats
    curves: dict[str, Floats]

    stores_training_data = False

    def score(self, subjects: Subjects) -> Floats:
        return compute_activations(self.layers, self._scale_inputs(subjects), sigmoid)[-1] - self.log_priors

    def relevance(self, training: TrainingSet) -> dict[str, Relevance]:
        activations = compute_activations(self.layers, self._scale_inputs(training.subjects), sigmoid)
        return training.subjects.split_by_feature(
            compute_attribution(
                self.layers, activations, lambda activation: activation * (1 - activation), training.target
            )
        )

    def _scale_inputs(self, subjects: Subjects) -> Floats:
        return (subjects.matrix() - self.low) / self.extent


def sigmoid(sums: Floats) -> Floats:
    return expit(sums, dtype=np.float64)


@settings
class StackedAutoencoder:
    layers: Widths = (500, 50)
    l2: NonNegative = 0.004
    sparsity_weight: NonNegative = 4.0
    sparsity: Fraction = 0.15
    pretrain_epochs: Epochs = 100
    softmax_epochs: Epochs = 1000
    finetune_epochs: Epochs = 1000

    folds_per_chunk: ClassVar[int] = 10
    prefers_gpu: ClassVar[bool] = True

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        width = sum(widths.values())
        weight_count = sum(a * b for a, b in pairwise([width, *self.layers]))
        value_count = 2 * _GROUP_VALUES + 10 * weight_count + 12 * subject_count * (width + sum(self.layers))
        # Wide data is separated early, in a small span.
        finetune_epochs = self.finetune_epochs * min(1, subject_count / width) ** 2
        seconds = (
            0.3
            + 1.5e-3 * sum(self.layers)
            + (self.pretrain_epochs + finetune_epochs / 3)
            * subject_count
            * (weight_count * 2.5e-10 + sum(self.layers) * 1e-8)
        )
        return Cost(400_000_000 + 4 * value_count, seconds, gpu_folds=100, shared=2.0, time_factors=(0.5, 2.0))

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedAutoencoder]:
        from sweeps.models.sae.training import count_gpu_stacks

        subject_count, width = len(training_sets[0]), training_sets[0].subjects.width
        group_size = count_gpu_stacks(subject_count, [width, *self.layers])
        group_size = group_size or max(1, _GROUP_VALUES // (width * (subject_count + self.layers[0])))
        for start in range(0, len(training_sets), group_size):
            yield from self._fit_group(training_sets[start : start + group_size])

    def _fit_group(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedAutoencoder]:
        from sweeps.models.sae.networks import Penalties
        from sweeps.models.sae.stage_cache import evict_oldest
        from sweeps.models.sae.training import AutoencoderStack, fine_tune, pretrain_layer, train_softmax

        stacks, ranges = [], []
        for training in training_sets:
            inputs = training.subjects.matrix()
            low, extent = inputs.min(axis=0), np.ptp(inputs, axis=0)
            extent[extent == 0] = np.inf  # an input that never varied in training is 0 for all subjects
            stacks.append(
                AutoencoderStack.create(
                    (inputs - low) / extent,
                    training.target.encode_labels(training.labels),
                    training.random(),
                    training.scratch,
                )
            )
            ranges.append((low, extent))
        penalties, cache = Penalties(self.l2, self.sparsity_weight, self.sparsity), training_sets[0].cache_prefix
        for width in self.layers:
            pretrain_layer(stacks, width, penalties, self.pretrain_epochs, cache)
        if cache:
            evict_oldest(cache.parent)
        train_softmax(stacks, self.softmax_epochs)
        fine_tune(stacks, self.finetune_epochs)
        for training, stack, (low, extent) in zip(training_sets, stacks, ranges, strict=True):
            layers = [(matrix.cpu().numpy(), bias.cpu().numpy()) for matrix, bias in stack.layers]
            yield FittedAutoencoder(low, extent, layers, training.log_priors(), stack.curves)
