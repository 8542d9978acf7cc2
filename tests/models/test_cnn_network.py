"""Compares the optimised network with a reference built from torch.nn, in float64."""

import numpy as np
import plain
import pytest
import torch

from sweeps.models.cnn import ConvolutionalNetwork
from sweeps.models.cnn.network import Network


def select_active_taps(kernel, window):
    """Return the taps of a reference `kernel` that overlap data."""
    spans = [slice(1, 2) if taps == 1 else slice(0, taps) for taps in window.taps]
    return kernel[:, :, spans[0], spans[1], spans[2]]


def convert_to_matrix(kernel, window):
    return select_active_taps(kernel, window).permute(2, 3, 4, 1, 0).flatten(0, 3)


def pair_parameters(network, reference, get_tensor):
    """Yield each parameter of `network` with `get_tensor` of its `reference` counterpart, in the same layout."""
    start = 0
    for branch, blocks in zip(network.branches, reference.branches, strict=True):
        for window, matrix, norm, block in zip(branch.windows, branch.matrices, branch.norms, blocks, strict=False):
            yield matrix, convert_to_matrix(get_tensor(block[1].weight), window)
            yield from [(norm.weight, get_tensor(block[2].weight)), (norm.bias, get_tensor(block[2].bias))]
        yield (
            branch.matrices[-1],
            get_tensor(reference.dense.weight)[:, start : (start := start + len(branch.matrices[-1]))].T,
        )
    yield from [
        (network.dense_bias, get_tensor(reference.dense.bias)),
        (network.output_bias, get_tensor(reference.output.bias)),
    ]
    yield network.output, get_tensor(reference.output.weight).T


def create_equivalent_networks(shapes, filters, strides=(3, 1)):
    torch.manual_seed(0)
    reference = plain.Cnn(shapes, filters, *strides).double()
    reference.dropout.p = 0
    network = Network(
        shapes, ConvolutionalNetwork(filters=filters, conv_stride=strides[0], pool_stride=strides[1])
    ).double()
    with torch.no_grad():
        for block in (block for blocks in reference.branches for block in blocks):
            block[1].bias.zero_()
            block[2].weight.normal_()  # about half are negative
            block[2].bias.normal_(0, 0.5)
        for parameter, values in pair_parameters(network, reference, lambda tensor: tensor):
            parameter.copy_(values)
    return network, reference


def assert_same_outputs_and_gradients(network, reference, volumes, batches, rtol=1e-6, atol=1e-9):
    labels = torch.arange(len(volumes[0])) % 2
    network.zero_grad(), reference.zero_grad()
    actual, expected = network(batches).cpu().double(), reference(volumes)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)
    for logits in (actual, expected):
        torch.nn.functional.cross_entropy(logits, labels).backward()
    for parameter, gradient in pair_parameters(network, reference, lambda tensor: tensor.grad):
        torch.testing.assert_close(parameter.grad.cpu().double(), gradient, rtol=rtol, atol=atol)


def draw_volumes(shapes, subject_count, seed, ties=False):
    random = np.random.default_rng(seed)
    volumes = [torch.from_numpy(random.normal(size=(subject_count, *shape))) for shape in shapes]
    for volume in volumes if ties else ():
        volume[:, : volume.shape[1] // 2] = 0  # background, where all values in a window are equal
        volume[:, :, :, 12:] = 1
    return volumes


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("shapes", "filters"),
    [
        ([(31, 37, 29)], (4, 6, 5, 3, 7)),
        ([(16, 9, 20)], (5,)),
        ([(2, 40, 1)], (3, 9)),
        ([(28, 30, 32), (13, 14, 15)], (3, 4, 5)),
    ],
)
def test_fast_path_matches_reference_outputs_and_gradients(shapes, filters, ties):
    network, reference = create_equivalent_networks(shapes, filters)
    for seed, (subject_count, training) in enumerate([(5, True), (12, True), (3, True), (4, False)]):
        network.train(training), reference.train(training)
        volumes = draw_volumes(shapes, subject_count, seed, ties)
        patches = [
            [branch.extract_patches(volume) for volume in batch]
            for branch, batch in zip(network.branches, volumes, strict=True)
        ]
        assert_same_outputs_and_gradients(network, reference, volumes, patches)


@pytest.mark.parametrize("strides", [(3, 1), (1, 3), (2, 2), (1, 1), (3, 3)])
def test_general_path_matches_reference_outputs_and_gradients(strides):
    shapes = [(11, 14, 9)]
    network, reference = create_equivalent_networks(shapes, (3, 4, 5), strides)
    volumes = draw_volumes(shapes, 4, 0)
    assert_same_outputs_and_gradients(network, reference, volumes, volumes)


def test_omitted_taps_have_zero_reference_gradient():
    network, reference = create_equivalent_networks([(9, 6, 3)], (2, 3, 4))
    reference(draw_volumes([(9, 6, 3)], 4, 0)).square().sum().backward()
    for window, block in zip(network.branches[0].windows, reference.branches[0], strict=False):
        gradient = block[1].weight.grad
        assert gradient.count_nonzero() == select_active_taps(gradient, window).count_nonzero()


def test_paper_grid_has_documented_layer_shapes():
    [branch] = Network([(121, 145, 121)], ConvolutionalNetwork(filters="CNN-2")).branches
    assert [w.outputs for w in branch.windows[:5]] == [(41, 49, 41), (14, 17, 14), (5, 6, 5), (2, 2, 2), (1, 1, 1)]
