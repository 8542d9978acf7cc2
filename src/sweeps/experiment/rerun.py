"""Repeats a run from its record, which may come from another working directory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeps.core.errors import InputError, describe_error, format_count, join_with_and
from sweeps.experiment.plans import Plan
from sweeps.store import Store
from sweeps.store.migration import migrate_settings
from sweeps.store.runs import Run, parse_run
from sweeps.tracking.uris import RECORD_FILE, find_run


def load_run(store: Store, reference: str) -> Run:
    """Return the run that `reference` names: an ID in `store`, an output directory, or a `run.json`."""
    for path in (Path(reference).expanduser(), Path(reference, RECORD_FILE).expanduser()):
        if path.is_file():
            try:
                return parse_run(path.read_bytes(), path)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise InputError(f"rerun: {path} is not a run's record ({describe_error(error)}).") from None
    return find_run(store, reference)


def restore_settings(run: Run) -> dict[str, Any]:
    """Return the settings of `run`. A relative path that does not exist here points into its working directory."""

    def relocate_path(text: Any) -> Any:
        if isinstance(text, list):
            return list(map(relocate_path, text))
        if not text or Path(text).expanduser().exists():
            return text
        return str(path) if (path := Path(run.working_directory, text)).exists() else text

    settings = migrate_settings(run.settings)
    data, typed = settings["data"], settings["typed"]
    moved = {
        key: path for key in ("table", "images", "mask") if (path := relocate_path(data.get(key))) != data.get(key)
    }
    config_dir = relocate_path(settings.get("config_dir"))
    typed = {key: relocate_path(value) if key == "data" else value for key, value in typed.items()}
    if reduction := settings.get("reduction"):
        paths = {key: relocate_path(reduction[key]) for key in ("atlas", "region_names") if key in reduction}
        settings = settings | {"reduction": reduction | paths}
    return settings | {
        "data": data | moved,
        "config_dir": config_dir if config_dir and Path(config_dir).is_dir() else None,
        "typed": typed | {f"data.{key}": path for key, path in moved.items()},
        "references": {k: v for k, v in settings["references"].items() if k.removeprefix("data.") not in moved},
    }


def list_changes(original_run: Run, plan: Plan) -> Iterator[str]:
    """Yield a notice for each of the data, code and libraries that differs between `original_run` and `plan`."""
    run = plan.create_run(original_run.kind, "", "")
    if run.data != original_run.data:
        parts = [name for name, digest in original_run.data_digests.items() if run.data_digests.get(name) != digest]
        yield f"The data has changed since the original run: {join_with_and(parts) or 'its columns or values'}."
    if run.code != original_run.code:
        target = plan.configuration.raw_config["model"]["_target_"]
        yield f"The code has changed since the original run: that of {target}, or of a step before it."
    if stopped_count := sum(trial["state"] == "stopped" for trial in original_run.search.get("trials", [])):
        yield f"The original search left out {format_count(stopped_count, 'stopped trial')}, so its trials may differ."
    versions = [
        f"{name} {version} (was {original_run.versions[name]})"
        for name, version in run.versions.items()
        if version != original_run.versions.get(name, version)
    ]
    if versions:
        yield f"Library versions have changed since the original run: {join_with_and(versions)}."
