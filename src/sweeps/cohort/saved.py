"""Read and write `data.*` settings as a YAML file, with paths relative to that file where they are near it."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from sweeps.cohort.settings import PATH_KEYS, DataSettings
from sweeps.core.errors import InputError
from sweeps.core.files import decode_text


def load_data_settings(path: Path) -> dict[str, Any]:
    """Return the `data.*` values in `path`, as strings, so that YAML does not convert `0506`, `295.30` or `no`."""
    try:
        content = yaml.load(decode_text(path.read_bytes()) or "", yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        content, reason = None, getattr(error, "strerror", None) or " ".join(str(error).split())
    else:
        reason = "it does not hold keys and values"
    if not isinstance(content, dict):
        raise InputError(
            f"data={path} cannot be read ({reason}). data= takes a file that `sweeps check … save=FILE.yaml` wrote; "
            "a table goes in data.table="
        )
    section = content["data"] if isinstance(content.get("data"), dict) else content
    values = {
        key.removeprefix("data."): None if value in ("", "null", "~") else value for key, value in section.items()
    }
    for key in PATH_KEYS:
        if raw_paths := values.get(key):
            items = raw_paths if isinstance(raw_paths, list) else [raw_paths]
            paths = [str(path.parent / Path(str(item).replace("\\", "/")).expanduser()) for item in items]
            values[key] = paths if key == "table" else paths[0]
    return {**values, "patterns": values.get("patterns") or {}}


def format_data_settings(data: DataSettings, path: Path) -> str:
    """Return the YAML of `data` for a file at `path`."""

    def serialise_value(value: Any) -> Any:
        if isinstance(value, tuple):
            return serialise_value(value[0]) if len(value) == 1 else [serialise_value(item) for item in value]
        if isinstance(value, Path):
            target, directory = value.parent.resolve() / value.name, path.parent.resolve()
            is_near = target.is_relative_to(directory.parent)
            return (target.relative_to(directory, walk_up=True) if is_near else target).as_posix()
        return value

    values = {
        field.name: serialise_value(value) for field in dataclasses.fields(data) if (value := getattr(data, field.name))
    }
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
