import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import create_dataset, create_table_source

from sweeps.core.errors import InputError
from sweeps.evaluation.permutations import permute_labels
from sweeps.sets import DATE
from sweeps.sets.splits import Holdout, KFold, Sites, Temporal, select_validation_rows


def create_random_dataset(seed, grouped):
    rng = np.random.default_rng(seed)
    size = rng.integers(60, 200)
    group_ids = rng.integers(0, size // 2, size) if grouped else np.arange(size)
    labels = rng.permutation(np.arange(size) < size * rng.uniform(0.25, 0.6))
    return create_dataset({}, labels, group_ids, seed=seed)


@pytest.mark.parametrize("grouped", [False, True])
def test_each_repeat_is_stratified_partition_that_preserves_groups(grouped):
    for seed in range(20):
        dataset = create_random_dataset(seed, grouped)
        folds = KFold(folds=5, repeats=2).split(dataset)
        for repeat in (folds[:5], folds[5:]):
            assert sorted(np.concatenate([fold.test for fold in repeat])) == list(range(len(dataset)))
            counts = np.array([np.bincount(dataset.labels[fold.test], minlength=2) for fold in repeat])
            assert np.ptp(counts, axis=0).max() <= (3 if grouped else 1)
        for fold in folds:
            assert not set(dataset.group_ids[fold.test]) & set(fold.select_training_set(dataset).group_ids)
        assert not np.array_equal(folds[0].test, folds[5].test)


def test_adding_repeats_preserves_earlier_folds():
    dataset = create_random_dataset(0, False)
    for original, extended in zip(KFold(repeats=2).split(dataset), KFold(repeats=5).split(dataset), strict=False):
        assert (original.test.tolist(), original.seed) == (extended.test.tolist(), extended.seed)


def test_holdout_has_requested_fraction_of_each_class():
    dataset = create_dataset({}, [0] * 100 + [1] * 50)
    [fold] = Holdout(test_size=0.4).split(dataset)
    assert np.bincount(dataset.labels[fold.test]).tolist() == [40, 20]


def test_too_few_subjects_for_fold_count_is_rejected():
    with pytest.raises(InputError, match="folds=4 or fewer"):
        KFold().split(create_dataset({}, [0] * 30 + [1] * 4))


def test_validation_rows_preserve_groups_and_contain_both_classes():
    for seed in range(10):
        dataset = create_random_dataset(seed, True)
        rows = select_validation_rows(dataset, 0.2)
        assert set(dataset.labels[rows]) == {0, 1}
        assert not set(dataset.group_ids[rows]) & set(np.delete(dataset.group_ids, rows))
    assert not len(select_validation_rows(create_dataset({}, [0, 0, 0, 1]), 0.2))


def test_sites_are_left_out_one_at_a_time_even_with_one_class():
    sites = np.repeat([0, 1, 2], 8)
    covariates = {"site": create_table_source(sites, [0])}
    dataset = create_dataset({}, [0, 1] * 8 + [1] * 8, covariates=covariates)
    assert [set(sites[fold.test]) for fold in Sites().split(dataset)] == [{0}, {1}, {2}]
    with pytest.raises(InputError, match="fewer than 2 subjects left"):
        Sites().split(create_dataset({}, dataset.labels, np.arange(24) % 8, covariates))


def test_permutations_preserve_site_class_counts_and_one_label_per_group():
    rng = np.random.default_rng(0)
    group_ids = np.repeat(np.arange(60), rng.integers(1, 3, 60))[::-1]
    sites, labels = group_ids % 3, rng.integers(0, 2, 60)[group_ids]
    dataset, seen = create_dataset({}, labels, group_ids), set()
    for _ in range(20):
        permuted = permute_labels(dataset, sites, rng).labels
        assert np.array_equal(np.bincount(sites, permuted), np.bincount(sites, labels))
        assert all(len(set(permuted[group_ids == group_id])) == 1 for group_id in range(60))
        seen.add(tuple(permuted))
    assert len(seen) == 20


@given(
    st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=4, max_size=40), st.integers(2, 5), st.integers(0, 9)
)
def test_any_grouping_is_partitioned_by_group_or_rejected(groups, fold_count, seed):
    sizes, labels = np.array(groups).T
    dataset = create_dataset({}, np.repeat(labels, sizes), np.repeat(np.arange(len(sizes)), sizes), seed=seed)
    if np.bincount(labels, minlength=2).min() < fold_count:
        with pytest.raises(InputError):
            KFold(folds=fold_count).split(dataset)
        return
    folds = KFold(folds=fold_count, repeats=1).split(dataset)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(dataset)))
    for fold in folds:
        training = fold.select_training_set(dataset)
        assert len(training) + len(fold.test) == len(dataset)
        assert set(training.labels) == set(dataset.labels[fold.test]) == {0, 1}


@given(st.integers(0, 1000), st.booleans(), st.none() | st.integers(2, 4))
def test_temporal_folds_train_only_on_earlier_dates_of_other_people(seed, grouped, fold_count):
    dataset = create_random_dataset(seed, grouped)
    dates = np.random.default_rng([seed, 1]).uniform(2018, 2021, len(dataset)).astype(np.float32)
    dataset = create_dataset({}, dataset.labels, dataset.group_ids, {DATE: create_table_source(dates)})
    folds = Temporal(folds=fold_count).split(dataset)
    assert folds[-1].test.tolist() == np.flatnonzero(dates >= dates[folds[-1].test].min()).tolist()
    for fold in folds:
        training = fold.select_training_set(dataset)
        assert dates[training.subjects.rows].max() < dates[fold.test].min()
        assert set(training.group_ids).isdisjoint(dataset.group_ids[fold.test])
