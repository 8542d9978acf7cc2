"""The interface of models, and the pipeline that applies preprocessing steps before a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Protocol, runtime_checkable

import numpy as np

from sweeps.models.relevance import DeferredRelevance, RowCombiner, defer_relevance
from sweeps.sets import Floats, Relevance, Subjects, TrainingSet
from sweeps.steps import FittedStep, Step


@dataclass(frozen=True)
class Cost:
    """Resource estimates for planning: `memory` in bytes for a chunk, and `seconds` on one core for a fold.

    `shared` is the additional time of a chunk in seconds, independent of its fold count, and `setup` that of the first
    chunk on a cohort. A model that trains on a GPU sets `gpu`, or `gpu_folds`, the fold count of a chunk there, if
    that should differ from the count on a CPU. Where early stopping decides the time, `time_factors` are the least and
    the most that it may be multiplied by.
    """

    memory: int
    seconds: float
    gpu: bool = False
    shared: float = 0.0
    gpu_folds: int = 0
    time_factors: tuple[float, float] = (1.0, 1.0)
    setup: float = 0.0

    @property
    def uses_gpu(self) -> bool:
        return self.gpu or self.gpu_folds > 0


class Fitted(Protocol):
    """A fitted model, which holds only arrays and built-in values.

    It may also have `relevance(training) -> {feature: Relevance}`. Without that, its maps show the effect of permuting
    each column, or each block of a map. Unless it sets
    `stores_training_data = False`, export warns that it may hold training subjects' values. Its size is
    `parameter_count`, or without that the number of values in its arrays.
    """

    @property
    def curves(self) -> Mapping[str, Floats]:
        """The metrics of each training epoch, by name."""
        ...

    def score(self, subjects: Subjects) -> Floats:
        """Return class-balanced logits, (subjects, classes), or a number for each subject, (subjects, 1).

        Logits must not reflect the training class ratio.
        """
        ...


@runtime_checkable
class Model(Protocol):
    """A dataclass of settings. Slow imports belong inside `fit`, so that validating the settings stays fast.

    It may also have `cost(subject_count, widths) -> Cost`, given a training set's size and each feature's width,
    and `check(dataset)`, which raises `InputError` before any training for a cohort that it cannot be fitted on.
    `check_fold(training)` does the same for one fold's training set, after the steps, and may return a notice.
    With `prefers_gpu = True`, its GPU worker starts while the cohort is read.
    """

    @property
    def folds_per_chunk(self) -> int:
        """The maximum number of folds in one call of `fit`. It gets fewer if `cost` estimates that they are slow."""
        ...

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[Fitted]:
        """Yield one fitted model per training set, in order. Each may depend only on that set's rows and seed."""
        ...


def may_store_training_data(fitted: object) -> bool:
    """Return `stores_training_data` of a fitted step or model, or True if it does not declare that attribute."""
    return bool(getattr(fitted, "stores_training_data", True))


@dataclass(frozen=True, eq=False)
class RescaledModel:
    """A model that was fitted on standardised labels, with its scores in the label's own units."""

    model: Fitted
    centre: float
    scale: float

    @property
    def stores_training_data(self) -> bool:
        return may_store_training_data(self.model)

    @property
    def curves(self) -> Mapping[str, Floats]:
        return self.model.curves

    def score(self, subjects: Subjects) -> Floats:
        return self.centre + self.scale * np.asarray(self.model.score(subjects), np.float64)


@dataclass(frozen=True)
class FittedPipeline:
    steps: tuple[FittedStep, ...]
    model: Fitted

    @property
    def stores_training_data(self) -> bool:
        return any(map(may_store_training_data, (*self.steps, self.model)))

    @property
    def curves(self) -> Mapping[str, Floats]:
        return self.model.curves

    @property
    def unscaled_model(self) -> Fitted:
        return self.model.model if isinstance(self.model, RescaledModel) else self.model

    def replace_model(self, model: Fitted) -> "FittedPipeline":
        """Return the pipeline with `model` as its `unscaled_model`."""
        return replace(self, model=replace(self.model, model=model) if isinstance(self.model, RescaledModel) else model)

    def score(self, subjects: Subjects) -> Floats:
        for step in self.steps:
            subjects = step.transform(subjects)
        return self.model.score(subjects)

    def relevance(self, training: TrainingSet) -> Mapping[str, Relevance]:
        """Return the relevance of the pipeline's input columns, by feature."""
        return self.defer_relevance(training, RowCombiner())()

    def defer_relevance(self, training: TrainingSet, combiner: RowCombiner) -> DeferredRelevance:
        """Return a function that computes `relevance` and holds no reference to the model.

        Call it after all folds have been added to `combiner`.
        """
        steps = self.steps
        for step in steps:
            training = replace(training, subjects=step.transform(training.subjects))
        get_relevance = defer_relevance(self.unscaled_model, training, combiner)
        return lambda: reduce(
            lambda relevance, step: step.map_relevance_back(relevance), reversed(steps), get_relevance()
        )


@dataclass(frozen=True)
class Pipeline:
    """Steps and a model, all fitted on the same rows. It is itself a `Model`. A numeric label is standardised."""

    steps: tuple[Step, ...]
    model: Model
    most_folds: int | None = None  # the maximum fold count of a chunk, for steps whose fitted values are large

    @property
    def folds_per_chunk(self) -> int:
        return min(self.model.folds_per_chunk, self.most_folds or self.model.folds_per_chunk)

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        step_costs = []
        for step in self.steps:
            step_costs.append(step.estimate_cost(subject_count, widths))
            widths = step_costs[-1].output_widths
        default_cost = Cost(memory=300_000_000 + 24 * subject_count * sum(widths.values()), seconds=1.0)
        model_cost = self.model.cost(subject_count, widths) if hasattr(self.model, "cost") else default_cost
        return Cost(
            model_cost.memory + self.folds_per_chunk * sum(cost.bytes_per_fold for cost in step_costs),
            model_cost.seconds + sum(cost.seconds_per_fold for cost in step_costs),
            model_cost.gpu,
            model_cost.shared + sum(cost.shared_seconds for cost in step_costs),
            min(model_cost.gpu_folds, self.most_folds or model_cost.gpu_folds),
            model_cost.time_factors,
            model_cost.setup,
        )

    def check_fold(self, training: TrainingSet) -> str | None:
        if not hasattr(self.model, "check_fold"):
            return None
        for step in self.steps:
            training = replace(training, subjects=next(iter(step.fit([training]))).transform(training.subjects))
        return self.model.check_fold(training)

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedPipeline]:
        fitted_steps: list[list[FittedStep]] = []
        for step in self.steps:
            fitted_steps.append(list(step.fit(training_sets)))
            training_sets = [
                replace(training, subjects=fitted_step.transform(training.subjects))
                for training, fitted_step in zip(training_sets, fitted_steps[-1], strict=True)
            ]
        scalings = [training.target.compute_scaling(training.labels) for training in training_sets]
        training_sets = [
            replace(training, labels=(training.labels - scaling[0]) / scaling[1]) if scaling else training
            for training, scaling in zip(training_sets, scalings, strict=True)
        ]
        for index, (model, scaling) in enumerate(zip(self.model.fit(training_sets), scalings, strict=True)):
            steps = tuple(per_fold[index] for per_fold in fitted_steps)
            yield FittedPipeline(steps, RescaledModel(model, *scaling) if scaling else model)
