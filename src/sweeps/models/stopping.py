"""Early stopping by the validation loss."""

from collections.abc import Sequence

import numpy as np


def has_stalled(losses: Sequence[float], patience: int | None) -> bool:
    """Return whether the lowest of the epochs' `losses` lies at least `patience` epochs back."""
    return bool(patience and losses and len(losses) - 1 - int(np.argmin(losses)) >= patience)


def is_best_epoch(losses: Sequence[float], patience: int | None) -> bool:
    """Return whether the latest weights are the result so far. Without `patience` or `losses`, they always are."""
    return not patience or not has_stalled(losses, 1)
