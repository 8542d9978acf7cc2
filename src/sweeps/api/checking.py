"""Audits a cohort without training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sweeps.api.keywords import flatten_keywords
from sweeps.cohort.load import Roles, audit_cohort
from sweeps.cohort.saved import load_data_settings
from sweeps.cohort.settings import ALL_MAPS, DataSettings
from sweeps.config.configuration import set_nested_value, split_features
from sweeps.core.settings import build_settings
from sweeps.sets.splits import KFold
from sweeps.stats.description import describe_groups
from sweeps.store import Store


class DataCheck(NamedTuple):
    """`participants` describes the classes by age, sex and site. `columns` has each one's type and role."""

    participants: pd.DataFrame
    columns: pd.DataFrame
    notices: list[str]


def check_data(
    data: dict[str, Any] | str | Path,
    features: Sequence[str] | str = ALL_MAPS,
    confounds: Sequence[str] | str = (),
    cv: dict[str, Any] | None = None,
) -> DataCheck:
    """Audit as `sweeps check` does, and raise one `InputError` with every problem that would prevent training."""
    store, values = Store(), dict[str, Any]()
    for key, value in flatten_keywords({"data": data}, store).items():
        set_nested_value(values, key, load_data_settings(Path(value)) if key == "data" else value)
    folds = build_settings(KFold, cv or {}, "cv.")
    roles = Roles(folds.group, (confounds,) if isinstance(confounds, str) else tuple(confounds), folds.infer_groups)
    settings = build_settings(DataSettings, values.get("data", {}), "data.")
    audit = audit_cohort(
        settings, split_features(features if isinstance(features, str) else "+".join(features)), store.cache, roles
    )
    audit.diagnostics.raise_problems()
    assert audit.records
    assert audit.labelling
    covariates = {name: column.list_written_values() for name, column in audit.covariates.items()}
    header, *rows = describe_groups(*audit.labelling, covariates)
    columns = pd.DataFrame(
        {"column": c.name, "type": str(c.kind), "role": audit.roles.get(c.key), "missing_count": (c.codes < 0).sum()}
        for c in map(audit.records.get_column, audit.records.names)
    )
    return DataCheck(pd.DataFrame(rows, columns=header).set_index(header[0]), columns, audit.diagnostics.notices)
