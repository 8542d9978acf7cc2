"""A blend of a few cheap models with different errors. With few subjects, selecting one of them would be mostly noise.

Each member tunes itself and gives held-out scores of the training set, from which the blend's weights are fitted.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from sweeps.core.settings import Count, settings
from sweeps.models import Cost, Fitted, FittedPipeline
from sweeps.models.boosting import GradientBoosting
from sweeps.models.ensemble import WeightedEnsemble, fit_blend_weights
from sweeps.models.kernel import LANDMARK_COUNT, MAX_EXACT_SUBJECTS, fit_kernel_ridge
from sweeps.models.linear import Ridge, fit_ridge
from sweeps.sets import TABLE, Floats, TrainingSet
from sweeps.steps.columns import ColumnScaling
from sweeps.steps.regions import fit_block_means

RIDGE, BLOCK_RIDGE, KERNEL_RIDGE, TREES = "ridge", "ridge on blocks of voxels", "kernel ridge", "boosted trees"
MAX_VOXELWISE_SUBJECTS = 5000  # with more, maps are used only in larger blocks, which needs no n × n matrix
_BLOCK_MM, _LARGE_BLOCK_MM = 6, 12
_TREE_BLOCK_COUNT = 200  # of each map
_COLUMNS_PER_TREE = 50
_TYPICAL_BLOCK_COUNT = 10_000
_TOTAL_LEARNING_RATE = 10  # the learning rate times the number of trees
# The prior weights, and the strength of the penalty on the log-likelihood for deviating from them.
_TABLE_PRIOR = {RIDGE: 1, KERNEL_RIDGE: 1, TREES: 1}, 6.0
_MAP_PRIOR = {RIDGE: 9, BLOCK_RIDGE: 7, KERNEL_RIDGE: 2, TREES: 2}, 30.0


@settings
class Auto:
    trees: Count = 200

    folds_per_chunk: ClassVar[int] = 25
    uses_inner_products: ClassVar[bool] = True

    def _configure_trees(self, widths: Mapping[str, int]) -> GradientBoosting:
        width = sum(_limit_maps(widths, _TREE_BLOCK_COUNT).values())
        return GradientBoosting(
            n_estimators=self.trees,
            learning_rate=min(0.3, _TOTAL_LEARNING_RATE / self.trees),
            max_features=float(np.clip(_COLUMNS_PER_TREE / width, 0.1, 0.3)),
        )

    def cost(self, subject_count: int, widths: Mapping[str, int]) -> Cost:
        ridge = Ridge().cost(subject_count, widths)
        trees = self._configure_trees(widths).cost(subject_count, _limit_maps(widths, _TREE_BLOCK_COUNT))
        rank = subject_count if subject_count <= MAX_EXACT_SUBJECTS else LANDMARK_COUNT
        value_count = subject_count * sum(_limit_maps(widths, _TYPICAL_BLOCK_COUNT).values())
        seconds = ridge.seconds + trees.seconds + 2e-10 * subject_count * rank**2 + 1e-7 * value_count
        memory = ridge.memory + 50 * subject_count * rank + 50 * value_count
        return Cost(memory, seconds, shared=4e-9 * subject_count * sum(widths.values()), setup=ridge.setup)

    def fit(self, training_sets: Sequence[TrainingSet]) -> Iterator[WeightedEnsemble]:
        for training in training_sets:
            members, has_maps = self._fit_members(training)
            fitted, held_out = zip(*members.values(), strict=True)
            prior, strength = _MAP_PRIOR if has_maps else _TABLE_PRIOR
            prior_weights = np.array([prior[name] for name in members])
            weights = fit_blend_weights(np.array(held_out), training, prior_weights / prior_weights.sum(), strength)
            yield WeightedEnsemble(fitted, weights / weights.sum(), names=tuple(members))

    def _fit_members(self, training: TrainingSet) -> tuple[dict[str, tuple[Fitted, Floats]], bool]:
        """Return each member with its held-out scores, and whether there are whole maps."""
        is_large = len(training) > MAX_VOXELWISE_SUBJECTS
        blocks = fit_block_means(training.subjects, _LARGE_BLOCK_MM if is_large else _BLOCK_MM)
        scaling = ColumnScaling.fit(subjects := blocks.transform(training.subjects), blocks.regions)
        reduced = replace(training, subjects=scaling.transform(subjects))
        reduced_members: dict[str, tuple[Fitted, Floats]] = {BLOCK_RIDGE: fit_ridge(reduced)} if blocks.regions else {}
        reduced_members[KERNEL_RIDGE] = fit_kernel_ridge(reduced)
        trees = self._configure_trees({name: source.width for name, source in reduced.subjects.features.items()})
        reduced_members[TREES] = trees.fit_bagged(reduced, _TREE_BLOCK_COUNT)
        members: dict[str, tuple[Fitted, Floats]] = {} if is_large and blocks.regions else {RIDGE: fit_ridge(training)}
        for name, (model, held_out) in reduced_members.items():
            members[name] = FittedPipeline((blocks, scaling), model), held_out
        return members, bool(blocks.regions)


def _limit_maps(widths: Mapping[str, int], limit: int) -> dict[str, int]:
    return {name: width if name == TABLE else min(width, limit) for name, width in widths.items()}
