"""The networks' losses. The last axis of `outputs` has one entry for a number, or a logit for each class."""

import torch
from torch import Tensor


def get_metric_name(output_count: int) -> str:
    """Return the name of the curve that accompanies the loss. An MAE is in standard deviations of the label."""
    return "mae" if output_count == 1 else "accuracy"


def compute_losses(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's loss and metric for encoded `targets`: half the squared error, or the cross-entropy."""
    if outputs.shape[-1] == 1:
        errors = (outputs - targets)[..., 0]
        return errors.square() / 2, errors.abs()
    if outputs.shape[-1] == 2:
        margins = (outputs[..., 1] - outputs[..., 0]) * (targets[..., 1] - targets[..., 0])
        return torch.nn.functional.softplus(-margins), (margins > 0).to(margins.dtype)
    return -(outputs.log_softmax(-1) * targets).sum(-1), targets.gather(-1, outputs.argmax(-1, keepdim=True))[..., 0]


def compute_output_gradient(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the gradient of each row's loss with respect to `outputs`."""
    if outputs.shape[-1] == 1:
        return outputs - targets
    if outputs.shape[-1] == 2:
        return (outputs - outputs.flip(-1)).sigmoid_().sub_(targets)
    # Along a leading axis, softmax is several times faster than along a short last one.
    return outputs.mT.contiguous().softmax(-2).mT - targets
