"""Prevents the batch and the arrival worker from processing the same photograph concurrently."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from daemon.context import SiteContext
from storage.domain.work_items import PendingPhotograph
from storage.repositories.unit_of_work import UnitOfWork

# The daemon lock excludes other processes. A process may open several sites, so the key includes the archive.
_reserved_keys: set[tuple[str, int]] = set()
_lock = threading.Lock()


@contextmanager
def reserve_photographs(
    context: SiteContext, list_photographs: Callable[[UnitOfWork], list[PendingPhotograph]], limit: int | None = None
) -> Iterator[list[PendingPhotograph]]:
    """Yield up to `limit` of the listed photographs that no other thread has reserved, and release them afterwards.

    The query runs under the lock, so its result cannot contain a photograph that another thread has since finished.
    """
    site_key = str(context.settings.archive.path)
    with _lock, context.store.begin_read() as unit:
        photographs = [
            photograph for photograph in list_photographs(unit) if (site_key, photograph.id) not in _reserved_keys
        ][:limit]
        keys = {(site_key, photograph.id) for photograph in photographs}
        _reserved_keys.update(keys)
    try:
        yield photographs
    finally:
        with _lock:
            _reserved_keys.difference_update(keys)
