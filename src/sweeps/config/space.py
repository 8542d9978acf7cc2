"""Search settings and the dimensions of a search space."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from sweeps.core.errors import InputError
from sweeps.core.settings import (
    MAX_DEPTH,
    MAX_FOLDS,
    MAX_WIDTH,
    Many,
    Positive,
    Repeats,
    build_settings,
    describe_settings,
    format_setting,
    settings,
)

if TYPE_CHECKING:
    from optuna import Trial

SAMPLER_CLASSES = {"tpe": "TPESampler", "random": "RandomSampler", "gp": "GPSampler", "cmaes": "CmaEsSampler"}
_COSTS = {"parameter_count", "seconds_per_fold"}
_RELEASED_KEYS = ("_target_", "sampler", "trials", "prune", "nested", "inner_folds", "inner_repeats")

Depth = Annotated[int, Field(ge=1, le=MAX_DEPTH)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


@settings
class Search:
    sampler: Literal["tpe", "random", "gp", "cmaes"] | dict[str, Any] = "tpe"
    n_startup_trials: Annotated[int, Field(ge=0, le=10_000)] | None = None
    trials: Annotated[int, Field(ge=1, le=10_000)] = 50
    prune: bool = True
    nested: bool = False
    inner_folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] = 5
    inner_repeats: Repeats = 1
    initial_trials: Many[dict[str, Any]] = ()
    across_models: bool = False
    objectives: Many[str] = ()
    max_concurrent_trials: Annotated[int, Field(ge=1, le=1000)] = 6

    def __post_init__(self) -> None:
        costs = self.objectives[1:]
        if not set(costs) <= _COSTS or len(set(costs)) < len(costs) or set(self.objectives[:1]) & _COSTS:
            raise ValueError(
                "search.objectives starts with the metric, then parameter_count or seconds_per_fold, once."
            )
        if len(self.initial_trials) > self.trials:
            raise ValueError(f"search.initial_trials count towards search.trials, which is only {self.trials}.")

    @property
    def sampler_name(self) -> str:
        return self.sampler if isinstance(self.sampler, str) else str(self.sampler.get("_target_")).rpartition(".")[2]

    def describe_identity(self) -> dict[str, Any]:
        """Return the settings that identify a study. More trials extend it, and a new key's default changes nothing."""
        defaults = describe_settings(Search())
        settings = describe_settings(self) | {"trials": 1}
        if self.objectives == ("auc",):
            settings["objectives"] = []
        return {key: value for key, value in settings.items() if key in _RELEASED_KEYS or value != defaults[key]}


@settings
class Choices:
    options: Annotated[Many[Any], Field(min_length=1)]

    def draw(self, trial: "Trial", key: str) -> Any:
        labels = self._list_labels()
        return self.options[labels.index(trial.suggest_categorical(key, labels))]

    def encode(self, key: str, value: Any) -> dict[str, Any]:
        """Return the Optuna parameters that draw `value`, or none if this dimension does not hold it."""
        pairs = zip(self.options, self._list_labels(), strict=True)
        return next(({key: label} for option, label in pairs if format_setting(option) == format_setting(value)), {})

    def _list_labels(self) -> list[Any]:
        return [option if isinstance(option, int | float | None) else format_setting(option) for option in self.options]

    def list_extremes(self) -> list[Any]:
        return list(self.options)

    def __str__(self) -> str:
        return f"among {', '.join(map(format_setting, self.options))}"


@settings
class Range:
    """A numeric interval, which is integer-valued if both `low` and `high` are integers."""

    low: int | float
    high: int | float
    log: bool = False
    step: Positive | None = None

    def __post_init__(self) -> None:
        if self.low > self.high or (self.log and (self.low <= 0 or self.step)):
            raise ValueError(
                f"The range from {self.low} to {self.high} cannot be searched: low must not exceed high, and a log "
                "range starts above 0 and has no step."
            )

    def draw(self, trial: "Trial", key: str) -> Any:
        if isinstance(self.low, int) and isinstance(self.high, int):
            return trial.suggest_int(key, self.low, self.high, log=self.log, step=max(1, int(self.step or 1)))
        return float(f"{trial.suggest_float(key, self.low, self.high, log=self.log, step=self.step):.3g}")

    def encode(self, key: str, value: Any) -> dict[str, Any]:
        return {key: value} if isinstance(value, int | float) and self.low <= value <= self.high else {}

    def list_extremes(self) -> list[Any]:
        return [self.low, self.high]

    def __str__(self) -> str:
        return f"from {self.low:g} to {self.high:g}{' on a log scale' if self.log else ''}"


@settings
class Stack:
    """Layer widths that narrow or widen by a constant factor from the first to the last."""

    shape: Literal["narrowing", "widening"]
    min_depth: Depth
    max_depth: Depth
    min_width: Width
    max_width: Width

    def __post_init__(self) -> None:
        if self.min_depth > self.max_depth or self.min_width > self.max_width:
            raise ValueError("In a searched stack, min_depth and min_width must not exceed max_depth and max_width.")

    def draw(self, trial: "Trial", key: str) -> str:
        depth = trial.suggest_int(f"{key}.depth", self.min_depth, self.max_depth)
        widest = trial.suggest_int(f"{key}.widest", self.min_width, self.max_width, log=True)
        narrowest = widest * (self.min_width / widest) ** trial.suggest_float(f"{key}.taper", 0, 1)
        widths = np.geomspace(widest, narrowest, depth).round().astype(int).tolist()
        return format_setting(widths if self.shape == "narrowing" else widths[::-1])

    def encode(self, key: str, value: Any) -> dict[str, Any]:
        widths = [int(width) for width in format_setting(value).split("-") if width.isdigit()]
        widest, narrowest = max(widths, default=0), max(self.min_width, min(widths, default=0))
        if not (self.min_depth <= len(widths) <= self.max_depth and self.min_width < widest <= self.max_width):
            return {}
        taper = float(np.log(narrowest / widest) / np.log(self.min_width / widest))
        return {f"{key}.depth": len(widths), f"{key}.widest": widest, f"{key}.taper": abs(taper)}

    def list_extremes(self) -> list[Any]:
        return [format_setting([self.min_width] * self.min_depth), format_setting([self.max_width] * self.max_depth)]

    def __str__(self) -> str:
        return f"as {self.min_depth} to {self.max_depth} {self.shape} layers of {self.min_width} to {self.max_width}"


Dimension = Choices | Range | Stack


@dataclass(frozen=True)
class Space:
    """The dimensions of each model, by its name. With several models, the model is drawn first."""

    dimensions: Mapping[str, Mapping[str, Dimension]]

    def draw(self, trial: "Trial") -> dict[str, Any]:
        models = list(self.dimensions)
        model = str(trial.suggest_categorical("model", models)) if models[1:] else models[0]
        values = {key: entry.draw(trial, self._name(model, key)) for key, entry in self.dimensions[model].items()}
        return ({"model": model} if models[1:] else {}) | values

    def encode(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the Optuna parameters that draw as much of `values` as the space holds."""
        model = values.get("model", next(iter(self.dimensions)))
        params = {"model": model} if len(self.dimensions) > 1 else {}
        for key in self.dimensions[model].keys() & values.keys():
            params |= self.dimensions[model][key].encode(self._name(model, key), values[key])
        return params

    def _name(self, model: str, key: str) -> str:
        return f"{model}:{key}" if len(self.dimensions) > 1 else key


def read_space(space_config: Mapping[str, Any]) -> dict[str, Dimension]:
    """Parse a model's `space` into dimensions by full key. An entry is a list, a range, a stack, or null to omit it."""
    space: dict[str, Dimension] = {}
    for name, entry in sorted(_list_entries(space_config, "").items()):
        key = name if name in ("features", "pool") or name.startswith("reduction.") else f"model.{name}"
        if isinstance(entry, Mapping):
            space[key] = build_settings(Stack if "shape" in entry else Range, entry, (f"model.space.{name}."))  # type: ignore[assignment]
        elif entry == []:
            raise InputError(f"model.space.{name} has no choices. To leave it out of the search, set it to null.")
        elif entry is not None:
            space[key] = Choices(options=entry)
    return space


def _list_entries(node: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of a space by dotted name. A mapping without scalar values groups those of a nested object."""
    entries: dict[str, Any] = {}
    for name, entry in node.items():
        is_group = isinstance(entry, Mapping) and all(isinstance(v, Mapping | list | None) for v in entry.values())
        entries |= _list_entries(entry, f"{prefix}{name}.") if is_group and entry else {prefix + name: entry}
    return entries
