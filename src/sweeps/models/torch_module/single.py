"""Trains one fold's module with Lightning's own loop, so that callbacks and `Trainer` options apply.

Shuffling and dropout depend on the fold's seed and the epoch, so resuming does not change the result.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from sweeps.models.devices import get_device, use_exact_convolutions
from sweeps.models.history import Checkpoint, Curves, judge_epoch, record_epoch, summarise_outputs
from sweeps.models.live_progress import ProgressWriter
from sweeps.models.losses import compute_losses
from sweeps.models.torch_module.hyperparameters import ModuleSettings
from sweeps.models.torch_module.inputs import FoldData
from sweeps.models.torch_module.networks import Weights, build_module, compute_outputs, copy_weights, seed_generators
from sweeps.models.trainer import split_batches, train_module
from sweeps.sets import Floats, Ints

STEPWISE_SCHEDULERS = OneCycleLR, CyclicLR


@dataclass(frozen=True)
class _Batches:
    """Batches of `(x, y)`, where y is a class index or a standardised number. `get_order` is called on each pass."""

    fold: FoldData
    size: int
    get_order: Callable[[], Ints]

    def __len__(self) -> int:
        return len(split_batches(self.get_order(), self.size))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        labels = self.fold.training.labels.astype(np.int64 if self.fold.training.target.classes else np.float32)
        for indices in split_batches(self.get_order(), self.size):
            yield torch.from_numpy(self.fold.read_inputs(indices)), torch.from_numpy(labels[indices])


class _SupervisedModule(LightningModule):
    """Gives a plain module a loss in which all classes have equal weight, an optimiser and a scheduler."""

    class_weights: Tensor

    def __init__(self, module: nn.Module, settings: ModuleSettings, fold: FoldData) -> None:
        super().__init__()
        self.module, self.settings, self.fold = module, settings, fold
        class_weights = np.exp(-fold.training.log_priors()) / fold.training.target.output_count
        self.register_buffer("class_weights", torch.from_numpy(class_weights).float(), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module(inputs)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        outputs, labels = compute_outputs(self.module, batch[0]), batch[1]
        if labels.is_floating_point():
            return compute_losses(outputs, labels[:, None])[0].mean()
        return nn.functional.cross_entropy(outputs, labels, self.class_weights, reduction="none").mean()

    def configure_optimizers(self) -> Any:
        optimizer = self.settings.optimizer.build(self.fold.shapes, self.module.parameters())
        if not self.settings.scheduler:
            return optimizer
        scheduler = self.settings.scheduler.build(self.fold.shapes, optimizer)
        config = {"scheduler": scheduler, "interval": "step" if isinstance(scheduler, STEPWISE_SCHEDULERS) else "epoch"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = "validation_loss" if len(self.fold.validation_indices) else "train_loss"
        return {"optimizer": optimizer, "lr_scheduler": config}


class _FoldCallback(Callback):
    """Validates after each epoch, and keeps the curves, the best weights and the checkpoint."""

    def __init__(self, module: nn.Module, settings: ModuleSettings, fold: FoldData, offsets: Floats) -> None:
        self.module, self.settings, self.fold, self.offsets = module, settings, fold, offsets
        self.curves: Curves = {}
        self.best_state: dict[str, Tensor] = {}
        self.checkpoint = Checkpoint(fold.training.scratch, "lightning")
        self._progress, self._losses = ProgressWriter(fold.training.scratch), list[Tensor]()
        self._start_time, self._step_count = time.monotonic(), 0

    @property
    def epoch(self) -> int:
        return len(self.curves.get("train_loss", ()))

    def state_dict(self) -> dict[str, Any]:
        return {"curves": self.curves, "best_state": self.best_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curves, self.best_state = state_dict["curves"], state_dict["best_state"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Step the plateau schedulers of a resumed fit. Lightning does that only after the checkpoint is written."""
        for config in trainer.lr_scheduler_configs if self.epoch else ():
            if config.reduce_on_plateau and config.monitor in self.curves:
                config.scheduler.step(self.curves[config.monitor][-1])  # type: ignore[arg-type]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        torch.manual_seed(self.fold.draw_seed(2, self.epoch))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if outputs and outputs.get("loss") is not None:
            self._losses.append(outputs["loss"].detach().float() * trainer.accumulate_grad_batches)
        self._step_count += 1
        if self._progress.is_due():
            epoch_seconds = (time.monotonic() - self._start_time) / self._step_count * trainer.num_training_batches
            spent, total = epoch_seconds * self.epoch, epoch_seconds * self.settings.epochs
            self._progress.write(self.curves, spent=spent, total=total)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._losses:
            train_loss, self._losses = float(torch.stack(self._losses).mean()), []
        else:  # a `training_step` with manual optimisation returns none
            train_loss = self._evaluate_rows(self.fold.train_indices, pl_module.device)[0]
        indices = self.fold.validation_indices
        validation = self._evaluate_rows(indices, pl_module.device) if len(indices) else None
        record_epoch(self.curves, len(self.offsets), [train_loss], validation)
        for name, value in list(trainer.callback_metrics.items()):  # those that the module or a callback logged
            if len(curve := self.curves.setdefault(name, [])) < self.epoch:
                curve.append(float(value))
        own_names = [name for name in self.curves if name.startswith(("train_loss", "validation_"))]
        trainer.callback_metrics.update({name: torch.tensor(self.curves[name][-1]) for name in own_names})
        is_best, should_stop = judge_epoch(self.curves, self.settings.patience)
        if is_best and self.settings.patience:
            self.best_state = {name: values.clone() for name, values in self.module.state_dict().items()}
        trainer.should_stop |= should_stop

    @torch.no_grad()
    def _evaluate_rows(self, indices: Ints, device: torch.device) -> list[float]:
        modes = {layer: layer.training for layer in self.module.modules()}
        self.module.eval()
        outputs = [
            compute_outputs(self.module, torch.from_numpy(self.fold.read_inputs(batch)).to(device)).cpu()
            for batch in split_batches(indices, self.settings.batch_size)
        ]
        for layer, mode in modes.items():
            layer.training = mode
        return summarise_outputs(torch.cat(outputs) - torch.from_numpy(self.offsets), self.fold.training.take(indices))


class _CheckpointWriter(CheckpointCallback):
    """Lightning calls checkpoint callbacks last, so the file has the state of all others."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.should_stop and (path := self.checkpoint.claim_if_due()):
            trainer.save_checkpoint(path)


def train_fold(settings: ModuleSettings, fold: FoldData, **limits: Any) -> tuple[Weights, Curves, Floats]:
    """Return the weights, the curves, and the offsets that balance the outputs. `limits` are `Trainer` options."""
    module, log_priors = build_module(settings.module, fold), fold.training.log_priors()
    lightning_module = module if isinstance(module, LightningModule) else _SupervisedModule(module, settings, fold)
    offsets = log_priors if lightning_module is module else np.zeros_like(log_priors)  # its own loss is not balanced
    user_callbacks = [blueprint.build(fold.shapes) for blueprint in settings.callbacks]
    if any(isinstance(callback, StochasticWeightAveraging | WeightAveraging) for callback in user_callbacks):
        settings = replace(settings, patience=None)  # they set the final weights, after all epochs
    callback = _FoldCallback(module, settings, fold, offsets)
    batches = _Batches(
        fold, settings.batch_size, lambda: fold.training.random(1, callback.epoch).permutation(fold.train_indices)
    )
    validates = len(fold.validation_indices) and is_overridden("validation_step", lightning_module)
    validation_batches = _Batches(fold, settings.batch_size, lambda: fold.validation_indices) if validates else None
    with tempfile.TemporaryDirectory() as directory, seed_generators(fold.draw_seed(0, 2)), use_exact_convolutions():
        options = {
            "accelerator": (device := get_device(supports_mps=True)).type,
            "strategy": SingleDeviceStrategy(device),
            "max_epochs": settings.epochs,
            "callbacks": [callback, *user_callbacks, _CheckpointWriter(callback.checkpoint)],
            "logger": DummyLogger(),  # which `LearningRateMonitor` needs
            "default_root_dir": directory,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
        }
        resume_path = callback.checkpoint.path if callback.checkpoint.load() else None
        options |= settings.trainer | limits | {"enable_checkpointing": True}  # which adds no `ModelCheckpoint` here
        train_module(lightning_module, batches, options, validation_batches, resume_path)
    return copy_weights(callback.best_state or module.state_dict()), callback.curves, offsets
