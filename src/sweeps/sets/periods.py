"""Divides dates into periods. A date is a number: a year with its fraction, or any other that orders the subjects."""

from itertools import pairwise

import numpy as np

from sweeps.sets import Floats, Ints

_MAX_NATURAL_PERIODS = 12
_DEFAULT_PERIOD_COUNT = 4
_MAX_YEAR_FRACTION = 0.7  # of the subjects; if one year has more, it is divided


def assign_periods(dates: Floats, count: int | None = None) -> Ints:
    """Return each subject's period, in order of time, or -1 without a date. Equal dates share a period.

    Without `count`, periods are calendar years if there are a few. Otherwise they have about equally many subjects.
    """
    periods, known = np.full(len(dates), -1), dates[np.isfinite(dates)]
    if not len(known):
        return periods
    years = np.floor(known) if _are_years(known) else known
    use_years = count is None and np.unique(years, return_counts=True)[1].max() <= _MAX_YEAR_FRACTION * len(known)
    _, indices, sizes = np.unique(years if use_years else known, return_inverse=True, return_counts=True)
    if len(sizes) > (count or _MAX_NATURAL_PERIODS):
        midpoints = (np.cumsum(sizes) - sizes / 2) / len(known)
        indices = np.unique((midpoints * (count or _DEFAULT_PERIOD_COUNT)).astype(int), return_inverse=True)[1][indices]
    periods[np.isfinite(dates)] = indices
    return periods


def name_periods(dates: Floats) -> list[str]:
    """Return the name of each subject's period, such as `2019` or `2019-03 to 2019-07`, or "" without a date."""
    periods, known = assign_periods(dates), dates[np.isfinite(dates)]
    ranges = [(dates[periods == i].min(), dates[periods == i].max()) for i in range(periods.max() + 1)]
    are_years = _are_years(known)
    splits_years = any(int(earlier[1]) == int(later[0]) for earlier, later in pairwise(ranges))

    def format_date(date: float) -> str:
        if not are_years:
            return f"{date:g}"
        return f"{int(date)}-{int(12 * (date % 1) + 1e-6) + 1:02}" if splits_years else str(int(date))

    names = [" to ".join(dict.fromkeys(map(format_date, bounds))) for bounds in ranges]
    return [names[period] if period >= 0 else "" for period in periods.tolist()]


def _are_years(dates: Floats) -> bool:
    return bool(((dates >= 1900) & (dates < 2100)).all())
