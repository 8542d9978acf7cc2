"""Audit a cohort without training, and list every finding at once. It exits with 0 when training can start.

Usage: sweeps check data.table=FILE data.label=COLUMN data.positive=VALUE [data.…] [features=…] [save=FILE.yaml]

  sweeps check data.table=participants.csv data.label=diagnosis data.positive=schizophrenia save=brno.yaml
  sweeps check data.table=records.xlsx data.label=CLASS data.positive=SCHIZ,SHIZ data.negative=OTHERS data.exclude=NOTES
  sweeps check data=brno.yaml features=gmd+table

It takes the data.* keys of `sweeps train`. By default it checks every map, or the table of a cohort that has none.
save= writes the data.* keys to a file, which other commands take as data=FILE.yaml, once the check passes.
overwrite=true replaces a file that it did not write, or that was edited since."""

__lazy_modules__ = [
    "sweeps.cli.audit",
    "sweeps.api.console",
    "sweeps.cohort.load",
    "sweeps.execution.progress",
    "sweeps.store",
]

from collections.abc import Sequence

from sweeps.api.console import print_message, show_progress
from sweeps.cli.arguments import parse_options
from sweeps.cli.audit import show_audit
from sweeps.cohort.load import Roles, audit_cohort
from sweeps.cohort.saved import format_data_settings
from sweeps.cohort.settings import ALL_MAPS, DataSettings, UserPath
from sweeps.config.configuration import split_features
from sweeps.core.errors import InputError, format_override
from sweeps.core.outputs import Output
from sweeps.core.settings import Many, settings
from sweeps.execution.progress import Progress
from sweeps.sets.splits import KFold
from sweeps.store import Store


@settings
class Check:
    data: DataSettings
    features: str = ALL_MAPS
    confounds: Many[str] = ()
    save: UserPath | None = None
    overwrite: bool = False


def run_command(arguments: Sequence[str]) -> None:
    cv_arguments = [argument for argument in arguments if argument.startswith(("cv.group=", "cv.infer_groups="))]
    cv = parse_options(KFold, [argument.removeprefix("cv.") for argument in cv_arguments])
    options = parse_options(Check, [argument for argument in arguments if argument not in cv_arguments])
    if options.save and options.save.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"save={options.save} must end in .yaml, so that it cannot overwrite your data.")

    output = options.save and Output(
        options.save.parent, f"check {options.save.name}", [options.save.name], options.overwrite
    )
    if output:
        output.check()
    with show_progress(Progress("Reading the cohort")):
        roles = Roles(cv.group, options.confounds, cv.infer_groups)
        audit = audit_cohort(options.data, split_features(options.features), Store().cache, roles)
    show_audit(audit)
    audit.diagnostics.raise_problems()
    if options.save and output:
        output.write({options.save.name: format_data_settings(options.data, options.save)})
        print_message(f"\nSaved. Other commands take these settings as {format_override('data', options.save)}")
    print_message("\nThis cohort can be trained on.", "bold green")
