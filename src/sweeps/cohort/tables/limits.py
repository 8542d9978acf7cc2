"""Size limits for input tables."""

from pathlib import Path

from sweeps.core.errors import InputError, format_count

MAX_ROWS = 1_000_000
MAX_COLUMNS = 100_000
MAX_CELLS = 100_000_000
MAX_BYTES = 2_000_000_000
MAX_HEADER_SEARCH_ROWS = 100  # the header must be within this many leading rows


def check_byte_count(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"{path}: {byte_count / 1e9:.1f} GB is past the limit of {MAX_BYTES / 1e9:g} GB for a table.")


def check_table_size(path: Path, row_count: int, column_count: int) -> None:
    if (
        row_count > MAX_ROWS + MAX_HEADER_SEARCH_ROWS
        or column_count > MAX_COLUMNS
        or row_count * column_count > MAX_CELLS
    ):
        raise InputError(
            f"{path}: {format_count(row_count, 'row')} by {format_count(column_count, 'column')} is past the limit of "
            f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. Save a smaller table."
        )
