"""Settings are frozen dataclasses that convert and check their values when built."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from sweeps.core.errors import InputError, suggest_nearest
from sweeps.core.stable_names import convert_to_record, get_stable_name

MAX_WIDTH = 20_000
MAX_DEPTH = 20
MAX_EPOCHS = 100_000
MAX_FOLDS = 10_000


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings[T](cls: type[T]) -> type[T]:
    """Make `cls` a validated, frozen dataclass. Invalid values raise `pydantic.ValidationError`, a `ValueError`."""
    config = pydantic.ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        arbitrary_types_allowed=True,
        defer_build=True,
    )
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config)  # type: ignore[return-value]


def _parse_widths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if not re.fullmatch(r"\d+(-\d+)*", str(value)):
        raise ValueError("write whole numbers joined by hyphens, such as 500-50")
    return str(value).split("-")


def _check_widths(widths: tuple[int, ...]) -> tuple[int, ...]:
    if not 1 <= len(widths) <= MAX_DEPTH or not all(1 <= width <= MAX_WIDTH for width in widths):
        raise ValueError(f"give 1 to {MAX_DEPTH} widths, each from 1 to {MAX_WIDTH:,}")
    return widths


def _convert_to_sequence(value: Any) -> Any:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


Widths = Annotated[tuple[int, ...], BeforeValidator(_parse_widths), AfterValidator(_check_widths)]
type Many[T] = Annotated[tuple[T, ...], BeforeValidator(_convert_to_sequence)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Repeats = Annotated[int, Field(ge=1, le=1000)]
PoolSize = Annotated[int, Field(ge=1, le=64_000_000)]
Positive = Annotated[float, Field(gt=0, le=1e12)]
NonNegative = Annotated[float, Field(ge=0, le=1e12)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


def build_settings[T](cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Return `cls(**values)`, or raise an `InputError` that names each invalid key, prefixed with `prefix`."""
    try:
        return cls(**values)
    except pydantic.ValidationError as validation_error:
        problems: dict[str, str] = {}
        for error in validation_error.errors():
            key, reason = str(error["loc"][0]) if error["loc"] else "", error["msg"].removeprefix("Value error, ")
            if not key:
                problems[key] = reason
            elif error["type"] == "unexpected_keyword_argument":
                valid_keys = [prefix + field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
                problems[key] = f"There is no key {prefix}{key}. {suggest_nearest(prefix + key, valid_keys)}"
            elif error["type"] == "missing":
                problems[key] = f"{prefix}{key}= is needed."
            elif error["type"] == "literal_error":
                hint = suggest_nearest(str(error["input"]), re.findall(r"'(.*?)'", reason))
                problems.setdefault(key, f"{prefix}{key}={format_setting(values[key])} is not valid. {hint}")
            else:
                reason = reason.replace("Input should", "it should").partition(", unable")[0]
                problems.setdefault(key, f"{prefix}{key}={format_setting(values[key])} is not valid: {reason}.")
        raise InputError(*problems.values()) from None


def format_setting(value: Any) -> str:
    """Format `value` in command-line syntax. A sequence of integers is formatted as layer widths."""
    if isinstance(value, list | tuple):
        is_widths = value and all(type(item) is int for item in value)
        return "-".join(map(str, value)) if is_widths else f"[{','.join(map(format_setting, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def describe_settings(value: Any) -> Any:
    """Return settings as JSON values, in which each object, class and function has its stable name as `_target_`."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: describe_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_settings(item) for item in value]
    if isinstance(value, partial):
        return {
            **describe_settings(value.func),
            "_args_": describe_settings(value.args),
            **describe_settings(value.keywords),
        }
    if isinstance(value, type) or (inspect.isroutine(value) and getattr(value, "__module__", None)):
        return {"_target_": get_stable_name(value), "_partial_": True}
    if dataclasses.is_dataclass(value):
        fields = convert_to_record(value)
    elif hasattr(value, "get_params"):  # scikit-learn's
        fields = value.get_params(False)
    elif " at 0x" in repr(value):  # an address differs from run to run
        fields = getattr(value, "__dict__", {})
    elif hasattr(value, "tolist"):  # str() would abbreviate a long array
        return value.tolist()
    else:
        return str(value)
    return {"_target_": get_stable_name(type(value)), **describe_settings(fields)}
