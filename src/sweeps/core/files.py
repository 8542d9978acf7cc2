"""Content digests, atomic writes, cache files and CSV formatting."""

__lazy_modules__ = ["charset_normalizer"]

import csv
import hashlib
import io
import json
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from charset_normalizer import from_bytes

PROGRESS_FILE = "pace.json"  # in a scratch directory: a fold's seconds, "spent" and expected in "total"
_REPLACE_DELAYS = (0.01, 0.05, 0.2, 0.5, 1.0)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def compute_digest(*parts: Any) -> str:
    """Return a machine-independent hash of `parts`, which are arrays or JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True).encode() + b"\0")
    return hasher.hexdigest()[:32]


@contextmanager
def open_atomically(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write `path` through a temporary file. `durable=False` skips fsync, for data that can be recomputed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`. Windows refuses while another process reads `target`, so that is retried."""
    for seconds in _REPLACE_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def remove_if_closed(path: Path) -> None:
    """Remove the lock file `path`, unless another process has it open on Windows."""
    with suppress(OSError):
        path.unlink()


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with open_atomically(path, durable=durable) as file:
        file.write(text.encode())


def decode_text(content: bytes) -> str | None:
    """Decode `content` as UTF-8, UTF-16 or Windows-1252, or return None.

    The candidates are restricted because charset_normalizer otherwise detects Windows-1252 as Windows-1250. Valid
    UTF-8 takes precedence, as it otherwise reads a table's only special character, such as `−`, as three others.
    """
    matches = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    best = min(matches, key=lambda match: match.encoding != "utf_8" or b"\0" in content, default=None)
    return None if best is None else str(best)


def read_cached(path: Path) -> Any:
    """Return the array or JSON value in the cache file `path`, or None if the file is missing or corrupt."""
    try:
        return np.load(path) if path.suffix == ".npy" else json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, EOFError):
        warn_damaged_cache(path.parent)
        return None


def cache_array(path: Path, array: Any) -> None:
    with open_atomically(path, durable=False) as file:
        np.save(file, array)


@cache
def warn_damaged_cache(directory: Path) -> None:
    logging.getLogger(__name__).warning("Damaged files in %s are computed again.", directory)


def unescape_formula(text: str) -> str:
    """Remove the leading `'` that `format_csv` adds to a formula."""
    return text[1:] if text.startswith("'") and text.startswith(_FORMULA_STARTS, 1) else text


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text, prefixing `'` to cells that a spreadsheet would evaluate as formulas."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()
