"""Refit a run's whole pipeline on all its subjects, and save it as a bundle that `sweeps predict` can use anywhere.

Usage: sweeps export [run=RUN | name=NAME] [repeat=N fold=N] [out=bundle] [trust=CLASS,…] [data=FILE.yaml] [device=cpu]

  sweeps export                                  the latest experiment's primary or best run
  sweeps export name=brno out=brno-model
  sweeps export run=3fa85f64
  sweeps export threshold=sensitivity:0.9        or specificity:0.9; chosen on held-out predictions

RUN is an MLflow run ID, a unique start of one, or an output folder. A search gives its winner, and a nested search the
winner of one more search. fold= exports that fold's model, which save_fold_models=true kept, and refits nothing.
trust= names classes that it may hold, beside those of sweeps and scikit-learn.
If the data has moved since the run, data=, or data.table=, data.images= and data.mask=, say where it is now.
overwrite=true replaces files in out that it did not write, or that were edited since."""

__lazy_modules__ = [
    "sweeps.bundle",
    "sweeps.api.console",
    "sweeps.cli.leaderboard",
    "sweeps.execution.progress",
    "sweeps.results.formatting",
    "sweeps.stats.metrics",
    "sweeps.tracking.uris",
]

from collections.abc import Sequence

from sweeps.api.console import print_message, show_progress
from sweeps.api.exporting import ExportOptions, check_data_keys, create_export
from sweeps.bundle import MANIFEST, card
from sweeps.cli.arguments import parse_options, parse_overrides
from sweeps.cli.leaderboard import show_excluded_runs
from sweeps.core.errors import format_override, quote_argument
from sweeps.execution.progress import Progress
from sweeps.results.formatting import format_score, format_title
from sweeps.stats.metrics import METRICS
from sweeps.tracking.uris import create_id_formatter


def run_command(arguments: Sequence[str]) -> None:
    check_data_keys(key.split(".")[1] for key in parse_overrides(arguments) if key.startswith("data."))
    options = parse_options(ExportOptions, arguments)
    bundle_existed = (options.out / MANIFEST).exists()
    with show_progress(progress := Progress(unit="fits")):
        bundle, run, groups, model_uri = create_export(options, progress)
    if groups:
        show_excluded_runs(groups[0], groups[1:], create_id_formatter(groups[0].store))
    print_message(f"{format_title(run)}, fitted on {bundle.about['cohort']}.")
    print_message(f"{format_score(bundle.about['performance'], METRICS[run.metric])}. {bundle.about['estimate']}")
    if bundle.about["embeds_subjects"]:
        print_message(
            "This model embeds training subjects' feature values, or may. Share it only where their data may go.",
            "yellow",
        )
    replacement_note = ", in place of the bundle that was there" if bundle_existed else ""
    mlflow_note = f" In MLflow: {model_uri}" if model_uri else ""
    print_message(f"Saved in {options.out}{replacement_note}; see its {card.CARD}.{mlflow_note}")
    predict_arguments = [
        format_override("bundle", options.out),
        *([format_override("trust", *options.trust)] if options.trust else []),
    ]
    if options.trust and (config_dir := run.settings.get("config_dir")):
        predict_arguments += ["--config-dir", quote_argument(config_dir)]
    predict_arguments.append("data.table=FILE" if bundle.columns else "data.images=FILE")
    print_message(f"To use it: sweeps predict {' '.join(predict_arguments)}")
