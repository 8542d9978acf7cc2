"""The files that hold a run's held-out predictions and metrics."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeps.core.files import format_csv
from sweeps.stats.predictions import Predictions
from sweeps.store.cohorts import CohortMetadata


def tabulate_predictions(predictions: Predictions, subjects: Sequence[str]) -> dict[str, list[Any]]:
    """Return the columns of `predictions.csv`, with a row for each held-out subject in each repeat."""
    (repeats, rows), (scores, labels) = np.nonzero(predictions.is_scored), predictions.pool_repeats()
    target = predictions.target
    columns: dict[str, Any] = {"subject": np.array(subjects, object)[rows], "repeat": repeats}
    columns |= {"fold": predictions.folds[repeats, rows], "label": labels}
    if target.kind == "binary":
        columns["score"] = scores
    columns["predicted"] = target.predict_labels(scores)
    if target.kind == "multiclass":
        columns |= {key: np.array(target.classes, object)[columns[key]] for key in ("label", "predicted")}
        columns |= {f"score_{name}": values for name, values in zip(target.classes, scores.T, strict=True)}
    return {name: values.tolist() for name, values in columns.items()}


def format_result_files(
    predictions: Predictions, metrics: dict[str, Any], cohort_metadata: CohortMetadata
) -> dict[str, str]:
    """Return the contents of the result files of an output directory or a parent run, by file name."""
    columns, classes = tabulate_predictions(predictions, cohort_metadata.subjects), cohort_metadata.classes
    cohort_fields: dict[str, Any] = {"task": predictions.target.kind, "simulated": cohort_metadata.simulated}
    if classes:
        cohort_fields["classes"] = classes
    if len(classes) == 2:
        cohort_fields |= {"negative_class": classes[0], "positive_class": classes[1]}
    return {
        "predictions.csv": format_csv([columns, *zip(*columns.values(), strict=True)]),
        "metrics.json": json.dumps({**metrics, **cohort_fields}, indent=2) + "\n",
    }
