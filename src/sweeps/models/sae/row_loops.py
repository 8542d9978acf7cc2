"""Numba forms of the operations in `row_operations`, for one CPU thread. Each reads its operands once.

Blocks are summed in float32 and their sums in float64, as float32 alone would lose late epochs' changes.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from sweeps.sets import Flags, Floats

_BLOCK_SIZE = 4096
_compile = numba.njit(cache=True, fastmath={"reassoc", "contract"})


def compute_dots(a: Tensor, b: Tensor) -> Tensor:
    """Return a·a and a·b of each row, (2, rows), in float64."""
    return torch.from_numpy(_compute_dots(a.numpy(), b.numpy()))


def update_direction(direction: Tensor, gradient: Tensor, beta: Tensor, moved: Tensor) -> Tensor:
    arrays = (tensor.numpy() for tensor in (direction, gradient, beta.to(direction.dtype), moved))
    return torch.from_numpy(_update_direction(*arrays))


def add_decay(gradient: Tensor, weights: Tensor, decay: float, count: int) -> Tensor:
    return torch.from_numpy(_add_decay(gradient.numpy(), weights.numpy(), weights.numpy().dtype.type(decay), count))


@_compile
def _sum_products(a: Floats, b: Floats) -> tuple[Any, Any]:
    squares = products = a.dtype.type(0)
    for index in range(len(a)):
        squares += a[index] * a[index]
        products += a[index] * b[index]
    return squares, products


@_compile
def _compute_dots(a: Floats, b: Floats) -> Floats:
    sums = np.zeros((2, len(a)))
    for row in range(len(a)):
        for start in range(0, a.shape[1], _BLOCK_SIZE):
            squares, products = _sum_products(a[row, start : start + _BLOCK_SIZE], b[row, start : start + _BLOCK_SIZE])
            sums[0, row] += squares
            sums[1, row] += products
    return sums


@_compile
def _update_direction(direction: Floats, gradient: Floats, beta: Floats, moved: Flags) -> Floats:
    sums = np.zeros((2, len(direction)))
    for row in range(len(direction)):
        for start in range(0, direction.shape[1], _BLOCK_SIZE):
            p, g, factor = (
                direction[row, start : start + _BLOCK_SIZE],
                gradient[row, start : start + _BLOCK_SIZE],
                beta[row],
            )
            for index in range(len(p) if moved[row] else 0):
                p[index] = g[index] + factor * p[index]
            squares, products = _sum_products(p, g)
            sums[0, row] += squares
            sums[1, row] += products
    return sums


@_compile
def _add_decay(gradient: Floats, weights: Floats, decay: float, count: int) -> Floats:
    sums = np.zeros(len(weights))
    for row in range(len(weights)):
        for start in range(0, count, _BLOCK_SIZE):
            stop = min(count, start + _BLOCK_SIZE)
            g, w = gradient[row, start:stop], weights[row, start:stop]
            for index in range(len(w)):
                g[index] += decay * w[index]
            sums[row] += _sum_products(w, w)[0]
    return sums
