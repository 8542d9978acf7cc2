"""95% intervals, by resampling independent groups (subjects, or groups of subjects) within each class."""

from collections.abc import Iterator, Mapping

import numpy as np

from sweeps.sets import Floats
from sweeps.stats.metrics import METRICS
from sweeps.stats.predictions import Predictions

Z95 = 1.959964
_MAX_BLOCK_ELEMENTS = 2**20


def draw_bootstrap_weights(predictions: Predictions) -> Iterator[Floats]:
    """Yield blocks of bootstrap weights, (subjects, draws). They are the same for all predictions of one cohort."""
    _, first_rows, group_ids = np.unique(predictions.group_ids, return_index=True, return_inverse=True)
    strata = [
        np.flatnonzero(predictions.class_indices[first_rows] == label)
        for label in range(predictions.target.output_count)
    ]
    draw_count = int(np.clip(1_000_000 // len(group_ids), 200, 1000))
    max_block_size = max(1, _MAX_BLOCK_ELEMENTS // len(group_ids))
    random = np.random.default_rng(0)
    for start in range(0, draw_count, max_block_size):
        block_size = min(max_block_size, draw_count - start)
        sampled_groups = np.concatenate(
            [random.choice(stratum, (len(stratum), block_size)) for stratum in strata if len(stratum)]
        )
        counts = np.bincount(
            (sampled_groups * block_size + np.arange(block_size)).ravel(), minlength=len(first_rows) * block_size
        )
        yield counts.reshape(-1, block_size)[group_ids].astype(np.float64)


def bootstrap_metrics(predictions: Predictions, only: str | None = None) -> dict[str, Floats]:
    """Return each metric's bootstrap distribution as (repeats, draws)."""
    blocks = [predictions.compute_weighted(weights, only) for weights in draw_bootstrap_weights(predictions)]
    return {name: np.hstack([block[name] for block in blocks]) for name in blocks[0]}


def compute_standard_error(values: Floats) -> float:
    """Return the mean of the repeats' standard errors in `values` (repeats, draws).

    It is infinite if no repeat has two defined draws, since an undefined statistic is no evidence.
    """
    defined = np.isfinite(values).sum(axis=1) > 1
    return float(np.nanstd(values[defined], axis=1).mean()) if defined.any() else np.inf


def compute_intervals(
    predictions: Predictions, estimates: Mapping[str, float], cross_validated: bool, only: str | None = None
) -> dict[str, list[float]]:
    """Return each metric's 95% interval around its value in `estimates`.

    `estimates` are the metrics of `predictions`, unless they were corrected for selection. `only` names the one needed.
    """
    factor = predictions.scoring.cross_validation_factor if cross_validated else 1
    sample_sizes, intervals = _count_effective_subjects(predictions), {}
    for name, values in bootstrap_metrics(predictions, only).items():
        metric, estimate, half_width = METRICS[name], estimates[name], Z95 * factor * compute_standard_error(values)
        low, high = estimate - half_width, estimate + half_width
        if name in sample_sizes:
            # A perfect score has no bootstrap variance. Wilson's interval still reflects a small sample size.
            proportion = (estimate - metric.low) / (1 - metric.low)
            bounds = metric.low + (1 - metric.low) * compute_wilson_interval(proportion, sample_sizes[name])
            low, high = min(low, bounds[0]), max(high, bounds[1])
        elif (
            metric.sign < 0 and estimate > half_width
        ):  # an error's distribution is skewed, and its logarithm's less so
            low, high = estimate * np.exp([-half_width / estimate, half_width / estimate])
        intervals[name] = [float(max(metric.low, low)), float(min(metric.high, high))]
    return intervals


def _count_effective_subjects(predictions: Predictions) -> dict[str, int]:
    """Return the sample size of each metric that is like a proportion."""
    counts = [
        len(np.unique(predictions.group_ids[predictions.is_scored[0] & (predictions.labels == label)]))
        for label in range(len(predictions.target.classes))
    ]
    if not (present := list(filter(None, counts))):
        return {}
    sizes = dict.fromkeys(METRICS, len(present) * min(present)) | {"accuracy": sum(counts)}
    return sizes | {"sensitivity": counts[1], "specificity": counts[0], "precision": counts[1]}


def compute_wilson_interval(proportion: float, sample_size: int) -> Floats:
    correction = Z95**2 / max(sample_size, 1)
    half_width = np.sqrt(correction * max(proportion * (1 - proportion), 0) + correction**2 / 4)
    return (proportion + correction / 2 + np.array([-half_width, half_width])) / (1 + correction)
