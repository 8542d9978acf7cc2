"""Computes a cohort's group differences on the workers, once for each feature."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from sweeps.core.errors import describe_error
from sweeps.core.files import compute_digest
from sweeps.evaluation import Evaluator
from sweeps.execution import TaskCancelledError
from sweeps.execution.dispatch import Task
from sweeps.experiment.plans import Plan
from sweeps.sets import CONFOUNDS, SITE, ImageSource, TableSource, TrainingSet
from sweeps.stats.covariates import Covariates
from sweeps.stats.differences import GroupDifference, compute_map_difference, compute_table_difference
from sweeps.steps.normalization import Normalization
from sweeps.steps.table import TableEncoding
from sweeps.store.keys import compute_data_key

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class DifferenceTask:
    """`dataset` has one feature. A map is adjusted for `covariates` and the dataset's confounds."""

    dataset: TrainingSet
    normalization: Normalization | None
    covariates: Covariates | None
    strata: list[int]

    @property
    def key(self) -> str:
        design = self.covariates and self.covariates.design
        return compute_digest(compute_data_key(self.dataset, False), repr(self.normalization), design, self.strata)

    def __call__(self) -> GroupDifference | None:
        subjects = self.dataset.subjects
        if self.normalization:
            subjects = next(self.normalization.fit([self.dataset])).transform(subjects)
        [source] = subjects.features.values()
        if isinstance(source, TableSource):
            return compute_table_difference(self.dataset, source)
        assert isinstance(source, ImageSource)
        parts = [self.covariates.design if self.covariates else np.ones((len(subjects), 1))]
        names = [*(self.covariates.names if self.covariates else ())]
        if confounds := subjects.covariates.get(CONFOUNDS):
            parts.append(TableEncoding().fit_table(confounds, subjects.rows).encode(confounds.read(subjects.rows)))
            names += [name for name in confounds.names if name.lower() not in names]
        difference = compute_map_difference(self.dataset, source, np.hstack(parts), np.array(self.strata))
        return difference and replace(difference, covariates=tuple(names))


def create_difference_tasks(plan: Plan, evaluator: Evaluator) -> dict[str, Task[GroupDifference | None]]:
    """Return a task for each feature that `plan` may use. Its name is the key of its result."""
    store, cohort, data = evaluator.store.differences, plan.cohort, plan.configuration.data
    site = cohort.covariates.get(SITE)
    strata = np.nan_to_num(site.values + 1).astype(int).tolist() if site else [0] * len(cohort)
    normalization = Normalization(bool(data.divisor_column)) if data.normalize else None

    def log_error(error: Exception) -> None:
        if not isinstance(error, TaskCancelledError):
            log.warning("The group difference could not be computed: %s", describe_error(error))

    def create_task(name: str) -> Task[GroupDifference | None]:
        run = DifferenceTask(
            cohort.create_dataset([name], 0), normalization, plan.cohort_metadata.encoded_covariates, strata
        )
        key = run.key
        return Task(
            name=key,
            run=run,
            is_needed=lambda: not store.contains(key),
            is_cancelled=evaluator.is_cancelled,
            on_result=lambda difference: store.save(key, difference),
            on_error=log_error,
            work=key,
            size=0,
            estimated_seconds=0,
        )

    return {name: create_task(name) for name in (cohort.features if plan.search else plan.configuration.features)}
