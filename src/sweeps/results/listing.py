"""Runs as plain records, for scripts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.config.files import flatten_config
from sweeps.core.files import format_csv
from sweeps.results.formatting import parse_params
from sweeps.stats.metrics import COVARIATE_BALANCED
from sweeps.store.runs import Run

_GROUPED_FIELDS = ("settings", "tags", "metrics")


def describe_run(run: Run, run_id: str) -> dict[str, Any]:
    repeats = run.folds[-1].repeat + 1 if run.folds else run.settings["cv"].get("repeats")
    return {
        "run": run_id,
        "status": "superseded" if run.superseded else run.status,
        "experiment": run.experiment_title,
        "kind": run.kind,
        "analysis_role": run.role,
        "group": run.group[:8],
        "name": run.edits.get("name", ""),
        "notes": "\n".join(run.notes),
        "tags": run.tags,
        "settings": parse_params(run.params) | {"cv.repeats": repeats},
        "metrics": run.metrics,
    }


def format_runs_json(records: Sequence[Mapping[str, Any]]) -> str:
    return json.dumps(records, indent=2) + "\n"


def format_runs_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Return a row for each of `records`, with a column for each setting, tag and numeric metric."""
    rows = [
        [
            {key: value for key, value in record.items() if key not in _GROUPED_FIELDS},
            record["settings"],
            flatten_config(record["tags"], "tags."),
            flatten_metrics(record["metrics"]),
        ]
        for record in records
    ]
    header = list(dict.fromkeys(key for parts in zip(*rows, strict=True) for part in parts for key in part))
    merged_rows = [{key: value for part in parts for key, value in part.items()} for parts in rows]
    return format_csv([header or ["run", "status"], *(map(row.get, header) for row in merged_rows)])


def flatten_metrics(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    flattened: dict[str, float] = {}
    for name, value in metrics.items():
        if name == "intervals":
            for metric, (low, high) in value.items():
                flattened |= {f"{prefix}{metric}_low": low, f"{prefix}{metric}_high": high}
        elif name == "per_class":
            flattened |= {f"{key}_{label}": number for label, row in value.items() for key, number in row.items()}
        elif name in ("confusion", "best_seen", "covariates_only", "permutation_test", "external_validation"):
            flattened |= flatten_metrics(value, "" if name == "confusion" else f"{name}_")
        elif name == COVARIATE_BALANCED and value["score"] is not None:
            flattened[prefix + name] = value["score"]
        elif name == "leave_group_out":
            for column, check in value.items():
                scores = {key: check[key] for key in ("score", "reference_score") if check[key] is not None}
                flattened |= flatten_metrics(scores, f"{name}_{column}_")
        elif type(value) in (int, float):
            flattened[prefix + name] = value
    return flattened
