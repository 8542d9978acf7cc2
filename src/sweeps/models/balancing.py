"""Corrects the threshold of a model whose training classes are unequal, beyond what weights or priors achieve."""

import numpy as np

from sweeps.sets import Floats, Ints, TrainingSet

_HALF_SHRINKAGE_COUNT = 20  # the size of the smaller class at which the offset is halved


def estimate_balancing_offset(outputs: Floats, labels: Ints) -> float:
    """Return the offset to subtract from `outputs` for sensitivity and specificity to be equal at 0.

    It shrinks to 0 for few subjects, where it would be noise, and for equal classes, where there is no bias to correct.
    """
    controls, cases = outputs[labels == 0], outputs[labels == 1]
    if not (smaller_count := min(len(controls), len(cases))):
        return 0.0
    fractions = np.linspace(0, 1, 201)
    upper, lower = np.quantile(controls, 1 - fractions), np.quantile(cases, fractions)
    crossing = np.argmin(np.abs(upper - lower))
    imbalance = min(1.0, abs(np.log2(len(cases) / len(controls))))
    return float(
        (upper[crossing] + lower[crossing]) / 2 * imbalance * smaller_count / (smaller_count + _HALF_SHRINKAGE_COUNT)
    )


def estimate_class_offsets(margins: Floats, labels: Ints) -> Floats:
    """Return the offset of each class's margin: halfway between its mean in that class and its mean over classes.

    This is a linear discriminant's intercept. With the mean alone, a class between two others is never predicted.
    """
    class_means = np.array([margins[labels == label].mean(axis=0) for label in range(margins.shape[1])])
    return (class_means.mean(axis=0) + class_means.diagonal()) / 2


def estimate_network_offset(log_odds: Floats, training: TrainingSet, validation_indices: Ints) -> float:
    """Return the offset of a network's `log_odds` of `training`, which small batches of unequal classes leave noisy.

    Training rows have optimistic scores, in proportion to their weight, so those of the smaller class most of all. The
    `validation_indices` estimate that optimism; as they are few, two thirds of the estimate is subtracted.
    """
    log_odds, labels = log_odds.copy(), training.labels
    if len(validation_indices):
        train_indices = np.delete(np.arange(len(training)), validation_indices)
        separations = [
            np.diff([log_odds[rows][labels[rows] == label].mean() for label in (0, 1)])[0]
            for rows in (train_indices, validation_indices)
        ]
        signed_weights = training.balancing_weights() * (2 * labels - 1)
        optimism = 2 / 3 * max(0, separations[0] - separations[1]) * signed_weights / np.ptp(signed_weights)
        log_odds[train_indices] -= optimism[train_indices]
    return estimate_balancing_offset(log_odds, labels)
