"""The permutation test: permutes the labels and repeats the whole evaluation, including the split into folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np

from sweeps.core.errors import InputError, describe_error
from sweeps.core.files import compute_digest
from sweeps.core.settings import describe_settings
from sweeps.evaluation import Evaluation, Evaluator
from sweeps.evaluation.chunks import check_worker, fit_and_score
from sweeps.execution import TaskCancelledError
from sweeps.execution.dispatch import Task
from sweeps.execution.gpus import fit_within_gpu_memory
from sweeps.models import Pipeline
from sweeps.sets import Floats, Ints, TrainingSet
from sweeps.sets.splits import Fold, Scheme, list_scoring_parts
from sweeps.stats.covariates import Covariates
from sweeps.stats.metrics import Metric
from sweeps.stats.predictions import Predictions
from sweeps.stats.scoring import get_scoring
from sweeps.store.keys import compute_code_key


class PermutationError(RuntimeError):
    """A fit failed under permuted labels. Leaving that permutation out would bias the test."""


def permute_labels(dataset: TrainingSet, sites: Ints, rng: np.random.Generator) -> TrainingSet:
    """Return `dataset` with labels exchanged between groups of equal size and site, and shuffled within groups."""
    order = np.lexsort((rng.random(len(dataset)), sites, dataset.group_ids))
    _, starts, sizes = np.unique(
        dataset.group_ids[order] * (sites.max() + 1) + sites[order], return_index=True, return_counts=True
    )
    strata = sizes * (sites.max() + 1) + sites[order][starts]
    source_groups = np.empty(len(starts), np.int64)
    source_groups[np.argsort(strata, kind="stable")] = np.lexsort((rng.random(len(strata)), strata))
    labels = np.empty_like(dataset.labels)
    source_indices = np.arange(len(dataset)) + np.repeat(starts[source_groups] - starts, sizes)
    labels[np.lexsort((sites, dataset.group_ids))] = dataset.labels[order][source_indices]
    return replace(dataset, labels=labels, seed=int(rng.integers(2**60)))


@dataclass(frozen=True, eq=False)
class Permutations:
    """A task that computes the metric of one repeat under each of the permutations `numbers`."""

    pipeline: Pipeline
    dataset: TrainingSet
    cv: Scheme
    sites: Ints
    numbers: Sequence[int]
    code_key: str
    metric_name: str
    gpu_folds: int = 0  # in a batch, on a GPU worker
    covariates: Covariates | None = None

    def __call__(self) -> dict[int, float]:
        check_worker(self.pipeline, self.dataset, self.code_key)
        size = self.gpu_folds or self.pipeline.folds_per_chunk
        datasets, splits = zip(*map(self._draw_permutation, self.numbers), strict=True)
        indexed_folds = [(index, fold) for index, folds in enumerate(splits) for fold in folds]
        scored_folds: list[list[Any]] = [[] for _ in datasets]

        def score_folds(batch: Sequence[tuple[int, Fold]]) -> list[Floats]:
            sets = [fold.select_training_set(datasets[index]) for index, fold in batch]
            held_out = [self.dataset.subjects.take(fold.test) for _, fold in batch]
            return [scores for _, scores in fit_and_score(self.pipeline, sets, held_out)]

        for batch in batched(indexed_folds, size):
            for (index, fold), scores in zip(batch, fit_within_gpu_memory(score_folds, batch), strict=True):
                scored_folds[index].append((0, fold.index, fold.test, scores))
        parts = list_scoring_parts(self.cv, splits[0], len(self.dataset))
        values = [
            Predictions.from_folds(
                folds, dataset.labels, dataset.group_ids, parts, dataset.target, self.covariates
            ).compute_mean_metrics()[self.metric_name]
            for folds, dataset in zip(scored_folds, datasets, strict=True)
        ]
        return dict(zip(self.numbers, values, strict=True))

    def _draw_permutation(self, number: int) -> tuple[TrainingSet, list[Fold]]:
        """Return permutation `number` and its folds. Labels are redrawn until they can be split, like the real ones."""
        rng = self.dataset.random(1, number)
        for _ in range(99):
            try:
                return (dataset := permute_labels(self.dataset, self.sites, rng)), self.cv.split(dataset)
            except InputError:
                continue
        return self.dataset, self.cv.split(self.dataset)


def start_permutations(
    evaluation: Evaluation, cv: Scheme, sites: Ints, count: int, metric: Metric, evaluator: Evaluator
) -> Callable[[float], dict[str, Any]]:
    """Queue the unstored permutations. Return a function that waits for them and tests the first repeat's score."""
    single_repeat, permutation_store = replace(cv, repeats=1), evaluator.store.permutations  # type: ignore[type-var]
    # The evaluation key already covers `infer_groups`, and a default leaves the key as it was without its setting.
    settings = describe_settings(single_repeat) | {"infer_groups": None, "metric": metric.name}
    defaults = {"infer_groups": None, "train_fraction": 1, "metric": "auc"}
    scheme = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
    covariates = evaluation.covariates if metric.name == get_scoring(evaluation.dataset.target).balanced_name else None
    designs = [covariates.design] if covariates else []
    key = compute_digest(evaluation.evaluation_key, scheme, evaluation.dataset.seed, sites, *designs)
    scores, fold_count = permutation_store.load(key), sum(fold.repeat == 0 for fold in evaluation.folds)
    errors: list[Exception] = []

    def save_scores(batch_scores: dict[int, float]) -> None:
        if not np.isfinite(list(batch_scores.values())).all():
            errors.append(FloatingPointError(f"the {metric.inline_label} is undefined"))
            return
        permutation_store.save(key, batch_scores)
        scores.update(batch_scores)

    def create_task(numbers: list[int]) -> Task[dict[int, float]]:
        def is_needed() -> bool:
            scores.update(permutation_store.load_batch(key, numbers))
            return not errors and not all(number in scores for number in numbers)

        return Task(
            name=compute_digest(key, numbers),
            run=Permutations(
                evaluation.pipeline,
                evaluation.dataset,
                single_repeat,
                sites,
                numbers,
                code_key,
                metric.name,
                gpu_folds,
                covariates,
            ),
            is_needed=is_needed,
            on_result=save_scores,
            on_error=errors.append,
            is_cancelled=evaluator.is_cancelled,
            work=evaluation.evaluation_key,
            size=fold_count * len(numbers),
            estimated_seconds=evaluation.cost.seconds,
            gpu=gpu,
        )

    def compute_test_result(observed: float) -> dict[str, Any]:
        evaluator.dispatcher.finish(tasks)
        if errors and isinstance(errors[0], TaskCancelledError):
            raise errors[0]
        if errors:
            raise PermutationError(f"with permuted labels, {describe_error(errors[0])}") from errors[0]
        null_scores = np.array([scores[number] for number in range(count)])
        return {
            "permutations": count,
            "metric": metric.name,
            metric.name: observed,
            "p": float((1 + (metric.sign * null_scores >= metric.sign * observed - 1e-12).sum()) / (1 + count)),
            "null_mean": float(null_scores.mean()),
            "null_95th_percentile": float(np.quantile(null_scores, 0.5 + 0.45 * metric.sign)),
        }

    gpu, code_key = evaluator.runs_on_gpu(evaluation), compute_code_key(evaluation.pipeline)
    gpu_folds = evaluation.cost.gpu_folds if gpu else 0
    batch_size = max(1, (gpu_folds or evaluation.chunk_size) // fold_count)
    batches = (
        [n for n in range(count)[start : start + batch_size] if n not in scores]
        for start in range(0, count, batch_size)
    )
    evaluator.dispatcher.add(tasks := [create_task(numbers) for numbers in batches if numbers])
    return compute_test_result
