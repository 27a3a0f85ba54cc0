"""Configuration of pynetdicom, and workarounds for its socket handling and reactor threads."""

import socket
import threading
from collections.abc import Container
from typing import Any

from pydicom.uid import UID
from pynetdicom import Association, _config, evt

from daemon.pacs.size_limit import discard_oversized_message

IDLE_POLL_INTERVAL_SECONDS = 0.1

_config.LOG_HANDLER_LEVEL = "none"
# Logging a C-FIND match decodes every attribute, so that one malformed attribute would discard the match.
_config.LOG_RESPONSE_IDENTIFIERS = False
_config.LOG_REQUEST_IDENTIFIERS = False
# Stream a file's bytes unchanged, without decoding, inflating and deflating the dataset.
_config.STORE_SEND_CHUNKED_DATASET = True
# Each association deep-copies its presentation contexts, which would construct and validate hundreds of UIDs again.
UID.__deepcopy__ = lambda uid, _memo: uid  # type: ignore[attr-defined]


def _get_socket(event: evt.Event) -> Any:
    return event.assoc.dul.socket.socket  # type: ignore[union-attr]


def _configure_socket(event: evt.Event) -> None:
    # With Nagle's algorithm, each message waits about 40 ms for a delayed ACK.
    _get_socket(event).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # pynetdicom's own timeouts do not interrupt a read or write that stalls within a PDU.
    _get_socket(event).settimeout(event.assoc.network_timeout)


def _enable_quick_ack(event: evt.Event) -> None:
    """Disable delayed ACKs, which stall each response of a DCMTK-based PACS. Linux clears the flag on every send."""
    _get_socket(event).setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


SOCKET_EVENT_HANDLERS: tuple[Any, ...] = (
    (evt.EVT_CONN_OPEN, _configure_socket),
    (evt.EVT_DATA_SENT, _enable_quick_ack),
    (evt.EVT_PDU_RECV, discard_oversized_message),
)


def assume_scp_role(association: Association, sop_classes: Container[str]) -> None:
    """Accept C-STORE sub-operations for `sop_classes` even if the A-ASSOCIATE-AC did not confirm the SCP role.

    Some PACS omit SCP/SCU Role Selection from their response, and then perform C-GET normally.
    """
    for context in association.accepted_contexts:
        if context.abstract_syntax in sop_classes:
            context._as_scp = True


def patch_reactor_polling(association: Association, request_active: threading.Event) -> None:
    """Make the association and DUL reactor threads sleep while `request_active` is clear.

    Unpatched, each polls 1,000 times a second. Under load the association reactor can also dequeue and discard a
    response during a request, so that a C-FIND silently loses a match. That reactor is the only non-blocking reader,
    and has nothing to read on an association that fundusd requested, so non-blocking reads return nothing.

    This replaces private members of pynetdicom 3.0, which is why the dependency is pinned below 3.1.
    """
    dimse_provider: Any = association.dimse
    dul_provider: Any = association.dul
    get_message = dimse_provider.get_msg
    is_transport_event = dul_provider._is_transport_event

    def get_message_if_blocking(block: bool = False) -> Any:
        if block:
            return get_message(True)
        request_active.wait(IDLE_POLL_INTERVAL_SECONDS)
        return None, None

    def poll_transport() -> bool:
        if is_transport_event():
            return True
        request_active.wait(IDLE_POLL_INTERVAL_SECONDS)
        return False

    dimse_provider.get_msg = get_message_if_blocking
    dul_provider._is_transport_event = poll_transport
