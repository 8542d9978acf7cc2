"""The CNN's `model.*` keys, its stopping rule, and its learned parameters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sweeps.core.settings import Count, NonNegative, Positive, Rate, Widths, settings
from sweeps.models.stopping import has_stalled
from sweeps.sets import Floats

PAPER_STACKS = {
    1: (10, 50, 100),
    2: (20, 40, 60, 80, 100),
    3: (20, 50, 100, 150, 200),
    4: (5, 10, 20, 40, 60, 80, 100),
    5: (10, 20, 30, 40, 50, 60, 70, 80, 90),
    6: (50, 100, 150, 200, 250, 300, 350),
    7: (50, 100, 150, 200, 250, 300, 350, 400, 450),
}


def _resolve_stack_name(value: Any) -> Any:
    match = re.fullmatch(r"cnn[-_ ]?(\d+)", str(value), re.IGNORECASE)
    if match and int(match[1]) not in PAPER_STACKS:
        raise ValueError("the paper's stacks are cnn1 to cnn7")
    return PAPER_STACKS[int(match[1])] if match else value


Stride = Annotated[int, Field(ge=1, le=3)]


@settings
class CnnSettings:
    filters: Annotated[Widths, BeforeValidator(_resolve_stack_name)] = PAPER_STACKS[2]
    conv_stride: Stride = 3
    pool_stride: Stride = 1
    dense: Annotated[int, Field(ge=1, le=10_000)] = 10
    dropout: Rate = 0.5
    learning_rate: Positive = 1e-4
    l2: NonNegative = 1e-4
    batch_size: Annotated[int, Field(ge=2, le=100_000)] = 10
    epochs: Count = 1000
    paper_stop: bool = True
    min_epochs: Count = 100
    patience: Count | None = None
    validation: Rate = 0.1
    augment: bool = False

    @property
    def supports_fast_path(self) -> bool:
        """Whether the fast path applies."""
        return (self.conv_stride, self.pool_stride) == (3, 1)

    def should_stop(self, curves: Mapping[str, Sequence[float]]) -> bool:
        """Return whether training ends before the epoch limit, given the `curves` so far."""
        accuracy, loss = curves.get("validation_accuracy", ()), curves.get("validation_loss")
        if not loss:
            return False
        if has_stalled(loss, self.patience):
            return True
        return (
            self.paper_stop
            and len(accuracy) >= max(2, self.min_epochs)
            and 0.75 < accuracy[-1] < accuracy[-2]
            and curves["train_accuracy"][-1] > 0.9
        )


@dataclass(frozen=True, eq=False)
class CnnParameters:
    """The result of training. An input is (map − `means[map]`) / `scales[map]`."""

    model: CnnSettings
    means: dict[str, Floats]
    scales: dict[str, float]
    weights: dict[str, Floats]
    curves: dict[str, Floats]
