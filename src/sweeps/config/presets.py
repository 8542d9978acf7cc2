"""Expands an experiment's YAML into grids, and checks Hydra's own keys, from there or from the command line."""

from collections.abc import Iterator, Mapping
from typing import Any

from sweeps.config.files import compose_groups
from sweeps.config.overrides import LIST_KEYS, parse_alternatives
from sweeps.core.errors import InputError
from sweeps.core.settings import format_setting

type Grid = dict[str, list[Any]]  # the values of each key; a `Range` counts as one value

_PARAMS_PREFIX = "hydra.sweeper.params."
_ACCEPTED_HYDRA_KEYS = ("hydra.mode", "hydra.run.dir", "hydra.sweep.dir")
_UNSUPPORTED_HYDRA_FLAGS = ("hydra.job.chdir", "hydra.verbose")


def check_hydra_keys(values: Mapping[str, Any]) -> None:
    """Raise `InputError` for a key of Hydra's that would have no effect."""
    for key, value in values.items():
        if "launcher" in key and value != "basic":
            raise InputError(f"{key}: sweeps schedules the work itself. Use executor=local, dask or slurm.")
        if "sweeper" in key and value != "basic":
            raise InputError(f"{key}: sweeps drives Optuna itself. Use search=tpe or search=random.")
        is_unset_flag = key in _UNSUPPORTED_HYDRA_FLAGS and str(value).lower() == "false"
        if key not in _ACCEPTED_HYDRA_KEYS and not is_unset_flag and "/" not in key:
            raise InputError(f"{key} has no effect here. Of Hydra's own keys, hydra.run.dir and hydra.sweep.dir do.")


def read_hydra_keys(overrides: Grid, config_dir: str | None) -> dict[str, str]:
    """Return the `hydra.*` keys that the presets in `overrides` set, except the sweeper's parameters."""
    return {
        key: str(value)
        for preset in filter(None, overrides.get("experiment", []))
        for key, value in compose_groups((("experiment", preset),), config_dir).preset_values.items()
        if key.startswith("hydra.") and not key.startswith(_PARAMS_PREFIX)
    }


def expand_presets(overrides: Grid, config_dir: str | None) -> Iterator[tuple[Grid, bool]]:
    """Yield the presets' grids, filtered by `overrides`, each with whether the cohort may lack its features."""
    check_hydra_keys(read_hydra_keys(overrides, config_dir))
    for preset in overrides.get("experiment", [None]):
        if not preset:
            yield overrides, False
            continue
        composed = compose_groups((("experiment", preset),), config_dir)
        params = {
            name: parse_alternatives(name, _format_parameter(value), True)
            for key, value in composed.preset_values.items()
            if key.startswith(_PARAMS_PREFIX) and (name := key.removeprefix(_PARAMS_PREFIX).lstrip("+"))
        }
        if params and str(composed.preset_values.get("hydra.mode")).upper() in ("RUN", "RUNMODE.RUN"):
            raise InputError(f"experiment={preset}: hydra.sweeper.params needs hydra.mode: MULTIRUN")
        grids = _read_grids(composed.config.get("grids") or {})
        for key, values in overrides.items():
            texts, grids_with_key = set(map(format_setting, values)), [grid for grid in grids if key in grid]
            matching_grids = [grid for grid in grids_with_key if texts & set(map(format_setting, grid[key]))]
            grids = matching_grids or grids_with_key or grids
        for grid in grids or [{}]:
            has_optional_features = "features" in grid and "features" not in overrides
            yield {**params, **grid, **overrides, "experiment": [preset]}, has_optional_features


def _format_parameter(value: Any) -> str:
    return f"[{','.join(map(format_setting, value))}]" if isinstance(value, list) else format_setting(value)


def _read_grids(node: Any) -> list[Grid]:
    def list_values(key: str, value: Any) -> list[Any]:
        is_sweep = isinstance(value, list) and value and (key not in LIST_KEYS or isinstance(value[0], list))
        return value if is_sweep else [value]

    if not isinstance(node, Mapping) or not all(isinstance(grid, Mapping) for grid in node.values()):
        raise InputError("grids: holds a name for each grid, and under it the keys: grids: {mine: {pool: [100, 500]}}")
    return [{key: list_values(key, value) for key, value in grid.items()} for grid in node.values()]
