"""The checks of a score: a model of only age, sex and site, transfer, and a permutation test. None adds runs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from sweeps.cohort.load import create_table_source
from sweeps.cohort.tables.association import measure_association
from sweeps.core.files import compute_digest
from sweeps.core.settings import describe_settings
from sweeps.evaluation import Evaluation, Evaluator
from sweeps.evaluation.permutations import PermutationError, start_permutations
from sweeps.execution import TaskCancelledError
from sweeps.execution.dispatch import Dispatcher
from sweeps.execution.inline import Inline
from sweeps.execution.progress import Progress
from sweeps.experiment.differences import create_difference_tasks
from sweeps.experiment.plans import Plan
from sweeps.experiment.recording import Recorder, RunResult
from sweeps.experiment.transfer import start_transfer_check
from sweeps.models import Pipeline
from sweeps.models.linear import Ridge
from sweeps.results.formatting import format_title
from sweeps.sets import DATE, DIVISOR, SITE, TABLE, Subjects
from sweeps.sets.splits import Sites
from sweeps.stats.intervals import compute_intervals
from sweeps.stats.predictions import Predictions
from sweeps.stats.scoring import get_scoring
from sweeps.stats.summary import summarise_by_level
from sweeps.steps.table import TableEncoding
from sweeps.store import Store
from sweeps.store.keys import compute_data_key

log = logging.getLogger(__name__)


class Checks:
    """The checks of one plan. They are queued on construction, so that workers do not idle between plans."""

    def __init__(self, plan: Plan, recorder: Recorder, shared: dict[Any, Any]) -> None:
        """Queue the checks. `shared` holds those that a command's configurations have in common."""
        self.shared = shared
        self.plan, self.recorder, self.permutation_test = plan, recorder, None
        self.transfer_checks = {
            role: self._start_transfer_check(role)
            for role in (SITE, DATE)
            if len(set(plan.cohort_metadata.covariates.get(role, ())) - {None}) > 1
        }
        self.difference_tasks = create_difference_tasks(plan, recorder.evaluator)
        recorder.evaluator.dispatcher.add([task for task in self.difference_tasks.values() if task.name not in shared])
        self.difference_tasks = {
            name: shared.setdefault(task.name, task) for name, task in self.difference_tasks.items()
        }
        if count := plan.configuration.general.permutations:
            site = plan.cohort.covariates.get(SITE)
            sites = np.nan_to_num(site.values + 1).astype(np.int64) if site else np.zeros(len(plan.cohort), np.int64)
            self.permutation_test = start_permutations(
                plan.evaluation, plan.configuration.cv, sites, count, plan.metric, recorder.evaluator
            )

    def _start_transfer_check(self, role: str) -> Callable[[], dict[str, Any] | None]:
        """Queue the check on the plan's features, unless another plan has. It has no step that adjusts or selects."""
        plan = next(iter(self.plan.plans_by_model.values()))
        dataset = plan.cohort.create_dataset(plan.configuration.features, 0)
        covariates = {name: source for name, source in dataset.subjects.covariates.items() if name == DIVISOR}
        dataset = replace(dataset, subjects=replace(dataset.subjects, covariates=covariates))
        steps, levels = plan.configuration.build_input_steps(), plan.cohort_metadata.covariates[role]
        if (key := compute_digest(compute_data_key(dataset), describe_settings(steps), levels)) not in self.shared:
            self.shared[key] = cache(start_transfer_check(dataset, steps, levels, self.recorder.evaluator))
        return self.shared[key]

    def add_to_result(self, result: RunResult) -> RunResult:
        if result.predictions is None:
            return result
        checks: dict[str, Any] = {}
        plan = self.plan
        if plan.sites is not None:
            key, role = ("sites", SITE) if isinstance(plan.configuration.cv, Sites) else ("periods", DATE)
            checks[key] = summarise_by_level(result.predictions, plan.cohort_metadata.covariates[role])
        if plan.cohort.covariates.keys() - {DATE}:
            baseline_key = plan.cohort, plan.group, len(plan.evaluation.folds)
            self.shared[baseline_key] = self.shared.get(baseline_key) or _score_covariates(plan, self.recorder.store)
            checks["covariates_only"] = self.shared[baseline_key]
        recorded = dict(checks) if result.metrics["repeats"] >= result.run.metrics["repeats"] else {}
        if transfer := {
            plan.cohort.covariates[role].name: {"role": role, **check}
            for role, wait_for_check in self.transfer_checks.items()
            if (check := wait_for_check())
        }:
            checks["leave_group_out"] = recorded["leave_group_out"] = transfer
        self.recorder.evaluator.dispatcher.finish(list(self.difference_tasks.values()))
        try:
            if self.permutation_test:
                observed = result.predictions.take_repeats(1).compute_mean_metrics()[self.plan.metric.name]
                checks["permutation_test"] = recorded["permutation_test"] = self.permutation_test(observed)
        except TaskCancelledError:
            log.warning(
                "The permutations of %s are not finished. The same command continues.", format_title(result.run)
            )
        except PermutationError as error:
            log.warning("%s has no test against chance: %s", format_title(result.run), error)
            result = replace(result, error=error)
        run = self.recorder.update(
            result.run,
            metrics={**result.run.metrics, **recorded},
            difference_keys={name: task.name for name, task in self.difference_tasks.items()},
        )
        return replace(result, run=run, metrics={**result.metrics, **checks})


def _score_covariates(plan: Plan, store: Store) -> dict[str, Any]:
    """Return the scores of the best ridge model among those of each covariate and of all together.

    Taking the best keeps a useless covariate from diluting a useful one.
    """
    covariates = {role: column for role, column in plan.cohort.covariates.items() if role != DATE}
    dataset = plan.evaluation.dataset
    subsets = list(dict.fromkeys([tuple(covariates), *((name,) for name in covariates)]))
    evaluations = []
    for names in subsets:
        subjects = Subjects({TABLE: create_table_source([covariates[name] for name in names])}, dataset.subjects.rows)
        pipeline = Pipeline((TableEncoding(),), Ridge())
        evaluations.append(Evaluation(pipeline, replace(dataset, subjects=subjects), plan.evaluation.folds))
    with Dispatcher(Inline(), store.locks, Progress()) as dispatcher:
        states = Evaluator(store, dispatcher).evaluate(evaluations)
    if error := next((state.error for state in states if state.error), None):
        raise error
    scores = [_score_within_folds(state.predictions(plan.sites)) for state in states]
    metric = get_scoring(dataset.target).default_metric
    best = max(range(len(subsets)), key=lambda index: metric.sign * scores[index][metric.name])
    names, predictions = subsets[best], states[best].predictions(plan.sites)
    intervals = compute_intervals(predictions, scores[best], predictions.cross_validated, metric.name)
    metrics = {**scores[best], "intervals": intervals}
    univariate_aucs = {
        name: measure_association(column, dataset.labels, dataset.target).strength
        for name, column in covariates.items()
        if name != SITE and dataset.target.kind == "binary"
    }
    return {"covariates": list(covariates), "best_covariates": list(names), **metrics, "singly": univariate_aucs}


def _score_within_folds(predictions: Predictions) -> dict[str, float]:
    """Return the metrics, with the AUC taken within each fold.

    Pooled over folds, a model of a few categories is biased downwards: the folds' intercepts break its ties.
    """
    metrics = predictions.compute_mean_metrics()
    if "auc" in metrics:
        by_repeat = [
            replace(predictions, scores=scores[None], folds=folds[None], sites=folds).compute_by_repeat()["auc"]
            for scores, folds in zip(predictions.scores, predictions.folds, strict=True)
        ]
        metrics["auc"] = float(np.mean(by_repeat))
    return metrics
