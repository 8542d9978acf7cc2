"""Finds the brain in a head scan with deepbet's two networks."""

import warnings
from functools import cache

import nibabel
import numpy as np
import torch
from deepbet import BrainExtraction
from deepbet.utils import DATA_PATH
from torch.jit._serialization import load as load_torchscript

from sweeps.cohort.images.volumes import Volume
from sweeps.core.errors import InputError
from sweeps.core.threads import count_available_threads
from sweeps.sets import Floats


class _CpuBrainExtraction(BrainExtraction):  # type: ignore[misc]
    """deepbet's own constructor calls `torch.jit.load`, which torch 2.16 does not export."""

    def __init__(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # TorchScript, the format of the weights, is deprecated
            self.model, self.bbox_model = (
                load_torchscript(f"{DATA_PATH}/models/{name}.pt", "cpu").eval() for name in ("model", "bbox_model")
            )


def compute_brain_mask(head: Volume) -> Floats:
    try:
        _, mask, _ = _load_extractor().run(nibabel.Nifti1Image(head.values, head.grid.affine))
    except AssertionError, ValueError, IndexError:
        raise InputError("no brain was found in it") from None
    return np.asarray(mask.dataobj, np.float32)


@cache
def _load_extractor() -> _CpuBrainExtraction:
    torch.set_num_threads(count_available_threads())
    return _CpuBrainExtraction()
