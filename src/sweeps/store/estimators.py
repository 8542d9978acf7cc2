"""Loads scikit-learn estimators from skops's format. Beyond what skops trusts, their internal types are accepted.

skops leaves out trees because compiled code follows their node indices unchecked, so those are checked here.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import skops.io

from sweeps.core.errors import InputError

_INTERNAL_TYPES = re.compile(
    r"numpy\.(dtype|mean)|scipy\.interpolate\._bsplines\._?BSpline|sklearn\.("
    r"(_loss\.(loss|link)|gaussian_process\.kernels|neural_network\._stochastic_optimizers)\.[A-Z]\w+"
    r"|calibration\._(CalibratedClassifier|SigmoidCalibration|TemperatureScaling)"
    r"|ensemble\._hist_gradient_boosting\.predictor\.TreePredictor|tree\._tree\.Tree"
    r"|feature_selection\._(univariate_selection\.(chi2|[fr]_\w+)|mutual_info\.mutual_info_\w+)"
    r"|gaussian_process\._gpc\._BinaryGaussianProcessClassifierLaplace|impute\._iterative\._ImputerTriplet"
    r"|metrics\._dist_metrics\.[A-Z]\w+Distance64|neighbors\._(kd_tree\.KDTree|ball_tree\.BallTree)"
    r"|metrics\._scorer\._(Passthrough|Curve)?Scorer|metrics\._(ranking|classification|regression)\.\w+_(score|error)"
    r"|model_selection\._split\.[A-Z]\w+|utils\._bunch\.Bunch)"
)


def list_untrusted_types(content: bytes) -> set[str]:
    return {name for name in skops.io.get_untrusted_types(data=content) if not _INTERNAL_TYPES.fullmatch(name)}


def load_estimator(content: bytes, trust: Collection[str]) -> Any:
    internal_types = filter(_INTERNAL_TYPES.fullmatch, skops.io.get_untrusted_types(data=content))
    estimator = skops.io.loads(content, trusted=[*trust, *internal_types])
    for part, input_count in _iterate_parts(estimator, 0, set()):
        if not _has_valid_indices(part, input_count):
            raise InputError(f"This bundle is damaged: a {type(part).__name__} in it has indices out of range.")
    return estimator


def _iterate_parts(value: Any, input_count: int, visited: set[int]) -> Iterator[tuple[Any, int]]:
    """Yield every object within `value`, with the input count of the nearest estimator that holds it."""
    if id(value) in visited or isinstance(value, type):
        return
    visited.add(id(value))
    yield value, input_count
    attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)
    items = (value.flat if isinstance(value, np.ndarray) else value) if is_sequence else attributes.values()
    for item in items:
        yield from _iterate_parts(item, attributes.get("n_features_in_", input_count), visited)


def _has_valid_indices(part: Any, input_count: int) -> bool:
    match type(part).__name__ if type(part).__module__.startswith("sklearn.") else None:
        case "Tree":
            is_split, left, right, columns = (
                part.children_left != -1,
                part.children_left,
                part.children_right,
                part.feature,
            )
        case "TreePredictor":
            is_split, left, right, columns = (part.nodes[name] for name in ("is_leaf", "left", "right", "feature_idx"))
            is_split = is_split == 0
        case "KDTree" | "BallTree":
            rows, indices, nodes, _ = part.get_arrays()
            bounds = np.concatenate([nodes["idx_start"], nodes["idx_end"], indices + 1])
            return bool(
                len(indices) == len(rows) and indices.min() >= 0 and 0 <= bounds.min() <= bounds.max() <= len(rows)
            )
        case _:
            return True
    children, parents = np.array([left, right])[:, is_split], np.flatnonzero(is_split)
    has_valid_children = ((children > parents) & (children < len(left))).all()
    return bool(
        len(left) and has_valid_children and ((columns[is_split] >= 0) & (columns[is_split] < input_count)).all()
    )
