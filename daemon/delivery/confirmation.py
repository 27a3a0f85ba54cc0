"""Checks what a PACS holds. Some report success for an instance and then discard it, and studies get deleted."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import batched, groupby

from daemon.context import SiteContext
from daemon.delivery.late_commitment import accept_late_commitment_reports
from daemon.delivery.outbound import SEGMENTATION_NAMES, load_header
from daemon.errors import CommitmentPendingError, PacsRequestError, PacsUnavailableError, PacsUnreachableError
from daemon.ingest.header import get_instance_reference
from daemon.pacs import PacsClient
from daemon.run_state import BatchRunState
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import InstanceReference
from storage.domain.states import DeliveryState
from storage.domain.work_items import OutboundInstance
from storage.errors import FileIntegrityError
from storage.repositories.deliveries import (
    has_unconfirmed_instance_older_than,
    list_outbound_instances,
    list_photograph_ids_to_deliver,
    mark_confirmed,
    record_missing_instance,
    set_delivery_state,
)
from storage.repositories.patients import get_source_photograph
from storage.repositories.photograph_queries import list_control_instances, list_source_instances
from storage.repositories.remediations import complete_remediations, list_remediations
from storage.repositories.withdrawal import withdraw_orphaned_results

MAX_PHOTOGRAPHS_PER_CONFIRMATION = 25
MAX_COMMITMENT_DELAY = timedelta(hours=12)
"""A storage commitment report that is outstanding for longer is an error of the run."""
VERDICT_WITHHELD_MESSAGE = (
    "A verdict report is withheld, because its study is no longer in the PACS. `fundusd retry --unsent` requeues it."
)

logger = logging.getLogger(__name__)


@contextmanager
def tolerate_query_failure(
    run_state: BatchRunState, fatal_error_type: type[PacsUnavailableError] = PacsUnreachableError
) -> Iterator[None]:
    """Record a rejected query as an error and continue, since the PACS may still accept instances."""
    try:
        yield
    except fatal_error_type:
        raise
    except (PacsRequestError, PacsUnavailableError) as error:
        run_state.record_error(error)


@dataclass(frozen=True)
class StorageChecker:
    """Reconciles delivery states with the contents of one destination PACS."""

    pacs_client: PacsClient
    context: SiteContext
    run_state: BatchRunState

    def confirm_sent_instances(self) -> None:
        """Mark each UNCONFIRMED instance DONE if the PACS holds it, and requeue it otherwise."""
        pacs_settings = self.pacs_client.pacs_settings
        if pacs_settings.confirm == "none":
            return
        source_names = self.context.settings.list_source_names(pacs_settings)
        with self.context.store.begin_read() as unit:
            photograph_ids = list_photograph_ids_to_deliver(unit, source_names, DeliveryState.UNCONFIRMED)
        with accept_late_commitment_reports(self.context), tolerate_query_failure(self.run_state):
            for id_batch in batched(photograph_ids, MAX_PHOTOGRAPHS_PER_CONFIRMATION, strict=False):
                if self.run_state.should_stop():
                    return
                try:
                    self._confirm_photographs(id_batch)
                except CommitmentPendingError as error:
                    with self.context.store.begin_read() as unit:
                        is_overdue = has_unconfirmed_instance_older_than(unit, source_names, MAX_COMMITMENT_DELAY)
                    if is_overdue:
                        self.run_state.record_error(error)
                    else:
                        logger.info("The storage commitment report of %s is outstanding.", pacs_settings)

    def withdraw_orphaned_instances(self, photograph_id: int) -> None:
        """Cancel the photograph's due instances if their source is no longer in the PACS.

        A verdict or study report is withheld only if every photograph of the case is gone. A rejection note is never
        cancelled, since the instances that it rejects may still be there.
        """
        with self.context.store.begin_read() as unit:
            due_instances = list_outbound_instances(unit, photograph_id)
        case_reports = [
            outbound
            for outbound in due_instances
            if outbound.result_id is None and outbound.name != ArtifactName.REJECTION_NOTE
        ]
        if case_reports and self._withdraw_if_source_deleted(photograph_id, whole_case=True):
            if any(report.name != ArtifactName.STUDY_REPORT for report in case_reports):
                self.run_state.record_error(VERDICT_WITHHELD_MESSAGE)
            with self.context.store.begin_write() as unit:
                for report in case_reports:
                    set_delivery_state(unit, report, DeliveryState.WITHHELD, VERDICT_WITHHELD_MESSAGE)
            self._cancel_rejection_of_deleted_reports(photograph_id)
        elif any(outbound.result_id is not None for outbound in due_instances):
            self._withdraw_if_source_deleted(photograph_id)

    def is_source_deleted(self, photograph_id: int, *, whole_case: bool = False) -> bool:
        """Return True if the PACS no longer lists the photograph, or with `whole_case` any of its case.

        Raises:
            PacsRequestError: The PACS lists none of the latest photographs of other studies either.
        """
        pacs_settings = self.pacs_client.pacs_settings
        with self.context.store.begin_read() as unit:
            sources = list_source_instances(unit, pacs_settings.name, photograph_id, whole_case=whole_case)
        if not sources or any(map(self.pacs_client.has_instance, sources)):
            return False
        with self.context.store.begin_read() as unit:
            controls = list_control_instances(unit, pacs_settings.name, sources[0].study_uid)
        if controls and not any(map(self.pacs_client.has_instance, controls)):
            raise PacsRequestError(
                f"{pacs_settings} lists none of the latest photographs that it has sent. Its index may be offline."
            )
        return True

    def _cancel_rejection_of_deleted_reports(self, photograph_id: int) -> None:
        """A note that rejects a study report that was deleted with its study would create that study again."""
        with self.context.store.begin_read() as unit:
            study_uid = get_source_photograph(unit, photograph_id).instance.study_uid
            instances = list_remediations(unit, photograph_id)
        if reports := [outbound for outbound in instances if outbound.name == ArtifactName.STUDY_REPORT]:
            stored_uids = {instance.uid for instance in self.pacs_client.find_instances_by_modality(study_uid, ["DOC"])}
            with self.context.store.begin_write() as unit:
                complete_remediations(unit, [report for report in reports if report.sop_uid not in stored_uids])

    def _confirm_photographs(self, photograph_ids: Iterable[int]) -> None:
        references = self._load_unconfirmed_references(photograph_ids)
        if not references:
            return
        stored_uids = self.pacs_client.find_stored_instance_uids(list(references.values()))
        with self.context.store.begin_write() as unit:
            mark_confirmed(unit, [outbound for outbound in references if references[outbound].uid in stored_uids])
        missing_instances = (outbound for outbound in references if references[outbound].uid not in stored_uids)
        for photograph_id, instances in groupby(missing_instances, lambda outbound: outbound.photograph_id):
            self._requeue_missing_instances(photograph_id, instances)

    def _load_unconfirmed_references(self, photograph_ids: Iterable[int]) -> dict[OutboundInstance, InstanceReference]:
        with self.context.store.begin_read() as unit:
            unconfirmed_instances = [
                outbound
                for photograph_id in photograph_ids
                for outbound in list_outbound_instances(unit, photograph_id, DeliveryState.UNCONFIRMED)
            ]
        references = {}
        for outbound in unconfirmed_instances:
            try:
                references[outbound] = get_instance_reference(load_header(self.context.archive, outbound))
            except FileIntegrityError as error:
                logger.warning("%s Its storage in the PACS cannot be confirmed until it is restored.", error)
        return references

    def _requeue_missing_instances(self, photograph_id: int, missing_instances: Iterable[OutboundInstance]) -> None:
        if self._withdraw_if_source_deleted(photograph_id):
            missing_instances = [outbound for outbound in missing_instances if outbound.result_id is None]
        pacs_settings = self.pacs_client.pacs_settings
        reason = f"{pacs_settings} accepted an object but does not hold it."
        for outbound in missing_instances:
            logger.warning("Photograph %d: %s It will be sent again.", photograph_id, reason)
            with self.context.store.begin_write() as unit:
                record_missing_instance(unit, outbound, reason)
            if outbound.missing_count and outbound.name not in SEGMENTATION_NAMES:
                self.run_state.record_error(
                    f"{pacs_settings} repeatedly discards objects that it has accepted. Tell its administrator."
                )

    def _withdraw_if_source_deleted(self, photograph_id: int, *, whole_case: bool = False) -> bool:
        """Withdraw the photograph's results if the PACS no longer lists it, or with `whole_case` any of its case.

        A misfiled study is deleted or moved together with its results. Sending them again would recreate it.

        Returns:
            True if the results were withdrawn.
        """
        pacs_settings = self.pacs_client.pacs_settings
        if not self.is_source_deleted(photograph_id, whole_case=whole_case):
            return False
        with self.context.store.begin_write() as unit:
            was_missing = get_source_photograph(unit, photograph_id).is_missing
            withdraw_orphaned_results(unit, photograph_id)
        if not was_missing:
            logger.warning(
                "Photograph %d is no longer in %s, so its result is withdrawn.", photograph_id, pacs_settings
            )
            self.run_state.increment_counters(failed=1)
        return True
