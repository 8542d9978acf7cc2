"""Checks without a GPU that training steps can be CUDA graphs: their operators are replayed without Python."""

import numpy as np
import pytest
import torch
from models.test_devices import TaggingMode, use_other_device
from models.test_torch_module import COSINE, build_model, create_table_dataset
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sweeps.models.cnn import ConvolutionalNetwork
from sweeps.models.sae import StackedAutoencoder
from sweeps.models.torch_module.batched import _FoldBatch

pytestmark = pytest.mark.usefixtures("one_cpu_thread")

_HOST_READS = ("aten._local_scalar_dense", "aten.nonzero", "aten.equal")


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it holds fixed tensors and scalars, and cannot read a value on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not str(func).startswith(_HOST_READS), f"{func} reads a value during a capture"
        result = func(*args, **kwargs or {})
        if not func.is_view and func.namespace == "aten":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for target, values in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(target, Tensor) and target is not values:
                    target.data.copy_(values)


class ReplayedFunction:
    """Stands in for `GraphedFunction`. The recording call also runs, so it takes the place of the first replay."""

    replay_count = 0

    def __init__(self, function, device):
        self.function, self.captures = function, {}

    def __call__(self, *arguments):
        if (shapes := tuple(argument.shape for argument in arguments)) not in self.captures:
            self.captures[shapes] = None
            return self.function(*arguments)
        if not self.captures[shapes]:
            inputs = [argument.clone() for argument in arguments]
            with RecordedGraph() as graph:
                output = self.function(*inputs)
            self.captures[shapes] = graph, inputs, output
            return output
        graph, inputs, output = self.captures[shapes]
        for target, argument in zip(inputs, arguments, strict=True):
            target.copy_(argument)
        graph.replay()
        ReplayedFunction.replay_count += 1
        return output


def is_replay_equal_to_eager(module_name, model, training_sets, monkeypatch):
    def fit_and_score():
        return [fitted.score(training_sets[0].subjects) for fitted in model.fit(training_sets)]

    expected, ReplayedFunction.replay_count = fit_and_score(), 0
    monkeypatch.setattr(f"sweeps.models.{module_name}.GraphedFunction", ReplayedFunction)
    actual = fit_and_score()
    assert ReplayedFunction.replay_count > 3
    return np.array_equal(actual, expected)


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_autoencoder_epochs_can_be_replayed(kind, monkeypatch):
    dataset = create_table_dataset(kind)
    model = StackedAutoencoder(layers="4", pretrain_epochs=7, softmax_epochs=7, finetune_epochs=12)
    use_other_device(monkeypatch)
    with TaggingMode():
        assert is_replay_equal_to_eager("sae.scg", model, [dataset, dataset.take(np.arange(60))], monkeypatch)


def test_cnn_steps_can_be_replayed(cohort, monkeypatch):
    model = ConvolutionalNetwork(filters="3-2", epochs=3, pool_stride=2, learning_rate=0.01, patience=5)
    dataset = cohort.create_dataset(["gmd"], 0).take(np.arange(28))
    assert is_replay_equal_to_eager("cnn.training", model, [dataset], monkeypatch)


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [("Dense", {"module": {"norm": True}}, True), ("Dense", {"scheduler": COSINE}, True), ("Annealed", {}, False)],
)
def test_a_users_module_can_be_replayed_unless_it_has_python_state(name, keys, expected, monkeypatch):
    monkeypatch.setattr(_FoldBatch, "uses_graph", property(lambda _: True, lambda *_: None), raising=False)
    optimizer = {"_target_": "torch.optim.Adam", "lr": 0.05}
    model, dataset = build_model(name, patience=1, optimizer=optimizer, **keys), create_table_dataset()
    training_sets = [dataset.take(np.arange(80), seed) for seed in range(4)]
    assert is_replay_equal_to_eager("torch_module.batched", model, training_sets, monkeypatch) == expected
