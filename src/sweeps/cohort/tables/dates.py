"""Reads a column of dates as years with their fraction, and as a column of periods."""

__lazy_modules__ = ["pandas"]

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from sweeps.cohort.tables.columns import Column, Kind, read_column
from sweeps.sets import Floats
from sweeps.sets.periods import name_periods

_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?\d+")


def read_dates(column: Column) -> Floats:
    """Return each row's date, or NaN. Where the column does not show whether day or month is first, only its year."""
    numbers, texts = column.numbers, column.texts.to_pylist()
    median = np.nanmedian(numbers) if np.isfinite(numbers).any() else 0
    if column.numeric and median < 19e6:
        is_day_number = column.kind is Kind.DATE and not 1900 <= median < 2100  # Excel's
        if not is_day_number:
            return column.values
        return _convert_to_years(pd.to_datetime(numbers, unit="D", origin="1899-12-30", errors="coerce"))[column.codes]
    pairs = np.array([match.groups() for match in map(_DAY_AND_MONTH.match, texts) if match], int).reshape(-1, 2)
    is_day_first, is_month_first = (pairs > 12).any(axis=0)
    is_day_first |= any(re.match(r"\d\d?\. ?\d", text) for text in texts)
    dates = pd.to_datetime(texts, errors="coerce", format="ISO8601", utc=True)
    others = pd.to_datetime(texts, errors="coerce", format="mixed", dayfirst=bool(is_day_first), utc=True)
    years = _convert_to_years(dates.where(dates.notna(), others))[column.codes]
    return np.floor(years) if len(pairs) and is_day_first == is_month_first else years


def convert_to_periods(column: Column) -> Column:
    return read_column(column.name, pa.array(name_periods(read_dates(column))), (), None).as_category()


def _convert_to_years(dates: "pd.DatetimeIndex") -> Floats:
    """Return the years with their fractions, and a last NaN for the code of a missing value."""
    return np.append(np.asarray(dates.year + (dates.month - 1 + (dates.day - 1) / 31) / 12, float), np.nan)
