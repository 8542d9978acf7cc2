"""Converts format 1 records to the current format on read. No other module handles older formats.

No file is rewritten for this, so there is no migration to interrupt. Fields that a later format added have defaults.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

# By model: the code key of a pipeline that is all at revision 1. Format 1 stored its folds under these.
REVISION_1_KEYS = {
    "sweeps.models.cnn.ConvolutionalNetwork": "bbdbc36faef89d716225626953a499ac",
    "sweeps.models.linear.Ridge": "6dce1fad9821fa1593aee84209b066d7",
    "sweeps.models.sae.StackedAutoencoder": "8062eaf2fb64c3ab438a67d15bb301e7",
}


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a run's record with its trials' scores under the name that does not assume the metric."""
    for trial in record["search"].get("trials", []):
        if "auc" in trial:
            trial["score"] = trial.pop("auc")
    return record


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings with the keys that were added since, at the values that give its pipeline."""
    settings = {"analysis_role": "exploratory", **settings, "data": {"date": None, **settings["data"]}}
    if "references" in settings:
        return settings
    added: dict[str, Any] = {"references": {}, "tags": {}, "save_fold_models": False}
    return {**added, **settings, "table": {"scaling": "standard", **settings["table"]}}


def is_covariance_relevance(member_names: Collection[str], model_name: str) -> bool:
    """Return whether a relevance file with these members holds covariances with the score, as some of format 1 do."""
    return "format.npy" not in member_names and not re.search(r"models\.(sae|mlp|cnn)\.|RandomForest", model_name)


def list_keys_with_site(records: Iterable[Any]) -> set[str]:
    """Return the data keys of runs of format 1 with `data.site`, which it hashed even where no step read the site."""
    return {run.data for run in records if "references" not in run.settings and "data.site" in run.params}
