"""Vector operations on a batch of problems, one per row. Results with one number per row are float64 tensors.

On a GPU nothing is read on the host, and large batches use the Triton kernels of `row_kernels`. On one CPU
thread, long rows use the loops of `row_loops`.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sweeps.models.devices import has_triton

MIN_KERNEL_VALUES = 2**23  # smaller batches would not repay the seconds that compiling takes
_LONG_ROW_SIZE = 2**15


def compute_dot(a: Tensor, b: Tensor) -> Tensor:
    """Return each row's inner product. Long rows are summed in blocks, as float32 would lose late epochs' changes."""
    a, b = a.flatten(1), b.flatten(1)
    if kernels := _get_kernels(a):
        return kernels.compute_dots(a, b)[1]
    if a.shape[1] < _LONG_ROW_SIZE or not a.is_cpu:
        return (a * b).sum(1).double()
    return torch.tensor([_compute_long_dot(x, y) for x, y in zip(a, b, strict=True)], dtype=torch.float64)


def compute_dots(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return a·a and a·b of each row."""
    if kernels := _get_kernels(a) or _get_loops(a):
        return kernels.compute_dots(a, b).unbind()
    return compute_dot(a, a), compute_dot(a, b)


def restore_rows(target: Tensor, source: Tensor, moved: Tensor) -> None:
    """Copy the rows of `source` in which `moved` is false into `target`."""
    if kernels := _get_kernels(target):
        kernels.restore_rows(target, source, moved)
    elif target.is_cpu:
        for row in _list_unmoved_rows(moved):
            target[row] = source[row]
    else:
        torch.where(moved[:, None], target, source, out=target)


def update_direction(direction: Tensor, gradient: Tensor, beta: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
    """Set p = g + βp in the rows that `moved`. Return p·p and p·g of all rows."""
    if kernels := _get_kernels(direction) or _get_loops(direction):
        return kernels.update_direction(direction, gradient, beta, moved).unbind()
    if direction.is_cpu and not _list_unmoved_rows(moved):
        torch.addcmul(gradient, direction, broadcast_rows(beta, direction), out=direction)
    else:
        updated = torch.addcmul(gradient, direction, broadcast_rows(beta, direction))
        torch.where(moved[:, None], updated, direction, out=direction)
    return compute_dots(direction, gradient)


def add_decay(gradient: Tensor, weights: Tensor, decay: float, count: int) -> Tensor:
    """Add `decay` times the first `count` weights of each row to `gradient`, and return their squared norm."""
    if loops := _get_loops(weights):
        return loops.add_decay(gradient, weights, decay, count)
    gradient[:, :count].add_(weights[:, :count], alpha=decay)
    return compute_dot(weights[:, :count], weights[:, :count])


def broadcast_rows(values: Tensor, reference: Tensor) -> Tensor:
    """Return `values` with the type and shape that multiply the rows of `reference`."""
    return values.to(reference.dtype).view(-1, *[1] * (reference.ndim - 1))


def _get_kernels(rows: Tensor) -> Any:
    if rows.is_cuda and rows.numel() >= MIN_KERNEL_VALUES and has_triton():
        return import_module("sweeps.models.sae.row_kernels")
    return None


def _get_loops(rows: Tensor) -> Any:
    if rows.is_cpu and rows.shape[1] >= _LONG_ROW_SIZE and torch.get_num_threads() == 1:
        return import_module("sweeps.models.sae.row_loops")
    return None


def _list_unmoved_rows(moved: Tensor) -> list[int]:
    return [row for row, has_moved in enumerate(moved.tolist()) if not has_moved]


def _compute_long_dot(a: Tensor, b: Tensor) -> float:
    blocks = zip(a.split(4 * _LONG_ROW_SIZE), b.split(4 * _LONG_ROW_SIZE), strict=True)
    return sum(float(x.dot(y)) for x, y in blocks)
