"""Triton forms of the operations in `row_operations`. Each reads its operands once.

A program handles one block of one row. Sums are returned by block, so their order, and the result, is deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 4096


def compute_dots(a: Tensor, b: Tensor) -> Tensor:
    """Return a·a and a·b of each row, (2, rows), in float64."""
    sums = _allocate_sums(a)
    _dots_kernel[_get_grid(a)](a, b, sums, a.stride(0), b.stride(0), a.shape[1], _BLOCK_SIZE)
    return sums.sum(2).T


def restore_rows(target: Tensor, source: Tensor, moved: Tensor) -> None:
    _restore_kernel[_get_grid(target)](target, source, moved, target.shape[1], _BLOCK_SIZE)


def update_direction(direction: Tensor, gradient: Tensor, beta: Tensor, moved: Tensor) -> Tensor:
    sums = _allocate_sums(direction)
    _direction_kernel[_get_grid(direction)](direction, gradient, beta, moved, sums, direction.shape[1], _BLOCK_SIZE)
    return sums.sum(2).T


def _get_grid(rows: Tensor) -> tuple[int, int]:
    return triton.cdiv(rows.shape[1], _BLOCK_SIZE), len(rows)


def _allocate_sums(rows: Tensor) -> Tensor:
    return rows.new_empty((len(rows), 2, _get_grid(rows)[0]), dtype=torch.float64)


@triton.jit
def _store_sums(sums, a, b):
    address = sums + 2 * tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(address, tl.sum(a * a).to(tl.float64))
    tl.store(address + tl.num_programs(0), tl.sum(a * b).to(tl.float64))


@triton.jit(do_not_specialize=["a_stride", "b_stride", "size"], do_not_specialize_on_alignment=["a", "b"])
def _dots_kernel(a, b, sums, a_stride, b_stride, size, block_size: tl.constexpr):
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * block_size + tl.arange(0, block_size)
    a_values = tl.load(a + row * a_stride + columns, columns < size, 0.0)
    b_values = tl.load(b + row * b_stride + columns, columns < size, 0.0)
    _store_sums(sums, a_values, b_values)


@triton.jit
def _restore_kernel(target, source, moved, size, block_size: tl.constexpr):
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * block_size + tl.arange(0, block_size)
    if tl.load(moved + row) == 0:
        offsets = row * size + columns
        tl.store(target + offsets, tl.load(source + offsets, columns < size), columns < size)


@triton.jit
def _direction_kernel(direction, gradient, beta, moved, sums, size, block_size: tl.constexpr):
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * block_size + tl.arange(0, block_size)
    offsets = row * size + columns
    p, g = tl.load(direction + offsets, columns < size, 0.0), tl.load(gradient + offsets, columns < size, 0.0)
    p = tl.where(tl.load(moved + row) != 0, g + tl.load(beta + row).to(p.dtype) * p, p)
    tl.store(direction + offsets, p, columns < size)
    _store_sums(sums, p, g)
