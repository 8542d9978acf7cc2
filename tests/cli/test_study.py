"""Tests for multi-command workflows: moved data, multiple run groups and omitted keys."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from kit import LABELS, read_csv, write_csv, write_noise_table

from sweeps.api import Bundle, InputError, cross_validate
from sweeps.results.predictions import summarise_with_selection_correction
from sweeps.stats.metrics import METRICS
from sweeps.stats.predictions import Predictions


@pytest.mark.usefixtures("untracked")
def test_export_accepts_moved_data_and_verifies_its_content(work):
    work.train("model=linear", *write_noise_table(work.directory / "t.csv", signal=1))
    shutil.move("t.csv", "moved.csv")
    assert "add data=FILE.yaml" in work.run_expecting_error("export")
    write_noise_table(work.directory / "other.csv", seed=1)
    assert "data has changed" in work.run_expecting_error("export", "data.table=other.csv")
    work.run("check", "data.table=moved.csv", *LABELS, "save=study.yaml")
    assert "80 subjects" in work.run("export", "data=study.yaml")
    assert "in place of the bundle" in work.run("export", "data.table=moved.csv")


@pytest.mark.usefixtures("untracked")
def test_report_and_export_prefer_real_data_and_list_skipped_groups(work):
    data = [*write_noise_table(work.directory / "t.csv", signal=1), "name=study"]
    work.train("-m", "model=linear,svm", *data)
    assert "seed 1" in work.train("model=linear", "seed=1", *data)
    assert "another cohort" in work.train("model=linear", "features=table", "name=study")
    output = work.run("export")
    assert "seed=1" in output
    assert not json.loads((work.directory / "bundle/bundle.json").read_text())["about"]["simulated"]
    [suggested] = [line.split()[-1] for line in output.splitlines() if "2 runs (seed 0)" in line]
    assert "The best of 2" in work.run("report", suggested)
    assert "The best of 2" in work.run("report", "compare=svm,linear")


def test_runs_that_differ_only_in_a_step_have_different_names_in_mlflow(work):
    work.train("-m", "model=linear", "pool=30", "confounds=[],[age]", "cv.repeats=1")
    names = {run.info.run_name for run in work.list_mlflow_runs()[0]}
    assert {name.partition(" | ")[2] for name in names} == {
        "linear gmd pool=30 (simulated)",
        "linear gmd pool=30 confounds=age (simulated)",
    }


def test_selection_correction_never_increases_auc():
    labels, rng = np.arange(60) % 2, np.random.default_rng(0)

    def simulate_predictions(*signals):
        scores = rng.normal(size=(len(signals), 60)) + np.outer(signals, labels - 0.5)
        return Predictions(scores, np.tile(np.arange(60) % 3, (len(signals), 1)), labels, np.arange(60))

    best_in_first_repeat = simulate_predictions(3, 1, 1)
    estimate = summarise_with_selection_correction(
        [best_in_first_repeat, simulate_predictions(0)], best_in_first_repeat, METRICS["auc"]
    )
    assert (
        estimate["best_seen"]["auc"] - 0.01
        < estimate["auc"]
        <= estimate["best_seen"]["auc"]
        < best_in_first_repeat.take_repeats(1).compute_mean_metrics()["auc"]
    )


def test_dataframe_input_matches_file_input_and_can_be_exported(work):
    frame = pd.read_csv(work.table, keep_default_na=False, na_values=["n/a"]).set_index("participant_id")
    frame = frame.drop(columns=["t1", "lvc"]).assign(gmd=[work.table.parent / path for path in frame["gmd"]])
    overrides = {
        "model": "linear",
        "features": "gmd+table",
        "cv": {"folds": 3, "repeats": 1},
        "executor": {"workers": 1},
    }
    labels = {"label": "diagnosis", "positive": "schizophrenia"}
    expected, actual = (cross_validate(data={"table": table, **labels}, **overrides) for table in (work.table, frame))
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions)
    joined = cross_validate(
        data={"table": [frame.iloc[:, :4], frame.iloc[:, 4:]], **labels}, name="joined", **overrides
    )
    pd.testing.assert_frame_equal(joined.predictions, expected.predictions)
    work.run("export", "name=dataframe")
    bundle = Bundle.load("bundle")
    assert bundle.predict(frame.iloc[3])["score"][0] == pytest.approx(bundle.predict(frame)["score"][3])
    with pytest.raises(InputError, match="table"):
        bundle.predict(3.5)


@pytest.mark.usefixtures("untracked")
def test_predict_does_not_require_constant_column(work):
    overrides = write_noise_table(work.directory / "t.csv", signal=1)
    write_csv("new.csv", rows := read_csv("t.csv"))
    write_csv("t.csv", [{**row, "study": "ours"} for row in rows])
    assert "constant: study" in work.train("model=linear", *overrides)
    work.run("export")
    assert "80 subjects" in work.run("predict", "data.table=new.csv")


def test_positional_file_name_error_suggests_key(cold):
    assert "data=study.yaml?" in cold.run_expecting_error("train", "study.yaml")
    assert "data.table=t.xlsx?" in cold.run_expecting_error("check", "t.xlsx")
    assert "no spaces" in cold.run_expecting_error("check", "data.table=a.csv,", "b.csv")
