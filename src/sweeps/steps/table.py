"""Encodes table columns: imputes missing values, encodes categories, standardises, and filters by correlation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from sweeps.core.settings import settings
from sweeps.sets import ALL, TABLE, Columns, Floats, Ints, Relevance, Source, Subjects, TableSource, TrainingSet
from sweeps.steps import StepCost

MAX_CATEGORIES = 100  # per column; rarer ones, and those seen once, share the code for "other"
_INDICATOR_STD = 0.5  # of a balanced binary column; scaling by a rare category's SD would inflate it
_BLOCK_COLUMNS = 512
_CLIPPING_LIMIT = 4.05  # standard deviations, which is three interquartile ranges (Holzmüller et al. 2024)
_NORMAL_RANGES = {0.25: 1.349, 0.1: 2.563, 0.0: 2.0}  # from a quantile to its mirror image, in standard deviations


@dataclass(frozen=True, eq=False)
class SmoothClipping:
    """Maps the table's `columns` to z / √(1 + (z / limit)²), where z = (value − median) / scale."""

    columns: Ints
    medians: Floats
    scales: Floats

    def apply(self, values: Floats) -> None:
        z = ((values[:, self.columns] - self.medians) / self.scales).clip(-1e6, 1e6)
        values[:, self.columns] = z / np.sqrt(1 + np.square(z / _CLIPPING_LIMIT))


@dataclass(frozen=True, eq=False)
class FittedTable:
    """Output j is made from table column `columns[j]`: its value, or whether that is the category `levels[j]`.

    `fill` has an entry for each table column. A label-encoded one is replaced by its index in `seen`.
    """

    fill: Floats
    seen: dict[int, Floats]
    columns: Ints
    levels: Floats
    centre: Floats
    scale: Floats
    clipping: SmoothClipping | None = None

    stores_training_data = False

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {TABLE: self.fill}

    def transform(self, subjects: Subjects) -> Subjects:
        return subjects.with_features({TABLE: EncodedSource(subjects.features[TABLE], self)})

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        """Map `relevance` to table columns. A categorical column has no sign, so it gets its indicators' norm."""
        values = relevance[TABLE].to_dense(len(self.columns))
        unordered = ~np.isnan(self.levels) | np.isin(self.columns, list(self.seen))
        signed = np.bincount(self.columns, values * ~unordered, len(self.fill))
        norms = np.sqrt(np.bincount(self.columns, values**2 * unordered, len(self.fill)))
        return {**relevance, TABLE: Relevance(signed + norms)}

    def encode(self, values: Floats) -> Floats:
        values = np.where(np.isnan(values), self.fill, values)
        if self.clipping:
            self.clipping.apply(values)
        for column, seen in self.seen.items():
            codes = np.where(np.isin(values[:, column], seen), values[:, column], self.fill[column])
            values[:, column] = np.searchsorted(seen, codes)
        values = values.take(self.columns, axis=1)
        indicators = np.flatnonzero(~np.isnan(self.levels))
        values[:, indicators] = values[:, indicators] == self.levels[indicators]
        values -= self.centre
        values /= self.scale
        return values

    def select_outputs(self, outputs: Ints) -> "FittedTable":
        selected_fields = {name: getattr(self, name)[outputs] for name in ("columns", "levels", "centre", "scale")}
        return replace(self, **selected_fields)


@dataclass(frozen=True, eq=False)
class EncodedSource:
    source: Source
    table: FittedTable

    @property
    def width(self) -> int:
        return len(self.table.columns)

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        return self.table.encode(self.source.read(rows))[:, columns]


@settings
class TableEncoding:
    impute: Literal["median", "most_frequent"] = "median"
    encoding: Literal["onehot", "label"] = "onehot"
    max_correlation: Annotated[float, Field(gt=0, le=1)] | None = None

    scaling: ClassVar[str] = "standard"

    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        return StepCost(widths)

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedTable]:
        for training in sets:
            source = training.subjects.features[TABLE]
            assert isinstance(source, TableSource)
            yield self.fit_table(source, training.subjects.rows)

    def fit_table(self, source: TableSource, rows: Ints) -> FittedTable:
        values, categorical = source.read(rows), [levels is not None for levels in source.levels]
        sorted_values = np.sort(values.T)  # NaN sorts last
        valid_counts, column_indices = len(values) - np.isnan(values).sum(axis=0), np.arange(len(sorted_values))
        fill = np.nan_to_num(
            (sorted_values[column_indices, (valid_counts - 1) // 2] + sorted_values[column_indices, valid_counts // 2])
            / 2
        )
        seen: dict[int, Floats] = {}
        outputs: list[tuple[int, float]] = []
        for column, is_category in enumerate(categorical):
            if valid_counts[column] and (is_category or self.impute == "most_frequent"):
                distinct, counts = np.unique(sorted_values[column, : valid_counts[column]], return_counts=True)
                fill[column] = distinct[counts.argmax()]
                if is_category and self.encoding == "label":
                    seen[column] = distinct
                elif is_category:
                    most_frequent = np.argsort(-counts, kind="stable")[: 1 if len(distinct) == 2 else MAX_CATEGORIES]
                    outputs += [(column, distinct[index]) for index in most_frequent if counts[index] > 1]
                    continue
            outputs.append((column, np.nan))
        columns, levels = np.array(outputs or [(0, -1)], np.float32).T
        unscaled = FittedTable(
            fill, seen, columns.astype(np.int32), levels, np.zeros_like(levels), np.ones_like(levels)
        )
        unscaled = replace(
            unscaled, clipping=self._fit_clipping(sorted_values, valid_counts, np.flatnonzero(~np.array(categorical)))
        )
        encoded = unscaled.encode(values)
        varies = np.ptp(encoded, axis=0) > 0
        centre = encoded.mean(axis=0, dtype=np.float64).astype(np.float32)
        encoded -= centre
        std = np.sqrt(np.einsum("ij,ij->j", encoded, encoded, dtype=np.float64) / len(values)).astype(np.float32)
        scale = np.where(varies, np.where(np.isnan(levels), std, _INDICATOR_STD), np.inf)
        if unscaled.clipping:
            scale[varies & np.isin(columns, unscaled.clipping.columns)] = 1
        selected = np.flatnonzero(varies)
        if self.max_correlation is not None:
            selected = selected[_select_uncorrelated(encoded[:, selected] / std[selected], self.max_correlation)]
        # With nothing left, a single output that is always 0 keeps models working.
        return replace(unscaled, centre=centre, scale=scale).select_outputs(
            selected if len(selected) else np.zeros(1, np.int64)
        )

    def _fit_clipping(self, sorted_values: Floats, valid_counts: Ints, numeric_columns: Ints) -> SmoothClipping | None:
        """Return the clipping, if any, given each column's `sorted_values` and its count of non-missing values."""
        return None


@settings
class RobustTableEncoding(TableEncoding):
    """Scales numbers by their median and quartiles and clips them smoothly, to limit the effect of outliers."""

    scaling: ClassVar[str] = "robust"

    def _fit_clipping(self, sorted_values: Floats, valid_counts: Ints, numeric_columns: Ints) -> SmoothClipping:
        last = (valid_counts[numeric_columns] - 1).clip(0)

        def get_quantile(fraction: float) -> Floats:
            below, above = (sorted_values[numeric_columns, r(fraction * last).astype(int)] for r in (np.floor, np.ceil))
            return np.nan_to_num(below + (above - below) * (fraction * last % 1))

        ranges = [(get_quantile(1 - q) - get_quantile(q)) / width for q, width in _NORMAL_RANGES.items()]
        # A rare value has no quantile range, and a yes/no column is scaled as a category is.
        two_valued = (np.diff(sorted_values[numeric_columns]) > 0).sum(axis=1) == 1
        scales = np.where(two_valued, ranges[-1], np.select([spread > 0 for spread in ranges], ranges, 1))
        return SmoothClipping(numeric_columns, get_quantile(0.5).astype(np.float32), scales.astype(np.float32))


ENCODINGS_BY_SCALING = {encoding.scaling: encoding for encoding in (RobustTableEncoding, TableEncoding)}


def _select_uncorrelated(standardised: Floats, limit: float) -> Ints:
    """Return the columns, selected in order, whose correlation with all earlier selected ones is within ±`limit`."""
    threshold = min(limit, 1 - 1e-5) * len(standardised)
    selected: list[int] = []
    for start in range(0, standardised.shape[1], _BLOCK_COLUMNS):
        block = standardised[:, start : start + _BLOCK_COLUMNS]
        excluded = np.abs(standardised[:, selected].T @ block).max(axis=0, initial=0) > threshold
        for index, correlated in enumerate(np.abs(block.T @ block) > threshold):
            if not excluded[index]:
                selected.append(start + index)
                excluded |= correlated
    return np.array(selected, np.int64)
