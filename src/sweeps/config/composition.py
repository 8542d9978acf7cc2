"""Composes configurations from overrides, on top of the config files or of a run's stored config."""

__lazy_modules__ = ["hydra.core.override_parser.types"]

import copy
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Glob

from sweeps.cohort.saved import load_data_settings
from sweeps.config.configuration import (
    COMMAND_KEYS,
    GROUPS,
    INTERNAL_KEYS,
    OPTIONAL_GROUPS,
    Configuration,
    General,
    combine_families,
    set_nested_value,
    split_families,
)
from sweeps.config.files import Composed, compose_groups, list_group_options, read_shipped_config
from sweeps.config.instantiation import RESERVED_KEYS, list_keys
from sweeps.config.interpolation import find_interpolations, resolve_interpolations
from sweeps.config.presets import Grid, expand_presets
from sweeps.config.space import Range
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, suggest_nearest
from sweeps.core.settings import format_setting
from sweeps.core.user_code import add_import_directories

MAX_CONFIGURATIONS = 10_000
_TOP_LEVEL_KEYS = {*GROUPS, "data", "table", "grids", *INTERNAL_KEYS, *(f.name for f in dataclasses.fields(General))}


def compose_configurations(
    overrides: Grid, config_dir: str | None = None, stored_config: Mapping[str, Any] | None = None
) -> list[Configuration]:
    """Return a configuration for each point of the grid `overrides`, in Hydra's order.

    A key that only some of the models have applies only to those. `stored_config` replaces the config files, except
    for the groups that `overrides` selects.
    """
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir: {config_dir} is not a directory.")
    add_import_directories(config_dir)
    compose_groups.cache_clear()  # the files may have been edited since the last call
    diagnostics, configurations = Diagnostics(), []
    valid_keys_seen: set[str] = set()
    is_applied: dict[str, bool] = {}
    for grid, optional in expand_presets(resolve_groups(overrides, config_dir), config_dir):
        if math.prod(map(len, grid.values())) > MAX_CONFIGURATIONS:
            raise InputError(f"This sweep exceeds the limit of {MAX_CONFIGURATIONS:,} configurations. Try search=tpe.")
        for point, composed in _compose_points(resolve_groups(grid, config_dir), config_dir, stored_config):
            valid_keys_seen |= (
                valid_keys := _list_valid_keys(composed.config) | _list_new_object_keys(point, composed.config["model"])
            )
            valid_overrides = {k: v for k, v in point.items() if _is_valid_key(k, valid_keys, composed.config)}
            for key in grid:
                is_valid = key in valid_overrides or _get_space_key(key) in valid_overrides
                # A trial's command turns the search off, and replaces the preset's values with its own.
                is_replaced = key not in overrides and key.startswith("search.") and overrides.get("search") == [None]
                is_applied[key] = is_applied.get(key, False) or is_valid or is_replaced
            with diagnostics.collect_problems():
                resolved = _apply_overrides(composed, valid_overrides)
                configurations.append(
                    Configuration.from_config(resolved | {"config_dir": config_dir, "optional_features": optional})
                )
    problems = [_describe_unknown_key(key, valid_keys_seen) for key, applied in is_applied.items() if not applied]
    Diagnostics([*problems, *diagnostics.problems]).raise_problems()
    return combine_families(configurations)


def resolve_groups(overrides: Grid, config_dir: str | None) -> Grid:
    """Return `overrides` with each `glob(…)` expanded. Raise `InputError` for a group's option that does not exist."""
    problems, resolved = [], dict(overrides)
    for group in GROUPS:
        options = list_group_options(group, config_dir)
        if isinstance(pattern := overrides.get(group, [None])[0], Glob):
            resolved[group] = pattern.filter(options)
            problems += [] if resolved[group] else [f"{group}=glob(…) matches none of {', '.join(options)}."]
        for option in resolved.get(group, []):
            if option not in options and not (option is None and group in OPTIONAL_GROUPS):
                hint = suggest_nearest(format_setting(option), options)
                if group in ("model", "experiment") and not config_dir and hint.startswith("Choose"):
                    hint += " Custom configs need --config-dir."
                problems.append(f"There is no {group}={format_setting(option)}. {hint}")
    Diagnostics(problems).raise_problems()
    return resolved


def _compose_points(
    grid: Grid, config_dir: str | None, stored_config: Mapping[str, Any] | None
) -> Iterator[tuple[dict[str, Any], Composed]]:
    """Yield each point of `grid`, with the config that it overrides."""

    def compose_point(point: Mapping[str, Any]) -> Composed:
        return compose_groups(tuple((group, point[group]) for group in GROUPS if group in point), config_dir)

    stored_configs = split_families(stored_config)[: 1 if "model" in grid else None] if stored_config else []
    preset = grid.get("experiment", [None])[0]
    base_config = stored_config or (compose_point({"experiment": preset}).config if preset else {})
    for point in _expand_grid(grid, bool(base_config.get("search"))):
        composed = compose_point(point)
        if not stored_configs:
            _check_top_level_keys(composed.config)
            if "search" not in point and not composed.config.get("search"):
                for key in (key for key in composed.preset_values if key.startswith("model.space.")):
                    raise InputError(f"{key} needs a search: add search=tpe")
            yield point, composed
        for family_config in stored_configs:
            yield point, composed._replace(config=_restore_config(family_config, composed.config, point))


def _restore_config(
    stored_config: Mapping[str, Any], composed_config: Mapping[str, Any], point: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `stored_config`, with the keys of one command and the groups that `point` selects composed anew."""
    groups = [group for group in GROUPS if group in point or group == "executor"]
    config = copy.deepcopy(dict(stored_config))
    for key, text in config.pop("references").items():
        set_nested_value(config, key, text)
    replaced_keys = {*groups, *COMMAND_KEYS}
    if config["analysis_role"] == "primary" and any(not k.startswith((*COMMAND_KEYS, "name", "tags.")) for k in point):
        replaced_keys.add("analysis_role")  # a variant of the primary analysis is another one
    config |= {key: composed_config.get(key) for key in replaced_keys - {"experiment"}}
    config["choices"] |= {group: composed_config["choices"][group] for group in groups}
    config["typed"] = {k: v for k, v in config["typed"].items() if k.lstrip("~").partition(".")[0] not in replaced_keys}
    return config


def _check_top_level_keys(raw_config: Mapping[str, Any]) -> None:
    """Raise `InputError` for a key from a YAML that neither sweeps nor an interpolation reads."""
    for key in raw_config.keys() - _TOP_LEVEL_KEYS:
        if not re.search(rf"\$\{{([\w.]+:)?{re.escape(str(key))}\b", str(raw_config)):
            hint = (
                "Nest its parts." if "." in str(key) else suggest_nearest(str(key), _TOP_LEVEL_KEYS - {*INTERNAL_KEYS})
            )
            raise InputError(f"A config file sets {key}, but there is no such key. {hint}")


def _expand_grid(grid: Grid, searches_by_default: bool) -> Iterator[dict[str, Any]]:
    """Yield each point of `grid`.

    In a search, a key's choices or range replace its dimension of the space, and a single value removes the dimension.
    """
    for search in grid.get("search", [searches_by_default]):
        search_grid = {**grid, "search": [search]} if "search" in grid else dict(grid)
        for key, values in grid.items():
            is_range = isinstance(values[0], Range)
            if isinstance(values[0], Glob):
                raise InputError(f"{key}=glob(…) is not valid: glob selects the options of a group, such as model.")
            if search and _get_space_key(key) and (is_range or len(values) > 1):
                del search_grid[key]
                search_grid[_get_space_key(key)] = [
                    {k: v for k, v in vars(values[0]).items() if v is not None} if is_range else values
                ]
            elif is_range:
                reason = "needs a search: add search=tpe" if _get_space_key(key) else "cannot be searched"
                raise InputError(f"{key}=interval(…) {reason}. For a grid, list the values, with -m.")
        yield from (dict(zip(search_grid, values, strict=True)) for values in itertools.product(*search_grid.values()))


def _get_space_key(key: str) -> str:
    """Return the `model.space` key that corresponds to `key`, or "" if `key` is not searchable."""
    searchable = key in ("features", "pool") or (
        key.startswith(("model.", "reduction.")) and not set(key.split(".")) & set(RESERVED_KEYS)
    )
    return f"model.space.{key.removeprefix('model.')}" if searchable else ""


def _list_new_object_keys(point: Mapping[str, Any], model_config: Mapping[str, Any]) -> set[str]:
    """Return the keys of `point` under a nested object that `point` names, or that the model's YAML leaves empty."""
    names = [name for name, node in model_config.items() if not node or f"model.{name}._target_" in point]
    prefixes = tuple(f"model.{name}." for name in names if model_config.get("_recursive_") is False)
    return {key for key in point if key.startswith(prefixes)}


def _list_valid_keys(raw_config: Mapping[str, Any]) -> set[str]:
    def iterate_keys(node: Mapping[str, Any], prefix: str) -> Iterator[str]:
        for key, value in node.items():
            yield from iterate_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
            yield from (
                list_keys(value, f"{prefix}{key}.")
                if isinstance(value, dict) and "${" not in str(value.get("_target_", "${"))
                else []
            )

    return {
        *iterate_keys({k: v for k, v in raw_config.items() if k not in (*INTERNAL_KEYS, "grids")}, ""),
        *GROUPS,
        "data",
    }


def _is_valid_key(key: str, valid_keys: set[str], raw_config: Mapping[str, Any]) -> bool:
    if key.startswith("~"):
        return key[1:] in valid_keys or any(valid_key.startswith(f"{key[1:]}.") for valid_key in valid_keys)
    if key.startswith("tags.") or (key.startswith("search.sampler") and raw_config.get("search")):
        return key.count(".") > 1 or key.startswith("tags.") or key == "search.sampler"
    if key.startswith("model.space.") and raw_config.get("search"):
        name = key.split(".")[2]
        return (
            name in ("features", "pool")
            or f"model.{name}" in valid_keys
            or bool(name == "reduction" and raw_config.get(name))
        )
    return (key in valid_keys and not key.startswith("model.space")) or (
        key.startswith("data.patterns.") and key.count(".") == 2
    )


def _apply_overrides(composed: Composed, overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `overrides`, then resolve interpolations. References to other keys are retained for search trials."""
    raw_config = copy.deepcopy({key: value for key, value in composed.config.items() if key != "grids"})
    earlier_overrides = raw_config.pop("typed", {})
    raw_config.pop("interpolations", None)
    for name in [name for name in raw_config["model"].get("space") or () if "." in name]:
        set_nested_value(raw_config, f"model.space.{name}", raw_config["model"]["space"].pop(name))
    raw_config |= {group: None for group in ("search", "reduction") if group in overrides and not overrides[group]}
    if data_path := overrides.get("data"):
        raw_config["data"] |= load_data_settings(Path(data_path).expanduser())
    for key in composed.preset_values if raw_config.get("search") else ():
        space_key = _get_space_key(key)
        if space_key and not any(f"{k}.".startswith(f"{space_key}.") for k in (*composed.preset_values, *overrides)):
            set_nested_value(raw_config, space_key, None)
    for key, value in overrides.items():
        if key.startswith("~"):
            _delete_nested_value(raw_config, key := key[1:])
        elif key not in (*GROUPS, "data"):
            set_nested_value(raw_config, key, copy.deepcopy(value))
        if raw_config.get("search") and _get_space_key(key):
            set_nested_value(raw_config, _get_space_key(key), None)
    interpolations = dict(find_interpolations(raw_config))
    return {
        **resolve_interpolations(raw_config, composed.hydra_config),
        "typed": {key: value for key, value in earlier_overrides.items() if key.lstrip("~") not in overrides}
        | overrides,
        "interpolations": interpolations,
        "references": {k: v for k, v in interpolations.items() if not re.search(r"\$\{[\w.]+:", str(v))},
    }


def _delete_nested_value(raw_config: dict[str, Any], key: str) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        raw_config = raw_config[parent]
    if last not in raw_config or (not parents and isinstance(raw_config[last], dict)):
        raise InputError(f"~{key}: only a key that is set can be deleted.")
    del raw_config[last]


def _describe_unknown_key(key: str, valid_keys: set[str]) -> str:
    key = key.removeprefix("~")
    if key.startswith(("search.", "model.space.")) and "search.trials" not in valid_keys:
        return f"{key} needs a search: add search=tpe"
    group = key.partition(".")[0]
    siblings = {
        valid_key
        for valid_key in valid_keys
        if valid_key.startswith(f"{group}.") and valid_key.split(".")[1] not in RESERVED_KEYS
    }
    if group in GROUPS and (siblings or group == "reduction"):
        owners = [
            f"{group}={name}"
            for name in list_group_options(group)
            if key.partition(".")[2] in read_shipped_config(f"{group}/{name}")
        ]
        return f"There is no key {key} here. " + (
            f"It goes with {' or '.join(owners)}." if owners else suggest_nearest(key, sorted(siblings))
        )
    public_keys = sorted(
        valid_key for valid_key in valid_keys if not set(valid_key.split(".")[1:]) & set(RESERVED_KEYS)
    )
    suffix_matches = [valid_key for valid_key in public_keys if valid_key.endswith(f".{key}")]
    hint = suggest_nearest(suffix_matches[0], suffix_matches) if suffix_matches else suggest_nearest(key, public_keys)
    return f"There is no key {key}. {hint}"
