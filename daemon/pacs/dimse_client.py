"""The DIMSE client: C-FIND, C-GET, C-MOVE, C-STORE and storage commitment."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from queue import Empty

from pydicom import Dataset, uid
from pynetdicom import evt
from pynetdicom.sop_class import (  # type: ignore[attr-defined]  # The classes are created at import time.
    StorageCommitmentPushModel,
    StorageCommitmentPushModelInstance,
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
    Verification,
)
from pynetdicom.status import STATUS_PENDING, STATUS_SUCCESS, code_to_category

from daemon.errors import CommitmentPendingError, PacsRequestError, PacsUnavailableError, UnreadableError
from daemon.ingest.validation import PHOTOGRAPH_SOP_CLASSES
from daemon.pacs.association import LazyAssociation
from daemon.pacs.client import (
    MAX_MATCHES_PER_QUERY,
    PacsClient,
    QueryLevel,
    TruncatedResponseError,
)
from daemon.pacs.presentation_contexts import (
    PHOTOGRAPH_SYNTAXES,
    RESULT_CONTEXTS,
    RETRIEVED_DOCUMENT_CONTEXTS,
    UNCOMPRESSED_SYNTAXES,
)
from daemon.pacs.storage_scp import SCP_DISPATCHER, ResponseDispatcher, run_storage_scp
from daemon.pacs.store_status import STATUS_SOP_CLASS_NOT_SUPPORTED, create_store_error, is_stored_status
from daemon.pacs.transcoding import (
    DicomPayload,
    decompress_dataset,
    get_presentation_context,
    list_transfer_syntaxes,
    transcode_payload,
)
from daemon.settings import Settings
from daemon.settings.pacs import PacsSettings
from storage.dicom.common import UTF8_CHARACTER_SET, create_dataset
from storage.domain.dicom_entities import InstanceReference

SERVICE_NAMES: dict[uid.UID, str] = {
    StudyRootQueryRetrieveInformationModelFind: "C-FIND",
    StudyRootQueryRetrieveInformationModelGet: "C-GET",
    StudyRootQueryRetrieveInformationModelMove: "C-MOVE",
    StorageCommitmentPushModel: "storage commitment",
}
STATUSES_TRUNCATED = (0xFE00, 0xA700)
"""Cancel and Out of Resources, with which a PACS ends a C-FIND at its match limit."""
STATUSES_UNABLE_TO_PROCESS = range(0xC000, 0xD000)
"""Any failure of a C-FIND. dcm4chee also sends one, with no matches, if there are more matches than its limit."""
UNIQUE_KEYWORD_BY_LEVEL = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
STATUS_MOVE_DESTINATION_UNKNOWN = 0xA801
ACTION_REQUEST_COMMITMENT = 1


class DimseClient(PacsClient):
    """Has a query/retrieve association and a storage association, of which at most one is open."""

    def __init__(self, pacs_settings: PacsSettings, settings: Settings) -> None:
        super().__init__(pacs_settings)
        self._settings = settings
        self._uses_c_get = pacs_settings.retrieve == "get"
        self._retrieve_model = (
            StudyRootQueryRetrieveInformationModelGet
            if self._uses_c_get
            else StudyRootQueryRetrieveInformationModelMove
        )
        self._scp_stack: ExitStack | None = None
        self._report_timeout_seconds = pacs_settings.timeout_seconds
        self._c_get_dispatcher = ResponseDispatcher()
        self._query_association = self._create_query_association()
        self._storage_association = self._create_storage_association()

    def find_stored_instance_uids(self, instances: Sequence[InstanceReference]) -> set[str]:
        if self.pacs_settings.confirm != "commitment":
            return super().find_stored_instance_uids(instances)
        return self._call_with_retry(lambda: self._request_commitment(instances))

    def check_connection(self, *, is_destination: bool) -> list[str]:
        if self.pacs_settings.search or (is_destination and self.pacs_settings.confirm == "find"):
            self.find_matches("STUDY", StudyInstanceUID=uid.generate_uid(None))
        if self.pacs_settings.search:
            self._open_service(self._retrieve_model)
        if not is_destination:
            return []
        self._query_association.close()
        if self.pacs_settings.confirm == "commitment":
            self._open_service(StorageCommitmentPushModel)
        refused_classes = [
            sop_class
            for sop_class in dict(RESULT_CONTEXTS)
            if not self._storage_association.get_accepted_syntaxes(sop_class)
        ]
        if {uid.SegmentationStorage, uid.SecondaryCaptureImageStorage} <= set(refused_classes):
            raise PacsRequestError(
                f"{self.pacs_settings} accepts neither SEG nor Secondary Capture. Ask its administrator to allow one."
            )
        return [f"It does not accept {sop_class.name}." for sop_class in refused_classes]

    def close(self) -> None:
        self._query_association.close()
        self._storage_association.close()
        if self._scp_stack:
            self._scp_stack.close()
            self._scp_stack = None

    def _create_query_association(self) -> LazyAssociation:
        received_classes: Sequence[uid.UID] = PHOTOGRAPH_SOP_CLASSES if self._uses_c_get else ()
        contexts = [
            *product((StudyRootQueryRetrieveInformationModelFind, self._retrieve_model), UNCOMPRESSED_SYNTAXES),
            *product(received_classes, PHOTOGRAPH_SYNTAXES),
        ]
        if self._uses_c_get:
            contexts += RETRIEVED_DOCUMENT_CONTEXTS
            received_classes = (*received_classes, *dict(RETRIEVED_DOCUMENT_CONTEXTS))
        handler = partial(self._c_get_dispatcher.handle_store, self.pacs_settings.calling_ae_title)
        return LazyAssociation(
            self.pacs_settings, self._settings.ae_title, contexts, [(evt.EVT_C_STORE, handler)], received_classes
        )

    def _create_storage_association(self) -> LazyAssociation:
        # Verification keeps the association established if every storage class is refused, so that each refused
        # class is reported separately.
        services = [Verification]
        if self.pacs_settings.confirm == "commitment":
            services.append(StorageCommitmentPushModel)
        contexts = [*RESULT_CONTEXTS, *product(services, UNCOMPRESSED_SYNTAXES)]
        handler = partial(SCP_DISPATCHER.handle_commitment_report, self.pacs_settings.calling_ae_title)
        return LazyAssociation(
            self.pacs_settings, self._settings.ae_title, contexts, [(evt.EVT_N_EVENT_REPORT, handler)]
        )

    def _send_query(self, level: QueryLevel, keys: dict[str, str]) -> list[Dataset]:
        status, identifiers = self._send_c_find(level, keys)
        # pynetdicom yields None for an identifier that it cannot decode.
        matches = [identifier for identifier in identifiers if identifier is not None]
        if status in STATUSES_TRUNCATED or (status in STATUSES_UNABLE_TO_PROCESS and self._accepts_keys(level, keys)):
            raise TruncatedResponseError(self.pacs_settings, matches)
        if code_to_category(status) != STATUS_SUCCESS:
            raise PacsRequestError(
                f"{self.pacs_settings} refused a search (C-FIND status 0x{status:04X}). "
                f"Check that AE title {self._settings.ae_title} may query it, and its log for the cause."
            )
        if len(matches) < len(identifiers):
            raise PacsRequestError(f"{self.pacs_settings} sent a malformed C-FIND match. Tell its administrator.")
        return matches

    def _accepts_keys(self, level: QueryLevel, keys: dict[str, str]) -> bool:
        """Return whether a refused query succeeds when narrowed to match nothing, so that its size was the cause."""
        unique_keyword = UNIQUE_KEYWORD_BY_LEVEL[level]
        if keys.get(unique_keyword):
            return False
        status, _ = self._send_c_find(level, keys | {unique_keyword: uid.generate_uid(None)})
        return code_to_category(status) == STATUS_SUCCESS

    def _send_c_find(self, level: QueryLevel, keys: dict[str, str]) -> tuple[int, list[Dataset | None]]:
        """Return the status of the final response, and the identifiers of the pending ones."""
        request = create_dataset(QueryRetrieveLevel=level, **keys)
        if not all(value.isascii() for value in keys.values()):
            request.SpecificCharacterSet = UTF8_CHARACTER_SET
        with self._open_service(StudyRootQueryRetrieveInformationModelFind).use_association() as association:
            responses = []
            for response in association.send_c_find(request, StudyRootQueryRetrieveInformationModelFind):
                responses.append(response)
                if len(responses) == MAX_MATCHES_PER_QUERY and association.is_established:
                    association.send_c_cancel(1, query_model=StudyRootQueryRetrieveInformationModelFind)
                # A PACS may ignore C-CANCEL. Only the latest of its further responses is kept.
                del responses[MAX_MATCHES_PER_QUERY:-1]
        status = self._query_association.read_status(responses[-1][0])
        identifiers = [
            identifier for response, identifier in responses if code_to_category(response.Status) == STATUS_PENDING
        ]
        return status, identifiers

    def _send_retrieve_request(self, instance: InstanceReference) -> bytes:
        dispatcher = self._c_get_dispatcher if self._uses_c_get else self._start_storage_scp()
        with dispatcher.subscribe_to_uid(self.pacs_settings.calling_ae_title, instance.uid) as response_queue:
            status = self._send_get_or_move(instance)
            received_files = {response_queue.get() for _ in range(response_queue.qsize())}
        if size_error := next((file for file in received_files if isinstance(file, UnreadableError)), None):
            raise size_error
        if len(received_files) > 1:
            raise UnreadableError(f"{self.pacs_settings} stores different instances under one SOPInstanceUID.")
        # A Success status does not prove that the instance was sent.
        if not received_files:
            raise self._create_retrieve_error(status)
        return bytes(received_files.pop())

    def _send_get_or_move(self, instance: InstanceReference) -> int:
        """Return the status of the final response."""
        request = create_dataset(
            QueryRetrieveLevel="IMAGE",
            StudyInstanceUID=instance.study_uid,
            SeriesInstanceUID=instance.series_uid,
            SOPInstanceUID=instance.uid,
        )
        with self._open_service(self._retrieve_model).use_association() as association:
            if self._uses_c_get:
                responses = list(association.send_c_get(request, self._retrieve_model))
            else:
                responses = list(association.send_c_move(request, self._settings.ae_title, self._retrieve_model))
        return self._query_association.read_status(responses[-1][0])

    def _create_retrieve_error(self, status: int) -> PacsUnavailableError | PacsRequestError:
        advice = "" if self._uses_c_get else f" {self._format_registration_advice()}"
        if status == STATUS_MOVE_DESTINATION_UNKNOWN:
            return PacsUnavailableError(f"{self.pacs_settings} does not know the C-MOVE destination.{advice}")
        if self._uses_c_get:
            advice = ' If it sends none by C-GET, set retrieve = "move".'
        return PacsRequestError(
            f"{self.pacs_settings} listed a photograph but did not send it (status 0x{status:04X}).{advice}"
        )

    def _send_store_request(self, payload: DicomPayload) -> None:
        self._query_association.close()
        sop_class, _ = get_presentation_context(payload)
        payload = self._transcode_for_association(payload, sop_class)
        with self._storage_association.use_association() as association:
            status = self._storage_association.read_status(association.send_c_store(payload))
        if not is_stored_status(status):
            raise create_store_error(self.pacs_settings, sop_class, status)

    def _transcode_for_association(self, payload: DicomPayload, sop_class: uid.UID) -> DicomPayload:
        accepted_syntaxes = self._storage_association.get_accepted_syntaxes(sop_class)
        for transfer_syntax in list_transfer_syntaxes(payload, prefer_deflate=self.pacs_settings.deflate):
            if transfer_syntax in accepted_syntaxes:
                return transcode_payload(payload, transfer_syntax)
            if transfer_syntax == uid.ExplicitVRLittleEndian and uid.ImplicitVRLittleEndian in accepted_syntaxes:
                # pynetdicom converts a dataset, but not a file, to implicit VR.
                return decompress_dataset(payload)
        raise create_store_error(self.pacs_settings, sop_class, STATUS_SOP_CLASS_NOT_SUPPORTED)

    def _request_commitment(self, instances: Sequence[InstanceReference]) -> set[str]:
        """Return the committed UIDs. The N-EVENT-REPORT may use this association, but usually opens a new one."""
        pacs = self.pacs_settings
        references = [
            create_dataset(ReferencedSOPClassUID=instance.sop_class, ReferencedSOPInstanceUID=instance.uid)
            for instance in instances
        ]
        request = create_dataset(TransactionUID=uid.generate_uid(None), ReferencedSOPSequence=references)
        with self._start_storage_scp().subscribe_to_uid(pacs.calling_ae_title, request.TransactionUID) as report_queue:
            with self._open_service(StorageCommitmentPushModel).use_association() as association:
                response, _ = association.send_n_action(
                    request, ACTION_REQUEST_COMMITMENT, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
                )
            if status := self._storage_association.read_status(response):
                raise PacsRequestError(f"{pacs} refused storage commitment (status 0x{status:04X}).")
            try:
                return set(report_queue.get(timeout=self._report_timeout_seconds))
            except Empty as error:
                # This PACS reports late, so the remaining requests of the run do not wait for it.
                self._report_timeout_seconds = 0
                raise CommitmentPendingError(
                    f"{pacs} sent no storage commitment report. {self._format_registration_advice()} "
                    "A report that takes longer than timeout is received only while `fundusd serve` runs."
                ) from error

    def _open_service(self, sop_class: uid.UID) -> LazyAssociation:
        """Open the association that carries `sop_class`, after releasing the other one.

        Raises:
            PacsUnavailableError: The PACS accepted no presentation context for `sop_class`.
        """
        if sop_class == StorageCommitmentPushModel:
            self._query_association.close()
            association = self._storage_association
        else:
            self._storage_association.close()
            association = self._query_association
        if not association.get_accepted_syntaxes(sop_class):
            alternative = ', or set retrieve = "move"' if sop_class == StudyRootQueryRetrieveInformationModelGet else ""
            raise PacsUnavailableError(
                f"{self.pacs_settings} does not offer {SERVICE_NAMES[sop_class]} to AE title "
                f"{self._settings.ae_title}. Ask its administrator to allow it{alternative}."
            )
        return association

    def _start_storage_scp(self) -> ResponseDispatcher:
        """Keep the Storage SCP running until `close`, and return its dispatcher."""
        if self._scp_stack is None:
            scp_stack = ExitStack()
            scp_stack.enter_context(run_storage_scp(self._settings))
            self._scp_stack = scp_stack
        return SCP_DISPATCHER

    def _format_registration_advice(self) -> str:
        return (
            f"Check that it has AE title {self._settings.ae_title} registered "
            f"with this machine's address and port {self._settings.listener.port}."
        )
