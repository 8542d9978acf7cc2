"""A batch of folds' perceptrons as one Lightning module.

Tensors have a leading fold axis, and a fold's weights are one flat row. Each fold has a separate random generator and
stopping epoch, and finished folds are removed from the batch. Narrower folds are padded with inputs of 0, and shorter
ones with rows of weight 0. Gradients are computed explicitly, as autograd's overhead would exceed the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim.adam import adam

from sweeps.core.files import compute_digest
from sweeps.models.dense import Layers
from sweeps.models.devices import get_device
from sweeps.models.history import Checkpoint, Curves, convert_curves, judge_epoch, record_epoch
from sweeps.models.live_progress import ProgressWriter
from sweeps.models.losses import compute_losses, compute_output_gradient
from sweeps.models.mlp.hyperparameters import PerceptronSettings
from sweeps.models.trainer import round_up_to_vector_size, train_module
from sweeps.sets import Floats, Ints, TrainingSet

_MAX_CPU_BATCH_WEIGHTS = 400_000  # of one batch of folds on a CPU
_relu_backward = torch.ops.aten.threshold_backward


@dataclass(frozen=True, eq=False)
class FoldData:
    inputs: Floats
    training: TrainingSet
    validation_indices: Ints

    @property
    def train_indices(self) -> Ints:
        return np.delete(np.arange(len(self.inputs)), self.validation_indices)

    def draw_initial_weights(self, widths: Sequence[int]) -> list[Floats]:
        """Return a Glorot uniform initialisation of each weight matrix."""
        random, shapes = (
            self.training.random(0, 1),
            pairwise([self.inputs.shape[1], *widths, self.training.target.output_count]),
        )
        return [random.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape)) for shape in shapes]


def train_folds(settings: PerceptronSettings, folds: Sequence[FoldData]) -> list[tuple[Layers, dict[str, Floats]]]:
    """Train a perceptron per fold, and return each one's layers and curves.

    Folds share a module only if they have equally many steps per epoch, since Adam would update on an empty batch.
    """
    indices_by_step_count: dict[int, list[int]] = {}
    for index, fold in enumerate(folds):
        indices_by_step_count.setdefault(-(-len(fold.train_indices) // settings.batch_size), []).append(index)
    weight_count = sum(a * b for a, b in pairwise([folds[0].inputs.shape[1], *settings.layers]))
    trained: dict[int, tuple[Layers, dict[str, Floats]]] = {}
    for step_count, indices in indices_by_step_count.items():
        if get_device().type == "cuda":
            batch_count = 1
        else:
            batch_count = min(len(indices), -(-len(indices) * weight_count // _MAX_CPU_BATCH_WEIGHTS))
        for batch in np.array_split(indices, batch_count):
            module = PerceptronBatch(settings, [folds[index] for index in batch], step_count)
            progress = ProgressWriter(module.folds[0].training.scratch)
            train_module(module, progress.report_steps(range(module.epoch, settings.epochs), module.curves[0].copy))
            trained |= dict(zip(batch.tolist(), module.collect_results(), strict=True))
    return [trained[index] for index in range(len(folds))]


class PerceptronBatch(LightningModule):
    """One `training_step` is one epoch. All classes have equal weight in the loss, so the logits are balanced."""

    inputs: Tensor
    targets: Tensor
    shares: Tensor
    moments: Tensor
    best: Tensor
    steps_taken: Tensor

    def __init__(self, settings: PerceptronSettings, folds: Sequence[FoldData], steps_per_epoch: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings, self.folds, self.steps_per_epoch = settings, folds, steps_per_epoch
        self.train_indices = [fold.train_indices for fold in folds]
        self.generators = [fold.training.random(0, 2) for fold in folds]
        row_count, width = max(len(fold.inputs) for fold in folds) + 1, max(fold.inputs.shape[1] for fold in folds)
        output_count = folds[0].training.target.output_count
        self.shapes = list(pairwise([width, *settings.layers, output_count]))
        self.split_sizes = [size for a, b in self.shapes for size in (a * b, b)]
        self.padding_row = row_count - 1
        dtype = torch.from_numpy(folds[0].inputs).dtype
        inputs, targets, sample_weights = (
            torch.zeros(len(folds), row_count, size, dtype=dtype) for size in (width, output_count, 1)
        )
        weights = torch.zeros(len(folds), round_up_to_vector_size(sum(self.split_sizes)), dtype=dtype)
        self.validation_rows = np.full(
            (len(folds), max(len(fold.validation_indices) for fold in folds)), self.padding_row
        )
        for index, fold in enumerate(folds):
            size, input_count = fold.inputs.shape
            inputs[index, :size, :input_count] = torch.from_numpy(fold.inputs)
            targets[index, :size] = torch.from_numpy(fold.training.target.encode_labels(fold.training.labels))
            sample_weights[index, :size, 0] = torch.from_numpy(fold.training.balancing_weights())
            self.validation_rows[index, : len(fold.validation_indices)] = fold.validation_indices
            for (matrices, _), initial_weights in zip(
                self.split_layers(weights), fold.draw_initial_weights(settings.layers), strict=True
            ):
                matrices[index, : len(initial_weights)] = torch.from_numpy(initial_weights)
        self.weights = torch.nn.Parameter(weights, requires_grad=False)
        state = {
            "moments": weights.new_zeros(2, *weights.shape),
            "best": weights.clone(),
            "steps_taken": torch.zeros(()),
        }
        for name, values in {"inputs": inputs, "targets": targets, "shares": sample_weights, **state}.items():
            self.register_buffer(name, values, persistent=False)
        self.active = np.arange(len(folds))
        self.curves, self.epoch = list[Curves]({} for _ in folds), 0
        self.checkpoint = Checkpoint(folds[0].training.scratch, compute_digest([f.training.seed for f in folds]))
        if content := self.checkpoint.load():
            self._restore_checkpoint(content)

    def configure_optimizers(self) -> None:
        """Create no optimiser. Adam is applied as a function, as an object's overhead is a third of a step."""

    def split_layers(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's weights and biases as views of `flat`."""
        parts = flat[:, : sum(self.split_sizes)].split(self.split_sizes, 1)
        return [
            (parts[2 * i].unflatten(1, shape), parts[2 * i + 1].unsqueeze(1)) for i, shape in enumerate(self.shapes)
        ]

    @torch.no_grad()
    def training_step(self, epoch: int) -> None:
        order, masks, dropout_scales = self._draw_epoch()
        inputs, targets, sample_weights = self._gather_rows(order)
        batch_size, settings = self.settings.batch_size, self.settings
        batch_weights = sample_weights.unflatten(1, (self.steps_per_epoch, batch_size))
        batch_weights = batch_weights / (batch_weights > 0).sum(2, keepdim=True)
        gradient = torch.zeros_like(self.weights)
        layers, gradients, outputs = self.split_layers(self.weights), self.split_layers(gradient), []
        transposed = [matrix.mT for matrix, _ in layers]
        state = [self.weights.data], [gradient], [self.moments[0]], [self.moments[1]]
        batches = zip(inputs.split(batch_size, 1), targets.split(batch_size, 1), batch_weights.unbind(1), strict=True)
        for step, (values, target, row_weights) in enumerate(batches):
            activations = []
            for index, (matrix, bias) in enumerate(layers):
                values = values.relu_() if index else values
                if dropout_scales[index] > 1:
                    values.mul_(masks[index][step]).mul_(dropout_scales[index])
                activations.append(values)
                values = torch.baddbmm(bias, values, matrix)
            outputs.append(values)
            error = compute_output_gradient(values, target).mul_(row_weights)
            for index in reversed(range(len(layers))):
                gradients[index][0].copy_(torch.bmm(activations[index].mT, error))
                torch.sum(error, 1, keepdim=True, out=gradients[index][1])
                if index:
                    error = _relu_backward(torch.bmm(error, transposed[index]), activations[index], 0)
                    error.mul_(dropout_scales[index])
            adam(
                *state,
                [],
                [self.steps_taken],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=settings.learning_rate,
                weight_decay=settings.weight_decay,
                eps=1e-7,
                maximize=False,
            )
        self._end_epoch(_compute_loss_and_metric(torch.cat(outputs, 1), targets, sample_weights))
        self.epoch, self.trainer.should_stop = epoch + 1, not len(self.active)
        if len(self.active) and self.epoch < settings.epochs:
            self.checkpoint.save_if_due(self._create_checkpoint)

    def collect_results(self) -> list[tuple[Layers, dict[str, Floats]]]:
        trained = []
        for index, fold in enumerate(self.folds):
            layers = [
                (matrices[index].numpy().copy(), biases[index, 0].numpy().copy())
                for matrices, biases in self.split_layers(self.best.cpu())
            ]
            layers[0] = layers[0][0][: fold.inputs.shape[1]], layers[0][1]
            trained.append((layers, convert_curves(self.curves[index])))
        return trained  # type: ignore[return-value]

    def _draw_epoch(self) -> tuple[Ints, list[Sequence[Tensor]], list[float]]:
        """Return this epoch's row order and, for each layer's inputs, the dropout mask of each step and its scale."""
        row_count, folds = self.steps_per_epoch * self.settings.batch_size, self.active
        rates = [self.settings.input_dropout] + [self.settings.dropout] * (len(self.shapes) - 1)
        thresholds = [round(256 * rate) for rate in rates]
        order = np.full((len(folds), row_count), self.padding_row)
        masks = [
            np.zeros((len(folds), row_count if threshold else 0, shape[0]), bool)
            for threshold, shape in zip(thresholds, self.shapes, strict=True)
        ]
        for batch_index, fold in enumerate(folds.tolist()):
            random = self.generators[fold]
            order[batch_index, : len(self.train_indices[fold])] = random.permutation(self.train_indices[fold])
            for mask, threshold, width in zip(
                masks, thresholds, [self.folds[fold].inputs.shape[1], *self.settings.layers], strict=True
            ):
                if threshold:
                    bits = random.bit_generator.random_raw(-(-row_count * width // 8)).view(np.uint8)
                    np.greater_equal(
                        bits[: row_count * width].reshape(row_count, width), threshold, out=mask[batch_index, :, :width]
                    )
        step_masks = [
            torch.from_numpy(mask.view(np.uint8)).to(self.device).split(self.settings.batch_size, 1) for mask in masks
        ]
        return order, list(step_masks), [256 / (256 - threshold) for threshold in thresholds]

    def _gather_rows(self, order: Ints) -> list[Tensor]:
        """Return the rows in `order` of each active fold's inputs, targets and sample weights."""
        rows = torch.from_numpy((self.active[:, None] * (self.padding_row + 1) + order).ravel()).to(self.device)
        tensors = self.inputs, self.targets, self.shares
        return [tensor.flatten(0, 1).index_select(0, rows).view(*order.shape, tensor.shape[2]) for tensor in tensors]

    def _end_epoch(self, train_metrics: Floats) -> None:
        activations, targets, sample_weights = self._gather_rows(self.validation_rows[self.active])
        for index, (matrix, bias) in enumerate(self.split_layers(self.weights)):
            activations = torch.baddbmm(bias, activations.relu_() if index else activations, matrix)
        validation_metrics, verdicts = _compute_loss_and_metric(activations, targets, sample_weights).tolist(), []
        for index, train, validation in zip(
            self.active.tolist(), train_metrics.tolist(), validation_metrics, strict=True
        ):
            has_validation = len(self.folds[index].validation_indices)
            record_epoch(self.curves[index], self.shapes[-1][1], train, validation if has_validation else None)
            verdicts.append(judge_epoch(self.curves[index], self.settings.patience))
        is_best, should_stop = np.array(verdicts).T
        self.best[self.active[is_best]] = self.weights[np.flatnonzero(is_best)]
        if should_stop.any():
            continuing = np.flatnonzero(~should_stop)
            self.active, self.weights.data = self.active[continuing], self.weights[continuing]
            self.moments = self.moments[:, continuing]

    def _create_checkpoint(self) -> dict[str, Any]:
        return {
            "tensors": [self.weights.data, self.moments, self.best, self.steps_taken],
            "generators": [generator.bit_generator.state for generator in self.generators],
            "progress": [self.epoch, self.curves, self.active.tolist()],
        }

    def _restore_checkpoint(self, content: dict[str, Any]) -> None:
        self.weights.data, self.moments, self.best, self.steps_taken = content["tensors"]
        for generator, state in zip(self.generators, content["generators"], strict=True):
            generator.bit_generator.state = state
        self.epoch, self.curves, active = content["progress"]
        self.active = np.array(active)


def _compute_loss_and_metric(logits: Tensor, targets: Tensor, sample_weights: Tensor) -> Floats:
    """Return each fold's loss and metric, (folds, 2), with equal weight on all classes."""
    row_metrics = torch.stack(compute_losses(logits, targets), 1)
    return (torch.bmm(row_metrics, sample_weights)[..., 0] / sample_weights.sum(1)).cpu().numpy()
