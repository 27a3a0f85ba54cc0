"""A DIMSE association that opens on demand and translates failures into PACS errors."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pydicom import Dataset
from pynetdicom import AE, Association, build_context, build_role, evt

from daemon.errors import PacsTransientError, PacsUnavailableError, PacsUnreachableError
from daemon.network.tls import create_client_context, diagnose_handshake_failure
from daemon.pacs.pynetdicom_patches import SOCKET_EVENT_HANDLERS, assume_scp_role, patch_reactor_polling
from daemon.settings.pacs import PacsSettings

MAX_PDU_BYTES = 1 << 20
MAX_CONNECTION_TIMEOUT_SECONDS = 10
RESULT_REJECTED_TRANSIENT = 2
"""The Result field of an A-ASSOCIATE-RJ PDU."""


class LazyAssociation:
    """Opens on first use, and again after a release or an abort. Not thread-safe."""

    def __init__(
        self,
        pacs_settings: PacsSettings,
        local_ae_title: str,
        presentation_contexts: Iterable[tuple[str, str]],
        event_handlers: Iterable[Any],
        scp_sop_classes: Iterable[str] = (),
    ) -> None:
        """Prepare the association request.

        Args:
            presentation_contexts: Pairs of a SOP class and one transfer syntax. A PACS that is offered several
                syntaxes in one context decompresses its instances.
            scp_sop_classes: The SOP classes for which the SCP role is proposed, to receive them by C-GET.
        """
        self._pacs_settings = pacs_settings
        self._local_ae_title = local_ae_title
        self._event_handlers = list(event_handlers)
        self._contexts = [build_context(sop_class, syntax) for sop_class, syntax in presentation_contexts]
        self._roles: list[Any] = [build_role(sop_class, scp_role=True) for sop_class in scp_sop_classes]
        self._association: Association | None = None
        self._request_active = threading.Event()
        self._has_received_response = False

    def open(self) -> Association:
        if self._association is None or not self._association.is_established:
            self._association = self._request_association()
        return self._association

    @contextmanager
    def use_association(self) -> Iterator[Association]:
        """Yield the established association for one request."""
        association = self.open()
        self._request_active.set()
        try:
            yield association
        except RuntimeError as error:
            # pynetdicom raises RuntimeError for a request on an association that has just ended.
            if association.is_established:
                raise
            raise self._abort_association() from error
        finally:
            self._request_active.clear()

    def close(self) -> None:
        if self._association and self._association.is_established:
            self._request_active.set()
            self._association.release()

    def get_accepted_syntaxes(self, sop_class: str) -> set[str]:
        """Return the transfer syntaxes that the PACS accepted for `sop_class`, associating if necessary."""
        contexts = self.open().accepted_contexts
        return {context.transfer_syntax[0] for context in contexts if context.abstract_syntax == sop_class}

    def read_status(self, response: Dataset) -> int:
        """Return the Status of a DIMSE response.

        Raises:
            PacsTransientError: There is no Status, which is how pynetdicom reports a timeout or an abort.
        """
        if "Status" not in response:
            raise self._abort_association()
        self._has_received_response = True
        return int(response.Status)

    def _abort_association(self) -> PacsTransientError:
        """Discard the association, and return the error to raise."""
        if self._association and self._association.is_established:
            self._association.abort()
        self._association = None
        message = f"{self._pacs_settings} timed out or aborted the association."
        # Orthanc accepts an association from an unregistered AE title, and aborts it at the first C-FIND.
        if not self._has_received_response:
            message += f" Check that it has AE title {self._local_ae_title} registered."
        return PacsTransientError(message)

    def _request_association(self) -> Association:
        pacs = self._pacs_settings
        local_ae = AE(self._local_ae_title)
        local_ae.acse_timeout = local_ae.dimse_timeout = local_ae.network_timeout = pacs.timeout_seconds
        local_ae.connection_timeout = min(pacs.timeout_seconds, MAX_CONNECTION_TIMEOUT_SECONDS)
        connection_events: list[evt.Event] = []
        tls_context = create_client_context(pacs.ca, pacs.certificate, pacs.key) if pacs.tls else None
        port = pacs.port or 0
        options: dict[str, Any] = {
            "evt_handlers": [
                *SOCKET_EVENT_HANDLERS,
                (evt.EVT_CONN_OPEN, connection_events.append),
                *self._event_handlers,
            ],
            "tls_args": (tls_context, pacs.host) if tls_context else None,
        }
        try:
            association = local_ae.associate(
                pacs.host, port, self._contexts, str(pacs.ae_title), MAX_PDU_BYTES, self._roles, **options
            )
        except OSError as error:
            raise PacsUnreachableError(f"{pacs} cannot be reached: {error.strerror}. Check its host.") from error
        if association.is_established:
            patch_reactor_polling(association, self._request_active)
            assume_scp_role(association, {role.sop_class_uid for role in self._roles})
            return association
        if connection_events:
            raise self._create_negotiation_error(association)
        if tls_context and (diagnosis := diagnose_handshake_failure(tls_context, pacs.host, port)):
            raise PacsUnavailableError(f"{pacs} {diagnosis}")
        raise PacsUnreachableError(f"{pacs} cannot be reached. Check that it is running, and its host and port.")

    def _create_negotiation_error(self, association: Association) -> PacsUnavailableError:
        pacs = self._pacs_settings
        response: Any = association.acceptor.primitive
        if association.is_rejected and response.result == RESULT_REJECTED_TRANSIENT:
            return PacsUnreachableError(
                f"{pacs} rejected the association temporarily: {response.reason_str}. "
                "If it allows only one association per AE title, set associations = 1."
            )
        if association.is_rejected:
            return PacsUnavailableError(
                f"{pacs} rejected AE title {self._local_ae_title}: {response.reason_str}. "
                f"Check ae_title, and ask its administrator to register {self._local_ae_title}."
            )
        if association.rejected_contexts:
            return PacsUnavailableError(
                f"{pacs} rejected every presentation context. Ask its administrator to allow the required SOP classes."
            )
        return PacsUnreachableError(f"{pacs} did not answer as a DICOM archive. Check its port and tls settings.")
