"""Loads subjects' maps for the network, centred and scaled, and caches them up to a memory limit."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sweeps.models.cnn.network import Batch, Branch, Network, Patches
from sweeps.models.devices import copy_to_device, get_memory_budget, has_triton
from sweeps.models.volumes import MAX_CACHED_BYTES, read_volume
from sweeps.sets import Floats, Ints, Subjects

MAX_SHIFT_VOXELS = 2
MAX_GAIN_CHANGE = 0.1


def get_gpu_dtype() -> torch.dtype:
    """Return the type that a GPU trains in: bfloat16 where native, whose range needs no scaling of gradients."""
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32


class InputLoader:
    """Loads batches. With `training`, inputs are cached; without it, a GPU uses the general path, in float32."""

    def __init__(
        self,
        subjects: Subjects,
        means: Mapping[str, Floats],
        scales: Mapping[str, float],
        network: Network,
        training: bool,
    ) -> None:
        self.subjects, self.means, self.scales, self.network = subjects, means, scales, network
        self.training = training
        self._cache: dict[str, dict[int, Tensor | Patches]] = {name: {} for name in means}

    @property
    def uses_fast_path(self) -> bool:
        is_supported = self.network.branches[0].settings.supports_fast_path
        return is_supported and (self.network.output.is_cpu or (self.training and has_triton()))

    def load_volume(self, name: str, index: int) -> Tensor:
        values = read_volume(self.subjects.features[name], self.subjects.rows[index])
        values -= self.means[name]
        values /= self.scales[name]
        return copy_to_device(values, self.network.output.device).to(self.network.output)

    def load_batch(self, indices: Ints, random: np.random.Generator | None = None) -> list[Batch]:
        """Return one batch per map for the subjects at `indices`.

        With `random`, all maps of a subject get the same shift of up to 2 voxels and the same scaling of up to 10%.
        """
        augmentations = None
        if random:
            shifts = random.integers(-MAX_SHIFT_VOXELS, MAX_SHIFT_VOXELS + 1, (len(indices), 3)).tolist()
            augmentations = list(
                zip(
                    shifts, random.uniform(1 - MAX_GAIN_CHANGE, 1 + MAX_GAIN_CHANGE, len(indices)).tolist(), strict=True
                )
            )
        batches: list[Batch] = []
        for name, branch in zip(self.means, self.network.branches, strict=True):
            items = [self._load_item(name, branch, index) for index in indices.tolist()]
            volumes = [item for item in items if isinstance(item, Tensor)]
            if augmentations:
                volumes = [
                    volume.roll(shift, (0, 1, 2)).mul_(gain)
                    for volume, (shift, gain) in zip(volumes, augmentations, strict=True)
                ]
            patches = [item for item in items if isinstance(item, Patches)]
            batches.append(
                _collate(patches or [self._extract_patches(branch, volume) for volume in volumes])
                if self.uses_fast_path
                else torch.stack(volumes)
            )
        return batches

    def _extract_patches(self, branch: Branch, volume: Tensor) -> Patches:
        return branch.extract_patches(volume) if volume.is_cpu else branch.extract_gpu_patches(volume, get_gpu_dtype())

    def _load_item(self, name: str, branch: Branch, index: int) -> Tensor | Patches:
        cache = self._cache[name]
        if index in cache:
            return cache[index]
        volume = self.load_volume(name, index)
        item = self._extract_patches(branch, volume) if self.uses_fast_path and not branch.settings.augment else volume
        if self.training and (len(cache) + 1) * volume.nbytes < self._max_cached_bytes:
            cache[index] = item
        return item

    @cached_property
    def _max_cached_bytes(self) -> float:
        """The cache limit for each map."""
        return get_memory_budget() / 3 / len(self.means) if self.network.output.is_cuda else MAX_CACHED_BYTES


def _collate(patches: list[Patches]) -> Batch:
    if patches[0].values.is_cpu:
        return patches
    values, moments = zip(*patches, strict=True)
    return Patches(torch.stack(values), torch.stack(moments).sum(0))
