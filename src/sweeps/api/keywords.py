"""Converts the keywords of the Python API into overrides."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from sweeps.cohort.tables.frames import save_frame
from sweeps.config.configuration import GROUPS
from sweeps.config.files import compose_groups, flatten_config, list_group_options
from sweeps.config.overrides import LIST_KEYS, parse_alternatives
from sweeps.config.presets import Grid
from sweeps.core.blueprints import resolve_target
from sweeps.core.errors import InputError
from sweeps.core.files import compute_digest, write_text
from sweeps.core.user_code import add_import_directories
from sweeps.store import Store


def flatten_keywords(keywords: Mapping[str, Any], store: Store) -> dict[str, Any]:
    """Return `keywords` by dotted key. A DataFrame is saved in `store`, so that its run can be repeated."""
    overrides = _flatten_keys(keywords, "")
    tables = value if isinstance(value := overrides.get("data.table"), list | tuple) else [value]
    files = [save_frame(table, store.tables.relative_to(Path.cwd())) for table in tables]
    if any(file is not table for file, table in zip(files, tables, strict=True)):
        overrides = {"data.decimal": "point", **overrides, "data.table": list(map(str, files))}
    return overrides


def build_grid(overrides: Mapping[str, Any], config_dir: str | None, *, lists_sweep: bool) -> Grid:
    """Return the values of each key. A tuple is always one value."""

    def list_values(key: str, value: Any) -> list[Any]:
        if (
            isinstance(value, str)
            and re.match(r"(interval|tag|int|range)\(", value)
            and key.startswith(("model.", "pool"))
        ):
            return parse_alternatives(key, value, True)
        if not (lists_sweep and isinstance(value, list) and value) or key.startswith("model.space."):
            return [value]
        takes_list = key in LIST_KEYS or (key != "model" and isinstance(value[0], Mapping))
        takes_list = takes_list or (key.count(".") > 1 and _is_list_argument(key, overrides, config_dir))
        return [value] if takes_list and not isinstance(value[0], list | tuple) else value

    return {key: list(map(_convert_value, list_values(key, value))) for key, value in overrides.items()}


def _is_list_argument(key: str, overrides: Mapping[str, Any], config_dir: str | None) -> bool:
    """Return whether the argument `key` of a nested object is a sequence in a model's YAML, or by default."""
    parent, _, name = key.rpartition(".")
    models = overrides.get("model")
    add_import_directories(config_dir)
    for model in models if isinstance(models, list) else [models]:
        if isinstance(model, str) and model in list_group_options("model", config_dir):
            values = flatten_config(compose_groups((("model", model),), config_dir).config)
            if target := (values | dict(overrides)).get(f"{parent}._target_"):
                parameter = inspect.signature(resolve_target({"_target_": target}, f"{parent}.")).parameters.get(name)
                if isinstance(values.get(key, parameter and parameter.default), list | tuple):
                    return True
    return False


def save_estimators(grid: Grid, config_dir: str | None, store: Store) -> tuple[Grid, str | None]:
    """Write a YAML for each estimator among the models of `grid`. Return the grid of their names, and its directory."""
    configs: dict[str, str] = {}
    names = []
    for model in grid.get("model", []):
        if isinstance(model, str):
            names.append(model)
            continue
        if isinstance(model, type) or not hasattr(model, "get_params"):
            raise InputError(f"model= takes names and scikit-learn estimators, not {model!r}.")
        name = type(model).__name__
        names.append(f"{name}_{len(configs) + 1}" if name in configs else name)
        configs[names[-1]] = yaml.safe_dump(_describe_object(model), sort_keys=False)
    if not configs:
        return grid, config_dir
    if config_dir:
        raise InputError("An estimator in model= cannot be combined with config_dir. Give it a YAML in that directory.")
    directory = store.tables.relative_to(Path.cwd()).with_name("configs") / compute_digest(configs)
    for name, text in configs.items():
        write_text(directory / "model" / f"{name}.yaml", text)
    return grid | {"model": names}, str(directory)


def _describe_object(value: Any) -> Any:
    """Return the config from which Hydra builds `value`. An estimator's default arguments are left out."""
    if isinstance(value := _convert_value(value), str | int | float | None):
        return value
    if isinstance(value, list):
        return list(map(_describe_object, value))
    if isinstance(value, Mapping):
        return {_convert_value(key): _describe_object(item) for key, item in value.items()}
    is_callable = isinstance(value, type) or inspect.isroutine(value)
    definition = value if is_callable else type(value)
    target = f"{definition.__module__}.{definition.__qualname__}"
    if "<" in target or target.startswith("__main__") or not (is_callable or hasattr(value, "get_params")):
        raise InputError(
            f"model: {value!r} cannot be stored with the run. Use built-in values, and classes or functions from a "
            "module that can be imported."
        )
    if is_callable:
        return {"_target_": target, "_partial_": True}
    defaults = inspect.signature(definition).parameters
    return {"_target_": target} | {
        key: _describe_object(item)
        for key, item in value.get_params(False).items()
        if key not in defaults or repr(item) != repr(defaults[key].default)
    }


def _convert_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_convert_value, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _flatten_keys(keys: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, dict):
            flattened |= _flatten_keys(value, f"{prefix}{key}.")
        else:
            is_sequence = isinstance(value, np.ndarray | range)
            flattened[prefix[:-1] if key == "name" and prefix[:-1] in GROUPS else prefix + key] = (
                list(value) if is_sequence else value
            )
    return flattened
