"""Row-by-row copies of a database, between SQLite and PostgreSQL in either direction."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import JSON, URL, Connection, Engine, MetaData, NullPool, Table, create_engine, func, select

from storage.database.driver_errors import translate_driver_errors
from storage.database.revisions import get_current_revision, upgrade_schema
from storage.errors import StorageError

COPY_BATCH_SIZE = 2000


def write_snapshot(engine: Engine, path: Path) -> None:
    """Write a point-in-time copy of the database to the SQLite file `path`, without blocking writers."""
    temporary_path = path.with_suffix(".partial")
    for stale_path in (temporary_path, temporary_path.with_suffix(".partial-journal")):
        stale_path.unlink(missing_ok=True)
    temporary_path.touch(0o600)
    with engine.connect() as source, open_snapshot(temporary_path) as target:
        if source.dialect.name == "postgresql":
            source.execution_options(isolation_level="REPEATABLE READ")
        upgrade_schema(target, get_current_revision(source) or "base")
        copy_rows(source, target)
    temporary_path.replace(path)


@contextmanager
def open_snapshot(path: Path) -> Iterator[Connection]:
    """Begin a transaction on a snapshot. It uses no write-ahead log, which network file systems do not support."""
    engine = create_engine(URL.create("sqlite", database=str(path)), poolclass=NullPool, hide_parameters=True)
    with (
        translate_driver_errors(lambda: f"The database cannot be copied to or from {path}"),
        engine.begin() as connection,
    ):
        yield connection


def reflect_tables(connection: Connection) -> dict[str, Table]:
    """Return the tables of the database's own revision by name, each after the tables that it references."""
    metadata = MetaData()
    metadata.reflect(connection, only=lambda name, _: name != "alembic_version")
    return {table.name: table for table in metadata.sorted_tables}


def require_empty_database(connection: Connection) -> None:
    for name, table in reflect_tables(connection).items():
        if connection.execute(select(table).limit(1)).first():
            raise StorageError(f'The target database is in use: table "{name}" has rows. Specify an empty database.')


def copy_rows(source: Connection, target: Connection) -> int:
    """Copy all rows to `target`, which must be empty and at the revision of `source`. Return the row count."""
    require_empty_database(target)
    target_tables = reflect_tables(target)
    return sum(
        _copy_table(source, source_table, target, target_tables[name])
        for name, source_table in reflect_tables(source).items()
        if name in target_tables
    )


def _copy_table(source: Connection, source_table: Table, target: Connection, target_table: Table) -> int:
    for column in target_table.columns:
        if isinstance(column.type, JSON):
            column.type.none_as_null = bool(column.nullable)
    statement = select(source_table).order_by(*source_table.primary_key).execution_options(yield_per=COPY_BATCH_SIZE)
    row_count = 0
    for rows in source.execute(statement).mappings().partitions():
        target.execute(target_table.insert(), [dict(row) for row in rows])
        row_count += len(rows)
    id_column = target_table.autoincrement_column
    if target.dialect.name == "postgresql" and id_column is not None and row_count:
        sequence_name = func.pg_get_serial_sequence(target_table.name, id_column.name)
        target.execute(select(func.setval(sequence_name, func.max(id_column))))
    return row_count
