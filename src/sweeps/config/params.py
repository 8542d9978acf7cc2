"""A configuration's settings as texts by key, as runs show them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeps.config.configuration import Configuration
from sweeps.config.files import flatten_config
from sweeps.config.instantiation import RESERVED_KEYS
from sweeps.core.settings import format_setting
from sweeps.sets import TABLE

_UNLISTED_CV_KEYS = ("repeats", "infer_groups", "train_fraction")


def list_params(configuration: Configuration) -> dict[str, str]:
    """Return the settings that affect the result, by key, except `cv.repeats`: more repeats extend a run."""
    model_config = {key: value for key, value in configuration.raw_config["model"].items() if key not in RESERVED_KEYS}
    # A nested object is represented by its YAML, because its repr may contain a memory address.
    model = (
        model_config
        if hasattr(configuration.model, "estimator")
        else _flatten_object_settings(model_config)
        if getattr(configuration.model, "takes_blueprints", False)
        else _get_field_values(configuration.model) | {k: v for k, v in model_config.items() if "_target_" in str(v)}
    )
    values = {
        "model": configuration.model_name,
        "features": "+".join(configuration.features),
        **({"pool": configuration.pool} if configuration.pool else {}),
        **({"fusion": "late"} if configuration.fuses_late else {}),
        **({"reduction": configuration.raw_config["choices"].get("reduction")} if configuration.reduction else {}),
        **{
            key: Path(value).name if key in ("reduction.atlas", "reduction.region_names") else value
            for key, value in _flatten_object_settings(
                configuration.raw_config.get("reduction") or {}, "reduction."
            ).items()
            if value is not None and key != "reduction._target_"
        },
        **{f"model.{key}": value for key, value in model.items()},
        **{
            f"table.{key}": value
            for key, value in _get_field_values(configuration.table).items()
            if TABLE in configuration.features
        },
        **({"table.scaling": configuration.table.scaling} if TABLE in configuration.features else {}),
        **{key: value for key in ("confounds", "harmonize") if (value := getattr(configuration.general, key))},
        "cv": configuration.raw_config["choices"]["cv"],
        **{
            f"cv.{key}": value
            for key, value in _get_field_values(configuration.cv).items()
            if value and key not in _UNLISTED_CV_KEYS
        },
        **({} if configuration.cv.infer_groups else {"cv.infer_groups": False}),
        **({} if configuration.cv.train_fraction == 1 else {"cv.train_fraction": configuration.cv.train_fraction}),
        "seed": configuration.general.seed,
        **{f"data.{key}": value for key, value in _get_field_values(configuration.data).items() if value},
    }
    if configuration.families:
        values = {key: value for key, value in values.items() if not key.startswith(("model.", "pool"))}
        values["model"] = ",".join(family.model_name for family in configuration.families)
    return {key: format_setting(v[0] if isinstance(v, tuple) and len(v) == 1 else v) for key, v in values.items()}


def _flatten_object_settings(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the settings of nested objects by dotted key, except the shapes, which follow from the data."""
    return {
        key: value
        for key, value in flatten_config(node, prefix).items()
        if key.rpartition(".")[2] not in ("_recursive_", "_partial_") and not str(value).startswith("<shape:")
    }


def _get_field_values(value: Any) -> dict[str, Any]:
    return {dataclass_field.name: getattr(value, dataclass_field.name) for dataclass_field in dataclasses.fields(value)}
