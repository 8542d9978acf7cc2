"""Turn raw T1 scans, skull on, into T1, GMD and LVC maps in MNI space. It needs the extra `prepare`.

Usage: sweeps prepare scans=DIR [out=maps] [voxel_mm=1.5] [smooth_mm=8] [ants_python=PATH] [executor=…]

  sweeps prepare scans=my-bids-dataset out=maps
  sweeps prepare scans=raw out=maps executor=slurm executor.workers=40
  sweeps train data.images=maps data.table=participants.csv,maps/volumes.csv confounds=icv_ml …

ANTs runs in an environment of its own, which the first use installs. ants_python= names an existing one instead.
Finished subjects are not redone. Look through quality.html, which shows the worst first. This stands in for SPM's
pipeline and does not reproduce it: never mix maps from different pipelines in one cohort."""

import sys
from collections.abc import Sequence
from pathlib import Path

from sweeps.cli.arguments import parse_options, parse_overrides
from sweeps.config.overrides import parse_alternatives, strip_quotes
from sweeps.core.errors import InputError, format_count, format_override
lazy from sweeps.api.console import print_message, show_progress
lazy from sweeps.config.composition import compose_configurations
lazy from sweeps.execution.progress import Progress
lazy from sweeps.prepare import Preparation, find_scans, prepare_scans


def run_command(arguments: Sequence[str]) -> None:
    overrides = parse_overrides(arguments)
    executor_grid = {
        key: parse_alternatives(key, overrides.pop(key), False)[:1]
        for key in list(overrides)
        if key.startswith("executor")
    }
    scans_path, output_directory = (
        Path(strip_quotes(overrides.pop(key, "") or default)).expanduser()
        for key, default in [("scans", ""), ("out", "maps")]
    )
    if not parse_overrides(arguments).get("scans"):
        raise InputError("The input is missing: specify scans=DIR")
    preparation = parse_options(Preparation, [f"{key}={text}" for key, text in overrides.items()])
    executor = compose_configurations(executor_grid)[0].build_executor()
    scans = find_scans(scans_path, output_directory)
    with show_progress(progress := Progress("Preparing", unit="scans")):
        failures = prepare_scans(scans, output_directory, preparation, executor, progress)
    print_message(
        f"{format_count(len(scans) - len(failures), 'subject')} ready in {output_directory}. "
        f"Look through {(output_directory / 'quality.html').absolute().as_uri()}"
    )
    print_message(f"To train on them, add {format_override('data.images', output_directory)}")
    if failures:
        sys.exit(f"Error: {len(failures)} of {format_count(len(scans), 'scan')} failed. See the messages above.")
