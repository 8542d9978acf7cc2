"""Write a simulated cohort: T1, GMD and LVC maps as NIfTI files, and a table with sites and clinical columns.

Usage: sweeps simulate [out=simulated] [subjects=104] [voxel_mm=1.5] [effect=1] [site_effect=1] [seed=0] [task=binary]

  sweeps simulate out=demo
  sweeps simulate out=small subjects=40 voxel_mm=6
  sweeps simulate out=noise effect=0                 no difference between the classes
  sweeps simulate out=three task=multiclass          a third diagnosis, with its effect in the other hemisphere
  sweeps simulate out=ages task=regression           the regions also shrink with age

simulated_regions.nii.gz shows where the effect was planted. overwrite=true replaces foreign or edited files."""

__lazy_modules__ = ["sweeps.api.console", "sweeps.cohort.simulation", "sweeps.execution.progress"]

from collections.abc import Sequence
from pathlib import Path

from sweeps.api.console import print_message, show_progress
from sweeps.cli.arguments import parse_options
from sweeps.cohort.settings import UserPath
from sweeps.cohort.simulation import TABLE_FILE, Simulation
from sweeps.core.errors import format_override
from sweeps.core.outputs import Output
from sweeps.core.settings import settings
from sweeps.execution.progress import Progress


@settings
class Destination:
    out: UserPath = Path("simulated")
    overwrite: bool = False


def run_command(arguments: Sequence[str]) -> None:
    output_arguments = [argument for argument in arguments if argument.lstrip("+").startswith(("out=", "overwrite="))]
    destination = parse_options(Destination, output_arguments)
    simulation = parse_options(Simulation, [argument for argument in arguments if argument not in output_arguments])
    output_directory, table_path = destination.out, destination.out / TABLE_FILE
    output = Output(output_directory, "simulate", simulation.list_files(), destination.overwrite)
    output.check()
    with show_progress(Progress("Simulating")), output.stage() as directory:
        simulation.write(directory)
    print_message(f"Wrote {simulation.subjects:,} simulated subjects to {output_directory}. To train on them:")
    print_message(f"sweeps train {format_override('data.table', table_path)} {simulation.label_overrides}")
