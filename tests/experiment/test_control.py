"""Tests for planning, budgeting, stopping and repeating runs, and for reading them back in scripts."""

import json
import re
import shutil
import time
from contextlib import nullcontext

import numpy as np
import pytest
from kit import list_quick_overrides, read_csv, wait_until, write_noise_table
from processes import assert_equal_to_uninterrupted, list_fitting_pids

from sweeps.execution.inline import Inline
from sweeps.execution.local import Local
from sweeps.models import live_progress
from sweeps.store import Store
from sweeps.tracking import Tracker, live_curves


def list_runs(work, *arguments):
    return json.loads(work.run("runs", "format=json", *arguments))


@pytest.mark.usefixtures("untracked")
def test_dry_run_counts_missing_folds_and_records_nothing(work):
    arguments = ["-m", "model=linear", "model.penalty=1,2,1.0", *write_noise_table(work.directory / "t.csv")]
    last_line = work.train(*arguments, "--dry-run").splitlines()[-1]
    assert re.fullmatch(r"2 configurations, 12 folds to train, about \d+ s, \d+ MB", last_line)
    assert not (work.directory / "out").exists()
    assert not (work.store.root / "store").exists()
    work.train(*arguments, "cv.repeats=1")
    assert "2 configurations, 6 folds to train" in work.train(*arguments, "--dry-run")
    assert "early stopping decides" in work.train("model=mlp", "model.epochs=5000", "--dry-run")


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.usefixtures("untracked")
def test_timeout_interrupts_a_long_fold_and_reports_what_finished(workers, work, slow_model_arguments):
    arguments = [*slow_model_arguments, "-m", "model=slow,linear", "model.seconds=600", "features=table"]
    start_time = time.monotonic()
    output = work.train(*arguments, f"timeout_seconds={3 * workers}", f"executor.workers={workers}")
    assert time.monotonic() - start_time < 60
    assert "1 of 2 runs unfinished" in output
    assert {run["settings"]["model"]: run["status"] for run in list_runs(work)} == {
        "linear": "finished",
        "slow": "interrupted",
    }
    assert "interrupted" in (work.directory / "out/0/train.log").read_text()


def test_same_command_continues_after_a_timeout(work, slow_model_arguments):
    assert "unfinished" in work.train(*slow_model_arguments, "timeout_seconds=1")
    assert work.list_chunk_files()
    work.train(*slow_model_arguments)
    assert len(list_fitting_pids(work)) <= 32
    assert_equal_to_uninterrupted(work)


def test_stop_ends_one_run_and_lets_the_other_finish(work, slow_model_arguments):
    process = work.start(*work.build_train_arguments(*slow_model_arguments, "-m", "model.seconds=600,0"))
    wait_until(lambda: list_fitting_pids(work), process)
    runs = {run["status"]: run for run in list_runs(work)}
    assert (runs["running"]["settings"]["model.seconds"], runs["queued"]["settings"]["model.seconds"]) == (600, 0)
    work.run("stop", f"run={runs['running']['run']}")
    work.finish(process)
    assert [run["status"] for run in list_runs(work)] == ["finished", "stopped"]
    assert "not training" in work.run_expecting_error("stop", "run=out/1")


def test_rerun_repeats_a_run_elsewhere_after_its_yaml_is_gone(work, monkeypatch):
    (work.directory / "mine/model").mkdir(parents=True)
    (work.directory / "mine/model/own.yaml").write_text("_target_: sweeps.models.linear.Ridge\npenalty: ${seed}")
    write_noise_table(work.directory / "t.csv", signal=1)
    work.train("--config-dir", "mine", "model=own", "data.table=t.csv", *work.data[1:], "seed=4")
    [parent], _ = work.list_mlflow_runs()
    artifacts = {artifact.path for artifact in work.create_mlflow_client().list_artifacts(parent.info.run_id)}
    assert {"config.yaml", "run.json"} <= artifacts
    shutil.rmtree("mine")
    shutil.copytree(work.store.root, "fresh/mlruns", ignore=shutil.ignore_patterns("store", "*.json"))
    monkeypatch.chdir("fresh")
    assert "has changed" not in work.run("train", "rerun=../out", "hydra.run.dir=a", "executor.workers=1", "name=x")
    assert work.read_predictions("fresh/a") == work.read_predictions()
    write_noise_table(work.directory / "t.csv", signal=2)
    output = work.run("train", "rerun=../out", "seed=9", "cv=holdout", "executor.workers=1", "name=y")
    assert "The data has changed since the original run: the values of table" in output
    [run] = list_runs(work, "name=y")
    assert (run["settings"]["model.penalty"], run["settings"]["cv"]) == (9, "holdout")


@pytest.mark.usefixtures("untracked")
def test_rerun_uses_the_thread_count_of_the_original_run(work, monkeypatch):
    work.train("model=linear", "features=table", "cv.repeats=1")
    [original] = work.store.runs.list_runs()
    executors = []
    monkeypatch.setattr(Local, "start", lambda executor, _: executors.append(executor) or nullcontext(Inline()))
    work.run("train", "rerun=out", "seed=1")
    assert executors == [Local(threads=original.thread_count)]
    assert original.thread_count > 0


def test_runs_are_filtered_by_tag_and_listed_with_typed_settings(work):
    arguments = ["model=forest", "model.n_estimators=5", *write_noise_table(work.directory / "t.csv"), "cv.repeats=1"]
    work.train(*arguments, "name=a", "tags.owner==ana")
    work.train(*arguments, "name=b", "+model.max_depth=3", "tags.owner=007")
    [run] = list_runs(work, "tags.owner=007")
    assert (run["settings"]["model.max_depth"], run["metrics"]["auc"]) == (3, work.metrics()["auc"])
    assert work.create_mlflow_client().get_run(run["run"]).data.tags["owner"] == "007"
    assert list_runs(work, f"run={run['run'][:8]}") == [run]
    (work.directory / "runs.csv").write_text(work.run("runs", "name=a,b", "format=csv"))
    assert {row["tags.owner"]: row["model.max_depth"] for row in read_csv("runs.csv")} == {"'=ana": "", "007": "3"}
    output = work.run("runs", "name=a,b")
    assert all(text in output for text in ("b: forest table max_depth=3", "a: forest table ", "The best of 2"))


@pytest.mark.parametrize("overrides", [["model=linear"], [*list_quick_overrides("forest"), "pool=30"]])
@pytest.mark.usefixtures("untracked")
def test_saved_fold_model_exports_and_reproduces_its_held_out_scores(overrides, work):
    work.train(*overrides)
    assert "save_fold_models=true" in work.run_expecting_error("export", "run=out", "repeat=1", "fold=2")
    work.train(*overrides, "save_fold_models=true")
    work.run("export", "run=out", "repeat=1", "fold=2")
    work.run("predict", f"data.table={work.table}")
    expected = {
        r["subject"]: float(r["score"]) for r in work.read_predictions() if (r["repeat"], r["fold"]) == ("1", "2")
    }
    scores = {row["subject"]: float(row["score"]) for row in read_csv("predictions.csv") if row["in_training"] == "0"}
    assert scores == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("model", ["mlp", "sae", "cnn3d"])
def test_curves_reach_mlflow_while_a_fold_trains(model, work, monkeypatch):
    monkeypatch.setattr(live_progress, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(live_curves, "_MIN_ELAPSED_SECONDS", 0)
    write, snapshots = live_progress.ProgressWriter.write, []

    def write_and_sync(writer, curves, **pace):
        write(writer, curves, **pace)
        if not snapshots and any(len(curve) > 2 for curve in curves.values()):
            Tracker(Store()).sync_all()
            snapshots.extend(work.list_mlflow_runs()[1])

    monkeypatch.setattr(live_progress.ProgressWriter, "write", write_and_sync)
    work.train(*list_quick_overrides(model), "cv=holdout")
    [live_child], [child] = snapshots, work.list_mlflow_runs()[1]
    assert live_child.info.status == "RUNNING"
    assert np.isfinite([value for name, value in live_child.data.metrics.items() if name.endswith("loss")]).any()
    assert (child.info.run_id, child.info.status) == (live_child.info.run_id, "FINISHED")
