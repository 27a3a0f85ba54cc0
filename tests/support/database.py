"""Opens test databases without running every migration each time."""

import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from storage.database.engine import SQLITE_FILE_NAME, Database


@cache
def read_empty_database():
    with tempfile.TemporaryDirectory() as directory:
        Database(Path(directory)).close()
        with closing(sqlite3.connect(Path(directory, SQLITE_FILE_NAME))) as connection:
            return connection.serialize()


def open_database(archive_directory, url=None):
    """Return a Database. A new SQLite one is a copy of an empty one that is already migrated."""
    path = archive_directory / SQLITE_FILE_NAME
    if url is None and not path.exists():
        archive_directory.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_bytes(read_empty_database())
    return Database(archive_directory, url)
