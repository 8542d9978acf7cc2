"""Stores external validations under the run that the bundle came from. They hold no subject's ID."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sweeps.core.files import compute_digest, read_cached, write_text


@dataclass(frozen=True)
class Validation:
    """`data` has the `data.*` settings of `sweeps predict`, and `threshold` is the bundle's `threshold=`, if any.

    `logits` are calibrated, for equally common classes. `internal_metrics` are the bundle's cross-validated ones.
    """

    data: dict[str, Any]
    working_directory: str
    threshold: str | None
    trust: list[str]
    metrics: dict[str, Any]
    internal_metrics: dict[str, Any]
    scores: list[Any]
    logits: list[Any]
    labels: list[Any]
    group_ids: list[int]
    covariates: dict[str, list[Any]]
    stated_prevalence: float | None
    set_aside: dict[str, int]

    @property
    def name(self) -> str:
        """The name of its table. Its selection of rows could name subjects."""
        return Path(self.data["table"][0]).name


class ValidationStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def save(self, token: str, validation: Validation) -> None:
        """Save `validation` under the run with `token`. It replaces one of the same subjects and scores."""
        key = compute_digest(validation.labels, validation.scores)
        write_text(self.directory / token / f"{key}.json", json.dumps(asdict(validation)))

    def load_all(self, token: str) -> list[Validation]:
        paths = sorted((self.directory / token).glob("*.json"), key=lambda path: path.stat().st_mtime)
        return [Validation(**record) for record in map(read_cached, paths) if record]

    def remove(self, token: str) -> None:
        shutil.rmtree(self.directory / token, ignore_errors=True)
