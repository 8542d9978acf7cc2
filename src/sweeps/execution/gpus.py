"""Finds this machine's NVIDIA GPUs without importing torch, which takes seconds, and prepares a worker for one."""

import ctypes
import gc
import os
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

_WORKER_BYTES = 20e9  # of GPU memory, for each worker beyond the first
_MAX_WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Gpu:
    """`identifier` is its value for `CUDA_VISIBLE_DEVICES`."""

    identifier: str
    memory_bytes: int

    @property
    def worker_count(self) -> int:
        """Several workers keep a GPU busy: while one reads inputs or scores subjects on the CPU, another trains."""
        return max(1, min(_MAX_WORKERS_PER_GPU, int(self.memory_bytes / _WORKER_BYTES)))


class GpuMemoryError(MemoryError):
    """One fold exceeds the GPU memory that this process may use."""


def is_gpu_memory_error(error: Exception) -> bool:
    return isinstance(error, GpuMemoryError) or bool(re.search("(CUDA|MPS backend) out of memory", str(error)))


def fit_within_gpu_memory[T, R](fit: Callable[[Sequence[T]], list[R]], folds: Sequence[T]) -> list[R]:
    """Return `fit(folds)`, a result per fold. Folds that exceed a GPU's memory together are fitted in halves."""
    try:
        return fit(folds)
    except RuntimeError as error:
        if not is_gpu_memory_error(error):
            raise
    if len(folds) == 1:
        raise GpuMemoryError(
            "one fold does not fit in the GPU's memory. Use a smaller model.batch_size, network or pool, a coarser "
            "grid (data.voxel_mm=3), or device=cpu"
        )
    gc.collect()  # the failed fit's tensors are in reference cycles
    middle = len(folds) // 2
    return fit_within_gpu_memory(fit, folds[:middle]) + fit_within_gpu_memory(fit, folds[middle:])


def find_gpus() -> list[Gpu]:
    """Return the GPUs that the installed torch can use."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return []
    gpu_count, driver_version, memory_bytes = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpu_count)):
        return []
    driver.cuDriverGetVersion(ctypes.byref(driver_version))
    if not 0 < _read_torch_cuda_major() <= driver_version.value // 1000:
        return []
    visible, gpus = os.environ.get("CUDA_VISIBLE_DEVICES"), []
    for index in range(gpu_count.value):
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), index)
        gpus.append(Gpu(visible.split(",")[index] if visible else str(index), memory_bytes.value))
    return gpus


def attach_gpu(gpu: Gpu, worker_count: int) -> None:
    """Bind this process to `gpu`, limit it to the memory of one of `worker_count` workers, and preload libraries."""
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.identifier
    import torch

    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(0.95 * torch.cuda.get_per_process_memory_fraction() / worker_count)
        torch.zeros(1, device="cuda")
    import_module("lightning.pytorch")


def hide_gpus() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def _read_torch_cuda_major() -> int:
    """Return the major version of the CUDA that torch was built for, or 0 for a CPU build."""
    spec = find_spec("torch")
    assert spec
    assert spec.origin
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else 0
