"""Compares folds trained in a batch with a PyTorch reference trained on one fold, in float64."""

import dataclasses

import numpy as np
import plain
import pytest
import torch
from kit import create_dataset, create_table_source

from sweeps.models.mlp import Perceptron
from sweeps.models.mlp.network import FoldData, PerceptronBatch, train_folds
from sweeps.models.sae import StackedAutoencoder, row_loops, row_operations
from sweeps.models.sae.networks import Penalties
from sweeps.models.sae.training import AutoencoderStack, fine_tune, pretrain_layer, train_softmax
from sweeps.models.trainer import train_module


@pytest.mark.parametrize("input_count", [60, 9], ids=["in the rows' span", "more subjects than inputs"])
def test_batched_autoencoder_matches_reference(input_count):
    random = np.random.default_rng(0)
    folds = [(random.random((size, input_count)), np.arange(size) % 2) for size in (20, 23, 21)]
    stacks = [
        AutoencoderStack.create(x, np.eye(2)[y], np.random.default_rng(seed)) for seed, (x, y) in enumerate(folds)
    ]
    for width in (30, 5):
        pretrain_layer(stacks, width, Penalties(0.004, 4, 0.15), 10)
    train_softmax(stacks, 2)
    fine_tune(stacks, 6)
    for seed, ((x, y), stack) in enumerate(zip(folds, stacks, strict=True)):
        draw_layer = AutoencoderStack(torch.from_numpy(x), None, np.random.default_rng(seed), None, None).draw_layer
        expected = plain.train_autoencoder(
            torch.from_numpy(x), torch.from_numpy(y), (30, 5), draw_layer, (10, 2, 6), exact=True
        )
        torch.testing.assert_close(stack.layers, expected, rtol=1e-4, atol=1e-6, check_device=False)


def test_removing_finished_fold_from_batch_does_not_affect_other_folds():
    random = np.random.default_rng(0)
    labels = np.arange(40) % 2
    separable, inseparable = random.random((40, 3)) + 5 * labels[:, None], random.random((40, 3))
    batched = [AutoencoderStack.create(x, np.eye(2)[labels], random) for x in (separable, inseparable)]
    unbatched = [AutoencoderStack.create(x, np.eye(2)[labels], random) for x in (separable, inseparable)]
    for stacks in (batched, unbatched[:1], unbatched[1:]):
        train_softmax(stacks, 300)
    lengths = [len(stack.curves["softmax_loss"]) for stack in batched]
    assert lengths[0] != lengths[1]
    assert lengths == [len(stack.curves["softmax_loss"]) for stack in unbatched]
    torch.testing.assert_close([stack.layers for stack in batched], [stack.layers for stack in unbatched])


def create_fold_data(seed, row_count, width, validation_count=8):
    random = np.random.default_rng(seed)
    inputs, labels = random.normal(size=(row_count, width)), np.arange(row_count) % 3 == 0
    inputs[labels, 0] += 1
    return FoldData(
        inputs, create_dataset({"table": create_table_source(inputs)}, labels, seed=seed), np.arange(validation_count)
    )


def test_batched_perceptron_matches_reference():
    settings = Perceptron(layers="7-5", epochs=4, batch_size=8, patience=None, dropout=0.25, input_dropout=0.125)
    folds = [create_fold_data(0, 45, 6), create_fold_data(1, 42, 4), create_fold_data(2, 48, 5)]
    module = PerceptronBatch(settings, folds, steps_per_epoch=5)
    train_module(module, range(settings.epochs))
    for fold, (layers, curves) in zip(folds, module.collect_results(), strict=True):
        network = plain.build_perceptron(fold.inputs.shape[1], settings.layers, 0).double()
        dense_layers = [layer for layer in network if isinstance(layer, torch.nn.Linear)]
        for layer, initial_weights in zip(dense_layers, fold.draw_initial_weights(settings.layers), strict=True):
            layer.weight.data, layer.bias.data = torch.tensor(initial_weights.T), layer.bias * 0
        adam = torch.optim.Adam(network.parameters(), 1e-3, eps=1e-7, weight_decay=settings.weight_decay)
        x, y, sample_weights = map(
            torch.from_numpy, (fold.inputs, fold.training.labels, fold.training.balancing_weights())
        )
        mask_source = PerceptronBatch(settings, [fold], steps_per_epoch=5)
        for _ in range(settings.epochs):
            order, masks, _ = mask_source._draw_epoch()
            for step, rows in enumerate(np.split(order[0, : len(fold.train_indices)], range(8, 40, 8))):
                activations = x[rows]
                for index, (layer, rate) in enumerate(zip(dense_layers, (0.125, 0.25, 0.25), strict=True)):
                    activations = layer(
                        (activations.relu() if index else activations) * masks[index][step][0, : len(rows)] / (1 - rate)
                    )
                adam.zero_grad()
                row_losses = torch.nn.functional.cross_entropy(activations, y[rows], reduction="none")
                (row_losses * sample_weights[rows]).mean().backward()
                adam.step()
        for (matrix, bias), layer in zip(layers, dense_layers, strict=True):
            np.testing.assert_allclose(matrix, layer.weight.detach().T, atol=1e-8)
            np.testing.assert_allclose(bias, layer.bias.detach(), atol=1e-8)
        losses = torch.nn.functional.cross_entropy(network(x[:8]), y[:8], reduction="none").detach()
        assert curves["validation_loss"][-1] == pytest.approx(np.average(losses, weights=sample_weights[:8]), rel=1e-5)


def test_perceptrons_stop_independently_and_restore_best_weights():
    settings = Perceptron(epochs=200, patience=3, learning_rate=0.02)
    folds = [create_fold_data(seed, size, 5, 12) for seed, size in enumerate([50, 51, 52, 70])]
    batched = train_folds(settings, folds)
    assert len({len(curves["train_loss"]) for _, curves in batched}) > 1
    for fold, (layers, curves) in zip(folds, batched, strict=True):
        best_epoch = int(curves["validation_loss"].argmin())
        assert len(curves["validation_loss"]) == best_epoch + 4
        [(unbatched, _)] = train_folds(Perceptron(epochs=best_epoch + 1, patience=None, learning_rate=0.02), [fold])
        np.testing.assert_allclose(layers[0][0], unbatched[0][0], atol=1e-9)


def test_perceptrons_resume_from_their_checkpoint_to_the_same_weights(tmp_path, monkeypatch):
    rng, model = np.random.default_rng(0), Perceptron(layers="8", epochs=12, patience=2, learning_rate=0.05)
    dataset = create_dataset({"table": create_table_source(rng.normal(size=(80, 5)))}, np.arange(80) % 2)
    sets = [dataclasses.replace(dataset, seed=seed, scratch=tmp_path) for seed in range(4)]
    expected, step, epochs = list(model.fit(sets)), PerceptronBatch.training_step, []

    def interrupt_once(module, epoch):
        epochs.append(epoch)
        if epochs == [0, 1, 2, 3, 4]:
            raise MemoryError
        step(module, epoch)

    monkeypatch.setattr("sweeps.models.history.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(PerceptronBatch, "training_step", interrupt_once)
    with pytest.raises(MemoryError):
        list(model.fit(sets))
    for resumed, fitted in zip(model.fit(sets), expected, strict=True):
        np.testing.assert_array_equal(resumed.score(dataset.subjects), fitted.score(dataset.subjects))
    assert epochs[5] == 4


def test_stack_reuses_the_cached_layers_of_one_that_begins_alike(tmp_path, monkeypatch):
    dataset = create_dataset(
        {"table": create_table_source(np.random.default_rng(0).random((20, 60)))}, np.arange(20) % 2
    )
    cached, epochs = (
        dataclasses.replace(dataset, cache_prefix=tmp_path / "code"),
        {"pretrain_epochs": 5, "finetune_epochs": 5, "softmax_epochs": 5},
    )
    [expected] = StackedAutoencoder(layers="12-4", **epochs).fit([dataset])
    list(StackedAutoencoder(layers="12", **epochs).fit([cached]))
    stages = []
    monkeypatch.setattr("sweeps.models.sae.training.train_module", lambda *a: stages.append(a) or train_module(*a))
    [fitted] = StackedAutoencoder(layers="12-4", **epochs).fit([cached])
    assert len(stages) == 3
    np.testing.assert_array_equal(fitted.score(dataset.subjects), expected.score(dataset.subjects))
    list(StackedAutoencoder(layers="12", l2=0.1, **epochs).fit([cached]))
    list(StackedAutoencoder(layers="12", **epochs).fit([dataclasses.replace(cached, seed=1)]))
    assert len(stages) == 9


def test_fused_loops_match_the_eager_operations():
    a, b = torch.randn(2, 3, 9000, generator=torch.Generator().manual_seed(0))
    beta, moved = torch.tensor([0.5, 2, -1]).double(), torch.tensor([True, False, True])
    for name, arguments in [("compute_dots", ()), ("update_direction", (beta, moved)), ("add_decay", (0.1, 8500))]:
        fused, eager = a.clone(), a.clone()
        expected = getattr(row_operations, name)(eager, b, *arguments)
        np.testing.assert_allclose(
            getattr(row_loops, name)(fused, b, *arguments), torch.stack(list(expected)), 1e-4, 1e-3
        )
        np.testing.assert_allclose(fused, eager, atol=1e-6)
