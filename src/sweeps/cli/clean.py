"""Show what takes the space in mlruns/, and clear the cache and what removed runs left. Other results stay.

Usage: sweeps clean [yes=true]

  sweeps clean

It clears the cache: images, voxel rankings, the simulated cohort, and checkpoints of unfinished folds.
It deletes the folds, cohort records and tables that only removed runs needed, and shrinks the databases."""

__lazy_modules__ = [
    "sweeps.api.console",
    "sweeps.store",
    "sweeps.store.garbage",
    "sweeps.tracking",
    "sweeps.tracking.databases",
]

import shutil
from collections.abc import Sequence
from pathlib import Path

from sweeps.api.console import ask_confirmation, console, create_table, print_message
from sweeps.cli.arguments import parse_options
from sweeps.core.errors import InputError
from sweeps.core.settings import settings
from sweeps.store import Store
from sweeps.store.garbage import list_garbage, remember_scored_cohorts
from sweeps.tracking import Tracker
from sweeps.tracking.databases import shrink_database

_CACHE_ENTRIES = {
    "images": "images, decompressed",
    "rankings": "voxel sort orders and rankings",
    "grams": "inner products of images",
    "stages": "pretrained layers",
    "scratch": "checkpoints of unfinished folds",
    "simulated-*": "the simulated cohort",
}
_PERSISTENT_ENTRIES = {
    "store": "folds and run records",
    "mlflow.db": "MLflow",
    "artifacts": "MLflow's files",
    "optuna.db": "Optuna",
    "*.backup": "databases from before an upgrade or a repair",
}


@settings
class Clean:
    yes: bool = False


def run_command(arguments: Sequence[str]) -> None:
    options = parse_options(Clean, ["yes=true" if argument in ("-y", "--yes") else argument for argument in arguments])

    if (store := Store()).is_read_only:
        raise InputError(f"{store.root} is read-only.")
    Tracker(store).sync_if_idle()
    table = create_table(store.root.name, "holds", "", "MB", numeric_from=3)
    for directory, entries, retention in [
        (store.root, _PERSISTENT_ENTRIES, "kept"),
        (store.cache, _CACHE_ENTRIES, "can be recomputed"),
    ]:
        for pattern, description in entries.items():
            if paths := list(directory.glob(pattern)):
                table.add_row(
                    str((directory / pattern).relative_to(store.root)),
                    description,
                    retention,
                    f"{_measure_megabytes(paths):,.1f}",
                )
    if garbage := list_garbage(store):
        table.add_row("store", "files of removed runs", "no longer needed", f"{_measure_megabytes(garbage):,.1f}")
    console.print(table)
    removable_paths = [
        *garbage,
        *store.cache.glob("*"),
        *store.root.glob(".*.partial*"),
        *store.root.glob("store/**/.*.partial"),
    ]
    if not removable_paths:
        print_message("There is nothing to clear.")
    elif store.runs.is_in_use():
        raise InputError("Another sweeps command is using the cache in this directory. Retry after it exits.")
    elif ask_confirmation(f"Clear {_measure_megabytes(removable_paths):,.1f} MB?", options.yes):
        if store.runs.is_in_use() or list_garbage(store) != garbage:
            raise InputError("Another sweeps command has started in this directory. Retry after it exits.")
        remember_scored_cohorts(store)
        for path in removable_paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for path in store.root.glob("*.db"):
            shrink_database(path)
        print_message("Cleared.")


def _measure_megabytes(paths: Sequence[Path]) -> float:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file()) / 1e6
