"""A network's inputs: standardised vectors, or volumes with a channel for each map."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from sweeps.models.classifier import standardise_inputs
from sweeps.models.volumes import MAX_CACHED_BYTES, compute_mean_and_std, read_volume
from sweeps.sets import Floats, Ints, Subjects, TrainingSet
from sweeps.sets.splits import select_validation_rows


@dataclass(frozen=True, eq=False)
class InputScaling:
    """An input is (values − `centre`) / `scale`. A map has one scale, so that its spatial contrasts remain."""

    centre: Floats
    scale: Floats

    @classmethod
    def fit(cls, training: TrainingSet, input_type: str) -> Self:
        if input_type == "vector":
            return cls(*standardise_inputs(training)[1:])
        subjects = training.subjects
        means, stds = zip(*(compute_mean_and_std(s, subjects.rows) for s in subjects.features.values()), strict=True)
        scales = [np.sqrt(np.square(std, dtype=np.float64).mean()) or 1 for std in stds]
        return cls(np.stack(means), np.array(scales, np.float32).reshape(-1, 1, 1, 1))

    @property
    def is_volume(self) -> bool:
        return self.centre.ndim > 1

    def describe_shapes(self, output_count: int) -> dict[str, Any]:
        """Return the values of `${shape:…}`."""
        shapes = {"feature_count": self.centre.size, "output_count": output_count}
        if self.is_volume:
            return shapes | {"channel_count": len(self.centre), "spatial_shape": list(self.centre.shape[1:])}
        return shapes

    def read_inputs(self, subjects: Subjects) -> Floats:
        if self.is_volume:
            values = np.array([[read_volume(s, row) for s in subjects.features.values()] for row in subjects.rows])
        else:
            values = subjects.matrix()
        return ((values - self.centre) / self.scale).astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class FoldData:
    training: TrainingSet
    scaling: InputScaling
    validation_indices: Ints

    @classmethod
    def create(cls, training: TrainingSet, input_type: str, validation: float) -> Self:
        return cls(training, InputScaling.fit(training, input_type), select_validation_rows(training, validation))

    @cached_property
    def train_indices(self) -> Ints:
        return np.delete(np.arange(len(self.training)), self.validation_indices)

    @cached_property
    def shapes(self) -> dict[str, Any]:
        return self.scaling.describe_shapes(self.training.target.output_count)

    @cached_property
    def read_inputs(self) -> Callable[[Ints], Floats]:
        """A function of indices, which keeps all inputs in memory unless they exceed `MAX_CACHED_BYTES`."""
        subjects, scaling = self.training.subjects, self.scaling
        if scaling.centre.nbytes * len(subjects) > MAX_CACHED_BYTES:
            return lambda indices: scaling.read_inputs(subjects.take(indices))
        if not scaling.is_volume:
            return scaling.read_inputs(subjects).__getitem__
        inputs = np.empty((len(subjects), *scaling.centre.shape), np.float32)
        for index in range(len(subjects)):
            inputs[index] = scaling.read_inputs(subjects.take(np.array([index])))[0]
        return inputs.__getitem__

    @property
    def construction_seed(self) -> int:
        return self.draw_seed(0, 1)

    def draw_seed(self, *stream_id: int) -> int:
        return int(self.training.random(*stream_id).integers(2**63))
