"""The inputs of steps and models: lazy feature sources, and the subsets of their rows that may be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, Protocol, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from sweeps.core.files import compute_digest
from sweeps.core.targets import TWO_CLASSES, Labels, Target

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Flags = NDArray[np.bool_]
type Columns = Ints | slice

ALL = slice(None)
TABLE = "table"
SITE = "site"
DATE = "date"
CONFOUNDS = "confounds"
DIVISOR = "divisor"
MAX_PREFETCHED_VALUES = 2**27
_MAX_DENSE_STRIDE = 16  # up to this mean distance between voxels, one contiguous read is faster than mmap


class Source(Protocol):
    """One feature of every subject in a cohort. Values are computed only when read."""

    @property
    def width(self) -> int: ...

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        """Return a new float32 array of shape (rows, columns)."""
        ...


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel grid. Axes point right, anterior and superior, and the affine is in mm.

    `stored` is the orientation of the files that it came from, in which maps on it are written. If their headers give
    none, it is not `oriented`: the axes are then a convention, and left and right are unknown.
    """

    shape: tuple[int, int, int]
    affine: Floats
    stored: str = "LAS"
    oriented: bool = True

    def to_record(self) -> dict[str, Any]:
        return {
            "shape": list(self.shape),
            "affine": self.affine.tolist(),
            "stored": self.stored,
            "oriented": self.oriented,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(tuple(record["shape"]), np.array(record["affine"]), record["stored"], record.get("oriented", True))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def voxel_mm(self) -> Floats:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def locate_voxels(self, voxels: Ints) -> Floats:
        """Return the positions in mm, (voxels, 3), of `voxels`, which index the flattened grid."""
        return np.column_stack(np.unravel_index(voxels, self.shape)) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def compute_offset_mm(self, other: "Grid") -> float:
        """Return the largest distance between corresponding corners of this grid and `other`."""
        corners = np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(self.shape) - 1)
        difference = self.affine[:3] - other.affine[:3]
        return float(np.linalg.norm(corners @ difference[:, :3].T + difference[:, 3], axis=1).max())

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.shape))} voxels of {'×'.join(f'{mm:.3g}' for mm in self.voxel_mm)} mm"


@dataclass(frozen=True, eq=False)
class ImageSource:
    """One map per subject, each a raw float32 file in the cache. Its columns are the voxels in `mask`, or all.

    `native` is the grid of the user's files. Each subject's values are multiplied by its entry of `gains`.
    """

    key: str
    files: tuple[Path, ...]
    grid: Grid
    mask: Ints | None
    cache: Path
    native: Grid | None = None
    gains: Floats | None = None

    def __len__(self) -> int:
        return len(self.files)

    @property
    def width(self) -> int:
        return self.grid.size if self.mask is None else len(self.mask)

    def prefetch_columns(self, columns: Ints) -> None:
        """Cache the sorted `columns` of all subjects in memory, replacing earlier ones. Read results are unchanged."""
        if self._locate_prefetched(columns) is None and 0 < len(columns) * len(self) <= MAX_PREFETCHED_VALUES:
            _prefetched[self] = columns, self.read(np.arange(len(self)), columns)

    @cached_property
    def foreground(self) -> Ints:
        """The columns that are not 0 in every map, which is about half. Skipping the others changes no result."""
        is_used = np.zeros(self.width, bool)
        for row in range(len(self)):
            is_used |= self.read(np.array([row]))[0] != 0
        return np.flatnonzero(is_used)

    def _locate_prefetched(self, columns: Columns) -> Columns | None:
        if isinstance(columns, slice) or self not in _prefetched or not len(columns):
            return None
        start = int(np.searchsorted(prefetched := _prefetched[self][0], columns[0]))
        if np.array_equal(prefetched[start : start + len(columns)], columns):
            return slice(start, start + len(columns))
        indices = np.searchsorted(prefetched, columns)
        return indices if np.array_equal(prefetched.take(indices, mode="clip"), columns) else None

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        if (indices := self._locate_prefetched(columns)) is not None:
            return take_columns(_prefetched[self][1], indices)[rows]
        voxels = columns if self.mask is None else self.mask[columns]
        if isinstance(voxels, slice):
            span, offsets = range(self.grid.size)[voxels], None
        else:
            span = range(int(voxels.min()), int(voxels.max()) + 1) if len(voxels) else range(0)
            offsets = (voxels - span.start).astype(np.intp)
        values = np.empty((len(rows), len(span if offsets is None else offsets)), np.float32)
        sparse = len(span) > _MAX_DENSE_STRIDE * values.shape[1]
        buffer = np.empty(0 if sparse or offsets is None else len(span), np.float32)
        for target, row in zip(values, rows, strict=True):
            # Opened one at a time, so that neither memory nor open files grow with the cohort.
            with self.files[row].open("rb", buffering=0) as file:
                part = target if offsets is None else buffer
                if sparse:
                    mapped = mmap(file.fileno(), 4 * span.stop, access=ACCESS_READ)
                    part = np.frombuffer(mapped, np.float32, offset=4 * span.start)
                elif file.seek(4 * span.start) + file.readinto(part.data) != 4 * span.stop:
                    raise EOFError(
                        f"Cache file {file.name} is truncated: expected at least {4 * span.stop} bytes. "
                        "Run the command again"
                    )
            if offsets is not None:
                part.take(offsets, out=target, mode="clip")
        if self.gains is not None:
            values *= self.gains[rows, None]
        return values


def take_columns(values: Floats, columns: Columns) -> Floats:
    return values[:, columns] if isinstance(columns, slice) else values.take(columns, axis=1)


_prefetched: WeakKeyDictionary[ImageSource, tuple[Ints, Floats]] = WeakKeyDictionary()  # never pickled with a source


@dataclass(frozen=True, eq=False)
class TableSource:
    """Unencoded table columns. A missing value is NaN, and a category is its index in that column's `levels`."""

    values: Floats
    names: tuple[str, ...]
    levels: tuple[tuple[str, ...] | None, ...]
    divides: tuple[str, ...] = ()  # of the covariate `DIVISOR`: the names of the table's measures

    @cached_property
    def key(self) -> str:
        return compute_digest(self.values, self.levels, *self.divides)

    @property
    def width(self) -> int:
        return len(self.names)

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        return self.values[rows][:, columns]


@dataclass(frozen=True, eq=False)
class Relevance:
    """How much a model relies on each column of a feature: on `columns`, or on all in order.

    It is positive where higher values favour the positive class, or raise a predicted number. Only ratios within one
    model are meaningful.
    """

    values: Floats
    columns: Ints | None = None

    def to_dense(self, width: int) -> Floats:
        if self.columns is None:
            return self.values.astype(np.float32)
        values = np.zeros(width, np.float32)
        values[self.columns] = self.values
        return values


def get_root_source(source: Source) -> Source:
    """Return the cohort's underlying source, unwrapping the sources that steps added."""
    return get_root_source(source.source) if hasattr(source, "source") else source


def split_column_blocks(source: Source, row_count: int, block_size: int = 2**22) -> list[slice]:
    """Return column slices of about `block_size` values each, to iterate over a source too wide for memory."""
    column_count = max(block_size, min(2**13 * row_count, 2**26)) // max(
        row_count, 1
    )  # with many rows, short reads of each would be slow
    return [slice(start, min(start + column_count, source.width)) for start in range(0, source.width, column_count)]


@dataclass(frozen=True, eq=False)
class Subjects:
    """A subset of the rows of a cohort's features, without labels. `covariates` is by role, such as `SITE`."""

    features: Mapping[str, Source]
    rows: Ints
    covariates: Mapping[str, TableSource] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return sum(source.width for source in self.features.values())

    def matrix(self) -> Floats:
        """Return all features concatenated into an array of shape (subjects, width)."""
        parts = [source.read(self.rows) for source in self.features.values()]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def split_by_feature(self, values: Floats) -> dict[str, Relevance]:
        """Split `values`, which has an entry for each column of `matrix()`, into a `Relevance` per feature."""
        ends = np.cumsum([source.width for source in self.features.values()])
        return dict(zip(self.features, map(Relevance, np.split(values, ends[:-1])), strict=True))

    def get_site_codes(self) -> Ints:
        """Return each subject's index in the site column's levels, or zeros if there is no site column."""
        site = self.covariates.get(SITE)
        return np.zeros(len(self), np.int64) if site is None else site.values[self.rows, 0].astype(np.int64)

    def take(self, indices: Ints) -> Self:
        return replace(self, rows=self.rows[indices])

    def select_feature(self, name: str) -> Self:
        return replace(self, features={name: self.features[name]})

    def with_features(self, replacements: Mapping[str, Source]) -> Self:
        return replace(self, features={**self.features, **replacements})


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The data available for fitting. `labels` and `group_ids` have one entry for each of `subjects`.

    Subjects of one group (a person, a family, copies of a record) stay on the same side of any further split. A model
    may write checkpoints to the directory `scratch`, which is removed once its fold is stored. Files whose paths
    start with `cache_prefix` are shared by all fits of the same code.
    """

    subjects: Subjects
    labels: Labels
    group_ids: Ints
    seed: int
    target: Target = TWO_CLASSES
    scratch: Path | None = field(default=None, kw_only=True)
    cache_prefix: Path | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Ints, seed: int | None = None) -> "TrainingSet":
        seed = self.seed if seed is None else seed
        return TrainingSet(
            self.subjects.take(indices), self.labels[indices], self.group_ids[indices], seed, self.target
        )

    def select_feature(self, name: str) -> "TrainingSet":
        return replace(self, subjects=self.subjects.select_feature(name))

    def random(self, *stream_id: int) -> np.random.Generator:
        """Return the random generator identified by `stream_id`, which depends only on that and on `seed`."""
        return np.random.default_rng([self.seed, len(stream_id), *stream_id])

    @property
    def class_indices(self) -> Ints:
        return self.target.get_class_indices(self.labels)

    def balancing_weights(self) -> Floats:
        """Return a weight for each subject, with mean 1, that gives all classes the same total."""
        return len(self) / self.target.output_count / np.bincount(self.class_indices)[self.class_indices]

    def log_priors(self) -> Floats:
        """Return the log of each class's frequency. Subtracting it from a model's logits balances them."""
        return np.log(np.bincount(self.class_indices, minlength=self.target.output_count) / len(self))
