"""Builds what a YAML's `_target_` names, as Hydra does, and reports each invalid value by its key."""

import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from sweeps.core.blueprints import Blueprint, resolve_target
from sweeps.core.errors import InputError
from sweeps.core.settings import build_settings

RESERVED_KEYS = ("_target_", "default_features", "default_pool", "space")  # in a model's YAML, beside its settings
_DIRECTIVES = ("_args_", "_convert_", "_partial_", "_recursive_")


def list_keys(node: Mapping[str, Any], prefix: str) -> list[str]:
    """Return the keys that a group's YAML and its target take."""
    names = []
    if dataclasses.is_dataclass(target := resolve_target(node, prefix)):
        names = [field.name for field in dataclasses.fields(target)]
    else:
        with suppress(ValueError, TypeError):  # built-in functions have no signature
            parameters = inspect.signature(target).parameters.values()
            names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return [prefix + name for name in dict.fromkeys([*node, *names])]


def instantiate(node: Mapping[str, Any], prefix: str) -> Any:
    """Build `node`. Hydra builds its nested targets; the outermost call is made here so errors name the key."""
    target = resolve_target(node, prefix)
    values = {key: value for key, value in node.items() if key not in RESERVED_KEYS}
    if values.get("_recursive_") is False and getattr(target, "takes_blueprints", False):
        del values["_recursive_"]
        return build_settings(target, Blueprint.from_config(values, prefix), prefix)
    try:
        if any(key in _DIRECTIVES or isinstance(value, Mapping | list) for key, value in values.items()):
            config = {"_convert_": "all", **_resolve_targets(values, prefix), "_target_": target, "_partial_": True}
            call = hydra.utils.instantiate(config)
            if values.get("_partial_"):
                return call
            target, values = partial(target, *call.args) if call.args else target, call.keywords
        return build_settings(target, values, prefix)
    except InputError:
        raise
    except (TypeError, ValueError, InstantiationException) as error:
        raise InputError(f"{prefix.rstrip('.')}: {' '.join(str(error).split())}") from None


def _resolve_targets(value: Any, prefix: str) -> Any:
    """Replace nested `_target_` names by their objects, so that stable names and edited modules work there too."""
    if isinstance(value, list):
        return [_resolve_targets(item, prefix) for item in value]
    if not isinstance(value, Mapping) or value.get("_recursive_") is False:
        return value
    return {
        key: resolve_target(value, prefix) if key == "_target_" else _resolve_targets(item, f"{prefix}{key}.")
        for key, item in value.items()
    }
