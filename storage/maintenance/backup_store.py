"""The layout of a backup directory: one database snapshot, and its files addressed by SHA-256."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from storage.archive import Archive, write_file_atomically
from storage.database.engine import SQLITE_FILE_NAME
from storage.domain.artifacts import ArchivedFile
from storage.errors import StorageError

MARKER_FILE_NAME = "fundusd-backup"


@dataclass(frozen=True)
class BackupStore:
    """Stored files are immutable, so an interrupted backup leaves the previous one intact."""

    root: Path

    @property
    def database_path(self) -> Path:
        return self.root / SQLITE_FILE_NAME

    def initialize_directory(self) -> None:
        marker_path = self.root / MARKER_FILE_NAME
        if not marker_path.exists() and self.root.exists() and any(self.root.iterdir()):
            raise StorageError(f"{self.root} contains files and is not a backup. Specify an empty directory.")
        self.root.mkdir(0o700, exist_ok=True)
        self.root.chmod(0o700)
        marker_path.write_text("Patient data. `fundusd restore` reads this directory.\n")

    def has_file(self, archived_file: ArchivedFile, *, verify_checksum: bool) -> bool:
        """Return True if the backup has a copy of the expected size and, optionally, the expected checksum."""
        try:
            expected_size = len(self.read_file(archived_file)) if verify_checksum else archived_file.size
            return (self.root / _get_backup_copy(archived_file).path).stat().st_size == expected_size
        except FileNotFoundError, StorageError:
            return False

    def read_file(self, archived_file: ArchivedFile) -> bytes:
        return Archive(self.root).read_file(_get_backup_copy(archived_file))

    def write_file(self, archived_file: ArchivedFile, content: bytes) -> None:
        write_file_atomically(self.root / _get_backup_copy(archived_file).path, content)

    def delete_unreferenced_files(self, referenced_files: Iterable[ArchivedFile]) -> None:
        referenced_digests = {archived_file.sha256 for archived_file in referenced_files}
        for path in self.root.glob("files/*/*"):
            if path.name not in referenced_digests:
                path.unlink()


def _get_backup_copy(archived_file: ArchivedFile) -> ArchivedFile:
    return replace(archived_file, path=f"files/{archived_file.sha256[:2]}/{archived_file.sha256}")
