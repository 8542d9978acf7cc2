"""Tests for the Python API."""

import json
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
from kit import ROOT
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from sweeps import api
from sweeps.api.keywords import build_grid
from sweeps.execution.gpus import find_gpus
from sweeps.models import Pipeline

pytestmark = pytest.mark.usefixtures("untracked")

SMALL = {"cv": {"repeats": 1, "folds": 3}, "executor": {"workers": 1}}


@pytest.fixture
def data():
    labels = np.arange(60) % 2
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)) + 0.6 * labels[:, None]).add_prefix("m")
    return {"table": frame.assign(dx=np.where(labels, "sz", "hc")), "label": "dx", "positive": "sz"}


def test_lists_sweep_and_the_terminal_sees_the_same_runs(work, data):
    estimator = make_pipeline(SelectKBest(f_classif, k=2), LogisticRegression(max_iter=50))
    runs = api.train_models(data=data, model=["linear", estimator], confounds=[[], ["m0"]], name="x", **SMALL)
    listed = json.loads(work.run("runs", "name=x", "format=json"))
    assert runs.leaderboard["run"].tolist() == [entry["run"] for entry in listed]
    assert sorted(runs.leaderboard["model"]) == ["Pipeline"] * 2 + ["linear"] * 2
    assert runs.leaderboard["auc"].is_monotonic_decreasing
    assert runs.corrected_metrics["auc"] < runs.best_run.metrics["auc"]
    assert runs.best_run.folds["device"].tolist() == ["cpu"] * 3
    pd.testing.assert_frame_equal(api.load_runs("x").best_run.predictions, runs.best_run.predictions)
    worst = next(run for run in runs[::-1] if run.settings["model"] == "Pipeline")
    api.train_models(rerun=worst, name="y", executor={"workers": 1})
    pd.testing.assert_frame_equal(api.load_runs("y").best_run.predictions, worst.predictions)


def test_list_is_one_value_for_an_argument_that_takes_a_list():
    overrides = {"model": "sfcn", "model.module.channels": [4, 8], "model.optimizer.betas": [0.8, 0.9]}
    grid = build_grid(overrides | {"model.module.dropout": [0.1, 0.2]}, None, lists_sweep=True)
    assert [len(values) for values in grid.values()] == [1, 1, 1, 2]


def test_mistakes_are_exceptions(work, data):
    with pytest.raises(api.InputError, match="not one of them"):
        api.check_data(data | {"positive": "zs"})
    with pytest.raises(api.InputError, match="cannot be stored"):
        api.train_models(data=data, model=make_pipeline(SelectKBest(lambda x, y: x), LogisticRegression()))
    with pytest.raises(api.InputError, match="no runs"):
        api.load_runs("x")
    assert api.check_data(data).columns.set_index("column").loc["m1", "role"] == "feature"


@pytest.mark.skipif(bool(find_gpus()), reason="there is a GPU")
def test_missing_device_is_refused(work, data):
    with pytest.raises(api.InputError, match="no NVIDIA GPU"):
        api.train_models(data=data, model="mlp", device="cuda", **SMALL)


def test_folds_that_exceed_gpu_memory_are_fitted_in_halves(work, data, monkeypatch, tmp_path_factory):
    options = {"data": data, "model": "linear", "permutations": 5, **SMALL}
    expected_run = api.train_models(**options).best_run
    expected_predictions = expected_run.predictions
    fit, limit = Pipeline.fit, 1

    def fit_within_limit(pipeline, sets):
        if len(sets) > limit:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        return fit(pipeline, sets)

    monkeypatch.setattr(Pipeline, "fit", fit_within_limit)
    with chdir(tmp_path_factory.mktemp("empty_store")):
        run = api.train_models(**options).best_run
        assert len(run.predictions) == 60
        pd.testing.assert_frame_equal(run.predictions, expected_predictions)
        assert run.metrics["permutation_test"] == pytest.approx(expected_run.metrics["permutation_test"])
    limit = 0
    with pytest.raises(MemoryError, match="device=cpu"):
        api.train_models(data=data, model="svm", **SMALL)


def test_example_notebook_runs_in_a_jupyter_kernel(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output["data"] for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert any("image/svg+xml" in output for output in outputs)
    assert "probability" in outputs[-1]["text/plain"]
    assert (tmp_path / "paper/index.html").exists()
