"""The version of the storage format."""

from pathlib import Path

from sweeps.core.errors import InputError

FORMAT = 2


def check_format(version: int, path: Path, latest: int = FORMAT) -> None:
    if version > latest:
        raise InputError(
            f"{path} was written by a newer sweeps (format {version}; this one reads {latest}). Upgrade it."
        )
