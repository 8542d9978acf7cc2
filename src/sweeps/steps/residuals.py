"""A feature less the confounds' effects, as an operation on its rows.

That commutes with every linear operation on the columns, so inner products and regional means are adjusted without
reading a voxel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sweeps.core.threads import map_in_threads
from sweeps.sets import ALL, Columns, Floats, Ints, Source, split_column_blocks

_MAX_UNCACHED_COLUMNS = 100_000


@dataclass(frozen=True, eq=False)
class ResidualSource:
    """Row i is `source[i]` − `design[i]` @ `solve` @ `source[fitted_rows]`. Each row of `solve` sums to 0."""

    source: Source
    design: Floats
    solve: Floats
    fitted_rows: Ints

    @property
    def width(self) -> int:
        return self.source.width

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        values = self.source.read(rows, columns)
        if np.array_equal(rows, self.fitted_rows):
            slopes = self._compute_slopes(values)
        elif isinstance(columns, slice) or len(columns) > _MAX_UNCACHED_COLUMNS:
            slopes = self._all_slopes[:, columns]
        else:
            slopes = self._compute_slopes(self.source.read(self.fitted_rows, columns))
        values -= self.design[rows].astype(np.float32) @ slopes
        return values

    def adjust(self, compute: Callable[[Ints], Floats], rows: Ints) -> Floats:
        """Return `compute(rows)` for the adjusted rows, given a `compute` that is linear in each row of `source`."""
        return compute(rows) - self.design[rows] @ (self.solve @ compute(self.fitted_rows))

    def expand_combination(self, rows: Ints, coefficients: Floats) -> tuple[Ints, Floats]:
        """Return the rows of `source`, and their coefficients, that sum to this combination of adjusted `rows`."""
        source_rows = np.union1d(rows, self.fitted_rows)
        expanded = np.zeros((len(source_rows), *coefficients.shape[1:]))
        expanded[np.searchsorted(source_rows, rows)] = coefficients
        expanded[np.searchsorted(source_rows, self.fitted_rows)] -= self.solve.T @ (self.design[rows].T @ coefficients)
        return source_rows, expanded

    @cached_property
    def _all_slopes(self) -> Floats:
        def compute_block(columns: slice) -> Floats:
            return self._compute_slopes(self.source.read(self.fitted_rows, columns))

        return np.hstack(list(map_in_threads(compute_block, split_column_blocks(self.source, len(self.fitted_rows)))))

    def _compute_slopes(self, values: Floats) -> Floats:
        return self.solve.astype(np.float32) @ (values - values[0])  # so that a large mean costs no precision
