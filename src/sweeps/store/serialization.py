"""Serialises a tree of dataclasses, arrays and scalars to JSON and named arrays, and back, without pickle.

Decoding instantiates only the dataclasses of sweeps' models and steps, scikit-learn's types, and those in `trust`.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from sweeps.core.blueprints import Blueprint
from sweeps.core.errors import InputError, format_list, format_override
from sweeps.core.stable_names import LOCATIONS, build_from_record, convert_to_record, get_location, get_stable_name
from sweeps.core.user_code import import_current_module


def encode_tree(value: Any, arrays: dict[str, Any]) -> Any:
    """Return `value` as JSON data, adding its arrays to `arrays`.

    An object with a `portable()` method is encoded as the result of that method.
    """
    value = value.portable() if hasattr(value, "portable") else value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = np.array(value, order="C")
        return {"array": name}
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [encode_tree(item, arrays) for item in value]}
    if isinstance(value, Mapping):
        return {"dict": [[encode_tree(key, arrays), encode_tree(item, arrays)] for key, item in value.items()]}
    if dataclasses.is_dataclass(value):
        fields = {name: encode_tree(item, arrays) for name, item in convert_to_record(value).items()}
        return {"class": get_stable_name(type(value)), "fields": fields}
    import skops.io

    return {"skops": encode_tree(np.frombuffer(skops.io.dumps(value), np.uint8), arrays)}


def serialise_value(value: Any) -> bytes:
    """Return `value` as the bytes of one safetensors file."""
    arrays: dict[str, Any] = {}
    tree = json.dumps(encode_tree(value, arrays)).encode()
    return save({**arrays, "tree": np.frombuffer(tree, np.uint8)})


def deserialise_value(content: bytes, trust: Collection[str]) -> Any:
    arrays = load(content)
    return decode_tree(json.loads(arrays["tree"].tobytes()), arrays, trust)


def find_untrusted_classes(tree: Any, arrays: Mapping[str, Any]) -> set[str]:
    """Return the names of the classes in `tree` that the user must trust before it can be decoded."""
    if isinstance(tree, list):
        return {name for item in tree for name in find_untrusted_classes(item, arrays)}
    if not isinstance(tree, dict):
        return set()
    if "class" in tree:
        untrusted = set() if tree["class"] in LOCATIONS else {tree["class"]}
        if tree["class"] == get_stable_name(Blueprint) and not _is_trusted_module(name := tree["fields"]["_target_"]):
            untrusted.add(str(name))
        return untrusted | find_untrusted_classes(list(tree["fields"].values()), arrays)
    if "skops" in tree:
        from sweeps.store.estimators import list_untrusted_types

        return list_untrusted_types(arrays[tree["skops"]["array"]].tobytes())
    return find_untrusted_classes(list(tree.values()), arrays)


def _is_trusted_module(name: Any) -> bool:
    """Return whether `name` is a shipped network or a layer of torch, which a blueprint may call."""
    return isinstance(name, str) and bool(re.fullmatch(r"sweeps\.models\.sfcn\.SFCN|torch\.nn\.[A-Z]\w*", name))


def check_trust(tree: Any, arrays: Mapping[str, Any], trust: Collection[str]) -> None:
    """Raise InputError if `tree` contains an untrusted class that `trust` does not name."""
    if names := sorted(find_untrusted_classes(tree, arrays) - set(trust)):
        raise InputError(
            f"This bundle names classes that neither sweeps nor skops trusts: {format_list(names)}. "
            "Loading them runs their code. "
            f"If you know where they come from, add {format_override('trust', *trust, *names)}"
        )


def decode_tree(tree: Any, arrays: Mapping[str, Any], trust: Collection[str]) -> Any:
    """Invert `encode_tree`, after checking the classes in `tree` against `trust`."""
    check_trust(tree, arrays, trust)

    def decode_node(node: Any) -> Any:
        match node:
            case {"class": name, "fields": fields}:
                return build_from_record(
                    _import_dataclass(name), {key: decode_node(item) for key, item in fields.items()}
                )
            case {"skops": content}:
                from sweeps.store.estimators import load_estimator

                return load_estimator(decode_node(content).tobytes(), trust)
            case {"array": name}:
                return arrays[name]
            case {"dict": pairs}:
                return {decode_node(key): decode_node(item) for key, item in pairs}
            case {"list": items} | {"tuple": items}:
                return (tuple if "tuple" in node else list)(map(decode_node, items))
        return node

    return decode_node(tree)


def _import_dataclass(name: str) -> Any:
    module, _, attribute = get_location(name).rpartition(".")
    try:
        cls = getattr(import_current_module(module), attribute)
    except (ImportError, AttributeError):
        advice = "Pass the directory that contains its module with --config-dir, or in Python put it on sys.path."
        raise InputError(f"This bundle needs {name}, which cannot be imported. {advice}") from None
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls) and cls.__module__ == module):
        raise InputError(f"This bundle names {name}, which is not a fitted step or model.")
    return cls
