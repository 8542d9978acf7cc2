"""Stores each feature's group difference, so that a report needs no data."""

import json
from pathlib import Path

import numpy as np

from sweeps.core.files import open_atomically
from sweeps.stats.differences import GroupDifference
from sweeps.store.folds import read_arrays


class DifferenceStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def save(self, key: str, difference: GroupDifference | None) -> None:
        """Save `difference`, or that it is undefined."""
        difference = difference or GroupDifference(np.empty(0))
        about = json.dumps([difference.threshold, difference.covariates, difference.levels])
        voxels = np.empty(0) if difference.voxels is None else difference.voxels
        with open_atomically(self.directory / f"{key}.npz") as file:
            np.savez(file, values=difference.values, voxels=voxels.astype(np.int32), about=np.array(about))

    def contains(self, key: str) -> bool:
        return bool(read_arrays(self.directory / f"{key}.npz"))

    def load(self, key: str) -> GroupDifference | None:
        if not len((arrays := read_arrays(self.directory / f"{key}.npz")).get("values", ())):
            return None
        threshold, covariates, levels = json.loads(str(arrays["about"]))
        voxels = arrays["voxels"] if len(arrays["voxels"]) else None
        return GroupDifference(arrays["values"], voxels, threshold, tuple(covariates), tuple(levels))
