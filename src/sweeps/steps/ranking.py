"""Ranks the eligible voxels of a map by a rank test, for many training sets at once, and caches the rankings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from sweeps.core.files import cache_array, compute_digest, open_atomically, read_cached, write_text
from sweeps.core.threads import map_in_threads
from sweeps.sets import Floats, ImageSource, Ints, Source, TrainingSet, get_root_source
from sweeps.steps import rank_tests
from sweeps.steps.columns import ELIGIBLE_FRACTION
from sweeps.steps.rank_tests import create_rank_test, sort_subjects

STORED_DEPTH = 10_000  # so that one stored ranking serves every usual pool size
_SETS_PER_SCAN = 128
_BLOCK_VALUES = 2**20
_READ_VALUES = 2**24
_SOURCE_DIGEST = compute_digest([Path(path).read_text(encoding="utf-8") for path in (__file__, rank_tests.__file__)])


def rank_voxels(feature: str, sets: Sequence[TrainingSet], size: int) -> list[Ints]:
    """Return, for each of `sets`, up to `size` eligible columns of `feature` with the smallest p-values."""
    source = sets[0].subjects.features[feature]
    if not isinstance(source, ImageSource):
        return [_rank_adjusted(training.subjects.features[feature], training, size) for training in sets]
    depth = max(size, STORED_DEPTH)
    directory = source.cache / "rankings" / compute_digest(source.key, _SOURCE_DIGEST)
    paths = [directory / f"{compute_digest(training.subjects.rows, training.labels, depth)}.npy" for training in sets]
    # The lock prevents several workers from ranking the same sets.
    with FileLock(directory / f"{compute_digest([path.name for path in paths])}.lock"):
        rankings = [read_cached(path) for path in paths]
        if missing := [index for index, ranking in enumerate(rankings) if ranking is None]:
            sorted_voxels = _SortedVoxels.load_or_create(source, directory)
            for start in range(0, len(missing), _SETS_PER_SCAN):
                batch = missing[start : start + _SETS_PER_SCAN]
                for index, ranking in zip(
                    batch, _rank_sorted_voxels(sorted_voxels, [sets[i] for i in batch], depth), strict=True
                ):
                    rankings[index] = ranking
                    cache_array(paths[index], ranking)
    return [ranking[:size] for ranking in rankings]


def _rank_adjusted(source: Source, training: TrainingSet, size: int) -> Ints:
    """Rank an adjusted `source`, whose values differ per training set. Eligibility uses the unadjusted map."""
    image, rows = get_root_source(source), training.subjects.rows
    assert isinstance(image, ImageSource)
    eligible = np.ones(image.width, bool)
    if image.mask is None:
        total = sum(np.abs(image.read(row)[0], dtype=np.float64) for row in rows[:, None])
        eligible = total > ELIGIBLE_FRACTION * np.max(total)
    run_test = create_rank_test([training], [np.arange(len(rows))], len(rows))

    def compute_statistics(voxels: Ints) -> tuple[Ints, Floats]:
        order = sort_subjects(np.ascontiguousarray(source.read(rows, voxels).T))
        return voxels, run_test(order, np.ones((len(voxels), 1), bool))[0]

    top_voxels, voxels = _TopVoxels(size), np.flatnonzero(eligible)
    for statistics in map_in_threads(
        compute_statistics, np.array_split(voxels, len(voxels) * len(rows) // (4 * _BLOCK_VALUES) + 1)
    ):
        top_voxels.update(*statistics)
    return top_voxels.get_ranking()


@dataclass(frozen=True)
class _SortedVoxels:
    """A file with a record for each voxel that could be eligible in any training set. It holds no labels."""

    path: Path
    subject_count: int
    masked: bool

    @classmethod
    def load_or_create(cls, source: ImageSource, directory: Path) -> "_SortedVoxels":
        sorted_voxels = cls(directory / "sorted.bin", len(source), source.mask is not None)
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "sorted.lock"):
            if (
                not sorted_voxels.path.exists()
                or read_cached(directory / "sorted.json") != sorted_voxels.path.stat().st_size
            ):
                sorted_voxels._write(source)
                write_text(directory / "sorted.json", str(sorted_voxels.path.stat().st_size), durable=False)
        return sorted_voxels

    @property
    def record_dtype(self) -> np.dtype[Any]:
        fields = [("voxel", "i4"), ("magnitude", "f4", (self.subject_count,)), ("order", "u2", (self.subject_count,))]
        return np.dtype(fields, align=True)

    def read_blocks(self) -> Iterator[NDArray[np.void]]:
        with self.path.open("rb") as file:
            while len(block := np.fromfile(file, self.record_dtype, _BLOCK_VALUES // self.subject_count)):
                yield block

    def _write(self, source: ImageSource) -> None:
        rows = np.arange(self.subject_count)
        voxels = np.arange(source.width) if self.masked else _find_candidate_voxels(source)
        per_read, per_block = _READ_VALUES // self.subject_count, _BLOCK_VALUES // self.subject_count
        with open_atomically(self.path, durable=False) as file:
            for part in np.split(voxels, range(per_read, len(voxels), per_read)):
                boundaries = range(per_block, len(part), per_block)
                pieces = zip(
                    np.split(part, boundaries), np.split(source.read(rows, part), boundaries, axis=1), strict=True
                )
                for block in map_in_threads(lambda piece: self._sort(*piece), pieces):
                    file.write(block.data)

    def _sort(self, voxels: Ints, values: Floats) -> NDArray[np.void]:
        by_voxel = np.ascontiguousarray(values.T)
        block = np.zeros(len(voxels), self.record_dtype)
        block["voxel"], block["magnitude"], block["order"] = voxels, np.abs(by_voxel), sort_subjects(by_voxel)
        return block


def _find_candidate_voxels(source: ImageSource) -> Ints:
    """Return the voxels that can exceed the eligibility threshold in some training set. The rest affect no result."""
    minimum, maximum = np.full(source.width, np.inf, np.float32), np.zeros(source.width, np.float32)
    for row in range(len(source)):
        magnitude = source.read(np.array([row]))[0]
        np.abs(magnitude, out=magnitude)
        np.minimum(minimum, magnitude, out=minimum)
        np.maximum(maximum, magnitude, out=maximum)
    return np.flatnonzero(maximum > 0.999 * ELIGIBLE_FRACTION * minimum.max())


def _rank_sorted_voxels(sorted_voxels: _SortedVoxels, sets: Sequence[TrainingSet], depth: int) -> list[Ints]:
    rows, subject_count = [training.subjects.rows for training in sets], sorted_voxels.subject_count
    run_test = create_rank_test(sets, rows, subject_count)
    # Sums replace means, because the set size cancels. In float64 the rounding error is negligible.
    members = np.column_stack([np.bincount(set_rows, minlength=subject_count) for set_rows in rows]).astype(np.float64)
    thresholds = np.full(len(sets), -1.0)
    if not sorted_voxels.masked:
        for peaks in map_in_threads(
            lambda block: (block["magnitude"] @ members).max(axis=0), sorted_voxels.read_blocks()
        ):
            thresholds = np.maximum(thresholds, ELIGIBLE_FRACTION * peaks)

    def compute_statistics(block: NDArray[np.void]) -> tuple[Ints, Floats]:
        eligible = block["magnitude"] @ members > thresholds
        used = eligible.any(axis=1)
        return block["voxel"][used], run_test(block["order"][used], eligible[used])

    top_voxels = [_TopVoxels(depth) for _ in sets]
    for voxels, z in map_in_threads(compute_statistics, sorted_voxels.read_blocks()):
        for top, values in zip(top_voxels, z, strict=True):
            top.update(voxels, values)
    return [top.get_ranking() for top in top_voxels]


class _TopVoxels:
    """Tracks the `depth` highest values of a stream. Ties go to the earlier value."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.threshold = -1.0
        self.voxels: Ints = np.empty(0, np.int32)
        self.values: Floats = np.empty(0)

    def update(self, voxels: Ints, values: Floats) -> None:
        above = np.flatnonzero(values > self.threshold)
        self.voxels, self.values = np.append(self.voxels, voxels[above]), np.append(self.values, values[above])
        if len(self.values) > 2 * self.depth:
            self.threshold = float(np.partition(self.values, -self.depth)[-self.depth])
            retained = self.values >= self.threshold
            self.voxels, self.values = self.voxels[retained], self.values[retained]

    def get_ranking(self) -> Ints:
        return self.voxels[np.argsort(-self.values, kind="stable")[: self.depth]]
