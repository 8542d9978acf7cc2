"""A fitted forest as NumPy arrays."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sweeps.core.stable_names import stored_as
from sweeps.sets import Floats, Ints

_MAX_DEPTH = 10_000


@dataclass(frozen=True, eq=False)
class Trees:
    """The nodes of all trees, concatenated, with one array entry per node. Both children of a leaf are the leaf.

    `values` has each node's outputs. For two classes it is a vector, of the positive class's fraction.
    """

    roots: Ints
    columns: Ints
    thresholds: Floats
    children: Ints
    values: Floats = field(metadata=stored_as("positive"))

    @classmethod
    def from_forest(cls, forest: Any) -> Self:
        trees = [estimator.tree_ for estimator in forest.estimators_]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        pairs = [np.column_stack([tree.children_left, tree.children_right]) for tree in trees]
        children = [
            root + np.where(pair < 0, np.arange(len(pair))[:, None], pair)
            for root, pair in zip(roots, pairs, strict=True)
        ]
        values = np.concatenate([tree.value[:, 0] for tree in trees])
        columns, thresholds = (
            np.concatenate([getattr(tree, name) for tree in trees]) for name in ("feature", "threshold")
        )
        if hasattr(forest, "classes_"):
            values /= values.sum(axis=1, keepdims=True)
        values = values[:, 1] if values.shape[1] == 2 else values
        return cls(roots, columns.clip(0), thresholds, np.concatenate(children), values)

    def predict_proba(self, inputs: Floats) -> Floats:
        means = self.predict(inputs)
        return np.column_stack([1 - means, means]) if means.ndim == 1 else means

    def predict(self, inputs: Floats) -> Floats:
        """Return the mean of the `values` of each subject's leaves."""
        inputs, nodes = inputs.astype(np.float32), np.tile(self.roots, (len(inputs), 1))
        for _ in range(_MAX_DEPTH):
            goes_right = np.take_along_axis(inputs, self.columns[nodes], axis=1) > self.thresholds[nodes]
            nodes, previous_nodes = self.children[nodes, goes_right.astype(int)], nodes
            if np.array_equal(nodes, previous_nodes):
                break
        return self.values[nodes].mean(axis=1)
