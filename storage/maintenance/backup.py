"""Incremental backup of a running site.

The database is copied first. A file is durable before the database references it, so every file in the snapshot exists.
"""

import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Engine, func, select

from storage.archive import Archive
from storage.clock import get_utc_now
from storage.database.engine import Database
from storage.database.snapshot import open_snapshot, write_snapshot
from storage.domain.artifacts import ArchivedFile
from storage.domain.events import EventType
from storage.errors import StorageError
from storage.maintenance.backup_store import BackupStore
from storage.maintenance.lock import acquire_maintenance_lock
from storage.maintenance.tombstone_journal import extend_journal, list_tombstones, register_backup_directory
from storage.maintenance.verification import VerificationReport, iterate_files, visit_files
from storage.models.screening import Event
from storage.repositories.unit_of_work import insert_event

BUNDLES_DIRECTORY_NAME = "bundles"

logger = logging.getLogger(__name__)


class BackupReport(NamedTuple):
    verification: VerificationReport
    new_file_count: int


def create_backup(
    database: Database, backup_directory: Path, actor: str, *, verify_checksums: bool = False
) -> BackupReport:
    """Update `backup_directory` to the site's current state, copying only the files that it lacks.

    Args:
        verify_checksums: Also read the files that are already in the backup, and replace the damaged ones.
    """
    archive_directory = database.archive_directory
    if backup_directory.resolve().is_relative_to(archive_directory.resolve()):
        raise StorageError(f"{backup_directory} is inside the archive. Specify a directory on another disk.")
    backup_store = BackupStore(backup_directory)
    snapshot_path = backup_directory / "next.sqlite"
    with acquire_maintenance_lock(archive_directory):
        backup_store.initialize_directory()
        _require_shared_history(database, backup_store)
        with database.translate_errors():
            write_snapshot(database.engine, snapshot_path)
        with open_snapshot(snapshot_path) as connection:
            report = _copy_files(
                connection.engine, Archive(archive_directory), backup_store, verify_checksums=verify_checksums
            )
        copy_bundles(archive_directory, backup_directory)
        extend_journal(backup_directory, list_tombstones(database))
        os.sync()
        snapshot_path.replace(backup_store.database_path)
        with open_snapshot(backup_store.database_path) as connection:
            backup_store.delete_unreferenced_files(iterate_files(connection.engine))
    try:
        with database.begin_transaction() as session:
            insert_event(session, get_utc_now(), EventType.BACKED_UP, actor, f"the database and {report.verification}")
        register_backup_directory(archive_directory, backup_directory)
    except (OSError, StorageError) as error:  # A full or read-only archive is when a backup is needed most.
        logger.warning("The backup is complete, but the archive has no record of it. %s", error)
    return report


def copy_bundles(source_directory: Path, target_directory: Path) -> None:
    source_bundles = source_directory / BUNDLES_DIRECTORY_NAME
    target_bundles = target_directory / BUNDLES_DIRECTORY_NAME
    if source_bundles.exists():
        # copytree does not overwrite symbolic links.
        for link in filter(Path.is_symlink, list(target_bundles.glob("*"))):
            link.unlink()
        shutil.copytree(source_bundles, target_bundles, symlinks=True, dirs_exist_ok=True)


def _copy_files(engine: Engine, archive: Archive, backup_store: BackupStore, *, verify_checksums: bool) -> BackupReport:
    new_file_count = 0

    def copy_file(archived_file: ArchivedFile) -> None:
        nonlocal new_file_count
        if not backup_store.has_file(archived_file, verify_checksum=verify_checksums):
            backup_store.write_file(archived_file, archive.read_file(archived_file))
            new_file_count += 1

    verification = visit_files(engine, copy_file)
    return BackupReport(verification, new_file_count)


def _require_shared_history(database: Database, backup_store: BackupStore) -> None:
    """Refuse to overwrite a backup whose last event is not in the database's history.

    Otherwise, a scheduled backup on a reinstalled machine would replace the backup with an empty database.
    """
    if not backup_store.database_path.exists():
        return
    with open_snapshot(backup_store.database_path) as connection:
        last_event = connection.execute(select(Event.id, Event.timestamp).order_by(Event.id.desc()).limit(1)).first()
    if last_event is None:
        return
    event_id, backup_timestamp = last_event
    with database.open_read_session() as session:
        max_event_id = session.scalar(select(func.max(Event.id))) or 0
        timestamp = session.scalar(select(Event.timestamp).filter_by(id=event_id))  # None if it was erased.
    if max_event_id < event_id or timestamp not in (None, backup_timestamp):
        raise StorageError(
            f"The backup in {backup_store.root} contains changes that this database lacks. "
            "Restore it, or specify another directory."
        )
