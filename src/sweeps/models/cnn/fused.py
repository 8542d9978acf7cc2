"""The CPU's fast path. At stride 3 a convolution is one matrix product on patches, which the pooling layer writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeps.models.cnn import kernels
from sweeps.models.cnn.geometry import Window
from sweeps.models.cnn.products import multiply_tall, sum_outer_products


class Pool:
    """ReLU and pooling before `window`. It reuses its buffers, since allocation costs more than the arithmetic."""

    def __init__(self, window: Window, channels: int, subject_count: int, dtype: torch.dtype) -> None:
        kernels.synchronise_thread_counts()
        (x, y, z), taps = window.inputs, window.taps
        self.window, self.channels, self.padding_before = window, channels, np.array(window.padding_before)
        self.volume_shape = (-1, x, y, z * channels)
        self.patch_shape = (-1, *window.outputs, taps[0], taps[1], taps[2] * channels)
        self.patches = _allocate_zeros((subject_count, window.position_count, window.size * channels), dtype)
        self.codes = _allocate_zeros((subject_count, x, (y + 2) * (z + 2) * channels), torch.uint8).numpy()
        self.block_size = min(subject_count, torch.get_num_threads())
        self.workspace = torch.zeros(2, self.block_size, 7, self.codes.shape[2], dtype=dtype).numpy()

    def forward(self, volumes: Tensor, start: int = 0) -> Tensor:
        """Convert `volumes`, (subjects, positions, channels), to the patches of the batch's rows from `start` on."""
        values, patches = volumes.view(self.volume_shape).numpy(), self.patches[start : start + len(volumes)]
        targets, codes = patches.view(self.patch_shape).numpy(), self.codes[start:]
        for block in self.split_subjects(len(volumes)):
            kernels.pool(
                values[block], self.channels, self.padding_before, targets[block], codes[block], self.workspace[0]
            )
        return patches

    def backward(self, grad_patches: Tensor, grad_volumes: Tensor, start: int = 0) -> Tensor:
        sources, targets = grad_patches.view(self.patch_shape).numpy(), grad_volumes.view(self.volume_shape).numpy()
        for block in self.split_subjects(len(targets)):
            kernels.unpool(
                sources[block],
                self.channels,
                self.padding_before,
                targets[block],
                self.codes[start:][block],
                self.workspace[1],
            )
        return grad_volumes

    def split_subjects(self, subject_count: int) -> list[slice]:
        return [
            slice(start, min(start + self.block_size, subject_count))
            for start in range(0, subject_count, self.block_size)
        ]


class PoolFunction(torch.autograd.Function):
    """Makes a `Pool` or a `GpuPool` differentiable."""

    @staticmethod
    def forward(ctx: Any, volumes: Tensor, pool: Any) -> Tensor:
        ctx.pool, ctx.shape = pool, volumes.shape
        return pool.forward(volumes.detach()).detach()

    @staticmethod
    def backward(ctx: Any, grad_patches: Tensor) -> tuple[Tensor, None]:
        return ctx.pool.backward(grad_patches.contiguous(), grad_patches.new_empty(ctx.shape)), None


class Stem(Pool):
    """The first pooling layer, with buffers for the volumes and patch gradients of one block of subjects."""

    def __init__(self, window: Window, channels: int, subject_count: int, dtype: torch.dtype) -> None:
        super().__init__(window, channels, subject_count, dtype)
        self.volumes = _allocate_zeros((self.block_size, int(np.prod(window.inputs)), channels), dtype)
        self.grad_patches = _allocate_zeros((self.block_size, *self.patches.shape[1:]), dtype)


class FirstTwoLayers(torch.autograd.Function):
    """Computes pool(inputs @ first) @ second in blocks of subjects, while their volumes are in the CPU cache."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, inputs: Sequence[Tensor], stem: Stem) -> Tensor:
        ctx.first, ctx.second, ctx.inputs, ctx.stem = first.detach(), second.detach(), inputs, stem
        sums = first.new_empty(len(inputs), stem.window.position_count, second.shape[1])
        for block in stem.split_subjects(len(inputs)):
            for patches, volume in zip(inputs[block], stem.volumes, strict=False):
                multiply_tall(patches, ctx.first, volume)
            pooled = stem.forward(stem.volumes[: len(inputs[block])], block.start)
            multiply_tall(pooled.flatten(0, 1), ctx.second, sums[block].flatten(0, 1))
        return sums

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, Tensor, None, None]:
        stem, inputs, grad_sums = ctx.stem, ctx.inputs, grad_sums.contiguous()
        grad_first = torch.zeros_like(ctx.first)
        for block in stem.split_subjects(len(inputs)):
            grad_patches = stem.grad_patches[: len(inputs[block])]
            multiply_tall(grad_sums[block].flatten(0, 1), ctx.second.T, grad_patches.flatten(0, 1))
            grad_volumes = stem.backward(grad_patches, stem.volumes[: len(grad_patches)], block.start)
            for patches, grad_volume in zip(inputs[block], grad_volumes, strict=True):
                grad_first += sum_outer_products(patches, grad_volume)
        return (
            grad_first,
            sum_outer_products(stem.patches[: len(inputs)].flatten(0, 1), grad_sums.flatten(0, 1)),
            None,
            None,
        )


def _allocate_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return zeros allocated by NumPy, which requests huge pages from the operating system."""
    return torch.from_numpy(np.zeros(shape, torch.empty(0, dtype=dtype).numpy().dtype))
