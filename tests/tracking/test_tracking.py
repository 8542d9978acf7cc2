"""Tests of the assumptions about MLflow and Optuna, against the real libraries."""

import shutil
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import optuna
import pytest
from kit import CliRunner
from mlflow.entities import ViewType
from mlflow.utils import validation

from sweeps.core.targets import TWO_CLASSES
from sweeps.store.folds import FoldResult, StoredFold
from sweeps.tracking import mlflow_content as content
from sweeps.tracking.mlflow_children import ClientRunWriter
from sweeps.tracking.mlflow_file import SqlRunWriter, open_database
from sweeps.tracking.mlflow_search import search_runs
from sweeps.tracking.uris import format_sqlite_uri, get_artifacts_uri

TABLE = ["model=linear", "features=table"]


@pytest.fixture
def writers(work):
    client = work.create_mlflow_client()
    experiment = client.create_experiment("study", get_artifacts_uri(work.store))
    sql_writer = SqlRunWriter(open_database(work.store), work.store.root / "artifacts")
    return [(writer, client.create_run(experiment, 5000).info) for writer in (sql_writer, ClientRunWriter(client))]


def build_child_runs(parent, count, curves):
    result = FoldResult("k", np.arange(4), np.outer([1.0, -2, 3, 4], [0, 1]), 2.0, curves)
    return [
        content.build_child_run(StoredFold(0, i, "r", "k"), result, np.arange(4) % 2, TWO_CLASSES, parent, None)
        for i in range(count)
    ]


def test_bulk_written_child_runs_match_client_written_runs(work, writers):
    client, snapshots = work.create_mlflow_client(), []
    curves = {"loss (val) é/../": np.array([np.inf, 2, -np.inf, np.nan]), "x" * 300: np.arange(100.0), "": np.ones(1)}
    for writer, parent in writers:
        writer.add_children(parent, build_child_runs(parent, 2, curves))
        assert writers[0][0].list_children(parent) == writers[1][0].list_children(parent)
        active_id, deleted_id = (writer.list_children(parent)[f"0/{fold}/r/k"].run_id for fold in (0, 1))
        writer.set_deleted([deleted_id], True)
        assert [key for key, child in writer.list_children(parent).items() if not child.deleted] == ["0/0/r/k"]
        assert parent.run_id in writer.list_parents_of_deleted()
        assert client.get_run(deleted_id).info.lifecycle_stage == "deleted"
        run = client.get_run(active_id).to_dictionary()
        run["info"]["end_time"] = round((run["info"]["end_time"] - run["info"].pop("start_time")) / 100)
        history = {key: client.get_metric_history(active_id, key) for key in sorted(run["data"]["metrics"])}
        points = {key: sorted((m.step, m.timestamp, str(m.value)) for m in metrics) for key, metrics in history.items()}
        snapshot = [run["info"], *(sorted(part.items()) for part in run["data"].values()), points]
        snapshots.append(repr(snapshot).replace(active_id, "CHILD").replace(parent.run_id, "PARENT"))
    assert snapshots[0] == snapshots[1]
    assert "fold_auc" in snapshots[0]


def test_search_runs_paginates(work, writers):
    writer, parent = writers[0]
    writer.add_children(parent, build_child_runs(parent, 1100, {}))
    assert (
        len(search_runs(work.create_mlflow_client(), [parent.experiment_id], "tags.kind = 'fold'", ViewType.ALL))
        == 1100
    )


def test_long_settings_fit_mlflows_limits(work):
    assert min(validation.MAX_PARAM_VAL_LENGTH, validation.MAX_TAG_VAL_LENGTH) >= content.MAX_VALUE_LENGTH
    codes = ",".join(str(10**9 + code) for code in range(900))
    assert "Tracking is behind" not in work.train(*TABLE, f"data.missing={codes}", f"name={'n' * 200}")
    [parent], _ = work.list_mlflow_runs()
    assert parent.data.params["data.missing"].endswith("…")
    assert codes in work.store.runs.list_runs()[0].command
    assert "name" in work.run_expecting_error(*work.build_train_arguments(*TABLE, "name= "))


def test_study_resumes_in_moved_directory_with_special_characters(work, tmp_path_factory, monkeypatch):
    work.finish(
        work.start(*work.build_train_arguments(*TABLE, "cv.repeats=1"))
    )  # subprocess: artifact paths are cached
    directory = tmp_path_factory.mktemp("moved") / "Müller's 100%25 (a?b) {#1}"
    directory.mkdir()
    shutil.move(work.store.root, directory)
    monkeypatch.chdir(directory)
    moved = CliRunner(directory, work.capsys, work.table)
    assert "Tracking is behind" not in moved.train("-m", *TABLE, "model.penalty=null,1")
    assert not work.store.root.exists()
    assert [path.name for path in directory.parent.iterdir()] == [directory.name]
    moved.assert_recorded_once(2, 12)
    for parent in moved.list_mlflow_runs()[0]:
        artifact_directory = Path(unquote(urlparse(parent.info.artifact_uri).path))
        assert artifact_directory.is_relative_to(directory)
        assert len((artifact_directory / "predictions.csv").read_text().splitlines()) == 121
    assert len(optuna.get_all_study_names(format_sqlite_uri(directory / "mlruns/optuna.db"))) == 1


def test_mlflow_default_experiment_can_be_used_and_removed(work):
    assert "Tracking is behind" not in work.train(*TABLE, "name=Default")
    assert "Tracking is behind" not in work.run("remove", "name=Default", "yes=true")
    assert work.list_mlflow_runs() == ([], [])
    assert "Tracking is behind" not in work.train(*TABLE, "name=Default")
    work.assert_recorded_once(1, 6)
    assert work.list_mlflow_runs()[0][0].info.artifact_uri.startswith(get_artifacts_uri(work.store))
