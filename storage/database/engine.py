"""Opens the database and upgrades its schema."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError
from sqlalchemy.orm import Session

from storage.archive import PHOTOGRAPHS_DIRECTORY_NAME, is_read_only
from storage.clock import get_utc_now
from storage.database.driver_errors import translate_driver_errors
from storage.database.revisions import get_current_revision, get_head_revision, upgrade_schema
from storage.database.snapshot import write_snapshot
from storage.errors import StorageError
from storage.models.batch import BatchRun

SQLITE_FILE_NAME = "ledger.sqlite"
OLD_DATABASES_DIRECTORY_NAME = "old-ledgers"
"""The archive subdirectory for copies of the database from before an upgrade or a move."""
RESTORE_MARKER_FILE_NAME = "restore-unfinished"
SQLITE_SHARED_MEMORY_BYTES = 32 * 1024
WRITER_ADVISORY_LOCK_KEY = 0x66756E647573_02
SQLITE_PRAGMAS = ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON")

logger = logging.getLogger(__name__)


class Database:
    def __init__(
        self,
        archive_directory: Path,
        url: str | None = None,
        *,
        is_copy_target: bool = False,
        is_restore_target: bool = False,
        allow_degraded: bool = False,
    ) -> None:
        """Connect, and create or upgrade the schema.

        Args:
            url: An SQLAlchemy URL. None selects the SQLite file in `archive_directory`.
            is_copy_target: Rows are about to be copied in, so the database may be empty while the archive is not.
            is_restore_target: Open the database even if a restore into it is unfinished.
            allow_degraded: Open SQLite on a full or read-only file system too, although that excludes other processes.
        """
        self.archive_directory = archive_directory
        sqlite_path = archive_directory / SQLITE_FILE_NAME
        try:
            if not is_restore_target and (archive_directory / RESTORE_MARKER_FILE_NAME).exists():
                raise StorageError(f"A restore into {archive_directory} is unfinished. Run `fundusd restore` again.")
            archive_directory.mkdir(0o700, parents=True, exist_ok=True)
            if url is None and not sqlite_path.exists():
                sqlite_path.touch(0o600)
            # hide_parameters keeps patient attributes out of exception messages, and therefore out of logs.
            options = {} if url or not allow_degraded else _get_degraded_sqlite_options(sqlite_path)
            self.engine = create_engine(
                _build_url(sqlite_path, url), hide_parameters=True, pool_pre_ping=True, **options
            )
        except OSError as error:
            raise StorageError(
                f"The archive directory {archive_directory} cannot be used: {error.strerror}."
            ) from error
        except ArgumentError, ValueError:
            # The cause may quote the URL's password.
            raise StorageError("archive.database is not a URL such as postgresql://USER@HOST/DATABASE.") from None
        except ImportError as error:
            raise StorageError(f'archive.database cannot be used: {error}. Install the extra "postgresql".') from error
        if self.dialect_name == "sqlite":
            event.listen(self.engine, "connect", _configure_sqlite_connection)
            event.listen(self.engine, "begin", _begin_sqlite_transaction)
        try:
            self._migrate_schema(is_copy_target=is_copy_target)
        except BaseException:
            self.close()
            raise

    @property
    def dialect_name(self) -> str:
        return self.engine.dialect.name

    @contextmanager
    def open_read_session(self) -> Iterator[Session]:
        with self.translate_errors(), Session(self.engine) as session:
            yield session

    @contextmanager
    def begin_transaction(self) -> Iterator[Session]:
        """Acquire the write lock and begin a transaction, which is committed unless the block raises.

        Writers are serialised on PostgreSQL as on SQLite, because the batch, cameras and reviewers update the same
        cases. The lock is not reentrant.
        """
        with self.translate_errors(), Session(self.engine.execution_options(is_write=True)) as session, session.begin():
            connection = session.connection()
            if self.dialect_name == "postgresql":
                connection.execute(select(func.pg_advisory_xact_lock(WRITER_ADVISORY_LOCK_KEY)))
            yield session

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert database driver errors to StorageError."""
        with translate_driver_errors(lambda: f"The database at {self.engine.url.set(query={})} cannot be used"):
            yield

    def check_connection(self) -> None:
        """Raise StorageError if a table cannot be read."""
        with self.open_read_session() as session:
            session.execute(select(BatchRun.id).limit(1))

    def close(self) -> None:
        self.engine.dispose()

    def create_old_database_path(self, label: str) -> Path:
        """Return a timestamped path for a copy of the database, creating its directory."""
        directory = self.archive_directory / OLD_DATABASES_DIRECTORY_NAME
        directory.mkdir(0o700, exist_ok=True)
        return directory / f"{get_utc_now():%Y%m%d-%H%M%S}-{label}.sqlite"

    def _migrate_schema(self, *, is_copy_target: bool) -> None:
        with self.open_read_session() as session:
            if get_current_revision(session.connection()) == get_head_revision():
                return
        with self.begin_transaction() as session:
            revision = get_current_revision(session.connection())
            if revision is None and not is_copy_target:
                self._require_empty_archive()
            if revision not in (None, get_head_revision()):
                snapshot_path = self.create_old_database_path(f"before-upgrade-from-{revision}")
                write_snapshot(self.engine, snapshot_path)
                logger.info("Upgrading the database from revision %s. A copy is in %s.", revision, snapshot_path)
            upgrade_schema(session.connection())

    def _require_empty_archive(self) -> None:
        # A new database assigns photograph IDs from 1 again, and would overwrite other patients' files.
        if any(self.archive_directory.glob(f"{PHOTOGRAPHS_DIRECTORY_NAME}/*/*")):
            raise StorageError(
                f"The archive in {self.archive_directory} contains photographs, but its database is empty. "
                "Check archive.database, run `fundusd move-ledger` if you have just set it, "
                "or restore a backup into an empty directory."
            )


def _build_url(sqlite_path: Path, configured_url: str | None) -> URL:
    url = make_url(configured_url) if configured_url else URL.create("sqlite", database=str(sqlite_path))
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgresql", "postgres") else url


def _get_degraded_sqlite_options(path: Path) -> dict[str, Any]:
    """Return engine options that avoid creating the write-ahead log's shared memory file, if that is impossible.

    In exclusive locking mode SQLite keeps that index in process memory, which allows only one connection.
    """
    if is_read_only(path.parent):
        has_log = path.with_name(f"{path.name}-wal").exists()
        # The VFS without locks is needed because a read-only file cannot be locked exclusively.
        parameters = "mode=ro&vfs=unix-none" if has_log else "immutable=1"
    else:
        shared_memory_path = path.with_name(f"{path.name}-shm")
        is_allocated = shared_memory_path.exists() and shared_memory_path.stat().st_size >= SQLITE_SHARED_MEMORY_BYTES
        if is_allocated or shutil.disk_usage(path.parent).free > 2 * SQLITE_SHARED_MEMORY_BYTES:
            return {}
        parameters = "mode=rw"

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?{parameters}", uri=True, check_same_thread=False)
        connection.execute("PRAGMA locking_mode=EXCLUSIVE")
        return connection

    return {"creator": connect, "pool_size": 1, "max_overflow": 0}


def _configure_sqlite_connection(driver_connection: Any, _connection_record: Any) -> None:
    driver_connection.isolation_level = None  # _begin_sqlite_transaction issues BEGIN.
    for pragma in SQLITE_PRAGMAS:
        driver_connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite_transaction(connection: Connection) -> None:
    # A deferred transaction that reads and then writes fails immediately if another has committed in between.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("is_write") else "BEGIN")
