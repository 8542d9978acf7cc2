"""Join the user's tables into one row per record."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sweeps.cohort.settings import DataSettings
from sweeps.cohort.tables.columns import MISSING_TOKENS, Column, read_column, split_words
from sweeps.cohort.tables.identity import Identifiers
from sweeps.cohort.tables.numbers import Decimal, infer_decimal_sign
from sweeps.cohort.tables.reading import Cells, Table, is_workbook, normalise_text, read_table
from sweeps.cohort.tables.redcap import find_event_key, is_event_filter, merge_events
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_list, format_override, suggest_nearest
from sweeps.sets import Floats, Ints

DEFAULT_ID = "participant_id"
_FREESURFER_ID = re.compile(
    r"measure:\w+|[lr]h\.[\w.]+\.(thickness|thicknessstd|area|volume|meancurv|gauscurv|foldind|curvind)"
)


@dataclass(frozen=True, eq=False)
class JoinedTable:
    """One table and its row index for each record, or -1 for a record that it lacks."""

    table: Table
    decimal: Decimal | None
    rows: Ints


@dataclass(frozen=True, eq=False)
class Records:
    """The joined tables. Without an ID column, `ids` are `row-1`, `row-2`, … Columns are typed lazily."""

    ids: list[str]
    id_key: str | None
    parts: list[JoinedTable]
    missing: Sequence[str]
    _column_cache: dict[str, Column] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def file(self) -> str:
        return self.parts[0].table.path.name

    @property
    def names(self) -> dict[str, str]:
        """The original name of each column, by normalised name."""
        return {key: name for part in reversed(self.parts) for key, name in part.table.names.items()}

    def find_tables_with(self, key: str) -> list[JoinedTable]:
        return [part for part in self.parts if key in part.table.cells]

    def get_column(self, name: str, setting: str = "") -> Column:
        """Return the typed column `name`. If there is none, raise an InputError that cites `setting`."""
        key = normalise_text(name)
        if key not in self._column_cache:
            if not self.find_tables_with(key):
                hint = suggest_nearest(name, self.names.values())
                raise InputError(f'{self.file}: there is no column "{name}" ({setting}). {hint}')
            self._column_cache[key] = self._read_column(self.find_tables_with(key)[0], key)
        return self._column_cache[key]

    def take(self, rows: Ints) -> "Records":
        parts = [replace(part, rows=part.rows[rows]) for part in self.parts]
        return Records([self.ids[row] for row in rows], self.id_key, parts, self.missing)

    def format_row_ids(self, rows: Ints) -> list[str]:
        """Return the ID of each of `rows` for use in messages, or its row number if it has no ID."""
        first = self.parts[0]
        return [(self.id_key and self.ids[row]) or f"row {first.table.lines[first.rows[row]]}" for row in rows]

    def list_disagreements(self, key: str) -> Iterator[str]:
        """Yield a message for each table whose column `key` differs from the first table's beyond rounding error."""
        first, *others = self.find_tables_with(key)
        for other in others:
            first_column, other_column = self.get_column(key), self._read_column(other, key)
            differs = pc.not_equal(_get_row_texts(first_column), _get_row_texts(other_column)).to_numpy(
                zero_copy_only=False
            )
            first_values, other_values = (
                np.append(column.numbers, np.nan)[column.codes] for column in (first_column, other_column)
            )
            differs &= ~(
                np.abs(first_values - other_values)
                <= np.maximum(_compute_rounding_tolerance(first_column), _compute_rounding_tolerance(other_column))
                + 1e-7 * np.abs(first_values)
            )
            if len(rows := np.flatnonzero(differs & (first.rows >= 0) & (other.rows >= 0))):
                yield (
                    f'Column "{first_column.name}" differs between {first.table.path.name} and '
                    f"{other.table.path.name} for {format_list(self.format_row_ids(rows), 5)} "
                    f'(first: "{first_column.get_cell_text(rows[0])}" against "{other_column.get_cell_text(rows[0])}").'
                )

    def _read_column(self, part: JoinedTable, key: str) -> Column:
        cells = part.table.cells[key].take(pa.array(part.rows, mask=part.rows < 0)).fill_null("")
        return read_column(part.table.names[key], cells, self.missing, part.decimal)


def _get_row_texts(column: Column) -> Cells:
    return column.texts.take(pa.array(column.codes, mask=column.codes < 0)).fill_null("")


def _compute_rounding_tolerance(column: Column) -> Floats:
    """Return half a unit in the last decimal digit of `column`, or 0 for integers that may be category codes."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    digits = next((d for d in range(16) if np.allclose(numbers, numbers.round(d), rtol=1e-14, atol=0)), 16)
    return np.array(0.0 if digits == 0 and len(numbers) < 5 else 0.5000001 * 10.0**-digits)


def read_records(data: DataSettings, diagnostics: Diagnostics, columns: Sequence[str] = ()) -> Records:
    """Read and join the tables in `data.table`. The names in `columns` help to detect the header row.

    The table with the label comes first and determines the order of the records.
    """
    id_key = normalise_text(data.id or DEFAULT_ID)
    expected_keys = {id_key, normalise_text(data.label or id_key), *map(normalise_text, columns)}
    workbook_indices = [index for index, path in enumerate(data.table) if is_workbook(path)]
    if len(data.sheet) > max(1, len(workbook_indices)) or 1 < len(data.sheet) < len(workbook_indices):
        raise InputError("data.sheet takes one sheet, or one for each Excel file in data.table (name a file twice).")
    sheets = dict(zip(workbook_indices, data.sheet * len(workbook_indices), strict=False))
    tables = []
    for index, path in enumerate(data.table):
        with diagnostics.collect_problems():
            tables.append(read_table(path, sheets.get(index), expected_keys, diagnostics))
    diagnostics.raise_problems()
    has_events = any(map(find_event_key, tables))
    tables.sort(key=lambda table: normalise_text(data.label or "") not in table.cells)
    if not data.id and id_key not in tables[0].cells:
        id_key = _infer_id_key(tables) or id_key
    tables = [_rename_tool_id(table, id_key) for table in tables]
    tables = [merge_events(table, id_key, data) if id_key in table.cells else table for table in tables]
    if any(map(is_event_filter, data.where)) and not has_events:
        raise InputError(f"data.where selects REDCap events, but {tables[0].path.name} has no column of events.")
    decimals = [
        data.decimal or ("point" if is_workbook(t.path) else infer_decimal_sign(t.cells.values())) for t in tables
    ]
    if id_key not in tables[0].cells and not data.id and len(tables) == 1 and not data.images:
        ids = [f"row-{number}" for number in range(1, len(tables[0]) + 1)]
        return Records(ids, None, [JoinedTable(tables[0], decimals[0], np.arange(len(ids)))], data.missing)

    if tables_without_id := [table for table in tables if id_key not in table.cells]:
        raise InputError(*(_format_missing_id_error(table, data.id or DEFAULT_ID) for table in tables_without_id))
    ids, rows = _join_tables(tables, id_key)
    return Records(ids, id_key, list(map(JoinedTable, tables, decimals, rows)), data.missing)


def _find_tool_id(table: Table) -> str | None:
    """Return the key of the first column if FreeSurfer or REDCap wrote the table: both put the ID there."""
    first_key = next(iter(table.cells))
    return first_key if _FREESURFER_ID.fullmatch(first_key) or find_event_key(table) else None


def _infer_id_key(tables: Sequence[Table]) -> str | None:
    """Return the key of the first table's ID column, by name or by matching the IDs of a FreeSurfer table."""
    first, *others = tables
    if key := next((key for key, name in first.names.items() if split_words(name) == split_words(DEFAULT_ID)), None):
        return key
    if key := _find_tool_id(first):
        return key
    sample: list[str] = next(
        (table.cells[key].to_pylist()[:200] for table in others if (key := _find_tool_id(table))), []
    )
    for key, cells in first.cells.items() if sample else ():
        if len(cells.unique()) > len(cells) / 2:
            identifiers = Identifiers(cells.to_pylist())
            if sum(len(identifiers.find_across_sites(text)) == 1 for text in sample) > len(sample) / 2:
                return key
    return None


def _rename_tool_id(table: Table, id_key: str) -> Table:
    """Rename the ID column of a FreeSurfer or REDCap table, whose name varies between files, to `id_key`."""
    if id_key in table.cells or not (tool_key := _find_tool_id(table)):
        return table
    names, cells = ({id_key if k == tool_key else k: v for k, v in part.items()} for part in (table.names, table.cells))
    return replace(table, names=names, cells=cells)


def _format_missing_id_error(table: Table, name: str) -> str:
    return (
        f'{table.path.name}: there is no ID column "{name}". {suggest_nearest(name, table.names.values())} '
        f"Name it with data.id, e.g. {format_override('data.id', next(iter(table.names.values())))}"
    )


def _join_tables(tables: Sequence[Table], id_key: str) -> tuple[list[str], list[Ints]]:
    def read_ids(table: Table) -> list[str]:
        return ["" if text.lower() in MISSING_TOKENS else text for text in table.cells[id_key].to_pylist()]

    first_spellings: dict[str, str] = {}
    ids = [first_spellings.setdefault(text.lower(), text) for text in read_ids(tables[0])]
    row_mappings = [dict(enumerate(range(len(ids))))]
    for table in tables[1:]:
        table_ids = read_ids(table)
        if table_ids == ids:
            row_mappings.append(row_mappings[0])
            continue
        identifiers, rows_by_id = Identifiers(ids), defaultdict(list)
        for row, text in enumerate(table_ids):
            if text:
                matches = identifiers.find_across_sites(text)
                rows_by_id[matches[0] if len(matches) == 1 else text].append(row)
        exact_ids = set(table_ids)
        for identifier, rows in list(rows_by_id.items()):
            if identifier in exact_ids:  # then other spellings, such as 01 beside 1, are other subjects
                for row in [row for row in rows if table_ids[row].lower() != identifier.lower()]:
                    rows_by_id[table_ids[row]].append(rows.pop(rows.index(row)))
        repeated_records = {
            identifier: [[cells[row].as_py() for cells in table.cells.values()] for row in rows]
            for identifier, rows in rows_by_id.items()
            if len(rows) > 1
        }
        if conflicting_ids := [
            i for i, records in repeated_records.items() if any(record != records[0] for record in records)
        ]:
            raise InputError(
                f"{table.path.name}: the IDs {format_list(conflicting_ids)} occur in several different rows, so it is "
                f"unclear which row to join to {tables[0].path.name}. Only the table with the label may repeat an ID."
            )
        existing_ids = set(ids)
        ids += [identifier for identifier in rows_by_id if identifier not in existing_ids]
        row_mappings.append({record: rows_by_id[i][0] for record, i in enumerate(ids) if i in rows_by_id})
    return ids, [np.array([rows.get(record, -1) for record in range(len(ids))]) for rows in row_mappings]
