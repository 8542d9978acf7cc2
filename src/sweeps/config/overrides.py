"""Parses the value of an override. Names, labels, IDs and paths are taken literally; the rest use Hydra's grammar."""

__lazy_modules__ = ["hydra.core.override_parser.overrides_parser", "hydra.core.override_parser.types", "hydra.errors"]

import re
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException

from sweeps.config.space import Range
from sweeps.core.errors import InputError
from sweeps.core.settings import build_settings

_DATA_LIST_KEYS = (
    "table",
    "sheet",
    "positive",
    "negative",
    "classes",
    "drop",
    "where",
    "columns",
    "exclude",
    "allow",
    "missing",
    "class_names",
)
LIST_KEYS = {
    *(f"data.{key}" for key in _DATA_LIST_KEYS),
    "confounds",
    "search.objectives",
    "compare",
    "trust",
    "executor.directives",
}
_CHOICE_KEYS = {
    "features",
    "reduction",
    "model",
    "cv",
    "search",
    "executor",
    "experiment",
    "harmonize",
    "metric",
    "analysis_role",
}
_TEXT_KEY_PATTERN = re.compile(
    r"name|rerun|reduction\.(atlas|region_names)|tags\..*|cv\.group|data|data\.(id|label|normalize|site|age|sex|date|images|mask|patterns\..*)|hydra\..*|executor\.(address|queue|account|walltime|memory|host)"
)
_ITEM_PATTERN = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|((?:\[[^\]]*\]|\([^)]*\)|[^,])*?))\s*(?:,|$)""", re.DOTALL)


def split_items(text: str) -> list[str]:
    """Split `text` at commas that are outside quotes and brackets."""
    match_groups = ([part for part in match.groups() if part is not None] for match in _ITEM_PATTERN.finditer(text))
    return [parts[0] for parts in match_groups if parts[0]]


def parse_alternatives(key: str, text: str, multirun: bool) -> list[Any]:
    """Parse `text` into the values that `key` takes in a sweep."""
    if text in ("null", ""):
        return [None]
    if key in LIST_KEYS:
        if key == "data.table" and _path_exists(text):
            return [[text]]
        is_list_sweep = re.fullmatch(r"\[[^\[\]]*\](\s*,\s*\[[^\[\]]*\])*", text)
        return (
            [split_items(list_text[1:-1]) for list_text in split_items(text)]
            if is_list_sweep
            else [split_items(text[1:-1] if re.fullmatch(r"\[.*\]", text) else text)]
        )
    if key in _CHOICE_KEYS and text.startswith("glob("):
        return _parse_with_hydra(key, text)
    if key in _CHOICE_KEYS or (_TEXT_KEY_PATTERN.fullmatch(key) and multirun and not _path_exists(text)):
        choices = split_items(re.sub(r"^choice\((.*)\)$", r"\1", text))
        return [
            None if choice == "null" or (choice == "none" and key in ("harmonize", "reduction")) else choice
            for choice in choices
        ] or [None]
    if _TEXT_KEY_PATTERN.fullmatch(key):
        return [strip_quotes(text)]
    return _parse_with_hydra(key, text)


def strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _path_exists(text: str) -> bool:
    try:
        return Path(text).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False


def _parse_with_hydra(key: str, text: str) -> list[Any]:
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        raise InputError(f"{key}={text} cannot be read. Write a value, or several with commas between them.") from None
    if isinstance(interval := parsed.value(), IntervalSweep):
        is_integer = not re.search(r"\.|\d[eE]", text)
        low, high = (int(end or 0) if is_integer else end for end in (interval.start, interval.end))
        return [build_settings(Range, {"low": low, "high": high, "log": "log" in interval.tags})]
    if not parsed.is_sweep_override() or text.startswith("glob("):
        return [parsed.value()]
    values: list[Any] = list(islice(parsed.sweep_iterator(lambda value: value), 100_000))
    values = [parsed._convert_value(value) for value in values]
    if not values:
        raise InputError(f"{key}={text} has no values.")
    return values
