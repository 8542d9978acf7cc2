"""Writes the files beside a bundle's manifest: its model card, a template table and MLflow's `MLmodel`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sweeps.bundle.contents import BundleContents
from sweeps.core.errors import format_list
from sweeps.core.files import format_csv, write_text
from sweeps.results.formatting import format_with_interval
from sweeps.sets import Grid
from sweeps.stats.decisions import compute_predictive_values
from sweeps.stats.metrics import METRICS

CARD, TEMPLATE, MLFLOW_MODEL = "model_card.md", "template.csv", "MLmodel"
_PYFUNC_PARAMS = [
    ("prevalence", "double", 0.0),
    ("explain", "boolean", False),
    *((name, "string", "") for name in ("group_column", "images", "id", "label", "positive", "negative", "where")),
]


def write_card(bundle: BundleContents, directory: Path) -> None:
    write_text(directory / CARD, _format_card(bundle))
    if bundle.columns:
        header = [bundle.about["data"]["id"] or "participant_id", *bundle.maps, *bundle.columns]
        write_text(directory / TEMPLATE, "\ufeff" + format_csv([header]))
    write_text(directory / MLFLOW_MODEL, _format_mlflow_model())


def _format_mlflow_model() -> str:
    """Return the `MLmodel` file. MLflow passes on only the `params` that its signature declares."""
    params = [{"name": name, "type": kind, "default": default, "shape": None} for name, kind, default in _PYFUNC_PARAMS]
    signature = {"inputs": None, "outputs": None, "params": json.dumps(params)}
    return yaml.safe_dump({"flavors": {"python_function": {"loader_module": "sweeps.bundle"}}, "signature": signature})


def _escape_markdown(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!#])", r"\\\1", " ".join(str(text).split()))


def _describe_outputs(bundle: BundleContents) -> str:
    if not (classes := bundle.target.classes):
        return (
            "`predicted` is in the label's units. From `prediction_lower` to `prediction_upper` lay 90% of the "
            "held-out "
            "subjects' labels. With labels, `prediction_error` is predicted less true, and "
            "`prediction_error_corrected` "
            "is that less its linear trend with the label in the held-out predictions."
        )
    if classes[2:]:
        return (
            "`predicted` is the most probable class. The probabilities are calibrated on held-out predictions, "
            "as if all "
            "classes were equally common."
        )
    return (
        f"`score` is the log-odds of {_escape_markdown(classes[1])} if both classes were equally common, and "
        f"`predicted` "
        f"is 1 where it is above {getattr(bundle.calibration, 'threshold', 0):.3g}. `probability` is calibrated on "
        "held-out predictions, for a prevalence of "
        f"{bundle.about['prevalence']:.0%} unless `prevalence=` gives another. `probability_threshold` is the "
        "probability at which the class turns."
    )


def _tabulate_predictive_values(about: Mapping[str, Any]) -> list[str]:
    if "prevalence" not in about:
        return []
    rows = (
        compute_predictive_values(about["performance"], prevalence) for prevalence in (0.01, 0.1, about["prevalence"])
    )
    lines = ("| {prevalence:.0%} | {ppv:.2f} | {npv:.2f} |".format_map(row) for row in rows)
    return ["| Prevalence | PPV | NPV |", "| --- | --- | --- |", *lines, ""]


def _format_card(bundle: BundleContents) -> str:
    about = bundle.about
    inputs = [
        f"- A {_escape_markdown(name)} map on a grid of {Grid.from_record(map_input.grid)}, "
        "from the same pipeline as the training maps."
        for name, map_input in bundle.maps.items()
    ]
    if bundle.columns:
        inputs.append(f"- The columns of `{TEMPLATE}`: {_escape_markdown(format_list(bundle.columns, 30))}.")
    privacy_note = (
        "**This model embeds training subjects' feature values** (such as support vectors), or does not rule it out. "
        "Share it only where their data may go."
        if about["embeds_subjects"]
        else "It holds weights and summaries over subjects, and no subject's row or map."
    )
    lines = [
        f"# {_escape_markdown(bundle.target.describe_question())}",
        "",
        *(["**Trained on simulated data.** It says nothing about real patients.", ""] if about["simulated"] else []),
        "A research tool, not a diagnostic device.",
        "",
        f"Fitted on {_escape_markdown(about['cohort'])}, on {about['date']}.",
        "",
        "## Performance",
        "",
        (
            f"{_escape_markdown(about['estimate'])} Subjects from elsewhere often do worse: "
            "validate with `sweeps predict` and labels."
        ),
        "",
        "| Metric | Estimate (95% interval) |",
        "| --- | --- |",
        *(
            f"| {metric.label} | {format_with_interval(about['performance'], name)} |"
            for name, metric in METRICS.items()
            if name in about["performance"]
        ),
        "",
        *_tabulate_predictive_values(about),
        "## Inputs",
        "",
        *inputs,
        "",
        "## Outputs",
        "",
        _describe_outputs(bundle),
        "",
        "## Privacy",
        "",
        f"{privacy_note} There are no subject IDs. Training subjects are known by hashes of their content, "
        "and of random sets of their columns, so someone with much of a subject's data can tell that it was used.",
        "",
        "## Settings",
        "",
        *(f"- {_escape_markdown(key)}: {_escape_markdown(value)}" for key, value in about["settings"].items()),
        *(f"- {name} {version}" for name, version in about["versions"].items()),
        "",
    ]
    return "\n".join(lines)
