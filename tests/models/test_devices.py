"""Finds device faults without a GPU: tensors are tagged as being on another device, and mixing them raises."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from kit import create_dataset, create_image_source
from models.test_models import build_pipeline
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sweeps.models import devices

pytestmark = pytest.mark.usefixtures("one_cpu_thread")

OTHER_DEVICE = torch.device("cpu", 1)
_MAY_MIX = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "backward", "grad")


def get_storage_key(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return StorageWeakRef(tensor.untyped_storage())


class TaggingMode(TorchFunctionMode):
    """Tags belong to storages, so views share them."""

    def __init__(self):
        super().__init__()
        self.storages = set()

    def is_tagged(self, tensor):
        return get_storage_key(tensor) in self.storages

    def tag(self, result):
        self.storages.update(get_storage_key(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        leaves = tree_leaves((args[:1] + args[2:] if name in ("__getitem__", "__setitem__") else args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        tags = list(map(self.is_tagged, tensors))
        requested = [leaf == OTHER_DEVICE for leaf in leaves if isinstance(leaf, torch.device)]
        if name in ("to", "cpu"):
            result, destination = func(*args, **kwargs), [*requested, tags[-1]][0] and name == "to"
            if destination != tags[0] and get_storage_key(result) == get_storage_key(args[0]):
                result = result.clone()
            return self.tag(result) if destination else result
        if any(tags):
            if func.__name__ == "__get__" and name in ("device", "is_cpu"):
                return OTHER_DEVICE if name == "device" else False
            assert name not in ("numpy", "__array__"), "a tensor on the device is read without .cpu()"
            is_mixed = any(tensor.ndim and not tag for tensor, tag in zip(tensors, tags, strict=True))
            assert not is_mixed or name in _MAY_MIX, f"{name} mixes devices"
        result = func(*args, **kwargs)
        return self.tag(result) if [*requested, tags[0] if name == "copy_" else any(tags)][0] else result


def use_other_device(monkeypatch):
    get_device = devices.get_device
    for name, module in list(sys.modules.items()):
        if name.startswith("sweeps.") and getattr(module, "get_device", None) is get_device:
            monkeypatch.setattr(module, "get_device", lambda supports_mps=False: OTHER_DEVICE)


def test_tagging_mode_detects_mixed_devices():
    with TaggingMode():
        moved = torch.ones(2).to(OTHER_DEVICE)
        assert (2 * moved).cpu().numpy().tolist() == [2, 2]
        with pytest.raises(AssertionError, match="mixes devices"):
            moved[:1] + torch.ones(2)


@pytest.mark.parametrize("kind", ["binary", "regression"])
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("sae", {"pretrain_epochs": 2, "softmax_epochs": 2, "finetune_epochs": 2}),
        ("mlp", {"epochs": 4, "patience": 1}),
        ("cnn3d", {"epochs": 2, "conv_stride": 2, "patience": 1, "augment": True}),
        ("sfcn", {"epochs": 2}),
        ("torch_module", {"epochs": 4, "patience": 1}),
    ],
)
def test_network_keeps_its_tensors_on_one_device(model, changes, kind, tmp_path, monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(30) % 3 > 0
    sources = {"gmd": create_image_source(rng.random((30, 5, 5, 5)) + labels[:, None, None, None], tmp_path)}
    dataset = create_dataset(sources, labels * (1 if kind == "binary" else 1.0), kind=kind)
    pipeline = build_pipeline(model)
    pipeline = dataclasses.replace(pipeline, model=dataclasses.replace(pipeline.model, **changes))
    training_sets = [dataset.take(np.arange(size), seed=size) for size in (27, 30)]
    expected = [fitted.score(dataset.subjects) for fitted in pipeline.fit(training_sets)]
    use_other_device(monkeypatch)
    with TaggingMode() as mode:
        fits = list(pipeline.fit(training_sets))
        scores = [fitted.score(dataset.subjects) for fitted in fits]
        assert fits[0].relevance(training_sets[0])["gmd"].values.any()
    assert mode.storages
    np.testing.assert_allclose(scores, expected, atol=0.02)
