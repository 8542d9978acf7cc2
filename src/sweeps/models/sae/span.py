"""Trains a wide layer in the span of its training rows, where it has no more inputs than there are subjects."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sweeps.models.trainer import round_up_to_vector_size

_CHOLESKY_SHIFT = 1e-13  # times the trace: above float64's rounding of a Gram matrix


@dataclass
class Span:
    """A layer's inputs as `coordinates` in an orthonormal `basis` of their rows. Without a basis they are unchanged.

    The loss's gradient with respect to the weights lies in that span, except for L2, which only shrinks the residual
    outside it. So the weights' coordinates and the residual's norm follow the same path as the full weights would.
    """

    coordinates: Tensor
    basis: Tensor | None = None

    def project(self, matrix: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the coordinates of `matrix` in the basis, and the norm of its residual."""
        if self.basis is None:
            return matrix, 0.0
        coordinates = self.basis.T @ matrix
        self.residual = torch.addmm(matrix, self.basis, coordinates, alpha=-1)
        return coordinates, torch.linalg.vector_norm(self.residual, dim=1).norm()

    def rebuild(self, coordinates: Tensor, shrinkage: float) -> Tensor:
        """Return the matrix with these `coordinates`, plus `shrinkage` times the residual from `project`."""
        if self.basis is None:
            return coordinates.clone()
        residual, self.residual = self.residual, torch.empty(0)
        return residual.addmm_(self.basis, coordinates[: self.basis.shape[1]], beta=shrinkage)


def compute_spans(inputs: Sequence[Tensor]) -> list[Span]:
    """Return a span for each of `inputs`, (subjects, width). Inputs with more subjects than that are not reduced."""
    if max(map(len, inputs)) >= inputs[0].shape[1]:
        return [Span(values) for values in inputs]
    if not inputs[0].is_cpu:
        return compute_spans_by_cholesky(inputs)
    factors = [torch.linalg.qr(values.T) for values in inputs]
    return [Span(triangle.T, basis) for basis, triangle in factors]


def compute_spans_by_cholesky(inputs: Sequence[Tensor]) -> list[Span]:
    """Return the spans by shifted Cholesky QR, applied twice in float64.

    That takes a few batched products, whereas a GPU's QR handles one matrix at a time. Padding and linearly dependent
    rows give basis vectors of length 0, which have no effect.
    """
    rows = bases = stack_padded(inputs).double()
    identity = torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)
    for _ in range(2):
        gram = bases @ bases.mT
        shifts = _CHOLESKY_SHIFT * gram.diagonal(dim1=1, dim2=2).sum(1) + 1e-200
        triangles = torch.linalg.cholesky_ex(gram + shifts[:, None, None] * identity).L
        bases = torch.linalg.solve_triangular(triangles, identity, upper=False) @ bases
    coordinates, bases = (rows @ bases.mT).to(inputs[0].dtype), bases.to(inputs[0].dtype)
    return [Span(coordinates[index, : len(values)], bases[index].T) for index, values in enumerate(inputs)]


def stack_padded(matrices: Sequence[Tensor]) -> Tensor:
    """Stack `matrices`, padded with zeros to one shape whose row count is a multiple of the vector size."""
    row_count, column_count = (max(matrix.shape[axis] for matrix in matrices) for axis in (0, 1))
    stacked = matrices[0].new_zeros(len(matrices), round_up_to_vector_size(row_count), column_count)
    for target, matrix in zip(stacked, matrices, strict=True):
        target[: matrix.shape[0], : matrix.shape[1]] = matrix
    return stacked
