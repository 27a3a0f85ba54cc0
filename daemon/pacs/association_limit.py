"""Keeps callers that leave their associations open from using up the listener's limit."""

import logging
import threading
import time
from typing import Any
from weakref import WeakKeyDictionary

from pynetdicom import Association, evt

MIN_IDLE_SECONDS = 1.0
"""A shorter pause is taken to be the gap between two requests."""
ABORT_TIMEOUT_SECONDS = 5

logger = logging.getLogger(__name__)


class IdleAssociationEvictor:
    """Aborts the longest-idle association when a configured caller would otherwise be rejected.

    An association is idle from its last response until it receives more data, so no unacknowledged instance is lost.
    """

    def __init__(self) -> None:
        self._idle_start_times: WeakKeyDictionary[Association, float] = WeakKeyDictionary()
        self._lock = threading.Lock()

    @property
    def event_handlers(self) -> list[Any]:
        return [
            (evt.EVT_ESTABLISHED, self._mark_idle),
            (evt.EVT_DIMSE_SENT, self._mark_idle),
            (evt.EVT_DATA_RECV, self._mark_busy),
            (evt.EVT_REQUESTED, self._evict_if_full),
        ]

    def _mark_idle(self, event: evt.Event) -> None:
        with self._lock:
            self._idle_start_times[event.assoc] = time.monotonic()

    def _mark_busy(self, event: evt.Event) -> None:
        with self._lock:
            self._idle_start_times.pop(event.assoc, None)

    def _evict_if_full(self, event: evt.Event) -> None:
        local_ae = event.assoc.ae
        request: Any = event.assoc.requestor.primitive
        is_authorised = request.calling_ae_title.strip() in local_ae.require_calling_aet
        # The count includes the association that is being requested.
        if not is_authorised or len(local_ae.active_associations) <= local_ae.maximum_associations:
            return
        with self._lock:
            candidates = {
                association: start_time
                for association, start_time in self._idle_start_times.items()
                if association.is_established and time.monotonic() - start_time >= MIN_IDLE_SECONDS
            }
            if not candidates:
                return
            association = min(candidates, key=candidates.__getitem__)
            del self._idle_start_times[association]
        logger.info("Aborting an idle association of AE title %s.", association.requestor.ae_title.strip())
        association.abort()
        association.join(ABORT_TIMEOUT_SECONDS)
