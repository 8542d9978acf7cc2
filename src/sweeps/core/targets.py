"""The kinds of label: two classes, several, or a number. Code that depends on the kind asks its `Target`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

type Kind = Literal["binary", "multiclass", "regression"]
type Labels = NDArray[Any]  # class indices, or numbers
type _Floats = NDArray[np.floating[Any]]
type _Ints = NDArray[np.integer[Any]]

_SUBJECTS_PER_STRATUM = 20
_MAX_STRATA = 10


@dataclass(frozen=True)
class Target:
    """Several classes, of which the first is the reference. A model gives a logit for each.

    `name` is that of the label's column.
    """

    classes: tuple[str, ...]
    name: str = ""

    kind: ClassVar[Kind] = "multiclass"

    @property
    def output_count(self) -> int:
        return len(self.classes)

    @property
    def contrasts(self) -> _Floats:
        """The combinations of outputs that relevance explains, (contrasts, outputs): each class less the first."""
        identity = np.eye(self.output_count)
        return identity[1:] - identity[0]

    @property
    def display_order(self) -> list[int]:
        """The class indices, in the order in which tables list them."""
        return list(range(self.output_count))

    def get_class_indices(self, labels: Labels) -> _Ints:
        """Return each subject's class, of `output_count`. Every training set needs all, and weights them equally."""
        return labels

    def compute_strata(self, labels: Labels) -> _Ints:
        """Return the strata that a split divides proportionally."""
        return labels

    def encode_labels(self, labels: Labels) -> _Floats:
        """Return the ideal outputs for `labels`, (subjects, outputs)."""
        return np.eye(self.output_count)[labels]

    def compute_scaling(self, labels: Labels) -> tuple[float, float] | None:
        """Return the centre and scale by which a pipeline standardises `labels`, if it does."""
        return None

    def compute_losses(self, scores: _Floats, labels: Labels) -> _Floats:
        """Return each subject's loss for a model's `scores`."""
        return -_normalise_logits(scores)[np.arange(len(labels)), labels]

    def estimate_dispersion(self, mean_loss: float) -> float:
        """Return what losses are divided by to give negative log-likelihoods, given a good model's `mean_loss`."""
        return 1.0

    def reduce_scores(self, scores: _Floats) -> _Floats:
        """Return a model's `scores` as predictions hold them: here, each class's log-probability."""
        return _normalise_logits(scores)

    def predict_labels(self, reduced_scores: _Floats) -> Labels:
        return reduced_scores.argmax(axis=-1)

    def describe_labels(self, labels: Labels) -> str:
        counts = np.bincount(labels, minlength=self.output_count)
        return ", ".join(f"{counts[index]:,} {self.classes[index]}" for index in self.display_order)

    def describe_question(self) -> str:
        return " against ".join(self.classes[index] for index in self.display_order)


@dataclass(frozen=True)
class BinaryTarget(Target):
    """Two classes, of which the second is the positive one."""

    kind: ClassVar[Kind] = "binary"

    @property
    def display_order(self) -> list[int]:
        return [1, 0]

    def reduce_scores(self, scores: _Floats) -> _Floats:
        """Return the log-odds of the positive class."""
        return scores[:, 1] - scores[:, 0]

    def predict_labels(self, reduced_scores: _Floats) -> Labels:
        return (reduced_scores > 0).astype(np.int64)


@dataclass(frozen=True)
class NumericTarget(Target):
    """A number, which a model gives in its one output. All subjects count as one class."""

    kind: ClassVar[Kind] = "regression"

    @property
    def output_count(self) -> int:
        return 1

    @property
    def contrasts(self) -> _Floats:
        return np.ones((1, 1))

    def get_class_indices(self, labels: Labels) -> _Ints:
        return np.zeros(len(labels), np.int64)

    def compute_strata(self, labels: Labels) -> _Ints:
        """Return quantile bins of equal size."""
        bin_count = min(_MAX_STRATA, max(2, len(labels) // _SUBJECTS_PER_STRATUM))
        return np.argsort(np.argsort(labels, kind="stable")) * bin_count // len(labels)

    def encode_labels(self, labels: Labels) -> _Floats:
        return labels[:, None]

    def compute_scaling(self, labels: Labels) -> tuple[float, float]:
        return float(labels.mean()), float(labels.std()) or 1.0

    def compute_losses(self, scores: _Floats, labels: Labels) -> _Floats:
        return np.square(scores[:, 0] - labels)

    def estimate_dispersion(self, mean_loss: float) -> float:
        return 2 * max(mean_loss, 1e-6)

    def reduce_scores(self, scores: _Floats) -> _Floats:
        return scores[:, 0]

    def predict_labels(self, reduced_scores: _Floats) -> Labels:
        return reduced_scores

    def describe_labels(self, labels: Labels) -> str:
        return f"{self.name} from {labels.min():.4g} to {labels.max():.4g}"

    def describe_question(self) -> str:
        return self.name


TWO_CLASSES = BinaryTarget(("0", "1"))


def create_target(classes: tuple[str, ...], name: str = "") -> Target:
    """Return the target with these `classes`, or without any a numeric one."""
    return {0: NumericTarget, 2: BinaryTarget}.get(len(classes), Target)(classes, name)


def merge_contrasts(values: _Floats) -> _Floats:
    """Return one relevance from each contrast's, along the first axis: their RMS, with the sign of their sum."""
    return values[0] if len(values) == 1 else np.sqrt(np.square(values).mean(axis=0)) * np.sign(values.sum(axis=0))


def _normalise_logits(logits: _Floats) -> _Floats:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
