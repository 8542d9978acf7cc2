"""Writes `reproduce.sh`, which repeats a report's runs from a copy of the data. It holds no path of this machine."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps.config.commands import collect_overrides, format_argument
from sweeps.report.context import ReportContext
from sweeps.store.runs import Role, Run
from sweeps.store.validations import Validation

SCRIPT = "reproduce.sh"
_HEADER = """#!/bin/sh
# Repeats the analyses of this report, and writes it again to reproduced/.
# Usage: sh reproduce.sh DATA_DIRECTORY{usage}
# DATA_DIRECTORY holds the table. Folds that are stored in the working directory's mlruns/ are reused.
set -eu
DATA=${{1:?Give the directory that holds the table.}}
INPUTS=$(dirname "$0")/inputs
"""
_CONFIGS_LINE = "CONFIGS=${2:-.}  # the directory of your own configs and modules\n"
_VARIABLE = re.compile(r"(\0[A-Z]+\0)")  # stands for a shell variable in an argument
_COPIED_KEYS = ("data.mask", "reduction.atlas", "reduction.region_names")  # files that hold no subject's data
_EARLIER_ROLES: dict[str, Role] = {
    "late": "exploratory",
    "promoted": "exploratory",
    "promoted sensitivity": "sensitivity",
}
_PATH_KEYS = ("data.table", "data.images", *_COPIED_KEYS)


class _Script:
    """`inputs` are the files to copy beside the script."""

    def __init__(self, lead: Run) -> None:
        tables = _list_values(lead.settings["data"]["table"])
        self.data_directory = _resolve_path(lead.working_directory, tables[0]).parent if tables else None
        self.inputs: dict[str, Path] = {}

    def format_training(self, run: Run) -> str:
        settings = run.settings
        overrides = {k: v for k, v in collect_overrides(settings).items() if k.lstrip("~").partition(".")[0] != "data"}
        overrides |= _list_data_settings(settings["data"])
        overrides |= {
            key: value
            for key in _COPIED_KEYS[1:]
            if (value := (settings.get("reduction") or {}).get(key.partition(".")[2]))
        }
        overrides |= {"name": run.experiment, "analysis_role": run.role, "cv.repeats": run.metrics["repeats"]}
        if test := run.metrics.get("permutation_test"):
            overrides["permutations"] = test["permutations"]
        flags = ["--config-dir", "\0CONFIGS\0"] if settings.get("config_dir") else []
        flags += ["-m"] if settings.get("families") else []
        return _join_arguments(["sweeps", "train", *flags, *self._format_overrides(overrides, run.working_directory)])

    def format_validation(self, run: Run, validation: Validation, number: int) -> Iterator[str]:
        """Yield the commands that repeat `validation` if its table is in the data directory."""
        overrides = self._format_overrides(_list_data_settings(validation.data), validation.working_directory)
        table = self.locate_file("data.table", validation.data["table"][0], validation.working_directory)
        threshold = [f"threshold={validation.threshold}"] if validation.threshold else []
        trust = [format_argument("trust", validation.trust)] if validation.trust else []
        bundle = f"reproduced-model-{number}"
        export = ["sweeps", "export", f"run={_get_output_directory(run)}", f"out={bundle}", *threshold]
        predict = ["sweeps", "predict", f"bundle={bundle}", f"out=reproduced-{number}.csv", *overrides]
        predict += [f"prevalence={validation.stated_prevalence}"] if validation.stated_prevalence else []
        yield f"if [ -f {_join_arguments([table])} ]; then"
        yield from (f"  {_join_arguments([*arguments, *trust])}" for arguments in (export, predict))
        yield "fi"

    def locate_file(self, key: str, text: str, working_directory: str) -> str:
        """Return the path of a file for the script. One that lies far from the table is expected beside it."""
        path = _resolve_path(working_directory, text)
        if self.data_directory and path.is_relative_to(self.data_directory):
            return f"\0DATA\0/{path.relative_to(self.data_directory).as_posix()}"
        if key in _COPIED_KEYS and path.is_file():
            name = next(n for n in (path.name, f"{len(self.inputs)}/{path.name}") if self.inputs.get(n, path) == path)
            self.inputs[name] = path
            return f"\0INPUTS\0/{name}"
        if self.data_directory and path.is_relative_to(self.data_directory.parent):
            return f"\0DATA\0/../{path.relative_to(self.data_directory.parent).as_posix()}"
        return f"\0DATA\0/{path.name}"

    def _format_overrides(self, overrides: Mapping[str, Any], working_directory: str) -> list[str]:
        paths = {
            key: [self.locate_file(key, text, working_directory) for text in _list_values(value)]
            for key, value in overrides.items()
            if key in _PATH_KEYS
        }
        return [format_argument(key, value) for key, value in ({**overrides, **paths}).items()]


def build_reproduction_files(context: ReportContext) -> dict[str, bytes]:
    """Return the script, and under `inputs/` the masks and atlases that it needs."""
    script = _Script(context.lead)
    runs = [run for group in (context.group, *context.others) for run in group.runs]
    runs += context.group.unlisted_candidates
    runs = sorted(
        (run for run in runs if run.kind != "trial" and run.metrics and not run.superseded),
        key=lambda run: (run.created, run.group != context.group.key),
    )
    # A late primary analysis is first run in its earlier role, or the script would declare it in advance.
    late_runs = [run for run in runs if run.declaration in _EARLIER_ROLES]
    earlier_runs = [replace(run, role=_EARLIER_ROLES[run.declaration]) if run in late_runs else run for run in runs]
    lines = [f"{script.format_training(run)} {_format_output_argument(run)}" for run in [*earlier_runs, *late_runs]]
    run_ids = {run.id for run in runs}
    for number, (run, validation) in enumerate(context.validations, 1):
        lines += script.format_validation(run, validation, number) if run.id in run_ids else []
    target = (
        f"run={_get_output_directory(context.selected)}"
        if context.selected.id in run_ids
        else f"name={context.lead.experiment}"
    )
    prevalence = [f"prevalence={context.prevalence}"] if context.prevalence else []
    lines.append(_join_arguments(["sweeps", "report", target, "out=reproduced", *prevalence]))
    uses_configs = any(run.settings.get("config_dir") for run in runs)
    header = _HEADER.format(usage=" [CONFIG_DIRECTORY]" if uses_configs else "") + (
        _CONFIGS_LINE if uses_configs else ""
    )
    inputs = {f"inputs/{name}": path.read_bytes() for name, path in script.inputs.items()}
    return {SCRIPT: "\n".join([header, *lines, ""]).encode(), **inputs}


def _get_output_directory(run: Run) -> str:
    return f"reproduced-runs/{run.id[:8]}" + ("/0" if run.settings.get("families") else "")


def _format_output_argument(run: Run) -> str:
    return f"hydra.{'sweep' if run.settings.get('families') else 'run'}.dir=reproduced-runs/{run.id[:8]}"


def _list_data_settings(data: Mapping[str, Any]) -> dict[str, Any]:
    values = {f"data.{key}": value for key, value in data.items() if key != "patterns"}
    values |= {f"data.patterns.{name}": pattern for name, pattern in (data.get("patterns") or {}).items()}
    return {key: value for key, value in values.items() if value not in (None, [], "")}


def _list_values(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value] if value else []


def _resolve_path(working_directory: str, text: str) -> Path:
    return Path(os.path.normpath(Path(working_directory or Path.cwd(), Path(text).expanduser())))


def _join_arguments(arguments: list[str]) -> str:
    """Return `arguments` quoted for a shell, with each variable's marker as its expansion."""

    def quote_part(part: str) -> str:
        return f'"${part[1:-1]}"' if _VARIABLE.fullmatch(part) else shlex.quote(part)

    return " ".join("".join(map(quote_part, filter(None, _VARIABLE.split(argument)))) for argument in arguments)
