"""Builds the names, tags and metrics of MLflow's parent and child runs, and an experiment's default view."""

import getpass
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlflow.entities import Metric, RunInfo

from sweeps.core.settings import MAX_FOLDS
from sweeps.core.targets import Labels, Target
from sweeps.results.formatting import (
    STACK_KEYS,
    STACK_PARAMS,
    find_distinguishing_keys,
    format_metric,
    format_param,
    format_title,
    parse_numeric_params,
)
from sweeps.results.listing import flatten_metrics
from sweeps.results.verdicts import describe_transfer, list_transfer_falls
from sweeps.stats.metrics import COVARIATE_BALANCED, METRICS
from sweeps.stats.scoring import get_scoring
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.folds import FoldResult, StoredFold
from sweeps.store.runs import Run

TOKEN_TAG, STATE_TAG, FOLD_TAG, PARENT_TAG = "sweeps.run", "sweeps.state", "sweeps.fold", "mlflow.parentRunId"
MAX_CURVE_POINTS = 25
MAX_VALUE_LENGTH = 6000  # MLflow rejects longer parameter values, and tag values longer than 8,000
MAX_KEY_LENGTH = 250
_MAX_COMPARED_RUNS = 200
MLFLOW_STATUSES = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "finished": "FINISHED",
    "pruned": "KILLED",
    "failed": "FAILED",
    "interrupted": "KILLED",
    "stopped": "KILLED",
}


def truncate_value(text: str) -> str:
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 1]}…"


def sanitise_key(name: str) -> str:
    """Return `name` as a valid MLflow key. A user's model may name curves or settings with invalid characters."""
    return re.sub(r"[^\w.\- ]|^\.+|^$", "_", name)[:MAX_KEY_LENGTH]


def convert_to_milliseconds(seconds: float) -> int:
    return int(1000 * seconds)


def get_user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def list_varying_keys(runs: Sequence[Run]) -> list[str]:
    """Return the settings whose values differ among the latest of `runs`."""
    runs = [run for run in runs[-_MAX_COMPARED_RUNS:] if run.kind != "search"]
    return [key for key in find_distinguishing_keys(runs) if len({run.params.get(key) for run in runs}) > 1]


def format_parent_name(run: Run, cohort_metadata: CohortMetadata, varying_keys: Sequence[str], progress: str) -> str:
    """Return the run's name. MLflow shows only its start, so the score and what sets it apart precede its title."""
    words = [progress or (format_metric(run.metrics, run.metric) if run.metric in run.metrics else "")]
    words += [run.kind] if "search" in run.kind else [format_param(run, k) for k in varying_keys if k in run.params]
    words += ["pruned"] if run.status == "pruned" else []
    annotations = [
        annotation
        for annotation, applies in [("simulated", cohort_metadata.simulated), ("superseded", run.superseded)]
        if applies
    ]
    title = format_title(run) + "".join(f" ({annotation})" for annotation in annotations)
    return " | ".join(filter(None, [" ".join(filter(None, words))[:60], title]))[:240]


def build_parent_params(run: Run) -> dict[str, str]:
    """Return the run's settings. MLflow would read a stack such as `20-10` as a date, so it becomes `[20, 10]`."""
    params = {
        key: f"[{value.replace('-', ', ')}]" if key in STACK_KEYS and re.fullmatch(r"[\d-]+", value) else value
        for key, value in run.params.items()
    }
    return {sanitise_key(key): truncate_value(str(value)) for key, value in (params | _measure_stack(run)).items()}


def build_parent_metrics(run: Run) -> dict[str, float]:
    return {sanitise_key(key): value for key, value in (_measure_stack(run) | flatten_metrics(run.metrics)).items()}


def _measure_stack(run: Run) -> dict[str, Any]:
    return {key: value for key, value in parse_numeric_params(run.params).items() if key in STACK_PARAMS}


def format_group_name(run: Run) -> str:
    split_settings = [f"{key}={value}" for key, value in run.params.items() if key.partition(".")[0] in ("cv", "seed")]
    return f"{run.group[:8]} {' '.join(split_settings)}"


def build_parent_tags(run: Run, cohort_metadata: CohortMetadata) -> dict[str, str]:
    tags = {
        **run.tags,
        "kind": "search" if run.kind == "search" else "configuration",
        "status": run.status,
        "analysis_role": run.role,
        "command": run.command,
        "cohort": str(cohort_metadata),
        "group": format_group_name(run),
        "data_fingerprint": run.data,
        "code_fingerprint": run.code,
        "simulated": str(cohort_metadata.simulated).lower(),
        "superseded": str(run.superseded).lower(),
        **{f"version.{package}": version for package, version in run.versions.items()},
        **({"error": run.error} if run.error else {}),
        **({"transfer": describe_transfer(falls)} if (falls := list_transfer_falls(run.metrics)) else {}),
        **({"warning": "nearly everyone is put in one class"} if run.metrics.get("one_class") else {}),
    }
    return {key: truncate_value(value) for key, value in tags.items()}


@dataclass(frozen=True)
class ChildRun:
    """The MLflow run of one fold. `partial_run_id` is the ID of a partially written run for that fold, if any."""

    start_time: int
    end_time: int
    tags: dict[str, str]
    params: dict[str, str]
    metrics: list[Metric]
    partial_run_id: str | None


def build_child_run(
    fold: StoredFold, result: FoldResult, labels: Labels, target: Target, parent: RunInfo, partial_run_id: str | None
) -> ChildRun:
    """Return the child run of `fold`.

    Its metric names differ from those of parent runs, so that sorting by a parent's metric ranks only configurations.
    """
    values = get_scoring(target).compute_metrics(target.reduce_scores(result.scores), labels[result.rows])
    values["seconds"] = result.seconds
    metrics = [Metric(f"fold_{name}", value, parent.start_time, 0) for name, value in values.items()]
    for name, curve in {sanitise_key(name): curve for name, curve in result.curves.items()}.items():
        epochs = np.unique(np.linspace(0, len(curve) - 1, min(len(curve), MAX_CURVE_POINTS)).round().astype(int))
        metrics += [Metric(name, float(curve[epoch]), parent.start_time, epoch) for epoch in epochs.tolist()]
    start_time = compute_child_start_time(fold, parent)
    end_time = start_time + convert_to_milliseconds(result.seconds)
    params = {"repeat": str(fold.repeat), "fold": str(fold.fold)}
    return ChildRun(start_time, end_time, build_child_tags(fold, parent), params, metrics, partial_run_id)


def compute_child_start_time(fold: StoredFold, parent: RunInfo) -> int:
    """Return a nominal time. MLflow lists the latest run first, so the folds then follow their parent in order."""
    return parent.start_time - 1 - MAX_FOLDS * fold.repeat - fold.fold


def build_child_tags(fold: StoredFold, parent: RunInfo) -> dict[str, str]:
    return {
        PARENT_TAG: parent.run_id,
        FOLD_TAG: format_fold_address(fold),
        "kind": "fold",
        "mlflow.user": get_user_name(),
        "mlflow.runName": f"repeat {fold.repeat} fold {fold.fold}",
    }


def format_fold_address(fold: StoredFold) -> str:
    return "/".join(map(str, fold))


def build_view_state(runs: Sequence[Run], latest: Run, target: Target) -> str:
    """Return the JSON of the shared view of `runs`, ranked by the metric of `latest`, whose label is `target`.

    MLflow does not document this tag; a browser test covers it.
    """
    metric = METRICS[latest.metric]
    keys = list_varying_keys(runs) or find_distinguishing_keys([latest])
    columns = [f"params.`{key}`" for key in keys[:10]]
    columns += [f"metrics.`{name}`" for name in get_scoring(target).list_main_names(metric)]
    columns += [f"metrics.`{COVARIATE_BALANCED}`"] if COVARIATE_BALANCED in latest.metrics else []
    view: dict[str, Any] = {
        "searchFilter": "tags.kind = 'configuration' and tags.status != 'pruned'",
        "orderByKey": f"metrics.`{metric.name}`",
        "orderByAsc": metric.sign < 0,
    }
    if len({run.group for run in runs}) > 1:  # runs of different groups must not be ranked together
        view["groupBy"] = {
            "aggregateFunction": "max" if metric.sign > 0 else "min",
            "groupByKeys": [{"mode": "tag", "groupByData": "group"}],
        }
    return json.dumps({**view, "selectedColumns": columns})
