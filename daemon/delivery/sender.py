"""Sends archived instances to one PACS, a photograph at a time. `send_queue.PacsSender` schedules them.

A failed C-STORE or STOW-RS request is retried at two levels: immediately by `PacsClient.store_instance`, and by each
later run, because the instance stays DUE.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from daemon.context import SiteContext
from daemon.delivery.adoption import ResultAdopter
from daemon.delivery.confirmation import StorageChecker, tolerate_query_failure
from daemon.delivery.identity_check import verify_patient_identity
from daemon.delivery.outbound import (
    SEGMENTATION_NAMES,
    add_secondary_capture,
    concerns_study_report,
    load_payload,
    schedule_regeneration,
)
from daemon.delivery.remediation import Remediator
from daemon.errors import (
    PacsRequestError,
    PacsTransientError,
    PacsUnavailableError,
    PacsUnreachableError,
    PacsUnsupportedError,
    PatientConflictError,
    SettingsError,
)
from daemon.pacs import create_pacs_client
from daemon.run_state import BatchRunState
from daemon.settings.pacs import PacsSettings
from storage.domain.artifacts import ArtifactName
from storage.domain.states import DeliveryState, Remediation
from storage.domain.work_items import OutboundInstance
from storage.errors import FileIntegrityError
from storage.repositories.deliveries import (
    get_result_files,
    list_outbound_instances,
    mark_sent,
    record_store_failure,
    set_delivery_state,
)
from storage.repositories.remediations import (
    list_remediations,
    list_sibling_ids_to_remediate,
)
from storage.repositories.reporting.review_holds import hold_result_files
from storage.repositories.reporting.study_reports import is_report_check_due, request_report_check

MAX_STORE_FAILURES = 2
"""A SEG instance that the PACS has discarded or aborted in this many runs is replaced by the overlay."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeliveryFailures:
    """What has failed in this run. The senders of one destination share it."""

    unavailable_pacs_names: set[str] = field(default_factory=set)
    file_ids: set[int] = field(default_factory=set)
    """They are not tried again when their photograph is submitted a second time, with its study report."""


class PhotographSender:
    """Has one connection to the destination PACS, which must be closed. Not thread-safe."""

    def __init__(
        self,
        pacs_settings: PacsSettings,
        context: SiteContext,
        run_state: BatchRunState,
        failures: DeliveryFailures,
        *,
        is_concurrent: bool,
    ) -> None:
        """Create the client, which connects on its first request.

        Args:
            is_concurrent: Other senders run at the same time, and may be the reason why a PACS refuses a connection.
                Every PacsUnavailableError is then raised unrecorded, so that the photograph can be sent again alone.
        """
        self.pacs_settings = pacs_settings
        self._context = context
        self._store = context.store
        self._run_state = run_state
        self._failures = failures
        self._is_concurrent = is_concurrent
        self._pacs_client = create_pacs_client(pacs_settings, context.settings)
        self._checker = StorageChecker(self._pacs_client, context, run_state)
        self._remediator = Remediator(self._pacs_client, context, self._checker)
        self._adopter = ResultAdopter(self._pacs_client, context)

    def close(self) -> None:
        self._pacs_client.close()

    def confirm_sent_instances(self) -> None:
        self._checker.confirm_sent_instances()

    def record_outage(self, pacs_settings: PacsSettings, error: Exception) -> None:
        self._failures.unavailable_pacs_names.add(pacs_settings.name)
        self._run_state.record_error(error)

    def send_photograph(self, photograph_id: int) -> None:
        """Verify the photograph with its source PACS, and send its due instances.

        Raises:
            PacsUnavailableError: The destination cannot be used.
        """
        pending_instances = self._list_pending_instances(photograph_id)
        if not pending_instances:
            return
        if not self._context.settings.send:
            self._remediator.process_photograph(photograph_id)
            due_instances = self._list_instances(photograph_id)
            with self._store.begin_write() as unit:
                for outbound in due_instances:
                    set_delivery_state(unit, outbound, DeliveryState.WITHHELD)
                # The failure stops a replacement from counting as a priority delivery until sending is enabled.
                for outbound in list_remediations(unit, photograph_id):
                    if outbound.remediation == Remediation.REFILE and not outbound.store_failure_count:
                        record_store_failure(unit, outbound, "")
        elif self._verify_source(photograph_id, self._context.settings.get_pacs(pending_instances[0].source_pacs)):
            # The verification may have withdrawn or corrected instances of the whole case, so they are listed again.
            with self._store.begin_read() as unit:
                sibling_ids = list_sibling_ids_to_remediate(unit, photograph_id)
            for verified_id in (photograph_id, *sibling_ids):
                self._remediate_and_store(verified_id)

    def _remediate_and_store(self, photograph_id: int) -> None:
        try:
            self._adopter.adopt_stored_results(photograph_id)
            self._remediator.process_photograph(photograph_id)
            if self._context.settings.report.hold_until_review:
                with self._store.begin_write() as unit:
                    hold_result_files(unit, photograph_id)
            due_instances = self._list_instances(photograph_id)
            self._store_instances(outbound for outbound in due_instances if outbound.id not in self._failures.file_ids)
        except PacsRequestError as error:
            self._run_state.record_error(error)

    def _list_pending_instances(self, photograph_id: int) -> list[OutboundInstance]:
        """Return the instances that are DUE or have a remediation."""
        with self._store.begin_read() as unit:
            instances = [*list_outbound_instances(unit, photograph_id), *list_remediations(unit, photograph_id)]
        return list(dict.fromkeys(instances))

    def _verify_source(self, photograph_id: int, source: PacsSettings) -> bool:
        """Check the photograph against its source PACS, and return whether its due instances may be sent."""
        try:
            if source.name != self.pacs_settings.name:
                return self._verify_with_other_pacs(photograph_id, source)
            if source.search:
                self._verify_with_destination(photograph_id)
            elif source.confirm == "find":
                # A receive-only PACS is not required to answer queries.
                fatal_error_type = PacsUnavailableError if self._is_concurrent else PacsUnreachableError
                with tolerate_query_failure(self._run_state, fatal_error_type):
                    self._verify_with_destination(photograph_id)
        except PatientConflictError as error:
            self._run_state.record_error(error)
            for outbound in self._list_pending_instances(photograph_id):
                self._record_failure(outbound, error)
            return False
        except PacsRequestError as error:
            self._run_state.record_error(error)
            return False
        return True

    def _verify_with_destination(self, photograph_id: int) -> None:
        self._checker.withdraw_orphaned_instances(photograph_id)
        if self._list_pending_instances(photograph_id):
            verify_patient_identity(self._pacs_client, self._store, photograph_id)

    def _verify_with_other_pacs(self, photograph_id: int, source: PacsSettings) -> bool:
        """Verify the patient with a source PACS that has `send_to`. Its outage blocks only its own photographs."""
        if source.search and source.name not in self._failures.unavailable_pacs_names:
            try:
                with create_pacs_client(source, self._context.settings) as source_client:
                    verify_patient_identity(source_client, self._store, photograph_id)
            except (PacsUnavailableError, SettingsError) as error:
                if self._is_concurrent and isinstance(error, PacsUnavailableError):
                    raise
                self.record_outage(source, error)
        return source.name not in self._failures.unavailable_pacs_names

    def _store_instances(self, instances: Iterable[OutboundInstance]) -> None:
        """Send one photograph's instances, and fall back to the overlay if every failure is permanent.

        `PacsClient` has already retried each transient error. An instance that fails here and is not declined stays
        in `DeliveryState.DUE`, so the next run sends it again.
        """
        errors = {outbound: error for outbound in instances if (error := self._try_store_instance(outbound))}
        are_failures_permanent = all(_is_permanent_failure(outbound, error) for outbound, error in errors.items())
        for outbound, error in errors.items():
            if are_failures_permanent and self._ensure_overlay_sent(outbound):
                with self._store.begin_write() as unit:
                    set_delivery_state(unit, outbound, DeliveryState.DECLINED, str(error))
            elif _is_refused_rejection_note(outbound, error) and self._remediator.narrow_refused_note(outbound):
                self._remediator.process_photograph(outbound.photograph_id)
                due_instances = self._list_instances(outbound.photograph_id)
                failed_ids = {failed.id for failed in errors}
                self._store_instances(due for due in due_instances if due.id not in failed_ids)
            else:
                self._record_failure(outbound, error)

    def _try_store_instance(self, outbound: OutboundInstance) -> PacsRequestError | FileIntegrityError | None:
        """Send one instance. Return the error, or None if it was sent, is declined or may yet be replaced."""
        is_study_report = outbound.name == ArtifactName.STUDY_REPORT
        if is_study_report:
            with self._store.begin_read() as unit:
                if is_report_check_due(unit, outbound.photograph_id):
                    return None
        try:
            self._check_segmentation_support(outbound)
            self._pacs_client.store_instance(load_payload(self._context.archive, outbound))
        except FileIntegrityError as error:
            if is_study_report:
                with self._store.begin_write() as unit:
                    request_report_check(unit, outbound.photograph_id)
                return None
            return None if schedule_regeneration(self._context, outbound, error) else error
        except PacsRequestError as error:
            if isinstance(error, PacsUnsupportedError) and concerns_study_report(self._context.archive, outbound):
                logger.warning("%s A study report, or the note that replaces one, is not sent.", error)
                with self._store.begin_write() as unit:
                    set_delivery_state(unit, outbound, DeliveryState.DECLINED, str(error))
                return None
            return error
        except PacsUnavailableError as error:
            # The instance may have caused the outage. With a recorded failure, later runs send it last.
            if not self._is_concurrent:
                self._record_failure(outbound, error)
            raise
        # A PACS that acts on a rejection note may hide the note too.
        needs_confirmation = self.pacs_settings.confirm != "none" and outbound.name != ArtifactName.REJECTION_NOTE
        with self._store.begin_write() as unit:
            mark_sent(unit, outbound, needs_confirmation=needs_confirmation)
        self._run_state.increment_counters(sent=1)
        return None

    def _check_segmentation_support(self, outbound: OutboundInstance) -> None:
        """Raise PacsUnsupportedError for a SEG instance if SEG is disabled, or the PACS discards only that class."""
        if outbound.name not in SEGMENTATION_NAMES:
            return
        if not self.pacs_settings.segmentations:
            raise PacsUnsupportedError(f"No SEG is sent to {self.pacs_settings}, which has segmentations = false.")
        is_discarded = outbound.missing_count >= MAX_STORE_FAILURES
        if is_discarded and self._list_instances(outbound.photograph_id, DeliveryState.DONE):
            raise PacsUnsupportedError(f"{self.pacs_settings} accepts SEG objects but does not store them.")

    def _ensure_overlay_sent(self, outbound: OutboundInstance) -> bool:
        """Return True if the overlay of the instance's result has been sent, creating and sending it if necessary."""
        if outbound.result_id is None:
            return False
        with self._store.begin_read() as unit:
            result_files = get_result_files(unit, outbound.result_id)
        capture = result_files.get(ArtifactName.SECONDARY_CAPTURE)
        overlay = result_files.get(ArtifactName.OVERLAY)
        # A correction of the masks adds a later overlay, and withdraws the capture of the previous one.
        if capture and not (overlay and overlay.id > capture.id):
            return capture.delivery_state != DeliveryState.DUE
        if not {ArtifactName.OVERLAY, ArtifactName.SEGMENTATION} <= result_files.keys():
            return False
        capture = add_secondary_capture(self._context, result_files)
        return capture is not None and self._try_store_instance(capture) is None

    def _record_failure(self, outbound: OutboundInstance, error: Exception) -> None:
        self._failures.file_ids.add(outbound.id)
        logger.warning("Photograph %d: %s was not sent. %s", outbound.photograph_id, outbound.name, error)
        with self._store.begin_write() as unit:
            record_store_failure(unit, outbound, str(error))

    def _list_instances(self, photograph_id: int, state: DeliveryState = DeliveryState.DUE) -> list[OutboundInstance]:
        with self._store.begin_read() as unit:
            return list_outbound_instances(unit, photograph_id, state)


def _is_permanent_failure(outbound: OutboundInstance, error: Exception) -> bool:
    if outbound.name in SEGMENTATION_NAMES:
        return not isinstance(error, PacsTransientError) or outbound.store_failure_count >= MAX_STORE_FAILURES
    is_measurement_report = outbound.name == ArtifactName.REPORT and outbound.result_id is not None
    return is_measurement_report and isinstance(error, PacsUnsupportedError)


def _is_refused_rejection_note(outbound: OutboundInstance, error: Exception) -> bool:
    is_refusal = isinstance(error, PacsRequestError) and not isinstance(error, PacsUnsupportedError)
    return is_refusal and outbound.name == ArtifactName.REJECTION_NOTE
