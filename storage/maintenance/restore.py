"""Populates an empty database from a backup or from the site's SQLite file."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from sqlalchemy import select

from storage.archive import PHOTOGRAPHS_DIRECTORY_NAME, Archive, write_file_atomically
from storage.clock import get_utc_now
from storage.database.engine import RESTORE_MARKER_FILE_NAME, SQLITE_FILE_NAME, Database
from storage.database.snapshot import copy_rows, require_empty_database
from storage.domain.artifacts import ArchivedFile
from storage.domain.events import EventType
from storage.errors import StorageError
from storage.maintenance.backup import copy_bundles
from storage.maintenance.backup_store import BackupStore
from storage.maintenance.lock import acquire_maintenance_lock
from storage.maintenance.tombstone_journal import read_journal, register_backup_directory
from storage.maintenance.tombstone_replay import replay_tombstones
from storage.maintenance.verification import VerificationReport, verify_archive, visit_files
from storage.models.screening import Event
from storage.repositories.unit_of_work import DataStore, insert_event


def restore_backup(backup_directory: Path, store: DataStore, actor: str) -> VerificationReport:
    """Restore into an empty database and archive, without modifying the backup.

    Erasures and withdrawals since the backup are repeated. While a marker file shows that the restore is unfinished,
    nothing else can open the site, and another restore may start over.
    """
    database = store.database
    backup_store = _open_finished_backup(backup_directory)
    archive_directory = database.archive_directory
    marker_path = archive_directory / RESTORE_MARKER_FILE_NAME
    photographs_directory = archive_directory / PHOTOGRAPHS_DIRECTORY_NAME
    staging_directory = archive_directory / "restoring"
    with database.open_read_session() as session:
        is_committed = marker_path.exists() and session.scalar(select(Event.id).limit(1)) is not None
        if not is_committed:
            require_empty_database(session.connection())
    if is_committed:
        shutil.rmtree(staging_directory, ignore_errors=True)
        marker_path.unlink()
        return verify_archive(database)
    if not marker_path.exists() and any(photographs_directory.glob("*")):
        raise StorageError(f"The archive in {archive_directory} contains photographs. Restore into an empty directory.")
    journal_entries = read_journal(backup_directory) | read_journal(archive_directory)
    write_file_atomically(marker_path, b"")
    for directory in filter(Path.exists, (staging_directory, photographs_directory)):
        shutil.rmtree(directory)
    staging_directory.mkdir(0o700)
    try:
        shutil.copyfile(backup_store.database_path, staging_directory / SQLITE_FILE_NAME)
        with closing(Database(staging_directory)) as staged_database:
            report = visit_files(staged_database.engine, partial(_restore_file, backup_store, staging_directory))
            replay_tombstones(replace(store, database=staged_database), journal_entries, actor)
            copy_bundles(backup_directory, archive_directory)
            if (staging_directory / PHOTOGRAPHS_DIRECTORY_NAME).exists():
                (staging_directory / PHOTOGRAPHS_DIRECTORY_NAME).rename(photographs_directory)
            register_backup_directory(archive_directory, backup_directory)
            os.sync()
            _copy_database(staged_database, database, EventType.RESTORED, actor)
    finally:
        shutil.rmtree(staging_directory)
    marker_path.unlink()
    return report


def restore_damaged_files(backup_directory: Path, database: Database) -> tuple[int, VerificationReport]:
    """Replace the archive's missing or damaged files. Return their count, and the state of the archive afterwards."""
    backup_store = _open_finished_backup(backup_directory)
    archive = Archive(database.archive_directory)
    restored_count = 0

    def restore_if_damaged(archived_file: ArchivedFile) -> None:
        nonlocal restored_count
        try:
            archive.read_file(archived_file)
        except StorageError:
            _restore_file(backup_store, archive.root, archived_file)
            restored_count += 1

    with acquire_maintenance_lock(archive.root), database.translate_errors():
        report = visit_files(database.engine, restore_if_damaged)
    return restored_count, report


def _open_finished_backup(backup_directory: Path) -> BackupStore:
    backup_store = BackupStore(backup_directory)
    if not backup_store.database_path.is_file():
        raise StorageError(f"{backup_directory} contains no finished backup: {SQLITE_FILE_NAME} is missing.")
    return backup_store


def move_database(source_database: Database, target_url: str, actor: str) -> int:
    """Copy the site's SQLite database to `target_url`, and return the row count.

    The SQLite file is then closed and renamed, so that no process continues to use it.
    """
    archive_directory = source_database.archive_directory
    with closing(Database(archive_directory, target_url, is_copy_target=True)) as target_database:
        row_count = _copy_database(source_database, target_database, EventType.DATABASE_MOVED, actor)
    source_database.close()
    retired_path = source_database.create_old_database_path("before-move")
    for path in archive_directory.glob(f"{SQLITE_FILE_NAME}*"):
        path.rename(retired_path.with_suffix(path.suffix))
    return row_count


def _restore_file(backup_store: BackupStore, target_directory: Path, archived_file: ArchivedFile) -> None:
    try:
        content = backup_store.read_file(archived_file)
    except StorageError as error:
        raise StorageError(f"The backup's copy of {archived_file.path} is missing or damaged.") from error
    write_file_atomically(target_directory / archived_file.path, content)


def _copy_database(source: Database, target: Database, event_type: EventType, actor: str) -> int:
    with source.open_read_session() as source_session, target.begin_transaction() as target_session:
        row_count = copy_rows(source_session.connection(), target_session.connection())
        insert_event(target_session, get_utc_now(), event_type, actor, f"{row_count} rows")
    return row_count
