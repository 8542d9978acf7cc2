"""Hydra's flags that print and do not train: `--cfg`, `--info` and `--shell-completion`."""

import os
from argparse import Namespace
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from sweeps.cli import COMMANDS
from sweeps.config.configuration import GROUPS, Configuration, select_public_config
from sweeps.config.files import compose_groups, format_group_overrides, open_hydra
from sweeps.core.errors import InputError

_INFO_SECTIONS = {"all": ["plugins", "searchpath", "defaults-tree", "defaults"]}
_INFO_SECTIONS["config"] = _INFO_SECTIONS["all"][1:]


def print_configs(configurations: Sequence[Configuration], flags: Namespace) -> None:
    """Print the part of each configuration that `--cfg` and `--package` select."""
    documents = []
    for configuration in configurations:
        config: Any = (
            {} if flags.cfg == "hydra" else select_public_config(configuration.raw_config, resolve=flags.resolve)
        )
        if flags.cfg in ("hydra", "all"):
            hydra_config = compose_groups(_list_choices(configuration), flags.config_dir).hydra_config
            config = {"hydra": OmegaConf.to_container(hydra_config.hydra, enum_to_str=True), **config}
        header = ""
        if flags.package not in (None, "_global_"):
            try:
                config, header = reduce(dict.__getitem__, flags.package.split("."), config), flags.package
            except (KeyError, TypeError):
                raise InputError(f"--package: there is no {flags.package} in the config.") from None
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).removesuffix("...\n")
        documents.append(f"# @package {header}\n{text}" if header else text)
    print("---\n".join(documents), end="")


def print_info(configuration: Configuration, flags: Namespace) -> None:
    with open_hydra(flags.config_dir) as hydra:
        for section in _INFO_SECTIONS.get(flags.info, [flags.info]):
            hydra.show_info(section, "config", format_group_overrides(_list_choices(configuration)))
    if flags.info in _INFO_SECTIONS:
        print("\nConfig\n******")
        print_configs([configuration], flags)


def complete_shell(arguments: Sequence[str]) -> None:
    """Run Hydra's `install=SHELL`, `uninstall=SHELL` or `query=SHELL`, for `sweeps` or `python train.py`."""
    action, _, shell = (arguments[0] if len(arguments) == 1 else "").partition("=")
    if action not in ("install", "uninstall", "query") or shell not in ("bash", "zsh", "fish"):
        raise InputError("--shell-completion takes install=SHELL or uninstall=SHELL, with bash, zsh or fish.")
    program, *words = os.environ.get("COMP_LINE", "sweeps train ").split(" ")
    if action == "query" and not Path(program).name.startswith("python") and words[:1] != ["train"]:
        print(*(command for command in COMMANDS if len(words) == 1 and command.startswith(words[0])))
        return
    config_dirs = [words[index + 1] for index, word in enumerate(words[:-2]) if word in ("-cd", "--config-dir")]
    # Only the choices of groups affect the keys, and Hydra's grammar would reject some other values.
    overrides = [word for word in words[1:-1] if word.partition("=")[0] in GROUPS and "," not in word]
    os.environ["COMP_LINE"] = " ".join(["sweeps", *overrides, "".join(words[1:][-1:])])
    with open_hydra(next(iter(config_dirs), None)) as hydra:
        hydra.shell_completion("config", list(arguments))


def _list_choices(configuration: Configuration) -> tuple[tuple[str, str], ...]:
    return tuple((group, option) for group, option in configuration.raw_config["choices"].items() if option)
