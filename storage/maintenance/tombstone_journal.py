"""A copy of the tombstones outside the database, so that a restore repeats later erasures and withdrawals.

It is kept in the archive and in every backup directory, where it is updated without waiting for the next backup.
"""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import select

from storage.archive import write_file_atomically
from storage.database.engine import Database
from storage.domain.states import TombstoneKind
from storage.errors import StorageError
from storage.maintenance.backup_store import MARKER_FILE_NAME
from storage.models.screening import Tombstone

JOURNAL_FILE_NAME = "tombstones.json"
BACKUP_LIST_FILE_NAME = "backup-directories.txt"


class JournalEntry(NamedTuple):
    created_at: datetime
    kind: TombstoneKind
    digest: str


JOURNAL_ADAPTER = TypeAdapter(list[JournalEntry])


def list_tombstones(database: Database) -> set[JournalEntry]:
    with database.open_read_session() as session:
        rows = session.execute(select(Tombstone.created_at, Tombstone.kind, Tombstone.digest))
        return {JournalEntry(*row) for row in rows}


def read_journal(directory: Path) -> set[JournalEntry]:
    path = directory / JOURNAL_FILE_NAME
    try:
        return set(JOURNAL_ADAPTER.validate_json(path.read_bytes())) if path.exists() else set()
    except ValidationError as error:
        raise StorageError(f"{path} is damaged. Replace it by the copy in the archive or in another backup.") from error


def extend_journal(directory: Path, entries: set[JournalEntry]) -> None:
    if not entries <= (existing_entries := read_journal(directory)):
        content = JOURNAL_ADAPTER.dump_json(sorted(entries | existing_entries))
        write_file_atomically(directory / JOURNAL_FILE_NAME, content)


def register_backup_directory(archive_directory: Path, backup_directory: Path) -> None:
    directories = dict.fromkeys([*_list_backup_directories(archive_directory), backup_directory.resolve()])
    content = "".join(f"{directory}\n" for directory in directories)
    write_file_atomically(archive_directory / BACKUP_LIST_FILE_NAME, content.encode())


def publish_tombstones(database: Database) -> list[str]:
    """Write the database's tombstones to the archive and to every backup. Return a warning for each that fails."""
    entries = list_tombstones(database)
    warnings = []
    for directory in (database.archive_directory, *_list_backup_directories(database.archive_directory)):
        try:
            if directory != database.archive_directory:
                (directory / MARKER_FILE_NAME).stat()  # The disk may be unmounted.
            extend_journal(directory, entries)
        except OSError, StorageError:
            warnings.append(f"{directory} cannot be updated. Back up to it again, or restoring it would undo this.")
    return warnings


def _list_backup_directories(archive_directory: Path) -> list[Path]:
    path = archive_directory / BACKUP_LIST_FILE_NAME
    return list(map(Path, path.read_text().splitlines())) if path.exists() else []
