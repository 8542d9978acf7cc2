"""Keeps the requested number of Slurm jobs alive, and guards against dask-jobqueue's faults."""

import shlex
import signal
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sweeps.core.errors import WorkerRefusedError

_POLL_SECONDS = 2
_MAX_FAILED_ROUNDS = 3
_QUOTED_LOG_LINES = 5


def create_slurm_cluster(directory: Path, job_extra_directives: list[str], **keywords: Any) -> Any:
    """Return a `SLURMCluster` whose jobs keep their logs and TLS keys in `directory`, which may have spaces."""
    interrupt_handler = signal.getsignal(signal.SIGINT)
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob

    signal.signal(signal.SIGINT, interrupt_handler)  # the import installs one that exits with status 0

    class QuotingJob(SLURMJob):  # type: ignore[misc]
        def job_script(self) -> str:
            command = self._command_template
            return super().job_script().replace(command, command.replace(f" {directory}/", f" {quoted_directory}/"))

    quoted_directory = shlex.quote(str(directory))
    log_pattern = str(directory).replace("%", "%%") + "/%j.log"
    return SLURMCluster(
        job_cls=QuotingJob,
        job_extra_directives=[f'--output="{log_pattern}"', *job_extra_directives],
        shared_temp_directory=str(directory),
        **keywords,
    )


def keep_jobs_running(
    cluster: Any, job_count: int, directory: Path, stop_event: threading.Event, abort: Callable[[Exception], None]
) -> None:
    """Replace the jobs that end, until `stop_event`. If they keep ending while none is connected, call `abort`."""
    failure_count = 0
    while not stop_event.wait(_POLL_SECONDS):
        jobs = {name: job.job_id for name, job in list(cluster.workers.items()) if name in cluster.worker_spec}
        queue = subprocess.run(
            ["squeue", "--me", "--noheader", "--format=%i"], capture_output=True, text=True, check=False
        )
        ended = {name: job_id for name, job_id in jobs.items() if job_id and job_id not in queue.stdout.split()}
        if queue.returncode:  # the controller is busy, so nothing is known
            continue
        failure_count = 0 if cluster.scheduler.workers else failure_count + len(ended)
        if ended and failure_count >= _MAX_FAILED_ROUNDS * job_count:
            abort(WorkerRefusedError(_describe_failure(failure_count, directory / f"{max(ended.values())}.log")))
        for name in ended:
            cluster.worker_spec.pop(name, None)
        cluster.scale(job_count)


def _describe_failure(failure_count: int, log_path: Path) -> str:
    lines = log_path.read_text(errors="replace").splitlines()[-_QUOTED_LOG_LINES:] if log_path.exists() else []
    problem = (
        f"{failure_count} Slurm jobs ended without connecting. The nodes need this Python and this directory, and a "
        f"route to this machine (executor.host). Completed folds are stored. The last job's log is {log_path}"
    )
    return "\n".join([problem, *lines])
