"""Write a study up: index.html, manuscript.docx and reproduce.sh, with every table, figure and brain map as a file.

Usage: sweeps report [name=NAME | run=RUN] [out=report] [compare=RUN,RUN…] [atlas=FILE.nii.gz] [atlas_labels=FILE]
                     [prevalence=0.1]

  sweeps report
  sweeps report name=brno out=paper atlas=aal.nii.gz atlas_labels=aal.csv
  sweeps report compare=sae,linear

name defaults to the latest experiment. The report is about RUN, or the primary analysis, or else the best run.
compare takes run IDs, output folders or model names, and by default is the best of each model and feature type.
prevalence is that of the predictive values and the decision curve; by default the cohort's.
The page works offline and holds no subject IDs. overwrite=true replaces files that it did not write, or edited ones."""

__lazy_modules__ = [
    "sweeps.api.console",
    "sweeps.cli.leaderboard",
    "sweeps.execution.progress",
    "sweeps.report.answer",
]

from collections.abc import Sequence

from sweeps.api.console import print_message, show_progress
from sweeps.api.reporting import ReportOptions, create_report
from sweeps.cli.arguments import parse_options
from sweeps.cli.leaderboard import show_excluded_runs
from sweeps.execution.progress import Progress
from sweeps.report.answer import build_answer


def run_command(arguments: Sequence[str]) -> None:
    options = parse_options(ReportOptions, arguments)
    with show_progress(Progress("Writing the report")):
        page, context = create_report(options)
    answer = build_answer(context)
    print_message(f"{context.lead.experiment_title}: {context.group}. {answer.sentence} {answer.robustness}")
    show_excluded_runs(context.group, context.unreported_groups, context.format_short_id)
    print_message(f"Open {page.absolute().as_uri()}")
