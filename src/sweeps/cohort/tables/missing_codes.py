"""Finds the numbers in a column that are probably codes for a missing value, such as 999 or -9."""

import re

import numpy as np

from sweeps.sets import Floats

_SENTINEL = re.compile(r"-?(9{2,}|8{3,}|7{3,}|9{2,}[78]|9+\.9+)|-[1789]")


def find_missing_codes(numbers: Floats) -> list[str]:
    """Return the likely codes among a column's distinct `numbers`."""
    return list(dict.fromkeys([*_find_negative_codes(numbers), *find_sentinels(numbers)]))


def _find_negative_codes(numbers: Floats) -> list[str]:
    """Return the few negative integers among the distinct `numbers` of a column that is otherwise positive."""
    negative, non_negative = np.sort(numbers[numbers < 0]), np.sort(numbers[numbers >= 0])
    if not 0 < len(negative) <= 5 or len(non_negative) < 2 or (negative % 1).any():
        return []
    detached = non_negative[0] - negative[-1] > 1.5 * np.median(np.diff(non_negative))
    return [f"{code:g}" for code in negative] if detached or len(non_negative) > 4 * len(negative) else []


def find_sentinels(numbers: Floats) -> list[str]:
    """Return the conventional codes that lie far outside the other distinct `numbers`."""
    values = numbers[~np.isnan(numbers)]
    sentinels = []
    for extreme in (values.min(), values.max()) if len(values) > 2 else ():
        if _SENTINEL.fullmatch(code := f"{extreme:g}"):
            other_values = np.array(
                [value for value in np.sort(values)[1:-1] if not _SENTINEL.fullmatch(f"{value:g}")] or [0]
            )
            distance = np.abs(other_values - extreme).min()
            min_distance = 5 if extreme > 0 else 2
            if (extreme < -1 and other_values.min() >= 0 and distance > 2) or distance > max(
                1.5 * np.ptp(other_values), min_distance
            ):
                sentinels.append(code)
    other_values = values[~np.isin(values, [float(code) for code in sentinels])]
    return sentinels + find_sentinels(other_values) if sentinels else sentinels
