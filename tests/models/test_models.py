"""Checks that every model in conf/model/ must pass."""

import dataclasses
from functools import cache

import numpy as np
import pytest
import torch
from kit import QUICK, TARGETS, create_dataset, create_image_source, create_table_source
from scipy.special import softmax
from sklearn.metrics import r2_score, recall_score, roc_auc_score

from sweeps.config.composition import compose_configurations
from sweeps.config.files import list_group_options
from sweeps.core.settings import describe_settings
from sweeps.models.regressors import convert_to_regressor
from sweeps.sets.splits import KFold
from sweeps.store.serialization import deserialise_value, serialise_value

MODELS = list_group_options("model")
VOLUME_MODELS = ("cnn3d", "sfcn")


@cache
def build_pipeline(model, features="gmd", adjusted=False, scaling="robust", extra_overrides=()):
    overrides = {"model": model, "features": features, "pool": None if model in ("linear", "svm") else 40}
    overrides |= {"table.scaling": scaling}
    overrides |= {f"model.{key}": value for key, value in QUICK.get(model, {}).items()}
    overrides |= {"confounds": ["age"], "harmonize": "combat", "table.max_correlation": 0.9} if adjusted else {}
    overrides |= dict(extra_overrides)
    return compose_configurations({key: [value] for key, value in overrides.items()})[0].build_pipeline()


def cross_validate(pipeline, dataset, folds=3):
    splits, scores = KFold(folds=folds, repeats=1).split(dataset), np.zeros(len(dataset))
    for fold, fitted in zip(splits, pipeline.fit([fold.select_training_set(dataset) for fold in splits]), strict=True):
        scores[fold.test] = fitted.score(dataset.subjects.take(fold.test)) @ [-1, 1]
    return scores


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("adjusted", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_held_out_subjects_do_not_affect_fitted_model(model, adjusted, kind, tmp_path):
    features = "gmd" if model in VOLUME_MODELS else "gmd+table"
    assert_no_leakage(build_pipeline(model, features, adjusted), features, kind, tmp_path)


def assert_no_leakage(pipeline, features, kind, tmp_path):
    def fit_and_score_probes(perturb_test_rows):
        rng = np.random.default_rng(0)
        volumes, table, labels = rng.random((36, 7, 8, 7)), rng.integers(0, 4, (36, 4)) * 1.0, np.arange(36) % 2
        labels = {"binary": labels, "multiclass": np.arange(36) % 3, "regression": rng.normal(1, 1, 36)}[kind]
        volumes[:, 2:4] += 0.3 * labels[:, None, None, None]
        volumes[:, :2] *= 0.11  # near the threshold of eligibility
        table[::5, 0], age, sites = np.nan, rng.normal(size=36), np.arange(36) // 2 % 2
        folds = KFold(folds=3, repeats=1).split(create_dataset({}, labels, kind=kind))
        if perturb_test_rows:
            test = folds[0].test
            volumes[test], table[test], age[test], sites[test] = 50 * volumes[test] ** 2, 7, 99, 2
            labels[test[:7]] = labels[test[:7]] == 0
        sources = {"gmd": create_image_source(volumes, tmp_path), "table": create_table_source(table, [1])}
        covariates = {"site": create_table_source(sites, [0]), "confounds": create_table_source(age)}
        dataset = create_dataset(
            {name: sources[name] for name in features.split("+")}, labels, covariates=covariates, kind=kind
        )
        # The other folds train on the perturbed subjects, in the same batch.
        fitted = next(pipeline.fit([fold.select_training_set(dataset) for fold in folds]))
        probes = {
            "gmd": create_image_source(rng.random((9, 7, 8, 7)), tmp_path),
            "table": create_table_source(np.eye(9, 4), [1]),
        }
        probe_set = create_dataset(
            probes,
            [0] * 9,
            covariates={"site": create_table_source([0] * 9, [0]), "confounds": create_table_source(range(9))},
        )
        return fitted.score(
            dataclasses.replace(probe_set.subjects, features={n: probes[n] for n in dataset.subjects.features})
        )

    expected = fit_and_score_probes(False)
    assert np.ptp(TARGETS[kind].reduce_scores(expected), axis=0).min() > 0
    np.testing.assert_allclose(fit_and_score_probes(True), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_model_detects_simulated_effect_and_scores_chance_on_shuffled_labels(model, cohort):
    dataset = cohort.create_dataset(["gmd"], 0)
    assert roc_auc_score(dataset.labels, cross_validate(build_pipeline(model), dataset)) > (
        0.7 if model in VOLUME_MODELS else 0.8
    )
    shuffles = [np.random.default_rng(seed).permutation(dataset.labels) for seed in range(3)]
    shuffles = shuffles[:1] if model in VOLUME_MODELS else shuffles
    aucs = [
        roc_auc_score(y, cross_validate(build_pipeline(model), dataclasses.replace(dataset, labels=y)))
        for y in shuffles
    ]
    assert 0.33 < np.mean(aucs) < 0.63


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
@pytest.mark.parametrize("model", MODELS)
def test_model_learns_each_kind_of_label_and_finds_its_inputs(model, kind, tmp_path):
    """The classes are ordered and unequal, which makes a plain regression on their indicators miss the middle one."""
    rng = np.random.default_rng(0)
    signal = rng.choice(3, 900, p=[0.5, 0.2, 0.3]) if kind == "multiclass" else rng.normal(1, 0.8, 900)
    volumes = 5 + rng.normal(size=(900, 4, 4, 4))
    volumes[:, 0] += 0.8 * signal[:, None, None]
    labels = signal if kind == "multiclass" else 1000 + 50 * signal
    dataset = create_dataset({"gmd": create_image_source(volumes, tmp_path)}, labels, kind=kind)
    training, test = dataset.take(np.arange(200)), dataset.take(np.arange(200, 900))
    fitted = next(build_pipeline(model).fit([training]))
    scores = fitted.score(test.subjects)
    is_undertrained = model in VOLUME_MODELS  # by its quick settings
    if kind == "multiclass":
        assert roc_auc_score(test.labels, softmax(scores, axis=1), multi_class="ovo") > 0.85 - 0.1 * is_undertrained
        assert recall_score(test.labels, scores.argmax(axis=1), average=None).min() > 0.4 - 0.25 * is_undertrained
    else:
        assert r2_score(test.labels, scores[:, 0]) > 0.35
    relevance = fitted.relevance(training)["gmd"].to_dense(64)
    assert relevance[:16].mean() > 1.5 * np.abs(relevance[16:]).mean()
    np.testing.assert_allclose(deserialise_value(serialise_value(fitted), ()).score(test.subjects), scores, 1e-3, 1e-3)


def test_forest_keeps_its_settings_as_a_regressor():
    regressor = convert_to_regressor(build_pipeline("forest").model.estimator)
    assert (regressor.max_features, regressor.n_estimators, regressor.criterion) == ("sqrt", 30, "squared_error")


@pytest.mark.parametrize("model", MODELS)
def test_fit_is_deterministic_and_scores_are_independent_of_batch(model, cohort):
    dataset = cohort.create_dataset(["gmd", "lvc"], 0)
    training, test_subjects = dataset.take(np.arange(48)), dataset.subjects.take(np.arange(48, 60))
    first, second = (next(build_pipeline(model).fit([training])) for _ in range(2))
    scores = first.score(test_subjects)
    assert scores.shape == (12, 2)
    np.testing.assert_array_equal(scores, second.score(test_subjects))
    np.testing.assert_allclose(first.score(test_subjects.take(np.array([5]))), scores[5:6], rtol=1e-3, atol=1e-4)
    relevance = first.relevance(training)
    assert list(relevance) == ["gmd", "lvc"]
    for name, source in dataset.subjects.features.items():
        assert 0 < np.abs(relevance[name].to_dense(source.width)).sum() < np.inf


@pytest.mark.parametrize("model", MODELS)
def test_symmetric_classes_with_imbalance_give_equal_sensitivity_and_specificity(model, tmp_path):
    rng, labels = np.random.default_rng(0), (np.arange(4000) % 5 > 0).astype(int)
    noise = rng.normal(size=(4000, 8))
    # The subjects to score are pairs of mirror images, so that only the threshold can make the two rates differ.
    probes = 0.3 + rng.normal(size=(4000, 8))
    values = np.vstack([noise + 0.3 * (2 * labels[:, None] - 1), probes, -probes])
    name = "gmd" if model in VOLUME_MODELS else "table"
    source = (
        create_image_source(values.reshape(-1, 2, 2, 2), tmp_path)
        if model in VOLUME_MODELS
        else create_table_source(values)
    )
    dataset = create_dataset({name: source}, np.r_[labels, np.ones(4000), np.zeros(4000)])
    pipeline = build_pipeline(model, name)
    fast_model = (
        dataclasses.replace(pipeline.model, epochs=6, batch_size=100) if model in VOLUME_MODELS else pipeline.model
    )
    [fitted] = dataclasses.replace(pipeline, model=fast_model).fit([dataset.take(np.arange(4000))])
    log_odds = fitted.score(dataset.subjects.take(np.arange(4000, 12000))) @ [-1, 1]
    sensitivity, specificity = np.mean(log_odds[:4000] > 0), np.mean(log_odds[4000:] <= 0)
    assert min(sensitivity, specificity) > 0.68
    assert sensitivity == pytest.approx(specificity, abs=0.05)


@pytest.mark.parametrize("model", [name for name in MODELS if name not in ("forest", "subspace", "sfcn")])
def test_yaml_defaults_match_class_defaults(model):
    [configuration] = compose_configurations({"model": [model], "search": ["tpe"]})
    assert describe_settings(configuration.model) == describe_settings(type(configuration.model)())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("model", ["sae", "mlp", "cnn3d"])
def test_networks_train_on_the_gpu(model, cohort):
    torch.cuda.reset_peak_memory_stats()
    dataset = cohort.create_dataset(["gmd"], 0)
    assert roc_auc_score(dataset.labels, cross_validate(build_pipeline(model), dataset)) > 0.7
    assert torch.cuda.max_memory_allocated() > 0
