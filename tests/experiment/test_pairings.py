"""Tests that each combination of model, features, scheme and step completes or is rejected before training."""

import itertools

import pytest
from kit import QUICK, read_csv, write_csv, write_noise_table

from sweeps.config.composition import compose_configurations
from sweeps.config.files import list_group_options
from sweeps.core.errors import InputError
from sweeps.evaluation import Evaluator
from sweeps.execution.dispatch import Dispatcher
from sweeps.execution.inline import Inline
from sweeps.execution.progress import Progress
from sweeps.experiment.planning import create_plans
from sweeps.store import Store

pytestmark = pytest.mark.usefixtures("untracked")

FEATURES = ["gmd", "t1+lvc", "table", "lvc+table"]
SCHEMES = [{"cv.folds": 2, "cv.repeats": 1, "cv.group": "age"}, {"cv": "holdout"}, {"cv": "sites"}]
SCHEMES += [{"cv": "temporal", "data.date": "age", "data.age": "none", "cv.folds": 1}]
STEPS = [{}, {"pool": "all"}, {"confounds": ["age", "sex"]}, {"harmonize": "combat", "table.encoding": "label"}]
STEPS += [{"reduction": "pca", "reduction.n_components": 3, "fusion": "late"}]
TASKS = [{"data.positive": "schizophrenia"}, {"data.label": "site", "data.classes": list("ABC"), "data.site": "none"}]
TASKS += [{"data.label": "age"}]
NETWORKS = ("sae", "cnn3d", "sfcn")
EPOCHS = ("epochs", "pretrain_epochs", "softmax_epochs", "finetune_epochs")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("pairings"))


@pytest.mark.parametrize("model", list_group_options("model"))
def test_model_evaluates_or_rejects_each_feature_scheme_and_step_combination(model, simulated_table, store):
    base = {"data.table": str(simulated_table), "data.label": "diagnosis"}
    base |= {"data.site": "site", "data.voxel_mm": 18, "model": model, "pool": 20}
    base |= {f"model.{key}": 2 if key in EPOCHS else value for key, value in QUICK.get(model, {}).items()}
    for (i, features), (j, step) in itertools.product(enumerate(FEATURES), enumerate(STEPS)):
        if (i + j) % 2 and model in NETWORKS:  # half of the pairs, which still has every feature and step
            continue
        scheme = SCHEMES[(i + 3 * j + i // 2) % len(SCHEMES)]
        task = TASKS[1 + j] if j < 2 and i < 2 else TASKS[0]  # the other kinds of label are columns of the table
        overrides = {**base, "features": features, **(scheme if task is TASKS[0] else SCHEMES[1]), **step, **task}
        if model in ("cnn3d", "sfcn") and "reduction" in step:
            with pytest.raises(InputError, match="removes the grid"):
                compose_configurations({key: [value] for key, value in overrides.items()})
            continue
        configurations = compose_configurations({key: [value] for key, value in overrides.items()})
        if model in ("cnn3d", "sfcn") and "table" in features:
            with pytest.raises(InputError, match="takes maps only"):
                create_plans(configurations, store)
            continue
        [plan] = create_plans(configurations, store)
        [outcome] = Evaluator(store, Dispatcher(Inline(), store.locks, Progress())).evaluate([plan.evaluation])
        assert outcome.error is None, overrides
        assert outcome.predictions().is_scored.sum() == sum(len(fold.test) for fold in plan.evaluation.folds)
        assert set(store.folds.load_relevance(plan.evaluation.stored_folds[0])) == set(features.split("+"))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["model=linear", "features=table", "pool=5"], "pool= has no effect"),
        (["model=auto", "model.trees=5", "pool=5"], "model=auto takes whole maps"),
        (["model=linear", "table.encoding=label"], "table.encoding has no effect"),
    ],
)
def test_override_without_effect_is_reported(overrides, expected_message, work):
    assert expected_message in work.train(*overrides, "cv.repeats=1")


def test_sex_imbalance_is_reported_with_exact_auc(work):
    overrides = write_noise_table(work.directory / "t.csv", subjects=104)
    rows = read_csv(work.directory / "t.csv")
    for index, row in enumerate(rows):
        row["sex"] = "M" if index // 2 < (43 if index % 2 else 25) else "F"
    write_csv(work.directory / "t.csv", rows)
    output = work.train("model=linear", *overrides, "data.exclude=sex", "cv.folds=10")
    assert work.metrics()["covariates_only"]["singly"]["sex"] == pytest.approx(0.5 + (43 - 25) / 104)
    assert "The classes differ in sex" in output
    assert "The features may add nothing" in output
