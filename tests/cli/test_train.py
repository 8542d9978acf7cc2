"""End-to-end tests of the command line, with real MLflow and Optuna stores."""

import shlex
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import optuna
import pytest
from kit import LABELS, ROOT, SWEEPS, list_quick_overrides, read_csv, write_csv, write_noise_table
from sklearn.metrics import accuracy_score, roc_auc_score

from sweeps.models.linear import Ridge

CUSTOM_MODEL = """
from dataclasses import dataclass
import numpy as np

@dataclass(frozen=True)
class Fitted:
    weights: np.ndarray
    curves = {}
    def score(self, subjects):
        return np.outer(subjects.matrix() @ self.weights, [0, SIGN])

@dataclass(frozen=True)
class Means:
    fail: bool = False
    folds_per_chunk = 3
    def fit(self, sets):
        for training in sets:
            if self.fail:
                raise ArithmeticError("injected failure")
            yield Fitted((2 * training.labels - 1) @ training.subjects.matrix())
"""


def write_custom_model(work, module, sign=1):
    (work.directory / "mine/model").mkdir(parents=True, exist_ok=True)
    (work.directory / f"mine/{module}.py").write_text(CUSTOM_MODEL.replace("SIGN", str(sign)))
    (work.directory / "mine/model/means.yaml").write_text(f"_target_: {module}.Means\ndefault_features: table\n")
    return ["--config-dir", "mine", "model=means"]


def test_sweep_writes_documented_outputs(work):
    output = work.train(*list_quick_overrides("sae"), "-m", "pool=20,50")
    assert "corrected for being picked" in output
    assert "simulated" in output
    parents, children = work.list_mlflow_runs()
    work.assert_recorded_once(2, 12)
    for job_index, pool in enumerate(["20", "50"]):
        rows, metrics = work.read_predictions(f"out/{job_index}"), work.metrics(f"out/{job_index}")
        assert list(rows[0]) == ["subject", "repeat", "fold", "label", "score", "predicted"]
        repeats = [
            np.array([[float(r[k]) for k in ("label", "score", "predicted")] for r in rows if r["repeat"] == n]).T
            for n in "01"
        ]
        assert metrics["auc"] == pytest.approx(np.mean([roc_auc_score(y, s) for y, s, _ in repeats]))
        assert metrics["accuracy"] == pytest.approx(np.mean([accuracy_score(y, p) for y, _, p in repeats]))
        assert metrics["intervals"]["auc"][0] < metrics["auc"] <= metrics["intervals"]["auc"][1]
        assert metrics["simulated"]
        [parent] = [run for run in parents if run.data.params["pool"] == pool]
        assert parent.data.metrics["auc"] == metrics["auc"]
        assert {"data_fingerprint", "version.torch", "command"} <= set(parent.data.tags)
        assert read_csv(work.directory / "mlruns/artifacts" / parent.info.run_id / "artifacts/predictions.csv") == rows
    assert len(work.create_mlflow_client().get_metric_history(children[0].info.run_id, "pretrain1_loss")) > 10
    [study] = optuna.get_all_study_summaries(f"sqlite:///{work.store.root}/optuna.db")
    assert study.study_name.startswith("participants")
    assert {"pool", "depth", "first_width", "last_width"} <= set(study.best_trial.params)
    assert study.best_trial.user_attrs["mlflow_run_id"] in {run.info.run_id for run in parents}
    assert {run.data.tags["optuna_study"] for run in parents} == {study.study_name}


def test_rerun_trains_nothing_and_more_repeats_extend_run(work, monkeypatch):
    work.train("model=linear")
    first, fit, sizes = work.read_predictions(), Ridge.fit, []
    monkeypatch.setattr(
        Ridge, "fit", lambda model, training_sets: sizes.append(len(training_sets)) or fit(model, training_sets)
    )
    work.run(*shlex.split(work.list_mlflow_runs()[0][0].data.tags["command"])[1:], "hydra.run.dir=again")
    assert (sizes, work.read_predictions("again")) == ([], first)
    work.train("model=linear", "cv.repeats=3")
    assert (set(sizes), work.read_predictions()[:120]) == ({3}, first)
    work.train("model=linear", "cv.repeats=1")
    assert (work.read_predictions(), work.metrics()["repeats"]) == (first[:60], 1)
    work.assert_recorded_once(1, 9)
    assert work.list_mlflow_runs()[0][0].data.metrics["repeats"] == 3


def test_inapplicable_pool_trains_once_and_leaves_no_checkpoints(work, monkeypatch):
    monkeypatch.setattr("sweeps.models.history.CHECKPOINT_SECONDS", 0)
    work.train(*list_quick_overrides("cnn3d"), "model.epochs=2", "cv.repeats=1", "-m", "pool=1000,5000")
    work.assert_recorded_once(1, 3)
    assert work.read_predictions("out/0") == work.read_predictions("out/1")
    assert not list(work.store.cache.glob("scratch/*"))


@pytest.mark.usefixtures("untracked")
def test_runs_on_different_subjects_form_separate_groups(work):
    work.train("model=linear", "name=week")
    output = work.train("model=linear", "name=week", "data.drop=sub-simulated001,sub-simulated002")
    assert "corrected for being picked" not in output
    assert "2 subjects more" in work.run("runs", "name=week")
    assert "week" in work.run("runs")


@pytest.mark.usefixtures("untracked")
def test_changed_data_invalidates_stored_results(work):
    work.train("model=linear", *write_noise_table(work.directory / "t.csv"))
    before = work.metrics()["auc"]
    assert "data has changed" in work.train("model=linear", *write_noise_table(work.directory / "t.csv", signal=1))
    assert work.metrics()["auc"] > before + 0.1
    assert "superseded" in work.run("runs", "name=t")


def test_editing_custom_model_supersedes_its_run(work):
    data, aucs = write_noise_table(work.directory / "t.csv", signal=1), []
    for sign in (1, -1):
        output = work.finish(work.start(*work.build_train_arguments(*write_custom_model(work, "edited", sign), *data)))
        aucs.append(work.metrics()["auc"])
    assert "code has changed" in output
    assert aucs[0] == pytest.approx(1 - aucs[1])
    assert sorted(run.data.tags["superseded"] for run in work.list_mlflow_runs()[0]) == ["false", "true"]


@pytest.mark.usefixtures("untracked")
def test_sklearn_classifier_requires_only_yaml(work):
    (work.directory / "mine/model").mkdir(parents=True)
    (work.directory / "mine/model/bayes.yaml").write_text("_target_: sklearn.naive_bayes.GaussianNB\n")
    work.train("--config-dir", "mine", "model=bayes", "pool=30", "model.var_smoothing=0.01")
    assert work.metrics()["auc"] > 0.8


def test_failed_configuration_does_not_stop_sweep(work):
    assert "1 of 2" in work.run_expecting_error(
        *work.build_train_arguments(*write_custom_model(work, "failing"), "-m", "model.fail=true,false")
    )
    assert "ArithmeticError: injected failure" in (work.directory / "out/0/error.log").read_text()
    assert work.metrics("out/1")["repeats"] == 2
    assert sorted(run.info.status for run in work.list_mlflow_runs()[0]) == ["FAILED", "FINISHED"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["-m", "pool=10,9999999"], "pool=9999999 is more than"),
        (["cv.folds=31"], "30 subjects of the class"),
        (["model=cnn3d", "features=gmd+table"], "maps only"),
        (["features=gdm"], "Did you mean gmd?"),
        (["harmonize=combat"], "data.site="),
        (["cv=sites"], "data.site="),
    ],
)
def test_infeasible_configuration_is_rejected_before_training(overrides, expected_message, work):
    assert expected_message in work.run_expecting_error(*work.build_train_arguments(*overrides))
    assert not work.list_chunk_files()


@pytest.mark.usefixtures("untracked")
def test_formula_in_id_is_escaped(work):
    write_noise_table(work.directory / "t.csv")
    rows = read_csv(work.directory / "t.csv")
    rows[0]["participant_id"] = "=cmd()"
    work.train("model=linear", f"data.table={write_csv(work.directory / 't.csv', rows)}", *LABELS)
    assert work.read_predictions()[0]["subject"] == "'=cmd()"


def test_remove_deletes_runs_from_all_stores_and_reports_count(work):
    work.train("-m", "model=linear", "model.penalty=0.1,1,10,100", "name=w", "features=table")
    work.run("remove", "run=out/0", "yes=true")
    work.run("remove", "run=out/1", "yes=true")
    assert "2 removed runs" in work.run("runs", "name=w")
    work.assert_recorded_once(2, 12)
    storage = f"sqlite:///{work.store.root}/optuna.db"
    assert [study.n_trials for study in optuna.get_all_study_summaries(storage)] == [2]
    work.run("remove", "name=w", "yes=true")
    assert not optuna.get_all_study_names(storage)
    for _ in range(2):  # the name can be used again, after either way of removing
        assert "removed" not in work.train("model=linear", "name=w", "features=table")
        work.assert_recorded_once(1, 6)
        work.create_mlflow_client().delete_experiment(
            work.create_mlflow_client().get_experiment_by_name("w").experiment_id
        )


def test_remove_requires_confirmation(work, monkeypatch):
    work.train("model=linear", "features=table")
    monkeypatch.setattr("builtins.input", lambda prompt: "n")
    assert "Nothing was removed" in work.run("remove", "name=participants")
    work.assert_recorded_once(1, 6)


@pytest.mark.usefixtures("untracked")
def test_clean_clears_the_cache_and_keeps_the_results(work):
    work.train("model=linear")
    first = work.read_predictions()
    work.run("clean", "yes=true")
    assert not list(work.store.cache.iterdir())
    assert "not trained again" in work.train("model=linear")
    assert work.read_predictions() == first


def test_shallow_models_never_import_torch(work):
    check = "; import sys; assert 'torch' not in sys.modules"
    overrides = work.build_train_arguments(
        "-m",
        "model=linear,svm,forest,subspace,auto",
        "pool=50",
        "cv.repeats=1",
        "model.n_estimators=5",
        "model.trees=5",
    )
    subprocess.run([*SWEEPS[:2], SWEEPS[2] + check, *overrides], check=True)
    work.assert_recorded_once(5, 15)


def test_the_built_wheel_runs_outside_the_checkout(work, tmp_path):
    source = tmp_path / "source"
    for part in ("src", "conf"):
        shutil.copytree(ROOT / part, source / part, ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    shipped = {path.relative_to(source / "src") for path in (source / "src/sweeps").rglob("*.*")}
    assert all((tmp_path / "installed" / path).exists() for path in shipped)
    code = "import sweeps.conf as c; assert 'installed' in c.__file__; " + SWEEPS[2]
    subprocess.run(
        [sys.executable, "-c", code, *work.build_train_arguments("model=linear")],
        check=True,
        env={"PYTHONPATH": "installed"},
    )
    assert work.metrics()["auc"] > 0.8


@pytest.mark.parametrize(("cohort", "min_auc"), [("ramp", 0.78), ("cnp", 0.85)])
@pytest.mark.usefixtures("untracked")
def test_mlp_reaches_minimum_auc_on_real_tables(cohort, min_auc, work, real_data):
    tables = ",".join(map(str, sorted((real_data / cohort).glob("*.?sv"))))
    classes = ["data.positive=SCHZ", "data.negative=BIPOLAR"] if cohort == "cnp" else []
    work.train("model=mlp", f"data.table={tables}", *LABELS, *classes, "cv.folds=10")
    assert work.metrics()["auc"] >= min_auc
