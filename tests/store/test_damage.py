"""Tests of a store that is damaged, read-only, busy, or being emptied."""

import os
import re
import shutil
from contextlib import suppress

import optuna
import pytest

from sweeps.store.runs import RunStore
from sweeps.tracking import Tracker
from sweeps.tracking.uris import format_sqlite_uri

GRID = ["-m", "model=linear", "features=gmd+table", "pool=20", "model.penalty=1,100", "permutations=3", "name=w"]
PATTERNS = [
    *("mlflow.db", "optuna.db", "store/*.json", "store/runs/*/*.json", "store/cohorts/*", "store/differences/*"),
    *("store/folds/*/*.npz", "store/folds/*/*.relevance", "store/permutations/*/*", "store/removed/*"),
    *("store/references/*", "cache/**/*"),
]


def test_every_kind_of_truncated_file_is_named_or_harmless_and_training_repairs_it(work):
    work.train(*GRID[:4], "model.penalty=1,100,5", *GRID[5:])
    work.run("remove", "run=out/2", "yes=true")
    work.run("export")
    expected = work.read_predictions("out/0"), re.search("The best of 2.*", work.train(*GRID))[0]
    covered = {path for pattern in PATTERNS for path in work.store.root.glob(pattern)}
    all_files = {path for path in work.store.root.rglob("*") if path.is_file() and path.stat().st_size}
    assert {path.relative_to(work.store.root).parts[0] for path in all_files - covered} == {"artifacts"}
    for pattern in PATTERNS:
        paths = [path for path in work.store.root.glob(pattern) if path.is_file()]
        assert paths, pattern
        for path in paths:
            os.truncate(path, path.stat().st_size // 2)
        reports = [["report"]] if "cohorts" in pattern or "differences" in pattern else []  # others have own tests
        for command in [["runs", "name=w"], ["export"], *reports]:
            try:
                work.run(*command)
            except SystemExit as error:
                assert "sweeps train" in error.code, pattern  # noqa: PT017
        output = work.train(*GRID)
        assert "Tracking is behind" not in output, pattern
        assert (work.read_predictions("out/0"), re.search("The best of 2.*", output)[0]) == expected, pattern
        work.assert_recorded_once(2, 12)
        assert (
            len(optuna.load_study(study_name=None, storage=format_sqlite_uri(work.store.root / "optuna.db")).trials)
            == 2
        )


def test_read_only_store_is_listed_reported_and_exported_without_any_write(work, monkeypatch):
    work.train("model=linear", "pool=20")
    work.store.runs.update(work.store.runs.list_runs()[0], statistics_revision=1)
    shutil.rmtree(work.store.cache)
    access, root = os.access, work.store.root
    monkeypatch.setattr(os, "access", lambda path, mode: path != root and access(path, mode))

    def refuse_in_store(function):
        def call(path, *arguments, **keywords):
            if str(path).startswith(str(root)) and not os.path.exists(path):  # noqa: PTH110
                raise PermissionError(13, "Permission denied", str(path))
            return function(path, *arguments, **keywords)

        return call

    for name in ("os.mkdir", "os.open", "io.open"):
        monkeypatch.setattr(name, refuse_in_store(getattr(__import__(name[:2]), name[3:])))
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    assert "linear" in work.run("runs", "name=participants")
    assert "index.html" in work.run("report")
    assert "fitted on 60" in work.run("export")
    assert "read-only" in work.run_expecting_error(*work.build_train_arguments("model=linear", out="other"))
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


def test_remove_refuses_while_its_experiment_trains(work):
    work.train("model=linear", "features=table")
    with work.store.runs.acquire_ownership() as owner:
        work.store.runs.update(work.store.runs.list_runs()[0], owner=owner)
        assert "nothing was removed" in work.run_expecting_error("remove", "name=participants", "yes=true")
    work.assert_recorded_once(1, 6)


@pytest.mark.parametrize(("owner", "method"), [(RunStore, "_delete_records"), (Tracker, "_pull_edits")])
def test_interrupted_remove_is_completed_and_clean_leaves_no_subject_id(owner, method, work, monkeypatch):
    work.train(*GRID)
    work.run("export")
    work.run("runs")
    with monkeypatch.context() as patch, suppress(SystemExit):
        patch.setattr(owner, method, lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        work.run("remove", "name=w", "yes=true")
    assert len(work.list_mlflow_runs()[0]) == 2
    size = (work.store.root / "mlflow.db").stat().st_size
    work.run("clean", "yes=true")
    assert work.list_mlflow_runs() == ([], [])
    assert (work.store.root / "mlflow.db").stat().st_size < size
    files = [path for path in work.store.root.rglob("*") if path.is_file()]
    assert not [path for path in files if path.suffix in (".npz", ".csv") or b"sub-simulated" in path.read_bytes()]
    assert "after other results" in work.train("model=linear", "pool=20", "analysis_role=primary", out="again")


def test_clean_keeps_the_folds_that_another_run_shares(work):
    for name in ("a", "b"):
        work.train("model=linear", "features=table", f"name={name}")
    work.run("remove", "name=a", "yes=true")
    work.run("clean", "yes=true")
    assert "not trained again" in work.train("model=linear", "features=table", "name=b")
