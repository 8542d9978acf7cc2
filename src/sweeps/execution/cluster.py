"""Workers on a Dask cluster, which is either running already or started as Slurm jobs. Dask schedules and retries."""

import ctypes
import logging
import pickle
import platform
import shlex
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakSet

from pydantic import Field

from sweeps.core.errors import InputError, WorkerRefusedError
from sweeps.core.process import silence_loggers
from sweeps.core.settings import Count, Many, settings
from sweeps.core.threads import THREAD_VARIABLES
from sweeps.execution import ResourceRequirements, WorkerDiedError, Workers
from sweeps.execution.slurm_jobs import create_slurm_cluster, keep_jobs_running

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@settings
class Dask:
    address: str | None = None
    workers: Count | None = None

    def __post_init__(self) -> None:
        _require_module("distributed")
        if not self.address:
            raise ValueError("executor=dask needs its scheduler's address, e.g. executor.address=tcp://HOST:8786")

    @contextmanager
    def start(self, requirements: ResourceRequirements) -> Iterator[Workers]:
        with _connect_client(self.address) as client:
            if not client.nthreads():
                log.warning("The cluster has no workers yet. Training starts when one joins.")
            yield _Cluster(client, self.workers)


@settings
class Slurm:
    """Each job is one worker."""

    workers: Count = 8
    threads: Count = 1
    gpus: Annotated[int, Field(ge=0, le=1)] = 0
    memory: str | None = None
    walltime: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d\d){0,2}$")] = "12:00:00"
    queue: str | None = None
    account: str | None = None
    host: str | None = None
    directives: Many[str] = ()

    def __post_init__(self) -> None:
        _require_module("dask_jobqueue")

    @contextmanager
    def start(self, requirements: ResourceRequirements) -> Iterator[Workers]:
        if not shutil.which("sbatch"):
            raise InputError("executor=slurm needs sbatch, which is not on this machine. Run it on a login node.")
        job_count, stop_event = min(self.workers, requirements.tasks), threading.Event()
        with (
            silence_loggers("distributed"),
            self.create_cluster(requirements) as cluster,
            _connect_client(cluster) as client,
        ):
            dry_run = subprocess.run(
                ["sbatch", "--test-only"], input=cluster.job_script(), capture_output=True, text=True, check=False
            )
            if dry_run.returncode:
                raise InputError(f"Slurm refused the job: {dry_run.stderr.strip()}")
            cluster.scale(job_count)
            workers = _Cluster(client, job_count)
            arguments = cluster, job_count, _get_slurm_directory(), stop_event, workers.abort
            (thread := threading.Thread(target=keep_jobs_running, args=arguments, daemon=True)).start()
            try:
                yield workers
            finally:
                stop_event.set()
                thread.join()

    def create_cluster(self, requirements: ResourceRequirements) -> Any:
        """Create the `SLURMCluster`. Its scheduler is network-reachable, so it requires temporary TLS keys."""
        from dask.utils import parse_bytes

        from sweeps.execution.tls import IsolatedSecurity

        memory = self.memory or f"{max(2, round(1.5 * requirements.memory / 1e9 + 1))}GB"
        try:
            parse_bytes(memory)
        except ValueError:
            raise InputError(f"executor.memory={memory} cannot be read. Write it as 8GB.") from None
        (directory := _get_slurm_directory()).mkdir(mode=0o700, parents=True, exist_ok=True)
        gpu_directives = [f"--gres=gpu:{self.gpus}"] if self.gpus else []
        host_arguments = ["--host", "127.0.0.1"] if self.host == "127.0.0.1" else []
        return create_slurm_cluster(
            directory,
            job_name="sweeps",
            cores=1,
            processes=1,
            job_cpu=self.threads,
            memory=memory,
            walltime=self.walltime,
            queue=self.queue,
            account=self.account,
            job_extra_directives=[*gpu_directives, *self.directives],
            job_script_prologue=[f"export {name}={self.threads}" for name in THREAD_VARIABLES],
            nanny=False,  # which would set every thread count to 1
            python=shlex.quote(sys.executable),
            worker_extra_args=[
                "--no-dashboard",
                "--dashboard-address",
                "127.0.0.1:0",
                *host_arguments,
            ],
            security=IsolatedSecurity.temporary(),
            silence_logs="critical",
            scheduler_options={
                "dashboard": False,
                "dashboard_address": "127.0.0.1:0",
                **({"host": self.host} if self.host else {}),
            },
        )


def _get_slurm_directory() -> Path:
    return Path("mlruns", "cache", "slurm").absolute()


class _Cluster:
    gpu_size = 0  # its workers are identical, and each uses a GPU if it sees one

    def __init__(self, client: Any, max_tasks: int | None) -> None:
        self.client, self.max_tasks = client, max_tasks
        self._futures: WeakSet[Future[Any]] = WeakSet()

    def abort(self, error: Exception) -> None:
        """End the submitted tasks with `error`."""
        for future in list(self._futures):
            with suppress(InvalidStateError):
                future.set_exception(error)

    @property
    def size(self) -> int:
        try:
            return self.max_tasks or max(1, sum(self.client.nthreads().values()))
        except OSError as error:
            raise _create_connection_error() from error

    def submit[R](self, task: Callable[[], R], gpu: bool, is_cancelled: Callable[[], bool]) -> Future[R]:
        result: Future[R] = Future()

        def collect_result(remote: Any) -> None:
            succeeded, value = _fetch_outcome(remote)
            with suppress(InvalidStateError):  # `abort` has ended it
                (result.set_result if succeeded else result.set_exception)(value)

        def start_collection(remote: Any) -> None:
            # All callbacks share one thread, and `result` blocks while Dask recomputes a dead worker's result.
            threading.Thread(target=collect_result, args=[remote], daemon=True).start()

        directories = [directory for directory in sys.path if Path(directory).is_relative_to(Path.cwd())]
        try:
            remote = self.client.submit(_run_task, pickle.dumps(task), directories, pure=False)
            remote.add_done_callback(start_collection)
        except Exception as error:
            raise _create_connection_error() from error
        self._futures.add(result)
        return result


def _fetch_outcome(remote: Any) -> tuple[bool, Any]:
    """Return the value of the Dask future `remote` of `_run_task`, or (False, exception) if the cluster failed."""
    from distributed import KilledWorker

    try:
        outcome: tuple[bool, Any] = remote.result()
    except KilledWorker:
        return False, WorkerDiedError("several workers died running it, most likely at their memory or time limit")
    except ModuleNotFoundError as error:
        return False, WorkerRefusedError(f"A worker cannot import {error.name}. Install the same code everywhere.")
    except BaseException:
        return False, _create_connection_error()
    return outcome


def _run_task(task: bytes, directories: Sequence[str]) -> tuple[bool, Any]:
    """Run the pickled `task` on a worker, and return (True, result) or (False, exception).

    `directories` may hold the user's models. A task's exception is returned, to distinguish it from a cluster failure.
    """
    sys.path += [directory for directory in directories if directory not in sys.path]
    _keep_freed_memory()
    function = pickle.loads(task)
    try:
        return True, function()
    except Exception as error:
        error.add_note("".join(traceback.format_exception(error)))
        return False, error


def _keep_freed_memory() -> None:
    """Restore glibc's malloc thresholds.

    Dask's nanny makes glibc release freed memory immediately, so every temporary array would cause page faults.

    These are the thresholds that glibc reaches by itself.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**26)


@contextmanager
def _connect_client(address: Any) -> Iterator[Any]:
    from distributed import Client

    with silence_loggers("distributed"):
        try:
            client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError):
            raise InputError(f"No Dask scheduler answers at {address}. Check executor.address.") from None
        with client:
            yield client


def _create_connection_error() -> WorkerRefusedError:
    return WorkerRefusedError(
        "Lost the connection to the Dask scheduler. Completed folds are stored; rerun the same command to resume."
    )


def _require_module(module: str) -> None:
    if not find_spec(module):
        raise ValueError("This executor needs Dask. To add it, run: pip install 'dask[distributed]' dask-jobqueue")
