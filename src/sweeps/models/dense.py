"""Applies a trained stack of dense layers, with NumPy alone."""

from collections.abc import Callable, Sequence

from sweeps.core.targets import Target, merge_contrasts
from sweeps.sets import Floats

type Layers = Sequence[tuple[Floats, Floats]]  # weights (inputs, outputs) and biases


def compute_activations(layers: Layers, inputs: Floats, activate: Callable[[Floats], Floats]) -> list[Floats]:
    """Return `inputs`, each hidden layer's activations, and the last layer's logits."""
    activations = [inputs]
    for matrix, bias in layers[:-1]:
        activations.append(activate(activations[-1] @ matrix + bias))
    return [*activations, activations[-1] @ layers[-1][0] + layers[-1][1]]


def compute_attribution(
    layers: Layers, activations: Sequence[Floats], derivative: Callable[[Floats], Floats], target: Target
) -> Floats:
    """Return the mean change of the log-odds, or of the predicted number, for one standard deviation of each input.

    `derivative` maps a layer's activations to the derivative of its activation function.
    """
    gradient = target.contrasts[:, None]
    for (matrix, _), activation in zip(layers[:0:-1], activations[-2:0:-1], strict=True):
        gradient = gradient @ matrix.T * derivative(activation)
    return merge_contrasts(gradient.mean(axis=1) @ layers[0][0].T) * activations[0].std(axis=0)
