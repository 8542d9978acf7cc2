"""The autoencoder's kinds of network, as Lightning modules that hold a batch of folds.

Tensors have a leading fold axis. A fold's weights are one flat row, and `sample_weights` (folds, subjects, 1) is 1/N
for each subject and 0 for the padding of shorter folds. Gradients and curvature are computed explicitly: autograd would
need twice the matrix products for the curvature, and a new allocation for each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sweeps.models.devices import use_float32_precision
from sweeps.models.sae.row_operations import add_decay, broadcast_rows, compute_dot
from sweeps.models.sae.scg import MIN_GRADIENT, ScaledConjugateGradient
from sweeps.models.trainer import round_up_to_vector_size

type Layer = tuple[Tensor, Tensor]  # weights (inputs, outputs) and biases (outputs), with or without a fold axis

REGRESSION_DECAY = 0.001
REGRESSION_MIN_GRADIENT = 0.003  # with weight decay, the remaining epochs change no prediction that matters
_sigmoid_backward = torch.ops.aten.sigmoid_backward  # (x, y) -> x·y·(1 − y), in one pass


def _allow_tf32[**P](method: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Run `method` in TF32 on a GPU. Derivatives only propose a step; the loss, which accepts it, stays in float32."""
    return use_float32_precision(torch.backends.cuda.matmul, "tf32")(method) if torch.cuda.is_available() else method


@dataclass(frozen=True)
class Penalties:
    l2: float
    sparsity_weight: float
    sparsity: float


class SigmoidNetwork(LightningModule):
    """Sigmoid layers and a final linear layer. A subclass defines the loss on its output.

    A row holds all weight matrices, then the penalised residual norm (see `span.Span`), then the biases.
    """

    def __init__(self, widths: Sequence[int], inputs: Tensor, targets: Tensor, sample_weights: Tensor) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.shapes = list(pairwise(widths))
        self.penalised_count = sum(a * b for a, b in self.shapes) + 1
        size = round_up_to_vector_size(self.penalised_count + sum(widths[1:]))
        self.split_sizes = [
            *(a * b for a, b in self.shapes),
            1,
            *widths[1:],
            size - self.penalised_count - sum(widths[1:]),
        ]
        self.weights = inputs.new_zeros(len(inputs), size)
        self.inputs, self.targets, self.sample_weights = inputs, targets, sample_weights
        self.decay = 0.0  # twice the factor of Σw² in the loss
        self.epochs, self.min_gradient = 0, MIN_GRADIENT
        self.restart_every = size
        self.losses: list[list[float]] = []
        self.codes: list[Tensor] = []  # each layer's inputs
        self.errors: list[Tensor] = []  # the loss's gradient with respect to each layer's pre-activations

    def split_layers(self, flat: Tensor) -> list[Layer]:
        """Return each layer's weights and biases as views of `flat`."""
        parts = flat.split_with_sizes(self.split_sizes, 1)
        biases = parts[len(self.shapes) + 1 :]
        return [(parts[i].unflatten(1, shape), biases[i].unsqueeze(1)) for i, shape in enumerate(self.shapes)]

    def get_residual_norm(self, flat: Tensor) -> Tensor:
        """Return a view of the norm of the first layer's weights outside the span, one per row of `flat`."""
        return flat[:, self.penalised_count - 1]

    def configure_optimizers(self) -> ScaledConjugateGradient:
        optimizer = ScaledConjugateGradient(self.weights, self, self.epochs, self.restart_every, self.min_gradient)
        self.losses = optimizer.losses
        return optimizer

    def training_step(self, epoch: int) -> None:
        optimizer = self.trainer.optimizers[0]
        assert isinstance(optimizer, ScaledConjugateGradient)
        optimizer.step()
        self.trainer.should_stop = optimizer.finished

    def select_rows(self, rows: Tensor) -> None:
        self.inputs, self.targets = self.inputs[rows], self.targets[rows]
        self.sample_weights = self.sample_weights[rows]

    def evaluate(self, weights: Tensor, gradient: Tensor) -> Tensor:
        layers = self.split_layers(weights)
        self.codes, self.errors = [self.inputs], []
        for matrix, bias in layers[:-1]:
            self.codes.append(torch.baddbmm(bias, self.codes[-1], matrix).sigmoid_())
        loss, error = self.compute_output_loss(torch.baddbmm(layers[-1][1], self.codes[-1], layers[-1][0]))
        return self._backpropagate(weights, gradient, loss, error)

    @_allow_tf32
    def _backpropagate(self, weights: Tensor, gradient: Tensor, loss: Tensor, error: Tensor) -> Tensor:
        """Fill `gradient` from the output's `error`, and return `loss` with the penalties added."""
        layers, gradients = self.split_layers(weights), self.split_layers(gradient)
        for index in reversed(range(len(layers))):
            self.errors.insert(0, error)
            matrix, codes = layers[index][0], self.codes[index]
            torch.bmm(codes.mT, error, out=gradients[index][0])
            torch.sum(error, 1, keepdim=True, out=gradients[index][1])
            if index:
                grad_codes = torch.bmm(error, matrix.mT)
                loss = loss + self.compute_code_loss(codes, grad_codes)
                error = _sigmoid_backward(grad_codes, codes)
        self.get_residual_norm(gradient).zero_()
        if self.decay:
            loss = loss + self.decay / 2 * add_decay(gradient, weights, self.decay, self.penalised_count)
        return loss

    @_allow_tf32
    def compute_curvature(self, weights: Tensor, direction: Tensor, squared_norm: Tensor, scratch: Tensor) -> Tensor:
        """Return the exact second derivative along `direction`, from one forward-mode pass."""
        layers, layer_directions = self.split_layers(weights), self.split_layers(direction)
        biases = direction[:, self.penalised_count :]
        total = (
            self.decay * (squared_norm - compute_dot(biases, biases)) if self.decay else torch.zeros_like(squared_norm)
        )
        tangent = torch.baddbmm(layer_directions[0][1], self.inputs, layer_directions[0][0])
        for index in range(1, len(layers)):
            codes, error = self.codes[index], self.errors[index - 1]
            total = total + compute_dot(torch.addcmul(error, error, codes, value=-2).mul_(tangent), tangent)
            code_tangent = _sigmoid_backward(tangent, codes)
            cross = torch.bmm(code_tangent, layer_directions[index][0])
            total = total + self.compute_code_curvature(code_tangent) + 2 * compute_dot(self.errors[index], cross)
            tangent = self.compute_sum_tangent(
                codes, code_tangent, layers[index], layer_directions[index], cross, scratch
            )
        return total + self.compute_output_curvature(tangent)

    def compute_sum_tangent(
        self, codes: Tensor, code_tangent: Tensor, layer: Layer, layer_direction: Layer, cross: Tensor, scratch: Tensor
    ) -> Tensor:
        """Return the directional derivative of a layer's pre-activations: hP + ḣW, given `cross` = ḣP."""
        return torch.baddbmm(layer_direction[1], codes, layer_direction[0]).baddbmm_(code_tangent, layer[0])

    def compute_output_loss(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and its gradient with respect to `sums`."""
        raise NotImplementedError

    def compute_output_curvature(self, tangent: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_code_loss(self, codes: Tensor, grad_codes: Tensor) -> Tensor | float:
        """Return the penalty on the hidden `codes`, and add its gradient to `grad_codes`."""
        return 0.0

    def compute_code_curvature(self, code_tangent: Tensor) -> Tensor | float:
        return 0.0


class Classifier(SigmoidNetwork):
    """Softmax, with the mean cross-entropy over subjects × classes. Targets are one-hot."""

    def compute_output_loss(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        # In float64, as the loss of a separated training set falls below float32's resolution near 1.
        log_probabilities = sums.double().log_softmax(2)
        self.probabilities = log_probabilities.exp()
        sample_weights = self.sample_weights / sums.shape[2]
        loss = -(log_probabilities * self.targets * sample_weights).sum((1, 2))
        return loss, ((self.probabilities - self.targets) * sample_weights).to(sums.dtype)

    def compute_output_curvature(self, tangent: Tensor) -> Tensor:
        centred = tangent - (self.probabilities * tangent).sum(2, keepdim=True)
        return (self.probabilities * centred.square() * self.sample_weights).sum((1, 2)) / tangent.shape[2]


class Regressor(SigmoidNetwork):
    """One linear output, with half the mean squared error. Without weight decay, it interpolates the labels' noise."""

    def __init__(self, widths: Sequence[int], inputs: Tensor, targets: Tensor, sample_weights: Tensor) -> None:
        super().__init__(widths, inputs, targets, sample_weights)
        self.decay, self.min_gradient = REGRESSION_DECAY, REGRESSION_MIN_GRADIENT

    def compute_output_loss(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        residual = sums - self.targets
        return (residual.double().square() * self.sample_weights).sum((1, 2)) / 2, residual * self.sample_weights

    def compute_output_curvature(self, tangent: Tensor) -> Tensor:
        return (tangent.double().square() * self.sample_weights).sum((1, 2))


class SparseAutoencoder(SigmoidNetwork):
    """One hidden layer and a sigmoid decoder: squared error, L2 and KL sparsity, each divided by the output width."""

    def __init__(
        self, width: int, inputs: Tensor, targets: Tensor, sample_weights: Tensor, penalties: Penalties
    ) -> None:
        outputs = targets.shape[2]
        super().__init__([inputs.shape[2], width, outputs], inputs, targets, sample_weights)
        self.decay = 2 * penalties.l2 / outputs
        self.sparsity, self.sparsity_factor = penalties.sparsity, 2 * penalties.sparsity_weight / outputs

    def compute_output_loss(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        self.sums, self.outputs = sums, sums.sigmoid()
        residual = self.outputs - self.targets
        weighted = residual * (self.sample_weights * (2 / sums.shape[2]))
        loss = compute_dot(weighted, residual) / 2
        return loss, _sigmoid_backward(weighted, self.outputs, grad_input=weighted)

    def compute_output_curvature(self, tangent: Tensor) -> Tensor:
        error = self.errors[-1]
        buffer = torch.addcmul(error, error, self.outputs, value=-2).mul_(tangent)
        total = compute_dot(buffer, tangent)
        _sigmoid_backward(tangent, self.outputs, grad_input=buffer).mul_(
            (self.sample_weights * (2 / tangent.shape[2])).sqrt()
        )
        return total + compute_dot(buffer, buffer)

    def compute_code_loss(self, codes: Tensor, grad_codes: Tensor) -> Tensor:
        rho = self.sparsity
        # The mean activity enters the loss, so a GPU must not take it as a TF32 matrix product.
        activity = (
            torch.bmm(self.sample_weights.mT, codes)
            if codes.is_cpu
            else (self.sample_weights * codes).sum(1, keepdim=True)
        )
        self.activity = q = activity.double()
        grad_codes.addcmul_(
            self.sample_weights, ((1 - rho) / (1 - q) - rho / q).to(codes.dtype), value=self.sparsity_factor
        )
        divergence = rho * (rho / q).log() + (1 - rho) * ((1 - rho) / (1 - q)).log()
        return self.sparsity_factor * divergence.sum((1, 2))

    def compute_code_curvature(self, code_tangent: Tensor) -> Tensor:
        rho, q = self.sparsity, self.activity
        tangent = torch.bmm(self.sample_weights.mT, code_tangent)
        return self.sparsity_factor * (tangent.square() * (rho / q**2 + (1 - rho) / (1 - q) ** 2)).sum((1, 2))

    def compute_sum_tangent(
        self, codes: Tensor, code_tangent: Tensor, layer: Layer, layer_direction: Layer, cross: Tensor, scratch: Tensor
    ) -> Tensor:
        """Return hP + ḣW with one decoder product instead of two, by (h + sḣ)(W + sP) = hW + s(hP + ḣW) + s²ḣP.

        That holds for any s. The largest s that keeps both sums at the magnitude of their first term loses no
        precision.
        """
        (matrix, bias), (matrix_direction, bias_direction) = layer, layer_direction
        sample = slice(None), slice(max(1, matrix.shape[1] // 16))
        ratios = [
            compute_dot(a, a) / compute_dot(b, b)
            for a, b in [(codes, code_tangent), (matrix[sample], matrix_direction[sample])]
        ]
        s = broadcast_rows(torch.fmin(*ratios).sqrt().nan_to_num(nan=1.0, posinf=1.0), codes)
        shifted_matrix = torch.addcmul(matrix, matrix_direction, s, out=self.split_layers(scratch)[-1][0])
        sums = torch.baddbmm(
            torch.addcmul(bias, bias_direction, s), torch.addcmul(codes, code_tangent, s), shifted_matrix
        )
        return sums.sub_(self.sums).div_(s).addcmul_(cross, s, value=-1)
