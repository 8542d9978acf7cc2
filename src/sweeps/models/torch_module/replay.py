"""Decides whether a CUDA graph may replay a user's training step. A replay runs the kernels, but no Python code."""

import inspect
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from sweeps.core.blueprints import Blueprint


def get_capture_options(optimizer: Blueprint) -> dict[str, bool] | None:
    """Return the arguments that make `optimizer` capturable, or None if it cannot be."""
    if "capturable" in inspect.signature(optimizer.factory).parameters:
        return {"capturable": True} if optimizer.arguments.get("capturable", True) else None
    return {} if optimizer.factory is torch.optim.SGD else None


def is_replayable(module: nn.Module, inputs: Tensor) -> bool:
    """Return whether `module(inputs)` leaves all Python state unchanged, and transfers nothing to or from the host."""
    try:
        state = _serialise_host_state(module)
        with torch.no_grad(), _forbid_synchronisation(inputs.device):
            module(inputs)
        return _serialise_host_state(module) == state
    except Exception:  # it synchronises, or has an attribute that cannot be serialised
        return False


def _serialise_host_state(module: nn.Module) -> bytes:
    """Return bytes that change with the layers' own attributes and the global generators. They are never loaded."""
    inherited = vars(nn.Module())
    attributes = [{k: v for k, v in vars(layer).items() if k not in inherited} for layer in module.modules()]
    return pickle.dumps((attributes, random.getstate(), np.random.get_state()))


@contextmanager
def _forbid_synchronisation(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
