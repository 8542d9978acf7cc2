"""Smooth volumes and resample them between grids. Each function operates on a single image."""

__lazy_modules__ = ["scipy.ndimage"]

from typing import Literal

import numpy as np
from scipy.ndimage import affine_transform, gaussian_filter1d

from sweeps.sets import Floats, Grid

SPM_GRID = Grid((121, 145, 121), np.array([[1.5, 0, 0, -90], [0, 1.5, 0, -126], [0, 0, 1.5, -72], [0, 0, 0, 1]]))


def smooth_volume(values: Floats, grid: Grid, fwhm_mm: float | None) -> Floats:
    if not fwhm_mm:
        return values

    sigmas = fwhm_mm / np.sqrt(8 * np.log(2)) / grid.voxel_mm
    kernels = [
        gaussian_filter1d(np.eye(length), sigma, axis=0) for length, sigma in zip(grid.shape, sigmas, strict=True)
    ]
    return multiply_along_axes(values, kernels)


def coarsen_grid(grid: Grid, voxel_mm: float | None) -> Grid:
    """Return a grid of `voxel_mm` voxels with the extent and centre of `grid`. No axis is upsampled."""
    factors = np.maximum(1, np.round((voxel_mm or 0) / grid.voxel_mm, 4))
    shape = np.ceil(np.round(grid.shape / factors, 4)).astype(int)
    transform = np.diag([*factors, 1.0])
    transform[:3, 3] = (np.array(grid.shape) - 1 - (shape - 1) * factors) / 2
    return Grid(tuple(shape.tolist()), grid.affine @ transform, grid.stored, grid.oriented)


def downsample_volume(values: Floats, grid: Grid, target: Grid) -> Floats:
    """Return `values` on the coarser grid `target`: each voxel is the mean of the image region that it covers."""
    transform = np.linalg.inv(grid.affine) @ target.affine
    if np.allclose(transform, np.eye(4)):
        return values
    weights = []
    for axis, (source_length, target_length) in enumerate(zip(grid.shape, target.shape, strict=True)):
        factor = transform[axis, axis]
        centres = transform[axis, 3] + factor * np.arange(target_length)[:, None]
        ends = np.minimum(centres + factor / 2, np.arange(source_length) + 0.5)
        overlap = (ends - np.maximum(centres - factor / 2, np.arange(source_length) - 0.5)).clip(0).round(6)
        weights.append(overlap / overlap.sum(axis=1, keepdims=True))
    return multiply_along_axes(values, weights)


def preprocess_volume(values: Floats, grid: Grid, smooth_mm: float | None, voxel_mm: float | None) -> Floats:
    return downsample_volume(smooth_volume(values, grid, smooth_mm), grid, coarsen_grid(grid, voxel_mm))


def resample_volume(values: Floats, grid: Grid, target: Grid, order: int = 0) -> Floats:
    """Return `values` at the voxel centres of `target`: nearest neighbour, or interpolated with `order=1`."""

    transform = np.linalg.inv(grid.affine) @ target.affine
    return affine_transform(values, transform, output_shape=target.shape, order=order, mode="grid-constant")


def load_template(part: Literal["template", "gm_template", "wm_template", "brain_mask"], grid: Grid) -> Floats:
    """Return `part` of nilearn's MNI ICBM152 2009a template, resampled onto `grid`."""
    from nilearn import datasets

    image = getattr(datasets, f"load_mni152_{part}")()
    return resample_volume(
        image.get_fdata(dtype=np.float32), Grid(image.shape, image.affine), grid, int(part != "brain_mask")
    )


def multiply_along_axes(values: Floats, matrices: list[Floats]) -> Floats:
    """Multiply each axis of `values` by its matrix in `matrices`, of shape (output length, input length)."""
    x, y, z = (matrix.astype(np.float32) for matrix in matrices)
    values = (x @ values.reshape(len(values), -1)).reshape(len(x), *values.shape[1:])
    return (y @ values) @ z.T
