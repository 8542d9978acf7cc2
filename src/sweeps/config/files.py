"""Reads config files through Hydra: the options of each group, and their composition. Hydra launches nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweeps.config.configuration import GROUPS
from sweeps.core.errors import InputError

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a source tree at its top level.
SHIPPED_CONFIGS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
type GroupChoices = Sequence[tuple[str, str | None]]


class Composed(NamedTuple):
    """`config` has its interpolations unresolved. `preset_values` are those that `experiment=` set, by dotted key."""

    config: dict[str, Any]
    hydra_config: DictConfig
    preset_values: dict[str, Any]


def list_group_options(group: str, config_dir: str | None = None) -> list[str]:
    shipped = {entry.name for entry in (SHIPPED_CONFIGS / group).iterdir()}
    custom = {path.name for path in Path(config_dir, group).glob("*.yaml")} if config_dir else set()
    if shadowed := sorted(shipped & custom):
        raise InputError(
            f"{Path(config_dir or '', group, shadowed[0])} has the name of a config that comes with sweeps, and Hydra "
            "would use that one in its place. Rename yours."
        )
    return sorted(name.removesuffix(".yaml") for name in shipped | custom if name.endswith(".yaml"))


def read_shipped_config(name: str) -> dict[str, Any]:
    return yaml.safe_load((SHIPPED_CONFIGS / f"{name}.yaml").read_text(encoding="utf-8"))


@contextmanager
def open_hydra(config_dir: str | None) -> Iterator[Any]:
    """Yield a Hydra instance that searches the shipped configs, then `config_dir`. Its errors become `InputError`."""
    hydra_backup = get_gh_backup()  # the caller may be a Hydra program, and GlobalHydra is a singleton
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(SHIPPED_CONFIGS), version_base="1.3"):
            hydra: Any = GlobalHydra.instance().hydra
            if config_dir:
                search_path = hydra.config_loader.get_search_path()
                search_path.prepend("command-line", f"file://{Path(config_dir).absolute()}", SearchPathQuery("schema"))
                hydra.config_loader.repository.initialize_sources(search_path)
            yield hydra
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        raise InputError(
            f"A config file cannot be read: {str(error).partition('Config search path')[0].strip()}"
        ) from None
    finally:
        restore_gh_from_backup(hydra_backup)


def format_group_overrides(choices: GroupChoices) -> list[str]:
    return [f"{group}={option}" for group, option in choices if option]


@cache
def compose_groups(choices: GroupChoices, config_dir: str | None) -> Composed:
    overrides, preset_values = format_group_overrides(choices), {}
    with open_hydra(config_dir) as hydra:
        if dict(choices).get("experiment"):
            preset_values = _read_preset_values(hydra.config_loader, overrides)
        composed = compose("config", overrides, return_hydra_config=True)
        selected_options = {group: composed.hydra.runtime.choices.get(group) for group in GROUPS}
        raw_config: Any = OmegaConf.to_container(
            OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])
        )
    return Composed({**raw_config, "choices": selected_options}, composed, preset_values)


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `node` by dotted key."""
    leaves: dict[str, Any] = {}
    for key, value in node.items():
        leaves |= flatten_config(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return leaves


def _read_preset_values(loader: Any, overrides: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for entry in loader.compute_defaults_list("config", overrides, RunMode.RUN).defaults:
        if not entry.config_path.startswith("experiment/"):
            continue
        content: Any = OmegaConf.to_container(loader.repository.load_config(entry.config_path).config)
        if entry.package.partition(".")[0] == "experiment":
            raise InputError(f"{entry.config_path}.yaml has no effect without this first line: # @package _global_")
        for group in (*GROUPS, "data"):
            if not entry.package and isinstance(option := content.get(group), str):
                advice = f"defaults: [override /{group}: {option}]" if group in GROUPS else "its keys under data:"
                raise InputError(f'{entry.config_path}.yaml: in place of "{group}: {option}", write {advice}')
        values |= flatten_config(content, f"{entry.package}." if entry.package else "")
    return values
