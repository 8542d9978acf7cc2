"""The training subjects of exported bundles, by which `sweeps predict` recognises them. Bundles hold only the key."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sweeps.core.files import compute_digest, open_atomically
from sweeps.sets import Floats


class Reference(NamedTuple):
    """Subjects' `ids`, each feature's `measures`, (subjects, columns), and the cells of other identifier columns.

    For a numeric label, `held_out` has each subject's label and mean held-out prediction, (subjects, 2).
    """

    ids: Sequence[str]
    measures: Mapping[str, Floats]
    identifiers: Mapping[str, Sequence[str]]
    held_out: Floats


class ReferenceStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def save(self, reference: Reference) -> str:
        """Store `reference`, unless the store is read-only, and return its key."""
        arrays: dict[str, Any] = {
            "ids": np.array(reference.ids),
            "features": np.array(list(reference.measures)),
            "identifier_keys": np.array(list(reference.identifiers), str),
            "identifiers": np.array(list(reference.identifiers.values()), str),
            "held_out": reference.held_out,
        } | {f"measures{index}": values for index, values in enumerate(reference.measures.values())}
        key = compute_digest(*arrays.values())
        with suppress(OSError), open_atomically(self.directory / f"{key}.npz") as file:
            np.savez(file, **arrays)
        return key

    def load(self, key: str) -> Reference | None:
        """Return what `save` stored, or None if it is not here. `key` comes from a bundle, so it is not trusted."""
        if not re.fullmatch(r"[0-9a-f]{32}", key):
            return None
        try:
            with np.load(self.directory / f"{key}.npz") as archive:
                ids, features, identifier_keys, identifiers, held_out, *measures = archive.values()
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None
        return Reference(
            ids.tolist(),
            dict(zip(features.tolist(), measures, strict=True)),
            dict(zip(identifier_keys.tolist(), identifiers.tolist(), strict=True)),
            held_out,
        )
