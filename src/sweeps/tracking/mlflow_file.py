"""Accesses the local `mlflow.db`, which is used when no tracking server is set. All direct SQL on it is here."""

import logging
import shutil
import sqlite3
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

from mlflow.entities import Experiment, RunInfo
from mlflow.store.db.utils import _get_latest_schema_revision, _get_schema_version, _initialize_tables, _upgrade_db
from mlflow.store.tracking.dbmodels.models import SqlExperiment, SqlLatestMetric, SqlMetric, SqlParam, SqlRun, SqlTag
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import Engine, NullPool, create_engine, delete, event, func, insert, select, update
from sqlalchemy.orm import aliased

from sweeps.store import Store
from sweeps.tracking.databases import build_database, choose_backup_path, connect_database
from sweeps.tracking.mlflow_children import ExistingChild
from sweeps.tracking.mlflow_content import FOLD_TAG, PARENT_TAG, TOKEN_TAG, ChildRun, convert_to_milliseconds
from sweeps.tracking.mlflow_edits import NAME_TAG, save_edits
from sweeps.tracking.uris import format_sqlite_uri, get_artifacts_uri

log = logging.getLogger(__name__)

_BATCH_SIZE = 500  # child runs per transaction, during which the UI cannot read
KNOWN_SCHEMAS = {"a8f7c2d654e9"}  # of MLflow 3.19


_PARENT_TAGS_QUERY = """
SELECT token.value, experiments.name, runs.lifecycle_stage, tags.key, tags.value FROM tags AS token
JOIN runs USING (run_uuid) JOIN experiments USING (experiment_id) JOIN tags USING (run_uuid) WHERE token.key = ?
"""


def open_database(store: Store) -> Engine:
    """Return an engine for the store's database, which is created or brought to the installed MLflow's schema.

    It stores absolute artifact URIs, which are rewritten if the directory has moved.
    """
    path, artifacts_uri = store.root / "mlflow.db", get_artifacts_uri(store)
    for cached_engine in SqlAlchemyStore._engine_map.values():
        cached_engine.dispose()  # its connections may be to a file that has been replaced
    if not path.exists():
        build_database(path, create_tables)
    engine = create_engine(format_sqlite_uri(path), poolclass=NullPool, connect_args={"timeout": 60})
    if (version := _get_schema_version(engine)) and version != _get_latest_schema_revision():
        _migrate_database(path, store)
    experiments, runs = SqlExperiment.__table__, SqlRun.__table__
    location, uri = experiments.c.artifact_location, runs.c.artifact_uri
    with engine.begin() as connection:
        stale_uri_query = (
            select(location).where(location.endswith("/mlruns/artifacts"), location != artifacts_uri).distinct()
        )
        for old_uri in connection.scalars(stale_uri_query).all():
            connection.execute(update(SqlExperiment).where(location == old_uri).values(artifact_location=artifacts_uri))
            update_runs = update(SqlRun).where(uri.startswith(f"{old_uri}/", autoescape=True))
            connection.execute(update_runs.values(artifact_uri=func.replace(uri, old_uri, artifacts_uri)))
    return engine


def has_known_schema(engine: Engine) -> bool:
    """Return whether the file's schema is one whose tables `SqlRunWriter` was tested against."""
    return _get_schema_version(engine) in KNOWN_SCHEMAS


def create_tables(path: Path) -> None:
    _initialize_tables(_create_unsynced_engine(path))


def _create_unsynced_engine(path: Path) -> Engine:
    engine = create_engine(format_sqlite_uri(path), poolclass=NullPool)
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
    return engine


def _migrate_database(path: Path, store: Store) -> None:
    """Back up the database and upgrade it. If that fails, as for a newer schema, replace it by an empty one."""

    def upgrade_copy(copy_path: Path) -> None:
        _upgrade_db(_create_unsynced_engine(shutil.copyfile(backup_path, copy_path)))

    backup_path = shutil.copyfile(path, choose_backup_path(path))
    try:
        build_database(path, upgrade_copy)
        outcome = "upgraded"
    except Exception:
        _rescue_edits(path, store)
        build_database(path, create_tables)
        outcome = "rebuilt, with the runs' names, notes and tags"
    log.warning("%s was from another MLflow version, and is %s. Its backup is %s.", path, outcome, backup_path.name)


def _rescue_edits(path: Path, store: Store) -> None:
    """Copy users' edits to the store, from the columns that every schema so far has."""
    parents: dict[str, tuple[dict[str, str], str, bool]] = {}
    with suppress(sqlite3.OperationalError), connect_database(path) as connection:
        for token, experiment, stage, key, value in connection.execute(_PARENT_TAGS_QUERY, [TOKEN_TAG]):
            parents.setdefault(token, ({}, experiment, stage != "active"))[0][key] = value
    for run in store.runs.list_runs():
        if run.token in parents:
            save_edits(run, *parents[run.token], store)


class SqlRunWriter:
    """Inserts the same rows as MLflow's client, whose 30 ms or so per child would exceed a fast model's fit time."""

    def __init__(self, engine: Engine, artifacts_directory: Path) -> None:
        self.engine, self.artifacts_directory = engine, artifacts_directory

    def create_parent(self, experiment: Experiment, start_time: int, tags: Mapping[str, str]) -> str:
        """Create the run with its token as its ID, which a command can thus print before MLflow is imported."""
        run_id = tags[TOKEN_TAG]
        uri = (self.artifacts_directory / run_id / "artifacts").as_uri()
        self._insert_rows(_build_run_rows(run_id, experiment.experiment_id, uri, tags, start_time, None))
        return run_id

    def list_children(self, parent: RunInfo) -> dict[str, ExistingChild]:
        parent_tag = aliased(SqlTag)
        query: Any = (
            select(SqlTag.value, SqlRun.run_uuid, SqlRun.status, SqlRun.lifecycle_stage)
            .join(SqlTag, (SqlTag.run_uuid == SqlRun.run_uuid) & (SqlTag.key == FOLD_TAG))
            .join(parent_tag, (parent_tag.run_uuid == SqlRun.run_uuid) & (parent_tag.key == PARENT_TAG))
            .where(parent_tag.value == parent.run_id)
            .order_by(SqlRun.lifecycle_stage == "active")
        )
        with self.engine.connect() as connection:
            return {
                fold: ExistingChild(run_id, status == "FINISHED", stage != "active")
                for fold, run_id, status, stage in connection.execute(query)
            }

    def list_parents_of_deleted(self) -> set[str]:
        query: Any = (
            select(SqlTag.value).join(SqlRun).where(SqlTag.key == PARENT_TAG, SqlRun.lifecycle_stage != "active")
        )
        with self.engine.connect() as connection:
            return set(connection.scalars(query))

    def add_children(self, parent: RunInfo, children: Iterable[ChildRun]) -> None:
        for batch in batched(children, _BATCH_SIZE):
            self._insert_rows(row for child in batch for row in _build_child_rows(parent, child))

    def set_deleted(self, run_ids: Sequence[str], deleted: bool) -> None:
        statement = update(SqlRun).values(
            lifecycle_stage="deleted" if deleted else "active",
            deleted_time=convert_to_milliseconds(time.time()) if deleted else None,
        )
        with self.engine.begin() as connection:
            for batch in batched(run_ids, _BATCH_SIZE):
                connection.execute(statement.where(SqlRun.run_uuid.in_(batch)))

    def purge_parent(self, parent: RunInfo) -> None:
        shutil.rmtree(self.artifacts_directory / parent.run_id, ignore_errors=True)
        query: Any = select(SqlTag.run_uuid).where(SqlTag.key == PARENT_TAG, SqlTag.value == parent.run_id)
        with self.engine.begin() as connection:
            for batch in batched([*connection.scalars(query), parent.run_id], _BATCH_SIZE):
                for table in (SqlMetric, SqlLatestMetric, SqlParam, SqlTag, SqlRun):
                    connection.execute(delete(table).where(table.run_uuid.in_(batch)))

    def _insert_rows(self, rows: Iterable[tuple[Any, dict[str, Any]]]) -> None:
        rows_by_table: dict[Any, list[dict[str, Any]]] = {}
        for table, row in rows:
            rows_by_table.setdefault(table, []).append(row)
        with self.engine.begin() as connection:
            for table, table_rows in rows_by_table.items():
                connection.execute(insert(table), table_rows)


def _build_run_rows(
    run_id: str, experiment_id: str, artifact_uri: str, tags: Mapping[str, str], start_time: int, end_time: int | None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the (table, row) pairs that store a run and its tags."""
    run = {
        "run_uuid": run_id,
        "experiment_id": int(experiment_id),
        "name": tags[NAME_TAG],
        "user_id": tags["mlflow.user"],
        "artifact_uri": artifact_uri,
        "status": "RUNNING" if end_time is None else "FINISHED",
        "start_time": start_time,
        "end_time": end_time,
        "source_type": "UNKNOWN",
        **dict.fromkeys(("source_name", "source_version", "entry_point_name"), ""),
    }
    yield SqlRun, run
    yield from ((SqlTag, {"run_uuid": run_id, "key": key, "value": value}) for key, value in tags.items())


def _build_child_rows(parent: RunInfo, child: ChildRun) -> Iterator[tuple[Any, dict[str, Any]]]:
    run_id = uuid.uuid4().hex
    uri = parent.artifact_uri.replace(parent.run_id, run_id)
    yield from _build_run_rows(run_id, parent.experiment_id, uri, child.tags, child.start_time, child.end_time)
    yield from ((SqlParam, {"run_uuid": run_id, "key": key, "value": value}) for key, value in child.params.items())
    latest_rows = {}
    for metric in child.metrics:
        is_nan, value = SqlAlchemyStore.sanitize_metric_value(None, metric.value)  # type: ignore[arg-type]
        point = {"key": metric.key, "value": value, "timestamp": metric.timestamp, "step": metric.step}
        latest_rows[metric.key] = row = {"run_uuid": run_id, **point, "is_nan": is_nan}
        yield SqlMetric, row
    yield from ((SqlLatestMetric, row) for row in latest_rows.values())
