"""Validates a bundle on the labelled subjects that were not in its training, and records that under its run."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from sweeps.bundle.calibration import ResidualCalibration
from sweeps.bundle.prediction import ScoredSubjects
from sweeps.cohort.settings import NewData
from sweeps.cohort.tables.reading import normalise_text
from sweeps.cohort.tables.roles import find_covariates
from sweeps.core.diagnostics import Diagnostics
from sweeps.stats.covariates import Covariates
from sweeps.stats.decisions import compute_predictive_values, measure_calibration
from sweeps.stats.predictions import Predictions
from sweeps.stats.summary import summarise_predictions, summarise_subgroups
from sweeps.store import Store
from sweeps.store.validations import Validation


def validate_subjects(scored: ScoredSubjects, data: NewData, trust: list[str]) -> Validation | None:
    """Return the validation, or None unless the labels of the subjects that were not in training vary."""
    bundle, labels = scored.bundle, scored.subjects.labels
    rows = np.arange(0) if labels is None else np.flatnonzero(np.isfinite(labels) & ~scored.in_training)
    if labels is None or len(set(labels[rows])) < 2:
        return None
    target, labels = bundle.target, labels[rows].astype(int if bundle.target.classes else float)
    covariates = {role: [values[row] for row in rows] for role, values in _read_covariates(scored, data).items()}
    scores, folds, group_ids = scored.decision_scores[rows], np.zeros((1, len(rows)), int), scored.group_ids[rows]
    predictions = Predictions(scores[None], folds, labels, group_ids, None, target, Covariates.create(covariates))
    metrics, logits = summarise_predictions(predictions), bundle.calibration.compute_logits(scored.scores[rows])
    if isinstance(calibration := bundle.calibration, ResidualCalibration):
        metrics["dummy_mae"] = float(np.abs(labels - calibration.label_mean).mean())
        metrics["interval_coverage"] = float(
            np.mean((labels - scores >= calibration.lower) & (labels - scores <= calibration.upper))
        )
        metrics["calibration"] = (
            dict(zip(("slope", "intercept"), np.polyfit(scores, labels, 1).tolist(), strict=True))
            if np.ptp(scores)
            else {}
        )
    elif scored.prevalence:
        metrics["calibration"] = measure_calibration(logits, labels.astype(int)) if np.ptp(logits) else {}
        metrics["predictive_values"] = compute_predictive_values(metrics, scored.prevalence)
    metrics |= {"subgroups": summarise_subgroups(predictions, covariates), "subjects": len(rows)}
    metrics["left_out_as_in_training"] = int(scored.in_training.sum())
    settings = asdict(data) | {"table": list(map(str, data.table)), "images": data.images and str(data.images)}
    return Validation(
        {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()},
        str(Path.cwd()),
        bundle.about.get("threshold"),
        trust,
        metrics,
        bundle.about["performance"],
        scores.tolist(),
        logits.tolist(),
        labels.tolist(),
        group_ids.tolist(),
        covariates,
        None if scored.prevalence == bundle.about.get("prevalence") else scored.prevalence,
        scored.subjects.set_aside,
    )


def record_validation(validation: Validation, about: dict[str, Any], store: Store) -> bool:
    """Save `validation` under the run that the bundle with the metadata `about` came from, if that is here."""
    run = next((run for run in store.runs.list_runs() if run.token == about.get("run")), None)
    with suppress(OSError):  # the store may be read-only
        if run:
            store.validations.save(run.token, validation)
            summary = {key: value for key, value in validation.metrics.items() if key != "subgroups"}
            store.runs.update(run, metrics=run.metrics | {"external_validation": summary})
            return True
    return False


def _read_covariates(scored: ScoredSubjects, data: NewData) -> dict[str, list[Any]]:
    """Return the new subjects' covariates. A column that had a role in training has it here too."""
    records, about = scored.subjects.records, scored.bundle.about
    assert records
    names = {
        role: name
        for role, name in about.get("covariates", {}).items()
        if not getattr(data, role) and records.find_tables_with(normalise_text(name))
    }
    label = data.label or about["data"]["label"]
    columns = find_covariates(
        records, replace(data, label=label, **names), {normalise_text(label), records.id_key or ""}, Diagnostics()
    )
    return {role: column.list_written_values() for role, column in columns.items()}
