"""Several classes, numbers and learning curves, from the table to predictions for new subjects. Data is simulated."""

import json
import shutil

import numpy as np
import optuna
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import TARGETS, create_dataset, list_quick_overrides
from sklearn.metrics import mean_absolute_error, roc_auc_score

from sweeps.cohort.load import Roles, audit_cohort
from sweeps.cohort.settings import DataSettings
from sweeps.sets.splits import KFold

AGE = ["data.table=t.csv", "data.label=age", "data.columns=x*"]
CLASSES = ["data.table=t.csv", "data.label=dx", "data.classes=HC,SZ|SHIZ,BD", "data.class_names=well,sz,bd"]


def simulate_table(size=180, seed=0):
    """Return a table in which the measures of group SZ look 8 years older."""
    rng = np.random.default_rng(seed)
    age, dx = rng.uniform(20, 70, size).round(1), np.resize(["HC", "SZ", "BD", "HC", "SHIZ", "HC"], size)
    values = rng.normal(size=(size, 12))
    values[:, :6] += (age + 8 * np.isin(dx, ["SZ", "SHIZ"]))[:, None] / 15
    values[:, 6:9] += (dx == "BD")[:, None]
    values[:, 9:] += np.isin(dx, ["SZ", "SHIZ"])[:, None]
    table = pd.DataFrame(values.round(3)).add_prefix("x")
    ids = [f"s{number}" for number in rng.permutation(90_000)[:size]]
    return table.assign(
        participant_id=ids, age=age, dx=dx, site=rng.choice(["A", "B", "C"], size), sex=rng.choice(["F", "M"], size)
    )


@pytest.fixture
def table(work):
    (table := simulate_table()).to_csv("t.csv", index=False)
    return table


def test_several_classes_go_from_training_to_prediction(table, work):
    work.train(*CLASSES, "model=linear", "permutations=9")
    predictions, metrics = pd.read_csv("out/predictions.csv"), work.metrics()
    assert list(predictions) == [
        "subject",
        "repeat",
        "fold",
        "label",
        "predicted",
        "score_well",
        "score_sz",
        "score_bd",
    ]
    aucs = [
        roc_auc_score(rows.label, np.exp(rows[["score_bd", "score_sz", "score_well"]]), multi_class="ovo")
        for _, rows in predictions.groupby("repeat")
    ]
    assert metrics["auc"] == pytest.approx(np.mean(aucs))
    assert metrics["per_class"]["bd"]["recall"] == pytest.approx(
        np.mean(predictions.predicted[predictions.label == "bd"] == "bd")
    )
    assert (sum(metrics["confusion"]["sz"].values()), metrics["permutation_test"]["p"]) == (60, 0.1)
    work.assert_recorded_once(1, 6)
    assert "told well, sz and bd apart" in work.run("report")
    work.run("export")
    simulate_table(seed=1).replace({"dx": {"SHIZ": "ADHD"}}).to_csv("new.csv", index=False)
    output = work.run("predict", "data.table=new.csv")
    assert all(text in output for text in ("(ADHD): 30", "validation on 150 subjects"))
    scored = pd.read_csv("predictions.csv")
    assert (scored.filter(like="probability_").idxmax(axis=1) == "probability_" + scored.predicted).all()
    np.testing.assert_allclose(scored.filter(like="probability_").sum(axis=1), 1)


@pytest.mark.usefixtures("untracked")
def test_two_listed_classes_give_the_outputs_of_positive_and_negative(table, work):
    work.train(*CLASSES[:2], "model=linear", "data.classes=HC,SZ|SHIZ")
    work.train(*CLASSES[:2], "model=linear", "data.positive=SZ,SHIZ", "data.negative=HC", out="other")
    assert work.read_predictions() == work.read_predictions("other")


@pytest.mark.usefixtures("untracked")
def test_brain_age_gap_uses_held_out_predictions_and_recovers_the_planted_difference(work):
    simulate_table(900).replace({"dx": {"SHIZ": "SZ"}}).to_csv("t.csv", index=False)
    work.train(*AGE, "data.where=dx=HC", "model=forest", "model.n_estimators=30")
    held_out, metrics = pd.read_csv("out/predictions.csv"), work.metrics()
    assert metrics["mae"] == pytest.approx(mean_absolute_error(held_out.label, held_out.predicted))
    assert metrics["mae"] < metrics["intervals"]["mae"][1] < metrics["dummy_mae"]
    work.run("export")
    work.run("predict", "data.table=t.csv", "group_column=dx")
    scored = pd.read_csv("predictions.csv", index_col="subject")
    controls = scored[scored.in_training == 1]
    np.testing.assert_allclose(controls.predicted, held_out.groupby("subject").predicted.mean()[controls.index])
    assert controls.prediction_error.corr(controls.label) < -0.3
    assert abs(controls.prediction_error_corrected.corr(controls.label)) < 0.01
    assert controls.label.between(controls.prediction_lower, controls.prediction_upper).mean() == pytest.approx(
        0.9, abs=0.04
    )
    differences = json.loads((work.directory / "predictions.metrics.json").read_text())["group_differences"]
    assert {entry["group"]: entry["difference"] for entry in differences} == pytest.approx({"BD": 0, "SZ": 6}, abs=1.5)
    shutil.rmtree(work.store.root)
    assert "Left out of this comparison: 450" in work.run("predict", "data.table=t.csv", "group_column=dx")


def test_smaller_is_better_in_ranking_search_and_both_dashboards(table, work):
    output = work.train(*AGE, "-m", "model=linear", "model.penalty=1000,1", "permutations=9")
    assert output.index("penalty=1.0") < output.index("penalty=1000")
    assert work.metrics("out/1")["permutation_test"]["p"] == 0.1
    work.train(*AGE, "model=linear", "search=tpe", "search.trials=5", "metric=rmse", out="search")
    storage = f"sqlite:///{work.store.root}/optuna.db"
    [study] = [
        optuna.load_study(study_name=n, storage=storage) for n in optuna.get_all_study_names(storage) if "search" in n
    ]
    metrics = work.metrics("search")
    assert (
        metrics["rmse"]
        >= metrics["best_seen"]["rmse"]
        == study.best_value
        == min(t.value for t in study.trials if t.state.name == "COMPLETE")
    )
    view = work.create_mlflow_client().get_experiment_by_name("t").tags["mlflow.sharedViewState.sweep"]
    assert (json.loads(view)["orderByKey"], json.loads(view)["orderByAsc"]) == ("metrics.`rmse`", True)
    assert "better than guessing the mean" in work.run("report")
    assert "Choose from" in work.run_expecting_error(*work.build_train_arguments(*AGE, "metric=sensitivity"))


@pytest.mark.parametrize("label", [AGE, CLASSES], ids=["number", "classes"])
def test_other_labels_work_with_adjustment_sites_and_nested_search_and_resume(label, table, work):
    overrides = [
        *label,
        *list_quick_overrides("mlp"),
        "data.site=site",
        "confounds=sex",
        "harmonize=combat",
        "cv=sites",
    ]
    work.train(*overrides)
    expected = work.read_predictions()
    assert set(work.metrics()["sites"]) == {"A", "B", "C"}
    work.train(*overrides, "cv.repeats=2")
    assert work.read_predictions()[: len(expected)] == expected
    work.assert_recorded_once(1, 6)
    nested = ["model=linear,svm", "search=random", "search.across_models=true", "search.nested=true", "search.trials=2"]
    assert "Nested estimate" in work.train(*label, *nested, "search.inner_folds=2", "cv=holdout")
    work.run("report")
    assert "with the search nested" in work.run("export")


@pytest.mark.usefixtures("untracked")
def test_learning_curve_shares_test_folds_and_its_points_do_not_compete(table, work):
    output = work.train(*AGE, "-m", "model=linear", "cv.train_fraction=1,0.1,0.5")
    assert "Learning curve" in output
    assert "corrected" not in output
    folds = [[row["fold"] for row in work.read_predictions(f"out/{job}")] for job in range(3)]
    assert folds[0] == folds[1] == folds[2]
    assert work.metrics("out/1")["mae"] > work.metrics("out/0")["mae"]
    assert "of each training set" not in work.run("report") + work.run("export").partition("fitted on")[2]
    assert pd.read_csv("report/tables/learning_curve.csv")["Training subjects"].tolist() == [12, 60, 120]


@given(st.sampled_from(list(TARGETS)), st.integers(0, 99))
def test_training_fractions_are_nested_stratified_and_keep_groups_whole(kind, seed):
    group_ids = np.arange(240) // 2
    dataset = create_dataset(
        {}, group_ids % (TARGETS[kind].output_count if kind != "regression" else 37), group_ids, seed=seed, kind=kind
    )
    small, medium, full = (
        KFold(folds=4, repeats=1, train_fraction=f).split(dataset)[0].select_training_set(dataset)
        for f in (0.25, 0.5, 1)
    )
    assert set(small.subjects.rows) < set(medium.subjects.rows) < set(full.subjects.rows)
    assert set(np.unique(small.group_ids, return_counts=True)[1]) == {2}
    np.testing.assert_allclose(
        np.bincount(medium.class_indices),
        np.bincount(full.class_indices) / 2,
        atol=12 / len(np.bincount(full.class_indices)),
    )


def replace_first_age(text):
    return lambda table: table.assign(age=[text, *table.age[1:]])


@pytest.mark.parametrize(
    ("edit", "settings", "expected_message"),
    [
        (replace_first_age("12 years"), {}, '"12 years"'),
        (replace_first_age(">90"), {}, '">90"'),
        (replace_first_age(-9999), {}, "data.missing=-9999"),
        (lambda table: table.assign(age=table.age.astype(str) + " y"), {}, "not a plain number"),
        (lambda table: table.assign(age=30), {"task": "regression"}, "constant"),
        (lambda table: table.assign(age=table.age // 10), {}, "data.task=regression"),
        (lambda table: table.assign(months=table.age * 12), {}, '"months" gives the label away'),
        (lambda table: table.assign(band=np.where(table.age > 30, "old", "young")), {}, "as bands"),
        (lambda table: table.assign(months=table.age * 12), {"confounds": ("months",)}, "nearly the label"),
        (lambda table: table, {"label": "dx"}, "data.classes=HC,"),
        (lambda table: table, {"label": "dx", "classes": ["HC", "SX|BD"]}, '"SX" is not one of them'),
        (lambda table: table.assign(drug=table.dx == "BD"), {"label": "dx", "classes": ["HC", "SZ", "BD"]}, 'for "BD"'),
    ],
)
def test_unusable_label_is_refused_with_its_cause(edit, settings, expected_message, tmp_path):
    edit(simulate_table()).to_csv(tmp_path / "t.csv", index=False)
    settings = {"label": "age", **settings}
    roles = Roles(confounds=settings.pop("confounds", ()))
    audit = audit_cohort(DataSettings(table=tmp_path / "t.csv", **settings), ["table"], tmp_path, roles)
    assert expected_message in "\n".join(audit.diagnostics.problems)


def test_class_smaller_than_the_folds_is_named(table, work):
    assert '30 subjects of the class "bd"' in work.run_expecting_error(
        *work.build_train_arguments(*CLASSES, "cv.folds=31")
    )
