"""Sends the due messages of the outbox, after checking each one's patient with the PACS."""

import io
from contextlib import ExitStack
from dataclasses import replace

import pydicom

from daemon.context import SiteContext
from daemon.delivery.confirmation import StorageChecker
from daemon.delivery.identity_check import verify_patient_identity
from daemon.errors import PacsRequestError, PacsUnavailableError, PatientConflictError, SettingsError
from daemon.pacs import PacsClient, create_pacs_client
from daemon.record_system.errors import ReceiverError, ReceiverUnavailableError, UnansweredMessageError
from daemon.record_system.fhir_client import FhirClient
from daemon.record_system.mllp_client import MllpClient
from daemon.record_system.observations import build_retraction
from daemon.run_state import BatchRunState
from daemon.settings import Settings
from storage.dicom.encapsulated_pdf import extract_pdf
from storage.domain.study_report import Channel, OutboundMessage, ReportStatus
from storage.errors import FileIntegrityError
from storage.repositories.reporting.messages import (
    find_sendable_message,
    list_due_message_ids,
    mark_message_acknowledged,
    postpone_messages,
    set_message_transmitted,
    withhold_message,
)
from storage.repositories.reporting.study_reports import set_report_due_time, withdraw_deleted_case

type ReceiverClient = MllpClient | FhirClient

MAX_CONSECUTIVE_OUTAGES = 2
"""One message may itself cause a timeout, so the next is tried before the receiver is considered down."""
NO_PATIENT_ID_MESSAGE = "A report is not sent to the record system, because its study has no Patient ID."
DELETED_STUDY_MESSAGE = "A report is not sent to the record system, because its study is no longer in the PACS."


def create_receiver_clients(settings: Settings) -> dict[Channel, ReceiverClient]:
    timezone = settings.schedule.effective_timezone
    clients: dict[Channel, ReceiverClient] = {}
    if settings.hl7:
        clients[Channel.HL7] = MllpClient(settings.hl7, timezone)
    if settings.fhir:
        clients[Channel.FHIR] = FhirClient(settings.fhir, timezone)
    return clients


class MessageSender:
    """Used for one run. Failures are recorded in `run_state` and are not raised."""

    def __init__(self, context: SiteContext, run_state: BatchRunState) -> None:
        self._context = context
        self._store = context.store
        self._run_state = run_state
        self._exit_stack = ExitStack()
        self._pacs_clients: dict[str, PacsClient] = {}
        self._outage_by_pacs_name: dict[str, PacsUnavailableError] = {}

    def send_due_messages(self, *, ignores_delays: bool) -> None:
        with self._exit_stack:
            for channel, client in create_receiver_clients(self._context.settings).items():
                with self._store.begin_read() as unit:
                    message_ids = list_due_message_ids(unit, [channel], None if ignores_delays else unit.now)
                self._send_messages(client, message_ids)
        self._pacs_clients.clear()

    def _send_messages(self, client: ReceiverClient, message_ids: list[int]) -> None:
        outage_count = 0
        for index, message_id in enumerate(message_ids):
            if self._run_state.should_stop():
                return
            try:
                self._send_message(client, message_id)
                outage_count = 0
            except (ReceiverUnavailableError, SettingsError) as error:
                outage_count += 1
                if outage_count == MAX_CONSECUTIVE_OUTAGES:
                    self._record_failure(message_ids[index:], error)
                    return
                self._record_failure([message_id], error)
            except (ReceiverError, PatientConflictError, PacsRequestError, PacsUnavailableError) as error:
                self._record_failure([message_id], error)

    def _send_message(self, client: ReceiverClient, message_id: int) -> None:
        with self._store.begin_read() as unit:
            message = find_sendable_message(unit, message_id)
        if message is None:
            return
        if (reason := self._find_withholding_reason(message)) is not None:
            if reason:
                self._run_state.record_error(reason)
            with self._store.begin_write() as unit:
                withhold_message(unit, message_id, reason)
            return
        try:
            pdf = None if message.is_retraction else self._load_pdf(message)
        except FileIntegrityError as error:
            self._record_failure([message_id], error)
            with self._store.begin_write() as unit:
                set_report_due_time(unit, message.case_id, unit.now)  # A new version replaces a damaged one.
            return
        with self._store.begin_write() as unit:
            # The verification may have corrected the patient.
            if find_sendable_message(unit, message_id) is None:
                return
            set_message_transmitted(unit, message_id, is_transmitted=True)
        if message.is_retraction:
            message = replace(message, report=build_retraction(message.report))
        try:
            client.send_report(message, pdf)
        except (ReceiverError, SettingsError) as error:
            if not isinstance(error, UnansweredMessageError):
                with self._store.begin_write() as unit:
                    set_message_transmitted(unit, message_id, is_transmitted=message.is_unanswered)
            raise
        with self._store.begin_write() as unit:
            mark_message_acknowledged(unit, message_id)

    def _find_withholding_reason(self, message: OutboundMessage) -> str | None:
        """Verify the patient. Return None to send, an error message, or an empty string if sending is disabled."""
        if not self._context.settings.send:
            return ""
        if not message.report.content.patient.identifier:
            return NO_PATIENT_ID_MESSAGE
        # A retraction or a withdrawal has no findings, and must reach the record that holds the earlier report.
        if message.is_retraction or message.report.status == ReportStatus.WITHDRAWN:
            return None
        return None if self._verify_source(message) else DELETED_STUDY_MESSAGE

    def _verify_source(self, message: OutboundMessage) -> bool:
        """Compare the patient with the source PACS. If the study is deleted, withdraw its results and return False."""
        settings = self._context.settings
        source = settings.get_pacs(message.source_pacs)
        if not source.search:
            return True
        if source.name in self._outage_by_pacs_name:
            raise self._outage_by_pacs_name[source.name]
        if source.name not in self._pacs_clients:
            self._pacs_clients[source.name] = self._exit_stack.enter_context(create_pacs_client(source, settings))
        pacs_client = self._pacs_clients[source.name]
        checker = StorageChecker(pacs_client, self._context, self._run_state)
        try:
            if checker.is_source_deleted(message.photograph_id, whole_case=True):
                with self._store.begin_write() as unit:
                    withdraw_deleted_case(unit, message.case_id)
                return False
            verify_patient_identity(pacs_client, self._store, message.photograph_id)
        except PacsUnavailableError as error:
            self._outage_by_pacs_name[source.name] = error
            raise
        return True

    def _load_pdf(self, message: OutboundMessage) -> bytes:
        return extract_pdf(pydicom.dcmread(io.BytesIO(self._context.archive.read_file(message.archived_file))))

    def _record_failure(self, message_ids: list[int], error: Exception) -> None:
        self._run_state.record_error(error)
        with self._store.begin_write() as unit:
            postpone_messages(unit, message_ids, str(error))
