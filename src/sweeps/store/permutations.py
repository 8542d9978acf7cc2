"""One AUC for each permutation of the labels."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from sweeps.core.files import compute_digest, read_cached, write_text
from sweeps.store.version import FORMAT, check_format


class PermutationStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def save(self, key: str, scores: Mapping[int, float]) -> None:
        write_text(self._get_batch_path(key, scores), json.dumps({"format": FORMAT, "auc": scores}))

    def load(self, key: str) -> dict[int, float]:
        return {
            number: auc for path in (self.directory / key).glob("*.json") for number, auc in _read_batch(path).items()
        }

    def load_batch(self, key: str, numbers: Iterable[int]) -> dict[int, float]:
        """Return the AUCs of the batch that was saved with exactly these `numbers`, or an empty dict."""
        return _read_batch(self._get_batch_path(key, numbers))

    def _get_batch_path(self, key: str, numbers: Iterable[int]) -> Path:
        return self.directory / key / f"{compute_digest(list(numbers))}.json"


def _read_batch(path: Path) -> dict[int, float]:
    """Return the AUCs in `path`. A failed permutation, which format 1 stored as NaN, counts as not yet run."""
    content = read_cached(path) or {"format": FORMAT, "auc": {}}
    check_format(content["format"], path)
    return {int(number): auc for number, auc in content["auc"].items() if math.isfinite(auc)}
