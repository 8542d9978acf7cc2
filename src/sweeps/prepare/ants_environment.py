"""Finds or creates the Python environment that holds antspyx, which has no build for the project's own Python."""

import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock
lazy from platformdirs import user_cache_path
lazy from uv import find_uv_bin

from sweeps.core.errors import InputError

log = logging.getLogger(__name__)

MINIMUM_VERSION = (0, 6, 3)  # earlier releases lack ants.config
REQUIREMENT = "antspyx>=0.6.3,<0.7"
PYTHON_VERSIONS = ">=3.11,<3.14"


def resolve_ants_python(ants_python: Path | None) -> Path:
    """Return an interpreter that has antspyx: `ants_python`, or else that of the cached environment."""
    if ants_python is None:
        return _ensure_environment(user_cache_path("sweeps") / "antspyx-0.6")
    python = Path(shutil.which(ants_python) or ants_python).absolute()  # not resolved: a venv's python is a symlink
    if _read_antspyx_version(python) < MINIMUM_VERSION:
        raise InputError(
            f"ants_python={ants_python} is not a Python interpreter that has {REQUIREMENT}. "
            "Install it there, or leave the key out to have an environment created."
        )
    return python


def _ensure_environment(directory: Path) -> Path:
    python = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    completion_marker = directory / "complete"
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        if not (completion_marker.exists() and _read_antspyx_version(python) >= MINIMUM_VERSION):
            log.info("Installing %s in an environment of its own, %s (about 500 MB, once).", REQUIREMENT, directory)
            shutil.rmtree(directory, ignore_errors=True)
            _run_uv("venv", "--no-project", "--python", PYTHON_VERSIONS, str(directory))
            _run_uv("pip", "install", "--python", str(python), "--only-binary", "antspyx", REQUIREMENT)
            completion_marker.touch()
    return python


def _run_uv(*arguments: str) -> None:
    result = subprocess.run([find_uv_bin(), *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise InputError(
            f"uv could not create the environment for ANTs:\n{result.stderr.strip()}\n"
            f"Without internet access, name a Python ({PYTHON_VERSIONS}) that has {REQUIREMENT} with ants_python=PATH"
        )


def _read_antspyx_version(python: Path) -> tuple[int, ...]:
    """Return the version of antspyx under `python`, or () if it has none or cannot be run."""
    code = "from importlib.metadata import version; print(version('antspyx'))"
    try:
        output = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ()
    return tuple(map(int, re.findall(r"\d+", output)))
