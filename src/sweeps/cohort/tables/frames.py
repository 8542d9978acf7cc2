"""Save a DataFrame from the Python API as a CSV file for the table reader."""

__lazy_modules__ = ["pandas"]

import re
from pathlib import Path
from typing import Any

import pandas as pd

from sweeps.cohort.tables.columns import IMAGE_SUFFIX
from sweeps.core.files import compute_digest, write_text


def save_frame(table: Any, directory: Path) -> Any:
    """Save a DataFrame, or a Series as one row, in `directory` and return its path. Return other inputs unchanged.

    A named index becomes a column, and image paths are resolved against the working directory.
    """

    if not isinstance(table, pd.DataFrame | pd.Series):
        return table
    frame = table.to_frame().T if isinstance(table, pd.Series) else table
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names) if index_names else frame.copy()
    for column_index, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            frame.isetitem(column_index, frame.iloc[:, column_index].map(_resolve_image_path))
    text = frame.to_csv(index=False)
    write_text(path := directory / compute_digest(text) / "dataframe.csv", text)
    return path


def _resolve_image_path(cell: Any) -> Any:
    is_image = isinstance(cell, str | Path) and re.search(IMAGE_SUFFIX, str(cell), re.IGNORECASE)
    return str(Path(cell).absolute()) if is_image else cell
