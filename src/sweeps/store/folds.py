"""Stores completed folds: one directory per evaluation key, with one file per chunk."""

import json
import logging
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sweeps.core.errors import InputError, describe_error
from sweeps.core.files import compute_digest, open_atomically, write_text
from sweeps.sets import Floats, Ints, Relevance
from sweeps.store.migration import is_covariance_relevance
from sweeps.store.version import FORMAT, check_format

log = logging.getLogger(__name__)


class StoredFold(NamedTuple):
    repeat: int
    fold: int
    evaluation_key: str
    key: str


@dataclass(frozen=True, eq=False)
class FoldResult:
    """`scores` are a model's outputs, (subjects, outputs), for the cohort's `rows` that were held out."""

    key: str
    rows: Ints
    scores: Floats
    seconds: float
    curves: Mapping[str, Floats] = field(default_factory=dict)
    relevance: Mapping[str, Relevance] | None = None  # stored in a separate file; an image's columns are grid voxels
    parameter_count: int | None = None  # counted in the first repeat
    model: bytes | None = None  # the serialised pipeline, stored in a separate file
    device: str | None = None  # the type that it trained on
    blend_weights: Mapping[str, float] = field(default_factory=dict)  # of an ensemble's members, by name
    ablation_scores: Mapping[str, Floats] = field(default_factory=dict)  # without each member, by its name


class FoldStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def save(self, evaluation_key: str, results: Sequence[FoldResult]) -> None:
        index = [
            {
                "key": result.key,
                "subjects": len(result.rows),
                "seconds": result.seconds,
                "parameter_count": result.parameter_count,
                "device": result.device,
                "blend_weights": result.blend_weights,
                "ablation_scores": {name: scores.tolist() for name, scores in result.ablation_scores.items()},
                "curves": {name: len(curve) for name, curve in result.curves.items()},
            }
            for result in results
        ]
        curves = [curve for result in results for curve in result.curves.values()]
        with open_atomically(self._get_chunk_path(evaluation_key, [result.key for result in results])) as file:
            np.savez(
                file,
                index=np.frombuffer(json.dumps({"format": FORMAT, "folds": index}).encode(), np.uint8),
                rows=np.concatenate([result.rows for result in results]).astype(np.int32),
                scores=np.concatenate([result.scores for result in results]).astype(np.float64),
                curves=np.concatenate([np.empty(0), *curves]).astype(np.float32),
            )

    def load(self, evaluation_key: str) -> dict[str, FoldResult]:
        """Return the stored results of `evaluation_key`, by fold key."""
        paths = sorted((self.directory / evaluation_key).glob("*.npz"))
        results = [result for path in paths for result in _read_chunk(path).values()]
        return {result.key: result for result in sorted(results, key=lambda result: result.parameter_count is not None)}

    def load_chunk(self, evaluation_key: str, keys: Sequence[str]) -> dict[str, FoldResult]:
        """Return the results of the chunk that was saved with exactly these `keys`, or an empty dict."""
        return _read_chunk(self._get_chunk_path(evaluation_key, keys))

    def save_relevance(self, evaluation_key: str, key: str, relevance: Mapping[str, Relevance]) -> None:
        """Save `relevance` as float16, scaled so that the largest magnitude is 1."""
        max_magnitude = max(float(np.abs(item.values).max(initial=0)) for item in relevance.values()) or 1.0
        arrays: dict[str, Any] = {"features": np.array(list(relevance)), "format": FORMAT}
        for index, item in enumerate(relevance.values()):
            arrays[f"values{index}"] = (item.values / max_magnitude).astype(np.float16)
            arrays |= {} if item.columns is None else {f"columns{index}": item.columns.astype(np.int32)}
        with open_atomically(self.directory / evaluation_key / f"{key}.relevance") as file:
            np.savez_compressed(file, **arrays)

    def has_relevance(self, evaluation_key: str, key: str) -> bool:
        return zipfile.is_zipfile(self.directory / evaluation_key / f"{key}.relevance")

    def has_outdated_relevance(self, evaluation_key: str, key: str, model_name: str) -> bool:
        """Return whether the stored relevance of this fold, of a model with that stable name, is an older measure."""
        if not self.has_relevance(evaluation_key, key):
            return False
        with zipfile.ZipFile(self.directory / evaluation_key / f"{key}.relevance") as archive:
            return is_covariance_relevance(archive.namelist(), model_name)

    def has_damaged_relevance(self, fold: StoredFold) -> bool:
        """Return whether the relevance file of `fold` was found corrupt and has not been recomputed."""
        damaged_path = self.directory / fold.evaluation_key / f"{fold.key}.damaged"
        return fold.repeat == 0 and damaged_path.exists() and not self.has_relevance(fold.evaluation_key, fold.key)

    def load_relevance(self, fold: StoredFold) -> dict[str, Relevance]:
        arrays = read_arrays(self.directory / fold.evaluation_key / f"{fold.key}.relevance")
        names = arrays["features"].tolist() if arrays else []
        return {name: Relevance(arrays[f"values{i}"], arrays.get(f"columns{i}")) for i, name in enumerate(names)}

    def get_model_path(self, evaluation_key: str, key: str) -> Path:
        return self.directory / evaluation_key / f"{key}.model"

    def save_failure(self, folds: Sequence[StoredFold], error: Exception) -> None:
        """Record a failure that the settings caused, so that a replayed search does not train them again.

        Other errors, such as running out of memory or a killed worker, may be transient, so the next command retries.
        """
        if isinstance(error, FloatingPointError | InputError):
            write_text(self._get_failure_path(folds), describe_error(error))

    def has_failed(self, folds: Sequence[StoredFold]) -> bool:
        return self._get_failure_path(folds).exists()

    def _get_failure_path(self, folds: Sequence[StoredFold]) -> Path:
        return self._get_chunk_path(folds[0].evaluation_key, [fold.key for fold in folds]).with_suffix(".unusable")

    def _get_chunk_path(self, evaluation_key: str, keys: Sequence[str]) -> Path:
        return self.directory / evaluation_key / f"{compute_digest(keys)}.npz"


def _read_chunk(path: Path) -> dict[str, FoldResult]:
    arrays = read_arrays(path)
    return {result.key: result for result in _unpack_results(arrays, path)} if arrays else {}


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return dict(archive)
    except FileNotFoundError:
        return {}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        with suppress(OSError):  # the store may be read-only
            path.replace(path.with_suffix(".damaged"))
        log.warning("%s is damaged. The command that made its folds computes them again.", path)
        return {}


def _unpack_results(arrays: Mapping[str, Any], path: Path) -> Iterator[FoldResult]:
    index = json.loads(arrays["index"].tobytes())
    check_format(index["format"], path)
    row = curve_offset = 0
    for fold in index["folds"]:
        curves = {}
        for name, length in fold["curves"].items():
            curves[name] = arrays["curves"][curve_offset : (curve_offset := curve_offset + length)]
        row_slice = slice(row, row := row + fold["subjects"])
        yield FoldResult(
            fold["key"],
            arrays["rows"][row_slice],
            arrays["scores"][row_slice],
            fold["seconds"],
            curves,
            parameter_count=fold.get("parameter_count"),
            device=fold.get("device"),
            blend_weights=fold.get("blend_weights", {}),
            ablation_scores={name: np.array(scores) for name, scores in fold.get("ablation_scores", {}).items()},
        )
