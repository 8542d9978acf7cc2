"""Trains many folds of a small plain module at once, with `torch.func.vmap`.

A fold's parameters are one flat row, so an elementwise optimiser updates each as it would alone. Each fold has its own
row order, dropout masks and stopping epoch. All batches are full: the last one is filled from the epoch's first rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.overrides import TorchFunctionMode

from sweeps.core.files import compute_digest
from sweeps.models.devices import GraphedFunction, copy_to_device, get_device
from sweeps.models.history import Checkpoint, Curves, judge_epoch, record_epoch
from sweeps.models.live_progress import ProgressWriter
from sweeps.models.losses import compute_losses
from sweeps.models.torch_module.hyperparameters import ModuleSettings
from sweeps.models.torch_module.inputs import FoldData
from sweeps.models.torch_module.networks import Weights, build_module, compute_outputs, copy_weights
from sweeps.models.torch_module.replay import get_capture_options, is_replayable
from sweeps.models.torch_module.single import STEPWISE_SCHEDULERS
from sweeps.models.trainer import round_up_to_vector_size, train_module
from sweeps.sets import Floats, Ints

MAX_PARAMETERS = 300_000  # a larger module gains little from batching
_MAX_CPU_BATCH_PARAMETERS = 800_000
_MAX_BATCH_INPUTS = 60_000_000
_ELEMENTWISE_OPTIMIZERS = ("Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "NAdam", "RAdam", "RMSprop", "SGD")


class _SuppliedDropout(TorchFunctionMode):
    """Takes dropout's masks from the random bytes `noise`, and counts them. Without `noise`, it only counts."""

    def __init__(self, noise: Tensor | None) -> None:
        super().__init__()
        self.noise, self.used_count = noise, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.dropout:
            return func(*args, **kwargs or {})
        values, threshold = args[0], min(255, round(256 * kwargs["p"]))
        if not kwargs["training"] or not threshold:
            return values
        start, self.used_count = self.used_count, self.used_count + values.numel()
        if self.noise is None:
            return values
        noise = self.noise[start : self.used_count].view(values.shape).to(values.dtype)
        return values * noise.sub_(threshold - 1).clamp_min_(0).clamp_max_(1).mul_(256 / (256 - threshold))


class _FoldBatch(LightningModule):
    """One `training_step` is one epoch of all folds that have not stopped."""

    def __init__(self, settings: ModuleSettings, folds: Sequence[FoldData]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings, self.folds, device = settings, folds, get_device(supports_mps=True)
        self.batch_size, self.step_count = _get_batching(settings, folds[0])
        modules = [build_module(settings.module, fold) for fold in folds]
        self.template = [modules[0]]  # in a list, so that it is not a submodule
        self.shapes = {n: _transpose_matrix(p).shape for n, p in modules[0].named_parameters() if p.requires_grad}
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.sizes.append(round_up_to_vector_size(sum(self.sizes)) - sum(self.sizes))
        states = [dict(module.named_parameters()) | dict(module.named_buffers()) for module in modules]
        with torch.no_grad():
            rows = [
                [*(_transpose_matrix(state[n]).flatten() for n in self.shapes), torch.zeros(self.sizes[-1])]
                for state in states
            ]
            self.rows = nn.Parameter(torch.stack([torch.cat(row) for row in rows]).to(device))
            self.other_state = {
                name: torch.stack([state[name] for state in states]).to(device)
                for name in states[0]
                if name not in self.shapes
            }
        self.to(device)
        self.best = {name: values.clone() for name, values in self._get_state().items()}
        self.data = [copy_to_device(values, device) for values in _stack_data(folds)]
        self.active, self.curves = np.arange(len(folds)), list[Curves]({} for _ in folds)
        self.noise_size = _count_dropout_values(settings, folds[0], self.batch_size)
        is_fusable = settings.optimizer.factory in (torch.optim.Adam, torch.optim.AdamW)
        defaults = {"fused": True} if is_fusable and "foreach" not in settings.optimizer.arguments else {}
        capture_options = get_capture_options(settings.optimizer) if device.type == "cuda" else None
        self.uses_graph = capture_options is not None and is_replayable(
            build_module(settings.module, folds[0]).to(device), self.data[0][0, : self.batch_size].clone()
        )
        self.update_weights: Callable[..., Tensor] | None = None
        self.optimizer = settings.optimizer.build(folds[0].shapes, [self.rows], **defaults, **capture_options or {})
        self.scheduler = settings.scheduler and settings.scheduler.build(folds[0].shapes, self.optimizer)
        self.checkpoint = Checkpoint(folds[0].training.scratch, compute_digest([f.training.seed for f in folds]))
        self.epoch = 0
        if content := self.checkpoint.load():
            self._restore_checkpoint(content)

    def configure_optimizers(self) -> None:
        """Register no optimiser. Lightning's wrapper would add its overhead to each of an epoch's steps."""

    def compute_outputs(self, state: dict[str, Tensor], inputs: Tensor, noise: Tensor) -> Tensor:
        def call_module(fold_state: dict[str, Tensor], fold_inputs: Tensor, fold_noise: Tensor) -> Tensor:
            with _SuppliedDropout(fold_noise):
                return compute_outputs(lambda x: functional_call(self.template[0], fold_state, (x,)), fold_inputs)

        return vmap(call_module)(state, inputs, noise)

    def training_step(self, epoch: int) -> None:
        order, noise = self._draw_epoch(epoch)
        inputs, targets, weights = (values.split(self.batch_size, 1) for values in self._gather_rows(order))
        self.template[0].train()
        total_loss = torch.zeros(len(self.active), device=self.rows.device)
        self.update_weights = self.update_weights or self._create_update()
        for step in range(self.step_count):
            total_loss += self.update_weights(inputs[step], targets[step], weights[step], noise[:, step])
        if self.scheduler:
            self.scheduler.step()
            self.update_weights = None  # a graph holds the previous learning rate
        self._end_epoch((total_loss / self.step_count).tolist())
        self.epoch, self.trainer.should_stop = epoch + 1, not len(self.active)
        if len(self.active):
            self.checkpoint.save_if_due(self._create_checkpoint)

    def _create_update(self) -> Callable[..., Tensor]:
        """Return a function that runs one optimiser step of the active folds, and returns their losses."""
        # The views are leaves, as autograd would allocate and concatenate a new flat gradient at each step.
        self.rows.grad = torch.zeros_like(self.rows)
        leaves = {name: view.requires_grad_() for name, view in self._split_rows(self.rows.detach()).items()}
        state, gradient_views = leaves | self.other_state, self._split_rows(self.rows.grad).values()

        def update_weights(inputs: Tensor, targets: Tensor, weights: Tensor, noise: Tensor) -> Tensor:
            losses = compute_losses(self.compute_outputs(state, inputs, noise), targets)[0]
            fold_losses = (losses * weights[..., 0]).mean(1)
            gradients = torch.autograd.grad(fold_losses.sum(), list(leaves.values()), materialize_grads=True)
            for view, gradient in zip(gradient_views, gradients, strict=True):
                view.copy_(gradient)
            self.optimizer.step()
            return fold_losses.detach()

        return GraphedFunction(update_weights, self.rows.device) if self.uses_graph else update_weights

    def on_train_end(self) -> None:
        self.update_weights = None  # it holds this module, and its graph holds GPU memory

    def collect_weights(self, index: int) -> Weights:
        with torch.no_grad():
            for name, values in [*self.template[0].named_parameters(), *self.template[0].named_buffers()]:
                values.copy_(self.best[name][index])
        return copy_weights(self.template[0].state_dict())

    def _get_state(self) -> dict[str, Tensor]:
        return self._split_rows(self.rows) | self.other_state

    def _split_rows(self, rows: Tensor) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), rows.split(self.sizes, 1), strict=False)
        state = {name: part.view(len(part), *shape) for (name, shape), part in parts}
        return {name: values.mT if values.ndim == 3 else values for name, values in state.items()}

    def _draw_epoch(self, epoch: int) -> tuple[Ints, Tensor]:
        """Return each active fold's row order, and its random bytes for each step's dropout."""
        orders, noises, word_count = [], [], -(-self.noise_size // 8)
        for fold in (self.folds[index] for index in self.active.tolist()):
            random = fold.training.random(1, epoch)
            orders.append(np.resize(random.permutation(fold.train_indices), self.step_count * self.batch_size))
            noises.append(random.bit_generator.random_raw(self.step_count * word_count))
        noise = np.array(noises).view(np.uint8).reshape(len(orders), self.step_count, 8 * word_count)
        return np.array(orders), copy_to_device(noise, self.rows.device)

    def _gather_rows(self, order: Ints) -> list[Tensor]:
        """Return the rows in `order` of each active fold's inputs, targets and sample weights."""
        rows = copy_to_device((self.active[:, None] * self.data[0].shape[1] + order).ravel(), self.rows.device)
        return [values.flatten(0, 1).index_select(0, rows).view(*order.shape, -1) for values in self.data]

    @torch.no_grad()
    def _end_epoch(self, train_losses: Sequence[float]) -> None:
        output_count, verdicts = self.data[1].shape[2], []
        for index, train_loss, validation in zip(self.active, train_losses, self._validate(), strict=True):
            record_epoch(self.curves[index], output_count, [train_loss], validation)
            verdicts.append(judge_epoch(self.curves[index], self.settings.patience))
        is_best, should_stop = np.array(verdicts).T
        for name, values in self._get_state().items():
            self.best[name][self.active[is_best]] = values[np.flatnonzero(is_best)]
        if should_stop.any():
            self._keep_folds(np.flatnonzero(~should_stop))

    def _validate(self) -> list[list[float] | None]:
        index_lists = [self.folds[index].validation_indices for index in self.active.tolist()]
        if not (size := max(map(len, index_lists))):
            return [None] * len(index_lists)
        order = np.full((len(index_lists), size), self.data[0].shape[1] - 1)  # a row of weight 0
        for row, indices in zip(order, index_lists, strict=True):
            row[: len(indices)] = indices
        inputs, targets, weights = self._gather_rows(order)
        self.template[0].eval()
        row_values = torch.stack(
            compute_losses(self.compute_outputs(self._get_state(), inputs, inputs[:, :0]), targets), 2
        )
        means = ((row_values * weights).sum(1) / weights.sum(1)).tolist()
        return [values if len(indices) else None for values, indices in zip(means, index_lists, strict=True)]

    def _keep_folds(self, positions: Ints) -> None:
        state = self.optimizer.state.pop(self.rows, {})
        rows, self.active = nn.Parameter(self.rows.detach()[positions]), self.active[positions]
        self.optimizer.state[rows] = {k: v[positions] if getattr(v, "ndim", 0) == 2 else v for k, v in state.items()}
        self.rows = self.optimizer.param_groups[0]["params"][0] = rows
        self.other_state = {name: values[positions] for name, values in self.other_state.items()}
        self.update_weights = None

    def _create_checkpoint(self) -> dict[str, Any]:
        tensors = {"rows": self.rows.detach(), "other_state": self.other_state, "best": self.best}
        states = {"optimizer": self.optimizer.state_dict(), "scheduler": self.scheduler and self.scheduler.state_dict()}
        return {"epoch": self.epoch, "active": self.active.tolist(), "curves": self.curves, **tensors, **states}

    @torch.no_grad()
    def _restore_checkpoint(self, content: dict[str, Any]) -> None:
        self._keep_folds(np.array(content["active"]))
        self.epoch, self.curves = content["epoch"], content["curves"]
        self.rows.copy_(content["rows"])
        for key, tensors in {"other_state": self.other_state, "best": self.best}.items():
            for name, values in tensors.items():
                values.copy_(content[key][name])
        if "capturable" in (group := content["optimizer"]["param_groups"][0]):  # which depends on the device
            group["capturable"] = self.optimizer.defaults["capturable"]
        self.optimizer.load_state_dict(content["optimizer"])
        if self.scheduler:
            self.scheduler.load_state_dict(content["scheduler"])


def is_candidate(settings: ModuleSettings, module: nn.Module) -> bool:
    """Return whether batching is meant for `module`: a small plain one, on vectors."""
    is_small = sum(parameter.numel() for parameter in module.parameters()) <= MAX_PARAMETERS
    is_plain = not isinstance(module, LightningModule)
    return settings.batch_folds and settings.input_type == "vector" and is_small and is_plain


def find_obstacle(settings: ModuleSettings, fold: FoldData) -> str | None:
    """Return why a candidate's folds cannot train together, or None."""
    if settings.callbacks or settings.trainer:
        return "callbacks and trainer options apply to one fold"
    if settings.optimizer.factory not in [getattr(torch.optim, name) for name in _ELEMENTWISE_OPTIMIZERS]:
        return f"{settings.optimizer.target} may not be elementwise"
    if settings.scheduler and settings.scheduler.factory in (ReduceLROnPlateau, *STEPWISE_SCHEDULERS):
        return f"{settings.scheduler.target} follows one fold"
    try:
        batch = _FoldBatch(settings, [fold])
        if any(
            isinstance(v, Tensor | np.ndarray) for layer in batch.template[0].modules() for v in vars(layer).values()
        ):
            return "it holds a tensor that is neither a parameter nor a buffer"
        order, noise = batch._draw_epoch(0)
        inputs = batch._gather_rows(order[:, : batch.batch_size])[0]
        batch.compute_outputs(batch._get_state(), inputs, noise[:, 0]).sum().backward()
        batch._validate()
    except Exception as error:  # a user's module may raise anything under vmap
        return f"vmap cannot trace it ({str(error).partition('.')[0]})"
    return None


def train_folds(settings: ModuleSettings, folds: Sequence[FoldData]) -> list[tuple[Weights, Curves, Floats]]:
    """Return each fold's weights, curves and output offsets. Folds with equal shapes and steps train together."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, fold in enumerate(folds):
        groups.setdefault((*_get_batching(settings, fold), fold.scaling.centre.size), []).append(index)
    parameter_count = sum(parameter.numel() for parameter in build_module(settings.module, folds[0]).parameters())
    max_size = _MAX_BATCH_INPUTS // (len(folds[0].training) * folds[0].scaling.centre.size)
    if get_device(supports_mps=True).type == "cpu":
        max_size = min(max_size, _MAX_CPU_BATCH_PARAMETERS // parameter_count)
    results = {}
    for group in groups.values():
        for indices in np.array_split(group, -(-len(group) // max(1, max_size))):
            batch = _FoldBatch(settings, [folds[index] for index in indices])
            progress = ProgressWriter(batch.folds[0].training.scratch)
            train_module(batch, progress.report_steps(range(batch.epoch, settings.epochs), batch.curves[0].copy))
            for position, index in enumerate(indices):
                offsets = np.zeros(folds[index].training.target.output_count)
                results[index] = batch.collect_weights(position), batch.curves[position], offsets
    return [results[index] for index in range(len(folds))]


def _transpose_matrix(parameter: Tensor) -> Tensor:
    """Return a matrix as (inputs, outputs), the layout in which a linear layer's gradient needs no copy."""
    return parameter.mT if parameter.ndim == 2 else parameter


def _get_batching(settings: ModuleSettings, fold: FoldData) -> tuple[int, int]:
    """Return the size of a batch, and the number of steps of an epoch."""
    size = min(settings.batch_size, len(fold.train_indices))
    return size, -(-len(fold.train_indices) // size)


def _stack_data(folds: Sequence[FoldData]) -> list[Floats]:
    """Return the folds' inputs, targets and sample weights, each padded with at least one row of 0."""
    widths = folds[0].scaling.centre.size, folds[0].training.target.output_count, 1
    arrays = [np.zeros((len(folds), max(len(f.training) for f in folds) + 1, width), np.float32) for width in widths]
    for index, fold in enumerate(folds):
        training = fold.training
        inputs, targets = fold.scaling.read_inputs(training.subjects), training.target.encode_labels(training.labels)
        for array, values in zip(arrays, (inputs, targets, training.balancing_weights()[:, None]), strict=True):
            array[index, : len(training)] = values
    return list(arrays)


def _count_dropout_values(settings: ModuleSettings, fold: FoldData, batch_size: int) -> int:
    module = build_module(settings.module, fold)
    with torch.no_grad(), torch.random.fork_rng([]), _SuppliedDropout(None) as counter:
        module(torch.zeros(batch_size, fold.scaling.centre.size))
    return counter.used_count
