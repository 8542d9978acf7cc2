"""A bundle's contents: the fitted pipeline, and the descriptions of its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sweeps.bundle.calibration import Calibration
from sweeps.bundle.fingerprints import Fingerprints
from sweeps.core.files import compute_digest
from sweeps.core.stable_names import stored_as
from sweeps.core.targets import Target, create_target
from sweeps.models import FittedPipeline
from sweeps.sets import TABLE, Flags, Floats, ImageSource, Ints, Relevance, TableSource

_MAX_SAMPLED_VOXELS = 20_000
_OUTLIER_FACTOR = 1.5  # multiplies the training z-scores: the 98th percentile RMS, and each column's maximum
_MIN_CELL_LIMIT = 5.0  # in standard deviations


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """The training subjects' distribution in a subset of a feature's columns, for outlier detection."""

    columns: Ints
    mean: Floats
    spread: Floats
    limit: float  # outlier threshold for a subject's root mean square z-score
    cell_limits: Floats  # outlier threshold for each column's |z|

    @classmethod
    def compute(cls, source: ImageSource | TableSource, rows: Ints) -> Self:
        columns: Ints
        if isinstance(source, ImageSource):
            summed_intensity = sum(np.abs(source.read(row)[0]) for row in rows[:50, None])
            brain_voxels = np.flatnonzero(summed_intensity > 0.1 * np.max(summed_intensity))
            columns = brain_voxels[:: -(-len(brain_voxels) // _MAX_SAMPLED_VOXELS)]
        else:
            columns = np.array([index for index, levels in enumerate(source.levels) if levels is None], np.int64)
        values = np.ma.masked_invalid(source.read(rows[:: -(-len(rows) // 5000)], columns))
        mean, spread = values.mean(axis=0).filled(0), values.std(axis=0).filled(0)
        z = np.abs(np.ma.filled(values - mean, 0)) / (spread := np.where(spread > 0, spread, np.inf))
        distances = np.sqrt((z**2).sum(axis=1) / values.count(axis=1).clip(1))
        limit = _OUTLIER_FACTOR * max(1.0, float(np.quantile(distances, 0.98)))
        return cls(
            columns, mean, spread, limit, np.maximum(_MIN_CELL_LIMIT, _OUTLIER_FACTOR * z.max(axis=0, initial=0))
        )

    def find_outliers(self, values: Floats) -> tuple[Flags, Flags]:
        """Return outlier masks by subject and by cell for `values`, of shape (subjects, `columns`)."""
        z = np.nan_to_num(np.abs(values - self.mean) / self.spread)
        distances = np.sqrt((z**2).sum(axis=1) / np.isfinite(values).sum(axis=1).clip(1))
        return distances > self.limit, z > self.cell_limits


@dataclass(frozen=True, eq=False)
class MapInput:
    grid: dict[str, Any]  # of the input files, before any smoothing or coarsening
    mask: Ints | None
    statistics: FeatureStatistics = field(metadata=stored_as("usual"))
    mean: Floats | None = None
    relevance: Relevance | None = None


@dataclass(frozen=True, eq=False)
class ColumnsInput:
    """The columns of an input table. A numeric column's entry in `levels` is None."""

    names: tuple[str, ...]
    levels: tuple[tuple[str, ...] | None, ...]


def format_cell(levels: Sequence[str] | None, value: float) -> str:
    if np.isnan(value):
        return "missing"
    return (*levels, "unseen")[int(value)] if levels else f"{value:g}"


def compute_record_keys(values: Floats) -> list[str]:
    """Return a digest of each row of `values`."""
    return [compute_digest(row) for row in np.where(np.isnan(values), np.inf, values + 0).astype(np.float32)]


@dataclass(frozen=True, eq=False)
class BundleContents:
    """A fitted pipeline and its metadata.

    `about` is JSON data: classes, settings, performance, and how the training data was read. `tables` may hold `TABLE`,
    `SITE` and `CONFOUNDS`. `training_keys` has a digest of each training subject's content, `fingerprints` recognise
    edited subjects, and `reference_key` identifies their record in the store that the bundle was exported from.
    """

    about: dict[str, Any]
    pipeline: FittedPipeline
    maps: dict[str, MapInput]
    tables: dict[str, ColumnsInput]
    record_statistics: FeatureStatistics | None = field(metadata=stored_as("usual_record"))
    calibration: Calibration
    training_keys: list[str] = field(metadata=stored_as("known"))
    fingerprints: dict[str, Fingerprints] = field(default_factory=dict)
    reference_key: str = ""

    @property
    def target(self) -> Target:
        return create_target(tuple(self.about["classes"]), self.about["data"]["label"])

    @property
    def columns(self) -> list[str]:
        """The names of the columns that a table of new subjects must have."""
        return list(dict.fromkeys(name for table in self.tables.values() for name in table.names))

    @property
    def features(self) -> list[str]:
        return [*self.maps, *([TABLE] if TABLE in self.tables else [])]
