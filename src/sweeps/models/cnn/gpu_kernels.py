"""ReLU and 3×3×3 max-pooling at stride 1 in Triton, channels last, written straight into the next layer's patches.

A program holds a block of one (y, z, channel) plane and iterates along x. It takes the maximum within each plane, then
over three planes. One byte per position stores both argmaxes. Ties go to the first, as in PyTorch. Gradients
are gathered, never added atomically, so they are deterministic.

A thread holds one vector of `width` channels, and a position has `groups` of them. Sizes are runtime arguments, so one
compilation for each width serves every layer, grid and stack.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeps.models.cnn.geometry import GPU_ALIGNMENT, Window

_BLOCK_SIZE = tl.constexpr(128)  # vectors
_NO_CHOICE = tl.constexpr(15)  # within a plane: no neighbour is positive, so no gradient flows
_SIZES = ["nx", "ny", "nz", "groups", "px", "py", "pz", "tx", "ty", "tz", "bx", "by", "bz"]


class GpuPool:
    """ReLU and pooling before `window`, with the interface of `fused.Pool`."""

    def __init__(self, window: Window, channels: int) -> None:
        self.window, self.channels = window, channels
        padded_shape = [outputs * taps for outputs, taps in zip(window.outputs, window.taps, strict=True)]
        self.width = 1 if channels % GPU_ALIGNMENT else GPU_ALIGNMENT
        self.groups = channels // self.width
        self.sizes = (*window.inputs, self.groups, *padded_shape, *window.taps, *window.padding_before)
        self.block_count = triton.cdiv(math.prod(padded_shape[1:]) * self.groups, _BLOCK_SIZE.value)

    def forward(self, volumes: Tensor) -> Tensor:
        """Turn (subjects, positions, channels) into patches, (subjects, outputs, taps · channels)."""
        patches = volumes.new_empty(len(volumes), self.window.position_count, self.window.size * self.channels)
        self.codes = torch.empty_like(volumes, dtype=torch.uint8)
        _pool_kernel[self.block_count, len(volumes)](volumes, patches, self.codes, *self.sizes, self.width)
        return patches

    def backward(self, grad_patches: Tensor, grad_volumes: Tensor) -> Tensor:
        grad_planes, subject_count = torch.empty_like(grad_volumes), len(grad_volumes)
        _gather_x_kernel[self.block_count, subject_count](
            grad_planes, grad_patches, self.codes, *self.sizes, self.width
        )
        nx, ny, nz = self.window.inputs
        grid = triton.cdiv(ny * nz * self.groups, _BLOCK_SIZE.value), nx, subject_count
        _gather_plane_kernel[grid](grad_volumes, grad_planes, self.codes, ny, nz, self.groups, self.width)
        return grad_volumes


@triton.jit
def _get_vector_indices():
    return (tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE))[:, None]


@triton.jit
def _locate_block(ny, nz, groups, py, pz, tx, ty, tz, by, bz, width: tl.constexpr):
    """Return, for a block of the padded plane: y, z, offsets in a volume and in the patches, and both masks."""
    index, channels = _get_vector_indices(), groups * width
    channel = index % groups * width + tl.arange(0, width)[None, :]
    padded_z, padded_y = index // groups % pz, index // groups // pz
    y, z = padded_y - by, padded_z - bz
    patch = padded_y // ty * (pz // tz) + padded_z // tz
    patch_offsets = ((patch * tx * ty + padded_y % ty) * tz + padded_z % tz) * channels + channel
    in_volume = (y >= 0) & (y < ny) & (z >= 0) & (z < nz)
    return y, z, (y * nz + z) * channels + channel, patch_offsets, in_volume, padded_y < py


@triton.jit
def _get_patch_offset(padded_x, channels, py, pz, tx, ty, tz):
    return (padded_x // tx * tx * py * pz + padded_x % tx * ty * tz) * channels


@triton.jit
def _has_neighbour(y, z, ny, nz, tap: tl.constexpr):
    return (y + tap // 3 >= 1) & (y + tap // 3 <= ny) & (z + tap % 3 >= 1) & (z + tap % 3 <= nz)


@triton.jit(do_not_specialize=_SIZES)
def _pool_kernel(volumes, patches, codes, nx, ny, nz, groups, px, py, pz, tx, ty, tz, bx, by, bz, width: tl.constexpr):
    y, z, offsets, patch_offsets, in_volume, in_patches = _locate_block(
        ny, nz, groups, py, pz, tx, ty, tz, by, bz, width
    )
    subject, channels = tl.program_id(1).to(tl.int64), groups * width
    plane_size = ny * nz * channels
    volumes += subject * nx * plane_size
    codes += subject * nx * plane_size
    patches += subject * px * py * pz * channels
    low, middle = tl.zeros(offsets.shape, tl.float32), tl.zeros(offsets.shape, tl.float32)
    middle_choice = tl.zeros(offsets.shape, tl.int32)
    for step in range(px + 1):
        high_x = step - bx
        high, high_choice = tl.zeros(offsets.shape, tl.float32), tl.full(offsets.shape, _NO_CHOICE, tl.int32)
        x = tl.where(in_volume, high_x, -1)
        readable, writable = (x >= 0) & (x < nx), (x >= 1) & (x <= nx)
        for tap in tl.static_range(9):
            shift = high_x * plane_size + ((tap // 3 - 1) * nz + tap % 3 - 1) * channels
            value = tl.load(volumes + shift + offsets, readable & _has_neighbour(y, z, ny, nz, tap), 0.0)
            value = value.to(tl.float32)
            high_choice = tl.where(value > high, tap, high_choice)
            high = tl.maximum(high, value, propagate_nan=tl.PropagateNan.ALL)
        best = tl.maximum(low, middle, propagate_nan=tl.PropagateNan.ALL)
        code = tl.where(high > best, 32, tl.where(middle > low, 16, 0)) + middle_choice
        tl.store(codes + (high_x - 1) * plane_size + offsets, code.to(tl.uint8), writable)
        best = tl.where(writable, tl.maximum(best, high, propagate_nan=tl.PropagateNan.ALL), 0.0)
        target = patches + _get_patch_offset(step - 1, channels, py, pz, tx, ty, tz) + patch_offsets
        tl.store(target, best.to(patches.dtype.element_ty), tl.where(in_patches, step, 0) > 0)
        low, middle, middle_choice = middle, high, high_choice


@triton.jit(do_not_specialize=_SIZES)
def _gather_x_kernel(
    planes, patches, codes, nx, ny, nz, groups, px, py, pz, tx, ty, tz, bx, by, bz, width: tl.constexpr
):
    """Sum, for each in-plane maximum, the gradients of the three outputs along x that selected it."""
    _, _, offsets, patch_offsets, in_volume, _ = _locate_block(ny, nz, groups, py, pz, tx, ty, tz, by, bz, width)
    subject, channels = tl.program_id(1).to(tl.int64), groups * width
    plane_size = ny * nz * channels
    planes += subject * nx * plane_size
    codes += subject * nx * plane_size
    patches += subject * px * py * pz * channels
    previous, current = tl.zeros(offsets.shape, tl.float32), tl.zeros(offsets.shape, tl.float32)
    for x in range(nx + 1):
        readable, writable = tl.where(in_volume, x, nx) < nx, tl.where(in_volume, x, 0) > 0
        source = patches + _get_patch_offset(x + bx, channels, py, pz, tx, ty, tz) + patch_offsets
        gradient = tl.load(source, readable, 0.0).to(tl.float32)
        choice = tl.load(codes + x * plane_size + offsets, readable, 0) >> 4
        previous += tl.where(choice == 0, gradient, 0.0)
        tl.store(planes + (x - 1) * plane_size + offsets, previous.to(planes.dtype.element_ty), writable)
        previous, current = current + tl.where(choice == 1, gradient, 0.0), tl.where(choice == 2, gradient, 0.0)


@triton.jit(do_not_specialize=["ny", "nz", "groups"])
def _gather_plane_kernel(volumes, planes, codes, ny, nz, groups, width: tl.constexpr):
    """Sum, for each position, the gradients of the nine in-plane maxima that selected it."""
    index, channels = _get_vector_indices(), groups * width
    y, z, offsets = index // groups // nz, index // groups % nz, index * width + tl.arange(0, width)[None, :]
    start = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * ny * nz * channels
    total = tl.zeros(offsets.shape, tl.float32)
    for tap in tl.static_range(9):
        shift = start + ((tap // 3 - 1) * nz + tap % 3 - 1) * channels
        readable = (y < ny) & _has_neighbour(y, z, ny, nz, tap)
        choice = tl.load(codes + shift + offsets, readable, _NO_CHOICE) & 15
        gradient = tl.load(planes + shift + offsets, readable, 0.0).to(tl.float32)
        total += tl.where(choice == 8 - tap, gradient, 0.0)
    tl.store(volumes + start + offsets, total.to(volumes.dtype.element_ty), y < ny)
