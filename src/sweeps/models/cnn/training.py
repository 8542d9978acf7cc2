"""Trains one fold's network under Lightning, with checkpoints, and applies a trained one.

Shuffling, dropout and augmentation depend on the fold's seed and the epoch, so resuming does not change the result.
"""

import gc
import time
from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy

from sweeps.core.targets import merge_contrasts
from sweeps.models.cnn.hyperparameters import CnnParameters, CnnSettings
from sweeps.models.cnn.inputs import InputLoader, get_gpu_dtype
from sweeps.models.cnn.network import Batch, Network, Patches
from sweeps.models.devices import GraphedFunction, copy_to_device, get_device, use_exact_convolutions
from sweeps.models.history import Checkpoint, Curves, convert_curves, judge_epoch, record_epoch, summarise_outputs
from sweeps.models.live_progress import ProgressWriter
from sweeps.models.losses import compute_losses
from sweeps.models.trainer import split_batches, train_module
from sweeps.models.volumes import compute_mean_and_std, get_image, sample_attribution_rows
from sweeps.sets import Floats, Ints, Relevance, Subjects, TrainingSet
from sweeps.sets.splits import select_validation_rows


class TrainingStep(NamedTuple):
    indices: Ints
    random: np.random.Generator
    ends_epoch: bool


class FoldTraining(LightningModule):
    """Trains one fold's network. All classes have equal weight in the loss and in the accuracies."""

    def __init__(self, settings: CnnSettings, training: TrainingSet) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings, self.training_set = settings, training
        self.validation_indices = select_validation_rows(training, settings.validation)
        self.train_indices = np.delete(np.arange(len(training)), self.validation_indices)
        rows, self.means, self.scales = training.subjects.rows[self.train_indices], {}, {}
        for name, source in training.subjects.features.items():
            # One scale for the entire map makes results independent of its units.
            self.means[name], std = compute_mean_and_std(source, rows)
            self.scales[name] = float(np.sqrt(np.square(std, dtype=np.float64).mean())) or 1.0
        self.network = Network([mean.shape for mean in self.means.values()], settings, training.target.output_count)
        self.network.initialise_weights(training.random(0, 1))
        self.inputs = InputLoader(
            training.subjects, self.means, self.scales, self.network.to(get_device()), training=True
        )
        self.sample_weights = training.balancing_weights()
        self.curves: Curves = {}
        self.best_state: dict[str, Tensor] = {}
        self.logits = np.zeros((len(training), training.target.output_count))
        self._epoch_logits: list[tuple[Ints, Tensor]] = []  # read after the epoch, so that a GPU never waits
        self._graphed_update = GraphedFunction(self._update_weights, get_device())
        self._graphed_logits = GraphedFunction(self._compute_logits, get_device())
        self.checkpoint, self._resumed_adam_state = Checkpoint(training.scratch, "cnn"), None
        if content := self.checkpoint.load():
            self.network.load_state_dict(content["network"])
            self.best_state, self.curves, self._resumed_adam_state = content["best"], content["curves"], content["adam"]
        self._start_time = time.monotonic()
        self._progress = ProgressWriter(training.scratch)
        self._step_count = 0

    @property
    def epoch(self) -> int:
        return len(self.curves.get("train_loss", ()))

    def iterate_steps(self) -> Iterator[TrainingStep]:
        """Yield the remaining steps.

        Lightning prefetches one, so the first epoch is fixed here and `training_step` decides when to stop.
        """
        for epoch in range(self.epoch, self.settings.epochs):
            batches = split_batches(
                self.training_set.random(1, epoch).permutation(self.train_indices), self.settings.batch_size
            )
            for batch_index, indices in enumerate(batches):
                yield TrainingStep(
                    indices, self.training_set.random(2, epoch, batch_index), batch_index == len(batches) - 1
                )

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = list(self.network.parameters())
        groups: list[dict[str, Any]] = [
            {
                "params": [parameter for parameter in parameters if parameter.ndim == 2],
                "weight_decay": self.settings.l2,
            },
            {"params": [parameter for parameter in parameters if parameter.ndim == 1]},
        ]
        self.adam = torch.optim.Adam(groups, self.settings.learning_rate, fused=True, capturable=parameters[0].is_cuda)
        if self._resumed_adam_state:
            self.adam.load_state_dict({**self.adam.state_dict(), "state": self._resumed_adam_state})
        self._start_time = time.monotonic()
        return self.adam

    def training_step(self, step: TrainingStep) -> None:
        settings, indices, device = self.settings, step.indices, self.network.output.device
        dropout_mask = (step.random.random((len(indices), settings.dense)) >= settings.dropout) / (1 - settings.dropout)
        row_data = np.column_stack([self.training_set.labels[indices], self.sample_weights[indices], dropout_mask])
        tensors = _flatten_batches(self.inputs.load_batch(indices, step.random if settings.augment else None))
        self._epoch_logits.append((indices, self._graphed_update(copy_to_device(row_data, device), *tensors).clone()))
        self._write_progress()
        if step.ends_epoch:
            self._end_epoch()

    def _update_weights(self, row_data: Tensor, *tensors: Tensor) -> Tensor:
        """Run one optimiser step and return the logits. `row_data` has the columns label, weight and dropout mask."""
        logits = self._compute_logits(*tensors, dropout_mask=row_data[:, 2:].to(self.network.output.dtype))
        self.adam.zero_grad()
        if logits.shape[1] == 1:
            losses = compute_losses(logits, row_data[:, :1])[0]
        else:
            losses = cross_entropy(logits, row_data[:, 0].long(), reduction="none")
        (losses * row_data[:, 1]).mean().backward()
        self.adam.step()
        return logits.detach()

    def _compute_logits(self, *tensors: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
        batches: list[Batch] = list(tensors)
        if self.inputs.uses_fast_path:
            patches = list(map(Patches, tensors[::2], tensors[1::2]))
            size = len(patches) // len(self.means)
            batches = list(batched(patches, size) if tensors[0].is_cpu else patches)
        with _use_mixed_precision(self.inputs):
            return self.network(batches, dropout_mask).to(self.network.output.dtype)

    def finalise_parameters(self) -> CnnParameters:
        """Return the trained parameters, with batch norm's statistics recomputed over the training subjects."""
        del self._graphed_update, self._graphed_logits  # they hold this module, and their graphs hold GPU memory
        network = self.network.train()
        network.load_state_dict(self.best_state or network.state_dict())
        for norm in (norm for branch in network.branches for norm in branch.norms):
            norm.reset_running_stats()
            norm.momentum = None
        order = self.training_set.random(0, 2).permutation(self.train_indices)
        with torch.no_grad(), _use_mixed_precision(self.inputs):
            for indices in np.array_split(order, len(split_batches(order, self.settings.batch_size))):
                network(self.inputs.load_batch(indices))
        weights = {name: values.cpu().numpy() for name, values in network.state_dict().items()}
        return CnnParameters(self.settings, self.means, self.scales, weights, convert_curves(self.curves))

    def _end_epoch(self) -> None:
        if len(self.validation_indices):
            self.network.eval()
            with torch.no_grad():
                for batch in split_batches(self.validation_indices, self.settings.batch_size):
                    logits = self._graphed_logits(*_flatten_batches(self.inputs.load_batch(batch)))
                    self._epoch_logits.append((batch, logits.clone()))
            self.network.train()
        indices, epoch_logits = zip(*self._epoch_logits, strict=True)
        self.logits[np.concatenate(indices)], self._epoch_logits = torch.cat(epoch_logits).cpu().numpy(), []
        train, validation = (
            summarise_outputs(torch.from_numpy(self.logits[rows]), self.training_set.take(rows)) if len(rows) else []
            for rows in (self.train_indices, self.validation_indices)
        )
        record_epoch(self.curves, self.logits.shape[1], train, validation)
        if self.settings.patience and judge_epoch(self.curves, self.settings.patience)[0]:
            self.best_state = {name: values.clone() for name, values in self.network.state_dict().items()}
        self.trainer.should_stop = self.settings.should_stop(self.curves)
        self.checkpoint.save_if_due(self._create_checkpoint)

    def _write_progress(self) -> None:
        """Write the elapsed time and the estimated time of all epochs, as the stopping epoch is not known."""
        now, steps_per_epoch = time.monotonic(), len(split_batches(self.train_indices, self.settings.batch_size))
        self._step_count += 1
        if self._step_count in (1, steps_per_epoch + 1):  # the first step compiles, and the first epoch reads the maps
            self._start_time, self._first_timed_step = now, self._step_count
        elif self._progress.is_due():
            epoch_seconds = (now - self._start_time) / (self._step_count - self._first_timed_step) * steps_per_epoch
            self._progress.write(
                self.curves, spent=epoch_seconds * self.epoch, total=epoch_seconds * self.settings.epochs
            )

    def _create_checkpoint(self) -> dict[str, Any]:
        states = {"network": self.network.state_dict(), "adam": self.adam.state_dict()["state"]}
        return {**states, "best": self.best_state, "curves": self.curves}


def fit_network(settings: CnnSettings, training: TrainingSet) -> CnnParameters:
    module = FoldTraining(settings, training)
    if module.epoch < settings.epochs and not settings.should_stop(module.curves):
        with use_exact_convolutions():
            train_module(module, module.iterate_steps())
        gc.collect()  # or the trainer would keep this fold's inputs in memory during the next
    return module.finalise_parameters()


@torch.no_grad()
@use_exact_convolutions()
def score_subjects(fitted: CnnParameters, subjects: Subjects) -> Floats:
    inputs = _restore_network(fitted, subjects)
    batches = split_batches(np.arange(len(subjects)), fitted.model.batch_size)
    return np.concatenate([inputs.network(inputs.load_batch(batch)).double().cpu().numpy() for batch in batches])


@use_exact_convolutions()
def compute_relevance(fitted: CnnParameters, training: TrainingSet) -> dict[str, Relevance]:
    """Return the summed change of the score for one standard deviation of each voxel."""
    inputs = _restore_network(fitted, training.subjects)
    network = inputs.network.requires_grad_(False)
    target = training.target
    totals = {name: np.zeros((len(target.contrasts), *mean.shape), mean.dtype) for name, mean in fitted.means.items()}
    for index in sample_attribution_rows(training):
        volumes = [inputs.load_volume(name, index)[None].requires_grad_() for name in totals]
        outputs = network(volumes)[0]
        for row, contrast in enumerate(torch.from_numpy(target.contrasts).to(outputs) @ outputs):
            for total, gradient in zip(
                totals.values(), torch.autograd.grad(contrast, volumes, retain_graph=True), strict=True
            ):
                total[row] += gradient[0].cpu().numpy()
    relevance = {}
    for name, source in training.subjects.features.items():
        image = get_image(source)
        std = compute_mean_and_std(source, training.subjects.rows)[1]
        values = (merge_contrasts(totals[name]) * std / fitted.scales[name]).ravel()
        relevance[name] = Relevance(values if image.mask is None else values[image.mask])
    return relevance


def _restore_network(fitted: CnnParameters, subjects: Subjects) -> InputLoader:
    """Return a loader for `subjects` whose `network` has the `fitted` weights, in evaluation mode."""
    network = Network([mean.shape for mean in fitted.means.values()], fitted.model, len(fitted.weights["output_bias"]))
    network.load_state_dict({name: torch.tensor(values) for name, values in fitted.weights.items()})
    return InputLoader(subjects, fitted.means, fitted.scales, network.to(get_device()).eval(), training=False)


def _flatten_batches(batches: list[Batch]) -> list[Tensor]:
    """Return the tensors of the branches' batches in order, as a `GraphedFunction` takes them."""

    def flatten(item: Any) -> list[Tensor]:
        return [item] if isinstance(item, Tensor) else [tensor for part in item for tensor in flatten(part)]

    return flatten(batches)


def _use_mixed_precision(inputs: InputLoader) -> torch.autocast:
    """Return the autocast context for the general path on a GPU. The fast path uses the dtype of its patches."""
    device = inputs.network.output.device
    enabled = device.type == "cuda" and not inputs.uses_fast_path and get_gpu_dtype() == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)
