"""Writes an experiment's report."""

__lazy_modules__ = [
    "sweeps.report",
    "sweeps.cohort.images.atlas",
    "sweeps.report.context",
    "sweeps.results.groups",
    "sweeps.store",
    "sweeps.tracking",
    "sweeps.tracking.uris",
]

from pathlib import Path
from typing import Any

from sweeps.cohort.images.atlas import Atlas
from sweeps.cohort.settings import UserPath
from sweeps.core.errors import InputError
from sweeps.core.outputs import Output
from sweeps.core.settings import Fraction, Many, build_settings, settings
from sweeps.report import PAGE, write_report_files
from sweeps.report.context import ReportContext
from sweeps.results.groups import describe_hidden_runs, load_experiment_runs
from sweeps.store import Store
from sweeps.tracking import Tracker
from sweeps.tracking.uris import find_run


@settings
class ReportOptions:
    name: str | None = None
    run: str | None = None
    out: UserPath = Path("report")
    compare: Many[str] = ()
    atlas: UserPath | None = None
    atlas_labels: UserPath | None = None
    prevalence: Fraction | None = None
    overwrite: bool = False


def write_report(name: str | None = None, output_directory: str | Path = "report", **keys: Any) -> Path:
    """Write the report of the experiment `name` and return its page. `keys` are those of `sweeps report`."""
    return create_report(build_settings(ReportOptions, {"name": name, "out": output_directory, **keys}))[0]


def create_report(options: ReportOptions) -> tuple[Path, "ReportContext"]:
    store, output = Store(), Output(options.out, "report", [PAGE], options.overwrite)
    output.check()
    atlas = Atlas.read(options.atlas, options.atlas_labels) if options.atlas else None
    Tracker(store).sync_if_idle()
    requested_run = find_run(store, options.run) if options.run else None
    if requested_run and requested_run.hidden:
        raise InputError(describe_hidden_runs([requested_run]))
    runs = load_experiment_runs(store, requested_run.experiment if requested_run else options.name)
    context = ReportContext.create(runs, store, options.compare, requested_run)
    if options.prevalence and context.target.kind != "binary":
        raise InputError("prevalence= applies only to a label of two classes.")
    context.prevalence = options.prevalence
    if missing_folds_message := context.group.describe_missing_folds():
        raise InputError(missing_folds_message)
    return write_report_files(context, output, atlas), context
