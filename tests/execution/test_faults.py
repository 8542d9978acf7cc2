"""Fault injection with real processes: completed folds are neither lost nor recorded twice."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from kit import find_free_port, list_quick_overrides, wait_until
from processes import SLOW_MODEL, assert_equal_to_uninterrupted, list_fitting_pids, run_process

from sweeps.execution import POLL_SECONDS, TaskCancelledError
from sweeps.execution.inline import Inline


def has_exited(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_interrupted_autoencoder_sweep_resumes_with_same_predictions(work):
    overrides = work.build_train_arguments(
        *list_quick_overrides("sae"), "pool=30", "cv.folds=10", "cv.repeats=4", "model.pretrain_epochs=60"
    )
    process = work.start(*overrides)
    wait_until(work.list_chunk_files, process)
    os.killpg(process.pid, signal.SIGINT)
    work.finish(process, 130)
    assert 0 < len(chunk_mtimes := {path: path.stat().st_mtime_ns for path in work.list_chunk_files()}) < 4
    assert [run.info.status for run in work.list_mlflow_runs()[0]] == ["KILLED"]
    work.run(*overrides)
    assert chunk_mtimes == {path: path.stat().st_mtime_ns for path in chunk_mtimes}
    work.assert_recorded_once(1, 40)
    resumed = work.read_predictions()
    shutil.rmtree(work.store.root / "store/folds")
    work.run(*overrides)
    assert work.read_predictions() == resumed


INTERRUPTED_FINALISER = """
import signal
class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
Interrupted()
"""


def test_interrupt_during_a_finaliser_stops_the_command(work, slow_model_arguments):
    (work.directory / "mine/slow.py").write_text(SLOW_MODEL + INTERRUPTED_FINALISER)
    assert "Stopped" in work.finish(work.start(*work.build_train_arguments(*slow_model_arguments)), 130)


def test_cancellation_during_a_finaliser_interrupts_an_inline_task():
    class SlowFinaliser:
        def __del__(self):
            time.sleep(2 * POLL_SECONDS)

    def run_task():
        SlowFinaliser()
        time.sleep(10)

    assert isinstance(Inline().submit(run_task, False, lambda: True).exception(), TaskCancelledError)


def test_sweep_completes_after_driver_is_killed_at_random_times(cold, slow_model_arguments):
    overrides = cold.build_train_arguments(*slow_model_arguments, "executor.workers=2", "model.seconds=0.4")
    for seconds in np.random.default_rng(0).uniform(0.8, 4.5, 3):
        process = cold.start(*overrides)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        process.kill()
        assert "Traceback" not in process.communicate()[0]  # also waits for the workers to exit
    assert all(map(has_exited, list_fitting_pids(cold)))
    cold.finish(cold.start(*overrides))
    assert_equal_to_uninterrupted(cold)


def test_next_command_marks_interrupted_run_as_killed(work, slow_model_arguments):
    process = work.start(*work.build_train_arguments(*slow_model_arguments, "model.seconds=2"))
    wait_until(lambda: work.list_mlflow_runs()[1], process)
    process.kill()
    process.communicate()
    assert "interrupted" in work.run("runs", "name=t")
    parents, children = work.list_mlflow_runs()
    assert [run.info.status for run in parents] == ["KILLED"]
    assert {run.info.status for run in children} == {"FINISHED"}


def test_a_worker_killed_mid_fold_is_replaced(work, slow_model_arguments):
    process = work.start(*work.build_train_arguments(*slow_model_arguments, "executor.workers=2"))
    wait_until(lambda: len(list_fitting_pids(work)) > 4, process)
    os.kill(list_fitting_pids(work)[-1], signal.SIGKILL)
    assert "A worker died" in work.finish(process)
    assert len(set(list_fitting_pids(work))) == 3
    assert_equal_to_uninterrupted(work)


def test_concurrent_identical_commands_share_folds_and_runs(cold, slow_model_arguments):
    for process in [cold.start(*cold.build_train_arguments(*slow_model_arguments)) for _ in range(2)]:
        cold.finish(process)
    assert len(list_fitting_pids(cold)) == 30
    assert_equal_to_uninterrupted(cold)


def test_full_disk_exits_with_error_and_preserves_completed_folds(work, slow_model_arguments):
    process = work.start(*work.build_train_arguments(*slow_model_arguments))
    wait_until(lambda: len(work.list_chunk_files()) > 2, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (500, 500))  # later writes fail after 500 bytes
    assert "disk is full" in work.finish(process, 1)
    assert "damaged" not in work.train(*slow_model_arguments)
    assert len(list_fitting_pids(work)) <= 32
    assert_equal_to_uninterrupted(work)


def test_truncated_files_are_recomputed_with_a_notice(work):
    work.train("model=linear", "pool=30")
    before = work.read_predictions()
    for path in [*work.list_chunk_files(), *(entry for entry in work.store.cache.rglob("*") if entry.is_file())]:
        os.truncate(path, path.stat().st_size // 2)
    output = work.train("model=linear", "pool=30")
    assert ".npz is damaged" in output
    assert "cache" in output
    assert work.read_predictions() == before
    work.assert_recorded_once(1, 6)


def test_deleted_databases_are_rebuilt_from_the_store(work):
    work.train("-m", "model=linear", "features=table,gmd")
    for name in ("mlflow.db", "optuna.db"):
        (work.store.root / name).unlink()
    work.finish(work.start("runs"))
    shutil.copy(work.store.root / "mlflow.db", "rebuilt.db")  # this process still has the old file open
    work.assert_recorded_once(2, 12, "sqlite:///rebuilt.db")
    assert (work.store.root / "optuna.db").exists()


def test_a_killed_search_resumes_to_the_same_trials(work, slow_model_arguments):
    overrides = work.build_train_arguments(
        *slow_model_arguments, "cv.repeats=2", "search=tpe", "search.trials=6", "model.seconds=interval(0.05,0.1)"
    )
    process = work.start(*overrides)
    wait_until(lambda: len(work.list_chunk_files()) > 9, process)
    process.kill()
    process.communicate()
    work.run(*overrides)
    work.assert_recorded_once(7, 24)
    assert len(list_fitting_pids(work)) <= 24 + 3 + 2  # trials + best trial's maps + one lost chunk


@pytest.fixture
def postgres():
    if not (initdb := shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)):
        pytest.skip("PostgreSQL is not installed")
    bin_directory = Path(initdb).resolve().parent
    user, port = {"user": "postgres"} if os.geteuid() == 0 else {}, str(find_free_port())
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, "postgres")
        subprocess.run(
            [f"{bin_directory}/initdb", "-A", "trust", "-U", "tester", "-N", directory],
            check=True,
            capture_output=True,
            cwd="/",
            **user,
        )
        with run_process(
            f"{bin_directory}/postgres",
            "-D",
            directory,
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",
            directory,
            "-F",
            cwd="/",
            **user,
        ) as server:
            ready_command = [f"{bin_directory}/pg_isready", "-q", "-h", "127.0.0.1", "-p", port]
            wait_until(lambda: not subprocess.run(ready_command, check=False).returncode)
            yield f"postgresql+psycopg2://tester@127.0.0.1:{port}/postgres"
            server.send_signal(signal.SIGQUIT)
            server.wait()


def test_training_continues_during_mlflow_outage_and_syncs_afterwards(cold, slow_model_arguments, postgres):
    port = str(find_free_port())
    uri = f"http://127.0.0.1:{port}"
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--backend-store-uri",
        postgres,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    command += ["--workers", "1", "--gunicorn-opts", "--threads 2"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}

    def is_server_healthy():
        with suppress(OSError), urllib.request.urlopen(f"{uri}/health", timeout=60):
            return True
        return False

    process = cold.start(*cold.build_train_arguments(*slow_model_arguments, "model.seconds=0"), MLFLOW_TRACKING_URI=uri)
    assert "Tracking is behind" in cold.finish(process)
    with run_process(*command, env=environment):
        wait_until(is_server_healthy)
        process = cold.start("runs", MLFLOW_TRACKING_URI=uri)
        wait_until(lambda: cold.list_mlflow_runs(uri)[1], process)
        process.kill()
        process.communicate()
        cold.finish(cold.start("runs", MLFLOW_TRACKING_URI=uri))
        assert not (cold.store.root / "mlflow.db").exists()
        assert_equal_to_uninterrupted(cold, uri)
