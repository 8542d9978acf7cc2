"""Compare a cohort's images with each other. The audit reports problems and notices, and never changes a value."""

__lazy_modules__ = ["scipy.ndimage"]

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_erosion

from sweeps.cohort.images.cache import CachedImage, ImageCache
from sweeps.cohort.images.geometry import resample_volume
from sweeps.core.errors import format_count, format_list
from sweeps.core.files import compute_digest, read_cached, write_text
from sweeps.core.threads import map_in_threads
from sweeps.sets import Flags, Grid, ImageSource

TOLERANCE_MM = 0.02  # far above float32's rounding of an affine, far below any real shift
_BRAIN_FRACTION = 0.1
_RIM_VOXELS = 2
_RIM_FRACTION = 0.02
_SAMPLED_VOXELS = 100_000
_MAX_GAIN_RATIO = 4  # to the median map. Modulation, atrophy and head size stay far below it


@dataclass(frozen=True)
class Scan:
    subject: str
    path: Path
    image: CachedImage


@dataclass(frozen=True)
class Comparison:
    """Per-scan statistics. `holes` and `rim` count the non-finite voxels inside the other scans' brain mask.

    `gains` are the mean magnitudes within the brain.
    """

    brain_voxels: int
    correlations: list[float]
    holes: list[int]
    rim: list[int]
    gains: list[float]


def find_grid_faults(scans: Sequence[Scan]) -> dict[int, str]:
    """Return a message, by scan index, for each scan that is not on the most frequent grid."""
    grids: list[tuple[Grid, list[int]]] = []
    for index, scan in enumerate(scans):
        grid = scan.image.grid
        matching_groups = (
            members
            for other, members in grids
            if other.shape == grid.shape and other.compute_offset_mm(grid) < TOLERANCE_MM
        )
        if (members := next(matching_groups, None)) is None:
            grids.append((grid, [index]))
        else:
            members.append(index)
    majority_grid = max(grids, key=lambda pair: len(pair[1]))[0]
    faults = {}
    for grid, members in grids:
        for index in members if grid is not majority_grid else ():
            other = (
                f"its grid is {grid}, not {majority_grid} like the others, and "
                if str(grid) != str(majority_grid)
                else "it "
            )
            faults[index] = (
                f"{scans[index].path}: {other}lies {majority_grid.compute_offset_mm(grid):.3g} mm off the other images."
            )
    return faults


def find_orientation_faults(scans: Sequence[Scan]) -> dict[int, str]:
    """Return a message for each scan without an orientation, if other scans have one."""
    if not any(scan.image.oriented for scan in scans):
        return {}
    advice = "so its left and right are unknown, while other images have one. Convert it again with its orientation."
    return {
        i: f"{scan.path}: its header has no orientation, {advice}"
        for i, scan in enumerate(scans)
        if not scan.image.oriented
    }


def find_scale_faults(scans: Sequence[Scan], comparison: Comparison) -> dict[int, str]:
    """Return a message for each scan whose values are on another scale than most, such as 0–255 among 0–1."""
    ratios = np.array(comparison.gains) / max(statistics.median_low(comparison.gains), 1e-30)
    return {
        index: f"{scans[index].subject}: {scans[index].path} is on another scale: its values are {ratio:.3g} "
        "times those of the median map. Rescale it, or make all maps with one pipeline."
        for index, ratio in enumerate(ratios.tolist())
        if not 1 / _MAX_GAIN_RATIO < ratio < _MAX_GAIN_RATIO
    }


def find_duplicate_images(scans: Sequence[Scan]) -> dict[int, str]:
    """Return a message, by scan index, for each scan whose values equal those of an earlier subject."""
    first_scans: dict[str, Scan] = {}
    faults = {}
    for index, scan in enumerate(scans):
        first = first_scans.setdefault(scan.image.content, scan)
        if first.subject != scan.subject:
            faults[index] = f"{first.subject} and {scan.subject} have the same image ({first.path}, {scan.path})."
    return faults


def compare_images(scans: Sequence[Scan], source: ImageSource, cache: ImageCache) -> Comparison:
    path = (
        cache.directory
        / f"{compute_digest(source.key, [s.image.non_finite_bytes for s in scans], 'comparison with gains')}.json"
    )
    if cached := read_cached(path):
        return Comparison(**cached)
    total = np.zeros(source.width, np.float32)
    for values in map_in_threads(source.read, np.arange(len(scans))[:, None]):
        total += np.abs(values[0], out=values[0])
    brain = np.flatnonzero(total > _BRAIN_FRACTION * total.max()) if source.mask is None else np.arange(source.width)
    sample = source.read(
        np.arange(len(scans)), brain[:: -(-len(brain) // min(_SAMPLED_VOXELS, 20_000_000 // len(scans)))]
    )
    gains = np.abs(sample).mean(axis=1).tolist()
    sample -= sample.mean(axis=1, keepdims=True)
    sample /= np.linalg.norm(sample, axis=1, keepdims=True).clip(1e-30)
    mean = sample.mean(axis=0)
    correlations = sample @ mean / np.linalg.norm(mean).clip(1e-30)
    holes, rim = [0] * len(scans), [0] * len(scans)
    if affected := [index for index, scan in enumerate(scans) if scan.image.non_finite_bytes]:
        inside = np.zeros(source.grid.size, np.float32)
        inside[brain if source.mask is None else source.mask] = 1
        native_brain = resample_volume(inside.reshape(source.grid.shape), source.grid, scans[0].image.grid) > 0
        non_finite_counts = sum(cache.read_non_finite_mask(scans[index].image).astype(np.int32) for index in affected)
        shared_brain, core = _compute_shared_brain_masks(native_brain, np.asarray(2 * non_finite_counts < len(scans)))
        for index in affected:
            missing_voxels = cache.read_non_finite_mask(scans[index].image) & shared_brain
            missing_count = int(missing_voxels.sum())
            is_hole = (missing_voxels & core).any() or missing_count > max(25, _RIM_FRACTION * shared_brain.sum())
            (holes if is_hole else rim)[index] = missing_count
    result = Comparison(len(brain), correlations.tolist(), holes, rim, gains)
    write_text(path, json.dumps(asdict(result)), durable=False)
    return result


def _compute_shared_brain_masks(brain: Flags, mostly_finite: Flags) -> tuple[Flags, Flags]:
    """Return the mask of `brain` voxels that are finite in most subjects, and that mask eroded by `_RIM_VOXELS`."""

    shared_brain = brain & mostly_finite
    return shared_brain, binary_erosion(shared_brain, np.ones((3, 3, 3)), iterations=_RIM_VOXELS)


def list_image_notices(feature: str, scans: Sequence[Scan], comparison: Comparison) -> list[str]:
    notices = []
    if affected_subjects := [scan.subject for scan, size in zip(scans, comparison.rim, strict=True) if size]:
        notices.append(
            f"{feature}: {format_count(sum(comparison.rim), 'voxel')} at the rim of the brain are NaN or infinite, "
            f"and count as background ({format_list(affected_subjects, 5)})."
        )
    correlations = np.array(comparison.correlations)
    median = np.median(correlations)
    outliers = np.flatnonzero(median - correlations > max(0.05, 5 * 1.4826 * np.median(np.abs(correlations - median))))
    if len(outliers):
        formatted_outliers = format_list(
            f"{scans[index].subject} (r = {correlations[index]:.2f})"
            for index in outliers[np.argsort(correlations[outliers])]
        )
        notices.append(
            f"{feature}: most maps correlate about {median:.2f} with the mean map, but not {formatted_outliers}. "
            "Look for a failed normalisation; data.drop sets subjects aside."
        )
    return notices
