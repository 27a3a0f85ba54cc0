"""Rejects or replaces instances that fundusd has sent: withdrawn, misfiled or invalidly encoded ones.

A PACS keeps the old content of an instance that is sent again, so each replacement has a new SOP Instance UID.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.uid import ComprehensiveSRStorage

from daemon.context import SiteContext
from daemon.delivery.confirmation import StorageChecker
from daemon.delivery.outbound import archive_in_new_directory, load_dataset, load_header
from daemon.ingest.header import get_instance_reference, get_study
from daemon.pacs import PacsClient
from storage.dicom.codes import REJECTED_FOR_PATIENT_SAFETY, REJECTED_FOR_QUALITY
from storage.dicom.common import create_dataset
from storage.dicom.patient import apply_patient_identity
from storage.dicom.rejection_note import create_rejection_note, list_rejected_uids
from storage.dicom.replacement import assign_new_uids, derive_series_uid, references_any_uid, repair_jpeg_ls
from storage.domain.artifacts import ArtifactName, ResultArtifact
from storage.domain.dicom_entities import InstanceReference
from storage.domain.events import SYSTEM_ACTOR
from storage.domain.states import Remediation
from storage.domain.work_items import OutboundInstance, SourcePhotograph
from storage.errors import FileIntegrityError
from storage.repositories.deliveries import enqueue_artifact
from storage.repositories.patients import get_source_photograph, is_listed_under_case_patient
from storage.repositories.remediations import (
    complete_remediations,
    list_active_instances,
    list_instances_by_uid,
    list_remediations,
    reject_instances,
    replace_instances,
    replace_rejection_note,
)

TITLE_BY_REMEDIATION = {
    Remediation.REJECT_INCORRECT: REJECTED_FOR_PATIENT_SAFETY,
    Remediation.REJECT_OUTDATED: REJECTED_FOR_QUALITY,
}
RESULT_MODALITIES = ("SEG", "SR", "DOC", "OT")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remediator:
    """Turns the pending remediations for one destination PACS into DUE instances."""

    pacs_client: PacsClient
    context: SiteContext
    checker: StorageChecker

    @property
    def can_query(self) -> bool:
        pacs_settings = self.pacs_client.pacs_settings
        return self.context.settings.send and (pacs_settings.search or pacs_settings.confirm == "find")

    def process_photograph(self, photograph_id: int) -> None:
        """Enqueue the photograph's replacements and rejection notes. Its patient must just have been verified."""
        with self.context.store.begin_read() as unit:
            if not list_remediations(unit, photograph_id):
                return
            source = get_source_photograph(unit, photograph_id)
        if self.context.settings.send:
            self._replace_outdated_instances(source)
        for remediation in TITLE_BY_REMEDIATION:
            self._enqueue_rejection_note(source, remediation)

    def narrow_refused_note(self, note: OutboundInstance) -> bool:
        """Cancel a refused rejection note that references an instance that the PACS lacks, and return True if so.

        dcm4chee refuses such a note (A772). `process_photograph` then creates one for the other instances.
        """
        header = load_header(self.context.archive, note)
        with self.context.store.begin_read() as unit:
            source = get_source_photograph(unit, note.photograph_id)
            instances = list_instances_by_uid(unit, list_rejected_uids(header))
        stored_instances = [outbound for outbound in instances if self._is_stored(source, outbound)]
        if len(stored_instances) == len(instances):
            return False
        is_outdated = header.ConceptNameCodeSequence[0].CodeValue == REJECTED_FOR_QUALITY.value
        remediation = Remediation.REJECT_OUTDATED if is_outdated else Remediation.REJECT_INCORRECT
        with self.context.store.begin_write() as unit:
            replace_rejection_note(unit, note, stored_instances, remediation)
        return True

    def _replace_outdated_instances(self, source: SourcePhotograph) -> None:
        with self.context.store.begin_read() as unit:
            instances = list_active_instances(unit, source.id)
        pending_instances = [outbound for outbound in instances if outbound.remediation]
        if not pending_instances:
            return
        misfiled_instances = self._select_misfiled_instances(source, pending_instances)
        if self.can_query and self.checker.is_source_deleted(source.id):
            # A replacement would create the deleted study again.
            stored_instances = [outbound for outbound in misfiled_instances if self._is_stored(source, outbound)]
            with self.context.store.begin_write() as unit:
                complete_remediations(unit, pending_instances)
                reject_instances(unit, stored_instances)
            return
        replacements: dict[OutboundInstance, ResultArtifact | None] = {}
        new_uids: dict[str, str] = {}
        for outbound in instances:
            if outbound.name == ArtifactName.REJECTION_NOTE:
                continue
            try:
                dataset = load_dataset(self.context.archive, outbound)
            except FileIntegrityError as error:
                if outbound in misfiled_instances or outbound.remediation == Remediation.REENCODE:
                    logger.warning("%s It will be created again under a new UID.", error)
                    replacements[outbound] = None
                continue
            if repair_jpeg_ls(dataset) or outbound in misfiled_instances or references_any_uid(dataset, new_uids):
                assign_new_uids(dataset, new_uids)
                replacements[outbound] = archive_in_new_directory(
                    self.context.archive, source.id, outbound.name, dataset
                )
        with self.context.store.begin_write() as unit:
            complete_remediations(unit, pending_instances)
            remediation = Remediation.REJECT_INCORRECT if misfiled_instances else Remediation.REJECT_OUTDATED
            replace_instances(unit, replacements, remediation)

    def _select_misfiled_instances(
        self, source: SourcePhotograph, instances: Sequence[OutboundInstance]
    ) -> list[OutboundInstance]:
        """Return the REFILE instances that were sent under a previous patient and did not move with their study."""
        candidates = [outbound for outbound in instances if outbound.remediation == Remediation.REFILE]
        if not candidates:
            return []
        # A correction in the source PACS cannot move what another PACS holds.
        is_source_pacs = self.can_query and source.pacs == self.pacs_client.pacs_settings.name
        has_other_patient = not is_source_pacs or self._is_listed_under_other_patient(source)
        return [
            outbound
            for outbound in candidates
            if (has_other_patient if self._is_stored(source, outbound) else outbound.was_sent)
        ]

    def _is_listed_under_other_patient(self, source: SourcePhotograph) -> bool:
        # `find_studies_by_uid` would omit the previous patient's study, which has only results.
        matches = self.pacs_client.find_matches("STUDY", StudyInstanceUID=source.instance.study_uid)
        studies = [get_study(match, source.pacs) for match in matches]
        with self.context.store.begin_read() as unit:
            return not all(
                is_listed_under_case_patient(unit, source.id, study.patient)
                for study in studies
                if study.uid == source.instance.study_uid
            )

    def _enqueue_rejection_note(self, source: SourcePhotograph, remediation: Remediation) -> None:
        with self.context.store.begin_read() as unit:
            instances = [file for file in list_remediations(unit, source.id) if file.remediation == remediation]
        if not instances:
            return
        # An accepted instance may not be indexed yet. One that is not recorded as sent may have preceded a crash.
        headers = [
            self._load_reference_header(source, outbound)
            for outbound in instances
            if outbound.was_sent or not self.can_query or self._is_stored(source, outbound)
        ]
        artifact = None
        if headers:
            note = create_rejection_note(headers, TITLE_BY_REMEDIATION[remediation])
            artifact = archive_in_new_directory(self.context.archive, source.id, ArtifactName.REJECTION_NOTE, note)
        with self.context.store.begin_write() as unit:
            complete_remediations(unit, instances)
            if artifact:
                enqueue_artifact(unit, source.id, artifact, SYSTEM_ACTOR)

    def _is_stored(self, source: SourcePhotograph, outbound: OutboundInstance) -> bool:
        if not self.can_query:
            return outbound.was_sent
        return self.pacs_client.has_instance(get_instance_reference(self._load_reference_header(source, outbound)))

    def _load_reference_header(self, source: SourcePhotograph, outbound: OutboundInstance) -> Dataset:
        """Return the archived header. For a damaged file, return one that has only the patient, study and UIDs."""
        try:
            return load_header(self.context.archive, outbound)
        except FileIntegrityError:
            reference = self._locate_damaged_instance(source, outbound)
        header = create_dataset(
            StudyInstanceUID=reference.study_uid,
            SeriesInstanceUID=reference.series_uid,
            SOPInstanceUID=reference.uid,
            SOPClassUID=reference.sop_class or ComprehensiveSRStorage,
            StudyDate=source.study.date,
        )
        apply_patient_identity(header, outbound.patient, outbound.accession, outbound.source_pacs)
        return header

    def _locate_damaged_instance(self, source: SourcePhotograph, outbound: OutboundInstance) -> InstanceReference:
        """Find the series and SOP class, which the database lacks, in the PACS. Otherwise, use placeholders."""
        study_uid, sop_uid = source.instance.study_uid, str(outbound.sop_uid)
        listed = self.pacs_client.find_instances_by_modality(study_uid, RESULT_MODALITIES) if self.can_query else []
        placeholder = InstanceReference(study_uid, derive_series_uid(sop_uid), sop_uid, "")
        return next((instance for instance in listed if instance.uid == sop_uid), placeholder)
