import numpy as np
import pytest
from kit import create_dataset, create_image_source, create_table_source
from sklearn.linear_model import Ridge as ReferenceRidge

from sweeps.models.linear import Ridge, compute_left_out_residuals
from sweeps.models.principal import PrincipalComponents
from sweeps.models.relevance import RowCombiner
from sweeps.sets.splits import KFold


@pytest.mark.parametrize("width", [8, 216], ids=["from columns", "from inner products"])
@pytest.mark.parametrize("kind", ["image", "table"])
def test_fixed_penalty_matches_scikit_learn_ridge_up_to_scale(width, kind, tmp_path):
    random = np.random.default_rng(0)
    values, labels = (100 + random.normal(size=(50, width))).astype(np.float32), np.arange(50) % 3 == 0
    source = (
        create_image_source(values.reshape(50, 2, 2, -1), tmp_path) if kind == "image" else create_table_source(values)
    )
    dataset = create_dataset({"x": source}, labels)
    training = dataset.take(np.arange(40))
    actual = next(Ridge(penalty=2).fit([training])).score(dataset.subjects)[:, 1]
    sample_weights = training.balancing_weights() / 40
    variance = sample_weights @ ((values[:40] - sample_weights @ values[:40]) ** 2).sum(1)
    reference = ReferenceRidge(alpha=2 * variance / min(width, 39)).fit(
        values[:40].astype(float), 2 * labels[:40] - 1.0, sample_weights
    )
    expected = reference.predict(values)
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=1e-3)


def test_left_out_residuals_equal_refitting_without_group():
    random = np.random.default_rng(1)
    group_ids = random.integers(0, 20, 30)
    dataset = create_dataset(
        {"table": create_table_source(random.normal(size=(30, 50)))}, np.arange(30) % 3 == 0, group_ids
    )
    components, targets = PrincipalComponents(dataset), 2.0 * dataset.labels - 1
    x, sample_weights = components.decomposition.coordinates, components.sample_weights
    residuals = targets - ReferenceRidge(alpha=0.05).fit(x, targets, sample_weights).predict(x)
    actual = compute_left_out_residuals(
        x, 1 / (components.decomposition.variances[:, None] + 0.05), sample_weights, residuals[:, None], group_ids
    )
    for group_id in np.unique(group_ids):
        held_out = group_ids == group_id
        refitted = ReferenceRidge(alpha=0.05).fit(x[~held_out], targets[~held_out], sample_weights[~held_out])
        np.testing.assert_allclose(actual[held_out, 0], targets[held_out] - refitted.predict(x[held_out]), atol=1e-7)


def test_ridge_probabilities_are_calibrated():
    random = np.random.default_rng(0)
    labels = np.arange(6000) % 2
    dataset = create_dataset(
        {"table": create_table_source(random.normal(size=(6000, 20)) + 0.3 * labels[:, None])}, labels
    )
    log_odds = next(Ridge().fit([dataset.take(np.arange(1000))])).score(dataset.subjects)[1000:, 1]
    probabilities = 1 / (1 + np.exp(-log_odds))
    for low in (0.1, 0.4, 0.7):
        in_bin = (probabilities > low) & (probabilities < low + 0.2)
        assert labels[1000:][in_bin].mean() == pytest.approx(probabilities[in_bin].mean(), abs=0.05)


def test_relevance_of_batched_folds_is_the_gradient_of_each_score(tmp_path):
    random = np.random.default_rng(0)
    volumes = random.random((26, 4, 5, 3)) + 100
    volumes[:, 0] = 7
    dataset = create_dataset({"gmd": create_image_source(volumes, tmp_path)}, np.arange(26) % 2)
    training_sets = [fold.select_training_set(dataset) for fold in KFold(folds=13, repeats=1).split(dataset)]
    models, combiner = list(Ridge().fit(training_sets)), RowCombiner()
    getters = [model.defer_relevance(training, combiner) for model, training in zip(models, training_sets, strict=True)]
    probes = create_dataset({"gmd": create_image_source(np.eye(61, 60).reshape(61, 4, 5, 3), tmp_path)}, [0] * 61)
    for model, get_relevance in zip(models, getters, strict=True):
        scores = model.score(probes.subjects)[:, 1]
        np.testing.assert_allclose(get_relevance()["gmd"].values, scores[:60] - scores[60], atol=1e-4)
        assert not get_relevance()["gmd"].values[:15].any()
