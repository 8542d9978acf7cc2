"""Learning curves: one configuration's scores on the same test folds, with fractions of each training set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sweeps.results.formatting import format_metric
from sweeps.results.groups import Group
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.intervals import Z95
from sweeps.store.runs import Run


@dataclass(frozen=True)
class LearningCurve:
    """`points` has the group and the run at each `cv.train_fraction`, the smallest first."""

    points: list[tuple[Group, Run]]

    @cached_property
    def training_sizes(self) -> list[int]:
        group, run = self.points[-1]
        folds = group.predictions[run.id].folds[0]
        full_size = len(folds) - np.count_nonzero(folds >= 0) / (folds.max() + 1)
        return [round(full_size * point_group.train_fraction) for point_group, _ in self.points]

    def describe_trend(self) -> str:
        """Return whether more subjects are likely to help, from the paired gain since about half of them."""
        (group, run), sizes = self.points[-1], self.training_sizes
        index = min(range(len(sizes) - 1), key=lambda index: abs(sizes[index] - sizes[-1] / 2))
        candidates = [other_group.predictions[other.id] for other_group, other in (self.points[-1], self.points[index])]
        metric = group.metric
        [difference] = compare_configurations(candidates, [(0, 1)], metric)
        z = metric.sign * difference.estimate * 2 * Z95 / max(difference.high - difference.low, 1e-12)
        if z > Z95:
            verdict = "More subjects are likely to help"
        elif z > 0.5:
            verdict = "More subjects may help, but the gain so far is within noise"
        else:
            verdict = "There is no sign that more subjects would help"
        change, low, high = (
            format_metric(run.metrics, metric.name, value=value)
            for value in (difference.estimate, difference.low, difference.high)
        )
        return (
            f"{verdict}: from {sizes[index]:,} to {sizes[-1]:,} training subjects, the {metric.inline_label} "
            f"changed by "
            f"{change} ({low} to {high})."
        )


def list_curve_groups(group: Group, groups: Sequence[Group]) -> list[Group]:
    """Return those of `groups` that have the test folds of `group`, by increasing `train_fraction`."""
    return sorted((g for g in groups if g.test_folds_key == group.test_folds_key), key=lambda g: g.train_fraction)


def find_learning_curves(group: Group, groups: Sequence[Group]) -> list[LearningCurve]:
    """Return the curve of each configuration that ran with several fractions, those of the best in `group` first."""
    curve_groups = list_curve_groups(group, groups)
    points: dict[tuple[tuple[str, str], ...], list[tuple[Group, Run]]] = {}
    for point_group in curve_groups[::-1] if curve_groups[1:] else ():
        for run in point_group.scored_runs:
            if run.kind != "trial" and run.id in point_group.predictions:
                key = tuple(sorted(item for item in run.params.items() if item[0] != "cv.train_fraction"))
                points.setdefault(key, []).insert(0, (point_group, run))
    return [LearningCurve(entries) for entries in points.values() if entries[1:]]
