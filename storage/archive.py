"""The file archive. Paths are built from database IDs, never from DICOM attributes."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from storage.domain.artifacts import ArchivedFile
from storage.errors import FileIntegrityError, StorageError

PHOTOGRAPHS_DIRECTORY_NAME = "photographs"
PHOTOGRAPHS_PER_DIRECTORY = 1000


@dataclass(frozen=True)
class Archive:
    root: Path

    def get_photograph_directory(self, photograph_id: int) -> Path:
        shard_index = photograph_id // PHOTOGRAPHS_PER_DIRECTORY
        return self.root / PHOTOGRAPHS_DIRECTORY_NAME / f"{shard_index:05d}" / str(photograph_id)

    def get_path(self, archived_file: ArchivedFile) -> Path:
        return self.root / archived_file.path

    def write_file(self, photograph_id: int, name: str, content: bytes) -> ArchivedFile:
        """Write a file in the photograph's directory. On return it is durable, so the database may reference it."""
        path = self.get_photograph_directory(photograph_id) / name
        try:
            write_file_atomically(path, content)
        except OSError as error:
            raise StorageError(f"The archive in {self.root} cannot be written: {error.strerror}.") from error
        return ArchivedFile(str(path.relative_to(self.root)), hashlib.sha256(content).hexdigest(), len(content))

    def read_file(self, archived_file: ArchivedFile) -> bytes:
        """Read a file and verify its checksum.

        Raises:
            FileIntegrityError: The file is missing, or its SHA-256 differs from `archived_file.sha256`.
        """
        try:
            content = self.get_path(archived_file).read_bytes()
        except FileNotFoundError as error:
            raise FileIntegrityError(f"Archive file {archived_file.path} is missing.") from error
        except OSError as error:
            raise StorageError(f"Archive file {archived_file.path} cannot be read: {error.strerror}.") from error
        if hashlib.sha256(content).hexdigest() != archived_file.sha256:
            raise FileIntegrityError(
                f"Archive file {archived_file.path} is damaged: its SHA-256 differs from the one in the database."
            )
        return content


def is_read_only(directory: Path) -> bool:
    return not os.access(directory, os.W_OK)


def write_file_atomically(path: Path, content: bytes) -> None:
    """Write `path` atomically and durably with mode 0600, creating missing parent directories with mode 0700."""
    temporary_path = path.with_suffix(".partial")
    missing_directories = [directory for directory in path.parents if not directory.exists()]
    try:
        for directory in reversed(missing_directories):
            directory.mkdir(0o700, exist_ok=True)
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()
        raise
    for created_path in (path, *missing_directories):
        _sync_directory(created_path.parent)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
