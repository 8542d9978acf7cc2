"""Real Dask and Slurm clusters, on loopback."""

import os
import platform
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from kit import find_free_port, wait_until
from processes import SLOW_MODEL, assert_equal_to_uninterrupted, list_fitting_pids, run_process

from sweeps.core.errors import WorkerRefusedError
from sweeps.evaluation.chunks import check_worker
from sweeps.execution import ResourceRequirements, is_never_cancelled
from sweeps.execution.cluster import Dask, Slurm
from sweeps.models import Pipeline
from sweeps.models.linear import Ridge
from sweeps.store.keys import compute_code_key


@contextmanager
def start_dask_cluster(workers, **options):
    address = f"tcp://127.0.0.1:{find_free_port()}"
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        stack.enter_context(
            run_process(
                sys.executable,
                "-m",
                "distributed.cli.dask_scheduler",
                "--port",
                address.split(":")[2],
                *loopback_options,
            )
        )
        for _ in range(workers):
            stack.enter_context(
                run_process(
                    sys.executable,
                    "-m",
                    "distributed.cli.dask_worker",
                    address,
                    "--nthreads",
                    "1",
                    *loopback_options,
                    cwd="/",
                    **options,
                )
            )
        yield ["executor=dask", f"executor.address={address}"]


def test_local_sweep_resumes_on_dask_despite_killed_worker(work, slow_model_arguments):
    work.train(*slow_model_arguments, "model.seconds=0.2", "cv.repeats=2")
    with start_dask_cluster(2) as cluster:
        process = work.start(*work.build_train_arguments(*slow_model_arguments, "model.seconds=0.2", *cluster))
        wait_until(lambda: len(set(list_fitting_pids(work))) == 3, process)
        os.kill(list_fitting_pids(work)[-1], signal.SIGKILL)
        work.finish(process)
        assert len(list_fitting_pids(work)) <= 34
        (work.directory / "mine/slow.py").write_text(
            SLOW_MODEL + "EDITED = True  # while the workers have the old code\n"
        )
        assert "code differs" in work.finish(
            work.start(*work.build_train_arguments(*slow_model_arguments, *cluster, "name=edited", out="edited")), 1
        )
    work.run("remove", "name=edited", "yes=true")
    assert_equal_to_uninterrupted(work)


FATAL_RESULT = """
import os, signal, time
class FatalResult:
    def __reduce__(self):
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
while marker.exists():
    time.sleep(0.05)
result = "recomputed" if marker.with_suffix(".done").exists() else FatalResult()
"""


def test_result_lost_with_its_worker_is_recomputed_without_blocking_others(tmp_path):
    marker = tmp_path / "killed"
    task = partial(eval, "exec(code) or result", {"code": FATAL_RESULT, "marker": marker})
    with (
        start_dask_cluster(2) as (_, override),
        Dask(address=override.split("=")[1]).start(ResourceRequirements(2)) as workers,
    ):
        lost_future = workers.submit(task, False, is_never_cancelled)
        wait_until(marker.exists)
        assert workers.submit(partial(abs, -1), False, is_never_cancelled).result(timeout=30) == 1
        marker.rename(marker.with_suffix(".done"))
        assert lost_future.result(timeout=30) == "recomputed"


def test_worker_without_cache_access_raises_error(cohort):
    dataset, pipeline = cohort.create_dataset(["gmd"], 0), Pipeline((), Ridge())
    source = dataset.subjects.features["gmd"]
    moved = dataset.subjects.with_features({"gmd": replace(source, files=(source.cache / "elsewhere",))})
    with pytest.raises(WorkerRefusedError, match="cannot see the image cache"):
        check_worker(pipeline, replace(dataset, subjects=moved), compute_code_key(pipeline))


def test_slurm_job_script_contains_settings(cold):
    slurm = Slurm(queue="gpu", gpus=1, threads=4, memory="16GiB", walltime="2:00:00", host="127.0.0.1")
    with slurm.create_cluster(ResourceRequirements(10)) as cluster:
        script = cluster.job_script()
    for expected_text in [
        "-p gpu",
        "--gres=gpu:1",
        "--cpus-per-task=4",
        "--mem=16G",
        "-t 2:00:00",
        "--nthreads 1",
        "tls://127.0.0.1",
    ]:
        assert expected_text in script


@pytest.mark.parametrize("method_name", ["send", "recv_into"])
def test_dead_peer_leaves_other_tls_connections_readable(cold, method_name):
    with Slurm(host="127.0.0.1").create_cluster(ResourceRequirements(1)) as cluster:
        server_context = cluster.security.get_listen_args("scheduler")["ssl_context"]
        client_context = cluster.security.get_connection_args("scheduler")["ssl_context"]

    def create_connection():
        sockets = socket.socketpair()
        server_future = pool.submit(server_context.wrap_socket, sockets[0], server_side=True)
        client_socket = stack.enter_context(client_context.wrap_socket(sockets[1]))
        return stack.enter_context(server_future.result()), client_socket

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        for idle_socket in create_connection():
            idle_socket.setblocking(False)
            broken_socket, peer_socket = create_connection()
            peer_socket.shutdown(socket.SHUT_RDWR)
            with suppress(OSError):
                getattr(broken_socket, method_name)(bytearray(1))
            with pytest.raises(ssl.SSLWantReadError):
                idle_socket.recv(1)


SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/node.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=short Nodes={host} Default=YES State=UP
"""


@pytest.fixture
def slurm(monkeypatch):
    """Start a single-node Slurm cluster on loopback and yield a function that runs a command and returns stdout."""
    if not (shutil.which("slurmctld") and shutil.which("slurmd")) or os.geteuid():
        pytest.skip("Slurm's daemons are not installed, or this is not root")

    def run_command(*command):
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "slurm.conf")
        config.write_text(
            SLURM_CONFIG.format(host="localhost", ports=(find_free_port(), find_free_port()), directory=directory)
        )
        Path(directory, "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        monkeypatch.setenv("SLURM_CONF", str(config))
        with run_process("slurmctld", "-D"), run_process("slurmd", "-D", "-N", "localhost"):
            wait_until(lambda: "idle" in run_command("sinfo"), timeout=40)
            yield run_command
            run_command("scancel", "--me")


SLURM = ["executor=slurm", "executor.host=127.0.0.1"]


@pytest.mark.parametrize("cold", ["my study (50%)"], indirect=True)
def test_slurm_jobs_are_replaced_when_cancelled_and_exit_with_sweep(work, slow_model_arguments, slurm):
    overrides = work.build_train_arguments(*slow_model_arguments, *SLURM, "executor.workers=2", "model.seconds=0.2")
    process = work.start(*overrides)
    wait_until(lambda: list_fitting_pids(work), process)
    slurm("scancel", "--name=sweeps")  # simulates reaching the wall time
    pids = set(list_fitting_pids(work))
    wait_until(lambda: set(list_fitting_pids(work)) - pids, process)
    process.send_signal(signal.SIGINT)
    assert "Stopped" in work.finish(process, 130)
    wait_until(lambda: not slurm("squeue", "--noheader"), timeout=60)
    work.train(*slow_model_arguments, "model.seconds=0.2")
    assert_equal_to_uninterrupted(work)


def test_slurm_reports_a_refused_job_and_jobs_that_die_before_connecting(work, slurm, monkeypatch):
    overrides = work.build_train_arguments("model=linear", "features=table", *SLURM, "executor.workers=1")
    assert "Slurm refused the job" in work.run_expecting_error(*overrides, "executor.queue=none")
    monkeypatch.setattr("sweeps.execution.cluster.shlex.quote", lambda path: "/missing/python")
    monkeypatch.setattr("sweeps.execution.slurm_jobs._MAX_FAILED_ROUNDS", 2)
    message = work.run_expecting_error(*overrides)
    assert "2 Slurm jobs ended without connecting" in message
    assert "/missing/python" in message


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is not glibc's")
def test_task_reuses_freed_memory_under_nanny_malloc_threshold():
    script = """
import functools, pickle, resource
from sweeps.execution.cluster import _run_task
def count_page_faults(call):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    call()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
allocate = functools.partial(exec, "for _ in range(200): b'x' * 2**20")
print(count_page_faults(allocate), count_page_faults(lambda: _run_task(pickle.dumps(allocate), [])))
"""
    environment = {**os.environ, "MALLOC_TRIM_THRESHOLD_": "65536"}
    baseline_faults, task_faults = map(
        int, subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    )
    assert task_faults < baseline_faults / 10
