"""Copies into the store what users change in MLflow: a run's name, description and tags, and its experiment's name."""

import re
from collections.abc import Mapping

from sweeps.results.formatting import format_title
from sweeps.store import Store
from sweeps.store.runs import Run

NAME_TAG, NOTE_TAG, WRITTEN_NAME_TAG = "mlflow.runName", "mlflow.note.content", "sweeps.name"
OPTIONAL_TAGS = ("error", "transfer", "warning", "progress")  # which a run loses when they no longer apply
_FIXED_TAGS = ("kind", "status", "analysis_role", "command", "cohort", "group", "simulated", "superseded")
_RESERVED_PREFIXES = ("mlflow.", "sweeps.", "version.", "optuna_", "data_fingerprint", "code_fingerprint")
_LINK_PATTERN = re.compile(r"\[In the Optuna dashboard]\(\S*\), while `sweeps ui` runs\.")


def format_study_link(url: str) -> str:
    return f"[In the Optuna dashboard]({url}), while `sweeps ui` runs."


def select_user_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in tags.items()
        if key not in (*OPTIONAL_TAGS, *_FIXED_TAGS) and not key.startswith(_RESERVED_PREFIXES)
    }


def read_description(tags: Mapping[str, str]) -> str:
    return _LINK_PATTERN.sub("", tags.get(NOTE_TAG, "")).strip()


def save_edits(run: Run, tags: Mapping[str, str], experiment_name: str, hidden: bool, store: Store) -> Run:
    """Update `run` from the `tags` of its parent run, and return it. A tag changed on either side is kept."""
    name, user_tags = tags.get(NAME_TAG, ""), select_user_tags(tags)
    # Format 1 did not record the name that it wrote.
    written_name = tags.get(WRITTEN_NAME_TAG, format_title(run)[:240])
    is_renamed = written_name not in (name, re.sub(r"( \((simulated|superseded)\))+$", "", name))
    edits = run.edits | {
        "name": name if is_renamed else "",
        "description": read_description(tags),
        "experiment": "" if experiment_name == run.experiment else experiment_name,
    }
    remaining_tags = {k: v for k, v in run.tags.items() if k in user_tags or k not in run.mirrored_tags}
    changes = {
        "edits": {key: text for key, text in edits.items() if text},
        "tags": remaining_tags
        | {key: value for key, value in user_tags.items() if run.mirrored_tags.get(key) != value},
        "mirrored_tags": user_tags,
        "hidden": hidden,
    }
    changes = {key: value for key, value in changes.items() if getattr(run, key) != value}
    return store.runs.update(run, **changes) if changes else run
