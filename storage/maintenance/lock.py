"""The lock that makes backup, pruning and erasure mutually exclusive."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from storage.archive import is_read_only
from storage.database.locks import acquire_file_lock
from storage.errors import StorageError


def acquire_maintenance_lock(archive_directory: Path) -> AbstractContextManager[None]:
    """Prevent files from being deleted while a backup may still need to copy them. A read-only archive needs none."""
    if is_read_only(archive_directory):
        return nullcontext()
    contention_error = StorageError(
        f"A backup, pruning or erasure is running on {archive_directory}. Try again when it has finished."
    )
    return acquire_file_lock(archive_directory / "chores.lock", contention_error)
