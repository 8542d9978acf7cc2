"""Exports a run as a bundle."""

__lazy_modules__ = [
    "sweeps.bundle",
    "sweeps.experiment.export",
    "sweeps.results.groups",
    "sweeps.store",
    "sweeps.store.runs",
    "sweeps.store.serialization",
    "sweeps.tracking",
    "sweeps.tracking.uris",
]

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from sweeps.api.console import show_progress
from sweeps.bundle import MANIFEST, WEIGHTS, Bundle, card
from sweeps.cohort.settings import PATH_KEYS, MovedData, UserPath
from sweeps.core.blueprints import Blueprint
from sweeps.core.errors import InputError, format_list
from sweeps.core.outputs import Output
from sweeps.core.settings import Many, build_settings, settings
from sweeps.core.user_code import remove_import_directories
from sweeps.execution.devices import DeviceChoice, check_device, use_device
from sweeps.execution.progress import Progress
from sweeps.experiment.export import FoldSelection, export_run
from sweeps.results.groups import Group, describe_hidden_runs, list_scored_groups, load_experiment_runs
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.store.serialization import check_trust, encode_tree
from sweeps.tracking import Tracker
from sweeps.tracking.uris import find_run


def _check_threshold(text: str) -> str:
    if not re.fullmatch(r"(sensitivity|specificity):0?\.\d*[1-9]\d*", text):
        raise ValueError("write sensitivity:0.9 or specificity:0.9, with a value between 0 and 1")
    return text


@settings
class ExportOptions:
    data: MovedData
    run: str | None = None
    name: str | None = None
    repeat: int | None = None
    fold: int | None = None
    out: UserPath = Path("bundle")
    threshold: Annotated[str, AfterValidator(_check_threshold)] | None = None
    trust: Many[str] = ()
    device: DeviceChoice = "auto"
    overwrite: bool = False


class Export(NamedTuple):
    """`groups` are those that the run was chosen from, its own first. `model_uri` is the bundle's in MLflow."""

    bundle: "Bundle"
    run: "Run"
    groups: "Sequence[Group]"
    model_uri: str | None


def export_model(run: Any = None, output_directory: str | Path = "bundle", **keys: Any) -> "Bundle":
    """Refit `run`, a `TrainedRun` or an ID, save it and return its bundle. `keys` are those of `sweeps export`."""
    check_data_keys(keys.get("data", {}))
    data = build_settings(MovedData, keys.pop("data", {}), "data.")
    values = {"run": getattr(run, "id", run), "out": output_directory, "data": data, **keys}
    try:
        with show_progress(progress := Progress(unit="fits"), log_lines=False):
            return create_export(build_settings(ExportOptions, values), progress).bundle
    finally:
        remove_import_directories()


def check_data_keys(keys: Iterable[str]) -> None:
    """Raise `InputError` for those of the `data.*` keys, given without their prefix, that export would ignore."""
    if ignored_keys := [f"data.{key}" for key in keys if key not in PATH_KEYS]:
        raise InputError(
            f"{format_list(ignored_keys)} would be ignored: export refits the run as it was trained. To change that, "
            "train again. Only data.table, data.images and data.mask apply, for files that have moved."
        )


def create_export(options: ExportOptions, progress: Progress) -> Export:
    if options.repeat is not None and options.fold is None:
        raise InputError("repeat= goes with fold=. Without both, the run is refitted on all its subjects.")
    if options.run and options.name:
        raise InputError("run= names one run, so name= would be ignored. Give one of them.")
    selection = None if options.fold is None else FoldSelection(options.repeat or 0, options.fold, options.trust)
    output = Output(
        options.out, "export", [MANIFEST, WEIGHTS, card.CARD, card.TEMPLATE, card.MLFLOW_MODEL], options.overwrite
    )
    output.check()
    tracker = Tracker(store := Store())
    tracker.sync_if_idle()
    groups = [] if options.run else list_scored_groups(load_experiment_runs(store, options.name), store)
    run = find_run(store, options.run) if options.run else groups[0].lead_run
    if run.hidden:
        raise InputError(describe_hidden_runs([run]))
    if target := run.params.get("model.module._target_"):  # before the fit, which may take hours
        check_trust(encode_tree(Blueprint(target, {}), {}), {}, options.trust)
    with store.runs.acquire_ownership(), use_device(options.device):
        check_device()
        bundle = export_run(run, store, progress, options.data, selection, options.threshold)
        with output.stage() as directory:
            bundle.save(directory, options.trust)
            card.write_card(bundle, directory)
            progress.activity = "Logging it in MLflow"
            model_uri = tracker.add_model(run, directory)
    return Export(bundle, run, groups, model_uri)
