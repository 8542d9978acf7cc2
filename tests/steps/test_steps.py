import numpy as np
import pandas as pd
import plain
import pytest
from kit import create_dataset, create_image_source, create_table_source
from scipy.stats import kruskal, mannwhitneyu, spearmanr
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sweeps.core.errors import InputError
from sweeps.models.relevance import combine_rows
from sweeps.sets.splits import KFold
from sweeps.steps.adjustment import Adjustment
from sweeps.steps.pool import VoxelPool
from sweeps.steps.table import TableEncoding


def fit_and_transform(step, dataset, rows):
    """Fit `step` on `rows` and return the transformed matrix of all of `dataset`."""
    return next(step.fit([dataset.take(rows)])).transform(dataset.subjects).matrix()


@pytest.mark.parametrize("levels", [3, 256, 10**6])
def test_voxel_pool_matches_scipy_including_ties(levels, tmp_path):
    rng = np.random.default_rng(levels)
    volumes = rng.integers(-levels // 3, levels, (43, 9, 10, 11)) * rng.random((9, 10, 11)) ** 3
    volumes[:, 0] = levels  # eligible, and constant
    dataset = create_dataset({"gmd": create_image_source(volumes, tmp_path)}, rng.random(43) < 0.4)
    training_sets = [fold.select_training_set(dataset) for fold in KFold(folds=5, repeats=4).split(dataset)]
    for _ in ("computed", "from the cache"):
        for training_set, fitted in zip(training_sets, VoxelPool(size=300).fit(training_sets), strict=True):
            expected = plain.select_voxels(training_set.subjects.matrix(), training_set.labels, 300)
            assert fitted.voxels["gmd"].tolist() == expected.tolist()


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_voxel_pool_orders_voxels_by_scipys_statistic_for_other_labels(kind, levels, tmp_path):
    rng = np.random.default_rng(levels)
    volumes, labels = (
        levels + rng.integers(0, levels, (43, 5, 5, 6)),
        rng.integers(0, 3 if kind == "multiclass" else 15, 43),
    )
    dataset = create_dataset({"gmd": create_image_source(volumes, tmp_path)}, labels, kind=kind)
    training_sets = [fold.select_training_set(dataset) for fold in KFold(folds=3, repeats=6).split(dataset)]
    for training, fitted in zip(training_sets, VoxelPool(size=60).fit(training_sets), strict=True):
        values = training.subjects.matrix().astype(float)
        if kind == "multiclass":
            expected = kruskal(*(values[training.labels == label] for label in range(3))).statistic
        else:
            expected = np.abs(spearmanr(training.labels, values).statistic[0, 1:])
        np.testing.assert_allclose(expected[fitted.voxels["gmd"]], np.sort(expected)[:-61:-1], rtol=1e-6)


def test_voxel_pool_ranks_adjusted_values(tmp_path):
    rng = np.random.default_rng(0)
    age = rng.normal(size=40)
    volumes = 9 + rng.normal(size=(40, 6, 6, 6)) + age[:, None, None, None]
    dataset = create_dataset(
        {"gmd": create_image_source(volumes, tmp_path)}, age > 0, covariates={"confounds": create_table_source(age)}
    )
    adjusted = create_dataset(
        next(Adjustment(confounds=True).fit([dataset])).transform(dataset.subjects).features, age > 0
    )
    values = adjusted.subjects.matrix().astype(float)
    p = mannwhitneyu(values[age > 0], values[age <= 0], method="asymptotic").pvalue
    assert next(VoxelPool(size=50).fit([adjusted])).voxels["gmd"].tolist() == np.argsort(p, kind="stable")[:50].tolist()


def test_pool_larger_than_eligible_voxel_count_is_rejected(tmp_path):
    dataset = create_dataset(
        {"gmd": create_image_source(np.random.default_rng(0).random((10, 3, 3, 3)), tmp_path)}, [0, 1] * 5
    )
    with pytest.raises(InputError, match="27 voxels"):
        list(VoxelPool(size=28).fit([dataset]))


@pytest.mark.parametrize("impute", ["median", "most_frequent"])
def test_numeric_imputation_and_scaling_match_sklearn(impute):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((60, 8)) < 0.4, np.nan, rng.integers(0, 9, (60, 8)))
    actual = fit_and_transform(
        TableEncoding(impute=impute), create_dataset({"table": create_table_source(values)}, [0, 1] * 30), np.arange(40)
    )
    expected = make_pipeline(SimpleImputer(strategy=impute), StandardScaler()).fit(values[:40]).transform(values)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("encoding", ["onehot", "label"])
def test_unseen_category_does_not_affect_other_rows(encoding):
    def encode_categories(codes):
        dataset = create_dataset({"table": create_table_source(codes, [0])}, [0, 1] * 5)
        return fit_and_transform(TableEncoding(encoding=encoding), dataset, np.arange(8))

    baseline, with_unseen = (
        encode_categories([0, 0, 1, 1, 2, 2, 2, np.nan, 0, 2]),
        encode_categories([0, 0, 2, 2, 3, 3, 3, np.nan, 1, 3]),
    )
    np.testing.assert_array_equal(np.delete(baseline, 8, 0), np.delete(with_unseen, 8, 0))
    assert np.isfinite(with_unseen).all()
    assert baseline.shape[1] == (3 if encoding == "onehot" else 1)
    np.testing.assert_array_equal(baseline[7], baseline[6])  # a missing value is imputed with the mode


def test_the_correlation_filter_keeps_the_first_of_each_correlated_set():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 700))
    values[:, 600:] = -values[:, :100] + rng.normal(size=(50, 100)) * rng.random(100)
    fitted = next(
        TableEncoding(max_correlation=0.8).fit([create_dataset({"table": create_table_source(values)}, [0, 1] * 25)])
    )
    correlations, expected_columns = np.abs(np.corrcoef(values.T)), []
    for column in range(700):
        if not (correlations[column, expected_columns] > 0.8).any():
            expected_columns.append(column)
    assert fitted.columns.tolist() == expected_columns
    assert len(expected_columns) < 680


def simulate_confounded_dataset(tmp_path):
    rng = np.random.default_rng(1)
    sites, age, sex = np.arange(75) % 3, rng.normal(40, 10, 75), rng.integers(0, 2, 75)
    values = rng.normal(size=(75, 120)) * (1 + sites[:, None] * rng.random(120)) + 20
    values += rng.normal(size=(3, 120))[sites] + np.outer(age / 10 + sex, rng.normal(size=120))
    values = np.hstack([values, np.full((75, 5), 0.3)]).astype(np.float32)
    covariates = {"site": create_table_source(sites, [0]), "confounds": create_table_source(np.c_[age, sex], [1])}
    source = create_image_source(values.reshape(75, 5, 5, 5), tmp_path)
    return create_dataset({"gmd": source}, np.arange(75) % 2, covariates=covariates), values, sites, np.c_[age, sex]


def test_confound_regression_matches_least_squares_on_training_rows(tmp_path):
    dataset, values, _, confounds = simulate_confounded_dataset(tmp_path)
    actual = fit_and_transform(Adjustment(confounds=True), dataset, np.arange(60))
    expected = values - LinearRegression().fit(confounds[:60], values[:60]).predict(confounds) + values[:60].mean(0)
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    np.testing.assert_array_equal(actual[:, 120:], values[:, 120:])


@pytest.mark.parametrize("confounded", [False, True])
def test_combat_matches_neurocombat(confounded, tmp_path):
    from neuroCombat import neuroCombat

    dataset, values, sites, confounds = simulate_confounded_dataset(tmp_path)
    actual = fit_and_transform(Adjustment(combat=True, confounds=confounded), dataset, np.arange(75))
    covariates = pd.DataFrame({"site": sites, "age": confounds[:, 0], "sex": confounds[:, 1]})
    combat_options = {"continuous_cols": ["age", "sex"]} if confounded else {}
    reference = neuroCombat(values[:, :120].T.astype(float), covariates, "site", **combat_options)
    effects = reference["estimates"]["mod.mean"].T  # neuroCombat adds these back; Adjustment does not
    np.testing.assert_allclose(actual[:, :120], reference["data"].T - effects + effects.mean(0), atol=2e-3)
    np.testing.assert_array_equal(actual[:, 120:], values[:, 120:])


def test_combat_leaves_unseen_site_unchanged(tmp_path):
    dataset, values, sites, _ = simulate_confounded_dataset(tmp_path)
    actual = fit_and_transform(Adjustment(combat=True), dataset, np.flatnonzero(sites != 1))
    np.testing.assert_allclose(actual[sites == 1], values[sites == 1], atol=1e-5)
    site_difference = np.abs(actual[sites == 0].mean(0) - actual[sites == 2].mean(0)).mean()
    assert site_difference < 0.3 * np.abs(values[sites == 0].mean(0) - values[sites == 2].mean(0)).mean()


@pytest.mark.parametrize("shape", [(75,), (2, 75)])
def test_combination_of_harmonised_maps_equals_that_of_their_adjusted_rows(shape, tmp_path):
    dataset, _, sites, _ = simulate_confounded_dataset(tmp_path)
    [fitted] = Adjustment(combat=True, confounds=True).fit([dataset.take(np.flatnonzero(sites != 1))])
    [source], rows = fitted.transform(dataset.subjects).features.values(), np.arange(75)
    coefficients = np.random.default_rng(0).normal(size=shape)
    coefficients -= coefficients.mean(axis=-1, keepdims=True)
    np.testing.assert_allclose(combine_rows(source, rows, coefficients), coefficients @ source.read(rows), atol=1e-3)


@pytest.mark.parametrize("row_count", [1, 2, 129, 130, 300])
def test_combination_of_maps_equals_a_matrix_product(row_count, tmp_path):
    random = np.random.default_rng(0)
    source = create_image_source(100 + random.random((300, 2, 3, 2)), tmp_path)
    rows, coefficients = random.permutation(300)[:row_count], random.normal(size=(3, row_count))
    coefficients -= coefficients.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(combine_rows(source, rows, coefficients), coefficients @ source.read(rows), atol=1e-4)
