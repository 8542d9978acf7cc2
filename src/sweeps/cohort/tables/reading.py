"""Read CSV, TSV and Excel files into named columns of text, without interpreting the cells."""

import csv
import io
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from python_calamine import CalamineError

from sweeps.cohort.tables.limits import MAX_HEADER_SEARCH_ROWS, check_byte_count, check_table_size
from sweeps.cohort.tables.workbooks import WORKBOOK_SUFFIXES, read_sheet
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_count, format_list, suggest_nearest
from sweeps.core.files import decode_text, unescape_formula
from sweeps.sets import Ints

type Cells = Any  # a pyarrow array of trimmed strings

UNNAMED = "unnamed column "
_SEPARATORS = "\t;,|"
_WHITESPACE = " \t\r\n\u00a0\u202f\u200b\ufeff"


def normalise_text(text: str) -> str:
    """Return `text` in lowercase with whitespace collapsed, the form in which names and values are compared."""
    return " ".join(text.lower().split())


@dataclass(frozen=True, eq=False)
class Table:
    """`cells` and the original `names` are keyed by normalised name. `lines` has the spreadsheet row numbers."""

    path: Path
    names: dict[str, str]
    cells: dict[str, Cells]
    lines: Ints

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Ints) -> "Table":
        if np.array_equal(rows, np.arange(len(self))):
            return self
        indices = pa.array(rows)
        return Table(self.path, self.names, {key: c.take(indices) for key, c in self.cells.items()}, self.lines[rows])


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def read_table(path: Path, sheet: str | None, expected_keys: Collection[str], diagnostics: Diagnostics) -> Table:
    """Read `path`. The header is the first row that has one of `expected_keys`, or else the first full row."""
    if not path.is_file():
        sibling_names = [other.name for other in path.parent.glob("*.*")] if not path.is_dir() else []
        sibling_names = [name for name in sibling_names if not name.startswith(".")]
        hint = (
            suggest_nearest(path.name, sibling_names) if sibling_names else "data.table takes a CSV, TSV or Excel file."
        )
        raise InputError(f"{path}: {'this is a directory' if path.is_dir() else 'no such file'}. {hint}")
    try:
        check_byte_count(path, path.stat().st_size)
        if is_workbook(path):
            content = read_sheet(path, sheet)
            header_index = _find_header_row(path, content.rows[:MAX_HEADER_SEARCH_ROWS], expected_keys)
            header_index = content.resolve_merged_cells(header_index)
            header, columns = (
                content.rows[header_index],
                _transpose_rows(content.rows[header_index + 1 :], len(content.rows[header_index])),
            )
            lines, column_numbers = np.array(content.row_numbers[header_index + 1 :], int) + 1, content.column_numbers
        else:
            header_index, header, columns = _read_delimited_text(path, expected_keys, diagnostics)
            lines, column_numbers = header_index + 2 + np.arange(len(columns[0])), list(range(len(header)))
    except (OSError, CalamineError, zipfile.BadZipFile, csv.Error, ParseError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Save it again as CSV or .xlsx.") from error
    return _build_table(path, header, [pc.utf8_trim(cells, _WHITESPACE) for cells in columns], lines, column_numbers)


def _read_delimited_text(
    path: Path, expected_keys: Collection[str], diagnostics: Diagnostics
) -> tuple[int, list[str], list[Cells]]:
    if (text := decode_text(path.read_bytes())) is None or "\0" in text:
        raise InputError(f"{path}: this is not a text table in UTF-8, UTF-16 or Windows-1252. Save it as CSV or .xlsx.")
    prefix_stream = io.StringIO(text[:5_000_000], newline="")
    leading_lines = list(islice(prefix_stream, 10 * MAX_HEADER_SEARCH_ROWS))
    separator = max(_SEPARATORS, key=lambda candidate: _score_separator(leading_lines, candidate))
    if not any(_score_separator(leading_lines, separator)) and _score_separator(leading_lines, " ")[1] > 2:
        separator = " "
    reader = csv.reader(leading_lines, delimiter=separator, skipinitialspace=True)
    leading_rows = [(row, reader.line_num) for row in islice(reader, MAX_HEADER_SEARCH_ROWS)]
    header_index = _find_header_row(path, [row for row, _ in leading_rows], expected_keys)
    header, header_line_count = leading_rows[header_index]
    check_table_size(path, text.count("\n"), len(header))
    body = text[sum(map(len, leading_lines[:header_line_count])) :]
    # pyarrow is many times faster, but does not support ragged rows, a space before a quote, or an unclosed quote.
    if f'{separator} "' not in body and body.count('"') % 2 == 0:
        names = [str(index) for index in range(len(header))]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(body.encode()),
                pyarrow.csv.ReadOptions(column_names=names, block_size=2**24),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            pass
        else:
            return (
                header_index,
                header,
                _validate_quotes(
                    path, [column.combine_chunks() for column in table.columns], separator, header_index, '"' in body
                ),
            )
    rows = _parse_ragged_rows(path, body, separator, len(header), header_index + 2, diagnostics)
    return (
        header_index,
        header,
        _validate_quotes(path, _transpose_rows(rows, len(header)), separator, header_index, '"' in body),
    )


def _validate_quotes(
    path: Path, columns: list[Cells], separator: str, header_index: int, has_quotes: bool
) -> list[Cells]:
    """Return `columns`, or raise InputError if two unmatched quotes merged the rows between them into one cell."""
    for cells in columns if has_quotes and columns[1:] else ():
        newline_counts = pc.count_substring(cells, "\n").to_numpy()
        separator_counts = pc.count_substring(cells, separator).to_numpy() if newline_counts.any() else 0
        spans_rows = (
            (newline_counts > 0)
            & (separator_counts >= newline_counts * (len(columns) - 1))
            & (newline_counts * len(columns) > 4)
        )
        if spans_rows.any():
            row = int(spans_rows.argmax())
            raise InputError(
                f'{path.name}: a quote (") in row {header_index + 2 + row} takes the next '
                f"{format_count(newline_counts[row], 'line')} into one cell. Close or remove it."
            )
    return columns


def _score_separator(lines: Sequence[str], separator: str) -> tuple[int, int]:
    """Return the row count of the most frequent width above one under `separator`, and that width."""
    try:
        rows = islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), MAX_HEADER_SEARCH_ROWS)
        width_counts = Counter(len(row) for row in rows if len(row) > 1)
    except csv.Error:
        return 0, 0
    return max(((row_count, width) for width, row_count in width_counts.items()), default=(0, 0))


def _parse_ragged_rows(
    path: Path, body: str, separator: str, width: int, first_line: int, diagnostics: Diagnostics
) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(io.StringIO(body, newline=""), delimiter=separator, skipinitialspace=True))
        unclosed = bool(rows) and body.count('"') % 2 == 1 and any(cell.count("\n") > 1 for cell in rows[-1])
    except csv.Error:
        rows, unclosed = [*rows, []], True
    if unclosed:
        raise InputError(
            f'{path.name}: a quote (") in row {first_line + len(rows) - 1} is never closed. Close or remove it.'
        )
    if long_lines := [line for line, row in enumerate(rows, first_line) if "".join(row[width:]).strip()]:
        raise InputError(
            f"{path.name}: more cells than the header's {width} in row {format_list(long_lines)}. "
            "Every column needs a name, R's row names too, "
            f"and a value that contains {separator!r} must be quoted."
        )
    if short_lines := [line for line, row in enumerate(rows, first_line) if len(row) < width and "".join(row).strip()]:
        diagnostics.notices.append(
            f"{path.name}: fewer cells than the header's {width} in row {format_list(short_lines)}. "
            "The last ones count as empty."
        )
    return rows


def _transpose_rows(rows: Iterable[Sequence[str]], width: int) -> list[Cells]:
    columns = zip_longest(*rows, [""] * width, fillvalue="")
    return [pa.array(column[:-1], pa.string()) for column in islice(columns, width)]


def _find_header_row(path: Path, rows: Sequence[Sequence[str]], expected_keys: Collection[str]) -> int:
    names_by_row = [[name for cell in row if (name := normalise_text(cell.strip(_WHITESPACE)))] for row in rows]
    max_name_count = max(map(len, names_by_row), default=0)
    if not max_name_count:
        raise InputError(f"{path}: the table is empty.")
    matching_rows = (
        i
        for i, names in enumerate(names_by_row)
        if 2 * len(names) > max_name_count and any(n in expected_keys for n in names)
    )
    full_rows = (
        i for i, names in enumerate(names_by_row) if len(names) >= max(min(2, max_name_count), 0.75 * max_name_count)
    )
    return next(matching_rows, next(full_rows))


def _build_table(
    path: Path, header: Sequence[str], columns: Sequence[Cells], lines: Ints, column_numbers: Sequence[int]
) -> Table:
    """Return a `Table` without empty rows and columns. Raise InputError if different columns share a name."""
    names: dict[str, str] = {}
    cells: dict[str, Cells] = {}
    non_empty_rows = np.zeros(len(columns[0]), bool)
    conflicts = []
    for number, name, column in zip(column_numbers, header, columns, strict=True):
        filled = pc.binary_length(column).to_numpy() > 0
        name = " ".join(unescape_formula(name.strip(_WHITESPACE)).split())
        if not name and not filled.any():
            continue
        name = name or f"{UNNAMED}{number + 1}"
        if not column.equals(cells.setdefault(normalise_text(name), column)):
            conflicts.append(f'{path.name}: two different columns are named "{name}". Rename one.')
        names.setdefault(normalise_text(name), name)
        non_empty_rows |= filled
    if conflicts:
        raise InputError(*conflicts)
    if not non_empty_rows.any():
        raise InputError(f"{path}: the table has a header but no rows.")
    return Table(path, names, cells, lines).take(np.flatnonzero(non_empty_rows))
