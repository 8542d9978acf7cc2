"""The perceptron's `model.*` keys."""

from typing import Annotated

from pydantic import Field

from sweeps.core.settings import Count, NonNegative, Positive, Rate, Widths, settings


@settings
class PerceptronSettings:
    layers: Widths = (64, 32)
    dropout: Annotated[float, Field(ge=0, le=0.95)] = 0.5
    input_dropout: Annotated[float, Field(ge=0, le=0.95)] = 0.2
    learning_rate: Positive = 0.001
    weight_decay: NonNegative = 0.01
    batch_size: Count = 16
    epochs: Count = 500
    patience: Count | None = 30
    validation: Rate = 0.1
