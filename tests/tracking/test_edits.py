"""Tests that what users do in MLflow and the Optuna dashboard is kept, and reaches the terminal and the report."""

import json
import sqlite3
from contextlib import closing

import optuna
import optuna_dashboard
import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

from sweeps.tracking.uris import format_sqlite_uri

TABLE = ["model=linear", "features=table", "name=w"]
GRID = ["-m", *TABLE, "model.penalty=0.1,10,1000"]


def find_parent(work, penalty):
    return next(run for run in work.list_mlflow_runs()[0] if float(run.data.params["model.penalty"]) == penalty)


def test_deleted_run_is_hidden_still_counts_and_returns_with_its_folds(work):
    before, client = work.train(*GRID), work.create_mlflow_client()
    run_id = find_parent(work, 0.1).info.run_id
    assert run_id[:8] in before
    client.delete_run(run_id)
    listing = work.run("runs", "name=w")
    assert run_id[:8] not in listing
    assert "The best of 3" in listing
    assert "Deleted in MLflow" in work.run_expecting_error("export", f"run={run_id}")
    work.assert_recorded_once(2, 12)
    client.restore_run(run_id)
    assert run_id[:8] in work.run("runs", "name=w")
    work.assert_recorded_once(3, 18)

    client.delete_experiment(client.get_experiment_by_name("w").experiment_id)
    work.train(*TABLE, "model.penalty=0.1")
    assert [run["run"] for run in json.loads(work.run("runs", "format=json"))] == [run_id]
    work.assert_recorded_once(1, 6)


def edit_run(work):
    client, run_id = work.create_mlflow_client(), find_parent(work, 10).info.run_id
    client.update_run(run_id, name="my favourite")
    client.set_tag(run_id, "mlflow.note.content", "<b>check</b> with Ana")
    client.set_tag(run_id, "owner", "ana")
    client.delete_tag(run_id, "draft")


def assert_edits_kept(work):
    listing = work.run("runs", "tags.owner=ana")
    assert "my favourite" in listing
    assert "<b>check</b> with Ana" in listing
    tags = find_parent(work, 10).data.tags
    expected = {"mlflow.runName": "my favourite", "mlflow.note.content": "<b>check</b> with Ana", "owner": "ana"}
    assert {key: tags.get(key) for key in [*expected, "draft"]} == expected | {"draft": None}


def test_names_notes_and_tags_survive_more_training_and_reach_the_report(work):
    work.train(*GRID, "tags.draft=yes")
    edit_run(work)
    client, storage = work.create_mlflow_client(), format_sqlite_uri(work.store.root / "optuna.db")
    client.rename_experiment(client.get_experiment_by_name("w").experiment_id, "renamed")
    study = optuna.load_study(study_name=None, storage=storage)
    optuna_dashboard.save_note(study, "about the grid")
    optuna_dashboard.save_note(optuna.Trial(study, study.trials[2]._trial_id), "about a trial")

    work.train("-m", *TABLE, "model.penalty=10,5", "cv.repeats=3")
    work.train(*TABLE[:2], "name=renamed", "model.penalty=7", out="other")
    assert len({run.info.experiment_id for run in work.list_mlflow_runs()[0]}) == 1
    assert_edits_kept(work)
    updated = optuna.load_study(study_name=None, storage=storage)
    assert (updated._study_id, len(updated.trials)) == (study._study_id, 5)
    notes = [optuna_dashboard.get_note(optuna.Trial(updated, trial._trial_id)) for trial in updated.trials]
    assert (optuna_dashboard.get_note(updated), notes) == ("about the grid", ["", "", "about a trial", "", ""])
    assert "The best of 5" in work.run("runs", "name=renamed")
    work.run("report")
    page = (work.directory / "report/index.html").read_text()
    assert all(text in page for text in ("my favourite", "&lt;b&gt;check", "about the grid", "about a trial"))


@pytest.mark.parametrize("outcome", ["upgraded", "rebuilt"])
def test_database_of_another_schema_is_backed_up_and_keeps_edits(outcome, work):
    work.train(*GRID, "tags.draft=yes")
    edit_run(work)
    path = work.store.root / "mlflow.db"
    if outcome == "upgraded":
        command.downgrade(_get_alembic_config(format_sqlite_uri(path)), "-1")
    else:
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("UPDATE alembic_version SET version_num = 'from the future'")
    assert f"is {outcome}" in work.run("runs")
    assert len(list(work.store.root.glob("mlflow.db.*.backup"))) == 1
    assert_edits_kept(work)
    work.assert_recorded_once(3, 18)


def test_stacks_are_logged_as_text_and_numbers_and_names_start_with_what_differs(work):
    work.train("-m", "model=mlp", "features=table", "model.layers=20-10,8", "model.epochs=2", "cv.repeats=1")
    parents, children = work.list_mlflow_runs()
    run = next(run for run in parents if run.data.params["model.layers"] == "[20, 10]")
    assert [run.data.metrics[name] for name in ("depth", "first_width", "last_width")] == [2, 20, 10]
    assert run.data.metrics["parameter_count"] > 200
    assert run.info.run_name.startswith(f"{run.data.metrics['auc']:.3f} 20-10 |")
    own_children = [child for child in children if child.data.tags["mlflow.parentRunId"] == run.info.run_id]
    assert [child.data.params["fold"] for child in own_children] == ["0", "1", "2"]
