"""The transfer check: a linear model with each site or period left out, against the same model in ordinary folds.

The ordinary folds have the sizes of the parts, so that both train on equally many subjects.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweeps.evaluation import Evaluation, EvaluationState, Evaluator
from sweeps.models import Pipeline
from sweeps.models.linear import Ridge
from sweeps.sets import Ints, TrainingSet
from sweeps.sets.splits import assign_stratified_groups, count_minority_groups, split_by_partition
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.intervals import compute_intervals
from sweeps.steps import Step

_MIN_PART_SIZE = 10
_MIN_CLASS_SIZE = 3
_MAX_PARTS = 20
_MAX_SUBJECTS = 5000  # of a larger cohort, a sample is used
_MIN_ORDINARY_FOLDS = 10
_UNDEFINED: dict[str, Any] = {
    "score": None,
    "interval": None,
    "group_scores": {},
    "reference_score": None,
    "falls": False,
}


def start_transfer_check(
    dataset: TrainingSet, steps: tuple[Step, ...], levels: Sequence[str | None], evaluator: Evaluator
) -> Callable[[], dict[str, Any] | None]:
    """Queue the check for each subject's `levels`. Return a function that waits for it, and gives None if it failed."""
    known_rows = np.flatnonzero([level is not None for level in levels])
    rows = np.sort(dataset.random(3).permutation(known_rows)[:_MAX_SUBJECTS])
    dataset = dataset.take(rows)
    parts, names = pool_parts(dataset, [str(levels[row]) for row in rows])
    left_out_folds = split_by_partition(dataset, parts)
    if len(names) < 2 or min(count_minority_groups(fold.select_training_set(dataset)) for fold in left_out_folds) < 2:
        return _UNDEFINED.copy
    ordinary_folds = [
        fold
        for repeat in range(-(-_MIN_ORDINARY_FOLDS // len(names)))
        for fold in split_by_partition(
            dataset, assign_stratified_groups(dataset, np.bincount(parts) * 1.0, dataset.random(4, repeat)), repeat
        )
        if len(fold.test)
    ]
    pipeline = Pipeline(steps, Ridge())
    states = evaluator.start([Evaluation(pipeline, dataset, folds) for folds in (left_out_folds, ordinary_folds)])

    def wait_for_check() -> dict[str, Any] | None:
        errors = [evaluator.finish(state).error for state in states]
        return None if any(errors) else _compare_schemes(states, parts, names)

    return wait_for_check


def pool_parts(dataset: TrainingSet, levels: Sequence[str]) -> tuple[Ints, list[str]]:
    """Return each subject's part, and the parts' names. Levels that are too small or have one class are pooled."""
    names, codes = np.unique(levels, return_inverse=True)

    def is_scorable(members: Sequence[int]) -> bool:
        counts = np.bincount(dataset.class_indices[np.isin(codes, members)])
        return bool(
            counts.sum() >= _MIN_PART_SIZE and (counts >= _MIN_CLASS_SIZE).sum() >= min(2, dataset.target.output_count)
        )

    by_size = np.argsort(-np.bincount(codes), kind="stable").tolist()
    parts = [[code] for code in by_size if is_scorable([code])][: _MAX_PARTS - 1]
    remainder: list[int] = []
    for code in sorted(set(by_size) - {part[0] for part in parts}):
        remainder.append(code)
        if len(parts) < _MAX_PARTS and is_scorable(remainder):
            parts, remainder = [*parts, remainder], []
    parts = [*parts[:-1], parts[-1] + remainder] if parts else [remainder]
    parts = sorted(map(sorted, parts))
    part_indices = {code: index for index, part in enumerate(parts) for code in part}
    return np.array([part_indices[code] for code in codes.tolist()]), [" + ".join(names[part]) for part in parts]


def _compare_schemes(states: Sequence[EvaluationState], parts: Ints, names: Sequence[str]) -> dict[str, Any]:
    left_out, ordinary = (state.predictions(parts) for state in states)
    metric, metrics = left_out.scoring.default_metric, left_out.compute_mean_metrics()
    repeats = np.zeros(ordinary.repeat_count, int)
    repeated = replace(left_out, scores=left_out.scores[repeats], folds=left_out.folds[repeats])
    [difference] = compare_configurations([repeated, ordinary], [(0, 1)], metric)
    part_predictions = (left_out.select_subjects(np.flatnonzero(parts == index)) for index in range(len(names)))
    return {
        "metric": metric.name,
        "score": metrics[metric.name],
        "interval": compute_intervals(left_out, metrics, True, metric.name)[metric.name],
        "group_scores": {
            name: p.compute_mean_metrics()[metric.name] for name, p in zip(names, part_predictions, strict=True)
        },
        "reference_score": metrics[metric.name] - difference.estimate,
        "difference_interval": difference.interval,
        "falls": bool(difference.p < 0.05 and metric.sign * difference.estimate < 0),
    }
