"""A user's atlas: an image of integer labels, and optionally a file of region names."""

import csv
import re
from pathlib import Path
from typing import Self

import numpy as np

from sweeps.cohort.images.geometry import resample_volume
from sweeps.cohort.images.volumes import Volume, read_volume
from sweeps.core.errors import InputError, format_list
from sweeps.core.files import compute_digest, decode_text
from sweeps.sets import Grid, Ints

_LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".txt")
_INTEGER_PATTERN = re.compile(r"(\d{1,18})([.,]0*)?")


class Atlas:
    def __init__(self, volume: Volume, names: dict[int, str]) -> None:
        self.volume, self.names = volume, names
        self.digest = compute_digest(volume.values, volume.grid.affine)

    def __repr__(self) -> str:
        """Return what stands for it in the keys of folds."""
        return f"Atlas({self.digest})"

    @classmethod
    def read(cls, path: Path, labels_path: Path | None) -> Self:
        """Read the atlas at `path`, with region names from `labels_path`.

        Without `labels_path`, a file in the same directory is used if it has the same stem, or that stem with "labels".
        """
        volume = read_volume(path)
        values = np.nan_to_num(volume.values)
        if np.abs(values - values.round()).max() > 0.01 or values.min() < 0 or not values.any():
            raise InputError(f"atlas: {path} is not an atlas of regions numbered 1, 2, … with 0 for none.")
        stem = path.name.partition(".")[0]
        stems = (stem, f"{stem}_labels", stem.replace("atlas", "labels"))
        candidate_paths = (path.with_name(name + suffix) for name in stems for suffix in _LABEL_FILE_SUFFIXES)
        labels_path = labels_path or next(filter(Path.is_file, candidate_paths), None)
        regions = set(np.unique(values.round()).astype(int).tolist()) - {0}
        return cls(Volume(values.round(), volume.grid), read_region_names(labels_path, regions) if labels_path else {})

    def resample_regions(self, grid: Grid) -> tuple[Ints, list[str]]:
        """Return the region index of each voxel of `grid`, and the region names. Index 0 is outside the atlas."""
        labels = resample_volume(self.volume.values, self.volume.grid, grid).ravel().astype(np.int64)
        if not labels.any():
            raise InputError("atlas: it covers none of the maps' voxels. It must be in the same space.")
        region_ids, region_indices = np.unique(np.append(labels, 0), return_inverse=True)
        return region_indices[:-1], [
            "outside the atlas",
            *(self.names.get(region_id, f"region {region_id}") for region_id in region_ids[1:].tolist()),
        ]


def read_region_names(path: Path, regions: set[int]) -> dict[int, str]:
    """Return region names by number, taking the first name on each line of `path`.

    Of several numeric columns, such as row numbers, the one that matches the most `regions` is used.
    """
    columns: dict[int, dict[int, str]] = {}
    for line in (decode_text(path.read_bytes()) or "").splitlines():
        separator = next((character for character in "\t;," if character in line), " ")
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
        numbers = [int(match[1]) for cell in cells if (match := _INTEGER_PATTERN.fullmatch(cell))]
        if name := next((cell for cell in cells if any(map(str.isalpha, cell))), None):
            for index, number in enumerate(numbers):
                columns.setdefault(index, {})[number] = name
    names = max(columns.values(), key=lambda column: len(regions & set(column)), default={})
    if not regions & set(names):
        raise InputError(
            f"{path} has no lines with the number and the name of one of the atlas's regions "
            f"({format_list(sorted(regions), 3)}). Give another file of names."
        )
    return names
