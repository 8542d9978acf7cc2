"""What all networks that train in epochs share: validation, curves, the verdict on an epoch, and checkpoints."""

import math
import pickle
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeps.core.files import open_atomically
from sweeps.models.losses import compute_losses, get_metric_name
from sweeps.models.stopping import has_stalled, is_best_epoch
from sweeps.sets import Floats, TrainingSet

CHECKPOINT_SECONDS = 20.0

type Curves = dict[str, list[float]]


def summarise_outputs(outputs: Tensor, subset: TrainingSet) -> list[float]:
    """Return the loss and the metric of the `outputs` for `subset`, with equal weight on all classes."""
    row_values = compute_losses(outputs, torch.from_numpy(subset.target.encode_labels(subset.labels)))
    return [float(np.average(values.numpy(), weights=subset.balancing_weights())) for values in row_values]


def record_epoch(curves: Curves, output_count: int, train: Sequence[float], validation: Sequence[float] | None) -> None:
    """Append an epoch to `curves`. `train` and `validation` have a loss, and may have the metric."""
    if not math.isfinite(train[0]):
        raise FloatingPointError("training diverged: the loss is not finite. Try a lower learning rate")
    for split, values in [("train", train), ("validation", validation or ())]:
        for name, value in zip(("loss", get_metric_name(output_count)), values, strict=False):
            curves.setdefault(f"{split}_{name}", []).append(value)


def convert_curves(curves: Curves) -> dict[str, Floats]:
    return {name: np.array(values, np.float32) for name, values in curves.items()}


def judge_epoch(curves: Curves, patience: int | None) -> tuple[bool, bool]:
    """Return whether the latest weights are the best so far, and whether training stops."""
    losses = curves.get("validation_loss", [])
    return is_best_epoch(losses, patience), has_stalled(losses, patience)


class Checkpoint:
    """A file of tensors and built-in values in `directory`, which is loaded without running code."""

    def __init__(self, directory: Path | None, name: str) -> None:
        self.path = directory / f"{name}.ckpt" if directory else None
        self._write_time = time.monotonic()

    def claim_if_due(self) -> Path | None:
        """Return the path to write to, at most once in `CHECKPOINT_SECONDS`."""
        if not self.path or time.monotonic() - self._write_time < CHECKPOINT_SECONDS:
            return None
        self._write_time = time.monotonic()
        return self.path

    def save_if_due(self, get_content: Callable[[], dict[str, Any]]) -> None:
        if path := self.claim_if_due():
            with open_atomically(path) as file:
                torch.save(get_content(), file)

    def load(self) -> dict[str, Any]:
        """Return its content. A missing or corrupt file is empty."""
        try:
            return torch.load(self.path, "cpu", weights_only=True) if self.path else {}
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            return {}
