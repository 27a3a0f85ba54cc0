"""Exceptions raised by the storage package."""


class StorageError(Exception):
    """The database or the archive cannot be used. The message is safe to log and to show to an operator."""


class FileIntegrityError(StorageError):
    """An archived file is missing, or its checksum differs from the recorded one."""


class DatabaseLockedError(StorageError):
    """Another process holds the daemon lock."""


class PhotographNotFoundError(StorageError):
    """The photograph was erased after its ID was read."""


class InvalidTransitionError(StorageError):
    """A state machine in `storage.domain.states` does not allow the requested transition."""
