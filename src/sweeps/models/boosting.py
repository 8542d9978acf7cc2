"""Gradient-boosted trees. One LightGBM model trains on each inner fold's complement, and they are averaged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from sweeps.core.settings import Count, Positive, settings
from sweeps.core.threads import count_available_threads
from sweeps.models import Cost
from sweeps.models.balancing import estimate_balancing_offset
from sweeps.models.relevance import sign_importances
from sweeps.sets import TABLE, Floats, Ints, Relevance, Subjects, TrainingSet
from sweeps.sets.splits import Fold, split_inner_folds

INNER_FOLDS = 4


@dataclass(frozen=True, eq=False)
class FittedBoosting:
    """`members` are in LightGBM's text format. `columns` has each one's inputs, and `gains` their importances."""

    members: tuple[str, ...]
    columns: tuple[Ints, ...]
    offset: float
    gains: Floats
    parameter_count: int
    output_count: int
    curves: dict[str, Floats] = field(default_factory=dict)

    stores_training_data = False

    def score(self, subjects: Subjects) -> Floats:
        from lightgbm import Booster

        inputs = subjects.matrix()
        members = zip(self.members, self.columns, strict=True)
        scores = np.mean(
            [
                _predict_scores(Booster(model_str=text), inputs[:, columns], self.output_count)
                for text, columns in members
            ],
            axis=0,
        )
        scores[:, -1] -= self.offset
        return scores

    def relevance(self, training: TrainingSet) -> dict[str, Relevance]:
        return sign_importances(self.gains, training, self.score(training.subjects))


@settings
class GradientBoosting:
    n_estimators: Count = 200
    learning_rate: Positive = 0.05
    num_leaves: Annotated[int, Field(ge=2, le=10_000)] = 8
    min_samples_leaf: Count = 5
    max_features: Annotated[float, Field(gt=0, le=1)] = 0.3

    folds_per_chunk: ClassVar[int] = 25

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        width = sum(widths.values())
        tree_seconds = 1e-4 + self.max_features * width * (3e-9 * subject_count + 3e-7 * self.num_leaves)
        seconds = INNER_FOLDS * (5e-5 * width + self.n_estimators * tree_seconds)
        return Cost(400_000_000 + width * (16 * subject_count + 1000 * self.num_leaves), seconds)

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[FittedBoosting]:
        return (self.fit_bagged(training)[0] for training in training_sets)

    def fit_bagged(self, training: TrainingSet, max_map_columns: int | None = None) -> tuple[FittedBoosting, Floats]:
        """Return the model, and its out-of-bag scores of `training`.

        With `max_map_columns`, each member selects that many columns of each map, by its own rows' labels.
        """
        import lightgbm

        inputs, output_count = training.subjects.matrix(), training.target.output_count
        boosters, selections, gains = [], [], np.zeros(inputs.shape[1])
        held_out, parameters = np.zeros((len(training), output_count)), self._list_parameters(training)
        datasets: dict[bytes, Any] = {}  # by their columns, as binning takes as long as many trees
        for fold in split_inner_folds(training, INNER_FOLDS) or [Fold(0, 0, np.arange(0), training.seed)]:
            rows = np.delete(np.arange(len(training)), fold.test)
            selections.append(columns := _select_columns(inputs[rows], training.take(rows), max_map_columns))
            if (key := columns.tobytes()) not in datasets:
                weights = training.balancing_weights()
                datasets[key] = lightgbm.Dataset(inputs[:, columns], training.labels, weight=weights, params=parameters)
            member_parameters = parameters | {"seed": fold.seed % 2**31}
            subset = datasets[key].subset(rows.tolist())
            boosters.append(
                booster := lightgbm.train(member_parameters, subset, self.n_estimators, keep_training_booster=True)
            )
            gains[columns] += booster.feature_importance("gain")
            if len(fold.test):
                held_out[fold.test] = _predict_scores(booster, inputs[np.ix_(fold.test, columns)], output_count)
        is_binary = training.target.kind == "binary" and held_out.any()
        offset = estimate_balancing_offset(held_out[:, 1], training.labels) if is_binary else 0.0
        held_out[:, -1] -= offset
        parameter_count = sum(2 * int(booster.feature_importance().sum()) + booster.num_trees() for booster in boosters)
        texts = tuple(booster.model_to_string() for booster in boosters)
        return FittedBoosting(texts, tuple(selections), offset, gains, parameter_count, output_count), held_out

    def _list_parameters(self, training: TrainingSet) -> dict[str, Any]:
        return {
            "objective": training.target.kind,
            "num_class": training.target.output_count if training.target.kind == "multiclass" else 1,
            "learning_rate": self.learning_rate,
            "num_leaves": self.num_leaves,
            "min_data_in_leaf": self.min_samples_leaf,
            "feature_fraction": self.max_features,
            "max_bin": 31,
            "extra_trees": True,
            "lambda_l2": 1.0,
            "data_random_seed": 0,
            "metric": "None",
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": count_available_threads(),
            "verbosity": -1,
        }


def _select_columns(inputs: Floats, training: TrainingSet, max_map_columns: int | None) -> Ints:
    """Return the table's columns, and of each other feature those that correlate most with the label."""
    selected, start = [], 0
    for name, source in training.subjects.features.items():
        columns = np.arange(start, start := start + source.width)
        if max_map_columns and name != TABLE and source.width > max_map_columns:
            values = inputs[:, columns[0] : start] - inputs[:, columns[0] : start].mean(axis=0)
            targets = training.target.encode_labels(training.labels).astype(np.float32)
            strengths = np.square(targets.T @ values).sum(axis=0) / np.einsum("ij,ij->j", values, values).clip(1e-30)
            columns = columns[np.argsort(-strengths, kind="stable")[:max_map_columns]]
        selected.append(columns)
    return np.concatenate(selected)


def _predict_scores(booster: Any, inputs: Floats, output_count: int) -> Floats:
    outputs = booster.predict(inputs, raw_score=True, num_threads=count_available_threads())
    return np.outer(outputs, [0, 1]) if output_count == 2 else outputs.reshape(len(inputs), -1)
