"""Products of tall CPU matrices, with row blocks shared between torch's threads.

They use SciPy's BLAS: with 5 or 10 columns it is three times as fast as torch's, and with more it is no slower.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  # loaded before the controller looks for libraries
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from sweeps.sets import Floats

_BLOCK_VALUES = 2**18


def multiply_tall(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Write `a @ b` to `out`, in row blocks that fit the cache: BLAS would traverse all of `out` more than once."""
    thread_count = torch.get_num_threads()
    block_count = thread_count * max(1, len(a) * max(b.shape) // _BLOCK_VALUES // thread_count)
    with _find_blas().limit(limits=1):
        _multiply_blocks(a.numpy(), b.contiguous().numpy(), out.numpy(), min(block_count, len(a)))


def sum_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """Return aᵀb, with one row block per thread: BLAS parallelises only over the small result."""
    sums = a.new_empty(min(torch.get_num_threads(), len(a)), a.shape[1], b.shape[1])
    with _find_blas().limit(limits=1):
        _sum_blocks(a.numpy(), b.numpy(), sums.numpy())
    return sums.sum(0)


@cache
def _find_blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@numba.njit(cache=True, parallel=True)
def _multiply_blocks(a: Floats, b: Floats, out: Floats, block_count: int) -> None:
    for block in numba.prange(block_count):
        start, stop = len(a) * np.int64(block) // block_count, len(a) * (np.int64(block) + 1) // block_count
        np.dot(a[start:stop], b, out[start:stop])


@numba.njit(cache=True, parallel=True)
def _sum_blocks(a: Floats, b: Floats, sums: Floats) -> None:
    for block in numba.prange(len(sums)):
        start, stop = len(a) * np.int64(block) // len(sums), len(a) * (np.int64(block) + 1) // len(sums)
        np.dot(a[start:stop].T, b[start:stop], sums[block])
