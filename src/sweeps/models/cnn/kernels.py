"""ReLU and 3×3×3 max-pooling at stride 1, channels last, written straight into the next layer's patches.

The maximum is taken along z, y and then x, a slab of one x at a time. A slab has a border of zeros, which has no effect
after ReLU, so each pass is one flat loop. One byte per output stores the three argmaxes. Ties go to the first value, as
in PyTorch.

Volumes are (subjects, x, y, z·channels), and patches (subjects, x, y, z, tap x, tap y, tap z·channels).
"""

import numba
import numpy as np
import torch

from sweeps.sets import Floats, Ints

_Z, _Y, _X = 0, 2, 4  # the bit offset of each pass's argmax in a code
_NO_GRADIENT = 3  # for x: the output is 0, and no gradient flows


def synchronise_thread_counts() -> None:
    """Give numba the thread count of torch, and restore torch's, which starting numba's thread pool resets."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(thread_count)


@numba.njit(cache=True, parallel=True)
def pool(volumes: Floats, channels: int, padding: Ints, patches: Floats, codes: Ints, workspace: Floats) -> None:
    """Write the pooled `volumes` to `patches`, and the argmaxes to `codes`, (subjects, x, slab).

    `workspace`, (subjects, 7, slab), must be zero at its borders.
    """
    for subject in numba.prange(len(volumes)):
        _pool(volumes[subject], channels, padding, patches[subject], codes[subject], workspace[subject])


@numba.njit(cache=True, parallel=True)
def unpool(patches: Floats, channels: int, padding: Ints, volumes: Floats, codes: Ints, workspace: Floats) -> None:
    """Write to `volumes` their gradient, given the gradient in `patches` and the argmaxes in `codes`."""
    for subject in numba.prange(len(volumes)):
        _unpool(patches[subject], channels, padding, volumes[subject], codes[subject], workspace[subject])


@numba.njit(cache=True, nogil=True)
def _pool(volume: Floats, c: int, padding: Ints, patches: Floats, codes: Ints, workspace: Floats) -> None:
    nx, ny, row_size = volume.shape
    row_stride = row_size + 2 * c
    end = (ny + 1) * row_stride
    zeros, padded, along_z, out, ring = workspace[0], workspace[1], workspace[2], workspace[3], workspace[4:]
    for x in range(nx + 1):
        if x < nx:
            for y in range(ny):
                _copy(volume[x, y], padded[(y + 1) * row_stride + c :], row_size)
            _reduce_max_z(
                padded[row_stride - c : end - c],
                padded[row_stride:end],
                padded[row_stride + c :],
                along_z[row_stride:],
                codes[x, row_stride:],
            )
            _reduce_max_y(
                along_z[: end - row_stride],
                along_z[row_stride:end],
                along_z[2 * row_stride :],
                ring[x % 3, row_stride:],
                codes[x, row_stride:],
            )
        if x:
            low, high = ring[(x - 2) % 3] if x > 1 else zeros, ring[x % 3] if x < nx else zeros
            _reduce_max_x(
                low[row_stride:end],
                ring[(x - 1) % 3, row_stride:],
                high[row_stride:],
                out[row_stride:],
                codes[x - 1, row_stride:],
            )
            _clear_borders(out, ny, row_stride, c)
            _copy_slab_patches(out, patches, x - 1, ny, row_stride, c, padding, True)


@numba.njit(cache=True, nogil=True)
def _unpool(patches: Floats, c: int, padding: Ints, volume: Floats, codes: Ints, workspace: Floats) -> None:
    nx, ny, row_size = volume.shape
    row_stride = row_size + 2 * c
    end = (ny + 1) * row_stride
    zeros, along_y, along_z, out, ring = workspace[0], workspace[1], workspace[2], workspace[3], workspace[4:]
    for x in range(-1, nx):
        if x + 1 < nx:
            _copy_slab_patches(ring[(x + 1) % 3], patches, x + 1, ny, row_stride, c, padding, False)
            _clear_borders(ring[(x + 1) % 3], ny, row_stride, c)
        if x < 0:
            continue
        mid_codes = codes[x]
        low, high = ring[(x - 1) % 3] if x else zeros, ring[(x + 1) % 3] if x + 1 < nx else zeros
        low_codes, high_codes = codes[max(x - 1, 0)], codes[min(x + 1, nx - 1)]
        _gather_gradients(
            low[row_stride:],
            ring[x % 3, row_stride:],
            high[row_stride:],
            low_codes[row_stride:],
            mid_codes[row_stride:],
            high_codes[row_stride:],
            _X,
            along_y[row_stride:end],
        )
        _gather_gradients(
            along_y,
            along_y[row_stride:],
            along_y[2 * row_stride :],
            mid_codes,
            mid_codes[row_stride:],
            mid_codes[2 * row_stride :],
            _Y,
            along_z[row_stride:end],
        )
        _gather_gradients(
            along_z[row_stride - c :],
            along_z[row_stride:],
            along_z[row_stride + c :],
            mid_codes[row_stride - c :],
            mid_codes[row_stride:],
            mid_codes[row_stride + c :],
            _Z,
            out[row_stride:end],
        )
        for y in range(ny):
            _copy(out[(y + 1) * row_stride + c :], volume[x, y], row_size)


@numba.njit(cache=True, inline="always")
def _copy(source: Floats, target: Floats, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


@numba.njit(cache=True)
def _reduce_max_z(a: Floats, b: Floats, c: Floats, out: Floats, codes: Ints) -> None:
    for i in range(len(a)):
        best = b[i] if b[i] > a[i] else a[i]
        codes[i] = 2 if c[i] > best else b[i] > a[i]
        out[i] = c[i] if c[i] > best else best


@numba.njit(cache=True)
def _reduce_max_y(a: Floats, b: Floats, c: Floats, out: Floats, codes: Ints) -> None:
    for i in range(len(a)):
        best = b[i] if b[i] > a[i] else a[i]
        codes[i] |= (2 if c[i] > best else b[i] > a[i]) << _Y
        out[i] = c[i] if c[i] > best else best


@numba.njit(cache=True)
def _reduce_max_x(a: Floats, b: Floats, c: Floats, out: Floats, codes: Ints) -> None:
    zero = out.dtype.type(0)
    for i in range(len(a)):
        best = b[i] if b[i] > a[i] else a[i]
        choice = 2 if c[i] > best else b[i] > a[i]
        best = c[i] if c[i] > best else best
        codes[i] |= (choice if best > zero else _NO_GRADIENT) << _X
        out[i] = zero if best <= zero else best


@numba.njit(cache=True)
def _gather_gradients(
    a: Floats, b: Floats, c: Floats, a_codes: Ints, b_codes: Ints, c_codes: Ints, shift: int, out: Floats
) -> None:
    """Sum, for each position, the gradients of those of its three neighbours that selected it."""
    zero, bit_mask, middle, last = out.dtype.type(0), np.uint8(3 << shift), np.uint8(1 << shift), np.uint8(2 << shift)
    for i in range(len(out)):
        low, centre, high = a[i], b[i], c[i]
        low = low if np.uint8(a_codes[i] & bit_mask) == last else zero
        centre = centre if np.uint8(b_codes[i] & bit_mask) == middle else zero
        high = high if np.uint8(c_codes[i] & bit_mask) == 0 else zero
        out[i] = low + centre + high


@numba.njit(cache=True)
def _clear_borders(slab: Floats, ny: int, row_stride: int, c: int) -> None:
    for y in range(1, ny + 2):
        slab[y * row_stride - c : y * row_stride + c] = 0


@numba.njit(cache=True)
def _copy_slab_patches(
    slab: Floats, patches: Floats, x: int, ny: int, row_stride: int, c: int, padding: Ints, write: bool
) -> None:
    """Copy `slab` to its positions in `patches` if `write` is true, and from them otherwise."""
    _, patches_y, patches_z, taps_x, taps_y, size = patches.shape
    flat, step = patches.reshape(-1), np.uint64(taps_x * taps_y * size)
    patch_x, tap_x = divmod(x + padding[0], taps_x)
    for y in range(ny):
        patch_y, tap_y = divmod(y + padding[1], taps_y)
        patch_offset = np.uint64(
            (((patch_x * patches_y + patch_y) * patches_z * taps_x + tap_x) * taps_y + tap_y) * size
        )
        slab_offset = np.uint64((y + 1) * row_stride + (1 - padding[2]) * c)
        for _ in range(patches_z):
            if write:
                for i in range(np.uint64(size)):
                    flat[patch_offset + i] = slab[slab_offset + i]
            else:
                for i in range(np.uint64(size)):
                    slab[slab_offset + i] = flat[patch_offset + i]
            patch_offset += step
            slab_offset += np.uint64(size)
