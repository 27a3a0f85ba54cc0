"""The Storage SCP, which receives C-MOVE sub-operations, storage commitment reports and photographs from cameras."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple

from pynetdicom import AE, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, Verification  # type: ignore[attr-defined]

from daemon.errors import PacsUnavailableError, UnreadableError
from daemon.ingest.header import get_text
from daemon.ingest.validation import PHOTOGRAPH_SOP_CLASSES
from daemon.network.tls import create_server_context
from daemon.pacs.association import MAX_PDU_BYTES
from daemon.pacs.association_limit import IdleAssociationEvictor
from daemon.pacs.presentation_contexts import PHOTOGRAPH_SYNTAXES, RETRIEVED_DOCUMENT_CONTEXTS, UNCOMPRESSED_SYNTAXES
from daemon.pacs.pynetdicom_patches import SOCKET_EVENT_HANDLERS
from daemon.pacs.size_limit import read_stored_file
from daemon.pacs.store_status import STATUS_RESOURCE_LIMITATION
from daemon.settings import Settings
from daemon.settings.base import is_loopback
from storage.errors import StorageError

STATUS_SUCCESS = 0x0000
STATUS_NOT_AUTHORIZED = 0x0124
STATUS_OUT_OF_RESOURCES = 0xA700
STATUS_CANNOT_UNDERSTAND = 0xC000

REMEDY_BY_REJECTION = {
    (1, 3): "Add it to listener.cameras, or set calls_as in its [[pacs]] section.",
    (1, 7): "It must call the AE title in ae_title.",
    (3, 2): "Raise listener.associations.",
}
"""By the Source and Reason fields of an A-ASSOCIATE-RJ PDU."""

logger = logging.getLogger(__name__)


class ListenerBindError(PacsUnavailableError):
    """The address in [listener] cannot be bound."""


class CommitmentReport(NamedTuple):
    calling_ae_title: str
    committed_uids: set[str]
    failed_uids: set[str]


type LateReportHandler = Callable[[CommitmentReport], None]


class _Subscription(NamedTuple):
    calling_ae_title: str
    uid: str
    response_queue: SimpleQueue[Any]


class ResponseDispatcher:
    """Routes received instances and storage commitment reports to the threads that requested them."""

    def __init__(self) -> None:
        self._subscriptions: list[_Subscription] = []
        self._late_report_handlers: list[LateReportHandler] = []

    @contextmanager
    def subscribe_to_late_reports(self, handler: LateReportHandler) -> Iterator[None]:
        """Pass `handler` the reports for which no request is waiting. It must return only once one is durable."""
        self._late_report_handlers.append(handler)
        try:
            yield
        finally:
            self._late_report_handlers.remove(handler)

    @contextmanager
    def subscribe_to_uid(self, calling_ae_title: str, uid: str) -> Iterator[SimpleQueue[Any]]:
        """Yield a queue of what `calling_ae_title` sends for `uid`.

        For a SOP Instance UID, the items are DICOM files as bytes, or UnreadableError for one that is too large.
        For a Transaction UID, they are sets of committed SOP Instance UIDs.
        """
        subscription = _Subscription(calling_ae_title, uid, SimpleQueue())
        self._subscriptions.append(subscription)
        try:
            yield subscription.response_queue
        finally:
            self._subscriptions.remove(subscription)

    def handle_store(self, calling_ae_title: str, event: evt.Event) -> int:
        """Return the C-STORE status, which is Not Authorized for an instance that was not requested."""
        uid = str(event.request.AffectedSOPInstanceUID)  # type: ignore[union-attr]
        try:
            response: bytes | UnreadableError = read_stored_file(event)
        except UnreadableError as error:
            response = error
        was_requested = self._publish_response(calling_ae_title, uid, response)
        return STATUS_SUCCESS if was_requested else STATUS_NOT_AUTHORIZED

    def handle_commitment_report(self, calling_ae_title: str, event: evt.Event) -> tuple[int, None]:
        """Return the N-EVENT-REPORT status. It is a failure if nothing records the report, so the PACS may retry."""
        information = event.event_information
        committed_uids, failed_uids = (
            {get_text(reference, "ReferencedSOPInstanceUID") for reference in information.get(keyword) or ()}
            for keyword in ("ReferencedSOPSequence", "FailedSOPSequence")
        )
        if self._publish_response(calling_ae_title, get_text(information, "TransactionUID"), committed_uids):
            return STATUS_SUCCESS, None
        for handler in self._late_report_handlers[-1:]:
            try:
                handler(CommitmentReport(calling_ae_title, committed_uids, failed_uids))
            except StorageError as error:
                logger.error("Refused a storage commitment report from AE title %s: %s", calling_ae_title, error)
            else:
                return STATUS_SUCCESS, None
        return STATUS_RESOURCE_LIMITATION, None

    def _publish_response(self, calling_ae_title: str, uid: str, response: object) -> bool:
        """Return whether there was a subscriber."""
        queues = [
            subscription.response_queue
            for subscription in list(self._subscriptions)
            if (subscription.calling_ae_title, subscription.uid) == (calling_ae_title, uid)
        ]
        for response_queue in queues:
            response_queue.put(response)
        return bool(queues)


class StorageScp:
    """Listens from construction until `close`. Obtain one from `run_storage_scp`."""

    def __init__(self, settings: Settings, dispatcher: ResponseDispatcher) -> None:
        self.push_handler: Callable[[bytes], None] | None = None
        """Stores a camera's DICOM file. It must return only once that is durable: the camera may then delete it."""
        self._listener_settings = listener = settings.listener
        self._dispatcher = dispatcher
        calling_pacs = [pacs for pacs in settings.pacs if pacs.needs_listener]
        self._commitment_ae_titles = {pacs.calling_ae_title for pacs in calling_pacs if pacs.confirm == "commitment"}
        self._local_ae = local_ae = AE(settings.ae_title)
        local_ae.require_called_aet = True
        local_ae.require_calling_aet = [*(pacs.calling_ae_title for pacs in calling_pacs), *listener.cameras]
        local_ae.maximum_associations = listener.max_associations
        local_ae.maximum_pdu_size = MAX_PDU_BYTES
        local_ae.add_supported_context(Verification)
        local_ae.add_supported_context(
            StorageCommitmentPushModel, list(UNCOMPRESSED_SYNTAXES), scu_role=True, scp_role=True
        )
        for sop_class in PHOTOGRAPH_SOP_CLASSES:
            local_ae.add_supported_context(sop_class, list(PHOTOGRAPH_SYNTAXES))
        for sop_class in dict(RETRIEVED_DOCUMENT_CONTEXTS):
            syntaxes = [syntax for document_class, syntax in RETRIEVED_DOCUMENT_CONTEXTS if document_class == sop_class]
            local_ae.add_supported_context(sop_class, syntaxes)
        has_only_local_peers = not listener.cameras and all(is_loopback(pacs.host) for pacs in calling_pacs)
        self._start_server(listener.host or ("127.0.0.1" if has_only_local_peers else "0.0.0.0"))

    def close(self) -> None:
        self._local_ae.shutdown()

    def _start_server(self, host: str) -> None:
        handlers: list[Any] = [
            *SOCKET_EVENT_HANDLERS,
            *IdleAssociationEvictor().event_handlers,
            (evt.EVT_REQUESTED, _prefer_requestor_syntaxes),
            (evt.EVT_REQUESTED, self._restrict_commitment_context),
            (evt.EVT_REJECTED, _log_rejection),
            (evt.EVT_C_STORE, self._handle_store),
            (evt.EVT_N_EVENT_REPORT, self._handle_commitment_report),
        ]
        listener = self._listener_settings
        tls_context = create_server_context(listener.ca, listener.certificate, listener.key) if listener.tls else None
        port = listener.port
        try:
            self._local_ae.start_server((host, port), block=False, ssl_context=tls_context, evt_handlers=handlers)
        except OSError as error:
            raise ListenerBindError(f"Cannot listen on {host}:{port}: {error.strerror}. Check [listener].") from error

    def _restrict_commitment_context(self, event: evt.Event) -> None:
        """Reject storage commitment in negotiation with a camera: fundusd is only its SCU, and prunes its sources."""
        request: Any = event.assoc.requestor.primitive
        if request.calling_ae_title.strip() not in self._commitment_ae_titles:
            acceptor = event.assoc.acceptor
            acceptor.supported_contexts = [
                context
                for context in acceptor.supported_contexts
                if context.abstract_syntax != StorageCommitmentPushModel
            ]

    def _handle_commitment_report(self, event: evt.Event) -> tuple[int, None]:
        return self._dispatcher.handle_commitment_report(_get_calling_ae_title(event), event)

    def _handle_store(self, event: evt.Event) -> int:
        calling_ae_title = _get_calling_ae_title(event)
        status = self._dispatcher.handle_store(calling_ae_title, event)
        if status == STATUS_SUCCESS or calling_ae_title not in self._listener_settings.cameras:
            return status
        if self.push_handler is None:
            return STATUS_OUT_OF_RESOURCES
        try:
            self.push_handler(read_stored_file(event))
        except (UnreadableError, StorageError) as error:
            logger.error("Refused a C-STORE from AE title %s: %s", calling_ae_title, error)
            return STATUS_OUT_OF_RESOURCES if isinstance(error, StorageError) else STATUS_CANNOT_UNDERSTAND
        return STATUS_SUCCESS


def _get_calling_ae_title(event: evt.Event) -> str:
    return event.assoc.requestor.ae_title.strip()


def _log_rejection(event: evt.Event) -> None:
    response: Any = event.assoc.acceptor.primitive
    logger.warning(
        "Rejected an association from AE title %r at %s: %s. %s",
        _get_calling_ae_title(event),
        event.assoc.requestor.address,
        response.reason_str,
        REMEDY_BY_REJECTION.get((response.result_source, response.diagnostic), ""),
    )


def _prefer_requestor_syntaxes(event: evt.Event) -> None:
    """Negotiate transfer syntaxes in the requestor's order.

    A requestor proposes its stored syntax first. The acceptor's order could make it apply lossy compression.
    """
    request: Any = event.assoc.requestor.primitive
    for supported_context in event.assoc.acceptor.supported_contexts:
        proposed_syntaxes = [
            syntax
            for proposed_context in request.presentation_context_definition_list
            if proposed_context.abstract_syntax == supported_context.abstract_syntax
            for syntax in proposed_context.transfer_syntax
            if syntax in supported_context.transfer_syntax
        ]
        supported_context.transfer_syntax = list(
            dict.fromkeys([*proposed_syntaxes, *supported_context.transfer_syntax])
        )


SCP_DISPATCHER = ResponseDispatcher()
_scp_by_port: dict[int, StorageScp] = {}
_reference_counts = Counter[int]()
_registry_lock = threading.Lock()


@contextmanager
def run_storage_scp(settings: Settings) -> Iterator[StorageScp]:
    """Yield the process's Storage SCP. It is reference-counted: the batch, review site and service share one port.

    Raises:
        ListenerBindError: The port cannot be bound.
    """
    port = settings.listener.port
    with _registry_lock:
        if not _reference_counts[port]:
            _scp_by_port[port] = StorageScp(settings, SCP_DISPATCHER)
        _reference_counts[port] += 1
    try:
        yield _scp_by_port[port]
    finally:
        with _registry_lock:
            _reference_counts[port] -= 1
            if not _reference_counts[port]:
                _scp_by_port.pop(port).close()
