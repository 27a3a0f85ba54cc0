"""A per-user disk cache of compiled models. It is only an optimisation: any failure is a cache miss."""

import hashlib
import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

MAX_CACHE_BYTES = 512 * 2**20
"""A model takes about 10 MB. The least recently used files are deleted first."""
CHECKSUM_BYTE_COUNT = 32

log = logging.getLogger(__name__)


def read_cached_model(key: str) -> bytes | None:
    """Return the content stored under `key`, or None if it is absent or fails its checksum."""
    try:
        path = _open_cache_directory() / key
        stored = path.read_bytes()
    except OSError, RuntimeError:  # RuntimeError: the user has no home directory.
        return None
    content = stored[CHECKSUM_BYTE_COUNT:]
    if stored[:CHECKSUM_BYTE_COUNT] != _compute_checksum(key, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def write_cached_model(key: str, content: bytes) -> None:
    """Store `content` atomically, so that concurrent workers never read a partial file."""
    try:
        directory = _open_cache_directory()
        with tempfile.NamedTemporaryFile(dir=directory, delete_on_close=False) as file:
            file.writelines((_compute_checksum(key, content), content))
            file.close()
            os.replace(file.name, directory / key)
        _evict_old_files(directory)
    except (OSError, RuntimeError) as error:
        log.debug("The compiled model is not cached: %s", error)


def _compute_checksum(key: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(content)
    return checksum.digest()


def _open_cache_directory() -> Path:
    """Create the directory if necessary, and raise PermissionError if another user could replace a model in it."""
    directory = user_cache_path("fundusd") / "models"
    directory.mkdir(0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{directory} is writable by another user")
    return directory


def _evict_old_files(directory: Path) -> None:
    status_by_path = {path: path.stat() for path in directory.iterdir()}
    total_bytes = 0
    for path, status in sorted(status_by_path.items(), key=lambda item: item[1].st_mtime_ns, reverse=True):
        total_bytes += status.st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
