"""Load one map's files, one per subject, as an audited `ImageSource`."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sweeps.cohort.images.audit import (
    Scan,
    compare_images,
    find_duplicate_images,
    find_grid_faults,
    find_orientation_faults,
    find_scale_faults,
    list_image_notices,
)
from sweeps.cohort.images.cache import CachedImage, ImageCache
from sweeps.cohort.images.geometry import coarsen_grid, load_template, resample_volume
from sweeps.cohort.images.volumes import read_volume
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_list
from sweeps.core.files import cache_array, compute_digest, read_cached
from sweeps.core.threads import map_in_threads
from sweeps.sets import Floats, Grid, ImageSource, Ints

MAX_SUBJECTS = 20_000


@dataclass
class LoadedMap:
    """The result of `load_map`. `source` is None if any subject is `unusable`.

    `eligible_voxel_count` is the approximate number of voxels from which a pool can sample.
    """

    source: ImageSource | None = None
    eligible_voxel_count: int = 0
    simulated: bool = False
    unusable: list[str] = field(default_factory=list)


def load_map(
    feature: str,
    subjects: Sequence[str],
    paths: Sequence[Path | None],
    mask: Path | None,
    cache: ImageCache,
    diagnostics: Diagnostics,
) -> LoadedMap:
    if len(subjects) > MAX_SUBJECTS:
        raise InputError(f"{len(subjects):,} subjects with images is past the limit of {MAX_SUBJECTS:,}.")
    loaded = LoadedMap(unusable=[subject for subject, path in zip(subjects, paths, strict=True) if path is None])
    if loaded.unusable:
        diagnostics.problems.append(f"No {feature} image for {format_list(loaded.unusable, 20)}.")
    scans = _read_scans(
        [(s, path) for s, path in zip(subjects, paths, strict=True) if path], cache, loaded, diagnostics
    )

    def reject_scans(faults: dict[int, str]) -> list[Scan]:
        diagnostics.problems.extend(faults.values())
        loaded.unusable += [scans[index].subject for index in faults]
        return [scan for index, scan in enumerate(scans) if index not in faults]

    if not scans:
        return loaded
    scans = reject_scans(find_orientation_faults(scans))
    scans = reject_scans(find_grid_faults(scans))
    if not scans[0].image.oriented:
        diagnostics.notices.append(
            f"{feature}: the images' headers have no orientation, so left and right are unknown. Training is not "
            "affected if all are stored alike, but result maps cannot distinguish left from right."
        )
    scans = reject_scans(find_duplicate_images(scans))
    grid = coarsen_grid(scans[0].image.grid, cache.voxel_mm)
    voxels = (
        _read_mask(mask, grid) if mask else _load_template_mask(grid, cache.directory) if feature == "lvc" else None
    )
    contents = tuple(scan.image.content for scan in scans)
    key = compute_digest(contents, cache.preprocessing_key, grid.voxel_mm.round(2), voxels)
    source = ImageSource(
        key,
        tuple(cache.get_path(scan.image) for scan in scans),
        grid,
        voxels,
        cache.directory.parent,
        scans[0].image.grid,
    )
    comparison = compare_images(scans, source, cache)
    diagnostics.notices += list_image_notices(feature, scans, comparison)
    diagnostics.facts.append(
        f"{feature}: {len(scans):,} images, {grid}, {comparison.brain_voxels:,} of them in the brain; correlation "
        f"with the mean map {min(comparison.correlations):.2f} to {max(comparison.correlations):.2f}."
    )
    hole_message = "{}: {:,} voxels are NaN or infinite, in a hole where the other subjects have brain."
    reject_scans(
        {index: hole_message.format(scans[index].path, size) for index, size in enumerate(comparison.holes) if size}
    )
    reject_scans(find_scale_faults(scans, comparison))
    loaded.simulated = any(scan.image.simulated for scan in scans)
    loaded.eligible_voxel_count, loaded.source = comparison.brain_voxels, None if loaded.unusable else source
    return loaded


def read_coarse_maps(paths: Sequence[Path | None], cache: ImageCache) -> Floats:
    """Return the coarse maps of `paths`, (subjects, voxels). Unusable ones become noise, which matches no map."""

    def read_map(path: Path | None) -> Floats:
        with suppress(InputError):
            if path:
                return cache.read_coarse(path).ravel()
        return np.zeros(0, np.float32)

    maps = list(map_in_threads(read_map, paths)) if len(paths) <= MAX_SUBJECTS else []
    size = statistics.mode([len(values) for values in maps if len(values)] or [0])
    if not size:
        return np.zeros((len(paths), 1), np.float32)
    usable, rng = [values for values in maps if len(values) == size], np.random.default_rng(0)
    reference_maps = np.array(usable[:50])
    return np.array(
        [
            m if len(m) == size else reference_maps[rng.integers(len(reference_maps), size=size), np.arange(size)]
            for m in maps
        ]
    )


def _read_scans(
    files: Sequence[tuple[str, Path]], cache: ImageCache, loaded: LoadedMap, diagnostics: Diagnostics
) -> list[Scan]:
    def cache_image(file: tuple[str, Path]) -> CachedImage | InputError:
        try:
            return cache.add_image(file[1])
        except InputError as error:
            return error

    scans, faults = [], []
    for (subject, path), image in zip(files, map_in_threads(cache_image, files), strict=True):
        if isinstance(image, InputError):
            faults.append(f"{subject}: {image}")
            loaded.unusable.append(subject)
        else:
            scans.append(Scan(subject, path, image))
    diagnostics.problems += faults[:3] if not scans else faults
    if faults[3:] and not scans:
        diagnostics.problems.append(f"{len(faults) - 3:,} more images cannot be read. Paths are relative to the table.")
    return scans


def _read_mask(path: Path, grid: Grid) -> Ints:
    volume = read_volume(path)
    values = np.nan_to_num(volume.values, posinf=0, neginf=0)
    if volume.grid.oriented != grid.oriented:
        raise InputError(f"data.mask: only one of {path} and the images has an orientation, so their sides may differ.")
    # Integer values are labels, unless the maximum is 255: then 0 to 255 encodes 0 to 1.
    labelled = (values == values.round()).all() and values.min() >= 0 and values.max() != 255
    inside = (values > (0 if labelled else (values.min().clip(0) + values.max()) / 2)).astype(np.float32)
    voxels = np.flatnonzero(resample_volume(inside, volume.grid, grid)).astype(np.int32)
    if not len(voxels):
        raise InputError(f"data.mask: {path} covers none of the images' voxels. It must be in the same space.")
    return voxels


def _load_template_mask(grid: Grid, directory: Path) -> Ints:
    """Return the template's brain voxels on `grid`. A Jacobian is near 1 outside the head too, so it gives no mask."""
    path = directory / f"{compute_digest('template mask', grid.shape, grid.affine.round(2))}.npy"
    if (cached := read_cached(path)) is not None:
        return cached
    inside = load_template("brain_mask", grid)
    if not inside.any():
        raise InputError("The lvc maps lie outside the MNI template's brain. Say where the brain is with data.mask.")
    cache_array(path, voxels := np.flatnonzero(inside).astype(np.int32))
    return voxels
