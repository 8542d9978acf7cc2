"""Tests for `sweeps export` and `sweeps predict`."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from kit import LABELS, list_quick_overrides, read_csv, write_csv
from models.test_models import MODELS
from sklearn.metrics import roc_auc_score

from sweeps.api import Bundle, InputError, cross_validate
from sweeps.config.composition import compose_configurations
from sweeps.experiment.planning import create_plans

TWO_SITES = "data.where=site!=C"


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.usefixtures("untracked")
def test_bundle_scores_on_unseen_site_match_pipeline(model, work, monkeypatch):
    features = "gmd+lvc" if model in ("cnn3d", "sfcn") else "gmd+table"
    pool = [] if model in ("linear", "svm") else ["pool=40"]
    adjustment = ["confounds=age,sex", "harmonize=combat"] if model in ("linear", "forest", "cnn3d") else []
    work.train(
        *list_quick_overrides(model),
        f"features={features}",
        *pool,
        *adjustment,
        "data.site=site",
        TWO_SITES,
        "cv.repeats=1",
    )
    work.run("export", "run=out", "out=elsewhere/b")
    [run] = work.store.runs.list_runs()
    overrides = {key: [value] for key, value in run.settings["typed"].items() if key != "data.where"}
    [plan] = create_plans(compose_configurations(overrides), work.store)
    dataset = plan.evaluation.dataset
    is_external = dataset.subjects.get_site_codes() == 2
    [fitted] = plan.evaluation.pipeline.fit([dataset.take(np.flatnonzero(~is_external))])
    expected = fitted.score(dataset.subjects) @ [-1, 1]

    shutil.rmtree(work.store.root)
    monkeypatch.chdir("elsewhere")
    output = work.run("predict", "bundle=b", f"data.table={work.table}")
    rows = read_csv("predictions.csv")
    np.testing.assert_allclose([float(row["score"]) for row in rows], expected, rtol=2e-3, atol=2e-3)
    assert [row["in_training"] == "0" for row in rows] == is_external.tolist()
    assert "External validation on 20 subjects" in output
    validation = json.loads((work.directory / "elsewhere/predictions.metrics.json").read_text())
    assert validation["auc"] == pytest.approx(
        roc_auc_score(dataset.labels[is_external], expected[is_external]), abs=0.011
    )
    assert not any(b"sub-simulated" in file.read_bytes() for file in (work.directory / "elsewhere/b").iterdir())
    assert ("embeds training subjects" in (work.directory / "elsewhere/b/model_card.md").read_text()) == (
        model == "auto"
    )


@pytest.fixture
def table_bundle(work):
    work.train("-m", "model=linear", "model.penalty=1,10", "features=table")
    assert "corrected for picking the best of 2" in work.run("export")
    return work


def test_predict_reports_single_patient_with_original_labels_and_warnings(table_bundle):
    work = table_bundle
    header = (work.directory / "bundle/template.csv").read_text("utf-8-sig").strip().split(",")[1:]
    patient = dict.fromkeys(header[::-1], "") | {
        "age": 400,
        "sex": "m",
        "smoker": "YES",
        "memory_score": "12,5",
        "x": 1,
    }
    patient["family_history"] = "a twin"
    output = work.run("predict", f"data.table={write_csv('new.csv', [patient], delimiter=';')}", "prevalence=0.01")
    for expected_text in [
        "row-1: schizophrenia",
        "Filled in: education_years = ",
        "age = 400 is far",
        '"a twin" was not seen',
        "0.01",
    ]:
        assert expected_text in output
    low_prevalence_probability = float(read_csv("predictions.csv")[0]["probability"])
    work.run("predict", "data.table=new.csv")
    default_probability = float(read_csv("predictions.csv")[0]["probability"])
    assert low_prevalence_probability / (1 - low_prevalence_probability) == pytest.approx(
        default_probability / (1 - default_probability) / 99
    )
    del patient["smoker"]
    assert "needs: smoker" in work.run_expecting_error("predict", f"data.table={write_csv('new.csv', [patient])}")
    assert "Not written by" in work.run_expecting_error("predict", "data.table=new.csv", "out=new.csv")


def test_python_api_and_mlflow_model_match_predict_command(table_bundle):
    import mlflow

    work = table_bundle
    work.run("predict", f"data.table={work.table}")
    expected, frame = pd.read_csv("predictions.csv"), pd.read_csv(work.table, keep_default_na=False)
    np.testing.assert_allclose(Bundle.load("bundle").predict(frame)["score"], expected["score"])
    best = max(work.list_mlflow_runs()[0], key=lambda run: run.data.metrics["auc"])
    mlflow.set_tracking_uri(f"sqlite:///{work.store.root}/mlflow.db")
    try:
        model = mlflow.pyfunc.load_model(f"runs:/{best.info.run_id}/model")
    finally:
        mlflow.set_tracking_uri(None)
    np.testing.assert_allclose(model.predict(frame)["probability"], expected["probability"])
    rare = model.predict(frame, params={"prevalence": 0.01})["probability"]
    np.testing.assert_allclose(rare, Bundle.load("bundle").predict(frame, prevalence=0.01)["probability"])
    assert rare.mean() < expected["probability"].mean() - 0.1


@pytest.mark.usefixtures("untracked")
def test_cross_validate_matches_train_command(work):
    data = {"table": work.table, "label": "diagnosis", "positive": "schizophrenia"}
    result = cross_validate(data=data, model={"name": "linear", "penalty": 2}, cv={"folds": 3, "repeats": 2})
    assert "not trained again" in work.train("model=linear", "model.penalty=2")
    assert result.metrics["auc"] == work.metrics()["auc"]
    pd.testing.assert_frame_equal(result.predictions, pd.read_csv("out/predictions.csv"))


def test_bundle_load_rejects_untrusted_classes_newer_format_and_corrupt_weights(table_bundle):
    manifest = table_bundle.directory / "bundle/bundle.json"
    text = manifest.read_text()
    for name, expected_message in [
        ("pathlib.Path", "trust=pathlib.Path"),
        ("sweeps.models.principal.FileLock", "trust=sweeps.models"),
    ]:
        manifest.write_text(text.replace("sweeps.models.principal.FittedLinear", name))
        with pytest.raises(InputError, match=expected_message):
            Bundle.load("bundle")
    manifest.write_text(text.replace('"format": 2', '"format": 99'))
    assert "newer sweeps" in table_bundle.run_expecting_error("predict", f"data.table={table_bundle.table}")
    manifest.write_text(text)
    (weights := table_bundle.directory / "bundle/weights.safetensors").write_bytes(weights.read_bytes()[:-1] + b"x")
    assert "damaged" in table_bundle.run_expecting_error("predict", f"data.table={table_bundle.table}")


@pytest.mark.usefixtures("untracked")
def test_only_estimators_from_outside_scikit_learn_require_trust_option(work):
    (work.directory / "mine/model").mkdir(parents=True)
    (work.directory / "mine/model/tree.yaml").write_text("_target_: sklearn.tree.DecisionTreeClassifier\n")
    work.train("--config-dir", "mine", "model=tree", "features=table", "name=tree")
    assert "fitted on 60" in work.run("export", "out=tree")
    (work.directory / "mine/model/booster.yaml").write_text("_target_: lightgbm.LGBMClassifier\nverbose: -1\n")
    work.train("--config-dir", "mine", "model=booster", "features=table", "name=booster")
    trust = work.run_expecting_error("export").split()[-1]
    work.run("export", trust)
    assert trust in work.run_expecting_error("predict", f"data.table={work.table}")
    assert "60 subjects" in work.run("predict", f"data.table={work.table}", trust)


@pytest.mark.usefixtures("untracked")
def test_predict_accepts_images_without_table_and_flags_or_rejects_anomalies(work):
    work.train("model=linear", TWO_SITES, "data.smooth_mm=10", "data.voxel_mm=12")
    work.run("export", "name=participants")
    scan = nib.load(work.table.parent / "gmd/sub-simulated006_gmd.nii.gz")
    nib.save(scan, "smwp1new.nii")
    assert "new: schizophrenia" in (output := work.run("predict", "data.images=smwp1new.nii"))
    assert "Caution" not in output
    single_score = float(read_csv("predictions.csv")[0]["score"])
    work.run("predict", f"data.images={work.table.parent}")
    rows = {row["subject"]: row for row in read_csv("predictions.csv")}
    assert float(rows["sub-simulated006"]["score"]) == pytest.approx(single_score, abs=0.02)
    assert sum(bool(row["flags"]) for row in rows.values()) <= 2
    nib.save(nib.Nifti1Image(scan.get_fdata() * 2, scan.affine), "doubled.nii")
    assert "far from the training maps" in work.run("predict", "data.images=doubled.nii")
    nib.save(scan.slicer[1:], "cropped.nii")
    assert "cropped.nii: its grid is" in work.run_expecting_error("predict", "data.images=cropped.nii")


@pytest.mark.parametrize("nested", ["false", "true"])
@pytest.mark.usefixtures("untracked")
def test_search_exports_best_trial_with_corrected_estimate(nested, work):
    work.train(
        "model=linear", "features=table", "search=random", "search.trials=3", f"search.nested={nested}", "cv.repeats=1"
    )
    work.run("export", "run=out")
    about = Bundle.load("bundle").about
    assert about["performance"]["auc"] == pytest.approx(work.metrics()["auc"])
    assert float(about["settings"]["model.penalty"]) > 0


@pytest.mark.usefixtures("untracked")
def test_export_rejects_run_with_changed_data(work):
    rows = [{k: v for k, v in row.items() if k not in ("t1", "gmd", "lvc")} for row in read_csv(work.table)]
    work.train("model=linear", f"data.table={write_csv('t.csv', rows)}", *LABELS)
    rows[0]["age"] = 77
    write_csv("t.csv", rows)
    assert "data has changed" in work.run_expecting_error("export")


@pytest.mark.usefixtures("untracked")
def test_site_only_signal_is_reported_and_removed_by_site_controls(work):
    work.run("simulate", "out=sim", "subjects=120", "voxel_mm=12", "effect=0", "site_effect=8")
    rows, rng = read_csv("sim/participants.csv"), np.random.default_rng(0)
    for row in rows:
        row["diagnosis"] = "schizophrenia" if rng.random() < {"A": 0.9, "B": 0.5, "C": 0.1}[row["site"]] else "control"
    overrides = ["model=linear", f"data.table={write_csv('sim/participants.csv', rows)}", *LABELS, "data.site=site"]
    output = work.train(*overrides, "cv.folds=5")
    assert work.metrics()["auc"] > 0.75
    assert "may be learning site" in output
    assert "may add nothing" in output
    for site_control in (["harmonize=combat", "cv.folds=5"], ["confounds=site", "cv.folds=5"], ["cv=sites"]):
        work.train(*overrides, *site_control)
        assert work.metrics()["auc"] < 0.68
        assert work.metrics()["intervals"]["auc"][0] < 0.5
    assert set(work.metrics()["sites"]) == {"A", "B", "C"}


@pytest.mark.usefixtures("untracked")
def test_explanations_of_a_linear_model_add_up_to_each_scans_score(work):
    work.train("model=linear", "data.normalize=global", "cv.repeats=1", TWO_SITES)
    work.run("export")
    work.run("predict", f"data.table={work.table}", "data.where=site=C", "explain=true")
    rows = read_csv("predictions.csv")
    paths = [f"predictions_{row['subject']}_gmd.nii.gz" for row in rows]
    scores, sums = np.array([float(row["score"]) for row in rows]), [nib.load(p).get_fdata().sum() for p in paths]
    assert np.ptp(scores - sums) < 0.05 * np.ptp(scores)  # the remainder is the score of the mean map
