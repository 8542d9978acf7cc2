"""Decides the device that networks train and score on, from `device=`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal

from sweeps.core.errors import InputError
from sweeps.execution.gpus import find_gpus

type DeviceChoice = Literal["auto", "cpu", "cuda", "mps"]


@dataclass
class _Selection:
    choice: DeviceChoice
    used_type: str = "cpu"


_selections = [_Selection("auto")]  # not a context variable, as a fit's threads need it too


@contextmanager
def use_device(choice: DeviceChoice) -> Iterator[None]:
    _selections.append(_Selection(choice))
    try:
        yield
    finally:
        _selections.pop()


def get_device_choice() -> DeviceChoice:
    return _selections[-1].choice


def get_used_device_type() -> str:
    """Return the type that was last selected within the current `use_device`, or "cpu"."""
    return _selections[-1].used_type


def select_device_type(supports_mps: bool) -> str:
    """Return the type of device for a network. One that needs float64 or compiled kernels cannot use MPS."""
    selection = _selections[-1]
    if selection.choice == "mps" and supports_mps:
        selection.used_type = "mps"
    else:
        selection.used_type = "cuda" if may_use_cuda() and _has_cuda() else "cpu"
    return selection.used_type


def may_use_cuda() -> bool:
    return get_device_choice() in ("auto", "cuda")


def check_device() -> None:
    """Raise `InputError` if this machine lacks the chosen device."""
    if get_device_choice() == "cuda" and not _has_cuda():
        raise InputError("device=cuda: there is no NVIDIA GPU that this build of torch can use. Try device=auto.")
    if get_device_choice() == "mps":
        import torch

        if not torch.backends.mps.is_available():
            raise InputError("device=mps needs a Mac with an Apple GPU. Try device=auto.")


@cache
def _has_cuda() -> bool:
    return bool(find_gpus())
