"""Parses `key=value` arguments."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeps.cohort.saved import load_data_settings
from sweeps.cohort.settings import PREPROCESSING_KEYS, NewData
from sweeps.config.configuration import GROUPS, set_nested_value
from sweeps.config.overrides import LIST_KEYS, parse_alternatives, strip_quotes
from sweeps.core.errors import InputError, format_override
from sweeps.core.settings import build_settings

_ACCUMULATING_KEYS = {
    "data.drop",
    "data.where",
    "data.exclude",
    "data.allow",
    "data.missing",
    "data.columns",
    "confounds",
}


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Return the unparsed value of each key in `arguments`.

    The last value of a repeated key wins, except that those of `_ACCUMULATING_KEYS` are concatenated. Hydra's `+`
    prefix is optional. A deletion keeps its `~`, except that `~search` means `search=null`.
    """
    overrides: dict[str, str] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if re.fullmatch(r"~[\w.]+", key):
            key, equals, text = key[1:] if key[1:] in GROUPS else key, "=", "null"
        if key.startswith("-"):
            raise InputError(f'There is no option "{key}". Settings are written key=value, without dashes; see --help.')
        if not equals and (suggested_key := _suggest_key(argument, arguments)):
            raise InputError(f'"{argument}" is not key=value. Did you mean {format_override(suggested_key, argument)}?')
        if not equals or not re.fullmatch(r"(~|\+{0,2})[\w./@ -]+", key):
            raise InputError(
                f'"{argument}" is not key=value; --help lists the keys. Put no spaces around = or after commas, and '
                'quote a value that has spaces: "data.label=Final diagnosis".'
            )
        key = key.lstrip("+")
        accumulates = (
            key in _ACCUMULATING_KEYS
            and key in overrides
            and not any(value[:1] in "[" or value == "null" for value in (overrides[key], text))
        )
        overrides.pop(key[1:] if key.startswith("~") else f"~{key}", None)
        overrides[key] = f"{overrides[key]},{text}" if accumulates else text
    return overrides


def _suggest_key(argument: str, arguments: Sequence[str]) -> str | None:
    """Return the key that the file name `argument` probably belongs to, judging by its suffix, or None."""
    if any(other.endswith(("=", ",")) or other.startswith("=") for other in arguments):
        return None
    key_by_suffix = {".yaml": "data", ".yml": "data", **dict.fromkeys((".csv", ".tsv", ".xlsx", ".xls"), "data.table")}
    return key_by_suffix.get(Path(argument).suffix.lower())


def parse_options[T](cls: type[T], arguments: Sequence[str]) -> T:
    """Parse `arguments`, which contain no sweep, into the settings `cls`. Its `data` field takes the `data.*` keys."""
    values: dict[str, Any] = {}
    overrides = parse_overrides(arguments)
    if takes_data := "data" in cls.__annotations__:
        values["data"] = (
            load_data_settings(Path(strip_quotes(overrides.pop("data"))).expanduser()) if "data" in overrides else {}
        )
        if cls.__annotations__["data"] is NewData:  # a saved file also has keys that apply only to training
            values["data"] = {key: value for key, value in values["data"].items() if key not in PREPROCESSING_KEYS}
    for key, text in ((key.removeprefix("~"), text) for key, text in overrides.items()):
        value = (
            parse_alternatives(key, text, False)[0]
            if key in LIST_KEYS
            else None
            if text in ("null", "")
            else strip_quotes(text)
        )
        if (takes_data and key.startswith("data.")) or key.startswith("tags."):
            set_nested_value(values, key, value)
        else:
            values[key] = value
    if takes_data:
        values["data"] = build_settings(cls.__annotations__["data"], values["data"], "data.")
    return build_settings(cls, values)
