"""Converts one raw T1 scan to its three maps. deepbet strips the skull, and ANTs performs the other steps."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.ndimage import find_objects

from sweeps.cohort.images.geometry import (
    SPM_GRID,
    coarsen_grid,
    downsample_volume,
    load_template,
    resample_volume,
    smooth_volume,
)
from sweeps.cohort.images.volumes import Volume
from sweeps.core.errors import InputError
from sweeps.prepare.ants_client import AntsSession
from sweeps.sets import Floats, Grid

WHITE_MATTER_LEVEL = 100  # white matter intensity in the T1 map, regardless of the scanner's units
_MAX_EXTENT_MM = 600
_BRAIN_VOLUME_RANGE_ML = (400, 2600)


@dataclass(frozen=True, eq=False)
class PreparedScan:
    maps: dict[str, Volume]
    measures: dict[str, float]


def resample_upright(scan: Volume, voxel_mm: float) -> Volume:
    """Resample `scan` onto axis-aligned cubic voxels of `voxel_mm`, regardless of its voxel size and rotation."""
    if not scan.grid.oriented:
        raise InputError(
            "its header has no orientation, so left and right are unknown. Convert it again, as by dcm2niix"
        )
    corners = (np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(scan.grid.shape) - 1)) @ scan.grid.affine[:3, :3].T
    origin, extents_mm = corners.min(axis=0) + scan.grid.affine[:3, 3], np.ptp(corners, axis=0)
    if not 60 < extents_mm.min() <= extents_mm.max() < _MAX_EXTENT_MM:
        extent_text = "×".join(f"{length:.3g}" for length in extents_mm)
        raise InputError(f"it spans {extent_text} mm, which is not the size of a head. Check its header")
    grid = Grid(
        tuple((extents_mm / voxel_mm + 1.01).astype(int).tolist()),
        np.block([[np.eye(3) * voxel_mm, origin[:, None]], [np.eye(1, 4, 3)]]),
    )
    values = np.nan_to_num(scan.values, posinf=0, neginf=0)
    if grid.shape != scan.grid.shape or grid.compute_offset_mm(scan.grid) > 0.01:
        fwhm_mm = max(0.0, voxel_mm**2 - float(scan.grid.voxel_mm.max()) ** 2) ** 0.5
        values = resample_volume(smooth_volume(values, scan.grid, fwhm_mm), scan.grid, grid, order=1)
    return Volume(values, grid)


def normalise_scan(head: Volume, mask: Floats, grid: Grid, smooth_mm: float, ants: AntsSession) -> PreparedScan:
    """Return the T1, GMD and LVC maps of `head` on `grid`, and their quality measures.

    `grid` is a coarsened `SPM_GRID`. Processing uses no finer a resolution than `grid` needs.
    """
    brain_ml = float(mask.sum() * head.grid.voxel_mm.prod() / 1000)
    if not _BRAIN_VOLUME_RANGE_ML[0] < brain_ml < _BRAIN_VOLUME_RANGE_ML[1]:
        raise InputError(f"the brain mask measures {brain_ml:,.0f} ml, so skull stripping failed")
    brain, cropped_mask = _crop_to_mask(head, mask)
    brain = _correct_bias_field(brain, cropped_mask, ants)
    working_mm = float(grid.voxel_mm.min())
    tissues, measures = _segment_tissues(brain, cropped_mask, working_mm, ants)
    white_matter_level = measures.pop("level")
    parenchyma = Volume(tissues["gm"].values + tissues["wm"].values, tissues["gm"].grid)
    jacobian = _register_to_template(brain, max(2.0, working_mm), ants)
    reference = Volume(np.zeros(grid.shape, np.float32), grid)

    def warp_volume(volume: Volume) -> Floats:
        smoothed = smooth_volume(volume.values, volume.grid, max(0.0, working_mm**2 - 1.5**2) ** 0.5)
        return ants.run_operation("warp_image", {"reference": reference, "image": Volume(smoothed, volume.grid)})

    warped_grey, warped_brain = warp_volume(tissues["gm"]), warp_volume(brain)
    t1 = warped_brain * (warp_volume(parenchyma) > 0.5)
    lvc = 1 + resample_volume(jacobian.values - 1, jacobian.grid, grid, order=1)
    template_mask = _load_coarse_template("brain_mask", working_mm).values > 0.5
    measures |= {
        "template_correlation": float(
            np.corrcoef(
                warped_brain[template_mask], _load_coarse_template("template", working_mm).values[template_mask]
            )[0, 1]
        ),
        "least_jacobian": float(jacobian.values.min()),
        "greatest_jacobian": float(jacobian.values.max()),
    }
    if not (measures["least_jacobian"] > 0 and measures["template_correlation"] > 0.35):
        raise InputError(
            f"registration failed (correlation with the template {measures['template_correlation']:.2f}, "
            f"minimum Jacobian {measures['least_jacobian']:.2f}). "
            "Is it a T1 scan, with the right orientation in its header?"
        )
    maps = {
        "t1": t1 * (WHITE_MATTER_LEVEL / white_matter_level),
        "gmd": smooth_volume(warped_grey * lvc, grid, smooth_mm),
        "lvc": lvc,
    }
    return PreparedScan({name: Volume(values, grid) for name, values in maps.items()}, {"icv_ml": brain_ml, **measures})


def _register_to_template(brain: Volume, voxel_mm: float, ants: AntsSession) -> Volume:
    """Register `brain` to the template. Return the non-linear Jacobian, above 1 where the subject is larger."""
    template, coarse_grid = _load_coarse_template("template", voxel_mm), coarsen_grid(brain.grid, voxel_mm)
    jacobian = ants.run_operation(
        "register_image",
        {"fixed": template, "moving": Volume(downsample_volume(brain.values, brain.grid, coarse_grid), coarse_grid)},
        shrink_factors=[max(1, round(mm / voxel_mm)) for mm in (8, 4)],
        iterations=[30, 20, 4] if voxel_mm < 3 else [40, 20],
    )
    return Volume(jacobian, template.grid)


def _crop_to_mask(head: Volume, mask: Floats) -> tuple[Volume, Floats]:
    margin = int(np.ceil(10 / head.grid.voxel_mm.min()))
    [box] = find_objects(mask.astype(np.uint8))
    affine = head.grid.affine.copy()
    affine[:3, 3] += affine[:3, :3] @ [axis_slice.start - margin for axis_slice in box]
    values, cropped_mask = (np.pad(array[box], margin) for array in (head.values.clip(0) * mask, mask))
    return Volume(values * (100 / np.median(values[cropped_mask > 0])), Grid(values.shape, affine)), cropped_mask


def _correct_bias_field(brain: Volume, mask: Floats, ants: AntsSession) -> Volume:
    """Return `brain` divided by its bias field. The field is smooth, so N4 estimates it on 4 mm voxels."""
    coarse_grid = coarsen_grid(brain.grid, 4)
    values, mask_fraction = (downsample_volume(array, brain.grid, coarse_grid) for array in (brain.values, mask))
    interior_mask = ((mask_fraction > 0.95) & (values > 0)).astype(np.float32)
    field = ants.run_operation(
        "estimate_bias_field", {"image": Volume(values, coarse_grid), "mask": Volume(interior_mask, coarse_grid)}
    )
    return Volume(brain.values / (1 + resample_volume(field - 1, coarse_grid, brain.grid, order=1)), brain.grid)


def _segment_tissues(
    brain: Volume, mask: Floats, voxel_mm: float, ants: AntsSession
) -> tuple[dict[str, Volume], dict[str, float]]:
    grid = coarsen_grid(brain.grid, voxel_mm)
    values, mask_fraction = (downsample_volume(array, brain.grid, grid) for array in (brain.values, mask))
    in_mask = mask_fraction > 0.5
    # Bright vessels and fat would otherwise form a separate tissue class.
    values = np.minimum(values, np.quantile(values[in_mask], 0.995))
    inputs = {"image": Volume(values, grid), "mask": Volume(in_mask.astype(np.float32), grid)}
    images = sorted(
        ants.run_operation("segment_tissues", inputs), key=lambda weights: np.average(values, weights=weights + 1e-12)
    )
    tissues = dict(zip(("csf", "gm", "wm"), images, strict=True))
    grey, white = (values[tissues[name] > 0.5] for name in ("gm", "wm"))
    measures = {f"{name}_ml": float(tissues[name].sum() * grid.voxel_mm.prod() / 1000) for name in ("gm", "wm", "csf")}
    measures |= {
        "contrast_to_noise": float((white.mean() - grey.mean()) / np.sqrt(white.var() + grey.var())),
        "level": float(np.median(white)),
    }
    return {name: Volume(image, grid) for name, image in tissues.items()}, measures


@cache
def _load_coarse_template(part: Any, voxel_mm: float) -> Volume:
    grid = coarsen_grid(SPM_GRID, voxel_mm)
    return Volume(downsample_volume(load_template(part, SPM_GRID), SPM_GRID, grid), grid)
