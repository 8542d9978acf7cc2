"""Stratified splits. They depend on labels, group IDs and the seed, never on features or models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Protocol

import numpy as np
from pydantic import Field

from sweeps.core.errors import InputError, UnusableRowsError, format_count
from sweeps.core.files import compute_digest
from sweeps.core.settings import MAX_FOLDS, Fraction, Repeats, settings
from sweeps.sets import DATE, SITE, Floats, Ints, TrainingSet
from sweeps.sets.periods import assign_periods

TrainFraction = Annotated[float, Field(gt=0, le=1)]
_MIN_TRAINING_GROUPS = 3  # in each class, at a point of a learning curve


@dataclass(frozen=True, eq=False)
class Fold:
    """`test` holds indices into the dataset. All other rows train, except those in the same group as a test row.

    `train`, if set, holds the only rows that train. `seed` is derived from the dataset's seed, `repeat` and `index`.
    """

    repeat: int
    index: int
    test: Ints
    seed: int
    train: Ints | None = None

    def select_training_set(self, dataset: TrainingSet) -> TrainingSet:
        rows = _list_other_rows(dataset, self.test) if self.train is None else self.train
        return dataset.take(rows, self.seed)


class Scheme(Protocol):
    """A cross-validation scheme. The first repeats do not depend on the total number of repeats."""

    @property
    def repeats(self) -> int: ...

    @property
    def group(self) -> str | None: ...

    @property
    def infer_groups(self) -> bool: ...

    @property
    def train_fraction(self) -> float: ...

    def split(self, dataset: TrainingSet) -> list[Fold]: ...


@settings
class KFold:
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] = 10
    repeats: Repeats = 10
    group: str | None = None
    infer_groups: bool = True
    train_fraction: TrainFraction = 1.0

    def split(self, dataset: TrainingSet) -> list[Fold]:
        minority_count = count_minority_groups(dataset)
        if minority_count < self.folds:
            advice = (
                f"Use cv.folds={minority_count} or fewer." if minority_count > 1 else "Each class needs at least 2."
            )
            raise InputError(f"cv.folds={self.folds} is more than the {_describe_minority(dataset)}. {advice}")
        folds = []
        for repeat in range(self.repeats):
            partitions = assign_stratified_groups(dataset, np.ones(self.folds), dataset.random(repeat))
            folds += split_by_partition(dataset, partitions, repeat)
        return _limit_training_sets(folds, dataset, self.train_fraction)


@settings
class Holdout:
    test_size: Fraction = 0.2
    repeats: Repeats = 1
    group: str | None = None
    infer_groups: bool = True
    train_fraction: TrainFraction = 1.0

    def split(self, dataset: TrainingSet) -> list[Fold]:
        fractions = np.array([self.test_size, 1 - self.test_size])
        folds = []
        for repeat in range(self.repeats):
            partitions = assign_stratified_groups(dataset, fractions, dataset.random(repeat))
            if not _has_all_classes_on_both_sides(dataset, partitions):
                raise InputError(
                    f"cv.test_size={self.test_size:g} leaves one side without any of the "
                    f"{_describe_minority(dataset)}. Use a test size nearer 0.5."
                )
            folds.append(_create_fold(dataset, repeat, 0, partitions))
        return _limit_training_sets(folds, dataset, self.train_fraction)


@settings
class Sites:
    """Leave one site out. A person who was also seen at another site does not train the fold that tests them.

    Further repeats hold out the same sites and change only the models' seeds.
    """

    repeats: Repeats = 1
    group: str | None = None
    infer_groups: bool = True
    train_fraction: TrainFraction = 1.0

    def split(self, dataset: TrainingSet) -> list[Fold]:
        if SITE not in dataset.subjects.covariates:
            raise InputError("cv=sites needs the column that holds the sites, e.g. data.site=site")
        names = dataset.subjects.covariates[SITE].levels[0] or ()
        site_codes, partitions = np.unique(dataset.subjects.get_site_codes(), return_inverse=True)
        if len(site_codes) < 2:
            raise InputError(f"cv=sites needs at least two sites, and every subject is from {names[site_codes[0]]}.")
        for index, site in enumerate(site_codes):
            if count_minority_groups(dataset.take(_list_other_rows(dataset, np.flatnonzero(partitions == index)))) < 2:
                raise InputError(f"cv=sites: without site {names[site]}, one class has fewer than 2 subjects left.")
        folds = [fold for repeat in range(self.repeats) for fold in split_by_partition(dataset, partitions, repeat)]
        return _limit_training_sets(folds, dataset, self.train_fraction)


@settings
class Temporal:
    """Each fold tests one period and trains on all earlier ones. Further repeats change only the models' seeds."""

    folds: Annotated[int, Field(ge=1, le=MAX_FOLDS)] | None = None
    repeats: Repeats = 1
    group: str | None = None
    infer_groups: bool = True
    train_fraction: TrainFraction = 1.0

    def split(self, dataset: TrainingSet) -> list[Fold]:
        if DATE not in dataset.subjects.covariates:
            raise InputError("cv=temporal needs the column that holds the dates, e.g. data.date=scan_date")
        source = dataset.subjects.covariates[DATE]
        periods = assign_periods(source.values[dataset.subjects.rows, 0], self.folds and self.folds + 1)
        if undated_rows := dataset.subjects.rows[periods < 0].tolist():
            subjects = format_count(len(undated_rows), "subject")
            error = UnusableRowsError(f'cv=temporal: "{source.names[0]}" has no readable date for {subjects}.')
            error.rows = undated_rows
            raise error
        splits = []
        for period in range(1, periods.max() + 1):
            rows = _list_other_rows(dataset, np.flatnonzero(periods == period))
            if count_minority_groups(dataset.take(rows := rows[periods[rows] < period])) >= _MIN_TRAINING_GROUPS:
                splits.append((period, rows))
        if not splits:
            raise InputError(
                f'cv=temporal: by "{source.names[0]}", no period has {_MIN_TRAINING_GROUPS} earlier subjects of each '
                "class to train on. If its dates could be day or month first, write them as 2024-03-31."
            )
        folds = [
            replace(_create_fold(dataset, repeat, index, np.where(periods == period, index, -1)), train=rows)
            for repeat in range(self.repeats)
            for index, (period, rows) in enumerate(splits)
        ]
        return _limit_training_sets(folds, dataset, self.train_fraction)


def list_scoring_parts(scheme: Scheme, folds: Sequence[Fold], subject_count: int) -> Ints | None:
    """Return each subject's fold, if the folds are sites or periods, within which the AUC is computed."""
    if not isinstance(scheme, Sites | Temporal):
        return None
    parts = np.full(subject_count, -1)
    for fold in folds:
        parts[fold.test] = fold.index
    return parts


def split_by_partition(dataset: TrainingSet, partitions: Ints, repeat: int = 0) -> list[Fold]:
    """Return a fold that tests each of `partitions`, which are numbered from 0."""
    return [_create_fold(dataset, repeat, index, partitions) for index in range(partitions.max() + 1)]


def select_validation_rows(training: TrainingSet, fraction: float) -> Ints:
    """Return the indices of a validation `fraction` of `training`, or none if either side would lack a class."""
    partitions = (
        assign_stratified_groups(training, np.array([fraction, 1 - fraction]), training.random(0, 0))
        if fraction
        else np.ones(len(training), int)
    )
    return np.flatnonzero((partitions == 0) & _has_all_classes_on_both_sides(training, partitions))


def count_minority_groups(dataset: TrainingSet) -> int:
    """Return the number of independent groups in the class that has fewest."""
    return min(_count_groups_by_class(dataset))


def assign_stratified_groups(dataset: TrainingSet, fractions: Floats, rng: np.random.Generator) -> Ints:
    """Return each subject's partition, dividing each stratum in proportion to `fractions` and splitting no group."""
    _, group_ids, sizes = np.unique(dataset.group_ids, return_inverse=True, return_counts=True)
    levels, strata = np.unique(dataset.target.compute_strata(dataset.labels), return_inverse=True)
    class_counts = np.bincount(len(levels) * group_ids + strata, minlength=len(levels) * len(sizes)).reshape(
        len(sizes), -1
    )
    assigned_counts = np.zeros((len(fractions), len(levels)))
    partitions = np.empty(len(sizes), np.int64)
    shuffled = rng.permutation(len(sizes))
    multi_row_groups = shuffled[sizes[shuffled] > 1]
    for group in multi_row_groups[np.argsort(-sizes[multi_row_groups], kind="stable")]:
        fill_level = (
            (assigned_counts + class_counts[group] / 2) @ (class_counts[group] / class_counts.sum(axis=0)) / fractions
        )
        partitions[group] = partition = np.lexsort((assigned_counts.sum(axis=1), fill_level))[0]
        assigned_counts[partition] += class_counts[group]
    for label in range(len(levels)):
        # Ungrouped subjects fill the least full partitions first; ties go to those with less of the other strata.
        singletons = shuffled[(sizes[shuffled] == 1) & (class_counts[shuffled, label] == 1)]
        capacity = int(class_counts[:, label].sum() * fractions.max() / fractions.sum()) + 2
        fill_level = (assigned_counts[:, label, None] + np.arange(capacity) + 0.5) / fractions[:, None]
        other_class_level = np.repeat(np.delete(assigned_counts, label, axis=1).sum(axis=1) / fractions, capacity)
        partitions[singletons] = np.lexsort((other_class_level, fill_level.ravel()))[: len(singletons)] // capacity
        assigned_counts[:, label] += np.bincount(partitions[singletons], minlength=len(fractions))
    return partitions[group_ids]


def _create_fold(dataset: TrainingSet, repeat: int, index: int, partitions: Ints) -> Fold:
    return Fold(
        repeat, index, np.flatnonzero(partitions == index), int(compute_digest(dataset.seed, repeat, index)[:15], 16)
    )


def _list_other_rows(dataset: TrainingSet, rows: Ints) -> Ints:
    return np.flatnonzero(~np.isin(dataset.group_ids, dataset.group_ids[rows]))


def _limit_training_sets(folds: list[Fold], dataset: TrainingSet, fraction: float) -> list[Fold]:
    """Return `folds` with a stratified `fraction` of their training groups. A smaller fraction's are among them."""
    if fraction == 1:
        return folds
    limited_folds = []
    for fold in folds:
        rows = _list_other_rows(dataset, fold.test) if fold.train is None else fold.train
        training = dataset.take(rows, fold.seed)
        _, first_rows, group_ids = np.unique(training.group_ids, return_index=True, return_inverse=True)
        strata, positions = training.target.compute_strata(training.labels)[first_rows], np.empty(len(first_rows))
        rng = training.random(0, 9)
        for stratum in np.unique(strata):
            size = np.count_nonzero(strata == stratum)
            positions[strata == stratum] = (rng.permutation(size) + 0.5) / size
        limited_folds.append(replace(fold, train=rows[positions[group_ids] <= fraction]))
        if count_minority_groups(subset := limited_folds[-1].select_training_set(dataset)) < _MIN_TRAINING_GROUPS:
            raise InputError(f"cv.train_fraction={fraction:g} leaves only {_describe_minority(subset)} to train on.")
    return limited_folds


def _has_all_classes_on_both_sides(dataset: TrainingSet, partitions: Ints) -> bool:
    return len(np.unique(2 * dataset.class_indices + partitions)) == 2 * dataset.target.output_count


def _count_groups_by_class(dataset: TrainingSet) -> list[int]:
    indices = dataset.class_indices
    return [len(np.unique(dataset.group_ids[indices == index])) for index in range(dataset.target.output_count)]


def _describe_minority(dataset: TrainingSet) -> str:
    counts, grouped = _count_groups_by_class(dataset), len(np.unique(dataset.group_ids)) < len(dataset)
    text = format_count(min(counts), "independent group" if grouped else "subject")
    return f'{text} of the class "{dataset.target.classes[int(np.argmin(counts))]}"' if counts[1:] else text


def split_inner_folds(training: TrainingSet, count: int) -> list[Fold]:
    """Return up to `count` folds of `training`, or none if a class has a single group."""
    folds = min(count, count_minority_groups(training))
    return KFold(folds=folds, repeats=1).split(training) if folds > 1 else []
