"""Counts the parameters of a fitted model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# Where an object has any of these attributes, they hold all its parameters; the rest are inputs' scales and the like.
_PARAMETER_ATTRIBUTES = (
    *("layers", "weights", "bias", "members", "thresholds", "estimator", "model"),
    *("coef_", "intercept_", "coefs_", "intercepts_", "dual_coef_", "support_vectors_", "estimators_", "tree_"),
)


def count_parameters(fitted: Any, visited: set[int] | None = None) -> int:
    """Return `fitted.parameter_count`, or else the number of values that it learned. A tree's node counts as one."""
    visited = set() if visited is None else visited
    if isinstance(fitted, type) or id(fitted) in visited:
        return 0
    for attribute in ("parameter_count", "node_count"):
        if hasattr(fitted, attribute):
            return int(getattr(fitted, attribute))
    if isinstance(fitted, np.ndarray) and fitted.dtype != object:
        return fitted.size
    if hasattr(fitted, "numel"):  # a tensor
        return fitted.numel()
    visited.add(id(fitted))
    if isinstance(fitted, Mapping | list | tuple | np.ndarray):
        parts = list(fitted.values() if isinstance(fitted, Mapping) else fitted)
    else:
        attributes = {name: value for name, value in getattr(fitted, "__dict__", {}).items() if name != "curves"}
        parts = [attributes[name] for name in _PARAMETER_ATTRIBUTES if name in attributes]
        if parts:
            return sum(1 if isinstance(part, float) else count_parameters(part, visited) for part in parts)
        parts = list(attributes.values())
    return sum(count_parameters(part, visited) for part in parts)
