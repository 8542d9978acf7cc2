"""Read the label column: as two classes, several, or a number."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from sweeps.cohort.settings import DataSettings
from sweeps.cohort.tables.columns import Column
from sweeps.cohort.tables.missing_codes import find_sentinels
from sweeps.cohort.tables.numbers import BOUND_PREFIX, match_pattern
from sweeps.cohort.tables.records import Records
from sweeps.core.errors import InputError, format_count, format_list, format_override, suggest_nearest
from sweeps.core.targets import Labels, Target, create_target
from sweeps.sets import Flags, Floats

_MAX_CLASS_LIKE_VALUES = 10  # a numeric label with more distinct values is a number to predict
_MAX_SUGGESTED_CLASSES = 8


class Labelling(NamedTuple):
    """`labels` are class indices, with -1 for a row in no class, or numbers."""

    labels: Labels
    target: Target

    @property
    def is_unassigned(self) -> Flags:
        return self.target.get_class_indices(self.labels) < 0


def read_labels(records: Records, column: Column, included: Flags, data: DataSettings) -> Labelling:
    """Return the labels of all rows. Only the `included` ones are checked."""
    if _is_regression(column, included, data):
        labels = read_numbers(records, column, included, data)
        if len(np.unique(labels[included])) < 2:
            raise InputError(f"{_summarise_values(records.file, column, included)}\nA constant cannot be predicted.")
        return Labelling(labels, create_target((), column.name))
    class_rows = (_match_listed_classes if data.classes else _assign_classes)(records.file, column, included, data)
    labels = np.select(class_rows, range(len(class_rows)), -1).astype(np.int64)
    names = tuple(_format_class_name(column, rows & included) for rows in class_rows)
    return Labelling(labels, create_target(names, column.name))


def read_numbers(records: Records, column: Column, included: Flags, data: DataSettings) -> Floats:
    """Return the numbers in the label `column`, NaN where missing. Refuse other content among the `included` rows."""
    numbers = np.append(column.numbers, np.nan)[column.codes]
    is_qualified = np.append(match_pattern(column.texts, rf"{BOUND_PREFIX}|\pL$"), False)[column.codes]  # >90, 12 years
    if len(rows := np.flatnonzero(included & (column.codes >= 0) & (np.isnan(numbers) | is_qualified))):
        cells = (
            f'"{column.get_cell_text(row)}" ({name})'
            for row, name in zip(rows, records.format_row_ids(rows), strict=True)
        )
        values = count_values(column, np.isin(np.arange(len(numbers)), rows))
        advice = (
            ""
            if len(values) > _MAX_CLASS_LIKE_VALUES
            else f", or set those rows aside with {format_override('data.missing', *data.missing, *values)}"
        )
        raise InputError(
            f'{records.file}: the label "{column.name}" is not a plain number in {format_list(cells, 5)}. '
            f"Correct the table{advice}"
        )
    if column.ambiguous:
        raise InputError(
            f'{records.file}: the comma in the label "{column.ambiguous}" needs data.decimal=comma or point.'
        )
    if codes := find_sentinels(np.unique(numbers[included])):
        raise InputError(
            f'{records.file}: the label "{column.name}" holds {format_list(codes)}, far from its other values, '
            f"which looks "
            f"like a code for a missing value. To set those rows aside, add "
            f"{format_override('data.missing', *data.missing, *codes)}"
        )
    return numbers


def match_class(column: Column, text: str) -> Flags:
    """Return a mask of the rows in the class `text` of `data.classes`: one value, or several joined by `|`."""
    whole_matches = column.match_value(text)
    return whole_matches if whole_matches.any() else np.any([column.match_value(v) for v in text.split("|")], axis=0)


def _is_regression(column: Column, included: Flags, data: DataSettings) -> bool:
    if data.task or data.classes or data.positive or data.negative:
        return data.task == "regression"
    texts = count_values(column, included)
    return sum(bool(re.match(r"[<>≤≥~= ]*[-+−]?[.,]?\d", text)) for text in texts) > _MAX_CLASS_LIKE_VALUES


def _summarise_values(file_name: str, column: Column, included: Flags) -> str:
    value_counts = count_values(column, included)
    formatted_counts = format_list((f"{value} ({count:,})" for value, count in value_counts.items()), 20)
    return (
        f'{file_name}: column "{column.name}" has {format_count(len(value_counts), "value")}: '
        f"{formatted_counts or 'all cells are empty'}."
    )


def _match_listed_classes(file_name: str, column: Column, included: Flags, data: DataSettings) -> list[Flags]:
    summary, class_rows = _summarise_values(file_name, column, included), [match_class(column, c) for c in data.classes]
    problems = [
        f'data.classes: "{value}" is not one of them. {suggest_nearest(value, count_values(column, included))}'
        for text in data.classes
        for value in ([] if column.match_value(text).any() else text.split("|"))
        if not column.match_value(value).any()
    ]
    if (is_shared := np.sum(class_rows, axis=0) > 1).any():
        problems.append(f"data.classes: {format_list(count_values(column, is_shared))} is in two classes.")
    if empty := [
        text for text, rows in zip(data.classes, class_rows, strict=True) if rows.any() and not rows[included].any()
    ]:
        problems.append(f"data.classes: no subjects are left in {format_list(empty)}.")
    if problems:
        raise InputError("\n".join([summary, *problems]))
    return class_rows


def get_label_column(records: Records, data: DataSettings) -> Column:
    if data.label:
        return records.get_column(data.label, "data.label")
    names = list(records.names.values())
    candidate_names = [name for name in names if re.search("diagnos|^dx|group|class|label", name, re.IGNORECASE)]
    example = format_override("data.label", (candidate_names or names)[0])
    raise InputError(
        f"{records.file}: say which column holds the label, e.g. {example}\nIts columns are: {format_list(names, 40)}."
    )


def count_values(column: Column, rows: Flags) -> dict[str, int]:
    """Return the count of each value in `rows`, keyed by its first spelling, most frequent first."""
    indices = np.flatnonzero(rows)
    _, first_positions, counts = np.unique(column.codes[indices], return_index=True, return_counts=True)
    pairs = [
        (column.get_cell_text(indices[position]), int(count))
        for position, count in zip(first_positions, counts, strict=True)
    ]
    return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))


def _format_class_name(column: Column, rows: Flags) -> str:
    """Return a class name that joins the values in `rows`, most frequent first."""
    values = list(count_values(column, rows))
    return " + ".join(values if len(values) <= 4 else [*values[:3], f"{len(values) - 3} more"])


def _assign_classes(file_name: str, column: Column, included: Flags, data: DataSettings) -> list[Flags]:
    """Return the masks of the negative and the positive class."""
    value_counts, summary = count_values(column, included), _summarise_values(file_name, column, included)
    problems = []

    def match_class_rows(key: str, class_values: Sequence[str]) -> Flags:
        for joined_value in (", ".join(class_values), ",".join(class_values)):  # one value with a comma
            if len(class_values) > 1 and column.match_value(joined_value).any():
                return column.match_value(joined_value)
        rows = np.zeros(len(included), bool)
        for value in class_values:
            rows |= (matches := column.match_value(value))
            if not matches.any():
                problems.append(
                    f'{summary}\n{key}: "{value}" is not one of them. {suggest_nearest(value, value_counts)}'
                )
        return rows

    positive, negative = (
        match_class_rows("data.positive", data.positive),
        match_class_rows("data.negative", data.negative),
    )
    if problems:
        raise InputError(*problems)
    if (positive & negative).any():
        raise InputError(
            f"{format_list(count_values(column, positive & negative))} is in both data.positive and data.negative."
        )
    non_positive_counts = count_values(column, included & ~positive)
    if len(value_counts) > 1 and (not data.positive or (not data.negative and len(non_positive_counts) > 1)):
        example = _suggest_class_overrides(value_counts, non_positive_counts, data)
        lines = [summary, f"Say which are cases and which are not, e.g. {example}"]
        if 2 < len(value_counts) <= _MAX_SUGGESTED_CLASSES:
            missing_codes = find_sentinels(np.sort(column.numbers)) if column.numeric else ()
            classes = format_override("data.classes", *(value for value in value_counts if value not in missing_codes))
            lines.append(f"To tell them all apart, the reference first: {classes}")
        if column.numeric and len(value_counts) > 2:
            lines.append("To predict it as a number: data.task=regression")
        raise InputError("\n".join(lines))
    negative = negative if data.negative else included & ~positive
    if not (positive & included).any() or not (negative & included).any():
        cause = (
            "That leaves one of the two classes with no subjects" if data.positive else "A constant cannot be predicted"
        )
        raise InputError(f"{summary}\n{cause}.")
    return [negative, positive]


def _suggest_class_overrides(
    value_counts: dict[str, int], non_positive_counts: dict[str, int], data: DataSettings
) -> str:
    """Return `data.positive` and `data.negative` overrides that assign each rare value by name similarity."""

    control_values = [
        v for v in value_counts if re.match(r"(control|healthy|hc|ctrl|other|normal|no|false|0)", v, re.IGNORECASE)
    ]
    negative = list(data.negative) or [
        next((v for v in control_values if v in non_positive_counts), next(iter(non_positive_counts)))
    ]
    positive = list(data.positive) or [next(v for v in value_counts if v.lower() not in map(str.lower, negative))]
    class_by_value = {value.lower(): class_values for class_values in (positive, negative) for value in class_values}
    for value in non_positive_counts:
        if value.lower() not in class_by_value and (
            close_matches := get_close_matches(value.lower(), class_by_value, 1, 0.7)
        ):
            class_by_value[close_matches[0]].append(value)
    return f"{format_override('data.positive', *positive)} {format_override('data.negative', *negative)}"
