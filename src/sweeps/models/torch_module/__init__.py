"""Any `nn.Module` or `LightningModule` as a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sweeps.core.blueprints import Blueprint
from sweeps.core.errors import InputError
from sweeps.core.settings import settings
from sweeps.models import Cost
from sweeps.models.balancing import estimate_network_offset
from sweeps.models.torch_module.hyperparameters import ModuleSettings
from sweeps.models.torch_module.inputs import FoldData, InputScaling
from sweeps.models.volumes import MAX_CACHED_BYTES
from sweeps.sets import TABLE, Floats, Relevance, Subjects, TrainingSet

_MIN_IMBALANCE = 0.1  # the log of the class ratio from which the threshold is corrected


@dataclass(frozen=True, eq=False)
class FittedModule:
    """Scores are the module's outputs less `offsets`."""

    module: Blueprint
    scaling: InputScaling
    weights: dict[str, Floats]
    offsets: Floats
    seed: int
    curves: dict[str, Floats]

    stores_training_data = False

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self._restore_module().parameters())

    def score(self, subjects: Subjects) -> Floats:
        from sweeps.models.torch_module.networks import score_subjects

        return score_subjects(self._restore_module(), self.scaling, subjects) - self.offsets

    def relevance(self, training: TrainingSet) -> dict[str, Relevance]:
        from sweeps.models.torch_module.networks import compute_relevance

        return compute_relevance(self._restore_module(), self.scaling, training)

    def _restore_module(self) -> Any:
        from sweeps.models.torch_module.networks import restore_module

        return restore_module(self.module, self.scaling.describe_shapes(len(self.offsets)), self.weights, self.seed)


@settings
class TorchModule(ModuleSettings):
    prefers_gpu: ClassVar[bool] = True

    @property
    def folds_per_chunk(self) -> int:
        return 50 if self._may_batch_folds else 1

    @property
    def _may_batch_folds(self) -> bool:
        is_lightning = hasattr(self.module.factory, "training_step")
        return self.batch_folds and self.input_type == "vector" and not (self.callbacks or self.trainer or is_lightning)

    def check(self, dataset: TrainingSet) -> None:
        if self.input_type == "volume" and TABLE in dataset.subjects.features:
            raise InputError("model.input_type=volume takes maps only, not features=table.")

    def check_fold(self, training: TrainingSet) -> str | None:
        from sweeps.models.torch_module.trial import run_trial_batch

        return run_trial_batch(self, training)

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        """Return the cost of a typical module: SFCN for volumes, and a first layer of 64 units for vectors."""
        width = sum(widths.values())
        min_epochs = min(self.epochs, self.patience if self.patience and self.validation else self.epochs)
        epochs = min(self.epochs, 2 * min_epochs)
        step_count, factors = subject_count / self.batch_size * epochs, (min_epochs / epochs, self.epochs / epochs)
        if self.input_type == "volume":
            memory = 600_000_000 + min(4 * subject_count * width, MAX_CACHED_BYTES) + 700 * self.batch_size * width
            return Cost(memory, 1 + 3e-6 * epochs * subject_count * width, gpu=True, time_factors=factors)
        seconds, memory = step_count * width * (self.batch_size + 10) * 1e-8, 900_000_000 + 24 * subject_count * width
        if self._may_batch_folds:
            return Cost(memory, seconds, shared=1e-3 * step_count, gpu_folds=100, time_factors=factors)
        return Cost(memory, 0.1 + seconds + 1.5e-3 * step_count, gpu=True, time_factors=factors)

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedModule]:
        from sweeps.models.history import convert_curves
        from sweeps.models.torch_module import batched, networks, single

        folds = [FoldData.create(training, self.input_type, self.validation) for training in training_sets]
        is_candidate = self._may_batch_folds and batched.is_candidate(
            self, networks.build_module(self.module, folds[0])
        )
        if is_candidate and not batched.find_obstacle(self, folds[0]):
            results = iter(batched.train_folds(self, folds))
        else:
            results = (single.train_fold(self, replace(fold)) for fold in folds)  # a copy, whose inputs are freed
        for fold, (weights, curves, offsets) in zip(folds, results, strict=True):
            arrays = convert_curves(curves)
            fitted = FittedModule(self.module, fold.scaling, weights, offsets, fold.construction_seed, arrays)
            training = fold.training
            if training.target.kind == "binary" and np.ptp(training.log_priors()) > _MIN_IMBALANCE:
                log_odds = fitted.score(training.subjects) @ [-1, 1]
                offset = estimate_network_offset(log_odds, training, fold.validation_indices)
                fitted = replace(fitted, offsets=offsets + np.array([0, offset]))
            yield fitted
