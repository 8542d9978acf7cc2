"""Describes an object by its `_target_` and arguments, so that each fold can build a new one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any

from sweeps.core.errors import InputError, suggest_nearest
from sweeps.core.stable_names import get_location, stored_as
from sweeps.core.user_code import import_current_module

SHAPE_NAMES = ("feature_count", "channel_count", "spatial_shape", "output_count")
_SHAPE_PLACEHOLDER = re.compile(r"<shape:(\w+)>")


def format_shape_placeholder(name: str) -> str:
    """Return the text that `${shape:name}` resolves to. A fold replaces it, as its steps decide the shapes."""
    if name not in SHAPE_NAMES:
        raise ValueError(f"there is no shape {name}. {suggest_nearest(name, SHAPE_NAMES)}")
    return f"<shape:{name}>"


def resolve_target(node: Mapping[str, Any], prefix: str) -> Any:
    """Return the class, function or method that `node` names, from the code that is on disk now."""
    parts = get_location(str(node.get("_target_", ""))).split(".")
    if len(parts) < 2 or not all(parts):
        raise InputError(f"{prefix}_target_ must name a class with its module, such as sklearn.svm.SVC.")
    for part_count in range(len(parts) - 1, 0, -1):
        module_name = ".".join(parts[:part_count])
        try:
            module = import_current_module(module_name)
        except (ImportError, SyntaxError) as error:
            if part_count > 1 and getattr(error, "name", None) == module_name:  # its last part may be a class
                continue
            raise InputError(f"{prefix}_target_: {module_name} cannot be imported ({error}).") from None
        with suppress(AttributeError):
            return reduce(getattr, parts[part_count:], module)
        name = ".".join(parts[part_count:])
        raise InputError(f"{prefix}_target_: {module_name} has no {name}. {suggest_nearest(name, dir(module))}")
    raise AssertionError


@dataclass(frozen=True)
class Blueprint:
    """`arguments` may hold further blueprints, shape placeholders, and Hydra's `_args_` and `_partial_`."""

    target: str = field(metadata=stored_as("_target_"))
    arguments: dict[str, Any]

    @classmethod
    def from_config(cls, node: Any, prefix: str) -> Any:
        """Return `node` with each mapping that has a `_target_` made a blueprint, whose target is imported."""
        if isinstance(node, list):
            return [cls.from_config(item, prefix) for item in node]
        if not isinstance(node, Mapping):
            return node
        values = {key: cls.from_config(value, f"{prefix}{key}.") for key, value in node.items() if key != "_convert_"}
        if "_target_" not in values:
            return values
        if str(values["_target_"]).startswith("__main__."):
            raise InputError(
                f"{prefix}_target_: workers cannot import {values['_target_']}, and its edits cannot be detected. "
                "Move it to a module's file; in a notebook, start its cell with %%writefile network.py"
            )
        blueprint = cls(values.pop("_target_"), values)
        blueprint.__dict__["factory"] = resolve_target(node, prefix)
        return blueprint

    @cached_property
    def factory(self) -> Any:
        return resolve_target({"_target_": self.target}, "")

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_config, ({"_target_": self.target, **self.arguments}, "")  # a worker's keys need the import

    def build(self, shapes: Mapping[str, Any], *leading_arguments: Any, **defaults: Any) -> Any:
        """Call the target. With `_partial_` and no `leading_arguments`, return the call to be made."""
        arguments = defaults | _build_value(self.arguments, shapes)
        is_partial, positional = arguments.pop("_partial_", False), arguments.pop("_args_", ())
        call = partial(self.factory, *leading_arguments, *positional, **arguments)
        return call if is_partial and not leading_arguments else call()


def _build_value(value: Any, shapes: Mapping[str, Any]) -> Any:
    if isinstance(value, Blueprint):
        return value.build(shapes)
    if isinstance(value, Mapping):
        return {key: _build_value(item, shapes) for key, item in value.items()}
    if isinstance(value, list):
        return [_build_value(item, shapes) for item in value]
    if isinstance(value, str) and (match := _SHAPE_PLACEHOLDER.fullmatch(value)):
        if match[1] not in shapes:
            raise InputError(f"${{shape:{match[1]}}} needs model.input_type=volume.")
        return shapes[match[1]]
    return value
