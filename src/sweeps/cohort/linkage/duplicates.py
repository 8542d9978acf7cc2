"""Find exact duplicates of records."""

from collections.abc import Sequence

import numpy as np

from sweeps.cohort.linkage.groupings import Grouping
from sweeps.cohort.tables.columns import Column
from sweeps.sets import Flags, Floats, Ints

_MAX_EXPECTED_DUPLICATES = 0.02  # for rows under different IDs
_QUESTIONNAIRE_COLUMNS = range(6, 41)
_MAX_ANSWER_OPTIONS = 11  # in every column but one, which may be the total
_MAX_COMPARISONS = 20_000_000


def group_duplicates(columns: Sequence[Column], row_count: int, distinguished: bool) -> Grouping:
    """Group the rows that are equal in all `columns`, unless chance would repeat them, as on a short questionnaire.

    Unless `distinguished` by IDs or other columns, equal rows stay separate only if chance predicts a duplicate.
    """
    columns = sorted(columns, key=lambda column: -len(column.texts))
    patterns = _match_patterns(columns, row_count)
    if not columns or not len(rows := np.flatnonzero(patterns >= 0)):
        return Grouping(np.full(row_count, -1))
    frequencies = [_compute_frequencies(column)[rows] for column in columns]
    expected_duplicates = (row_count - 1) * np.prod(frequencies, axis=0)
    if distinguished:
        # Answers correlate. So the mode, such as 0 throughout a symptom scale, is no evidence, and the rows
        # that differ in the most informative column alone count too.
        is_mode = [_find_mode_rows(column)[rows] for column in columns]
        expected_duplicates = (row_count - 1) * np.prod(np.where(is_mode, 1, frequencies), axis=0)
        partial_patterns = _match_patterns(columns[1:], row_count)
        near_duplicates = (
            np.bincount(partial_patterns + 1)[partial_patterns[rows] + 1] - np.bincount(patterns[rows])[patterns[rows]]
        )
        expected_duplicates += near_duplicates * frequencies[0] + _count_similar_answers(columns, rows)
    patterns[rows[expected_duplicates >= (_MAX_EXPECTED_DUPLICATES if distinguished else 1)]] = -1
    return Grouping(patterns)


def _count_similar_answers(columns: Sequence[Column], rows: Ints) -> Ints | int:
    """Return how many rows of a questionnaire differ from each of `rows` in one or two answers. A copy has none."""
    if len(columns) not in _QUESTIONNAIRE_COLUMNS or len(columns[1].texts) > _MAX_ANSWER_OPTIONS:
        return 0
    others = slice(None, None, -(-len(rows) * len(columns[0].codes) // _MAX_COMPARISONS))
    differences = sum((c.codes[rows, None] != c.codes[others]).view(np.uint8) for c in columns)
    return np.isin(differences, [1, 2]).sum(axis=1)


def _match_patterns(columns: Sequence[Column], row_count: int) -> Ints:
    """Return a code for each combination of values that several rows share, and -1 for a unique row."""
    rows, patterns = np.arange(row_count), np.zeros(row_count, np.int64)
    for column in columns:
        if not len(rows):
            break
        codes = np.unique(column.values[rows], return_inverse=True)[1]
        _, patterns, sizes = np.unique(patterns * len(rows) + codes, return_inverse=True, return_counts=True)
        rows, patterns = rows[sizes[patterns] > 1], patterns[sizes[patterns] > 1]
    all_patterns = np.full(row_count, -1)
    all_patterns[rows] = patterns
    return all_patterns


def _find_mode_rows(column: Column) -> Flags:
    """Return a mask of the rows that equal the mode of `column`, if over a tenth of all rows do."""
    counts = np.bincount(column.codes + 1)
    counts[0] = 0
    return (column.codes + 1 == counts.argmax()) & (counts.max() > max(3, len(column.codes) / 10))


def _compute_frequencies(column: Column) -> Floats:
    """Return, for each row, the fraction of other rows with its value, or 1 (no evidence) if the value is missing."""
    counts = np.bincount(column.codes + 1)[column.codes + 1]
    return np.where(column.codes < 0, 1, (counts - 1) / max(1, len(counts) - 1))
