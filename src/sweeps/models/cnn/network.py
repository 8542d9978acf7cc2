"""The network. Each branch has a fast path for the default strides, and a general one on the same weights."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sweeps.models.cnn.fused import FirstTwoLayers, Pool, PoolFunction, Stem
from sweeps.models.cnn.geometry import GPU_ALIGNMENT, Shape, Window
from sweeps.models.cnn.hyperparameters import CnnSettings


class Patches(NamedTuple):
    """The first convolution's input, (positions, taps + 1) with a last column of ones, and its XᵀX.

    On a GPU it holds a full batch: (subjects, positions, taps + 1, padded with zeros), and the sum of their XᵀX.
    """

    values: Tensor
    moments: Tensor


type Batch = Tensor | Patches | Sequence[Patches]  # volumes (subjects, x, y, z), or their patches for the fast path


class Branch(nn.Module):
    """One map's convolutional blocks, and its rows of the dense layer's matrix.

    A matrix is (taps · channels in, channels out). Convolutions have no bias, as batch norm would remove it.
    """

    def __init__(self, shape: Shape, settings: CnnSettings) -> None:
        super().__init__()
        self.settings, self.windows, self.pool_windows = settings, [], []
        for _ in settings.filters:
            self.windows.append(Window.from_stride(shape, settings.conv_stride))
            self.pool_windows.append(Window.from_stride(self.windows[-1].outputs, settings.pool_stride))
            shape = self.pool_windows[-1].outputs
        self.windows.append(Window.for_dense_layer(shape))
        self.channels = list(pairwise([1, *settings.filters, settings.dense]))
        shapes = [(window.size * a, b) for window, (a, b) in zip(self.windows, self.channels, strict=True)]
        self.matrices = nn.ParameterList(torch.zeros(shape) for shape in shapes)
        self.norms: Sequence[nn.BatchNorm1d] = nn.ModuleList(map(nn.BatchNorm1d, settings.filters))  # type: ignore[assignment]
        self._pools: list[Pool] = []

    def forward(self, batch: Batch) -> Tensor:
        if isinstance(batch, Tensor):
            return self._forward_general(batch)
        return self._forward_fast_gpu(batch) if isinstance(batch, Patches) else self._forward_fast_cpu(batch)

    def extract_patches(self, volume: Tensor) -> Patches:
        """Return the first convolution's patches of `volume`, and their moments."""
        window = self.windows[0]
        split_shape = [size for pair in zip(window.outputs, window.taps, strict=True) for size in pair]
        values = volume.new_ones(*window.outputs, window.size + 1)
        padded = functional.pad(volume, window.padding).view(split_shape)
        values[..., :-1].unflatten(3, window.taps).copy_(padded.permute(0, 2, 4, 1, 3, 5))
        values = values.flatten(0, 2)
        return Patches(values, (values.T @ values).double())

    def extract_gpu_patches(self, volume: Tensor, dtype: torch.dtype) -> Patches:
        """Return the patches of `volume` in `dtype`, with rows padded to a multiple of `GPU_ALIGNMENT`."""
        values, moments = self.extract_patches(volume)
        return Patches(functional.pad(values.to(dtype), (0, -values.shape[1] % GPU_ALIGNMENT)), moments)

    def _forward_general(self, volumes: Tensor) -> Tensor:
        values = volumes.unsqueeze(1)
        for window, pool, matrix, norm in zip(self.windows, self.pool_windows, self.matrices, self.norms, strict=False):
            kernel = matrix.view(*window.taps, -1, matrix.shape[1]).permute(4, 3, 0, 1, 2)
            kernel = kernel.contiguous(memory_format=torch.channels_last_3d)
            values = functional.conv3d(functional.pad(values, window.padding), kernel, stride=self.settings.conv_stride)
            rows = values.permute(0, 2, 3, 4, 1)
            values = norm(rows.flatten(0, 3)).relu_().view(rows.shape).permute(0, 4, 1, 2, 3)
            max_pool = functional.max_pool3d if values.is_cpu else max_pool_by_axis
            values = max_pool(functional.pad(values, pool.padding), pool.taps, self.settings.pool_stride)
        return values.permute(0, 2, 3, 4, 1).flatten(1) @ self.matrices[-1]

    def _forward_fast_cpu(self, batch: Sequence[Patches]) -> Tensor:
        first, second = self.matrices[0], self.matrices[1]
        if not self._pools or len(self._pools[0].patches) < len(batch):
            sizes = zip(self.windows[1:], self.settings.filters, strict=True)
            capacity = max(len(batch), self.settings.batch_size)
            self._pools = [(Pool if i else Stem)(*size, capacity, first.dtype) for i, size in enumerate(sizes)]
        first = self._fuse_batch_norm(first, torch.stack([patches.moments for patches in batch]).sum(0))
        sums = FirstTwoLayers.apply(first, second, [patches.values for patches in batch], self._pools[0])
        return self._apply_later_layers(sums, self._pools[1:])

    def _forward_fast_gpu(self, batch: Patches) -> Tensor:
        from sweeps.models.cnn.gpu_kernels import GpuPool

        values, (channels, *later_channels) = batch.values, self.settings.filters
        padding = -channels % GPU_ALIGNMENT
        first = self._fuse_batch_norm(self.matrices[0], batch.moments)
        first = functional.pad(first, (0, padding, 0, values.shape[2] - len(first))).to(values.dtype)
        second = functional.pad(self.matrices[1].unflatten(0, (-1, channels)), (0, 0, 0, padding)).flatten(0, 1)
        # One product for each x plane, so that the long sum in the weights' gradient is shared between the cores.
        planes = values.view(len(values) * self.windows[0].outputs[0], -1, values.shape[2])
        volumes = torch.bmm(planes, first.expand(len(planes), -1, -1)).view(*values.shape[:2], -1)
        sums = PoolFunction.apply(volumes, GpuPool(self.windows[1], channels + padding)) @ second.to(values.dtype)
        return self._apply_later_layers(sums, list(map(GpuPool, self.windows[2:], later_channels)))

    def _apply_later_layers(self, sums: Tensor, pools: Sequence[Any]) -> Tensor:
        """Apply the layers after the second, whose pre-activations are `sums`, (subjects, positions, channels)."""
        for norm, pool, matrix in zip(list(self.norms)[1:], pools, list(self.matrices)[2:], strict=True):
            normalised = norm(sums.flatten(0, 1)).view(sums.shape)
            sums = (normalised.relu() if sums.shape[1] == 1 else PoolFunction.apply(normalised, pool)) @ matrix.to(
                sums.dtype
            )
        return sums[:, 0]

    def _fuse_batch_norm(self, matrix: Tensor, moments: Tensor) -> Tensor:
        """Return the first convolution and its batch norm as one matrix. Batch statistics follow from `moments`."""
        norm = self.norms[0]
        assert norm.running_mean is not None
        assert norm.running_var is not None
        assert norm.num_batches_tracked is not None
        mean, variance = norm.running_mean, norm.running_var
        if self.training:
            count, centre = moments[-1, -1], moments[-1, :-1] / moments[-1, -1]
            covariance = (moments[:-1, :-1] / count - torch.outer(centre, centre)).to(matrix.dtype)
            mean, variance = centre.to(matrix.dtype) @ matrix, (covariance @ matrix * matrix).sum(0).clamp(min=0)
            with torch.no_grad():
                momentum = norm.momentum or 1 / float(norm.num_batches_tracked + 1)
                norm.num_batches_tracked += 1
                norm.running_mean.lerp_(mean, momentum)
                norm.running_var.lerp_(variance * (count / (count - 1)), momentum)
        scale = norm.weight * (variance + norm.eps).rsqrt()
        return torch.cat([matrix * scale, (norm.bias - mean * scale)[None]])


def max_pool_by_axis(values: Tensor, taps: Shape, stride: int) -> Tensor:
    """Return `max_pool3d`'s result as three 1D maxima. Its gradient on a GPU is then deterministic."""
    for axis in (4, 3, 2):
        first, *others = values.unfold(axis, taps[axis - 2], stride).unbind(-1)
        values = reduce(lambda best, candidate: torch.where(best >= candidate, best, candidate), others, first)
    return values


class Network(nn.Module):
    def __init__(self, shapes: Sequence[Shape], settings: CnnSettings, output_count: int = 2) -> None:
        super().__init__()
        self.branches: Sequence[Branch] = nn.ModuleList(Branch(shape, settings) for shape in shapes)  # type: ignore[assignment]
        self.dense_bias = nn.Parameter(torch.zeros(settings.dense))
        self.output = nn.Parameter(torch.zeros(settings.dense, output_count))
        self.output_bias = nn.Parameter(torch.zeros(output_count))

    @torch.no_grad()
    def initialise_weights(self, random: np.random.Generator) -> None:
        """Apply Glorot uniform initialisation. A kernel's fan-in and fan-out count all 27 taps."""
        dense_input_count = sum(len(branch.matrices[-1]) for branch in self.branches)
        fans = {self.output: sum(self.output.shape)}
        for branch in self.branches:
            fans |= {matrix: 27 * sum(pair) for matrix, pair in zip(branch.matrices, branch.channels, strict=True)}
            fans[branch.matrices[-1]] = dense_input_count + len(self.dense_bias)
        for matrix, fan in fans.items():
            matrix.copy_(torch.from_numpy(random.random(matrix.shape, np.float32))).sub_(0.5).mul_(2 * (6 / fan) ** 0.5)

    def forward(self, batches: Sequence[Batch], dropout_mask: Tensor | None = None) -> Tensor:
        """Return the logits. `dropout_mask` is already scaled."""
        hidden = sum((branch(batch) for branch, batch in zip(self.branches, batches, strict=True)), self.dense_bias)
        return (hidden if dropout_mask is None else hidden * dropout_mask) @ self.output + self.output_bias
