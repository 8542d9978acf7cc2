"""Workers on this machine."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import LifoQueue
from typing import Annotated

import psutil
from pydantic import Field

from sweeps.core.errors import InputError
from sweeps.core.process import hide_credentials
from sweeps.core.settings import settings
from sweeps.core.threads import count_available_threads
from sweeps.execution import ResourceRequirements, Workers
from sweeps.execution.devices import check_device, may_use_cuda
from sweeps.execution.gpus import find_gpus, hide_gpus
from sweeps.execution.inline import Inline
from sweeps.execution.processes import GpuProcess, WorkerProcess

CoreCount = Annotated[int, Field(ge=1, le=1024)]


@settings
class Local:
    """`workers` and `threads` are those for the CPU. Each GPU has separate workers."""

    workers: CoreCount | None = None
    threads: CoreCount | None = None

    def count_workers(self, requirements: ResourceRequirements) -> int:
        default = min(count_available_threads() // (self.threads or 1), _count_workers_by_memory(requirements))
        return max(1, min(requirements.tasks, self.workers or default))

    def count_threads(self, requirements: ResourceRequirements) -> int:
        """Return the number of threads of each CPU worker."""
        return self.threads or max(1, count_available_threads() // self.count_workers(requirements))

    @contextmanager
    def start(self, requirements: ResourceRequirements) -> Iterator[Workers]:
        check_device()
        gpu_processes = (_preloaded_processes or _create_gpu_processes()) if requirements.gpu else []
        if requirements.memory > _get_memory_limit():
            raise InputError(
                f"One fit would need about {requirements.memory / 1e9:.0f} GB, and this process may use "
                f"{_get_memory_limit() / 1e9:.0f} GB. Use a smaller pool or network, or a coarser grid "
                "(data.voxel_mm=3)."
            )
        size, max_workers_by_memory = self.count_workers(requirements), _count_workers_by_memory(requirements)
        if size == 1 and not self.threads and not gpu_processes:
            yield Inline()
            return
        prepare_device = hide_gpus if gpu_processes else None
        cpu_processes = [WorkerProcess(self.count_threads(requirements), prepare_device) for _ in range(size)]
        pool = _Pool(_WorkerGroup(cpu_processes), _WorkerGroup(gpu_processes[: max(1, max_workers_by_memory)]))
        try:
            yield pool
        finally:
            pool.cpu_workers.close()
            pool.gpu_workers.close()


@contextmanager
def preload_gpu_workers(count: int, module_name: str) -> Iterator[None]:
    """Start up to `count` GPU workers, for `Local.start` within the block.

    They import torch and `module_name`, which takes about as long as reading a cohort and ranking its voxels.
    """
    _preloaded_processes[:] = _create_gpu_processes() if count else []
    try:
        with hide_credentials():
            for process in _preloaded_processes[:count]:
                process.preload(module_name)
        yield
    finally:
        while _preloaded_processes:
            _preloaded_processes.pop().close()


_preloaded_processes: list[WorkerProcess] = []


def _create_gpu_processes() -> list[WorkerProcess]:
    """Return the workers of all GPUs in round-robin order, so that the first tasks go to different GPUs."""
    gpus, core_count = find_gpus() if may_use_cuda() else [], count_available_threads()
    ranks = range(max((gpu.worker_count for gpu in gpus), default=0))
    slots = [gpu for rank in ranks for gpu in gpus if rank < gpu.worker_count][:core_count]
    locks = {gpu: threading.Lock() for gpu in gpus}
    return [GpuProcess(core_count // len(slots), gpu, locks[gpu]) for gpu in slots]


class _WorkerGroup:
    """Workers of one kind. The most recently idle worker takes the next task, because it is already started."""

    def __init__(self, processes: list[WorkerProcess]) -> None:
        self.size, self.processes = len(processes), processes
        self.idle: LifoQueue[WorkerProcess] = LifoQueue()
        for process in reversed(processes):
            self.idle.put(process)
        self.thread_pool = ThreadPoolExecutor(max(1, self.size))

    def submit[R](self, task: Callable[[], R], is_cancelled: Callable[[], bool]) -> Future[R]:
        return self.thread_pool.submit(self._run, task, is_cancelled)

    def close(self) -> None:
        self.thread_pool.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.close()

    def _run[R](self, task: Callable[[], R], is_cancelled: Callable[[], bool]) -> R:
        process = self.idle.get()
        try:
            return process.run(task, is_cancelled)
        finally:
            self.idle.put(process)


class _Pool:
    def __init__(self, cpu_workers: _WorkerGroup, gpu_workers: _WorkerGroup) -> None:
        self.cpu_workers, self.gpu_workers = cpu_workers, gpu_workers
        self.size, self.gpu_size = cpu_workers.size, gpu_workers.size

    def submit[R](self, task: Callable[[], R], gpu: bool, is_cancelled: Callable[[], bool]) -> Future[R]:
        return (self.gpu_workers if gpu else self.cpu_workers).submit(task, is_cancelled)


def _count_workers_by_memory(requirements: ResourceRequirements) -> int:
    return int(0.8 * _get_memory_limit() // max(requirements.memory, 1))


def _get_memory_limit() -> int:
    """Return the machine's memory in bytes, or the lowest limit of this process's cgroups, as under Slurm."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for directory in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{directory}", file).read_text()))
    return min(limits)
