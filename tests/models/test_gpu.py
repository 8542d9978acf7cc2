"""Tests the GPU code. Without a GPU, Triton's interpreter runs the kernels, and tests that need CUDA are skipped."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from threading import Lock

import numpy as np
import pytest
import torch
from kit import create_dataset, create_table_source, list_quick_overrides, read_csv
from models import user_networks
from models.test_cnn_network import assert_same_outputs_and_gradients, create_equivalent_networks, draw_volumes
from models.test_torch_module import COSINE, build_model, create_table_dataset

from sweeps.execution import is_never_cancelled
from sweeps.execution.devices import use_device
from sweeps.execution.gpus import find_gpus
from sweeps.execution.processes import GpuProcess
from sweeps.models.cnn import ConvolutionalNetwork, training
from sweeps.models.cnn.network import Patches, max_pool_by_axis
from sweeps.models.devices import GraphedFunction, get_device
from sweeps.models.sae import StackedAutoencoder, row_operations
from sweeps.models.sae.scg import ScaledConjugateGradient
from sweeps.models.sae.span import compute_spans_by_cholesky
from sweeps.models.torch_module import batched
from sweeps.models.torch_module.replay import is_replayable
from sweeps.sets.splits import KFold

pytestmark = pytest.mark.usefixtures("untracked")

DEVICE = get_device()
TOLERANCES = {"rtol": 1e-4, "atol": 1e-3}
MOMENTUM = {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}
requires_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no GPU")


@pytest.fixture(scope="module")
def triton():
    return pytest.importorskip("triton")


def test_row_kernels_equal_eager_operations(triton):
    from sweeps.models.sae import row_kernels

    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 3, 5008, generator=generator).to(DEVICE)
    beta, moved = torch.tensor([0.5, torch.nan, -2]).double().to(DEVICE), torch.tensor([1, 0, 1]).bool().to(DEVICE)
    views = a[:, 3:4500], b[:, 3:4500]
    torch.testing.assert_close(
        row_kernels.compute_dots(*views).unbind(), row_operations.compute_dots(*views), **TOLERANCES
    )
    for operation, arguments in [("restore_rows", (b, moved)), ("update_direction", (b, beta, moved))]:
        actual, expected = a.clone(), a.clone()
        sums = getattr(row_kernels, operation)(actual, *arguments)
        expected_sums = getattr(row_operations, operation)(expected, *arguments)
        assert not torch.equal(actual, a)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(sums if sums is None else sums.unbind(), expected_sums, **TOLERANCES)


@pytest.mark.parametrize(("shape", "filters"), [((13, 20, 11), (3, 4, 2)), ((2, 31, 7), (9,)), ((30, 4, 29), (2, 3))])
def test_cnn_gpu_path_matches_reference_outputs_and_gradients(shape, filters, triton):
    network, reference = create_equivalent_networks([shape], filters)
    [volumes] = draw_volumes([shape], 3, 0, ties=True)
    [branch] = network.to(DEVICE, torch.float32).branches
    values, moments = zip(
        *(branch.extract_gpu_patches(volume.to(DEVICE, torch.float32), torch.float32) for volume in volumes),
        strict=True,
    )
    assert_same_outputs_and_gradients(
        network, reference, [volumes], [Patches(torch.stack(values), sum(moments))], rtol=2e-3, atol=1e-4
    )


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_max_pool_by_axis_equals_torch_with_ties(stride):
    values = torch.randint(3, (2, 3, 7, 2, 9), generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    outputs = [pool(values, (3, 2, 3), stride) for pool in (max_pool_by_axis, torch.nn.functional.max_pool3d)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.exp().sum(), values) for output in outputs))


def test_cholesky_spans_preserve_inner_products_of_dependent_and_collapsed_rows():
    random = np.random.default_rng(0)
    full_rank, collapsed = random.random((2, 21, 90))
    inputs = [full_rank, full_rank[[0, 1, 2, 2, 1]], 0.15 + 1e-6 * collapsed, np.zeros((7, 90))]
    inputs = [torch.tensor(values, dtype=torch.float32, device=DEVICE) for values in inputs]
    for values, span in zip(inputs, compute_spans_by_cholesky(inputs), strict=True):
        torch.testing.assert_close(span.coordinates @ span.basis.T, values, rtol=1e-5, atol=1e-5)
        projection = span.basis.T @ span.basis
        torch.testing.assert_close(projection @ projection, projection, rtol=0, atol=1e-4)


class Quadratic:
    def __init__(self, scales):
        self.scales = scales

    def evaluate(self, weights, gradient):
        torch.mul(self.scales, weights, out=gradient)
        return (gradient * weights).sum(1) / 2

    def compute_curvature(self, weights, direction, squared_norm, scratch):
        return (self.scales * direction**2).sum(1)

    def select_rows(self, rows):
        self.scales = self.scales[rows]


def test_stopped_rows_stay_frozen_while_other_rows_train():
    scales = torch.stack([torch.ones(16), torch.arange(1, 17), torch.logspace(0, 4, 16)]).double()
    frozen, compacted = (
        ScaledConjugateGradient(torch.ones(3, 16).double(), Quadratic(scales), 21, 16) for _ in range(2)
    )
    for _ in range(12):
        frozen._pending_losses.append(frozen._run_two_epochs())
    frozen._remove_stopped_rows()
    while not compacted.finished:
        compacted.step()
    assert len({len(losses) for losses in frozen.losses}) == 3
    assert frozen.losses == compacted.losses
    assert torch.equal(frozen.result, compacted.result)


@requires_gpu
def test_wide_autoencoders_are_deterministic_within_small_memory_limit():
    random, labels = np.random.default_rng(0), np.arange(90) % 2
    dataset = create_dataset({"table": create_table_source(random.random((90, 8000)) + 0.05 * labels[:, None])}, labels)
    training_sets = [dataset.take(np.arange(80), seed) for seed in range(40)]
    model = StackedAutoencoder(layers="1000-50", pretrain_epochs=20, softmax_epochs=40, finetune_epochs=40)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:  # as one batch, these folds need 8 GB
        first, second = (
            [fitted.score(dataset.subjects)[80:] @ [-1, 1] for fitted in model.fit(training_sets)] for _ in range(2)
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    np.testing.assert_array_equal(first, second)
    assert np.mean((np.array(first) > 0) == labels[80:]) > 0.9


@requires_gpu
def test_task_may_exceed_its_workers_fraction_of_the_gpu():
    gpu = replace(find_gpus()[0], memory_bytes=80 * 10**9)  # which has four workers
    byte_count = int(0.26 * torch.cuda.mem_get_info()[1])
    with closing(GpuProcess(1, gpu, Lock())) as process:
        assert process.run(partial(torch.cuda.caching_allocator_alloc, byte_count), is_never_cancelled)


@requires_gpu
def test_cnn_graph_replay_equals_eager_training(cohort, monkeypatch):
    model = ConvolutionalNetwork(filters="6-8", epochs=4, learning_rate=0.003)
    dataset = cohort.create_dataset(["gmd", "t1"], 0)
    [replayed] = model.fit([dataset])
    monkeypatch.setattr(training, "GraphedFunction", lambda function, device: function)
    [eager] = model.fit([dataset])
    torch.testing.assert_close(replayed.weights, eager.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "expected"), [("Dense", True), ("Annealed", False), ("Jittered", False)])
def test_a_module_that_changes_python_state_is_not_replayable(name, expected):
    assert is_replayable(getattr(user_networks, name)(5, 2).to(DEVICE), torch.ones(4, 5, device=DEVICE)) == expected


@requires_gpu
@pytest.mark.parametrize(
    ("name", "keys", "uses_graph"),
    [
        ("Dense", {}, True),
        ("Dense", {"module": {"norm": True}, "scheduler": COSINE, "optimizer": MOMENTUM}, True),
        ("Dense", {"optimizer": {"_target_": "torch.optim.RMSprop"}}, True),
        ("Dense", {"optimizer": {"_target_": "torch.optim.Adagrad"}}, False),
        ("Annealed", {}, False),
        ("WithConstant", {}, False),
    ],
)
def test_a_users_module_trains_on_the_gpu_as_on_the_cpu(name, keys, uses_graph, monkeypatch):
    model, dataset, graphs = build_model(name, epochs=12, patience=2, **keys), create_table_dataset(), []
    training_sets = [fold.select_training_set(dataset) for fold in KFold(folds=5, repeats=1).split(dataset)]
    monkeypatch.setattr(batched, "GraphedFunction", lambda *args: graphs.append(1) or GraphedFunction(*args))
    on_gpu = [fitted.score(dataset.subjects) for fitted in model.fit(training_sets)]
    assert bool(graphs) == uses_graph
    with use_device("cpu"):
        on_cpu = [fitted.score(dataset.subjects) for fitted in model.fit(training_sets)]
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)


@requires_gpu
@pytest.mark.parametrize("model", ["sae", "cnn3d"])
def test_a_bundle_trained_on_the_gpu_scores_the_same_on_the_cpu(model, cold):
    cold.train(*list_quick_overrides(model), *(["pool=40"] if model == "sae" else []))
    assert cold.metrics()["auc"] > 0.7
    cold.run("export")
    cold.run("predict", cold.data[0], "out=gpu.csv")
    cold.finish(cold.start("predict", cold.data[0], "out=cpu.csv", CUDA_VISIBLE_DEVICES="-1"))
    on_gpu, on_cpu = ([float(row["score"]) for row in read_csv(name)] for name in ("gpu.csv", "cpu.csv"))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-4, atol=1e-4)
