"""The command line that repeats a raw config."""

from collections.abc import Mapping
from typing import Any

from sweeps.config.configuration import COMMAND_KEYS
from sweeps.core.errors import format_list_argument, join_arguments
from sweeps.core.settings import format_setting


def collect_overrides(raw_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's overrides by key, except those of how one command runs."""
    overrides, families = dict(raw_config["typed"]), raw_config.get("families") or []
    for family in families:
        overrides |= family["typed"] | {"model": [other["choices"]["model"] for other in families]}
    return {key: value for key, value in overrides.items() if not key.startswith(COMMAND_KEYS)}


def list_overrides(raw_config: Mapping[str, Any]) -> list[str]:
    return [format_argument(key, value) for key, value in collect_overrides(raw_config).items()]


def format_command(raw_config: Mapping[str, Any]) -> str:
    """Return the shell command that reproduces `raw_config` in its original working directory."""
    directory = raw_config.get("config_dir")
    flags = ["--config-dir", directory] if directory else []
    return join_arguments(["sweeps", "train", *flags, *list_overrides(raw_config)])


def format_argument(key: str, value: Any) -> str:
    """Return the override that sets `key` to `value`, without a shell's quotes."""
    if key.startswith("~"):
        return key
    if value is None or (key.startswith(("model.", "search.")) and key != "search.objectives"):
        return f"{key}={_format_value(value)}"
    return format_list_argument(key, *map(format_setting, value if isinstance(value, list) else [value]))


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_format_value(entry)}" for name, entry in value.items()) + "}"
    return f"[{','.join(map(_format_value, value))}]" if isinstance(value, list) else format_setting(value)
