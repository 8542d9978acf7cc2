"""A configuration bound to its cohort and folds."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from platform import python_version
from typing import Any, Self

from sweeps import __version__
from sweeps.cohort.load import Cohort
from sweeps.config.commands import format_command
from sweeps.config.configuration import Configuration, split_features
from sweeps.config.params import list_params
from sweeps.config.space import Choices, Dimension, Range, Search, Space
from sweeps.core.errors import InputError, join_with_and
from sweeps.core.files import compute_digest
from sweeps.core.settings import describe_settings
from sweeps.evaluation import Evaluation, estimate_resources
from sweeps.execution import ResourceRequirements
from sweeps.sets import SITE, TABLE, ImageSource, Ints
from sweeps.sets.splits import Fold, list_scoring_parts
from sweeps.stats.metrics import Metric
from sweeps.stats.scoring import get_scoring
from sweeps.stats.summary import STATISTICS_REVISION
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.keys import compute_code_key, compute_data_digests
from sweeps.store.runs import Kind, Run

ANY_MAP = Choices(options=("any",))
_FAST_FOLD_SECONDS = 0.5  # per fold
_PACKAGES = ("numpy", "scipy", "scikit-learn", "torch", "lightning", "lightgbm", "numba", "nibabel", "optuna", "mlflow")


@dataclass(frozen=True, eq=False)
class Plan:
    """A search across models has the plan of each in `families`, and the `evaluation` of the first."""

    configuration: Configuration
    cohort: Cohort
    cohort_metadata: CohortMetadata
    evaluation: Evaluation
    families: tuple["Plan", ...] = ()

    @classmethod
    def create(
        cls,
        configuration: Configuration,
        cohort: Cohort,
        cohort_metadata: CohortMetadata,
        folds: Sequence[Fold],
        keys_with_site: Collection[str] = (),
    ) -> Self:
        dataset, pool = cohort.create_dataset(configuration.features, configuration.general.seed), configuration.pool
        for name in set(configuration.features) - {TABLE}:
            if isinstance(pool, int) and pool > cohort.eligible_voxels[name] and "pool" not in configuration.space:
                raise InputError(
                    f"pool={pool} is more than the {cohort.eligible_voxels[name]:,} voxels of {name} that are "
                    "eligible. Use a smaller pool, or pool=all."
                )
        if configuration.general.harmonize and SITE not in cohort.adjustment_covariates:
            raise InputError("harmonize=combat needs the column that holds the sites, e.g. data.site=site")
        metric = (scoring := get_scoring(cohort.target)).find_metric(configuration.general.metric)
        covariates = cohort_metadata.encoded_covariates
        if metric.name == scoring.balanced_name:
            if not covariates:
                raise InputError("metric=covariate_balanced needs data.age, data.sex, data.site or data.date.")
            if not scoring.measure_overlap(covariates.design, cohort.labels)[1]:
                raise InputError(
                    f"metric=covariate_balanced is undefined, as {join_with_and(covariates.names)} all but determine "
                    "the label."
                )
        metric_names = (), (metric.name,), (configuration.general.metric,)
        if configuration.search and configuration.search.objectives[:1] not in metric_names:
            raise InputError(
                f"search.objectives starts with {configuration.search.objectives[0]}, but metric={metric.name} ranks "
                "the runs. Set both to the same."
            )
        if hasattr(configuration.model, "check"):
            configuration.model.check(dataset)
        return cls(
            configuration,
            cohort,
            cohort_metadata,
            Evaluation(
                configuration.build_pipeline(),
                dataset,
                folds,
                explain=True,
                save_models=configuration.general.save_fold_models,
                covariates=covariates,
                keys_with_site=keys_with_site,
            ),
        )

    @cached_property
    def group(self) -> str:
        """The key of the runs that compete: those with these subjects, labels and folds, training rows included."""
        folds = [fold for fold in self.evaluation.folds if fold.repeat == 0]
        training_rows = (fold.train for fold in folds if fold.train is not None)
        return compute_digest(self.cohort.key, *(fold.test for fold in folds), self.seed, *training_rows)

    @property
    def metric(self) -> Metric:
        return get_scoring(self.cohort.target).find_metric(self.configuration.general.metric)

    @property
    def search(self) -> Search | None:
        """The search's settings, with the metric as the first objective."""
        search = self.configuration.search
        return search and replace(search, objectives=(self.metric.name, *search.objectives[1:]))

    @property
    def seed(self) -> int:
        return self.configuration.general.seed

    @cached_property
    def id(self) -> str:
        """A search keeps its ID when it is given more trials, as a configuration does with more repeats."""
        search = self.search
        searched = (
            [search.describe_identity(), describe_settings(self.space), *(f.id for f in self.families)]
            if search
            else []
        )
        return compute_digest(self.configuration.experiment, self.group, self.evaluation.evaluation_key, *searched)

    @property
    def sites(self) -> Ints | None:
        """The sites or periods within which the AUC is computed, or None."""
        return list_scoring_parts(self.configuration.cv, self.evaluation.folds, len(self.cohort))

    @property
    def tasks(self) -> int:
        """The maximum number of tasks that could run concurrently."""
        if search := self.configuration.search:
            return search.max_concurrent_trials * len(
                self.evaluation.folds if search.nested else self.evaluation.split_chunks()
            )
        return len(self.evaluation.split_chunks()) + self.configuration.general.permutations // 10

    @cached_property
    def space(self) -> dict[str, Dimension]:
        """The search space, restricted to what this cohort allows."""
        space, maps = dict(self.configuration.space), self.cohort.maps
        if space.get("features") == ANY_MAP:
            space["features"] = Choices(options=(*split_features("+".join(maps)), "+".join(maps)))
            if len(maps) < 2:
                del space["features"]
        if "pool" in space and (not maps or (self.configuration.pool is None and "features" not in space)):
            del space["pool"]
        if isinstance(pool := space.get("pool"), Range):
            max_pool_size = min(self.cohort.eligible_voxels.values()) * 9 // 10
            space["pool"] = replace(pool, low=min(pool.low, max_pool_size), high=min(pool.high, max_pool_size))
        return space

    @cached_property
    def plans_by_model(self) -> dict[str, "Plan"]:
        return {plan.configuration.model_name: plan for plan in self.families or [self]}

    @property
    def conditional_space(self) -> Space:
        return Space({name: plan.space for name, plan in self.plans_by_model.items()})

    def create_variant(self, values: Mapping[str, Any]) -> "Plan":
        """Return the plan, without a search, with `values` applied. Among several models, they name theirs."""
        base = self.plans_by_model[values.get("model", next(iter(self.plans_by_model)))].configuration
        configuration = base.create_trial({key: value for key, value in values.items() if key != "model"})
        if missing := [name for name in configuration.features if name not in self.cohort.features]:
            raise InputError(f"features={missing[0]} is not among the features of this search or grid.")
        return Plan.create(
            configuration, self.cohort, self.cohort_metadata, self.evaluation.folds, self.evaluation.keys_with_site
        )

    def create_trial(self, values: Mapping[str, Any]) -> "Plan":
        """Return the plan of the trial at `values`. Only slow trials store relevance; a fast winner is refitted."""
        plan, search = self.create_variant(values), self.configuration.search
        evaluation = replace(
            plan.evaluation,
            explain=plan.evaluation.cost.seconds > _FAST_FOLD_SECONDS,
            needs_parameter_count=bool(search and "parameter_count" in search.objectives),
        )
        return replace(plan, evaluation=evaluation)

    def take_repeats(self, repeat_count: int) -> "Plan":
        folds = [fold for fold in self.evaluation.folds if fold.repeat < repeat_count]
        return replace(self, evaluation=replace(self.evaluation, folds=folds))

    def create_run(self, kind: Kind, cohort_key: str, owner: str) -> Run:
        configuration, dataset = self.configuration, self.evaluation.dataset
        params = list_params(configuration)
        if search := self.search:
            params |= {key: "searched" for key in self.space if not self.families}
            for family in self.families:
                params |= {k: v for k, v in list_params(family.configuration).items() if k.startswith("table.")}
            if features := {
                "searched" if "features" in f.space else "+".join(f.configuration.features) for f in self.families
            }:
                params["features"] = "searched" if len(features) > 1 else features.pop()
            params |= {"search.sampler": search.sampler_name, "search.nested": str(search.nested).lower()}
            params["search.space"] = compute_digest(
                *(describe_settings(plan.space) for plan in self.plans_by_model.values()), search.describe_identity()
            )[:8]
        return Run(
            id=self.id,
            experiment=configuration.experiment,
            kind=kind,
            group=self.group,
            cohort_key=cohort_key,
            params=params,
            settings=configuration.raw_config,
            command=format_command(configuration.raw_config),
            data=self.evaluation.data_key,
            code=compute_code_key(self.evaluation.pipeline),
            features={name: describe_feature(self.cohort, name) for name in dataset.subjects.features},
            versions=read_library_versions(),
            folds=[] if search else self.evaluation.stored_folds,
            owner=owner,
            metric=self.metric.name,
            tags=configuration.general.tags,
            working_directory=str(Path.cwd()),
            data_digests=compute_data_digests(dataset),
            statistics_revision=STATISTICS_REVISION,
        )


def combine_requirements(plans: Sequence[Plan]) -> ResourceRequirements:
    evaluations = [family.evaluation for plan in plans for family in plan.plans_by_model.values()]
    return replace(estimate_resources(evaluations), tasks=sum(plan.tasks for plan in plans))


def describe_feature(cohort: Cohort, name: str) -> dict[str, Any]:
    source = cohort.features[name]
    if isinstance(source, ImageSource):
        return {**source.grid.to_record(), "voxels": source.width}
    return {"columns": source.width}


@cache
def read_library_versions() -> dict[str, str]:
    versions = {"python": python_version(), "sweeps": __version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
