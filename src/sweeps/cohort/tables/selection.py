"""Select the cohort's subjects."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sweeps.cohort.settings import DataSettings
from sweeps.cohort.tables.identity import Identifiers
from sweeps.cohort.tables.labels import Labelling, count_values, get_label_column, read_labels
from sweeps.cohort.tables.numbers import parse_number
from sweeps.cohort.tables.reading import normalise_text
from sweeps.cohort.tables.records import Records
from sweeps.cohort.tables.redcap import is_event_filter
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_list, format_override, suggest_nearest
from sweeps.sets import Flags, Floats, Ints

_ORDER_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISON = re.compile(r"(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.+)")


@dataclass(frozen=True, eq=False)
class Selection:
    """The selected `rows` of the records, in ID order. Without `labelling`, a diagnostic problem gives the cause."""

    rows: Ints
    labelling: Labelling | None
    set_aside: dict[str, int]


def format_drop_advice(data: DataSettings, ids: Sequence[str]) -> str:
    return f"To go on without {'it' if len(ids) == 1 else 'them'}, add {format_override('data.drop', *data.drop, *ids)}"


def select_subjects(
    records: Records, data: DataSettings, diagnostics: Diagnostics, *, labelled: bool = True
) -> Selection:
    """Filter `records` by `data.drop` and `data.where`, and read the labels if `labelled`."""
    included = np.ones(len(records), bool)
    set_aside: dict[str, int] = {}

    def exclude_rows(rows: Flags, reason: str) -> None:
        if len(excluded_rows := np.flatnonzero(rows & included)):
            set_aside[reason] = len(excluded_rows)
            examples = format_list(records.format_row_ids(excluded_rows), 5)
            diagnostics.notices.append(f"Set aside, {reason}: {len(excluded_rows):,} ({examples}).")
            included[excluded_rows] = False

    exclude_rows(_match_dropped_ids(records, data.drop, diagnostics), "named in data.drop")
    for comparison in (text for text in data.where if not is_event_filter(text)):
        with diagnostics.collect_problems():
            by_id = records.id_key and normalise_text(comparison).startswith(records.id_key)  # reasons go into reports
            exclude_rows(
                ~_evaluate_comparison(records, comparison), "by ID in data.where" if by_id else f"failing {comparison}"
            )
    labelling = None
    with diagnostics.collect_problems():
        if labelled:
            column = get_label_column(records, data)
            in_first_table = records.parts[0].rows >= 0
            exclude_rows((column.codes < 0) & in_first_table, f'with no "{column.name}"')
            labelling = read_labels(records, column, included & in_first_table, data)
            exclude_rows(
                labelling.is_unassigned & in_first_table,
                "in neither class" if len(labelling.target.classes) == 2 else "in no class",
            )
    for part in records.parts:
        if len(absent_rows := np.flatnonzero(included & (part.rows < 0))):
            ids = [records.ids[row] for row in absent_rows if records.ids[row]]
            diagnostics.problems.append(
                f"{part.table.path.name} has no row for {format_list(ids)}. {format_drop_advice(data, ids)}"
            )
            included[absent_rows] = False
    rows: Ints = np.flatnonzero(included)
    if records.id_key:
        if lines_without_id := [records.parts[0].table.lines[row] for row in rows if not records.ids[row]]:
            diagnostics.problems.append(
                f"{records.file}: there is no ID in row {format_list(lines_without_id)}. Fill it in."
            )
        rows = _sort_rows_by_id(records, [row for row in rows if records.ids[row]])
    if not len(rows):
        diagnostics.problems.append(f"{records.file}: no subjects are left. Check data.where and data.drop.")
    return Selection(rows, labelling and Labelling(labelling.labels[rows], labelling.target), set_aside)


def _sort_rows_by_id(records: Records, rows: list[int]) -> Ints:
    """Sort `rows` by ID, with ties broken by content, so that the result is independent of the file's row order."""
    keys = {row: [records.ids[row].lower()] for row in rows}
    if len({key[0] for key in keys.values()}) < len(rows):
        for name in sorted(records.names):
            column = records.get_column(name)
            values = np.nan_to_num(column.values, nan=np.inf)
            for row in rows:
                keys[row].append(values[row])
    return np.array(sorted(rows, key=keys.__getitem__), np.int64)


def _match_dropped_ids(records: Records, requested_ids: Sequence[str], diagnostics: Diagnostics) -> Flags:
    identifiers = Identifiers(records.ids if requested_ids else [])
    matches = {text: identifiers.find(text) for text in requested_ids}
    for text, ids in matches.items():
        if len(ids) != 1:
            hint = f"It could be {format_list(ids)}." if ids else suggest_nearest(text, records.ids[:5000])
            diagnostics.problems.append(f'data.drop: "{text}" is not an ID in {records.file}. {hint}')
    dropped_ids = {ids[0] for ids in matches.values() if len(ids) == 1}
    return np.array([identifier in dropped_ids for identifier in records.ids])


def _evaluate_comparison(records: Records, comparison: str) -> Flags:
    """Return a mask of the rows that satisfy `comparison`. A missing value fails every comparison."""
    if not (parsed := _COMPARISON.fullmatch(comparison.strip())):
        raise InputError(
            f'data.where: "{comparison}" is not a comparison. Write a column, one of = != < <= > >=, and a value, '
            'e.g. data.where="sex=M,age<=40,site=A|B".'
        )
    name, symbol, value = parsed.groups()
    column = records.get_column(name, "data.where")
    if symbol in _ORDER_OPERATORS:
        if (number := parse_number(value)) is None or np.isnan(column.numbers).all():
            raise InputError(f'data.where: "{comparison}" needs a column of numbers and one number after {symbol}.')
        return _ORDER_OPERATORS[symbol](np.append(column.numbers, np.nan)[column.codes], number)
    matches = np.zeros(len(records), bool)
    for option in value.split("|"):
        option = option.strip(" '\"")
        if not (option_matches := column.match_value(option)).any():
            hint = suggest_nearest(option, count_values(column, column.codes >= 0))
            raise InputError(f'data.where: column "{column.name}" never holds "{option}". {hint}')
        matches |= option_matches
    return ~matches & (column.codes >= 0) if symbol == "!=" else matches


def check_divisor(name: str, values: Floats, records: Records, data: DataSettings) -> None:
    """Raise `InputError` unless the `values` of the column of `data.normalize` are all positive."""
    if len(rows := np.flatnonzero(~(values > 0))):
        advice = "" if len(rows) == len(values) else format_drop_advice(data, [records.ids[row] for row in rows])
        row_ids = format_list(records.format_row_ids(rows))
        raise InputError(f'data.normalize: "{name}" is not a positive number for {row_ids}. {advice}'.strip())
