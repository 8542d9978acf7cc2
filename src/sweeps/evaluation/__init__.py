"""Cross-validates pipelines: skips what is stored, dispatches the rest in chunks, and stores each as it ends."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from sweeps.core.files import compute_digest, open_atomically
from sweeps.core.stable_names import get_stable_name
from sweeps.evaluation.chunks import Chunk
from sweeps.execution import ResourceRequirements, TaskCancelledError, is_never_cancelled
from sweeps.execution.dispatch import Dispatcher, Task
from sweeps.execution.progress import Progress
from sweeps.models import Cost, Pipeline
from sweeps.sets import Ints, TrainingSet
from sweeps.sets.splits import Fold
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.covariates import Covariates
from sweeps.stats.predictions import Predictions
from sweeps.store import Store
from sweeps.store.folds import FoldResult, StoredFold
from sweeps.store.keys import (
    compute_code_key,
    compute_data_key,
    compute_evaluation_key,
    compute_fold_key,
    may_read_site,
)

_CHUNK_SECONDS = 10
_CHUNK_SIZES = (1, 2, 5, 10, 25, 50)  # which divide the usual numbers of folds


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A pipeline and folds of `dataset`: a cohort or, in a nested search, an outer fold's training set."""

    pipeline: Pipeline
    dataset: TrainingSet
    folds: Sequence[Fold]
    explain: bool = False  # whether to store feature relevance for the first repeat
    save_models: bool = False
    needs_parameter_count: bool = False  # whether to refit first-repeat folds that were stored without it
    covariates: Covariates | None = None  # of the cohort, for the balanced metric
    keys_with_site: Collection[str] = ()  # data keys that stored runs have, although they include an unread site

    @cached_property
    def data_key(self) -> str:
        key = compute_data_key(self.dataset)
        return (
            key if key in self.keys_with_site or may_read_site(self.pipeline) else compute_data_key(self.dataset, False)
        )

    @cached_property
    def evaluation_key(self) -> str:
        return compute_evaluation_key(self.pipeline, self.data_key)

    @cached_property
    def stored_folds(self) -> list[StoredFold]:
        return [StoredFold(fold.repeat, fold.index, self.evaluation_key, compute_fold_key(fold)) for fold in self.folds]

    @cached_property
    def cost(self) -> Cost:
        widths = {name: source.width for name, source in self.dataset.subjects.features.items()}
        fold = self.folds[0]
        return self.pipeline.cost(len(self.dataset) - len(fold.test) if fold.train is None else len(fold.train), widths)

    @property
    def chunk_size(self) -> int:
        """The fewest folds that amortise a chunk's overhead. Small chunks balance load and lose less in a crash."""
        min_seconds, max_size = (
            max(_CHUNK_SECONDS, 20 * (self.cost.shared + self.cost.setup)),
            self.pipeline.folds_per_chunk,
        )
        return min(max_size, next((size for size in _CHUNK_SIZES if size * self.cost.seconds >= min_seconds), max_size))

    def split_chunks(self, gpu: bool = False) -> list[Sequence[Fold]]:
        """Split the folds into chunks by index, so that a resumed run batches them as an uninterrupted one does."""
        size = (gpu and self.cost.gpu_folds) or self.chunk_size
        return [self.folds[start : start + size] for start in range(0, len(self.folds), size)]

    def is_fold_complete(self, fold: Fold, results: Mapping[str, FoldResult], store: Store) -> bool:
        """Return whether `fold` is in `results`, and `store` has all else that is requested of it."""
        if (key := compute_fold_key(fold)) not in results:
            return False
        if self.save_models and not store.folds.get_model_path(self.evaluation_key, key).exists():
            return False
        lacks_relevance = (
            self.explain
            and not fold.repeat
            and (
                not store.folds.has_relevance(self.evaluation_key, key)
                or store.folds.has_outdated_relevance(
                    self.evaluation_key, key, get_stable_name(type(self.pipeline.model))
                )
            )
        )
        lacks_count = self.needs_parameter_count and not fold.repeat and results[key].parameter_count is None
        return not lacks_relevance and not lacks_count

    def list_missing_chunks(self, results: Mapping[str, FoldResult], store: Store, gpu: bool) -> list[list[Fold]]:
        chunks = (
            [f for f in chunk if not self.is_fold_complete(f, results, store)] for chunk in self.split_chunks(gpu)
        )
        return [folds for folds in chunks if folds]


@dataclass(eq=False)
class EvaluationState:
    """The state of an evaluation. `results`, by fold key, are incomplete until `ended`, and after an `error`."""

    evaluation: Evaluation
    results: dict[str, FoldResult]
    error: Exception | None = None
    trained_count: int = 0
    tasks: Sequence[Task[list[FoldResult]]] = field(default=(), repr=False)
    is_cancelled: Callable[[], bool] = is_never_cancelled
    on_start: Callable[[], None] = lambda: None  # called as each chunk starts
    on_chunk: Callable[[], None] = lambda: None

    @property
    def was_cancelled(self) -> bool:
        return isinstance(self.error, TaskCancelledError)

    @property
    def ended(self) -> bool:
        return all(task.ended for task in self.tasks)

    def check_cancelled(self) -> bool:
        return self.is_cancelled()

    def summarise_costs(self) -> dict[str, float]:
        """Return the folds' number and seconds and, if it was counted, their mean `parameter_count`."""
        results = [self.results[fold.key] for fold in self.evaluation.stored_folds]
        counts = [result.parameter_count for result in results if result.parameter_count is not None]
        seconds = sum(result.seconds for result in results)
        costs = {"seconds_per_fold": seconds / len(results), "training_seconds": seconds, "fit_count": len(results)}
        return costs | ({"parameter_count": round(fmean(counts))} if counts else {})

    def summarise_blend(self, sites: Ints | None) -> dict[str, Any]:
        """Return each ensemble member's mean `weight` and, if scored without it, what it `added` to the metric."""
        results, predictions = (
            [self.results[fold.key] for fold in self.evaluation.stored_folds],
            self.predictions(sites),
        )
        names, metric = list(results[0].blend_weights), predictions.scoring.default_metric
        summary: dict[str, Any] = {
            name: {"weight": fmean(r.blend_weights.get(name, 0) for r in results)} for name in names
        }
        for name in results[0].ablation_scores:
            ablated = replace(
                self, results={r.key: replace(r, scores=r.ablation_scores[name]) for r in results}
            ).predictions(sites)
            [difference] = compare_configurations([predictions, ablated], [(0, 1)], metric)
            summary[name] |= {"added": difference.estimate, "interval": difference.interval}
        return summary

    def predictions(self, sites: Ints | None = None) -> Predictions:
        dataset, pairs = self.evaluation.dataset, zip(self.evaluation.folds, self.evaluation.stored_folds, strict=True)
        folds = [(fold.repeat, fold.index, fold.test, self.results[stored.key].scores) for fold, stored in pairs]
        covariates = self.evaluation.covariates and self.evaluation.covariates.take(dataset.subjects.rows)
        return Predictions.from_folds(folds, dataset.labels, dataset.group_ids, sites, dataset.target, covariates)


def estimate_resources(evaluations: Sequence[Evaluation]) -> ResourceRequirements:
    costs = [evaluation.cost for evaluation in evaluations]
    tasks = sum(len(evaluation.split_chunks()) for evaluation in evaluations)
    return ResourceRequirements(tasks, max(cost.memory for cost in costs), any(cost.uses_gpu for cost in costs))


@dataclass
class Evaluator:
    """Once `is_cancelled()`, all its evaluations end with `TaskCancelledError`."""

    store: Store
    dispatcher: Dispatcher
    is_cancelled: Callable[[], bool] = is_never_cancelled

    @property
    def progress(self) -> Progress:
        return self.dispatcher.progress

    def start(self, evaluations: Sequence[Evaluation]) -> list[EvaluationState]:
        """Queue the folds of `evaluations` that are not stored. A failed evaluation does not stop the others."""
        states = [
            EvaluationState(
                evaluation, self.store.folds.load(evaluation.evaluation_key), is_cancelled=self.is_cancelled
            )
            for evaluation in evaluations
        ]
        for state in states:
            chunks = state.evaluation.list_missing_chunks(state.results, self.store, self.runs_on_gpu(state.evaluation))
            state.tasks = [self._create_task(state, folds) for folds in chunks]
        self._queue_rankings([task.run for state in states for task in state.tasks if task.gpu])
        for state in sorted(states, key=lambda state: sum(task.size * task.estimated_seconds for task in state.tasks)):
            self.dispatcher.add(state.tasks)
        return states

    def runs_on_gpu(self, evaluation: Evaluation) -> bool:
        return evaluation.cost.uses_gpu and self.dispatcher.workers.gpu_size > 0

    def finish(self, state: EvaluationState) -> EvaluationState:
        self.dispatcher.finish(state.tasks)
        return state

    def evaluate(self, evaluations: Sequence[Evaluation]) -> list[EvaluationState]:
        return [self.finish(state) for state in self.start(evaluations)]

    def _queue_rankings(self, chunks: Sequence[Any]) -> None:
        """Have CPU workers cache the voxel rankings of GPU chunks. On a cache miss, the chunk computes them."""
        rankings = {ranking.key: ranking for chunk in chunks for ranking in chunk.list_rankings()}
        self.dispatcher.add(
            [
                Task(
                    name=key,
                    run=ranking,
                    is_needed=lambda: True,
                    is_cancelled=self.is_cancelled,
                    on_result=lambda _: None,
                    on_error=lambda _: None,
                    work=key,
                    size=0,
                    estimated_seconds=0,
                )
                for key, ranking in rankings.items()
            ]
        )

    def _create_task(self, state: EvaluationState, folds: Sequence[Fold]) -> Task[list[FoldResult]]:
        evaluation = state.evaluation
        chunk = Chunk(
            evaluation.pipeline,
            evaluation.dataset,
            folds,
            evaluation.evaluation_key,
            compute_code_key(evaluation.pipeline),
            [self.store.get_scratch_directory(evaluation.evaluation_key, compute_fold_key(fold)) for fold in folds],
            evaluation.explain,
            evaluation.save_models,
            self.store.cache / "stages",
        )

        def is_needed() -> bool:
            state.results |= self.store.folds.load_chunk(chunk.evaluation_key, chunk.keys)
            return not state.error and not all(
                evaluation.is_fold_complete(fold, state.results, self.store) for fold in folds
            )

        def on_error(error: Exception) -> None:
            state.error = state.error or error

        return Task(
            name=compute_digest(chunk.evaluation_key, chunk.keys),
            run=chunk,
            is_needed=is_needed,
            on_result=lambda results: self._save_results(chunk, results, state),
            on_error=on_error,
            is_cancelled=state.check_cancelled,
            on_start=lambda: state.on_start(),
            on_done=lambda: state.on_chunk(),
            work=evaluation.evaluation_key,
            size=len(folds),
            estimated_seconds=evaluation.cost.seconds + evaluation.cost.shared / len(folds),
            scratch=chunk.scratch,
            gpu=self.runs_on_gpu(evaluation),
        )

    def _save_results(self, chunk: Chunk, results: list[FoldResult], state: EvaluationState) -> None:
        for result in results:
            if result.relevance is not None:
                self.store.folds.save_relevance(chunk.evaluation_key, result.key, result.relevance)
            if result.model:
                with open_atomically(self.store.folds.get_model_path(chunk.evaluation_key, result.key)) as file:
                    file.write(result.model)
        # A fold that was fitted again for its maps, model or size keeps the scores that it had.
        new_results = [
            replace(stored or result, relevance=None, model=None, parameter_count=result.parameter_count)
            for result in results
            if not (stored := state.results.get(result.key)) or (result.parameter_count and not stored.parameter_count)
        ]
        if new_results:
            self.store.folds.save(chunk.evaluation_key, new_results)
        state.results |= {result.key: result for result in new_results}
        state.trained_count += len(new_results)
        for directory in chunk.scratch:
            shutil.rmtree(directory, ignore_errors=True)
