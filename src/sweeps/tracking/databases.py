"""Creates, repairs and shrinks the SQLite files of the mirrors."""

import logging
import os
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sweeps.core.files import replace_file

log = logging.getLogger(__name__)


@contextmanager
def connect_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection to an existing database, in one transaction."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=60, uri=True)) as connection, connection:
        yield connection


def build_database(path: Path, build: Callable[[Path], None]) -> None:
    """Replace `path` by the file that `build` writes. An interrupted build in place would leave it broken for good."""
    partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        build(partial_path)
        with partial_path.open("rb+") as file:
            os.fsync(file.fileno())
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        replace_file(partial_path, path)
    finally:
        with suppress(OSError):
            partial_path.unlink()


def choose_backup_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.backup")


def set_aside_if_damaged(path: Path) -> bool:
    """Rename the database `path` if it is corrupt or empty, so that it is rebuilt. Return whether it was."""
    try:
        with connect_database(path) as connection:
            has_tables = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] > 0
            if has_tables and connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return False
    except sqlite3.OperationalError:  # it is missing or busy
        return False
    except sqlite3.DatabaseError:
        pass
    replace_file(path, backup_path := choose_backup_path(path))
    log.warning("%s was damaged, and is rebuilt from the store. The damaged file is now %s.", path, backup_path.name)
    return True


def shrink_database(path: Path) -> None:
    """Rewrite the database `path` without the space and the content of deleted rows."""
    with suppress(sqlite3.DatabaseError), connect_database(path) as connection:
        connection.execute("VACUUM")
