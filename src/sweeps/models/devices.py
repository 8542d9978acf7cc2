"""The device that networks train on, its memory, and CUDA graphs."""

import gc
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeps.execution.devices import select_device_type


def get_device(supports_mps: bool = False) -> torch.device:
    device_type = select_device_type(supports_mps)
    return torch.device("cpu" if device_type == "cpu" else f"{device_type}:0")


@cache
def has_triton() -> bool:
    """Return whether Triton can run. It builds its launcher with a C compiler, and needs compute capability 8."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler and find_spec("triton")) and torch.cuda.get_device_capability()[0] >= 8


def get_memory_budget() -> int:
    """Return the bytes of GPU memory that this process can use, rounded down so that small changes alter no batch."""
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    allowed_bytes = torch.cuda.get_per_process_memory_fraction() * total_bytes
    available_bytes = min(allowed_bytes, free_bytes + torch.cuda.memory_reserved())
    return int(2 ** (math.floor(4 * math.log2(available_bytes)) / 4))


def copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for a GPU. On the CPU it shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@contextmanager
def use_float32_precision(backend: Any, precision: str) -> Iterator[None]:
    """Set the precision, "ieee" or "tf32", of a backend such as `torch.backends.cuda.matmul`."""
    previous, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = previous


@contextmanager
def use_exact_convolutions() -> Iterator[None]:
    """Make cuDNN deterministic, and keep float32 from being rounded to TF32."""
    previous, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        with use_float32_precision(torch.backends.cudnn.conv, "ieee"):  # type: ignore[attr-defined]
            yield
    finally:
        torch.backends.cudnn.deterministic = previous


@contextmanager
def use_capture_stream() -> Iterator[None]:
    """Queue GPU work on a stream that can be captured, as the default one cannot, in order with the work around it."""
    if get_device().type != "cuda":
        yield
        return
    outer_stream, stream = torch.cuda.current_stream(), _get_capture_stream()
    stream.wait_stream(outer_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer_stream.wait_stream(stream)


@cache
def _get_capture_stream() -> Any:
    return torch.cuda.Stream()


class GraphedFunction:
    """Calls a function of tensors. On a GPU, under `use_capture_stream`, it replays one CUDA graph per input shape.

    The function must not read values on the host, and must keep its state in tensors that it updates in place. The
    first call with new shapes runs eagerly, so that libraries load and kernels compile outside the capture. The next
    call overwrites the tensor that a replay returns.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device = function, device
        self._captures: dict[tuple[torch.Size, ...], tuple[Any, list[Tensor], Tensor] | None] = {}

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = tuple(argument.shape for argument in arguments)
        if self.device.type != "cuda" or shapes not in self._captures:
            self._captures[shapes] = None
            return self.function(*arguments)
        graph, inputs, output = self._captures[shapes] = self._captures[shapes] or self._capture(arguments)
        for target, argument in zip(inputs, arguments, strict=True):
            target.copy_(argument)
        graph.replay()
        return output

    def _capture(self, arguments: tuple[Tensor, ...]) -> tuple[Any, list[Tensor], Tensor]:
        """Capture a graph and return it with its input and output tensors.

        Unlike `torch.cuda.graph`, this does not synchronise or collect garbage, which takes longer than a short stage.
        """
        graph, inputs = torch.cuda.CUDAGraph(), [torch.empty_like(argument) for argument in arguments]
        if 2 * torch.cuda.memory_reserved() > get_memory_budget():
            torch.cuda.empty_cache()  # the allocator cannot release cached blocks during a capture
        gc_was_enabled = gc.isenabled()
        gc.disable()  # destroying another graph would invalidate the capture
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            output = self.function(*inputs)
        finally:
            graph.capture_end()
            if gc_was_enabled:
                gc.enable()
        return graph, inputs, output
