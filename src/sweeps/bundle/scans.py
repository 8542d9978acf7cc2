"""Reads new subjects' maps into memory, checked against and preprocessed as a bundle's training maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sweeps.bundle.contents import BundleContents
from sweeps.cohort.images.audit import TOLERANCE_MM
from sweeps.cohort.images.geometry import coarsen_grid, preprocess_volume, resample_volume
from sweeps.cohort.images.volumes import compute_content_digest, read_finite_volume
from sweeps.core.errors import InputError
from sweeps.sets import ALL, Columns, Floats, Grid, ImageSource, Ints

_MAX_NON_FINITE_FRACTION = 0.02  # of the sampled brain voxels


class NewScan(NamedTuple):
    """A map's preprocessed `values` in the mask, its `sample` of them, and a `key` like a bundle's `training_keys`."""

    values: Floats
    sample: Floats
    key: str


@dataclass(frozen=True, eq=False)
class _LoadedSource(ImageSource):
    """An `ImageSource` without files."""

    arrays: tuple[Floats, ...] = ()

    def __len__(self) -> int:
        return len(self.arrays)

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        values = np.stack([self.arrays[row][columns] for row in rows])
        return values if self.gains is None else values * self.gains[rows, None]


def read_scan(bundle: BundleContents, name: str, path: Path) -> NewScan | str:
    """Return the `name` map at `path`, or the reason why it cannot be scored."""
    expected, settings = bundle.maps[name], bundle.about["data"]
    expected_grid, mask = Grid.from_record(expected.grid), ALL if expected.mask is None else expected.mask
    try:
        volume, non_finite = read_finite_volume(path)
    except InputError as error:
        return str(error)
    grid, offset = volume.grid, expected_grid.compute_offset_mm(volume.grid)
    if grid.oriented != expected.grid.get("oriented", grid.oriented):  # format 1 does not store it
        return f"{path}: only one of it and the training images has an orientation, so their sides may differ."
    if grid.shape != expected_grid.shape or offset >= TOLERANCE_MM:
        return f"{path}: its grid is {grid}, and lies {offset:.3g} mm off the model's {expected_grid}."
    if non_finite is not None:
        resampled = resample_volume(non_finite.astype(np.float32), grid, coarsen_grid(grid, settings["voxel_mm"]))
        if resampled.ravel()[mask][expected.statistics.columns].mean() > _MAX_NON_FINITE_FRACTION:
            return f"{path}: it is NaN or infinite in much of the brain."
    values = preprocess_volume(volume.values, grid, settings["smooth_mm"], settings["voxel_mm"]).ravel()[mask]
    sample = values[expected.statistics.columns]
    # A bundle of format 1 has no fingerprints, and its keys are digests of whole maps.
    return NewScan(values, sample, compute_content_digest(sample if bundle.fingerprints else volume.values))


def create_source(bundle: BundleContents, name: str, scans: Sequence[NewScan]) -> ImageSource:
    native_grid = Grid.from_record(bundle.maps[name].grid)
    grid = coarsen_grid(native_grid, bundle.about["data"]["voxel_mm"])
    arrays = tuple(scan.values for scan in scans)
    return _LoadedSource("", (), grid, bundle.maps[name].mask, Path(), native_grid, arrays=arrays)
