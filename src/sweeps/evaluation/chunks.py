"""Worker tasks that fit several folds together and score their held-out subjects."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sweeps.core.errors import WorkerRefusedError
from sweeps.core.files import compute_digest
from sweeps.execution.devices import get_used_device_type
from sweeps.execution.gpus import fit_within_gpu_memory
from sweeps.models import FittedPipeline, Pipeline
from sweeps.models.ensemble import WeightedEnsemble
from sweeps.models.relevance import RowCombiner
from sweeps.models.size import count_parameters
from sweeps.sets import Floats, ImageSource, Relevance, Subjects, TrainingSet
from sweeps.sets.splits import Fold
from sweeps.steps.pool import VoxelPool
from sweeps.steps.table import TableEncoding
from sweeps.store.folds import FoldResult
from sweeps.store.keys import compute_code_key, compute_data_key, compute_fold_key
from sweeps.store.serialization import serialise_value


@dataclass(frozen=True, eq=False)
class Ranking:
    """A task that ranks the voxels of the single map of `dataset` in `folds`, and caches the rankings."""

    pool: VoxelPool
    dataset: TrainingSet
    folds: Sequence[Fold]

    @property
    def key(self) -> str:
        return compute_digest(compute_data_key(self.dataset), [compute_fold_key(fold) for fold in self.folds])

    def __call__(self) -> None:
        next(self.pool.fit([fold.select_training_set(self.dataset) for fold in self.folds]))


@dataclass(frozen=True, eq=False)
class Chunk:
    """A task that fits `folds` together. It holds everything that a worker needs except the image cache."""

    pipeline: Pipeline
    dataset: TrainingSet
    folds: Sequence[Fold]
    evaluation_key: str
    code_key: str
    scratch: Sequence[Path]
    explain: bool
    save_models: bool = False
    cache: Path | None = None

    @cached_property
    def keys(self) -> list[str]:
        return [compute_fold_key(fold) for fold in self.folds]

    def list_rankings(self) -> list[Ranking]:
        """Return the rankings that another worker can cache ahead: those of maps that no earlier step changes."""
        steps = [step for step in self.pipeline.steps if not isinstance(step, TableEncoding)]
        if not steps or not isinstance(pool := steps[0], VoxelPool):
            return []
        subjects = self.dataset.subjects
        maps = [{name: source} for name, source in subjects.features.items() if isinstance(source, ImageSource)]
        return [
            Ranking(pool, replace(self.dataset, subjects=replace(subjects, features=features)), self.folds)
            for features in maps
        ]

    def __call__(self) -> list[FoldResult]:
        check_worker(self.pipeline, self.dataset, self.code_key)
        return fit_within_gpu_memory(self._fit_folds, list(zip(self.folds, self.keys, self.scratch, strict=True)))

    def _fit_folds(self, batch: Sequence[tuple[Fold, str, Path]]) -> list[FoldResult]:
        start_time = time.perf_counter()
        prefix = self.cache and self.cache / self.code_key
        sets = [
            replace(fold.select_training_set(self.dataset), scratch=directory, cache_prefix=prefix)
            for fold, _, directory in batch
        ]
        results, combiner, explainers = [], RowCombiner(), {}
        scored = fit_and_score(self.pipeline, sets, [self.dataset.subjects.take(fold.test) for fold, _, _ in batch])
        for (fold, key, _), training, (fitted, scores) in zip(batch, sets, scored, strict=True):
            if self.explain and not fold.repeat:
                explainers[key] = fitted.defer_relevance(training, combiner)
            result = FoldResult(key, self.dataset.subjects.rows[fold.test], scores, 0.0, dict(fitted.curves))
            result = _add_blend(result, fitted, self.dataset.subjects.take(fold.test))
            parameter_count = None if fold.repeat else count_parameters(fitted.model)
            model = serialise_value(fitted) if self.save_models else None
            results.append(replace(result, parameter_count=parameter_count, model=model, device=get_used_device_type()))
        maps = {key: _map_relevance_to_grid(relevance(), self.dataset) for key, relevance in explainers.items()}
        seconds = (time.perf_counter() - start_time) / len(results)
        return [replace(result, seconds=seconds, relevance=maps.get(result.key)) for result in results]


def fit_and_score(
    pipeline: Pipeline, sets: Sequence[TrainingSet], held_out: Sequence[Subjects]
) -> Iterator[tuple[FittedPipeline, Floats]]:
    """Fit `pipeline` on `sets` together, and yield each fit with its checked scores of its `held_out` subjects."""
    for fitted, subjects in zip(pipeline.fit(sets), held_out, strict=True):
        scores = np.asarray(fitted.score(subjects), np.float64)
        if scores.shape != (shape := (len(subjects), sets[0].target.output_count)):
            raise ValueError(
                f"score() must give (subjects, classes), or one column for a number, here {shape}: {scores.shape}"
            )
        if not np.isfinite(scores).all():
            raise FloatingPointError("training diverged: some scores are not finite")
        yield fitted, scores


def _add_blend(result: FoldResult, fitted: FittedPipeline, subjects: Subjects) -> FoldResult:
    """Return `result` with an ensemble's weights, and its scores of `subjects` without each member."""
    if not isinstance(model := fitted.unscaled_model, WeightedEnsemble):
        return result
    scores = {name: fitted.replace_model(other).score(subjects) for name, other in model.list_ablations().items()}
    return replace(result, blend_weights=model.list_shares(), ablation_scores=scores)


def _map_relevance_to_grid(relevance: Mapping[str, Relevance], training: TrainingSet) -> dict[str, Relevance]:
    grid_relevance = dict(relevance)
    for name, source in training.subjects.features.items():
        if isinstance(source, ImageSource) and source.mask is not None:
            if (columns := grid_relevance[name].columns) is not None:
                grid_relevance[name] = Relevance(grid_relevance[name].values, source.mask[columns])
            else:
                grid_relevance[name] = Relevance(
                    Relevance(grid_relevance[name].values, source.mask).to_dense(source.grid.size)
                )
    return grid_relevance


def check_worker(pipeline: Pipeline, dataset: TrainingSet, code_key: str) -> None:
    """Raise `WorkerRefusedError` if this worker's code differs from `code_key` or it cannot read the image cache."""
    if compute_code_key(pipeline) != code_key:
        raise WorkerRefusedError(
            "A worker's code differs from this command's, so it refused its work. Install the same code everywhere, "
            "restart the workers, and do not edit a model while it runs."
        )
    for source in dataset.subjects.features.values():
        if isinstance(source, ImageSource) and not source.files[0].exists():
            raise WorkerRefusedError(
                f"A worker cannot see the image cache, {source.cache}. "
                "Run the command in a directory that every worker has under the same path."
            )
