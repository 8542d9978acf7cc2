"""Merge a REDCap export, which has one row per event or repeating instrument, into one row per subject."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sweeps.cohort.settings import DataSettings
from sweeps.cohort.tables.reading import Cells, Table, normalise_text
from sweeps.core.errors import InputError, format_list, format_override, suggest_nearest

_EVENT_KEYS = ("redcap_event_name", "redcap_repeat_instrument", "event name")
_EVENT_FILTER = re.compile(rf"({'|'.join(_EVENT_KEYS)}) ?(!=|==?) ?(.+)")


def is_event_filter(comparison: str) -> bool:
    """Return whether an item of `data.where` selects events, which happens before their rows are merged."""
    return bool(_EVENT_FILTER.fullmatch(normalise_text(comparison)))


def find_event_key(table: Table) -> str | None:
    return next((key for key in _EVENT_KEYS if key in table.cells), None)


def merge_events(table: Table, id_key: str, data: DataSettings) -> Table:
    """Return one row for each value of `id_key`. Raise InputError if a subject's events conflict in a column."""
    if not (event_key := find_event_key(table)):
        return table
    table = _filter_events(table, data.where)
    if event_key in map(normalise_text, data.exclude):
        return table
    subject_codes = table.cells[id_key].dictionary_encode().indices.to_numpy()
    first_rows = np.unique(subject_codes, return_index=True)[1]
    events, merged_cells, conflicts = np.array(table.cells[event_key].to_pylist(), object), {}, {}
    event_codes = table.cells[event_key].dictionary_encode().indices.to_numpy()
    named_keys = {normalise_text(name) for name in (data.label or "", *data.columns, *data.allow)}
    for key, cells in table.cells.items():
        if key in (*_EVENT_KEYS, "redcap_repeat_instance") or (key not in named_keys and _is_form_status(key, cells)):
            continue
        is_filled = pc.binary_length(cells).to_numpy() > 0
        if "___" in key or "(choice=" in key:  # a checkbox is exported as unchecked in events without its form
            is_checked = pc.is_in(cells, pa.array(["1", "Checked"])).to_numpy(zero_copy_only=False)
            is_filled &= np.isin(event_codes, event_codes[is_checked])
        filled_rows, source_rows = np.flatnonzero(is_filled), first_rows.copy()
        filled_subjects, first_filled = np.unique(subject_codes[filled_rows], return_index=True)
        source_rows[filled_subjects] = filled_rows[first_filled]
        codes = cells.dictionary_encode().indices.to_numpy()
        if len(rows := filled_rows[codes[filled_rows] != codes[source_rows[subject_codes[filled_rows]]]]):
            conflicts[table.names[key]] = {*events[rows], *events[source_rows[subject_codes[rows]]]}
        merged_cells[key] = cells.take(pa.array(source_rows))
    if conflicts:
        overlapping = [
            event
            for event in dict.fromkeys(events)
            if any(event in conflicting_events for conflicting_events in conflicts.values())
        ]
        suggested_events, name = (
            "|".join(event for event in dict.fromkeys(events) if event not in overlapping[1:]),
            table.names[event_key],
        )
        raise InputError(
            f"{table.path.name}: the REDCap events {format_list(overlapping)} give one person different values of "
            f"{format_list(conflicts, 3)}. Choose among them, e.g. "
            f"{format_override('data.where', *data.where, f'{name}={suggested_events}')}\n"
            f"To keep a row for each event, with each person's rows kept together, name {name} in data.exclude."
        )
    names = {key: table.names[key] for key in merged_cells}
    return replace(table, names=names, cells=merged_cells, lines=table.lines[first_rows])


def _is_form_status(key: str, cells: Cells) -> bool:
    """Return whether a column is REDCap's metadata about a form: 0 (incomplete) to 2 (complete), or a timestamp."""
    if not key.endswith("_complete"):
        return key.endswith("_timestamp")
    values = set(cells.unique().to_pylist()) - {""}
    return values <= {"0", "1", "2", "Incomplete", "Unverified", "Complete"} and values != {"0", "1"}


def _filter_events(table: Table, comparisons: Sequence[str]) -> Table:
    for match in filter(None, (_EVENT_FILTER.fullmatch(normalise_text(comparison)) for comparison in comparisons)):
        if match[1] not in table.cells:
            raise InputError(f'{table.path.name}: there is no column "{match[1]}" (data.where).')
        events = np.array([normalise_text(event) for event in table.cells[match[1]].to_pylist()], object)
        options = [option.strip(" '\"") for option in match[3].split("|")]
        if unknown := [option for option in options if option not in events]:
            raise InputError(
                f'data.where: there is no event "{unknown[0]}". {suggest_nearest(unknown[0], set(events))}'
            )
        if not len(table := table.take(np.flatnonzero(np.isin(events, options) != (match[2] == "!=")))):
            raise InputError(f"data.where: {match[0]} leaves no rows.")
    return table
