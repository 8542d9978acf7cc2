"""Runs one trial batch of a user's module before any training, so that a mistake in its YAML gets one message."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from lightning.pytorch import LightningModule

from sweeps.core.errors import InputError, describe_error
from sweeps.execution.devices import use_device
from sweeps.models.torch_module import batched
from sweeps.models.torch_module.hyperparameters import DEFAULT_OPTIMIZER, ModuleSettings
from sweeps.models.torch_module.inputs import FoldData
from sweeps.models.torch_module.networks import build_module, seed_generators
from sweeps.models.torch_module.single import train_fold
from sweeps.sets import TrainingSet

_VOLUME_COUNT = 2


@use_device("cpu")
def run_trial_batch(settings: ModuleSettings, training: TrainingSet) -> str | None:
    """Raise `InputError` if the module cannot be built or trained on these shapes. Return a notice, if there is one."""
    name, fold = settings.module.target, FoldData.create(training, settings.input_type, settings.validation)
    with _report_errors(f"model.module: {name} cannot be built"):
        module = build_module(settings.module, fold)
    is_lightning = isinstance(module, LightningModule)
    if any(cls.__module__.startswith("pytorch_lightning") for cls in type(module).__mro__):
        raise InputError(f"{name} is built on the package pytorch_lightning. Import lightning.pytorch in its place.")
    if is_lightning and (settings.scheduler or settings.optimizer != DEFAULT_OPTIMIZER):
        raise InputError(f"{name} configures its own optimiser, so model.optimizer and model.scheduler do not apply.")
    size = _VOLUME_COUNT if fold.scaling.is_volume else max(2, settings.batch_size)
    inputs = torch.from_numpy(fold.scaling.read_inputs(training.subjects.take(fold.train_indices[:size])))
    shape, expected_shape = tuple(inputs.shape), (len(inputs), training.target.output_count)
    with _report_errors(f"model.module: {name} fails on a batch of shape {shape}"), seed_generators(0), torch.no_grad():
        outputs = module(inputs)
    output_shape = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
    if output_shape != expected_shape and (*output_shape, 1) != expected_shape:
        raise InputError(
            f"model.module: for a batch of shape {shape}, {name} returns {output_shape}, and this label needs "
            f"{expected_shape}. Set its last layer's size to ${{shape:output_count}}."
        )
    notice = None
    if batched.is_candidate(settings, module):
        if not (obstacle := batched.find_obstacle(settings, fold)):
            return None
        notice = f"{name} trains one fold at a time, which is slower, as {obstacle}."
    with _report_errors(f"model: {name} fails in a training step, with x of shape {shape}"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size")  # broadcasting would train on a wrong loss
        train_fold(replace(settings, batch_size=size), fold, max_epochs=1, limit_train_batches=1)
    return notice


@contextmanager
def _report_errors(context: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a user's code may raise anything
        raise InputError(f"{context}: {describe_error(error)}") from None
