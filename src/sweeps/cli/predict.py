"""Score new subjects with a bundle. Where the table has labels, it also validates.

Usage: sweeps predict [bundle=bundle] data.table=FILE [data.images=…] [out=predictions.csv] [prevalence=0.1] [trust=…]

  sweeps predict bundle=brno-model data.table=prague.csv out=prague-scores.csv
  sweeps predict bundle=brno-model data.images=smwp1new_patient.nii
  sweeps predict data.table=all.csv data.where=site=C explain=true              add top_features, and a map a subject
  sweeps predict bundle=brain-age data.table=all.csv group_column=diagnosis     compare the groups' corrected errors

Columns may come in any order, extra ones are ignored, and empty cells are filled in. The label column and its values
are the training table's, unless data.label and data.positive or data.classes name others. Probabilities assume the
training cohort's prevalence unless prevalence= gives another. A model of your own needs trust=, and --config-dir if
its module is not in the working folder. overwrite=true replaces files that it did not write, or edited ones."""

__lazy_modules__ = [
    "rich.text",
    "sweeps.bundle",
    "sweeps.bundle.prediction",
    "sweeps.api.console",
    "sweeps.execution.progress",
    "sweeps.results.formatting",
    "sweeps.stats.metrics",
    "sweeps.bundle.validation",
    "sweeps.cohort.images.volumes",
    "sweeps.results.verdicts",
    "sweeps.stats.scoring",
    "sweeps.store",
    "sweeps.tracking",
]

import json
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from sweeps.api.console import console, create_table, print_message, print_rows, show_progress
from sweeps.bundle import Bundle
from sweeps.bundle.prediction import ScoredSubjects, predict_subjects
from sweeps.bundle.validation import record_validation, validate_subjects
from sweeps.cli.arguments import parse_options
from sweeps.cohort.images.volumes import Volume, write_volume
from sweeps.cohort.settings import NewData, UserPath
from sweeps.core.errors import InputError, format_count, format_list
from sweeps.core.files import format_csv, write_text
from sweeps.core.outputs import Output
from sweeps.core.settings import Fraction, Many, settings
from sweeps.core.user_code import add_import_directories
from sweeps.execution.progress import Progress
from sweeps.results.formatting import format_number, format_with_interval, tabulate_levels
from sweeps.results.verdicts import describe_balance
from sweeps.stats.metrics import METRICS
from sweeps.stats.scoring import get_scoring
from sweeps.store import Store
from sweeps.tracking import Tracker

_MAX_LISTED_SUBJECTS = 5


@settings
class Predict:
    data: NewData
    bundle: UserPath = Path("bundle")
    out: UserPath = Path("predictions.csv")
    prevalence: Fraction | None = None
    group_column: str | None = None
    explain: bool = False
    trust: Many[str] = ()
    overwrite: bool = False


def run_command(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-cd", "--config-dir", nargs="?")
    flags, overrides = parser.parse_known_args(arguments)
    options = parse_options(Predict, overrides)
    if options.out.is_dir() or options.out.suffix.lower() not in (".csv", ".txt", ""):
        raise InputError(f"out={options.out} must name a CSV file, such as out=predictions.csv")
    metrics_path = options.out.with_suffix(".metrics.json")
    output = Output(
        options.out.parent, f"predict {options.out.name}", [options.out.name, metrics_path.name], options.overwrite
    )
    output.check()
    if options.trust:
        add_import_directories(flags.config_dir)
    bundle = Bundle.load(options.bundle, options.trust)
    with show_progress(Progress("Scoring")), output.stage() as directory:

        def write_explanation(name: str, volume: Volume) -> None:
            write_volume(directory / f"{options.out.stem}_{name}.nii.gz", volume)

        scored = predict_subjects(
            bundle,
            options.data,
            options.prevalence,
            options.group_column,
            write_explanation if options.explain else None,
        )
        rows, validation = scored.list_rows(), validate_subjects(scored, options.data, list(options.trust))
        write_text(directory / options.out.name, format_csv([rows[0], *(row.values() for row in rows)]))
        if all_metrics := (validation.metrics if validation else {}) | scored.group_comparison:
            write_text(directory / metrics_path.name, json.dumps(all_metrics, indent=2) + "\n")
    _show_scores(scored, rows)
    _show_validation(scored, validation.metrics if validation else None, metrics_path)
    if validation and record_validation(validation, bundle.about, store := Store()):
        print_message("It is recorded under the bundle's run, and `sweeps report` shows it.")
        Tracker(store).sync_if_idle()
    if scored.group_comparison:
        _show_group_comparison(scored.group_comparison, options.group_column or "")
    simulation_note = " The model was trained on simulated data." if scored.bundle.about["simulated"] else ""
    print_message(f"\nWrote {options.out}. This is a research tool, not a diagnostic device.{simulation_note}")


def _show_scores(scored: ScoredSubjects, rows: Sequence[dict[str, Any]]) -> None:
    target = scored.bundle.target
    for notice in scored.notices:
        print_message(f"Note: {notice}", "yellow")
    if len(rows) > _MAX_LISTED_SUBJECTS:
        print_message(
            f"{format_count(len(rows), 'subject')}, scored as: "
            f"{target.describe_labels(target.predict_labels(scored.decision_scores))}.",
            "bold",
        )
        for column, heading in [("flags", "Flagged"), ("filled", "With cells filled in")]:
            if affected_rows := [row for row in rows if row[column]]:
                example = f"{affected_rows[0]['subject']}: {format_list(affected_rows[0][column].split('; '), 3)}"
                print_message(
                    f'{heading}: {len(affected_rows):,} (such as {example}). See the column "{column}".', "yellow"
                )
    for row, flags, filled in zip(
        rows if len(rows) <= _MAX_LISTED_SUBJECTS else [], scored.flags, scored.filled, strict=False
    ):
        print_message(f"{row['subject']}: {_describe_row(row, target.classes)}.", "bold")
        cautions = [*flags, "this subject was in the training data"] if row["in_training"] else flags
        for caution in cautions:
            print_message(f"  Caution: {caution}.", "yellow")
        if row.get("top_features"):
            print_message(f"  Largest contributions: {row['top_features']}")
        for cell in filled:
            print_message(f"  Filled in: {cell}")
    if scored.prevalence:
        rule = scored.bundle.about.get("threshold")
        print_message(
            f"Probabilities assume a prevalence of {scored.prevalence:.3g} (prevalence= sets it). The class is "
            f"{target.classes[1]} above a cut-off of {rows[0]['probability_threshold']:.0%}, which "
            + (f"was chosen for {rule}." if rule else "weighs errors in both classes alike.")
        )
    elif target.classes:
        print_message("Probabilities take all classes as equally common.")


def _describe_row(row: Mapping[str, Any], classes: Sequence[str]) -> str:
    if len(classes) == 2:
        cut_off = row["probability_threshold"]
        return f"{row['class']}. Probability of {classes[1]}: {row['probability']:.0%} (cut-off {cut_off:.0%})"
    if classes:
        return f"{row['predicted']}. " + format_list(f"{name} {row[f'probability_{name}']:.0%}" for name in classes)
    text = "{predicted:.4g} (90% interval {prediction_lower:.4g} to {prediction_upper:.4g})".format_map(row)
    error = row.get("prediction_error_corrected")
    return text if error is None else f"{text}; corrected error {error:+.3g}"


def _show_group_comparison(comparison: Mapping[str, Any], column: str) -> None:
    def format_estimate(value: float, interval: Sequence[float]) -> str:
        return "{} ({} to {})".format(*(format_number(v, 2, interval[1] - interval[0]) for v in (value, *interval)))

    print_message(f"\nCorrected prediction error by {column}, with 95% intervals:", "bold")
    table = create_table(column, "subjects", "mean", "difference", "p", numeric_from=1)
    differences = {
        entry["group"]: [format_estimate(entry["difference"], entry["interval"]), f"{entry['p']:.2g}"]
        for entry in comparison["group_differences"]
    }
    for level, group in comparison["groups"].items():
        cells = [level, f"{group['subjects']:,}", format_estimate(group["mean"], group["interval"])]
        table.add_row(*map(Text, [*cells, *differences.get(level, ["reference", ""])]))
    console.print(table)
    if count := comparison["held_out_training_subjects"]:
        print_message(
            f"{format_count(count, 'training subject')} entered with held-out predictions, which the file has too."
        )
    if count := comparison["excluded_training_subjects"]:
        print_message(
            f"Left out of this comparison: {format_count(count, 'training subject')} without a held-out prediction. "
            "Those are kept in the mlruns/ that the bundle was exported from.",
            "yellow",
        )


def _show_validation(scored: ScoredSubjects, metrics: dict[str, Any] | None, path: Path) -> None:
    if scored.in_training.any():
        print_message(
            (
                "In the training data, and so left out of any validation: "
                f"{format_count(int(scored.in_training.sum()), 'subject')}."
            ),
            "yellow",
        )
    if not metrics:
        if scored.subjects.labels is not None and len(scored.scores) > 1:
            print_message("There is no validation: that needs subjects with different labels who were not in training.")
        return
    if not scored.has_reference:
        print_message(
            "The training cohort is not in this directory's mlruns/, so its subjects are recognised by hashes. "
            "Those find copies of a record or map, but not a second visit or scan."
        )
    print_message(
        f"\nExternal validation on {format_count(metrics['subjects'], 'subject')}, "
        f"with 95% intervals (also in {path}):",
        "bold",
    )
    table = create_table("", "these subjects", "cross-validated", numeric_from=1)
    for name in [name for name in get_scoring(scored.bundle.target).names if name in metrics]:
        table.add_row(
            METRICS[name].label,
            format_with_interval(metrics, name),
            format_with_interval(scored.bundle.about["performance"], name),
        )
    console.print(table)
    scoring = get_scoring(scored.bundle.target)
    for role, levels in metrics["subgroups"].items():
        print_message()
        print_rows(tabulate_levels(levels, scored.bundle.target, scoring.main_names[:2], role))
    if sentence := describe_balance(metrics, scoring):
        print_message(sentence)
    if values := metrics.get("predictive_values"):
        print_message(
            "At a prevalence of {prevalence:.3g}, the PPV is {ppv:.2f} and the NPV {npv:.2f}.".format_map(values)
        )
    if calibration := metrics.get("calibration"):
        print_message(
            (
                "The calibration slope is {slope:.2f} (ideally 1), and its intercept {intercept:.2f} (ideally 0)."
            ).format_map(calibration)
        )
    if "interval_coverage" in metrics:
        print_message(f"The 90% prediction intervals held {metrics['interval_coverage']:.0%} of their labels.")
    if metrics.get("one_class"):
        print_message(
            (
                "Nearly everyone is put in one class, as happens when a site shifts the features. "
                "The AUC ignores such a shift."
            ),
            "yellow",
        )
