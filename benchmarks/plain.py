"""Reference implementations in SciPy and torch.nn, one fold at a time, for tests and benchmarks."""

from itertools import pairwise

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import nn
from torch.nn import functional


def select_voxels(values, labels, size):
    magnitude = np.abs(values).mean(axis=0, dtype=np.float64)
    eligible = np.flatnonzero(magnitude > 0.1 * magnitude.max())
    eligible_values = values[:, eligible].astype(np.float64)
    p = mannwhitneyu(eligible_values[labels == 1], eligible_values[labels == 0], method="asymptotic").pvalue
    p = np.nan_to_num(p, nan=1)  # a constant voxel has no evidence of a difference
    return eligible[np.argsort(p, kind="stable")[:size]]


def minimise_by_scg(compute_loss, weights, epochs, exact=False):
    """Return the `weights` that minimise `compute_loss` by Møller's scaled conjugate gradient.

    The curvature comes from a gradient difference, or if `exact` from a second backward pass.
    """

    def compute_loss_and_gradient(w):
        w = w.detach().requires_grad_()
        loss = compute_loss(w)
        return loss.item(), torch.autograd.grad(loss, w)[0]

    def compute_curvature(w, g, p):
        if exact:
            return float(p @ torch.autograd.functional.vhp(compute_loss, w, p)[1])
        step_size = 1e-2 / float(p.norm())
        return float(p @ (compute_loss_and_gradient(w + step_size * p)[1] - g)) / step_size

    loss, g = compute_loss_and_gradient(weights)
    p, damping, step_accepted = -g, 5e-7, True
    for epoch in range(1, epochs + 1):
        if g.norm() < 1e-6:
            break
        squared_norm, mu = float(p @ p), float(-p @ g)
        if step_accepted:
            directional_curvature = compute_curvature(weights, g, p)
        delta = directional_curvature + damping * squared_norm
        if delta <= 0:
            delta, damping = damping * squared_norm - delta, 2 * (damping - delta / squared_norm)
        trial = weights + mu / delta * p
        trial_loss, trial_g = compute_loss_and_gradient(trial)
        reduction_ratio = 2 * delta * (loss - trial_loss) / mu**2 if np.isfinite(trial_loss) and mu else -1
        if step_accepted := reduction_ratio >= 0:
            beta = 0 if epoch % len(weights) == 0 else float(trial_g @ trial_g - trial_g @ g) / mu
            weights, loss, g, p = trial, trial_loss, trial_g, beta * p - trial_g
        if reduction_ratio >= 0.75:
            damping /= 4
        elif reduction_ratio < 0.25:
            damping += delta * (1 - reduction_ratio) / squared_norm
    return weights


def train_autoencoder(inputs, labels, widths, draw, epochs=(100, 1000, 1000), exact=False):
    """Return the trained layers as (matrix, bias) pairs. `draw(inputs, outputs)` returns a layer's initial pair."""

    def optimise_layers(layers, compute_loss, epochs):
        parameters = [parameter for layer in layers for parameter in layer]

        def unflatten_layers(flat):
            pieces = [
                p.view(parameter.shape)
                for p, parameter in zip(flat.split([p.numel() for p in parameters]), parameters, strict=True)
            ]
            return list(zip(pieces[::2], pieces[1::2], strict=True))

        initial = torch.cat([parameter.flatten() for parameter in parameters])
        return unflatten_layers(
            minimise_by_scg(lambda flat: compute_loss(unflatten_layers(flat)), initial, epochs, exact)
        )

    def compute_reconstruction_loss(layers, x):
        (w1, b1), (w2, b2) = layers
        hidden = torch.sigmoid(x @ w1 + b1)
        q, rho, width = hidden.mean(0), 0.15, x.shape[1]
        divergence = (rho * torch.log(rho / q) + (1 - rho) * torch.log((1 - rho) / (1 - q))).sum()
        error = (torch.sigmoid(hidden @ w2 + b2) - x).square().mean()
        return error + 0.004 / width * (w1.square().sum() + w2.square().sum()) + 2 * 4 / width * divergence

    stack, codes = [], inputs
    for width in widths:
        initial = [draw(codes.shape[1], width), draw(width, codes.shape[1])]
        stack.append(
            optimise_layers(initial, lambda layers, x=codes: compute_reconstruction_loss(layers, x), epochs[0])[0]
        )
        codes = torch.sigmoid(codes @ stack[-1][0] + stack[-1][1])
    output_layer = [(codes.new_zeros(codes.shape[1], 2), codes.new_zeros(2))]
    stack += optimise_layers(
        output_layer, lambda layers: functional.cross_entropy(compute_logits(layers, codes), labels) / 2, epochs[1]
    )
    return optimise_layers(
        stack, lambda layers: functional.cross_entropy(compute_logits(layers, inputs), labels) / 2, epochs[2]
    )


def compute_logits(layers, x):
    for matrix, bias in layers[:-1]:
        x = torch.sigmoid(x @ matrix + bias)
    return x @ layers[-1][0] + layers[-1][1]


class SamePadding(nn.Module):
    """Pads for a window of 3, so that each side becomes ⌈n / stride⌉."""

    def __init__(self, stride, value=0.0):
        super().__init__()
        self.stride, self.value = stride, value

    def forward(self, x):
        totals = [(-(-side // self.stride) - 1) * self.stride + 3 - side for side in x.shape[:1:-1]]
        return functional.pad(
            x, [pad for total in totals for pad in (total // 2, total - total // 2)], value=self.value
        )


class Cnn(nn.Module):
    def __init__(self, shapes, filters, conv_stride=3, pool_stride=1):
        super().__init__()

        def build_block(a, b):
            pool = (
                [nn.MaxPool3d(3, 1, 1)]
                if pool_stride == 1
                else [SamePadding(pool_stride, -np.inf), nn.MaxPool3d(3, pool_stride)]
            )
            return nn.Sequential(
                SamePadding(conv_stride), nn.Conv3d(a, b, 3, conv_stride), nn.BatchNorm3d(b), nn.ReLU(), *pool
            )

        self.branches = nn.ModuleList(
            nn.Sequential(*(build_block(*pair) for pair in pairwise([1, *filters]))) for _ in shapes
        )
        downsampling_factor = (conv_stride * pool_stride) ** len(filters)
        width = filters[-1] * sum(int(np.prod([-(-side // downsampling_factor) for side in shape])) for shape in shapes)
        self.dense, self.dropout, self.output = nn.Linear(width, 10), nn.Dropout(0.5), nn.Linear(10, 2)

    def forward(self, volumes):
        codes = [branch(x[:, None]).movedim(1, -1).flatten(1) for branch, x in zip(self.branches, volumes, strict=True)]
        return self.output(self.dropout(self.dense(torch.cat(codes, 1))))


def build_perceptron(inputs, widths, dropout):
    hidden = [
        module for a, b in pairwise([inputs, *widths]) for module in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(dropout))
    ]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 2))
