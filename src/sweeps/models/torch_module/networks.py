"""Builds a user's module for a fold, and applies a trained one."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from sweeps.core.blueprints import Blueprint
from sweeps.core.errors import InputError
from sweeps.core.targets import merge_contrasts
from sweeps.models.devices import copy_to_device, get_device, use_exact_convolutions
from sweeps.models.torch_module.inputs import FoldData, InputScaling
from sweeps.models.volumes import compute_mean_and_std, get_image, sample_attribution_rows
from sweeps.sets import Floats, Relevance, Subjects, TrainingSet

type Weights = dict[str, Floats]

_MAX_BATCH_VALUES = 1_000_000  # of the inputs that are scored at once
_VECTOR_ATTRIBUTION_COUNT = 512


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python during the block, and restore them afterwards."""
    with isolate_rng(include_cuda=get_device(supports_mps=True).type == "cuda"):
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


def build_module(blueprint: Blueprint, fold: FoldData) -> nn.Module:
    """Return a new module on the CPU. Its initial weights depend only on the fold's seed."""
    with seed_generators(fold.construction_seed):
        module = blueprint.build(fold.shapes)
        if not isinstance(module, nn.Module):
            raise InputError(f"model.module._target_: {blueprint.target} does not give a torch.nn.Module.")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            module.eval()(torch.zeros(1, *fold.scaling.centre.shape))
    return module.train()


def compute_outputs(module: Any, inputs: Tensor) -> Tensor:
    """Return `module(inputs)` as (batch, outputs). A module may give one number as (batch,)."""
    outputs = module(inputs)
    return outputs[:, None] if outputs.ndim == 1 else outputs


def copy_weights(state: Mapping[str, Tensor]) -> Weights:
    return {name: values.detach().cpu().numpy().copy() for name, values in state.items()}


def restore_module(blueprint: Blueprint, shapes: Mapping[str, Any], weights: Weights, seed: int) -> nn.Module:
    """Rebuild a module with its original `seed`, which also restores random values outside its `state_dict`."""
    with seed_generators(seed):
        module = blueprint.build(shapes)
    try:
        module.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    except RuntimeError as error:
        raise InputError(f"{blueprint.target} has changed since it was trained: {error}") from None
    return module.to(get_device(supports_mps=True)).eval()


@torch.no_grad()
@use_exact_convolutions()
def score_subjects(module: nn.Module, scaling: InputScaling, subjects: Subjects) -> Floats:
    outputs = [compute_outputs(module, inputs).cpu().numpy() for inputs in _iterate_inputs(scaling, subjects)]
    return np.concatenate(outputs).astype(np.float64)


@use_exact_convolutions()
def compute_relevance(module: nn.Module, scaling: InputScaling, training: TrainingSet) -> dict[str, Relevance]:
    """Return the summed change of the score for one standard deviation of each input."""
    rows = sample_attribution_rows(training, *([] if scaling.is_volume else [_VECTOR_ATTRIBUTION_COUNT]))
    contrasts = torch.from_numpy(training.target.contrasts)
    totals = np.zeros((len(contrasts), *scaling.centre.shape), np.float32)
    for inputs in _iterate_inputs(scaling, training.subjects.take(rows)):
        outputs = compute_outputs(module.requires_grad_(False), inputs.requires_grad_()).sum(0)
        for total, contrast in zip(totals, contrasts.to(outputs) @ outputs, strict=True):
            if contrast.requires_grad:
                total += torch.autograd.grad(contrast, inputs, retain_graph=True)[0].sum(0).cpu().numpy()
    gradient, subjects = merge_contrasts(totals) / scaling.scale, training.subjects
    if not scaling.is_volume:
        return subjects.split_by_feature(gradient * subjects.matrix().std(axis=0))
    relevance = {}
    for channel, (name, source) in zip(gradient, subjects.features.items(), strict=True):
        values, mask = (channel * compute_mean_and_std(source, subjects.rows)[1]).ravel(), get_image(source).mask
        relevance[name] = Relevance(values if mask is None else values[mask])
    return relevance


def _iterate_inputs(scaling: InputScaling, subjects: Subjects) -> Iterator[Tensor]:
    size = max(1, _MAX_BATCH_VALUES // scaling.centre.size)
    for indices in np.split(np.arange(len(subjects)), range(size, len(subjects), size)):
        yield copy_to_device(scaling.read_inputs(subjects.take(indices)), get_device(supports_mps=True))
