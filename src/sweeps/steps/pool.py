"""The voxel pool: of each map, the voxels that follow the training subjects' labels most closely."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sweeps.core.errors import InputError
from sweeps.core.settings import PoolSize, settings
from sweeps.sets import (
    ALL,
    TABLE,
    Columns,
    Floats,
    ImageSource,
    Ints,
    Relevance,
    Source,
    Subjects,
    TrainingSet,
    get_root_source,
)
from sweeps.steps import StepCost

RANKING_SECONDS = 3e-9  # per subject and voxel, in one pass for all folds of a chunk


@dataclass(frozen=True, eq=False)
class ColumnSubset:
    """A view of the `columns` of `source`."""

    source: Source
    columns: Ints

    @property
    def width(self) -> int:
        return len(self.columns)

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        return self.source.read(rows, self.columns[columns])


@dataclass(frozen=True, eq=False)
class FittedPool:
    voxels: dict[str, Ints]  # by feature, best first

    stores_training_data = False

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {}

    def transform(self, subjects: Subjects) -> Subjects:
        features = subjects.features
        return subjects.with_features(
            {name: ColumnSubset(features[name], voxels) for name, voxels in self.voxels.items()}
        )

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        return {
            **relevance,
            **{n: Relevance(relevance[n].to_dense(len(voxels)), voxels) for n, voxels in self.voxels.items()},
        }


@settings
class VoxelPool:
    size: PoolSize
    at_most: bool = False  # whether to accept fewer than `size` eligible voxels

    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        output_widths = {name: width if name == TABLE else self.size for name, width in widths.items()}
        return StepCost(output_widths, shared_seconds=RANKING_SECONDS * subject_count * sum(widths.values()))

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedPool]:
        from sweeps.steps.ranking import rank_voxels

        sources = sets[0].subjects.features  # a reduced map has no voxels left to select from
        maps = [n for n, source in sources.items() if n != TABLE and source.width == get_root_source(source).width]
        rankings = {name: rank_voxels(name, sets, self.size) for name in maps}
        for name, ranked in rankings.items():
            if (eligible_count := min(map(len, ranked))) < self.size and not self.at_most:
                raise InputError(
                    f"pool={self.size} is more than the {eligible_count:,} voxels of {name} that are eligible in "
                    "one fold. Use a smaller pool, or pool=all."
                )
            # Folds select mostly the same voxels, and reading scattered voxels costs far more than indexing them.
            if len(sets) > 1 and isinstance(source := sets[0].subjects.features[name], ImageSource):
                source.prefetch_columns(np.unique(np.concatenate(ranked)))
        for index in range(len(sets)):
            yield FittedPool({name: ranked[index] for name, ranked in rankings.items()})
