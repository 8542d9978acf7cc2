"""Scaled conjugate gradient (Møller 1993) for a batch of independent problems, one per row.

Step size, damping and stopping are per row. All of that state is in tensors on the weights' device, and an epoch has
no branch on it, so a GPU replays epochs as a CUDA graph. A stopped row is frozen until it is removed from the batch.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sweeps.models.devices import GraphedFunction
from sweeps.models.sae.row_operations import broadcast_rows, compute_dots, restore_rows, update_direction

INITIAL_DAMPING = 5e-7
MIN_GRADIENT = 1e-6
_REPLAYS_PER_STEP = 4  # on a GPU, between two reads of which rows have stopped
_MIN_COMPACTED_VALUES = 2**22  # a smaller batch is bound by kernel launches, so removing rows gains nothing on a GPU


class Objective(Protocol):
    def evaluate(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """Return each row's loss in float64, and fill `gradient`."""
        ...

    def compute_curvature(self, weights: Tensor, direction: Tensor, squared_norm: Tensor, scratch: Tensor) -> Tensor:
        """Return pᵀHp at the weights last evaluated, given ‖p‖². May overwrite `scratch`."""
        ...

    def select_rows(self, rows: Tensor) -> None:
        """Discard all rows except `rows`."""
        ...


class _State(NamedTuple):
    """The optimiser's state, with one entry per row.

    With p the direction, `squared_norm` is p·p, `slope` is p·gradient and `curvature` is pᵀHp.
    """

    loss: Tensor
    damping: Tensor
    squared_norm: Tensor
    slope: Tensor
    curvature: Tensor
    epoch: Tensor
    active: Tensor


class ScaledConjugateGradient(torch.optim.Optimizer):
    """One `step` is one epoch on the CPU, and several on a GPU. Results reach `weights`, (rows, size), as rows stop."""

    def __init__(
        self, weights: Tensor, objective: Objective, epochs: int, restart_every: int, min_gradient: float = MIN_GRADIENT
    ) -> None:
        super().__init__([weights], {})
        self.result, self.objective = weights, objective
        self.epochs, self.restart_every = epochs, restart_every
        self.losses: list[list[float]] = [[] for _ in range(len(weights))]
        self.rows = np.arange(len(weights))
        self.min_gradient = min_gradient
        self.weights, self.gradient = weights.clone(), torch.zeros_like(weights)
        self.trial, self.trial_gradient = torch.zeros_like(weights), torch.zeros_like(weights)
        loss = objective.evaluate(self.weights, self.gradient)
        self.direction = self.gradient.clone()  # the ascent direction, so that one pass updates it
        squared_norm, slope = compute_dots(self.direction, self.gradient)
        self.row_state = _State(
            loss=loss,
            damping=torch.full_like(loss, INITIAL_DAMPING),
            squared_norm=squared_norm,
            slope=slope,
            curvature=objective.compute_curvature(self.weights, self.direction, squared_norm, self.trial),
            epoch=torch.zeros_like(loss, dtype=torch.int64),
            active=~(squared_norm.sqrt() < min_gradient) & (epochs > 0),
        )
        self._pending_losses = [loss[None].clone()]
        self._graph: GraphedFunction | None = None
        self._remove_stopped_rows()

    @property
    def finished(self) -> bool:
        return not len(self.rows)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        if self.finished:
            return
        if self.weights.is_cpu:
            self._pending_losses.append(self._run_epoch()[None])
        else:
            self._graph = self._graph or GraphedFunction(self._run_two_epochs, self.weights.device)
            self._pending_losses += [self._graph().clone() for _ in range(_REPLAYS_PER_STEP)]
        self._remove_stopped_rows()

    def read_first_losses(self) -> list[float]:
        """Return the first row's losses so far."""
        return self.losses[0] + (
            torch.cat(self._pending_losses)[:, 0].tolist() if 0 in self.rows and self._pending_losses else []
        )

    def _run_two_epochs(self) -> Tensor:
        """Run two epochs and return their losses.

        Each epoch swaps the buffers, so two leave all state at its initial addresses, as a CUDA graph requires.
        """
        state = self.row_state
        losses = torch.stack([self._run_epoch(), self._run_epoch()])
        for target, values in zip(state, self.row_state, strict=True):
            target.copy_(values)
        self.row_state = state
        return losses

    def _run_epoch(self) -> Tensor:
        """Try one step in each active row, and return the losses."""
        loss, damping, squared_norm, slope, curvature, epoch, active = self.row_state
        damped = damping * squared_norm
        delta = curvature + damped
        indefinite = delta <= 0
        damping = torch.where(indefinite, 2 * (damping - delta / squared_norm), damping)
        delta = torch.where(indefinite, damped - delta, delta)

        torch.addcmul(self.weights, self.direction, broadcast_rows(-slope / delta, self.direction), out=self.trial)
        trial_loss = self.objective.evaluate(self.trial, self.trial_gradient)
        gain_ratio = (2 * delta * (loss - trial_loss) / slope.square()).nan_to_num_(-1.0, -1.0, -1.0)
        moved = (gain_ratio >= 0) & active
        damping = torch.where(gain_ratio >= 0.75, damping / 4, damping)
        damping = torch.where(gain_ratio < 0.25, damping + delta * (1 - gain_ratio) / squared_norm, damping)
        loss, epoch = torch.where(moved, trial_loss, loss), epoch + active

        restore_rows(self.trial, self.weights, moved)
        restore_rows(self.trial_gradient, self.gradient, moved)
        squared_gradient_norm, gradient_dot = compute_dots(self.trial_gradient, self.gradient)
        beta = (squared_gradient_norm - gradient_dot) / slope * (epoch % self.restart_every).bool()
        self.weights, self.trial = self.trial, self.weights
        self.gradient, self.trial_gradient = self.trial_gradient, self.gradient
        squared_norm, slope = update_direction(self.direction, self.gradient, beta, moved)
        active = active & ~(squared_gradient_norm.sqrt() < self.min_gradient) & (epoch < self.epochs)
        # A rejected step changes neither weights nor direction, so its curvature remains valid.
        if not moved.is_cpu or (moved & active).any():
            new_curvature = self.objective.compute_curvature(self.weights, self.direction, squared_norm, self.trial)
            curvature = torch.where(moved, new_curvature, curvature)
        self.row_state = _State(loss, damping, squared_norm, slope, curvature, epoch, active)
        return loss

    def _remove_stopped_rows(self) -> None:
        """Store the results of stopped rows and remove them from the batch.

        On a GPU a new batch needs a new graph, so rows are removed only once that halves a large batch.
        """
        active = self.row_state.active.cpu().numpy()
        worth_recapturing = 2 * active.sum() <= len(active) and self.weights.numel() >= _MIN_COMPACTED_VALUES
        if active.all() or (active.any() and not self.weights.is_cpu and not worth_recapturing):
            return
        histories, epochs = torch.cat(self._pending_losses).T.tolist(), self.row_state.epoch.tolist()
        for index, row in enumerate(self.rows.tolist()):
            self.losses[row] += histories[index]
            del self.losses[row][epochs[index] + 1 :]
            if not active[index]:
                self.result[row] = self.weights[index]
        self.rows, self._pending_losses, self._graph = self.rows[active], [], None
        indices = torch.as_tensor(np.flatnonzero(active), device=self.weights.device)
        self.row_state = _State(*(values[indices] for values in self.row_state))
        self.trial, self.trial_gradient = self.trial[: len(indices)], self.trial_gradient[: len(indices)]
        self.weights = self.weights[indices]
        self.gradient = self.gradient[indices]
        self.direction = self.direction[indices]
        self.objective.select_rows(indices)
