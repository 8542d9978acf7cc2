"""The stages that train a stacked autoencoder: each layer, the softmax layer, then the full stack."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeps.core.files import compute_digest
from sweeps.core.threads import count_available_threads, map_in_threads
from sweeps.models.devices import copy_to_device, get_device, get_memory_budget
from sweeps.models.live_progress import ProgressWriter
from sweeps.models.sae.networks import Classifier, Layer, Penalties, Regressor, SigmoidNetwork, SparseAutoencoder
from sweeps.models.sae.span import compute_spans, stack_padded
from sweeps.models.sae.stage_cache import load_or_compute
from sweeps.models.trainer import train_module
from sweeps.sets import Floats

INITIAL_WEIGHT_BOUND = 0.01  # initial weights are uniform in ±INITIAL_WEIGHT_BOUND
_CPU_BATCH_VALUES = 1_500_000  # weights and activations of a batch of folds; larger ones exceed the CPU cache
_GPU_STAGE_FRACTION = 0.5  # of the memory budget, for the batch that is being trained
_GPU_STACKS_FRACTION = 0.3  # for the inputs and finished layers of all folds


@dataclass
class AutoencoderStack:
    """One fold's network, built layer by layer. `codes` is the top layer's output for `inputs`."""

    inputs: Tensor
    labels: Tensor
    random: np.random.Generator
    codes: Tensor
    progress: ProgressWriter
    layers: list[Layer] = field(default_factory=list)
    curves: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def create(
        cls, inputs: Floats, labels: Floats, random: np.random.Generator, scratch: Path | None = None
    ) -> "AutoencoderStack":
        """Return a stack without layers. `labels` are encoded, (subjects, outputs)."""
        values, targets = (copy_to_device(array, get_device()) for array in (inputs, labels.astype(inputs.dtype)))
        return cls(values, targets, random, codes=values, progress=ProgressWriter(scratch))

    def draw_layer(self, input_count: int, output_count: int) -> Layer:
        """Return a layer's initial weights. They come from NumPy's generator, so they are the same on all devices."""
        size = input_count * output_count
        values = torch.empty(size + output_count, dtype=torch.float32, pin_memory=self.inputs.is_cuda)
        self.random.random(dtype=np.float32, out=values.numpy())
        values = values.to(self.inputs, non_blocking=True).mul_(2 * INITIAL_WEIGHT_BOUND).sub_(INITIAL_WEIGHT_BOUND)
        return values[:size].view(input_count, output_count), values[size:]


def count_gpu_stacks(subject_count: int, widths: Sequence[int]) -> int:
    """Return how many folds' stacks of these `widths`, the inputs' first, fit on the GPU at once. 0 without a GPU."""
    if get_device().type != "cuda":
        return 0
    stack_bytes = 4 * (_count_weights(widths) + 2 * subject_count * sum(widths))
    return max(1, int(_GPU_STACKS_FRACTION * get_memory_budget() / stack_bytes))


def pretrain_layer(
    stacks: Sequence[AutoencoderStack], width: int, penalties: Penalties, epochs: int, cache: Path | None = None
) -> None:
    """Add a layer, trained as an autoencoder of the codes so far. `cache` is a prefix for the paths of results."""

    def build_network(widths: list[int], inputs: Tensor, targets: Tensor, sample_weights: Tensor) -> SigmoidNetwork:
        return SparseAutoencoder(width, inputs, targets, sample_weights, penalties)

    def draw_initial_layers(stack: AutoencoderStack) -> list[Layer]:
        return [stack.draw_layer(stack.codes.shape[1], width), stack.draw_layer(width, stack.codes.shape[1])]

    for batch in _split_batches(stacks, lambda stack: [stack.codes.shape[1], width, stack.codes.shape[1]]):
        codes = [stack.codes for stack in batch]
        parts = [part for stack in batch for part in (stack.codes.cpu().numpy(), stack.random.bit_generator.state)]
        platform = codes[0].device.type, count_available_threads(), torch.__version__  # which affect rounding
        path = cache and Path(f"{cache}-{compute_digest(*parts, width, repr(penalties), epochs, platform)}.safetensors")
        initial_layers = list((map if codes[0].is_cpu else map_in_threads)(draw_initial_layers, batch))
        curve_name = f"pretrain{len(batch[0].layers) + 1}_loss"
        trained = _optimise(build_network, batch, curve_name, codes, codes, initial_layers, epochs, 1, path)
        for stack, layers in zip(batch, trained, strict=True):
            matrix, bias = layers[0]
            stack.layers.append((matrix, bias))
            stack.codes = torch.addmm(bias, stack.codes, matrix).sigmoid_()


def train_softmax(stacks: Sequence[AutoencoderStack], epochs: int) -> None:
    """Add the output layer, trained from zero on the last codes."""
    output_count = stacks[0].labels.shape[1]
    for batch in _split_batches(stacks, lambda stack: [stack.codes.shape[1], output_count]):
        codes, labels = [stack.codes for stack in batch], [stack.labels for stack in batch]
        initial_layers = [
            [(values.new_zeros(values.shape[1], output_count), values.new_zeros(output_count))] for values in codes
        ]
        trained = _optimise(_get_network_class(batch), batch, "softmax_loss", codes, labels, initial_layers, epochs)
        for stack, layers in zip(batch, trained, strict=True):
            stack.layers += layers


def fine_tune(stacks: Sequence[AutoencoderStack], epochs: int) -> None:
    for batch in _split_batches(stacks, lambda stack: _get_widths(stack.layers)):
        inputs, labels = [stack.inputs for stack in batch], [stack.labels for stack in batch]
        initial_layers = [stack.layers for stack in batch]
        trained = _optimise(_get_network_class(batch), batch, "finetune_loss", inputs, labels, initial_layers, epochs)
        for stack, layers in zip(batch, trained, strict=True):
            stack.layers = layers


def _get_network_class(stacks: Sequence[AutoencoderStack]) -> type[SigmoidNetwork]:
    return Regressor if stacks[0].labels.shape[1] == 1 else Classifier


def _get_widths(layers: Sequence[Layer]) -> list[int]:
    return [len(layers[0][0]), *(len(bias) for _, bias in layers)]


def _split_batches(
    stacks: Sequence[AutoencoderStack], get_widths: Callable[[AutoencoderStack], list[int]]
) -> Iterator[list[AutoencoderStack]]:
    """Yield batches of `stacks` whose networks have the same shape, at the fastest batch size."""
    by_shape: dict[tuple[int, ...], list[AutoencoderStack]] = {}
    for stack in stacks:
        by_shape.setdefault(tuple(get_widths(stack)), []).append(stack)
    for widths, group in by_shape.items():
        batch_size = _choose_batch_size(max(len(stack.inputs) for stack in group), widths, group[0].inputs.device)
        for start in range(0, len(group), batch_size):
            yield group[start : start + batch_size]


def _choose_batch_size(row_count: int, widths: Sequence[int], device: torch.device) -> int:
    weight_count = _count_weights([min(row_count, widths[0]), *widths[1:]])
    activation_count = row_count * sum(widths[1:])
    if device.type != "cuda":
        return max(1, _CPU_BATCH_VALUES // (weight_count + activation_count))
    # The optimiser's vectors; activations, eager and in the graph; initial and final weights; the inputs' span.
    value_count = 8 * weight_count + 20 * activation_count + 2 * _count_weights(widths) + 8 * row_count * widths[0]
    return max(1, int(_GPU_STAGE_FRACTION * get_memory_budget() / (4 * value_count)))


def _count_weights(widths: Sequence[int]) -> int:
    return sum(a * b for a, b in pairwise(widths))


def _optimise(
    build_network: Callable[[list[int], Tensor, Tensor, Tensor], SigmoidNetwork],
    stacks: Sequence[AutoencoderStack],
    curve_name: str,
    inputs: list[Tensor],
    targets: list[Tensor],
    initial_layers: list[list[Layer]],
    epochs: int,
    layer_count: int | None = None,
    cache_path: Path | None = None,
) -> Iterator[list[Layer]]:
    """Train all folds' networks in one module. Yield each one's first `layer_count` layers, and record its losses."""
    widths = _get_widths(initial_layers[0])
    spans = compute_spans(inputs)
    padded = stack_padded([span.coordinates for span in spans])
    sample_weights = stack_padded([values.new_full((len(values), 1), 1 / len(values)) for values in inputs])
    network = build_network([padded.shape[2], *widths[1:]], padded, stack_padded(targets), sample_weights)
    network.epochs, network.restart_every = epochs, sum((a + 1) * b for a, b in pairwise(widths))
    views = network.split_layers(network.weights)
    for fold, (span, layers) in enumerate(zip(spans, initial_layers, strict=True)):
        first, network.get_residual_norm(network.weights)[fold] = span.project(layers[0][0])
        for (matrices, biases), (matrix, bias) in zip(views, [(first, layers[0][1]), *layers[1:]], strict=True):
            matrices[fold, : len(matrix)], biases[fold, 0] = matrix, bias
    initial_norms = network.get_residual_norm(network.weights).tolist()

    def get_curves() -> dict[str, Any]:
        optimizer: Any = network.trainer.optimizers[0]
        return stacks[0].curves | {curve_name: optimizer.read_first_losses()}

    def train_network() -> dict[str, Tensor]:
        train_module(network, stacks[0].progress.report_steps(range(max(epochs, 1)), get_curves))
        results = {f"losses{fold}": torch.tensor(losses) for fold, losses in enumerate(network.losses)}
        for index, (matrices, biases) in enumerate(views[:layer_count]):
            results |= {f"matrices{index}": matrices.clone(), f"biases{index}": biases[:, 0].clone()}
        return results | {"norms": network.get_residual_norm(network.weights).clone()}

    results, indices = load_or_compute(cache_path, train_network), range(len(views[:layer_count]))
    final_norms = results["norms"].tolist()
    for fold, span in enumerate(spans):
        layers = [(results[f"matrices{i}"][fold].to(padded), results[f"biases{i}"][fold].to(padded)) for i in indices]
        layers[0] = span.rebuild(layers[0][0], final_norms[fold] / (initial_norms[fold] or 1)), layers[0][1]
        stacks[fold].curves[curve_name] = results[f"losses{fold}"].numpy()
        yield layers
