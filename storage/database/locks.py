"""The daemon lock, which allows only one process at a time to run batches on a database."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Lock
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import event

from storage.database.engine import Database
from storage.errors import DatabaseLockedError, StorageError

DAEMON_ADVISORY_LOCK_KEY = 0x66756E647573_01


@contextmanager
def acquire_daemon_lock(database: Database) -> Iterator[None]:
    """Hold the daemon lock until the block exits or the process dies.

    Raises:
        DatabaseLockedError: Another process holds the lock.
    """
    directory = database.archive_directory
    contention_error = DatabaseLockedError(f"Another fundusd is running on {directory}. Stop it first.")
    with (
        acquire_file_lock(directory / "daemon.lock", contention_error),
        _AdvisoryLock(database) if database.dialect_name == "postgresql" else nullcontext(),
    ):
        yield


@contextmanager
def acquire_file_lock(path: Path, contention_error: StorageError) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or raise `contention_error` immediately if it is already held."""
    try:
        lock = FileLock(path, mode=0o600).acquire(blocking=False)
    except Timeout as error:
        raise contention_error from error
    with lock:
        yield


class _AdvisoryLock:
    """A PostgreSQL session-level lock, which also excludes daemons on other machines.

    The lock is lost with its connection, so it is checked, and reacquired if necessary, before every transaction.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._engine = database.engine
        self._lock_connection: Any = None
        self._mutex = Lock()

    def __enter__(self) -> None:
        with self._database.open_read_session() as session:
            session.connection()
            self._ensure_locked()
        event.listen(self._engine, "checkout", self._ensure_locked)

    def __exit__(self, *_: object) -> None:
        event.remove(self._engine, "checkout", self._ensure_locked)
        if self._lock_connection:
            with suppress(self._engine.dialect.loaded_dbapi.Error):
                self._lock_connection.execute("SELECT pg_advisory_unlock_all()")
            self._lock_connection.close()

    def _ensure_locked(self, *_: object) -> None:
        dialect = self._engine.dialect
        with self._mutex:
            if self._lock_connection:
                with suppress(dialect.loaded_dbapi.Error):
                    self._lock_connection.execute("SELECT 1")
                    return
            self._lock_connection = None
            arguments, options = dialect.create_connect_args(self._engine.url)
            connection = dialect.connect(*arguments, **options, autocommit=True)
            cursor = connection.cursor()
            # The setting exists from PostgreSQL 14.
            cursor.execute("SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'")
            cursor.execute(f"SELECT pg_try_advisory_lock({DAEMON_ADVISORY_LOCK_KEY})")
            if cursor.fetchone() != (True,):
                connection.close()
                raise DatabaseLockedError(
                    "Another fundusd, possibly on another machine, has locked this database. Stop it first."
                )
            self._lock_connection = connection
