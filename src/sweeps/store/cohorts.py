"""Stores cohort metadata, so that results can be listed and reported without the original data."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sweeps.core.errors import InputError
from sweeps.core.files import compute_digest, write_text
from sweeps.core.stable_names import build_from_record, convert_to_record, stored_as
from sweeps.core.targets import Target, create_target
from sweeps.sets import TABLE, TableSource
from sweeps.stats.covariates import Covariates
from sweeps.stats.description import compute_correlations
from sweeps.store.version import FORMAT, check_format

if TYPE_CHECKING:
    from sweeps.cohort.load import Cohort


@dataclass(frozen=True, eq=False)
class CohortMetadata:
    """`classes` are the user's words for the labels, or empty for a number. `covariates` are by role."""

    subjects: list[str]
    labels: list[Any]
    group_ids: list[int] = field(metadata=stored_as("units"))
    classes: list[str]
    covariates: dict[str, list[Any]]
    set_aside: dict[str, int]
    simulated: bool
    columns: list[str]  # of the table feature, if it was used
    correlations: dict[str, Any]
    label_name: str = ""

    @property
    def target(self) -> Target:
        return create_target(tuple(self.classes), self.label_name)

    @cached_property
    def encoded_covariates(self) -> Covariates | None:
        return Covariates.create(self.covariates)

    @cached_property
    def identity(self) -> str:
        """A digest of the subjects and their labels, whatever their features and folds."""
        return compute_digest([subject.lower() for subject in self.subjects], self.labels)

    @classmethod
    def from_cohort(cls, cohort: "Cohort") -> "CohortMetadata":
        table = cohort.features.get(TABLE)
        return cls(
            cohort.subjects,
            cohort.labels.tolist(),
            cohort.group_ids.tolist(),
            list(cohort.target.classes),
            {name: column.list_written_values() for name, column in cohort.covariates.items()},
            dict(cohort.set_aside),
            cohort.simulated,
            list(table.names) if isinstance(table, TableSource) else [],
            compute_correlations(table, cohort.labels, cohort.target) if isinstance(table, TableSource) else {},
            cohort.target.name,
        )

    def __str__(self) -> str:
        kind = "simulated subjects" if self.simulated else "subjects"
        return f"{len(self.labels):,} {kind} ({self.target.describe_labels(np.array(self.labels))})"


class CohortStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._cache: dict[str, CohortMetadata] = {}

    def save(self, cohort_metadata: CohortMetadata) -> str:
        content = convert_to_record(cohort_metadata)
        key = compute_digest(content)
        write_text(self.directory / f"{key}.json", json.dumps({"format": FORMAT, **content}))
        self._cache[key] = cohort_metadata
        return key

    def list_keys(self) -> set[str]:
        return {path.stem for path in self.directory.glob("*.json")}

    def load(self, key: str) -> CohortMetadata:
        if key not in self._cache:
            path = self.directory / f"{key}.json"
            try:
                content = json.loads(path.read_bytes())
            except (FileNotFoundError, ValueError):
                raise InputError(
                    f"{path} is damaged or missing. Repeat a `sweeps train` command of its cohort, which writes it "
                    "again and reuses the folds."
                ) from None
            check_format(content.pop("format"), path)
            self._cache[key] = build_from_record(CohortMetadata, content)
        return self._cache[key]
