"""Read one sheet of a spreadsheet file as rows of text."""

import io
import re
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple
from xml.etree import ElementTree

from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from sweeps.cohort.tables.limits import check_byte_count, check_table_size
from sweeps.core.errors import InputError, format_list, format_override, suggest_nearest

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FORMULA_WITHOUT_VALUE = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?!<v>[^<])')
_CELL_REFERENCE = re.compile(rb'<c r="([A-Z]{1,3})([1-9]\d*)"')
_EMPTY_CELL = re.compile(rb"<c [^>]*/>")
_SMALL_EXTENT = 1_000_000  # cells


class _Positions(NamedTuple):
    rows: list[int]
    columns: list[bytes]


@dataclass(frozen=True)
class Sheet:
    """The non-empty rows and columns, with their zero-based sheet indices, which `merged_ranges` also uses."""

    rows: list[list[str]]
    row_numbers: list[int]
    column_numbers: list[int]
    merged_ranges: list[tuple[tuple[int, int], tuple[int, int]]]

    def resolve_merged_cells(self, header_index: int) -> int:
        """Give every cell of a merged range its value, and return the index of the header's last row.

        A range across most of one row below the header is a heading or a footnote, and is cleared.
        """
        header_number = self.row_numbers[header_index]
        for (top, left), (bottom, right) in self.merged_ranges:
            rows, columns = (
                range(bisect_left(numbers, first), bisect_right(numbers, last))
                for numbers, first, last in ((self.row_numbers, top, bottom), (self.column_numbers, left, right))
            )
            if not rows or not columns or bottom < header_number or top == bottom == header_number:
                continue
            if top <= header_number:
                header_index, columns = max(header_index, rows[-1]), columns[:1]
            first_row = self.rows[rows[0]]
            is_note = len(columns) > len(first_row) / 2 and first_row.count("") == len(first_row) - 1
            value = "" if is_note else first_row[columns[0]]
            for row in rows:
                self.rows[row][columns.start : columns.stop] = [value] * len(columns)
        return header_index


def read_sheet(path: Path, name: str | None) -> Sheet:
    """Read the sheet `name`, or else the only visible one that holds data."""
    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    if name is None:
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    elif not (names := [title for title in workbook.sheet_names if title.lower().split() == name.lower().split()]):
        raise InputError(f'{path.name}: there is no sheet "{name}". {suggest_nearest(name, workbook.sheet_names)}')
    sources = _read_sheet_xml(path, names)
    positions = {title: found for title, (_, source) in sources.items() if (found := _find_sparse_positions(source))}
    if positions:
        workbook = _open_compacted(path, {sources[title][0]: found for title, found in positions.items()})
    supports_merged_cells = path.suffix.lower() != ".ods"
    sheets = [workbook.get_sheet_by_name(title, load_merged_cells=supports_merged_cells) for title in names]
    if len(sheets := [sheet for sheet in sheets if sheet.start is not None]) > 1:
        raise InputError(
            f"{path.name}: {len(sheets)} sheets hold data: {format_list((sheet.name for sheet in sheets), 30)}. "
            f"Say which to read, e.g. {format_override('data.sheet', sheets[0].name)}"
        )
    if not sheets:
        return Sheet([], [], [], [])
    _, source = sources.get(sheets[0].name, ("", b""))
    if b"<f" in source and (cells := _FORMULA_WITHOUT_VALUE.findall(source)):
        raise InputError(
            f"{path.name}: the formulas in {format_list((cell.decode() for cell in cells), 5)} have no saved value, so "
            "they would read as empty. Open the file in Excel or LibreOffice and save it, which calculates them."
        )
    sheet = _convert_sheet(path, sheets[0], supports_merged_cells)
    if found := positions.get(sheets[0].name):
        sheet.row_numbers[:] = [found.rows[index] - 1 for index in sheet.row_numbers]
        sheet.column_numbers[:] = [_parse_column(found.columns[index]) - 1 for index in sheet.column_numbers]
    return sheet


def _convert_sheet(path: Path, sheet: CalamineSheet, supports_merged_cells: bool) -> Sheet:
    """Convert only the non-empty rows and columns to text, so that one distant cell costs little memory or time."""
    assert sheet.start
    rows, row_numbers = [], []
    filled_columns: set[int] = set()
    for number, row in enumerate(sheet.iter_rows()):
        if row.count("") < len(row):
            rows.append(row)
            row_numbers.append(number)
            if len(filled_columns) < len(row):
                filled_columns.update(index for index, value in enumerate(row) if value != "")
    columns = sorted(filled_columns)
    check_table_size(path, len(rows), len(columns))
    texts = [[_format_cell(row[index]) for index in columns] for row in rows]
    column_numbers = [sheet.start[1] + index for index in columns]
    return Sheet(texts, row_numbers, column_numbers, sheet.merged_cell_ranges if supports_merged_cells else [])


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return str(int(value)) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else str(value)


def _read_sheet_xml(path: Path, names: list[str]) -> dict[str, tuple[str, bytes]]:
    """Return the member name and XML of the sheets `names` in an .xlsx file, else {}. calamine omits some details."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        check_byte_count(path, sum(member.file_size for member in archive.infolist()))
        members = set(archive.namelist())
        if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= members:
            return {}
        relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {item.get("Id"): item.get("Target", "").removeprefix("/xl/") for item in relations}
        files = {
            sheet.attrib["name"]: f"xl/{targets.get(value)}"
            for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
            for key, value in sheet.items()
            if key.endswith("}id")
        }
        return {name: (files[name], archive.read(files[name])) for name in names if files.get(name) in members}


def _find_sparse_positions(source: bytes) -> _Positions | None:
    """Return the rows and columns in use, if the bounding box, which calamine allocates in full, is far larger."""
    dimension = re.search(rb'<dimension ref="(?:\w+:)?([A-Z]+)(\d+)"', source[:5000])
    if dimension and _parse_column(dimension[1]) * int(dimension[2]) <= max(_SMALL_EXTENT, len(source) // 4):
        return None
    cells = _CELL_REFERENCE.findall(_EMPTY_CELL.sub(b"", source))
    rows, columns = sorted({int(row) for _, row in cells}), sorted({column for column, _ in cells}, key=_parse_column)
    is_sparse = cells and rows[-1] * _parse_column(columns[-1]) > max(_SMALL_EXTENT, 10 * len(cells))
    return _Positions(rows, columns) if is_sparse else None


def _open_compacted(path: Path, positions: Mapping[str, _Positions]) -> CalamineWorkbook:
    """Open a copy of the workbook in which the sheets in `positions`, by member name, have no unused row or column."""
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(buffer := io.BytesIO(), "w") as copy:
        for member in archive.namelist():
            source = archive.read(member)
            copy.writestr(member, _compact_sheet(path, source, positions[member]) if member in positions else source)
    buffer.seek(0)
    return CalamineWorkbook.from_filelike(buffer)


def _compact_sheet(path: Path, source: bytes, positions: _Positions) -> bytes:
    check_table_size(path, len(positions.rows), len(positions.columns))
    rows = {b"%d" % row: b"%d" % number for number, row in enumerate(positions.rows, 1)}
    names = (bytes(name) for length in (1, 2, 3) for name in product(ascii_uppercase.encode(), repeat=length))
    columns = dict(zip(positions.columns, names, strict=False))
    source = _EMPTY_CELL.sub(b"", source)
    source = _CELL_REFERENCE.sub(lambda match: b'<c r="%b%b"' % (columns[match[1]], rows[match[2]]), source)
    return re.sub(rb"<dimension [^>]*/>", b"", source, count=1)


def _parse_column(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))
