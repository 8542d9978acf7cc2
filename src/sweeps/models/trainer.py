"""Builds and runs the Lightning Trainer for all networks."""

import signal
import threading
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import SingleDeviceStrategy

from sweeps.core.process import silence_loggers
from sweeps.core.threads import count_available_threads
from sweeps.models.devices import get_device, use_capture_stream
from sweeps.sets import Ints


class _ResidentStrategy(SingleDeviceStrategy):
    """Keeps the module on its device after a fit, and the GPU's cached memory allocated for the next fit."""

    def setup_environment(self) -> None:
        return

    def teardown(self) -> None:
        return


def round_up_to_vector_size(size: int) -> int:
    """Round `size` up to a multiple of 16, as vectorised loops round the values in a remainder differently.

    With such sizes a fold's results do not depend on its index in a batch, and so not on when other folds stop.
    """
    return -(-size // 16) * 16


def split_batches(indices: Ints, size: int) -> list[Ints]:
    """Split `indices` into batches of `size`. A last single subject joins the previous batch: batch norm needs two."""
    return np.split(indices, range(size, len(indices) - 1, size))


@silence_loggers("lightning", "lightning.pytorch", "lightning.fabric")
def train_module(
    module: LightningModule,
    batches: Iterable[Any],
    options: Mapping[str, Any] | None = None,
    validation_batches: Iterable[Any] | None = None,
    checkpoint: Path | None = None,
) -> None:
    """Run `module.training_step` on each of `batches`, until they end or the module sets `trainer.should_stop`.

    Shipped modules hold their data, so a batch is only an index into it, such as an epoch, and there is one pass.
    `options` replace that bare set-up of the `Trainer`, which resumes from `checkpoint` if one is given.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    interrupt_handler = signal.getsignal(signal.SIGINT)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(min(thread_count, count_available_threads()))  # torch's default ignores cgroup limits
    torch.set_flush_denormal(True)  # saturated units give denormals, which are many times slower on some CPUs
    try:
        with warnings.catch_warnings(), use_capture_stream():
            warnings.filterwarnings("ignore", module="lightning")
            # One device and the default environment, or several GPUs start DDP and a Slurm job of several tasks raises.
            options = options or {
                "accelerator": "cpu",  # the strategy has the device; the CUDA accelerator would empty the memory cache
                "strategy": _ResidentStrategy(module.device if module.device.type == "mps" else get_device()),
                "max_epochs": 1,
                "barebones": True,
            }
            trainer = Trainer(devices=1, plugins=[LightningEnvironment()], **options)
            trainer.fit(module, batches, validation_batches, ckpt_path=checkpoint, weights_only=True)
            trainer.optimizers = []  # a trainer lives until the next garbage collection, and their buffers are large
    except SystemExit as error:
        # Lightning turns Ctrl-C and SIGTERM into exits, the latter with status 0, and then ignores SIGINT.
        if in_main_thread:
            signal.signal(signal.SIGINT, interrupt_handler)
        raise KeyboardInterrupt from error
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(thread_count)
        module.trainer = None
