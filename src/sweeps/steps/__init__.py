"""Steps are feature transformations that are fitted on training rows and applied before the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from sweeps.sets import Floats, Relevance, Subjects, TrainingSet


@dataclass(frozen=True)
class StepCost:
    """Cost estimates for planning. `shared_seconds` are spent once per chunk, regardless of its fold count."""

    output_widths: Mapping[str, int]
    bytes_per_fold: int = 0
    seconds_per_fold: float = 0.0
    shared_seconds: float = 0.0


class FittedStep(Protocol):
    """A fitted step, holding only arrays and primitive values. Like a model, it declares `stores_training_data`."""

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        """The values imputed for each column's missing entries, by table (`TABLE` or `CONFOUNDS`)."""
        ...

    def transform(self, subjects: Subjects) -> Subjects:
        """Return `subjects` with their sources wrapped lazily; nothing is read yet."""
        ...

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        """Map `relevance` from this step's output columns to its input columns."""
        ...


class Step(Protocol):
    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        """Return the cost for a training set with features of these `widths`."""
        ...

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedStep]:
        """Yield one fitted step for each of `sets`, in order. Each may depend only on the rows of its training set."""
        ...
