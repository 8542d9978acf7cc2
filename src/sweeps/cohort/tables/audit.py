"""Select and validate the columns that are table features.

The audit reads labels only to report problems and notices: labels never change a model's input.
"""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np
from scipy.special import bdtrc

from sweeps.cohort.settings import DataSettings
from sweeps.cohort.tables.association import LEAKAGE_STRENGTH, MIN_CLASS_SIZE, STRONG_STRENGTH, measure_association
from sweeps.cohort.tables.columns import Column, Kind
from sweeps.cohort.tables.labels import Labelling
from sweeps.cohort.tables.missing_codes import find_missing_codes
from sweeps.cohort.tables.numbers import BOUND_PREFIX, MAX_DISCRETE_VALUES, match_pattern
from sweeps.cohort.tables.reading import UNNAMED, normalise_text
from sweeps.cohort.tables.records import Records
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import format_count, format_list, format_override, suggest_nearest
from sweeps.sets import Ints

_MAX_LISTED_COLUMNS = 8


def match_column_patterns(
    patterns: Sequence[str], names: dict[str, str], setting: str, diagnostics: Diagnostics
) -> set[str]:
    """Return the normalised `names` that match `patterns`. An exact name matches literally, even with brackets."""
    selected_keys: set[str] = set()
    if len(patterns) > 1 and (joined_name := normalise_text(", ".join(patterns))) in names:
        return {joined_name}
    for raw_pattern in patterns:
        pattern = normalise_text(raw_pattern)
        matches = {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            diagnostics.problems.append(
                f'{setting}: no column matches "{raw_pattern}". {suggest_nearest(raw_pattern, names.values())}'
            )
        selected_keys |= matches
    return selected_keys


def select_keys(records: Records, data: DataSettings, diagnostics: Diagnostics) -> set[str]:
    """Return the keys of the columns that `data.columns` and `data.exclude` leave."""
    included = (
        match_column_patterns(data.columns, records.names, "data.columns", diagnostics)
        if data.columns
        else set(records.names)
    )
    return included - match_column_patterns(data.exclude, records.names, "data.exclude", diagnostics)


def choose_columns(
    records: Records,
    data: DataSettings,
    reserved_keys: Collection[str],
    labelling: Labelling | None,
    diagnostics: Diagnostics,
) -> list[Column]:
    """Return the feature columns in name order, without `reserved_keys`, which have other roles such as the label."""
    selected_keys = select_keys(records, data, diagnostics)
    allowed_keys = match_column_patterns(data.allow, records.names, "data.allow", diagnostics)
    explicit_keys = allowed_keys | {normalise_text(name) for name in data.columns}
    columns = [records.get_column(key) for key in sorted(selected_keys) if key not in reserved_keys]
    feature_columns = []
    for column in columns:
        is_feature_kind = column.kind in (Kind.NUMBER, Kind.CATEGORY) and not column.name.startswith(UNNAMED)
        if is_feature_kind or (column.key in explicit_keys and column.kind not in (Kind.IMAGE, Kind.EMPTY)):
            feature_columns.append(column)
        elif column.kind not in (Kind.IMAGE, Kind.EMPTY):
            association = measure_association(column, *labelling) if labelling and column.kind is Kind.DATE else None
            is_confounded = association and association.is_confounding
            reason = "nameless" if column.name.startswith(UNNAMED) else str(column.kind)
            if is_confounded:
                reason += f", and confounded with the label: {association} alone"
            can_allow = column.kind is Kind.DATE and not is_confounded  # an ID or a note may encode the label
            advice = " To use it, name it in data.allow." if can_allow else ""
            diagnostics.notices.append(f'Column "{column.name}" is not used ({reason}).{advice}')
    if empty := [column.name for column in columns if column.kind is Kind.EMPTY]:
        diagnostics.notices.append(f"Not used, as they are empty: {format_list(empty)}.")
    if constant := {
        column for column in feature_columns if len(column.texts) and (column.values == column.values[0]).all()
    }:
        diagnostics.notices.append(
            f"Not used, as they are constant: {format_list(c.name for c in feature_columns if c in constant)}."
        )
        feature_columns = [column for column in feature_columns if column not in constant]
    if not feature_columns:
        diagnostics.problems.append(f"{records.file}: no columns are left to be features=table.")
    _check_shared_columns(records, feature_columns, data, diagnostics)
    check_cells(records, feature_columns, data, diagnostics)
    if labelling:
        _check_label_leakage(feature_columns, allowed_keys, labelling, data, diagnostics)
        _check_missing_values(feature_columns, labelling.target.get_class_indices(labelling.labels), diagnostics)
    return feature_columns


def _check_shared_columns(
    records: Records, columns: Sequence[Column], data: DataSettings, diagnostics: Diagnostics
) -> None:
    conflicts = {
        column.name: messages for column in columns if (messages := list(records.list_disagreements(column.key)))
    }
    if conflicts:
        lines = [messages[0] for messages in conflicts.values()][:_MAX_LISTED_COLUMNS]
        advice = (
            f"Correct the tables, or leave that out with {format_override('data.exclude', *data.exclude, *conflicts)}"
        )
        diagnostics.problems.append("\n".join([*lines, advice]))


def check_cells(records: Records, columns: Sequence[Column], data: DataSettings, diagnostics: Diagnostics) -> None:
    """Report ambiguous decimals, non-numeric cells, bounds, sentinels and outliers in the numeric `columns`."""
    cell_notices = []
    columns_by_sentinel: dict[str, list[str]] = {}
    outliers = []
    for column in columns:
        if not column.numeric:
            continue
        if column.ambiguous:
            diagnostics.problems.append(describe_ambiguous_decimal(records, column))
        if len(rows := np.flatnonzero(column.non_numeric_mask)):
            cells = (
                f'"{column.get_cell_text(row)}" ({row_id})'
                for row, row_id in zip(rows, records.format_row_ids(rows), strict=True)
            )
            cell_notices.append(
                f'Column "{column.name}" is numeric, so these count as missing: {format_list(cells, 5)}.'
            )
        if match_pattern(column.texts.filter(np.isfinite(column.numbers)), BOUND_PREFIX).any():
            cell_notices.append(f'In column "{column.name}", bounds such as <5 count as their number.')
        sentinels = find_missing_codes(column.numbers)
        for code in sentinels:
            columns_by_sentinel.setdefault(code, []).append(column.name)
        if len(outlier_rows := _find_outliers(column, sentinels)):
            cells = (
                f"{column.numbers[column.codes[row]]:g} for {row_id}"
                for row, row_id in zip(outlier_rows, records.format_row_ids(outlier_rows), strict=True)
            )
            outliers.append(f'"{column.name}" ({format_list(cells, 4)})')
    if outliers:
        diagnostics.notices.append(
            f"Far from their column's other values: {format_list(outliers, _MAX_LISTED_COLUMNS)}. Check these outliers."
        )
    diagnostics.notices += cell_notices[: 3 * _MAX_LISTED_COLUMNS]
    if cell_notices[3 * _MAX_LISTED_COLUMNS :]:
        diagnostics.notices.append(
            f"The same goes for cells in {format_count(len(cell_notices) - 3 * _MAX_LISTED_COLUMNS, 'more column')}."
        )
    for code, names in columns_by_sentinel.items():
        diagnostics.notices.append(
            f"{code} lies far outside the other values of {format_list(names, 5)}. "
            f"If it is a missing-value code, add {format_override('data.missing', *data.missing, code)}"
        )


def describe_ambiguous_decimal(records: Records, column: Column) -> str:
    return (
        f'{records.file}: the comma in "{column.ambiguous}" (column "{column.name}") could mark decimals or '
        "thousands. Add data.decimal=comma if it marks decimals, else data.decimal=point"
    )


def _find_outliers(column: Column, sentinels: Sequence[str]) -> Ints:
    """Return the few rows whose values lie about ten standard deviations of the others from the median."""
    values = column.values
    values[np.isin(values, [float(code) for code in sentinels])] = np.nan
    sample = values[:: -(-len(values) // 2000)]
    if len(sample := sample[~np.isnan(sample)]) < 2 * MIN_CLASS_SIZE or len(column.texts) <= MAX_DISCRETE_VALUES:
        return np.empty(0, np.int64)
    low, median, high = np.quantile(sample, [0.1, 0.5, 0.9])
    return np.flatnonzero((np.abs(values - median) > 4 * (high - low)) & (high > low))


def _check_missing_values(columns: Sequence[Column], labels: Ints, diagnostics: Diagnostics) -> None:
    """Add a notice for the `columns` whose missing values are significantly concentrated in one class."""
    fractions, imbalanced_columns = np.bincount(labels) / len(labels), []
    for column in columns:
        counts = np.bincount(labels[(column.codes < 0) | column.non_numeric_mask], minlength=2)
        total, max_count = int(counts.sum()), int(counts.max())
        if (
            total >= MIN_CLASS_SIZE
            and max_count >= 0.9 * total
            and bdtrc(max_count - 1, total, fractions[counts.argmax()]) < 1e-3
        ):
            imbalanced_columns.append(f'"{column.name}" ({max_count:,} of {total:,})')
    if imbalanced_columns:
        diagnostics.notices.append(
            f"Missing values lie almost all in one class in {format_list(imbalanced_columns, _MAX_LISTED_COLUMNS)}, "
            "so a model may learn how the data was collected."
        )


def _check_label_leakage(
    columns: Sequence[Column],
    allowed_keys: Collection[str],
    labelling: Labelling,
    data: DataSettings,
    diagnostics: Diagnostics,
) -> None:
    associations = sorted(
        ((measure_association(c, *labelling), c) for c in columns), key=lambda pair: -pair[0].strength
    )
    leaks = {c: found for found, c in associations if found.strength >= LEAKAGE_STRENGTH and c.key not in allowed_keys}
    if leaks:
        lines = [
            f'Column "{c.name}" gives the label away {found.mechanism} ({found} alone).' for c, found in leaks.items()
        ]
        names = [column.name for column in leaks]
        overflow_lines = (
            [f"So do {format_count(len(lines) - _MAX_LISTED_COLUMNS, 'more column')}."]
            if lines[_MAX_LISTED_COLUMNS:]
            else []
        )
        override = format_override("data.exclude", *data.exclude, *names)
        advice = (
            f"Leave {'it' if len(names) == 1 else 'them'} out with {override}\n"
            "A fair predictor, known before the label, can be named in data.allow instead."
        )
        diagnostics.problems.append("\n".join([*lines[:_MAX_LISTED_COLUMNS], *overflow_lines, advice]))
    strong_associations = [
        f'"{column.name}" {found.mechanism} ({found})'
        for found, column in associations
        if found.strength >= STRONG_STRENGTH and column not in leaks
    ]
    if strong_associations:
        diagnostics.notices.append(
            f"Strongly linked to the label, each alone: {format_list(strong_associations, _MAX_LISTED_COLUMNS)}. "
            "Put any that follows from the label in data.exclude."
        )
