"""Replaces each map by the means of an atlas's regions, or of cubic blocks. Nothing is learned from the subjects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sweeps.core.errors import InputError
from sweeps.core.files import compute_digest
from sweeps.sets import (
    ALL,
    TABLE,
    Columns,
    Floats,
    Grid,
    ImageSource,
    Ints,
    Relevance,
    Source,
    Subjects,
    TrainingSet,
    get_root_source,
)
from sweeps.steps import StepCost
from sweeps.steps.residuals import ResidualSource

_TYPICAL_REGION_COUNT = 200


class Parcellation(Protocol):
    """Its `repr` identifies its content."""

    def resample_regions(self, grid: Grid) -> tuple[Ints, list[str]]:
        """Return the region index of each voxel, with 0 for none, and the names."""
        ...


@lru_cache(maxsize=4)
def _get_shared_means(files: tuple[Path, ...], key: str) -> dict[int, Floats]:
    """Return the rows' means that this process has computed, as each of a worker's tasks has its own sources."""
    return {}


class RegionSource:
    """`regions` has the index of each column of `source`, from 1, or 0 for none. A subject's map is read once."""

    def __init__(self, source: Source, regions: Ints) -> None:
        self.source, self.regions, self.width = source, regions, int(regions.max())
        self._indices = regions.astype(np.intp)
        self._sizes, self._means = np.bincount(self._indices)[1:], dict[int, Floats]()
        if isinstance(source, ImageSource) and source.files:  # which are named after their content
            self._means = _get_shared_means(source.files, compute_digest(regions, source.mask, source.gains))

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        for row in set(rows.tolist()) - self._means.keys():
            sums = np.bincount(self._indices, self.source.read(np.array([row]))[0])
            self._means[row] = (sums[1:] / self._sizes).astype(np.float32)
        values = np.empty((len(rows), len(self._sizes[columns])), np.float32)
        for target, row in zip(values, rows.tolist(), strict=True):
            target[:] = self._means[row][columns]
        return values


@dataclass(frozen=True, eq=False)
class FittedRegions:
    regions: dict[str, Ints]  # by map

    stores_training_data = False

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {}

    def transform(self, subjects: Subjects) -> Subjects:
        return subjects.with_features({name: self._average_map(name, subjects.features[name]) for name in self.regions})

    def _average_map(self, name: str, source: Any) -> Source:
        if isinstance(source, ResidualSource):
            unadjusted: Any = source.source
            return replace(source, source=_wrap_source(self, name, unadjusted))
        return _wrap_source(self, name, source)

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        """Give each voxel the relevance of its region."""
        return {**relevance} | {
            name: Relevance(np.append(np.float32(0), relevance[name].to_dense(int(regions.max())))[regions])
            for name, regions in self.regions.items()
        }


@lru_cache(maxsize=4)
def _wrap_source(fitted: FittedRegions, name: str, source: Any) -> RegionSource:
    """Return one source for all folds, so that they share the subjects' means."""
    return RegionSource(source, fitted.regions[name])


@dataclass(frozen=True)
class RegionMeans:
    atlas: Parcellation

    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        output_widths = {name: width if name == TABLE else _TYPICAL_REGION_COUNT for name, width in widths.items()}
        return StepCost(output_widths, shared_seconds=0.3 + 4e-9 * subject_count * sum(widths.values()))

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedRegions]:
        fitted = FittedRegions({})
        for name, source in sets[0].subjects.features.items():
            if isinstance(source, ImageSource):
                regions = self.atlas.resample_regions(source.grid)[0][ALL if source.mask is None else source.mask]
                if not regions.any() or not source.grid.oriented:
                    cause = (
                        "lies outside the mask of"
                        if source.grid.oriented
                        else "cannot be placed without the orientation of"
                    )
                    raise InputError(f"reduction.atlas {cause} {name}.")
                fitted.regions[name] = _renumber_regions(regions)
        yield from [fitted] * len(sets)


def fit_block_means(subjects: Subjects, block_mm: float) -> FittedRegions:
    """Return the step that averages, in cubes of `block_mm`, each feature of `subjects` that is a whole map."""
    images = {name: get_root_source(source) for name, source in subjects.features.items()}
    maps = [(n, s) for n, s in images.items() if isinstance(s, ImageSource) and s.width == subjects.features[n].width]
    return _create_block_means(tuple(maps), block_mm)


@lru_cache(maxsize=2)
def _create_block_means(maps: tuple[tuple[str, ImageSource], ...], block_mm: float) -> FittedRegions:
    return FittedRegions({name: _renumber_regions(1 + number_blocks(source, block_mm)) for name, source in maps})


def number_blocks(source: ImageSource, block_mm: float) -> Ints:
    """Return, for each column of `source`, the index of the cube of about `block_mm` that it lies in."""
    sides = (block_mm / source.grid.voxel_mm).round().clip(1).astype(int)
    x, y, z = (np.arange(length) // side for length, side in zip(source.grid.shape, sides, strict=True))
    blocks = (x[:, None, None] * (y[-1] + 1) + y[:, None]) * (z[-1] + 1) + z
    return blocks.ravel()[ALL if source.mask is None else source.mask]


def _renumber_regions(regions: Ints) -> Ints:
    """Return `regions` numbered from 1 without gaps, with 0 still for none."""
    is_used = np.bincount(regions) > 0
    is_used[0] = True
    return (np.cumsum(is_used, dtype=np.int32) - 1)[regions]
