"""Tests of `auto`'s members and blend, and of how scikit-learn's estimators are stored."""

import numpy as np
import pytest
from kit import create_dataset, create_table_source
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

from sweeps.core.errors import InputError
from sweeps.models import kernel
from sweeps.models.auto import RIDGE, TREES, Auto
from sweeps.store.serialization import deserialise_value, serialise_value


def split_table(values, labels, size):
    dataset = create_dataset({"table": create_table_source(values)}, labels)
    return dataset.take(np.arange(size)), dataset.take(np.arange(size, len(labels)))


def test_kernel_and_its_gradient_match_scikit_learn_and_finite_differences():
    rng = np.random.default_rng(0)
    inputs, landmarks, coefficients = rng.normal(size=(20, 3)), rng.normal(size=(7, 3)), rng.normal(size=(7, 1))
    np.testing.assert_allclose(kernel.compute_kernel(inputs, landmarks, 0.3), rbf_kernel(inputs, landmarks, 0.3))
    outputs = [(rbf_kernel(inputs + step, landmarks, 0.3) @ coefficients).mean() for step in 1e-6 * np.eye(4, 3)]
    gradient = kernel.compute_kernel_gradient(inputs, landmarks, 0.3, coefficients)[0]
    np.testing.assert_allclose(gradient, (np.array(outputs[:3]) - outputs[3]) / 1e-6, atol=1e-4)


def test_landmarks_replace_the_full_kernel_at_little_cost(monkeypatch):
    values = np.random.default_rng(0).normal(size=(900, 4))
    training, test = split_table(values, np.linalg.norm(values, axis=1) > 1.8, 500)
    exact = kernel.fit_kernel_ridge(training)[0]
    monkeypatch.setattr(kernel, "MAX_EXACT_SUBJECTS", 200)
    monkeypatch.setattr(kernel, "LANDMARK_COUNT", 80)
    approximate = kernel.fit_kernel_ridge(training)[0]
    assert (len(exact.landmarks), len(approximate.landmarks)) == (500, 80)
    assert min(roc_auc_score(test.labels, model.score(test.subjects)[:, 1]) for model in (exact, approximate)) > 0.98


@pytest.mark.parametrize(("is_linear", "expected"), [(True, RIDGE), (False, TREES)])
def test_blend_weights_follow_the_evidence(is_linear, expected):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1000, 30))
    signal = values.sum(axis=1) / 5 if is_linear else np.abs(values[:, 0]) - 0.67
    training, test = split_table(values, signal + 0.2 * rng.normal(size=1000) > 0, 600)
    [fitted] = Auto(trees=100).fit([training])
    shares = fitted.list_shares()
    assert shares[expected] > 2 * shares[TREES if is_linear else RIDGE]
    assert roc_auc_score(test.labels, fitted.score(test.subjects) @ [-1, 1]) > 0.9


@pytest.mark.filterwarnings("ignore:.*converged")
@pytest.mark.parametrize(
    "estimator",
    [RandomForestClassifier(3), HistGradientBoostingClassifier(max_iter=3), KNeighborsClassifier(), MLPClassifier(4)],
    ids=type,
)
def test_scikit_learn_estimators_are_stored_without_trust(estimator):
    values = np.random.default_rng(0).normal(size=(60, 3))
    restored = deserialise_value(serialise_value(estimator.fit(values, values[:, 0] > 0)), ())
    np.testing.assert_array_equal(restored.predict_proba(values), estimator.predict_proba(values))


def test_tree_with_an_index_out_of_range_is_refused():
    tree = DecisionTreeClassifier().fit([[0], [1]], [0, 1])
    tree.tree_.feature[0] = 10**6
    with pytest.raises(InputError, match="indices out of range"):
        deserialise_value(serialise_value(tree), ())
