"""Refits a run's whole pipeline on all its subjects, and makes a bundle of it."""

import logging
import shutil
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError

from sweeps.bundle import Bundle
from sweeps.bundle.calibration import BinaryCalibration, Calibration, fit_calibration
from sweeps.bundle.contents import ColumnsInput, FeatureStatistics, MapInput, compute_record_keys
from sweeps.bundle.explanation import add_references
from sweeps.bundle.fingerprints import Fingerprints, compute_shared_fraction
from sweeps.bundle.overlap import read_measures
from sweeps.cohort.images.volumes import compute_content_digest
from sweeps.cohort.settings import MovedData
from sweeps.config.configuration import Configuration
from sweeps.config.params import list_params
from sweeps.core.errors import InputError, format_count
from sweeps.core.process import hide_credentials, silence_loggers
from sweeps.evaluation import Evaluator
from sweeps.execution.dispatch import Dispatcher
from sweeps.execution.local import Local
from sweeps.execution.progress import Progress
from sweeps.experiment.planning import create_plans
from sweeps.experiment.plans import Plan, combine_requirements, read_library_versions
from sweeps.models import FittedPipeline
from sweeps.results.formatting import format_metric
from sweeps.results.groups import Group, group_runs
from sweeps.results.predictions import load_predictions, refresh_metrics
from sweeps.sets import DATE, SITE, TABLE, ImageSource, TableSource, TrainingSet
from sweeps.stats.decisions import apply_threshold, choose_threshold
from sweeps.stats.predictions import Predictions
from sweeps.stats.summary import summarise_predictions
from sweeps.store import Store
from sweeps.store.keys import compute_code_key, compute_data_key, compute_fold_key
from sweeps.store.migration import migrate_settings
from sweeps.store.references import Reference
from sweeps.store.runs import Run
from sweeps.store.serialization import deserialise_value

log = logging.getLogger(__name__)

_MAX_SHARED_FRACTION = 0.005  # if more people share a record with another, a match does not identify a person


class FoldSelection(NamedTuple):
    """A fold whose saved model to export. `trust` names additional classes that it may contain."""

    repeat: int
    fold: int
    trust: Collection[str] = ()


def export_run(
    run: Run,
    store: Store,
    progress: Progress,
    moved_data: MovedData,
    selection: FoldSelection | None = None,
    threshold: str | None = None,
) -> Bundle:
    """Return the bundle of `run`: refitted on all its subjects, or with the saved model of the fold in `selection`.

    `threshold` is such as `sensitivity:0.9`.
    """
    run = refresh_metrics(run, store)
    if not run.metrics or not (held_out := load_predictions(run, store, run.metrics["repeats"])):
        raise InputError(
            f"Some folds of this run are missing, so its performance is unknown. To finish it:\n{run.command}"
        )
    if threshold and held_out.target.kind != "binary":
        raise InputError("threshold= applies only to a model of two classes.")
    runs = store.runs.list_runs(run.experiment)
    fitted_run = next((other for other in runs if other.id == run.search.get("winner")), run)
    if fitted_run.kind == "search":
        raise InputError("This search's winner has been removed. Export another run.")
    [group] = group_runs([other for other in runs if other.group == run.group], store)
    if problem := group.describe_missing_folds():
        raise InputError(problem)
    progress.activity = "Reading the cohort"
    plan = _rebuild_plan(fitted_run, store, moved_data)
    performance, estimate = _estimate_performance(run, group)
    if selection:
        plan, dataset, pipeline = _load_fold_model(plan, fitted_run, selection, store)
        estimate += f" This is the model of repeat {selection.repeat}, fold {selection.fold}, fitted without that fold."
        held_out = held_out.select_subjects(dataset.subjects.rows)
        if not held_out.is_scored.any():  # a single split holds out only the subjects that this model did not see
            held_out = load_predictions(run, store) or held_out
    else:
        plan = _search_full_dataset(plan, store, progress) if plan.configuration.search else plan
        dataset, pipeline = plan.evaluation.dataset, _fit_full_dataset(plan, store, progress)
        if compute_code_key(plan.evaluation.pipeline) != fitted_run.code and fitted_run.kind != "nested search":
            estimate += " That score belongs to an older revision of the model; this one was fitted with today's code."
            log.warning(
                "The model's code has changed since this run, so its performance may differ. To measure it anew:\n%s",
                run.command,
            )
    if plan.cohort.group_ids.tolist() != store.cohorts.load(fitted_run.cohort_key).group_ids:
        estimate += " Its folds did not link the rows that now seem to be one person, so it may be too high."
    calibration = fit_calibration(held_out)
    if threshold and isinstance(calibration, BinaryCalibration):
        name, _, minimum = threshold.partition(":")
        calibration = replace(calibration, threshold=choose_threshold(held_out, name, float(minimum)))
        performance = _replace_decision_metrics(performance, apply_threshold(held_out, calibration.threshold))
        estimate += (
            f" The threshold was chosen for {threshold} on the held-out scores, so the figures that depend on it are "
            "uncorrected."
        )
    metadata = {"performance": performance, "estimate": estimate, "threshold": threshold, "run": run.token}
    bundle = _create_bundle(plan, dataset, pipeline, calibration, metadata)
    measures, rows, cohort = read_measures(bundle.maps, dataset.subjects), dataset.subjects.rows, plan.cohort
    identifiers = {key: [texts[row] for row in rows] for key, texts in cohort.identifiers.items()}
    has_number = not cohort.target.classes and len(held_out.labels) == len(rows)
    predicted = np.column_stack([held_out.labels, held_out.average_repeats()]) if has_number else np.empty((0, 2))
    reference = Reference([cohort.subjects[row] for row in rows], measures, identifiers, predicted)
    reference_key = store.references.save(reference)
    fingerprints = {name: Fingerprints.compute(values, dataset.group_ids) for name, values in measures.items()}
    return replace(
        bundle,
        maps=add_references(bundle.maps, pipeline, dataset),
        fingerprints=fingerprints,
        reference_key=reference_key,
    )


def _replace_decision_metrics(performance: Mapping[str, Any], predictions: Predictions) -> dict[str, Any]:
    """Return `performance` with the metrics that depend on the threshold taken from `predictions`."""
    summary = summarise_predictions(predictions)
    names = [name for name in performance["intervals"] if not name.endswith("auc")]
    intervals = performance["intervals"] | {name: summary["intervals"][name] for name in names}
    return {**performance, **{name: summary[name] for name in names}, "intervals": intervals}


def _fit_full_dataset(plan: Plan, store: Store, progress: Progress) -> FittedPipeline:
    progress.activity = "Fitting on all subjects"
    scratch = store.cache / "scratch" / plan.evaluation.evaluation_key
    progress.add_planned_folds(plan.id, 1, plan.evaluation.cost.seconds)
    progress.start(plan.id, plan.id, 1, [scratch])
    [pipeline] = plan.evaluation.pipeline.fit([replace(plan.evaluation.dataset, scratch=scratch)])
    progress.finish(plan.id, None)
    shutil.rmtree(scratch, ignore_errors=True)
    return pipeline


def _load_fold_model(
    plan: Plan, run: Run, selection: FoldSelection, store: Store
) -> tuple[Plan, TrainingSet, FittedPipeline]:
    """Return the plan, the training set and the saved pipeline of the selected fold of `run`."""
    addresses, last = [fold[:2] for fold in run.folds], run.folds[-1]
    if selection[:2] not in addresses:
        raise InputError(f"This run has repeat=0 to {last.repeat}, and fold=0 to {last.fold}.")
    stored_fold = run.folds[index := addresses.index(selection[:2])]
    path = store.folds.get_model_path(stored_fold.evaluation_key, stored_fold.key)
    if not path.exists() or compute_fold_key(plan.evaluation.folds[index]) != stored_fold.key:
        raise InputError(f"This fold's model was not kept. To keep it:\n{run.command} save_fold_models=true")
    if run.kind == "nested search":
        plan = plan.create_variant(run.search["fold_values"][index])
    try:
        pipeline = deserialise_value(path.read_bytes(), selection.trust)
    except SafetensorError:
        raise InputError(f"{path} is damaged. Delete it, and run:\n{run.command}") from None
    return plan, plan.evaluation.folds[index].select_training_set(plan.evaluation.dataset), pipeline


def _rebuild_plan(run: Run, store: Store, moved_data: MovedData) -> Plan:
    try:
        settings = migrate_settings(run.settings)
        configuration = Configuration.from_config({**settings, "data": settings["data"] | moved_data.get_paths()})
        with silence_loggers("sweeps"):  # the audit's notices were logged during training
            [plan] = create_plans([configuration], store)
    except InputError as error:
        advice = (
            "Export reads the files that the run was trained on. If they have moved, add data=FILE.yaml or data.table="
        )
        raise InputError(f"{error}\n{advice}") from None
    # Links are inferred by rules that may have changed since the run, which is no change of the data.
    group_ids = np.array(store.cohorts.load(run.cohort_key).group_ids)
    if (
        plan is None
        or len(group_ids) != len(plan.cohort)
        or run.data
        not in (compute_data_key(replace(plan.evaluation.dataset, group_ids=group_ids), flag) for flag in (True, False))
    ):
        raise InputError(
            f"The data has changed since this run, so its performance would not hold. Train again:\n{run.command}"
        )
    return plan


def _search_full_dataset(plan: Plan, store: Store, progress: Progress) -> Plan:
    from sweeps.evaluation.studies import select_best_trial
    from sweeps.experiment.search import ALL_TRIALS_FAILED, run_inner_studies

    assert plan.search
    progress.activity = "Searching on all subjects"
    requirements = replace(combine_requirements([plan]), tasks=plan.search.max_concurrent_trials)
    with (
        hide_credentials(),
        Local().start(requirements) as workers,
        Dispatcher(workers, store.locks, progress) as dispatcher,
    ):
        [trials] = run_inner_studies(plan, plan.search, [plan.evaluation.dataset], Evaluator(store, dispatcher))
    progress.set_share(1)
    if (best := select_best_trial(trials, plan.metric)) is None:
        raise InputError(ALL_TRIALS_FAILED)
    return plan.create_trial(best.values)


def _estimate_performance(run: Run, group: Group) -> tuple[dict[str, Any], str]:
    """Return the metrics of `run` and a description of how they were estimated.

    If `run` was selected from several in `group`, its score is capped at the selection-corrected estimate.
    """
    (metrics, candidate_count, is_best), metric = group.estimate_run(run), group.metric
    qualifier = {"search": ", corrected for the search", "nested search": ", with the search nested"}.get(run.kind, "")
    if run.declaration == "first":
        qualifier = ", as the primary analysis, declared before any other result"
    if candidate_count:
        qualifier = f", corrected for picking the best of {candidate_count}"
        if not is_best:
            qualifier += (
                f". That stands in for this run's own {metric.inline_label}, "
                f"{format_metric(run.metrics, metric.name)}, "
                "which is better and was picked too"
            )
    if run.declaration != "first" and group.removed:
        qualifier += f". It is not corrected for {format_count(group.removed, 'removed run')}, so it may be optimistic"
    elif run.declaration not in ("", "first", "search") and not candidate_count:
        qualifier += ". It was declared primary after other results existed, so it may be optimistic"
    performance = {name: metrics[name] for name in (*metrics["intervals"], "intervals")}
    return (
        performance,
        f"Estimated by {group.describe_scheme()}, {format_count(run.metrics['repeats'], 'repeat')}{qualifier}.",
    )


def _create_bundle(
    plan: Plan,
    dataset: TrainingSet,
    pipeline: FittedPipeline,
    calibration: Calibration,
    performance_metadata: Mapping[str, Any],
) -> Bundle:
    configuration, subjects, data = plan.configuration, dataset.subjects, plan.configuration.data
    images = {name: source for name, source in subjects.features.items() if isinstance(source, ImageSource)}
    tables = {name: source for name, source in subjects.features.items() if isinstance(source, TableSource)}
    tables |= {
        role: source
        for role, source in subjects.covariates.items()
        if role != DATE and (role != SITE or configuration.general.harmonize)
    }
    maps = {
        name: MapInput((s.native or s.grid).to_record(), s.mask, FeatureStatistics.compute(s, subjects.rows))
        for name, s in images.items()
    }
    record_keys = [
        compute_content_digest(source.read(row, maps[name].statistics.columns)[0])
        for name, source in images.items()
        for row in subjects.rows[:, None]
    ]
    record_keys = record_keys or compute_record_keys(tables[TABLE].values[subjects.rows])
    classes = list(plan.cohort.target.classes)
    data_settings = {
        "id": data.id,
        "label": data.label or "diagnosis",
        "positive": list(data.positive or plan.cohort.label_values[1:]),
        "negative": list(data.negative or plan.cohort.label_values[:1]),
        "classes": list(data.classes),
        "missing": list(data.missing),
        **{key: getattr(data, key) for key in ("patterns", "smooth_mm", "voxel_mm")},
    }
    metadata = {
        "classes": classes,
        "cohort": str(plan.cohort_metadata)
        if len(dataset) == len(plan.cohort)
        else f"{len(dataset):,} of {plan.cohort_metadata}",
        "simulated": plan.cohort.simulated,
        "date": time.strftime("%Y-%m-%d"),
        **({"prevalence": float(dataset.labels.mean())} if len(classes) == 2 else {}),
        **performance_metadata,
        "settings": {key: value for key, value in list_params(configuration).items() if not key.startswith("data.")},
        "versions": read_library_versions(),
        "embeds_subjects": pipeline.stores_training_data,
        "data": data_settings,
        "covariates": {role: column.name for role, column in plan.cohort.covariates.items()},
        "fills": {role: fill.tolist() for step in pipeline.steps for role, fill in step.fill_values.items()},
    }
    return Bundle(
        metadata,
        pipeline,
        maps,
        {role: ColumnsInput(table.names, table.levels) for role, table in tables.items()},
        FeatureStatistics.compute(tables[TABLE], subjects.rows) if TABLE in tables else None,
        calibration,
        sorted(set(record_keys))
        if images or compute_shared_fraction(record_keys, dataset.group_ids) <= _MAX_SHARED_FRACTION
        else [],
    )
