"""Cross-validate one configuration, a grid of them (-m) or a search. Results go to mlruns/ and the output folder.

Usage: sweeps train [-m] [key=value …] [--config-dir DIR] [--dry-run] [--cfg job]

  sweeps train -m model=sae pool=1000,5000                 the simulated cohort
  sweeps train model=auto data.table=participants.csv data.label=diagnosis data.positive=schizophrenia
  sweeps train data=brno.yaml experiment=standard_analyses  a whole study
  sweeps train -m model=linear,mlp data=brno.yaml features=table
  sweeps train model=cnn3d model.filters=cnn2 data.voxel_mm=3 cv.repeats=1
  sweeps train model=sae search=tpe search.trials=30
  sweeps train experiment=paper_table2 cv.repeats=1
  sweeps train rerun=3fa85f64 cv.repeats=20                a run again, from its stored config

  data.table      CSV, TSV or Excel file, one row a subject; unset, the simulated cohort
  data.label      the label column; data.positive and data.negative, or data.classes, name its values; alone, a number
  data.images     a folder of maps, unless a column holds their paths
  features        t1, gmd, lvc, a path column or table; combine them with +
  pool            voxels kept from each map by a rank test, or all
  reduction       atlas (reduction.atlas=FILE) or pca; fusion=late blends a model for each feature
  model           sae, cnn3d, sfcn, mlp, linear, svm, forest, gradient_boosting, subspace, auto
  model.layers    such as 500-50; model.filters likewise
  cv              kfold (cv.folds, cv.repeats, cv.group), holdout (cv.test_size), sites, temporal; cv.train_fraction
  confounds       columns to regress out; harmonize=combat removes site effects
  search          tpe, random, gp or cmaes (search.trials, search.nested, search.across_models, search.objectives)
  metric          what ranks and is searched for; by default auc, or mae for a number; or covariate_balanced
  analysis_role   exploratory, primary or sensitivity
  permutations    how many, for a test against chance
  experiment      standard_analyses, paper_table2 to paper_table5, paper_mri, paper_records, paper_records_splits
  executor        local, dask, slurm (executor.workers); device is auto, cpu, cuda or mps
  name, seed      the experiment's name, and the seed; tags.NAME=VALUE labels the runs
  timeout_seconds a budget for the whole command

--dry-run prints the plan, with its time and memory. --cfg job prints every key with its value.
After Ctrl-C or a crash, the same command carries on."""

__lazy_modules__ = [
    "sweeps",
    "sweeps.cli.arguments",
    "sweeps.api.console",
    "sweeps.cli.dry_run",
    "sweeps.cli.hydra_flags",
    "sweeps.cli.job_outputs",
    "sweeps.cli.leaderboard",
    "sweeps.config.composition",
    "sweeps.config.configuration",
    "sweeps.config.overrides",
    "sweeps.config.presets",
    "sweeps.execution.progress",
    "sweeps.experiment.recording",
    "sweeps.experiment.rerun",
    "sweeps.experiment.standard_analyses",
    "sweeps.results.groups",
    "sweeps.store",
    "sweeps.store.runs",
    "sweeps.tracking.uris",
]

import sys
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from sweeps import experiment
from sweeps.api.console import print_message, show_progress
from sweeps.cli.arguments import parse_overrides
from sweeps.cli.dry_run import show_dry_run
from sweeps.cli.hydra_flags import complete_shell, print_configs, print_info
from sweeps.cli.job_outputs import capture_log, check_job_output, create_output_root, write_jobs
from sweeps.cli.leaderboard import show_group, show_learning_curves
from sweeps.config.composition import resolve_groups
from sweeps.config.configuration import Configuration
from sweeps.config.overrides import parse_alternatives, strip_quotes
from sweeps.config.presets import check_hydra_keys, read_hydra_keys
from sweeps.core.errors import InputError, format_count, format_list, join_arguments
from sweeps.execution.progress import Progress
from sweeps.experiment.recording import RunResult
from sweeps.experiment.rerun import load_run, restore_settings
from sweeps.experiment.standard_analyses import compose_study
from sweeps.results.groups import group_runs
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking.uris import create_id_formatter


def run_command(arguments: Sequence[str]) -> None:
    flags, override_arguments = _parse_flags(arguments)
    if flags.shell_completion:
        complete_shell(override_arguments)
        return
    overrides = parse_overrides(override_arguments)
    hydra_keys = {
        key: strip_quotes(overrides.pop(key)) for key in list(overrides) if key.startswith(("hydra.", "hydra/"))
    }
    check_hydra_keys(hydra_keys)
    original_run = stored_config = None
    if reference := strip_quotes(overrides.pop("rerun", "")):
        if "experiment" in overrides:
            raise InputError(
                "rerun= takes its settings from the stored run, so it cannot be combined with experiment=."
            )
        stored_config = restore_settings(original_run := load_run(Store(), reference))
        flags.config_dir = flags.config_dir or stored_config["config_dir"]
    presets = {key: parse_alternatives(key, text, True) for key, text in overrides.items() if key == "experiment"}
    hydra_keys = read_hydra_keys(resolve_groups(presets, flags.config_dir), flags.config_dir) | hydra_keys
    multirun = flags.multirun or hydra_keys.get("hydra.mode", "").upper().endswith("MULTIRUN")
    grid = {key: parse_alternatives(key, text, multirun) for key, text in overrides.items()}
    configurations = compose_study(grid, flags.config_dir, stored_config, Store())
    if len(configurations) > 1 and not multirun and "experiment" not in grid:
        swept_overrides = format_list(f"{key}={overrides[key]}" for key, values in grid.items() if values[1:])
        features_hint = " To combine features in one model, join them with +." if grid.get("features", [])[1:] else ""
        multirun_command = join_arguments(["sweeps", "train", "-m", *arguments])
        raise InputError(
            f"{swept_overrides or 'This'} is a sweep.{features_hint} To run it, add -m:\n{multirun_command}"
        )
    if flags.cfg:
        print_configs(configurations, flags)
    elif flags.info:
        print_info(configurations[0], flags)
    elif flags.dry_run:
        show_dry_run(configurations, Store())
    else:
        directories = {key: value for key, value in hydra_keys.items() if key.endswith(".dir")}
        _train_configurations(configurations, directories, multirun or len(configurations) > 1, original_run)


def _parse_flags(arguments: Sequence[str]) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names in (["-m", "--multirun"], ["-sc", "--shell-completion"], ["--dry-run"], ["--resolve"]):
        parser.add_argument(*names, action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-p", "--package")
    parser.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job", "hydra", "all"])
    sections = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("-i", "--info", nargs="?", const="all", choices=sections)
    try:
        flags, override_arguments = parser.parse_known_args(arguments)
    except ArgumentError as error:
        raise InputError(f"{error}.") from None
    if (flags.resolve or flags.package) and not (flags.cfg or flags.info):
        raise InputError("--resolve and --package go with --cfg job.")
    return flags, override_arguments


def _train_configurations(
    configurations: Sequence[Configuration], directories: Mapping[str, str], multirun: bool, original_run: Run | None
) -> None:
    experiment.build_executor(configurations)  # its errors come before any directory is created
    store, root = Store(), create_output_root(directories, multirun, configurations[0])
    output = check_job_output(root, multirun, configurations)

    def on_results(results: Sequence[RunResult | None]) -> None:
        write_jobs(output, multirun, configurations, results, log_buffer.getvalue(), store)
        _show_results(results, root, store)

    try:
        with capture_log() as log_buffer, show_progress(progress := Progress()):
            results = experiment.run_experiment(configurations, store, progress, original_run, on_results)
    finally:
        if not directories and not any(root.iterdir()):
            root.rmdir()
    if failed_ids := {result.run.id for result in results if result and result.error}:
        count = format_count(len({result.run.id for result in results if result}), "configuration")
        sys.exit(f"Error: {len(failed_ids)} of {count} failed. See error.log under {root}.")


def _show_results(results: Sequence[RunResult | None], root: Path, store: Store) -> None:
    runs = {result.run.id: result.run for result in results if result}
    for name in dict.fromkeys(run.experiment for run in runs.values()):
        groups = group_runs(store.runs.list_runs(name), store)
        updated_groups = [group for group in groups if any(run.id in runs for run in group.runs)]
        for group in sorted(updated_groups, key=lambda group: (bool(group.ranked_runs), group.runs[0].created)):
            if not any(
                g.test_folds_key == group.test_folds_key and g.train_fraction > group.train_fraction
                for g in updated_groups
            ):
                show_group(group, create_id_formatter(store), runs)
                show_learning_curves(group, groups)
        shown_keys = {group.test_folds_key for group in updated_groups}
        for other_group in (
            group
            for group in groups
            if shown_keys
            and group.test_folds_key not in shown_keys
            and not (group.sensitivity_runs and not group.ranked_runs)
        ):
            differences = format_list(other_group.list_differences(updated_groups[0]))
            print_message(f"Not compared with {format_count(len(other_group.runs), 'other run')}: {differences}.")
    if any(result and result.metrics for result in results):
        print_message(
            f"\nPredictions and metrics: {root}\nBrowse them with `sweeps ui`, or write them up with `sweeps report`."
        )
    if unfinished_count := sum(run.status in ("interrupted", "stopped") for run in runs.values()):
        cause = "timeout_seconds ran out" if any(run.status == "interrupted" for run in runs.values()) else "Stopped"
        print_message(
            f"{cause}: {unfinished_count} of {format_count(len(runs), 'run')} unfinished. The same command continues.",
            "yellow",
        )
